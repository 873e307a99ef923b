//! PMIx, which Open MPI's `mpirun` and Slurm's `pmix` plug-in serve. The client library is loaded
//! on use, so the few types of the PMIx standard's ABI that we need are declared here.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use libloading::os::unix::{RTLD_GLOBAL, RTLD_NOW};

use gasline_env::{ENVIRONMENT, LoadError, load_library, own_variable, text};

use super::detect::lineage;
use super::mpi::{Mpi, open_mpi_version};
use super::store::{Session, Store, watch_parent};
use crate::{Result, error};

const SUCCESS: c_int = 0;
const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT32: u16 = 14;

/// More than the libraries of a process that may each have called `PMIx_Init`.
const MAX_USERS: usize = 8;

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
    string: *const c_char,
    largest: [usize; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

struct Api {
    init: unsafe extern "C" fn(*mut Proc, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    initialized: unsafe extern "C" fn() -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Proc, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Api {
    fn load(name: &str) -> std::result::Result<Self, LoadError> {
        // SAFETY: the types are those of the PMIx standard, and the library is never unloaded. Its
        // own plug-ins need its symbols to be global.
        unsafe {
            let library = std::mem::ManuallyDrop::new(load_library(name, RTLD_NOW | RTLD_GLOBAL)?);
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence")?,
                get: *library.get(b"PMIx_Get")?,
                initialized: *library.get(b"PMIx_Initialized")?,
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

/// Open MPI 4 may have a PMIx of its own, inside a plug-in. Its daemons then speak that version, and
/// a program's MPI uses that copy.
fn bundled_with_open_mpi() -> Option<Api> {
    own_variable("OMPI_MCA_orte_launch")?;
    let program = |process| std::fs::read_link(format!("/proc/{process}/exe")).ok();
    let is_daemon = |path: &PathBuf| path.ends_with("orted") || path.ends_with("orterun");
    let daemon = lineage().filter_map(program).find(is_daemon)?;
    let prefix = daemon.parent()?.parent()?;
    let plug_in = |folder| prefix.join(folder).join("openmpi/mca_pmix_pmix3x.so");
    Api::load(["lib", "lib64"].map(plug_in).iter().find(|path| path.exists())?.to_str()?).ok()
}

pub fn connect() -> Result<Session> {
    if let Some(name) =
        ["PMIX_NAMESPACE", "PMIX_RANK"].into_iter().find(|n| own_variable(n).is_none())
    {
        return Err(error!("the launcher's PMIx variables are incomplete: {name} is not set"));
    }
    let name = ENVIRONMENT.get("GASLINE_PMIX_LIBRARY", text)?;
    let api = match name {
        Some(name) => Api::load(&name),
        None => bundled_with_open_mpi().map_or_else(|| Api::load("libpmix.so.2"), Ok),
    };
    let api = api.map_err(|failure| {
        let remedy = |cause| format!("{cause}; give the library's path in GASLINE_PMIX_LIBRARY");
        error!("the launcher uses PMIx, but {}", failure.message(remedy))
    })?;
    let mut me = Proc { namespace: [0; 256], rank: 0 };
    // SAFETY: `me` is writable, and there are no options.
    api.check("PMIx_Init", unsafe { (api.init)(&mut me, null(), 0) })?;
    let pmix = Pmix { api, me };
    // SAFETY: the field is the one for that type.
    let size =
        pmix.look_up(RANK_WILDCARD, c"pmix.job.size", TYPE_UINT32, |data| unsafe { data.uint32 })?;
    Ok(Session { rank: me.rank, size, parent: watch_parent(), store: Arc::new(pmix) })
}

struct Pmix {
    api: Api,
    me: Proc,
}

impl Pmix {
    /// Looks up a value of type `kind`, and frees it after `read` has taken what it owns.
    fn look_up<T>(&self, rank: u32, key: &CStr, kind: u16, read: impl Fn(&Data) -> T) -> Result<T> {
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

impl Store for Pmix {
    fn put(&self, key: &str, value: &str) -> Result<()> {
        let [key, text] = [key, value].map(|text| CString::new(text).unwrap_or_default());
        let value = Value { kind: TYPE_STRING, data: Data { string: text.as_ptr() } };
        // SAFETY: it copies its key and value.
        self.api.check("PMIx_Put", unsafe { (self.api.put)(SCOPE_GLOBAL, key.as_ptr(), &value) })
    }

    fn fence(&self) -> Result<()> {
        // This option brings the values to each host with the fence.
        let (mut key, name) = ([0; 512], b"pmix.collect");
        key[..name.len()].copy_from_slice(name);
        let value = Value { kind: TYPE_BOOL, data: Data { flag: true } };
        // SAFETY: the one option outlives the call, and no processes means all of them.
        unsafe {
            self.api.check("PMIx_Commit", (self.api.commit)())?;
            self.api
                .check("PMIx_Fence", (self.api.fence)(null(), 0, &Info { key, flags: 0, value }, 1))
        }
    }

    fn get(&self, owner: u32, key: &str) -> Result<String> {
        // SAFETY: the field is the one for that type, and its text is ours to free.
        self.look_up(owner, &CString::new(key).unwrap_or_default(), TYPE_STRING, |data| unsafe {
            let text = (!data.string.is_null())
                .then(|| CStr::from_ptr(data.string).to_string_lossy().into());
            libc::free(data.string.cast_mut().cast());
            text.unwrap_or_default()
        })
    }

    fn rest(&self) {
        // From version 5, Open MPI learns its rank only if it finds the library closed.
        if Mpi::now() == Mpi::Unstarted && open_mpi_version().is_some_and(|major| major >= 5) {
            // SAFETY: there are no options, and `abort` opens the library again.
            unsafe { (self.api.finalize)(null(), 0) };
        }
    }

    fn finalize(&self) {
        // The library counts its users, and tells the launcher only when the last has finished.
        // SAFETY: there are no options, and the process makes no more use of the library.
        unsafe {
            for _ in (0..MAX_USERS).take_while(|_| (self.api.initialized)() != 0) {
                (self.api.finalize)(null(), 0);
            }
        }
    }

    fn abort(&self, status: i32) {
        // SAFETY: there are no options, the message is static, and no processes means all of them.
        unsafe {
            if (self.api.initialized)() == 0 {
                (self.api.init)(&mut { self.me }, null(), 0);
            }
            (self.api.abort)(status, c"a Gasline rank ended the job".as_ptr(), null(), 0);
        }
    }
}
