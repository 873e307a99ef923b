//! What having neighbours adds to a lone message from the network.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Barrier, Mutex};
use std::time::Duration;

use gasline::raw::{Handler, Message, Mode, Runtime, Token};
use gasline::{Progress, Rank, WaitMode};
use gasline_conduit::{Channel, Conduit, Queues, Setup};
use gasline_core::extension::{Extension, StandIn, lock};

use super::busy::compute;
use super::threads::pin;
use super::{Bench, Case, Meter, Result, Row, Suite};
use crate::bench::meter::Samples;
use crate::bench::results::Kind;

/// Long enough for the network to count as quiet.
const GAP: Duration = Duration::from_millis(1);

const NAMES: [&str; 2] = ["lone_am_alone", "lone_am_neighbours"];
const MESSAGE: Message<'_> = Message { handler: 0, args: &[], payload: None };
const OVER: usize = usize::MAX;

pub const SUITE: Suite = Suite {
    name: "neighbours",
    title: "A lone message",
    about: "A round trip, once a millisecond, to a waiting rank that has no neighbours and to one \
            that has. The ranks are threads of rank 0, each on a CPU of the job. They use udp in \
            its setups, and otherwise a stand-in whose polls are as cheap as an adapter's.",
    cases: |_| vec![Case::new("lone_am", 0, lone_message).weight(8)],
};

static REPLIES: AtomicUsize = AtomicUsize::new(0);

unsafe fn answer(runtime: *const (), token: &mut Token, _: &[u32], _: *mut u8, _: usize) {
    // SAFETY: the context is a runtime, and those last for ever.
    let runtime: &'static Runtime = unsafe { &*runtime.cast() };
    if !token.is_request() {
        REPLIES.fetch_add(1, Release);
    } else if let Err(cause) = runtime.reply(token, MESSAGE, Mode::Wait) {
        runtime.fatal(&cause.to_string());
    }
}

/// Ranks 0 and 1 of a job on these `hosts`, with no progress threads. They are on udp if the real job
/// is, and otherwise on queues in memory.
fn start_job(real: &'static Runtime, hosts: &[&str]) -> gasline::Result<[&'static Runtime; 2]> {
    let size = hosts.len();
    let queues = Mutex::new(Vec::from_iter(Queues::joined(size).into_iter().map(Some)));
    let given = Mutex::new(vec![Vec::new(); size]);
    let all_there = Barrier::new(size);
    let secret = bytemuck::cast([0, 1].map(|half| RandomState::new().hash_one(half)));
    let open = |rank: Rank| -> gasline::Result<Box<dyn Conduit>> {
        if real.conduit() != "udp" {
            return Ok(Box::new(lock(&queues)[rank as usize].take().expect("a rank opens once")));
        }
        let allgather = &mut |mine: &[u8]| {
            all_there.wait();
            lock(&given)[rank as usize] = mine.to_vec();
            all_there.wait();
            Ok(lock(&given).clone())
        };
        let hosts = &vec![0; size];
        let channel = Channel::ONLY;
        let setup = Setup { rank, hosts, channel, secret, small_buffers: false, allgather };
        (gasline_conduit_udp::DRIVER.open)(setup)
            .map_err(|cause| gasline::Error::resource(cause.to_string()))
    };
    let job = StandIn { hosts, ranks: size as Rank, progress: Progress::Off };
    let ranks = job.start(real, |rank| Ok(vec![open(rank)?]))?;
    Ok([ranks[0], ranks[1]])
}

fn lone_message(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let real = bench.runtime;
    let jobs = [start_job(real, &["a", "b"])?, start_job(real, &["a", "b", "b"])?];
    let cpus = real.job_cpus();
    let turn = AtomicUsize::new(0);
    for runtime in jobs.into_iter().flatten() {
        let context = std::ptr::from_ref(runtime).cast();
        // SAFETY: the handler takes any message, and its context is never freed.
        unsafe { runtime.register(MESSAGE.handler, Handler { run: answer, context }) }?;
        runtime.set_wait_mode(WaitMode::Spin);
    }
    let serve = || -> Result<()> {
        // The caller waits for this thread, which must serve it wherever it runs.
        let pinned = pin(cpus[cpus.len() - 1]);
        while let now @ ..OVER = turn.load(Acquire) {
            jobs[now][1].wait_until(|| turn.load(Acquire) != now)?;
        }
        pinned
    };
    let call = || -> Result<_> {
        pin(cpus[0])?;
        let mut all = [(); 2].map(|()| Samples::new(1));
        for (index, [caller, _]) in jobs.into_iter().enumerate().cycle() {
            turn.store(index, Release);
            compute(GAP);
            let before = REPLIES.load(Acquire);
            all[index].take(&mut |_| {
                caller.request(1, MESSAGE, Mode::Wait)?;
                Ok(caller.wait_until(|| REPLIES.load(Acquire) != before)?)
            })?;
            if index == 1 && meter.is_over() {
                break;
            }
        }
        Ok(all)
    };
    let all = std::thread::scope(|scope| -> Result<_> {
        let server = scope.spawn(serve);
        let called = scope.spawn(call).join();
        turn.store(OVER, Release);
        server.join().map_err(|_| "a thread panicked")??;
        called.map_err(|_| "a thread panicked")?
    })?;
    Ok(meter.rows(Kind::Latency, NAMES, all))
}
