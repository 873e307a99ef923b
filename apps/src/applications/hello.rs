//! Each rank greets the next, which answers.

use gasline::{MainResult, Serde, World};

use super::{Outcome, check, timed};

/// Each rank greets the next, which answers.
#[derive(Debug, Clone, clap::Parser)]
pub struct Options {}

/// Collective: runs it.
pub fn run(world: &World, _: &Options) -> MainResult<Outcome> {
    let (me, size, host) = (world.rank(), world.size(), world.host_name());
    let greet = world.handler(move |from, Serde(word): Serde<String>| {
        Serde(format!("{word}, rank {from}, from rank {me} of {size} on {host}\n"))
    })?;
    let next = (me + 1) % size;
    let (Serde(answer), seconds) = timed(world, || Ok(greet.call(next, &Serde("hello".into()))?))?;
    check(world, answer.starts_with(&format!("hello, rank {me}, from rank {next} of {size} ")))?;

    let answers = String::from_utf8(world.allgather_varying(answer.as_bytes())?.concat())?;
    let summary = format!("{answers}the conduit is {}", world.conduit());
    Ok(Outcome { summary, seconds, work: size.into(), unit: "greetings" })
}
