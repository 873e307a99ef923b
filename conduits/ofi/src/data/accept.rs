//! Turns the runtime's puts, gets and atomics into ops.

use std::ptr::null_mut;

use gasline_conduit::{
    Atomic, AtomicOp, AtomicType, Posted, Rank, Rdma, RegionKey, Remote, Result, Ticket,
};
use gasline_libfabric_sys::*;

use super::{Data, Route, STAGE, Work};
use crate::atomic;

/// The most bounce buffers that one transfer uses, so that copying overlaps the network.
const MAX_LANES: usize = 4;

fn target(remote: Remote, len: usize) -> fi_rma_iov {
    let [key, address, ..] = remote.key.0;
    fi_rma_iov { addr: address + remote.offset as u64, len, key }
}

impl Data {
    /// Takes a free op and makes it its own leader.
    fn new_op(&mut self, peer: Rank, target: fi_rma_iov, work: Work) -> Option<u32> {
        let index = self.stages.take()?;
        let op = &mut self.ops[index as usize];
        (op.peer, op.work, op.leader, op.unfinished) = (peer, Some(work), index, 1);
        op.targets.clear();
        op.targets.push(target);
        Some(index)
    }

    /// Starts work that one op can do.
    fn single(&mut self, at: Remote, len: usize, work: Work, ticket: Ticket) -> Result<Posted> {
        let Some(index) = self.new_op(at.rank, target(at, len), work) else { return self.retry() };
        self.ops[index as usize].tickets.push(ticket);
        self.start(index)?;
        Ok(Posted::Borrowed)
    }

    /// What is held back must go first, or the room might never come.
    fn retry(&mut self) -> Result<Posted> {
        self.flush().map(|()| Posted::Retry)
    }

    /// Adds a range to the open scatter if it fits, and returns the op and the place in its stage.
    fn join_open(&mut self, peer: Rank, target: fi_rma_iov) -> Option<(u32, usize)> {
        let index = self.open?;
        let op = &mut self.ops[index as usize];
        let Some(Work::Scatter { len }) = &mut op.work else { return None };
        if op.peer != peer || *len + target.len > STAGE.min(self.max_piece) {
            return None;
        }
        let room = op.targets.len() < self.max_targets;
        match op.targets.last_mut() {
            Some(last) if last.key == target.key && last.addr + last.len as u64 == target.addr => {
                last.len += target.len;
            }
            _ if room => op.targets.push(target),
            _ => return None,
        }
        self.counts.merged_puts += 1;
        Some((index, std::mem::replace(len, *len + target.len)))
    }

    /// Copies a small put to a stage, where it waits for others to the same peer until the flush.
    ///
    /// # Safety
    /// `source` is readable for `len` bytes, at most [`STAGE`].
    unsafe fn stage_put(
        &mut self,
        to: Remote,
        source: *const u8,
        len: usize,
        ticket: Ticket,
    ) -> Result<Posted> {
        let target = target(to, len);
        let (index, place) = match self.join_open(to.rank, target) {
            Some(joined) => joined,
            None => {
                self.flush()?;
                self.open = self.new_op(to.rank, target, Work::Scatter { len });
                let Some(index) = self.open else { return Ok(Posted::Retry) };
                (index, 0)
            }
        };
        // SAFETY: the caller's promise; the bytes fit in the stage, which is not yet posted.
        unsafe { self.stages.buffer(index).add(place).copy_from_nonoverlapping(source, len) };
        self.ops[index as usize].tickets.push(ticket);
        Ok(Posted::Copied)
    }

    /// Starts a put or get whose local bytes are lent until the ticket comes back.
    fn transfer(
        &mut self,
        put: bool,
        remote: Remote,
        local: *mut u8,
        len: usize,
        ticket: Ticket,
    ) -> Result<Posted> {
        let region = self.regions.iter().find(|region| region.holds(local, len));
        let route = match (region, &self.bounces) {
            (Some(region), _) => Route::Direct(region.descriptor),
            (None, None) => Route::Direct(null_mut()),
            (None, Some(_)) if !put && len <= STAGE => Route::Stage,
            (None, Some(_)) => return self.bounce(put, remote, local, len, ticket),
        };
        self.single(
            remote,
            len,
            Work::Transfer { put, local, route, piece: self.max_piece },
            ticket,
        )
    }

    /// Shares a transfer among several ops, each with a bounce buffer. The caller's memory is never
    /// registered, so it may be read-only and no mapping can go stale.
    fn bounce(
        &mut self,
        put: bool,
        remote: Remote,
        local: *mut u8,
        len: usize,
        ticket: Ticket,
    ) -> Result<Posted> {
        let pool = self.bounces.as_ref().expect("only a conduit with bounce buffers bounces");
        let piece = pool.buffer_size().min(self.max_piece);
        let lanes = MAX_LANES.min(pool.available()).min(self.stages.available());
        if lanes == 0 {
            return self.retry();
        }
        let share = len.div_ceil(lanes).next_multiple_of(piece);
        let mut leader = None;
        for start in (0..len).step_by(share) {
            let buffer = self.bounces.as_mut().and_then(|pool| pool.take());
            let route = Route::Bounce(buffer.expect("there is a buffer for each lane"));
            let work = Work::Transfer { put, local: local.wrapping_add(start), route, piece };
            let part = Remote { offset: remote.offset + start, ..remote };
            let index = self.new_op(remote.rank, target(part, share.min(len - start)), work);
            let index = index.expect("there is an op for each lane");
            match leader {
                None => self.ops[index as usize].tickets.push(ticket),
                Some(leader) => self.ops[leader as usize].unfinished += 1,
            }
            self.ops[index as usize].leader = *leader.get_or_insert(index);
            self.start(index)?;
        }
        Ok(if put && share == piece { Posted::Copied } else { Posted::Borrowed })
    }
}

impl Rdma for Data {
    unsafe fn register(&mut self, base: *mut u8, len: usize) -> Result<RegionKey> {
        let access = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
        let endpoint = &self.endpoint;
        // SAFETY: the caller keeps the range mapped until `deregister` drops the region.
        let region =
            unsafe { endpoint.domain.register("the segment", (base, len), access, &endpoint.ep) }?;
        let key = RegionKey([region.key, region.address, 0, 0]);
        self.regions.push(region);
        Ok(key)
    }

    fn deregister(&mut self, key: RegionKey) {
        if let Some(place) = self.regions.iter().position(|region| region.key == key.0[0]) {
            self.regions.swap_remove(place);
        }
    }

    unsafe fn try_put(
        &mut self,
        to: Remote,
        source: *const u8,
        len: usize,
        ticket: Ticket,
    ) -> Result<Posted> {
        if len <= STAGE.min(self.max_piece) {
            // SAFETY: the caller's promise.
            return unsafe { self.stage_put(to, source, len, ticket) };
        }
        self.transfer(true, to, source.cast_mut(), len, ticket)
    }

    unsafe fn try_get(
        &mut self,
        from: Remote,
        destination: *mut u8,
        len: usize,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.transfer(false, from, destination, len, ticket)
    }

    /// Nothing orders one endpoint's traffic against another's.
    fn orders_message_after_put(&self, _: usize) -> bool {
        false
    }

    fn has_atomic(&self, ty: AtomicType, op: AtomicOp) -> bool {
        atomic::is_supported(&self.endpoint.domain, ty, op)
    }

    unsafe fn try_atomic(
        &mut self,
        at: Remote,
        atomic: Atomic,
        fetched: *mut u8,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.single(at, atomic.ty.size(), Work::Atomic { atomic, fetched }, ticket)
    }
}
