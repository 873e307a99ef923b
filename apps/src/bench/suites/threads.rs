//! Two sending threads against one.

use super::bench::WINDOW;
use super::messages::send_shorts;
use super::transfers::Slots;
use super::{Bench, Case, Meter, Result, Row, Suite};
use crate::bench::results::Kind;

pub const SUITE: Suite = Suite {
    name: "threads",
    title: "Threads",
    about: "The total rate of a stream that one or two threads of rank 0 send, timed in turns. The \
            threads have only the CPUs to which their rank is bound.",
    cases: |_| {
        vec![
            Case::new("am_threads", 0, messages).weight(8),
            Case::new("put_threads", 8, puts).weight(8),
        ]
    },
};

/// Shares `count` operations between new threads, one for each of `states`.
fn share<T: Send>(
    states: &mut [T],
    count: u64,
    send: impl Fn(&mut T, u64) -> Result<()> + Sync,
) -> Result<()> {
    let (threads, send) = (states.len() as u64, &send);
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
    let (mut one, mut two) = (with(1), with(2));
    let rows = meter
        .side_by_side(Kind::Rate, [("put_1_thread", &mut one), ("put_2_threads", &mut two)])?;
    bench.check_remote(meter.bytes(), seed)?;
    // One thread's puts would hide the faults of two, so check a round of theirs alone.
    let seed = bench.fill(WINDOW);
    two((WINDOW / meter.bytes()) as u64)?;
    bench.check_remote(WINDOW, seed)?;
    Ok(rows)
}
