//! Traffic with peers that have no connection, in a job that has more peers than places.
//!
//! Messages go in datagrams, under the [`reliable`](gasline_conduit::reliable) protocol. Puts and
//! gets are declined, so the runtime sends them as messages, and atomics are [relayed](relay).
//!
//! A peer's messages stay in order as they change path:
//!
//! - To a connection: none is posted on it until those in datagrams have been acknowledged.
//! - From one: none goes in a datagram until it has been closed. The peer may not yet have read all
//!   that came on it, so it drops the datagrams until it has, and they are sent again.

mod demand;
mod note;
mod places;
mod relay;
mod wire;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gasline_conduit::reliable::{Endpoint, Message, NEVER, Time};
use gasline_conduit::{Body, Error, Rank, Result, Setup, Sink, Transit, Watchdog};

use super::link::{LinkId, State};
use super::memory::RailPool;
use super::rail::Purpose;
use super::socket::{Capacity, Socket};
use super::verbs::{AddressHandle, immediate_word, sys};
use super::{Ibv, MAX_RAILS};
use demand::Demand;
use note::{Kind, MESSAGE, Note};
use places::Places;
use relay::Relays;
use wire::{Address, Fault, Stamp, Way, Wire};

/// The bytes of copies that the protocol may keep in each direction, which channels divide.
const BUDGET: usize = 8 << 20;

/// One poll in this many reads the clock, if a timer is set.
const POLLS_PER_LOOK: u32 = 8;

/// The last of the runtime's messages that went to a peer in datagrams, until it is known to have
/// arrived.
#[derive(Clone, Copy, Default)]
struct LastMessage {
    is_outstanding: bool,
    /// Whether its acknowledgement has been asked for.
    is_hurried: bool,
    /// How many notes have followed it.
    notes: u16,
}

/// The state of that traffic.
pub struct Unconnected {
    endpoint: Endpoint<Wire>,
    /// For each rank.
    last_messages: Vec<LastMessage>,
    /// Notes that the protocol had no room for.
    unsent: HashMap<Rank, VecDeque<Note>>,
    /// Notes that have come, and their senders.
    unread: Vec<(Rank, Note)>,
    places: Places,
    relays: Relays,
    watchdog: Watchdog,
    /// The peers that the watchdog has, each with the time at which it fell silent.
    suspects: BTreeMap<Rank, Time>,
    /// Where the start of a message is put together.
    head: Vec<u8>,
    /// Whether the protocol has been given anything since its last flush.
    is_unflushed: bool,
    polls: u32,
    start: Instant,
}

fn since(start: Instant) -> Time {
    start.elapsed().as_nanos() as Time
}

impl Unconnected {
    /// Collective.
    pub fn open(ibv: &Ibv, setup: &mut Setup<'_>) -> Result<Self> {
        let Ibv { rails, peers, plan, sizes, rank, .. } = ibv;
        let mine = &plan.ranks[*rank as usize].addresses;
        let mut sockets = Vec::new();
        let mut numbers = [0u32; MAX_RAILS];
        for (index, rail) in rails.iter().enumerate() {
            let is_used = peers.iter().any(|peer| peer.primary() == index);
            let capacity = Capacity { size: mine[index].mtu_bytes(), ..sizes.datagrams };
            let socket = is_used.then(|| Socket::new(rail, Purpose::Traffic, capacity, ibv.job));
            let socket = socket.transpose()?;
            numbers[index] = socket.as_ref().map_or(0, Socket::number);
            sockets.push(socket);
        }
        let gathered = (setup.allgather)(bytemuck::bytes_of(&numbers))?;
        let way = |peer: usize| {
            let numbers = bytemuck::try_pod_read_unaligned::<[u32; MAX_RAILS]>(&gathered[peer]);
            let numbers = numbers.map_err(|_| super::plan::other_build(peer))?;
            let rail = peers[peer].primary();
            let size = mine[rail].mtu_bytes().min(plan.ranks[peer].addresses[rail].mtu_bytes());
            let number = numbers[rail];
            Ok(Way {
                address: Address::Unknown,
                number,
                size: size as u16,
                generation: 0,
                rail: rail as u8,
            })
        };
        let wire = Wire {
            sockets,
            ways: (0..peers.len()).map(way).collect::<Result<_>>()?,
            unknown: Vec::new(),
            fault: None,
            rank: *rank,
            max_message: 1 + sizes.message,
            window: sizes.datagram_window,
        };
        // The channels have keys of their own, so one secret serves them all.
        let budget = BUDGET / setup.channel.count.min(4);
        let endpoint = Endpoint::new(*rank, peers.len(), &setup.secret, budget, wire);
        let start = Instant::now();
        let demand = Demand::new(peers.len(), rails.len(), ibv.connections.bound, start);
        Ok(Self {
            endpoint,
            last_messages: vec![LastMessage::default(); peers.len()],
            unsent: HashMap::new(),
            unread: Vec::new(),
            places: Places::new(demand, start),
            relays: Relays::new(RailPool::new(&rails[plan.home(*rank)], sizes.link_depth, 8)?),
            watchdog: Watchdog::new(peers.len(), ibv.settings.peer_timeout),
            suspects: BTreeMap::new(),
            head: Vec::new(),
            is_unflushed: false,
            polls: 0,
            start,
        })
    }

