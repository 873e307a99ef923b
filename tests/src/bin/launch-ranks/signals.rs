//! Ranks that catch signals, as a program that saves its state does.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use nix::sys::signal::Signal::{SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::signal::{SigHandler, signal};

use crate::end::{barrier, start};

static CAUGHT: [AtomicU32; 32] = [const { AtomicU32::new(0) }; 32];

extern "C" fn count(signal: i32) {
    CAUGHT[signal as usize].fetch_add(1, SeqCst);
}

/// The first `catchers` ranks print each signal that they get. They save when the file `save`
/// appears, rank 0 at once and the others a second later.
pub fn catch(catchers: u32) {
    let runtime = start();
    let signals = [SIGINT, SIGTERM, SIGUSR1, SIGUSR2];
    for caught in signals.into_iter().filter(|_| runtime.rank() < catchers) {
        // SAFETY: the handler only adds to an atomic.
        unsafe { signal(caught, SigHandler::Handler(count)) }.unwrap();
    }
    barrier();
    println!("up");
    let pause = || {
        std::thread::sleep(Duration::from_millis(10));
        for caught in signals {
            (0..CAUGHT[caught as usize].swap(0, SeqCst)).for_each(|_| println!("caught {caught}"));
        }
    };
    while !std::path::Path::new("save").exists() {
        pause();
    }
    if catchers == runtime.size() {
        barrier();
    }
    (0..100 * runtime.rank().min(1)).for_each(|_| pause());
    println!("saved");
    runtime.exit(0)
}
