//! Registering memory on soft-RoCE, which pins for real: a stale registration gives wrong data.

use gasline_tests::Job;

use crate::vm::guest;

fn job() -> Job {
    Job::conformance(2).flags(["--conduit", "ibv", "--no-pshm"])
}

#[test]
fn a_working_set_is_registered_once_with_each_adapter_whatever_the_channels() {
    guest(|| {
        for channels in ["1", "4"] {
            let ended = job().args(["untouched", "passes"]).env("GASLINE_CHANNELS", channels).run();
            // Two ranks each have 8 MiB registered with two adapters.
            assert_eq!(ended.conformed().counted("ibv", "registered_bytes"), 32 << 20);
        }
    });
}

#[test]
fn no_registration_outlives_its_pages() {
    guest(|| {
        job().args(["kept-buffers", "changed-buffers", "racing-unmaps"]).run().conformed();
        job().arg("everything").run().conformed();
        job().arg("freed-pages").run().conformed();
    });
}
