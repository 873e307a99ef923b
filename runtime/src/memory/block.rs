//! Copies from shared memory to shared memory, on the host or on a device.

use std::marker::PhantomData;

use bytemuck::Pod;
use gasline_core::extension::Locate;
use gasline_core::extension::profile::{self, Kind};
use gasline_pshm::{Spaced, copy_strided};

use crate::checks::check_length;
use crate::job::activity::{client, is_client, is_open};
use crate::memory::atomic::Atomic;
use crate::memory::pointer::{GlobalPtr, GlobalSlice};
use crate::memory::transfer::Scope;
use crate::raw::{AtomicOp, Completion, Event, Location, Runtime, Signal, Strided};
use crate::{Error, Result};

/// One end of a copy: a [`GlobalSlice`] or a [`DeviceSlice`](crate::DeviceSlice), or evenly spaced
/// runs of one. The two ends have as many elements, and at least one is on this rank.
///
/// ```
/// use gasline::Block;
///
/// gasline::run(|world| {
///     let (grid, column) = (world.alloc::<u8>(6)?, world.alloc::<u8>(2)?);
///     grid.local().put(&[1, 2, 3, 4, 5, 6])?;
///     let last_of_each_row = Block::from(grid.local().slice(2..)?).runs(1, 3)?;
///     Block::from(column.local()).copy_from(last_of_each_row)?;
///     assert_eq!(column.local().to_vec()?, [3, 6]);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// A copy is refused if its ends differ in length or in the width of their runs, or if neither is on
/// this rank. A handler may copy only within its own rank's host memory.
#[derive(Debug, Clone, Copy)]
pub struct Block<'a, T> {
    runtime: &'static Runtime,
    at: Location,
    address: usize,
    /// Without the gaps.
    len: usize,
    /// The width and stride of its runs, in elements.
    runs: Option<(usize, usize)>,
    borrow: PhantomData<&'a T>,
}

impl<'a, T: Pod> From<GlobalSlice<'a, T>> for Block<'a, T> {
    fn from(slice: GlobalSlice<'a, T>) -> Self {
        let (rank, address) = slice.start.to_raw();
        Self::new(slice.start.runtime(), (rank.into(), address), slice.len())
    }
}

impl<'a, T: Pod> Block<'a, T> {
    pub(crate) fn new(
        runtime: &'static Runtime,
        (at, address): (Location, usize),
        len: usize,
    ) -> Self {
        Self { runtime, at, address, len, runs: None, borrow: PhantomData }
    }

    /// The first `width` elements of every `stride`, for as many whole runs as there are.
    #[track_caller]
    pub fn runs(self, width: usize, stride: usize) -> Result<Self> {
        if width == 0 || stride < width || self.runs.is_some() {
            return Err(Error::invalid(format!(
                "runs: cannot take {width} elements of every {stride}; take from 1 to all of \
                 them, from a block with no gaps"
            )))
            .here();
        }
        let count = self.len.checked_sub(width).map_or(0, |rest| rest / stride + 1);
        Ok(Self { len: count * width, runs: Some((width, stride.min(self.len))), ..self })
    }

    /// Copies `source` to it, and returns when the data is there.
    #[track_caller]
    pub fn copy_from(self, source: impl Into<Self>) -> Result<()> {
        let _call = profile::call("copy_from", Kind::Transfer);
        crate::scope(|scope| scope.copy(self, source)).here()
    }

    /// The distance in bytes between runs of `width` elements.
    fn stride(self, width: usize) -> Result<[isize; 1]> {
        match self.runs.unwrap_or((width, width)) {
            (own, stride) if own == width => Ok([(stride * size_of::<T>()) as isize]),
            (own, _) => Err(Error::invalid(format!(
                "copy: one end has runs of {width} elements and the other of {own}; make them equal"
            ))),
        }
    }

    fn is_local(self) -> bool {
        self.at.rank == self.runtime.rank()
    }

    /// # Safety
    /// Both ends stay borrowed until `done` is done.
    unsafe fn start_copy(self, source: Self, done: &mut Event) -> Result<()> {
        check_length("copy", source.len, self.len)?;
        let (local, remote) = if source.is_local() { (source, self) } else { (self, source) };
        if !local.is_local() {
            return Err(Error::invalid(format!(
                "copy: it goes from rank {} of the job to rank {}; make it on one of them",
                source.at.rank, self.at.rank
            )));
        }
        let width = self.runs.or(source.runs).map_or(self.len, |(width, _)| width);
        if self.len == 0 {
            return Ok(());
        }
        let is_own = |end: Self| end.at == self.runtime.rank().into();
        if is_own(self) && is_own(source) && !(is_client() && is_open()) {
            let to = Spaced { start: self.address as _, stride: self.stride(width)?[0] };
            let from = Spaced { start: source.address as _, stride: source.stride(width)?[0] };
            // SAFETY: both ends lie in host allocations of this rank, to which nobody has a reference.
            unsafe { copy_strided(to, from, width * size_of::<T>(), self.len / width) };
            return Ok(());
        }
        client("copy")?;
        let block = Strided {
            local: local.address as *mut u8,
            local_strides: &local.stride(width)?,
            address: remote.address,
            remote_strides: &remote.stride(width)?,
            element: width * size_of::<T>(),
            counts: &[self.len / width],
        };
        // SAFETY: both ends lie in their allocations, to which nobody has a reference.
        unsafe {
            if source.is_local() {
                self.runtime.put_strided(remote.at, &block, None, Completion::new(done))
            } else {
                self.runtime.get_strided(remote.at, &block, Completion::new(done))
            }
        }
    }
}

impl<'env> Scope<'env> {
    /// Starts to copy one [`Block`] to another.
    #[track_caller]
    pub fn copy<T: Pod>(
        &mut self,
        to: impl Into<Block<'env, T>>,
        from: impl Into<Block<'env, T>>,
    ) -> Result<()> {
        let _call = profile::call("copy", Kind::Transfer);
        // SAFETY: both are borrowed until the scope has waited.
        unsafe { to.into().start_copy(from.into(), &mut self.done.0) }.here()
    }

    /// Starts to copy a slice of this rank's to one of any rank's. Once the data is there, `amount`
    /// is added to `signal`, a cell on the same rank as `to`.
    #[track_caller]
    pub fn copy_signal<T: Pod>(
        &mut self,
        to: impl Into<Block<'env, T>>,
        from: impl Into<Block<'env, T>>,
        signal: GlobalPtr<'env, Atomic<u64>>,
        amount: u64,
    ) -> Result<()> {
        let (to, from): (Block<T>, Block<T>) = (to.into(), from.into());
        check_length("copy with signal", from.len, to.len)?;
        if !from.is_local() || signal.owner != to.at.rank || to.runs.or(from.runs).is_some() {
            return Err(Error::invalid(
                "copy with signal: give a slice of this rank's, and a slice and a cell of one \
                 rank's, with no gaps",
            ));
        }
        client("copy with signal")?;
        let signal = Signal { address: signal.address, op: AtomicOp::Add, value: amount };
        let source = (from.address as *const u8, from.len * size_of::<T>());
        let done = Completion::new(&mut self.done.0);
        // SAFETY: all three are borrowed until the scope has waited.
        unsafe { to.runtime.put_signal(to.at, to.address, source, signal, done) }
    }
}
