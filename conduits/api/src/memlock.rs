//! The locked-memory limit, which bounds what an RDMA adapter may register.

use std::fmt::Display;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use crate::Error;

/// Raises the soft limit to the hard one. Call it before a device is opened.
pub fn raise_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_MEMLOCK) {
        // If this fails the old limit stands, and `explain` reports it when it matters.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard);
    }
}

/// The limit in bytes, if there is one.
pub fn limit() -> Option<u64> {
    let (soft, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (soft != RLIM_INFINITY).then_some(soft)
}

/// The bytes that registrations may still lock, unless this process may lock any number.
pub fn available() -> Option<u64> {
    const CAP_IPC_LOCK: u32 = 14;
    let capabilities = status("CapEff:").and_then(|bits| u64::from_str_radix(&bits, 16).ok());
    let is_exempt = capabilities.is_some_and(|bits| bits >> CAP_IPC_LOCK & 1 != 0);
    Some(limit().filter(|_| !is_exempt)?.saturating_sub(pinned()))
}

/// How many channels the limit allows. Each may lock some 10 MiB of queues and buffers, and most of the
/// limit is left for the program's memory.
pub fn affordable_channels() -> usize {
    available().map_or(usize::MAX, |bytes| (bytes / (64 << 20)).max(1) as usize)
}

/// The error for a failure to `action` ("register the segment"), which had to lock `len` more
/// bytes. It blames the limit only if the need exceeds it.
pub fn explain(action: &str, len: usize, cause: impl Display) -> Error {
    Error::Local(describe(action, len as u64, &cause, pinned(), limit()))
}

fn describe(action: &str, len: u64, cause: &dyn Display, held: u64, limit: Option<u64>) -> String {
    let need = held + len;
    match limit {
        Some(limit) if need > limit => format!(
            "cannot {action}: {cause}; the locked-memory limit is {} KiB and this rank needs at \
             least {} KiB; raise the hard limit (ulimit -l, or memlock in \
             /etc/security/limits.conf) or use a smaller segment",
            limit / 1024,
            need.div_ceil(1024),
        ),
        _ => format!("cannot {action} ({len} bytes): {cause}"),
    }
}

/// The bytes that the kernel already counts against the limit for registrations.
pub fn pinned() -> u64 {
    status("VmPin:").and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0) * 1024
}

/// The first word of a field of this process's status.
fn status(name: &str) -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let field = status.lines().find_map(|line| line.strip_prefix(name))?;
    field.split_whitespace().next().map(String::from)
}

#[cfg(test)]
mod tests {
    use super::describe;

    #[test]
    fn the_limit_is_blamed_only_when_the_need_exceeds_it() {
        let text = |limit| describe("register the segment", 8192, &"refused", 4096, limit);
        let over = text(Some(8192));
        assert!(over.contains("limit is 8 KiB") && over.contains("at least 12 KiB"), "{over}");
        assert_eq!(text(Some(12288)), "cannot register the segment (8192 bytes): refused");
        assert_eq!(text(None), text(Some(12288)));
    }
}
