//! Hang reports, logs, timelines, `gasline info`, and the limits that it checks.

use std::path::{Path, PathBuf};

use gasline_tests::{Job, Scratch, launcher};
use nix::sys::signal::{Signal, kill};
use serde_json::Value;

use crate::{UDP, bare, hydra, on_two_hosts, ranks, shell};

#[test]
fn a_signal_asks_for_a_report_and_a_stopped_rank_ends_nothing() {
    let mut job = ranks(4, "hang").flags(UDP).start();
    job.wait_for_output("up", 4);
    let launcher = job.pid();
    let ask_until = |job: &mut gasline_tests::Running, text: &str| {
        job.wait_until(|job| {
            kill(launcher, Signal::SIGUSR1).is_err() || job.stderr().contains(text)
        });
    };
    ask_until(&mut job, "barrier");
    kill(job.rank_pid(3).unwrap(), Signal::SIGSTOP).unwrap();
    ask_until(&mut job, "rank 3: no answer");
    kill(launcher, Signal::SIGQUIT).unwrap();
    job.wait().exited(131).said(&["SIGQUIT"]);
}

#[test]
fn a_timeout_says_who_is_missing_in_a_few_lines() {
    let ended = on_two_hosts(ranks(16, "hang")).flags(["--timeout", "3"]).run();
    ended.exited(124).said(&["timed out after 3 s"]).said(&["barrier", "rank 15"]);
    ended.check(ended.stderr.lines().count() <= 12, "gave a long report");
}

#[test]
fn the_log_is_by_rank_and_filtered() {
    let logged = |filter| ranks(2, "attach 1M").env("GASLINE_LOG", filter).run();
    logged("debug")
        .succeeded()
        .said(&["rank 0 ", "DEBUG", "started"])
        .said(&["rank 1 ", "started"]);
    logged("gasline::segment=trace").succeeded().said(&["rank 1 ", "attach", "took="]);
    let quiet = logged("warn");
    quiet.succeeded().check(quiet.stderr.is_empty(), "logged");
    logged("gasline=loud").exited(1).said_only(&["GASLINE_LOG"]);
}

/// How many events of a timeline have this phase and name.
fn count(path: &Path, phase: &str, name: &str) -> usize {
    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    events.iter().filter(|event| event["ph"] == phase && event["name"] == name).count()
}

#[test]
fn a_timeline_holds_every_ranks_handlers_and_collectives() {
    let scratch = Scratch::default();
    let path = scratch.path().join("trace.json");
    let traced = |job: Job| job.flags(["--trace"]).flags([&path]).directory(scratch.path()).run();
    traced(on_two_hosts(ranks(4, "attach 1M"))).succeeded();
    assert_eq!(count(&path, "M", "process_name"), 4);
    assert_eq!([200, 201].map(|index| count(&path, "X", &format!("handler {index}"))), [16, 16]);
    assert!(count(&path, "b", "barrier") >= 4);
    assert_eq!(count(&path, "b", "barrier"), count(&path, "e", "barrier"));

    traced(ranks(3, "end exit 3 compute")).exited(3);
    assert_eq!(count(&path, "X", "start"), 3);

    hydra(2, bare("attach 1M")).env("GASLINE_TRACE", &path).run().succeeded();
    assert_eq!(count(&path.with_added_extension("1"), "X", "handler 200"), 2);
    ranks(2, "hang").flags(["--trace", "/no/such"]).run().exited(2).said_only(&["/no/such"]);
}

#[test]
fn info_lists_conduits_and_says_how_to_mend_trouble() {
    let plain = Job::bare(launcher()).arg("info").run();
    plain.succeeded().printed("smp  usable", 1).printed("udp  usable", 1).printed("  ibv  ", 1);
    let troubled =
        shell("ulimit -n 100 -v 4000000; GASLINE_STAST=1 GASLINE_PROGRESS=on $gasline info").run();
    for advice in ["ulimit -Hn", "ulimit -v", "did you mean GASLINE_STATS?", "no job will start"] {
        troubled.succeeded().printed(advice, 1);
    }
}

#[test]
fn segments_follow_the_limits() {
    ranks(2, "attach 900T").run().exited(1).said_only(&["attach", "ask for less"]);
    ranks(4, "attach most").run().succeeded();
    let capped = ranks(2, "attach most").env("GASNET_MAX_SEGSIZE", "64MB/H");
    capped.run().succeeded().printed("attached 32 MiB", 2);
    shell("ulimit -v 4000000; $gasline run -n 4 $ranks attach most").run().succeeded();
}

/// A control group with one limit, in whichever version has the controller.
struct Cgroup(PathBuf);

impl Cgroup {
    fn new(controller: &str, [v1, v2]: [&str; 2], limit: &str) -> Self {
        let (root, name) = (
            Path::new("/sys/fs/cgroup"),
            format!("gasline-test-{controller}-{}", std::process::id()),
        );
        let is_v1 = !root.join("cgroup.controllers").exists();
        let group = Self(if is_v1 { root.join(controller) } else { root.into() }.join(name));
        std::fs::create_dir(&group.0).expect("root can make a cgroup");
        std::fs::write(group.0.join(if is_v1 { v1 } else { v2 }), limit)
            .expect("the controller is enabled");
        group
    }

    fn run(&self, commands: &str) -> gasline_tests::Ended {
        shell(&format!("echo $$ >$group/cgroup.procs && {commands}")).env("group", &self.0).run()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.0);
    }
}

#[test]
fn a_cgroups_limits_are_seen() {
    let memory = Cgroup::new("memory", ["memory.limit_in_bytes", "memory.max"], "500M");
    memory.run("$gasline run -n 4 $ranks attach most").succeeded().printed("attached 100 MiB", 4);
    let cpu = Cgroup::new("cpu", ["cpu.cfs_quota_us", "cpu.max"], "50000");
    let ended = cpu.run("$gasline info && $gasline run -n 4 $ranks attach 1M");
    ended.succeeded().printed("the time of 0.5 of", 1).printed("attached", 4);
}
