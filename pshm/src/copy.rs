//! Copying memory that another rank may be using.

use std::hint::black_box;

use crate::processor::is_amd;

/// The most that the C library is sure to copy by vector instructions.
const PIECE: usize = 2048;

/// Copies `len` bytes as if each were a relaxed atomic: a race mixes values and does no other harm.
/// The ranges may overlap.
///
/// # Safety
/// `source` is readable and `destination` writable for `len` bytes.
#[inline(always)]
pub unsafe fn copy(destination: *mut u8, source: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! move_word {
            ($load:literal, $store:literal) => {
                // SAFETY: the caller vouches for both ranges, and `mov` takes any alignment.
                unsafe {
                    std::arch::asm!(
                        $load,
                        $store,
                        word = out(reg) _,
                        from = in(reg) source,
                        to = in(reg) destination,
                        options(nostack, preserves_flags),
                    )
                }
            };
        }
        match len {
            8 => return move_word!("mov {word}, [{from}]", "mov [{to}], {word}"),
            4 => return move_word!("mov {word:e}, [{from}]", "mov [{to}], {word:e}"),
            _ => {}
        }
    }
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        match len {
            0 => {}
            _ if len > PIECE && is_amd() => copy_long(destination, source, len),
            _ => memmove(destination, source, len),
        }
    }
}

#[inline(always)]
unsafe fn memmove(destination: *mut u8, source: *const u8, len: usize) {
    // Hidden from the compiler, which would otherwise assume that nothing races with it.
    let opaque: unsafe extern "C" fn(_, _, _) -> _ = black_box(libc::memmove);
    // SAFETY: the caller vouches for both ranges.
    unsafe { opaque(destination.cast(), source.cast(), len) };
}

/// Above [`PIECE`], the C library may use `rep movsb`. On AMD's Zen 3 that is slow to start, and
/// over ten times slower if the destination is 1 to 31 bytes further into its page than the source, as
/// a large block from `malloc` is than a segment. Such copies are made in pieces.
#[inline(never)]
unsafe fn copy_long(destination: *mut u8, source: *const u8, len: usize) {
    let is_aliased = (1..32).contains(&(destination.addr().wrapping_sub(source.addr()) % 4096));
    // Past a core's cache the library has other means, which bypass it.
    let most = if is_aliased { 1 << 20 } else { 4 * PIECE };
    // SAFETY: the caller vouches for both ranges, and no piece overwrites the source of a later one.
    unsafe {
        let piece = |at| memmove(destination.add(at), source.add(at), PIECE.min(len - at));
        if len > most || destination.addr().wrapping_sub(source.addr()) < len {
            memmove(destination, source, len);
        } else {
            (0..len).step_by(PIECE).for_each(piece);
        }
    }
}

/// Like [`copy`], for `count` elements of `len` bytes, each a stride past the one before.
///
/// # Safety
/// Every source element is readable and every destination element writable.
pub unsafe fn copy_strided(
    (destination, destination_stride): (*mut u8, isize),
    (source, source_stride): (*const u8, isize),
    len: usize,
    count: usize,
) {
    let each = |index: usize, len| {
        let to = destination.wrapping_offset(destination_stride.wrapping_mul(index as isize));
        let from = source.wrapping_offset(source_stride.wrapping_mul(index as isize));
        // SAFETY: the caller vouches for each element.
        unsafe { copy(to, from, len) }
    };
    // With a constant length, the copy of an element is two instructions.
    match len {
        4 => (0..count).for_each(|index| each(index, 4)),
        8 => (0..count).for_each(|index| each(index, 8)),
        _ => (0..count).for_each(|index| each(index, len)),
    }
}

#[test]
fn a_copy_in_pieces_is_right_on_any_processor() {
    let before: Vec<u8> = (0..60_000u32).map(|at| (at % 251) as u8).collect();
    for len in [PIECE + 1, 4 * PIECE, 20_001] {
        for (from, to) in [(0, 8), (8, 0), (0, 4096 + 16), (0, 8 * 4096 + 16), (30_000, 5)] {
            let (mut got, mut wanted) = (before.clone(), before.clone());
            wanted.copy_within(from..from + len, to);
            let start = got.as_mut_ptr();
            // SAFETY: `copy_within` has checked both ranges.
            unsafe { copy_long(start.add(to), start.add(from), len) };
            assert!(got == wanted, "{len} bytes from {from} to {to}");
        }
    }
}
