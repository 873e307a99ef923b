//! Put, get and [`atomic`]s: choosing between a copy, the network and a device.

mod atomic;
mod context;
mod scattered;
mod shape;

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use gasline_conduit::{Atomic, AtomicOp, AtomicType};
use gasline_cuda::Stream;
use gasline_pshm::copy;

pub use self::atomic::AtomicDomain;
use self::atomic::check_alignment;
pub use self::context::{Return, RmaContext};
pub(crate) use self::scattered::Notice;
pub use self::shape::{try_copy_strided, try_copy_vector};
use crate::Result;
use crate::am::ActiveMessages;
use crate::device::{Devices, StreamWork};
use crate::event::{Completion, Local, Mode, Waiter, WhenFull};
use crate::layout::{Direction, MAX_PACKED_ELEMENT, Piece, Run};
use crate::memory::{Location, SegmentView};
use crate::thread::Thread;
use crate::transport::net::{MAX_SHARED, RemoteCompletion, Target, Tracking};
use crate::transport::{Place, Transport};

/// A change to an aligned 64-bit flag in the target's segment, made after a put's data is there.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let segment = runtime.attach(4096)?;
/// let flag = Signal { address: segment.base, op: AtomicOp::Add, value: 1 };
/// let source = (b"hello".as_ptr(), 5);
/// let to = runtime.rank().into();
/// let mut done = Event::new();
/// // SAFETY: the source is static, and nothing else uses the segment.
/// unsafe { runtime.put_signal(to, segment.base + 8, source, flag, Completion::new(&mut done)) }?;
/// runtime.wait(&done)?;
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// A put gives [`OutsideSegment`](crate::Error::OutsideSegment) if its flag is, and
/// [`Invalid`](crate::Error::Invalid) if that is not aligned.
#[derive(Debug, Clone, Copy)]
pub struct Signal {
    /// The flag's address. The target reads it with an acquire load. The flag of a put with an end
    /// in device memory, or on a stream, may be in any segment of the target.
    pub address: usize,
    /// What to do to it, usually `Set` or `Add`.
    pub op: AtomicOp,
    /// The operand.
    pub value: u64,
}

impl Signal {
    /// Its flag, which must be aligned, and what is done to that.
    #[inline]
    pub(crate) fn checked(self, call: &'static str) -> Result<(Piece, Atomic)> {
        let atomic = Atomic { ty: AtomicType::U64, op: self.op, operand: self.value, comparand: 0 };
        check_alignment(call, self.address, atomic.ty)?;
        Ok((Piece { address: self.address, len: atomic.ty.size() }, atomic))
    }
}

/// Each `unsafe` method has the contract of the public call that it serves.
pub(crate) struct Rma {
    pub transport: &'static Transport,
    pub am: &'static ActiveMessages,
    pub devices: &'static Devices,
    pub waiter: &'static dyn Waiter,
    /// The transport's table of attached segments, two loads nearer. A processor may hold back every
    /// load until the address of an earlier store is known, so each load on the way to it delays a put.
    pub attached: OnceLock<&'static [SegmentView]>,
}

/// What every kind of put and get has.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    /// The name by which errors know it.
    pub call: &'static str,
    pub direction: Direction,
    /// The remote end.
    pub at: Location,
}

impl Transfer {
    #[inline]
    pub fn put(call: &'static str, to: Location) -> Self {
        Self { call, direction: Direction::Put, at: to }
    }

    #[inline]
    pub fn get(call: &'static str, from: Location) -> Self {
        Self { call, direction: Direction::Get, at: from }
    }
}

/// Follows a copy that has completed a transfer, so that no later access is seen before it.
#[inline]
fn fence_after(direction: Direction) {
    match direction {
        Direction::Put => fence(Release),
        Direction::Get => fence(Acquire),
    }
}

impl Rma {
    #[inline(always)]
    fn place(
        &self,
        call: &'static str,
        at: Location,
        range: Piece,
        channel: Option<usize>,
    ) -> Result<Place> {
        let attached =
            self.attached.get().copied().unwrap_or_else(|| self.transport.regions.attached());
        self.transport.place_with(attached, call, at, range, channel)
    }

    /// Starts a contiguous transfer between any kinds of memory.
    #[inline(never)]
    pub unsafe fn contiguous(
        &self,
        transfer: Transfer,
        local: *mut u8,
        range: Piece,
        completion: Completion<'_>,
    ) -> Result<()> {
        let Transfer { call, direction, at } = transfer;
        // SAFETY: the caller's promise.
        unsafe {
            if range.len > 0
                && let Some(ends) = self.devices.ends(call, direction, at, || local)
            {
                Thread::client(call)?;
                let runs = [Run::contiguous(local, 0, range.len)];
                return self.devices.transfer(ends, range, runs, None, completion, self.waiter);
            }
            self.between_hosts(transfer, local, range, completion)
        }
    }