    fn try_send(&mut self, peer: Rank, head: &[u8], body: Body<'_>) -> bool {
        if !self.endpoint.network.has_address(peer) {
            return false;
        }
        self.head.clear();
        self.head.push(MESSAGE);
        self.head.extend_from_slice(head);
        let message = Message::Parts(&self.head, body, Body::EMPTY);
        let is_taken = self.endpoint.send(peer, message, || since(self.start));
        if is_taken {
            let last = LastMessage { is_outstanding: true, ..Default::default() };
            self.last_messages[peer as usize] = last;
        }
        self.is_unflushed = true;
        is_taken
    }

    fn try_tell(&mut self, peer: Rank, note: &Note) -> bool {
        if !self.endpoint.network.has_address(peer) {
            return false;
        }
        let message = Message::Parts(bytemuck::bytes_of(note), Body::EMPTY, Body::EMPTY);
        let is_taken = self.endpoint.send(peer, message, || since(self.start));
        let notes = &mut self.last_messages[peer as usize].notes;
        *notes = notes.saturating_add(is_taken.into());
        self.is_unflushed = true;
        is_taken
    }

    /// Whether a message on a connection could overtake one in datagrams. If so, this hurries the
    /// acknowledgement.
    #[inline]
    fn could_be_overtaken(&mut self, peer: Rank) -> bool {
        let last = &mut self.last_messages[peer as usize];
        last.is_outstanding =
            last.is_outstanding && self.endpoint.backlog(peer) > last.notes.into();
        if last.is_outstanding && !std::mem::replace(&mut last.is_hurried, true) {
            self.endpoint.ping(peer);
            self.endpoint.flush(since(self.start));
        }
        last.is_outstanding
    }

    /// Counts a work request of `len` bytes on a connection, by the messages that it stands for.
    #[inline]
    pub fn note_use(&mut self, id: LinkId, opcode: sys::ibv_wr_opcode, len: usize) {
        let is_message = opcode == sys::IBV_WR_SEND_WITH_IMM;
        self.places.demand.add(id, if is_message { 1 } else { 2 + (len >> 13) as u32 });
    }

    /// Notes that the connection for the messages of `peer` has been closed.
    pub fn note_closed(&mut self, peer: Rank, generation: u16) {
        self.endpoint.network.ways[peer as usize].generation = generation as u8;
    }

    /// Takes the address that the connector has found.
    pub fn learn_address(&mut self, peer: Rank, address: Arc<AddressHandle>) {
        self.endpoint.network.ways[peer as usize].address = Address::Known(address);
    }

    /// Frees the buffer of a datagram that has left.
    pub fn sent(&mut self, rail: usize, index: u32) {
        self.endpoint.network.sockets[rail].iter_mut().for_each(|socket| socket.sent(index));
    }

    /// Whether all that was sent is known to have arrived, and no atomic is under way.
    pub fn is_drained(&self) -> bool {
        self.endpoint.is_drained() && self.unsent.is_empty() && !self.relays.is_busy()
    }

    /// What is awaited of `peer`, for a hang report.
    pub fn describe(&self, peer: Rank) -> Option<String> {
        if matches!(self.endpoint.network.ways[peer as usize].address, Address::Awaited) {
            return Some("the kernel to find a route".into());
        }
        let count = Some(self.endpoint.backlog(peer)).filter(|count| *count > 0)?;
        Some(format!("{count} messages in datagrams ({})", self.watchdog.describe(peer)))
    }

    /// Its part of `--stats`.
    pub fn counters(&self) -> gasline_conduit::reliable::Counters {
        self.endpoint.counters
    }

