//! Every way in which a job ends.

use gasline_tests::{Ended, Job, Scratch};
use nix::sys::signal::{Signal, kill, killpg};

use crate::{UDP, bare, hydra, mpirun, on_two_hosts, ranks, script};

/// Runs `job` in a directory of its own, and checks that `count` ranks flushed all their streams.
#[track_caller]
fn flushed(job: Job, count: usize) -> Ended {
    let scratch = Scratch::default();
    let ended = job.env("GASNET_EXITTIMEOUT", "0.5").directory(scratch.path()).run();
    let files = std::fs::read_dir(scratch.path()).unwrap().flatten();
    let full = files.filter(|file| std::fs::read(file.path()).unwrap() == b"[in a file]").count();
    ended.printed("[from C]", count).printed("[from Rust]", count);
    ended.check(full == count, &format!("flushed {full} files, not {count}"));
    ended
}

#[test]
fn one_ranks_exit_ends_the_job_and_every_rank_flushes() {
    for (action, flags) in [
        ("exit 3 wait", &[][..]),
        ("exit 3 wait", &["--progress", "off"]),
        ("exit 3 read", &[]),
        ("handler 3 compute", UDP),
        ("handler 3 wait", &["--progress", "runtime"]),
        ("threads 3 compute", &[]),
    ] {
        let ended = flushed(ranks(3, &format!("end {action}")).flags(flags), 3);
        ended.exited(3).said_only(&["rank 1 on ", "status 3"]);
    }
    flushed(on_two_hosts(ranks(4, "end exit 3 compute")), 4).exited(3).said_only(&["rank 1 on a"]);
    flushed(bare("end exit 3 compute").env("GASNET_PSHM_NODES", "3"), 3).exited(3);
}

fn in_scratch(job: Job) -> Ended {
    let scratch = Scratch::default();
    job.directory(scratch.path()).run()
}

#[test]
fn returning_from_main_ends_the_job() {
    for (how, status, meanwhile) in [
        ("return", 0, "poll"),
        ("return", 0, "too"),
        ("return", 9, "wait"),
        ("return", 9, "too"),
        ("c-threads", 9, "compute"),
    ] {
        let ended = in_scratch(ranks(3, &format!("end {how} {status} {meanwhile}")));
        ended.exited(status).printed("[from C]", 3);
        ended.check(
            ended.stderr.lines().count() == usize::from(status != 0),
            "said too much or little",
        );
    }
}

#[test]
fn an_exit_with_0_inside_run_counts_as_a_return() {
    let run = |then: &str| ranks(3, &format!("exit-inside-run {then}")).flags(UDP).start();
    let [returns, polls, waits] = ["return", "poll", "barrier"].map(run).map(|job| job.wait());
    returns.succeeded().printed("answer 42", 2).printed("after the job", 2);
    polls.succeeded().printed("answer 42", 2).printed("after the job", 0);
    waits.exited(1).said_only(&["rank 1 has ended", "called barrier"]);
}

#[test]
fn an_exit_with_0_inside_a_task_does_not_wait_for_that_task() {
    ranks(3, "exit-inside-task").flags(UDP).run().succeeded().printed("<called>", 3);
}

#[test]
fn a_computing_rank_with_no_thread_keeps_its_output() {
    let ended = in_scratch(ranks(3, "end exit 4 compute").flags(["--progress", "off"]));
    ended.exited(4).printed("[from C]", 3).said_only(&["rank 1 on "]);
}

#[test]
fn a_fault_that_every_rank_meets_is_told_once() {
    flushed(ranks(6, "end fatal 1 too"), 6).exited(1).said_only(&["rank ", "out of cheese"]);
    ranks(6, "churn").flags(["--conduit", "pigeon"]).run().exited(1).said_only(&["pigeon"]);
}

#[test]
fn a_rank_that_dies_is_named_and_the_others_flush() {
    let killed = in_scratch(ranks(3, "end signal 9 wait").flags(UDP));
    killed.exited(137).printed("[from C]", 2).said_only(&["rank 1 on ", " killed by SIGKILL"]);
    in_scratch(ranks(3, "end abrupt 8 wait")).exited(8).said_only(&["rank 1 on ", "status 8"]);
}

