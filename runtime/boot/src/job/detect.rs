//! Finding which launcher started this process. Where one runs under another, the innermost wins.

mod ancestry;

use std::os::fd::BorrowedFd;

use gasline_env::{ENVIRONMENT, count, number, own_variable};
use nix::sys::socket::{getsockopt, sockopt};

use super::store::Session;
use super::{Job, foreign, native, pmi, pmi_library, pmix};
use crate::message::{JOB_VARIABLE, JOINED_VARIABLE};
use crate::{Result, error};
use ancestry::Ancestry;
pub(super) use ancestry::lineage;

/// A way of being started.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Method {
    Own,
    PmiDescriptor,
    PmiPort,
    Pmix,
    PmiLibrary,
    Forking,
    /// A launcher that only starts processes.
    BareOpenMpi,
    BareSlurm,
}

use Method::*;

/// The launchers that bring ranks together, in order of preference among those equally near.
const LAUNCHERS: [Method; 5] = [Own, PmiDescriptor, PmiPort, Pmix, PmiLibrary];
const OTHERS: [Method; 3] = [Forking, BareOpenMpi, BareSlurm];

fn is_set(name: &str) -> bool {
    own_variable(name).is_some()
}

impl Method {
    fn variables(self) -> &'static [&'static str] {
        match self {
            Own => &[JOB_VARIABLE, "GASLINE_RANK", "GASLINE_SIZE"],
            PmiDescriptor => &["PMI_FD", "PMI_RANK", "PMI_SIZE"],
            PmiPort => &["PMI_PORT", "PMI_ID"],
            Pmix => &["PMIX_NAMESPACE", "PMIX_RANK"],
            PmiLibrary => &["PMI_RANK", "PMI_SIZE"],
            Forking => &["GASNET_PSHM_NODES"],
            BareOpenMpi => &["OMPI_COMM_WORLD_SIZE"],
            BareSlurm => &["SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"],
        }
    }

    /// The present values of its variables, if they show this method.
    fn mark(self) -> Option<String> {
        match self {
            PmiDescriptor if !is_set("PMI_FD") => return None,
            PmiLibrary if is_set("PMI_FD") || is_set("PMI_PORT") => return None,
            _ => {}
        }
        let each = self.variables().iter();
        let set = each.filter_map(|name| Some(format!("{name}:{}", own_variable(name)?)));
        set.reduce(|mark, next| format!("{mark},{next}"))
    }

    /// Whether its variables are set, and were not meant for an ancestor that has joined.
    fn is_offered(self) -> bool {
        let used = own_variable(JOINED_VARIABLE).unwrap_or_default();
        self.mark().is_some_and(|mark| {
            // A launcher that a rank runs may set the very values that the rank had.
            used.split(' ').all(|old| old != mark) || self == PmiDescriptor && is_from_parent()
        })
    }

    /// Whether its variables have been carried to where they mean nothing, by a launcher that
    /// passes on the whole environment.
    fn is_stale(self) -> bool {
        match self {
            PmiDescriptor => pmi::inherited_socket().is_none(),
            Pmix => {
                slurm_step_of_pmix().zip(own_variable("SLURM_STEP_ID")).is_some_and(|(a, b)| a != b)
            }
            _ => false,
        }
    }

    /// The variable with its number of ranks.
    fn size_variable(self) -> &'static str {
        match self {
            Own => "GASLINE_SIZE",
            PmiDescriptor | PmiPort | PmiLibrary => "PMI_SIZE",
            Pmix if slurm_step_of_pmix().is_some() => BareSlurm.size_variable(),
            Pmix if !is_set("OMPI_COMM_WORLD_SIZE") => PmiLibrary.size_variable(),
            Pmix | BareOpenMpi => "OMPI_COMM_WORLD_SIZE",
            Forking => "GASNET_PSHM_NODES",
            BareSlurm => "SLURM_STEP_NUM_TASKS",
        }
    }

    fn size(self) -> Result<Option<u32>> {
        Ok(ENVIRONMENT.get(self.size_variable(), count)?)
    }

    /// Gives `None` if the process is not one of this method's ranks after all.
    fn join(self) -> Result<Option<Job>> {
        let is_single = self.size().is_ok_and(|size| size == Some(1));
        match self {
            Own => own_launcher(),
            Pmix if self.is_stale() => return Ok(None),
            PmiDescriptor if is_single && self.is_stale() => return Ok(None),
            PmiDescriptor | PmiLibrary if is_single => foreign::join(|| Ok(Session::of_one_rank())),
            PmiDescriptor if !pmi_library::is_wanted() => foreign::join(pmi::connect_by_descriptor),
            PmiDescriptor | PmiLibrary => foreign::join(|| pmi_library::connect(pmi::place()?)),
            PmiPort => foreign::join(pmi::connect_by_port),
            Pmix => foreign::join(pmix_or_library),
            Forking | BareOpenMpi | BareSlurm => return self.join_without_launcher(),
        }
        .map(Some)
    }

    fn join_without_launcher(self) -> Result<Option<Job>> {
        let Some(size @ 2..) = self.size()? else { return Ok(None) };
        match (self, ENVIRONMENT.get("SLURM_PROCID", number)?) {
            (Forking, _) => native::join(crate::launch::fork_ranks(size)?),
            (BareSlurm, Some(rank)) if pmi_library::is_wanted() => {
                foreign::join(|| pmi_library::connect((rank, size)))
            }
            // Each task would be a rank 0.
            _ => Err(error!(
                "{} shows {size} tasks, but the launcher offers neither PMI nor PMIx; use \
                 `srun --mpi=pmi2`, `mpirun` or `gasline run`",
                self.size_variable()
            )),
        }
        .map(Some)
    }
}

