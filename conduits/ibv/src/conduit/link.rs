//! A reliable connection to one peer on one rail, and the work that is under way on it.

use std::collections::VecDeque;

use gasline_conduit::{Error, Rank, Result, Sink, Ticket};

use super::Ibv;
use super::batch::Local;
use super::memory::Buffer;
use super::rail::Tag;
use super::verbs::{AddressHandle, QueuePair, status_text, sys};

/// Whether work may be posted.
pub enum State {
    /// The peer's end may not be able to receive yet.
    Opening,
    /// Both ends can receive.
    Ready,
    /// It broke. The error is the answer to any further use.
    Failed(Error),
}

/// A connection.
pub struct Link {
    /// This end.
    pub queue_pair: QueuePair,
    /// The way to the peer's listener.
    pub address: AddressHandle,
    /// Whether this end has been joined to the peer's.
    pub joined: bool,
    /// Whether this rank has asked the peer to connect.
    pub called: bool,
    /// Whether work may be posted.
    pub state: State,
    /// Work requests that have not completed, oldest first.
    pub pending: VecDeque<Pending>,
    /// The sequence number of the oldest.
    pub oldest: u32,
}

/// What a work request's completion means.
#[derive(Clone, Copy)]
pub enum Outcome {
    /// Nothing more than that it arrived.
    Arrived,
    /// Credits were returned, which nothing depends on once the peer has finished.
    Credited,
    /// An operation is complete.
    Complete(Ticket),
    /// A piece of the transfer with this key is complete.
    Piece(usize),
}

/// What to do when a work request completes.
#[derive(Clone, Copy)]
pub struct Pending {
    /// What it means.
    pub outcome: Outcome,
    /// A buffer to free.
    pub buffer: Option<Buffer>,
    /// Where to copy the start of that buffer first, and how much of it.
    pub copy_out: Option<(*mut u8, usize)>,
}

impl Pending {
    /// For a request that has no buffer.
    #[inline]
    pub fn new(outcome: Outcome) -> Self {
        Self { outcome, buffer: None, copy_out: None }
    }

    fn matters(&self) -> bool {
        !matches!(self.outcome, Outcome::Credited)
    }
}

impl Ibv {
    /// Whether `count` requests can be started now. If there is no connection, this asks for one.
    #[inline]
    pub(super) fn has_room(&mut self, peer: Rank, rail: usize, count: u32) -> Result<bool> {
        match self.peers[peer as usize].links[rail].as_deref() {
            Some(Link { state: State::Ready, pending, .. }) => Ok(self.rails[rail].room >= count
                && pending.len() as u32 + count <= self.sizes.link_depth),
            Some(Link { state: State::Failed(error), .. }) => Err(error.clone()),
            Some(Link { called: true, .. }) => Ok(false),
            _ => self.call(peer, rail).and_then(|()| self.has_room(peer, rail, count)),
        }
    }

    /// Starts a request for which there [is room](Self::has_room). It waits in the batch.
    ///
    /// # Safety
    /// As for `Batch::push`, and `pending.copy_out` is writable until the request completes.
    #[inline]
    pub(super) unsafe fn start(
        &mut self,
        (peer, rail): (Rank, usize),
        request: sys::ibv_send_wr,
        local: Local,
        pending: Pending,
    ) -> Result<()> {
        if !self.batch.accepts((peer, rail)) {
            self.post_batch()?;
        }
        let link = self.peers[peer as usize].link(rail);
        let sequence = link.oldest.wrapping_add(link.pending.len() as u32);
        link.pending.push_back(pending);
        let request = sys::ibv_send_wr { wr_id: Tag::Work { peer, sequence }.id(), ..request };
        // SAFETY: the caller's promise.
        unsafe { self.batch.push((peer, rail), request, local) };
        self.rails[rail].room -= 1;
        self.rails[rail].bytes += local.len() as u64;
        self.unfinished += usize::from(pending.matters());
        self.counts.work_requests += 1;
        self.counts.inline += u64::from(matches!(local, Local::Inline(_)));
        Ok(())
    }

    /// Hands the batch to the adapter.
    #[inline]
    pub(super) fn post_batch(&mut self) -> Result<()> {
        let Some((peer, rail)) = self.batch.link() else { return Ok(()) };
        self.counts.signalled += 1;
        let posted = self.batch.post(&self.peers[peer as usize].link(rail).queue_pair);
        posted.map_err(|cause| self.rails[rail].failure("post a work request", cause))
    }

    /// Finishes request `sequence` of a connection and all before it, or reports its failure.
    pub(super) fn retire(
        &mut self,
        (peer, rail): (Rank, usize),
        sequence: u32,
        status: sys::ibv_wc_status,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let link = self.peers[peer as usize].link(rail);
        if matches!(link.state, State::Failed(_)) {
            return Ok(());
        }
        let succeeded = status == sys::IBV_WC_SUCCESS;
        let count = sequence.wrapping_sub(link.oldest) + u32::from(succeeded);
        link.oldest = link.oldest.wrapping_add(count);
        self.rails[rail].room += count;
        for pending in link.pending.drain(..count as usize) {
            if let Some(buffer) = pending.buffer {
                if let Some((to, len)) = pending.copy_out {
                    // SAFETY: `start` was promised `to`, and the adapter has filled the buffer.
                    unsafe { to.copy_from_nonoverlapping(self.bounce.start(buffer), len) };
                }
                self.bounce.give(buffer);
            }
            self.unfinished -= usize::from(pending.matters());
            match pending.outcome {
                Outcome::Arrived | Outcome::Credited => {}
                Outcome::Complete(ticket) => sink.completed(ticket),
                Outcome::Piece(key) => {
                    self.transfers[key].pieces -= 1;
                    if self.transfers[key].is_complete() {
                        sink.completed(self.transfers.remove(key).ticket);
                    }
                }
            }
        }
        if succeeded { Ok(()) } else { self.fail(peer, rail, status) }
    }

    #[cold]
    fn fail(&mut self, peer: Rank, rail: usize, status: sys::ibv_wc_status) -> Result<()> {
        let (seen, port) = (status_text(status)?, &self.rails[rail].port);
        let error = match status {
            sys::IBV_WC_RETRY_EXC_ERR => self.rails[rail].unreachable(peer, "it stopped answering"),
            // A process that is ending loses its regions and its queue pairs in either order.
            sys::IBV_WC_REM_ACCESS_ERR | sys::IBV_WC_REM_INV_REQ_ERR | sys::IBV_WC_REM_OP_ERR => {
                let cause = format!("{seen} on {port}; it is ending, or has freed the segment");
                Error::Peer { rank: peer, cause }
            }
            _ => Error::Local(format!("a work request for rank {peer} failed on {port}: {seen}")),
        };
        let link = self.peers[peer as usize].link(rail);
        link.state = State::Failed(error.clone());
        if link.pending.iter().any(Pending::matters) {
            return Err(error);
        }
        // Only credits were lost, to a peer that may have finished with us and left.
        self.rails[rail].room += link.pending.drain(..).len() as u32;
        Ok(())
    }
}
