//! What a rank does.

use std::time::{Duration, Instant};

use gasline::raw::{Event, Runtime};
use gasline::{Builder, World};

use super::meter::Meter;
use super::suites::{Bench, Case};
use super::task::{News, Task};
use super::{Arguments, Result, machine};

const QUICK: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
struct Times {
    /// What the cases divide between them.
    time: Duration,
    /// After this long, and a little more, the cases that are left are dropped.
    share: Duration,
    /// The most that a case gets for each unit of its weight.
    longest: Duration,
}

pub fn main(task: &Task, arguments: &Arguments) -> Result<()> {
    let &Task::Measure { full, time, share, ref resting, .. } = task else {
        return machine::survey(arguments.choice.memory);
    };
    let cases = arguments.choice.cases(full);
    let longest = if arguments.quick { QUICK } else { time };
    let times = Times { time, share, longest };
    Builder::new()
        .segment_size(Bench::segment_size(&cases))
        .run(|world| measure(world, &cases, resting, times).map_err(|cause| cause as _));
    Ok(())
}

fn measure(world: &World, cases: &[Case], resting: &[usize], times: Times) -> Result<()> {
    let Times { time, share, longest } = times;
    let bench = Bench::new(world, cases)?;
    let runtime = world.raw_runtime();
    let is_leader = runtime.rank() == 0;
    let begun = Instant::now();
    let end = begun + time;
    // The headline cases come first and run however late it is.
    let mut order: Vec<_> = cases.iter().enumerate().collect();
    order.retain(|(index, _)| !resting.contains(index));
    order.sort_by_key(|(_, case)| !case.headline);
    let mut weight_left: u32 = order.iter().map(|(_, case)| case.weight).sum();
    // Cases that overrun leave less for the rest, but never too little to settle.
    let shortest = time / weight_left.max(1) * 3 / 4;
    for (index, case) in order {
        let now = Instant::now();
        let slice = (end.saturating_duration_since(now) / weight_left).max(shortest).min(longest)
            * case.weight;
        // A job that is a little late carries on.
        let is_late = now > begun + share + share / 4;
        // The other ranks wait here, and so serve rank 0, during a case that is not theirs.
        let [slice, is_late] = leaders(runtime, [slice.as_nanos() as u64, is_late.into()])?;
        weight_left -= case.weight;
        if is_late == 1 && !case.headline {
            break;
        }
        if is_leader {
            News::Begun(index).tell();
        }
        if is_leader || case.collective {
            let meter = Meter::new(runtime, case, Duration::from_nanos(slice));
            let rows = (case.run)(&bench, &meter).map_err(|cause| format!("{case}: {cause}"))?;
            if is_leader {
                News::Measured(rows).tell();
            }
        }
    }
    Ok(())
}

/// Collective: rank 0's `values`.
pub fn leaders<const N: usize>(runtime: &'static Runtime, values: [u64; N]) -> Result<[u64; N]> {
    let mut agreed = [0; N];
    let mut done = Event::new();
    let buffers = (agreed.as_mut_ptr().cast(), values.as_ptr().cast());
    // SAFETY: both buffers have this size and outlast the wait.
    unsafe { runtime.broadcast(runtime.world(), 0, buffers, size_of_val(&values), &mut done) }?;
    runtime.wait(&done)?;
    Ok(agreed)
}
