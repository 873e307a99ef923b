//! OpenSHMEM, through programs that `oshcc` builds and `oshrun` starts.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use gasline_tests::{Ended, Job, Scratch};

use crate::install::{PATHS, PREFIX, STRICT, job, pkg_config, run, source};

/// The cases that one run can make in turn.
const CASES: [&str; 16] = [
    "typed_copies",
    "sizes",
    "blocks_and_constants",
    "atomics",
    "fences",
    "signals",
    "waits",
    "reductions",
    "exchanges",
    "teams",
    "exclusion",
    "pointers",
    "forks",
    "heap",
    "again",
    "interposed",
];

fn file(name: &str) -> PathBuf {
    source("tests/tests/c/shmem").join(name)
}

fn wrapper(name: &str) -> Command {
    let mut command = Command::new(PREFIX.join("bin").join(name));
    command.args(STRICT);
    command
}

static OBJECTS: LazyLock<[PathBuf; 5]> = LazyLock::new(|| {
    ["main", "transfers", "groups", "memory", "misuse"].map(|name| {
        let object = PREFIX.join(format!("shmem-{name}.o"));
        let options = ["-O1", "-g", "-fPIC", "-c", "-o"];
        run(wrapper("oshcc").args(options).arg(&object).arg(file(&format!("{name}.c"))));
        object
    })
});

fn link(name: &str, options: &[&str]) -> PathBuf {
    let program = PREFIX.join(name);
    run(wrapper("oshcc").args(&*OBJECTS).args(options).arg("-o").arg(&program));
    program
}

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| link("shmem", &[]));

#[track_caller]
fn passes(job: Job, cases: &[&str]) -> Ended {
    let ended = job.args(cases).run();
    ended.succeeded().printed(" passed", cases.len());
    ended
}

fn all_but(left_out: &[&str]) -> Vec<&'static str> {
    CASES.into_iter().filter(|case| !left_out.contains(case)).collect()
}

#[test]
fn every_family_works_on_every_path() {
    passes(Job::bare(&*PROGRAM), &CASES);
    for (path, ranks) in PATHS.into_iter().zip([4, 2, 5, 3]) {
        passes(job(ranks, path, &PROGRAM), &CASES);
        passes(job(ranks, path, &PROGRAM), &["threads"]);
    }
}

#[test]
fn they_work_when_every_call_is_observed_and_with_no_progress_thread() {
    passes(job(3, PATHS[2], &PROGRAM).flags(["--strict"]), &CASES);
    passes(job(3, PATHS[2], &PROGRAM).flags(["--progress", "off"]), &CASES);
    passes(job(2, PATHS[1], &PROGRAM).env("GASLINE_CHANNELS", "3"), &["threads"]);
}

#[test]
fn they_work_on_verbs() {
    let flags = ["--conduit", "ibv", "--pshm-size", "2", "--stats"];
    let job = job(3, &flags, &PROGRAM).env("SHMEM_SYMMETRIC_SIZE", "16M");
    let job = job.under([source("tests/rdma-vm")]).limit(Duration::from_secs(400));
    let ended = passes(job, &["typed_copies", "fences", "signals", "exclusion"]);
    assert!(ended.counted("ibv", "writes") > 0);
}

#[test]
fn variables_are_symmetric_however_the_program_is_linked() {
    let cases = ["fences", "pointers", "forks", "interposed"];
    passes(job(2, PATHS[0], &link("shmem-shared", &["-lgasline-shmem"])), &cases);
    passes(job(2, PATHS[0], &link("shmem-fixed", &["-no-pie", "-Wl,-z,norelro"])), &cases);
    passes(job(2, PATHS[0], &link("shmem-asan", &["-fsanitize=address"])), &cases);
    // Neighbours cannot map these, and so reach them by messages.
    passes(job(3, PATHS[0], &link("shmem-static", &["-static"])), &all_but(&["pointers"]));
}

#[test]
fn a_write_wakes_a_pe_that_sleeps() {
    let tuning = "long_spin=1000000,short_spin=1000000,nap_share=1,longest_nap=2000000000";
    for path in [PATHS[0], PATHS[1]] {
        passes(job(2, path, &PROGRAM).env("GASLINE_TUNING", tuning), &["sleepers"]);
    }
}

#[test]
fn the_wrappers_build_cpp_and_old_c_and_oshrun_starts_them() {
    let program = PREFIX.join("shmem-overloads");
    run(wrapper("oshc++").args(["-pedantic", "-o"]).arg(&program).arg(file("overloads.cc")));
    let oshrun = Job::bare(PREFIX.join("bin/oshrun")).args(["-np", "3"]).arg(&program);
    oshrun.run().succeeded().printed("sum 6", 3);

    let scratch = Scratch::default();
    let text = "#define max 1\n#define uint unsigned\n#include <mpp/shmem.h>\n#include <shmemx.h>\n\
                int main(void) { static long x = 1; start_pes(0); shmem_wait(&x, 0); return 0; }\n";
    let old = scratch.path().join("old");
    run(Command::new("cc")
        .args(STRICT)
        .args(["-std=c89", "-o"])
        .args([&old, &scratch.file("old.c", text)])
        .args(pkg_config("gasline-shmem", &["--cflags", "--libs"])));
    Job::new(2, old).run().succeeded();
}

