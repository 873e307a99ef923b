//! Ranks that use the runtime, and end in every way there is.

use std::ffi::CString;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gasline::raw::{Config, Handler, HandlerFn, Message, Mode, Runtime};
use nix::libc;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

const ECHO: u8 = 200;
const COUNT: u8 = 201;
const EXIT: u8 = 202;
pub const QUIT: u8 = 203;

static REPLIES: AtomicU32 = AtomicU32::new(0);

fn current() -> &'static Runtime {
    Runtime::current().unwrap()
}

pub fn send(rank: u32, handler: u8, args: &[u32]) {
    current().request(rank, Message { handler, args, payload: None }, Mode::Wait).unwrap();
}

/// Sends a request, and waits for its reply.
pub fn ask(rank: u32) {
    let before = REPLIES.load(SeqCst);
    send(rank, ECHO, &[]);
    current().wait_until(|| REPLIES.load(SeqCst) > before).unwrap();
}

pub fn barrier() {
    current().barrier_blocking(current().world()).unwrap();
}

pub fn start() -> &'static Runtime {
    let runtime = Runtime::init(&Config::default()).unwrap();
    let handlers: [(u8, HandlerFn); 4] = [
        (ECHO, |_, token, _, _, _| {
            let reply = Message { handler: COUNT, args: &[], payload: Some(&[7; 900]) };
            current().reply(token, reply, Mode::Wait).unwrap();
        }),
        (COUNT, |_, _, _, _, _| _ = REPLIES.fetch_add(1, SeqCst)),
        (EXIT, |_, _, args, _, _| current().exit(args[0] as i32)),
        (QUIT, |_, _, _, _, _| c_exit(0)),
    ];
    for (index, run) in handlers {
        // SAFETY: none of them uses its context or payload.
        unsafe { runtime.register(index, Handler { run, context: std::ptr::null() }) }.unwrap();
    }
    barrier();
    runtime
}

fn idle() -> ! {
    loop {
        std::thread::sleep(Duration::from_secs(1));
    }
}

pub fn c_exit(status: i32) -> ! {
    // SAFETY: this is what returning from a C `main` does.
    unsafe { libc::exit(status) }
}

/// Leaves text unflushed in C's standard output, in a C file, and in Rust's standard output.
fn buffer_text(rank: u32) {
    let name = CString::new(format!("file{rank}")).unwrap();
    // SAFETY: the strings end in zeros, and the formats take no arguments.
    unsafe {
        libc::printf(c"[from C]".as_ptr());
        libc::fprintf(libc::fopen(name.as_ptr(), c"w".as_ptr()), c"[in a file]".as_ptr());
    }
    print!("[from Rust]");
}

/// Blocks for ever with a C stream locked.
fn read_for_ever() -> ! {
    let (reader, _writer) = std::io::pipe().unwrap();
    // SAFETY: the descriptor stays open, as the call never returns.
    unsafe { libc::fgetc(libc::fdopen(std::os::fd::AsRawFd::as_raw_fd(&reader), c"r".as_ptr())) };
    unreachable!("nothing is written to the pipe")
}

/// Rank 1 ends the job in the way `how`, while the other ranks do `meanwhile`.
pub fn end(how: &str, status: i32, meanwhile: &str) {
    let runtime = start();
    buffer_text(runtime.rank());
    barrier();
    if runtime.rank() != 1 {
        match meanwhile {
            "wait" => barrier(),
            "compute" => idle(),
            "poll" => runtime.wait_until(|| false).unwrap(),
            "read" => read_for_ever(),
            _ => assert_eq!(meanwhile, "too"),
        }
    }
    match how {
        "exit" => runtime.exit(status),
        "quiet" => {
            gasline_boot::launch::make_exit_quiet();
            runtime.exit(status)
        }
        "return" => c_exit(status),
        "fatal" => runtime.fatal("out of cheese"),
        "handler" => {
            send(runtime.rank(), EXIT, &[status as u32]);
            runtime.wait_until(|| false).unwrap();
        }
        "threads" => {
            for _ in 0..3 {
                std::thread::spawn(move || runtime.exit(status));
            }
            std::process::exit(status)
        }
        "c-threads" => {
            for _ in 0..3 {
                std::thread::spawn(move || c_exit(status));
            }
            c_exit(status)
        }
        // SAFETY: it ends the process.
        "abrupt" => unsafe { libc::_exit(status) },
        "signal" => {
            nix::sys::signal::raise(nix::sys::signal::Signal::try_from(status).unwrap()).unwrap()
        }
        _ => {}
    }
    unreachable!("{how} did not end the process")
}

