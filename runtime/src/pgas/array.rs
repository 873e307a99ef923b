//! Distributed arrays.

mod layout;
mod update;

use bytemuck::{Pod, Zeroable, zeroed_vec};

pub use self::layout::Distribution;
use self::layout::Layout;
pub use self::update::Updater;
use super::agreement::{Motion, digest};
use super::atomic::Number;
use super::pointer::{GlobalPtr, GlobalSlice};
use super::shared::{Element, Shared};
use super::team::Team;
use super::transfer::Awaited;
use super::{check_index, check_length};
use crate::event::{Completion, Event};
use crate::raw::{Piece, Strided};
use crate::thread::Thread;
use crate::{Error, Rank, Result};

/// How many indices a gather or scatter sorts by owner at a time, so that they stay in cache.
const WINDOW: usize = 1 << 14;

/// How many elements local iteration copies at a time.
const CHUNK: usize = 512;

/// An array whose elements are spread over the members of a team. Any member reads and writes any
/// of them by a global index, under the rules of [`Shared`].
///
/// ```
/// use gasline::Distribution;
///
/// gasline::run(|world| {
///     let mut squares = world.array::<u64>(100, Distribution::Cyclic)?;
///     squares.for_each_local(|index, square| *square = (index * index) as u64)?;
///     assert_eq!(squares.gather(&[9, 2])?, [81, 4]);
///     assert_eq!(squares.sum()?, 328_350);
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct DistArray<T> {
    shared: Shared<T>,
    layout: Layout,
}

/// Which way a bulk copy goes.
#[derive(Clone, Copy)]
enum Direction {
    Get,
    Put,
}

impl Team {
    /// Collective: allocates an array of `len` zeroed elements in all.
    pub fn array<T: Element>(
        &self,
        len: usize,
        distribution: Distribution,
    ) -> Result<DistArray<T>> {
        self.confirm(Motion::Distribute, digest((len, distribution)))?;
        let layout = Layout::new(len, distribution, self.size());
        Ok(DistArray { shared: self.alloc(layout.local_len(self.rank()))?, layout })
    }
}

impl<T: Element> DistArray<T> {
    /// The number of elements on all members together.
    pub fn len(&self) -> usize {
        self.layout.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.layout.len == 0
    }

    /// The element at `index`.
    #[inline(always)]
    pub fn at(&self, index: usize) -> Result<GlobalPtr<'_, T>> {
        check_index("at", index, self.layout.len)?;
        let (rank, offset) = self.layout.locate(index);
        self.shared.at(rank, offset)
    }

    /// The memory under the array, with each member's elements in order.
    pub fn parts(&self) -> &Shared<T> {
        &self.shared
    }

    /// The indices of the elements that this rank owns, in order.
    pub fn local_indices(&self) -> impl ExactSizeIterator<Item = usize> + use<T> {
        self.layout.indices(self.shared.team().rank())
    }

    /// Collective: runs `kernel` on this rank's elements. See [`Shared::with_local`].
    pub fn with_local<R>(&mut self, kernel: impl FnOnce(&mut [T::Value]) -> R) -> Result<R> {
        self.shared.with_local(kernel)
    }

    /// Collective: gives `visit` each of this rank's elements, with its index.
    pub fn for_each_local(&mut self, mut visit: impl FnMut(usize, &mut T::Value)) -> Result<()> {
        let indices = self.local_indices();
        self.with_local(|mine| indices.zip(mine).for_each(|(index, value)| visit(index, value)))
    }

    /// Collective: gives the memory back. See [`Shared::free`].
    pub fn free(self) -> Result<()> {
        self.shared.free()
    }
}

impl<T: Pod> DistArray<T> {
    /// Reads an element.
    #[inline]
    pub fn get(&self, index: usize) -> Result<T> {
        self.at(index)?.get()
    }

    /// Writes an element.
    #[inline]
    pub fn put(&self, index: usize, value: T) -> Result<()> {
        self.at(index)?.put(value)
    }

    /// Copies of the elements that this rank owns, with their indices.
    pub fn iter_local(&self) -> impl Iterator<Item = (usize, T)> {
        let mine = self.shared.local();
        let chunks = (0..mine.len()).step_by(CHUNK).flat_map(move |start| {
            let chunk = mine.slice(start..mine.len().min(start + CHUNK));
            chunk.and_then(GlobalSlice::to_vec).expect("a rank can always read its own part")
        });
        self.local_indices().zip(chunks)
    }

    /// Reads the elements from `start` on into `buffer`.
    pub fn read(&self, start: usize, buffer: &mut [T]) -> Result<()> {
        // SAFETY: the buffer is writable.
        unsafe { self.copy_range("read", Direction::Get, start, buffer) }
    }

    /// Writes `values` to the elements from `start` on.
    pub fn write(&self, start: usize, values: &[T]) -> Result<()> {
        // SAFETY: a put only reads the buffer.
        unsafe {
            self.copy_range("write", Direction::Put, start, std::ptr::from_ref(values).cast_mut())
        }
    }

