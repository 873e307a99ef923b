//! Waiting for, and testing, words that other PEs write.

use std::cell::Cell;
use std::cmp::Ordering;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use gasline_core::extension::Extension;

use super::atomic::check_aligned;
use super::job::Pe;
use super::{Class, Site, Type, bytes_of};
use crate::abi::{Array, Out};
use crate::c;
use crate::error::{OrFail, fail};
use crate::recording::Kind;

/// A comparison of integers of one type.
#[derive(Clone, Copy)]
struct Comparison {
    ty: Type,
    /// A bit for each of less, equal and greater, if that satisfies it.
    accepted: u8,
}

impl Comparison {
    #[inline(always)]
    fn new(site: Site, ty: Type, cmp: c_int) -> Self {
        let accepted = match cmp as u32 {
            c::SHMEM_CMP_LT => 0b001,
            c::SHMEM_CMP_EQ => 0b010,
            c::SHMEM_CMP_LE => 0b011,
            c::SHMEM_CMP_GT => 0b100,
            c::SHMEM_CMP_NE => 0b101,
            c::SHMEM_CMP_GE => 0b110,
            _ => fail(site, format_args!("cmp is {cmp}; give one of the SHMEM_CMP_ constants")),
        };
        Self { ty, accepted }
    }

    /// # Safety
    /// An aligned array of the type has that element.
    #[inline(always)]
    unsafe fn load(self, array: usize, index: usize) -> u64 {
        let address = array + index * usize::from(self.ty.size);
        // SAFETY: the caller's promise.
        unsafe {
            match self.ty.size {
                8 => AtomicU64::from_ptr(address as _).load(Acquire),
                4 => AtomicU32::from_ptr(address as _).load(Acquire).into(),
                _ => AtomicU16::from_ptr(address as _).load(Acquire).into(),
            }
        }
    }

    #[inline(always)]
    fn holds(self, word: u64, value: u64) -> bool {
        // At the top of 64 bits, with the sign flipped, every type has the order of a `u64`.
        let sign = u64::from(self.ty.class == Class::Signed) << 63;
        let key = |bits: u64| bits << (64 - 8 * self.ty.size) ^ sign;
        let order: Ordering = key(word).cmp(&key(value));
        self.accepted >> (order as i8 + 1) & 1 != 0
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_wait_for_one(
    address: usize,
    cmp: c_int,
    value: u64,
    ty: Type,
    site: Site,
) -> u64 {
    let _inside = site.enter(Kind::Wait);
    let pe = Pe::get(site);
    let comparison = Comparison::new(site, ty, cmp);
    check_aligned(site, address, ty.size.into());
    pe.symmetric(site, address, ty.size.into());
    let mut word = 0;
    let has_come = || {
        // SAFETY: the word is checked.
        word = unsafe { comparison.load(address, 0) };
        comparison.holds(word, value)
    };
    pe.runtime.wait_for_write(has_come).or_fail(site);
    word
}

#[repr(u8)]
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "C makes them")]
enum Needs {
    All,
    Any,
    Some,
}

/// A condition on the elements of an array.
#[repr(C)]
struct Condition {
    address: usize,
    count: usize,
    /// Null, or not 0 for each element that is to be left out.
    status: Array<c_int>,
    indices: Out<usize>,
    values: usize,
    cmp: c_int,
    ty: Type,
    /// Whether there is a value for each element.
    is_vector: bool,
    needs: Needs,
}
layout!(Condition = 48, cmp @ 40, ty @ 44, needs @ 47);

/// Where a search for any element starts, so that none that meets its condition is passed over for ever.
fn any_start(count: usize) -> usize {
    thread_local! {
        static STATE: Cell<u64> = const { Cell::new(0) };
    }
    // Knuth's linear congruential generator, whose high bits are its best.
    let state = STATE
        .replace(STATE.get().wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
    ((u128::from(state) * count as u128) >> 64) as usize
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_wait(condition: &Condition, blocks: bool, site: Site) -> usize {
    let _inside = site.enter(if blocks { Kind::Wait } else { Kind::Poll });
    let pe = Pe::get(site);
    let &Condition { address, count, values, ty, is_vector, needs, .. } = condition;
    let comparison = Comparison::new(site, ty, condition.cmp);
    if count > 0 {
        check_aligned(site, address, ty.size.into());
        pe.symmetric(site, address, bytes_of(site, count, ty.size.into()));
    }
    let status = condition.status.get_unless_null(count);
    let counts = |index: &usize| status.get(*index).is_none_or(|status| *status == 0);
    let holds = |&index: &usize| {
        // SAFETY: the array is checked, and the program gives the values.
        unsafe {
            let value = comparison.load(values, if is_vector { index } else { 0 });
            comparison.holds(comparison.load(address, index), value)
        }
    };
    let unmet = if let Needs::Any = needs { usize::MAX } else { 0 };
    // Each element need have met its condition only once.
    let mut left = (0..count).filter(counts).peekable();
    let is_empty = left.peek().is_none();
    let mut result = unmet;
    let mut is_met = || {
        result = match needs {
            Needs::All => {
                while left.next_if(holds).is_some() {}
                left.peek().is_none().into()
            }
            Needs::Any => {
                let start = any_start(count);
                (start..count).chain(0..start).filter(counts).find(holds).unwrap_or(unmet)
            }
            Needs::Some => {
                condition.indices.set_all(count, (0..count).filter(counts).filter(holds))
            }
        };
        result != unmet || is_empty
    };
    if blocks {
        pe.runtime.wait_for_write(is_met).or_fail(site);
    } else if !is_met() {
        // A program may spin on its test.
        pe.runtime.poll().or_fail(site);
    }
    result
}
