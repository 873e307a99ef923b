//! The conduit's descriptors on which the progress thread sleeps.
//!
//! A client that sends after computing finds that thread asleep on them. The answer would wake it,
//! which delays the peer that sends the answer and takes the client's processor. They are in an epoll
//! set so that the client can take them away without waking the thread.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Mutex;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::sync::lock;

pub(crate) struct Watch {
    set: Option<Epoll>,
    /// What is in the set, each with its channel.
    members: Mutex<Vec<(usize, RawFd)>>,
}

fn borrowed(descriptor: RawFd) -> BorrowedFd<'static> {
    // SAFETY: a conduit's descriptors stay open until it closes, after the last sleep and send.
    unsafe { BorrowedFd::borrow_raw(descriptor) }
}

impl Watch {
    pub fn new() -> Self {
        Self { set: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok(), members: Mutex::default() }
    }

    /// Readable while any member is.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.set.as_ref().map(|set| set.0.as_fd())
    }

    /// Makes `descriptors` the members for `channel`. Those that the kernel refuses are left there.
    pub fn replace(&self, channel: usize, descriptors: &mut Vec<RawFd>) {
        let Some(set) = &self.set else { return };
        self.remove(|(of, member)| of == channel && !descriptors.contains(&member));
        let mut members = lock(&self.members);
        let readable = EpollEvent::new(EpollFlags::EPOLLIN, 0);
        descriptors.retain(|&it| {
            if !members.contains(&(channel, it)) && set.add(borrowed(it), readable).is_ok() {
                members.push((channel, it));
            }
            !members.contains(&(channel, it))
        });
    }

    /// Each arrival at a member costs its sender a little, even while nobody sleeps.
    pub fn remove(&self, is_unwanted: impl Fn((usize, RawFd)) -> bool) {
        let Some(set) = &self.set else { return };
        for (_, member) in lock(&self.members).extract_if(.., |member| is_unwanted(*member)) {
            // It fails only for one that is no longer there.
            let _ = set.delete(borrowed(member));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

    use super::*;

    #[test]
    fn only_members_make_it_readable() {
        let watch = Watch::new();
        let (reader, mut writer) = std::io::pipe().unwrap();
        let is_readable = || {
            poll(&mut [PollFd::new(watch.fd().unwrap(), PollFlags::POLLIN)], PollTimeout::ZERO)
                == Ok(1)
        };
        let replace = |channel, mut descriptors| {
            watch.replace(channel, &mut descriptors);
            descriptors
        };
        writer.write_all(b"x").unwrap();
        let fd = reader.as_raw_fd();
        assert!(replace(0, vec![fd, fd]).is_empty() && is_readable());
        // Another channel must not depend on a member that this one's client can remove.
        assert_eq!(replace(1, vec![fd]), [fd]);
        watch.remove(|(channel, _)| channel == 1);
        assert!(is_readable());
        watch.remove(|(channel, _)| channel == 0);
        assert!(!is_readable());
        assert!(replace(0, vec![fd]).is_empty() && is_readable());
        assert!(replace(0, vec![]).is_empty() && !is_readable());
    }
}
