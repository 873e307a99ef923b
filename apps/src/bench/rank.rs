//! What a rank does.

use std::time::{Duration, Instant};

use gasline::raw::{Config, Event, Runtime};

use super::meter::Meter;
use super::suites::{Bench, Case, Choice};
use super::task::{News, Task};
use super::{Result, machine};

pub fn main(task: &Task, choice: &Choice) -> Result<()> {
    let &Task::Measure { full, time, .. } = task else {
        return machine::survey();
    };
    let runtime = Runtime::init(&Config::default())?;
    if let Err(cause) = measure(runtime, &choice.cases(full), time) {
        runtime.fatal(&cause.to_string());
    }
    Ok(runtime.finish()?)
}

fn measure(runtime: &'static Runtime, cases: &[Case], time: Duration) -> Result<()> {
    let bench = Bench::new(runtime, cases)?;
    let (is_leader, end) = (runtime.rank() == 0, Instant::now() + time);
    let mut weight_left: u32 = cases.iter().map(|case| case.weight).sum();
    // The headline cases come first and run however late it is.
    let mut order: Vec<_> = cases.iter().enumerate().collect();
    order.sort_by_key(|(_, case)| !case.headline);
    for (index, case) in order {
        let left = end.saturating_duration_since(Instant::now());
        // The other ranks wait here, and so serve rank 0, during a case that is not theirs.
        let [slice] = leaders(runtime, [(left * case.weight / weight_left).as_nanos() as u64])?;
        weight_left -= case.weight;
        if slice == 0 && !case.headline {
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
    let (mut agreed, mut done) = ([0; N], Event::new());
    let buffers = (agreed.as_mut_ptr().cast(), values.as_ptr().cast());
    // SAFETY: both buffers have this size and outlast the wait.
    unsafe { runtime.broadcast(runtime.world(), 0, buffers, size_of_val(&values), &mut done) }?;
    runtime.wait(&done)?;
    Ok(agreed)
}
