//! The thread that tidies up after a program, a moment after there is something to tidy.
//!
//! It starts when it is first needed, and sleeps without a time limit when nothing is left.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex, Once, PoisonError};
use std::time::Duration;

use gasline_boot::Progress;
use gasline_core::extension::{Extension, lock, panic_text, spawn_own};

use crate::job::activity::is_open;
use crate::job::phase;
use crate::job::team::{Common, Team};

/// Long enough that the thread takes no time from the program that it could notice, and short
/// enough that the five steps of the census end within a second.
pub const TICK: Duration = Duration::from_millis(100);

pub struct Keeper {
    started: Once,
    is_wanted: AtomicBool,
    sleep: Mutex<()>,
    bell: Condvar,
}

impl Keeper {
    pub fn new() -> Self {
        Self {
            started: Once::new(),
            is_wanted: AtomicBool::new(false),
            sleep: Mutex::new(()),
            bell: Condvar::new(),
        }
    }

    /// Asks for a tick. Any thread may, and it costs one load while one is coming.
    #[inline]
    pub fn wake(&self) {
        if !self.is_wanted.load(SeqCst) {
            self.ring();
        }
    }

    #[cold]
    fn ring(&self) {
        self.is_wanted.store(true, SeqCst);
        self.started.call_once(|| {
            let world = Common::get().world();
            let cpus = world.runtime.spare_cpus();
            // Without it, the next creation or `quiesce` reclaims, and freed pages are still reused.
            let _ = spawn_own("gasline-keeper", cpus, move |_| world.shared.keeper.run(&world));
        });
        drop(lock(&self.sleep));
        self.bell.notify_one();
    }

    fn run(&self, world: &Team) {
        loop {
            let slept = self.bell.wait_while(lock(&self.sleep), |()| !self.is_wanted.load(SeqCst));
            drop(slept.unwrap_or_else(PoisonError::into_inner));
            std::thread::sleep(TICK);
            self.is_wanted.store(false, SeqCst);
            match catch_unwind(AssertUnwindSafe(|| tick(world))) {
                Ok(has_more) => _ = self.is_wanted.fetch_or(has_more, SeqCst),
                Err(panic) => world.runtime.fatal(&format!(
                    "a destructor of what every rank had dropped panicked: {}",
                    panic_text(&*panic)
                )),
            }
        }
    }
}

/// Returns whether anything is left for later.
fn tick(world: &Team) -> bool {
    let Common { memory, census, .. } = world.shared;
    let has_pages = memory.return_unused_pages();
    let has_phases = phase::tick();
    // A step runs handlers, which in the other modes a program expects only inside its own calls.
    let may_step = world.runtime.progress_mode() == Progress::Handlers && is_open();
    // It fails only as the job closes.
    let has_notices = may_step && census.step_in_background(world).is_ok() && census.has_notices();
    has_pages || has_phases || has_notices
}
