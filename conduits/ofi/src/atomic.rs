//! Atomics in libfabric's terms.
//!
//! Every one fetches, whether or not the caller wants the old value: the answer proves that the
//! operation has been done, whatever the provider makes of delivery completion. Where the word may
//! still be on its way to memory, an update asks for delivery completion too.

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

/// What an atomic is posted with.
#[derive(Clone, Copy)]
pub struct Request {
    pub peer: Rank,
    pub at: fi_rma_iov,
    pub atomic: Atomic,
    /// Room for the operands and the result, and its descriptor.
    pub stage: *mut u8,
    pub descriptor: *mut c_void,
    pub context: *mut c_void,
}

/// Posts an atomic with `flags`, and returns the provider's status.
///
/// # Safety
/// The stage is aligned and has 24 bytes. Nothing else uses it or the context until the operation
/// completes.
pub unsafe fn post(endpoint: &Endpoint, request: Request, flags: u64) -> isize {
    let Request { peer, at, atomic, stage, mut descriptor, context } = request;
    let ep = endpoint.ep.get();
    let word = |offset| fi_ioc { addr: stage.wrapping_add(offset).cast(), count: 1 };
    let [value, compare, mut result] = [0, 8, RESULT].map(word);
    let target = fi_rma_ioc { addr: at.addr, count: 1, key: at.key };
    let mr = &raw mut descriptor;
    let message = fi_msg_atomic {
        msg_iov: &value,
        desc: mr,
        iov_count: 1,
        addr: endpoint.address(peer),
        rma_iov: &target,
        rma_iov_count: 1,
        datatype: datatype(atomic.ty),
        op: operation(atomic.op),
        context,
        data: 0,
    };
    let flags = flags | FI_COMPLETION;
    // SAFETY: the caller's promise. The mode FI_ASYNC_IOV is not offered, so the provider is done
    // with the vectors when it returns.
    unsafe {
        for (place, bits) in [(value.addr, operand(atomic)), (compare.addr, atomic.comparand)] {
            match atomic.ty.size() {
                4 => place.cast::<u32>().write(bits as u32),
                _ => place.cast::<u64>().write(bits),
            }
        }
        match atomic.op {
            AtomicOp::CompareSwap => {
                call!(
                    ep,
                    atomic.compwritemsg(ep, &message, &compare, mr, 1, &mut result, mr, 1, flags)
                )
            }
            _ => call!(ep, atomic.readwritemsg(ep, &message, &mut result, mr, 1, flags)),
        }
    }
}
