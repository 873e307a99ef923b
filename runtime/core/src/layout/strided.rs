//! Strided transfers: elements that are evenly spaced in each of any number of dimensions.

use gasline_pshm::for_length;
use smallvec::SmallVec;

use super::{Direction, MAX_PACKED_ELEMENT, Piece, Run};
use crate::{Error, Result};

/// A block of elements in any number of dimensions. Strides are in bytes, of any sign and order.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let segment = runtime.attach(4096)?;
/// // The first column of a matrix of four rows, each of 64 bytes.
/// let mut column = [1u64; 4];
/// let block = Strided {
///     local: column.as_mut_ptr().cast(),
///     local_strides: &[8],
///     address: segment.base,
///     remote_strides: &[64],
///     element: 8,
///     counts: &[4],
/// };
/// let mut done = Event::new();
/// // SAFETY: `column` has the four elements, and outlasts the wait.
/// unsafe { runtime.get_strided(runtime.rank().into(), &block, Completion::new(&mut done)) }?;
/// runtime.wait(&done)?;
/// assert_eq!(column, [0; 4]);
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// A transfer gives [`OutsideSegment`](crate::Error::OutsideSegment) or
/// [`Invalid`](crate::Error::Invalid) if an element is outside the segment, and
/// [`Invalid`](crate::Error::Invalid) unless each side has a stride for each count.
#[derive(Debug, Clone, Copy)]
pub struct Strided<'a> {
    /// The first element here.
    pub local: *mut u8,
    /// For each dimension, the distance between elements here.
    pub local_strides: &'a [isize],
    /// The first element in the remote segment.
    pub address: usize,
    /// For each dimension, the distance between elements there.
    pub remote_strides: &'a [isize],
    /// The size of an element in bytes.
    pub element: usize,
    /// For each dimension, the number of elements.
    pub counts: &'a [usize],
}

/// A count of elements, and their strides on each side.
#[derive(Clone, Copy)]
pub(crate) struct Dimension {
    pub count: usize,
    pub local: isize,
    pub remote: isize,
    /// How far a [`Position`] has got along it.
    index: usize,
}

impl Dimension {
    #[inline]
    pub fn new(count: usize, local: isize, remote: isize) -> Self {
        Self { count, local, remote, index: 0 }
    }

    /// Whether `next` only carries on this one's spacing, on both sides.
    fn is_continued_by(&self, next: &Self) -> bool {
        let past_end = |stride: isize| stride.checked_mul(self.count as isize);
        past_end(self.remote) == Some(next.remote) && past_end(self.local) == Some(next.local)
    }
}

/// The two sides of one element.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub local: *mut u8,
    /// From the start of the extent.
    pub offset: usize,
}

impl Position {
    #[inline]
    pub fn moved(self, along: &Dimension, steps: isize) -> Self {
        Self {
            local: self.local.wrapping_offset(along.local.wrapping_mul(steps)),
            offset: self.offset.wrapping_add_signed(along.remote.wrapping_mul(steps)),
        }
    }

    /// The next position in `dimensions`, which count like the wheels of an odometer.
    #[inline]
    pub fn next(mut self, dimensions: &mut [Dimension]) -> Option<Self> {
        for dimension in dimensions {
            dimension.index += 1;
            if dimension.index < dimension.count {
                return Some(self.moved(dimension, 1));
            }
            dimension.index = 0;
            self = self.moved(dimension, 1 - dimension.count as isize);
        }
        None
    }
}

/// A [`Strided`] in its simplest form, with the largest elements and the fewest dimensions.
#[derive(Clone)]
pub(crate) struct Block {
    /// The local side of the element at the start of the extent.
    pub local: *mut u8,
    /// The least range that holds the remote elements. It is empty if there are none.
    pub extent: Piece,
    pub element: usize,
    /// The bytes in all the elements.
    pub len: usize,
    /// In the order of their remote strides, none of which is negative.
    pub dimensions: SmallVec<[Dimension; 6]>,
}

impl Block {
    /// A block of no elements, to be [`set`](Self::set) where it lies. To move one costs about as
    /// much as a small transfer.
    #[inline]
    pub fn new() -> Self {
        let dimensions = SmallVec::new();
        Self { local: std::ptr::null_mut(), extent: Piece::EMPTY, element: 0, len: 0, dimensions }
    }

    #[inline]
    pub fn set(&mut self, call: &str, strided: &Strided<'_>) -> Result<()> {
        let levels = strided.counts.len();
        let is_whole =
            strided.local_strides.len() == levels && strided.remote_strides.len() == levels;
        if is_whole && self.try_set(strided).is_some() {
            return Ok(());
        }
        self.extent = Piece::EMPTY;
        refuse_unless_empty(call, strided, is_whole)
    }

