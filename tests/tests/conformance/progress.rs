use gasline_tests::Job;

use crate::{MIXED, UDP};

#[test]
fn a_rank_that_never_polls_answers_neighbours_and_the_network() {
    Job::conformance(4).flags(MIXED).arg("computing").run().conformed();
}

#[test]
fn a_packed_message_leaves_with_no_further_call() {
    Job::conformance(2).flags(UDP).arg("held").run().conformed();
}

#[test]
fn only_the_handlers_mode_runs_handlers_on_the_thread() {
    for (mode, threads) in [("runtime", "threads 2"), ("off", "threads 1")] {
        let job = Job::conformance(4).flags(MIXED).flags(["--progress", mode]);
        job.args(["handlers-wait", "threads"]).run().conformed().printed(threads, 4);
    }
}

/// The bound tells sleeping from spinning. The figure itself is a benchmark's business.
#[test]
fn an_idle_or_waiting_rank_sleeps() {
    for (mode, ranks) in [("handlers", 3), ("runtime", 3), ("off", 3), ("runtime", 2)] {
        let ended = Job::conformance(ranks)
            .flags(MIXED)
            .flags(["--progress", mode])
            .args(["idle", "owing"])
            .run();
        let lines = ended.conformed().printed("%", 2 * ranks as usize).stdout.lines();
        let mut shares = lines.filter_map(|line| line.strip_prefix("idle ")?.strip_suffix('%'));
        ended.check(shares.all(|share| share.parse::<f64>().unwrap() < 15.0), "a rank spun");
    }
}

#[test]
fn with_no_thread_every_kind_of_call_serves_a_quiet_network() {
    let job = Job::conformance(3).flags(MIXED).flags(["--progress", "off"]);
    job.args(["rare-polls", "only-sending"]).run().conformed();
}

#[test]
fn a_busy_progress_thread_hears_of_the_end_and_flushes() {
    Job::conformance(2).arg("busy-end").run().succeeded().printed("buffered", 1);
}
