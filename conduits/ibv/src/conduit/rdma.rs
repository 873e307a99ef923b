//! Put, get and atomics. Each piece of a transfer is one work request.

use std::sync::Arc;

use gasline_conduit::transfer::{self, Pending, Span, Transfers};
use gasline_conduit::{
    Atomic, AtomicOp, AtomicType, Domain, LocalKey, Posted, Rank, Rdma, Remote, Result, Ticket,
};

use super::Ibv;
use super::batch::Local;
use super::link::LinkId;
use super::memory::{Keys, Region, local_keys, part, resolve};
use super::verbs::sys;

fn rdma_request(opcode: sys::ibv_wr_opcode, address: u64, key: u32) -> sys::ibv_send_wr {
    let mut request = sys::ibv_send_wr { opcode, ..Default::default() };
    request.wr.rdma.remote_addr = address;
    request.wr.rdma.rkey = key;
    request
}

impl transfer::Network for Ibv {
    type Registration = Region;

    #[inline]
    fn transfers(&mut self) -> &mut Transfers<Region> {
        &mut self.transfers
    }

    #[inline]
    fn primary_rail(&self, peer: Rank) -> usize {
        self.peers[peer as usize].primary()
    }

    fn can_stripe(&self, peer: Rank) -> bool {
        let links = &self.peers[peer as usize].links[..self.rails.len()];
        let missing = links.iter().filter(|link| link.is_none()).count();
        self.connections.count() + missing <= self.connections.bound
    }

    #[inline]
    fn inline_limit(&self, rail: usize) -> usize {
        self.rails[rail].inline
    }

    #[inline]
    fn has_room(&mut self, rail: usize, span: &Span) -> Result<bool> {
        let is_fenced = span.is_put && (self.fenced_puts || span.has_device);
        self.can_start(span.remote.rank, rail, 1 + u32::from(is_fenced))
    }

    #[inline]
    unsafe fn post(
        &mut self,
        Span { is_put, remote, local: start, len, has_device }: Span,
        rail: usize,
        keys: Option<Keys>,
        pending: Pending,
    ) -> Result<()> {
        let local = match keys {
            Some(keys) => Local::Registered(part(start, len, keys[rail])),
            None => Local::Inline([(start, len), (start, 0)]),
        };
        let (opcode, count) = match is_put {
            true => (sys::IBV_WR_RDMA_WRITE, &mut self.counts.writes),
            false => (sys::IBV_WR_RDMA_READ, &mut self.counts.reads),
        };
        *count += 1;
        let link = LinkId { peer: remote.rank, rail };
        let (address, key) = resolve(&remote, rail);
        let request = rdma_request(opcode, address, key);
        if !(is_put && (self.fenced_puts || has_device)) {
            // SAFETY: the caller's promise.
            return unsafe { self.start(link, request, local, Some(pending)) };
        }
        let last_byte = rdma_request(sys::IBV_WR_RDMA_READ, address + len as u64 - 1, key);
        let nowhere = Local::Registered(self.discards[rail].part(0, 1));
        self.counts.fences += 1;
        // SAFETY: the caller's promise. Nothing reads the byte, whose place outlives the link.
        unsafe {
            self.start(link, request, local, Some(Pending::default()))?;
            self.start(link, last_byte, nowhere, Some(pending))
        }
    }

    fn flush_pieces(&mut self) -> Result<()> {
        self.post_batch()
    }
}

/// The opcode and the two operands that do `atomic`, if verbs has it.
fn native(atomic: Atomic) -> Option<(sys::ibv_wr_opcode, u64, u64)> {
    let add = |amount| Some((sys::IBV_WR_ATOMIC_FETCH_AND_ADD, amount, 0));
    match atomic.op {
        _ if !matches!(atomic.ty, AtomicType::I64 | AtomicType::U64) => None,
        AtomicOp::Get => add(0),
        AtomicOp::Add => add(atomic.operand),
        AtomicOp::Sub => add(atomic.operand.wrapping_neg()),
        AtomicOp::CompareSwap => {
            Some((sys::IBV_WR_ATOMIC_CMP_AND_SWP, atomic.comparand, atomic.operand))
        }
        _ => None,
    }
}

