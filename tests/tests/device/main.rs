//! Device memory: against a stand-in driver everywhere, and on a GPU where there is one. Needs `cc`.
//!
//! With `GASLINE_TEST_GPU` set, a host with no GPU fails.

use gasline_tests::{Ended, GpuDriver, Job, launcher, program};

const SMP: &str = "--conduit smp";
const UDP: &str = "--conduit udp --no-pshm";
const OFI: &str = "--conduit ofi --no-pshm";
const MIXED: &str = "--conduit udp --pshm-size 2";
const LACKS: &str = "GASLINE_TEST_CUDA_LACKS";

/// The cases that run alike on a GPU and on the stand-in.
const CASES: [&str; 10] = [
    "batches",
    "signals",
    "sources",
    "one-sided",
    "lazy",
    "client-first",
    "threads",
    "refusals",
    "exhaustion",
    "safe",
];

const STREAM_CASES: [&str; 2] = ["streams", "dropped"];

fn job(path: &str) -> Job {
    let job = Job::new(if path == MIXED { 3 } else { 2 }, program("device-ranks"));
    job.flags(path.split(' ')).env("FI_PROVIDER", "tcp;ofi_rxm")
}

/// The stand-in reports a misuse on standard error, even if the runtime ignores its status.
#[track_caller]
fn passes(job: Job, case: &str) -> Ended {
    let ended = job.arg(case).run();
    ended.succeeded().check(ended.stdout.contains(&format!("{case} passed")), "did not pass");
    ended.check(ended.stderr.is_empty(), "complained");
    ended
}

#[test]
fn every_direction_on_every_path() {
    let driver = GpuDriver::cuda();
    for path in [SMP, UDP, OFI] {
        passes(driver.under(job(path)), "transfers");
    }
}

#[test]
fn neighbours_stage_if_the_driver_will_neither_map_nor_lock() {
    let driver = GpuDriver::cuda();
    let limited = driver.under(job(SMP)).env(LACKS, "ipc pinning");
    passes(limited.env("GASLINE_SMALL_BUFFERS", "1"), "transfers");
}

#[test]
fn cases_with_neighbours_and_a_network() {
    let driver = GpuDriver::cuda();
    for case in CASES {
        passes(driver.under(job(MIXED)), case);
    }
    passes(driver.under(job(UDP)), "lazy");
    passes(driver.under(job(OFI)), "signals");
    passes(driver.under(job(MIXED)).flags(["--progress", "off"]), "safe");
    passes(driver.under(job(SMP)), "large-segment");
}

#[test]
fn transfers_take_the_best_path_and_their_own_streams() {
    let driver = GpuDriver::cuda();
    passes(driver.under(job(SMP)), "paths");
    passes(driver.under(job(UDP)), "paths");
    passes(driver.under(job(SMP)), "independence");
    let batched = driver.under(job(UDP)).flags(["--stats"]).arg("batches").run();
    assert!((1..12_000).contains(&batched.succeeded().counted("cuda", "staged_chunks")));
}

#[test]
fn transfers_keep_the_order_of_a_stream() {
    for driver in [GpuDriver::cuda_with_kernels(), GpuDriver::hip()] {
        for path in [SMP, MIXED, OFI] {
            STREAM_CASES.into_iter().for_each(|case| _ = passes(driver.under(job(path)), case));
        }
    }
}

#[test]
fn hip_moves_data_as_cuda_does() {
    let driver = GpuDriver::hip();
    for case in ["transfers", "signals", "sources", "one-sided", "safe"] {
        passes(driver.under(job(MIXED)), case);
    }
    let info = Job::bare(launcher()).arg("info");
    driver.under(info.clone()).run().succeeded().printed("hip  usable: Stand-in 0, Stand-in 1", 1);
    // Debian's library has every call that is needed.
    let real = info.env("HIP_VISIBLE_DEVICES", "-1").run();
    real.succeeded().printed("hip  not usable: no HIP device", 1);
}

#[test]
fn an_exit_in_mid_transfer_keeps_its_status() {
    let driver = GpuDriver::cuda();
    driver.under(job(UDP)).arg("abandon").run().exited(3);
}

#[test]
fn the_benchmark_names_the_device_or_says_why_not() {
    let arguments = "bench --memory cuda --quick --seconds 200 --sizes 8,128K --conduit smp,udp";
    let bench = || Job::bare(launcher()).args(arguments.split(' '));
    let (absent, stand_in) = (GpuDriver::absent(), GpuDriver::cuda_with_kernels());
    let measured = stand_in.under(bench()).run();
    measured.succeeded().printed("Stand-in 0", 1).printed("put_host_gpu_base", 3);
    measured.check(measured.stdout.contains("kernel_with_put"), "has no kernel rows");
    absent.under(bench()).run().exited(2).said(&["--memory cuda", "no CUDA driver"]);
}

#[test]
fn no_driver_and_no_device_are_told_apart() {
    let (absent, stand_in) = (GpuDriver::absent(), GpuDriver::cuda());
    let info = || Job::bare(launcher()).arg("info");
    for (driver, cause) in [(&absent, "no CUDA driver"), (&stand_in, "no CUDA device")] {
        passes(driver.under(job(SMP)).env(LACKS, "devices"), "unusable").printed(cause, 4);
        let said = driver.under(info()).env(LACKS, "devices").run();
        said.succeeded().printed(&format!("cuda not usable: {cause}"), 1);
    }
    stand_in.under(info()).run().succeeded().printed("cuda usable: Stand-in 0, Stand-in 1", 1);
}

#[test]
fn gpu_suite() {
    if GpuDriver::real().is_none() {
        return;
    }
    for path in [SMP, UDP, MIXED] {
        for case in CASES.into_iter().chain(STREAM_CASES).chain([
            "transfers",
            "large-segment",
            "kernels",
            "halo",
        ]) {
            passes(job(path), case);
        }
        job(path).arg("abandon").run().exited(3);
    }
    for case in ["transfers", "signals", "kernels"] {
        passes(job(OFI), case);
    }
}
