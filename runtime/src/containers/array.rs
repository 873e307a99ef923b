//! Distributed arrays.

mod bulk;
mod fold;
mod layout;
mod read_only;
mod update;

use bytemuck::{Pod, Zeroable, zeroed_vec};
use gasline_core::extension::Direction;

pub use self::layout::Distribution;
use self::layout::Layout;
pub use self::read_only::ReadOnly;
pub use self::update::Updater;
use crate::checks::{check_index, check_length};
use crate::collectives::agreement::{Motion, digest};
use crate::job::team::Team;
use crate::memory::atomic::Number;
use crate::memory::pointer::GlobalPtr;
use crate::memory::proxy::Proxy;
use crate::memory::shared::{Element, Shared};
use crate::{Rank, Result};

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
///
/// A collective on it first completes its transfers, and applies the updates that its
/// [`Updater`]s have accepted.
///
/// # Errors
/// An index or a range outside it is refused, and nothing is written.
#[derive(Debug)]
pub struct DistArray<T> {
    shared: Shared<T>,
    layout: Layout,
}

impl Team {
    /// Collective: allocates an array of `len` zeroed elements in all.
    #[track_caller]
    pub fn array<T: Element>(
        &self,
        len: usize,
        distribution: Distribution,
    ) -> Result<DistArray<T>> {
        let _turn = self.turn("array")?;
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
    #[track_caller]
    pub fn at(&self, index: usize) -> Result<GlobalPtr<'_, T>> {
        check_index("at", index, self.layout.len)?;
        let (rank, offset) = self.layout.locate(index);
        self.shared.at(rank, offset)
    }

    /// The member that owns the element at `index`.
    #[inline]
    #[track_caller]
    pub fn owner(&self, index: usize) -> Result<Rank> {
        check_index("owner", index, self.layout.len)?;
        Ok(self.layout.locate(index).0)
    }

    /// The memory under the array, with each member's elements in order.
    pub fn parts(&self) -> &Shared<T> {
        &self.shared
    }

    /// A handle that a task or a handler can own.
    pub fn proxy(&self) -> Proxy<Self> {
        Proxy::new(self.alias(), &self.shared.allocation)
    }

    fn alias(&self) -> Self {
        Self { shared: self.shared.alias(), layout: self.layout }
    }

    /// The indices of the elements that this rank owns, in order.
    pub fn local_indices(&self) -> impl ExactSizeIterator<Item = usize> + use<T> {
        self.layout.indices(self.shared.team().rank())
    }

    /// Collective: runs `kernel` on this rank's elements. See [`Shared::with_local`].
    #[track_caller]
    pub fn with_local<R>(&mut self, kernel: impl FnOnce(&mut [T::Value]) -> R) -> Result<R> {
        self.shared.with_local(kernel)
    }

    /// Collective: gives `visit` each of this rank's elements, with its index.
    #[track_caller]
    pub fn for_each_local(&mut self, mut visit: impl FnMut(usize, &mut T::Value)) -> Result<()> {
        let indices = self.local_indices();
        self.shared.with_local_as("for_each_local", |mine| {
            indices.zip(mine).for_each(|(index, value)| visit(index, value))
        })
    }

    /// Collective: gives the memory back. See [`Shared::free`].
    #[track_caller]
    pub fn free(self) -> Result<()> {
        self.shared.free()
    }
}

impl<T: Pod> DistArray<T> {
    /// Reads an element.
    #[inline]
    #[track_caller]
    pub fn get(&self, index: usize) -> Result<T> {
        self.at(index)?.get()
    }

    /// Writes an element.
    #[inline]
    #[track_caller]
    pub fn put(&self, index: usize, value: T) -> Result<()> {
        self.at(index)?.put(value)
    }

    /// Copies of the elements that this rank owns, with their indices.
    pub fn iter_local(&self) -> impl Iterator<Item = (usize, T)> {
        let mut indices = self.layout.indices(self.shared.team().rank());
        fold::Elements::new(self.shared.local()).map(move |value| (indices.step(), value))
    }

    /// Reads the elements from `start` on into `buffer`.
    #[track_caller]
    pub fn read(&self, start: usize, buffer: &mut [T]) -> Result<()> {
        // SAFETY: the buffer is writable.
        unsafe { self.copy_range("read", Direction::Get, start, buffer) }
    }

    /// Writes `values` to the elements from `start` on.
    #[track_caller]
    pub fn write(&self, start: usize, values: &[T]) -> Result<()> {
        // SAFETY: a put only reads the buffer.
        unsafe {
            self.copy_range("write", Direction::Put, start, std::ptr::from_ref(values).cast_mut())
        }
    }

    /// Reads the whole array.
    #[track_caller]
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut all = zeroed_vec(self.len());
        self.read(0, &mut all).map(|()| all)
    }

    /// Reads the elements at `indices`, with few messages.
    #[track_caller]
    pub fn gather(&self, indices: &[usize]) -> Result<Vec<T>> {
        let mut values = Vec::with_capacity(indices.len());
        // SAFETY: there is room for a value for each index, and a get that succeeds writes them all.
        unsafe {
            self.copy_indexed("gather", Direction::Get, indices, values.as_mut_ptr())?;
            values.set_len(indices.len());
        }
        Ok(values)
    }

    /// Writes each value at its index, with few messages. An index that is given twice is a race.
    #[track_caller]
    pub fn scatter(&self, indices: &[usize], values: &[T]) -> Result<()> {
        check_length("scatter", values.len(), indices.len())?;
        // SAFETY: there is a value for each index, and a put only reads it.
        unsafe { self.copy_indexed("scatter", Direction::Put, indices, values.as_ptr().cast_mut()) }
    }

    /// Collective: combines all elements, as they are once every member has made the call and its
    /// updates are done, by an associative and commutative operator. An empty array gives `None`.
    #[track_caller]
    pub fn reduce(&self, op: impl Fn(T, T) -> T + Sync) -> Result<Option<T>> {
        self.reduce_as("reduce", op)
    }

    #[track_caller]
    fn reduce_as(&self, call: &'static str, op: impl Fn(T, T) -> T + Sync) -> Result<Option<T>> {
        /// A member's result, if it has elements.
        #[repr(C, packed)]
        #[derive(Clone, Copy, Pod, Zeroable)]
        struct Partial<T>(T, u8);

        let team = self.shared.team();
        let _turn = team.turn(call)?;
        self.shared.allocation.complete_changes()?;
        team.barrier()?;
        let mine = fold::fold(self.shared.local(), &op)?;
        let mine = mine.map_or(Partial::zeroed(), |value| Partial(value, 1));
        let all = team.allreduce(mine, |left, right| match (left.1, right.1) {
            (0, _) => right,
            (_, 0) => left,
            _ => Partial(op(left.0, right.0), 1),
        })?;
        Ok((all.1 != 0).then_some(all.0))
    }
}

impl<T: Number> DistArray<T> {
    /// Collective: the sum of all elements. Integers wrap.
    #[track_caller]
    pub fn sum(&self) -> Result<T> {
        Ok(self.reduce_as("sum", T::plus)?.unwrap_or(T::zeroed()))
    }

    /// Collective: the least element, or NaN if any is.
    #[track_caller]
    pub fn min(&self) -> Result<Option<T>> {
        self.reduce_as("min", T::lesser)
    }

    /// Collective: the greatest element, or NaN if any is.
    #[track_caller]
    pub fn max(&self) -> Result<Option<T>> {
        self.reduce_as("max", T::greater)
    }
}
