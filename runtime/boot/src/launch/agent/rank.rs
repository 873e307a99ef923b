//! An agent's view of one rank.

use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Instant;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sockopt};
use nix::unistd::Pid;

use crate::launch::protocol::Death;
use crate::launch::spawn::Child;
use crate::link::{Inbox, Link};

/// A longer line is passed on in pieces.
const MAX_LINE: usize = 16 << 20;

pub struct Rank {
    /// The process that the agent started, until it is reaped.
    pub pid: Option<Pid>,
    /// Open until the rank joins.
    pub join_socket: Option<OwnedFd>,
    /// Open from then until the program ends.
    pub control: Option<Link>,
    pub output: [Option<Lines>; 2],
    pub joined: bool,
    /// The program is not the process that the agent started.
    pub wrapped: bool,
    /// The program has exited or finished in the proper way.
    pub said_goodbye: bool,
    /// The launcher must hear no more of its death: it has heard, or the agent caused it.
    pub mourned: bool,
    /// When to stop waiting for the wrapper of a vanished program to say what happened.
    pub presumed_dead: Option<Instant>,
}

impl Rank {
    pub fn new(child: Child) -> Self {
        Self {
            pid: Some(child.pid),
            join_socket: Some(child.join_socket),
            control: None,
            output: child.output.map(|pipe| Some(Lines { inbox: Inbox::new(pipe), searched: 0 })),
            joined: false,
            wrapped: false,
            said_goodbye: false,
            mourned: false,
            presumed_dead: None,
        }
    }

    /// Receives the rank's control socket. Returns whether the rank has just joined.
    pub fn accept_join(&mut self) -> bool {
        let Some(join_socket) = &self.join_socket else { return false };
        let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
        let mut buffers = [IoSliceMut::new(&mut byte)];
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
        let request = recvmsg::<()>(join_socket.as_raw_fd(), &mut buffers, Some(&mut space), flags);
        if matches!(request, Err(nix::Error::EAGAIN | nix::Error::EINTR)) {
            return false;
        }
        self.join_socket = None;
        let passed = request.ok().and_then(|request| match request.cmsgs().ok()?.next()? {
            ControlMessageOwned::ScmRights(fds) => fds.first().copied(),
            _ => None,
        });
        // SAFETY: the kernel has just made this descriptor for us.
        let Some(socket) = passed.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }) else {
            return false;
        };
        let maker = getsockopt(&socket, sockopt::PeerCredentials).ok();
        self.wrapped = maker.map(|maker| Pid::from_raw(maker.pid())) != self.pid;
        self.control = Some(Link::new(socket));
        self.joined = true;
        true
    }

    /// What the end of the started process says about the program.
    pub fn interpret(&self, death: Death) -> Death {
        match death {
            _ if !self.wrapped || self.said_goodbye => death,
            Death::Exited { status: 0 } => Death::Vanished,
            // This is how a shell passes on a death by signal.
            Death::Exited { status: status @ 129..=192 } => Death::Killed { signal: status - 128 },
            _ => death,
        }
    }

    /// Whether something still holds the rank's end of a connection.
    pub fn is_connected(&self) -> bool {
        self.control.is_some() || self.output.iter().any(Option::is_some)
    }
}

/// A pipe that is read in whole lines.
pub struct Lines {
    pub inbox: Inbox,
    /// How much of what is unread is known to hold no newline.
    searched: usize,
}

impl Lines {
    /// Takes every whole line, and with `all` the unfinished one too.
    pub fn take(&mut self, all: bool) -> Vec<u8> {
        let unread = self.inbox.unread();
        let count = match unread[self.searched..].iter().rposition(|&byte| byte == b'\n') {
            _ if all => unread.len(),
            Some(last) => self.searched + last + 1,
            None if unread.len() >= MAX_LINE => unread.len(),
            None => 0,
        };
        self.searched = unread.len() - count;
        self.inbox.take(count).to_vec()
    }
}
