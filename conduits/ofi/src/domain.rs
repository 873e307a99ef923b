//! The open device, and memory registered with it.

use std::cell::Cell;
use std::ffi::c_void;
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gasline_conduit::{Error, Registration, Result, memlock};
use gasline_libfabric_sys::*;
use nix::sys::resource::{Resource, getrlimit};

use crate::info::Info;

/// An open libfabric object, closed on drop. Every such type starts with a `fid`.
///
/// An object must be dropped before those that it was made from or bound to.
pub struct Fid<T>(Cell<*mut T>);

impl<T> Fid<T> {
    /// Takes the object that `open` stores, or gives the status that it returns.
    ///
    /// # Safety
    /// If `open` returns 0, it has stored a new libfabric object.
    pub unsafe fn new(open: impl FnOnce(*mut *mut T) -> isize) -> std::result::Result<Self, isize> {
        let mut object = null_mut();
        match open(&mut object) {
            0 => Ok(Self(object.into())),
            status => Err(status),
        }
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.0.get()
    }

    pub fn fid(&self) -> *mut fid {
        self.get().cast()
    }

    /// Closes it ahead of the drop.
    ///
    /// # Safety
    /// It is not used again.
    pub unsafe fn close(&self) {
        let object = self.0.replace(null_mut()).cast::<fid>();
        if !object.is_null() {
            // SAFETY: the object is open.
            unsafe { call!(object, ops.close(object)) };
        }
    }

    /// `fi_ep_bind`.
    pub fn bind<U>(&self, other: &Fid<U>, flags: u64) -> isize {
        // SAFETY: both objects are open.
        unsafe { call!(self.fid(), ops.bind(self.fid(), other.fid(), flags)) }
    }

    /// The descriptor of a queue or wait set that was opened with `FI_WAIT_FD`, if it gives it out.
    pub fn descriptor(&self) -> Option<RawFd> {
        let mut fd: RawFd = -1;
        let place = (&raw mut fd).cast();
        // SAFETY: for such an object the command stores an `int`, or fails.
        let status =
            unsafe { call!(self.fid(), ops.control(self.fid(), FI_GETWAIT as i32, place)) };
        (status == 0 && fd >= 0).then_some(fd)
    }

    /// `fi_enable` or `fi_mr_enable`.
    pub fn enable(&self) -> isize {
        // SAFETY: the object is open, and the command takes no argument.
        unsafe { call!(self.fid(), ops.control(self.fid(), FI_ENABLE as i32, null_mut())) }
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        // SAFETY: it is being dropped.
        unsafe { self.close() };
    }
}

/// A provider's device.
pub struct Domain {
    pub domain: Fid<fid_domain>,
    pub fabric: Fid<fid_fabric>,
    pub info: Info,
    /// The last key asked for. It starts from a digest of the job's secret, so no other job has it.
    key: AtomicU64,
}

