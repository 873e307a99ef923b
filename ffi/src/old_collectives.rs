//! `gasnet_coll_*`: the collectives that came before GASNet-EX's.

use gasline_core::Rank;
use gasline_core::raw::{Event, Piece, Runtime, Team};

use crate::abi::Flags;
use crate::c;
use crate::collective;
use crate::error::{OrFail, runtime, valid};
use crate::event::Handle;
use crate::recording::{self, Kind};
use crate::strict::Operation;
use crate::team::Tm;

/// Our collectives touch a rank's buffers only between its own start and completion, which is what
/// `MYSYNC` asks. `ALLSYNC` takes a barrier, and the call waits for that.
fn start(
    call: &'static str,
    tm: Option<&Tm>,
    flags: Flags,
    begin: impl FnOnce(&'static Runtime, &Team, &mut Event) -> gasline_core::Result<()>,
) -> Handle {
    let inside = recording::start_operation(call, Kind::Collective, Operation::plain);
    let barrier = || runtime(call).barrier_blocking(valid(call, tm).team(call)).or_fail(call);
    if flags & c::GASNET_COLL_IN_ALLSYNC != 0 {
        barrier();
    }
    let started = collective::begin(call, tm, begin);
    if flags & c::GASNET_COLL_OUT_ALLSYNC == 0 {
        return inside.finish(started);
    }
    started.wait(call);
    barrier();
    inside.finish(Handle::DONE)
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_coll_broadcast_nb(
    tm: Option<&Tm>,
    destination: *mut u8,
    root: Rank,
    source: *const u8,
    len: usize,
    flags: Flags,
) -> Handle {
    // SAFETY: the client keeps the buffers until completion.
    start("gasnet_coll_broadcast", tm, flags, |runtime, team, done| unsafe {
        runtime.broadcast(team, root, (destination, source), len, done)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_coll_scatter_nb(
    tm: Option<&Tm>,
    destination: *mut u8,
    root: Rank,
    source: *const u8,
    block: usize,
    flags: Flags,
) -> Handle {
    // SAFETY: the client keeps the buffers until completion.
    start("gasnet_coll_scatter", tm, flags, |runtime, team, done| unsafe {
        runtime.scatter(team, root, (destination, source), block, done)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_coll_gather_nb(
    tm: Option<&Tm>,
    root: Rank,
    destination: *mut u8,
    source: *const u8,
    block: usize,
    flags: Flags,
) -> Handle {
    // SAFETY: the client keeps the buffers until completion.
    start("gasnet_coll_gather", tm, flags, |runtime, team, done| unsafe {
        runtime.gather(team, root, (destination, source), block, done)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_coll_gather_all_nb(
    tm: Option<&Tm>,
    destination: *mut u8,
    source: *const u8,
    block: usize,
    flags: Flags,
) -> Handle {
    // SAFETY: the client keeps the buffers until completion.
    start("gasnet_coll_gather_all", tm, flags, |runtime, team, done| unsafe {
        runtime.allgather(team, (destination, source), block, done)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_coll_exchange_nb(
    tm: Option<&Tm>,
    destination: usize,
    source: usize,
    len: usize,
    flags: Flags,
) -> Handle {
    start("gasnet_coll_exchange", tm, flags, |runtime, team, done| {
        let blocks = |first: usize| -> Vec<Piece> {
            // A size that overflows is refused for the first block already.
            let block = |rank| Piece { address: first.wrapping_add(len.wrapping_mul(rank)), len };
            (0..team.size() as usize).map(block).collect()
        };
        // SAFETY: the client keeps the buffers until completion.
        unsafe { runtime.all_to_all(team, (&blocks(destination), &blocks(source)), done) }
    })
}
