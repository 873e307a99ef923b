//! The launcher's view of one host.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::unistd::Pid;

use super::AGENT_ARGUMENT;
use super::process::{Reaped, reap, signal_name};
use super::protocol::{BANNER, Death, Down, Plan};
use super::report::name_ranks;
use crate::link::{Frame, Inbox, Link, Outbox};
use crate::message::VERSION;

/// The most that a login script may print on one line.
const MAX_NOISE: usize = 64 << 10;

pub struct Peer {
    pub plan: Plan,
    /// The agent, or the remote shell that leads to it.
    pid: Option<Pid>,
    /// `None` once the host is done or lost.
    pub link: Option<Link>,
    /// The remote shell's standard error.
    pub errors: Option<Inbox>,
    pub banner_seen: bool,
    /// Output that has been received and not yet credited.
    pub owed: usize,
    pub missed_heartbeats: u32,
}

impl Peer {
    pub fn local(plan: Plan, agent: Pid, link: Link) -> Self {
        let (pid, link) = (Some(agent), Some(link));
        Self { plan, pid, link, errors: None, banner_seen: true, owed: 0, missed_heartbeats: 0 }
    }

    /// Runs `shell HOST 'command'`, where the command starts an agent.
    pub fn remote(plan: Plan, shell: &str, script: &OsStr, mask: SigSet) -> io::Result<Self> {
        let mut command = if std::path::Path::new(shell).is_file() && shell.contains('/') {
            Command::new(shell)
        } else {
            let mut command = Command::new("/bin/sh");
            command.args(["-c", &format!("exec {shell} \"$@\""), "sh"]);
            command
        };
        // The user's login shell may be of any kind.
        let mut line = OsString::from("exec /bin/sh -c ");
        line.push(shell_word(script));
        command.arg(&plan.host).arg(line);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // SAFETY: the closure makes only system calls, and installs no handler.
        unsafe {
            command.pre_exec(move || {
                nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
                // The connection must outlast these keys, to carry what the launcher makes of them.
                for key in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTSTP] {
                    signal::signal(key, SigHandler::SigIgn)?;
                }
                Ok(mask.thread_set_mask()?)
            });
        }
        let mut child = command.spawn()?;
        let (Some(input), Some(output), Some(errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three streams are piped");
        };
        let inbox = Inbox::new(OwnedFd::from(output));
        let link = Link { inbox, outbox: Outbox::new(OwnedFd::from(input)) };
        let errors = Some(Inbox::new(OwnedFd::from(errors)));
        Ok(Self {
            errors,
            banner_seen: false,
            ..Self::local(plan, Pid::from_raw(child.id() as i32), link)
        })
    }

    /// The host and its ranks, for messages.
    pub fn name(&self) -> String {
        format!("{} on {}", name_ranks(self.plan.ranks()), self.plan.host)
    }

    pub fn push(&mut self, order: &Frame) {
        if let Some(link) = self.link.as_mut().filter(|_| self.banner_seen) {
            link.outbox.push(order.clone());
        }
    }

    /// Looks for the agent's banner and replies with the plan. Lines before it go to `noise`.
    pub fn read_banner(&mut self, noise: &mut Vec<u8>) -> Result<(), String> {
        let Some(link) = &mut self.link else { return Ok(()) };
        while !self.banner_seen {
            let Some(line) = link.inbox.line() else {
                let endless = link.inbox.unread().len() > MAX_NOISE;
                return if endless {
                    Err("the remote shell sent no agent's greeting".into())
                } else {
                    Ok(())
                };
            };
            match line.strip_prefix(BANNER.as_bytes()) {
                None if line.trim_ascii().is_empty() => {}
                None => noise.extend(line),
                Some(version) if version == format!("{VERSION}\n").as_bytes() => {
                    link.outbox.send(&Down::Start { plan: self.plan.clone() });
                    self.banner_seen = true;
                }
                Some(version) if version.ends_with(b"\r\n") => {
                    return Err("the remote shell made a terminal; give it -T".into());
                }
                Some(_) => return Err("its gasline is of another version".into()),
            }
        }
        Ok(())
    }

    /// Takes what the remote shell has written to standard error, in whole lines.
    pub fn take_errors(&mut self) -> Vec<u8> {
        let Some(errors) = &mut self.errors else { return Vec::new() };
        errors.fill();
        let unread = errors.unread();
        let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let all = errors.is_closed() || unread.len() > MAX_NOISE;
        let text = errors.take(if all { unread.len() } else { whole }).to_vec();
        self.errors.take_if(|errors| errors.is_closed());
        text
    }

    /// Collects the process, waiting until `deadline` at most.
    pub fn reap(&mut self, deadline: Instant) -> Option<Death> {
        loop {
            match reap(Some(self.pid?)) {
                Reaped::Running if Instant::now() >= deadline => return None,
                Reaped::Running => std::thread::sleep(Duration::from_micros(200)),
                Reaped::NoChildren => self.pid = None,
                Reaped::Child(_, death) => {
                    self.pid = None;
                    return Some(death);
                }
            }
        }
    }

    pub fn kill(&mut self) {
        let _ = self.pid.map(|pid| signal::kill(pid, Signal::SIGKILL));
        self.reap(Instant::now() + Duration::from_secs(1));
    }

    /// The job's status and the cause, now that the connection has closed too soon.
    pub fn explain_loss(&mut self) -> (i32, String) {
        let what = if self.plan.is_remote() { "the remote shell" } else { "the agent" };
        match self.reap(Instant::now() + Duration::from_millis(200)) {
            Some(Death::Killed { signal }) => {
                (128 + signal, format!("{what} was killed by {}", signal_name(signal)))
            }
            Some(Death::Exited { status: 127 }) if !self.banner_seen => {
                (1, format!("{what} exited with status 127; it must exist here, and gasline there"))
            }
            Some(Death::Exited { status }) => (1, format!("{what} exited with status {status}")),
            _ => (1, format!("{what} closed the connection")),
        }
    }
}

/// Runs this very program if the host has it at the same path, and otherwise the one on its PATH.
pub fn agent_script() -> io::Result<OsString> {
    let mut script = OsString::from("g=");
    script.push(shell_word(std::env::current_exe()?));
    script.push(format!(r#"; test -x "$g" || g=gasline; exec "$g" {AGENT_ARGUMENT}"#));
    Ok(script)
}

/// Quotes `text` for a shell.
pub fn shell_word(text: impl AsRef<OsStr>) -> OsString {
    let parts: Vec<_> = text.as_ref().as_bytes().split(|&byte| byte == b'\'').collect();
    OsString::from_vec([b"'", &parts.join(&br"'\''"[..])[..], b"'"].concat())
}
