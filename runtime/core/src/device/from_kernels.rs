//! The queue by which kernels communicate with ranks that they cannot reach by loads and stores.
//!
//! `ffi/include/gasline/device_queues.h` has the layouts, and the GPU's side. Requests are taken in order
//! and in batches, and a put's data is sent from where it lies in the ring.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use gasline_conduit::{Atomic, AtomicOp, AtomicType};

use super::transfer::Ends;
use super::{Devices, Then};
use crate::event::{DeferWakers, Event, Waiter};
use crate::gpu::{Action, Gpu, Pinned, upload};
use crate::layout::{Direction, Piece, Run};
use crate::memory::Location;
use crate::sync::{lock, try_lock};
use crate::thread::Thread;
use crate::{Error, Rank, Result};

const UNIT: usize = 64;
const UNITS: usize = 64 << 10;
const CHUNK: usize = 32 << 10;
/// In words: where the host's memory has its two counts, the stamps, and the ring.
const COMPLETED: usize = 0;
const RELEASED: usize = 1;
const STAMPS: usize = 16;
const RING: usize = STAMPS + UNITS;
/// The words of a `gaslinei_device`.
const HEAD: usize = 48;
/// The words of the shortest table of peers.
const LEAST_PEERS: usize = 4 * 4096;

/// Room comes back a batch at a time, so a batch takes at most this share of the ring.
const BATCH_UNITS: u64 = UNITS as u64 / 16;

const CALL: &str = "a kernel's transfer";

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Request {
    address: usize,
    flag: usize,
    value: u64,
    rank: Rank,
    len: u16,
    action: u16,
}

struct Batch {
    end: u64,
    done: Event,
}

struct Queue {
    /// The address of its `gaslinei_device`, by which kernels and callers know it.
    handle: usize,
    gpu: Arc<Gpu>,
    targets: Box<[Location]>,
    memory: Pinned,
    /// The position of the next request.
    next: u64,
    batches: VecDeque<Batch>,
    /// The positions of the gets whose data the kernels have not taken.
    gets: VecDeque<u64>,
}

#[derive(Default)]
pub(super) struct Queues {
    all: Mutex<Vec<Queue>>,
    count: AtomicUsize,
}

impl Queue {
    /// Whether the request at `position` is written; or with `is_taken`, has had its data taken too.
    fn is_stamped(&self, position: u64, is_taken: bool) -> bool {
        let stamp = &self.memory.words()[STAMPS + position as usize % UNITS];
        stamp.load(Acquire) == 2 * (position + 1) + u64::from(is_taken)
    }

    fn is_idle(&self) -> bool {
        self.batches.is_empty() && !self.is_stamped(self.next, false)
    }

    /// Tells the kernels what is complete, and what room is free. Returns whether more is complete.
    fn retire(&mut self) -> bool {
        let mut completed = None;
        while let Some(batch) = self.batches.pop_front_if(|batch| batch.done.is_done()) {
            completed = Some(batch.end);
        }
        while self.gets.front().is_some_and(|get| self.is_stamped(*get, true)) {
            self.gets.pop_front();
        }
        let words = self.memory.words();
        completed.inspect(|end| words[COMPLETED].store(*end, Release));
        let released =
            words[COMPLETED].load(Relaxed).min(self.gets.front().copied().unwrap_or(u64::MAX));
        if released != words[RELEASED].load(Relaxed) {
            words[RELEASED].store(released, Release);
        }
        completed.is_some()
    }
}

