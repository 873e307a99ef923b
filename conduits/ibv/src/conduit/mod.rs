//! The conduit's state, its start-up and its poll loop.

mod batch;
mod connect;
mod counts;
mod link;
mod listener;
mod memory;
mod messages;
mod plan;
mod ports;
mod rail;
mod rdma;
mod settings;
mod verbs;

use std::time::Instant;

use bytemuck::Zeroable;
use gasline_conduit::transfer::{self, Limits, Transfers};
use gasline_conduit::{
    Buffers, Conduit, Error, Probe, Quota, Rank, Rdma, Result, Setup, Sink, Sleep, Watchdog,
    liveness, memlock, reserve_descriptors,
};

use batch::Batch;
use connect::ConnectionRequest;
use counts::Counts;
use link::Link;
use listener::Listener;
use memory::{RailPool, Region};
use plan::{Address, Plan, RankAddress, Sizes};
use ports::Port;
use rail::{Rail, Tag};
use settings::Settings;
use verbs::{status_text, sys};

/// The most ports that a job uses on a host.
const MAX_RAILS: usize = 4;

/// The most completions that one poll takes from a rail.
const POLL_BATCH: usize = 32;

/// Polls that find nothing, between two looks for the probes of peers. A look is a system call.
const IDLE_POLLS: u32 = 4096;

/// The descriptors that a channel needs for its devices and for probes.
const DESCRIPTORS: u64 = 64;

/// Lists the ports that a job would use.
pub fn probe() -> Result<Probe> {
    memlock::raise_limit();
    let ports = ports::choose(&Settings::read()?)?;
    let mut detail = ports.iter().map(Port::describe).collect::<Vec<_>>().join(", ");
    if let Some(limit) = memlock::limit() {
        detail += &format!("; locked memory is limited to {} KiB", limit / 1024);
    }
    Ok(Probe {
        detail,
        accelerated: ports.iter().all(Port::is_hardware),
        nics: ports::homes(&ports),
        // Each channel's registration of the segment counts against the limit.
        affordable_channels: if memlock::available().is_some() { 1 } else { usize::MAX },
    })
}

/// Opens the rails and learns every rank's addresses. It connects to nobody.
pub fn open(mut setup: Setup<'_>) -> Result<Box<dyn Conduit>> {
    memlock::raise_limit();
    reserve_descriptors(DESCRIPTORS);
    let Setup { rank, hosts, channel, .. } = setup;
    let settings = Settings::read()?;
    let mut sizes = Sizes::new(hosts.len(), channel.count, setup.small_buffers)?;
    // Handshakes travel in the clear, so they carry a fold of the secret, not the secret.
    let [low, high]: [u64; 2] = bytemuck::cast(setup.secret);
    let job = low ^ high;

    let ports = ports::choose(&settings)?;
    let place = hosts[..rank as usize].iter().filter(|host| **host == hosts[rank as usize]).count();
    let home = ports::home(&ports, place + channel.index) as u16;
    let mut mine = RankAddress { rails: ports.len() as u16, home, ..RankAddress::zeroed() };
    let (mut rails, mut listeners) = (Vec::new(), Vec::new());
    for (port, address) in ports.into_iter().zip(&mut mine.addresses) {
        tracing::debug!(port = port.describe(), "opening");
        let rail = Rail::new(port, &sizes, hosts.len())?;
        let listener = Listener::new(&rail, sizes.handshakes, job)?;
        *address = Address::new(&rail.port, listener.number());
        rails.push(rail);
        listeners.push(listener);
    }

    let plan = Plan::new(&(setup.allgather)(bytemuck::bytes_of(&mine))?)?;
    let (watchdog, probes) = Watchdog::open(&mut setup)?;
    listeners.truncate(plan.rails);
    rails.truncate(plan.rails);
    sizes.message = sizes.message.min(plan.max_piece);
    let new_peer = |peer| Peer::new(plan.primary(rank, peer), sizes.window);
    let peers: Vec<_> = (0..hosts.len() as Rank).map(new_peer).collect();
    for (index, rail) in rails.iter_mut().enumerate() {
        if peers.iter().any(|peer| peer.primary() == index) {
            rail.listen(&sizes)?;
        }
    }
    // An adapter may acknowledge a write that is still on its way to memory. What comes later
    // through the same adapter stays behind it, but what comes through another may not.
    let can_overtake = rails.len() > 1 && rails.iter().any(|rail| rail.port.is_hardware());
    Ok(Box::new(Ibv {
        transfers: transfers(&rails, &sizes, &plan)?,
        discards: rails.iter().map(|rail| RailPool::new(rail, 1, 8)).collect::<Result<_>>()?,
        creditors: Vec::with_capacity(peers.len().min(sizes.receives as usize)),
        listeners,
        peers,
        rails,
        batch: Batch::new(),
        completions: Box::new([Default::default(); POLL_BATCH]),
        held: None,
        connecting: Vec::new(),
        watchdog,
        probes,
        idle_polls: 0,
        log: Vec::new(),
        unfinished: 0,
        counts: Counts::default(),
        rank,
        job,
        plan,
        sizes,
        fenced_puts: settings.fenced_puts.unwrap_or(can_overtake),
        channels: channel.count,
    }))
}

