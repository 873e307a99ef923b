//! Flushing the C and Rust streams of a process whose other threads may be anywhere.

use std::io::Write;
use std::time::Duration;

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    fn flockfile(stream: *mut libc::FILE);
    #[cfg(target_env = "gnu")]
    fn fcloseall() -> libc::c_int;
}

/// Flushes the standard output of C and of Rust.
pub fn flush_stdio() {
    // SAFETY: `stdout` is valid for the life of the process, and `fflush` locks it.
    unsafe { libc::fflush(stdout) };
    let _ = std::io::stdout().flush();
}

/// Flushes every C stream and Rust's standard output, then ends the process without running exit
/// handlers, which would pull data from under the threads that are still running.
pub fn flush_and_exit(status: i32) -> ! {
    // SAFETY: `stdout` is valid for the life of the process. Its lock is never released, so that
    // no other thread starts a line that it cannot finish.
    unsafe {
        flockfile(stdout);
        libc::fflush(stdout);
    }
    // Another thread may hold a stream's lock for ever, as one that reads stdin does.
    let (done, wait) = std::sync::mpsc::channel();
    let flusher = std::thread::Builder::new().spawn(move || done.send(std::io::stdout().flush()));
    if flusher.is_ok() {
        let _ = wait.recv_timeout(Duration::from_millis(150));
    }
    // SAFETY: glibc's `fcloseall` is the flush that `exit` does: it frees and closes nothing, and
    // unlike `fflush(NULL)` is meant to run beside a thread that is blocked on a stream.
    unsafe {
        #[cfg(target_env = "gnu")]
        fcloseall();
        #[cfg(not(target_env = "gnu"))]
        libc::fflush(std::ptr::null_mut());
        libc::_exit(status)
    }
}

/// Writes `gasline: TEXT` to standard error in one piece.
pub(crate) fn say(text: &str) {
    let _ = std::io::stderr().write_all(format!("gasline: {text}\n").as_bytes());
}
