//! libibverbs, loaded at first use, and its objects as values that destroy themselves.

mod adapter;
mod region;
#[allow(clippy::all, clippy::undocumented_unsafe_blocks, unsafe_op_in_unsafe_fn)]
#[allow(dead_code, nonstandard_style)]
#[path = "bindings.rs"]
pub mod sys;

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::ops::Deref;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use gasline_conduit::{Error, Result};
use gasline_env::load_library;
use libloading::os::unix::RTLD_LAZY;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use once_cell::sync::OnceCell;

pub use adapter::{Adapter, AddressHandle, QueuePair, SharedQueue};
pub use region::MemoryRegion;

const LIBRARY: &str = "libibverbs.so.1";

/// The loaded library.
pub fn library() -> Result<&'static sys::Library> {
    static LOADED: OnceCell<sys::Library> = OnceCell::new();
    LOADED.get_or_try_init(|| {
        let explain = |cause| {
            format!(
                "cannot load {LIBRARY}: {cause}; install rdma-core 32 or later (on Debian, \
                 libibverbs1 and ibverbs-providers)"
            )
        };
        // SAFETY: the library of this name has the interface that the bindings describe.
        let library = unsafe {
            load_library(LIBRARY, RTLD_LAZY).and_then(|it| Ok(sys::Library::from_library(it)?))
        };
        let library = library.map_err(|error| Error::Local(error.message(explain)))?;
        if !is_fork_safe() {
            // It hides registered pages from a child, so that a fork does not move them. It fails
            // if the client has registered memory already; then only our pools are private pages,
            // and a fork is as safe as the client made it.
            // SAFETY: the call has no precondition.
            unsafe { library.ibv_fork_init() };
        }
        Ok(library)
    })
}

/// Whether the kernel gives a forked child its own copy of registered pages, as 5.12 and later do.
/// rdma-core before 35 cannot say.
pub fn is_fork_safe() -> bool {
    const IBV_FORK_UNNEEDED: c_int = 2;
    // SAFETY: the call's type is the manual's.
    unsafe {
        let call = optional_call::<unsafe extern "C" fn() -> c_int>("ibv_is_fork_initialized");
        call.is_some_and(|call| call() == IBV_FORK_UNNEEDED)
    }
}

/// A function that older releases lack.
///
/// # Safety
/// `F` is its type, and [`library`] has been called, which keeps the library loaded.
unsafe fn optional_call<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let library = load_library(LIBRARY, RTLD_LAZY).ok()?;
        // As for the other calls, one that is preloaded comes first.
        let own = libloading::os::unix::Library::this();
        own.get::<F>(name.as_bytes()).or_else(|_| library.get(name.as_bytes())).ok().map(|it| *it)
    }
}

/// # Safety
/// `fd` is open.
unsafe fn stop_blocking(fd: RawFd) -> io::Result<()> {
    // SAFETY: the caller's promise.
    fcntl(unsafe { BorrowedFd::borrow_raw(fd) }, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(())
}

/// The result of a call that returns zero or an error number.
fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        // Some providers return -1 and set errno.
        ..0 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code)),
    }
}

fn text(chars: &[c_char]) -> String {
    let bytes: &[u8] = bytemuck::cast_slice(chars);
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// The library's words for the status of a completion.
pub fn status_text(status: sys::ibv_wc_status) -> Result<String> {
    // SAFETY: the call returns a static string for any value.
    Ok(unsafe { CStr::from_ptr(library()?.ibv_wc_status_str(status)) }.to_string_lossy().into())
}

/// A request to send, with a word that comes out in the receiver's completion.
#[inline]
pub fn immediate_send(word: u32) -> sys::ibv_send_wr {
    let mut request = sys::ibv_send_wr { opcode: sys::IBV_WR_SEND_WITH_IMM, ..Default::default() };
    request.__bindgen_anon_1.imm_data = word.to_be();
    request
}

/// The word that came with an [`immediate_send`].
#[inline]
pub fn immediate_word(completion: &sys::ibv_wc) -> u32 {
    // SAFETY: both members of the union are plain words.
    u32::from_be(unsafe { completion.__bindgen_anon_1.imm_data })
}

/// An object of the library's.
struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    creator: u32,
}

// SAFETY: libibverbs lets any thread use any object.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: libibverbs locks its objects itself.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a creating call returned: null and errno, or an object.
    ///
    /// # Safety
    /// `destroy` is the call that frees `object`, and the objects it was made from outlive it.
    unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { object, destroy, creator: std::process::id() })
    }

    fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the object lives until `drop`, and changes only in calls that we make, during
        // which no reference is held.
        unsafe { self.object.as_ref() }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // A forked child shares the device's descriptor, and would destroy its parent's object.
        if std::process::id() == self.creator {
            // SAFETY: as promised to `new`.
            unsafe { (self.destroy)(self.raw()) };
        }
    }
}

