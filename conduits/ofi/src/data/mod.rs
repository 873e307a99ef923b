//! The data endpoint, which carries puts, gets and atomics.
//!
//! [`transfer`] cuts puts and gets into pieces. Each piece, atomic or burst of small puts is an
//! [`Op`], which has a small registered buffer of its own, its stage.

mod read_back;
mod requests;

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::Arc;

use gasline_conduit::transfer::{self, Limits, Pending, Transfers};
use gasline_conduit::{Atomic, Body, Buffers, Quota, Rank, Remote, Result, Setup, Sink, Watchdog};
use gasline_libfabric_sys::*;

use self::read_back::ReadBack;
use crate::atomic;
use crate::domain::Region;
use crate::endpoint::{Contexts, Endpoint};
use crate::memory::Memory;
use crate::nameplate::{self, Identity, Nameplates};
use crate::rules::Early;

/// The ops that peers share.
const OPS: usize = 512;
/// The ops that a peer can have however many others have stalled, up to `MAX_OPS` in all.
const OPS_FLOOR: u16 = 4;
const MAX_OPS: usize = 16 << 10;
/// The bytes in a stage.
const STAGE: usize = 256;
/// The most places that one write scatters to.
const MAX_TARGETS: usize = 8;
/// The bounce buffers of a rank, which its channels divide.
const BOUNCE_BUFFERS: usize = 16;
const BOUNCE_SIZE: usize = 64 << 10;
/// The most in one operation, so that a long transfer shows now and then that its peer is alive.
const MAX_PIECE: usize = 16 << 20;

/// Local bytes, and their descriptor.
type Local = (*mut u8, *mut c_void);

#[derive(Clone, Copy)]
enum Work {
    Write { from: Local, len: usize },
    Read { to: Local, len: usize },
    Atomic { atomic: Atomic, fetched: *mut u8 },
}

#[derive(Default)]
struct Op {
    /// `None` when the op is free.
    work: Option<Work>,
    /// The remote ranges; several only for merged puts. Small ones lie end to end in the stage.
    targets: Vec<fi_rma_iov>,
    /// The sources of larger ones, after the first.
    sources: Vec<(Local, usize)>,
    pending: Vec<Pending>,
    /// Whether it is reading the peer's nameplate, to just past its stage, ahead of its own work.
    is_checking: bool,
    read_back: ReadBack,
    /// Whether an end is in device memory, so that a write is read back on any provider.
    has_device: bool,
}

#[derive(Default)]
struct Counts {
    writes: u64,
    reads: u64,
    atomics: u64,
    merged_puts: u64,
    read_backs: u64,
    late_read_backs: u64,
    identity_checks: u64,
}

pub struct Data {
    // Registrations are closed first, by `drop`, then their endpoint, then the memory.
    pub endpoint: Rc<Endpoint>,
    /// Two for each op: its own, and then that of a read which follows it at once.
    contexts: Contexts,
    /// Buffer `n` belongs to op `n`, so this also says which ops are free, and each one's peer.
    stages: Buffers<Region>,
    transfers: Transfers<Region>,
    memory: Arc<Memory>,
    nameplates: Option<Nameplates>,
    ops: Vec<Op>,
    /// The op that puts may still join.
    open: Option<u32>,
    /// Ops that the provider had no room for.
    refused: VecDeque<u32>,
    /// The peers that it has refused in this poll.
    full: Vec<Rank>,
    max_targets: usize,
    max_sources: usize,
    early: Early,
    /// Whether the provider has refused to flush an atomic.
    refuses_flushes: bool,
    counts: Counts,
}

fn target(remote: Remote, len: usize) -> fi_rma_iov {
    let [key, address, ..] = remote.key.0;
    fi_rma_iov { addr: address + remote.offset as u64, len, key }
}

/// The ops of a data endpoint that has `depth` entries of a transmit queue.
pub fn quota(depth: usize, setup: &Setup) -> Quota {
    // Half of the provider's queue is left for when some peers have stalled.
    let (shared, floor) = if setup.small_buffers { (4, 1) } else { (OPS, OPS_FLOOR) };
    let mut quota = Quota::new(setup.hosts.len(), shared.min(depth / 2) as u16, floor);
    quota.limit(depth.min(MAX_OPS));
    quota
}

