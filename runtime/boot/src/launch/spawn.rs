//! Starting one rank's process.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::sched_setaffinity;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{self, ForkResult, Pid};

use super::bind::{self, Bind};
use super::protocol::{Place, Plan, Program};
use super::rlimits::RankLimits;
use super::route::Share;
use crate::cpus::{self, GIVEN_VARIABLE};
use crate::job::socket_inode;
use crate::message::{AGENT_VARIABLE, JOB_VARIABLE, VERSION};
use crate::{allowed_cpus, raise_descriptor_limit};

/// The open files that launching `ranks` on one host takes: a socket and two pipes for each.
pub fn descriptors_for(ranks: u32) -> u64 {
    3 * u64::from(ranks) + 16
}

/// What a rank gets back of the state that its agent changed for itself.
#[derive(Clone, Copy)]
pub struct Heritage {
    pub mask: SigSet,
    /// The launcher's process group, which has the terminal.
    pub group: Option<Pid>,
}

/// Why a rank could not be started.
pub struct Refusal {
    pub status: i32,
    pub reason: String,
}

/// The agent's ends of a new rank's connections.
pub struct Child {
    pub pid: Pid,
    pub join_socket: OwnedFd,
    /// The inode of the rank's end of it.
    pub join_inode: u64,
    pub output: [OwnedFd; 2],
}

pub enum Spawned {
    Parent(Child),
    /// This process is now the rank, and here is its join socket.
    Rank(OwnedFd),
}

pub struct Spawner {
    pub cpus: Vec<usize>,
    cores: Vec<Vec<usize>>,
    heritage: Heritage,
    pub limits: RankLimits,
    place: Place,
    share: Share,
    /// The name at which the agent listens.
    listener: Option<String>,
}

impl Spawner {
    pub fn new(
        plan: &Plan,
        place: &Place,
        heritage: Heritage,
        listener: Option<String>,
    ) -> Result<Self, Refusal> {
        let refuse = |reason| Refusal { status: 1, reason };
        let (host, count) = (&place.host, place.rank_count);
        let limits = RankLimits::new(&plan.limits);
        let needed = descriptors_for(count);
        let limit = raise_descriptor_limit(u64::MAX);
        if limit < needed {
            return Err(refuse(format!(
                "{count} ranks on {host} need {needed} open files and the limit is {limit}; \
                 raise it with `ulimit -n`"
            )));
        }
        if let Some(directory) = &plan.directory {
            std::env::set_current_dir(directory).map_err(|cause| {
                refuse(format!("cannot enter {} on {host}: {cause}", directory.display()))
            })?;
        }
        let cpus = allowed_cpus();
        let cores = if plan.bind == Bind::None { Vec::new() } else { bind::cores(&cpus) };
        let share = Share::of(plan, place);
        Ok(Self { cpus, cores, heritage, limits, place: place.clone(), share, listener })
    }

    /// Starts `rank`, which reads `input`, or else nothing.
    pub fn spawn(
        &self,
        plan: &Plan,
        rank: u32,
        input: Option<OwnedFd>,
    ) -> Result<Spawned, Refusal> {
        self.try_spawn(plan, rank, input).map_err(|cause| {
            let program = plan.program_of(rank).and_then(|program| program.command.first());
            let program = program.map_or("a rank".into(), |name| name.to_string_lossy());
            let (status, advice) = match cause.kind() {
                ErrorKind::NotFound if !program.contains('/') => {
                    (127, format!("; it is not on PATH, so give its path, as in ./{program}"))
                }
                ErrorKind::NotFound => (127, String::new()),
                ErrorKind::WouldBlock => (1, "; raise the limit on processes (`ulimit -u`)".into()),
                _ if cause.raw_os_error() == Some(libc::EMFILE) => {
                    (1, "; raise the limit on open files (`ulimit -n`)".into())
                }
                _ => (126, String::new()),
            };
            let host = &self.place.host;
            Refusal {
                status,
                reason: format!("rank {rank} on {host} cannot run {program}: {cause}{advice}"),
            }
        })
    }

