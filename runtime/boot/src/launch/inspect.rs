//! What `/proc` says of other processes.

use std::fs::read_to_string;

use nix::sys::signal::Signal;
use nix::unistd::Pid;

pub fn numbered_entries(directory: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The contents of the file `name` for each thread of a process.
fn thread_files(pid: Pid, name: &str) -> impl Iterator<Item = String> {
    let threads = numbered_entries(&format!("/proc/{pid}/task"));
    threads
        .filter_map(move |thread| read_to_string(format!("/proc/{pid}/task/{thread}/{name}")).ok())
}

pub fn children(parent: Pid) -> Vec<Pid> {
    let parse = |word: &str| word.parse().ok().map(Pid::from_raw);
    // Some kernels are built without these lists.
    if std::path::Path::new("/proc/thread-self/children").exists() {
        let lists: String = thread_files(parent, "children").collect();
        return lists.split_whitespace().filter_map(parse).collect();
    }
    let parent_of = |pid: Pid| {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        parse(String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(1)?)
    };
    numbered_entries("/proc")
        .map(Pid::from_raw)
        .filter(|&pid| parent_of(pid) == Some(parent))
        .collect()
}

/// A process and its descendants. The children of each are listed only after it has been
/// yielded, so a caller that stops them in turn misses none.
pub fn family(root: Pid) -> impl Iterator<Item = Pid> {
    let (mut waiting, mut last) = (vec![root], None);
    std::iter::from_fn(move || {
        waiting.extend(last.map(children).unwrap_or_default());
        last = waiting.pop();
        last
    })
}

/// Whether a process, or a descendant with the same standard input, is blocked in reading it.
/// The later commands of a pipeline have another.
pub fn is_reading_input(root: Pid) -> bool {
    let call = format!("{} 0x0 ", libc::SYS_read);
    let input = |pid| std::fs::read_link(format!("/proc/{pid}/fd/0")).ok();
    let own = input(root);
    let mut sharers = family(root).filter(|&pid| input(pid) == own);
    sharers.any(|pid| thread_files(pid, "syscall").any(|text| text.starts_with(&call)))
}

/// How many threads of this host want a CPU at this moment.
pub fn runnable_threads() -> usize {
    let text = read_to_string("/proc/loadavg").unwrap_or_default();
    text.split([' ', '/']).nth(3).and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// What a process does with signals.
pub struct SignalState(String);

impl SignalState {
    pub fn of(pid: Pid) -> Self {
        let status = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        Self(String::from_utf8_lossy(&status).into())
    }

    fn has(&self, set: &str, signal: Signal) -> bool {
        let bits = self.0.lines().find_map(|line| line.strip_prefix(set));
        let bits = bits.and_then(|bits| u64::from_str_radix(bits.trim(), 16).ok());
        bits.is_some_and(|bits| bits >> (signal as u32 - 1) & 1 == 1)
    }

    /// Whether it has a handler, or blocks the signal in order to read it with `sigwait` or
    /// `signalfd`. The C library blocks every signal for a moment while it starts a thread.
    pub fn catches(&self, signal: Signal) -> bool {
        let blocks = |signal| self.has("SigBlk:", signal);
        self.has("SigCgt:", signal)
            || blocks(signal) && !blocks(Signal::SIGSEGV) && !self.ignores(signal)
    }

    pub fn ignores(&self, signal: Signal) -> bool {
        self.has("SigIgn:", signal)
    }

    pub fn is_pending(&self, signal: Signal) -> bool {
        self.has("ShdPnd:", signal)
    }
}
