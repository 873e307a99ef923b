//! Start-up, settings and ending of Gasline jobs.
//!
//! A rank calls [`Job::join`], which finds the launcher that started it. [`launch`] is Gasline's own.

mod buffers;
mod claim;
mod cpus;
mod ending;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod gasnet_variables;
mod job;
pub mod launch;
mod limits;
mod link;
mod message;
mod numa;
mod profile;
mod settings;
mod size;
mod stdio;
pub mod threads;
mod times;
mod trace;

pub use claim::Claim;
pub use cpus::{Unpinned, is_bound_by_wrapper, thread_cpus};
pub use ending::{Decision, ExitTimeouts, Stance};
use gasline_env::quoted;
pub use gasline_env::raise_descriptor_limit;
pub use job::{Job, Order};
pub use limits::{
    allowed_cpus, cpu_quota, max_pinned_bytes, max_segment_bytes, may_use_whole_pool, memory_bytes,
};
pub use numa::NumaNode;
pub use settings::{MAX_CHANNELS, Progress, Settings, VARIABLES, Variable};
pub use size::{SegmentLimit, parse_size};
pub use stdio::{flush_and_exit, flush_c_streams, limit_stdout_buffering, try_flush_rust_stdout};

/// A failure to start or end a job. The text names the cause and the remedy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error(String);

/// The result of a call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl From<gasline_env::BadValue> for Error {
    fn from(why: gasline_env::BadValue) -> Self {
        Self(why.to_string())
    }
}

/// Makes an [`Error`] as `format!` makes a string.
macro_rules! error {
    ($($text:tt)*) => { $crate::Error(format!($($text)*)) };
}
pub(crate) use error;

/// The name of this host.
fn local_host_name() -> String {
    nix::unistd::gethostname().map_or("localhost".into(), |name| name.to_string_lossy().into())
}

/// Draws a job's secret.
fn new_secret() -> Result<[u8; 16]> {
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).map_err(|why| error!("cannot draw the job's secret: {why}"))?;
    Ok(secret)
}