impl Data {
    /// Collective.
    pub fn new(endpoint: Rc<Endpoint>, quota: Quota, setup: &mut Setup) -> Result<Self> {
        let info = endpoint.info.clone();
        let ranks = setup.hosts.len();
        // Small buffers also take the paths that only a demanding provider would.
        let small = setup.small_buffers;
        let shared = quota.shared() as u16;
        let registers = endpoint.domain.info.needs_local_keys();
        let registrar = endpoint.registrar("the bounce buffers", FI_READ | FI_WRITE);
        let large = (BOUNCE_BUFFERS / setup.channel.count).max(4) as u16;
        let classes: &[_] = match (small, registers) {
            (true, _) => &[(2, 4096)],
            (false, true) => &[(shared, STAGE), (large, BOUNCE_SIZE)],
            (false, false) => &[],
        };
        let bounces = |&(count, size)| Buffers::new(Quota::new(ranks, count, 1), size, &registrar);
        let bounces = classes.iter().map(bounces).collect::<Result<_>>()?;
        let piece = if small { BOUNCE_SIZE } else { MAX_PIECE }.min(setup.least(info.max_size())?);
        let transfers = Transfers::new(ranks, Limits { piece, rails: 1, stripe: 0 }, bounces);
        let is_guessable = endpoint.domain.info.has_guessable_keys();
        let nameplates =
            is_guessable.then(|| Nameplates::exchange(&endpoint, setup)).transpose()?;
        // A word past the stage takes a nameplate, or a byte that is read back.
        let stage = STAGE + nameplate::SIZE;
        Ok(Self {
            contexts: Contexts::new(2 * quota.most()),
            stages: Buffers::new(quota, stage, &registrar)?,
            transfers,
            memory: Memory::of(&endpoint, setup)?,
            nameplates,
            endpoint,
            ops: Vec::new(),
            open: None,
            refused: VecDeque::new(),
            full: Vec::new(),
            max_targets: info.transmit().rma_iov_limit.clamp(1, MAX_TARGETS),
            max_sources: match info.rules.emulates_rma.0 && !registers {
                true => info.transmit().iov_limit.min(info.transmit().rma_iov_limit),
                false => 1,
            }
            .clamp(1, MAX_TARGETS),
            early: info.rules.early.0,
            refuses_flushes: false,
            counts: Counts::default(),
        })
    }

    fn stage(&self, index: u32) -> Local {
        let buffer = self.stages.get(index);
        (buffer.start, buffer.handle)
    }

    /// Whether `peer` may have another op. If not, what is held back must go, or room might never
    /// come.
    fn has_op(&mut self, peer: Rank) -> Result<bool> {
        if self.stages.has_room(peer) { Ok(true) } else { self.flush().map(|()| false) }
    }

    /// Makes an op that the peer [may have](Self::has_op). `work` is given its stage.
    fn new_op(
        &mut self,
        at: Remote,
        len: usize,
        pending: Pending,
        work: impl FnOnce(Local) -> Work,
    ) -> u32 {
        let index = self.stages.take(at.rank).expect("there was room");
        if index as usize >= self.ops.len() {
            self.ops.resize_with(index as usize + 1, Op::default);
        }
        let work = Some(work(self.stage(index)));
        let op = &mut self.ops[index as usize];
        op.work = work;
        op.has_device = false;
        op.sources.clear();
        op.targets.clear();
        op.targets.push(target(at, len));
        op.pending.push(pending);
        index
    }

    /// The most bytes that small puts may have in one stage.
    fn stage_room(&self) -> usize {
        STAGE.min(self.transfers.limits.piece)
    }

    /// Adds a small put to the open op if it fits, and returns the place for its bytes.
    fn join_open(&mut self, to: Remote, more: usize, pending: Pending) -> Option<*mut u8> {
        let index = self.open.filter(|index| self.stages.get(*index).peer == to.rank)?;
        let target = target(to, more);
        let room = self.stage_room();
        let op = &mut self.ops[index as usize];
        let Some(Work::Write { from, len }) = &mut op.work else { return None };
        let can_scatter = op.targets.len() < self.max_targets;
        match op.targets.last_mut() {
            _ if *len + more > room => return None,
            Some(last) if last.key == target.key && last.addr + last.len as u64 == target.addr => {
                last.len += more;
            }
            _ if can_scatter => op.targets.push(target),
            _ => return None,
        }
        op.pending.push(pending);
        self.counts.merged_puts += 1;
        Some(from.0.wrapping_add(std::mem::replace(len, *len + more)))
    }

