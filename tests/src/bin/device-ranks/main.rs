//! The ranks of the device-memory tests. The first argument names a case. A case runs alike on a
//! GPU and on the stand-in driver, unless its module says otherwise.

mod client;
#[path = "../../../../apps/examples/gpu-halo.rs"]
mod halo;
mod kernels;
mod ordering;
mod safe;
mod stand_in;
mod start;
mod streams;
mod transfers;

fn main() {
    let case = std::env::args().nth(1).expect("a case");
    let run = match case.as_str() {
        "transfers" => transfers::every_direction,
        "large-segment" => transfers::large_segment,
        "batches" => transfers::batches,
        "signals" => ordering::signals,
        "sources" => ordering::sources,
        "one-sided" => ordering::one_sided,
        "abandon" => ordering::abandon,
        "lazy" => start::lazy,
        "unusable" => start::unusable,
        "client-first" => start::client_first,
        "threads" => start::threads,
        "refusals" => start::refusals,
        "exhaustion" => start::exhaustion,
        "safe" => safe::segments_and_blocks,
        "streams" => streams::rounds_with_no_synchronisation,
        "dropped" => streams::a_dropped_segment_outlasts_its_transfers,
        "paths" => stand_in::paths,
        "independence" => stand_in::independence,
        "kernels" => kernels::read_what_a_peer_put,
        "halo" => halo::main,
        _ => panic!("unknown case {case}"),
    };
    run();
    println!("{case} passed");
}