/// Whether the socket at `PMI_FD` was made by the parent process, as a launcher's is.
fn is_from_parent() -> bool {
    // SAFETY: the descriptor is open, and is only asked about.
    let socket = pmi::inherited_socket().map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
    let maker = socket.and_then(|socket| getsockopt(&socket, sockopt::PeerCredentials).ok());
    maker.is_some_and(|maker| maker.pid() == nix::unistd::getppid().as_raw())
}

/// The step in a namespace of Slurm's, which reads `slurm.pmix.JOB.STEP`.
fn slurm_step_of_pmix() -> Option<String> {
    let namespace = own_variable("PMIX_NAMESPACE")?;
    Some(namespace.strip_prefix("slurm.pmix.")?.split_once('.')?.1.into())
}

fn own_launcher() -> Result<Job> {
    let join_socket = own_variable(JOB_VARIABLE).ok_or_else(|| {
        error!("GASLINE_RANK or GASLINE_SIZE is set without {JOB_VARIABLE}; only `gasline run` may set them")
    })?;
    native::join(native::inherited_join_socket(&join_socket)?)
}

/// Cray's launchers may offer both.
fn pmix_or_library() -> Result<Session> {
    pmix::connect().or_else(|first| match pmi::place() {
        Ok(place) if PmiLibrary.is_offered() => {
            pmi_library::connect(place).map_err(|second| error!("{first}. Failing that: {second}"))
        }
        _ => Err(first),
    })
}

/// The methods to try, in order.
fn candidates() -> Vec<Method> {
    let mut methods: Vec<_> = LAUNCHERS.into_iter().filter(|method| method.is_offered()).collect();
    let others = OTHERS.into_iter().filter(|method| method.is_offered());
    let may_fork = Forking.is_offered();
    if methods.len() + usize::from(may_fork) > 1 {
        let ancestry = Ancestry::read();
        let depth = |method: Method| ancestry.depth(method.variables());
        // An MPI with no launcher of its own sets a launcher's variables for itself.
        methods.sort_by_cached_key(|&it| (depth(it) == 0, depth(it), it.is_stale()));
        let (nearest, forking) = (methods[0], depth(Forking));
        // Other launchers start one task for a shell or a script; ours is asked for one rank.
        let is_mere_step =
            nearest.size() == Ok(Some(1)) && (nearest != Own || forking == depth(Own));
        if may_fork && ((1..depth(nearest)).contains(&forking) || is_mere_step) {
            methods.insert(0, Forking);
        }
    }
    methods.into_iter().chain(others).collect()
}

/// Joins the job that the environment describes, if any.
pub fn join() -> Result<Option<Job>> {
    let asked = Forking.is_offered().then(|| Forking.size().ok()?).flatten();
    let Some(job) = candidates().into_iter().find_map(|it| it.join().transpose()).transpose()?
    else {
        return Ok(None);
    };
    if let Some(asked) = asked.filter(|&asked| asked > job.size() && job.rank() == 0) {
        job.warn(&format!(
            "GASNET_PSHM_NODES={asked} is ignored: the launcher chose {}",
            job.size()
        ));
    }
    let marks: Vec<_> = LAUNCHERS.into_iter().chain(OTHERS).filter_map(Method::mark).collect();
    // SAFETY: Rust's readers of the environment take the same lock. As with any launcher's
    // client library, C threads must not read it during start-up.
    unsafe { std::env::set_var(JOINED_VARIABLE, marks.join(" ")) };
    Ok(Some(job))
}
