//! Every decision about waiting, polling and packing. Nothing here does I/O or reads a clock: the time
//! and what was seen go in, and an action comes out, which `progress` and `transport` carry out.
//!
//! | Module | Question |
//! |---|---|
//! | [`cpu`] | Does another thread want this processor? |
//! | [`client`] | What is this thread of the program doing, and so how much need its poll do? |
//! | [`wait`] | Should a thread that has found nothing spin, yield or sleep? |
//! | [`pause`] | How soon should a wait first look for its answer? |
//! | [`standby`] | Should the progress thread work, stand by or sleep? |
//! | [`packing`] | Should a small operation leave now, or wait for the next? |
//! | [`tuning`] | The constants of them all |

mod client;
mod cpu;
mod packing;
mod pause;
mod standby;
pub mod tuning;
mod wait;

pub use self::client::{Client, PollCost, Reach};
pub use self::packing::{Packer, Traffic};
pub use self::standby::{Alarm, Look, Next, Standby};
pub use self::wait::{Idle, Wait, WaitMode, look_briefly};

/// How long a thread that could sleep spins for more work: what a sleep would cost both ends.
pub fn brief_spin() -> crate::platform::Nanos {
    2 * tuning::WAKE.get()
}

/// How the ranks of a host fit its processors.
#[derive(Debug, Clone, Copy)]
pub struct Host {
    pub ranks: usize,
    /// Those that the job has here.
    pub processors: usize,
    /// Whether a control group allows the ranks less time than a processor each.
    pub is_rationed: bool,
}

impl Host {
    /// Whether ranks outnumber processors, so that one that spins may keep another from running.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.ranks > self.processors
    }

    /// Whether there is a processor for each rank's progress thread too.
    pub fn has_spare_processors(&self) -> bool {
        2 * self.ranks <= self.processors
    }
}
