//! An agent's view of one rank.

use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Instant;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sockopt};
use nix::unistd::Pid;

use super::output::Lines;
use crate::launch::protocol::Death;
use crate::launch::spawn::Child;
use crate::link::Link;

pub struct Rank {
    /// The process that the agent started, until it is reaped.
    pub pid: Option<Pid>,
    /// Open until the rank joins.
    pub join_socket: Option<OwnedFd>,
    pub join_inode: u64,
    /// Open from then until the program ends.
    pub control: Option<Link>,
    pub output: [Option<Lines>; 2],
    pub joined: bool,
    /// The process that joined.
    joiner: Option<Pid>,
    /// The program is not the process that the agent started.
    pub wrapped: bool,
    /// The program has exited or finished in the proper way.
    pub said_goodbye: bool,
    /// The launcher must hear no more of its death: it has heard, or the agent caused it.
    pub mourned: bool,
    /// When to stop waiting for the wrapper of a vanished program to say what happened.
    pub presumed_dead: Option<Instant>,
    /// The processes that have caught SIGINT or SIGTERM, and are using their grace period.
    pub catchers: Vec<Pid>,
    /// News that must wait until they have gone.
    pub withheld_death: Option<Death>,
}

impl Rank {
    pub fn new(child: Child) -> Self {
        Self {
            pid: Some(child.pid),
            join_socket: Some(child.join_socket),
            join_inode: child.join_inode,
            control: None,
            output: child.output.map(|pipe| Some(Lines::new(pipe))),
            joined: false,
            joiner: None,
            wrapped: false,
            said_goodbye: false,
            mourned: false,
            presumed_dead: None,
            catchers: Vec::new(),
            withheld_death: None,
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
        // It has no number if it is outside the agent's PID namespace.
        self.joiner = maker.map(|maker| maker.pid()).filter(|&pid| pid > 0).map(Pid::from_raw);
        self.wrapped = self.joiner != self.pid;
        self.control = Some(Link::new(socket));
        self.joined = true;
        true
    }

    /// The process that has joined, while it is running.
    pub fn program(&self) -> Option<Pid> {
        self.joiner.filter(|_| self.control.is_some())
    }

    pub fn is_running(&self) -> bool {
        self.pid.is_some() || !self.catchers.is_empty()
    }

    /// The earliest time at which the agent has something to do for this rank.
    pub fn deadline(&self) -> Option<Instant> {
        self.output.iter().flatten().filter_map(|lines| lines.due).chain(self.presumed_dead).min()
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
