//! A reliable connection to one peer on one rail, and the work that is under way on it.

use std::collections::VecDeque;

use gasline_conduit::transfer::Pending;
use gasline_conduit::{Error, Rank, Result, Sink};

use super::Ibv;
use super::batch::Local;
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
    pub requested: bool,
    /// Whether work may be posted.
    pub state: State,
    /// Work requests that have not completed, oldest first. `None` is one that only returns
    /// credits, which nothing depends on once the peer has finished.
    pub pending: VecDeque<Option<Pending>>,
    /// The sequence number of the oldest.
    pub oldest: u32,
}

impl Ibv {
    /// Whether `count` requests can be started now. If there is no connection, this asks for one.
    #[inline]
    pub(super) fn can_start(&mut self, peer: Rank, rail: usize, count: u32) -> Result<bool> {
        match self.peers[peer as usize].links[rail].as_deref() {
            Some(Link { state: State::Ready, pending, .. }) => Ok(pending.len() as u32 + count
                <= self.sizes.link_depth
                && self.rails[rail].requests.admits(peer)),
            Some(Link { state: State::Failed(error), .. }) => Err(error.clone()),
            Some(Link { requested: true, .. }) => Ok(false),
            _ => self.connect(peer, rail).and_then(|()| self.can_start(peer, rail, count)),
        }
    }

    /// Starts a request for which there [is room](Self::can_start). It waits in the batch.
    ///
    /// # Safety
    /// As for `Batch::push`.
    #[inline]
    pub(super) unsafe fn start(
        &mut self,
        (peer, rail): (Rank, usize),
        request: sys::ibv_send_wr,
        local: Local,
        pending: Option<Pending>,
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
        self.rails[rail].requests.take(peer);
        self.rails[rail].bytes += local.len() as u64;
        self.unfinished += usize::from(pending.is_some());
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
        self.rails[rail].requests.give(peer, count);
        for pending in link.pending.drain(..count as usize).flatten() {
            self.unfinished -= 1;
            // SAFETY: the adapter has completed the request, which has left the queue.
            unsafe { self.transfers.complete(pending, sink) };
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
        if link.pending.iter().any(Option::is_some) {
            return Err(error);
        }
        // Only credits were lost, to a peer that may have finished with us and left.
        self.rails[rail].requests.give(peer, link.pending.drain(..).len() as u32);
        Ok(())
    }
}