fn transfers(rails: &[Rail], sizes: &Sizes, plan: &Plan) -> Result<Transfers<Region>> {
    let (ranks, registrar) = (plan.ranks.len(), memory::registrar(rails));
    let class = |&(count, size)| Buffers::new(Quota::new(ranks, count, 1), size, &registrar);
    let piece = sizes.piece.min(plan.max_piece);
    let limits = Limits { piece, rails: rails.len(), stripe: sizes.stripe };
    Ok(Transfers::new(ranks, limits, sizes.pools.iter().map(class).collect::<Result<_>>()?))
}

/// What this rank keeps for another, connected or not.
struct Peer {
    links: [Option<Box<Link>>; MAX_RAILS],
    primary: u8,
    /// Messages that this rank may send to it.
    credits: u8,
    /// Credits that this rank has yet to return.
    owed: u8,
    /// Whether it is in `Ibv::creditors`.
    is_creditor: bool,
}

impl Peer {
    fn new(primary: usize, window: u32) -> Self {
        let (links, primary, credits) = (Default::default(), primary as u8, window as u8);
        Self { links, primary, credits, owed: 0, is_creditor: false }
    }

    /// The rail for its messages, and for transfers that are not striped.
    #[inline]
    fn primary(&self) -> usize {
        self.primary.into()
    }

    /// A connection that has been made.
    #[inline]
    fn link(&mut self, rail: usize) -> &mut Link {
        self.links[rail].as_deref_mut().expect("the link was made before it was used")
    }
}

/// The open conduit. Queue pairs come first, so that they are dropped before what they use.
struct Ibv {
    listeners: Vec<Listener>,
    peers: Vec<Peer>,
    /// Its bounce buffers also hold the messages that are not inline.
    transfers: Transfers<Region>,
    /// For each rail, a place for bytes that are fetched only for the effect of fetching them.
    discards: Vec<RailPool>,
    rails: Vec<Rail>,

    batch: Batch,
    completions: Box<[sys::ibv_wc; POLL_BATCH]>,
    /// A completion that `prepare_sleep` found, and its rail.
    held: Option<(usize, sys::ibv_wc)>,
    connecting: Vec<ConnectionRequest>,
    /// Peers that may be owed half a window.
    creditors: Vec<Rank>,
    /// Times the requests to connect. Once a peer is connected, the adapters do that.
    watchdog: Watchdog,
    probes: liveness::Listener,
    /// Polls that found nothing, since probes were last closed.
    idle_polls: u32,
    /// Lines for the next poll to hand over.
    log: Vec<String>,
    /// Work requests under way, but for those that only return credits.
    unfinished: usize,
    counts: Counts,

    rank: Rank,
    job: u64,
    plan: Plan,
    sizes: Sizes,
    /// Whether each write is read back before it counts as complete.
    fenced_puts: bool,
    channels: usize,
}

// SAFETY: the pointers are to buffers that the runtime lends to the conduit, not to a thread.
// Every clone of the registrar's `Rc` is inside this value.
unsafe impl Send for Ibv {}

impl Ibv {
    #[inline]
    fn complete(&mut self, rail: usize, done: &sys::ibv_wc, sink: &mut dyn Sink) -> Result<()> {
        match (Tag::from_id(done.wr_id), done.status) {
            (Tag::Work { peer, sequence }, status) => {
                self.retire((peer, rail), sequence, status, sink)
            }
            (Tag::Message(index), sys::IBV_WC_SUCCESS) => self.receive(rail, index, done, sink),
            // A connection broke in the middle of a message. Its send queue reports why.
            (Tag::Message(index), sys::IBV_WC_WR_FLUSH_ERR) => self.rails[rail].repost(index),
            (Tag::DatagramIn(index), sys::IBV_WC_SUCCESS) => {
                self.receive_handshake(rail, index, done.byte_len)
            }
            (Tag::DatagramOut(index), sys::IBV_WC_SUCCESS) => {
                self.listeners[rail].sent(index);
                Ok(())
            }
            (_, status) => {
                let cause = std::io::Error::other(status_text(status)?);
                Err(self.rails[rail].failure("exchange messages", cause))
            }
        }
    }

