//! Put and get of contiguous bytes.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use gasline_conduit::{Atomic, AtomicOp, AtomicType};
use gasline_pshm::{Reasons, copy};

use crate::atomic::{apply_atomic, check_alignment};
use crate::device::Direction;
use crate::event::{Completion, Event, Mode};
use crate::net::{Notice, Run};
use crate::runtime::Runtime;
use crate::segment::{Location, Place};
use crate::thread::Thread;
use crate::vis::Piece;
use crate::{Rank, Result};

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

/// A contiguous transfer as an extent and its runs.
fn whole(local: *mut u8, address: usize, len: usize) -> (Piece, impl Iterator<Item = Run>) {
    (Piece { address, len }, std::iter::once(Run::contiguous(local, 0, len)))
}

impl Runtime {
    /// Starts to copy `len` bytes from `source` to `address` in the segment of `to`. The source is
    /// host memory.
    ///
    /// # Safety
    /// `source` is readable until local completion, and the owner of the target range expects it
    /// to change.
    #[inline(always)]
    pub unsafe fn put(
        &'static self,
        to: Location,
        address: usize,
        source: *const u8,
        len: usize,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client("put")?;
        // SAFETY: the remote range is checked, and the caller vouches for the local one.
        unsafe {
            match self.mapped(to, address, len) {
                Some(destination) => copy(destination, source, len),
                None => return self.put_far(to, address, source, len, completion),
            }
        }
        // The put is complete, so no later one may be seen before it.
        fence(Release);
        Ok(())
    }

    /// Like [`put`](Self::put), from host memory or a device segment of this rank.
    ///
    /// # Safety
    /// As for `put`.
    pub unsafe fn put_from_any(
        &'static self,
        to: Location,
        address: usize,
        source: *const u8,
        len: usize,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client("put")?;
        // SAFETY: the caller's promise.
        unsafe { self.put_far(to, address, source, len, completion) }
    }

    #[inline(never)]
    unsafe fn put_far(
        &'static self,
        to: Location,
        address: usize,
        source: *const u8,
        len: usize,
        completion: Completion<'_>,
    ) -> Result<()> {
        if len == 0 {
            return self.topology.route("put", to.rank).map(drop);
        }
        // SAFETY: as for `put`.
        unsafe {
            if let Some(ends) = self.device_ends("put", to, || source) {
                let data = whole(source.cast_mut(), address, len);
                return self.device_transfer((Direction::Put, ends), data, None, completion);
            }
            match self.place("put", to, address, len)? {
                Place::Mapped(destination) => {
                    copy(destination, source, len);
                    fence(Release);
                }
                Place::Far(target, offset) => {
                    let run = Run::contiguous(source.cast_mut(), offset, len);
                    self.net_put(target, [run], None, completion)?;
                }
            }
        }
        Ok(())
    }

    /// Like [`put_from_any`](Self::put_from_any), and then changes a flag. The flag never
    /// precedes the data.
    ///
    /// # Safety
    /// As for `put`; and the flag is changed by signals and the processor's atomics only.
    pub unsafe fn put_signal(
        &'static self,
        to: Location,
        address: usize,
        (source, len): (*const u8, usize),
        signal: Signal,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "put with signal";
        Thread::client(CALL)?;
        let ty = AtomicType::U64;
        let atomic = Atomic { ty, op: signal.op, operand: signal.value, comparand: 0 };
        check_alignment(CALL, signal.address, ty)?;
        if let Some(ends) = self.device_ends(CALL, to, || source) {
            let (data, flag) = ((Piece { address, len }, source), (signal.address, atomic));
            // SAFETY: the caller's promise.
            return unsafe { self.device_put_signal(ends, data, flag, completion) };
        }
        let flag = self.place(CALL, to, signal.address, ty.size())?;
        let data = self.place(CALL, to, if len == 0 { signal.address } else { address }, len)?;
        // SAFETY: both remote ranges are checked, and the caller vouches for the rest.
        unsafe {
            match (data, flag) {
                (Place::Mapped(destination), Place::Mapped(flag)) => {
                    copy(destination, source, len);
                    self.signal_mapped(to.rank, flag, atomic);
                    Ok(())
                }
                (Place::Far(target, offset), Place::Far(_, flag)) => {
                    let run = Run::contiguous(source.cast_mut(), offset, len);
                    let notice = Notice::Signal { offset: flag, atomic };
                    self.net_put(target, [run], Some(notice), completion)
                }
                _ => unreachable!("both ranges are in one segment"),
            }
        }
    }

