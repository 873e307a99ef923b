//! The vectors that blocking collectives fill. They are not zeroed first.

use bytemuck::Pod;

use crate::layout::Piece;

/// A vector of this size is likely to be new memory, whose page faults would cost several times as
/// much as the collective. All of it is about to be written, so huge pages waste nothing.
const HUGE_PAGES_FROM: usize = 4 << 20;

const HUGE_PAGE: usize = 2 << 20;

/// Empties `vector`, and returns where it has room for `len` elements.
#[doc(hidden)]
pub fn make_room<T: Pod>(vector: &mut Vec<T>, len: usize) -> Piece {
    vector.clear();
    let is_new = vector.capacity() < len;
    if is_new {
        // To grow it would copy what it held.
        let capacity = len.max(vector.capacity() + vector.capacity() / 2);
        *vector = Vec::new();
        vector.reserve_exact(capacity);
    }
    let room = Piece { address: vector.as_mut_ptr() as usize, len: len * size_of::<T>() };
    if is_new && room.len >= HUGE_PAGES_FROM {
        let start = room.address.next_multiple_of(HUGE_PAGE);
        let len = (room.address + room.len - start) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range is in the vector, and this advice changes no contents.
        unsafe { libc::madvise(start as *mut _, len, libc::MADV_HUGEPAGE) };
    }
    room
}

/// Collectives trust the room that a landing makes.
pub trait Sealed {}

impl<T> Sealed for Vec<Vec<T>> {}
impl<T> Sealed for Joined<'_, T> {}
impl Sealed for Unbounded {}

/// Where a block of `T`s from each member is to go.
#[doc(hidden)]
pub trait Landing<T>: Sealed {
    /// Whether the blocks follow each other in memory.
    fn is_joined(&self) -> bool;

    /// Returns the room for blocks with these numbers of elements.
    fn make_room(&mut self, lengths: &[usize]) -> Vec<Piece>;

    /// # Safety
    /// All the room that was made for these `lengths` has been written.
    unsafe fn set_filled(&mut self, lengths: Vec<usize>);
}

impl<T: Pod> Landing<T> for Vec<Vec<T>> {
    fn is_joined(&self) -> bool {
        false
    }

    fn make_room(&mut self, lengths: &[usize]) -> Vec<Piece> {
        self.resize(lengths.len(), Vec::new());
        self.iter_mut().zip(lengths).map(|(block, len)| make_room(block, *len)).collect()
    }

    unsafe fn set_filled(&mut self, lengths: Vec<usize>) {
        for (block, len) in self.iter_mut().zip(lengths) {
            // SAFETY: the caller's promise, and any bytes make a `T`.
            unsafe { block.set_len(len) };
        }
    }
}

/// The blocks end to end, and the number of elements in each.
#[doc(hidden)]
pub struct Joined<'a, T> {
    all: &'a mut Vec<T>,
    pub lengths: Vec<usize>,
}

impl<'a, T> Joined<'a, T> {
    pub fn new(all: &'a mut Vec<T>) -> Self {
        Self { all, lengths: Vec::new() }
    }
}

impl<T: Pod> Landing<T> for Joined<'_, T> {
    fn is_joined(&self) -> bool {
        true
    }

    fn make_room(&mut self, lengths: &[usize]) -> Vec<Piece> {
        let total = lengths.iter().try_fold(0, |total: usize, len| total.checked_add(*len));
        let mut address = make_room(self.all, total.expect("capacity overflow")).address;
        let piece = |len: &usize| {
            let piece = Piece { address, len: len * size_of::<T>() };
            address += piece.len;
            piece
        };
        lengths.iter().map(piece).collect()
    }

    unsafe fn set_filled(&mut self, lengths: Vec<usize>) {
        // SAFETY: the caller's promise, and any bytes make a `T`.
        unsafe { self.all.set_len(lengths.iter().sum()) };
        self.lengths = lengths;
    }
}

/// A buffer of a C program's, whose size only that program knows.
#[doc(hidden)]
pub struct Unbounded(usize);

impl Unbounded {
    /// # Safety
    /// There is room at `start` for all the blocks, end to end.
    pub unsafe fn new(start: *mut u8) -> Self {
        Self(start as usize)
    }
}

impl Landing<u8> for Unbounded {
    fn is_joined(&self) -> bool {
        true
    }

    fn make_room(&mut self, lengths: &[usize]) -> Vec<Piece> {
        let next = |address: &mut usize, &len| {
            Some(Piece { address: std::mem::replace(address, *address + len), len })
        };
        lengths.iter().scan(self.0, next).collect()
    }

    unsafe fn set_filled(&mut self, _: Vec<usize>) {}
}
