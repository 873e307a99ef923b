//! Connects to a peer on first use.
//!
//! A rank that has work for a peer makes its end of the connection, and sends a request to connect
//! until it gets an answer. Whoever gets either of these handshakes joins its own end to the
//! sender's. A rank posts work only when it knows that the other end is joined, from an answer or a
//! message. Every step can be repeated, so handshakes may be lost, doubled or crossed.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use gasline_conduit::{Error, Rank, Result, TICK};

use super::Ibv;
use super::link::{Link, State};
use super::listener::Handshake;
use super::rail::Rail;
use super::verbs::sys;

const FIRST_WAIT: Duration = Duration::from_millis(10);
/// Well under the least time in which the watchdog gives up.
const LONGEST_WAIT: Duration = TICK.saturating_mul(4);

/// The adapter waits 4.096 µs × 2¹⁸, about 1 s, for an acknowledgement.
const ACK_TIMEOUT: u8 = 18;
/// It tries this many times more. Soft-RoCE reads 7 as "for ever".
const RETRIES: u8 = 6;
/// A sender that finds the receive queue empty waits 0.64 ms.
const NOT_READY_WAIT: u8 = 12;
/// And tries for as long as the peer keeps saying so, which shows that it is alive.
const NOT_READY_RETRIES: u8 = 7;

/// A request to connect that has had no answer.
pub struct ConnectionRequest {
    /// The peer.
    pub peer: Rank,
    rail: usize,
    /// When to ask again.
    pub due: Instant,
    wait: Duration,
}

impl Ibv {
    /// Asks for a connection.
    #[cold]
    pub(super) fn connect(&mut self, peer: Rank, rail: usize) -> Result<()> {
        let link = self.open_link(peer, rail)?;
        link.requested = true;
        let number = link.queue_pair.number();
        if peer == self.rank {
            self.join(peer, rail, number)?;
            self.confirm(peer, rail);
            return Ok(());
        }
        let due = Instant::now() + FIRST_WAIT;
        self.connecting.push(ConnectionRequest { peer, rail, due, wait: FIRST_WAIT });
        self.send_handshake(peer, rail, false)
    }

    /// Acts on a datagram of `len` bytes in a listener's buffer.
    #[cold]
    pub(super) fn receive_handshake(&mut self, rail: usize, index: u32, len: u32) -> Result<()> {
        let handshake = self.listeners[rail].receive(index, len);
        let handshake =
            handshake.map_err(|cause| self.rails[rail].failure("post a receive", cause))?;
        let Some(handshake) = handshake.filter(|it| (it.rank as usize) < self.peers.len()) else {
            self.counts.drops += 1;
            return Ok(());
        };
        let (peer, is_answer) = (handshake.rank, handshake.answer != 0);
        let is_news = !self.open_link(peer, rail)?.joined;
        if is_news {
            self.join(peer, rail, handshake.queue_pair)?;
        }
        if is_answer {
            self.confirm(peer, rail);
        }
        // The first answer is answered too, which saves the peer a request of its own.
        if is_news || !is_answer { self.send_handshake(peer, rail, true) } else { Ok(()) }
    }

    /// Notes that the peer's end is joined.
    #[inline]
    pub(super) fn confirm(&mut self, peer: Rank, rail: usize) {
        let link = self.peers[peer as usize].link(rail);
        if matches!(link.state, State::Opening) {
            link.state = State::Ready;
            self.connecting.retain(|request| (request.peer, request.rail) != (peer, rail));
            self.watchdog.forget(peer);
        }
    }

    /// Asks again where an answer is overdue, or gives up. It follows a poll, and `is_idle` says
    /// whether that found nothing.
    #[cold]
    pub(super) fn repeat_requests(&mut self, is_idle: bool) -> Result<()> {
        let now = Instant::now();
        if now >= self.watchdog.due() {
            let awaited = self.connecting.iter().map(|request| request.peer);
            self.watchdog.tick(now, awaited, is_idle).map_err(|error| self.give_up(error))?;
        }
        for at in 0..self.connecting.len() {
            let request = &mut self.connecting[at];
            if request.due <= now {
                request.wait = (request.wait * 2).min(LONGEST_WAIT);
                request.due = now + request.wait;
                let ConnectionRequest { peer, rail, .. } = *request;
                self.counts.retransmits += 1;
                self.send_handshake(peer, rail, false)?;
            }
        }
        Ok(())
    }

