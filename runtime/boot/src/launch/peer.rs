//! The launcher's view of one connection, which leads to one agent or to all those of a Slurm step.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::sys::signal::{self, SigSet, Signal};
use nix::unistd::Pid;

use super::process::{Reaped, reap, signal_name};
use super::protocol::{BANNER, Death, Down, OUTPUT_WINDOW, Place, Plan, Up, VERSION};
use super::report::{name_hosts, name_ranks};
use super::slurm;
use crate::link::{Frame, Inbox, Link, Outbox, Wire};

/// The most that a login script may print on one line.
const MAX_NOISE: usize = 64 << 10;

pub struct Peer {
    pub plan: Rc<Plan>,
    pub hosts: Vec<Host>,
    /// The agent, or the remote shell or `srun` that leads to it.
    pid: Option<Pid>,
    /// `None` once every host is done or lost.
    pub link: Option<Link>,
    /// The standard error of the remote shell or `srun`.
    pub errors: Option<Inbox>,
    pub banner_seen: bool,
    hosts_left: usize,
}

pub struct Host {
    pub place: Place,
    pub is_done: bool,
    /// Output that has been received and not yet credited.
    pub owed: usize,
    pub missed_heartbeats: u32,
    /// In a step, what has come of its next message.
    pieces: Vec<u8>,
}

impl Peer {
    pub fn local(plan: Rc<Plan>, places: Vec<Place>, agent: Pid, link: Link) -> Self {
        let host = |place| Host {
            place,
            is_done: false,
            owed: 0,
            missed_heartbeats: 0,
            pieces: Vec::new(),
        };
        Self {
            plan,
            hosts_left: places.len(),
            hosts: places.into_iter().map(host).collect(),
            pid: Some(agent),
            link: Some(link),
            errors: None,
            banner_seen: true,
        }
    }

    /// Runs `command`, which starts agents, with the signal mask `mask`.
    pub fn remote(
        plan: Rc<Plan>,
        places: Vec<Place>,
        mut command: Command,
        mask: SigSet,
    ) -> io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // SAFETY: the closure makes only system calls.
        unsafe {
            command.pre_exec(move || {
                nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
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
        let pid = Pid::from_raw(child.id() as i32);
        Ok(Self { errors, banner_seen: false, ..Self::local(plan, places, pid, link) })
    }

    pub fn live_hosts(&self) -> impl Iterator<Item = usize> {
        (0..self.hosts.len()).filter(|&host| !self.hosts[host].is_done)
    }

    /// Some of the hosts and their ranks, for messages.
    pub fn name(&self, hosts: &[usize]) -> String {
        let places = || hosts.iter().map(|&host| &self.hosts[host].place);
        let names = name_hosts(places().map(|place| place.host.as_str()));
        format!("{} on {names}", name_ranks(places().flat_map(Place::ranks)))
    }

    /// Expects no more of `host`, and closes the connection after the last.
    pub fn dismiss(&mut self, host: usize) {
        self.hosts_left -= usize::from(!std::mem::replace(&mut self.hosts[host].is_done, true));
        self.link.take_if(|_| self.hosts_left == 0);
    }

    pub fn push(&mut self, order: &Frame) {
        if let Some(link) = self.link.as_mut().filter(|_| self.banner_seen) {
            link.outbox.push(order.clone());
        }
    }

    /// Lets each host send as much output again as it has sent.
    pub fn give_credit(&mut self) {
        let Some(link) = &mut self.link else { return };
        for host in self.hosts.iter_mut().filter(|host| host.owed >= OUTPUT_WINDOW as usize / 4) {
            let bytes = std::mem::take(&mut host.owed) as u32;
            link.outbox.send(&Down::Credit { host: Some(host.place.first_rank), bytes });
        }
    }

    /// Writes what is waiting, and reads what has come.
    pub fn exchange(&mut self) {
        let Some(link) = &mut self.link else { return };
        link.outbox.flush();
        if link.inbox.fill() && self.banner_seen && !self.plan.is_step {
            self.hosts[0].missed_heartbeats = 0;
        }
    }

    /// The next whole message that has been read, and its host. The first agent's banner is
    /// answered with the plan, and lines that no agent wrote go to `noise`.
    pub fn message(&mut self, noise: &mut Vec<u8>) -> Result<Option<(usize, Up)>, String> {
        while let Some(link) = &mut self.link {
            if self.banner_seen && !self.plan.is_step {
                let message =
                    link.inbox.message().map_err(|cause| format!("the agent sent {cause}"));
                return Ok(message?.map(|message| (0, message)));
            }
            let Some(line) = link.inbox.line() else {
                if link.inbox.unread().len() > MAX_NOISE {
                    return Err(format!("{} sent no agent's greeting", self.what()));
                }
                break;
            };
            if let Some(version) = line.strip_prefix(BANNER.as_bytes()) {
                check_version(version)?;
                if !std::mem::replace(&mut self.banner_seen, true) {
                    let places = self.hosts.iter().map(|host| host.place.clone()).collect();
                    link.outbox.send(&Down::Start { plan: Plan::clone(&self.plan).into(), places });
                }
            } else if let Some(piece) = slurm::decode(line).filter(|_| self.banner_seen) {
                let malformed = || String::from("an agent sent a malformed message");
                let host = self.hosts.get_mut(piece.agent).ok_or_else(malformed)?;
                host.missed_heartbeats = 0;
                host.pieces.extend(piece.bytes);
                if piece.is_last {
                    let message = Up::decode(&std::mem::take(&mut host.pieces));
                    return Ok(Some((piece.agent, message.ok_or_else(malformed)?)));
                }
            } else if !line.trim_ascii().is_empty() {
                noise.extend(line);
            }
        }
        Ok(None)
    }

    /// Takes what the remote shell has written to standard error, in whole lines.
    pub fn take_errors(&mut self) -> Vec<u8> {
        let Some(errors) = &mut self.errors else { return Vec::new() };
        errors.fill();
        let unread = errors.unread();
        let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let all = errors.is_closed() || unread.len() > MAX_NOISE;
        let text = errors.take(if all { unread.len() } else { whole });
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        let text = lines.filter(|&line| line != slurm::IDLE_REMARK).flatten().copied().collect();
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

    fn what(&self) -> &'static str {
        match (self.plan.is_step, self.plan.is_remote()) {
            (true, _) => "srun",
            (false, true) => "the remote shell",
            (false, false) => "the agent",
        }
    }

    /// The job's status and the cause, now that the connection has closed too soon.
    pub fn explain_loss(&mut self) -> (i32, String) {
        let what = self.what();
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

/// Checks the rest of an agent's banner.
fn check_version(rest: &[u8]) -> Result<(), String> {
    match rest {
        _ if rest == format!("{VERSION}\n").as_bytes() => Ok(()),
        [.., b'\r', b'\n'] => Err("the remote shell made a terminal; give it -T".into()),
        _ => Err("its gasline is of another version".into()),
    }
}
