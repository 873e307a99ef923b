//! Registering memory on soft-RoCE, which pins for real: a stale registration gives wrong data.

use gasline_tests::Job;

use crate::vm::{guest, reconfigure};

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

/// The pool is the whole machine's, so only the guest's is ours to fill.
#[test]
fn segments_come_from_a_pool_of_huge_pages_that_has_room_for_them() {
    guest(|| {
        let _pool =
            reconfigure("echo 10 >/proc/sys/vm/nr_hugepages", "echo 0 >/proc/sys/vm/nr_hugepages");
        let near = |ranks| Job::conformance(ranks).arg("huge-pages");
        near(2).run().conformed().printed("pooled 16 MiB", 2);
        near(2).env("GASLINE_HUGE_PAGES", "1").run().conformed().printed("pooled 16 MiB", 2);
        near(2).env("GASLINE_HUGE_PAGES", "0").run().conformed().printed("pooled 0 MiB", 2);
        near(3).run().conformed().printed("pooled 0 MiB", 3);
        job().arg("huge-pages").run().conformed().printed("pooled 8 MiB", 2);
    });
}
