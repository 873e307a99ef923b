//! The data endpoint, which carries puts, gets and atomics.
//!
//! Accepted work becomes an [`Op`], which is one libfabric operation at a time until it is done.
//! [`accept`] makes ops; this file posts them and handles their completions.

mod accept;

use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::rc::Rc;

use gasline_conduit::{Atomic, Pool, Rank, Result, Setup, Sink, Ticket};
use gasline_libfabric_sys::*;

use crate::domain::{Domain, Region};
use crate::endpoint::{Batch, Endpoint};
use crate::info::RMA;
use crate::watch::Watch;
use crate::{atomic, provider};

const OPS: usize = 256;
/// The registered bytes that each op has to itself.
const STAGE: usize = 256;
/// The most places that one write scatters to.
const MAX_TARGETS: usize = 8;
const BOUNCE_BUFFERS: u32 = 8;
const BOUNCE_SIZE: usize = 64 << 10;
/// The most in one operation, so that a long transfer keeps showing that its peer is alive.
const MAX_PIECE: usize = 16 << 20;

/// How a transfer's local bytes meet the provider.
#[derive(Clone, Copy)]
enum Route {
    /// In place, with this descriptor.
    Direct(*mut c_void),
    /// Through the op's stage.
    Stage,
    /// Through this bounce buffer.
    Bounce(u32),
}

#[derive(Clone, Copy)]
enum Work {
    /// Small puts, whose bytes lie end to end in the stage.
    Scatter {
        len: usize,
    },
    /// What is left of a put or get, moved in pieces of at most `piece` bytes.
    Transfer {
        put: bool,
        local: *mut u8,
        route: Route,
        piece: usize,
    },
    /// A read of a put's last byte, which forces the put into the target's memory.
    ReadBack,
    Atomic {
        atomic: Atomic,
        fetched: *mut u8,
    },
}

struct Op {
    peer: Rank,
    /// `None` when the op is free, or only waits for those that it leads.
    work: Option<Work>,
    /// The remote ranges; several only for [`Work::Scatter`].
    targets: Vec<fi_rma_iov>,
    tickets: Vec<Ticket>,
    /// The op that holds the tickets: this one, unless a transfer is shared among several.
    leader: u32,
    /// In a leader, the ops still at work, itself included.
    unfinished: u32,
}

#[derive(Default)]
struct Counts {
    writes: u64,
    reads: u64,
    atomics: u64,
    merged_puts: u64,
    bounced_bytes: u64,
}

pub struct Data {
    // The order is that of closing: regions, their endpoint, then the memory.
    regions: Vec<Region>,
    stage_region: Region,
    bounce_region: Option<Region>,
    pub endpoint: Endpoint,
    /// Buffer `n` belongs to op `n`, so this is also the list of free ops.
    stages: Pool,
    /// Present if local memory must be registered.
    bounces: Option<Pool>,
    ops: Vec<Op>,
    /// The scatter that small puts may still join.
    open: Option<u32>,
    /// Ops that the provider had no room for.
    refused: VecDeque<u32>,
    max_piece: usize,
    max_targets: usize,
    /// Whether the provider completes a write before it is sure to be visible.
    read_back: bool,
    counts: Counts,
}

impl Data {
    /// Collective.
    pub fn open(domain: &Rc<Domain>, setup: &mut Setup) -> Result<Self> {
        let caps = if domain.info.has(FI_ATOMIC) { RMA | FI_ATOMIC } else { RMA };
        let info = domain.info.variant(caps, 0);
        let info = info
            .ok_or_else(|| domain.failure("find an endpoint for RMA", -libc::ENODATA as isize))?;
        // Small buffers also take the paths that only a demanding provider would.
        let small = setup.small_buffers;
        let count = if small { 4 } else { OPS }.min(info.transmit().size).max(1) as u32;
        let (buffers, size) = if small { (2, 4096) } else { (BOUNCE_BUFFERS, BOUNCE_SIZE) };
        let stages = Pool::new(count, STAGE)?;
        let bounces = small || domain.info.demands(FI_MR_LOCAL);
        let bounces = bounces.then(|| Pool::new(buffers, size)).transpose()?;
        let endpoint = Endpoint::open(domain, &info, count, setup)?;
        // SAFETY: the regions are dropped before the pools.
        let register = |pool: &Pool| unsafe {
            domain.register("the bounce buffers", pool.range(), FI_READ | FI_WRITE, &endpoint.ep)
        };
        let op = |leader| Op {
            peer: 0,
            work: None,
            targets: Vec::with_capacity(MAX_TARGETS),
            tickets: Vec::with_capacity(MAX_TARGETS),
            leader,
            unfinished: 0,
        };
        Ok(Self {
            regions: Vec::new(),
            stage_region: register(&stages)?,
            bounce_region: bounces.as_ref().map(register).transpose()?,
            endpoint,
            stages,
            bounces,
            ops: (0..count).map(op).collect(),
            open: None,
            refused: VecDeque::with_capacity(count as usize),
            max_piece: if small { BOUNCE_SIZE } else { MAX_PIECE }.min(info.max_size()),
            max_targets: info.transmit().rma_iov_limit.clamp(1, MAX_TARGETS),
            // It takes the adapter's acknowledgement for delivery, which can precede the DMA.
            read_back: provider::core(&info.provider()) == "verbs",
            counts: Counts::default(),
        })
    }

