//! Atomic cells, and the signals that follow puts.
//!
//! The owner's processor does every operation, never an adapter. So all of them, and signals, are
//! atomic with each other, and a neighbour needs one instruction.

use bytemuck::Pod;
use gasline_core::extension::profile::{self, Kind};
use gasline_core::extension::{Extremes, Locate, apply_atomic, processor_atomics};

use crate::checks::check_length;
use crate::job::activity::client;
use crate::memory::pointer::{GlobalPtr, GlobalSlice};
use crate::memory::transfer::complete;
use crate::raw::{AtomicOp, AtomicType, Completion, Event, Signal};
use crate::reply::Reply;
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
///
/// # Errors
/// Another rank's cell is refused in a handler, and once [`run`](crate::run) has returned. A signal is
/// refused unless it is on the rank to which its data goes.
#[repr(transparent)]
#[derive(Debug)]
pub struct Atomic<T>(T);

/// A type that has atomics and built-in reductions: `i32`, `u32`, `i64`, `u64`, `isize`, `usize`,
/// `f32` or `f64`. In a minimum or maximum, a NaN wins and -0 is less than +0.
///
/// ```
/// fn spread<T: gasline::Number>(team: &gasline::Team, mine: T) -> gasline::Result<[T; 2]> {
///     Ok([team.min(mine)?, team.max(mine)?])
/// }
/// gasline::run(|world| Ok(assert_eq!(spread(world, 0.5)?, [0.5; 2])));
/// ```
pub trait Number: Pod + Send + Sync + PartialOrd + sealed::Word {}

/// A [`Number`] that has bitwise atomics too.
///
/// ```
/// gasline::run(|world| {
///     let flags = world.alloc::<gasline::Atomic<u32>>(1)?;
///     flags.at(0, 0)?.fetch_or(0b100)?;
///     assert_eq!(flags.at(0, 0)?.load()?, 0b100);
///     Ok(())
/// });
/// ```
pub trait Integer: Number {}

pub mod sealed {
    pub trait Word {
        const TYPE: crate::raw::AtomicType;
        fn to_word(self) -> u64;
        fn from_word(word: u64) -> Self;
        fn plus(self, other: Self) -> Self;
        fn lesser(self, other: Self) -> Self;
        fn greater(self, other: Self) -> Self;
    }
}

macro_rules! numbers {
    ($($number:ty, $name:ident, $bits:ty, $plus:expr, $lesser:expr, $greater:expr;)*) => {$(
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

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                $lesser(self, other)
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                $greater(self, other)
            }
        }
    )*};
}

numbers! {
    i32, I32, u32, i32::wrapping_add, Ord::min, Ord::max;
    u32, U32, u32, u32::wrapping_add, Ord::min, Ord::max;
    i64, I64, u64, i64::wrapping_add, Ord::min, Ord::max;
    u64, U64, u64, u64::wrapping_add, Ord::min, Ord::max;
    isize, I64, u64, isize::wrapping_add, Ord::min, Ord::max;
    usize, U64, u64, usize::wrapping_add, Ord::min, Ord::max;
    f32, F32, u32, std::ops::Add::add, Extremes::least, Extremes::greatest;
    f64, F64, u64, std::ops::Add::add, Extremes::least, Extremes::greatest;
}

impl Integer for i32 {}
impl Integer for u32 {}
impl Integer for i64 {}
impl Integer for u64 {}
impl Integer for isize {}
impl Integer for usize {}

macro_rules! fetching {
    ($($name:ident, $future:ident, $op:ident, $doc:literal;)*) => {$(
        #[doc = concat!($doc, ", and returns the old value.")]
        #[inline(always)]
        #[track_caller]
        pub fn $name(self, value: T) -> Result<T> {
            self.fetch(AtomicOp::$op, value, T::zeroed())
        }

        #[doc = concat!("Starts a [`", stringify!($name), "`](Self::", stringify!($name), ").")]
        #[track_caller]
        pub fn $future(self, value: T) -> Result<Reply<T>> {
            self.fetch_async(AtomicOp::$op, value, T::zeroed())
        }
    )*};
}

