//! Global pointers and slices, with blocking put and get.

use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use bytemuck::{Pod, Zeroable};
use gasline_core::extension::profile::Kind;
use gasline_pshm::copy;

use crate::checks::{check_index, check_length, check_range};
use crate::job::activity::{client, is_client, is_open, is_plainly_open};
use crate::memory::allocation::{Allocation, Part};
use crate::memory::transfer::complete;
use crate::raw::{Completion, Event, Runtime};
use crate::{Rank, Result};

/// An element of a [`Shared`](crate::Shared) on some rank. It borrows the allocation, so it cannot
/// outlast a free or a change of mode. A handler may use one only for its own rank's memory.
///
/// ```
/// gasline::run(|world| {
///     let cells = world.alloc::<f64>(1)?;
///     let mine = cells.at(world.rank(), 0)?;
///     mine.put(2.5)?;
///     assert_eq!(mine.get()?, 2.5);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// Another rank's memory is refused in a handler, and once [`run`](crate::run) has returned.
#[derive(Debug)]
pub struct GlobalPtr<'a, T> {
    pub(crate) allocation: &'a Allocation,
    rank: Rank,
    /// The owner's rank in the job.
    pub(crate) owner: Rank,
    pub(crate) address: usize,
    /// The address in this process, or 0.
    mapped: usize,
    element: PhantomData<T>,
}

/// Consecutive elements of a [`Shared`](crate::Shared) on one rank. See [`GlobalPtr`].
///
/// ```
/// gasline::run(|world| {
///     let rows = world.alloc::<u32>(6)?;
///     rows.local().slice(2..5)?.put(&[1, 2, 3])?;
///     assert_eq!(rows.local().to_vec()?, [0, 0, 1, 2, 3, 0]);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// An index or a range outside it is refused, and so is a buffer of another length.
#[derive(Debug)]
pub struct GlobalSlice<'a, T> {
    pub(crate) start: GlobalPtr<'a, T>,
    len: usize,
}

/// A [`GlobalPtr`] as plain data, to store in shared memory or send in a message. Any member turns
/// it back with [`Shared::resolve`](crate::Shared::resolve). The default is all zero, and null.
///
/// ```
/// gasline::run(|world| {
///     let cells = world.alloc::<u8>(4)?;
///     let address = cells.at(0, 3)?.address()?;
///     assert_eq!(cells.resolve(address)?.rank(), 0);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// One that is null, or whose memory has been freed, is refused with
/// [`Error::StaleAddress`](variant@crate::Error::StaleAddress).
#[repr(C)]
#[derive(
    Debug,
    Default,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    Pod,
    Zeroable,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct GlobalAddress {
    allocation: u64,
    /// Which part of the allocation: the rank of its owner, or for a box its address there.
    part: u64,
    index: u64,
}

impl GlobalAddress {
    /// Whether it points to nothing.
    pub fn is_null(&self) -> bool {
        self.allocation == 0
    }

    pub(crate) fn new(allocation: u64, part: usize, index: usize) -> Self {
        Self { allocation, part: part as u64, index: index as u64 }
    }

    pub(crate) fn allocation(&self) -> u64 {
        self.allocation
    }

    pub(crate) fn part(&self) -> usize {
        self.part as usize
    }

    pub(crate) fn index(&self) -> usize {
        self.index as usize
    }
}

impl<T> Clone for GlobalPtr<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for GlobalPtr<'_, T> {}

impl<T> Clone for GlobalSlice<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for GlobalSlice<'_, T> {}

impl<T> GlobalPtr<'_, T> {
    /// The owner.
    pub fn rank(self) -> Rank {
        self.rank
    }

    /// The pointer in a form that can be stored or sent.
    #[track_caller]
    pub fn address(self) -> Result<GlobalAddress> {
        let start = self.allocation.start_of(self.rank);
        let part = if self.allocation.is_box() { start } else { self.rank as usize };
        Ok(GlobalAddress::new(self.allocation.id, part, (self.address - start) / size_of::<T>()))
    }

    /// The owner's rank in the job and its own address, as the [`raw`](crate::raw) layer takes them.
    pub fn to_raw(self) -> (Rank, usize) {
        (self.owner, self.address)
    }

    #[inline(always)]
    pub(crate) fn runtime(self) -> &'static Runtime {
        self.allocation.team.runtime
    }

    /// The address for loads and stores, if there is one. In a handler or after the job, a neighbour
    /// counts as far and so is refused: what works must not depend on where ranks are placed.
    /// A call that is to be recorded goes the long way too.
    #[inline(always)]
    pub(crate) fn direct(self) -> Option<*mut u8> {
        let is_confined = || !(is_client() && is_open());
        let is_allowed =
            || (is_client() && is_plainly_open()) || (is_confined() && self.is_this_ranks());
        (self.mapped != 0 && is_allowed()).then_some(self.mapped as *mut u8)
    }

    #[inline(always)]
    pub(crate) fn is_this_ranks(self) -> bool {
        self.owner == self.runtime().rank()
    }

    #[inline(always)]
    fn advanced(self, count: usize) -> Self {
        let bytes = count * size_of::<T>();
        let mapped = if self.mapped == 0 { 0 } else { self.mapped + bytes };
        Self { address: self.address + bytes, mapped, ..self }
    }
}