    /// The address and descriptor that the provider sees for a transfer's local bytes.
    fn buffer(&self, index: u32, route: Route, local: *mut u8) -> (*mut u8, *mut c_void) {
        match (route, &self.bounces, &self.bounce_region) {
            (Route::Direct(descriptor), ..) => (local, descriptor),
            (Route::Bounce(buffer), Some(pool), Some(region)) => {
                (pool.buffer(buffer), region.descriptor)
            }
            _ => self.stage(index),
        }
    }

    fn stage(&self, index: u32) -> (*mut u8, *mut c_void) {
        (self.stages.buffer(index), self.stage_region.descriptor)
    }

    /// Starts an op's next operation, now or as soon as the provider has room.
    fn start(&mut self, index: u32) -> Result<()> {
        let op = &self.ops[index as usize];
        if let Some(Work::Transfer { put: true, local, route: route @ Route::Bounce(_), piece }) =
            op.work
        {
            let len = piece.min(op.targets[0].len);
            // SAFETY: the source is lent, and a piece fits in the op's own bounce buffer.
            unsafe { self.buffer(index, route, local).0.copy_from_nonoverlapping(local, len) };
            self.counts.bounced_bytes += len as u64;
        }
        if !self.post(index)? {
            self.refused.push_back(index);
        }
        Ok(())
    }

    /// Offers an op's next operation to the provider.
    fn post(&mut self, index: u32) -> Result<bool> {
        let op = &self.ops[index as usize];
        let first = op.targets[0];
        let (status, count) = match op.work.expect("a posted op has work") {
            Work::Scatter { len } => (
                self.rma(index, true, self.stage(index), len, &op.targets),
                &mut self.counts.writes,
            ),
            Work::Transfer { put, local, route, piece } => {
                let (buffer, len) = (self.buffer(index, route, local), piece.min(first.len));
                let status = self.rma(index, put, buffer, len, &[fi_rma_iov { len, ..first }]);
                (status, if put { &mut self.counts.writes } else { &mut self.counts.reads })
            }
            Work::ReadBack => {
                (self.rma(index, false, self.stage(index), 1, &[first]), &mut self.counts.reads)
            }
            Work::Atomic { atomic, .. } => {
                let (stage, context) = (self.stage(index), self.endpoint.context(index));
                // SAFETY: the stage and the context are the op's own.
                let status = unsafe {
                    atomic::post(&self.endpoint, (op.peer, first), atomic, stage, context)
                };
                (status, &mut self.counts.atomics)
            }
        };
        *count += (status == 0) as u64;
        self.endpoint.accepted(Some(op.peer), status)
    }

    fn rma(
        &self,
        index: u32,
        write: bool,
        (buffer, mut descriptor): (*mut u8, *mut c_void),
        len: usize,
        targets: &[fi_rma_iov],
    ) -> isize {
        let ep = self.endpoint.ep.get();
        let message = fi_msg_rma {
            msg_iov: &iovec { iov_base: buffer.cast(), iov_len: len },
            desc: &mut descriptor,
            iov_count: 1,
            addr: self.endpoint.address(self.ops[index as usize].peer),
            rma_iov: targets.as_ptr(),
            rma_iov_count: targets.len(),
            context: self.endpoint.context(index),
            data: 0,
        };
        // SAFETY: the buffer is the op's own or lent to it until completion, as is the context.
        // Without the mode FI_ASYNC_IOV the provider is done with the vectors when it returns.
        unsafe {
            match write {
                true => call!(ep, rma.writemsg(ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)),
                false => call!(ep, rma.readmsg(ep, &message, FI_COMPLETION)),
            }
        }
    }

