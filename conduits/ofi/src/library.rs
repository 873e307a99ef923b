//! Loads libfabric at first use, and undoes what loading it does to the process.

use std::ffi::{CStr, CString, c_char};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use gasline_conduit::nics::Sysfs;
use gasline_conduit::{Error, Result, memlock};
use gasline_env::load_library;
use gasline_libfabric_sys::{FI_MAJOR_VERSION, FI_MINOR_VERSION, Library, SONAME};
use nix::sched::{sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::rules::{Rules, TABLE, is_overruled};

/// The interface that the bindings describe, as `FI_VERSION` encodes it.
const BINDINGS: u32 = (FI_MAJOR_VERSION << 16 | FI_MINOR_VERSION) as u32;
/// The interface to ask for. Its structures are those of the bindings, and below it efa does RMA in
/// software on older devices (`efa_rdm_util.c`).
const INTERFACE: u32 = 1 << 16 | 18;
/// The oldest release whose structures have every field that the conduit touches.
const OLDEST: u32 = 1 << 16 | 9;

/// The largest message that a tuned `tcp;ofi_rxm` sends without a rendezvous.
pub const TCP_EAGER: usize = 128 << 10;

/// The size of the job that this process is in, once that is known.
static RANKS: OnceLock<usize> = OnceLock::new();
/// The variables that [`suggest`] has set.
static SUGGESTED: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Gives the job's size ahead of any probe, since libfabric sizes its queues as it loads.
pub fn expect_ranks(ranks: usize) {
    RANKS.get_or_init(|| ranks);
}

/// Whether the variable `name` has its value from the conduit, and not from the user.
pub fn is_suggested(name: &str) -> bool {
    SUGGESTED.lock().unwrap_or_else(PoisonError::into_inner).iter().any(|it| it == name)
}

/// Runs before `main`. libfabric reads its variables once, perhaps for an MPI that starts first.
extern "C" fn suggest_ahead_of_mpi() {
    let row = Rules::made_for(&Sysfs::here().drivers()).filter(|row| row.follows_mpi.0);
    let variables = row.into_iter().flat_map(|row| row.variables.0);
    suggest(variables.map(|(name, value)| (*name, (*value).to_owned())));
}

#[used]
// SAFETY: the section holds functions for the loader to call, and this one needs only the C library.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = suggest_ahead_of_mpi;

/// The loaded library.
pub struct Libfabric {
    pub calls: Library,
    /// As `FI_VERSION` encodes it.
    pub release: u32,
}

impl Libfabric {
    /// Loads the library, if this is the first call.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Libfabric>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        // A static library gives a program only the parts that it refers to.
        std::hint::black_box(&AT_LOAD);
        memlock::raise_limit();
        // Stops a PSM library from installing handlers, and from resetting them at exit.
        suggest([("IPATH_NO_BACKTRACE", "1".into())]);
        undisturbed(|| {
            let explain = |cause| {
                format!(
                    "cannot load {SONAME}: {cause}; install libfabric (Debian: libfabric1), add \
                     its directory to LD_LIBRARY_PATH, or choose another conduit"
                )
            };
            // SAFETY: this is libfabric, and what its initialisers are known to disturb is put back.
            let calls = unsafe {
                load_library(SONAME, libc::RTLD_LAZY).and_then(|it| Ok(Library::new(it)?))
            };
            let calls = calls.map_err(|error| Error::Local(error.message(explain)))?;
            // SAFETY: `fi_version` has no preconditions.
            let library = Self { release: unsafe { (calls.version)() }, calls };
            if library.release < OLDEST {
                let found = library.release();
                return Err(Error::Local(format!(
                    "libfabric {found} is too old; install 1.17 or later"
                )));
            }
            suggest(tuning(RANKS.get().copied(), library.release));
            Ok(library)
        })
    }

    /// The interface version to ask for.
    pub fn interface(&self) -> u32 {
        self.release.min(INTERFACE)
    }

    /// The release, as in `1.17`.
    pub fn release(&self) -> String {
        format!("{}.{}", self.release >> 16, self.release & 0xffff)
    }

    /// The text for a status of either sign.
    pub fn describe(&self, status: isize) -> String {
        // SAFETY: `fi_strerror` returns a static string for any number.
        unsafe { text((self.calls.strerror)(status.abs() as i32)) }
    }
}

