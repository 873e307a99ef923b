//! The ranks that share memory: how they meet, and what each can do to the others.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use nix::errno::Errno;
use nix::sched::sched_getcpu;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg, sockopt,
};
use nix::unistd::geteuid;

use crate::answer::{Answer, Watch};
use crate::board::Board;
use crate::doorbell::{Doorbell, Reasons};
use crate::line::Record;
use crate::mailbox::{Class, MAILBOX_BYTES, MAX_RECORD, Mailbox, Reader};
use crate::memory::{Mapping, nameless_file};

/// The number of a rank's threads whose requests can be answered in place.
const WATCHES: usize = 4;

/// A random number that names a rank's sockets on its host.
pub type Address = u64;

/// A rank that is ready to meet its neighbours, once they know its address.
pub struct Invitation {
    address: Address,
    listener: UnixListener,
    doorbell: Doorbell,
}

fn meeting_place(address: Address) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("gasline-meet-{address:016x}"))
}

impl Invitation {
    /// Opens this rank's sockets. They have no name in the file system.
    pub fn new() -> io::Result<Self> {
        // Forked ranks share the hasher's random keys.
        let address = RandomState::new().hash_one(std::process::id());
        let listener = UnixListener::bind_addr(&meeting_place(address)?)?;
        Ok(Self { address, listener, doorbell: Doorbell::bind(address)? })
    }

    /// What the neighbours must be told.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Collective over `addresses`, of which this rank's is at `index`. The first rank makes the
    /// memory and hands it to the others.
    pub fn meet(self, addresses: Vec<Address>, index: usize) -> io::Result<Neighbourhood> {
        let [queues, segments] = if index == 0 {
            let files = [nameless_file("gasline-queues")?, nameless_file("gasline-segments")?];
            let mut missing = addresses.len() - 1;
            while missing > 0 {
                let (stream, _) = self.listener.accept()?;
                if is_same_user(&stream)? {
                    give(stream, &files)?;
                    missing -= 1;
                }
            }
            files
        } else {
            take(&connect(addresses[0])?)?
        };
        // Never unmapped: other threads poll it until the process is gone.
        let mapping =
            Box::leak(Box::new(Mapping::shared(&queues, addresses.len() * MAILBOX_BYTES)?));
        // SAFETY: the mapping is page-aligned, of this length and permanent, and a mailbox is valid
        // when zeroed and changes only through atomics and cells.
        let mailboxes: &[Mailbox] =
            unsafe { std::slice::from_raw_parts(mapping.base().cast(), addresses.len()) };
        Ok(Neighbourhood {
            own: &mailboxes[index],
            mailboxes,
            readers: Default::default(),
            watches: std::array::from_fn(|_| Watch::new(mapping.base().addr())),
            watches_claimed: AtomicUsize::new(0),
            addresses,
            index,
            doorbell: self.doorbell,
            segments,
        })
    }
}

fn is_same_user(stream: &UnixStream) -> io::Result<bool> {
    Ok(getsockopt(stream, sockopt::PeerCredentials)?.uid() == geteuid().as_raw())
}

fn connect(address: Address) -> io::Result<UnixStream> {
    loop {
        match UnixStream::connect_addr(&meeting_place(address)?) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
            Ok(stream) if is_same_user(&stream)? => return Ok(stream),
            Ok(_) => return Err(io::Error::other("the first rank on this host is another user's")),
        }
    }
}