impl<T: Number> GlobalPtr<'_, Atomic<T>> {
    /// Reads the cell.
    #[inline(always)]
    #[track_caller]
    pub fn load(self) -> Result<T> {
        self.fetch(AtomicOp::Get, T::zeroed(), T::zeroed())
    }

    /// Starts a [`load`](Self::load).
    #[track_caller]
    pub fn load_async(self) -> Result<Reply<T>> {
        self.fetch_async(AtomicOp::Get, T::zeroed(), T::zeroed())
    }

    /// Writes the cell.
    #[inline(always)]
    #[track_caller]
    pub fn store(self, value: T) -> Result<()> {
        self.swap(value).map(drop)
    }

    /// Writes `new` if the cell equals `expected`. Returns the old value either way.
    #[inline(always)]
    #[track_caller]
    pub fn compare_and_swap(self, expected: T, new: T) -> Result<T> {
        self.fetch(AtomicOp::CompareSwap, new, expected)
    }

    /// Starts a [`compare_and_swap`](Self::compare_and_swap).
    #[track_caller]
    pub fn compare_and_swap_async(self, expected: T, new: T) -> Result<Reply<T>> {
        self.fetch_async(AtomicOp::CompareSwap, new, expected)
    }

    fetching! {
        swap, swap_async, Set, "Writes `value`";
        fetch_add, fetch_add_async, Add, "Adds `value`";
        fetch_sub, fetch_sub_async, Sub, "Subtracts `value`";
        fetch_mul, fetch_mul_async, Mul, "Multiplies by `value`";
        fetch_min, fetch_min_async, Min, "Keeps the lesser of the cell and `value`";
        fetch_max, fetch_max_async, Max, "Keeps the greater of the cell and `value`";
    }

    /// Makes progress until the cell's value satisfies `condition`, and returns that value.
    #[inline]
    #[track_caller]
    pub fn wait_until(self, mut condition: impl FnMut(T) -> bool) -> Result<T> {
        let _call = profile::call("wait_until", Kind::Wait);
        self.allocation.team.prepare_to_wait()?;
        let mut latest = Ok(T::zeroed());
        self.runtime().wait_until(|| {
            latest = self.load();
            latest.as_ref().map_or(true, |value| condition(*value))
        })?;
        latest.here()
    }

    #[inline(always)]
    #[track_caller]
    fn fetch(self, op: AtomicOp, operand: T, comparand: T) -> Result<T> {
        let operands = [operand, comparand];
        if let Some(old) = self.try_directly(op, operands) {
            return Ok(old);
        }
        let mut old = T::zeroed();
        // SAFETY: `old` outlasts the wait.
        complete("atomic", Kind::BlockingAtomic, self.runtime(), |done| unsafe {
            self.start(op, operands, &raw mut old, done)
        })?;
        Ok(old)
    }

    #[track_caller]
    fn fetch_async(self, op: AtomicOp, operand: T, comparand: T) -> Result<Reply<T>> {
        let _call = profile::call("atomic", Kind::Atomic);
        // SAFETY: the old value stays in place until the end, and the allocation tracks the event.
        unsafe {
            Reply::lending(self.runtime(), (T::zeroed(), ()), |(old, ()), done| {
                self.start(op, [operand, comparand], old, done)
                    .map(|()| self.allocation.track(done))
            })
        }
    }

    #[inline(always)]
    fn describe(op: AtomicOp, operands: [T; 2]) -> crate::raw::Atomic {
        let [operand, comparand] = operands.map(T::to_word);
        crate::raw::Atomic { ty: T::TYPE, op, operand, comparand }
    }

    /// Returns the old value, if the cell is [direct](GlobalPtr::direct).
    #[inline(always)]
    fn try_directly(self, op: AtomicOp, operands: [T; 2]) -> Option<T> {
        // SAFETY: the cell is aligned, and its type allows nothing but the processor's atomics.
        Some(T::from_word(unsafe { apply_atomic(self.direct()?, Self::describe(op, operands)) }))
    }

    /// # Safety
    /// Until `done` is done, `old` is null or writable and the allocation stays in shared mode.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn start(
        self,
        op: AtomicOp,
        operands: [T; 2],
        old: *mut T,
        done: &mut Event,
    ) -> Result<()> {
        if let Some(value) = self.try_directly(op, operands) {
            // SAFETY: the caller's promise.
            unsafe { old.as_mut() }.into_iter().for_each(|old| *old = value);
            return Ok(());
        }
        client("atomic")?;
        let domain = processor_atomics(T::TYPE);
        let at = (self.owner.into(), self.address);
        let atomic = Self::describe(op, operands);
        let done = Completion::new(done);
        // SAFETY: as in `try_directly`, and the caller vouches for `old`.
        unsafe { self.runtime().atomic(domain, at, atomic, old.cast(), done) }
    }
}

impl<T: Integer> GlobalPtr<'_, Atomic<T>> {
    fetching! {
        fetch_and, fetch_and_async, And, "Clears the bits that `value` lacks";
        fetch_or, fetch_or_async, Or, "Sets the bits that `value` has";
        fetch_xor, fetch_xor_async, Xor, "Flips the bits that `value` has";
    }
}

impl<T: Pod> GlobalSlice<'_, T> {
    /// Writes `values`, and then adds `amount` to `signal`, a cell on the same rank. Whoever sees
    /// the cell change, as with [`wait_until`](GlobalPtr::wait_until), sees the values too.
    #[track_caller]
    pub fn put_signal(
        self,
        values: &[T],
        signal: GlobalPtr<'_, Atomic<u64>>,
        amount: u64,
    ) -> Result<()> {
        // SAFETY: `values` outlasts the wait.
        complete("put with signal", Kind::BlockingPut, self.start.runtime(), |done| unsafe {
            self.start_put_signal(values, (signal, amount), done)
        })
    }

    /// # Safety
    /// Until `done` is done, `values` is unchanged and both allocations stay in shared mode.
    #[track_caller]
    pub(crate) unsafe fn start_put_signal(
        self,
        values: &[T],
        (signal, value): (GlobalPtr<'_, Atomic<u64>>, u64),
        done: &mut Event,
    ) -> Result<()> {
        check_length("put with signal", values.len(), self.len())?;
        client("put with signal")?;
        let to = self.start;
        if signal.owner != to.owner {
            return Err(Error::invalid(format!(
                "put with signal: the data goes to rank {} of the job but the signal is on rank \
                 {}; use a cell on the same rank",
                to.owner, signal.owner
            )))
            .here();
        }
        let signal = Signal { address: signal.address, op: AtomicOp::Add, value };
        let source = (values.as_ptr().cast(), size_of_val(values));
        let done = Completion::new(done);
        // SAFETY: both ranges lie in their allocations, and the caller vouches for the rest.
        unsafe { to.runtime().put_signal(to.owner.into(), to.address, source, signal, done) }
    }
}
