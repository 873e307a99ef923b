//! One job of a run. Its launcher is a child process, so that the driver can always end it.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::task::{News, Task};
use super::{Arguments, Result};

/// How long a launcher that is told to stop has before it is killed.
const PARTING: Duration = Duration::from_millis(500);

/// How a job ended.
pub enum Ending {
    Done,
    /// It was still running at its deadline.
    Late,
    /// It failed, and this is what it said.
    Failed(String),
}

/// What the driver hears of a job.
pub enum Heard {
    News(News),
    /// A warning, statistics, or a remote shell's greeting.
    Remark(String),
}

/// This command with `extra` before the user's arguments.
fn command_with(extra: String) -> Result<Vec<OsString>> {
    let program = std::env::current_exe()?.into();
    let words = [program, "bench".into(), extra.into()];
    Ok(words.into_iter().chain(std::env::args_os().skip(2)).collect())
}

/// The child's side: runs the ranks.
pub fn launch(task: &Task, arguments: &Arguments) -> Result<i32> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    let mut flags = arguments.flags.clone();
    if let Task::Measure { setup, .. } = task {
        flags.conduit = Some(setup.conduit.clone());
        flags.progress = Some(setup.progress.clone());
        flags.no_pshm = !setup.pshm;
    }
    let is_local = flags.hosts.is_none() && flags.hostfile.is_none();
    let ranks = arguments.ranks.or(is_local.then_some(2));
    let mut launch = flags.launch(ranks, command_with("--as-rank".into())?)?;
    if arguments.against.is_some() {
        // A comparison stays on this host, even in a batch allocation.
        launch.hosts = Default::default();
    }
    Ok(launch.run()?)
}

/// Runs `task` until it ends or `deadline` passes.
pub fn run(task: &Task, deadline: Instant, mut hear: impl FnMut(Heard)) -> Result<Ending> {
    let words = command_with(format!("--task={}", serde_json::to_string(task)?))?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|cause| format!("cannot start a job: {cause}"))?;
    let (sender, lines) = channel();
    pass_lines(child.stdout.take().expect("a pipe"), sender.clone())?;
    pass_lines(child.stderr.take().expect("a pipe"), sender)?;

    let mut remarks = Vec::new();
    loop {
        match lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => match serde_json::from_str(&line) {
                Ok(news) => hear(Heard::News(news)),
                Err(_) => remarks.push(line),
            },
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {
                stop(child);
                remarks.into_iter().map(Heard::Remark).for_each(hear);
                return Ok(Ending::Late);
            }
        }
    }
    let status = child.wait()?;
    if status.success() {
        remarks.into_iter().map(Heard::Remark).for_each(hear);
        return Ok(Ending::Done);
    }
    let said: Vec<_> = remarks.iter().map(|line| line.trim_start_matches("gasline: ")).collect();
    Ok(Ending::Failed(if said.is_empty() { status.to_string() } else { said.join("; ") }))
}

fn pass_lines(pipe: impl Read + Send + 'static, sender: Sender<String>) -> Result<()> {
    let lines = BufReader::new(pipe).split(b'\n').map_while(std::io::Result::ok);
    let mut lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
    std::thread::Builder::new().spawn(move || lines.try_for_each(|line| sender.send(line)))?;
    Ok(())
}

fn stop(mut child: Child) {
    let _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
    let asked = Instant::now();
    while matches!(child.try_wait(), Ok(None)) && asked.elapsed() < PARTING {
        std::thread::sleep(Duration::from_millis(5));
    }
    // The launcher's agents end the ranks when it is gone.
    let _ = child.kill();
    let _ = child.wait();
}
