//! Put, get and atomics.
//!
//! A transfer is cut into pieces, each one work request. Most are one piece, which starts at once
//! or not at all. The rest of a longer one follows from `poll` as buffers and queues have room.

use gasline_conduit::{
    Atomic, AtomicOp, AtomicType, Posted, Rank, Rdma, RegionKey, Remote, Result, Ticket, memlock,
};

use super::Ibv;
use super::batch::Local;
use super::link::{Outcome, Pending};
use super::memory::{Region, resolve};
use super::rail::Rail;
use super::verbs::sys;

/// Stripes are whole pages, so that no packet but the last is short.
const STRIPE_UNIT: usize = 4096;

/// Bytes to move.
#[derive(Clone, Copy)]
struct Span {
    is_put: bool,
    remote: Remote,
    local: *mut u8,
    len: usize,
    /// Whether the local bytes are in one of the client's regions.
    registered: bool,
}

/// A put or get of several pieces.
pub struct Transfer {
    /// What has not been started.
    rest: Span,
    piece_len: usize,
    striped: bool,
    /// The rail of the next piece.
    rail: usize,
    /// Pieces that have started and not completed.
    pub pieces: u32,
    /// The runtime's name for it.
    pub ticket: Ticket,
}

impl Transfer {
    /// Whether every piece has completed.
    pub fn is_complete(&self) -> bool {
        self.pieces == 0 && self.rest.len == 0
    }
}

fn rdma_request(opcode: sys::ibv_wr_opcode, (address, key): (u64, u32)) -> sys::ibv_send_wr {
    let mut request = sys::ibv_send_wr { opcode, ..Default::default() };
    request.wr.rdma.remote_addr = address;
    request.wr.rdma.rkey = key;
    request
}

impl Ibv {
    fn stripes(&self, len: usize) -> bool {
        self.rails.len() > 1 && len >= self.sizes.stripe
    }

    fn region_of(&self, start: *const u8, len: usize) -> Option<&Region> {
        self.regions.iter().find(|region| region.contains(start, len))
    }

    /// Whether a message to `peer` would overtake the rest of a put that it must follow.
    #[inline]
    pub(super) fn put_holds_messages(&self, peer: Rank) -> bool {
        let transfer = self.peers[peer as usize].starting.map(|key| &self.transfers[key as usize]);
        transfer.is_some_and(|transfer| transfer.rest.is_put && !transfer.striped)
    }

    /// # Safety
    /// As for `try_put` or `try_get`.
    #[inline]
    unsafe fn transfer(
        &mut self,
        is_put: bool,
        remote: Remote,
        (local, len): (*mut u8, usize),
        ticket: Ticket,
    ) -> Result<Posted> {
        let (peer, striped) = (remote.rank, self.stripes(len));
        let registered = self.region_of(local, len).is_some();
        let span = Span { is_put, remote, local, len, registered };
        let rail = self.peers[peer as usize].primary();
        let mut piece_len = self.sizes.piece;
        if !registered {
            piece_len = piece_len.min(self.bounce.largest());
        }
        if striped {
            piece_len = piece_len.min(len.div_ceil(self.rails.len()).next_multiple_of(STRIPE_UNIT));
        }
        if len <= piece_len {
            // SAFETY: the caller's promise.
            return unsafe { self.start_piece(span, rail, Outcome::Complete(ticket)) };
        }

        // Ask for every connection at once.
        let mut ready = self.peers[peer as usize].starting.is_none();
        for rail in if striped { 0..self.rails.len() } else { rail..rail + 1 } {
            ready &= self.has_room(peer, rail, 1)?;
        }
        if !ready {
            return Ok(Posted::Retry);
        }
        let transfer = Transfer { rest: span, piece_len, striped, rail, pieces: 0, ticket };
        let key = self.transfers.insert(transfer);
        self.counts.striped += u64::from(striped);
        if self.start_pieces(key)? {
            return Ok(if is_put && !registered { Posted::Copied } else { Posted::Borrowed });
        }
        self.peers[peer as usize].starting = Some(key as u32);
        self.starting.push_back(key);
        Ok(Posted::Borrowed)
    }

    /// Starts more of each unfinished transfer, oldest first.
    pub(super) fn continue_transfers(&mut self) -> Result<()> {
        let mut at = 0;
        while let Some(&key) = self.starting.get(at) {
            if self.start_pieces(key)? {
                self.peers[self.transfers[key].rest.remote.rank as usize].starting = None;
                self.starting.remove(at);
            } else {
                at += 1;
            }
        }
        Ok(())
    }

    /// Starts as much of a transfer as there is room for. Returns whether that was all of it.
    fn start_pieces(&mut self, key: usize) -> Result<bool> {
        loop {
            let Transfer { rest, piece_len, rail, .. } = self.transfers[key];
            let piece = Span { len: rest.len.min(piece_len), ..rest };
            // SAFETY: the transfer's ticket has not come back, so its buffer is still lent.
            if unsafe { self.start_piece(piece, rail, Outcome::Piece(key)) }? == Posted::Retry {
                return Ok(false);
            }
            if !piece.registered {
                // Let the adapter move this piece while the next is being copied.
                self.post_batch()?;
            }
            let transfer = &mut self.transfers[key];
            transfer.pieces += 1;
            transfer.rest.local = rest.local.wrapping_add(piece.len);
            transfer.rest.remote.offset += piece.len;
            transfer.rest.len -= piece.len;
            if transfer.rest.len == 0 {
                return Ok(true);
            }
            if transfer.striped {
                transfer.rail = (rail + 1) % self.rails.len();
            }
        }
    }

