//! Put, get and [`atomic`]s: choosing between a copy, the network and a device.

mod atomic;
mod scattered;

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use gasline_conduit::{Atomic, AtomicOp, AtomicType};
use gasline_pshm::copy;

pub use self::atomic::AtomicDomain;
use self::atomic::check_alignment;
pub(crate) use self::scattered::Notice;
use crate::Result;
use crate::am::ActiveMessages;
use crate::device::Devices;
use crate::event::{Completion, Local, Mode, Waiter, WhenFull};
use crate::layout::{Direction, Piece, Run};
use crate::memory::Location;
use crate::thread::Thread;
use crate::transport::net::{RemoteCompletion, Target, Tracking};
use crate::transport::{Place, Transport};

/// A change to an aligned 64-bit flag in the target's segment, made after a put's data is there.
#[derive(Debug, Clone, Copy)]
pub struct Signal {
    /// The flag's address. The target reads it with an acquire load. The flag of a put to a device
    /// segment is in that segment or in the target's attached one.
    pub address: usize,
    /// What to do to it, usually `Set` or `Add`.
    pub op: AtomicOp,
    /// The operand.
    pub value: u64,
}

/// Each `unsafe` method has the contract of the public call that it serves.
pub(crate) struct Rma {
    pub transport: &'static Transport,
    pub am: &'static ActiveMessages,
    pub devices: &'static Devices,
    pub waiter: &'static dyn Waiter,
}

impl Rma {
    /// Starts a contiguous put from any kind of memory.
    #[inline(never)]
    pub unsafe fn put(
        &self,
        to: Location,
        range: Piece,
        source: *const u8,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "put";
        if range.len == 0 {
            return self.transport.topology.route(CALL, to.rank).map(drop);
        }
        let runs = [Run::contiguous(source.cast_mut(), 0, range.len)];
        // SAFETY: the remote range is checked, and the caller vouches for the local one.
        unsafe {
            if let Some(ends) = self.devices.ends(CALL, Direction::Put, to, || source) {
                return self.devices.transfer(ends, range, runs, None, completion, self.waiter);
            }
            match self.transport.place(CALL, to, range, None)? {
                Place::Mapped(destination) => copy(destination, source, range.len),
                Place::Far(target)
                    if self.transport.try_copy_privately(Direction::Put, &target, runs) => {}
                Place::Far(target) => return self.put_far(&target, runs, None, completion),
            }
        }
        fence(Release);
        Ok(())
    }

    #[inline(always)]
    unsafe fn put_far(
        &self,
        target: &Target,
        runs: impl IntoIterator<Item = Run>,
        then: Option<RemoteCompletion>,
        Completion { done, local, mode }: Completion<'_>,
    ) -> Result<()> {
        let copy = mode == Mode::Immediate && matches!(local, Local::Now);
        local.track(self.waiter, |local| {
            let tracking = Tracking { done: Some(done), local, copy };
            let when_full = WhenFull::new(mode, self.waiter);
            // SAFETY: the caller's promise.
            unsafe { self.transport.net.put(target, runs, then, tracking, when_full) }.map(drop)
        })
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
        let atomic =
            Atomic { ty: AtomicType::U64, op: signal.op, operand: signal.value, comparand: 0 };
        check_alignment(CALL, signal.address, atomic.ty)?;
        let flag = Piece { address: signal.address, len: atomic.ty.size() };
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
                (Place::Far(Target { offset, .. }), Place::Far(target)) => {
                    let then = Some(RemoteCompletion::Signal { offset, atomic });
                    let is_copied = completion.mode == Mode::Wait
                        && self.transport.try_copy_privately(Direction::Put, &target, runs);
                    let left = runs.into_iter().filter(|_| !is_copied);
                    self.put_far(&target, left, then, completion)
                }
                _ => unreachable!("both ranges are in one segment"),
            }
        }
    }

    /// Starts a contiguous get into any kind of memory.
    #[inline(never)]
    pub unsafe fn get(
        &self,
        destination: *mut u8,
        from: Location,
        range: Piece,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "get";
        if range.len == 0 {
            return self.transport.topology.route(CALL, from.rank).map(drop);
        }
        let runs = [Run::contiguous(destination, 0, range.len)];
        // SAFETY: the remote range is checked, and the caller vouches for the local one.
        unsafe {
            if let Some(ends) = self.devices.ends(CALL, Direction::Get, from, || destination) {
                return self.devices.transfer(ends, range, runs, None, completion, self.waiter);
            }
            match self.transport.place(CALL, from, range, None)? {
                Place::Mapped(source) => copy(destination, source, range.len),
                Place::Far(target)
                    if self.transport.try_copy_privately(Direction::Get, &target, runs) => {}
                Place::Far(target) => {
                    let when_full = WhenFull::new(completion.mode, self.waiter);
                    self.transport.net.get(&target, runs, completion.done, when_full)?;
                }
            }
        }
        fence(Acquire);
        Ok(())
    }
}
