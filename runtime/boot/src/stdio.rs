//! Flushing the C and Rust streams of a process whose other threads may be anywhere.

use std::ffi::{CStr, c_void};
use std::io::Write;
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use libc::FILE;
use nix::unistd::{Pid, gettid};

use crate::buffers::flush_other_languages;
use crate::threads::{ThreadRecord, ThreadState, as_library};

unsafe extern "C" {
    static stdin: *mut FILE;
    static stdout: *mut FILE;
    fn ftrylockfile(stream: *mut FILE) -> libc::c_int;
    fn funlockfile(stream: *mut FILE);
    fn flockfile(stream: *mut FILE);
    fn __fbufsize(stream: *mut FILE) -> usize;
    fn __fpending(stream: *mut FILE) -> usize;
}

/// How long another thread may keep a stream locked when the process has to end.
const LOCK_PATIENCE: Duration = Duration::from_millis(200);

/// Opens `/dev/null` in place of any standard descriptor that is closed. Otherwise one of our
/// sockets would take its number, and with it the program's output.
pub(crate) fn fill_standard_descriptors() {
    for fd in 0..3 {
        // SAFETY: `fcntl` accepts any number, and `open` gives the lowest free one, which is `fd`.
        unsafe {
            if libc::fcntl(fd, libc::F_GETFD) < 0 {
                libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
            }
        }
    }
}

/// Makes C's standard output line-buffered, or else unbuffered. It is a pipe to the launcher, so
/// otherwise a rank that is killed would take pages of output with it.
pub fn limit_stdout_buffering(by_line: bool) {
    let mode = if by_line { libc::_IOLBF } else { libc::_IONBF };
    // SAFETY: `stdout` is valid for the life of the process, and may change its mode when flushed.
    unsafe {
        libc::fflush(stdout);
        libc::setvbuf(stdout, std::ptr::null_mut(), mode, 0);
    }
    // C flushes a prompt only before it reads a line-buffered stream, which a pipe is not.
    // One with a buffer of one byte is unbuffered, and has that effect already.
    // SAFETY: `stdin` is valid too. With no buffer given, what it has read ahead is kept.
    unsafe {
        if by_line && __fbufsize(stdin) != 1 && ftrylockfile(stdin) == 0 {
            libc::setvbuf(stdin, std::ptr::null_mut(), libc::_IOLBF, 0);
            funlockfile(stdin);
        }
    }
}

/// Flushes every C stream that holds output.
pub fn flush_c_streams() {
    if flush_pending_streams().is_none() {
        // SAFETY: a null stream asks for every open one.
        unsafe { libc::fflush(std::ptr::null_mut()) };
    }
}

/// `fflush(NULL)` locks every stream, and so waits for ever on a thread that is reading one. With
/// glibc we can walk the list ourselves.
fn flush_pending_streams() -> Option<()> {
    type Step = unsafe extern "C" fn(*mut c_void) -> *mut c_void;
    type Lock = unsafe extern "C" fn();
    unsafe fn find<F>(name: &CStr) -> Option<F> {
        // SAFETY: the caller gives the function's type.
        unsafe {
            let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            (!address.is_null()).then(|| std::mem::transmute_copy(&address))
        }
    }
    // SAFETY: these are glibc's types, and its lock keeps the streams on the list open.
    unsafe {
        let begin: unsafe extern "C" fn() -> *mut c_void = find(c"_IO_iter_begin")?;
        let (next, file): (Step, Step) = (find(c"_IO_iter_next")?, find(c"_IO_iter_file")?);
        let (lock, unlock): (Lock, Lock) = (find(c"_IO_list_lock")?, find(c"_IO_list_unlock")?);
        lock();
        let mut place = begin();
        while !place.is_null() {
            let stream = file(place).cast();
            if __fpending(stream) > 0 {
                libc::fflush(stream);
            }
            place = next(place);
        }
        unlock();
    }
    Some(())
}

/// What [`flush_and_exit`] calls with its status, once C's streams are flushed.
pub(crate) static BEFORE_EXIT: OnceLock<fn(i32)> = OnceLock::new();

