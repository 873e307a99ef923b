//! Where processors call for different ways of moving cache lines.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// Whether the processor is AMD's. There a line that is read stays in its writer's cache too, and is
/// slow to win back, and `rep movsb` is often slow. What avoids those costs would double Intel's.
#[inline(always)]
pub fn is_amd() -> bool {
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
        #[cfg(not(target_arch = "x86_64"))]
        false
    });
    *IS_AMD
}

/// The spin hints for which to leave a line alone after writing it, since no neighbour can have
/// answered yet and a look would slow the one that is about to. A hint takes 10 to 50 ns, so it is timed.
pub fn hints_before_answer() -> u8 {
    const DELAY: Duration = Duration::from_nanos(80);
    const TIMED: u32 = 64;
    // AMD's cores that share a cache answer sooner.
    if is_amd() {
        return 2;
    }
    let time = |_| {
        let start = Instant::now();
        (0..TIMED).for_each(|_| std::hint::spin_loop());
        start.elapsed()
    };
    let least = (0..3).map(time).min().unwrap_or_default();
    ((DELAY * TIMED).div_duration_f32(least).round() as u8).clamp(1, 8)
}
