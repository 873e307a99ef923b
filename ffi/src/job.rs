//! Questions about the job, polling, and ending it.

use std::ffi::{c_char, c_int};
use std::sync::Mutex;

use gasline_core::extension::Thread;
use gasline_core::raw::{Piece, Runtime, Wait};
use gasline_core::{Progress, Rank, WaitMode};

use crate::abi::Out;
use crate::client::Client;
use crate::error::{OrFail, Refusal, Status, bad_argument, runtime, status};
use crate::recording::{self, Kind};
use crate::{c, sanitizer, segment, strict};

#[unsafe(no_mangle)]
extern "C" fn gasnet_exit(code: c_int) -> ! {
    gasline_boot::launch::make_exit_quiet();
    match Runtime::current() {
        Some(runtime) => {
            let _inside = sanitizer::enter();
            if code == 0 && strict::is_on() {
                strict::check_all_waited();
            }
            runtime.exit(code)
        }
        None => std::process::exit(code),
    }
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_AMPoll() -> Status {
    #[inline(never)]
    extern "C" fn poll() -> Status {
        const CALL: &str = "gasnet_AMPoll";
        let _inside = recording::enter(CALL, Kind::Poll);
        runtime(CALL).poll_in_full().or_fail(CALL);
        c::GASNET_OK
    }
    // The other checks would take longer than such a poll.
    if Thread::current().rests() { c::GASNET_OK } else { poll() }
}

layout!(Wait = 16);

#[unsafe(no_mangle)]
extern "C" fn gaslinei_wait_step(wait: &mut Wait) {
    const CALL: &str = "GASNET_BLOCKUNTIL";
    let _inside = recording::enter(CALL, Kind::Poll);
    runtime(CALL).wait_step(wait).or_fail(CALL);
}

/// The mode of a client that set one before it started.
pub static EARLY_WAIT_MODE: Mutex<Option<WaitMode>> = Mutex::new(None);

#[unsafe(no_mangle)]
extern "C" fn gasnet_set_waitmode(mode: c_int) -> Status {
    let mode = match mode as u32 {
        c::GASNET_WAIT_SPIN => WaitMode::Spin,
        c::GASNET_WAIT_BLOCK => WaitMode::Block,
        c::GASNET_WAIT_SPINBLOCK => WaitMode::SpinThenBlock,
        _ => return c::GASNET_ERR_BAD_ARG,
    };
    match Runtime::current() {
        Some(runtime) => runtime.set_wait_mode(mode),
        None => EARLY_WAIT_MODE.lock().into_iter().for_each(|mut early| *early = Some(mode)),
    }
    c::GASNET_OK
}

/// Clients print their rank in messages about a failed start, so this has an answer even then.
#[unsafe(no_mangle)]
extern "C" fn gex_System_QueryJobRank() -> Rank {
    Runtime::current().map_or(c::GEX_RANK_INVALID, Runtime::rank)
}

#[unsafe(no_mangle)]
extern "C" fn gex_System_QueryJobSize() -> Rank {
    Runtime::current().map_or(0, Runtime::size)
}

#[unsafe(no_mangle)]
extern "C" fn gex_System_QueryHiddenAMConcurrencyLevel() -> c_int {
    let runtime = runtime("gex_System_QueryHiddenAMConcurrencyLevel");
    (runtime.progress_mode() == Progress::Handlers).into()
}

#[unsafe(no_mangle)]
extern "C" fn gasline_conduit() -> *const c_char {
    Client::get("gasline_conduit").conduit.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_getMaxLocalSegmentSize() -> usize {
    Client::get("gasnet_getMaxLocalSegmentSize").max_segment.0
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_getMaxGlobalSegmentSize() -> usize {
    Client::get("gasnet_getMaxGlobalSegmentSize").max_segment.1
}

/// A `gex_RankInfo_t` is just a rank.
fn describe_group(
    ranks: &[Rank],
    rank: Rank,
    info: Out<*const Rank>,
    count: Out<Rank>,
    mine: Out<Rank>,
) {
    info.set(ranks.as_ptr());
    count.set(ranks.len() as Rank);
    mine.set(ranks.partition_point(|other| *other < rank) as Rank);
}
layout!(Rank = 4);

/// For each rank, its neighbourhood. A client takes that to mean ranks whose segments it can map,
/// and in segment-everything mode there are none.
fn neighbourhoods(client: &Client) -> &[u32] {
    if client.has_everything { client.ranks } else { client.runtime.neighbourhoods() }
}

#[unsafe(no_mangle)]
extern "C" fn gex_System_QueryNbrhdInfo(info: Out<*const Rank>, count: Out<Rank>, mine: Out<Rank>) {
    let client = Client::get("gex_System_QueryNbrhdInfo");
    let rank = client.runtime.rank();
    let alone = &client.ranks[rank as usize..][..1];
    let neighbours = if client.has_everything { alone } else { client.runtime.neighbours() };
    describe_group(neighbours, rank, info, count, mine);
}

#[unsafe(no_mangle)]
extern "C" fn gex_System_QueryHostInfo(info: Out<*const Rank>, count: Out<Rank>, mine: Out<Rank>) {
    let runtime = runtime("gex_System_QueryHostInfo");
    describe_group(runtime.host_ranks(), runtime.rank(), info, count, mine);
}

#[unsafe(no_mangle)]
extern "C" fn gex_System_QueryMyPosition(
    neighbourhood_count: Out<Rank>,
    neighbourhood: Out<Rank>,
    host_count: Out<Rank>,
    host: Out<Rank>,
) {
    let client = Client::get("gex_System_QueryMyPosition");
    let runtime = client.runtime;
    for (groups, count, mine) in [
        (neighbourhoods(client), neighbourhood_count, neighbourhood),
        (runtime.hosts(), host_count, host),
    ] {
        count.set(groups.iter().max().map_or(0, |last| last + 1));
        mine.set(groups[runtime.rank() as usize]);
    }
}

/// Fills a table with an entry for each rank, as far as it has room.
fn describe_ranks<T>(
    call: &str,
    table: Out<T>,
    room: c_int,
    entry: impl Fn(&Client, Rank) -> T,
) -> Status {
    status(call, || {
        let client = Client::get(call);
        let room: Result<usize, Refusal> =
            room.try_into().map_err(|_| bad_argument(format!("the count is {room}")));
        table.set_all(room?, client.ranks.iter().map(|rank| entry(client, *rank)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_getSegmentInfo(table: Out<Piece>, room: c_int) -> Status {
    describe_ranks("gasnet_getSegmentInfo", table, room, |client, rank| {
        let [address, _, len] = segment::describe(client, rank.into()).unwrap_or_default();
        Piece { address, len }
    })
}

#[repr(C)]
struct NodeInfo {
    host: u32,
    neighbourhood: u32,
    offset: usize,
}
layout!(NodeInfo = 16, neighbourhood @ 4, offset @ 8);

#[unsafe(no_mangle)]
extern "C" fn gasnet_getNodeInfo(table: Out<NodeInfo>, room: c_int) -> Status {
    describe_ranks("gasnet_getNodeInfo", table, room, |client, rank| {
        let mapped = client.runtime.segment(rank.into()).filter(|view| view.local != 0);
        NodeInfo {
            host: client.runtime.hosts()[rank as usize],
            neighbourhood: neighbourhoods(client)[rank as usize],
            offset: mapped.map_or(0, |view| view.local.wrapping_sub(view.base)),
        }
    })
}
