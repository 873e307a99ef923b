//! This process's threads: which are the library's own, and what `/proc` says of the others.

use std::fs::read_to_string;
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use gasline_env::own_variable;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{getpid, gettid};

use crate::launch::inspect::numbered_entries;

/// An event loop with nothing to do still gives a time limit, of more milliseconds than this.
const IDLE_LOOP: i32 = 600_000;

/// Valgrind's threads take turns by writing to a pipe.
static IS_UNDER_VALGRIND: LazyLock<bool> =
    LazyLock::new(|| own_variable("LD_PRELOAD").is_some_and(|names| names.contains("vgpreload")));

static OWN: Mutex<Vec<i32>> = Mutex::new(Vec::new());

/// What [`as_library`] runs its argument with. The C API sets it to hide the library from
/// ThreadSanitizer, which cannot see its locks.
pub static LIBRARY_WRAPPER: OnceLock<fn(&mut dyn FnMut())> = OnceLock::new();

/// Runs library code that no call of the client's has led to: an exit hook, or a thread.
pub fn as_library(body: impl FnOnce()) {
    let mut body = Some(body);
    let mut once = || body.take().into_iter().for_each(|body| body());
    match LIBRARY_WRAPPER.get() {
        Some(wrapper) => wrapper(&mut once),
        None => once(),
    }
}

/// Runs `body` with the calling thread left out of [`client_threads`].
pub fn as_own_thread(body: impl FnOnce()) {
    let own = || OWN.lock().unwrap_or_else(PoisonError::into_inner);
    let thread = gettid().as_raw();
    own().push(thread);
    body();
    own().retain(|other| *other != thread);
}

/// The numbers of the threads that may be running the client's code.
pub fn client_threads() -> Vec<i32> {
    let own = OWN.lock().unwrap_or_else(PoisonError::into_inner);
    numbered_entries("/proc/self/task").filter(|thread| !own.contains(thread)).collect()
}

/// Where a thread is at one moment.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum ThreadState {
    /// It has a processor, or wants one.
    Runnable,
    /// It waits with no time limit for a lock, a condition, a thread or a signal; or it is a
    /// helper's event loop with nothing to do.
    Parked,
    /// It is a helper that waits in the same way with a time limit, as an idle pool's threads do.
    Timed,
    /// It is in any other system call, such as a sleep, a read or a write.
    Blocked,
    /// `/proc` does not say.
    #[default]
    Unknown,
}

/// What a thread has done since it began.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct ThreadRecord {
    /// Where it is now.
    pub state: ThreadState,
    /// Its processor time.
    pub cpu: Duration,
    /// How often it has gone to sleep.
    pub sleeps: u64,
    /// The bytes that it has written to files and pipes.
    pub written: u64,
}

impl ThreadRecord {
    /// That of a thread of this process.
    pub fn of(thread: i32) -> Self {
        let read = |name| read_to_string(format!("/proc/self/task/{thread}/{name}"));
        let [status, io, call] = ["status", "io", "syscall"].map(|it| read(it).unwrap_or_default());
        let blocked = field(&status, "SigBlk:", 16);
        let role = match thread == getpid().as_raw() {
            true => Role::Main,
            false if blocked >> (libc::SIGSEGV - 1) & 1 == 1 => Role::Deaf,
            false if has_children() => Role::Parent,
            false => Role::Helper,
        };
        // A main thread that has called `pthread_exit` stays on the list.
        let has_exited = status.contains("\nState:\tZ");
        // This is how `pthread_getcpuclockid` names a thread's clock.
        let clock = ClockId::from_raw(!thread << 3 | 6);
        Self {
            state: if has_exited { ThreadState::Parked } else { classify(&call, role) },
            cpu: clock_gettime(clock).map(Duration::from).unwrap_or_default(),
            sleeps: field(&status, "voluntary_ctxt_switches:", 10),
            written: if *IS_UNDER_VALGRIND { 0 } else { field(&io, "wchar:", 10) },
        }
    }
}

