//! Cells that a network adapter may change without their owner's processor.

use gasline_core::extension::profile::{self, Kind};
use gasline_core::extension::{apply_atomic, processor_atomics};

use crate::Result;
use crate::job::activity::client;
use crate::memory::pointer::GlobalPtr;
use crate::memory::transfer::{Scope, complete};
use crate::raw::{Atomic, AtomicOp, AtomicType, Completion, Event};
use crate::reply::Reply;

/// The operations that every adapter with atomics has.
const OPS: [AtomicOp; 4] = [AtomicOp::Get, AtomicOp::Add, AtomicOp::Sub, AtomicOp::CompareSwap];

/// The element type of `u64` cells that ranks on other hosts change atomically.
///
/// Where the adapters have atomics and the team spans neighbourhoods, they do every operation, the
/// owner's too. That is faster than an [`Atomic`](crate::Atomic) from afar, and slower from nearby.
/// A put cannot signal one.
///
/// ```
/// gasline::run(|world| {
///     let tickets = world.alloc::<gasline::Counter>(1)?;
///     assert!(tickets.at(0, 0)?.fetch_add(1)? < world.size().into());
///     Ok(())
/// });
/// ```
///
/// # Errors
/// Every operation is refused in a handler, and once [`run`](crate::run) has returned.
#[repr(transparent)]
#[derive(Debug)]
pub struct Counter(u64);

impl GlobalPtr<'_, Counter> {
    /// Reads the cell.
    #[track_caller]
    pub fn load(self) -> Result<u64> {
        self.fetch(AtomicOp::Get, [0, 0])
    }

    /// Adds `value`, wrapping, and returns the old value.
    #[track_caller]
    pub fn fetch_add(self, value: u64) -> Result<u64> {
        self.fetch(AtomicOp::Add, [value, 0])
    }

    /// Subtracts `value`, wrapping, and returns the old value.
    #[track_caller]
    pub fn fetch_sub(self, value: u64) -> Result<u64> {
        self.fetch(AtomicOp::Sub, [value, 0])
    }

    /// Writes `new` if the cell equals `expected`. Returns the old value either way.
    #[track_caller]
    pub fn compare_and_swap(self, expected: u64, new: u64) -> Result<u64> {
        self.fetch(AtomicOp::CompareSwap, [new, expected])
    }

    /// Starts a [`load`](Self::load).
    #[track_caller]
    pub fn load_async(self) -> Result<Reply<u64>> {
        self.fetch_async(AtomicOp::Get, [0, 0])
    }

    /// Starts a [`fetch_add`](Self::fetch_add).
    #[track_caller]
    pub fn fetch_add_async(self, value: u64) -> Result<Reply<u64>> {
        self.fetch_async(AtomicOp::Add, [value, 0])
    }

    /// Starts a [`fetch_sub`](Self::fetch_sub).
    #[track_caller]
    pub fn fetch_sub_async(self, value: u64) -> Result<Reply<u64>> {
        self.fetch_async(AtomicOp::Sub, [value, 0])
    }

    /// Starts a [`compare_and_swap`](Self::compare_and_swap).
    #[track_caller]
    pub fn compare_and_swap_async(self, expected: u64, new: u64) -> Result<Reply<u64>> {
        self.fetch_async(AtomicOp::CompareSwap, [new, expected])
    }

    #[track_caller]
    fn fetch_async(self, op: AtomicOp, operands: [u64; 2]) -> Result<Reply<u64>> {
        let _call = profile::call("atomic", Kind::Atomic);
        client("atomic")?;
        // SAFETY: the old value stays in place until the end, and the allocation tracks the event.
        unsafe {
            Reply::lending(self.runtime(), (0, ()), |(old, ()), done| {
                self.start(op, operands, old, done).map(|()| self.allocation.track(done))
            })
        }
    }

    #[inline]
    #[track_caller]
    fn fetch(self, op: AtomicOp, operands: [u64; 2]) -> Result<u64> {
        let [operand, comparand] = operands;
        if let Some(cell) = self.direct().filter(|_| self.is_all_near()) {
            client("atomic")?;
            let atomic = Atomic { ty: AtomicType::U64, op, operand, comparand };
            // SAFETY: the cell is aligned, and every member uses the processor's atomics on it.
            return Ok(unsafe { apply_atomic(cell, atomic) });
        }
        let mut old = 0;
        // SAFETY: `old` outlasts the wait.
        complete("atomic", Kind::BlockingAtomic, self.runtime(), |done| unsafe {
            self.start(op, operands, &raw mut old, done)
        })?;
        Ok(old)
    }

    /// Whether the team is within one neighbourhood. Every member gets the same answer, so no cell
    /// gets both kinds of atomics.
    #[inline]
    fn is_all_near(self) -> bool {
        let team = &self.allocation.team;
        let neighbours = team.runtime.neighbours().len();
        let neighbourhoods = team.runtime.neighbourhoods();
        let is_near = |rank| neighbourhoods[rank as usize] == neighbourhoods[self.owner as usize];
        neighbours == neighbourhoods.len()
            || (team.size() as usize <= neighbours && team.job_ranks().all(is_near))
    }

    /// # Safety
    /// Until `done` is done, `old` is null or writable and the allocation stays in shared mode.
    unsafe fn start(
        self,
        op: AtomicOp,
        [operand, comparand]: [u64; 2],
        old: *mut u64,
        done: &mut Event,
    ) -> Result<()> {
        let team = &self.allocation.team;
        let ty = AtomicType::U64;
        let domain = match self.is_all_near() {
            true => processor_atomics(ty),
            false => team.runtime.atomic_domain(ty, &OPS)?,
        };
        let at = (self.owner.into(), self.address);
        let atomic = Atomic { ty, op, operand, comparand };
        // SAFETY: the cell is aligned and is reached in no other way; the caller vouches for `old`.
        unsafe { team.runtime.atomic(domain, at, atomic, old.cast(), Completion::new(done)) }
    }
}

impl<'env> Scope<'env> {
    /// Starts to add `value` to a counter.
    #[track_caller]
    pub fn count(&mut self, cell: GlobalPtr<'env, Counter>, value: u64) -> Result<()> {
        client("atomic")?;
        // SAFETY: the cell is borrowed until the scope has waited.
        unsafe { cell.start(AtomicOp::Add, [value, 0], std::ptr::null_mut(), &mut self.done.0) }
    }
}