/// Copies a C string. Null gives the empty string.
///
/// # Safety
/// `string` is null or ends in a zero.
pub unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// Runs `work`, then puts back the signal handlers and this thread's CPU set. The PSM libraries
/// change both as they load, whichever provider is wanted, and some providers do so as they open.
pub fn undisturbed<T>(work: impl FnOnce() -> T) -> T {
    let action = |signal| {
        // SAFETY: all zeros is a valid `sigaction`, and the call only writes to it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, null(), &mut action);
            action
        }
    };
    let this_thread = Pid::from_raw(0);
    let cpus = sched_getaffinity(this_thread);
    let before: Vec<_> = (1..=libc::SIGSYS).map(|signal| (signal, action(signal))).collect();
    let outcome = work();
    for (signal, old) in before {
        if action(signal).sa_sigaction != old.sa_sigaction {
            // SAFETY: this is the action that the process had chosen.
            unsafe { libc::sigaction(signal, &old, null_mut()) };
        }
    }
    if let Ok(cpus) = cpus {
        // It fails only if those CPUs have been taken away meanwhile.
        let _ = sched_setaffinity(this_thread, &cpus);
    }
    outcome
}

/// The provider that is likely to be chosen, as far as can be told before libfabric is asked.
fn expected() -> &'static Rules {
    let drivers = Sysfs::here().drivers();
    match std::env::var("FI_PROVIDER") {
        Ok(wanted) if !wanted.starts_with('^') && !wanted.contains(',') => Rules::of(&wanted),
        _ if drivers.is_empty() => Rules::of("tcp"),
        _ => Rules::made_for(&drivers).unwrap_or(Rules::of("verbs")),
    }
}

/// The settings to suggest to libfabric before its first query.
fn tuning(ranks: Option<usize>, release: u32) -> Vec<(&'static str, String)> {
    let expected = expected();
    let mut settings = Vec::new();
    // A program may probe before it joins its job, but most launchers announce the size.
    let announced = ["GASLINE_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];
    let announced = || announced.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
    // Completion queues are sized by it: too few peers overrun them, too many cannot open.
    settings.extend(ranks.or_else(announced).map(|ranks| ("FI_UNIVERSE_SIZE", ranks)));
    // `ofi_rxm` takes a step of a connection only this often, in microseconds. At its own 10 ms, the
    // first operation to each peer takes 20.
    settings.push(("FI_OFI_RXM_CM_PROGRESS_INTERVAL", 1000));
    // This release's `ofi_rxm` moves tcp messages straight to and from the conduit's buffers. It
    // then needs no rendezvous, and next to none of its own buffers, which come to 60 MiB.
    if release == BINDINGS {
        settings.push(("FI_OFI_RXM_EAGER_LIMIT", TCP_EAGER));
        if expected.has_large_messages.0 {
            settings.extend([("FI_OFI_RXM_BUFFER_SIZE", 1024), ("FI_OFI_RXM_MSG_RX_SIZE", 128)]);
        }
    }
    let of_providers =
        TABLE.iter().flat_map(|row| row.variables.0).filter(|(name, _)| !is_overruled(name));
    let of_providers = of_providers.chain(expected.cache.0.variables());
    let of_providers = of_providers.map(|(name, value)| (*name, (*value).to_owned()));
    settings
        .into_iter()
        .map(|(name, value)| (name, value.to_string()))
        .chain(of_providers)
        .collect()
}

/// Gives values to variables, unless the user has. libfabric has no other way to take them.
///
/// It publishes a longer copy of the environment. Unlike `setenv` that frees nothing, so it cannot
/// harm a thread that is in `getenv`.
pub fn suggest<'a>(settings: impl IntoIterator<Item = (&'a str, String)>) {
    unsafe extern "C" {
        static environ: AtomicPtr<*mut c_char>;
    }
    /// Every copy that has been published, so that a leak checker still finds it and its strings.
    static COPIES: Mutex<Vec<&[AtomicPtr<c_char>]>> = Mutex::new(Vec::new());
    let mut copies = COPIES.lock().unwrap_or_else(PoisonError::into_inner);
    let unset = settings.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
    let mut suggested = SUGGESTED.lock().unwrap_or_else(PoisonError::into_inner);
    let unset = unset.inspect(|(name, _)| suggested.push((*name).to_owned()));
    let entries = unset.filter_map(|(name, value)| CString::new(format!("{name}={value}")).ok());
    let entries = Vec::from_iter(entries.map(CString::into_raw));
    if entries.is_empty() {
        return;
    }
    let mut list = Vec::new();
    // SAFETY: `environ` is null or a null-ended array, which others may change only while the
    // process has one thread. POSIX lets a program point it at another.
    unsafe {
        let mut next = environ.load(Ordering::Acquire);
        while !next.is_null() && !(*next).is_null() {
            list.push(*next);
            next = next.add(1);
        }
        // `setenv` overwrites entries in place, so a second copy, after the null, keeps the new ones.
        list.extend([&entries[..], &[null_mut()], &entries].concat());
        let list = Vec::from_iter(list.into_iter().map(AtomicPtr::new)).leak();
        environ.store(list.as_mut_ptr().cast(), Ordering::Release);
        copies.push(list);
    }
}
