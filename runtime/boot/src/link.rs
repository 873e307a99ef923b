//! Messages over a byte stream that never blocks: each is a 32-bit length, then its encoding.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{MsgFlags, getsockopt, send, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest message. An allgather of 100,000 ranks fits.
const MAX_MESSAGE: usize = 256 << 20;

/// A value that can cross a [`Link`], in postcard's encoding.
pub trait Wire: Serialize + DeserializeOwned {
    /// Adds the value to the end of `bytes`.
    fn encode_after(&self, bytes: Vec<u8>) -> Vec<u8> {
        postcard::to_extend(self, bytes).expect("a message has only what postcard encodes")
    }

    fn encode(&self) -> Vec<u8> {
        self.encode_after(Vec::new())
    }

    /// Takes a value from the front of `input`, or gives `None` if it is malformed.
    fn take(input: &mut &[u8]) -> Option<Self> {
        let (value, rest) = postcard::take_from_bytes(input).ok()?;
        *input = rest;
        Some(value)
    }

    /// Reads a value that fills `input` exactly.
    fn decode(mut input: &[u8]) -> Option<Self> {
        Self::take(&mut input).filter(|_| input.is_empty())
    }
}

impl<T: Serialize + DeserializeOwned> Wire for T {}

/// An encoded message, which many links can queue without a copy.
pub type Frame = Arc<Vec<u8>>;

pub fn frame(message: &impl Wire) -> Frame {
    let mut bytes = message.encode_after(vec![0; 4]);
    let length = u32::try_from(bytes.len() - 4).unwrap_or(u32::MAX);
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    Arc::new(bytes)
}

pub fn set_nonblocking(fd: impl AsFd) {
    if let Ok(flags) = fcntl(&fd, FcntlArg::F_GETFL) {
        let _ = fcntl(&fd, FcntlArg::F_SETFL(OFlag::from_bits_retain(flags) | OFlag::O_NONBLOCK));
    }
}

/// Whether the process at the other end of a Unix socket is this user's.
pub fn is_own_user(socket: &impl AsFd) -> bool {
    let peer = getsockopt(socket, sockopt::PeerCredentials);
    peer.is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
}

/// Waits until `fd` is ready, `limit` has passed or a signal arrives.
pub fn wait_for(fd: BorrowedFd<'_>, events: PollFlags, limit: Option<Duration>) {
    let _ = ppoll(&mut [PollFd::new(fd, events)], limit.map(Into::into), None);
}

/// The reading half of a stream.
pub struct Inbox {
    fd: Arc<OwnedFd>,
    bytes: Vec<u8>,
    taken: usize,
    closed: bool,
}

impl Inbox {
    pub fn new(fd: impl Into<Arc<OwnedFd>>) -> Self {
        let fd = fd.into();
        set_nonblocking(&fd);
        Self { fd, bytes: Vec::new(), taken: 0, closed: false }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Whether the other end has gone. Bytes may still be unread.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Reads once, and says whether anything came.
    pub fn fill(&mut self) -> bool {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        // The buffer grows only for streams that fill it: most carry a few short messages.
        self.bytes.reserve(self.bytes.len().max(1024));
        let room = self.bytes.spare_capacity_mut();
        // SAFETY: `room` is writable for its length.
        let count =
            unsafe { libc::read(self.fd.as_raw_fd(), room.as_mut_ptr().cast(), room.len()) };
        if count > 0 {
            let filled = count as usize == room.len();
            // SAFETY: `read` initialised that many bytes of the spare capacity.
            unsafe { self.bytes.set_len(self.bytes.len() + count as usize) };
            if filled && self.bytes.len() < 64 << 10 {
                self.bytes.reserve(self.bytes.len());
            }
        } else if count == 0 || !matches!(Errno::last(), Errno::EAGAIN | Errno::EINTR) {
            self.closed = true;
        }
        count > 0
    }

    pub fn unread(&self) -> &[u8] {
        &self.bytes[self.taken..]
    }

    pub fn take(&mut self, count: usize) -> &[u8] {
        self.taken += count;
        &self.bytes[self.taken - count..self.taken]
    }

    /// The next whole line that has been read, with its newline.
    pub fn line(&mut self) -> Option<&[u8]> {
        let end = self.unread().iter().position(|&byte| byte == b'\n')?;
        Some(self.take(end + 1))
    }

    /// The next whole message that has been read.
    pub fn message<T: Wire>(&mut self) -> io::Result<Option<T>> {
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "a malformed message");
        let Some(length) = self.unread().first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_MESSAGE {
            return Err(malformed());
        }
        if self.unread().len() < 4 + length {
            return Ok(None);
        }
        T::decode(&self.take(4 + length)[4..]).map(Some).ok_or_else(malformed)
    }
}

/// The writing half of a stream. What is sent to a reader that has gone is dropped.
pub struct Outbox {
    fd: Arc<OwnedFd>,
    queue: VecDeque<Frame>,
    written: usize,
    broken: bool,
}

impl Outbox {
    pub fn new(fd: impl Into<Arc<OwnedFd>>) -> Self {
        let fd = fd.into();
        set_nonblocking(&fd);
        Self { fd, queue: VecDeque::new(), written: 0, broken: false }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether the reader has gone.
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    pub fn send(&mut self, message: &impl Wire) {
        self.push(frame(message));
    }

    pub fn push(&mut self, bytes: Frame) {
        self.queue.push_back(bytes);
        self.flush();
    }

    /// Writes what fits.
    pub fn flush(&mut self) {
        while let Some(front) = self.queue.front() {
            let rest = &front[self.written..];
            // A rank must not raise SIGPIPE. Only the launcher, which ignores it, writes to pipes.
            let outcome = match send(self.fd.as_raw_fd(), rest, MsgFlags::MSG_NOSIGNAL) {
                Err(Errno::ENOTSOCK) => nix::unistd::write(&self.fd, rest),
                outcome => outcome,
            };
            match outcome {
                Ok(count) if count < rest.len() => self.written += count,
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => return,
                _ => {
                    self.broken |= outcome.is_err();
                    self.queue.pop_front();
                    self.written = 0;
                }
            }
        }
    }

    /// Blocks until everything is written.
    pub fn drain(&mut self) {
        while !self.is_empty() {
            wait_for(self.fd(), PollFlags::POLLOUT, None);
            self.flush();
        }
    }
}

/// Both halves of a stream.
pub struct Link {
    pub inbox: Inbox,
    pub outbox: Outbox,
}

impl Link {
    pub fn new(socket: impl Into<Arc<OwnedFd>>) -> Self {
        let socket = socket.into();
        Self { inbox: Inbox::new(socket.clone()), outbox: Outbox::new(socket) }
    }
}