    /// Fails if the block is empty, or too large for any memory.
    #[inline(always)]
    pub fn try_set(&mut self, strided: &Strided<'_>) -> Option<()> {
        let strides = strided.local_strides.iter().zip(strided.remote_strides);
        let dimension = |(&count, (&local, &remote))| Dimension::new(count, local, remote);
        let first = Piece { address: strided.address, len: strided.element };
        self.try_set_from(strided.local, first, strided.counts.iter().zip(strides).map(dimension))
    }

    /// The same, from the two sides of the first element.
    #[inline(always)]
    pub fn try_set_from(
        &mut self,
        local: *mut u8,
        remote: Piece,
        dimensions: impl Iterator<Item = Dimension>,
    ) -> Option<()> {
        self.local = local;
        self.extent = remote;
        self.element = remote.len;
        let mut total = isize::try_from(remote.len).ok().filter(|len| *len > 0)?;
        for mut dimension in dimensions {
            let Dimension { count, local, remote, .. } = dimension;
            let last = isize::try_from(count.checked_sub(1)?).ok()?;
            let reach = remote.checked_mul(last)?;
            total = total.checked_mul(last.checked_add(1)?)?;
            self.extent.len = self.extent.len.checked_add(reach.unsigned_abs())?;
            if reach < 0 {
                // The same elements, from the other end.
                self.extent.address = self.extent.address.checked_add_signed(reach)?;
                self.local = self.local.wrapping_offset(local.wrapping_mul(last));
                dimension.local = local.wrapping_neg();
                dimension.remote = remote.checked_neg()?;
            }
            if count > 1 {
                self.push(dimension);
            }
        }
        self.len = total as usize;
        if !self.dimensions.is_sorted_by_key(|dimension| dimension.remote) {
            self.sort();
        }
        Some(())
    }

    /// Adds an outermost dimension, or joins it to what it continues.
    #[inline(always)]
    fn push(&mut self, next: Dimension) {
        match self.dimensions.last_mut() {
            None if next.remote == self.element as isize && next.local == next.remote => {
                self.element *= next.count;
            }
            Some(last) if last.is_continued_by(&next) => last.count *= next.count,
            _ => self.dimensions.push(next),
        }
    }

    #[inline(never)]
    fn sort(&mut self) {
        let mut dimensions = std::mem::take(&mut self.dimensions);
        dimensions.sort_unstable_by_key(|dimension| dimension.remote);
        dimensions.iter().for_each(|dimension| self.push(*dimension));
    }

    /// Makes the transfer, with an extent that is mapped at `start`.
    ///
    /// # Safety
    /// Both sides are valid.
    #[inline]
    pub unsafe fn copy(&mut self, direction: Direction, start: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match direction {
                _ if self.dimensions.is_empty() => direction.copy(self.local, start, self.element),
                Direction::Put => self.copy_rows::<true>(start),
                Direction::Get => self.copy_rows::<false>(start),
            }
        }
    }

    #[inline(never)]
    unsafe fn copy_rows<const IS_PUT: bool>(&mut self, start: *mut u8) {
        let direction = if IS_PUT { Direction::Put } else { Direction::Get };
        let [inner, outer @ ..] = &mut self.dimensions[..] else { return };
        let inner = Dimension::new(inner.count, inner.local, inner.remote);
        let len = self.element;
        // With an offset that starts at the mapping's address, a position has both addresses.
        let mut next = Some(Position { local: self.local, offset: start as usize });
        for_length!(len => while let Some(row) = next {
            for index in 0..inner.count {
                let Position { local, offset } = row.moved(&inner, index as isize);
                // SAFETY: the caller's promise.
                unsafe { direction.copy(local, offset as *mut u8, len) };
            }
            next = row.next(outer);
        });
    }

    /// Its runs, with offsets from the start of the extent.
    pub fn runs(self) -> impl Iterator<Item = Run> {
        let Self { local, element, dimensions: mut outer, .. } = self;
        let has_rows = !outer.is_empty() && element <= MAX_PACKED_ELEMENT;
        let inner = if has_rows { outer.remove(0) } else { Dimension::new(1, 0, 0) };
        let first = Position { local, offset: 0 };
        std::iter::successors(Some(first), move |row| row.next(&mut outer)).map(move |row| Run {
            local_stride: inner.local,
            remote_stride: inner.remote,
            count: inner.count,
            ..Run::contiguous(row.local, row.offset, element)
        })
    }
}

#[cold]
fn refuse_unless_empty(call: &str, strided: &Strided<'_>, is_whole: bool) -> Result<()> {
    if !is_whole {
        return Err(Error::invalid(format!("{call}: give one stride a side for each count")));
    }
    if strided.element == 0 || strided.counts.contains(&0) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{call}: counts {:?} with strides {:?} from address {:#x} reach outside any segment",
        strided.counts, strided.remote_strides, strided.address
    )))
}
