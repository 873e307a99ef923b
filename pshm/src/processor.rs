//! Where processors call for different ways of moving cache lines.

use std::sync::LazyLock;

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