    fn try_spawn(&self, plan: &Plan, rank: u32, input: Option<OwnedFd>) -> io::Result<Spawned> {
        let (join_socket, rank_end) = UnixStream::pair()?;
        let ((out, rank_out), (err, rank_err)) = (io::pipe()?, io::pipe()?);
        let input = input.map_or_else(|| std::fs::File::open("/dev/null").map(Into::into), Ok)?;
        let local_rank = self.share.first + (rank - self.place.first_rank);
        let binding = plan.bind.cpus(&self.cores, local_rank as usize, self.share.total as usize);
        let given = binding.as_ref().unwrap_or(&self.cpus);
        let program = plan.program_of(rank);
        // A client that launches itself may have been pinned by OpenMP. A new program must not
        // inherit that, but a copy of the client keeps it unless it is to be bound.
        let settle = self.settler((binding.is_some() || program.is_some()).then_some(given))?;
        let identity = [
            ("GASLINE_RANK", rank),
            ("GASLINE_SIZE", plan.size),
            ("GASLINE_LOCAL_RANK", local_rank),
            ("GASLINE_LOCAL_SIZE", self.share.total),
        ]
        .map(|(name, value)| (name, value.to_string()));
        let identity = identity.into_iter().chain([(GIVEN_VARIABLE, cpus::listed(given))]);
        let fd = rank_end.as_raw_fd();
        let join_inode = socket_inode(fd).unwrap_or(0);

        let pid = if let Some(program) = program {
            let mut command = command_for(plan, program)?;
            command.stdin(input).stdout(rank_out).stderr(rank_err).envs(identity);
            command.env(JOB_VARIABLE, format!("{fd}:{join_inode}:{VERSION}"));
            command.envs(self.listener.iter().map(|name| (AGENT_VARIABLE, name)));
            // SAFETY: the closure makes only system calls, and `rank_end` outlives the spawn.
            unsafe {
                command.pre_exec(move || {
                    fcntl(BorrowedFd::borrow_raw(fd), FcntlArg::F_SETFD(FdFlag::empty()))?;
                    settle()
                });
            }
            Pid::from_raw(command.spawn()?.id() as i32)
        // SAFETY: an agent has one thread, so its child may do anything.
        } else if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
            child
        } else {
            let redirected = unistd::dup2_stdin(input)
                .and(unistd::dup2_stdout(rank_out))
                .and(unistd::dup2_stderr(rank_err));
            if redirected.is_err() || settle().is_err() {
                // SAFETY: ends the process, which the agent reports.
                unsafe { libc::_exit(1) };
            }
            if binding.is_some() {
                cpus::note_binding();
            }
            for (name, value) in identity {
                // SAFETY: this process has one thread.
                unsafe { std::env::set_var(name, value) };
            }
            return Ok(Spawned::Rank(rank_end.into()));
        };
        Ok(Spawned::Parent(Child {
            pid,
            join_socket: join_socket.into(),
            join_inode,
            output: [out.into(), err.into()],
        }))
    }

    /// What the new process does before it becomes the rank. It makes only system calls.
    fn settler(
        &self,
        cpus: Option<&Vec<usize>>,
    ) -> io::Result<impl Fn() -> io::Result<()> + use<>> {
        let set = cpus.map(|cpus| cpus::set_of(cpus)).transpose()?;
        let (heritage, limits, agent) = (self.heritage, self.limits.clone(), unistd::getpid());
        Ok(move || {
            set_pdeathsig(Signal::SIGKILL)?;
            if unistd::getppid() != agent {
                return Err(ErrorKind::BrokenPipe.into());
            }
            // The rank can run without these, as in a sandbox that refuses them.
            if let Some(group) = heritage.group {
                let _ = unistd::setpgid(Pid::from_raw(0), group);
            }
            if let Some(set) = &set {
                let _ = sched_setaffinity(Pid::from_raw(0), set);
            }
            limits.apply();
            Ok(heritage.mask.thread_set_mask()?)
        })
    }
}

/// The command that runs `program` with the job's environment.
fn command_for(plan: &Plan, program: &Program) -> io::Result<Command> {
    let (name, arguments) = program.command.split_first().ok_or(ErrorKind::InvalidInput)?;
    let mut command = Command::new(name);
    command.args(arguments);
    if !plan.is_remote() {
        command.env_clear();
    }
    let is_unset = |(name, _): &&(OsString, _)| std::env::var_os(name).is_none();
    let env = plan.fallback_env.iter().filter(is_unset).chain(&plan.env).chain(&program.env);
    command.envs(env.map(|(name, value)| (name, value)));
    Ok(command)
}
