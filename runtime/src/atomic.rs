//! Remote atomics.

use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicU32, AtomicU64};

use gasline_conduit::{Atomic, AtomicOp, AtomicType};

use crate::event::Completion;
use crate::runtime::Runtime;
use crate::segment::Location;
use crate::thread::Thread;
use crate::{Error, Result};

/// A type and a set of operations, for which one mechanism is chosen: the adapter's atomics or the
/// processor's, which need not be atomic with each other. Every rank chooses alike.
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

    /// Whether the adapter does the work. If not, a processor's atomic on a mapped word is equivalent.
    #[inline]
    pub fn is_native(&self) -> bool {
        self.native
    }
}

/// Whether `op` has a meaning for `ty`.
pub(crate) fn is_defined(ty: AtomicType, op: AtomicOp) -> bool {
    !matches!(ty, AtomicType::F32 | AtomicType::F64)
        || !matches!(op, AtomicOp::And | AtomicOp::Or | AtomicOp::Xor)
}

#[inline(always)]
pub(crate) fn check_alignment(call: &str, address: usize, ty: AtomicType) -> Result<()> {
    #[cold]
    fn misaligned(call: &str, address: usize, size: usize) -> Error {
        Error::Invalid(format!("{call}: address {address:#x} is not aligned to {size} bytes"))
    }
    if address & (ty.size() - 1) == 0 { Ok(()) } else { Err(misaligned(call, address, ty.size())) }
}

impl Runtime {
    /// The domain for `ops` on words of type `ty`. It needs no communication.
    pub fn atomic_domain(&self, ty: AtomicType, ops: &[AtomicOp]) -> Result<AtomicDomain> {
        if let Some(op) = ops.iter().find(|op| !is_defined(ty, **op)) {
            return Err(Error::Invalid(format!(
                "atomic domain: {op:?} needs integers, not {ty:?}"
            )));
        }
        let native = !ops.is_empty() && ops.iter().all(|op| self.net.has_native_atomic(ty, *op));
        Ok(AtomicDomain { ty, ops: ops.iter().fold(0, |set, op| set | 1 << *op as u8), native })
    }

    /// Starts `atomic` on the word at `address`. The old value goes to `fetched` unless that is null.
    ///
    /// # Safety
    /// `fetched` is null, or writable for one word until completion. Meanwhile the word is used
    /// through this domain alone.
    #[inline(always)]
    pub unsafe fn atomic(
        &'static self,
        domain: AtomicDomain,
        (at, address): (Location, usize),
        atomic: Atomic,
        fetched: *mut u8,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client("atomic")?;
        let Atomic { ty, op, .. } = atomic;
        if ty != domain.ty || domain.ops & 1 << op as u8 == 0 {
            return Err(outside_domain(ty, op));
        }
        check_alignment("atomic", address, ty)?;
        let word = match self.mapped(at, address, ty.size()) {
            Some(word) if !domain.native => word,
            _ => match self.locate("atomic", at, address, ty.size())? {
                (_, _, Some(word)) if !domain.native => word,
                (mut target, offset, _) => {
                    target.key = target.key.filter(|_| domain.native);
                    // SAFETY: the caller vouches for `fetched`.
                    return unsafe { self.net_atomic(target, offset, atomic, fetched, completion) };
                }
            },
        };
        // SAFETY: the word is in bounds and aligned, and the caller vouches for `fetched`.
        unsafe {
            let old = apply_atomic(word, atomic);
            match ty.size() {
                _ if fetched.is_null() => {}
                4 => fetched.cast::<u32>().write_unaligned(old as u32),
                _ => fetched.cast::<u64>().write_unaligned(old),
            }
        }
        Ok(())
    }
}

#[cold]
fn outside_domain(ty: AtomicType, op: AtomicOp) -> Error {
    Error::Invalid(format!("atomic: {op:?} on {ty:?} was not named when the domain was created"))
}

/// Applies `atomic` with the processor, and returns the old value. Bitwise operations on floating
/// point change nothing.
///
/// # Safety
/// `word` is aligned and writable, and whatever races with this is atomic too.
#[inline(always)]
pub(crate) unsafe fn apply_atomic(word: *mut u8, atomic: Atomic) -> u64 {
    macro_rules! integer {
        ($cell:ty, $int:ty, $bits:ty) => {{
            // SAFETY: the caller's promise.
            let cell = unsafe { <$cell>::from_ptr(word.cast()) };
            let operand = atomic.operand as $int;
            let (Ok(old) | Err(old)) = match atomic.op {
                AtomicOp::Get => Ok(cell.load(Acquire)),
                AtomicOp::Set => Ok(cell.swap(operand, SeqCst)),
                AtomicOp::CompareSwap => {
                    cell.compare_exchange(atomic.comparand as $int, operand, SeqCst, Acquire)
                }
                AtomicOp::Add => Ok(cell.fetch_add(operand, SeqCst)),
                AtomicOp::Sub => Ok(cell.fetch_sub(operand, SeqCst)),
                AtomicOp::Mul => {
                    cell.fetch_update(SeqCst, Acquire, |old| Some(old.wrapping_mul(operand)))
                }
                AtomicOp::Min => Ok(cell.fetch_min(operand, SeqCst)),
                AtomicOp::Max => Ok(cell.fetch_max(operand, SeqCst)),
                AtomicOp::And => Ok(cell.fetch_and(operand, SeqCst)),
                AtomicOp::Or => Ok(cell.fetch_or(operand, SeqCst)),
                AtomicOp::Xor => Ok(cell.fetch_xor(operand, SeqCst)),
            };
            old as $bits as u64
        }};
    }
    macro_rules! float {
        ($cell:ty, $float:ty, $bits:ty) => {{
            // SAFETY: the caller's promise.
            let cell = unsafe { <$cell>::from_ptr(word.cast()) };
            let operand = <$float>::from_bits(atomic.operand as $bits);
            let comparand = <$float>::from_bits(atomic.comparand as $bits);
            let (Ok(old) | Err(old)) = cell.fetch_update(SeqCst, Acquire, |old| {
                // Opaque, so that no operation but the chosen one can raise a floating-point flag.
                let old = || std::hint::black_box(<$float>::from_bits(old));
                let new = match atomic.op {
                    AtomicOp::Get | AtomicOp::And | AtomicOp::Or | AtomicOp::Xor => None,
                    AtomicOp::Set => Some(operand),
                    AtomicOp::CompareSwap => (old() == comparand).then_some(operand),
                    AtomicOp::Add => Some(old() + operand),
                    AtomicOp::Sub => Some(old() - operand),
                    AtomicOp::Mul => Some(old() * operand),
                    AtomicOp::Min => (operand < old()).then_some(operand),
                    AtomicOp::Max => (operand > old()).then_some(operand),
                };
                new.map(<$float>::to_bits)
            });
            old as u64
        }};
    }
    match atomic.ty {
        AtomicType::I32 => integer!(AtomicI32, i32, u32),
        AtomicType::U32 => integer!(AtomicU32, u32, u32),
        AtomicType::I64 => integer!(AtomicI64, i64, u64),
        AtomicType::U64 => integer!(AtomicU64, u64, u64),
        AtomicType::F32 => float!(AtomicU32, f32, u32),
        AtomicType::F64 => float!(AtomicU64, f64, u64),
    }
}