    /// Sends the acknowledgements that peers may be waiting for, and destroys the sockets.
    pub fn close(&mut self) {
        self.endpoint.settle(since(self.start));
        self.endpoint.network.sockets.fill_with(|| None);
    }
}

impl Ibv {
    fn unconnected(&mut self) -> &mut Unconnected {
        self.unconnected.as_deref_mut().expect("only a job past the bound comes here")
    }

    fn state(&self, id: LinkId) -> Option<&State> {
        self.peers[id.peer as usize].links[id.rail].as_ref().map(|link| &link.state)
    }

    /// Whether work for connection `id` should go another way, since that is not ready.
    #[inline]
    pub(super) fn lacks(&self, id: LinkId) -> bool {
        self.unconnected.is_some()
            && id.peer != self.rank
            && !matches!(self.state(id), Some(State::Ready | State::Failed(_)))
    }

    /// Whether a put or get of `len` bytes should go in messages.
    #[inline]
    pub(super) fn declines(&self, peer: Rank, len: usize) -> bool {
        self.unconnected.is_some()
            && self.lacks(LinkId { peer, rail: self.peers[peer as usize].primary() })
            && len < self.sizes.worth_connecting
    }

    /// Sends or refuses a message for connection `id`, or returns `None` if it may go on that.
    pub(super) fn send_unconnected(
        &mut self,
        id: LinkId,
        head: &[u8],
        body: Body<'_>,
    ) -> Option<bool> {
        if !self.lacks(id) {
            return self.unconnected().could_be_overtaken(id.peer).then_some(false);
        }
        let is_taken = !matches!(self.state(id), Some(State::Draining | State::Closing))
            && !self.transfers.is_starting_unstriped_put(id.peer)
            && self.unconnected().try_send(id.peer, head, body);
        if is_taken {
            self.counts.unconnected_sends += 1;
            self.note_lack(id);
        }
        Some(is_taken)
    }

    /// Sends a note, now or when there is room.
    fn tell(&mut self, peer: Rank, note: Note) {
        let unconnected = self.unconnected();
        if unconnected.unsent.contains_key(&peer) || !unconnected.try_tell(peer, &note) {
            unconnected.unsent.entry(peer).or_default().push_back(note);
        }
    }

    /// Takes the datagram that `completion` reports in a buffer of a rail's socket.
    pub(super) fn receive_datagram(
        &mut self,
        rail: usize,
        index: u32,
        completion: &sys::ibv_wc,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let Stamp { source, generation } = Stamp::from_word(immediate_word(completion));
        let is_early = self.peers.get(source as usize).is_none_or(|peer| {
            let is_unread = peer.links[rail].as_ref().is_some_and(|link| !link.has_last_message);
            is_unread && generation == peer.generations[rail].wrapping_add(1) as u8
        });
        self.counts.drops += u64::from(is_early);
        let Unconnected { endpoint, unread, is_unflushed, start, .. } = self.unconnected();
        if let Some(socket) = endpoint.network.sockets[rail].as_ref().filter(|_| !is_early) {
            // SAFETY: this is the buffer's completion, and it is reposted below.
            let bytes = unsafe { socket.datagram(index, completion.byte_len) };
            endpoint.receive(bytes, since(*start), |source, message| match message {
                [MESSAGE, rest @ ..] => sink.message(source, rest),
                _ => {
                    unread.extend(bytemuck::try_pod_read_unaligned(message).map(|it| (source, it)))
                }
            });
            *is_unflushed = true;
        }
        let posted = endpoint.network.sockets[rail].iter().try_for_each(|it| it.repost(index));
        posted.map_err(|cause| self.rails[rail].port.failure("post a receive", cause))
    }

    fn read_notes(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let mut unread = std::mem::take(&mut self.unconnected().unread);
        for (peer, note) in unread.drain(..) {
            let id = LinkId { peer, rail: note.rail.into() };
            match note.kind().filter(|_| id.rail < self.rails.len()) {
                Some(Kind::Offer) => self.take_offer(id, note.number)?,
                Some(answer @ (Kind::Accept | Kind::Decline | Kind::Later)) => {
                    self.take_answer(id, answer)?;
                }
                Some(Kind::Yield) => self.consider_yielding(id, note.number),
                Some(Kind::Add | Kind::CompareSwap) => {
                    self.unconnected().relays.accept(peer, note);
                    sink.served();
                }
                Some(Kind::Fetched) => self.take_fetched(note, sink),
                None => self.counts.drops += 1,
            }
        }
        self.unconnected().unread = unread;
        Ok(())
    }

