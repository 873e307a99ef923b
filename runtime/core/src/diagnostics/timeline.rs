//! One rank's part of the timeline, in the JSON trace format that Perfetto opens.

use std::fmt::{self, Display, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use gasline_boot::Job;

use super::Entry;
use crate::sync::lock;

/// A rank's entries go to the launcher in pieces of about this size.
const PIECE: usize = 256 << 10;

/// The most entries of one rank. Viewers cannot open many more.
const MAX_ENTRIES: u32 = 500_000;

/// Times count from a recent multiple of this many seconds, on which hosts agree as well as their
/// clocks do. From 1970 they would be too long for a viewer's floating point.
const ERA: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub(super) enum Shape {
    Instant,
    /// A stretch of one thread's time.
    Scope,
    /// A stretch that may overlap others.
    Flight,
}

pub(super) struct Timeline {
    job: &'static Job,
    /// One moment on both clocks.
    origin: (Instant, Duration),
    pending: Mutex<Pending>,
}

#[derive(Default)]
struct Pending {
    text: String,
    entries: u32,
}

/// A JSON string.
struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|c| match c {
            '"' | '\\' | ..' ' => write!(f, "\\u{:04x}", c as u32),
            _ => f.write_char(c),
        })?;
        f.write_char('"')
    }
}

struct Micros(Duration);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0.as_micros(), self.0.subsec_nanos() % 1000)
    }
}

fn label(rank: u32, thread: i32, what: &str, name: &str) -> String {
    let name = Quoted(name);
    format!(r#"{{"ph":"M","pid":{rank},"tid":{thread},"name":"{what}","args":{{"name":{name}}}}},"#)
        + "\n"
}

impl Timeline {
    pub fn new(job: &'static Job) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let origin = (Instant::now(), Duration::new(now.as_secs() % ERA, now.subsec_nanos()));
        let name = format!("rank {} on {}", job.rank(), job.host_name());
        let text = label(Self::process(job), 0, "process_name", &name);
        Self { job, origin, pending: Mutex::new(Pending { text, entries: 0 }) }
    }

    /// Viewers take process 0 for the kernel's idle task.
    fn process(job: &Job) -> u32 {
        job.rank() + 1
    }

    pub fn add(&self, entry: &Entry) {
        thread_local!(static THREAD: std::cell::Cell<i32> = const { std::cell::Cell::new(0) });
        let took = entry.began.elapsed();
        let pid = Self::process(self.job);
        let mut pending = lock(&self.pending);
        if pending.entries == MAX_ENTRIES {
            return;
        }
        pending.entries += 1;
        let Pending { text, entries } = &mut *pending;
        if THREAD.get() == 0 {
            THREAD.set(nix::unistd::gettid().as_raw());
            let name = std::thread::current().name().unwrap_or("client").to_owned();
            text.push_str(&label(pid, THREAD.get(), "thread_name", &name));
        }
        let began = self.origin.1 + (entry.began - self.origin.0);
        let mut event = |phase: fmt::Arguments<'_>, time| {
            let tid = THREAD.get();
            let name = Quoted(entry.title());
            let time = Micros(time);
            let _ = write!(
                text,
                r#"{{{phase},"pid":{pid},"tid":{tid},"ts":{time},"name":{name},"args":{{"#
            );
            for (index, (name, value)) in entry.details().enumerate() {
                let _ = write!(
                    text,
                    "{}{}:{}",
                    if index > 0 { "," } else { "" },
                    Quoted(name),
                    Quoted(value)
                );
            }
            text.push_str("}},\n");
        };
        match entry.shape {
            Shape::Instant => event(format_args!(r#""ph":"i""#), began),
            Shape::Scope => event(format_args!(r#""ph":"X","dur":{}"#, Micros(took)), began),
            Shape::Flight => {
                for (phase, time) in [('b', began), ('e', began + took)] {
                    event(
                        format_args!(
                            r#""ph":"{phase}","cat":"flight","id2":{{"local":"{entries:#x}"}}"#
                        ),
                        time,
                    );
                }
            }
        }
        if pending.entries == MAX_ENTRIES {
            self.job.warn(&format!("the trace holds only a rank's first {MAX_ENTRIES} entries"));
        }
        if pending.text.len() >= PIECE {
            self.send(&mut pending);
        }
    }

    pub fn flush(&self) {
        // An exit from a signal handler may find that this very thread has the lock.
        let patience = std::iter::repeat_n(Duration::from_millis(1), 100);
        let attempt = |nap| {
            crate::sync::try_lock(&self.pending).or_else(|| {
                std::thread::sleep(nap);
                None
            })
        };
        if let Some(mut pending) = patience.into_iter().find_map(attempt) {
            self.send(&mut pending);
        }
    }

    fn send(&self, pending: &mut Pending) {
        if !pending.text.is_empty() {
            self.job.trace(pending.text.as_bytes());
            pending.text.clear();
        }
    }
}
