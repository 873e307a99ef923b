use gasline_tests::{Job, program};

use crate::{MIXED, UDP};

#[test]
fn a_bare_program_is_a_job_of_one_rank() {
    Job::bare(program("conformance")).run().conformed();
}

#[test]
fn smp() {
    for ranks in [2, 5] {
        let ended = Job::conformance(ranks).flags(["--conduit", "smp"]).run();
        assert!(ended.conformed().counted("pshm", "requests") > 0);
    }
}

#[test]
fn udp_alone() {
    let ended = Job::conformance(3).flags(UDP).run();
    assert!(ended.conformed().counted("udp", "emulated_ops") > 0);
    assert_eq!(ended.counted("udp", "messages"), ended.counted("udp", "received_messages"));
}

#[test]
fn udp_beside_shared_memory() {
    let ended = Job::conformance(5).flags(MIXED).run();
    assert!(
        ended.conformed().counted("udp", "requests") > 0 && ended.counted("pshm", "requests") > 0
    );
}

#[test]
fn each_progress_mode() {
    for mode in ["runtime", "off"] {
        Job::conformance(4).flags(MIXED).flags(["--progress", mode]).run().conformed();
    }
}

#[test]
fn several_channels() {
    for mode in ["handlers", "runtime", "off"] {
        let job = Job::conformance(3).flags(MIXED).flags(["--progress", mode]);
        let ended = job.env("GASLINE_CHANNELS", "3").run();
        assert_eq!(ended.conformed().counted("udp", "channels_used"), 9);
    }
}

#[test]
fn the_smallest_buffers() {
    Job::conformance(4).flags(MIXED).env("GASLINE_SMALL_BUFFERS", "1").run().conformed();
}

#[test]
fn trees_of_several_levels() {
    let cases = ["collectives", "teams"];
    Job::conformance(11).args(cases).run().conformed();
    Job::conformance(11).flags(MIXED).args(cases).run().conformed();
}

#[test]
fn floods_with_more_senders_than_lanes() {
    for ranks in [8, 32] {
        Job::conformance(ranks).arg("flood").run().conformed();
    }
    Job::conformance(32).flags(["--pshm-size", "12"]).arg("flood").run().conformed();
}

#[test]
fn many_ranks() {
    Job::conformance(256).arg("exchange").run().conformed();
    Job::conformance(256).flags(["--pshm-size", "16"]).arg("exchange").run().conformed();
}

#[test]
fn the_network_stays_closed_among_neighbours() {
    let ended = Job::conformance(2).flags(["--conduit", "udp"]).arg("messages").run();
    ended.conformed().check(!ended.stderr.contains("stats: udp"), "udp was opened");
}

#[test]
fn an_explicit_conduit_never_falls_back() {
    let ended = Job::conformance(2).flags(["--conduit", "smp", "--no-pshm"]).run();
    ended.exited(1).check(ended.stderr.contains("leave out --no-pshm"), "it gave no remedy");
}
