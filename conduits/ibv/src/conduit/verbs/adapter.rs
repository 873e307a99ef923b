//! A completion queue of a device, and the objects that use it.

use std::ffi::c_int;
use std::io;
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::Arc;

use super::{Device, Owned, check, stop_blocking, sys};

/// The calls that `verbs.h` makes inline, through the provider's table.
struct DataPath {
    poll_cq: unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int,
    req_notify_cq: unsafe extern "C" fn(*mut sys::ibv_cq, c_int) -> c_int,
    post_send: Post<sys::ibv_qp, sys::ibv_send_wr>,
    post_recv: Post<sys::ibv_qp, sys::ibv_recv_wr>,
    post_srq_recv: Post<sys::ibv_srq, sys::ibv_recv_wr>,
}

type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;

impl DataPath {
    fn new(table: &sys::ibv_context_ops) -> Option<Self> {
        Some(Self {
            poll_cq: table.poll_cq?,
            req_notify_cq: table.req_notify_cq?,
            post_send: table.post_send?,
            post_recv: table.post_recv?,
            post_srq_recv: table.post_srq_recv?,
        })
    }
}

/// A device made ready for queue pairs. Each field is dropped before those it was made from.
pub struct Adapter {
    calls: DataPath,
    completions: Owned<sys::ibv_cq>,
    channel: Owned<sys::ibv_comp_channel>,
    device: Arc<Device>,
}

/// An object that keeps its adapter open.
pub struct Child<T> {
    object: Owned<T>,
    adapter: Arc<Adapter>,
}

/// A receive queue that queue pairs share.
pub type SharedQueue = Child<sys::ibv_srq>;
/// A connection's end, or a datagram endpoint.
pub type QueuePair = Child<sys::ibv_qp>;
/// The destination of a datagram.
pub type AddressHandle = Child<sys::ibv_ah>;

impl Adapter {
    /// Makes a queue with room for `entries` completions.
    pub fn new(device: Arc<Device>, entries: u32) -> io::Result<Arc<Self>> {
        let library = device.library;
        let context = device.context.raw();
        let calls = DataPath::new(&device.context.ops).ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the context is open, and the order of the fields keeps each object's parents
        // alive. The channel owns its descriptor.
        unsafe {
            let channel = library.ibv_create_comp_channel(context);
            let channel = Owned::new(channel, library.ibv_destroy_comp_channel)?;
            stop_blocking(channel.fd)?;
            let queue = library.ibv_create_cq(context, entries as _, null_mut(), channel.raw(), 0);
            let completions = Owned::new(queue, library.ibv_destroy_cq)?;
            Ok(Arc::new(Self { calls, completions, channel, device }))
        }
    }

    /// Fills the start of `batch` with completions, and returns their number.
    #[inline]
    pub fn poll(&self, batch: &mut [sys::ibv_wc]) -> io::Result<usize> {
        let queue = self.completions.raw();
        let room = batch.len() as c_int;
        // SAFETY: `batch` has room for that many.
        let count = unsafe { (self.calls.poll_cq)(queue, room, batch.as_mut_ptr()) };
        count.try_into().map_err(|_| io::Error::other("the completion queue has failed"))
    }

    /// Clears old events and returns a descriptor that the next completion makes readable.
    /// Completions that are in the queue already raise no event.
    pub fn arm(&self) -> io::Result<RawFd> {
        let library = self.device.library;
        let mut queue = null_mut();
        let mut context = null_mut();
        // SAFETY: the objects are alive, and the channel does not block.
        unsafe {
            while library.ibv_get_cq_event(self.channel.raw(), &mut queue, &mut context) == 0 {
                library.ibv_ack_cq_events(queue, 1);
            }
            check((self.calls.req_notify_cq)(self.completions.raw(), 0))?;
        }
        Ok(self.channel.fd)
    }

    /// # Safety
    /// `object` was just made in this domain, and `destroy` frees it.
    unsafe fn adopt<T>(
        self: &Arc<Self>,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Child<T>> {
        // SAFETY: the caller's promise, and the child keeps the domain alive.
        Ok(Child { object: unsafe { Owned::new(object, destroy) }?, adapter: self.clone() })
    }

    /// Makes a shared receive queue.
    pub fn shared_queue(self: &Arc<Self>, depth: u32) -> io::Result<SharedQueue> {
        let library = self.device.library;
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 };
        let mut init = sys::ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is alive.
        unsafe {
            let queue = library.ibv_create_srq(self.device.domain.raw(), &mut init);
            self.adopt(queue, library.ibv_destroy_srq)
        }
    }

