//! Two sending threads against one.

use std::sync::{Barrier, OnceLock};

use gasline::Progress;
use gasline::raw::{Message, Mode, Runtime};
use gasline_conduit::Queues;
use gasline_core::extension::{Extension, StandIn};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::bench::WINDOW;
use super::messages::send_shorts;
use super::transfers::Slots;
use super::{Bench, Case, Meter, Result, Row, Suite, expect};
use crate::bench::results::Kind;

pub const SUITE: Suite = Suite {
    name: "threads",
    title: "Threads",
    about: "The total rate of a stream that one or two threads of rank 0 send, timed in turns. The \
            threads have only the CPUs to which their rank is bound, except in the inject rows: \
            there each has a CPU of the job and a channel, on a conduit that discards.",
    cases: |_| {
        vec![
            Case::new("am_threads", 0, messages).weight(8),
            Case::new("put_threads", 8, puts).weight(8),
            Case::new("inject_threads", 0, injection).weight(8),
        ]
    },
};

/// Shares `count` operations between new threads, one for each of `states`.
fn share<T: Send>(
    states: &mut [T],
    count: u64,
    send: impl Fn(&mut T, u64) -> Result<()> + Sync,
) -> Result<()> {
    let threads = states.len() as u64;
    let send = &send;
    std::thread::scope(|scope| {
        let spawn = |(state, index)| {
            std::thread::Builder::new()
                .spawn_scoped(scope, move || send(state, (count + index) / threads))
        };
        let running =
            states.iter_mut().zip(0u64..).map(spawn).collect::<std::io::Result<Vec<_>>>()?;
        running.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a thread panicked")?)
    })
}

fn messages(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let with = |threads| {
        move |count| {
            share(&mut vec![(); threads], count, |(), count| send_shorts(bench, count))?;
            bench.await_count(count)
        }
    };
    meter.side_by_side(Kind::Rate, [("am_1_thread", &mut with(1)), ("am_2_threads", &mut with(2))])
}

fn puts(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let seed = bench.fill(WINDOW);
    let with = |threads| {
        let mut slots: Vec<_> =
            (0..threads).map(|at| Slots::new(meter.bytes(), (at, threads))).collect();
        move |count| share(&mut slots, count, |slots, count| slots.put(bench, count))
    };
    let mut one = with(1);
    let mut two = with(2);
    let rows = meter
        .side_by_side(Kind::Rate, [("put_1_thread", &mut one), ("put_2_threads", &mut two)])?;
    bench.check_remote(meter.bytes(), seed)?;
    // One thread's puts would hide the faults of two, so check a round of theirs alone.
    let seed = bench.fill(WINDOW);
    two((WINDOW / meter.bytes()) as u64)?;
    bench.check_remote(WINDOW, seed)?;
    Ok(rows)
}

/// Binds the calling thread.
pub fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}

/// Rank 0 of a job of two, whose two channels discard what they are given.
fn discarding_runtime(real: &'static Runtime) -> gasline::Result<&'static Runtime> {
    static MADE: OnceLock<gasline::Result<&'static Runtime>> = OnceLock::new();
    let job = StandIn { hosts: &["here", "there"], ranks: 1, progress: Progress::Handlers };
    let open = |_| Ok((0..2).map(|_| Box::new(Queues::discarding()) as _).collect());
    MADE.get_or_init(|| Ok(job.start(real, open)?[0])).clone()
}

/// The send path alone, which shows whether channels share anything that a network would hide.
fn injection(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let runtime = discarding_runtime(bench.runtime)?;
    let cpus = bench.runtime.job_cpus();
    let requests = || {
        let counters = runtime.counters().into_iter().flat_map(|(_, counters)| counters);
        counters.filter(|(name, _)| *name == "requests").map(|(_, count)| count).sum::<u64>()
    };
    let inject = |cpu: usize, pinned: &Barrier, count| {
        // Neither starts until both have moved, or one could wait for the other's time slice.
        let moved = pin(cpu);
        pinned.wait();
        let message = Message { handler: 0, args: &[], payload: None };
        moved.and_then(|()| {
            Ok((0..count).try_for_each(|_| runtime.request(1, message, Mode::Wait))?)
        })
    };
    let before = requests();
    let sent = &std::cell::Cell::new(0);
    let with = |threads| {
        let mut cpus: Vec<usize> = cpus.iter().copied().cycle().take(threads).collect();
        let pinned = Barrier::new(threads);
        move |count| {
            share(&mut cpus, count, |cpu, count| inject(*cpu, &pinned, count))
                .map(|()| sent.set(sent.get() + count))
        }
    };
    let ways = [("inject_1_thread", &mut with(1) as _), ("inject_2_threads", &mut with(2) as _)];
    let rows = meter.side_by_side(Kind::Rate, ways)?;
    expect(
        requests() - before == sent.get(),
        "the channels counted other requests than were sent",
    )?;
    Ok(rows)
}
