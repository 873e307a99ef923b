//! The two endpoints together: opening, polling, timers and sleep.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gasline_conduit::liveness::{Directory, Listener};
use gasline_conduit::{
    Body, Error, Placement, Rank, Result, Setup, Sink, Sleep, TICK, Transit, Watchdog,
};
use gasline_conduit::{reserve_descriptors, settings};

use crate::control::Control;
use crate::data::Data;
use crate::endpoint::{Armed, Batch, Contexts};
use crate::provider::Choice;
use crate::rules::Carrier;
use crate::sockets::Meter;
use crate::{library, order, pair, provider};

/// The shortest sleep. Providers connect and retransmit only when driven, and do not say when they
/// next need to be, so sleeps start at this after any activity and grow to a [`TICK`].
const FIRST_NAP: Duration = Duration::from_millis(1);
/// The same two limits when the provider has no descriptor to wait on. Such a provider may serve a
/// peer's put or get only when polled, and leaves no sign of having done so.
const BLIND_NAPS: (Duration, Duration) = (Duration::from_micros(50), Duration::from_micros(250));

/// How often a rank that polls and finds nothing says so to the peers that probe it.
const CLOSE_PROBES_EVERY: Duration = Duration::from_millis(10);

/// The descriptors that a channel needs for its own queues and for probes.
const OWN_DESCRIPTORS: usize = 64;
/// A socket for each endpoint, and two while connections made from both ends cross.
const DESCRIPTORS_PER_PEER: usize = 4;
/// The ticks for which this rank may lack descriptors while a peer waits for it.
const TICKS_WITHOUT_DESCRIPTORS: u32 = 20;

/// The bytes of other traffic behind which a new connection may have to wait on a busy link.
const AHEAD_OF_CONNECTING: usize = 256 << 10;

/// The span, after a peer's put or get was seen, in which the next is watched for.
const WATCH_FROM: Duration = Duration::from_micros(700);
const WATCH_UNTIL: Duration = Duration::from_millis(2);

pub struct Network {
    control: Control,
    pub data: Data,
    /// The context of an empty receive on the data endpoint, which no message of this job is sent
    /// to. Without it a stranger's would stay in the provider for good.
    strays: Contexts,
    /// Whether both sides have one endpoint.
    is_shared: bool,
    pub placement: Placement,
    pub warnings: Vec<String>,
    pub max_message: usize,
    watchdog: Watchdog,
    directory: Directory,
    probes: Listener,
    close_probes_at: Instant,
    /// Over TCP, whether the link is busy. If so, this rank is behind and judges no running peer.
    meter: Option<Meter>,
    /// Whether probes are being left open for that reason.
    is_ignoring_probes: bool,
    /// Ticks in a row at which a probe could not be accepted.
    ticks_without_descriptors: u32,
    /// Whether the runtime is waiting to be drained, so that receipts are wanted at once.
    draining: Cell<bool>,
    /// Whether anything was sent or found since `last_active` was set.
    active: bool,
    last_active: Instant,
    /// Whether the data endpoint's descriptor was armed after its last poll.
    armed: bool,
    /// When a peer's put or get was last seen.
    last_served: Instant,
    /// Polls in a row that stopped at the control endpoint.
    streak: u8,
}

// SAFETY: libfabric's objects may move between threads if calls on one endpoint and its queue never
// overlap, which `&mut self` ensures. Every clone of the `Rc` is inside this value.
unsafe impl Send for Network {}

/// What may be keeping `peer` from answering. Over TCP the kernel knows whether bytes still move.
fn transit(control: &Control, data: &Data, peer: Rank) -> Transit {
    if data.endpoint.info.rules.carrier != Carrier::Tcp {
        return Transit::Bytes(control.bytes_under_way(peer) + data.bytes_under_way(peer));
    }
    let of_control = control.unconfirmed().contains(&peer).then_some(&control.endpoint);
    let of_data = data.awaited().any(|it| it == peer).then_some(&data.endpoint);
    let awaited = of_control.into_iter().chain(of_data);
    let heard_ago = awaited.filter_map(|endpoint| endpoint.heard_ago(peer)).min();
    heard_ago.map_or(Transit::Bytes(AHEAD_OF_CONNECTING), Transit::HeardAgo)
}

