//! Tells a peer that is stopped or busy from one that is dead or cut off.
//!
//! Every rank listens on a TCP port and closes whatever connects, when it next polls. No data
//! passes. What becomes of a connection to a silent peer shows why it is silent:
//!
//! | The connection | The peer |
//! |---|---|
//! | stays open | has a kernel that answers, but does not poll: wait for it |
//! | is closed | polls, so its datagrams are being lost |
//! | is refused | has ended |
//! | gets no answer | is cut off |

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, RawFd};

use libc::{IPPROTO_TCP, SOL_SOCKET};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{Backlog, SockType, SockaddrStorage, connect, listen};

use crate::{socket, sys};

/// Looks in which a connection must be made, before a fresh one is tried.
const LOOKS_TO_CONNECT: u32 = 4;

/// The port that others connect to.
pub struct Beacon {
    listener: TcpListener,
    /// Whether a connection is waiting that there was no descriptor for.
    stuck: bool,
}

impl Beacon {
    pub fn open(ip: IpAddr) -> io::Result<Self> {
        let socket = socket::bound(ip, SockType::Stream)?;
        listen(&socket, Backlog::MAXALLOWABLE)?;
        Ok(Self { listener: socket.into(), stuck: false })
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.listener.local_addr()?.port())
    }

    /// The descriptor to wake for, unless waking would not help.
    pub fn fd(&self) -> Option<RawFd> {
        (!self.stuck).then(|| self.listener.as_raw_fd())
    }

    /// Shows a bounded number of callers that this rank is polling.
    pub fn answer(&mut self) {
        // A fruitless `accept` makes and destroys a socket, so look first.
        let mut watched = [PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)];
        if poll(&mut watched, PollTimeout::ZERO) == Ok(0) {
            return;
        }
        let error = self.listener.incoming().take(64).find_map(Result::err);
        self.stuck = error.is_some_and(|error| error.kind() != ErrorKind::WouldBlock);
    }
}

/// Why a peer is silent, from the least informative to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    CutOff,
    Ended,
    Polling,
    Paused,
}

/// Connections to one address of a silent peer, one after another.
pub struct Call {
    to: SocketAddr,
    stream: Option<TcpStream>,
    looks: u32,
}

impl Call {
    pub fn new(to: SocketAddr) -> Self {
        Self { to, stream: None, looks: 0 }
    }

    /// What has been learnt since the last look, which should be a good part of a second ago.
    pub fn look(&mut self) -> Finding {
        self.looks += 1;
        let seen = self.stream.as_ref().map(|stream| (stream.peek(&mut [0]), stream.peer_addr()));
        let finding = match seen {
            Some((Ok(_), _)) => Finding::Polling,
            Some((Err(error), connected)) => match error.kind() {
                ErrorKind::ConnectionRefused => Finding::Ended,
                // The connection is kept, since new ones would fill a stopped rank's backlog.
                ErrorKind::WouldBlock if connected.is_ok() => return Finding::Paused,
                ErrorKind::WouldBlock if self.looks < LOOKS_TO_CONNECT => return Finding::CutOff,
                _ => Finding::CutOff,
            },
            None => Finding::CutOff,
        };
        // A rank that is out of descriptors knows nothing, and gives the benefit of the doubt.
        self.dial().map_or(Finding::Paused, |()| finding)
    }

    fn dial(&mut self) -> io::Result<()> {
        (self.stream, self.looks) = (None, 0);
        let socket = sys::socket_for(self.to.ip(), SockType::Stream)?;
        // Keep-alives break the connection if the peer is cut off after it was made.
        sys::set(&socket, SOL_SOCKET, libc::SO_KEEPALIVE, 1)?;
        sys::set(&socket, IPPROTO_TCP, libc::TCP_KEEPIDLE, 1)?;
        sys::set(&socket, IPPROTO_TCP, libc::TCP_KEEPINTVL, 1)?;
        sys::set(&socket, IPPROTO_TCP, libc::TCP_KEEPCNT, 4)?;
        if let Ok(()) | Err(Errno::EINPROGRESS) =
            connect(socket.as_raw_fd(), &SockaddrStorage::from(self.to))
        {
            self.stream = Some(socket.into());
        }
        Ok(())
    }
}
