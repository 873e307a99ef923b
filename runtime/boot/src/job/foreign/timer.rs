//! The time limits of a job that no launcher of ours is watching.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gasline_env::ENVIRONMENT;

use super::spawn;
use crate::job::lock;
use crate::job::store::Store;
use crate::stdio::{await_readers, say};
use crate::times::{TIMED_OUT, Times};
use crate::{Result, flush_c_streams, local_host_name};

/// How long a launcher has to act on an abort, before the rank ends by itself.
const ABORT_PATIENCE: Duration = Duration::from_secs(5);

/// The extra time for a rank to reach its launcher. Until it has, it cannot end the other ranks.
const CONNECTION_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Limits {
    pub start: Duration,
    /// `GASLINE_TIMEOUT`, and when it runs out.
    pub job: Option<(Duration, Instant)>,
    /// How long ranks outlive one that has died, if the launcher lets them.
    pub grace: Duration,
}

impl Limits {
    pub fn read() -> Result<Self> {
        let Times { start, grace, total } = Times::read(&ENVIRONMENT)?;
        Ok(Self { start, job: total.map(|limit| (limit, Instant::now() + limit)), grace })
    }
}

/// How long the ranks have to end, once they have been told to, before the launcher is asked to kill them.
/// Only a rank that is stopped or dead takes it.
pub fn exit_timeout(ranks: u32) -> Duration {
    Duration::from_secs(3) + Duration::from_millis(5) * ranks
}

pub fn timed_out(limit: Duration) -> String {
    format!("the job timed out after {} s (GASLINE_TIMEOUT)", limit.as_secs_f64())
}

/// How much longer than rank 0 a rank waits before it reports what many ranks can see. The first to
/// do so ends the job, so few of them speak.
pub fn stagger(rank: u32) -> Duration {
    Duration::from_millis(500) * (u32::BITS - rank.leading_zeros())
}

/// Has the launcher kill the job, and ends this process, whatever its other threads are doing.
pub fn abandon(store: Option<&dyn Store>, status: i32) -> ! {
    // SAFETY: it ends the process.
    let end = move || -> ! { unsafe { libc::_exit(status) } };
    let _ = spawn("gasline-abort", move || {
        std::thread::sleep(ABORT_PATIENCE);
        end()
    });
    flush_c_streams();
    store.inspect(|store| abort(*store, status));
    end()
}

/// Has the launcher kill the job. MPICH's drops the output that it has not read by then.
pub fn abort(store: &dyn Store, status: i32) {
    await_readers(&[libc::STDERR_FILENO, libc::STDOUT_FILENO], Duration::from_secs(2));
    store.abort(status);
}

/// Ends the job if a stage of joining takes too long. It is a thread, because the launchers'
/// libraries block. Dropping it stops it.
pub struct StartTimer(Arc<(Mutex<Stage>, Condvar)>);

struct Stage {
    since: Instant,
    /// What has gone wrong if the time runs out, and what to do about it.
    trouble: (String, &'static str),
    launcher: Option<(u32, Arc<dyn Store>)>,
    is_over: bool,
}

impl StartTimer {
    /// One that never runs out.
    pub fn unset() -> Self {
        let trouble = ("not every rank joined the job".into(), LATE_RANKS);
        let stage = Stage { since: Instant::now(), trouble, launcher: None, is_over: false };
        Self(Arc::new((Mutex::new(stage), Condvar::new())))
    }

    pub fn start(limits: Limits) -> Result<Self> {
        let timer = Self::unset();
        let shared = timer.0.clone();
        spawn("gasline-start", move || {
            let (stage, changed) = &*shared;
            let mut stage = lock(stage);
            while !stage.is_over {
                let left = stage.check(limits);
                stage = changed.wait_timeout(stage, left).unwrap_or_else(PoisonError::into_inner).0;
            }
        })?;
        Ok(timer)
    }

    /// Gives it the means to end the other ranks.
    pub fn connected(&self, rank: u32, store: Arc<dyn Store>) {
        lock(&self.0.0).launcher = Some((rank, store));
        self.0.1.notify_one();
    }

    pub fn restart(&self, trouble: String, advice: &'static str) {
        let mut stage = lock(&self.0.0);
        (stage.since, stage.trouble) = (Instant::now(), (trouble, advice));
    }
}

const LATE_RANKS: &str =
    "check that each runs a Gasline program, or raise GASLINE_START_TIMEOUT if they are only slow";

impl Stage {
    /// The time that is left. If there is none, it ends the job.
    fn check(&self, limits: Limits) -> Duration {
        let (rank, store) = self.launcher.as_ref().map(|(rank, store)| (*rank, &**store)).unzip();
        let start_by = self.since + limits.start;
        let job = limits.job.filter(|&(_, end)| end < start_by);
        let deadline =
            job.map_or(start_by, |(_, end)| end) + rank.map_or(CONNECTION_PATIENCE, stagger);
        if let Some(left) = deadline.checked_duration_since(Instant::now()) {
            return left;
        }
        let who = rank.map_or("a rank".into(), |rank| format!("rank {rank}"));
        let ((trouble, advice), host) = (&self.trouble, local_host_name());
        if let Some((limit, _)) = job {
            say(&format!("{who} on {host}: {trouble}, and {}", timed_out(limit)));
            abandon(store, TIMED_OUT);
        }
        say(&format!(
            "{who} on {host}: {trouble} within {} s; {advice}",
            limits.start.as_secs_f64()
        ));
        abandon(store, 1)
    }
}

impl Drop for StartTimer {
    fn drop(&mut self) {
        lock(&self.0.0).is_over = true;
        self.0.1.notify_one();
    }
}
