//! Waking a rank that sleeps.
//!
//! A sleeper arms a word in its mailbox, rescans, and waits on a datagram socket. A sender
//! publishes and then reads that word, which is rarely written and so costs it a cache hit. The
//! sender does not fence, so for the moment that its record sits in a store buffer each side can
//! miss the other. A sleeper therefore rescans after a short time, and then ever more rarely.
//!
//! Only the sleeping rank sets the word. The one sender that clears it rings the doorbell.
//!
//! A rank that polls in vain for long can set a *sentinel* beside that word. Any sender clears it, with
//! no system call. While it stands nothing has come, so a poll reads it in place of all the rings.
//!
//! A socket serves better than an eventfd here: one descriptor rings any number of neighbours.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use crate::mailbox::Class;
use crate::neighbourhood::Address;
use crate::sync::{AtomicU32, AtomicU64, fence};

/// A set of reasons to wake a rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reasons(u32);

impl Reasons {
    /// No reason at all.
    pub const NONE: Self = Self(0);
    /// A flag in its segment has changed.
    pub const SIGNAL: Self = Self(Self::SIGNAL_BIT);
    /// That, for C code which tests a [word](Armed::word) itself.
    pub const SIGNAL_BIT: u32 = 1 << 3;
    /// One of its own threads has left something that must be tended in time.
    pub const TIMER: Self = Self(1 << 4);

    /// A record of this class has arrived.
    #[inline(always)]
    pub const fn of(class: Class) -> Self {
        Self(1 << class as u32)
    }

    /// Either set of reasons.
    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The reasons for which a rank wants to be woken.
#[cfg_attr(test, derive(Default))]
pub struct Armed {
    reasons: AtomicU32,
    sentinel: AtomicU64,
}

impl Armed {
    /// Returns whether that changed anything. The caller rescans afterwards.
    pub(crate) fn set(&self, reasons: Reasons) -> bool {
        let changed = self.reasons.load(Relaxed) != reasons.0;
        if changed {
            self.reasons.swap(reasons.0, Relaxed);
        }
        fence(SeqCst);
        changed
    }

    /// Whether the caller, having published, must ring. Only one of several callers is told to.
    #[inline(always)]
    pub(crate) fn take(&self, reason: Reasons) -> bool {
        compiler_fence(SeqCst);
        if self.sentinel() != 0 {
            std::hint::cold_path();
            self.sentinel.store(0, Release);
        }
        self.reasons.load(Relaxed) & reason.0 != 0 && self.reasons.swap(0, Relaxed) != 0
    }

    /// The word that has [`Reasons::SIGNAL_BIT`] while a write to the rank's memory should wake it.
    pub fn word(&self) -> &AtomicU32 {
        &self.reasons
    }

    /// The sentinel, or 0 if a sender has cleared it.
    #[inline]
    pub fn sentinel(&self) -> u64 {
        self.sentinel.load(Relaxed)
    }

    /// Sets the sentinel to a `value` that it has never had, unless it stands. Returns what it is now.
    /// A record that is being sent at that moment may leave it standing.
    pub fn set_sentinel(&self, value: u64) -> u64 {
        // A load first, so that threads which all rest do not fight over the line.
        let if_clear = |standing| (standing == 0).then_some(value);
        self.sentinel.fetch_update(SeqCst, Relaxed, if_clear).map_or_else(|it| it, |_| value)
    }
}

pub struct Doorbell(UnixDatagram);

fn name(address: Address) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("gasline-bell-{address:016x}"))
}

impl Doorbell {
    pub fn bind(address: Address) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&name(address)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    #[cold]
    pub fn ring(&self, address: Address) {
        let Ok(name) = name(address) else { return };
        // Unread datagrams count against the sending socket, so it may be full of those for other
        // neighbours: try a fresh one. Any other failure means that the neighbour has ended.
        if self.0.send_to_addr(&[0], &name).is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock)
            && let Ok(fresh) = UnixDatagram::unbound()
            && fresh.set_nonblocking(true).is_ok()
        {
            let _ = fresh.send_to_addr(&[0], &name);
        }
    }

    /// Takes one ring. If there are more, the descriptor stays readable.
    pub fn hear(&self) {
        let _ = self.0.recv(&mut [0]);
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
