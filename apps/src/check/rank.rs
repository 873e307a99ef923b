//! What a rank does.

use std::time::{Duration, Instant};

use gasline::raw::nics_in_use;
use gasline::{Builder, MainResult, Progress, Rank, World};

use super::pair::{Tester, collectives, freed_memory};
use super::report::{self, Failure, Findings, Link};
use super::schedule::Schedule;
use super::watchdog::{self, Step};
use crate::{Outcome, devices};

const SEGMENT: usize = 10 << 20;
/// No round starts later than this, so that the check ends within a minute.
const LAST_ROUND: Duration = Duration::from_secs(30);

/// The ranks, evenly spaced, that every rank tries small operations on.
const GLANCES: u32 = 8;

/// `is_first` says whether this process is to be rank 0.
pub fn main(is_first: bool) -> Outcome {
    let start = Instant::now();
    if is_first {
        print!("{}", report::surroundings());
    }
    watchdog::start()?;
    let passed = Builder::new().segment_size(SEGMENT).run(|world| {
        let tester = Tester::new(world)?;
        let nics = gather(world, &nics_in_use())?;
        if let Some(nics) = nics {
            print!("{}", report::placement(world.raw_runtime(), &nics));
        }
        let schedule = Schedule::new(world.raw_runtime().hosts(), world.rank());
        let mut run = Run { world, tester: &tester, findings: Findings::default() };
        for round in 0..schedule.rounds() {
            watchdog::enter(Step::Collectives, None);
            if world.max(u32::from(round > 0 && start.elapsed() > LAST_ROUND))? == 0 {
                run.round(round, schedule.target(world.rank(), round))?;
            }
        }
        run.together(&schedule)?;
        if let Some(paths) = gather(world, &device_paths(world))? {
            print!("{}", report::device_paths(world.raw_runtime(), &paths));
        }
        let Some(all) = gather(world, &run.findings)? else { return Ok(true) };
        let has_atomics = tester.has_adapter_atomics();
        print!("{}", report::results(world.raw_runtime(), &all, has_atomics, start.elapsed()));
        Ok(all.iter().all(|findings| findings.failures.is_empty()))
    });
    Ok(i32::from(!passed))
}

/// How device memory would cross the network, if this is the first rank of a host with GPUs.
fn device_paths(world: &World) -> Vec<String> {
    let runtime = world.raw_runtime();
    watchdog::enter(Step::Registration, None);
    let is_first = runtime.host_ranks()[0] == world.rank();
    let classes = devices::CLASSES.into_iter().filter(|_| is_first);
    classes.filter_map(|(_, class)| devices::path(class, runtime.conduit())).collect()
}

/// Collective: every rank's `value`, on rank 0.
fn gather<T>(world: &World, value: &T) -> MainResult<Option<Vec<T>>>
where
    T: serde::Serialize + serde::de::DeserializeOwned,
{
    watchdog::enter(Step::Collectives, None);
    let Some(all) = world.gather_varying(0, &serde_json::to_vec(value)?)? else { return Ok(None) };
    Ok(Some(all.iter().map(|bytes| serde_json::from_slice(bytes)).collect::<Result<_, _>>()?))
}

struct Run<'a> {
    world: &'a World,
    tester: &'a Tester,
    findings: Findings,
}

impl Run<'_> {
    /// Runs a test under the watchdog, and notes its failure.
    fn test<T>(
        &mut self,
        step: Step,
        peer: Option<Rank>,
        test: impl FnOnce() -> MainResult<T>,
    ) -> Option<T> {
        watchdog::enter(step, peer);
        let note = |cause: Box<dyn std::error::Error>| {
            self.findings.failures.push(Failure { step, peer, cause: cause.to_string() });
        };
        test().map_err(note).ok()
    }

    fn barrier(&self) -> MainResult {
        watchdog::enter(Step::Collectives, None);
        Ok(self.world.barrier()?)
    }

    /// Collective: one rank of each host tests `target`, a rank of another.
    fn round(&mut self, round: usize, target: Option<Rank>) -> MainResult {
        let (tester, seed) = (self.tester, (round as u32 + 1) << 24 ^ self.world.rank() << 3);
        let mut speed = None;
        if let Some(peer) = target {
            self.test(Step::Messages, target, || {
                tester.medium(peer, seed).and(tester.long(peer, seed))
            });
            self.test(Step::Put, target, || tester.put(peer, seed + 1));
            self.test(Step::Get, target, || tester.get(peer));
            self.test(Step::Registration, target, || tester.remapped(peer, seed));
            self.test(Step::Atomics, target, || tester.atomics(peer));
        }
        // No target is then busy with checking data while it is timed.
        self.barrier()?;
        if let Some(peer) = target {
            speed = self.test(Step::Put, target, || tester.speed(peer));
        }
        self.barrier()?;
        let Some(peer) = target else { return Ok(()) };
        let mut unpolled = None;
        if self.world.raw_runtime().progress_mode() != Progress::Off {
            unpolled = self.test(Step::Progress, target, || tester.progress(peer, seed));
            tester.release(peer, round)?;
            watchdog::enter(Step::Progress, None);
            tester.await_release(round);
        }
        let link = |(round_trip, rate)| Link { peer, round_trip, rate, unpolled };
        self.findings.links.extend(speed.map(link));
        Ok(())
    }

    /// Collective: every rank at once reaches the next host, so that no rank's NIC goes untried.
    fn together(&mut self, schedule: &Schedule) -> MainResult {
        let (tester, world, [previous, own, next]) = (self.tester, self.world, schedule.around());
        let place = own.iter().position(|rank| *rank == world.rank()).unwrap_or(0);
        let peer = next[place % next.len()];
        self.barrier()?;
        self.test(Step::Messages, Some(peer), || tester.medium(peer, world.rank()));
        self.test(Step::Get, Some(peer), || tester.get(peer));
        // In a large job on ibv, a first contact goes with no connection.
        for step in 1..world.size().min(GLANCES + 1) {
            let distance = step * (world.size() / (GLANCES + 1)).max(1);
            let peer = (world.rank() + distance) % world.size();
            self.test(Step::Messages, Some(peer), || tester.glance(peer));
        }
        // Near and far ranks change the same words.
        for peer in [own[0], next[0]] {
            self.test(Step::Atomics, Some(peer), || tester.count_at(peer));
        }
        self.barrier()?;
        let additions = if place == 0 { previous.len() + own.len() } else { 0 };
        self.test(Step::Atomics, None, || tester.check_counts(additions as u64));
        self.test(Step::Registration, None, || freed_memory(world, peer));
        self.test(Step::Collectives, None, || collectives(world));
        Ok(())
    }
}
