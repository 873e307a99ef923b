//! Typed allocations, in their two modes.

use std::any::type_name;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use gasline_core::extension::Locate;

use crate::collectives::agreement::{Motion, digest};
use crate::job::team::Team;
use crate::memory::allocation::Allocation;
use crate::memory::atomic::{Atomic, Number};
use crate::memory::gate::Keyholder;
use crate::memory::pointer::{GlobalAddress, GlobalPtr, GlobalSlice};
use crate::memory::proxy::Proxy;
use crate::{Error, Rank, Result};

/// What can be shared: plain data ([`Pod`]), or an [`Atomic`] cell.
#[diagnostic::on_unimplemented(
    note = "shared data is plain data, in which any bit pattern is valid: derive `Pod` for it"
)]
pub trait Element: sealed::Sealed + 'static {
    /// What it is in local mode.
    type Value: Pod;
}

mod sealed {
    pub trait Sealed {}
    impl<T: bytemuck::Pod> Sealed for T {}
    impl<T: super::Number> Sealed for super::Atomic<T> {}
    impl Sealed for crate::Counter {}
}

impl<T: Pod> Element for T {
    type Value = T;
}

impl<T: Number> Element for Atomic<T> {
    type Value = T;
}

impl Element for crate::Counter {
    type Value = u64;
}

/// Memory of which each member of a team owns a part, and all can read and write every part.
///
/// Values are copied in and out through [`GlobalPtr`] and [`GlobalSlice`]. A race gives stale or
/// mixed values and does no other harm.
///
/// The memory is reclaimed when every member has dropped its handles, or at once by
/// [`free`](Self::free).
///
/// # Errors
/// A rank or an index that is out of range is refused, and so is a buffer of the wrong length.
///
/// ```
/// gasline::run(|world| {
///     let mut numbers = world.alloc::<u64>(8)?;
///     let next = (world.rank() + 1) % world.size();
///     numbers.at(next, 3)?.put(7)?;
///     let sum: u64 = numbers.with_local(|mine| mine.iter().sum())?;
///     assert_eq!(sum, 7);
///     Ok(numbers.free()?)
/// });
/// ```
#[derive(Debug)]
pub struct Shared<T> {
    pub(crate) allocation: Allocation,
    element: PhantomData<T>,
}

/// This rank's part of a [`Shared`] as an ordinary slice, while no other rank can reach it.
///
/// ```
/// gasline::run(|world| {
///     let mut mine = world.alloc::<u32>(3)?.into_local()?;
///     mine.fill(world.rank());
///     let all = mine.into_shared()?;
///     assert_eq!(all.on(0)?.to_vec()?, [0; 3]);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// Its collectives give [`Error::Mismatch`] if another member makes another call.
#[derive(Debug)]
pub struct Local<T>(Shared<T>, Keyholder);

impl Team {
    /// Collective: allocates `len` zeroed elements on this rank. Lengths may differ between members.
    /// If any lacks the room, all get [`Error::SegmentFull`].
    #[track_caller]
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Shared<T>> {
        const { assert!(size_of::<T>() > 0, "a shared element needs at least one byte") };
        let _turn = self.turn("alloc")?;
        let element = digest((type_name::<T>(), size_of::<T>()));
        let bytes = len.saturating_mul(size_of::<T>());
        let allocation = Allocation::new(self, element, bytes, align_of::<T>())?;
        Ok(Shared { allocation, element: PhantomData })
    }
}

impl<T: Element> Shared<T> {
    /// The team that allocated it. Every rank in these calls is a rank in that team.
    pub fn team(&self) -> &Team {
        &self.allocation.team
    }

