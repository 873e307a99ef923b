//! What happens when the program returns from `main` or calls `exit`.
//!
//! The C library runs exit handlers, the latest first, and then each object's destructors. Any of
//! them may communicate, so the rank leaves the job only in a *last hook*, which follows them all.
//! A *first hook*, registered at start-up, learns the status before the earlier handlers run.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gasline_boot::threads::as_library;
use gasline_boot::{flush_and_exit, try_flush_rust_stdout};
use nix::unistd::{Pid, gettid};

use super::linger::Phase;
use super::termination::{Exit, Process};
use super::{Runtime, library_destructors};
use crate::thread::{Context, Thread};

type Hook = extern "C" fn(c_int, *mut c_void);

unsafe extern "C" {
    fn on_exit(hook: Hook, data: *mut c_void) -> c_int;
}

/// The status that the first hook was given.
static STATUS: OnceLock<i32> = OnceLock::new();

/// A handler that is registered by a destructor runs when every object's destructors have.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = add_last_hook;

extern "C" fn add_last_hook() {
    if Runtime::current().is_some() {
        add(last_hook);
    }
}

pub fn install() {
    // A linker takes from a static library only what is named.
    std::hint::black_box(&DESTRUCTOR);
    add(first_hook);
}

fn add(hook: Hook) {
    // SAFETY: the hook lasts as long as the process and ignores its data.
    unsafe { on_exit(hook, std::ptr::null_mut()) };
}

/// The first thread to come to a hook, and whether it has been through it.
struct Owner {
    thread: OnceLock<Pid>,
    has_passed: AtomicBool,
}

impl Owner {
    const fn new() -> Self {
        Self { thread: OnceLock::new(), has_passed: AtomicBool::new(false) }
    }
}

/// Runs `body` to its end once, on the first thread to come to `hook`. Any other that calls `exit`
/// must not get past it, and has only a failure to add.
fn once(hook: Hook, owner: &Owner, status: i32, body: impl FnOnce(&'static Runtime)) {
    let Some(runtime) = Runtime::current().filter(|_| Process::get().is_this_one()) else { return };
    // A handler that `body` runs may call `exit` too, and then `body` has to begin again.
    let is_in_handler = Thread::current().context.get() == Context::Handler;
    let is_owner = owner.thread.get() == Some(&gettid());
    if is_owner && (owner.has_passed.load(Relaxed) || !is_in_handler) {
        return;
    }
    // The C library runs each hook once.
    add(hook);
    as_library(|| {
        if is_owner || owner.thread.set(gettid()).is_ok() {
            body(runtime);
            return owner.has_passed.store(true, Relaxed);
        }
        if status != 0 {
            flush_and_exit(Process::get().leave(runtime, exit_with(status)));
        }
        if is_in_handler {
            Process::get().linger.abandon_handler();
        }
        loop {
            std::thread::sleep(std::time::Duration::from_secs(3600));
        }
    });
}

fn exit_with(status: i32) -> Exit<'static> {
    let timeouts = Process::get().timeouts();
    Exit::Orderly {
        status,
        timeout: if status == 0 { timeouts.explicit } else { timeouts.failure },
    }
}

/// Whether other ranks may still need this one.
fn is_in_job(runtime: &Runtime) -> bool {
    runtime.size() > 1 && !runtime.progress.has_stopped() && !Process::get().is_leaving()
}

extern "C" fn first_hook(status: c_int, _: *mut c_void) {
    static OWNER: Owner = Owner::new();
    let status = status & 0xff;
    once(first_hook, &OWNER, status, |runtime| {
        let process = Process::get();
        let _ = STATUS.set(status);
        if is_in_job(runtime) {
            // A job cannot be finished around a handler or a task that never returns.
            let can_finish = Thread::current().context.get() == Context::Client;
            match runtime.finisher().filter(|_| can_finish) {
                _ if status != 0 => process.job.begin_exit(status, process.timeouts().failure),
                Some(finish) => process.linger.finish(runtime, finish),
                None => process.linger.serve(runtime, Phase::Returned),
            }
        }
        library_destructors::precede(before_library_ends);
    });
}

fn before_library_ends() {
    STATUS.get().into_iter().for_each(|status| last_hook(*status, std::ptr::null_mut()));
}

extern "C" fn last_hook(status: c_int, _: *mut c_void) {
    static OWNER: Owner = Owner::new();
    let status = status & 0xff;
    once(last_hook, &OWNER, status, |runtime| {
        let process = Process::get();
        // C's `exit` knows nothing of it.
        if !runtime.progress.has_stopped() {
            try_flush_rust_stdout();
        }
        if status == 0 && is_in_job(runtime) {
            process.linger.serve(runtime, Phase::Ended);
        }
        let settled = process.leave(runtime, exit_with(status));
        if settled != status {
            flush_and_exit(settled);
        }
        runtime.progress.stop_thread(100_000_000);
        runtime.transport.net.try_close();
        runtime.progress.forbid_waits();
        process.job.sign_off();
    });
}