fn has_children() -> bool {
    let only_look = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    waitid(Id::All, only_look).is_ok()
}

fn field(text: &str, name: &str, radix: u32) -> u64 {
    let value = text.lines().find_map(|line| line.strip_prefix(name));
    value.and_then(|value| u64::from_str_radix(value.trim(), radix).ok()).unwrap_or(0)
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Main,
    Helper,
    /// A helper of a process that has children, for whose output it may be waiting.
    Parent,
    /// A helper that blocks every signal, as those of libraries and sanitizers do.
    Deaf,
}

/// Reads `/proc/TID/syscall`, which has the number and the arguments of a call that blocks.
fn classify(text: &str, role: Role) -> ThreadState {
    use ThreadState::{Blocked, Parked, Runnable, Timed, Unknown};
    let mut words = text.split_whitespace();
    let number = match words.next() {
        Some("running") => return Runnable,
        Some(word) => word.parse().unwrap_or(-1),
        None => return Unknown,
    };
    let arguments: Vec<u64> =
        words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let has_pointer = |index| argument(index) != 0;
    let has_millis = |index| (0..=IDLE_LOOP).contains(&(argument(index) as i32));
    let sleep = if role == Role::Deaf { Timed } else { Blocked };
    let wait = |has_limit: bool| match role {
        _ if !has_limit => Parked,
        Role::Main => Blocked,
        _ => Timed,
    };
    // A wait for no descriptors is a sleep, and a main thread that waits for some needs its input.
    let events = |descriptors: u64, has_limit: bool| match role {
        _ if descriptors == 0 && has_limit => sleep,
        Role::Main | Role::Parent => Blocked,
        _ => wait(has_limit),
    };
    match number {
        libc::SYS_futex => wait(has_pointer(3)),
        libc::SYS_rt_sigtimedwait => wait(has_pointer(2)),
        libc::SYS_rt_sigsuspend => Parked,
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep => sleep,
        libc::SYS_ppoll => events(argument(1), has_pointer(2)),
        libc::SYS_pselect6 => events(argument(0), has_pointer(4)),
        libc::SYS_epoll_pwait => events(1, has_millis(3)),
        libc::SYS_epoll_pwait2 => events(1, has_pointer(3)),
        libc::SYS_accept | libc::SYS_accept4 => events(1, false),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_pause => Parked,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => events(argument(1), has_millis(2)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => events(argument(0), has_pointer(4)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => events(1, has_millis(3)),
        _ => Blocked,
    }
}

#[test]
fn a_blocked_thread_is_told_by_its_system_call() {
    use ThreadState::{Blocked, Parked, Timed};
    let roles = [Role::Main, Role::Helper, Role::Deaf];
    for (number, arguments, expected) in [
        (libc::SYS_futex, "0x10 0x189 0x0 0x0", [Parked; 3]),
        (libc::SYS_futex, "0x10 0x189 0x0 0x20", [Blocked, Timed, Timed]),
        (libc::SYS_clock_nanosleep, "0x0 0x0 0x20 0x0", [Blocked, Blocked, Timed]),
        (libc::SYS_pselect6, "0x0 0x0 0x0 0x0 0x20", [Blocked, Blocked, Timed]),
        (libc::SYS_ppoll, "0x10 0x2 0x0", [Blocked, Parked, Parked]),
        (libc::SYS_epoll_pwait, "0x3 0x10 0x8 0x64", [Blocked, Timed, Timed]),
        (libc::SYS_epoll_pwait, "0x3 0x10 0x8 0x200b20", [Blocked, Parked, Parked]),
        (libc::SYS_epoll_pwait, "0x3 0x10 0x8 0xffffffff", [Blocked, Parked, Parked]),
        (libc::SYS_write, "0x1 0x10 0x8", [Blocked; 3]),
        (-1, "0x10 0x20", [Blocked; 3]),
    ] {
        let text = format!("{number} {arguments}\n");
        assert_eq!(roles.map(|role| classify(&text, role)), expected, "{text}");
    }
}