    /// Makes a queue pair, which must be dropped before `shared`, and gives what it was granted.
    pub fn queue_pair(
        self: &Arc<Self>,
        qp_type: sys::ibv_qp_type,
        cap: sys::ibv_qp_cap,
        shared: Option<&SharedQueue>,
    ) -> io::Result<(QueuePair, sys::ibv_qp_cap)> {
        let library = self.device.library;
        let mut init = sys::ibv_qp_init_attr {
            send_cq: self.completions.raw(),
            recv_cq: self.completions.raw(),
            srq: shared.map_or(null_mut(), |queue| queue.object.raw()),
            cap,
            qp_type,
            ..Default::default()
        };
        // SAFETY: the objects are alive, and the kernel refuses to destroy a queue that is in use.
        let pair = unsafe {
            self.adopt(
                library.ibv_create_qp(self.device.domain.raw(), &mut init),
                library.ibv_destroy_qp,
            )
        };
        Ok((pair?, init.cap))
    }

    /// Makes a handle for datagrams along `path`.
    pub fn address(self: &Arc<Self>, mut path: sys::ibv_ah_attr) -> io::Result<AddressHandle> {
        let library = self.device.library;
        // SAFETY: the domain is alive.
        unsafe {
            self.adopt(
                library.ibv_create_ah(self.device.domain.raw(), &mut path),
                library.ibv_destroy_ah,
            )
        }
    }
}

impl AddressHandle {
    /// The handle, for a work request that completes before it is dropped.
    pub fn raw(&self) -> *mut sys::ibv_ah {
        self.object.raw()
    }
}

impl SharedQueue {
    /// Posts one receive.
    ///
    /// # Safety
    /// The adapter may write to `buffer` until completion `id`.
    #[inline]
    pub unsafe fn post_receive(&self, id: u64, buffer: sys::ibv_sge) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(self.adapter.calls.post_srq_recv, id, buffer) }
    }
}

impl QueuePair {
    /// The number by which peers name it.
    pub fn number(&self) -> u32 {
        self.object.qp_num
    }

    /// Moves to `state`, setting the attributes in `mask`.
    pub fn advance(
        &self,
        qp_state: sys::ibv_qp_state,
        attributes: sys::ibv_qp_attr,
        mask: sys::ibv_qp_attr_mask,
    ) -> io::Result<()> {
        let mut attributes = sys::ibv_qp_attr { qp_state, ..attributes };
        let library = self.adapter.device.library;
        let mask = mask | sys::IBV_QP_STATE;
        // SAFETY: the queue pair is alive.
        check(unsafe { library.ibv_modify_qp(self.object.raw(), &mut attributes, mask as _) })
    }

    /// Posts a chain of work requests.
    ///
    /// # Safety
    /// The chain is well formed, and the memory that it names may be used until it completes.
    #[inline]
    pub unsafe fn post_send(&self, chain: *mut sys::ibv_send_wr) -> io::Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { (self.adapter.calls.post_send)(self.object.raw(), chain, &mut null_mut()) })
    }

    /// Posts one receive.
    ///
    /// # Safety
    /// The adapter may write to `buffer` until completion `id`.
    pub unsafe fn post_receive(&self, id: u64, buffer: sys::ibv_sge) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.receive(self.adapter.calls.post_recv, id, buffer) }
    }
}

impl<T> Child<T> {
    /// # Safety
    /// As for `post_receive`.
    #[inline]
    unsafe fn receive(
        &self,
        post: Post<T, sys::ibv_recv_wr>,
        wr_id: u64,
        mut buffer: sys::ibv_sge,
    ) -> io::Result<()> {
        let mut request =
            sys::ibv_recv_wr { wr_id, next: null_mut(), sg_list: &mut buffer, num_sge: 1 };
        // SAFETY: the caller's promise; the call copies the request.
        check(unsafe { post(self.object.raw(), &mut request, &mut null_mut()) })
    }
}
