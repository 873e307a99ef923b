//! An endpoint with its own completion queue and table of peers.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use gasline_conduit::{Error, Pool, Rank, Registrar, Result, Setup};
use gasline_libfabric_sys::*;

use crate::domain::{Domain, Fid, Region};
use crate::info::Info;
use crate::library::text;
use crate::nameplate::Identity;
use crate::rules::Carrier;
use crate::sockets::{self, Filter};

const AGAIN: isize = -libc::EAGAIN as isize;
const NOT_IMPLEMENTED: isize = -libc::ENOSYS as isize;
const ANY_SOURCE: fi_addr_t = u64::MAX;

/// Room for the completions of one poll.
pub type Batch = [MaybeUninit<fi_cq_tagged_entry>; 32];

/// What [`Endpoint::arm`] found.
pub enum Armed {
    /// There is something to read.
    Busy,
    /// The descriptor will become readable when there is.
    Wait(RawFd),
    /// The provider cannot say.
    Blind,
}

/// A completion queue, with a descriptor to wait on if the provider can give one.
struct Queue {
    cq: Fid<fid_cq>,
    wait_set: Option<Fid<fid_wait>>,
    wait: Option<RawFd>,
}

impl Queue {
    fn open(domain: &Domain, size: usize) -> Result<Self> {
        let fabric = domain.fabric.get();
        let parent = domain.domain.get();
        let rules = domain.info.rules;
        let size = if rules.sizes_queue.0 { 0 } else { size };
        let open_cq = |wait_obj, wait_set| {
            let format = FI_CQ_FORMAT_TAGGED;
            let mut wanted = fi_cq_attr { size, format, wait_obj, wait_set, ..Default::default() };
            // SAFETY: the domain is open, and the call stores an object or fails.
            unsafe {
                Fid::new(|out| call!(parent, ops.cq_open(parent, &mut wanted, out, null_mut())))
            }
        };
        let blind = || {
            let cq = open_cq(FI_WAIT_NONE, null_mut());
            let cq = cq.map_err(|status| domain.failure("open a completion queue", status))?;
            Ok(Self { cq, wait_set: None, wait: None })
        };
        if !rules.wakes(domain.info.library.release) {
            return blind();
        }
        if let Ok(cq) = open_cq(FI_WAIT_FD, null_mut())
            && let wait @ Some(_) = cq.descriptor()
        {
            return Ok(Self { cq, wait_set: None, wait });
        }
        // `ofi_rxd` gives out a descriptor only through a wait set.
        let mut wanted = fi_wait_attr { wait_obj: FI_WAIT_FD, flags: 0 };
        // SAFETY: the fabric is open, and the call stores an object or fails.
        let set = unsafe { Fid::new(|out| call!(fabric, ops.wait_open(fabric, &mut wanted, out))) };
        if let Ok(set) = set
            && let wait @ Some(_) = set.descriptor()
            && let Ok(cq) = open_cq(FI_WAIT_SET, set.get())
        {
            return Ok(Self { cq, wait_set: Some(set), wait });
        }
        blind()
    }
}

/// Scratch space that the provider owns while an operation is posted, one for each.
pub struct Contexts(Box<[UnsafeCell<fi_context2>]>);

impl Contexts {
    pub fn new(count: u32) -> Self {
        Self((0..count).map(|_| UnsafeCell::default()).collect())
    }

    /// The context to post operation number `index` with.
    #[inline]
    pub fn get(&self, index: u32) -> *mut c_void {
        self.0[index as usize].get().cast()
    }

    /// The number of the operation that was posted with `context`, if it is one of these.
    #[inline]
    pub fn index(&self, context: *mut c_void) -> Option<u32> {
        let index = context.addr().checked_sub(self.0.as_ptr().addr())? / size_of::<fi_context2>();
        (index < self.0.len()).then_some(index as u32)
    }
}

pub struct Endpoint {
    pub ep: Fid<fid_ep>,
    cq: Fid<fid_cq>,
    _wait_set: Option<Fid<fid_wait>>,
    av: Fid<fid_av>,
    wait: Option<RawFd>,
    /// Its own address.
    name: Vec<u8>,
    addresses: Vec<fi_addr_t>,
    /// Over the kernel's sockets, where this rank listens, and where each rank does.
    own_socket: Option<SocketAddr>,
    sockets: Vec<SocketAddr>,
    filter: Option<Filter>,
    /// For each rank, if keys alone do not keep other jobs out. Otherwise it is empty.
    identities: Vec<Cell<Identity>>,
    /// The bits of a tag that a receive ignores, which is all of them.
    any_tag: u64,
    drops: Cell<u64>,
    /// The last error that concerned no operation of this rank's.
    last_fault: RefCell<Option<String>>,
    pub info: Rc<Info>,
    pub domain: Arc<Domain>,
}