/// Flushes what each language has buffered, then ends the process without running exit
/// handlers, which would pull data from under the threads that are still running.
pub fn flush_and_exit(status: i32) -> ! {
    run_briefly(flush_other_languages);
    flush_c_streams();
    if let Some(hook) = BEFORE_EXIT.get() {
        hook(status);
    }
    // SAFETY: `stdout` is valid for the life of the process. Its lock is never released, so that
    // no other thread starts a line that it cannot finish.
    unsafe {
        flockfile(stdout);
        libc::fflush(stdout);
    }
    let flusher = gettid();
    let _ = std::thread::Builder::new().spawn(move || {
        as_library(|| {
            std::thread::sleep(LOCK_PATIENCE);
            while !is_locked_out(flusher) {
                std::thread::sleep(LOCK_PATIENCE);
            }
            end_process(status)
        })
    });
    let _ = std::io::stdout().flush();
    end_process(status)
}

/// Not `_exit`, where ThreadSanitizer objects to a thread that is inside the library.
pub(crate) fn end_process(status: i32) -> ! {
    loop {
        // SAFETY: it ends the process.
        unsafe { libc::syscall(libc::SYS_exit_group, status) };
    }
}

/// Flushes Rust's standard output, unless some thread keeps it locked.
pub fn try_flush_rust_stdout() {
    run_briefly(|| drop(std::io::stdout().flush()));
}

/// Runs `flush` on another thread, and gives up on it if a lock holds it up.
fn run_briefly(flush: fn()) {
    let (started, news) = mpsc::channel();
    let work = move || {
        as_library(|| {
            let _ = started.send(gettid());
            flush();
            drop(started);
        })
    };
    let Some(flusher) = std::thread::Builder::new().spawn(work).ok().and_then(|_| news.recv().ok())
    else {
        return;
    };
    while news.recv_timeout(LOCK_PATIENCE) == Err(RecvTimeoutError::Timeout)
        && !is_locked_out(flusher)
    {}
}

/// Whether a thread waits for a lock that may never be free. One that is only slow does not, nor
/// one whose lock is held by a thread that waits for the reader of the output.
fn is_locked_out(thread: Pid) -> bool {
    let state = ThreadRecord::of(thread.as_raw()).state;
    matches!(state, ThreadState::Parked | ThreadState::Unknown) && !is_output_full()
}

/// Whether a write to standard output or standard error would wait for its reader.
pub(crate) fn is_output_full() -> bool {
    [libc::STDOUT_FILENO, libc::STDERR_FILENO].into_iter().any(|fd| {
        let mut watched = libc::pollfd { fd, events: libc::POLLOUT, revents: 0 };
        // SAFETY: it accepts any number, and is given one entry.
        unsafe { libc::poll(&mut watched, 1, 0) == 0 }
    })
}

/// Waits until those of `streams` that are pipes have been read empty, for `limit` at most.
pub(crate) fn await_readers(streams: &[RawFd], limit: Duration) {
    let started = Instant::now();
    while streams.iter().any(|&fd| unread_in_pipe(fd) > 0) && started.elapsed() < limit {
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn unread_in_pipe(fd: RawFd) -> libc::c_int {
    let mut unread = 0;
    // SAFETY: both calls accept any number, and the second writes one `int`.
    unsafe {
        if libc::fcntl(fd, libc::F_GETPIPE_SZ) > 0 {
            libc::ioctl(fd, libc::FIONREAD, &mut unread);
        }
    }
    unread
}

/// Writes `gasline: TEXT` to standard error in one piece.
pub(crate) fn say(text: &str) {
    let _ = std::io::stderr().write_all(format!("gasline: {text}\n").as_bytes());
}

#[test]
fn a_slow_reader_is_awaited_and_an_absent_one_is_given_up() {
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    let fd = std::os::fd::AsRawFd::as_raw_fd(&writer);
    writer.write_all(b"why").unwrap();
    await_readers(&[fd], Duration::from_millis(1));
    assert_eq!(unread_in_pipe(fd), 3);
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(50));
        std::io::Read::read(&mut reader, &mut [0; 3])
    });
    await_readers(&[fd], Duration::from_secs(120));
    assert_eq!(unread_in_pipe(fd), 0);
}