/// Rank 0 leaves straight after a last barrier. The others still need it, and then print.
pub fn straggle() {
    let runtime = start();
    if runtime.rank() > 0 {
        ask(0);
        println!("answered");
    }
    c_exit(0)
}

/// Every rank ends with replies in flight; or, if `finish`, after all of them have come.
pub fn hurry(seed: u32, finish: bool) {
    let runtime = start();
    let count = seed.wrapping_mul(2654435761).rotate_right(runtime.rank() + 8) % 400;
    (0..count).for_each(|i| send((i + seed) % runtime.size(), ECHO, &[i]));
    if finish {
        runtime.finish().unwrap();
        assert_eq!(REPLIES.load(SeqCst), count);
        return;
    }
    barrier();
    if seed % 4 < 2 { c_exit(0) } else { runtime.exit(0) }
}

/// After finishing, rank 0 fails while the others carry on for longer than a job takes to end.
pub fn outlive() {
    let runtime = start();
    runtime.finish().unwrap();
    if runtime.rank() == 0 {
        c_exit(6);
    }
    std::thread::sleep(Duration::from_secs(1));
    println!("still here");
}

/// Children end in each way, and the job carries on.
pub fn children() {
    let runtime = start();
    for how in 0..3 {
        // SAFETY: the child only exits.
        match unsafe { fork() }.unwrap() {
            ForkResult::Child if how == 0 => c_exit(5),
            ForkResult::Child if how == 1 => runtime.exit(5),
            ForkResult::Child => {
                // SAFETY: the command is a C string.
                c_exit(libc::WEXITSTATUS(unsafe { libc::system(c"exit 5".as_ptr()) }))
            }
            ForkResult::Parent { child } => {
                assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 5)))
            }
        }
        barrier();
    }
    println!("unharmed");
    runtime.finish().unwrap();
}

/// Prints how many threads the rank has, and which signals it has begun to catch.
pub fn footprint() {
    let status = |name: &str| {
        let text = std::fs::read_to_string("/proc/self/status").unwrap();
        let value = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        u64::from_str_radix(value.trim(), 16).unwrap()
    };
    let before = status("SigCgt:");
    let runtime = start();
    // The C library takes signals 32 and 33 for itself with the first thread.
    let caught = status("SigCgt:") & !before & !(3 << 31);
    println!("threads {}, caught {caught}", status("Threads:"));
    runtime.finish().unwrap();
}

/// Exchanges messages until something ends the job.
pub fn churn() {
    let runtime = start();
    runtime.attach(1 << 20).unwrap();
    println!("up");
    for round in 1.. {
        send((runtime.rank() + round) % runtime.size(), ECHO, &[]);
        runtime.wait_until(|| REPLIES.load(SeqCst) == round).unwrap();
        barrier();
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The last rank never reaches a barrier.
pub fn hang() {
    let runtime = start();
    println!("up");
    if runtime.rank() + 1 == runtime.size() { idle() } else { barrier() }
}

/// Attaches `size`, or the most that is allowed, and exchanges with up to 16 ranks.
pub fn attach(size: &str) {
    let runtime = start();
    let len = gasline_boot::parse_size(size).map_or(runtime.max_segment_size(), |len| len as usize);
    runtime.attach(len).unwrap_or_else(|error| runtime.fatal(&error.to_string()));
    let (rank, size) = (runtime.rank(), runtime.size());
    let peers = size.min(16);
    (0..peers).for_each(|peer| send((rank + peer * size / peers) % size, ECHO, &[]));
    runtime.finish().unwrap();
    assert_eq!(REPLIES.load(SeqCst), peers);
    println!("attached {} MiB", len >> 20);
}