fn is_own_fault(status: isize) -> bool {
    [libc::ENOMEM, libc::EMFILE, libc::EINVAL].contains(&(-status as i32))
}

/// Room for an address. It is words, because providers read an address as an aligned structure.
type Name = [u64; 64];

impl Endpoint {
    /// Opens an endpoint for up to `depth` operations at once, within `GASLINE_PORTS`.
    pub fn open(domain: &Arc<Domain>, info: Info, depth: u32, ranks: usize) -> Result<Self> {
        let mut info = Rc::new(info);
        let Some(ip) = info.ip().filter(|_| info.rules.uses_sockets()) else {
            return Self::create(domain, &info, depth, ranks);
        };
        let carrier = info.rules.carrier;
        let try_port = |port| match carrier {
            Carrier::Udp => UdpSocket::bind((ip, port)).map(drop),
            _ => TcpListener::bind((ip, port)).map(drop),
        };
        let opened = gasline_env::with_free_port(|port| {
            try_port(port)?;
            Rc::get_mut(&mut info).expect("no endpoint has it").set_port(port);
            let opened = Self::create(domain, &info, depth, ranks);
            // Another program may have come between, and providers report that in different ways.
            opened.as_ref().map_or_else(|_| try_port(port), |_| Ok(())).map(|()| opened)
        });
        opened.map_err(|cause| Error::Local(format!("cannot open an endpoint on {ip}: {cause}")))?
    }

    fn create(domain: &Arc<Domain>, info: &Rc<Info>, depth: u32, ranks: usize) -> Result<Self> {
        let parent = domain.domain.get();
        let Queue { cq, wait_set, wait } = Queue::open(domain, 2 * depth as usize)?;
        let type_ = info.domain().av_type;
        let count = ranks;
        let mut attributes = fi_av_attr { type_, count, ..Default::default() };
        // SAFETY: the domain is open, and the call stores an object or fails.
        let av = unsafe {
            Fid::new(|out| call!(parent, ops.av_open(parent, &mut attributes, out, null_mut())))
        };
        let av = av.map_err(|status| domain.failure("open an address vector", status))?;
        // SAFETY: as above.
        let ep = unsafe {
            Fid::new(|out| call!(parent, ops.endpoint(parent, info.as_ptr(), out, null_mut())))
        };
        let ep = ep.map_err(|status| domain.failure("open an endpoint", status))?;
        domain.check("bind an address vector", ep.bind(&av, 0))?;
        domain.check("bind a completion queue", ep.bind(&cq, FI_TRANSMIT | FI_RECV))?;
        domain.check("enable an endpoint", ep.enable())?;
        let (mut name, mut len): (Name, _) = ([0; _], size_of::<Name>());
        // SAFETY: the call writes at most `len` bytes.
        let status =
            unsafe { call!(ep.get(), cm.getname(ep.fid(), name.as_mut_ptr().cast(), &mut len)) };
        domain.check("name an endpoint", status)?;
        let doubted = if domain.info.has_guessable_keys() { ranks } else { 0 };
        Ok(Self {
            ep,
            cq,
            _wait_set: wait_set,
            av,
            wait,
            name: bytemuck::bytes_of(&name)[..len].to_vec(),
            addresses: Vec::new(),
            own_socket: info
                .rules
                .uses_sockets()
                .then(|| sockets::address_in(&name, len))
                .flatten(),
            sockets: Vec::new(),
            filter: None,
            identities: vec![Cell::new(Identity::Doubted); doubted],
            any_tag: info.tag_mask(),
            drops: Cell::new(0),
            last_fault: RefCell::new(None),
            info: info.clone(),
            domain: domain.clone(),
        })
    }

