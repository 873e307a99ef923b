//! What another launcher offers: a key-value store, a fence and an abort.

use std::ffi::c_int;
use std::fmt::Write;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{Result, error};

/// The bytes in one value. Servers take lines of 1024 characters, and each byte needs two.
const MAX_PART: usize = 320;

/// No value of ours is nearly this long.
const MAX_VALUE: usize = 64 << 10;

/// A client of a launcher. Only `abort` may be called while another call blocks.
pub trait Store: Send + Sync {
    /// The most characters in a value, with its terminator.
    fn longest_value(&self) -> usize {
        1024
    }
    fn put(&self, key: &str, value: &str) -> Result<()>;
    /// Waits for every rank, after which all that they have put can be got.
    fn fence(&self) -> Result<()>;
    fn get(&self, owner: u32, key: &str) -> Result<String>;
    /// Called once every rank has got all that it needs.
    fn rest(&self) {}
    /// Descriptors that are readable when [`serve`](Self::serve) has work.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
    /// Does that work without blocking, and says whether the launcher is still there.
    fn serve(&self) -> bool {
        true
    }
    /// Tells the launcher that this process is ending in good order, for MPI too if MPI has not.
    fn finalize(&self);
    /// Has the launcher kill every rank. It may call `exit`.
    fn abort(&self, status: i32);
}

/// A connection to a launcher.
pub struct Session {
    pub store: Arc<dyn Store>,
    pub rank: u32,
    pub size: u32,
    /// From [`watch_parent`], for a store that cannot tell when the launcher has gone.
    pub parent: Option<OwnedFd>,
}

impl Session {
    /// A job of one rank, which leaves the launcher's connection for other programs to use. A
    /// shell in a one-task step may run any number of them.
    pub fn of_one_rank() -> Self {
        Self { store: Arc::new(Unused), rank: 0, size: 1, parent: None }
    }

    /// Serves the store, and says whether the launcher is still there.
    pub fn has_launcher(&self) -> bool {
        let has_died = |parent: &OwnedFd| {
            poll(&mut [PollFd::new(parent.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
        };
        self.store.serve() && !self.parent.as_ref().is_some_and(has_died)
    }
}

struct Unused;

impl Store for Unused {
    fn put(&self, _: &str, _: &str) -> Result<()> {
        Ok(())
    }
    fn fence(&self) -> Result<()> {
        Ok(())
    }
    fn get(&self, owner: u32, _: &str) -> Result<String> {
        Err(error!("a job of one rank has no rank {owner} to hear from"))
    }
    fn finalize(&self) {}
    fn abort(&self, _: i32) {}
}

/// A descriptor that is readable once the parent process has died.
pub fn watch_parent() -> Option<OwnedFd> {
    // SAFETY: the call takes no pointer, and a result that is not negative is a new descriptor.
    unsafe {
        let fd = libc::syscall(libc::SYS_pidfd_open, libc::getppid(), 0);
        (fd >= 0).then(|| OwnedFd::from_raw_fd(fd as c_int))
    }
}

fn key(name: &str, owner: u32, part: usize) -> String {
    format!("gasline-{name}-{owner}-{part}")
}

/// Puts bytes, in as many values as they need.
pub fn publish(store: &dyn Store, owner: u32, name: &str, bytes: &[u8]) -> Result<()> {
    let parts = bytes.chunks((store.longest_value().saturating_sub(2) / 2).clamp(1, MAX_PART));
    let count = parts.len();
    parts.enumerate().try_for_each(|(part, bytes)| {
        store.put(&key(name, owner, part), &encode_part(bytes, part + 1 < count))
    })
}

/// Gets what `owner` gave to [`publish`].
pub fn fetch(store: &dyn Store, owner: u32, name: &str) -> Result<Vec<u8>> {
    let mut value = Vec::new();
    for part in 0.. {
        let (bytes, more) = decode_part(&store.get(owner, &key(name, owner, part))?)
            .filter(|_| value.len() <= MAX_VALUE)
            .ok_or_else(|| error!("the launcher gave a malformed value for rank {owner}"))?;
        value.extend(bytes);
        if !more {
            break;
        }
    }
    Ok(value)
}

/// Hexadecimal, after `m` if more parts follow and `e` if not.
fn encode_part(bytes: &[u8], more: bool) -> String {
    let mut text = String::from(if more { "m" } else { "e" });
    bytes.iter().for_each(|byte| _ = write!(text, "{byte:02x}"));
    text
}

fn decode_part(text: &str) -> Option<(Vec<u8>, bool)> {
    let (mark, digits) = text.as_bytes().split_first()?;
    let (pairs @ [_, ..], []) = digits.as_chunks() else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let bytes = pairs.iter().map(|&[high, low]| Some((digit(high)? * 16 + digit(low)?) as u8));
    b"em".contains(mark).then_some((bytes.collect::<Option<_>>()?, *mark == b'm'))
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn parts_survive_encoding(bytes in proptest::collection::vec(0..=255u8, 1..400), more: bool) {
        proptest::prop_assert_eq!(decode_part(&encode_part(&bytes, more)), Some((bytes, more)));
    }
}
