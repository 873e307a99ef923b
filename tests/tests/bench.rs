//! `gasline bench` with real jobs. It needs root, iproute2 and libfabric.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use gasline_tests::{Ended, Job, Running, Scratch, launcher};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

/// `gasline bench` with a network of its own that has only loopback.
fn bench(flags: &str) -> Job {
    Job::bare(launcher()).arg("bench").args(flags.split_whitespace()).offline()
}

/// With a limit so generous that even a busy machine skips nothing.
fn quick(flags: &str) -> Job {
    bench(&format!("--quick --seconds 3000 {flags}")).limit(Duration::from_secs(600))
}

fn printed_json(ended: &Ended) -> Value {
    serde_json::from_str(&ended.stdout).expect("standard output is JSON alone")
}

/// One field of each item in a list.
fn each(list: &Value, field: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

/// Waits for `rank` of a job that measures, and returns it with the addresses of the segments.
fn attached(job: &mut Running, rank: u32) -> (Pid, std::ops::Range<u64>) {
    let find = |job: &Running| {
        let pid = job.rank_pid(rank)?;
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
        let line = maps.lines().find(|line| line.contains("gasline-segments"))?;
        let mut ends = line.split(['-', ' ']).map(|end| u64::from_str_radix(end, 16).ok());
        Some((pid, ends.next()??..ends.next()??))
    };
    let mut found = None;
    job.wait_until(|job| {
        found = find(job);
        found.is_some()
    });
    found.unwrap()
}

#[test]
fn every_setup_is_measured_and_written_in_every_format() {
    let scratch = Scratch::default();
    let read = |name| std::fs::read_to_string(scratch.path().join(name)).unwrap();
    let outputs = "--json a.json --csv a.csv --report a.html --plot a.svg";
    let job = quick(&format!("--conduit smp,udp,ofi --sizes 3,64K,100000 {outputs}"));
    let rename = r#"echo '<script>&"x' >/proc/sys/kernel/hostname && exec "$@""#;
    let ended =
        job.under(["unshare", "-u", "sh", "-c", rename, "sh"]).directory(scratch.path()).run();
    ended.succeeded().said(&["[15/15]"]).printed("Skipped", 0).printed("Medians in each setup", 1);

    let results: Value = serde_json::from_str(&read("a.json")).unwrap();
    assert_eq!(each(&results["machine"]["hosts"], "name"), ["<script>&\"x"]);
    let runs = results["runs"].as_array().unwrap();
    let mut count = 0;
    assert_eq!((runs.len(), &results["format"]), (15, &json!(1)));
    for run in runs {
        let names = each(&run["rows"], "name");
        let mut wanted = vec!["am_short", "put", "put_stream", "fetch_add", "barrier", "busy_am"];
        if run["full"] == true {
            wanted.extend([
                "am_long_stream",
                "all_to_all",
                "am_2_threads",
                "inject_2_threads",
                "late_put",
                "burst_then_compute",
                "am_after_polling",
                "gather",
                "lone_am_neighbours",
                "put_safe",
                "serde_plain",
                "array_gather",
                "gups",
                "sort",
            ]);
        }
        assert!(wanted.into_iter().all(|name| names.contains(&json!(name))), "{run}");
        for row in run["rows"].as_array().unwrap() {
            let [median, p99] = ["median_ns", "p99_ns"].map(|field| row[field].as_f64().unwrap());
            assert!(0.0 < median && median <= p99, "{row}");
            count += 1;
        }
    }
    assert_eq!(read("a.csv").lines().count(), 1 + count);
    let page = read("a.html");
    assert!(page.contains("&lt;script&gt;&amp;&quot;x") && !page.contains("<script"));
    assert!(page.matches("<svg").count() > 20 && read("a.svg").contains(">ofi</text>"));
    // ofi describes itself in several lines, and a line break is not printable.
    for shown in [&page, &ended.stdout] {
        assert!(shown.contains("; chose the first") && !shown.contains('\u{fffd}'), "{shown}");
    }

    let opening: Vec<_> =
        ended.stdout.lines().take_while(|line| !line.contains("  host ")).collect();
    assert!(
        opening.len() < 24 && opening.iter().all(|line| line.chars().count() <= 80),
        "{opening:?}"
    );
    assert!(opening.iter().any(|line| line.starts_with("  put_stream 100000 B ")), "{opening:?}");

    let again = |flags| bench(flags).directory(scratch.path()).run();
    assert_eq!(again("--from a.json").succeeded().stdout, ended.stdout);
    again("--compare a.json a.json").succeeded().printed(&format!("of {count} ratios: 1.00"), 1);
}

#[test]
fn a_setup_is_timed_by_several_jobs() {
    let mut job = bench("--conduit smp --progress off --only put --sizes 8 --seconds 20").start();
    let (first, _) = attached(&mut job, 0);
    job.wait_until(|job| job.rank_pid(0).is_some_and(|pid| pid != first));
    kill(job.pid(), Signal::SIGKILL).unwrap();
    job.wait().exited(-9);
}

#[test]
fn a_setup_reaches_the_ranks() {
    // Only a network that is open has counters.
    let ended = quick("--stats --only am_short --progress off").env("GASLINE_CONDUIT", "udp").run();
    ended.succeeded().said(&["[2/2] udp, PSHM on"]).said(&["rank 1 stats: udp"]);

    let ended = quick("--conduit smp --only busy_am --json -").run();
    let runs = &printed_json(ended.succeeded())["runs"];
    assert_eq!(each(runs, "progress"), ["handlers", "runtime", "off"]);
    assert_eq!(each(runs, "full"), [true, false, false]);
}

#[test]
fn ranks_may_be_on_several_hosts() {
    let job = quick("--hosts a:2,b --conduit smp,udp --progress off --sizes 8,5000 --json -");
    let ended = job.args(["--rsh", r#"sh -c 'echo Welcome; exec sh -c "$1"'"#]).run();
    let results = printed_json(ended.succeeded());
    assert_eq!(each(&results["machine"]["hosts"], "name"), ["a", "b"]);
    assert_eq!(each(&results["machine"]["hosts"], "ranks"), [2, 1]);
    assert_eq!(each(&results["runs"], "pshm"), [true, false]);
    let why = "it needs one host, and the ranks are on 2";
    assert_eq!(results["skipped"], json!([{"what": "smp", "why": why}]));

    let refused = quick("--hosts a,b").args(["--rsh", "sh -c 'echo no route >&2; exit 255'"]).run();
    refused.exited(2).said_only(&["no route", "255"]);
}

#[test]
fn wrong_data_fails_the_run() {
    let spoil = |row: &str| {
        let flags = "--conduit smp --progress off --seconds 100 --sizes 8 --only";
        let mut job = bench(&format!("{flags} {row}")).start();
        let (pid, segments) = attached(&mut job, 0);
        let memory = std::fs::File::options().write(true).open(format!("/proc/{pid}/mem")).unwrap();
        let mut junk = vec![0u8; (segments.end - segments.start) as usize];
        job.wait_until(|_| {
            let next = junk[0].wrapping_add(1);
            junk.fill(next);
            memory.write_all_at(&junk, segments.start).is_err()
        });
        job.wait().exited(1).printed("Failed", 1).printed("wrong data", 1);
    };
    std::thread::scope(|scope| {
        for row in ["am_medium", "am_long_stream", "put", "get", "fetch_add"] {
            scope.spawn(move || spoil(row));
        }
    });
}

#[test]
fn a_job_that_dies_is_reported_and_the_next_one_runs() {
    let mut job = bench("--conduit smp --only busy_am --seconds 3000").start();
    let (pid, _) = attached(&mut job, 1);
    kill(pid, Signal::SIGKILL).unwrap();
    job.wait_until(|job| job.stderr().contains("[2/3]"));
    // Killing the command itself must leave nothing, which `wait` checks.
    attached(&mut job, 1);
    kill(job.pid(), Signal::SIGKILL).unwrap();
    job.wait().exited(-9);

    let mut job = bench("--conduit smp --progress off --only busy_am --seconds 3000").start();
    kill(attached(&mut job, 1).0, Signal::SIGKILL).unwrap();
    job.wait().exited(1).printed("smp, PSHM on, progress off: rank 1 on ", 1).printed("SIGKILL", 1);
}

#[test]
fn a_job_that_hangs_is_ended_and_named() {
    let mut job = bench("--conduit smp --progress off --only busy_am --seconds 20").start();
    kill(attached(&mut job, 1).0, Signal::SIGSTOP).unwrap();
    job.wait().exited(1).printed("Skipped", 1).printed("raise --seconds", 1);
}

#[test]
fn bad_input_is_refused_before_any_measuring() {
    let scratch = Scratch::default();
    let older = scratch.file("older.json", "{\"format\": 1}");
    for (flags, words) in [
        ("--only latncy --json older.json --csv new.csv", "nothing is called `latncy`"),
        ("--conduit tcp", "no conduit `tcp`"),
        ("--conduit smp --no-pshm", "cannot use smp"),
        ("--sizes 0", "from 1 byte"),
        ("-n 1", "two ranks"),
        ("--report nowhere/a.html", "cannot write nowhere/a.html"),
        ("--compare older.json older.json", "older.json is not a file that"),
        ("--from absent.json", "cannot read absent.json"),
    ] {
        let ended = quick(flags).directory(scratch.path()).run();
        ended.exited(2).said(&[words]).check(!ended.stderr.contains("[1/"), "began to measure");
    }
    assert_eq!(std::fs::read_to_string(older).unwrap(), "{\"format\": 1}");
    assert!(!Path::exists(&scratch.path().join("new.csv")));
}