    fn poll_failure(&self, rail: usize) -> impl Fn(std::io::Error) -> Error {
        move |cause| self.rails[rail].failure("wait for completions", cause)
    }
}

impl Conduit for Ibv {
    fn max_message(&self, _: Rank) -> usize {
        self.sizes.message
    }

    fn poll_time(&self) -> std::time::Duration {
        gasline_conduit::MEMORY_POLL
    }

    fn try_send(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Result<bool> {
        self.send(peer, head, body)
    }

    fn flush(&mut self) -> Result<()> {
        self.post_batch()
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let mut found = false;
        if let Some((rail, done)) = self.held.take() {
            found = true;
            self.complete(rail, &done, sink)?;
        }
        for rail in 0..self.rails.len() {
            let count = self.rails[rail].adapter.poll(&mut self.completions[..]);
            for at in 0..count.map_err(self.poll_failure(rail))? {
                found = true;
                let done = self.completions[at];
                self.complete(rail, &done, sink)?;
            }
        }
        self.return_credits()?;
        transfer::resume(self)?;
        if !self.connecting.is_empty() {
            self.repeat_requests(!found)?;
        }
        self.idle_polls += u32::from(!found);
        if self.idle_polls >= IDLE_POLLS {
            self.idle_polls = 0;
            self.probes.close_probes();
        }
        while !self.log.is_empty() {
            sink.log(self.log.remove(0));
        }
        self.post_batch()?;
        Ok(found)
    }

    fn prepare_sleep(&mut self) -> Result<Sleep> {
        self.post_batch()?;
        if self.held.is_some() {
            return Ok(Sleep::Busy);
        }
        let mut readable = Vec::with_capacity(self.rails.len() + 1);
        for (index, rail) in self.rails.iter().enumerate() {
            readable.push(rail.adapter.arm().map_err(self.poll_failure(index))?);
            // A completion from before the arming raises no event, and a queue cannot be peeked.
            let mut early = [Default::default()];
            if rail.adapter.poll(&mut early).map_err(self.poll_failure(index))? > 0 {
                self.held = Some((index, early[0]));
                return Ok(Sleep::Busy);
            }
        }
        // A probe that ends the sleep is closed by the next poll that finds nothing.
        readable.extend(self.probes.fd());
        self.idle_polls = IDLE_POLLS - 1;
        let due = self.connecting.iter().map(|request| request.due.min(self.watchdog.due())).min();
        let due = due.map(|due| due.saturating_duration_since(Instant::now()));
        let reviews = self.rails.iter_mut().filter_map(|rail| rail.requests.review());
        let timeout = reviews.chain(self.transfers.review()).chain(due).min();
        Ok(Sleep::Until { readable, timeout })
    }

    fn is_drained(&self) -> bool {
        self.unfinished == 0 && self.transfers.is_empty()
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        const NAMES: [&str; MAX_RAILS] =
            ["rail0_bytes", "rail1_bytes", "rail2_bytes", "rail3_bytes"];
        let mut list = self.counts.list();
        let transfer::Counts { bounced, striped, .. } = self.transfers.counts;
        list.extend([("bounced", bounced), ("striped", striped)]);
        list.extend(NAMES.into_iter().zip(self.rails.iter().map(|rail| rail.bytes)));
        list
    }

    fn waiting_for(&self) -> Vec<String> {
        let describe = |(rank, peer): (usize, &Peer)| {
            let pending: usize = peer.links.iter().flatten().map(|link| link.pending.len()).sum();
            let connecting = self.connecting.iter().any(|request| request.peer as usize == rank);
            let waits = [
                connecting.then(|| {
                    format!(
                        "an answer to a request to connect ({})",
                        self.watchdog.describe(rank as Rank)
                    )
                }),
                (peer.credits == 0).then(|| "receive credits".to_owned()),
                (pending > 0).then(|| format!("{pending} work requests")),
            ];
            let waits: Vec<_> = waits.into_iter().flatten().collect();
            (!waits.is_empty()).then(|| format!("rank {rank}: {}", waits.join(", ")))
        };
        self.peers.iter().enumerate().filter_map(describe).collect()
    }

    fn close(&mut self) {
        // After this no adapter can touch the client's memory.
        self.listeners.clear();
        self.peers.clear();
        self.transfers.deregister();
    }
}
