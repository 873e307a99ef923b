//! A healthy job under load: on each kind of path, in each progress mode.

use gasline_tests::Job;

use crate::UDP;

const CASES: [&str; 5] =
    ["many-collectives", "new-teams", "unread-replies", "stopped-peer", "blocked-handler"];

fn in_each_mode(job: impl Fn() -> Job) {
    for mode in ["handlers", "runtime", "off"] {
        job().flags(["--progress", mode]).args(CASES).run().conformed();
    }
}

#[test]
fn smp() {
    in_each_mode(|| Job::conformance(3));
}

#[test]
fn udp() {
    in_each_mode(|| Job::conformance(3).flags(UDP));
}

#[test]
fn ofi() {
    in_each_mode(|| {
        Job::conformance(3)
            .flags(["--conduit", "ofi", "--no-pshm"])
            .env("FI_PROVIDER", "tcp;ofi_rxm")
    });
}
