//! Copying memory that another rank may be using.
//!
//! A compiler assumes that nothing races with the copies that it can see. So a short copy is made in
//! assembly, and a longer one by a call of the C library that the compiler cannot recognise.

use std::sync::LazyLock;
use std::time::Instant;

/// The most that the C library is sure to copy by vector instructions.
const PIECE: usize = 2048;

/// Past a core's own cache, the C library goes back to vector instructions.
const MOST_IN_PIECES: usize = 1 << 20;

const PAGE: usize = 4096;

/// Copies `len` bytes as if each were a relaxed atomic: a race mixes values and does no other harm.
/// The ranges may overlap. A copy of 1, 2, 4 or 8 bytes is one load and one store.
///
/// # Safety
/// `source` is readable and `destination` writable for `len` bytes.
#[inline(always)]
pub unsafe fn copy(destination: *mut u8, source: *const u8, len: usize) {
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if short::try_copy(destination, source, len) {
            return;
        }
        if len > PIECE {
            copy_long(destination, source, len);
        } else if len > 0 {
            memmove(destination, source, len);
        }
    }
}

/// Copies that cost less than a call would. Each function has the contract of [`copy`].
#[cfg(target_arch = "x86_64")]
mod short {
    use std::arch::asm;
    use std::arch::x86_64::__m128i;

    /// `N` bytes in a register, which are loaded and stored at any alignment.
    trait Word<const N: usize>: Copy {
        unsafe fn load(from: *const u8) -> Self;
        unsafe fn store(self, to: *mut u8);
    }

    macro_rules! word {
        ($size:literal, $type:ty, $class:ident, $load:literal, $store:literal) => {
            impl Word<$size> for $type {
                #[inline(always)]
                unsafe fn load(from: *const u8) -> Self {
                    let word;
                    // SAFETY: the caller vouches for the bytes.
                    unsafe {
                        asm!($load, out($class) word, in(reg) from, options(nostack, preserves_flags, readonly))
                    };
                    word
                }

                #[inline(always)]
                unsafe fn store(self, to: *mut u8) {
                    // SAFETY: the caller vouches for the bytes.
                    unsafe { asm!($store, in($class) self, in(reg) to, options(nostack, preserves_flags)) };
                }
            }
        };
    }
    word!(1, u64, reg, "movzx {0:e}, byte ptr [{1}]", "mov [{1}], {0:l}");
    word!(2, u64, reg, "movzx {0:e}, word ptr [{1}]", "mov [{1}], {0:x}");
    word!(4, u64, reg, "mov {0:e}, [{1}]", "mov [{1}], {0:e}");
    word!(8, u64, reg, "mov {0}, [{1}]", "mov [{1}], {0}");
    word!(16, __m128i, xmm_reg, "movups {0}, [{1}]", "movups [{1}], {0}");

    /// Copies the word at each of `offsets`. All are read before any is written.
    #[inline(always)]
    unsafe fn words<const N: usize, W: Word<N>, const COUNT: usize>(
        to: *mut u8,
        from: *const u8,
        offsets: [usize; COUNT],
    ) {
        // SAFETY: the caller vouches for each word.
        unsafe {
            let words = offsets.map(|offset| W::load(from.add(offset)));
            for (word, offset) in words.into_iter().zip(offsets) {
                word.store(to.add(offset));
            }
        }
    }

    /// Returns false if the copy is too long. A length between two sizes of word is covered by words
    /// from the start, and by one at the end that overlaps them.
    #[inline(always)]
    pub unsafe fn try_copy(to: *mut u8, from: *const u8, len: usize) -> bool {
        // SAFETY: every word lies within `len` bytes.
        unsafe {
            if len == 8 {
                words::<8, u64, 1>(to, from, [0]);
            } else if len > 64 {
                return false;
            } else if len > 48 {
                words::<16, __m128i, 4>(to, from, [0, 16, 32, len - 16]);
            } else if len > 32 {
                words::<16, __m128i, 3>(to, from, [0, 16, len - 16]);
            } else if len > 16 {
                words::<16, __m128i, 2>(to, from, [0, len - 16]);
            } else if len > 8 {
                words::<8, u64, 2>(to, from, [0, len - 8]);
            } else if len > 4 {
                words::<4, u64, 2>(to, from, [0, len - 4]);
            } else if len == 4 {
                words::<4, u64, 1>(to, from, [0]);
            } else if len > 2 {
                words::<2, u64, 2>(to, from, [0, 1]);
            } else if len == 2 {
                words::<2, u64, 1>(to, from, [0]);
            } else if len > 0 {
                words::<1, u64, 1>(to, from, [0]);
            }
        }
        true
    }
}

#[inline]
unsafe fn memmove(destination: *mut u8, source: *const u8, len: usize) {
    let mut opaque: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: the assembly is empty, and the caller vouches for both ranges.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) opaque, options(nostack, preserves_flags));
        opaque(destination.cast(), source.cast(), len);
    }
}