    /// Adds a larger put to the open op, if that is of such puts and has room. Returns whether it did.
    fn join_sources(&mut self, to: Remote, source: (Local, usize), pending: Pending) -> bool {
        let open = self.open.filter(|index| self.stages.get(*index).peer == to.rank);
        let Some(op) = open.map(|index| &mut self.ops[index as usize]) else { return false };
        let Some(Work::Write { len, .. }) = op.work else { return false };
        let total = len + op.sources.iter().map(|(_, len)| len).sum::<usize>() + source.1;
        let fits = len > STAGE
            && op.targets.len() < self.max_sources
            && total <= self.transfers.limits.piece;
        if fits {
            op.sources.push(source);
            op.targets.push(target(to, source.1));
            op.pending.push(pending);
            self.counts.merged_puts += 1;
        }
        fits
    }

    /// Starts an op, now or as soon as the provider has room.
    fn start(&mut self, index: u32) -> Result<()> {
        if !self.try_start(index)? {
            self.refused.push_back(index);
        }
        Ok(())
    }

    fn try_start(&mut self, index: u32) -> Result<bool> {
        let op = &self.ops[index as usize];
        let peer = self.stages.get(index).peer;
        if self.endpoint.identity(peer) != Identity::Known {
            return self.try_check(index, peer);
        }
        let work = op.work.expect("a posted op has work");
        let is_early = self.early == Early::Writes || op.has_device;
        let context = 2 * index;
        let (status, count) = match work {
            Work::Write { from, len } => (
                self.rma(context, true, (from, len), &op.sources, &op.targets),
                &mut self.counts.writes,
            ),
            Work::Read { to, len } => {
                (self.rma(context, false, (to, len), &[], &op.targets), &mut self.counts.reads)
            }
            Work::Atomic { atomic, .. } => {
                (self.post_atomic(index, atomic), &mut self.counts.atomics)
            }
        };
        *count += (status == 0) as u64;
        if status == 0 && is_early && matches!(work, Work::Write { .. }) {
            self.follow_with_read(index);
        }
        self.endpoint.accepted(Some(peer), status)
    }

    /// Has an op read the nameplate of `peer`, unless another is doing so.
    #[cold]
    fn try_check(&mut self, index: u32, peer: Rank) -> Result<bool> {
        let is_due = self.endpoint.identity(peer) == Identity::Doubted;
        let Some(nameplates) = self.nameplates.as_ref().filter(|_| is_due) else {
            return Ok(false);
        };
        let (stage, descriptor) = self.stage(index);
        let to = ((stage.wrapping_add(STAGE), descriptor), nameplate::SIZE);
        let status = self.rma(2 * index, false, to, &[], &[nameplates.place(peer)]);
        if !self.endpoint.accepted(Some(peer), status)? {
            return Ok(false);
        }
        self.endpoint.set_identity(peer, Identity::Checking);
        self.ops[index as usize].is_checking = true;
        self.counts.identity_checks += 1;
        Ok(true)
    }

    /// Starts the op's own work, if the nameplate that it has read is the right one.
    #[cold]
    fn finish_check(&mut self, index: u32) -> Result<()> {
        let stage = self.stages.get(index);
        // SAFETY: the buffer is aligned and has this word, and the provider is done with it.
        let found = unsafe { stage.start.add(STAGE).cast::<u64>().read() };
        self.nameplates.iter().try_for_each(|plates| plates.check(stage.peer, found))?;
        if self.endpoint.identity(stage.peer) == Identity::Checking {
            self.endpoint.set_identity(stage.peer, Identity::Known);
        }
        self.start(index)
    }

    /// Posts a write or a read with the context that has this number.
    fn rma(
        &self,
        context: u32,
        write: bool,
        first: (Local, usize),
        sources: &[(Local, usize)],
        targets: &[fi_rma_iov],
    ) -> isize {
        let ep = self.endpoint.ep.get();
        let mut vectors = [iovec { iov_base: null_mut(), iov_len: 0 }; MAX_TARGETS];
        let mut descriptors = [null_mut(); MAX_TARGETS];
        for (at, &((buffer, descriptor), len)) in [first].iter().chain(sources).enumerate() {
            vectors[at] = iovec { iov_base: buffer.cast(), iov_len: len };
            descriptors[at] = descriptor;
        }
        let message = fi_msg_rma {
            msg_iov: vectors.as_ptr(),
            desc: descriptors.as_mut_ptr(),
            iov_count: 1 + sources.len(),
            addr: self.endpoint.address(self.stages.get(context / 2).peer),
            rma_iov: targets.as_ptr(),
            rma_iov_count: targets.len(),
            context: self.contexts.get(context),
            data: 0,
        };
        // SAFETY: the buffer is the op's own or lent to it until completion, as is the context.
        // The mode FI_ASYNC_IOV is not offered, so the provider is done with the vectors when it
        // returns. opx reports that mode all the same, but copies them (`fi_opx_rma.c`).
        unsafe {
            match write {
                true => call!(ep, rma.writemsg(ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)),
                false => call!(ep, rma.readmsg(ep, &message, FI_COMPLETION)),
            }
        }
    }

