//! A correct client is clean under the checking tools.

use std::path::PathBuf;
use std::sync::LazyLock;

use gasline_tests::Job;

use crate::api::passes;
use crate::install::{CLIENT, PATHS, PREFIX, SANITIZED_CLIENT, build_client, job};

static THREAD_SANITIZED: LazyLock<PathBuf> =
    LazyLock::new(|| build_client("client-tsan", &["-O1", "-fsanitize=thread"]));

/// GCC 12's ThreadSanitizer cannot cope with all the address randomisation of newer kernels.
fn thread_sanitized(ranks: u32, path: &[&str]) -> Job {
    job(ranks, path, &THREAD_SANITIZED).under(["setarch", "-R"])
}

fn is_silent(job: Job, case: &str) {
    let ended = passes(job, case);
    ended.check(ended.stderr.is_empty(), "was not clean");
}

#[test]
fn address_sanitizer_finds_nothing_on_ofi() {
    is_silent(job(2, PATHS[3], &SANITIZED_CLIENT), "am_payloads");
}

#[test]
fn thread_sanitizer_finds_the_clients_races_alone() {
    for case in ["legacy", "am_from_threads", "teams_on_threads"] {
        is_silent(thread_sanitized(3, PATHS[2]), case);
    }
    is_silent(thread_sanitized(3, PATHS[2]).env("GASNET_RCV_THREAD", "1"), "am_payloads");
    is_silent(thread_sanitized(2, PATHS[3]), "put_with_signal");
    thread_sanitized(1, PATHS[0])
        .arg("data_race")
        .run()
        .said(&["WARNING: ThreadSanitizer: data race"]);
}

#[test]
fn memcheck_finds_nothing() {
    let valgrind =
        ["valgrind", "-q", "--leak-check=full", "--fair-sched=yes", "--error-exitcode=9"];
    let suppressions = format!("--suppressions={}/share/gasline/valgrind.supp", PREFIX.display());
    for (ranks, path) in [(3, PATHS[2]), (2, PATHS[3])] {
        let job = job(ranks, path, valgrind[0].as_ref()).args(&valgrind[1..]);
        is_silent(job.arg(&suppressions).arg(&*CLIENT), "legacy");
    }
}
