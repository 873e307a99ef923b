//! How a rank ends.
//!
//! One thread of a rank does the ending: the first to exit, to fail, or to hear that the job is
//! over. Any other that tries waits for it. That thread may come here again, from an exit handler
//! or because the network fails while it waits for the other ranks.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use gasline_boot::{Order, Progress, flush_and_exit, flush_c_streams, limit_stdout_buffering};
use gasline_pshm::Class;
use nix::unistd::{Pid, gettid};

use crate::progress::Scope;
use crate::runtime::Runtime;
use crate::thread::{Context, Thread};
use crate::{Result, diagnostics};

/// Under a launcher that would only kill them, how long ranks have to end by themselves.
const GRACE: Duration = Duration::from_millis(400);

/// How long a thread waits for the one that is ending the process, which may be waiting for it.
const PATIENCE: Duration = Duration::from_secs(20);

/// Begins the system record by which a rank tells another to end. Its source and status follow.
const END: u32 = u32::MAX;

static ENDING: OnceLock<Ending> = OnceLock::new();

struct Ending {
    thread: Pid,
    status: i32,
    reason: Option<String>,
    /// The status to exit with, once the launcher has settled it.
    settled: OnceLock<i32>,
}

/// Makes this thread the one that ends the rank, if none is. Returns the ending that stands, and
/// whether it is new.
fn claim(status: i32, reason: Option<&str>) -> (&'static Ending, bool) {
    let mut is_new = false;
    let ending = ENDING.get_or_init(|| {
        is_new = true;
        Ending {
            thread: gettid(),
            status,
            reason: reason.map(String::from),
            settled: OnceLock::new(),
        }
    });
    (ending, is_new)
}

unsafe extern "C" {
    fn on_exit(hook: extern "C" fn(c_int, *mut c_void), data: *mut c_void) -> c_int;
}

fn add_exit_hook() {
    // SAFETY: the hook lasts as long as the process and ignores its data.
    unsafe { on_exit(process_exits, std::ptr::null_mut()) };
}

/// Runs when the program returns from `main` or calls `exit`.
extern "C" fn process_exits(status: c_int, _: *mut c_void) {
    let Some(runtime) = Runtime::current().filter(|runtime| runtime.is_this_process()) else {
        return;
    };
    if ENDING
        .get()
        .is_some_and(|ending| ending.thread == gettid() && ending.settled.get().is_some())
    {
        return;
    }
    // Each hook runs once, and a second thread that calls `exit` must not get past this one.
    add_exit_hook();
    let settled = runtime.leave(status, None, true);
    if settled != status {
        flush_and_exit(settled);
    }
    // The destructors of network libraries are about to run.
    runtime.stop_progress_thread(Duration::from_millis(100));
    runtime.net.try_close();
}

impl Runtime {
    pub(crate) fn watch_for_exit(&self) {
        // With no thread, a rank that is computing cannot be told to flush.
        limit_stdout_buffering(self.progress.mode != Progress::Off || self.size() == 1);
        add_exit_hook();
    }

    /// Ends the whole job with `status`, from any rank, thread or handler. Every rank flushes its
    /// C and Rust streams. As other threads may be running, exit handlers do not run.
    pub fn exit(&'static self, status: i32) -> ! {
        flush_and_exit(self.leave(status, None, true))
    }

    /// Ends the whole job with status 1, and prints `reason` once with this rank and its host.
    pub fn fatal(&'static self, reason: &str) -> ! {
        flush_and_exit(self.leave(1, Some(reason), true))
    }

    /// Collective: waits for every rank and every message in flight, and leaves the job. The process
    /// carries on alone, and its exit ends no other.
    pub fn finish(&'static self) -> Result<()> {
        self.quiesce()?;
        self.job.finish(&mut || self.progress_while_ending())?;
        self.stop_progress_thread(Duration::MAX);
        self.last_words();
        self.net.close();
        Ok(())
    }

    /// Tells the job that this rank is ending, and returns the status to exit with.
    fn leave(&'static self, status: i32, reason: Option<&str>, mut others_unaware: bool) -> i32 {
        if !self.is_this_process() {
            // A child that a rank has forked ends alone.
            if let Some(reason) = reason {
                let _ =
                    writeln!(std::io::stderr(), "gasline: a child of rank {}: {reason}", self.rank);
            }
            return status;
        }
        let (ending, is_new) = claim(status, reason);
        if ending.thread != gettid() {
            std::thread::sleep(PATIENCE);
            return ending.status;
        }
        if let Some(&settled) = ending.settled.get() {
            return settled;
        }
        // The launcher may have to kill this process while it waits.
        flush_c_streams();
        if !self.job.ends_ranks() && is_new {
            self.last_words();
        }
        others_unaware &= !self.job.ends_ranks();
        let started = Instant::now();
        let mut progress = || {
            if others_unaware && started.elapsed() > GRACE {
                others_unaware = false;
                self.tell_ranks_to_end(ending.status);
            }
            self.progress_while_ending();
        };
        let progress: &mut dyn FnMut() = if is_new { &mut progress } else { &mut || {} };
        let settled = self.job.exit(ending.status, ending.reason.as_deref(), progress);
        self.last_words();
        *ending.settled.get_or_init(|| settled)
    }

    /// Keeps this rank's messages moving and serves its peers, with no client handler.
    fn progress_while_ending(&'static self) {
        let thread = Thread::current();
        self.poll_network(thread);
        // Anywhere else this thread may hold a lane or a lock that serving needs.
        if thread.context.get() == Context::Client {
            self.serve(thread, Scope::Runtime);
        } else if thread.context.get() == Context::Handler {
            self.flush_backlog(thread);
        }
    }

    /// A rank that this misses is killed by its launcher a little later.
    fn tell_ranks_to_end(&'static self, status: i32) {
        let (thread, record) = (Thread::current(), [END, self.rank, status as u32]);
        for rank in (0..self.size()).filter(|rank| *rank != self.rank) {
            match self.topology.neighbour(rank) {
                None => self.net_system(rank, [bytemuck::bytes_of(&record), &[]]),
                Some(_) if thread.context.get() == Context::Prepared => {}
                Some(place) => {
                    // SAFETY: the ring gives aligned room for the length asked.
                    let fill = |to: *mut u8| unsafe { to.cast::<[u32; 3]>().write(record) };
                    thread.try_send(self, (place, Class::System), size_of_val(&record), fill);
                }
            }
        }
    }

    /// Takes a system record that is too short to be a collective's.
    #[cold]
    pub(crate) fn hear_end(&'static self, record: &[u8]) {
        match bytemuck::try_pod_read_unaligned::<[u32; 3]>(record) {
            Ok([END, _, _]) if ENDING.get().is_some() => {}
            Ok([END, _, status]) => flush_and_exit(self.leave(status as i32, None, false)),
            _ => self.fatal("a message is cut short; do all ranks run the same version?"),
        }
    }

    /// Gives the counters and the rest of the timeline, once.
    fn last_words(&self) {
        static SAID: AtomicBool = AtomicBool::new(false);
        if self.settings.stats && !SAID.swap(true, SeqCst) {
            let _ = std::io::stderr().write_all(self.stats().as_bytes());
        }
        diagnostics::flush();
    }

    pub(crate) fn obey_launcher(&self) {
        while let Some(order) = self.job.poll_control() {
            match order {
                Order::Report => self.job.report(&self.waiting_for()),
                Order::End(status) if claim(status, None).1 => {
                    self.last_words();
                    flush_and_exit(status)
                }
                Order::End(_) => return,
            }
        }
    }
}
