//! Remote atomics.

use gasline_conduit::{Atomic, AtomicOp, AtomicType};

use super::Rma;
use crate::event::{Completion, WhenFull};
use crate::layout::Piece;
use crate::memory::{Found, Location, apply_atomic};
use crate::thread::Thread;
use crate::transport::Place;
use crate::transport::net::{AtomicRequest, Means, Target};
use crate::{Error, Result};

/// A type and a set of operations, for which one mechanism is chosen: the adapter's atomics or the
/// processor's, which need not be atomic with each other. Every rank chooses alike.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let segment = runtime.attach(4096)?;
/// let domain = runtime.atomic_domain(AtomicType::U64, &[AtomicOp::Add])?;
/// let add = Atomic { ty: AtomicType::U64, op: AtomicOp::Add, operand: 5, comparand: 0 };
/// let word = (runtime.rank().into(), segment.base);
/// let mut old = u64::MAX;
/// let mut done = Event::new();
/// // SAFETY: `old` outlasts the wait, and nothing else uses the word.
/// unsafe { runtime.atomic(domain, word, add, (&raw mut old).cast(), Completion::new(&mut done)) }?;
/// runtime.wait(&done)?;
/// assert_eq!(old, 0);
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// [`Invalid`](crate::Error::Invalid) for a bitwise operation on floats, for an atomic that the
/// domain does not have, or for a word that is not aligned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AtomicDomain {
    ty: AtomicType,
    ops: u16,
    native: bool,
}

impl AtomicDomain {
    /// Every operation, done by the processor of the word's owner or of a neighbour.
    pub(crate) fn by_processor(ty: AtomicType) -> Self {
        Self { ty, ops: u16::MAX, native: false }
    }

    /// The same domain, done by processors even where the adapter could. That is faster for words
    /// that are mostly used by their owner and its neighbours. Every rank must choose alike.
    #[must_use]
    pub fn on_processors(self) -> Self {
        Self { native: false, ..self }
    }

    /// Whether the adapter does the work. If not, a processor's atomic on a mapped word is equivalent.
    #[inline]
    pub fn is_native(&self) -> bool {
        self.native
    }
}

/// Whether `op` has a meaning for `ty`.
fn is_defined(ty: AtomicType, op: AtomicOp) -> bool {
    !matches!(ty, AtomicType::F32 | AtomicType::F64)
        || !matches!(op, AtomicOp::And | AtomicOp::Or | AtomicOp::Xor)
}

#[inline]
pub(super) fn check_alignment(call: &str, address: usize, ty: AtomicType) -> Result<()> {
    #[cold]
    fn misaligned(call: &str, address: usize, size: usize) -> Error {
        Error::invalid(format!("{call}: address {address:#x} is not aligned to {size} bytes"))
    }
    if address & (ty.size() - 1) == 0 { Ok(()) } else { Err(misaligned(call, address, ty.size())) }
}

impl Rma {
    pub fn atomic_domain(&self, ty: AtomicType, ops: &[AtomicOp]) -> Result<AtomicDomain> {
        if let Some(op) = ops.iter().find(|op| !is_defined(ty, **op)) {
            return Err(Error::invalid(format!(
                "atomic domain: {op:?} needs integers, not {ty:?}"
            )));
        }
        // An adapter cannot reach the words outside a segment.
        let native = !self.transport.regions.has_everything()
            && !ops.is_empty()
            && ops.iter().all(|op| self.transport.net.has_native_atomic(ty, *op));
        Ok(AtomicDomain { ty, ops: ops.iter().fold(0, |set, op| set | 1 << *op as u8), native })
    }

    #[inline(always)]
    pub unsafe fn atomic(
        &self,
        domain: AtomicDomain,
        at: Location,
        address: usize,
        atomic: Atomic,
        fetched: *mut u8,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client("atomic")?;
        // SAFETY: the word is checked, and the caller vouches for `fetched`.
        unsafe {
            match self.place_atomic(domain, at, address, atomic)? {
                Place::Mapped(word) => deliver(apply_atomic(word, atomic), atomic.ty, fetched),
                Place::Far(target) => {
                    let when_full = WhenFull::new(completion.mode, self.waiter);
                    self.transport.net.atomic(
                        &target,
                        AtomicRequest { atomic, fetched },
                        Some(completion.done),
                        when_full,
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Checks an atomic. Its word counts as mapped only if this processor is to change it.
    #[inline(always)]
    pub(super) fn place_atomic(
        &self,
        domain: AtomicDomain,
        at: Location,
        address: usize,
        Atomic { ty, op, .. }: Atomic,
    ) -> Result<Place> {
        if ty != domain.ty || domain.ops & 1 << op as u8 == 0 {
            return Err(outside_domain(ty, op));
        }
        check_alignment("atomic", address, ty)?;
        let range = Piece { address, len: ty.size() };
        Ok(match self.place("atomic", at, range, domain.native.then_some(0))? {
            _ if domain.native => Place::Far(self.through_adapter(at, range)?),
            Place::Far(target) => Place::Far(Target { means: Means::Messages, ..target }),
            mapped => mapped,
        })
    }

    /// In a native domain even this rank's own words and its neighbours' go through the adapter, and
    /// all on one channel.
    #[inline(never)]
    fn through_adapter(&self, at: Location, word: Piece) -> Result<Target> {
        let Found { region, offset, .. } = self.transport.regions.find("atomic", at, word)?;
        Ok(Target::new(at.rank, region, offset, Means::Rdma))
    }
}

/// Gives the caller of an atomic the `old` value.
///
/// # Safety
/// `fetched` is null, or writable for one word.
#[inline(always)]
pub(super) unsafe fn deliver(old: u64, ty: AtomicType, fetched: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe {
        match ty.size() {
            _ if fetched.is_null() => {}
            4 => fetched.cast::<u32>().write_unaligned(old as u32),
            _ => fetched.cast::<u64>().write_unaligned(old),
        }
    }
}

#[cold]
fn outside_domain(ty: AtomicType, op: AtomicOp) -> Error {
    Error::invalid(format!("atomic: {op:?} on {ty:?} was not named when the domain was created"))
}
