//! Starting and ending, and what a PE keeps meanwhile.
//!
//! A process joins its job at its first `shmem_init`, and leaves it as it exits. The last
//! `shmem_finalize` only takes back what the program was given, so that it can begin again.

use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use gasline_core::Progress;
use gasline_core::extension::{Extension, lock};
use gasline_core::raw::{Interface, Runtime};

use super::atomic::Domains;
use super::collective::Member;
use super::context::Contexts;
use super::heap::Blocks;
use super::space::{self, Space};
use super::team::{TeamHandle, Teams};
use super::{Site, near, settings};
use crate::abi::{Out, QuietFloats};
use crate::error::{OrFail, fail, say};
use crate::{c, client, sanitizer};

static PE: OnceLock<Pe> = OnceLock::new();

/// Whether the library is between a first `shmem_init` and a last `shmem_finalize`.
static IS_ACTIVE: AtomicBool = AtomicBool::new(false);

/// The calls of `shmem_init` that have had no `shmem_finalize`.
static DEPTH: AtomicUsize = AtomicUsize::new(0);

static THREAD_LEVEL: AtomicU32 = AtomicU32::new(c::SHMEM_THREAD_SINGLE);

/// Whether any PE has asked for `SHMEM_THREAD_MULTIPLE`.
static ANY_HAS_THREADS: AtomicBool = AtomicBool::new(false);

pub struct Pe {
    pub runtime: &'static Runtime,
    pub space: Space,
    pub blocks: Mutex<Blocks>,
    pub teams: Teams,
    pub contexts: Contexts,
    pub domains: Domains,
    /// Whether only its own calls can serve other PEs. Then even those on neighbours poll, since a
    /// program may spin on them.
    pub must_poll: bool,
}

impl Pe {
    /// This PE; or else the job ends, since the library is not initialised.
    #[inline(always)]
    pub fn get(site: Site) -> &'static Self {
        PE.get().filter(|_| IS_ACTIVE.load(Acquire)).unwrap_or_else(|| Self::missing(site))
    }

    /// The same for a question whose answer outlasts `shmem_finalize`.
    #[inline(always)]
    fn get_even_if_finalized(site: Site) -> &'static Self {
        PE.get().unwrap_or_else(|| Self::missing(site))
    }

    #[cold]
    fn missing(site: Site) -> ! {
        match PE.get() {
            Some(_) => fail(site, "shmem_finalize has been called; make this call before it"),
            None => fail(site, "call shmem_init first"),
        }
    }

    fn start(site: Site) -> Self {
        let _quiet = QuietFloats::begin();
        if Runtime::current().is_some() {
            fail(site, "the job has started through another of Gasline's interfaces; use only one");
        }
        // Joining starts threads.
        space::share_variables_if_alone();
        let runtime = client::join(Interface::Shmem, None, false).or_fail(site);
        let heap_size = settings::heap_size().unwrap_or_else(|cause| fail(site, cause));
        let space = Space::new(runtime, heap_size).or_fail(site);
        describe(runtime, &space);
        Self {
            runtime,
            must_poll: runtime.progress_mode() == Progress::Off && !space.is_all_mapped(),
            blocks: Blocks::new(space.heap_len()).into(),
            space,
            teams: Teams::new(runtime).or_fail(site),
            contexts: Contexts::new(runtime),
            domains: Domains::new(runtime).or_fail(site),
        }
    }
}

/// Prints what the variables ask for.
fn describe(runtime: &Runtime, space: &Space) {
    let wants_help = settings::is_set("SHMEM_INFO");
    if runtime.rank() == 0 && (wants_help || settings::is_set("SHMEM_VERSION")) {
        let mut text = format!(
            "Gasline {}, OpenSHMEM {}.{}\n",
            env!("CARGO_PKG_VERSION"),
            c::SHMEM_MAJOR_VERSION,
            c::SHMEM_MINOR_VERSION
        );
        if wants_help {
            text += &format!("{}\nThe heap has {} bytes.\n", settings::HELP, space.heap_len());
        }
        // With standard output closed there is nobody to tell.
        let _ = std::io::stdout().write_all(text.as_bytes());
    }
    if settings::is_set("SHMEM_DEBUG") {
        say(&format!("conduit {}; {space}", runtime.conduit()));
    }
}

pub fn has_threads() -> bool {
    THREAD_LEVEL.load(Relaxed) == c::SHMEM_THREAD_MULTIPLE
}

pub fn any_has_threads() -> bool {
    ANY_HAS_THREADS.load(Relaxed)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_init(requested: c_int, provided: Out<c_int>, site: Site) -> c_int {
    let _inside = sanitizer::enter();
    let pe = PE.get_or_init(|| Pe::start(site));
    THREAD_LEVEL.fetch_max(requested.clamp(0, c::SHMEM_THREAD_MULTIPLE as c_int) as u32, Relaxed);
    provided.set(THREAD_LEVEL.load(Relaxed) as c_int);
    if DEPTH.fetch_add(1, Relaxed) == 0 {
        near::open(pe);
        IS_ACTIVE.store(true, Release);
    }
    // This is a barrier too.
    let all = pe.runtime.allgather_values(pe.runtime.world(), &[u8::from(has_threads())]);
    ANY_HAS_THREADS.fetch_or(all.or_fail(site).contains(&1), Relaxed);
    0
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_finalize(site: Site) {
    // Programs and their exit handlers often both call it.
    let Some(pe) = PE.get().filter(|_| IS_ACTIVE.load(Acquire)) else { return };
    let member = Member::enter(TeamHandle::WORLD, site);
    let is_last = DEPTH.fetch_sub(1, Relaxed) == 1;
    if is_last {
        pe.contexts.destroy_where(|_| true);
    }
    pe.contexts.default.quiet();
    member.barrier();
    if is_last {
        IS_ACTIVE.store(false, Release);
        THREAD_LEVEL.store(c::SHMEM_THREAD_SINGLE, Relaxed);
        near::close();
        pe.teams.clear();
        lock(&pe.blocks).clear();
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_exit(status: c_int) -> ! {
    let _inside = sanitizer::enter();
    match PE.get() {
        Some(pe) => pe.runtime.end_job(status),
        None => std::process::exit(status),
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_is_initialized() -> c_int {
    IS_ACTIVE.load(Acquire).into()
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_thread_level(site: Site) -> c_int {
    Pe::get(site);
    THREAD_LEVEL.load(Relaxed) as c_int
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_my_pe(site: Site) -> c_int {
    Pe::get_even_if_finalized(site).runtime.rank() as c_int
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_n_pes(site: Site) -> c_int {
    Pe::get_even_if_finalized(site).runtime.world().size() as c_int
}
