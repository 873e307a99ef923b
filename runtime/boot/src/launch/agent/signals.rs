//! Passing signals on to a host's ranks, and the grace period of those that catch one.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};

use super::Agent;
use crate::launch::inspect::{SignalState, family};
use crate::launch::process::{self, Reaped, expire};
use crate::launch::protocol::{Death, Up};
use crate::message::Notice;

/// A batch system may signal both the launcher and the agent. This close, they are one signal.
const SAME_SIGNAL: Duration = Duration::from_secs(1);

/// How often to look for the end of a process that is not the agent's own child.
pub const LOOK_AGAIN: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Launcher,
    /// It was sent to this host's processes, as by a batch system.
    Host,
}

/// The time between SIGTERM or SIGINT and the end.
pub struct Grace {
    /// The launcher keeps to this, but may be lost.
    pub ends_at: Instant,
    /// A batch system that ends a job here may end the launcher first.
    pub outlasts_launcher: bool,
    /// The processes that did not catch the signal, and when they are killed.
    condemned: Vec<Pid>,
    kill_at: Option<Instant>,
}

impl Agent {
    pub(super) fn hear_signals(&mut self) {
        while let Some(signal) = self.signals.next() {
            if signal != Signal::SIGCHLD {
                std::thread::sleep(process::SIGNALLING_TIME);
                self.pass_signal(signal, Origin::Host);
            }
        }
        let mut any_died = false;
        while let Reaped::Child(pid, death) = process::reap(None) {
            self.witness.pid.take_if(|witness| *witness == pid);
            let Some(index) = self.ranks.iter().position(|rank| rank.pid == Some(pid)) else {
                continue;
            };
            // Its last words come before the news of its death.
            self.hear_rank(index);
            self.ranks[index].pid = None;
            // A signal for all that has killed a wrapper must not cut short its program's grace.
            for signal in [Signal::SIGINT, Signal::SIGTERM] {
                if death == (Death::Killed { signal: signal as i32 })
                    && self.witness.has_seen(signal)
                {
                    self.pass_signal(signal, Origin::Host);
                }
            }
            self.mourn(index, self.ranks[index].interpret(death));
            any_died = true;
        }
        if any_died && self.kill_by.is_some() && self.kill_at.is_some() {
            self.kill_at = Some(self.kill_deadline());
        }
    }

    pub(super) fn pass_signal(&mut self, signal: Signal, origin: Origin) {
        if matches!(signal, Signal::SIGINT | Signal::SIGTERM) {
            if origin == Origin::Host {
                self.tell(&Up::Signalled { signal: signal as i32 });
            }
            if self.grace.is_none() && self.kill_at.is_none() {
                self.begin_grace(signal);
            }
            self.grace
                .iter_mut()
                .for_each(|grace| grace.outlasts_launcher |= origin == Origin::Host);
            return;
        }
        let is_echo = |&mut (last, from, at): &mut (Signal, Origin, Instant)| {
            last == signal && from != origin && at.elapsed() < SAME_SIGNAL
        };
        if self.last_signal.take_if(is_echo).is_some() {
            return;
        }
        self.last_signal = Some((signal, origin, Instant::now()));
        let had_it = self.witness.recipients(signal);
        for pid in self.ranks.iter().filter_map(|rank| rank.program().or(rank.pid)) {
            if !had_it(pid) && SignalState::of(pid).catches(signal) {
                let _ = kill(pid, signal);
            }
        }
    }

    /// Gives `signal` to the ranks that catch it, and ends the others.
    fn begin_grace(&mut self, signal: Signal) {
        self.resume();
        let status = 128 + signal as i32;
        let had_it = self.witness.recipients(signal);
        // A handler may remove itself, so one that has had the signal is judged by its being alive.
        let catches = |pid: &Pid| match SignalState::of(*pid) {
            state if had_it(*pid) => !state.ignores(signal),
            state => state.catches(signal),
        };
        let mut condemned = Vec::new();
        for rank in &mut self.ranks {
            let processes = || rank.pid.into_iter().flat_map(family).collect::<Vec<_>>();
            // Every shell catches SIGINT, whether or not its script does.
            let wrapper = rank.pid.filter(|pid| signal == Signal::SIGTERM && catches(pid));
            let signalled = match rank.program() {
                Some(program) => {
                    [program].into_iter().filter(catches).chain(wrapper).take(1).collect()
                }
                // A script acts on a signal only once its command has ended.
                None => processes(),
            };
            let catchers: Vec<_> = signalled.iter().copied().filter(catches).collect();
            for &pid in signalled.iter().filter(|&&pid| !had_it(pid)) {
                let _ = kill(pid, signal);
            }
            let program = rank.program().filter(|program| !catchers.contains(program));
            condemned.extend(
                program
                    .into_iter()
                    .chain(catchers.is_empty().then(processes).into_iter().flatten()),
            );
            if let Some(control) = rank.control.as_mut().filter(|_| program.is_some()) {
                control.outbox.send(&Notice::End { status });
            }
            rank.catchers = catchers;
        }
        if self.ranks.iter().all(|rank| rank.catchers.is_empty()) {
            return self.end_ranks(status, false);
        }
        let now = Instant::now();
        let ends_at = now + Duration::from_millis(self.plan.grace_millis);
        let kill_at = Some(now + self.kill_delay());
        self.grace = Some(Grace { ends_at, outlasts_launcher: false, condemned, kill_at });
    }

    /// Kills what has lingered without catching the signal, and notes which catchers have gone.
    pub(super) fn tend_grace(&mut self, now: Instant) {
        let Some(grace) = &mut self.grace else { return };
        let is_alive = |pid: &Pid| kill(*pid, None).is_ok();
        grace.condemned.retain(is_alive);
        if expire(&mut grace.kill_at, now) {
            grace.condemned.drain(..).for_each(|pid| _ = kill(pid, Signal::SIGKILL));
        }
        for index in 0..self.ranks.len() {
            self.ranks[index].catchers.retain(is_alive);
            if let Some(death) = self.ranks[index].withheld_death.take() {
                self.mourn(index, death);
            }
        }
    }

    /// Stops every rank and all that it has started.
    pub(super) fn suspend(&mut self) {
        self.is_suspended = true;
        let had_it = self.witness.recipients(Signal::SIGTSTP);
        for pid in family(getpid()).skip(1).filter(|&pid| Some(pid) != self.witness.pid) {
            // One that is tidying its terminal would otherwise stop itself after it was resumed.
            if !(had_it(pid) && SignalState::of(pid).catches(Signal::SIGTSTP)) {
                let _ = kill(pid, Signal::SIGSTOP);
            }
        }
    }

    pub(super) fn resume(&mut self) {
        if std::mem::take(&mut self.is_suspended) {
            family(getpid()).skip(1).for_each(|pid| _ = kill(pid, Signal::SIGCONT));
        }
    }
}
