//! Telling whether the ranks have had a signal already.
//!
//! A terminal or a batch system signals a whole process group or job, and `kill` only the launcher.
//! The receiver cannot tell which, and many programs take a second signal to mean "stop now". So
//! an idle process sits among the ranks with every signal blocked, and those for all wait there.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpgid, setpgid};

use crate::launch::inspect::SignalState;

pub struct Witness {
    /// While there is none, ranks may get a signal twice.
    pub pid: Option<Pid>,
    /// The ranks' process group, unless it is the agent's.
    group: Option<Pid>,
}

impl Witness {
    pub fn new(group: Option<Pid>) -> Self {
        Self { pid: None, group }
    }

    pub fn start(&mut self) {
        let group = self.group;
        // A mere copy of the agent would also get what is sent to the launcher by name.
        let mut command = Command::new("sleep");
        command.arg(i32::MAX.to_string());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: the closure makes only system calls.
        unsafe {
            command.pre_exec(move || {
                SigSet::all().thread_block()?;
                set_pdeathsig(Signal::SIGKILL)?;
                Ok(group.map_or(Ok(()), |group| setpgid(Pid::from_raw(0), group))?)
            });
        }
        self.pid = command.spawn().ok().map(|child| Pid::from_raw(child.id() as i32));
    }

    pub fn has_seen(&self, signal: Signal) -> bool {
        self.pid.is_some_and(|pid| SignalState::of(pid).is_pending(signal))
    }

    /// Says which processes have had `signal` since this was last asked.
    pub fn recipients(&mut self, signal: Signal) -> impl Fn(Pid) -> bool + use<> {
        let seen = self.has_seen(signal);
        let group = self.pid.filter(|_| seen).and_then(|pid| getpgid(Some(pid)).ok());
        // SIGCONT takes back a stop signal, and only a new process is rid of the others.
        if seen && signal != Signal::SIGTSTP {
            self.replace(signal);
        }
        move |pid| group.is_some() && getpgid(Some(pid)).ok() == group
    }

    /// Forgets `signal`, but not others that came with it or come meanwhile.
    fn replace(&mut self, signal: Signal) {
        let mut old = Self { pid: self.pid, group: self.group };
        self.start();
        for other in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2] {
            if other != signal && old.has_seen(other) {
                let _ = self.pid.map(|pid| kill(pid, other));
            }
        }
        old.dismiss();
    }

    pub fn dismiss(&mut self) {
        if let Some(pid) = self.pid.take() {
            let _ = kill(pid, Signal::SIGKILL);
            let _ = waitpid(pid, None);
        }
    }
}