    /// Acts on what has come, and runs the timers. It follows a poll, and `is_idle` says whether
    /// that found nothing.
    pub(super) fn tend_unconnected(&mut self, is_idle: bool, sink: &mut dyn Sink) -> Result<()> {
        if !self.unconnected().unread.is_empty() {
            self.read_notes(sink)?;
        }
        self.post_relayed()?;
        let unconnected = self.unconnected();
        if !unconnected.unsent.is_empty() {
            // An acknowledgement may free its room only at a flush.
            unconnected.endpoint.flush_promptly(|| since(unconnected.start));
            let mut unsent = std::mem::take(&mut unconnected.unsent);
            unsent.retain(|peer, notes| {
                while notes.pop_front_if(|note| unconnected.try_tell(*peer, note)).is_some() {}
                !notes.is_empty()
            });
            unconnected.unsent = unsent;
        }
        self.flush_unconnected()?;
        let unconnected = self.unconnected();
        unconnected.polls = unconnected.polls.wrapping_add(1);
        if unconnected.polls.is_multiple_of(POLLS_PER_LOOK)
            && unconnected.endpoint.next_timer() != NEVER
        {
            unconnected.endpoint.expire(since(unconnected.start));
            self.watch_silent_peers(is_idle)?;
        }
        Ok(())
    }

    /// Sends what the protocol has been given.
    pub(super) fn flush_unconnected(&mut self) -> Result<()> {
        let Unconnected { endpoint, is_unflushed, start, .. } = self.unconnected();
        if std::mem::take(is_unflushed) {
            endpoint.flush_promptly(|| since(*start));
        }
        if let Some(Fault { rail, cause }) = endpoint.network.fault.take() {
            return Err(self.rails[rail].port.failure("send a datagram", cause));
        }
        while let Some(peer) = self.unconnected().endpoint.network.unknown.pop() {
            self.look_up(LinkId { peer, rail: self.peers[peer as usize].primary() });
        }
        Ok(())
    }

    /// Runs the timers ahead of a sleep, and returns the time to the next.
    pub(super) fn settle_unconnected(&mut self) -> Result<Option<Duration>> {
        self.flush_unconnected()?;
        let unconnected = self.unconnected();
        let now = since(unconnected.start);
        unconnected.endpoint.expire(now);
        let due = unconnected.endpoint.next_timer();
        // The poll that follows the sleep runs the timers.
        unconnected.polls = POLLS_PER_LOOK - 1;
        let due = (due != NEVER).then(|| Duration::from_nanos(due.saturating_sub(now)));
        let is_watching = !unconnected.suspects.is_empty();
        Ok(due.into_iter().chain(is_watching.then_some(gasline_conduit::TICK)).min())
    }

    /// Gives up on a peer that has acknowledged nothing for too long, and is not just paused.
    fn watch_silent_peers(&mut self, is_idle: bool) -> Result<()> {
        let Some(unconnected) = &mut self.unconnected else { return Ok(()) };
        let Unconnected { endpoint, suspects, watchdog, is_unflushed, .. } = &mut **unconnected;
        if suspects.is_empty() && !endpoint.has_suspects() || Instant::now() < watchdog.due() {
            return Ok(());
        }
        suspects.retain(|&rank, since| endpoint.silent_since(rank) == Some(*since));
        for rank in endpoint.take_suspects() {
            if let Some(since) = endpoint.silent_since(rank)
                && suspects.insert(rank, since).is_none()
            {
                watchdog.forget(rank);
            }
        }
        // Silence means something only if the peer has been asked to answer.
        suspects.keys().for_each(|rank| endpoint.ping(*rank));
        *is_unflushed = true;
        let awaited = suspects.keys().copied();
        let probe = |peer| self.directory.probe(peer);
        match watchdog.tick(Instant::now(), awaited, is_idle, |_| Transit::NONE, probe) {
            Err(Error::Peer { rank, cause }) => {
                let port = &self.rails[self.peers[rank as usize].primary()].port;
                let cause = format!("datagrams on {port} (see GASLINE_IBV_PORTS) had {cause}");
                Err(port.fault().map_or(Error::Peer { rank, cause }, Error::Local))
            }
            other => other.and_then(|()| self.flush_unconnected()),
        }
    }
}
