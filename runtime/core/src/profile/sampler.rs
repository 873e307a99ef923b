//! The thread that times a rank's calls by looking at them, and reports its figures.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use gasline_boot::Job;
use gasline_report::profile::{self as report, Size, Snapshot};

use super::ledger::{ALL, Ledger};
use super::{Kind, Site};
use crate::sync::lock;

/// The time between samples grows with the run, between these. Each takes a few microseconds.
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);
const LONGEST_PERIOD: Duration = Duration::from_millis(10);

/// Polls that are closer than this are a wait, so the time between them is not computing.
const POLLS_APART: Duration = Duration::from_nanos(250);

/// A rank that is killed loses the figures since its last report, which is this share of its run.
const REPORTS_PER_RUN: u32 = 8;
/// Reports are at least this far apart, and further in a large job, since one process takes them all.
const REPORT_GAP: Duration = Duration::from_millis(100);
const REPORT_GAP_PER_RANK: Duration = Duration::from_millis(2);

/// How long an ending rank waits for its last report, which may have to read debugging information.
const PATIENCE: Duration = Duration::from_secs(10);

static IS_RUNNING: AtomicBool = AtomicBool::new(false);
static IS_ENDING: AtomicBool = AtomicBool::new(false);

pub struct Sampler {
    job: &'static Job,
    conduit: &'static str,
    started: Instant,
    computing: Duration,
    /// Each ledger's count at the last sample.
    polls: Vec<u64>,
}

impl Sampler {
    /// The caller then has a thread [`run`](Self::run) it.
    pub fn new(job: &'static Job, conduit: &'static str) -> Self {
        IS_RUNNING.store(true, SeqCst);
        Self { job, conduit, started: Instant::now(), computing: Duration::ZERO, polls: Vec::new() }
    }

    pub fn run(mut self) {
        let gap = REPORT_GAP.max(REPORT_GAP_PER_RANK * self.job.size());
        let mut next_report = gap;
        let mut last = Duration::ZERO;
        while !IS_ENDING.load(SeqCst) {
            std::thread::sleep((last / 1000).clamp(SHORTEST_PERIOD, LONGEST_PERIOD));
            let now = self.started.elapsed();
            self.sample(now - std::mem::replace(&mut last, now));
            if now >= next_report {
                self.job.profile(&self.snapshot(false));
                next_report = now + gap.max(now / REPORTS_PER_RUN);
            }
        }
        self.job.profile(&self.snapshot(true));
    }

    /// Charges `time` to what each thread is doing now.
    fn sample(&mut self, time: Duration) {
        let ledgers = lock(&ALL);
        self.polls.resize(ledgers.len(), 0);
        for (ledger, before) in ledgers.iter().zip(&mut self.polls) {
            let polls = ledger.polls.get();
            let is_polling = u128::from(polls - std::mem::replace(before, polls))
                * POLLS_APART.as_nanos()
                > time.as_nanos();
            let is_programs = ledger.is_programs.load(Relaxed);
            match ledger.current().or_else(|| ledger.last_poll().filter(|_| is_polling)) {
                Some(site) if site.is_internal && !is_programs => {}
                Some(site) => site.sampled.add(time.as_nanos() as u64),
                None if is_programs => self.computing += time,
                None => {}
            }
        }
    }

    fn snapshot(&self, is_complete: bool) -> Snapshot {
        let mut rank = report::Rank {
            host: self.job.host_name().into(),
            is_complete,
            seconds: self.started.elapsed().as_secs_f64(),
            computing: self.computing.as_secs_f64(),
            ..report::Rank::default()
        };
        let ledgers: Vec<&Ledger> = lock(&ALL).clone();
        let sites = ledgers.iter().flat_map(|ledger| lock(&ledger.sites).clone());
        let mut listed = Vec::new();
        for own in sites {
            let site = figures(own);
            let part =
                if site.kind.is_handling() { &mut rank.handling } else { &mut rank.communicating };
            *part += site.seconds - site.waiting;
            rank.waiting += site.waiting;
            listed.extend((!own.is_internal).then_some(site));
        }
        let row = |count: fn(&super::ledger::Traffic) -> u64| {
            let column = |at: usize| {
                ledgers.iter().map(|it| count(&it.traffic[at])).fold(0, u64::wrapping_add)
            };
            Vec::from_iter((0..ledgers[0].traffic.len()).map(column))
        };
        let words =
            Vec::from_iter(std::env::args_os().map(|word| word.to_string_lossy().into_owned()));
        Snapshot {
            program: words.join(" "),
            conduit: self.conduit.into(),
            rank,
            sites: listed,
            bytes: row(|traffic| traffic.bytes.get()),
            operations: row(|traffic| traffic.operations.get()),
        }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        IS_RUNNING.store(false, SeqCst);
    }
}

fn figures(site: &Site) -> report::Site {
    let sampled = site.sampled.get();
    let unsampled =
        if sampled == 0 { site.first.get().min(SHORTEST_PERIOD.as_nanos() as u64) } else { 0 };
    let nanos = sampled.max(unsampled);
    let waiting = match site.kind {
        Kind::Wait | Kind::Poll => nanos,
        Kind::Collective => site.idle.get().min(nanos),
        _ => 0,
    };
    let size = |(calls, index): (&super::ledger::Count, u32)| Size {
        up_to: (1 << index) >> 1,
        calls: calls.get(),
    };
    report::Site {
        place: site.place().into(),
        function: site.named().function.clone(),
        call: site.name.clone(),
        kind: site.kind,
        calls: site.calls.get(),
        bytes: site.bytes.get(),
        seconds: nanos as f64 / 1e9,
        waiting: waiting as f64 / 1e9,
        sizes: site.sizes.iter().zip(0..).map(size).filter(|size| size.calls > 0).collect(),
        ..report::Site::default()
    }
}

/// Has the rank's last figures reported, if there is a profile. The sampler does that, since the
/// caller may be in a signal handler or on a small stack.
pub fn finish() {
    if !IS_ENDING.swap(true, SeqCst) {
        let started = Instant::now();
        while IS_RUNNING.load(SeqCst) && started.elapsed() < PATIENCE {
            std::thread::sleep(SHORTEST_PERIOD / 4);
        }
    }
}
