//! The named, split-phase barrier of GASNet-1: a reduction that finds whether the names agree.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gasline_core::raw::{AtomicOp, AtomicType, Event, Reduction};

use crate::abi::Out;
use crate::c;
use crate::error::{OrFail, Status, fail, runtime};
use crate::recording::{self, Kind};

/// The greatest name, and the greatest complement of a name, each with [`NAMED`] set. If the names
/// agree, the two are complements. Between notify and wait only the reduction touches them.
static VOTES: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
const NAMED: u64 = 1 << 32;

struct State {
    /// Between notify and wait.
    pending: Option<Event>,
    /// The name of the last barrier, if it had one.
    name: Option<u32>,
}

static STATE: Mutex<State> = Mutex::new(State { pending: None, name: None });

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn has_name(flags: u32) -> bool {
    flags & (c::GASNET_BARRIERFLAG_ANONYMOUS | c::GASNET_BARRIERFLAG_UNNAMED) == 0
}

fn notify(call: &str, name: u32, flags: u32) -> Event {
    if state().pending.is_some() {
        fail(call, "the last barrier has not been waited for; call gasnet_barrier_wait first");
    }
    let votes = match flags {
        _ if flags & c::GASNET_BARRIERFLAG_MISMATCH != 0 => [u64::MAX; 2],
        _ if has_name(flags) => [name, !name].map(|half| NAMED | u64::from(half)),
        _ => [0; 2],
    };
    VOTES.iter().zip(votes).for_each(|(word, vote)| word.store(vote, Relaxed));
    let runtime = runtime(call);
    let mut done = Event::new();
    let started = if flags & c::GASNET_BARRIERFLAG_UNNAMED != 0 {
        runtime.barrier(runtime.world(), &mut done)
    } else {
        let words = VOTES.as_ptr().cast::<u8>().cast_mut();
        let most = Reduction::built_in(AtomicType::U64, AtomicOp::Max).or_fail(call);
        // SAFETY: the words are static, and left alone until the reduction is done.
        unsafe {
            runtime.barrier_with_allreduce(runtime.world(), (words, words), 2, most, &mut done)
        }
    };
    started.or_fail(call);
    done
}

fn notified(call: &str) -> Event {
    let pending = state().pending.take();
    pending.unwrap_or_else(|| fail(call, "no barrier has begun; call gasnet_barrier_notify first"))
}

fn finish(call: &str, done: &Event, name: u32, flags: u32) -> Status {
    runtime(call).wait(done).or_fail(call);
    let [most, complement] = VOTES.each_ref().map(|word| word.load(Relaxed));
    let agreed = (most != 0).then_some(most as u32);
    state().name = agreed;
    let differs = |agreed| agreed != !(complement as u32) || has_name(flags) && agreed != name;
    if agreed.is_some_and(differs) || flags & c::GASNET_BARRIERFLAG_MISMATCH != 0 {
        return c::GASNET_ERR_BARRIER_MISMATCH;
    }
    c::GASNET_OK
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_barrier_notify(name: u32, flags: u32) {
    const CALL: &str = "gasnet_barrier_notify";
    let _inside = recording::enter(CALL, Kind::Collective);
    let done = notify(CALL, name, flags);
    state().pending = Some(done);
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_barrier_wait(name: u32, flags: u32) -> Status {
    const CALL: &str = "gasnet_barrier_wait";
    let _inside = recording::enter(CALL, Kind::Collective);
    finish(CALL, &notified(CALL), name, flags)
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_barrier_try(name: u32, flags: u32) -> Status {
    const CALL: &str = "gasnet_barrier_try";
    let _inside = recording::enter(CALL, Kind::Poll);
    runtime(CALL).poll().or_fail(CALL);
    let done = notified(CALL);
    if done.is_done() {
        return finish(CALL, &done, name, flags);
    }
    state().pending = Some(done);
    c::GASNET_ERR_NOT_READY
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_barrier(name: u32, flags: u32) -> Status {
    const CALL: &str = "gasnet_barrier";
    let _inside = recording::enter(CALL, Kind::Collective);
    finish(CALL, &notify(CALL, name, flags), name, flags)
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_barrier_result(out: Out<u32>) -> c_int {
    state().name.map(|name| out.set(name)).is_none().into()
}
