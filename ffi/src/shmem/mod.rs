//! OpenSHMEM, translated onto the core.
//!
//! `c/shmem.c` defines the functions that programs call, and does itself what lies in a neighbour's
//! memory. It calls the functions here for the rest, as `c/shmem_glue.h` declares them. The OpenSHMEM
//! specification says what their callers owe. A PE is a rank.

mod atomic;
mod collective;
mod context;
mod direct;
mod few;
mod handles;
mod heap;
mod job;
mod lock;
mod near;
mod rma;
mod settings;
mod space;
mod team;
mod wait;

use std::fmt::{self, Display};

use crate::abi::Text;
use crate::error::Call;
use crate::recording::{self, Inside, Kind};

/// The name of a call, and the address to which it returns.
#[repr(C)]
#[derive(Clone, Copy)]
struct Site {
    name: Text,
    caller: usize,
}

impl Display for Site {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(out)
    }
}

impl Call for Site {
    fn address(self) -> usize {
        self.name.address()
    }

    fn mark(self) {
        recording::note_caller(self.caller, true);
    }
}

impl Site {
    /// The call is recorded for as long as the result lasts.
    #[inline(always)]
    fn enter(self, kind: Kind) -> Inside {
        recording::enter(self, kind)
    }
}

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "C makes them")]
enum Class {
    Signed,
    Unsigned,
    Floating,
    Other,
}

/// One of C's types.
#[repr(C)]
#[derive(Clone, Copy)]
struct Type {
    size: u8,
    class: Class,
}

/// An operation of an atomic or a reduction.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "C makes them")]
enum Op {
    Get,
    Set,
    CompareSwap,
    Add,
    And,
    Or,
    Xor,
    Sum,
    Product,
    Min,
    Max,
}

impl From<Op> for gasline_core::raw::AtomicOp {
    #[inline]
    fn from(op: Op) -> Self {
        match op {
            Op::Get => Self::Get,
            Op::Set => Self::Set,
            Op::CompareSwap => Self::CompareSwap,
            Op::Add | Op::Sum => Self::Add,
            Op::And => Self::And,
            Op::Or => Self::Or,
            Op::Xor => Self::Xor,
            Op::Product => Self::Mul,
            Op::Min => Self::Min,
            Op::Max => Self::Max,
        }
    }
}

/// The bytes of `count` elements; or else the job ends.
#[inline(always)]
fn bytes_of(site: Site, count: usize, size: usize) -> usize {
    #[cold]
    fn refuse(site: Site, count: usize) -> ! {
        let cause = format!("{count} elements are more than memory holds; is the count negative?");
        crate::error::fail(site, cause)
    }
    count
        .checked_mul(size)
        .filter(|it| *it <= isize::MAX as usize)
        .unwrap_or_else(|| refuse(site, count))
}
