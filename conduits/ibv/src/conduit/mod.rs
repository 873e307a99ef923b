//! The conduit's state and its poll loop.

mod batch;
mod bound;
mod choice;
mod connect;
mod connector;
mod counts;
mod events;
mod link;
mod listener;
mod memory;
mod messages;
mod open;
mod plan;
mod ports;
mod rail;
mod rdma;
mod settings;
mod site;
mod socket;
mod unconnected;
mod verbs;

use std::sync::Arc;

use gasline_conduit::transfer::{self, Transfers};
use gasline_conduit::{
    Body, Conduit, Error, Placement, Rank, Rdma, Result, Sink, Sleep, TICK, Watchdog, liveness,
};

use batch::Batch;
use bound::Connections;
use connector::Connector;
use counts::Counts;
use link::{Link, LinkId};
use listener::Listener;
use memory::{RailPool, Rails, Region};
pub use open::{channels_for_nics, open, probe};
use plan::{Plan, Sizes};
use rail::{Purpose, Rail, Tag};
use settings::Settings;
use unconnected::Unconnected;
use verbs::{status_text, sys};

/// The most ports that a channel uses.
const MAX_RAILS: usize = 4;

/// The most completions that one poll takes from a rail.
const POLL_BATCH: usize = 32;

/// Polls that find nothing, between two looks for probes and events. A look is system calls.
const IDLE_POLLS: u32 = 4096;

/// What this rank keeps for another, connected or not.
struct Peer {
    links: [Option<Box<Link>>; MAX_RAILS],
    /// For each rail, how many connections to it have been closed. It wraps.
    generations: [u16; MAX_RAILS],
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
        let links = Default::default();
        let primary = primary as u8;
        let credits = window as u8;
        Self { links, generations: [0; _], primary, credits, owed: 0, is_creditor: false }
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
    /// Only in a job that may want more connections than the bound.
    unconnected: Option<Box<Unconnected>>,
    connections: Connections,
    connector: Connector,
    /// Its bounce buffers also hold the messages that are not inline.
    transfers: Transfers<Region>,
    /// For each rail, a place for bytes that are fetched only for the effect of fetching them.
    discards: Vec<RailPool>,
    rails: Vec<Rail>,
    domain: Arc<Rails>,

    batch: Batch,
    completions: Box<[sys::ibv_wc; POLL_BATCH]>,
    /// A completion that `prepare_sleep` found, and its rail.
    held: Option<(usize, sys::ibv_wc)>,
    /// Peers that may be owed half a window.
    creditors: Vec<Rank>,
    /// Times the requests to connect. Once a peer is connected, the adapters do that.
    watchdog: Watchdog,
    directory: liveness::Directory,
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
    placement: Placement,
    settings: Settings,
}

// SAFETY: the pointers are to buffers that the runtime lends to the conduit, not to a thread.
// Every clone of the registrar's `Rc` is inside this value.
unsafe impl Send for Ibv {}

impl Ibv {
    #[inline]
    fn complete(&mut self, rail: usize, done: &sys::ibv_wc, sink: &mut dyn Sink) -> Result<()> {
        match (Tag::from_id(done.wr_id), done.status) {
            (Tag::Work { peer, generation, sequence }, status) => {
                match generation == self.peers[peer as usize].generations[rail] {
                    true => self.retire(LinkId { peer, rail }, sequence, status, sink),
                    // The last message of a connection that has been destroyed since.
                    false => Ok(()),
                }
            }
            (Tag::Message(index), sys::IBV_WC_SUCCESS) => self.receive(rail, index, done, sink),
            // A connection broke in the middle of a message. Its send queue reports why.
            (Tag::Message(index), sys::IBV_WC_WR_FLUSH_ERR) => self.rails[rail].repost(index),
            (Tag::DatagramIn(purpose, index), sys::IBV_WC_SUCCESS) => match purpose {
                Purpose::Handshakes => self.receive_handshake(rail, index, done.byte_len),
                Purpose::Traffic => self.receive_datagram(rail, index, done, sink),
            },
            (Tag::DatagramOut(purpose, index), sys::IBV_WC_SUCCESS) => {
                match purpose {
                    Purpose::Handshakes => self.listeners[rail].socket.sent(index),
                    Purpose::Traffic => {
                        self.unconnected.iter_mut().for_each(|it| it.sent(rail, index))
                    }
                }
                Ok(())
            }
            (_, status) => {
                let cause = std::io::Error::other(status_text(status)?);
                Err(self.rails[rail].port.failure("exchange messages", cause))
            }
        }
    }

