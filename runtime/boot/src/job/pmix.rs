//! PMIx, which Open MPI's `mpirun` and Slurm's `pmix` plug-in serve. The client library is loaded
//! on use, so the few types of the PMIx standard's ABI that we need are declared here.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use gasline_env::own_variable;

use super::foreign::{Session, Store};
use crate::{Result, error};

const SUCCESS: c_int = 0;
const OPERATION_SUCCEEDED: c_int = -157;
const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_UINT32: u16 = 14;
const TYPE_BYTE_OBJECT: u16 = 27;

#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    uint32: u32,
    bytes: Bytes,
    largest: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Bytes {
    start: *mut u8,
    length: usize,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

type Callback = extern "C" fn(c_int, *mut c_void);

struct Api {
    init: unsafe extern "C" fn(*mut Proc, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(
        *const Proc,
        usize,
        *const Info,
        usize,
        Callback,
        *mut c_void,
    ) -> c_int,
    get: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Proc, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Api {
    fn load(name: &str) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: the types are those of the PMIx standard, and the library is never unloaded. Its
        // own plug-ins need its symbols to be global.
        unsafe {
            let library =
                std::mem::ManuallyDrop::new(Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL)?);
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence_nb")?,
                get: *library.get(b"PMIx_Get")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                abort: *library.get(b"PMIx_Abort")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: it returns a static string for any number.
        let cause = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(error!("{call} failed: {cause}; is the launcher that set PMIX_NAMESPACE running?"))
    }
}

/// The outcome of the fence in flight, which the library's own thread delivers.
static FENCE: (Mutex<Option<c_int>>, Condvar) = (Mutex::new(None), Condvar::new());

extern "C" fn fence_done(status: c_int, _: *mut c_void) {
    if let Ok(mut outcome) = FENCE.0.lock() {
        *outcome = Some(status);
        FENCE.1.notify_all();
    }
}

/// Asks a fence to bring every rank's values here. The library may read it until the fence is done.
static COLLECT: Collect = Collect({
    let (mut key, name) = ([0; 512], b"pmix.collect");
    key.split_at_mut(name.len()).0.copy_from_slice(name);
    Info { key, flags: 0, value: Value { kind: TYPE_BOOL, data: Data { flag: true } } }
});

struct Collect(Info);

// SAFETY: it holds no pointer and is never written.
unsafe impl Sync for Collect {}

pub fn connect() -> Result<Session> {
    if let Some(name) =
        ["PMIX_NAMESPACE", "PMIX_RANK"].into_iter().find(|n| own_variable(n).is_none())
    {
        return Err(error!("the launcher's PMIx variables are incomplete: {name} is not set"));
    }
    let name = own_variable("GASLINE_PMIX_LIBRARY").unwrap_or("libpmix.so.2".into());
    let api = Api::load(&name).map_err(|cause| {
        error!(
            "the launcher uses PMIx, but {cause}; give the library's path in GASLINE_PMIX_LIBRARY"
        )
    })?;
    let mut me = Proc { namespace: [0; 256], rank: 0 };
    // SAFETY: `me` is writable, and there are no options.
    api.check("PMIx_Init", unsafe { (api.init)(&mut me, null(), 0) })?;
    let pmix = Pmix { api, me, parent: watch_parent() };
    // SAFETY: the field is the one for that type.
    let size =
        pmix.get(RANK_WILDCARD, c"pmix.job.size", TYPE_UINT32, |data| unsafe { data.uint32 })?;
    Ok(Session { rank: me.rank, size, socket: pmix.parent.clone(), store: Box::new(pmix) })
}

/// A descriptor that is readable once the parent process has died. PMIx offers none of its own.
fn watch_parent() -> Option<Arc<OwnedFd>> {
    // SAFETY: the call takes no pointer, and a result that is not negative is a new descriptor.
    unsafe {
        let fd = libc::syscall(libc::SYS_pidfd_open, libc::getppid(), 0);
        (fd >= 0).then(|| Arc::new(OwnedFd::from_raw_fd(fd as c_int)))
    }
}

struct Pmix {
    api: Api,
    me: Proc,
    parent: Option<Arc<OwnedFd>>,
}

impl Pmix {
    /// Looks up a value of type `kind`, and frees it after `read` has taken what it owns.
    fn get<T>(&self, rank: u32, key: &CStr, kind: u16, read: impl Fn(&Data) -> T) -> Result<T> {
        let (owner, mut value) = (Proc { rank, ..self.me }, null_mut());
        // SAFETY: the arguments outlive the call, which gives a value from `malloc` on success.
        unsafe {
            self.api
                .check("PMIx_Get", (self.api.get)(&owner, key.as_ptr(), null(), 0, &mut value))?;
            let found = value.as_ref().filter(|value| value.kind == kind).map(|v| read(&v.data));
            libc::free(value.cast());
            found.ok_or_else(|| error!("PMIx gave a value of the wrong type for {key:?}"))
        }
    }
}

fn key(round: u32) -> CString {
    CString::new(format!("gasline.{round}")).unwrap_or_default()
}

impl Store for Pmix {
    fn publish(&mut self, round: u32, value: &[u8]) -> Result<()> {
        let bytes = Bytes { start: value.as_ptr().cast_mut(), length: value.len() };
        let (api, value) = (&self.api, Value { kind: TYPE_BYTE_OBJECT, data: Data { bytes } });
        // SAFETY: `put` copies its key and value, and the fence's one option is static.
        let status = unsafe {
            api.check("PMIx_Put", (api.put)(SCOPE_GLOBAL, key(round).as_ptr(), &value))?;
            api.check("PMIx_Commit", (api.commit)())?;
            (api.fence)(null(), 0, &COLLECT.0, 1, fence_done, null_mut())
        };
        if status == OPERATION_SUCCEEDED {
            fence_done(SUCCESS, null_mut());
            return Ok(());
        }
        api.check("PMIx_Fence_nb", status)
    }

    fn fenced(&mut self, block: bool) -> Result<bool> {
        let limit = Duration::from_millis(if block { 100 } else { 0 });
        loop {
            let outcome = FENCE.0.lock().unwrap_or_else(PoisonError::into_inner);
            let waited = FENCE.1.wait_timeout_while(outcome, limit, |outcome| outcome.is_none());
            let outcome = waited.unwrap_or_else(PoisonError::into_inner).0.take();
            match outcome {
                Some(status) => return self.api.check("PMIx_Fence_nb", status).map(|()| true),
                None if self.is_lost() => return Err(error!("the launcher has gone")),
                None if !block => return Ok(false),
                None => {}
            }
        }
    }

    fn fetch(&mut self, round: u32, rank: u32) -> Result<Vec<u8>> {
        // SAFETY: the field is the one for that type, and its bytes are ours to free.
        self.get(rank, &key(round), TYPE_BYTE_OBJECT, |data| unsafe {
            let Bytes { start, length } = data.bytes;
            let copy =
                (!start.is_null()).then(|| std::slice::from_raw_parts(start, length).to_vec());
            libc::free(start.cast());
            copy.unwrap_or_default()
        })
    }

    fn is_lost(&mut self) -> bool {
        self.parent.as_ref().is_some_and(|parent| {
            poll(&mut [PollFd::new(parent.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
        })
    }

    fn finalize(&mut self) {
        // SAFETY: there are no options, and no other call follows.
        unsafe { (self.api.finalize)(null(), 0) };
    }

    fn abort(&mut self, status: i32) {
        // SAFETY: the message is static, and no processes means all of them.
        unsafe { (self.api.abort)(status, c"a Gasline rank ended the job".as_ptr(), null(), 0) };
    }
}
