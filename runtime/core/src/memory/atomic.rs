//! Atomic operations by the processor.

use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicU32, AtomicU64};

use gasline_conduit::{Atomic, AtomicOp, AtomicType};

use crate::float::Extremes;

/// Applies `atomic` with the processor, and returns the old value. Bitwise operations on floating
/// point change nothing.
///
/// # Safety
/// `word` is aligned and writable, and whatever races with this is atomic too.
#[inline(always)]
pub unsafe fn apply_atomic(word: *mut u8, atomic: Atomic) -> u64 {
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
            let (Ok(old) | Err(old)) = cell.fetch_update(SeqCst, Acquire, |bits| {
                // Opaque, so that no operation but the chosen one can raise a floating-point flag.
                let old = || std::hint::black_box(<$float>::from_bits(bits));
                let new = match atomic.op {
                    AtomicOp::Get | AtomicOp::And | AtomicOp::Or | AtomicOp::Xor => None,
                    AtomicOp::Set => Some(operand),
                    AtomicOp::CompareSwap => (old() == comparand).then_some(operand),
                    AtomicOp::Add => Some(old() + operand),
                    AtomicOp::Sub => Some(old() - operand),
                    AtomicOp::Mul => Some(old() * operand),
                    AtomicOp::Min => Some(old().least(operand)),
                    AtomicOp::Max => Some(old().greatest(operand)),
                };
                let is_extreme = matches!(atomic.op, AtomicOp::Min | AtomicOp::Max);
                new.map(<$float>::to_bits).filter(|new| !is_extreme || *new != bits)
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
