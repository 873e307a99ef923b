//! Transfers and waits in the order of the caller's stream.
//!
//! What the GPU can reach, it does itself. For the rest the stream passes a *gate*: it says that it has
//! come, and waits while a task makes the transfer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use gasline_conduit::{Atomic, AtomicOp};
use gasline_cuda::{Current, Stream};

use super::staged::action_of;
use super::transfer::Ends;
use super::{Devices, Then};
use crate::event::{Event, Waiter};
use crate::gpu::{Gpu, Pinned, Service};
use crate::layout::{Direction, Piece, Run, Span};
use crate::memory::{Access, Backing, DeviceMemory, Location, Region};
use crate::sync::{leak, lock};
use crate::{Error, Result};

/// One block copies this much in the time that it takes to go to a copy engine and back.
const MOST_BY_KERNEL: usize = 32 << 10;

/// For each context. The driver itself makes a thread wait when its stream has about a thousand.
const GATES: usize = 64 << 10;

/// What a stream is to do.
pub(crate) struct StreamWork {
    pub call: &'static str,
    pub direction: Direction,
    pub at: Location,
    pub local: usize,
    pub range: Piece,
    pub signal: Option<(Piece, Atomic)>,
}

#[derive(Default)]
pub(super) struct Gates {
    all: Mutex<Vec<&'static Row>>,
    /// Each passage has a higher number than the last, so a gate needs no resetting.
    passages: AtomicU64,
}

/// The gates of one context.
struct Row {
    gpu: Arc<Gpu>,
    /// For each gate, the last passage that has come to it and the last that may go on.
    words: Pinned,
    free: Mutex<Vec<usize>>,
}

/// One passage. Dropping it lets the stream go on.
struct Gate {
    devices: &'static Devices,
    row: &'static Row,
    index: usize,
    passage: u64,
}

impl Gate {
    fn has_come(&self) -> bool {
        self.row.words.words()[2 * self.index].load(Acquire) == self.passage
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.row.words.words()[2 * self.index + 1].store(self.passage, Release);
        lock(&self.row.free).push(self.index);
        self.devices.watched.fetch_sub(1, Relaxed);
    }
}

/// A stream, and the means of giving it work.
struct Order<'a> {
    gpu: &'a Arc<Gpu>,
    current: Current,
    stream: &'a Stream,
    /// `None` where the library has no kernels, as in HIP.
    service: Option<&'a Service>,
}

impl Order<'_> {
    /// Stores `value` at `ready`, unless that is 0, and waits until `word` has reached it.
    ///
    /// # Safety
    /// The device can reach both until then.
    unsafe fn wait(&self, ready: usize, word: usize, value: u64) -> Result<()> {
        let Self { current, stream, .. } = self;
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(Service { kernels, on_device, .. }) = self.service {
                let arguments = [*on_device as u64, ready as u64, word as u64, value];
                return Ok(current.launch(kernels.wait, 1, &arguments, stream)?);
            }
            if ready != 0 {
                current.store_word(ready, value, stream)?;
            }
            Ok(current.wait_for_word(word, value, stream)?)
        }
    }

    /// Copies `from` to `to`, and then signals a flag.
    ///
    /// # Safety
    /// The device can reach them all until it has done that.
    unsafe fn copy(
        &self,
        OwnCopy { to, from, mut len, by_kernel }: OwnCopy,
        signal: Option<(usize, Atomic)>,
    ) -> Result<()> {
        let Self { current, stream, .. } = self;
        // SAFETY: the caller's promise.
        unsafe {
            if len > 0 && !by_kernel {
                current.copy(to, from, std::mem::take(&mut len), stream)?;
            }
            match (self.service, signal) {
                (_, None) if len == 0 => {}
                (None, signal) => signal
                    .into_iter()
                    .try_for_each(|(flag, it)| current.store_word(flag, it.operand, stream))?,
                (Some(service), signal) => {
                    let [flag, action, value] = signal.map_or([0; 3], |(flag, atomic)| {
                        [
                            flag as u64,
                            action_of(atomic.op).map_or(0, |it| it as u64),
                            atomic.operand,
                        ]
                    });
                    let arguments = [to as u64, from as u64, len as u64, flag, action, value];
                    current.launch(service.kernels.copy, 1, &arguments, stream)?;
                }
            }
        }
        Ok(())
    }
}

/// A copy that the GPU makes itself.
#[derive(Default, Clone, Copy)]
struct OwnCopy {
    to: usize,
    from: usize,
    len: usize,
    by_kernel: bool,
}