    /// The same if `local` is known to be in host memory, as an attached segment always is.
    #[inline(always)]
    pub unsafe fn contiguous_on_host(
        &self,
        Transfer { call, direction, at }: Transfer,
        local: *mut u8,
        range: Piece,
        completion: Completion<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match at.endpoint {
                0 => self.between_hosts(Transfer { call, direction, at }, local, range, completion),
                _ => self.contiguous(Transfer { call, direction, at }, local, range, completion),
            }
        }
    }

    #[inline(always)]
    unsafe fn between_hosts(
        &self,
        Transfer { call, direction, at }: Transfer,
        local: *mut u8,
        range: Piece,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client(call)?;
        if range.len == 0 {
            return self.transport.topology.check_rank(call, at.rank);
        }
        // SAFETY: the remote range is checked, and the caller vouches for the local one.
        unsafe {
            match self.place(call, at, range, None)? {
                Place::Mapped(remote) => direction.copy(local, remote, range.len),
                Place::Far(target) => {
                    return self.contiguous_far(direction, &target, local, range.len, completion);
                }
            }
        }
        fence_after(direction);
        Ok(())
    }

    #[inline(never)]
    unsafe fn contiguous_far(
        &self,
        direction: Direction,
        target: &Target,
        local: *mut u8,
        len: usize,
        mut completion: Completion<'_>,
    ) -> Result<()> {
        let run = Some(Run::contiguous(local, 0, len));
        // To wait for the source of each put would keep a burst of them from sharing messages. The
        // smallest are copied by any conduit.
        let prefers_copy = len > MAX_PACKED_ELEMENT && self.transport.net.prefers_copy(target, len);
        // A caller that asks when its source is free may wait for that too, so a short one is copied.
        if prefers_copy && len <= MAX_SHARED && matches!(completion.local, Local::Event(_)) {
            completion.local = Local::Now;
        }
        // SAFETY: the caller's promise.
        unsafe {
            if self.transport.try_copy_privately(direction, target, run) {
                fence_after(direction);
                return Ok(());
            }
            self.start_runs(direction, target, run, None, prefers_copy, completion)
        }
    }

    /// Gives `runs` to the network. Only a put has a remote completion, or may copy a source that
    /// must be free at once.
    #[inline(always)]
    unsafe fn start_runs(
        &self,
        direction: Direction,
        target: &Target,
        runs: impl IntoIterator<Item = Run>,
        then: Option<RemoteCompletion>,
        prefers_copy: bool,
        Completion { done, local, mode }: Completion<'_>,
    ) -> Result<()> {
        let net = &self.transport.net;
        let when_full = WhenFull::new(mode, self.waiter);
        if direction == Direction::Get {
            // SAFETY: the caller's promise.
            return unsafe { net.get(target, runs, done, when_full) };
        }
        let copy = (prefers_copy || mode == Mode::Immediate) && matches!(local, Local::Now);
        local.track(self.waiter, |local| {
            let tracking = Tracking { done: Some(done), local, copy };
            // SAFETY: the caller's promise.
            unsafe { net.put(target, runs, then, tracking, when_full) }.map(drop)
        })
    }

    pub unsafe fn on_stream(
        &self,
        Transfer { call, direction, at }: Transfer,
        local: *mut u8,
        range: Piece,
        signal: Option<Signal>,
        stream: *mut c_void,
    ) -> Result<()> {
        Thread::client(call)?;
        let signal = signal.map(|signal| signal.checked(call)).transpose()?;
        let work = StreamWork { call, direction, at, local: local as usize, range, signal };
        // SAFETY: the caller's promise.
        unsafe { self.devices.on_stream(work, &Stream::from_raw(stream), self.waiter) }
    }

    pub unsafe fn wait_on_stream(
        &self,
        address: usize,
        value: u64,
        stream: *mut c_void,
    ) -> Result<()> {
        const CALL: &str = "wait on stream";
        Thread::client(CALL)?;
        let (flag, _) = Signal { address, op: AtomicOp::Get, value }.checked(CALL)?;
        // SAFETY: the caller's promise.
        let stream = unsafe { Stream::from_raw(stream) };
        self.devices.wait_on_stream(CALL, flag, value, &stream, self.waiter)
    }

    pub unsafe fn put_signal(
        &self,
        to: Location,
        range: Piece,
        source: *const u8,
        signal: Signal,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "put with signal";
        Thread::client(CALL)?;
        let (flag, atomic) = signal.checked(CALL)?;
        let runs = [Run::contiguous(source.cast_mut(), 0, range.len)];
        // SAFETY: both remote ranges are checked, and the caller vouches for the rest.
        unsafe {
            if let Some(ends) = self.devices.ends(CALL, Direction::Put, to, || source) {
                let then = Some(self.devices.signal_after(&ends, flag, atomic)?);
                return self.devices.transfer(ends, range, runs, then, completion, self.waiter);
            }
            let place = |range| self.transport.place(CALL, to, range, None);
            match (place(flag)?, place(if range.len == 0 { flag } else { range })?) {
                (Place::Mapped(flag), Place::Mapped(destination)) => {
                    copy(destination, source, range.len);
                    self.transport.signal_mapped(to.rank, flag, atomic);
                    Ok(())
                }
                (Place::Far(Target { region, offset, .. }), Place::Far(target)) => {
                    let then = Some(RemoteCompletion::Signal { region, offset, atomic });
                    let is_copied = completion.mode == Mode::Wait
                        && self.transport.try_copy_privately(Direction::Put, &target, runs);
                    let left = runs.into_iter().filter(|_| !is_copied);
                    self.start_runs(Direction::Put, &target, left, then, false, completion)
                }
                _ => unreachable!("both ranges are in one segment"),
            }
        }
    }
}
