//! Copying past the cache, for one piece of a transfer that is too large to stay there.
//!
//! An ordinary store first reads its line, from memory or from another core. The C library avoids
//! that in a copy that is long enough, but cannot know that a piece is one of many.

use crate::copy;

/// Like [`copy`], but it leaves the destination out of the cache where the processor can.
///
/// # Safety
/// `source` is readable and `destination` writable for `len` bytes.
pub unsafe fn copy_past_cache(destination: *mut u8, source: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= 2 * LINE && destination.addr().abs_diff(source.addr()) >= len {
        let head = destination.addr().wrapping_neg() % LINE;
        let end = len - (len - head) % LINE;
        // SAFETY: the three parts make up the caller's ranges, and the second is whole lines.
        return unsafe {
            copy(destination, source, head);
            stream_lines(destination.add(head), source.add(head), end - head);
            copy(destination.add(end), source.add(end), len - end);
        };
    }
    // SAFETY: the caller's promise.
    unsafe { copy(destination, source, len) }
}

#[cfg(target_arch = "x86_64")]
const LINE: usize = 64;

/// It is in assembly since the source may race. The fence orders these stores like any others.
///
/// # Safety
/// The ranges are valid and apart, and the destination is one or more whole lines.
#[cfg(target_arch = "x86_64")]
unsafe fn stream_lines(destination: *mut u8, source: *const u8, len: usize) {
    // SAFETY: the caller's promise. A prefetch of any address is harmless.
    unsafe {
        std::arch::asm!(
            "2:",
            "prefetcht0 [{from} + 1024]",
            "movups {a}, [{from}]",
            "movups {b}, [{from} + 16]",
            "movups {c}, [{from} + 32]",
            "movups {d}, [{from} + 48]",
            "movntps [{to}], {a}",
            "movntps [{to} + 16], {b}",
            "movntps [{to} + 32], {c}",
            "movntps [{to} + 48], {d}",
            "add {from}, 64",
            "add {to}, 64",
            "sub {left}, 64",
            "jnz 2b",
            "sfence",
            to = inout(reg) destination => _,
            from = inout(reg) source => _,
            left = inout(reg) len => _,
            a = out(xmm_reg) _,
            b = out(xmm_reg) _,
            c = out(xmm_reg) _,
            d = out(xmm_reg) _,
            options(nostack),
        );
    }
}

#[test]
fn it_copies_exactly_its_range_at_any_alignment_or_overlap() {
    let original = Vec::from_iter((0..1200u32).map(|at| (at % 251) as u8));
    for len in [0, 1, 127, 128, 129, 191, 192, 500] {
        for to in (0..70).chain(600..670) {
            let mut expected = original.clone();
            expected.copy_within(3..3 + len, to);
            let mut memory = original.clone();
            let start = memory.as_mut_ptr();
            // SAFETY: both ranges lie in `memory`.
            unsafe { copy_past_cache(start.add(to), start.add(3), len) };
            assert!(memory == expected, "{len} bytes to {to}");
        }
    }
}