/// Above [`PIECE`], the C library may use `rep movsb`. On some processors that is twenty times slower
/// if the destination is a few bytes further into its page than the source, as a large block from
/// `malloc` is than a segment: each load seems to depend on the store before it. Where a trial shows
/// that fault, such copies are made in pieces.
#[inline(never)]
unsafe fn copy_long(destination: *mut u8, source: *const u8, len: usize) {
    let distance = destination.addr().wrapping_sub(source.addr());
    let is_aliased = (1..32).contains(&(distance % PAGE));
    // SAFETY: the caller vouches for both ranges, and no piece overwrites the source of a later one.
    unsafe {
        if is_aliased && len <= distance.min(MOST_IN_PIECES) {
            copy_aliased(destination, source, len);
        } else {
            memmove(destination, source, len);
        }
    }
}

#[inline(never)]
unsafe fn copy_aliased(destination: *mut u8, source: *const u8, len: usize) {
    static STALLS: LazyLock<bool> = LazyLock::new(aliased_copies_stall);
    let copy = if *STALLS { copy_in_pieces } else { memmove };
    // SAFETY: the caller's promise.
    unsafe { copy(destination, source, len) };
}

unsafe fn copy_in_pieces(destination: *mut u8, source: *const u8, len: usize) {
    for at in (0..len).step_by(PIECE) {
        // SAFETY: the caller vouches for both ranges.
        unsafe { memmove(destination.add(at), source.add(at), PIECE.min(len - at)) };
    }
}

/// Times such a copy both ways, which takes some microseconds. The margin is far above the noise and
/// far below the fault.
#[cold]
fn aliased_copies_stall() -> bool {
    const LEN: usize = 4 * PAGE;
    const DISTANCE: usize = LEN + 16;
    const MARGIN: u32 = 4;
    let mut memory = vec![1u8; DISTANCE + LEN];
    let source = memory.as_mut_ptr();
    let least_time = |copy: unsafe fn(*mut u8, *const u8, usize)| {
        let time = |_| {
            let start = Instant::now();
            // SAFETY: both ranges lie in `memory`, apart.
            unsafe { copy(source.add(DISTANCE), source, LEN) };
            start.elapsed()
        };
        (0..5).map(time).min().unwrap_or_default()
    };
    least_time(memmove) > MARGIN * least_time(copy_in_pieces)
}

/// Evaluates `$body`, a loop of copies that are all `$len` long. There is a loop for each way of copying,
/// in which the compiler knows enough of the length to leave out the tests that choose the way.
#[macro_export]
macro_rules! for_length {
    ($len:ident => $body:expr) => {
        $crate::for_length!($len => $body;
            0..=0, 1..=1, 2..=2, 3..=3, 4..=4, 5..=7, 8..=8, 9..=15, 16..=16, 17..=32, 33..=48, 49..=64)
    };
    ($len:ident => $body:expr; $($least:literal..=$most:literal),*) => {
        match $len {
            $($least..=$most => {
                let $len = usize::clamp($len, $least, $most);
                $body
            })*
            _ => {
                let $len = usize::max($len, 65);
                $body
            }
        }
    };
}

/// Elements that are evenly spaced.
#[derive(Debug, Clone, Copy)]
pub struct Spaced {
    /// The first element.
    pub start: *mut u8,
    /// The bytes from the start of one element to that of the next.
    pub stride: isize,
}

impl Spaced {
    /// Elements of `len` bytes that lie side by side.
    #[inline]
    pub fn packed(start: *const u8, len: usize) -> Self {
        Self { start: start.cast_mut(), stride: len as isize }
    }

    /// The address of an element.
    #[inline]
    pub fn at(self, index: usize) -> *mut u8 {
        self.start.wrapping_offset(self.stride.wrapping_mul(index as isize))
    }
}

/// Like [`copy`], for `count` elements of `len` bytes.
///
/// # Safety
/// Every source element is readable and every destination element writable.
pub unsafe fn copy_strided(destination: Spaced, source: Spaced, len: usize, count: usize) {
    for_length!(len => for index in 0..count {
        // SAFETY: the caller vouches for each element.
        unsafe { copy(destination.at(index), source.at(index), len) }
    })
}

#[test]
fn a_copy_in_pieces_is_right_on_any_processor() {
    let before: Vec<u8> = (0..60_000u32).map(|at| (at % 251) as u8).collect();
    for len in [PIECE + 1, 4 * PIECE, 20_001] {
        for (from, to) in [(8, 0), (0, 8 * PAGE + 16), (30_000, 5)] {
            let mut wanted = before.clone();
            wanted.copy_within(from..from + len, to);
            let mut got = before.clone();
            let start = got.as_mut_ptr();
            // SAFETY: `copy_within` has checked both ranges.
            unsafe { copy_in_pieces(start.add(to), start.add(from), len) };
            assert!(got == wanted, "{len} bytes from {from} to {to}");
        }
    }
}
