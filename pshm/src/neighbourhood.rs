//! The ranks that share memory: how they meet, and what each can do to the others.
//!
//! Any thread may call any method of a [`Neighbourhood`] at any time. Its fields are fixed once the
//! ranks have met, except for the [readers](crate::reader) and two that senders change atomically:
//! `watches_used`, which only grows, and `flags_claimed`.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use nix::errno::Errno;
use nix::sched::sched_getcpu;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg, sockopt,
};
use nix::unistd::geteuid;

use crate::barrier::Barriers;
use crate::core_file;
use crate::doorbell::{Armed, Doorbell, Reasons};
use crate::fence::{self, Scope};
use crate::in_place::{InPlaceReply, MAX_IN_PLACE_REPLY, ReplyWatch};
use crate::lease::{Applicant, Contender, Flag, Leased, Ticket};
use crate::line::{Record, prefetch_for_write};
use crate::mailbox::{Class, FLAGS, MAILBOX_BYTES, Mailbox, PauseBit, Workspace};
use crate::memory::{Mapping, nameless_file, pool_file, populate, prefer_node};
use crate::parcels::Parcels;
use crate::reader::{Mark, Reader};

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
        let mut files = if index == 0 {
            let mut files = vec![
                nameless_file("gasline-queues")?,
                nameless_file("gasline-collectives")?,
                nameless_file("gasline-parcels")?,
                nameless_file("gasline-segments")?,
            ];
            // A kernel may have no hugetlbfs.
            files.extend(pool_file().ok());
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
        let pool = files.split_off(4).pop();
        let [queues, workspaces, parcels, segments] =
            files.try_into().expect("there are at least four");
        // SAFETY: these types are valid when zeroed, and change only through atomics and cells.
        let mailboxes: &[Mailbox] = unsafe { map_each(&queues, addresses.len()) }?;
        // SAFETY: as above.
        let workspaces = unsafe { map_each(&workspaces, addresses.len()) }?;
        // SAFETY: as above.
        let parcels = unsafe { map_each(&parcels, addresses.len()) }?;
        let can_fence = fence::register(Scope::Process);
        Ok(Neighbourhood {
            own: &mailboxes[index],
            mailboxes,
            workspaces,
            parcels,
            readers: Class::ALL.map(|_| Reader::new(can_fence)),
            watches_used: AtomicUsize::new(0),
            flags_claimed: (0..FLAGS / 2).map(|_| AtomicBool::new(false)).collect(),
            is_registered: fence::register(Scope::Host),
            addresses,
            index,
            doorbell: self.doorbell,
            segments,
            pool,
        })
    }
}

/// Maps one `T` for each of `ranks`, for good: other threads poll them until the process is gone.
///
/// # Safety
/// A `T` is valid when zeroed, and whatever other processes do to it.
unsafe fn map_each<T>(file: &File, ranks: usize) -> io::Result<&'static [T]> {
    let mapping = std::mem::ManuallyDrop::new(Mapping::shared(file, ranks * size_of::<T>())?);
    // SAFETY: the caller's promise; and the mapping is page-aligned, of this length and permanent.
    Ok(unsafe { std::slice::from_raw_parts(mapping.base().cast(), ranks) })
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

fn give(mut stream: UnixStream, files: &[File]) -> io::Result<()> {
    let descriptors = Vec::from_iter(files.iter().map(File::as_raw_fd));
    let rights = [ControlMessage::ScmRights(&descriptors)];
    let byte = [IoSlice::new(&[0])];
    sendmsg::<()>(stream.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    // Descriptors in flight count against the limit on open files, so wait until these are taken.
    stream.read_to_end(&mut Vec::new()).map(drop)
}

fn take(stream: &UnixStream) -> io::Result<Vec<File>> {
    let mut space = nix::cmsg_space!([RawFd; 5]);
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
            Some(ControlMessageOwned::ScmRights(descriptors)) if descriptors.len() >= 3 => {
                // SAFETY: the kernel has just made these descriptors for this process.
                Ok(descriptors.into_iter().map(|it| unsafe { File::from_raw_fd(it) }).collect())
            }
            _ => Err(io::Error::other("the first rank on this host ended during start-up")),
        };
    }
}

/// One rank's view of the ranks that it shares memory with, itself among them.
pub struct Neighbourhood {
    own: &'static Mailbox,
    mailboxes: &'static [Mailbox],
    workspaces: &'static [Workspace],
    parcels: &'static [Parcels],
    readers: [Reader; 3],
    /// How many of the watches have ever had a sender. Only those are polled.
    watches_used: AtomicUsize,
    /// For each pair of this rank's flags, whether a sender has it.
    flags_claimed: Box<[AtomicBool]>,
    /// Whether the neighbours' heavy fences reach this process.
    is_registered: bool,
    addresses: Vec<Address>,
    index: usize,
    doorbell: Doorbell,
    segments: File,
    pool: Option<File>,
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

    /// Keeps the memory that this rank polls on a NUMA node, though its neighbours write it first.
    pub fn keep_on_node(&self, node: usize) {
        prefer_node(self.own, node);
        prefer_node(&self.workspaces[self.index], node);
    }