    /// Collective: learns the address of every rank's counterpart.
    pub fn meet(mut self, setup: &mut Setup) -> Result<Rc<Self>> {
        let av = self.av.get();
        for (rank, theirs) in (setup.allgather)(&self.name)?.iter().enumerate() {
            let (mut name, mut address): (Name, _) = ([0; _], 0);
            bytemuck::bytes_of_mut(&mut name)[..theirs.len()].copy_from_slice(theirs);
            // SAFETY: `name` holds one address from the same provider.
            let added = unsafe {
                call!(av, ops.insert(av, name.as_ptr().cast(), 1, &mut address, 0, null_mut()))
            };
            if added != 1 {
                let status = if added < 0 { added } else { -libc::EADDRNOTAVAIL as isize };
                return Err(self
                    .domain
                    .failure(&format!("use the address of rank {rank}"), status));
            }
            self.addresses.push(address);
            if self.own_socket.is_some() {
                self.sockets.extend(sockets::address_in(&name, theirs.len()));
            }
        }
        if let (Carrier::Udp, Some(own)) = (self.info.rules.carrier, self.own_socket) {
            let filter = Filter::attach(own, &self.sockets).map_err(|cause| {
                Error::Local(format!(
                    "cannot keep other jobs' datagrams from the {} provider in a job of {} ranks \
                     ({cause}); raise net.core.optmem_max, or choose the udp conduit",
                    self.info.provider(),
                    self.sockets.len()
                ))
            })?;
            self.filter = Some(filter);
        }
        Ok(Rc::new(self))
    }

    /// Posts a receive for any message. Returns whether the provider took it.
    ///
    /// # Safety
    /// The `len` bytes at `buffer` are registered as `descriptor`. Nothing else uses them or
    /// `context` until the receive completes.
    #[inline]
    pub unsafe fn receive(
        &self,
        buffer: *mut u8,
        len: usize,
        descriptor: *mut c_void,
        context: *mut c_void,
    ) -> Result<bool> {
        let ep = self.ep.get();
        let buffer = buffer.cast();
        // SAFETY: the caller's promise.
        let status = unsafe {
            call!(
                ep,
                tagged.recv(ep, buffer, len, descriptor, ANY_SOURCE, 0, self.any_tag, context)
            )
        };
        self.accepted(None, status)
    }

    /// Counts a message that was not of this job.
    pub fn count_drop(&self) {
        self.drops.set(self.drops.get() + 1);
    }

    pub fn drops(&self) -> u64 {
        self.drops.get() + self.filter.as_ref().map_or(0, Filter::drops)
    }

    /// A remark on the last error that named no peer, or nothing. It may explain a peer's silence.
    pub fn last_fault(&self) -> String {
        let remark = |cause: &String| format!(" (libfabric last reported: {cause})");
        self.last_fault.borrow().as_ref().map(remark).unwrap_or_default()
    }

    /// Over TCP, how long ago the kernel last heard from the counterpart on `peer`.
    pub fn heard_ago(&self, peer: Rank) -> Option<Duration> {
        sockets::time_since_segment(self.own_socket?, *self.sockets.get(peer as usize)?)
    }

    #[inline]
    pub fn identity(&self, peer: Rank) -> Identity {
        self.identities.get(peer as usize).map_or(Identity::Known, Cell::get)
    }

    pub fn set_identity(&self, peer: Rank, identity: Identity) {
        if let Some(place) = self.identities.get(peer as usize) {
            place.set(identity);
        }
    }

    /// Registers pools of buffers, which are `what` to the user, for use through this endpoint.
    pub fn registrar(self: &Rc<Self>, what: &'static str, access: u64) -> Registrar<Region> {
        // A strong reference would keep the endpoint open after its buffers had gone.
        let endpoint = Rc::downgrade(self);
        Rc::new(move |pool: &Pool| {
            let it =
                endpoint.upgrade().expect("buffers are added only while their endpoint is open");
            // SAFETY: a registrar's caller keeps the pool for longer than the registration.
            unsafe { it.domain.register(what, pool.range(), access, it.ep.fid()) }
        })
    }

    #[inline]
    pub fn address(&self, peer: Rank) -> fi_addr_t {
        self.addresses[peer as usize]
    }

    /// Whether the provider took an operation for `peer`, given the status of the call.
    #[inline]
    pub fn accepted(&self, peer: Option<Rank>, status: isize) -> Result<bool> {
        match status {
            0 => Ok(true),
            AGAIN => {
                // The provider may be connecting anew, to whoever has the address now.
                peer.inspect(|peer| self.set_identity(*peer, Identity::Doubted));
                Ok(false)
            }
            _ => Err(self.failure(peer, status, "")),
        }
    }

