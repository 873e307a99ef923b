//! How a rank ends.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use gasline_boot::Order;

use crate::Result;
use crate::progress::Scope;
use crate::runtime::Runtime;
use crate::thread::Thread;

/// Set once this rank has told the launcher how it ends.
static ENDED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    fn on_exit(hook: extern "C" fn(libc::c_int, *mut libc::c_void), data: *mut libc::c_void)
    -> i32;
}

extern "C" fn process_exits(status: libc::c_int, _: *mut libc::c_void) {
    if let Some(runtime) = Runtime::current().filter(|runtime| runtime.is_this_process()) {
        runtime.announce_exit(status, None);
    }
}

fn flush_output() {
    let _ = std::io::stdout().flush();
    // SAFETY: a null stream asks for every open one.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}

impl Runtime {
    pub(crate) fn watch_for_exit(&self) {
        // SAFETY: the hook lasts as long as the process and ignores its data.
        unsafe { on_exit(process_exits, std::ptr::null_mut()) };
    }

    /// Ends the whole job with `status`, from any rank, thread or handler.
    pub fn exit(&'static self, status: i32) -> ! {
        std::process::exit(self.announce_exit(status, None))
    }

    /// Ends the whole job with status 1, and prints `reason` once with this rank and its host.
    pub fn fatal(&'static self, reason: &str) -> ! {
        std::process::exit(self.announce_exit(1, Some(reason)))
    }

    /// Collective: waits for every rank and every message in flight, and leaves the job. The process
    /// carries on alone, and its exit ends no other.
    pub fn finish(&'static self) -> Result<()> {
        self.quiesce()?;
        self.job.finish(&mut || self.progress_while_ending())?;
        ENDED.store(true, SeqCst);
        self.stop_progress_thread();
        self.print_stats();
        self.net.close();
        Ok(())
    }

    fn announce_exit(&'static self, status: i32, reason: Option<&str>) -> i32 {
        if ENDED.swap(true, SeqCst) {
            return status;
        }
        flush_output();
        self.print_stats();
        self.job.exit(status, reason, &mut || {
            if reason.is_none() {
                self.progress_while_ending();
            }
        })
    }

    fn progress_while_ending(&'static self) {
        let thread = Thread::current();
        self.poll_network(thread);
        self.serve(thread, Scope::Runtime);
    }

    fn print_stats(&self) {
        if self.settings.stats {
            eprint!("{}", self.stats());
        }
    }

    pub(crate) fn obey_launcher(&self) {
        while let Some(order) = self.job.poll_control() {
            match order {
                Order::Report => self.job.report(&self.waiting_for()),
                Order::End(status) => {
                    if !ENDED.swap(true, SeqCst) {
                        self.print_stats();
                    }
                    flush_output();
                    // SAFETY: it ends the process, with no clean-up that other threads could race.
                    unsafe { libc::_exit(status) }
                }
            }
        }
    }
}