    /// Allocates the memory that this rank's long requests and replies come through. Their senders
    /// would otherwise wait for that.
    pub fn allocate_inboxes(&self) {
        for class in [Class::Request, Class::Reply] {
            populate(&self.own.queue(class).inbox);
        }
    }

    /// The barriers of the groups whose first member is `neighbour`.
    pub fn barriers(&self, neighbour: usize) -> &'static Barriers {
        &self.workspaces[neighbour].barriers
    }

    /// The parcels of those groups.
    pub fn parcels(&self, neighbour: usize) -> &'static Parcels {
        &self.parcels[neighbour]
    }

    /// The [`STAGING_BYTES`](crate::STAGING_BYTES) that only `neighbour` writes.
    pub fn staging(&self, neighbour: usize) -> *mut u8 {
        self.workspaces[neighbour].staging.get().cast()
    }

    /// Takes two flags for a sender, if any are left, and gives the number of the first.
    pub(crate) fn claim_flags(&self) -> Option<u32> {
        let pair = self.flags_claimed.iter().position(|claimed| !claimed.swap(true, Acquire))?;
        Some((self.index * FLAGS + pair * 2) as u32)
    }

    pub(crate) fn release_flags(&self, first: u32) {
        self.flags_claimed[first as usize % FLAGS / 2].store(false, Release);
    }

    /// Any neighbour's flag.
    pub(crate) fn flag(&self, number: u32) -> &'static Flag {
        self.mailbox(number as usize / FLAGS).flag(number as usize % FLAGS)
    }

    /// One step towards a lease on one of `all`, for the sender that has `flag`.
    pub(crate) fn contend(
        &self,
        contender: &mut Contender,
        all: &[impl Leased],
        traffic: u64,
        flag: u32,
    ) -> Option<(usize, Ticket)> {
        let registry = &self.mailbox(0).registry;
        let flags = &|number| self.flag(number);
        let applicant = Applicant { registry, flags, flag, is_registered: self.is_registered };
        contender.step(all, traffic, applicant)
    }

    pub(crate) fn contend_for_watch(
        &self,
        contender: &mut Contender,
        flag: u32,
    ) -> Option<(&'static ReplyWatch, Ticket)> {
        let (index, ticket) = self.contend(contender, &self.own.watches, 1, flag)?;
        self.watches_used.fetch_max(index + 1, Relaxed);
        Some((&self.own.watches[index], ticket))
    }

    #[inline]
    fn watches(&self, class: Class) -> &[ReplyWatch] {
        let used = if class == Class::Reply { self.watches_used.load(Relaxed) } else { 0 };
        &self.own.watches[..used.min(self.own.watches.len())]
    }

    /// Frees the line of a reply that its rank has not collected, by sending it the usual way.
    #[cold]
    pub(crate) fn move_reply_to_inbox(&self, watch: &ReplyWatch) {
        let offset = std::ptr::from_ref(watch).addr() - self.mailboxes.as_ptr().addr();
        let requester = offset / MAILBOX_BYTES;
        if self.has_room_in_order(requester, Class::Reply, MAX_IN_PLACE_REPLY)
            && let Some(taken) = watch.take()
        {
            let Record { bytes, len } = taken.record;
            // SAFETY: the inbox gives room for the length asked, and the taken reply is ours.
            let fill = |to: *mut u8| unsafe { to.copy_from_nonoverlapping(bytes, len) };
            if self.try_send_in_order(requester, Class::Reply, len, fill) {
                taken.finish();
            } else {
                taken.put_back();
                self.wake(requester, Reasons::of(Class::Reply));
            }
        }
    }

    /// Maps the one piece of memory that holds every neighbour's segment. All give the same length.
    pub fn map_segments(&self, len: usize) -> io::Result<Mapping> {
        // Linux gives huge pages more readily to private memory. But a limit on that is for `malloc`.
        let is_limited = getrlimit(Resource::RLIMIT_DATA)?.0 != RLIM_INFINITY;
        let private =
            (self.size() == 1 && !is_limited).then(|| Mapping::private(len).ok()).flatten();
        let private = private.inspect(|it| core_file::leave_out(it.base().addr(), len));
        private.map_or_else(|| Mapping::shared(&self.segments, len), Ok)
    }

    /// The same from hugetlbfs's pool, if that has room. Either all neighbours use this, or none does.
    pub fn map_pooled_segments(&self, len: usize) -> Option<Mapping> {
        Mapping::pooled(self.pool.as_ref()?, len).ok()
    }

    /// Gives the pool back what was set aside, once no neighbour is going to map it.
    pub fn release_pool(&self) {
        self.pool.iter().for_each(|file| _ = file.set_len(0));
    }

    /// Sends the `len` bytes that `fill` writes, after all that this call has sent before, or
    /// returns false if there is no room. A slow `fill` slows the other senders, so it only copies.
    #[inline]
    pub fn try_send_in_order(
        &self,
        neighbour: usize,
        class: Class,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> bool {
        let inbox = &self.mailbox(neighbour).queue(class).inbox;
        let Some(claim) = inbox.claim(len) else { return false };
        fill(claim.record());
        claim.commit(len);
        self.wake(neighbour, Reasons::of(class));
        true
    }

    /// Whether [`try_send_in_order`](Self::try_send_in_order) would find room for `len` bytes.
    pub fn has_room_in_order(&self, neighbour: usize, class: Class, len: usize) -> bool {
        self.mailbox(neighbour).queue(class).inbox.has_room(len)
    }

    /// Asks `neighbour` to send this rank no more requests, or lifts that.
    pub fn pause_requests(&self, neighbour: usize, is_paused: bool) {
        self.own.set_paused(PauseBit::of(neighbour), is_paused);
    }

    /// Whether a record is waiting that no thread has begun, or may be soon. Any number of
    /// threads may spin on it. While another thread is receiving, it is only a hint.
    #[inline(always)]
    pub fn has_records(&self, class: Class) -> bool {
        self.watches(class).iter().any(ReplyWatch::has_reply)
            || self.readers[class as usize].has_records(self.own.queue(class))
    }

    /// True only if every record that has come has been handled to the end.
    pub fn is_drained(&self, class: Class) -> bool {
        // In this order, since a reply may move from its watch to the inbox.
        self.watches(class).iter().all(ReplyWatch::is_drained)
            && self.readers[class as usize].is_drained(self.own.queue(class))
    }

    /// Notes which requests have come, unless all of them have been handled.
    #[inline]
    pub fn mark_requests(&self) -> Option<Mark> {
        self.readers[Class::Request as usize].mark(self.own.queue(Class::Request))
    }

    /// True only if the requests that had come at the mark have been handled to the end.
    pub fn has_handled_requests(&self, mark: &Mark) -> bool {
        self.readers[Class::Request as usize].has_handled(self.own.queue(Class::Request), mark)
    }

    /// Whether another thread is receiving in a way that makes a [`receive`](Self::receive)
    /// pointless now. A thread that is in the handler of a request or a reply is not.
    pub fn is_receiving(&self, class: Class) -> bool {
        self.readers[class as usize].is_exclusive()
            && !self.watches(class).iter().any(ReplyWatch::has_reply)
    }

    /// Gives `take` a bounded batch of records. When `take` returns false, the rest of that
    /// record's ring waits. Returns whether any came.
    ///
    /// While another thread is receiving this class, a call usually takes nothing. But if calls
    /// find that thread with one request or reply for 20 µs, they take the records that follow, so
    /// `take` may run on several threads at once. For [`Class::System`] it never does.
    #[inline(always)]
    pub fn receive(
        &self,
        class: Class,
        mut take: impl FnMut(Record, Option<InPlaceReply>) -> bool,
    ) -> bool {
        let reader = &self.readers[class as usize];
        let queue = self.own.queue(class);
        let mut took = false;
        for watch in self.watches(class) {
            if let Some(taken) = watch.take() {
                // Another request will likely follow in the next line, so fetch that now.
                prefetch_for_write(taken.record.bytes.wrapping_add(MAX_IN_PLACE_REPLY).cast());
                taken.count();
                take(taken.record, None);
                taken.finish();
                took = true;
            }
        }
        if took && !reader.has_records(queue) {
            return true;
        }
        reader.receive(queue, class, take) | took
    }

    /// Whether a [`receive`](Self::receive) since the last call has caught up with a busy sender.
    /// Both ends are faster if the next comes a microsecond or two later.
    #[inline]
    pub fn take_caught_up(&self, class: Class) -> bool {
        self.readers[class as usize].take_caught_up()
    }

    /// The records and bytes that have been given to handlers so far.
    pub fn received(&self, class: Class) -> (u64, u64) {
        let in_place = self.watches(class).iter().map(ReplyWatch::totals);
        in_place.fold(self.readers[class as usize].totals(), |a, b| (a.0 + b.0, a.1 + b.1))
    }

    /// How many of those records came through the inbox, not a lane.
    pub fn received_by_inbox(&self, class: Class) -> u64 {
        self.readers[class as usize].inbox_records()
    }

    /// How many times one of this rank's lanes has gone to a sender.
    pub fn lanes_granted(&self, class: Class) -> u64 {
        self.own.queue(class).lanes_granted.load(Relaxed)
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

    /// Returns whether this rank had asked to be woken for `reason`. If so, the caller must see to it.
    #[inline]
    pub fn disarm(&self, reason: Reasons) -> bool {
        self.own.armed.take(reason)
    }

    /// What this rank's senders read, which holds its sentinel.
    pub fn armed(&self) -> &'static Armed {
        &self.own.armed
    }

    /// The same of any neighbour.
    pub fn armed_of(&self, neighbour: usize) -> &'static Armed {
        &self.mailbox(neighbour).armed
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

    /// Takes one ring from the doorbell.
    pub fn hear(&self) {
        self.doorbell.hear();
    }
}
