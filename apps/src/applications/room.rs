//! Refusing a problem that would exhaust memory, which otherwise ends in an abort or a kill.

use nix::sys::resource::{Resource, getrlimit};

/// The bytes that an application may use. It counts those of all its ranks as if they were on one
/// host, since rank 0 needs nearly as many for the serial answer.
#[derive(Debug, Clone, Copy)]
pub struct Room(pub u64);

impl Room {
    /// What the host, the control group and `ulimit` leave, less a share for everything else.
    pub fn measure() -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let left = |resource, field| {
            let used = status.lines().find_map(|line| line.strip_prefix(field));
            let used = used.and_then(|size| gasline_boot::parse_size(size).ok()).unwrap_or(0);
            getrlimit(resource).map_or(u64::MAX, |(soft, _)| soft.saturating_sub(used))
        };
        let own = left(Resource::RLIMIT_AS, "VmSize:").min(left(Resource::RLIMIT_DATA, "VmData:"));
        Self(gasline_boot::memory_bytes().min(own) / 8 * 7)
    }

    /// Takes the number of each kind of thing and the bytes for one, and what to do if they are too many.
    #[inline]
    pub fn admit(self, needs: &[(u64, u64)], remedy: &str) -> Result<(), String> {
        let bytes = needs.iter().map(|&(count, each)| u128::from(count) * u128::from(each));
        match bytes.sum::<u128>() {
            bytes if bytes <= self.0.into() => Ok(()),
            bytes => Err(format!(
                "this needs {} MiB of memory or more, and there is room for {} MiB; {remedy}, or \
                 run with more memory",
                bytes.div_ceil(1 << 20),
                self.0 >> 20
            )),
        }
    }
}