    /// Drives the provider and reads completions. `peer_of` names the target of a context.
    ///
    /// A receive that failed is reported as one with an impossible length. It may well have been a
    /// stranger's message, and if it was a peer's, that peer will miss its receipt.
    #[inline]
    pub fn poll<'a>(
        &self,
        batch: &'a mut Batch,
        peer_of: impl FnOnce(*mut c_void) -> Option<Rank>,
    ) -> Result<&'a [fi_cq_tagged_entry]> {
        let cq = self.cq.get();
        // SAFETY: the queue has the batch's format, and writes as many entries as it reports.
        unsafe {
            match call!(cq, ops.read(cq, batch.as_mut_ptr().cast(), batch.len())) {
                AGAIN => Ok(&[]),
                count @ 0.. => {
                    Ok(std::slice::from_raw_parts(batch.as_ptr().cast(), count as usize))
                }
                status if status == -(FI_EAVAIL as isize) => {
                    Ok(std::slice::from_ref(batch[0].write(self.read_error(peer_of)?)))
                }
                status => Err(self.domain.failure("read a completion queue", status)),
            }
        }
    }

    #[cold]
    fn read_error(
        &self,
        peer_of: impl FnOnce(*mut c_void) -> Option<Rank>,
    ) -> Result<fi_cq_tagged_entry> {
        // Later releases have a longer entry, and not every provider checks which one it is given.
        let mut entries = [fi_cq_err_entry::default(); 2];
        let cq = self.cq.get();
        let mut buffer = [0; 256];
        // SAFETY: the entry is zeroed, so the provider lends its own error data, which lasts until
        // the next read. `strerror` returns a C string, in the buffer or static.
        let detail = unsafe {
            call!(cq, ops.readerr(cq, entries.as_mut_ptr(), 0));
            let fi_cq_err_entry { prov_errno, err_data, .. } = entries[0];
            let strerror = (*(*cq).ops).strerror.filter(|_| prov_errno != 0);
            strerror.map(|it| text(it(cq, prov_errno, err_data, buffer.as_mut_ptr(), buffer.len())))
        };
        let fi_cq_err_entry { op_context, flags, tag, err, .. } = entries[0];
        let status = -err.abs() as isize;
        let detail = detail.unwrap_or_default();
        let peer = peer_of(op_context);
        let is_inbound =
            !op_context.is_null() || flags & (FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE) != 0;
        if peer.is_some() || !is_inbound || is_own_fault(status) {
            return Err(self.failure(peer, status, &detail));
        }
        self.last_fault.replace(Some(self.domain.info.library.describe(status)));
        if op_context.is_null() {
            self.count_drop();
        }
        Ok(fi_cq_tagged_entry { op_context, tag, len: usize::MAX, ..Default::default() })
    }

    #[cold]
    fn failure(&self, peer: Option<Rank>, status: isize, detail: &str) -> Error {
        let info = &self.domain.info;
        let mut cause = info.library.describe(status);
        if !detail.is_empty() && detail != cause {
            cause = format!("{cause} ({detail})");
        }
        match peer {
            _ if is_own_fault(status) => self.domain.failure("start a transfer", status),
            Some(rank) => {
                let provider = info.provider();
                let device = info.device();
                Error::Peer { rank, cause: format!("{provider} on {device} reports: {cause}") }
            }
            None => Error::Local(format!(
                "libfabric ({}) lost a message: {cause}; a peer has died or the network has failed",
                info.provider()
            )),
        }
    }

    /// Whether the queue's descriptor is readable.
    pub fn is_signalled(&self) -> bool {
        self.wait.is_some_and(|fd| {
            let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
            // SAFETY: there is one entry.
            unsafe { libc::poll(&mut entry, 1, 0) == 1 }
        })
    }

    /// Prepares the queue's descriptor for a wait.
    pub fn arm(&self) -> Armed {
        let Some(fd) = self.wait else { return Armed::Blind };
        let fabric = self.domain.fabric.get();
        let mut queue = self.cq.fid();
        // SAFETY: the queue is open and belongs to the fabric.
        match unsafe { call!(fabric, ops.trywait(fabric, &mut queue, 1)) } {
            0 => Armed::Wait(fd),
            AGAIN => Armed::Busy,
            // A provider with a thread of its own, as sockets has, signals without being asked.
            NOT_IMPLEMENTED if self.domain.info.domain().data_progress == FI_PROGRESS_AUTO => {
                Armed::Wait(fd)
            }
            _ => Armed::Blind,
        }
    }
}