    /// Starts the small puts that were waiting for company.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        self.open.take().map_or(Ok(()), |index| self.start(index))
    }

    /// Drives the provider, which also serves peers' operations. Returns whether any of this
    /// rank's completed.
    pub fn poll(&mut self, sink: &mut dyn Sink, watch: &mut Watch) -> Result<bool> {
        let mut batch: Batch = [MaybeUninit::uninit(); _];
        let completions = self.endpoint.poll(&mut batch, |op| Some(self.ops[op as usize].peer))?;
        for completion in completions {
            if let Some(index) = self.endpoint.index(completion.op_context) {
                watch.heard(self.ops[index as usize].peer);
                match self.advance(index) {
                    true => self.start(index)?,
                    false => self.finish(index, sink),
                }
            }
        }
        let mut full = None;
        for _ in 0..self.refused.len() {
            let Some(index) = self.refused.pop_front() else { break };
            let peer = Some(self.ops[index as usize].peer);
            if peer == full || !self.post(index)? {
                full = peer;
                self.refused.push_back(index);
            }
        }
        Ok(!completions.is_empty())
    }

    /// Takes in a completed operation, and returns whether its op has another to post.
    fn advance(&mut self, index: u32) -> bool {
        let op = &self.ops[index as usize];
        let last = op.targets[op.targets.len() - 1];
        let wrote = match op.work.expect("a completed op has work") {
            Work::Scatter { .. } => true,
            Work::ReadBack => false,
            Work::Atomic { atomic, fetched } => {
                if !fetched.is_null() {
                    let result = self.stages.buffer(index).wrapping_add(atomic::RESULT);
                    // SAFETY: `fetched` is lent for the type's size, and the stage is the op's.
                    unsafe { fetched.copy_from_nonoverlapping(result, atomic.ty.size()) };
                }
                false
            }
            Work::Transfer { put, local, route, piece } => {
                let len = piece.min(last.len);
                if !put && !matches!(route, Route::Direct(_)) {
                    // SAFETY: the destination is lent, and the provider has filled the buffer.
                    unsafe {
                        local.copy_from_nonoverlapping(self.buffer(index, route, local).0, len)
                    };
                    self.counts.bounced_bytes += len as u64;
                }
                if len < last.len {
                    let op = &mut self.ops[index as usize];
                    op.work =
                        Some(Work::Transfer { put, local: local.wrapping_add(len), route, piece });
                    op.targets[0] =
                        fi_rma_iov { addr: last.addr + len as u64, len: last.len - len, ..last };
                    return true;
                }
                if let (Route::Bounce(buffer), Some(pool)) = (route, &mut self.bounces) {
                    pool.give(buffer);
                }
                put
            }
        };
        if wrote && self.read_back {
            let op = &mut self.ops[index as usize];
            op.work = Some(Work::ReadBack);
            op.targets.truncate(1);
            op.targets[0] = fi_rma_iov { addr: last.addr + last.len as u64 - 1, len: 1, ..last };
        }
        wrote && self.read_back
    }

    fn finish(&mut self, index: u32, sink: &mut dyn Sink) {
        let op = &mut self.ops[index as usize];
        op.work = None;
        let leader_index = op.leader;
        if leader_index != index {
            self.stages.give(index);
        }
        let leader = &mut self.ops[leader_index as usize];
        leader.unfinished -= 1;
        if leader.unfinished == 0 {
            leader.tickets.drain(..).for_each(|ticket| sink.completed(ticket));
            self.stages.give(leader_index);
        }
    }

    /// The target of each op at work.
    pub fn awaited(&self) -> impl Iterator<Item = Rank> {
        self.ops.iter().filter(|op| op.work.is_some()).map(|op| op.peer)
    }

    pub fn is_drained(&self) -> bool {
        self.stages.available() == self.ops.len()
    }

    pub fn counters(&self) -> [(&'static str, u64); 5] {
        [
            ("rdma_writes", self.counts.writes),
            ("rdma_reads", self.counts.reads),
            ("rdma_atomics", self.counts.atomics),
            ("merged_puts", self.counts.merged_puts),
            ("bounced_bytes", self.counts.bounced_bytes),
        ]
    }
}
