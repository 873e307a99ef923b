//! The way in for a rank whose wrapper has closed its join socket.
//!
//! The rank connects to an abstract socket and says which join socket it had. The connection then
//! takes that one's place. The name is no secret: the kernel says who is at each end.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use crate::link::is_own_user;

pub struct Listener {
    pub name: String,
    socket: UnixListener,
    /// Processes of this user that have yet to say which rank they are.
    callers: Vec<UnixStream>,
}

impl Listener {
    pub fn new() -> io::Result<Self> {
        let name = format!("gasline-{}", getrandom::u32().map_err(io::Error::other)?);
        let socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self { name, socket, callers: Vec::new() })
    }

    /// What is readable when [`accept`](Self::accept) has work.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.callers.iter().map(AsFd::as_fd).chain([self.socket.as_fd()])
    }

    /// The connections that are ready, each with the inode of the join socket that it replaces.
    pub fn accept(&mut self) -> Vec<(u64, OwnedFd)> {
        let new = self.socket.accept().ok().map(|(caller, _)| caller);
        self.callers.extend(new.filter(|c| is_own_user(c) && c.set_nonblocking(true).is_ok()));
        let mut ready = Vec::new();
        for mut caller in std::mem::take(&mut self.callers) {
            let mut inode = [0; 8];
            match caller.read(&mut inode) {
                Ok(8) => ready.push((u64::from_le_bytes(inode), caller.into())),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    self.callers.push(caller)
                }
                _ => {}
            }
        }
        ready
    }
}
