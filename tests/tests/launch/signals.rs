//! Signals that are passed on to the ranks, and the grace period.

use gasline_tests::{Job, Running, Scratch};
use nix::sys::signal::Signal::{self, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::signal::{kill, killpg};
use nix::unistd::Pid;

use crate::{UDP, bare, on_two_hosts, ranks, script};

type Send = fn(Pid, Signal) -> nix::Result<()>;

/// Starts `job` with a grace period that outlasts any test, and waits for `count` ranks.
#[track_caller]
fn patient(job: Job, scratch: &Scratch, count: usize) -> Running {
    let mut job = job.env("GASLINE_GRACE", "1000").directory(scratch.path()).start();
    job.wait_for_output("up", count);
    job
}

#[test]
fn ranks_that_catch_a_signal_get_it_once_and_have_time_to_save() {
    let wrapped = script(4, r#""$0" catch 4; true"#);
    let cases = [
        (ranks(4, "catch 4"), kill as Send, SIGTERM),
        (ranks(4, "catch 4"), killpg, SIGINT),
        (on_two_hosts(ranks(4, "catch 4").flags(UDP)), killpg, SIGTERM),
        (bare("catch 4").env("GASNET_PSHM_NODES", "4"), kill, SIGINT),
        (on_two_hosts(wrapped.clone()), kill, SIGINT),
        // The signal kills this wrapper.
        (wrapped, killpg, SIGTERM),
    ];
    let scratch = Scratch::default();
    let jobs = cases.map(|(job, send, signal)| {
        let mut job = patient(job, &scratch, 4);
        send(job.pid(), signal).unwrap();
        job.wait_for_output("caught", 4);
        (job, signal)
    });
    scratch.file("save", "");
    for (job, signal) in jobs {
        let ended = job.wait();
        ended
            .exited(128 + signal as i32)
            .printed(&format!("caught {signal}"), 4)
            .printed("saved", 4);
        ended.said_only(&["launcher", signal.as_str()]);
    }
}

#[test]
fn two_signals_at_once_each_arrive_once() {
    let scratch = Scratch::default();
    let mut job = patient(ranks(2, "catch 2"), &scratch, 2);
    [SIGUSR2, SIGTERM].into_iter().for_each(|signal| killpg(job.pid(), signal).unwrap());
    job.wait_for_output("caught", 4);
    scratch.file("save", "");
    job.wait().exited(143).printed("caught SIGUSR2", 2).printed("caught SIGTERM", 2);
}

#[test]
fn ranks_that_catch_nothing_get_no_grace() {
    let scratch = Scratch::default();
    for signal in [SIGTERM, SIGINT] {
        let unjoined = script(2, "sh -c 'echo up; exec sleep 1000'; true");
        for job in [ranks(2, "catch 0"), script(2, r#""$0" catch 0; sleep 1000"#), unjoined] {
            let job = patient(job, &scratch, 2);
            kill(job.pid(), signal).unwrap();
            job.wait().exited(128 + signal as i32);
        }
    }

    let mixed = on_two_hosts(ranks(4, "catch 1")).flags(UDP).flags(["--progress", "off"]);
    let mut job = patient(mixed, &scratch, 4);
    kill(job.pid(), SIGTERM).unwrap();
    job.wait_for_output("caught", 1);
    job.wait_until(|job| (1..4).all(|rank| job.rank_pid(rank).is_none()));
    scratch.file("save", "");
    job.wait().exited(143).printed("saved", 1);
}

#[test]
fn a_script_that_traps_a_signal_gets_it() {
    let trap = "trap 'sleep 1.5; echo saved; exit' TERM";
    let scratch = Scratch::default();
    let jobs = ["sh -c 'echo up; exec sleep 1000'", r#""$0" catch 0"#].map(|command| {
        let job = patient(script(2, &format!("{trap}; {command}")), &scratch, 2);
        kill(job.pid(), SIGTERM).unwrap();
        job
    });
    jobs.into_iter().for_each(|job| _ = job.wait().exited(143).printed("saved", 2));
}

#[test]
fn the_grace_period_ends_by_itself_or_at_a_second_signal() {
    let scratch = Scratch::default();
    let mut job = patient(on_two_hosts(ranks(2, "catch 2")), &scratch, 2);
    kill(job.pid(), SIGTERM).unwrap();
    job.wait_for_output("caught", 2);
    kill(job.pid(), SIGINT).unwrap();
    job.wait().exited(143).printed("saved", 0);

    for grace in ["0.3", "0"] {
        let job = patient(ranks(2, "catch 2").flags(["--grace", grace]), &scratch, 2);
        kill(job.pid(), SIGTERM).unwrap();
        job.wait().exited(143).printed("saved", 0).said_only(&["ranks 0-1", "GASLINE_GRACE"]);
    }
    ranks(2, "hello").env("GASLINE_GRACE", "soon").run().exited(2).said_only(&["GASLINE_GRACE"]);
}

#[test]
fn user_signals_reach_only_the_ranks_that_catch_them_and_end_nothing() {
    let scratch = Scratch::default();
    let mut job = patient(on_two_hosts(script(4, r#""$0" catch 3; exit $?"#)), &scratch, 4);
    for (sent, signal) in [(1, SIGUSR2), (2, SIGUSR2), (1, SIGUSR1)] {
        kill(job.pid(), signal).unwrap();
        job.wait_for_output(signal.as_str(), 3 * sent);
    }
    job.wait_until(|job| job.stderr().contains("what the ranks are waiting for"));
    scratch.file("save", "");
    job.wait().succeeded().printed("caught", 9);
}