impl Network {
    /// Collective.
    pub fn open(mut setup: Setup<'_>) -> Result<Self> {
        let ranks = setup.hosts.len();
        if ranks > order::MAX_RANKS {
            let most = order::MAX_RANKS;
            return Err(Error::Local(format!("the ofi conduit takes {most} ranks, not {ranks}")));
        }
        let inject = settings::switch("GASLINE_OFI_INJECT")?.unwrap_or(true);
        reserve_descriptors(OWN_DESCRIPTORS as u64);
        let Choice { offer, placement, warnings } = provider::choose(&mut setup)?;
        if offer.rules.carrier == Carrier::Tcp {
            // Connections are made on first use, so a lower hard limit may still be enough.
            reserve_descriptors((DESCRIPTORS_PER_PEER * ranks) as u64);
        }
        let watchdog = Watchdog::new(setup.hosts.len(), settings::peer_timeout()?);
        let (directory, probes) = Directory::exchange(&mut setup)?;
        library::undisturbed(|| {
            let (control, data) = pair::open(offer, inject, &mut setup)?;
            // This exchange also keeps any rank from sending before every other can receive.
            let max_message = setup.least(control.max_message)?;
            let now = Instant::now();
            let network = Self {
                meter: (data.endpoint.info.rules.carrier == Carrier::Tcp).then(|| Meter::new(now)),
                is_ignoring_probes: false,
                strays: Contexts::new(1),
                warnings,
                is_shared: Rc::ptr_eq(&control.endpoint, &data.endpoint),
                placement,
                control,
                data,
                max_message,
                watchdog,
                directory,
                probes,
                close_probes_at: now,
                ticks_without_descriptors: 0,
                draining: Cell::new(false),
                active: false,
                last_active: now,
                armed: false,
                last_served: now,
                streak: 0,
            };
            if network.data.endpoint.info.rules.uses_sockets() {
                network.await_stray()?;
            }
            Ok(network)
        })
    }

    fn await_stray(&self) -> Result<()> {
        // SAFETY: there is no buffer, and the context is free and outlives the endpoint.
        unsafe { self.data.endpoint.receive(null_mut(), 0, null_mut(), self.strays.get(0)) }
            .map(drop)
    }

    #[inline]
    pub fn try_send(&mut self, peer: Rank, head: &[u8], body: Body<'_>) -> Result<bool> {
        self.active = true;
        self.control.try_send(peer, head, body)
    }