#[test]
fn a_wrapper_cannot_hide_a_death() {
    let wrapped = |after| in_scratch(script(2, &format!(r#""$0" end signal 9 wait; {after}"#)));
    wrapped("exit $?").exited(137).said(&["rank 1 on ", "killed by SIGKILL"]);
    for after in ["true", "sleep 1000"] {
        wrapped(after).exited(1).said(&["rank 1 on ", "abruptly"]);
    }
}

#[test]
fn wrappers_may_finish_after_a_success_and_their_leftovers_are_killed() {
    let job = script(2, r#"setsid sleep 1000 & "$0" hurry 0 && sleep 1.2 && echo tidied"#);
    job.run().succeeded().printed("tidied", 2);
}

#[test]
fn a_rank_that_has_exited_still_answers() {
    for flags in [&[], UDP] {
        ranks(3, "straggle").flags(flags).run().succeeded().printed("answered", 2);
    }
}

#[test]
fn ranks_that_have_finished_outlive_each_other() {
    ranks(3, "outlive").run().exited(6).printed("still here", 2).said_only(&["rank 0 on "]);
}

#[test]
fn a_ranks_children_do_not_end_the_job() {
    for flags in [&[], UDP] {
        ranks(2, "children").flags(flags).run().succeeded().printed("unharmed", 2);
    }
}

#[test]
fn the_library_catches_no_signal_and_starts_only_the_progress_thread() {
    ranks(2, "footprint").run().succeeded().printed("threads 2, caught 0", 2);
    ranks(2, "footprint")
        .flags(["--progress", "off"])
        .run()
        .succeeded()
        .printed("threads 1, caught 0", 2);
}

#[test]
fn killing_the_launcher_leaves_nothing() {
    let stubborn = script(4, r#"trap '' TERM HUP; setsid sleep 1000 & "$0" hang; sleep 1000"#);
    let forked = bare("hang").env("GASNET_PSHM_NODES", "4");
    for job in [stubborn.clone(), on_two_hosts(stubborn), forked] {
        for send in [kill, killpg] {
            let mut job = job.clone().start();
            job.wait_for_output("up", 4);
            send(job.pid(), Signal::SIGKILL).unwrap();
            job.wait().exited(-9);
        }
    }
}

#[test]
fn killing_the_agent_leaves_nothing() {
    let mut job = script(2, r#"setsid sleep 1000 & "$0" hang; sleep 1000"#).start();
    job.wait_for_output("up", 2);
    let children =
        std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.pid())).unwrap();
    kill(nix::unistd::Pid::from_raw(children.trim().parse().unwrap()), Signal::SIGKILL).unwrap();
    job.wait().exited(137).said_only(&["ranks 0-1 on ", "SIGKILL"]);
}

#[test]
fn an_interrupt_ends_the_job_with_one_line() {
    // A terminal sends its interrupt to the whole group.
    for (send, signal) in [(killpg as fn(_, _) -> _, Signal::SIGINT), (kill, Signal::SIGTERM)] {
        for job in [ranks(4, "hang"), on_two_hosts(ranks(4, "hang"))] {
            let mut job = job.start();
            job.wait_for_output("up", 4);
            send(job.pid(), signal).unwrap();
            job.wait().exited(128 + signal as i32).said_only(&["launcher", signal.as_str()]);
        }
    }
}

#[test]
fn jobs_end_the_same_way_under_other_launchers() {
    for launcher in [hydra, mpirun] {
        flushed(launcher(3, bare("end exit 0 compute")), 3).succeeded();
        flushed(launcher(3, bare("end handler 3 wait").env("GASLINE_NO_PSHM", "1")), 3).exited(3);
        in_scratch(launcher(3, bare("end fatal 1 too"))).exited(1).said(&["out of cheese"]);
        let deaf = bare("end exit 4 compute").env("GASLINE_PROGRESS", "off");
        in_scratch(launcher(3, deaf)).exited(4).printed("[from C]", 3);
        for action in ["hurry 0", "hurry 2", "finish 1"] {
            launcher(3, bare(action)).run().succeeded();
        }
    }
}
