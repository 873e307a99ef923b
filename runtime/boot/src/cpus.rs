//! The CPUs of this process.
//!
//! Linux binds only threads, and a new thread inherits its maker's CPUs. OpenMP pins the main
//! thread to one place, often before `main`. Threads of ours that inherited that would compete with
//! it, however many CPUs the launcher or the user gave to the process.

mod at_load;

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::OnceLock;

use gasline_env::{ENVIRONMENT, own_variable, text};
use libloading::os::unix::{Library, RTLD_LAZY};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Lists the CPUs that `gasline run` gave to a rank.
pub(crate) const GIVEN_VARIABLE: &str = "_GASLINE_CPUS";

/// The CPUs of a rank that was forked and then bound, which its parent's history says nothing of.
static REBOUND: OnceLock<Vec<usize>> = OnceLock::new();

/// The CPUs that this process may run on.
///
/// They are the calling thread's, unless it has been pinned, by OpenMP or to a single CPU. Then they
/// are those with which the process began.
pub fn allowed_cpus() -> Vec<usize> {
    let own = thread_cpus();
    let is_openmp = openmp_binds();
    if own.len() > 1 && !is_openmp {
        return own;
    }
    if let Some(cpus) = REBOUND.get() {
        return cpus.clone();
    }
    let mut cpus = BTreeSet::from_iter(own.into_iter().chain(numbers(&at_load::cpus())));
    if is_openmp {
        // A module that is loaded late finds the thread pinned already.
        cpus.extend(gnu_places().into_iter().chain(cpus_of_every_thread()));
    }
    cpus.into_iter().collect()
}

/// The CPUs that the calling thread may run on.
pub fn thread_cpus() -> Vec<usize> {
    match sched_getaffinity(THIS_THREAD) {
        Ok(set) => numbers(&set),
        Err(_) => (0..std::thread::available_parallelism().map_or(1, usize::from)).collect(),
    }
}

/// Whether a wrapper such as `taskset` has changed the CPUs that `gasline run` gave to this rank.
pub fn is_bound_by_wrapper() -> bool {
    own_variable(GIVEN_VARIABLE).is_some_and(|given| given != listed(&allowed_cpus()))
}

pub(crate) fn listed(cpus: &[usize]) -> String {
    Vec::from_iter(cpus.iter().collect::<BTreeSet<_>>().iter().map(ToString::to_string)).join(",")
}

/// Takes the calling thread's CPUs for those of the process from now on.
pub(crate) fn note_binding() {
    REBOUND.get_or_init(thread_cpus);
}

pub(crate) fn set_of(cpus: &[usize]) -> nix::Result<CpuSet> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| set.set(cpu))?;
    Ok(set)
}

fn numbers(set: &CpuSet) -> Vec<usize> {
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect()
}

/// While it lasts, a thread that OpenMP has pinned has all the CPUs of the process. So the threads
/// that it starts have them too, even inside a network's library.
pub struct Unpinned {
    place: Option<CpuSet>,
}

impl Unpinned {
    /// Frees the calling thread, which must be the one to drop the result.
    pub fn begin() -> Self {
        let place = sched_getaffinity(THIS_THREAD).ok().filter(|_| openmp_binds());
        if place.is_some() {
            let _ = set_of(&allowed_cpus()).and_then(|all| sched_setaffinity(THIS_THREAD, &all));
        }
        Self { place }
    }
}

impl Drop for Unpinned {
    fn drop(&mut self) {
        // A rank that was forked meanwhile may have been bound to CPUs that do not hold the place.
        let cpus = allowed_cpus();
        let is_ours = |place: &CpuSet| numbers(place).iter().all(|cpu| cpus.contains(cpu));
        if let Some(place) = self.place.filter(is_ours) {
            let _ = sched_setaffinity(THIS_THREAD, &place);
        }
    }
}

/// Whether the environment asks an OpenMP library to pin threads.
fn openmp_binds() -> bool {
    let variable = |name: &str| ENVIRONMENT.get(name, text).ok().flatten();
    let lists = ["OMP_PLACES", "GOMP_CPU_AFFINITY"];
    variable("KMP_AFFINITY").is_some()
        || match variable("OMP_PROC_BIND") {
            Some(policy) => !policy.eq_ignore_ascii_case("false"),
            None => lists.into_iter().any(|name| variable(name).is_some()),
        }
}

/// LLVM's and Intel's libraries pin the main thread only when they start their others.
fn cpus_of_every_thread() -> impl Iterator<Item = usize> {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let ids = threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok());
    ids.filter_map(|id| sched_getaffinity(Pid::from_raw(id)).ok()).flat_map(|set| numbers(&set))
}

/// The CPUs in the places of GCC's library, which pins the main thread as it loads. Python's
/// packages hold copies of it under longer names.
fn gnu_places() -> Vec<usize> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let is_gnu = |path: &&str| path.rsplit('/').next().is_some_and(|it| it.starts_with("libgomp"));
    BTreeSet::from_iter(paths.filter(is_gnu)).into_iter().filter_map(places_of).flatten().collect()
}

fn places_of(path: &str) -> Option<Vec<usize>> {
    // SAFETY: `RTLD_NOLOAD` runs no code. The functions have the types that OpenMP 4.5 gives them,
    // and the last is given room for as many numbers as the second counts.
    unsafe {
        let library = Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        let places = library.get::<extern "C" fn() -> c_int>(b"omp_get_num_places").ok()?;
        let size = library.get::<extern "C" fn(c_int) -> c_int>(b"omp_get_place_num_procs").ok()?;
        let list =
            library.get::<extern "C" fn(c_int, *mut c_int)>(b"omp_get_place_proc_ids").ok()?;
        let cpus_of = |place| {
            let mut cpus = vec![0; size(place).max(0) as usize];
            list(place, cpus.as_mut_ptr());
            cpus
        };
        Some((0..places()).flat_map(cpus_of).map(|cpu| cpu as usize).collect())
    }
}
