//! Atomic cells, and the signals that follow puts.
//!
//! The owner's processor does every operation, never an adapter. So all of them, and signals, are
//! atomic with each other, and a neighbour needs one instruction.

use bytemuck::Pod;
use gasline_conduit::{AtomicOp, AtomicType};

use super::check_length;
use super::pointer::{GlobalPtr, GlobalSlice};
use crate::event::{Completion, Event};
use crate::memory::apply_atomic;
use crate::rma::AtomicDomain;
use crate::rma::Signal;
use crate::{Error, Result};

/// The element type of shared cells that any rank changes atomically. The operations are methods of
/// [`GlobalPtr`]. Each acquires and releases, and integers wrap.
///
/// ```
/// use gasline::Atomic;
///
/// gasline::run(|world| {
///     let counters = world.alloc::<Atomic<u64>>(1)?;
///     let ticket = counters.at(0, 0)?.fetch_add(1)?;
///     assert!(ticket < world.size().into());
///     Ok(())
/// });
/// ```
#[repr(transparent)]
#[derive(Debug)]
pub struct Atomic<T>(T);

/// A type that has atomics and built-in reductions: `i32`, `u32`, `i64`, `u64`, `f32` or `f64`.
pub trait Number: Pod + Send + Sync + PartialOrd + sealed::Word {}

/// A [`Number`] that has bitwise atomics too.
pub trait Integer: Number {}

pub mod sealed {
    pub trait Word {
        const TYPE: gasline_conduit::AtomicType;
        fn to_word(self) -> u64;
        fn from_word(word: u64) -> Self;
        fn plus(self, other: Self) -> Self;
    }
}

macro_rules! numbers {
    ($($number:ty, $name:ident, $bits:ty, $plus:expr;)*) => {$(
        impl Number for $number {}

        impl sealed::Word for $number {
            const TYPE: AtomicType = AtomicType::$name;

            #[inline(always)]
            fn to_word(self) -> u64 {
                bytemuck::cast::<Self, $bits>(self).into()
            }

            #[inline(always)]
            fn from_word(word: u64) -> Self {
                bytemuck::cast(word as $bits)
            }

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
        }
    )*};
}

numbers! {
    i32, I32, u32, i32::wrapping_add;
    u32, U32, u32, u32::wrapping_add;
    i64, I64, u64, i64::wrapping_add;
    u64, U64, u64, u64::wrapping_add;
    f32, F32, u32, std::ops::Add::add;
    f64, F64, u64, std::ops::Add::add;
}

impl Integer for i32 {}
impl Integer for u32 {}
impl Integer for i64 {}
impl Integer for u64 {}

macro_rules! fetching {
    ($($name:ident, $op:ident, $doc:literal;)*) => {$(
        #[doc = concat!($doc, ", and returns the old value.")]
        #[inline(always)]
        pub fn $name(self, value: T) -> Result<T> {
            self.fetch(AtomicOp::$op, value, T::zeroed())
        }
    )*};
}

