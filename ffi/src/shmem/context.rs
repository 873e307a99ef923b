//! Contexts, and the calls that order and complete their operations.

use std::ffi::{c_int, c_long};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use gasline_core::Rank;
use gasline_core::extension::{Extension, RmaContext, lock};
use gasline_core::raw::{Piece, Runtime};

use super::Site;
use super::handles::Handles;
use super::job::Pe;
use super::team::{TeamHandle, status};
use crate::abi::Out;
use crate::c;
use crate::error::fail;
use crate::recording::Kind;
use crate::strict::{self, Source};

/// A context that is never completed has only so many of its sources checked.
const MOST_SOURCES: usize = 4096;

/// A `shmem_ctx_t`: one of the constants, or the handle of a [`Context`].
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ContextHandle(usize);

impl ContextHandle {
    const INVALID: Self = Self(0);
    const DEFAULT: Self = Self(1);
}

/// Threads that each have one share no cache line.
#[repr(align(128))]
pub struct Context {
    job_ranks: Box<[Rank]>,
    pub operations: RmaContext,
    pub team: TeamHandle,
    pub is_private: bool,
    /// Under `--strict`, those of the puts that are not known to be complete.
    sources: Mutex<Vec<Source>>,
}

impl Context {
    fn new(
        runtime: &'static Runtime,
        team: TeamHandle,
        job_ranks: Box<[Rank]>,
        is_private: bool,
    ) -> Self {
        Self {
            job_ranks,
            operations: runtime.context(),
            team,
            is_private,
            sources: Mutex::default(),
        }
    }

    /// The rank in the job of one of its PEs; or else the job ends.
    #[inline(always)]
    pub fn job_rank(&self, site: Site, pe: c_int) -> Rank {
        self.job_ranks.get(pe as usize).copied().unwrap_or_else(|| self.no_such_pe(site, pe))
    }

    #[cold]
    fn no_such_pe(&self, site: Site, pe: c_int) -> ! {
        let group = if self.team == TeamHandle::WORLD { "the job" } else { "the context's team" };
        fail(
            site,
            format_args!(
                "there is no PE {pe} in {group}; give one from 0 to {}",
                self.job_ranks.len() - 1
            ),
        )
    }

    /// For a put that does not block.
    #[inline(always)]
    pub fn note_source(&self, source: *const u8, len: usize) {
        if strict::is_on() {
            let mut sources = lock(&self.sources);
            if sources.len() < MOST_SOURCES {
                sources.extend(Source::new(vec![Piece { address: source as usize, len }]));
            }
        }
    }

    /// Returns when its operations are complete. A caller that then makes no atomic read-modify-write
    /// needs a [`quiet`](Self::quiet).
    #[inline(always)]
    pub fn complete(&self) {
        if strict::is_on() {
            self.check_sources();
        }
        self.operations.complete();
    }

    /// The same, and keeps this thread's later loads behind its stores to neighbours.
    #[inline(always)]
    pub fn quiet(&self) {
        self.complete();
        fence(SeqCst);
    }

    #[cold]
    fn check_sources(&self) {
        for source in std::mem::take(&mut *lock(&self.sources)) {
            source.check_or("call shmem_quiet first, or use the put without _nbi");
        }
    }
}

pub struct Contexts {
    pub default: Context,
    created: Handles<Context>,
}

impl Contexts {
    pub fn new(runtime: &'static Runtime) -> Self {
        let default =
            Context::new(runtime, TeamHandle::WORLD, (0..runtime.size()).collect(), false);
        Self { default, created: Handles::new() }
    }

    /// None for `SHMEM_CTX_INVALID`.
    #[inline(always)]
    fn find(&self, handle: ContextHandle, site: Site) -> Option<&Context> {
        match handle {
            ContextHandle::DEFAULT => Some(&self.default),
            ContextHandle::INVALID => None,
            // SAFETY: the program gives a handle that it was given.
            _ => Some(unsafe { self.created.get(handle.0) }.unwrap_or_else(|| stale(site))),
        }
    }

    /// The context; or else the job ends.
    #[inline(always)]
    pub fn get(&self, handle: ContextHandle, site: Site) -> &Context {
        let cause =
            "the context is SHMEM_CTX_INVALID; check what the call that created it returned";
        self.find(handle, site).unwrap_or_else(|| fail(site, cause))
    }

    /// Completes and destroys some of those that were created.
    pub fn destroy_where(&self, is_meant: impl Fn(&Context) -> bool) {
        self.created.remove_where(is_meant).iter().for_each(Context::quiet);
    }
}

fn stale(site: Site) -> ! {
    fail(
        site,
        "the context has been destroyed, by itself or with its team, or was never created; create another",
    )
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_create_context(
    team: TeamHandle,
    options: c_long,
    out: Out<ContextHandle>,
    site: Site,
) -> c_int {
    let pe = Pe::get(site);
    out.set(ContextHandle::INVALID);
    status(pe.teams.find(team, site).map(|members| {
        let job_ranks = (0..members.size()).filter_map(|rank| members.job_rank(rank)).collect();
        let is_private = options & c_long::from(c::SHMEM_CTX_PRIVATE) != 0;
        let context = Context::new(pe.runtime, team, job_ranks, is_private);
        let head = [context.job_ranks.as_ptr() as usize, context.job_ranks.len()];
        out.set(ContextHandle(pe.contexts.created.add(head, context)));
    }))
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_destroy_context(handle: ContextHandle, site: Site) {
    let contexts = &Pe::get(site).contexts;
    let _inside = site.enter(Kind::Wait);
    match handle {
        ContextHandle::INVALID => {}
        ContextHandle::DEFAULT => fail(site, "the default context cannot be destroyed; leave it"),
        _ => contexts.created.remove(handle.0).unwrap_or_else(|| stale(site)).quiet(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_context_team(
    handle: ContextHandle,
    out: Out<TeamHandle>,
    site: Site,
) -> c_int {
    out.set(TeamHandle::INVALID);
    status(Pe::get(site).contexts.find(handle, site).map(|context| out.set(context.team)))
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_fence(handle: ContextHandle, site: Site) {
    let _inside = site.enter(Kind::Wait);
    Pe::get(site).contexts.find(handle, site).inspect(|context| context.operations.fence());
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_quiet(handle: ContextHandle, site: Site) {
    let _inside = site.enter(Kind::Wait);
    Pe::get(site).contexts.find(handle, site).inspect(|context| context.quiet());
}
