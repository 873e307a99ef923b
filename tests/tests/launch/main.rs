//! Starting and ending jobs. Needs root, and Debian's mpich, openmpi-bin and openssh-server.

mod diagnostics;
mod endings;
mod faults;
mod foreign;
mod gasnet;
mod hosts;
mod limits;
mod output;
mod signals;
mod start;
mod terminal;
mod wrappers;

use gasline_tests::{Job, launcher, program};

/// A remote shell whose every host is this one, and which passes on nothing but the command.
const LOCAL_RSH: &str =
    r#"sh -c 'cd / && exec env -i GASLINE_TEST_JOB=$GASLINE_TEST_JOB sh -c "$1"'"#;

const UDP: &[&str] = &["--conduit", "udp", "--no-pshm"];

fn ranks(count: u32, action: &str) -> Job {
    Job::new(count, program("launch-ranks")).args(action.split(' '))
}

fn bare(action: &str) -> Job {
    Job::bare(program("launch-ranks")).args(action.split(' '))
}

/// Ranks that run `script`, in which `$0` is the rank program.
fn script(count: u32, script: &str) -> Job {
    Job::new(count, "sh").args(["-c", script]).arg(program("launch-ranks"))
}

/// A shell that runs `script`, in which `$gasline` and `$ranks` are the programs.
fn shell(script: &str) -> Job {
    let job = Job::bare("bash").args(["-o", "pipefail", "-c", script]);
    job.env("gasline", launcher()).env("ranks", program("launch-ranks"))
}

fn on_two_hosts(job: Job) -> Job {
    job.flags(["--hosts", "a,b", "--rsh", LOCAL_RSH])
}

fn hydra(count: u32, job: Job) -> Job {
    job.under(["mpiexec.hydra", "-n", &count.to_string()]).offline()
}

fn mpirun(count: u32, job: Job) -> Job {
    let flags = ["--allow-run-as-root", "--oversubscribe", "-n", &count.to_string()];
    job.flags(flags).under(["mpirun.openmpi"]).offline()
}
