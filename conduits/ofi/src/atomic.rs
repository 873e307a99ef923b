//! Atomics in libfabric's terms.
//!
//! Every one fetches, whether or not the caller wants the old value: the answer proves that the
//! operation has been done, whatever the provider makes of delivery completion. Where the word may
//! still be on its way to memory, the data endpoint reads it back.

use std::ffi::c_void;

use gasline_conduit::{Atomic, AtomicOp, AtomicType, Rank};
use gasline_libfabric_sys::*;

use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::rules::Atomics;

/// Where the old value lands in a stage, after the operand and the comparand.
pub const RESULT: usize = 16;

fn datatype(ty: AtomicType) -> fi_datatype {
    match ty {
        AtomicType::I32 => FI_INT32,
        AtomicType::U32 => FI_UINT32,
        AtomicType::I64 => FI_INT64,
        AtomicType::U64 => FI_UINT64,
        AtomicType::F32 => FI_FLOAT,
        AtomicType::F64 => FI_DOUBLE,
    }
}

fn operation(op: AtomicOp) -> fi_op {
    match op {
        AtomicOp::Get => FI_ATOMIC_READ,
        AtomicOp::Set => FI_ATOMIC_WRITE,
        AtomicOp::CompareSwap => FI_CSWAP,
        AtomicOp::Add | AtomicOp::Sub => FI_SUM,
        AtomicOp::Mul => FI_PROD,
        AtomicOp::Min => FI_MIN,
        AtomicOp::Max => FI_MAX,
        AtomicOp::And => FI_BAND,
        AtomicOp::Or => FI_BOR,
        AtomicOp::Xor => FI_BXOR,
    }
}

/// libfabric cannot subtract, so that adds the negation.
fn operand(atomic: Atomic) -> u64 {
    match (atomic.op, atomic.ty) {
        (AtomicOp::Sub, AtomicType::F32) => atomic.operand ^ 1 << 31,
        (AtomicOp::Sub, AtomicType::F64) => atomic.operand ^ 1 << 63,
        (AtomicOp::Sub, _) => atomic.operand.wrapping_neg(),
        _ => atomic.operand,
    }
}

/// Asks about one operation, since the capability bit alone promises nothing.
pub fn is_supported(domain: &Domain, ty: AtomicType, op: AtomicOp) -> bool {
    let class = if op == AtomicOp::CompareSwap { FI_COMPARE_ATOMIC } else { FI_FETCH_ATOMIC };
    let raw = domain.domain.get();
    let mut limits = fi_atomic_attr::default();
    // libfabric's minimum and maximum are a plain comparison, which loses a NaN and the sign of zero.
    let is_float = matches!(ty, AtomicType::F32 | AtomicType::F64);
    domain.info.has(FI_ATOMIC)
        && !(is_float && matches!(op, AtomicOp::Min | AtomicOp::Max))
        && domain.info.rules.atomics.0 != Atomics::Emulated
        // SAFETY: the domain is open, and the call writes only `limits`.
        && unsafe { call!(raw, ops.query_atomic(raw, datatype(ty), operation(op), &mut limits, class)) } == 0
        && limits.count > 0
}

/// Posts `atomic` on the word `at`, and returns the provider's status.
///
/// # Safety
/// `stage` is aligned and has 24 bytes, registered as `descriptor`. Nothing else uses it or
/// `context` until the operation completes.
pub unsafe fn post(
    endpoint: &Endpoint,
    peer: Rank,
    at: fi_rma_iov,
    atomic: Atomic,
    stage: *mut u8,
    descriptor: *mut c_void,
    context: *mut c_void,
) -> isize {
    let ep = endpoint.ep.get();
    let peer = endpoint.address(peer);
    let ty = datatype(atomic.ty);
    let op = operation(atomic.op);
    let [value, compare, result] = [0, 8, RESULT].map(|at| stage.wrapping_add(at).cast::<c_void>());
    // SAFETY: the caller's promise.
    unsafe {
        for (place, bits) in [(value, operand(atomic)), (compare, atomic.comparand)] {
            match atomic.ty.size() {
                4 => place.cast::<u32>().write(bits as u32),
                _ => place.cast::<u64>().write(bits),
            }
        }
        let addr = at.addr;
        let key = at.key;
        let mr = descriptor;
        match atomic.op {
            AtomicOp::CompareSwap => call!(
                ep,
                atomic.compwrite(
                    ep, value, 1, mr, compare, mr, result, mr, peer, addr, key, ty, op, context
                )
            ),
            _ => call!(
                ep,
                atomic.readwrite(ep, value, 1, mr, result, mr, peer, addr, key, ty, op, context)
            ),
        }
    }
}
