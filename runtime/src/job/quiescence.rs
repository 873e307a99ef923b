//! Waiting until no work is left on any member, and ending the job on that.

use std::time::Duration;

use gasline_core::extension::{Extension, spawn_own};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::Result;
use crate::job::activity::{self, Activity, Phase, refuse_task};
use crate::job::lifecycle::Reach;
use crate::job::phase::pay_all_debts;
use crate::job::team::{Common, Team};
use crate::raw::Runtime;

/// How long an order from the launcher may go unread before a handler is taken to be stuck.
const UNREAD_ORDER: Duration = Duration::from_millis(50);

impl Team {
    /// Collective: flushes the batches of all threads, and returns when every transfer, message and
    /// task that any member started before its own call is complete, with all that they led to among
    /// the members. What all have dropped has then been reclaimed.
    ///
    /// # Errors
    /// A task or a handler may not call it.
    #[track_caller]
    pub fn quiesce(&self) -> Result<()> {
        refuse_task("quiesce")?;
        let _turn = self.turn("quiesce")?;
        let Common { executor, outboxes, census, .. } = self.shared;
        // Only a task can send on behalf of a message, since what handlers send is left to one. So if
        // every member was idle, and the messages then in flight have started no task, nothing is left.
        loop {
            // Tasks may be waiting for what batches hold, and may leave more there.
            outboxes.flush(None)?;
            let started = executor.wait_until_idle()?;
            outboxes.flush(None)?;
            self.runtime.drain(self.raw())?;
            let mine = [executor.started() != started, census.has_work(Reach::Quiet(self))];
            let either = |left: [u8; 2], right: [u8; 2]| [left[0] | right[0], left[1] | right[1]];
            match self.allreduce(mine.map(u8::from), either)? {
                [0, 0] => return Ok(()),
                // Destructors may send, so another round follows.
                [0, _] => census.pass(Reach::Quiet(self))?,
                _ => {}
            }
        }
    }

    /// Collective, for a rank whose body has returned: delivers all that was accepted, and leaves.
    pub(crate) fn end(&self) -> Result<()> {
        let runtime = self.runtime;
        let ending = self.for_ending();
        pay_all_debts()?;
        runtime.collectives().announce_return();
        runtime.wait_until(|| runtime.collectives().is_idle())?;
        ending.quiesce()?;
        // Other threads may still be sending. From now on they are refused.
        Activity::current().finishes_work.store(true, std::sync::atomic::Ordering::Relaxed);
        activity::set_phase(Phase::Closing);
        self.shared.outboxes.close(None)?;
        ending.quiesce()?;
        self.shared.census.exclude_steps(self)?;
        activity::set_phase(Phase::Left);
        self.shared.executor.wait_until_asleep()?;
        runtime.leave()
    }
}

impl Common {
    /// The lines of a hang report.
    pub fn waiting_for(&self) -> Vec<String> {
        let mut lines = activity::waiting_for();
        if self.executor.unfinished() > 0 {
            lines.push("has tasks that have not ended".into());
        }
        lines
    }
}

/// Starts a thread that answers the launcher when all that would are stuck in handlers. It does not
/// wake until the launcher speaks.
pub fn watch_handlers(runtime: &'static Runtime) {
    let platform = runtime.platform();
    let Some(launcher) = platform.launcher() else { return };
    let watch = move |_| {
        while !activity::has_left() {
            let _ = poll(&mut [PollFd::new(launcher, PollFlags::POLLIN)], PollTimeout::NONE);
            std::thread::sleep(UNREAD_ORDER);
            if activity::is_any_in_handler() {
                platform.obey_launcher();
            }
        }
    };
    // Without it, only a hang report is the poorer.
    let _ = spawn_own("gasline-watch", runtime.spare_cpus(), watch);
}
