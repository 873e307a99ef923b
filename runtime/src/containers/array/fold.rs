//! Combining a rank's own elements at the speed of a loop over a slice, although others may write them.

use bytemuck::{Pod, bytes_of, pod_read_unaligned, zeroed_vec};

use crate::Result;
use crate::memory::pointer::GlobalSlice;

/// How many bytes are copied at a time, to where the compiler may assume that nothing races.
const CHUNK: usize = 1024;

/// How many go straight to registers.
const LINE: usize = 64;

/// `op` is associative and commutative.
#[inline]
pub fn fold<T: Pod>(mine: GlobalSlice<'_, T>, op: impl Fn(T, T) -> T) -> Result<Option<T>> {
    let (mut total, done) = match mine.start.direct() {
        // SAFETY: the slice is mapped there.
        Some(start) => unsafe { fold_lines(start, mine.len(), &op) },
        None => (None, 0),
    };
    let mut chunk = zeroed_vec::<T>((CHUNK / size_of::<T>()).max(1));
    let step = chunk.len();
    for start in (done..mine.len()).step_by(step) {
        let chunk = &mut chunk[..step.min(mine.len() - start)];
        mine.slice(start..start + chunk.len())?.get(chunk)?;
        let (first, rest) = total.map_or((chunk[0], &chunk[1..]), |total| (total, chunk));
        total = Some(rest.iter().copied().fold(first, &op));
    }
    Ok(total)
}

/// Combines whole lines, lane by lane, if elements divide one. Also returns how many elements it took.
///
/// # Safety
/// `start` has `len` readable elements.
#[inline(always)]
unsafe fn fold_lines<T: Pod>(
    start: *const u8,
    len: usize,
    op: &impl Fn(T, T) -> T,
) -> (Option<T>, usize) {
    let (size, count) = (size_of::<T>(), len * size_of::<T>() / LINE);
    if !cfg!(target_arch = "x86_64") || !LINE.is_multiple_of(size) || count == 0 {
        return (None, 0);
    }
    let lane = |line: &[u8; LINE], at: usize| pod_read_unaligned::<T>(&line[at * size..][..size]);
    // SAFETY: each line is among the elements.
    let line = |index: usize| unsafe { load(start.add(index * LINE)) };
    let mut totals = line(0);
    for index in 1..count {
        let next = line(index);
        for at in 0..LINE / size {
            let total = op(lane(&totals, at), lane(&next, at));
            totals[at * size..][..size].copy_from_slice(bytes_of(&total));
        }
    }
    ((0..LINE / size).map(|at| lane(&totals, at)).reduce(op), count * LINE / size)
}

/// Like [`gasline_pshm::copy`], it tolerates races.
///
/// # Safety
/// `source` is readable for a line.
#[inline(always)]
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