impl<T: Pod> GlobalPtr<'_, T> {
    /// Reads the element.
    #[inline(always)]
    #[track_caller]
    pub fn get(self) -> Result<T> {
        let mut value = T::zeroed();
        GlobalSlice::from(self).get(std::slice::from_mut(&mut value))?;
        Ok(value)
    }

    /// Writes the element, and returns when it is there.
    #[inline(always)]
    #[track_caller]
    pub fn put(self, value: T) -> Result<()> {
        GlobalSlice::from(self).put(&[value])
    }
}

impl<'a, T> From<GlobalPtr<'a, T>> for GlobalSlice<'a, T> {
    #[inline(always)]
    fn from(start: GlobalPtr<'a, T>) -> Self {
        Self { start, len: 1 }
    }
}

impl<'a, T> GlobalSlice<'a, T> {
    #[inline(always)]
    pub(crate) fn new(allocation: &'a Allocation, rank: Rank, part: Part) -> Self {
        let Part { owner, address, mapped, bytes } = part;
        let start = GlobalPtr { allocation, rank, owner, address, mapped, element: PhantomData };
        Self { start, len: bytes / size_of::<T>() }
    }

    /// The owner.
    pub fn rank(self) -> Rank {
        self.start.rank
    }

    /// The number of elements.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// One of its elements.
    #[inline(always)]
    #[track_caller]
    pub fn at(self, index: usize) -> Result<GlobalPtr<'a, T>> {
        check_index("at", index, self.len)?;
        Ok(self.start.advanced(index))
    }

    /// A range of its elements.
    #[inline]
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = check_range(range, self.len)?;
        Ok(Self { start: self.start.advanced(start), len: end - start })
    }
}

impl<T: Pod> GlobalSlice<'_, T> {
    /// Reads the elements into `buffer`, which has the same length.
    #[inline(always)]
    #[track_caller]
    pub fn get(self, buffer: &mut [T]) -> Result<()> {
        check_length("get", buffer.len(), self.len)?;
        if self.try_get_directly(buffer) {
            return Ok(());
        }
        // SAFETY: the buffer outlasts the wait.
        complete("get", Kind::BlockingGet, self.start.runtime(), |done| unsafe {
            self.start_get(buffer, done)
        })
    }

    /// Reads the elements into a new vector.
    #[track_caller]
    pub fn to_vec(self) -> Result<Vec<T>> {
        let mut buffer = bytemuck::zeroed_vec(self.len);
        self.get(&mut buffer)?;
        Ok(buffer)
    }

    /// Writes `values`, which has the same length, and returns when they are there.
    #[inline(always)]
    #[track_caller]
    pub fn put(self, values: &[T]) -> Result<()> {
        check_length("put", values.len(), self.len)?;
        if self.try_put_directly(values) {
            return Ok(());
        }
        // SAFETY: as for `get`.
        complete("put", Kind::BlockingPut, self.start.runtime(), |done| unsafe {
            self.start_put(values, done)
        })
    }

    /// Returns false if it is not [direct](GlobalPtr::direct).
    #[inline(always)]
    fn try_get_directly(self, buffer: &mut [T]) -> bool {
        let Some(source) = self.start.direct() else { return false };
        // SAFETY: that much lies in the allocation, and any bytes are a valid `T`.
        unsafe { copy(buffer.as_mut_ptr().cast(), source, size_of_val(&buffer[..self.len])) };
        fence(Acquire);
        true
    }

    #[inline(always)]
    fn try_put_directly(self, values: &[T]) -> bool {
        let Some(destination) = self.start.direct() else { return false };
        // SAFETY: that much lies in the allocation, to which nobody has a reference.
        unsafe { copy(destination, values.as_ptr().cast(), size_of_val(&values[..self.len])) };
        // The put is complete, so no later one may be seen before it.
        fence(Release);
        true
    }

    /// # Safety
    /// Until `done` is done, `buffer` is left alone and the allocation stays in shared mode.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn start_get(self, buffer: &mut [T], done: &mut Event) -> Result<()> {
        check_length("get", buffer.len(), self.len)?;
        if self.try_get_directly(buffer) {
            return Ok(());
        }
        client("get")?;
        let from = self.start;
        let to = buffer.as_mut_ptr().cast();
        let bytes = size_of_val(buffer);
        // SAFETY: the slice lies in its allocation, and any bytes are a valid `T`.
        unsafe {
            from.runtime().get(to, from.owner.into(), from.address, bytes, Completion::new(done))
        }
    }

    /// # Safety
    /// Until `done` is done, `values` is unchanged and the allocation stays in shared mode.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn start_put(self, values: &[T], done: &mut Event) -> Result<()> {
        check_length("put", values.len(), self.len)?;
        if self.try_put_directly(values) {
            return Ok(());
        }
        client("put")?;
        let to = self.start;
        let from = values.as_ptr().cast();
        let bytes = size_of_val(values);
        // SAFETY: the slice lies in its allocation, to which nobody has a reference.
        unsafe { to.runtime().put(to.owner.into(), to.address, from, bytes, Completion::new(done)) }
    }
}
