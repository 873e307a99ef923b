//! A reliable connection to one peer on one rail, and the work that is under way on it.

use std::collections::VecDeque;
use std::io;

use gasline_conduit::transfer::Pending;
use gasline_conduit::{Error, Rank, Result, Sink};

use super::Ibv;
use super::batch::Local;
use super::connector::End;
use super::rail::Tag;
use super::verbs::{status_text, sys};

/// A peer and a rail.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LinkId {
    pub peer: Rank,
    pub rail: usize,
}

/// Whether work may be posted.
pub enum State {
    /// The peer's end may not be able to receive yet.
    Opening,
    /// Both ends can receive.
    Ready,
    /// It is to be closed once its work is complete.
    Draining,
    /// Its last message has been posted.
    Closing,
    /// It broke. The error is the answer to any further use.
    Failed(Error),
}

/// When work was last posted on a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// Not yet, though it was made because this rank had some.
    Awaited,
    /// Since it was last considered for closing.
    Recent,
    /// Before that.
    Old,
}

/// A connection whose end here is joined to the peer's.
pub struct Link {
    /// This end.
    pub end: End,
    /// When work was last posted.
    pub last_use: Use,
    /// Whether the peer's last message has come.
    pub has_last_message: bool,
    /// Whether work may be posted.
    pub state: State,
    /// Work requests that have not completed, oldest first. `None` is one that only returns
    /// credits or closes it, which nothing depends on once the peer has finished.
    pub pending: VecDeque<Option<Pending>>,
    /// The sequence number of the oldest.
    oldest: u16,
}

impl Link {
    /// One whose peer may not be able to receive yet.
    pub fn new(end: End, pending: VecDeque<Option<Pending>>) -> Self {
        let last_use = Use::Recent;
        let state = State::Opening;
        Self { end, last_use, has_last_message: false, state, pending, oldest: 0 }
    }

    /// The sequence number of the next work request.
    #[inline]
    pub fn next_sequence(&self) -> u16 {
        self.oldest.wrapping_add(self.pending.len() as u16)
    }

    /// Whether both ends have posted their last message.
    pub fn is_finished(&self) -> bool {
        matches!(self.state, State::Closing) && self.has_last_message
    }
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
            Some(Link { state: State::Draining | State::Closing, .. }) => Ok(false),
            _ => self.connect(LinkId { peer, rail }).map(|()| false),
        }
    }

    /// Starts a request for which there [is room](Self::can_start). It waits in the batch.
    ///
    /// # Safety
    /// As for `Batch::push`.
    #[inline]
    pub(super) unsafe fn start(
        &mut self,
        LinkId { peer, rail }: LinkId,
        request: sys::ibv_send_wr,
        local: Local,
        pending: Option<Pending>,
    ) -> Result<()> {
        if !self.batch.accepts(LinkId { peer, rail }) {
            self.post_batch()?;
        }
        let generation = self.peers[peer as usize].generations[rail];
        let link = self.peers[peer as usize].link(rail);
        let sequence = link.next_sequence();
        link.pending.push_back(pending);
        link.last_use = Use::Recent;
        if let Some(unconnected) = &mut self.unconnected {
            unconnected.note_use(LinkId { peer, rail }, request.opcode, local.len());
        }
        let wr_id = Tag::Work { peer, generation, sequence }.id();
        let request = sys::ibv_send_wr { wr_id, ..request };
        // SAFETY: the caller's promise.
        unsafe { self.batch.push(LinkId { peer, rail }, request, local) };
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
        let Some(LinkId { peer, rail }) = self.batch.link() else { return Ok(()) };
        self.counts.signalled += 1;
        let posted = self.batch.post(&self.peers[peer as usize].link(rail).end.queue_pair);
        posted.map_err(|cause| self.rails[rail].port.failure("post a work request", cause))
    }

    /// Finishes request `sequence` of a connection and all before it, or reports its failure.
    pub(super) fn retire(
        &mut self,
        LinkId { peer, rail }: LinkId,
        sequence: u16,
        status: sys::ibv_wc_status,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let link = self.peers[peer as usize].link(rail);
        if matches!(link.state, State::Failed(_)) {
            return Ok(());
        }
        let succeeded = status == sys::IBV_WC_SUCCESS;
        let count = sequence.wrapping_sub(link.oldest) + u16::from(succeeded);
        let first = link.oldest;
        link.oldest = first.wrapping_add(count);
        self.rails[rail].requests.give(peer, count.into());
        for pending in link.pending.drain(..count as usize).flatten() {
            self.unfinished -= 1;
            // SAFETY: the adapter has completed the request, which has left the queue.
            unsafe { self.transfers.complete(pending, sink) };
        }
        if peer == self.rank {
            self.answer_relayed(rail, first, count);
        }
        if succeeded { Ok(()) } else { self.fail(peer, rail, status) }
    }

    #[cold]
    fn fail(&mut self, peer: Rank, rail: usize, status: sys::ibv_wc_status) -> Result<()> {
        if self.peers[peer as usize].link(rail).is_finished() {
            // The peer destroyed its end before the acknowledgement got through.
            return self.destroy(LinkId { peer, rail });
        }
        self.connections.forget(LinkId { peer, rail });
        let seen = status_text(status)?;
        let port = &self.rails[rail].port;
        let error = match status {
            sys::IBV_WC_RETRY_EXC_ERR => port.unreachable(peer, "it stopped answering"),
            // A process that is ending loses its regions and its queue pairs in either order.
            sys::IBV_WC_REM_ACCESS_ERR | sys::IBV_WC_REM_INV_REQ_ERR | sys::IBV_WC_REM_OP_ERR => {
                let cause = format!("{seen} on {port}; it is ending, or has freed the segment");
                Error::Peer { rank: peer, cause }
            }
            _ => port.failure(&format!("complete work for rank {peer}"), io::Error::other(seen)),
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
