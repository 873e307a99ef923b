//! Atomics.

use std::ffi::c_int;

use gasline_core::extension::profile;
use gasline_core::raw::{Atomic, AtomicDomain, AtomicOp, AtomicType, Runtime, copy};
use gasline_core::{Rank, Result};

use super::context::ContextHandle;
use super::job::Pe;
use super::rma::{Access, returns};
use super::space::Remote;
use super::{Op, Site};
use crate::error::{OrFail, fail};
use crate::recording::Kind;

/// One for each width. No operation depends on whether a word is signed or floating.
pub struct Domains {
    narrow: AtomicDomain,
    wide: AtomicDomain,
}

impl Domains {
    /// The adapter must have every operation, since any may meet any other on a word. It would also have
    /// to do those between neighbours, a hundred times more slowly, so it is used only where each PE has
    /// at least as many other hosts to reach as it has neighbours.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        use AtomicOp::{Add, And, CompareSwap, Get, Or, Set, Xor};
        let hosts = runtime.neighbourhoods().iter().max().map_or(1, |last| last + 1);
        let is_mostly_far = hosts > 1 && hosts >= runtime.size().div_ceil(hosts);
        let domain = |ty| {
            let domain = runtime.atomic_domain(ty, &[Get, Set, CompareSwap, Add, And, Or, Xor])?;
            Result::Ok(if is_mostly_far { domain } else { domain.on_processors() })
        };
        Ok(Self { narrow: domain(AtomicType::U32)?, wide: domain(AtomicType::U64)? })
    }

    pub fn uses_adapter(&self) -> bool {
        self.narrow.is_native() || self.wide.is_native()
    }
}

/// Ends the job unless a word is aligned.
#[inline(always)]
pub fn check_aligned(site: Site, address: usize, size: usize) {
    #[cold]
    #[inline(never)]
    fn misaligned(site: Site, address: usize, size: usize) -> ! {
        let cause = format!("address {address:#x} is not aligned to {size} bytes");
        fail(site, cause + "; give a variable of the call's type")
    }
    if address & (size - 1) != 0 {
        misaligned(site, address, size);
    }
}

impl Pe {
    /// A [`locate`](Self::locate) for a word that must be aligned.
    #[inline(always)]
    pub fn locate_word(&self, site: Site, address: usize, size: usize, rank: Rank) -> Remote {
        check_aligned(site, address, size);
        self.locate(site, address, size, rank)
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_atomic(
    address: usize,
    operand: u64,
    comparand: u64,
    target: c_int,
    context: ContextHandle,
    op: Op,
    size: usize,
    fetched: *mut u8,
    blocks: bool,
    site: Site,
) {
    let kind = if blocks { Kind::BlockingAtomic } else { Kind::Atomic };
    let Access { pe, context, rank, _inside } = Access::begin(site, kind, context, target);
    if matches!(op, Op::Get) && !fetched.is_null() && pe.space.is_constant(address, size) {
        // SAFETY: the word is checked, and the program has the result's place.
        return unsafe { copy(fetched, address as *const u8, size) };
    }
    let word = pe.locate_word(site, address, size, rank);
    profile::note_transfer(rank, size);
    let (ty, domain) = match size {
        4 => (AtomicType::U32, pe.domains.narrow),
        _ => (AtomicType::U64, pe.domains.wide),
    };
    let atomic = Atomic { ty, op: op.into(), operand, comparand };
    // SAFETY: the program keeps the result's place until it has come.
    unsafe {
        context.operations.atomic(
            domain,
            word.at,
            word.range.address,
            atomic,
            fetched,
            returns(blocks),
        )
    }
    .or_fail(site);
}