    /// Starts the puts that were waiting to be merged with more.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        self.open.take().map_or(Ok(()), |index| self.start(index))
    }

    /// The peer of the op with `context`, if it is one of this side's.
    pub fn target(&self, context: *mut c_void) -> Option<Rank> {
        Some(self.stages.get(self.contexts.index(context)? / 2).peer)
    }

    /// Acts on those of a poll's `completions` that are this side's, and starts what was waiting.
    #[inline]
    pub fn handle(
        &mut self,
        completions: &[fi_cq_tagged_entry],
        sink: &mut dyn Sink,
        watchdog: &mut Watchdog,
    ) -> Result<()> {
        for completion in completions {
            if let Some(index) = self.contexts.index(completion.op_context).map(|at| at / 2) {
                watchdog.heard(self.stages.get(index).peer);
                self.complete(index, sink)?;
            }
        }
        self.full.clear();
        for _ in 0..self.refused.len() {
            let Some(index) = self.refused.pop_front() else { break };
            let peer = self.stages.get(index).peer;
            if !self.full.contains(&peer) {
                if self.try_start(index)? {
                    continue;
                }
                self.full.push(peer);
            }
            self.refused.push_back(index);
        }
        transfer::resume(self)?;
        // No flush of the runtime's follows a piece that was left open just now.
        if self.max_sources > 1 { self.flush() } else { Ok(()) }
    }

    fn complete(&mut self, index: u32, sink: &mut dyn Sink) -> Result<()> {
        let stage = self.stage(index);
        let op = &mut self.ops[index as usize];
        if std::mem::take(&mut op.is_checking) {
            return self.finish_check(index);
        }
        if op.read_back == ReadBack::Posted {
            // The other of the two is still to complete.
            op.read_back = ReadBack::Needless;
            return Ok(());
        }
        let work = op.work.take().expect("a completed op has work");
        if let Work::Atomic { atomic, fetched } = work
            && !fetched.is_null()
        {
            let result = stage.0.wrapping_add(atomic::RESULT);
            // SAFETY: `fetched` is lent for the type's size, and the stage is the op's.
            unsafe { Body::new(result, atomic.ty.size()).copy_to(fetched) };
        }
        if op.read_back == ReadBack::Due {
            return self.read_back_late(index);
        }
        for pending in op.pending.drain(..) {
            // SAFETY: the provider has completed the op, which is now emptied.
            unsafe { self.transfers.complete(pending, sink) };
        }
        self.stages.give(index);
        Ok(())
    }

    /// The target of each op at work.
    pub fn awaited(&self) -> impl Iterator<Item = Rank> {
        let at_work = (0..).zip(&self.ops).filter(|(_, op)| op.work.is_some());
        at_work.map(|(index, _)| self.stages.get(index).peer)
    }

    /// The most bytes that may have to cross before an op on `peer` completes.
    pub fn bytes_under_way(&self, peer: Rank) -> usize {
        let bytes = |index: u32| match &self.ops[index as usize] {
            Op { work: Some(_), is_checking: false, targets, .. }
                if self.stages.get(index).peer == peer =>
            {
                targets.iter().map(|target| target.len).sum()
            }
            _ => 0,
        };
        let all: usize = (0..self.ops.len() as u32).map(bytes).sum();
        let refused: usize = self.refused.iter().copied().map(bytes).sum();
        (all - refused).min(self.transfers.limits.piece)
    }

    pub fn is_drained(&self) -> bool {
        self.stages.quota.used() == 0 && self.transfers.is_empty()
    }

    /// No operation may be started after this.
    pub fn deregister_all(&mut self) {
        self.memory.release_endpoint();
        self.transfers.deregister();
        self.stages.deregister();
        self.nameplates.iter_mut().for_each(Nameplates::deregister);
    }

    pub fn counters(&self) -> [(&'static str, u64); 8] {
        [
            ("rdma_writes", self.counts.writes),
            ("rdma_reads", self.counts.reads),
            ("rdma_atomics", self.counts.atomics),
            ("merged_puts", self.counts.merged_puts),
            ("read_backs", self.counts.read_backs),
            ("late_read_backs", self.counts.late_read_backs),
            ("identity_checks", self.counts.identity_checks),
            ("bounced_bytes", self.transfers.counts.bounced_bytes),
        ]
    }
}

impl Drop for Data {
    fn drop(&mut self) {
        self.deregister_all();
    }
}
