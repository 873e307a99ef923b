//! OpenSHMEM, through programs that `oshcc` builds and `oshrun` starts.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use gasline_tests::{Ended, Job, Scratch};

use crate::c_library;
use crate::install::{PATHS, PREFIX, STRICT, job, pkg_config, run, source};

/// The cases that one run can make in turn.
const CASES: [&str; 18] = [
    "typed_copies",
    "sizes",
    "blocks_and_constants",
    "atomics",
    "fences",
    "signals",
    "late_quiet",
    "waits",
    "reductions",
    "exchanges",
    "short_collectives",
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
    passes(job(3, PATHS[2], &PROGRAM).env("GASLINE_TUNING", "unawaited=1"), &CASES);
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
    // A forked child has lost the other threads, and so seems to leak what they held.
    let sanitized = job(2, PATHS[0], &link("shmem-asan", &["-fsanitize=address"]));
    passes(sanitized.env("ASAN_OPTIONS", "detect_leaks=0"), &cases);
    // Neighbours cannot map these, and so reach them by messages.
    passes(job(3, PATHS[0], &link("shmem-static", &["-static"])), &all_but(&["pointers"]));
}

#[test]
fn a_module_shares_the_library_with_the_program_that_loads_it() {
    let scratch = Scratch::default();
    let build = |name: &str, options: &[&str], text: &str| {
        let built = scratch.path().join(name);
        let text = format!("#include <dlfcn.h>\n#include <shmem.h>\n{text}\n");
        run(wrapper("oshcc").args(options).arg(scratch.file("text.c", text)).arg("-o").arg(&built));
        built
    };
    let module =
        build("module.so", &["-shared", "-fPIC"], "int pes(void) { return shmem_n_pes(); }");
    let loader = "int main(int count, char **words) { shmem_init(); \
                  return ((int (*)(void))dlsym(dlopen(words[count - 1], RTLD_NOW), \"pes\"))() != 2; }";
    Job::new(2, build("loader", &[], loader)).arg(module).run().succeeded();
}

#[test]
fn the_benchmark_gives_every_row() {
    let program = PREFIX.join("shmem-times");
    run(wrapper("oshcc").arg(source("ffi/examples/shmem-times.c")).arg("-o").arg(&program));
    Job::new(2, program).args(["", "8"]).run().succeeded().printed("\n", 14);
}

#[test]
fn a_fence_and_another_contexts_quiet_wait_for_no_peer() {
    for path in [PATHS[1], PATHS[3]] {
        passes(job(3, path, &PROGRAM), &["stopped_peer"]);
    }
}

#[test]
fn they_work_with_an_adapters_atomics_and_unordered_writes() {
    let real = format!("-DREAL_LIBRARY={:?}", c_library::installed("libfabric.so.1"));
    let library =
        c_library::build("libfabric.so.1", include_str!("../ofi/stand_in/fabric.c"), &[&real]);
    let ended = passes(
        Job::new(3, &*PROGRAM)
            .flags(["--conduit", "ofi", "--pshm-size", "2", "--stats"])
            .env("LD_LIBRARY_PATH", library.parent().unwrap())
            .env("GASLINE_TEST_FABRIC", "cxi")
            .env("SLINGSHOT_VNIS", "7"),
        &["typed_copies", "sizes", "atomics", "fences", "signals", "exclusion"],
    );
    assert!(ended.counted("ofi", "rdma_atomics") > 0);
}

#[test]
fn a_write_wakes_a_pe_that_sleeps() {
    let tuning = "long_spin=300000000,short_spin=300000000,nap_share=1,longest_nap=2000000000";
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

    let hello = PREFIX.join("shmem-hello");
    run(wrapper("oshcc").arg(source("ffi/examples/shmem-hello.c")).arg("-o").arg(&hello));
    Job::new(4, hello).run().succeeded().printed("PE 0 of 4 heard from PE 3", 1);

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
    passes(with("SHMEM_DEBUG", "1"), &["waits"]).said(&["rank 1: ", "for 2 of 2 PEs; variables"]);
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
        ("stale_context", "has been destroyed"),
        ("stale_team", "has been destroyed"),
        ("invalid_team", "SHMEM_TEAM_INVALID"),
        ("bad_root", "PE_root is 2"),
        ("not_a_member", "lacks this PE"),
        ("bad_free", "not a block of the symmetric heap"),
        ("unheld_lock", "does not hold the lock"),
        ("held_lock", "holds the lock already"),
        ("null_source", "no 8 bytes of memory at 0x0"),
    ] {
        is_refused(PATHS[0], case, cause);
    }
    Job::bare(&*PROGRAM).arg("too_early").run().exited(1).said(&["call shmem_init first"]);
    job(3, PATHS[2], &PROGRAM).arg("leaves").run().exited(42).printed("last words", 1);
}

#[test]
fn collectives_that_differ_between_neighbours_end_the_job() {
    for (case, causes) in [
        ("other_root", ["broadcast of 64 bytes with root 0", "with root 1"]),
        ("other_long_root", ["broadcast of 8192 bytes with root 0", "with root 1"]),
        ("other_count", ["allgather of 256 bytes", "allgather of 512 bytes"]),
        ("other_long_count", ["allreduce of 8192 bytes", "allreduce of 16384 bytes"]),
        ("other_memory", ["allgather of 8192 bytes on symmetric buffers", "mismatched"]),
        ("threads_on_one_team", ["two threads", "a team of its own"]),
    ] {
        job(2, PATHS[0], &PROGRAM).arg(case).run().exited(1).said(&causes);
    }
}

#[test]
fn a_collect_that_runs_past_the_heap_ends_the_job() {
    let job = job(2, PATHS[0], &PROGRAM).env("SHMEM_SYMMETRIC_SIZE", "1M");
    let ended = job.arg("collect_past_the_end").run();
    ended.exited(1).check(ended.stderr.contains("run 8 past the end"), "gave no cause");
}

#[test]
fn short_collectives_work_in_every_team_of_a_few_neighbours() {
    for ranks in 2..=8 {
        passes(job(ranks, PATHS[0], &PROGRAM), &["short_collectives", "sums_as_a_loop_would"]);
    }
}

#[test]
fn strict_finds_mistakes_that_work_by_luck() {
    for (case, cause) in [
        ("overrun", "not within one allocation"),
        ("changed_source", "call shmem_quiet first"),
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