fn give(mut stream: UnixStream, files: &[File; 2]) -> io::Result<()> {
    let descriptors = files.each_ref().map(File::as_raw_fd);
    let rights = [ControlMessage::ScmRights(&descriptors)];
    let byte = [IoSlice::new(&[0])];
    sendmsg::<()>(stream.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    // Descriptors in flight count against the limit on open files, so wait until these are taken.
    stream.read_to_end(&mut Vec::new()).map(drop)
}

fn take(stream: &UnixStream) -> io::Result<[File; 2]> {
    let mut space = nix::cmsg_space!([RawFd; 2]);
    loop {
        let mut byte = [0];
        let mut buffers = [IoSliceMut::new(&mut byte)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = match recvmsg::<()>(stream.as_raw_fd(), &mut buffers, Some(&mut space), flags)
        {
            Err(Errno::EINTR) => continue,
            result => result?,
        };
        return match message.cmsgs().map_err(|_| Errno::EMFILE)?.next() {
            Some(ControlMessageOwned::ScmRights(descriptors)) if descriptors.len() == 2 => {
                // SAFETY: the kernel has just made these descriptors for this process.
                Ok([0, 1].map(|index| unsafe { File::from_raw_fd(descriptors[index]) }))
            }
            _ => Err(io::Error::other("the first rank on this host ended during start-up")),
        };
    }
}

/// One rank's view of the ranks that it shares memory with, itself among them.
pub struct Neighbourhood {
    own: &'static Mailbox,
    mailboxes: &'static [Mailbox],
    readers: [CachePadded<Reader>; 3],
    watches: [Watch; WATCHES],
    watches_claimed: AtomicUsize,
    addresses: Vec<Address>,
    index: usize,
    doorbell: Doorbell,
    segments: File,
}

impl Neighbourhood {
    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.mailboxes.len()
    }

    /// This rank's place among them.
    pub fn index(&self) -> usize {
        self.index
    }

    pub(crate) fn mailbox(&self, neighbour: usize) -> &'static Mailbox {
        &self.mailboxes[neighbour]
    }

    /// Where these ranks meet, if they are few enough.
    #[inline(always)]
    pub fn board(&self) -> &Board {
        &self.mailboxes[0].board
    }

    /// Takes a watch for good, if one is left.
    pub(crate) fn claim_watch(&self) -> Option<&Watch> {
        let next = |claimed| (claimed < WATCHES).then_some(claimed + 1);
        Some(&self.watches[self.watches_claimed.fetch_update(Relaxed, Relaxed, next).ok()?])
    }

    #[inline(always)]
    fn watches(&self, class: Class) -> &[Watch] {
        let claimed = if class == Class::Reply { self.watches_claimed.load(Relaxed) } else { 0 };
        &self.watches[..claimed.min(WATCHES)]
    }

    /// Maps the one piece of memory that holds every neighbour's segment. All give the same length.
    pub fn map_segments(&self, len: usize) -> io::Result<Mapping> {
        Mapping::shared(&self.segments, len)
    }

    /// Sends the `len` bytes that `fill` writes, after all that this call has sent before, or
    /// returns false if there is no room. Other senders may wait on `fill`, so it only copies.
    #[inline]
    pub fn try_send_in_order(
        &self,
        neighbour: usize,
        class: Class,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> bool {
        assert!(len <= MAX_RECORD, "a record is longer than the inbox takes");
        let inbox = self.mailbox(neighbour).inbox(class);
        let Some((position, record)) = inbox.reserve(len) else { return false };
        fill(record);
        inbox.commit(position, len);
        self.wake(neighbour, Reasons::of(class));
        true
    }

    /// Whether [`try_send_in_order`](Self::try_send_in_order) would find room for `len` bytes.
    pub fn has_room_in_order(&self, neighbour: usize, class: Class, len: usize) -> bool {
        self.mailbox(neighbour).inbox(class).has_room(len)
    }

    /// Asks `neighbour` to send this rank no more requests, or lifts that.
    pub fn pause_requests(&self, neighbour: usize, is_paused: bool) {
        let (word, bit) = self.own.paused(neighbour);
        if is_paused {
            word.fetch_or(bit, Relaxed)
        } else {
            word.fetch_and(!bit, Relaxed)
        };
    }

    /// Whether `neighbour` has asked this rank to send it no requests.
    #[inline(always)]
    pub fn is_paused_by(&self, neighbour: usize) -> bool {
        let (word, bit) = self.mailbox(neighbour).paused(self.index);
        word.load(Relaxed) & bit != 0
    }

    /// Whether a record is waiting. This writes nothing, so any number of threads may spin on it.
    #[inline(always)]
    pub fn has_records(&self, class: Class) -> bool {
        self.watches(class).iter().any(|watch| watch.answer().is_some())
            || self.readers[class as usize].has_records(self.own, class)
    }

    /// Whether every record that has come has been handled. While another thread is receiving,
    /// [`has_records`](Self::has_records) can look at a line that it has just cleared.
    pub fn is_drained(&self, class: Class) -> bool {
        self.readers[class as usize].while_idle(|| !self.has_records(class)) == Some(true)
    }

    /// Whether a thread is inside [`receive`](Self::receive).
    pub fn is_receiving(&self, class: Class) -> bool {
        self.readers[class as usize].is_busy()
    }

    /// Gives `take` a bounded batch of records, unless another thread is receiving this class.
    /// When `take` returns false, the rest of that record's ring waits. Returns whether any came.
    #[inline(always)]
    pub fn receive(&self, class: Class, take: impl FnMut(Record, Option<Answer>) -> bool) -> bool {
        self.readers[class as usize].receive(self.own, (class, self.watches(class)), take)
    }

    /// The records and bytes received so far.
    pub fn received(&self, class: Class) -> (u64, u64) {
        self.readers[class as usize].totals()
    }

    /// Tells the neighbours which processor the caller is on.
    pub fn note_processor(&self) {
        let processor = sched_getcpu().map_or(0, |processor| processor as u32);
        if self.own.processor.load(Relaxed) != processor {
            self.own.processor.store(processor, Relaxed);
        }
    }

    /// Whether `neighbour` and this rank last noted the same processor.
    pub fn shares_processor_with(&self, neighbour: usize) -> bool {
        self.mailbox(neighbour).processor.load(Relaxed) == self.own.processor.load(Relaxed)
    }

    /// Asks to be woken for `reasons`, and returns whether that is a change. After a change, a
    /// record that was being sent at that moment may ring no bell: rescan soon.
    pub fn arm(&self, reasons: Reasons) -> bool {
        self.own.armed.set(reasons)
    }

    /// Wakes `neighbour` if it has asked to be woken for `reason`.
    #[inline]
    pub fn wake(&self, neighbour: usize, reason: Reasons) {
        if self.mailbox(neighbour).armed.take(reason) {
            self.ring(neighbour);
        }
    }

    /// Wakes `neighbour` whether it has asked or not.
    #[cold]
    pub fn ring(&self, neighbour: usize) {
        self.doorbell.ring(self.addresses[neighbour]);
    }

    /// Readable when this rank has been woken, until [`hear`](Self::hear).
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.doorbell.descriptor()
    }

    /// Answers the doorbell.
    pub fn hear(&self) {
        self.doorbell.hear();
    }
}