#[test]
fn the_specifications_variables_are_obeyed() {
    let with = |name, value| job(2, PATHS[0], &PROGRAM).env(name, value);
    passes(with("SHMEM_SYMMETRIC_SIZE", "1.5MiB"), &["small_heap"])
        .said_only(&["shmem_malloc returns NULL", "raise or unset SHMEM_SYMMETRIC_SIZE"]);
    passes(with("SMA_SYMMETRIC_SIZE", " 1536k "), &["small_heap"]);
    passes(with("SHMEM_INFO", ""), &["waits"])
        .printed("OpenSHMEM 1.5", 1)
        .printed("SHMEM_DEBUG", 1);
    passes(with("SHMEM_DEBUG", "1"), &["waits"]).said(&["mapped here for 2 of 2 PEs; variables"]);
    for (value, cause) in [("lots", "such as 512M"), ("-1G", "such as 512M"), ("900T", "unset it")]
    {
        let ended = with("SHMEM_SYMMETRIC_SIZE", value).arg("waits").run();
        ended.exited(1).said(&["SHMEM_SYMMETRIC_SIZE", cause]);
    }
}

/// `misuse.c:line` of the one line that holds `text`.
fn place(text: &str) -> String {
    let lines = std::fs::read_to_string(file("misuse.c")).unwrap();
    format!("misuse.c:{}", lines.lines().position(|line| line.contains(text)).expect(text) + 1)
}

fn is_refused(flags: &[&str], case: &str, cause: &str) {
    let ended = job(2, flags, &PROGRAM).arg(case).run();
    ended.exited(1).said(&[&place(&format!("({case},")), cause]);
}

#[test]
fn a_mistake_ends_the_job_with_its_line_and_its_cause() {
    for (case, cause) in [
        ("on_the_stack", "is not symmetric"),
        ("no_such_pe", "there is no PE 2"),
        ("negative_pe", "there is no PE -1"),
        ("past_the_end", "past the end of the global variables"),
        ("negative_count", "is the count negative"),
        ("wild_stride", "check the count and the strides"),
        ("misaligned", "not aligned to 8 bytes"),
        ("bad_comparison", "cmp is 77"),
        ("bad_signal", "sig_op is 9"),
        ("invalid_context", "SHMEM_CTX_INVALID"),
        ("invalid_team", "SHMEM_TEAM_INVALID"),
        ("bad_root", "PE_root is 2"),
        ("not_a_member", "lacks this PE"),
        ("bad_free", "not a block of the symmetric heap"),
        ("unheld_lock", "does not hold the lock"),
        ("held_lock", "holds the lock already"),
    ] {
        is_refused(PATHS[0], case, cause);
    }
    Job::bare(&*PROGRAM).arg("too_early").run().exited(1).said(&["call shmem_init first"]);
    job(3, PATHS[2], &PROGRAM).arg("leaves").run().exited(42).printed("last words", 1);
}

#[test]
fn strict_finds_mistakes_that_work_by_luck() {
    for (case, cause) in [
        ("overrun", "not within one allocation"),
        ("changed_source", "call shmem_quiet first"),
        ("stale_context", "has been destroyed"),
        ("private_buffer", "is not symmetric"),
    ] {
        is_refused(&["--strict"], case, cause);
    }
}

#[test]
fn the_profile_and_the_hang_report_give_the_programs_lines() {
    let scratch = Scratch::default();
    let profiled = job(2, &["--profile", "out"], &PROGRAM).directory(scratch.path());
    passes(profiled, &["costs"]);
    let text = std::fs::read(scratch.path().join(Path::new("out.json"))).unwrap();
    let profile: serde_json::Value = serde_json::from_slice(&text).unwrap();
    for (mark, call, calls, bytes) in
        [("gets", "shmem_long_g", 2000, 16_000), ("put", "shmem_long_put", 2, 32)]
    {
        let site = profile["sites"]
            .as_array()
            .unwrap()
            .iter()
            .find(|site| site["call"] == call)
            .expect(call);
        assert!(
            site["place"].as_str().unwrap().ends_with(&place(&format!("/* {mark} */"))),
            "{site}"
        );
        assert!(site["calls"] == calls && site["bytes"] == bytes, "{site}");
    }
    let hung = job(2, &["--timeout", "1"], &PROGRAM).arg("endless").run();
    hung.said(&["shmem_long_wait_until", &place("(endless,")]);
}