    /// # Safety
    /// The local bytes may be used for as long as the result says.
    #[inline]
    unsafe fn start_piece(&mut self, span: Span, rail: usize, outcome: Outcome) -> Result<Posted> {
        let Span { is_put, remote, local: start, len, .. } = span;
        let (link, fenced) = ((remote.rank, rail), is_put && self.fenced_puts);
        if !self.has_room(remote.rank, rail, 1 + u32::from(fenced))? {
            return Ok(Posted::Retry);
        }
        let mut pending = Pending::new(if fenced { Outcome::Arrived } else { outcome });
        let (local, posted) = if is_put && len <= self.rails[rail].inline {
            (Local::Inline([(start, len), (start, 0)]), Posted::Copied)
        } else if let Some(region) = self.region_of(start, len) {
            (Local::Registered(region.part(rail, start, len)), Posted::Borrowed)
        } else {
            let Some(buffer) = self.bounce.take(len) else { return Ok(Posted::Retry) };
            let local = Local::Registered(self.bounce.part(rail, buffer, len));
            pending.buffer = Some(buffer);
            self.counts.bounced += 1;
            if is_put {
                // SAFETY: the source is readable, and the buffer is ours and large enough.
                unsafe { self.bounce.start(buffer).copy_from_nonoverlapping(start, len) };
                (local, Posted::Copied)
            } else {
                pending.copy_out = Some((start, len));
                (local, Posted::Borrowed)
            }
        };
        let (opcode, count) = match is_put {
            true => (sys::IBV_WR_RDMA_WRITE, &mut self.counts.writes),
            false => (sys::IBV_WR_RDMA_READ, &mut self.counts.reads),
        };
        *count += 1;
        let (address, key) = resolve(&remote, rail);
        // SAFETY: the caller's promise; a buffer is kept until completion.
        unsafe { self.start(link, rdma_request(opcode, (address, key)), local, pending) }?;
        if fenced {
            let last_byte = rdma_request(sys::IBV_WR_RDMA_READ, (address + len as u64 - 1, key));
            let nowhere = Local::Registered(self.bounce.discard(rail, 1));
            self.counts.fences += 1;
            // SAFETY: nothing reads the byte, and its place lasts as long as the conduit.
            unsafe { self.start(link, last_byte, nowhere, Pending::new(outcome)) }?;
        }
        Ok(posted)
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
    unsafe fn register(&mut self, base: *mut u8, len: usize) -> Result<RegionKey> {
        if len == 0 {
            // Verbs cannot register nothing, and no operation can name it.
            return Ok(RegionKey::default());
        }
        let access = sys::IBV_ACCESS_LOCAL_WRITE | Rail::remote_access(self.plan.atomics);
        // SAFETY: the caller keeps the range mapped until `deregister` drops the region.
        let region = unsafe { Region::new(&self.rails, (base, len), access, "the segment") }?;
        let key = region.key();
        self.regions.push(region);
        self.counts.registrations += 1;
        Ok(key)
    }

    fn room_to_register(&self) -> Option<usize> {
        // Connections that are made later lock their queues too.
        let (available, rails) = (memlock::available()? as usize, self.rails.len());
        let for_queues = self.peers.len() * rails * self.rails[0].queue_pair_bytes();
        Some((available - for_queues.min(available / 2)) / rails)
    }

    fn deregister(&mut self, key: RegionKey) {
        self.regions.retain(|region| region.key() != key);
    }

    unsafe fn try_put(
        &mut self,
        to: Remote,
        source: *const u8,
        len: usize,
        ticket: Ticket,
    ) -> Result<Posted> {
        // SAFETY: the caller's promise; a put only reads.
        unsafe { self.transfer(true, to, (source.cast_mut(), len), ticket) }
    }

    unsafe fn try_get(
        &mut self,
        from: Remote,
        destination: *mut u8,
        len: usize,
        ticket: Ticket,
    ) -> Result<Posted> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(false, from, (destination, len), ticket) }
    }

    fn orders_message_after_put(&self, len: usize) -> bool {
        !self.stripes(len)
    }

    fn has_atomic(&self, ty: AtomicType, op: AtomicOp) -> bool {
        self.plan.atomics && native(Atomic { ty, op, operand: 0, comparand: 0 }).is_some()
    }

    unsafe fn try_atomic(
        &mut self,
        at: Remote,
        atomic: Atomic,
        fetched: *mut u8,
        ticket: Ticket,
    ) -> Result<Posted> {
        let (opcode, compare_add, swap) = native(atomic).expect("`has_atomic` was not asked");
        // Atomics are atomic only among those of one device, so all go through the first rail.
        let rail = 0;
        if !self.has_room(at.rank, rail, 1)? {
            return Ok(Posted::Retry);
        }
        let mut pending = Pending::new(Outcome::Complete(ticket));
        let part = if fetched.is_null() {
            self.bounce.discard(rail, 8)
        } else {
            let Some(buffer) = self.bounce.take(8) else { return Ok(Posted::Retry) };
            (pending.buffer, pending.copy_out) = (Some(buffer), Some((fetched, 8)));
            self.bounce.part(rail, buffer, 8)
        };
        let mut request = sys::ibv_send_wr { opcode, ..Default::default() };
        (request.wr.atomic.remote_addr, request.wr.atomic.rkey) = resolve(&at, rail);
        (request.wr.atomic.compare_add, request.wr.atomic.swap) = (compare_add, swap);
        self.counts.atomics += 1;
        // SAFETY: the caller's promise for `fetched`; the buffer is kept until completion.
        unsafe { self.start((at.rank, rail), request, Local::Registered(part), pending) }?;
        Ok(Posted::Borrowed)
    }
}