// SAFETY: nothing changes its offer or closes its objects before it is dropped. The calls on them are
// of libfabric's control interface, which any thread may use; see `Info::threading`.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn open(info: Info, first_key: u64) -> Result<Self> {
        // SAFETY: the attributes are libfabric's own, and each call stores an object or fails.
        unsafe {
            let attributes = (*info.as_ptr()).fabric_attr;
            let fabric =
                Fid::new(|out| (info.library.calls.fabric)(attributes, out, null_mut()) as _)
                    .map_err(|status| failure(&info, "open the fabric", status))?;
            let parent = fabric.get();
            let domain =
                Fid::new(|out| call!(parent, ops.domain(parent, info.as_ptr(), out, null_mut())))
                    .map_err(|status| failure(&info, "open the device", status))?;
            Ok(Self { domain, fabric, info, key: first_key.into() })
        }
    }

    /// The error for a call that was to `action` and returned `status`.
    pub fn failure(&self, action: &str, status: isize) -> Error {
        failure(&self.info, action, status)
    }

    /// Turns a status other than 0 into an error.
    pub fn check(&self, action: &str, status: isize) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.failure(action, status)) }
    }

    /// Registers `what`, for use through `endpoint`.
    ///
    /// # Safety
    /// The range stays mapped until the region is dropped. The endpoint is open, if the provider
    /// binds regions to one.
    pub unsafe fn register(
        &self,
        what: &str,
        range: *mut [u8],
        access: u64,
        endpoint: *mut fid,
    ) -> Result<Region> {
        // SAFETY: the caller's promise.
        unsafe { self.register_in(what, range, None, access, endpoint) }
    }

    /// The same for memory that may be in a `gpu`, which is an `fi_hmem_iface` and a device's number.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub unsafe fn register_in(
        &self,
        what: &str,
        range: *mut [u8],
        gpu: Option<[u64; 2]>,
        access: u64,
        endpoint: *mut fid,
    ) -> Result<Region> {
        let key = self.key.fetch_add(1, Relaxed);
        // One bit is spare, because all ones means "no key".
        let key = key & u64::MAX >> (65 - 8 * self.info.domain().mr_key_size.clamp(1, 8));
        let domain = self.domain.get();
        let start = range.cast_const().cast();
        let len = range.len();
        // SAFETY: the caller's promise; the call stores an object or fails.
        let mr = unsafe {
            Fid::new(|out| match gpu {
                None => call!(
                    domain,
                    mr.reg(domain.cast(), start, len, access, 0, key, 0, out, null_mut())
                ),
                Some([interface, device]) => {
                    let vector = libc::iovec { iov_base: range.cast(), iov_len: len };
                    let vector = std::ptr::from_ref(&vector).expose_provenance() as u64;
                    // An `fi_mr_attr`, with zeros for the fields that later releases have added.
                    let attributes =
                        [vector, 1, access, 0, key, 0, 0, 0, interface, device, 0, 0, 0, 0];
                    call!(domain, mr.regattr(domain.cast(), attributes.as_ptr().cast(), 0, out))
                }
            })
        };
        let action = format!("register {what}");
        let mr = mr.map_err(|it| memlock::explain(&action, len, self.info.library.describe(it)))?;
        if self.info.demands(FI_MR_ENDPOINT) {
            // SAFETY: both objects are open.
            self.check(&action, unsafe { call!(mr.fid(), ops.bind(mr.fid(), endpoint, 0)) })?;
            self.check(&action, mr.enable())?;
        }
        // SAFETY: the region is open, and enabled, so it has its key.
        let fid_mr { mem_desc, key, .. } = unsafe { *mr.get() };
        let address = if self.info.demands(FI_MR_VIRT_ADDR) { range.addr() as u64 } else { 0 };
        Ok(Region { _mr: mr, descriptor: mem_desc, key, address })
    }
}

fn failure(info: &Info, action: &str, status: isize) -> Error {
    let remedy = match (-status as i32, memlock::limit()) {
        (libc::EMFILE, _) => format!(
            "the limit on open files is {}, and over tcp each peer needs 2 for each channel; raise \
             the hard limit (ulimit -n, or nofile in /etc/security/limits.conf)",
            getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft)
        ),
        (libc::ENOMEM | libc::EPERM, Some(limit)) => format!(
            "the locked-memory limit is {} KiB, which may be too low for the provider's own \
             buffers; raise it (ulimit -l)",
            limit / 1024
        ),
        _ => info.rules.advice.to_owned(),
    };
    let provider = info.provider();
    let device = info.device();
    let cause = info.library.describe(status);
    Error::Local(format!("libfabric ({provider} on {device}) cannot {action}: {cause}; {remedy}"))
}

/// Registered memory.
pub struct Region {
    _mr: Fid<fid_mr>,
    /// What local operations quote.
    pub descriptor: *mut c_void,
    /// What peers quote.
    pub key: u64,
    /// What peers call the first byte.
    pub address: u64,
}

impl Registration for Region {
    type Handle = *mut c_void;

    fn handle(&self) -> *mut c_void {
        self.descriptor
    }
}
