//! Messages, and the credits that keep the shared receive queue from running out.
//!
//! A message spends one of the sender's credits. The receiver owes the credit once it has reposted
//! the buffer, and pays with its next message, or with an empty one when it owes half the window.

use gasline_conduit::transfer::Pending;
use gasline_conduit::{Body, Rank, Result, Sink};

use super::Ibv;
use super::batch::{Local, gather};
use super::link::{LinkId, State};
use super::memory::part;
use super::verbs::{immediate_send, immediate_word, sys};

/// In place of the credits of an empty message: the sender will post nothing more on this connection.
const LAST_MESSAGE: u8 = 127;

/// A message's header. It travels as the immediate word, so the payload is all the runtime's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Header {
    source: Rank,
    credits: u8,
    only_credits: bool,
}

impl Header {
    #[inline]
    fn request(self) -> sys::ibv_send_wr {
        immediate_send(
            self.source << 8 | u32::from(self.credits) << 1 | u32::from(self.only_credits),
        )
    }

    #[inline]
    fn of(completion: &sys::ibv_wc) -> Self {
        let word = immediate_word(completion);
        Self { source: word >> 8, credits: word as u8 >> 1, only_credits: word & 1 != 0 }
    }
}

impl Ibv {
    /// Starts a message, or returns false if there is no room.
    #[inline]
    pub(super) fn send(&mut self, peer: Rank, head: &[u8], body: Body<'_>) -> Result<bool> {
        let len = head.len() + body.len();
        assert!(len <= self.sizes.message, "a message of {len} bytes is too large");
        let rail = self.peers[peer as usize].primary();
        if self.unconnected.is_some()
            && let Some(is_taken) = self.send_unconnected(LinkId { peer, rail }, head, body)
        {
            return Ok(is_taken);
        }
        // A message may not overtake the rest of a put that it is to announce.
        if !self.can_start(peer, rail, 1)? || self.transfers.is_starting_unstriped_put(peer) {
            return Ok(false);
        }
        if self.peers[peer as usize].credits == 0 {
            self.counts.credit_stalls += 1;
            return Ok(false);
        }
        let runs = [head.into(), body].map(|bytes| (bytes.as_ptr(), bytes.len()));
        let mut pending = Pending::default();
        let local = if len <= self.rails[rail].inline {
            Local::Inline(runs)
        } else {
            let buffer = self.transfers.buffer(peer, len, &mut pending);
            let Some(buffer) = buffer else { return Ok(false) };
            // SAFETY: the runs are readable, and the buffer is ours and large enough.
            unsafe { gather(runs, buffer.start) };
            Local::Registered(part(buffer.start, len, buffer.handle[rail]))
        };
        let to = &mut self.peers[peer as usize];
        to.credits -= 1;
        let credits = std::mem::take(&mut to.owed);
        let request = Header { source: self.rank, credits, only_credits: false }.request();
        self.counts.sends += 1;
        // SAFETY: inline bytes are readable and within the limit; a buffer is kept until completion.
        unsafe { self.start(LinkId { peer, rail }, request, local, Some(pending)) }?;
        Ok(true)
    }

    /// Delivers the message that `completion` reports in buffer `index`.
    #[inline]
    pub(super) fn receive(
        &mut self,
        rail: usize,
        index: u32,
        completion: &sys::ibv_wc,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let Header { source, credits, only_credits } = Header::of(completion);
        let from = self.peers.get_mut(source as usize).filter(|from| {
            let link = from.links[rail].as_deref();
            link.is_some_and(|link| link.end.queue_pair.number() == completion.qp_num)
        });
        let Some(from) = from else {
            self.counts.drops += 1;
            return self.rails[rail].repost(index);
        };
        if credits == LAST_MESSAGE {
            from.link(rail).has_last_message = true;
            self.confirm(LinkId { peer: source, rail });
            self.connections.close(LinkId { peer: source, rail });
            return self.rails[rail].repost(index);
        }
        from.credits += credits;
        if !only_credits {
            // SAFETY: this is the buffer's completion, and it is reposted below.
            sink.message(source, unsafe { self.rails[rail].message(index, completion.byte_len) });
            from.owed += 1;
            if u32::from(from.owed) >= self.sizes.window / 2 && !from.is_creditor {
                from.is_creditor = true;
                self.creditors.push(source);
            }
        }
        self.confirm(LinkId { peer: source, rail });
        self.rails[rail].repost(index)
    }

    /// Tells the peer that this rank has finished with a connection. It needs no credit.
    pub(super) fn send_last_message(&mut self, id: LinkId) -> Result<()> {
        self.send_empty(id, LAST_MESSAGE)?;
        self.post_batch()
    }

    fn send_empty(&mut self, id: LinkId, credits: u8) -> Result<()> {
        // The peer may have left. Work that matters must not wait for this completion.
        self.post_batch()?;
        let request = Header { source: self.rank, credits, only_credits: true }.request();
        // SAFETY: the request names no memory.
        unsafe { self.start(id, request, Local::Registered(Default::default()), None) }
    }

    /// Pays the peers that are owed half a window, as far as there is room.
    pub(super) fn return_credits(&mut self) -> Result<()> {
        for at in (0..self.creditors.len()).rev() {
            let peer = self.creditors[at];
            let to = &mut self.peers[peer as usize];
            let rail = to.primary();
            let credits = to.owed;
            let alive = to.links[rail].as_ref().is_some_and(|it| matches!(it.state, State::Ready));
            if alive && u32::from(credits) >= self.sizes.window / 2 {
                if !self.can_start(peer, rail, 1)? {
                    continue;
                }
                self.peers[peer as usize].owed = 0;
                self.counts.credit_messages += 1;
                self.send_empty(LinkId { peer, rail }, credits)?;
            }
            self.peers[peer as usize].is_creditor = false;
            self.creditors.swap_remove(at);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_holds_the_largest_rank_and_window() {
        for (source, credits, only_credits) in [((1 << 24) - 1, 0, false), (0, LAST_MESSAGE, true)]
        {
            let header = Header { source, credits, only_credits };
            let mut completion = sys::ibv_wc::default();
            // SAFETY: `request` wrote this member.
            let word = unsafe { header.request().__bindgen_anon_1.imm_data };
            completion.__bindgen_anon_1.imm_data = word;
            assert_eq!(Header::of(&completion), header);
        }
    }
}