    /// The part that `rank` owns.
    #[inline(always)]
    #[track_caller]
    pub fn on(&self, rank: Rank) -> Result<GlobalSlice<'_, T>> {
        Ok(GlobalSlice::new(&self.allocation, rank, self.allocation.part("on", rank)?))
    }

    /// The part that this rank owns, which handlers may use too.
    #[inline]
    pub fn local(&self) -> GlobalSlice<'_, T> {
        GlobalSlice::new(
            &self.allocation,
            self.team().rank(),
            self.allocation.own_part_in_shared_mode(),
        )
    }

    /// Element `index` of the part that `rank` owns.
    #[inline(always)]
    #[track_caller]
    pub fn at(&self, rank: Rank, index: usize) -> Result<GlobalPtr<'_, T>> {
        GlobalSlice::new(&self.allocation, rank, self.allocation.part("at", rank)?).at(index)
    }

    /// The pointer that an address stands for. An address from another allocation, such as one
    /// that has been freed, gives [`variant@Error::StaleAddress`].
    #[track_caller]
    pub fn resolve(&self, address: GlobalAddress) -> Result<GlobalPtr<'_, T>> {
        let rank =
            address.part().try_into().ok().filter(|_| address.allocation() == self.allocation.id);
        self.at(rank.ok_or(Error::StaleAddress).here()?, address.index())
    }

    /// A handle that a task or a handler can own.
    pub fn proxy(&self) -> Proxy<Self> {
        Proxy::new(self.alias(), &self.allocation)
    }

    /// For a [`Proxy`].
    pub(crate) fn alias(&self) -> Self {
        Self { allocation: self.allocation.alias(), element: PhantomData }
    }

    /// Collective: runs `kernel` on this rank's part as an ordinary slice. It starts when every
    /// member's transfers are complete, and this returns when every member's kernel has.
    ///
    /// If `kernel` panics, the job ends. If it returns an `Err`, that is returned at once, since the
    /// others may be waiting for this rank. Pass it on with a second `?`, and the job ends with it.
    /// A rank that carries on instead waits for the others when it next needs them.
    #[track_caller]
    pub fn with_local<R>(&mut self, kernel: impl FnOnce(&mut [T::Value]) -> R) -> Result<R> {
        self.with_local_as("with_local", kernel)
    }

    /// The same, for a call that the program knows by another name.
    #[track_caller]
    pub(crate) fn with_local_as<R>(
        &mut self,
        call: &'static str,
        kernel: impl FnOnce(&mut [T::Value]) -> R,
    ) -> Result<R> {
        let team = self.team().clone();
        let turn = team.turn(call)?;
        self.allocation.stop(call, Motion::IntoLocal)?;
        self.allocation.follow_gate();
        // SAFETY: the mode is local, and `self` is borrowed for as long as the slice.
        let mine = unsafe { &mut *self.own_elements() };
        let result = team.phase(turn, || kernel(mine), self.allocation.restarter());
        self.allocation.follow_gate();
        result
    }

    /// Collective: changes to local mode, once every member's transfers are complete.
    #[track_caller]
    pub fn into_local(mut self) -> Result<Local<T>> {
        self.allocation.stop("into_local", Motion::IntoLocal)?;
        self.allocation.follow_gate();
        let keyholder = Keyholder::new(self.allocation.gate());
        Ok(Local(self, keyholder))
    }

    /// Collective: gives the memory back, once every member's transfers are complete.
    #[track_caller]
    pub fn free(self) -> Result<()> {
        self.allocation.free()
    }

    /// They are aligned and initialised, since the memory started as zeros and is plain data.
    pub(crate) fn own_elements(&self) -> *mut [T::Value] {
        let part = self.allocation.own_part();
        std::ptr::slice_from_raw_parts_mut(part.address as _, part.bytes / size_of::<T>())
    }
}

impl<T: Element> Local<T> {
    /// Collective: lets the members reach each other's parts again.
    #[track_caller]
    pub fn into_shared(self) -> Result<Shared<T>> {
        let Self(mut shared, _keyholder) = self;
        let team = shared.team().clone();
        let _turn = team.turn("into_shared")?;
        shared.allocation.restarter()(&team)?;
        shared.allocation.follow_gate();
        Ok(shared)
    }

    /// Collective: gives the memory back.
    #[track_caller]
    pub fn free(self) -> Result<()> {
        self.0.free()
    }
}

impl<T: Element> Deref for Local<T> {
    type Target = [T::Value];

    #[inline]
    fn deref(&self) -> &Self::Target {
        // SAFETY: the mode is local until `self` is consumed.
        unsafe { &*self.0.own_elements() }
    }
}

impl<T: Element> DerefMut for Local<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { &mut *self.0.own_elements() }
    }
}
