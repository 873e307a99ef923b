//! Becoming an agent, on the launcher's host or on another.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::poll::PollFlags;
use nix::sys::prctl;
use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};
use nix::unistd::{self, ForkResult, Pid};

use super::Agent;
use crate::launch::process::{self, Signals};
use crate::launch::protocol::{BANNER, Down, KEPT_FROM_SHELLS, Place, Plan, VERSION};
use crate::launch::slurm;
use crate::launch::spawn::Heritage;
use crate::link::{Inbox, Link, Outbox, wait_for};
use crate::{Result, error};

/// A launcher's program must call [`serve_as_agent`] when this is its first argument.
pub const AGENT_ARGUMENT: &str = "--agent";

/// Serves a launcher on another host through standard input and output.
pub fn serve_as_agent() -> Result<()> {
    let failed = |cause| error!("an agent needs the launcher on its standard streams: {cause}");
    let input = std::io::stdin().as_fd().try_clone_to_owned().map_err(failed)?;
    let output = std::io::stdout().as_fd().try_clone_to_owned().map_err(failed)?;
    // A remote shell that runs us in its own place would pass on these, which are meant for it.
    let _ = prctl::set_pdeathsig(None);
    let _ = unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0));
    for ignored in KEPT_FROM_SHELLS {
        restore_default(ignored);
    }
    let mut link = Link { inbox: Inbox::new(input), outbox: Outbox::new(output) };
    link.outbox.push(format!("\n{BANNER}{VERSION}\n").into_bytes().into());
    let (plan, places) = loop {
        match link.inbox.message() {
            Ok(Some(Down::Start { plan, places })) => break (*plan, places),
            Ok(None) if !link.inbox.is_closed() => {
                wait_for(link.inbox.fd(), PollFlags::POLLIN, None);
                link.inbox.fill();
            }
            _ => {
                return Err(error!(
                    "the launcher did not speak; the remote shell must pass on standard input"
                ));
            }
        }
    };
    let number = if plan.is_step { slurm::own_place(&places) } else { Some(0) };
    let own = number.and_then(|number| Some((number, places.into_iter().nth(number)?)));
    let own = own.ok_or_else(|| error!("an agent was started on a host that has no ranks"))?;
    serve(link, plan, own, Heritage { mask: SigSet::empty(), group: None }).map(drop)
}

pub enum Forked {
    Launcher(Pid, Link),
    /// This process is now a rank, and here is its join socket.
    Rank(OwnedFd),
}

/// Starts the agent of the launcher's own host. `mask` is the signal mask for its ranks.
pub fn fork(plan: &Plan, place: &Place, mask: SigSet) -> std::io::Result<Forked> {
    let (near, far) = UnixStream::pair()?;
    // SAFETY: the C library keeps `malloc` usable in the child, which shares no other lock with
    // the parent's threads unless one of them is changing the environment.
    if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
        return Ok(Forked::Launcher(child, Link::new(OwnedFd::from(near))));
    }
    drop(near);
    if !plan.programs.is_empty() {
        // SAFETY: with a command to run, this process never returns to its caller.
        unsafe { process::close_as_exec_would(far.as_raw_fd()) };
    }
    // A group led from outside our PID namespace has no number by which ranks could rejoin it.
    let group = Some(unistd::getpgrp()).filter(|group| group.as_raw() > 0);
    if group.is_some() {
        let _ = unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0));
    }
    let (link, heritage) = (Link::new(OwnedFd::from(far)), Heritage { mask, group });
    let served =
        std::panic::catch_unwind(|| serve(link, plan.clone(), (0, place.clone()), heritage));
    match served {
        Ok(Ok(Some(join_socket))) => Ok(Forked::Rank(join_socket)),
        // The exit handlers belong to the parent.
        _ => crate::stdio::end_process(i32::from(!matches!(served, Ok(Ok(_))))),
    }
}

fn restore_default(signal: Signal) -> Option<SigAction> {
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: installs no handler.
    unsafe { signal::sigaction(signal, &default) }.ok()
}

/// Runs the host's part of the job. `own` is its number on the connection, and its place.
/// Returns a join socket if this process has become a rank.
fn serve(
    launcher: Link,
    plan: Plan,
    own: (usize, Place),
    heritage: Heritage,
) -> Result<Option<OwnedFd>> {
    let _ = prctl::set_child_subreaper(true);
    let on_child = restore_default(Signal::SIGCHLD);
    let _ = SigSet::all().thread_block();
    let mut wanted = vec![Signal::SIGCHLD, Signal::SIGTERM];
    if plan.is_remote() {
        // Slurm signals only a step's tasks. On the launcher's host, these are its to act on.
        wanted.extend([Signal::SIGINT, Signal::SIGUSR1, Signal::SIGUSR2]);
    }
    let join_socket = Agent::new(launcher, plan, own, Signals::take(&wanted)?, heritage).run();
    if let (Some(_), Some(action)) = (&join_socket, on_child) {
        // SAFETY: puts back the program's own action.
        let _ = unsafe { signal::sigaction(Signal::SIGCHLD, &action) };
    }
    Ok(join_socket)
}
