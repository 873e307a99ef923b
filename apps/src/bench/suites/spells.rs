//! Messages between spells of computing or waiting, which a tight loop never has.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use gasline::raw::{Message, Mode};

use super::bench::Index;
use super::busy::compute;
use super::messages::round_trips;
use super::{Bench, Case, Meter, Result, Row, Suite};
use crate::bench::meter::Samples;
use crate::bench::rank::leaders;
use crate::bench::results::Kind;

const SPELL: Duration = Duration::from_millis(3);
const BURST: u32 = 4;

pub const SUITE: Suite = Suite {
    name: "spells",
    title: "Between spells",
    about: "Each sample follows a spell of 3 ms in which one rank computes and another waits. These \
            show what sleeping and packing cost a program that does not communicate all the time.",
    cases: |_| {
        let cases = [
            Case::new("late_am", 0, late_message),
            Case::new("late_put", 8, late_put),
            Case::new("burst_then_compute", 0, burst_then_compute),
            Case::new("am_after_polling", 0, message_after_polling),
        ];
        cases.map(|case| case.collective().weight(3)).into()
    },
};

/// Runs `lead` on rank 0, which takes one sample, and `follow` on its peer, until the time is up.
fn in_rounds(
    bench: &Bench,
    meter: &Meter<'_>,
    lead: impl Fn(&mut Samples, u64) -> Result<()>,
    follow: impl Fn(u64) -> Result<()>,
) -> Result<Vec<Row>> {
    let (rank, mut samples) = (bench.runtime.rank(), Samples::new(1));
    for round in 1.. {
        bench.world.barrier()?;
        match rank {
            0 => lead(&mut samples, round)?,
            _ if rank == bench.peer => follow(round)?,
            _ => {}
        }
        if leaders(bench.runtime, [meter.is_over().into()])? == [1] {
            break;
        }
    }
    Ok(Vec::from_iter((rank == 0).then(|| meter.row(meter.name(), Kind::Latency, samples))))
}

fn late_message(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let lead = |samples: &mut Samples, _| {
        compute(SPELL);
        samples.take(&mut |count| round_trips(bench, count)).map(drop)
    };
    in_rounds(bench, meter, lead, |_| Ok(()))
}

/// Rank 0 puts a flag, for which its peer is waiting in order to put one back.
fn late_put(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (runtime, flags) = (bench.runtime, |rank| bench.memory.at(rank, 0));
    flags(runtime.rank())?.put(0)?;
    // SAFETY: the word is aligned and in the segment, and changes only by puts.
    let own = unsafe { AtomicU64::from_ptr(bench.local as *mut u64) };
    let wait = |round| runtime.wait_until(|| own.load(Acquire) == round);
    let lead = |samples: &mut Samples, round| {
        compute(SPELL);
        let mut exchange = |_| Ok(flags(bench.peer)?.put(round).and_then(|()| wait(round))?);
        samples.take(&mut exchange).map(drop)
    };
    in_rounds(bench, meter, lead, |round| Ok(wait(round).and_then(|()| flags(0)?.put(round))?))
}

/// Times a burst on its receiver, from the first message to the last.
fn burst_then_compute(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (runtime, first) = (bench.runtime, bench.counted());
    let wait = |round: u64, nth| {
        runtime
            .wait_until(|| bench.counted().wrapping_sub(first) >= (round as u32 - 1) * BURST + nth)
    };
    let lead = |samples: &mut Samples, round| {
        wait(round, 1)?;
        samples.take(&mut |_| Ok(wait(round, BURST)?)).map(drop)
    };
    in_rounds(bench, meter, lead, |_| {
        let message = Message { handler: Index::Count as u8, args: &[], payload: None };
        compute(SPELL / 10);
        (0..BURST).try_for_each(|_| runtime.request(0, message, Mode::Wait))?;
        compute(SPELL);
        Ok(())
    })
}

/// The peer waits for a message, and then computes while rank 0 calls it.
fn message_after_polling(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (runtime, before) = (bench.runtime, bench.counted());
    let lead = |samples: &mut Samples, _| {
        compute(SPELL);
        bench.send(Index::Count, &[], None)?;
        compute(SPELL / 30);
        samples.take(&mut |count| round_trips(bench, count))?;
        bench.await_count(1)
    };
    in_rounds(bench, meter, lead, |round| {
        runtime.wait_until(|| bench.counted().wrapping_sub(before) == round as u32)?;
        compute(SPELL);
        Ok(())
    })
}
