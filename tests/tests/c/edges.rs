//! Bounds on memory, and calls that name what does not exist.

use crate::api::passes;
use crate::install::{CLIENT, PATHS, job};

#[test]
fn a_large_collective_holds_little_on_any_member() {
    passes(job(16, PATHS[1], &CLIENT), "large_collectives");
}

#[test]
fn collectives_that_are_queued_hold_no_buffers() {
    passes(job(10, PATHS[0], &CLIENT), "queued_collectives");
}

#[test]
fn a_thread_leaves_nothing_behind() {
    for path in &PATHS[..2] {
        passes(job(2, path, &CLIENT), "threads_that_end");
    }
}

#[test]
fn memory_that_an_endpoint_does_not_have_is_refused() {
    let cases: [(&str, &[&str]); 5] = [
        ("long_to_other_segment", &["gex_AM_RequestLong", "segment"]),
        ("medium_to_no_endpoint", &["rank 0", "rank 1 has no endpoint 9"]),
        ("huge_broadcast", &["gex_Coll_BroadcastNB", "1125899906842624 elements", "no memory"]),
        ("huge_exchange", &["gasnet_coll_exchange", "check the size"]),
        ("null_reduction", &["gex_Coll_ReduceToAllNB", "at 0x0"]),
    ];
    let destroyed = ["long_to_destroyed", "put_to_replaced"].map(|case| (case, &["destroyed"][..]));
    for path in &PATHS[..2] {
        for (case, words) in cases.into_iter().chain(destroyed) {
            job(2, path, &CLIENT).arg(case).run().exited(1).said(words);
        }
    }
}