impl Devices {
    /// Gives a context's kernels a handle by which they know `targets` as ranks 0, 1 and so on.
    pub fn open_queue(
        &'static self,
        call: &'static str,
        gpu: Arc<Gpu>,
        targets: &[Location],
        waiter: &dyn Waiter,
    ) -> Result<usize> {
        if !gpu.device.driver().runs_kernels() {
            return Err(Error::invalid(format!(
                "{call}: only CUDA's kernels can communicate; on {}, use the stream calls",
                gpu.device
            )));
        }
        self.check_progress_thread(call)?;
        let service = self.service(&gpu, waiter)?;
        let memory = Pinned::new(&gpu, 8 * RING + UNITS * UNIT + CHUNK + UNIT)?;
        let mut table =
            vec![memory.on_device as u64, service.on_device as u64, targets.len() as u64];
        table.resize(HEAD, 0);
        for &at in targets {
            self.transport.topology.check_rank(call, at.rank)?;
            let region = self.transport.regions.bound_on_device(at);
            let entry = region.as_ref().and_then(|region| {
                let access = region.device()?.access().filter(|it| Arc::ptr_eq(&it.gpu, &gpu))?;
                self.share_flags(at, region.device()?, waiter);
                let Piece { address, len } = region.view.range();
                Some([
                    address,
                    access.base.wrapping_sub(address),
                    len,
                    len * usize::from(access.has_atomics),
                ])
            });
            table.extend(entry.unwrap_or_default().map(|word| word as u64));
        }
        table.resize(table.len().max(HEAD + LEAST_PEERS), 0);
        let handle = upload(&gpu, &gpu.context.enter()?, &table)?;
        let targets = targets.into();
        let queue =
            Queue { handle, gpu, targets, memory, next: 0, batches: [].into(), gets: [].into() };
        self.unfinished.fetch_add(1, Relaxed);
        self.watched.fetch_add(1, Relaxed);
        self.queues.count.fetch_add(1, Relaxed);
        lock(&self.queues.all).push(queue);
        self.transport.doorbell.wake_for_retry();
        Ok(handle)
    }

    /// Waits for the context's kernels and for their requests, and frees the queue.
    ///
    /// # Safety
    /// No later kernel uses the handle.
    pub unsafe fn close_queue(&self, call: &str, handle: usize, waiter: &dyn Waiter) -> Result<()> {
        let unknown = || Error::invalid(format!("{call}: {handle:#x} is no open handle"));
        let gpu =
            lock(&self.queues.all).iter().find(|it| it.handle == handle).map(|it| it.gpu.clone());
        let gpu = gpu.ok_or_else(unknown)?;
        gpu.context.enter()?.synchronize_all()?;
        let is_idle = |all: &[Queue]| all.iter().all(|it| it.handle != handle || it.is_idle());
        waiter.wait_for(&mut || try_lock(&self.queues.all).is_some_and(|all| is_idle(&all)));
        let queue = lock(&self.queues.all).extract_if(.., |it| it.handle == handle).next();
        drop(queue.ok_or_else(unknown)?);
        self.queues.count.fetch_sub(1, Relaxed);
        self.watched.fetch_sub(1, Relaxed);
        self.unfinished.fetch_sub(1, Release);
        // SAFETY: the caller's promise.
        Ok(unsafe { gpu.context.enter()?.free(handle) }?)
    }

    /// The address at which this rank's kernels reach `address` of a device segment, if they can.
    pub fn device_pointer(
        &'static self,
        call: &'static str,
        at: Location,
        address: usize,
        waiter: &dyn Waiter,
    ) -> Result<Option<usize>> {
        let view = self.check_range(call, at, Piece { address, len: 1 })?;
        let Some(region) = self.transport.regions.bound_on_device(at) else { return Ok(None) };
        let memory = region.device().expect("it is on a device");
        let Some(access) = memory.access() else { return Ok(None) };
        if access.gpu.device.driver().runs_kernels() {
            self.share_flags(at, memory, waiter);
        }
        Ok(Some(access.base + (address - view.base)))
    }

    pub(super) fn open_queues(&self) -> usize {
        self.queues.count.load(Relaxed)
    }

    /// Whether a kernel has asked for something that is not complete, or may have.
    pub(super) fn has_kernel_requests(&self) -> bool {
        self.open_queues() != 0 && !lock(&self.queues.all).iter().all(Queue::is_idle)
    }

    /// Returns whether any request was started or completed.
    pub(super) fn serve_kernels(&'static self) -> bool {
        let _wakers = DeferWakers::new();
        let all = (self.open_queues() != 0).then(|| try_lock(&self.queues.all));
        let Some(mut all) = all.flatten() else { return false };
        let mut worked = false;
        for queue in all.iter_mut() {
            worked |= queue.retire();
            if queue.is_stamped(queue.next, false) {
                let started = Thread::current().as_handler(|| self.start_batch(queue));
                started.unwrap_or_else(|error| self.transport.platform.fatal(&error.to_string()));
                worked = true;
            }
        }
        worked
    }