    fn poll_failure(&self, rail: usize) -> impl Fn(std::io::Error) -> Error {
        move |cause| self.rails[rail].port.failure("wait for completions", cause)
    }
}

impl Conduit for Ibv {
    fn max_message(&self, _: Rank) -> usize {
        self.sizes.message
    }

    fn is_poll_cheap(&self) -> bool {
        true
    }

    fn try_send(&mut self, peer: Rank, head: &[u8], body: Body<'_>) -> Result<bool> {
        self.send(peer, head, body)
    }

    fn flush(&mut self) -> Result<()> {
        self.post_batch()?;
        if self.unconnected.is_some() { self.flush_unconnected() } else { Ok(()) }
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
        if self.connector.has_outcomes() {
            self.take_outcomes()?;
        }
        if self.unconnected.is_some() {
            self.tend_unconnected(!found, sink)?;
        }
        if self.connections.is_changing() {
            self.tend_connections(!found)?;
        }
        transfer::resume(self)?;
        self.idle_polls += u32::from(!found);
        if self.idle_polls >= IDLE_POLLS {
            self.idle_polls = 0;
            self.probes.close_probes();
            self.check_ports()?;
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
        // What this sends completes before the queues are looked at, or else raises an event.
        let timer = if self.unconnected.is_some() { self.settle_unconnected()? } else { None };
        let mut readable = vec![self.connector.fd()];
        for (index, rail) in self.rails.iter().enumerate() {
            readable.push(rail.adapter.arm().map_err(self.poll_failure(index))?);
            readable.push(rail.port.device.event_fd());
            // A completion from before the arming raises no event, and a queue cannot be peeked.
            let mut early = [Default::default()];
            if rail.adapter.poll(&mut early).map_err(self.poll_failure(index))? > 0 {
                self.held = Some((index, early[0]));
                return Ok(Sleep::Busy);
            }
        }
        // A probe or an event that ends the sleep is taken by the next poll that finds nothing.
        readable.extend(self.probes.fd());
        self.idle_polls = IDLE_POLLS - 1;
        let is_down = self.rails.iter().any(|rail| rail.down_since.is_some());
        let due = self.connections.is_changing().then_some(connect::FIRST_WAIT);
        let due = due.or(is_down.then_some(TICK));
        let reviews = self.rails.iter_mut().filter_map(|rail| rail.requests.review());
        let timeout = reviews.chain(self.transfers.review()).chain(due).chain(timer).min();
        Ok(Sleep::Until { readable, timeout })
    }

    fn is_drained(&self) -> bool {
        self.unfinished == 0
            && self.transfers.is_empty()
            && self.unconnected.as_ref().is_none_or(|it| it.is_drained())
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }

    fn placement(&self) -> Placement {
        self.placement.clone()
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        const NAMES: [&str; MAX_RAILS] =
            ["rail0_bytes", "rail1_bytes", "rail2_bytes", "rail3_bytes"];
        let datagrams = self.unconnected.as_ref().map(|it| it.counters()).unwrap_or_default();
        let mut counts = self.counts;
        counts.retransmits += datagrams.retransmits;
        counts.drops += datagrams.drops;
        let mut list = counts.list();
        list.extend([("datagrams", datagrams.datagrams)]);
        let transfer::Counts { bounced, striped, .. } = self.transfers.counts;
        list.extend([("bounced", bounced), ("striped", striped)]);
        list.extend([("most_connections", self.connections.peak as u64)]);
        list.extend(NAMES.into_iter().zip(self.rails.iter().map(|rail| rail.bytes)));
        list
    }

    fn waiting_for(&self) -> Vec<String> {
        let describe = |(rank, peer): (usize, &Peer)| {
            let pending: usize = peer.links.iter().flatten().map(|link| link.pending.len()).sum();
            let waits = [
                self.describe_connecting(rank as Rank),
                self.unconnected.as_ref().and_then(|it| it.describe(rank as Rank)),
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
        self.connector.close();
        self.connections.attempts.clear();
        self.listeners.clear();
        self.unconnected.iter_mut().for_each(|it| it.close());
        self.peers.clear();
        self.transfers.deregister();
    }
}