/// An open device, and its protection domain.
pub struct Device {
    /// Its name, such as `mlx5_0`.
    pub name: String,
    /// Its directory in sysfs.
    pub path: PathBuf,
    /// Its limits.
    pub limits: sys::ibv_device_attr,
    library: &'static sys::Library,
    /// How many events have been taken, by any channel.
    events: AtomicU32,
    domain: Owned<sys::ibv_pd>,
    context: Owned<sys::ibv_context>,
}

impl Device {
    /// Opens every device. Each that cannot be used gives its name and the reason.
    pub fn open_all() -> Result<Vec<std::result::Result<Self, String>>> {
        let library = library()?;
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = unsafe { library.ibv_get_device_list(&mut count) };
        if list.is_null() {
            // The kernel has no verbs support loaded, which is to say no device.
            return Ok(Vec::new());
        }
        // SAFETY: the list has `count` devices, and an open device outlives the list.
        unsafe {
            let devices = (0..count as usize).map(|i| Self::open(library, *list.add(i))).collect();
            library.ibv_free_device_list(list);
            Ok(devices)
        }
    }

    /// # Safety
    /// `device` is in a list that has not been freed.
    unsafe fn open(
        library: &'static sys::Library,
        device: *mut sys::ibv_device,
    ) -> std::result::Result<Self, String> {
        // SAFETY: the caller's promise.
        let listed = unsafe { *device };
        let name = text(&listed.name);
        if listed.transport_type != sys::IBV_TRANSPORT_IB {
            return Err(format!("{name} is neither InfiniBand nor RoCE (try the ofi conduit)"));
        }
        let fail = |cause| {
            let node = text(&listed.dev_name);
            format!("{name} cannot be opened: {cause} (check access to /dev/infiniband/{node})")
        };
        // SAFETY: the caller's promise.
        let context =
            unsafe { Owned::new(library.ibv_open_device(device), library.ibv_close_device) };
        let context = context.map_err(fail)?;
        // SAFETY: the context owns the descriptor.
        unsafe { stop_blocking(context.async_fd) }.map_err(fail)?;
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the context is open and `limits` is writable.
        check(unsafe { library.ibv_query_device(context.raw(), &mut limits) }).map_err(fail)?;
        // SAFETY: the context is open, and the order of the fields keeps it so.
        let domain =
            unsafe { Owned::new(library.ibv_alloc_pd(context.raw()), library.ibv_dealloc_pd) };
        let domain = domain.map_err(fail)?;
        let path = text(&listed.ibdev_path).into();
        Ok(Self { name, path, limits, library, events: 0.into(), domain, context })
    }

    /// The present state of a port. Ports count from 1.
    pub fn port(&self, number: u8) -> io::Result<sys::ibv_port_attr> {
        let mut state = sys::ibv_port_attr::default();
        let out = (&raw mut state).cast();
        // SAFETY: the exported call fills the leading fields of the structure.
        check(unsafe { self.library.ibv_query_port(self.context.raw(), number, out) })?;
        Ok(state)
    }

    /// An entry of a port's table of partition keys.
    pub fn pkey(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open and `key` is writable.
        let status = unsafe {
            self.library.ibv_query_pkey(self.context.raw(), port, index.into(), &mut key)
        };
        check(status).ok().map(|()| u16::from_be(key))
    }

    /// Readable while [`next_event`](Self::next_event) has one.
    pub fn event_fd(&self) -> RawFd {
        self.context.async_fd
    }

    /// Takes the next of the device's asynchronous events, if there is one.
    pub fn next_event(&self) -> Option<sys::ibv_event_type> {
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the context is open and does not block, and only an event that came is acknowledged.
        unsafe {
            check(self.library.ibv_get_async_event(self.context.raw(), &mut event)).ok()?;
            self.library.ibv_ack_async_event(&mut event);
        }
        self.events.fetch_add(1, Relaxed);
        Some(event.event_type)
    }

    /// How many events have been taken. It wraps.
    pub fn events_taken(&self) -> u32 {
        self.events.load(Relaxed)
    }

    /// An entry of a port's address table: its `ibv_gid_type` and the GID, unless it is empty.
    pub fn gid(&self, port: u8, index: u8) -> Option<(sys::ibv_gid_type, [u8; 16])> {
        let mut entry = sys::ibv_gid_entry::default();
        let context = self.context.raw();
        let size = size_of_val(&entry);
        // SAFETY: `entry` is writable for `size` bytes, and any bytes are a GID.
        unsafe {
            let query = self.library._ibv_query_gid_ex;
            check(query(context, port.into(), index.into(), &mut entry, 0, size)).ok()?;
            Some((entry.gid_type, entry.gid.raw))
        }
    }
}
