//! Going through a rank's own elements as fast as through a slice, although others may write them.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use crate::Result;
use crate::memory::pointer::GlobalSlice;

/// How many bytes are read at a time, into registers, where the compiler may assume that nothing races.
const LINE: usize = 64;

/// Copies of the elements of a slice of this rank's.
pub struct Elements<'a, T> {
    /// Its address in this process.
    start: usize,
    left: Range<usize>,
    borrow: PhantomData<&'a [T]>,
}

impl<'a, T: Pod> Elements<'a, T> {
    #[inline]
    pub fn new(mine: GlobalSlice<'a, T>) -> Self {
        assert!(mine.start.is_this_ranks());
        fence(Acquire);
        Self { start: mine.start.address, left: 0..mine.len(), borrow: PhantomData }
    }

    /// Takes the next `COUNT` lines of elements, if they divide a line and there are so many.
    #[inline]
    fn next_lines<const COUNT: usize>(&mut self) -> Option<[[u8; LINE]; COUNT]> {
        let count = COUNT * LINE / size_of::<T>();
        if !LINE.is_multiple_of(size_of::<T>()) || self.left.len() < count {
            return None;
        }
        let first = (self.start + self.left.start * size_of::<T>()) as *const u8;
        self.left.start += count;
        // SAFETY: each line is among the elements, which are borrowed.
        Some(std::array::from_fn(|line| unsafe { load(first.add(line * LINE)) }))
    }
}

impl<T: Pod> Iterator for Elements<'_, T> {
    type Item = T;

    #[inline]
    fn next(&mut self) -> Option<T> {
        let offset = self.left.next()?;
        let mut value = T::zeroed();
        // SAFETY: the element is in the slice, which is borrowed, and any bytes are a valid `T`.
        unsafe {
            let source = (self.start as *const T).add(offset);
            gasline_pshm::copy((&raw mut value).cast(), source.cast(), size_of::<T>());
        }
        Some(value)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.left.size_hint()
    }

    #[inline]
    fn fold<B, F: FnMut(B, T) -> B>(mut self, mut total: B, mut op: F) -> B {
        // A loop over one line would be unrolled, and then not vectorised.
        while let Some(lines) = self.next_lines::<16>() {
            for bytes in lines.as_flattened().chunks_exact(size_of::<T>()) {
                total = op(total, pod_read_unaligned(bytes));
            }
        }
        for element in self.by_ref() {
            total = op(total, element);
        }
        total
    }
}

#[inline]
fn lane<T: Pod>(line: &[u8; LINE], at: usize) -> T {
    pod_read_unaligned(&line[at * size_of::<T>()..][..size_of::<T>()])
}

/// `op` is associative and commutative, so whole lines are combined lane by lane.
#[inline]
pub fn fold<T: Pod>(mine: GlobalSlice<'_, T>, op: impl Fn(T, T) -> T) -> Result<Option<T>> {
    let size = size_of::<T>();
    let mut elements = Elements::new(mine);
    let of_lines = elements.next_lines().and_then(|[mut totals]| {
        while let Some([line]) = elements.next_lines() {
            for at in 0..LINE / size {
                let total = op(lane(&totals, at), lane(&line, at));
                totals[at * size..][..size].copy_from_slice(bytes_of(&total));
            }
        }
        (0..LINE / size).map(|at| lane(&totals, at)).reduce(&op)
    });
    Ok(of_lines.into_iter().chain(elements).reduce(op))
}

/// Like [`gasline_pshm::copy`], it tolerates races.
///
/// # Safety
/// `source` is readable for a line.
#[inline]
unsafe fn load(source: *const u8) -> [u8; LINE] {
    #[cfg(target_arch = "x86_64")]
    {
        let mut quarters: [std::arch::x86_64::__m128i; 4] = bytemuck::Zeroable::zeroed();
        // SAFETY: the caller's promise, and `movups` takes any alignment.
        unsafe {
            std::arch::asm!(
                "movups {0}, [{source}]",
                "movups {1}, [{source} + 16]",
                "movups {2}, [{source} + 32]",
                "movups {3}, [{source} + 48]",
                out(xmm_reg) quarters[0],
                out(xmm_reg) quarters[1],
                out(xmm_reg) quarters[2],
                out(xmm_reg) quarters[3],
                source = in(reg) source,
                options(nostack, preserves_flags, readonly),
            );
        }
        bytemuck::cast(quarters)
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        let mut line = [0; LINE];
        // SAFETY: the caller's promise.
        unsafe { gasline_pshm::copy(line.as_mut_ptr(), source, LINE) };
        line
    }
}