    #[inline]
    pub fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let mut found = self.poll_control(sink)?;
        // Over tcp a poll is a system call, which a message that has arrived should not wait for.
        if found && self.streak < 3 {
            self.streak += 1;
        } else {
            self.streak = 0;
            let now = Instant::now();
            found |= !self.is_shared && self.poll_data(sink, now)?;
            self.run_timers(now, !found)?;
        }
        self.active |= found;
        Ok(found)
    }

    #[inline]
    fn poll_control(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let mut batch: Batch = [MaybeUninit::uninit(); _];
        let target = |context| self.control.target(context).or(self.data.target(context));
        let completions = self.control.endpoint.poll(&mut batch, target)?;
        self.control.handle(completions, sink, &mut self.watchdog)?;
        if self.is_shared {
            self.data.handle(completions, sink, &mut self.watchdog)?;
        }
        Ok(!completions.is_empty())
    }

    /// A peer's put or get that the provider serves in software leaves no completion here, so this
    /// rank would seem idle and fall asleep between two of them. Only an armed descriptor shows
    /// one. While they keep coming, it is armed now and then, and watched in place of the queue.
    #[inline]
    fn poll_data(&mut self, sink: &mut dyn Sink, now: Instant) -> Result<bool> {
        let since = now - self.last_served;
        let watching = (WATCH_FROM..WATCH_UNTIL).contains(&since) && self.data.is_drained();
        let served = self.armed && self.data.endpoint.is_signalled();
        if served {
            self.last_served = now;
            sink.served();
        } else if self.armed && watching {
            return Ok(false);
        }
        let mut batch: Batch = [MaybeUninit::uninit(); _];
        let completions =
            self.data.endpoint.poll(&mut batch, |context| self.data.target(context))?;
        self.data.handle(completions, sink, &mut self.watchdog)?;
        if completions.iter().any(|it| self.strays.index(it.op_context).is_some()) {
            self.data.endpoint.count_drop();
            self.await_stray()?;
        }
        self.armed = watching && !served && matches!(self.data.endpoint.arm(), Armed::Wait(_));
        Ok(served || !completions.is_empty())
    }

    /// Follows a poll. `is_idle` says whether that found nothing.
    fn run_timers(&mut self, now: Instant, is_idle: bool) -> Result<()> {
        if is_idle && now >= self.close_probes_at {
            self.close_probes_at = now + CLOSE_PROBES_EVERY;
            let has_probes = self.probes.has_probes();
            self.is_ignoring_probes = has_probes && self.is_link_busy(now);
            if has_probes && !self.is_ignoring_probes {
                self.probes.close_probes();
            }
        }
        let due = now >= self.watchdog.due();
        self.ask_for_receipts(due)?;
        if due {
            let is_idle = is_idle && !(self.watchdog.is_probing() && self.is_link_busy(now));
            let awaited = self.control.unconfirmed().iter().copied().chain(self.data.awaited());
            let transit = |peer| transit(&self.control, &self.data, peer);
            let probe = |peer| self.directory.probe(peer);
            self.watchdog.tick(now, awaited, is_idle, transit, probe).map_err(|mut error| {
                if let Error::Peer { cause, .. } = &mut error {
                    *cause += &self.control.endpoint.last_fault();
                }
                error
            })?;
            self.check_descriptors()?;
        }
        Ok(())
    }

    fn is_link_busy(&mut self, now: Instant) -> bool {
        self.meter.as_mut().is_some_and(|meter| meter.is_busy(now))
    }

    pub fn is_poll_cheap(&self) -> bool {
        !self.data.endpoint.info.rules.uses_sockets()
    }

    /// A provider that cannot accept a connection says nothing, and the peer's probe cannot be
    /// accepted either, so the peer would take this rank for paused and wait for ever.
    fn check_descriptors(&mut self) -> Result<()> {
        let lacking = self.probes.fd().is_none();
        self.ticks_without_descriptors =
            if lacking { self.ticks_without_descriptors + 1 } else { 0 };
        match self.ticks_without_descriptors < TICKS_WITHOUT_DESCRIPTORS {
            true => Ok(()),
            false => self.data.endpoint.domain.check("accept a connection", -libc::EMFILE as isize),
        }
    }

    fn ask_for_receipts(&mut self, due: bool) -> Result<()> {
        if self.draining.take() || due {
            self.active |= !self.control.is_drained();
            self.control.query_all()?;
        }
        Ok(())
    }

    pub fn prepare_sleep(&mut self) -> Result<Sleep> {
        self.data.flush()?;
        self.ask_for_receipts(false)?;
        let now = Instant::now();
        if std::mem::take(&mut self.active) || !self.data.is_drained() {
            self.last_active = now;
        }
        let quiet = now - self.last_active;
        let mut timeout = quiet.clamp(FIRST_NAP, TICK);
        // A probe that ends the sleep is closed by the next poll.
        let mut readable = Vec::from_iter(self.probes.fd().filter(|_| !self.is_ignoring_probes));
        self.close_probes_at = now;
        for endpoint in [&self.control.endpoint, &self.data.endpoint] {
            match endpoint.arm() {
                Armed::Busy => return Ok(Sleep::Busy),
                Armed::Wait(fd) => readable.push(fd),
                Armed::Blind => timeout = (quiet / 8).clamp(BLIND_NAPS.0, BLIND_NAPS.1),
            }
        }
        self.armed = true;
        Ok(Sleep::Until { readable, timeout: Some(timeout) })
    }

    pub fn is_drained(&self) -> bool {
        let drained = self.control.is_drained();
        self.draining.set(!drained);
        drained && self.data.is_drained()
    }

    /// Where an endpoint cannot be closed safely, it is left to the process's end. It touches no
    /// memory of the client's once that is deregistered.
    pub fn close(mut self) {
        /// They stay reachable, so that a leak checker passes over them.
        static LEFT_OPEN: Mutex<Vec<Network>> = Mutex::new(Vec::new());
        self.data.deregister_all();
        if !self.data.endpoint.info.rules.closes.0 {
            let _ = LEFT_OPEN.lock().map(|mut list| list.push(self));
        } else if self.is_shared {
            // It must close before either side's memory is freed.
            self.control.deregister_all();
            // SAFETY: both sides are only dropped after this.
            unsafe { self.control.endpoint.ep.close() };
        }
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let of_data = if self.is_shared { 0 } else { self.data.endpoint.drops() };
        let both = [
            ("drops", self.control.endpoint.drops() + of_data),
            ("endpoints", 2 - u64::from(self.is_shared)),
        ];
        [&self.control.counters()[..], &self.data.counters(), &both].concat()
    }

    pub fn waiting_for(&self) -> Vec<String> {
        let mut peers: BTreeMap<_, _> =
            self.control.unconfirmed().iter().map(|peer| (*peer, ("unconfirmed", 0))).collect();
        for peer in self.data.awaited() {
            peers.entry(peer).or_insert(("confirmed", 0)).1 += 1;
        }
        let line = |(peer, (messages, transfers))| {
            let silence = self.watchdog.describe(peer);
            format!("rank {peer}: messages {messages}, {transfers} transfers open, {silence}")
        };
        peers.into_iter().map(line).collect()
    }
}
