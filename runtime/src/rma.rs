//! Put and get of contiguous bytes.

use gasline_conduit::{Atomic, AtomicOp, AtomicType};
use gasline_pshm::{Reasons, copy};

use crate::Result;
use crate::atomic::{apply_atomic, check_alignment};
use crate::event::{Completion, Event, Mode};
use crate::net::{Notice, Run};
use crate::runtime::Runtime;
use crate::segment::{Location, Place};
use crate::thread::Thread;

/// A change to an aligned 64-bit flag in the target's segment, made after a put's data is there.
#[derive(Debug, Clone, Copy)]
pub struct Signal {
    /// The flag's address. The target reads it with an acquire load.
    pub address: usize,
    /// What to do to it, usually `Set` or `Add`.
    pub op: AtomicOp,
    /// The operand.
    pub value: u64,
}

impl Runtime {
    /// Starts to copy `len` bytes from `source` to `address` in the segment of `to`.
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
        Ok(())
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
            match self.place("put", to, address, len)? {
                Place::Mapped(destination) => copy(destination, source, len),
                Place::Far(target, offset) => {
                    let run = Run::contiguous(source.cast_mut(), offset, len);
                    self.net_put(target, [run], None, completion)?;
                }
            }
        }
        Ok(())
    }

    /// Like [`put`](Self::put), and then changes a flag. The flag never precedes the data.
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
        let flag = self.place(CALL, to, signal.address, ty.size())?;
        check_alignment(CALL, signal.address, ty)?;
        let data = self.place(CALL, to, if len == 0 { signal.address } else { address }, len)?;
        // SAFETY: both remote ranges are checked, and the caller vouches for the rest.
        unsafe {
            match (data, flag) {
                (Place::Mapped(destination), Place::Mapped(flag)) => {
                    copy(destination, source, len);
                    apply_atomic(flag, atomic);
                    if let Some(neighbour) = self.topology.neighbour(to.rank) {
                        self.pshm.wake(neighbour, Reasons::SIGNAL);
                    }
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

    /// Starts to copy `len` bytes from `address` in the segment of `from` to `destination`.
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
        Ok(())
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
            match self.place("get", from, address, len)? {
                Place::Mapped(source) => copy(destination, source, len),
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