    fn start_batch(&'static self, queue: &mut Queue) -> Result<()> {
        let mut done = Event::new();
        // Each target's plain puts, and its gets, go as one transfer.
        let mut transfers = BTreeMap::<(Rank, bool), Vec<Run>>::new();
        let first = queue.next;
        let mut count = 0;
        while queue.next - first < BATCH_UNITS && queue.is_stamped(queue.next, false) {
            let position = queue.next;
            let place = queue.memory.base() + 8 * RING + position as usize % UNITS * UNIT;
            // SAFETY: the request is whole, and its kernel leaves it alone until it is complete.
            let request = unsafe { (place as *const Request).read() };
            let len = usize::from(request.len);
            let size = queue.targets.len() as Rank;
            let at = queue.targets.get(request.rank as usize).filter(|_| len <= CHUNK);
            let at =
                *at.ok_or(Error::RankOutOfRange { call: CALL.into(), rank: request.rank, size })?;
            queue.next += (size_of::<Request>() + len).div_ceil(UNIT) as u64;
            count += 1;
            let run =
                Run::contiguous((place + size_of::<Request>()) as *mut u8, request.address, len);
            let is_get = request.action == Action::Get as u16;
            queue.gets.extend(is_get.then_some(position));
            if is_get || request.action == Action::Copy as u16 {
                transfers
                    .entry((request.rank, is_get))
                    .or_default()
                    .extend((len > 0).then_some(run));
            } else {
                self.start_with_signal(at, &request, run, &mut done)?;
            }
        }
        for ((rank, is_get), runs) in transfers {
            let direction = if is_get { Direction::Get } else { Direction::Put };
            self.start_runs(direction, queue.targets[rank as usize], runs, &mut done)?;
        }
        self.kernel_requests.fetch_add(count, Relaxed);
        queue.batches.push_back(Batch { end: queue.next, done });
        Ok(())
    }

    /// The runs are in the ring, and have remote addresses for offsets.
    fn start_runs(
        &'static self,
        direction: Direction,
        at: Location,
        mut runs: Vec<Run>,
        done: &mut Event,
    ) -> Result<()> {
        let Some(address) = runs.iter().map(|run| run.offset).min() else { return Ok(()) };
        let view = self.check_range(CALL, at, Piece { address, len: 0 })?;
        let mut len = 0;
        for run in &mut runs {
            if view.offset_of(run.offset, run.element).is_none() {
                self.check_range(CALL, at, Piece { address: run.offset, len: run.element })?;
            }
            run.offset -= address;
            len = len.max(run.offset + run.element);
        }
        let remote = self.transport.regions.bound_on_device(at);
        let ends = Ends { call: CALL, direction, at, local: None, remote };
        // SAFETY: the ring keeps a request's bytes until its batch is complete.
        unsafe { self.start_for_gpu(ends, Piece { address, len }, runs, done) }
    }

    fn start_with_signal(
        &'static self,
        at: Location,
        request: &Request,
        run: Run,
        done: &mut Event,
    ) -> Result<()> {
        let ops = [(Action::Set, AtomicOp::Set), (Action::Add, AtomicOp::Add)];
        let op = ops.into_iter().find(|(action, _)| *action as u16 == request.action);
        let flag = Piece { address: request.flag, len: 8 };
        let Some((_, op)) = op.filter(|_| flag.address.is_multiple_of(flag.len)) else {
            return Err(Error::invalid(format!(
                "a kernel's signal to {:#x} of rank {} is wrong; give an aligned 64-bit word, and \
                 GASLINE_SIGNAL_SET or GASLINE_SIGNAL_ADD",
                flag.address, at.rank
            )));
        };
        let atomic = Atomic { ty: AtomicType::U64, op, operand: request.value, comparand: 0 };
        let holder = self.locate_flag(CALL, at, flag)?;
        if run.element == 0 {
            return self.start_signal(holder, flag, atomic, done);
        }
        let mut arrived = Event::new();
        self.start_runs(Direction::Put, at, vec![run], &mut arrived)?;
        self.follow(at, arrived, Then::Signal(holder, flag, atomic), done.hold());
        Ok(())
    }
}
