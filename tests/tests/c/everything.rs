//! Segment-everything mode.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::api::passes;
use crate::install::{PATHS, build_client, job};

static CLIENT: LazyLock<PathBuf> =
    LazyLock::new(|| build_client("client-everything", &["-O1", "-DGASNET_SEGMENT_EVERYTHING"]));

#[test]
fn any_address_can_be_reached_while_its_owner_computes() {
    for path in PATHS {
        passes(job(3, path, &CLIENT), "any_address");
    }
    passes(job(3, PATHS[2], &CLIENT), "no_segment");
}

#[test]
fn the_usual_calls_work_on_the_heap() {
    let cases = "put_and_get values put_with_signal am_payloads am_negotiated atomic_operations \
                 atomic_contention collectives old_collectives vis_strided vis_lists own_memory";
    for case in cases.split(' ') {
        passes(job(3, PATHS[2], &CLIENT), case);
    }
}

#[test]
fn the_network_does_only_atomics_that_are_in_a_segment_and_not_used_nearby() {
    let by_network = |client| {
        let job = job(2, PATHS[3], client).flags(["--stats"]).env("FI_PROVIDER", "sockets");
        passes(job, "atomic_choice").counted("ofi", "rdma_atomics")
    };
    assert_eq!(by_network(&crate::install::CLIENT), 2 * (1 + 2));
    assert_eq!(by_network(&CLIENT), 0);
}

#[test]
fn the_kernel_copies_between_neighbours_unless_it_refuses() {
    passes(job(2, PATHS[0], &CLIENT).flags(["--progress", "off"]), "one_copy");
    passes(job(2, PATHS[0], &CLIENT), "any_address_untraced");
}

#[test]
fn a_bad_address_ends_the_job_naming_both_ranks() {
    let cases = [
        ("bad_put", "a put or a Long from rank 0 names address 0x"),
        ("bad_large_put", "a put or a Long from rank 0 names address 0x"),
        ("bad_long", "a put or a Long from rank 0 names address 0x"),
        ("bad_get", "a get from rank 0 names address 0x"),
        ("bad_large_get", "a get from rank 0 names address 0x"),
        ("bad_atomic", "an atomic from rank 0 names address 0x"),
        ("wild_get", "a get from rank 0 names"),
    ];
    for path in &PATHS[..2] {
        for (case, words) in cases {
            job(2, path, &CLIENT).arg(case).run().exited(1).said_only(&["rank 1 on", words]);
        }
    }
    let run = |case| job(2, PATHS[0], &CLIENT).arg(case).run();
    run("null_put").exited(1).said_only(&["rank 0 on", "address 0x0", "rank 1"]);
    run("local_fault").exited(139).said_only(&["rank 0", "SIGSEGV"]);
}
