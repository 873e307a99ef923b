use std::time::Duration;

use gasline_tests::{Job, soak_time};
use nix::sys::signal::{Signal, kill};

use crate::{MIXED, UDP};

#[test]
fn a_fault_that_no_call_can_return_ends_the_job_and_says_why() {
    let faults: [(&str, &[&str]); 6] = [
        ("unregistered", &["rank 1 on", "unregistered handler 201", "from rank 0"]),
        ("mismatch", &["mismatched collectives", "allgather of 8 bytes", "barrier"]),
        ("mismatch-waiting", &["mismatched collectives", "broadcast of 8 bytes", "barrier"]),
        ("mismatch-polling", &["mismatched collectives", "broadcast of 8 bytes", "barrier"]),
        ("mismatch-barrier", &["mismatched collectives", "barrier"]),
        ("panic", &["rank 1 on", "panicked: a deliberate panic"]),
    ];
    for (case, parts) in faults {
        Job::conformance(2).arg(case).run().exited(1).said(parts);
        Job::conformance(2).flags(UDP).arg(case).run().exited(1).said(parts);
    }
}

/// Runs checksummed traffic under a timer signal while ranks are stopped and resumed at random.
fn soak(job: Job) {
    const RANKS: u32 = 4;
    let time = soak_time().unwrap_or(Duration::from_secs(1));
    let job = job.arg("soak").env("GASLINE_TEST_SECONDS", time.as_secs_f64().to_string());
    let mut running = job.limit(time + Duration::from_secs(120)).start();
    running.wait_for_output("soaking", RANKS as usize);
    let mut random = fastrand::Rng::with_seed(7);
    running.wait_until(|running| {
        if let Some(rank) = running.rank_pid(random.u32(0..RANKS))
            && kill(rank, Signal::SIGSTOP).is_ok()
        {
            std::thread::sleep(Duration::from_millis(random.u64(0..40)));
            kill(rank, Signal::SIGCONT).unwrap();
            std::thread::sleep(Duration::from_millis(random.u64(0..80)));
        }
        running.stdout().contains("rounds")
    });
    running.wait().conformed();
}

#[test]
fn soak_smp() {
    soak(Job::conformance(4));
}

#[test]
fn soak_udp_with_loss_and_the_smallest_buffers() {
    let lossy = "ip link set lo up && nft 'table inet t { chain c { type filter hook input \
                 priority 0; meta l4proto udp numgen random mod 100 < 2 drop; }; }' && exec \"$@\"";
    let job = Job::conformance(4).flags(MIXED).env("GASLINE_SMALL_BUFFERS", "1");
    soak(job.under(["unshare", "-rn", "sh", "-c", lossy, "sh"]));
}

#[test]
fn soak_ofi_with_the_smallest_buffers() {
    let job = Job::conformance(4).flags(["--conduit", "ofi", "--pshm-size", "2"]);
    soak(job.env("FI_PROVIDER", "tcp;ofi_rxm").env("GASLINE_SMALL_BUFFERS", "1"));
}
