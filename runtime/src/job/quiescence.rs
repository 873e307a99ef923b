//! Waiting until no work is left on any member, and ending the job on that.

use std::time::Duration;

use gasline_core::extension::{Extension, TeamExtension, spawn_own};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::containers::object::unused_objects;
use crate::job::activity::IS_WORKER;
use crate::job::activity::{self, Activity, Phase, client};
use crate::job::team::{Common, Team};
use crate::raw::Runtime;
use crate::{Error, Result};

/// How long an order from the launcher may go unread before a handler is taken to be stuck.
const UNREAD_ORDER: Duration = Duration::from_millis(50);

impl Team {
    /// Collective: returns when every task has ended and all that was sent has been handled.
    ///
    /// Only a task can send on behalf of a message, since what handlers send is left to one. So if
    /// every member was idle, and the messages then in flight have started no task, nothing is left.
    #[track_caller]
    pub(crate) fn settle(&self) -> Result<()> {
        client("quiesce")?;
        if IS_WORKER.get() {
            let cause = "quiesce: a task cannot wait for all tasks to end; use task_scope";
            return Err(Error::invalid(cause));
        }
        let Common { executor, outboxes, .. } = self.shared;
        loop {
            // Tasks may be waiting for what batches hold, and may leave more there.
            outboxes.flush()?;
            let started = executor.wait_until_idle()?;
            let unused = unused_objects();
            outboxes.flush()?;
            self.runtime.drain(self.raw())?;
            let mine = [executor.started() != started, !unused.is_empty()].map(u8::from);
            match self.allreduce(mine, |left, right| [left[0] | right[0], left[1] | right[1]])? {
                [0, 0] => return Ok(()),
                [0, _] => return self.continued().reclaim_objects(unused),
                _ => self.raw().continue_call(),
            }
        }
    }

    /// Collective, for a rank whose body has returned: delivers all that was accepted, and leaves.
    pub(crate) fn end(&self) -> Result<()> {
        let runtime = self.runtime;
        let ending = self.for_ending();
        runtime.collectives().announce_return();
        runtime.wait_until(|| runtime.collectives().is_idle())?;
        ending.settle()?;
        // Other threads may still be sending. From now on they are refused.
        Activity::current().finishes_work.store(true, std::sync::atomic::Ordering::Relaxed);
        activity::set_phase(Phase::Closing);
        self.shared.outboxes.close(None)?;
        ending.settle()?;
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