impl<T: Number> GlobalPtr<'_, Atomic<T>> {
    /// Reads the cell.
    #[inline(always)]
    pub fn load(self) -> Result<T> {
        self.fetch(AtomicOp::Get, T::zeroed(), T::zeroed())
    }

    /// Writes the cell.
    #[inline(always)]
    pub fn store(self, value: T) -> Result<()> {
        self.swap(value).map(drop)
    }

    /// Writes `new` if the cell equals `expected`. Returns the old value either way.
    #[inline(always)]
    pub fn compare_and_swap(self, expected: T, new: T) -> Result<T> {
        self.fetch(AtomicOp::CompareSwap, new, expected)
    }

    fetching! {
        swap, Set, "Writes `value`";
        fetch_add, Add, "Adds `value`";
        fetch_sub, Sub, "Subtracts `value`";
        fetch_mul, Mul, "Multiplies by `value`";
        fetch_min, Min, "Keeps the lesser of the cell and `value`";
        fetch_max, Max, "Keeps the greater of the cell and `value`";
    }

    /// Makes progress until the cell's value satisfies `condition`, and returns that value.
    #[inline]
    pub fn wait_until(self, mut condition: impl FnMut(T) -> bool) -> Result<T> {
        let mut latest = Ok(T::zeroed());
        self.runtime().wait_until(|| {
            latest = self.load();
            latest.as_ref().map_or(true, |value| condition(*value))
        })?;
        latest
    }

    #[inline(always)]
    fn fetch(self, op: AtomicOp, operand: T, comparand: T) -> Result<T> {
        let (mut old, mut done) = (T::zeroed(), Event::new());
        // SAFETY: the wait follows, and is not refused if the start left anything to wait for.
        unsafe { self.start(op, [operand, comparand], &raw mut old, &mut done) }?;
        self.runtime().wait(&done)?;
        Ok(old)
    }

    /// # Safety
    /// Until `done` is done, `old` is null or writable and the allocation stays in shared mode.
    #[inline(always)]
    pub(super) unsafe fn start(
        self,
        op: AtomicOp,
        operands: [T; 2],
        old: *mut T,
        done: &mut Event,
    ) -> Result<()> {
        let [operand, comparand] = operands.map(T::to_word);
        let atomic = gasline_conduit::Atomic { ty: T::TYPE, op, operand, comparand };
        // SAFETY: the cell is aligned, and its type allows nothing but the processor's atomics.
        unsafe {
            let Some(word) = self.direct() else {
                let (domain, at) =
                    (AtomicDomain::by_processor(T::TYPE), (self.owner.into(), self.address));
                return self.runtime().atomic(
                    domain,
                    at,
                    atomic,
                    old.cast(),
                    Completion::new(done),
                );
            };
            let value = T::from_word(apply_atomic(word, atomic));
            if !old.is_null() {
                old.write(value);
            }
        }
        Ok(())
    }
}

impl<T: Integer> GlobalPtr<'_, Atomic<T>> {
    fetching! {
        fetch_and, And, "Clears the bits that `value` lacks";
        fetch_or, Or, "Sets the bits that `value` has";
        fetch_xor, Xor, "Flips the bits that `value` has";
    }
}

impl<T: Pod> GlobalSlice<'_, T> {
    /// Writes `values`, and then adds `amount` to `signal`, a cell on the same rank. Whoever sees
    /// the cell change, as with [`wait_until`](GlobalPtr::wait_until), sees the values too.
    pub fn put_signal(
        self,
        values: &[T],
        signal: GlobalPtr<'_, Atomic<u64>>,
        amount: u64,
    ) -> Result<()> {
        let mut done = Event::new();
        // SAFETY: the wait follows, and is not refused if the start was not.
        unsafe { self.start_put_signal(values, (signal, amount), &mut done) }?;
        self.start.runtime().wait(&done)
    }

    /// # Safety
    /// Until `done` is done, `values` is unchanged and both allocations stay in shared mode.
    pub(super) unsafe fn start_put_signal(
        self,
        values: &[T],
        (signal, value): (GlobalPtr<'_, Atomic<u64>>, u64),
        done: &mut Event,
    ) -> Result<()> {
        check_length("put with signal", values.len(), self.len())?;
        let to = self.start;
        if signal.owner != to.owner {
            return Err(Error::Invalid(format!(
                "put with signal: the data goes to rank {} of the job but the signal is on rank \
                 {}; use a cell on the same rank",
                to.owner, signal.owner
            )));
        }
        let signal = Signal { address: signal.address, op: AtomicOp::Add, value };
        let (source, done) = ((values.as_ptr().cast(), size_of_val(values)), Completion::new(done));
        // SAFETY: both ranges lie in their allocations, and the caller vouches for the rest.
        unsafe { to.runtime().put_signal(to.owner.into(), to.address, source, signal, done) }
    }
}