impl Devices {
    fn order<'a>(
        &'static self,
        gpu: &'a Arc<Gpu>,
        stream: &'a Stream,
        waiter: &dyn Waiter,
    ) -> Result<Order<'a>> {
        let service = gpu.device.driver().runs_kernels().then(|| self.service(gpu, waiter));
        Ok(Order { gpu, service: service.transpose()?, current: gpu.context.enter()?, stream })
    }

    /// Starts a put or a get after a stream's earlier work, and holds back its later work.
    ///
    /// # Safety
    /// As for a put or a get, until the stream has passed it.
    pub unsafe fn on_stream(
        &'static self,
        work: StreamWork,
        stream: &Stream,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let StreamWork { call, direction, at, local, range, signal } = work;
        let regions = self.transport.regions;
        self.transport.topology.check_rank(call, at.rank)?;
        let has_data = range.len > 0;
        let view = has_data.then(|| self.check_range(call, at, range)).transpose()?;
        let signal =
            signal.map(|(flag, it)| self.locate_flag(call, at, flag).map(|at| (at, flag, it)));
        let mut signal = signal.transpose()?;
        let segment = regions.local_holding(local, 1).filter(|_| has_data);
        let own_gpu = segment.as_ref().and_then(|it| it.gpu().cloned());
        let gpu = own_gpu.map_or_else(|| Gpu::for_streams(call), Ok)?;
        let order = self.order(&gpu, stream, waiter)?;
        let own = match segment {
            None if has_data => borrow(&order, local)?,
            segment => segment.filter(|it| it.device().is_some()),
        };
        self.check_local(call, own.as_deref(), Span::contiguous(local, range.len))?;
        let remote = regions.bound_on_device(at);

        let copy = view.map_or(Some(OwnCopy::default()), |view| {
            let offset = range.address - view.base;
            let is_pinned =
                |address| regions.pin_all(Piece { address, len: range.len }, gpu.device);
            let access = remote.as_ref().and_then(|it| it.device()?.access());
            let there = match access {
                Some(access) => access.base + offset,
                None => Some(view.local + offset)
                    .filter(|it| remote.is_none() && view.local != 0 && is_pinned(*it))?,
            };
            // The driver would copy between two host buffers on the caller's thread.
            let is_between_hosts = own.is_none() && access.is_none();
            let by_kernel = order.service.is_some()
                && access.is_none_or(|it| Arc::ptr_eq(&it.gpu, &gpu))
                && (range.len <= MOST_BY_KERNEL || is_between_hosts);
            let [to, from] =
                if direction == Direction::Put { [there, local] } else { [local, there] };
            ((own.is_some() || is_pinned(local)) && (by_kernel || !is_between_hosts))
                .then_some(OwnCopy { to, from, len: range.len, by_kernel })
        });
        let flag = match signal.filter(|_| copy.is_some()) {
            Some((at, flag, atomic)) => {
                self.reach_flag(&order, at, flag, atomic.op, waiter)?.zip(Some(atomic))
            }
            None => None,
        };
        signal = signal.filter(|_| flag.is_none());
        let gate = (copy.is_none() || signal.is_some())
            .then(|| self.take_gate(call, &order))
            .transpose()?;
        if let Some(copy) = copy {
            // SAFETY: the remote side and the flag are checked, and the caller vouches for the rest.
            unsafe { order.copy(copy, flag) }?;
            self.direct_copies.fetch_add(1, Relaxed);
        }
        let Some(gate) = gate else { return Ok(()) };
        let words = gate.row.words.on_device + 16 * gate.index;
        // SAFETY: gates are never freed.
        unsafe { order.wait(words, words + 8, gate.passage) }?;
        let ends = copy.is_none().then_some(Ends { call, direction, at, local: own, remote });
        self.spawn(async move {
            self.until(|| gate.has_come()).await;
            let mut arrived = Event::new();
            let runs = [Run::contiguous(local as *mut u8, 0, range.len)];
            // SAFETY: the caller's promise, which holds until the gate opens.
            let started =
                ends.map(|ends| unsafe { self.start_for_gpu(ends, range, runs, &mut arrived) });
            if let Some(Err(error)) = started {
                self.transport.platform.fatal(&error.to_string());
            }
            match signal {
                Some((at, flag, atomic)) => {
                    self.follow(at, arrived, Then::Signal(at, flag, atomic), gate)
                }
                None => self.until(|| arrived.is_done()).await,
            }
        });
        self.transport.doorbell.wake_for_retry();
        Ok(())
    }

    /// The address at which the stream can do `op` to a flag itself, if it can.
    fn reach_flag(
        &'static self,
        order: &Order<'_>,
        at: Location,
        flag: Piece,
        op: AtomicOp,
        waiter: &dyn Waiter,
    ) -> Result<Option<usize>> {
        let regions = self.transport.regions;
        let view = self.check_range("a signal", at, flag)?;
        let offset = flag.address - view.base;
        let Some(region) = regions.bound_on_device(at) else {
            // Across the bus, an addition would not be atomic with the processors'.
            let address = view.local + offset;
            let can_store = op == AtomicOp::Set
                && view.local != 0
                && regions.pin_all(Piece { address, ..flag }, order.gpu.device);
            return Ok(can_store.then(|| order.current.address_on_device(address)).transpose()?);
        };
        let memory = region.device().expect("it is on a device");
        let access = memory.access().filter(|it| Arc::ptr_eq(&it.gpu, order.gpu));
        let can_signal = |access: &&Access| match op {
            AtomicOp::Add => order.service.is_some() && access.has_atomics,
            op => op == AtomicOp::Set,
        };
        let Some(access) = access.filter(can_signal) else { return Ok(None) };
        if op == AtomicOp::Add {
            self.share_flags(at, memory, waiter);
        }
        Ok(Some(access.base + offset))
    }

    /// Waits, the first time, until the owner of `memory` is ready for this rank's kernels to add to it.
    pub(super) fn share_flags(
        &'static self,
        at: Location,
        memory: &DeviceMemory,
        waiter: &dyn Waiter,
    ) {
        if !memory.is_owner_told.load(Acquire) {
            let mut done = Event::new();
            self.ask_to_share_flags(at.rank, &mut done);
            waiter.wait_for(&mut || done.is_done());
            memory.is_owner_told.store(true, Release);
        }
    }

    pub(super) fn check_progress_thread(&self, call: &str) -> Result<()> {
        match self.has_progress_thread {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "{call}: only the progress thread can serve the GPU here; leave out --progress off"
            ))),
        }
    }

    fn take_gate(&'static self, call: &str, order: &Order<'_>) -> Result<Gate> {
        self.check_progress_thread(call)?;
        if order.current.is_capturing(order.stream)? {
            return Err(Error::invalid(format!(
                "{call}: the GPU cannot do this by itself, so a graph cannot capture it; that needs a \
                 neighbour, both ends in segments, and a flag that is set or is in device memory"
            )));
        }
        let mut all = lock(&self.gates.all);
        let known = all.iter().copied().find(|row| Arc::ptr_eq(&row.gpu, order.gpu));
        let row = match known {
            Some(row) => row,
            None => {
                let words = Pinned::new(order.gpu, 16 * GATES)?;
                let free = Vec::from_iter((0..GATES).rev()).into();
                *all.push_mut(leak(Row { gpu: Arc::clone(order.gpu), words, free }))
            }
        };
        let index = lock(&row.free).pop().ok_or_else(|| {
            Error::resource(format!(
                "{call}: {GATES} transfers are waiting on streams; synchronise one"
            ))
        })?;
        self.watched.fetch_add(1, Relaxed);
        self.gated_operations.fetch_add(1, Relaxed);
        Ok(Gate {
            devices: self,
            row,
            index,
            passage: self.gates.passages.fetch_add(1, Relaxed) + 1,
        })
    }

    /// Holds back a stream's later work until a flag in a segment of this rank is at least `value`.
    pub fn wait_on_stream(
        &'static self,
        call: &'static str,
        flag: Piece,
        value: u64,
        stream: &Stream,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let regions = self.transport.regions;
        let own_gpu =
            regions.local_holding(flag.address, flag.len).and_then(|it| it.gpu().cloned());
        let is_on_device = own_gpu.is_some();
        let gpu = own_gpu.map_or_else(|| Gpu::for_streams(call), Ok)?;
        let order = self.order(&gpu, stream, waiter)?;
        let word = match is_on_device {
            true => flag.address,
            false if regions.pin_all(flag, gpu.device) => {
                order.current.address_on_device(flag.address)?
            }
            false => {
                return Err(Error::invalid(format!(
                    "{call}: the flag at {:#x} is in no segment of this rank that the GPU can read; \
                     put it in a device segment",
                    flag.address
                )));
            }
        };
        // SAFETY: the flag is in a segment, which its owner keeps while it is in use.
        unsafe { order.wait(0, word, value) }
    }
}

/// The allocation that holds `address`, as if it were a segment, if that is device memory.
fn borrow(order: &Order<'_>, address: usize) -> Result<Option<Arc<Region>>> {
    Ok(order.current.allocation(address)?.map(|it| {
        let memory = DeviceMemory::borrowed(Arc::clone(order.gpu), it.base);
        Region::local(it.base, it.len, [].into(), Backing::Device(memory))
    }))
}
