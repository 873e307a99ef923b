//! Device memory on a provider with `FI_HMEM`.

use std::path::Path;

use gasline_tests::{GpuDriver, Job, launcher, program};

use super::{DIRECTORY, check, on};

/// `gpus` is how the provider treats them, if it takes them at all.
fn with(driver: &GpuDriver, gpus: Option<&str>, job: Job) -> Job {
    let path = std::env::join_paths([driver.path(), Path::new(&*DIRECTORY)]).unwrap();
    let job = on("cxi", driver.under(job)).env("LD_LIBRARY_PATH", path);
    let job = job.env("GASLINE_DEVICE_RDMA", "1");
    gpus.into_iter().fold(job, |job, it| job.env("GASLINE_TEST_GPUS", it))
}

/// Runs a case, and counts the transfers that the adapter made.
fn direct_transfers(driver: &GpuDriver, gpus: Option<&str>, case: &str) -> u64 {
    let job =
        Job::new(2, program("device-ranks")).flags(["--conduit", "ofi", "--no-pshm", "--stats"]);
    let ended = with(driver, gpus, job).arg(case).run();
    ended.succeeded().check(!ended.stderr.contains("stand-in"), "misused a stand-in");
    ended.counted("cuda", "adapter_transfers")
}

#[test]
fn the_adapter_moves_it_where_a_checked_transfer_works() {
    let (cuda, hip) = (GpuDriver::cuda(), GpuDriver::hip());
    for (driver, case) in
        [(&cuda, "transfers"), (&cuda, "signals"), (&cuda, "safe"), (&hip, "streams")]
    {
        assert!(direct_transfers(driver, Some("yes"), case) > 0, "{case}");
    }
    let checked = with(&cuda, Some("yes"), check("cxi", 2).args(["--conduit", "ofi"])).run();
    checked.succeeded().printed("over ofi: straight through the adapter, by FI_HMEM", 1);
}

#[test]
fn it_is_staged_otherwise_and_info_says_why() {
    let driver = GpuDriver::cuda();
    for (gpus, cause) in [(None, "has no FI_HMEM"), (Some("deaf"), "moved the wrong data")] {
        assert_eq!(direct_transfers(&driver, gpus, "signals"), 0);
        let info = with(&driver, gpus, Job::bare(launcher()).arg("info")).run();
        info.succeeded().printed("over ofi: staged through the host", 1).printed(cause, 1);
    }
}