    /// Fails a connection to the peer that the watchdog's `error` names.
    fn give_up(&mut self, error: Error) -> Error {
        let Error::Peer { rank, cause } = error else { return error };
        let at = self.connecting.iter().position(|request| request.peer == rank);
        let rail = self.connecting.swap_remove(at.expect("only awaited peers are given up")).rail;
        let port = &self.rails[rail].port;
        let cause = format!("a request to connect on {port} (see GASLINE_IBV_PORTS) had {cause}");
        let error = port.fault().map_or(Error::Peer { rank, cause }, Error::Local);
        self.peers[rank as usize].link(rail).state = State::Failed(error.clone());
        error
    }

    fn send_handshake(&mut self, peer: Rank, rail: usize, answer: bool) -> Result<()> {
        let link = self.peers[peer as usize].link(rail);
        let queue_pair = link.queue_pair.number();
        let handshake =
            Handshake { job: self.job, rank: self.rank, queue_pair, answer: answer.into() };
        let listener = self.plan.ranks[peer as usize].addresses[rail].listener;
        // SAFETY: links are dropped only after the listeners.
        let sent = unsafe { self.listeners[rail].send(&link.address, listener, handshake) };
        sent.map_err(|cause| self.rails[rail].failure("send a datagram", cause))
    }

    /// This rank's end of a connection, made if there is none.
    fn open_link(&mut self, peer: Rank, rail: usize) -> Result<&mut Link> {
        if self.peers[peer as usize].links[rail].is_none() {
            let on = &self.rails[rail];
            let address = on.adapter.address(self.path(peer, rail));
            let address = address.map_err(|cause| no_route(on, peer, cause))?;
            let queue_pair = on.queue_pair()?;
            let attributes = sys::ibv_qp_attr {
                port_num: on.port.number,
                qp_access_flags: Rail::remote_access(self.plan.atomics && rail == 0),
                ..Default::default()
            };
            let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
            let ready = queue_pair.advance(sys::IBV_QPS_INIT, attributes, mask);
            ready.map_err(|cause| on.failure("prepare a queue pair", cause))?;
            self.peers[peer as usize].links[rail] = Some(Box::new(Link {
                queue_pair,
                address,
                joined: false,
                requested: false,
                state: State::Opening,
                pending: VecDeque::with_capacity(self.sizes.link_depth as usize),
                oldest: 0,
            }));
        }
        Ok(self.peers[peer as usize].link(rail))
    }

    /// Joins this rank's end to the peer's queue pair `number`.
    fn join(&mut self, peer: Rank, rail: usize, number: u32) -> Result<()> {
        let [here, there] =
            [self.rank, peer].map(|at| self.plan.ranks[at as usize].addresses[rail]);
        // Stray packets of an earlier job are then out of sequence.
        let first_packet = (self.job >> 40) as u32;
        let reads = here.reads.min(there.reads);
        let attributes = sys::ibv_qp_attr {
            ah_attr: self.path(peer, rail),
            path_mtu: here.mtu.min(there.mtu).into(),
            dest_qp_num: number,
            rq_psn: first_packet,
            sq_psn: first_packet,
            max_dest_rd_atomic: reads,
            max_rd_atomic: reads,
            min_rnr_timer: NOT_READY_WAIT,
            rnr_retry: NOT_READY_RETRIES,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            ..Default::default()
        };
        let to_receive = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        let to_send = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT;
        let (link, on) = (self.peers[peer as usize].link(rail), &self.rails[rail]);
        let receiving = link.queue_pair.advance(sys::IBV_QPS_RTR, attributes, to_receive);
        receiving.map_err(|cause| no_route(on, peer, cause))?;
        let sending = link.queue_pair.advance(sys::IBV_QPS_RTS, attributes, to_send);
        sending.map_err(|cause| on.failure("connect a queue pair", cause))?;
        link.joined = true;
        self.counts.connections += 1;
        self.log.push(format!("connected to rank {peer} on {}", on.port));
        Ok(())
    }

    fn path(&self, peer: Rank, rail: usize) -> sys::ibv_ah_attr {
        let address = |rank: Rank| &self.plan.ranks[rank as usize].addresses[rail];
        self.rails[rail].path(address(self.rank), address(peer))
    }
}

/// On RoCE the kernel looks up the route and the next hop's MAC address, which can fail.
fn no_route(rail: &Rail, peer: Rank, cause: io::Error) -> Error {
    rail.unreachable(peer, &format!("no route to it ({cause})"))
}
