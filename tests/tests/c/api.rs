//! The cases of the C client that check their own results.

use gasline_tests::{Ended, GpuDriver, Job};

use crate::install::{CLIENT, PATHS, SANITIZED_CLIENT, build, job, source};

#[track_caller]
pub fn passes(job: Job, case: &str) -> Ended {
    let ended = job.arg(case).run();
    ended.succeeded().printed(&format!("{case} passed"), 1);
    ended
}

/// Runs a case on every path, and under the sanitizers with neighbours and a network at once.
fn passes_everywhere(case: &str) {
    // `make check` needs no libfabric.
    let paths =
        if std::env::var_os("GASLINE_TEST_NO_OFI").is_some() { &PATHS[..3] } else { &PATHS };
    for path in paths {
        passes(job(3, path, &CLIENT), case);
    }
    passes(job(3, PATHS[2], &SANITIZED_CLIENT), case);
}

macro_rules! cases {
    ($($case:ident)*) => {$(
        #[test]
        fn $case() {
            passes_everywhere(stringify!($case));
            passes(Job::bare(&*CLIENT), stringify!($case));
        }
    )*};
}

cases! {
    put_and_get short_copies values events put_with_signal
    am_arguments am_payloads am_negotiated am_from_threads am_loopback am_loopback_copies small_stack
    floating_point_flags
    atomic_operations atomic_contention
    collectives old_collectives teams teams_on_threads named_barriers
    vis_strided vis_short_pieces vis_lists
    endpoints client_segment neighbourhood own_memory
    legacy
    barrier_order own_request nan_wins float_compare_and_swap
    long_endpoints impossible_segments large_immediate_transfers
}

#[test]
fn a_loop_of_tests_ends_with_no_progress_thread() {
    for path in &PATHS[..3] {
        passes(job(3, &[path, &["--progress", "off"][..]].concat(), &CLIENT), "barrier_order");
    }
}

#[test]
fn an_immediate_send_is_refused_rather_than_blocking() {
    passes(job(2, PATHS[0], &CLIENT), "am_immediate");
}

#[test]
fn a_wait_sleeps_or_not_as_its_mode_says() {
    passes(job(2, PATHS[0], &CLIENT), "wait_modes");
}

#[test]
fn the_cuda_kind_works_or_says_why_not() {
    let driver = GpuDriver::cuda();
    for client in [&*CLIENT, &*SANITIZED_CLIENT] {
        let ended = passes(driver.under(job(3, PATHS[2], client)), "cuda_kind");
        ended.check(ended.stderr.is_empty(), "misused the driver");
    }
    let stray = driver.under(Job::bare(&*CLIENT)).arg("cuda_stray_pointer").run();
    stray.exited(1).said_only(&["gex_RMA_PutBlocking", "outside the device segment"]);
    let driver = GpuDriver::absent();
    passes(driver.under(Job::bare(&*CLIENT)), "cuda_unusable")
        .said_only(&["gex_MK_Create", "no CUDA driver"]);
}

#[test]
fn a_deferred_thread_runs_handlers() {
    passes_everywhere("deferred_threads");
}

#[test]
fn refusals_return_codes_and_say_why_unless_silenced() {
    passes(job(2, PATHS[0], &SANITIZED_CLIENT), "refusals")
        .said(&["gex_EP_RegisterHandlers", "127", "128"])
        .said(&["gex_EP_RegisterHandlers", "200", "already"])
        .said(&["gex_EP_Create", "33 endpoints"])
        .said(&["gex_MK_Create", "GEX_MK_CLASS_ZE"]);
}

#[test]
fn tools_need_no_job() {
    let job = Job::bare(&*SANITIZED_CLIENT).env("GASNET_VERBOSEENV", "1");
    passes(job, "tools").said(&["TOOLS_TEST = 0.375"]);
    for bad in ["lots", "12 furlongs", "9999999999TB"] {
        let job = Job::bare(&*CLIENT).arg("bad_variable").env("HEAP", bad);
        job.run().exited(-6).said_only(&["HEAP", bad, "512KB"]);
    }
}

#[test]
fn the_chapel_like_example_runs_with_nobody_polling() {
    let files = ["smooth.c", "locales.c"].map(|file| source("ffi/examples/locales").join(file));
    let smooth = build("smooth", "gasline", &files);
    for path in PATHS {
        job(4, path, &smooth).run().succeeded().printed("the result is right", 1);
    }
    // Registration backs the whole segment, and the emulator is slow to do that.
    let on_verbs = job(4, &["--conduit", "ibv", "--pshm-size", "2", "--stats"], &smooth)
        .env("GASLINE_MAX_SEGSIZE", "8MB/P")
        .under([source("tests/rdma-vm")])
        .limit(std::time::Duration::from_secs(300))
        .run();
    assert!(on_verbs.succeeded().printed("the result is right", 1).counted("ibv", "reads") > 0);
}