impl Rdma for Ibv {
    fn domain(&self) -> Arc<dyn Domain> {
        self.domain.clone()
    }

    unsafe fn try_put(
        &mut self,
        to: Remote,
        source: *const u8,
        len: usize,
        key: Option<LocalKey>,
        ticket: Ticket,
    ) -> Result<Posted> {
        if self.declines(to.rank, len) {
            return Ok(Posted::Declined);
        }
        let span =
            Span { is_put: true, remote: to, local: source.cast_mut(), len, has_device: false };
        // SAFETY: the caller's promise; a put only reads.
        unsafe { transfer::start(self, span, key.map(local_keys), ticket) }
    }

    unsafe fn try_get(
        &mut self,
        from: Remote,
        destination: *mut u8,
        len: usize,
        key: Option<LocalKey>,
        ticket: Ticket,
    ) -> Result<Posted> {
        if self.declines(from.rank, len) {
            return Ok(Posted::Declined);
        }
        let span = Span { is_put: false, remote: from, local: destination, len, has_device: false };
        // SAFETY: the caller's promise.
        unsafe { transfer::start(self, span, key.map(local_keys), ticket) }
    }

    unsafe fn try_device(
        &mut self,
        span: Span,
        key: Option<LocalKey>,
        ticket: Ticket,
    ) -> Result<Posted> {
        // SAFETY: the caller's promise.
        unsafe { transfer::start(self, span, key.map(local_keys), ticket) }
    }

    fn would_decline(&self, peer: Rank, len: usize) -> bool {
        self.declines(peer, len)
    }

    fn orders_message_after_put(&self, len: usize) -> bool {
        !self.transfers.limits.stripes(len)
    }

    fn has_atomic(&self, ty: AtomicType, op: AtomicOp) -> bool {
        self.plan.atomics && native(Atomic { ty, op, operand: 0, comparand: 0 }).is_some()
    }

    fn offloads_atomics(&self) -> bool {
        true
    }

    unsafe fn try_atomic(
        &mut self,
        at: Remote,
        atomic: Atomic,
        fetched: *mut u8,
        ticket: Ticket,
    ) -> Result<Posted> {
        let (opcode, compare_add, swap) = native(atomic).expect("`has_atomic` was not asked");
        // Atomics are atomic only among those of one device, so all go through the owner's home.
        let rail = self.plan.home(at.rank);
        let link = LinkId { peer: at.rank, rail };
        let is_relayed = self.lacks(link);
        let has_room = match is_relayed {
            true => self.rails[rail].requests.admits(at.rank),
            false => self.can_start(at.rank, rail, 1)?,
        };
        if !has_room {
            return Ok(Posted::Retry);
        }
        let mut pending = Pending::of(ticket);
        let local = if fetched.is_null() {
            self.discards[rail].part(0, 8)
        } else {
            // SAFETY: the caller's promise.
            let buffer = unsafe { self.transfers.buffer_for(at.rank, fetched, 8, &mut pending) };
            let Some(buffer) = buffer else { return Ok(Posted::Retry) };
            part(buffer.start, 8, buffer.handle[rail])
        };
        let mut request = sys::ibv_send_wr { opcode, ..Default::default() };
        (request.wr.atomic.remote_addr, request.wr.atomic.rkey) = resolve(&at, rail);
        request.wr.atomic.compare_add = compare_add;
        request.wr.atomic.swap = swap;
        self.counts.atomics += 1;
        // SAFETY: the buffer is kept until completion.
        unsafe {
            match is_relayed {
                true => self.relay(link, request, local, pending),
                false => self.start(link, request, Local::Registered(local), Some(pending))?,
            }
        }
        Ok(Posted::Borrowed)
    }
}