    /// # Safety
    /// `flag` is an aligned flag of `rank`, mapped here.
    #[inline(always)]
    pub(crate) unsafe fn signal_mapped(&self, rank: Rank, flag: *mut u8, atomic: Atomic) {
        // SAFETY: the caller's promise.
        unsafe { apply_atomic(flag, atomic) };
        if let Some(neighbour) = self.topology.neighbour(rank) {
            self.pshm.wake(neighbour, Reasons::SIGNAL);
        }
    }

    /// Starts to copy `len` bytes from `address` in the segment of `from` to `destination`, which
    /// is host memory.
    ///
    /// # Safety
    /// `destination` is writable, and otherwise unused, until completion.
    #[inline(always)]
    pub unsafe fn get(
        &'static self,
        destination: *mut u8,
        from: Location,
        address: usize,
        len: usize,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client("get")?;
        // SAFETY: the remote range is checked, and the caller vouches for the local one.
        unsafe {
            match self.mapped(from, address, len) {
                Some(source) => copy(destination, source, len),
                None => {
                    let Completion { done, mode, .. } = completion;
                    return self.get_far(destination, from, address, len, done, mode);
                }
            }
        }
        fence(Acquire);
        Ok(())
    }

    /// Like [`get`](Self::get), into host memory or a device segment of this rank.
    ///
    /// # Safety
    /// As for `get`.
    pub unsafe fn get_into_any(
        &'static self,
        destination: *mut u8,
        from: Location,
        address: usize,
        len: usize,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client("get")?;
        // SAFETY: the caller's promise.
        unsafe { self.get_far(destination, from, address, len, completion.done, completion.mode) }
    }

    #[inline(never)]
    unsafe fn get_far(
        &'static self,
        destination: *mut u8,
        from: Location,
        address: usize,
        len: usize,
        done: &mut Event,
        mode: Mode,
    ) -> Result<()> {
        if len == 0 {
            return self.topology.route("get", from.rank).map(drop);
        }
        // SAFETY: as for `get`.
        unsafe {
            if let Some(ends) = self.device_ends("get", from, || destination) {
                let data = whole(destination, address, len);
                let completion = Completion { mode, ..Completion::new(done) };
                return self.device_transfer((Direction::Get, ends), data, None, completion);
            }
            match self.place("get", from, address, len)? {
                Place::Mapped(source) => {
                    copy(destination, source, len);
                    fence(Acquire);
                }
                Place::Far(target, offset) => {
                    self.net_get(target, [Run::contiguous(destination, offset, len)], done, mode)?;
                }
            }
        }
        Ok(())
    }

    /// A [`put`](Self::put) that returns when the data is there.
    ///
    /// # Safety
    /// As for `put`.
    #[inline(always)]
    pub unsafe fn put_blocking(
        &'static self,
        to: Location,
        address: usize,
        source: *const u8,
        len: usize,
    ) -> Result<()> {
        let mut done = Event::new();
        // SAFETY: the caller's promise lasts until the wait ends.
        unsafe { self.put(to, address, source, len, Completion::new(&mut done)) }?;
        self.wait(&done)
    }

    /// A [`get`](Self::get) that returns when the data is here.
    ///
    /// # Safety
    /// As for `get`.
    #[inline(always)]
    pub unsafe fn get_blocking(
        &'static self,
        destination: *mut u8,
        from: Location,
        address: usize,
        len: usize,
    ) -> Result<()> {
        let mut done = Event::new();
        // SAFETY: the caller's promise lasts until the wait ends.
        unsafe { self.get(destination, from, address, len, Completion::new(&mut done)) }?;
        self.wait(&done)
    }
}
