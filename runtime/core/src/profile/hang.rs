//! The program's lines in a hang report.
//!
//! A rank that is recording knows them. Any other must have paid nothing for them, so it asks its
//! waiting threads for their stacks.

use std::cell::Cell;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::ledger::ALL;
use super::place::{Function, functions_at, is_own_source};
use crate::policy::tuning::LONGEST_NAP;
use crate::sync::lock;

/// The library's own frames are fewer than this.
const MOST_FRAMES: usize = 48;

/// Counts the reports.
static ASKED: AtomicU32 = AtomicU32::new(0);
static STACKS: Mutex<Vec<Vec<usize>>> = Mutex::new(Vec::new());

/// For a thread that has long been waiting: gives its stack, if that is wanted.
#[inline]
pub fn answer() {
    thread_local!(static ANSWERED: Cell<u32> = const { Cell::new(0) });
    let asked = ASKED.load(Relaxed);
    if asked != 0 && ANSWERED.replace(asked) != asked {
        give_stack();
    }
}

#[cold]
#[inline(never)]
fn give_stack() {
    let mut stack = Vec::new();
    backtrace::trace(|frame| {
        stack.push(frame.ip() as usize);
        stack.len() < MOST_FRAMES
    });
    lock(&STACKS).push(stack);
}

/// A line for each call or handler that a thread is in.
pub fn calls_under_way() -> Vec<String> {
    let mut lines = if super::is_recording() {
        let before = Vec::from_iter(lock(&ALL).iter().map(|ledger| (*ledger, ledger.polls.get())));
        std::thread::sleep(Duration::from_nanos(LONGEST_NAP.get()));
        // A thread that waits by polling may be between two polls.
        let sites = before.iter().filter_map(|(ledger, polls)| {
            ledger.current().or(ledger.last_poll().filter(|_| ledger.polls.get() != *polls))
        });
        sites
            .filter(|site| !site.is_internal)
            .map(|site| format!("in {} at {}", site.name, site.place()))
            .collect()
    } else {
        lock(&STACKS).clear();
        ASKED.fetch_add(1, Relaxed);
        answer();
        std::thread::sleep(Duration::from_nanos(3 * LONGEST_NAP.get()));
        let stacks = std::mem::take(&mut *lock(&STACKS));
        Vec::from_iter(stacks.iter().filter_map(|stack| describe(stack)))
    };
    lines.sort_unstable();
    lines.dedup();
    lines
}

/// The innermost call that the program has made.
fn describe(stack: &[usize]) -> Option<String> {
    let functions = stack.iter().flat_map(|address| functions_at(*address));
    let mut functions =
        functions.skip_while(|function| !function.name.contains("give_stack")).peekable();
    let own_file = functions.peek()?.file.clone();
    let mut call = None;
    for function in functions {
        if function.is_c_api() {
            call = Some(function.name);
        } else if function.name.starts_with("start_thread") {
            break;
        } else if !is_library(&function, own_file.as_deref()) {
            let call = call.map_or("a call".into(), |name: String| {
                name.replace("gaslinei_wait_step", "GASNET_BLOCKUNTIL").replace("pshmem_", "shmem_")
            });
            return Some(format!("in {call} at {}", function.named().place));
        }
    }
    None
}

/// Whether it is Gasline's or Rust's. An inlined function may have a file but no full name.
fn is_library(function: &Function, own_file: Option<&Path>) -> bool {
    const CRATES: [&str; 8] = [
        "gasline",
        "gasline_core",
        "gasline_ffi",
        "gasline_boot",
        "gasline_pshm",
        "std",
        "core",
        "alloc",
    ];
    let path = function.name.trim_start_matches(['<', '&']);
    let is_in_source = |file: &Path| {
        file.starts_with("/rustc") || own_file.is_some_and(|own| is_own_source(file, own))
    };
    path.split_once("::").is_some_and(|(first, _)| CRATES.contains(&first))
        || path.contains(" as core::")
        || path.starts_with("__rust")
        || function.file.as_deref().is_some_and(is_in_source)
}