    /// Reads the whole array.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut all = zeroed_vec(self.len());
        self.read(0, &mut all).map(|()| all)
    }

    /// Reads the elements at `indices`, with few messages.
    pub fn gather(&self, indices: &[usize]) -> Result<Vec<T>> {
        let mut values = zeroed_vec(indices.len());
        // SAFETY: there is a writable value for each index.
        unsafe { self.copy_indexed("gather", Direction::Get, indices, values.as_mut_ptr()) }?;
        Ok(values)
    }

    /// Writes each value at its index, with few messages. An index that is given twice is a race.
    pub fn scatter(&self, indices: &[usize], values: &[T]) -> Result<()> {
        check_length("scatter", values.len(), indices.len())?;
        // SAFETY: there is a value for each index, and a put only reads it.
        unsafe { self.copy_indexed("scatter", Direction::Put, indices, values.as_ptr().cast_mut()) }
    }

    /// Collective: combines all elements, as they are once every member has made the call, by an
    /// associative and commutative operator. An empty array gives `None`.
    pub fn reduce(&self, op: impl Fn(T, T) -> T + Sync) -> Result<Option<T>> {
        /// A member's result, if it has elements.
        #[repr(C, packed)]
        #[derive(Clone, Copy, Pod, Zeroable)]
        struct Partial<T>(T, u8);

        let team = self.shared.team();
        team.barrier()?;
        let mine = self.iter_local().map(|(_, value)| value).reduce(&op);
        let mine = mine.map_or(Partial::zeroed(), |value| Partial(value, 1));
        let all = team.allreduce(mine, |left, right| match (left.1, right.1) {
            (0, _) => right,
            (_, 0) => left,
            _ => Partial(op(left.0, right.0), 1),
        })?;
        Ok((all.1 != 0).then_some(all.0))
    }

    /// # Safety
    /// `buffer` is readable, and for a get writable.
    unsafe fn copy_range(
        &self,
        call: &'static str,
        direction: Direction,
        start: usize,
        buffer: *mut [T],
    ) -> Result<()> {
        let (end, len) = (start.saturating_add(buffer.len()), self.len());
        if end > len {
            return Err(Error::BadRange { call, start, end, len });
        }
        let (mut done, element) = (Awaited::default(), size_of::<T>());
        for (first, count) in self.layout.runs(start..end) {
            let (rank, offset) = self.layout.locate(first);
            let remote = self.shared.on(rank)?.slice(offset..offset + count)?.start;
            let block = Strided {
                local: buffer.cast::<T>().wrapping_add(first - start).cast(),
                local_strides: &[(element * self.layout.stride()) as isize],
                address: remote.address,
                remote_strides: &[element as isize],
                element,
                counts: &[count],
            };
            let (runtime, at) = (remote.runtime(), remote.owner.into());
            let completion = Completion::new(&mut done.0);
            // SAFETY: the run lies in the buffer and in the part, and `done` waits when dropped.
            unsafe {
                match direction {
                    Direction::Get => runtime.get_strided(at, &block, completion),
                    Direction::Put => runtime.put_strided(at, &block, None, completion),
                }
            }?;
        }
        Ok(())
    }

    /// # Safety
    /// `values` has an element for each index, readable and for a get writable.
    #[inline(always)]
    unsafe fn copy_indexed(
        &self,
        call: &'static str,
        direction: Direction,
        indices: &[usize],
        values: *mut T,
    ) -> Result<()> {
        Thread::client(call)?;
        check_index(call, indices.iter().copied().max().unwrap_or(0), self.len().max(1))?;
        let mut done = Awaited::default();
        // For each member that is not mapped here, pairs of a local and a remote address.
        let mut far = vec![Vec::new(); self.shared.team().size() as usize];
        for (window, first) in indices.chunks(WINDOW).zip((0..).step_by(WINDOW)) {
            for (index, position) in window.iter().zip(first..) {
                let (remote, local) = (self.at(*index)?, values.wrapping_add(position).cast());
                let Some(mapped) = remote.direct() else {
                    far[remote.rank() as usize].push([local as usize, remote.address]);
                    continue;
                };
                // SAFETY: each side is one element.
                unsafe {
                    match direction {
                        Direction::Get => gasline_pshm::copy(local, mapped, size_of::<T>()),
                        Direction::Put => gasline_pshm::copy(mapped, local, size_of::<T>()),
                    }
                }
            }
            for (pairs, rank) in far.iter_mut().zip(0..).filter(|(pairs, _)| !pairs.is_empty()) {
                // SAFETY: as above, and `done` waits when dropped.
                unsafe { self.copy_pairs(direction, rank, pairs, &mut done.0) }?;
                pairs.clear();
            }
        }
        Ok(())
    }

    /// # Safety
    /// Each pair is the address of a local element and of one of `rank`, valid until `done` is done.
    unsafe fn copy_pairs(
        &self,
        direction: Direction,
        rank: Rank,
        pairs: &[[usize; 2]],
        done: &mut Event,
    ) -> Result<()> {
        let part = self.shared.on(rank)?.start;
        let side = |side: usize| {
            pairs.iter().map(move |at| Piece { address: at[side], len: size_of::<T>() })
        };
        let (runtime, at, done) = (part.runtime(), part.owner.into(), Completion::new(done));
        // SAFETY: the caller's promise.
        unsafe {
            match direction {
                Direction::Get => runtime.get_vector(side(0), at, side(1), done),
                Direction::Put => runtime.put_vector(at, side(1), side(0), None, done),
            }
        }
    }
}

impl<T: Number> DistArray<T> {
    /// Collective: the sum of all elements. Integers wrap.
    pub fn sum(&self) -> Result<T> {
        Ok(self.reduce(T::plus)?.unwrap_or(T::zeroed()))
    }

    /// Collective: the least element.
    pub fn min(&self) -> Result<Option<T>> {
        self.reduce(|left, right| if right < left { right } else { left })
    }

    /// Collective: the greatest element.
    pub fn max(&self) -> Result<Option<T>> {
        self.reduce(|left, right| if right > left { right } else { left })
    }
}
