//! The conformance suite on soft-RoCE.

use std::time::Duration;

use gasline_tests::Job;

use crate::vm::guest;

fn suite(ranks: u32, conduit: &str) -> Job {
    Job::conformance(ranks).flags(["--conduit", conduit]).limit(Duration::from_secs(360))
}

#[test]
fn ibv_alone() {
    guest(|| {
        let ended = suite(2, "ibv").flags(["--no-pshm"]).run();
        ended.conformed();
        for counter in ["writes", "reads", "atomics", "striped", "bounced", "pins"] {
            ended.check(ended.counted("ibv", counter) > 0, &format!("counted no {counter}"));
        }
        assert_eq!(ended.counted("ibv", "sends"), ended.counted("ibv", "received_messages"));
    });
}

#[test]
fn ibv_beside_shared_memory() {
    guest(|| {
        let ended = suite(3, "ibv").flags(["--pshm-size", "2"]).run();
        assert!(ended.conformed().counted("ibv", "requests") > 0);
        assert!(ended.counted("pshm", "requests") > 0);
        assert!(ended.counted("ibv", "atomics") > 0);
    });
}

#[test]
fn ibv_with_the_smallest_buffers() {
    guest(|| {
        // The other cases move so many small messages that they would take the emulator a minute.
        let cases = ["longs", "try-send", "put-get", "many-puts", "signal", "visibility"];
        let job = suite(3, "ibv").flags(["--no-pshm"]).args(cases);
        job.env("GASLINE_SMALL_BUFFERS", "1").run().conformed();
    });
}

#[test]
fn ibv_on_several_channels() {
    guest(|| {
        let job = suite(2, "ibv").flags(["--no-pshm"]).args(["put-get", "endpoints", "flood"]);
        let ended = job.env("GASLINE_CHANNELS", "2").run();
        assert_eq!(ended.conformed().counted("ibv", "channels_used"), 4);
    });
}

#[test]
fn ofi_on_verbs() {
    guest(|| {
        let ended = suite(2, "ofi").flags(["--no-pshm"]).env("FI_PROVIDER", "verbs;ofi_rxm").run();
        assert!(ended.conformed().counted("ofi", "rdma_ops") > 0);
        // A read is late only if the queue had no room for it.
        assert!(ended.counted("ofi", "late_read_backs") < ended.counted("ofi", "read_backs") / 2);
    });
}
