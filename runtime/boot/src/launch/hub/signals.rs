//! What the launcher does about the signals that it is sent.

use std::time::Instant;

use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use nix::sys::signal::raise;

use super::{Hub, PARTING};
use crate::launch::process::{self, PollSet};
use crate::launch::protocol::Down;
use crate::launch::termination::Verdict;

/// The signals that a launcher takes for itself.
pub fn wanted() -> Vec<Signal> {
    // Under nohup, or a shell with no job control, these stay ignored.
    let optional = [SIGHUP, SIGTSTP].into_iter().filter(|&signal| !process::is_ignored(signal));
    optional.chain([SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2]).collect()
}

impl Hub {
    pub(super) fn hear_signals(&mut self) {
        let Some(first) = self.signals.next() else { return };
        std::thread::sleep(process::SIGNALLING_TIME);
        let later = std::iter::from_fn(|| self.signals.next()).filter(|&signal| signal != first);
        for signal in [first].into_iter().chain(later).collect::<Vec<_>>() {
            self.take_signal(signal);
        }
    }

    fn take_signal(&mut self, signal: Signal) {
        let line = format!("the launcher received {signal}, and ended the job");
        let (verdict, now) = (Verdict::new(128 + signal as i32, line), Instant::now());
        match signal {
            SIGUSR1 | SIGUSR2 => {
                self.broadcast(&Down::Signal { signal: signal as i32 });
                if signal == SIGUSR1 {
                    self.termination.ask_for_report(None, now);
                }
            }
            SIGQUIT => self.termination.ask_for_report(Some(verdict), now),
            SIGTSTP => self.suspend(),
            _ => {
                self.interruptions += 1;
                if signal == SIGHUP || self.interruptions > 1 {
                    self.termination.insist(verdict);
                } else {
                    self.termination.interrupt(signal as i32, verdict, now);
                }
            }
        }
    }

    /// Stops the ranks and this process. Returns when they are resumed.
    fn suspend(&mut self) {
        let stopped_at = Instant::now();
        self.broadcast(&Down::Suspend);
        for link in self.peers.iter_mut().filter_map(|peer| peer.link.as_mut()) {
            while !link.outbox.is_empty() && stopped_at.elapsed() < PARTING {
                let mut set = PollSet::new();
                set.write(&link.outbox, ());
                set.wait(&[Some(stopped_at + PARTING)]);
                link.outbox.flush();
            }
        }
        let _ = raise(Signal::SIGSTOP);
        self.broadcast(&Down::Resume);
        self.termination.postpone(stopped_at.elapsed());
    }
}
