//! `--profile` and `--strict`, and the lines that they and the hang report give.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use gasline_tests::{Ended, Job, Scratch, launcher};
use serde_json::Value;

use crate::api::passes;
use crate::install::{CLIENT, PATHS, PREFIX, build, cc, job, pkg_config, run, source};

fn sources() -> [PathBuf; 3] {
    ["client/main.c", "observed/costs.c", "observed/misuse.c"]
        .map(|file| source("tests/tests/c").join(file))
}

static WITH_LINES: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = PREFIX.join("observed");
    let libraries = pkg_config("gasline", &["--libs"]);
    run(cc("gasline").args(["-O2", "-g"]).args(sources()).args(libraries).arg("-o").arg(&program));
    program
});

/// `file:line` of the one line that has `mark` as its comment.
fn place(file: &str, mark: &str) -> String {
    let text = std::fs::read_to_string(source("tests/tests/c/observed").join(file)).unwrap();
    let line = text.lines().position(|line| line.ends_with(&format!("/* {mark} */")));
    format!("{file}:{}", line.expect(mark) + 1)
}

struct Profiled {
    ended: Ended,
    data: Value,
    scratch: Scratch,
}

impl Profiled {
    fn by(variable: &str, job: Job) -> Self {
        let scratch = Scratch::default();
        let ended = job.env(variable, "out").directory(scratch.path()).run();
        let text = std::fs::read(scratch.path().join("out.json"));
        ended.check(text.is_ok(), "left no profile");
        Self { ended, data: serde_json::from_slice(&text.unwrap()).unwrap(), scratch }
    }

    fn new(job: Job) -> Self {
        Self::by("GASLINE_PROFILE", job)
    }

    fn sites(&self) -> impl Iterator<Item = &Value> {
        self.data["sites"].as_array().unwrap().iter()
    }

    #[track_caller]
    fn site(&self, call: &str, place: &str) -> &Value {
        let is_it = |site: &&Value| {
            site["call"] == call && site["place"].as_str().unwrap().ends_with(place)
        };
        self.sites().find(is_it).unwrap_or_else(|| panic!("no {call} at {place}: {}", self.data))
    }

    /// The calls and the bytes of the line of `costs.c` that has `mark`.
    #[track_caller]
    fn counts(&self, call: &str, mark: &str) -> [u64; 2] {
        let site = self.site(call, &place("costs.c", mark));
        ["calls", "bytes"].map(|count| site[count].as_u64().unwrap())
    }
}

#[test]
fn a_profile_counts_every_call_at_its_own_line() {
    for path in &PATHS[..3] {
        let profile = Profiled::new(job(3, path, &WITH_LINES).arg("counted"));
        profile.ended.succeeded().said(&["profile of 3 ranks"]).said(&["out.html"]);
        assert_eq!(profile.counts("gex_RMA_GetBlocking", "get"), [6000, 48_000]);
        assert_eq!(profile.counts("gex_RMA_PutNBI", "first"), [1, 3000]);
        assert_eq!(profile.counts("gex_RMA_PutNBI", "other"), [2, 6000]);
        assert_eq!(profile.counts("gex_RMA_PutBlockingVal", "value"), [3000, 12_000]);
        assert_eq!(profile.counts("gex_AM_RequestMedium", "medium"), [21, 2100]);
        assert!(profile.sites().all(|site| site["place"].as_str().unwrap().contains(".c:")));
        let late = &profile.site("gex_Coll_BarrierNB", &place("costs.c", "late"))["late"];
        assert_eq!(late[0]["rank"], 1);
        let handler = &profile.data["handlers"][0];
        assert_eq!((&handler["call"], &handler["calls"]), (&"<b>note</b>".into(), &21.into()));
        assert!(profile.data["matrix"]["bytes"][0][1].as_u64().unwrap() >= 23_700);

        let read = |name| std::fs::read_to_string(profile.scratch.path().join(name)).unwrap();
        assert!(
            read("out.html").contains("&lt;b&gt;note") && !read("out.html").contains("<b>note")
        );
        let draw = Job::bare(launcher()).args(["profile", "out.json", "-o", "again.html"]);
        draw.directory(profile.scratch.path()).run().succeeded();
        assert!(read("again.html").contains(&place("costs.c", "late")));
    }
}

#[test]
fn with_no_debugging_information_a_profile_names_functions() {
    let arguments = [&sources()[..], &["-O2".into()]].concat();
    let program = build("observed-plain", "gasline", &arguments);
    let profile = Profiled::new(job(2, PATHS[0], &program).arg("counted"));
    assert_eq!(profile.site("gex_RMA_GetBlocking", "read_words")["calls"], 4000);
}

#[test]
fn a_clients_own_lines_are_used_and_do_not_grow_without_end() {
    let job = job(2, PATHS[0], &WITH_LINES).arg("given_lines");
    let profile = Profiled::by("GASNET_STATSFILE", job);
    assert_eq!(profile.site("gex_RMA_GetBlocking", "kernel.chpl:42")["calls"], 10);
    let gets = profile.sites().filter(|site| site["call"] == "gex_RMA_GetBlocking");
    assert_eq!(gets.map(|site| site["calls"].as_u64().unwrap()).sum::<u64>(), 60_010);
    assert!(profile.sites().count() < 10_100);
}

#[test]
fn a_job_that_fails_leaves_its_profile_under_any_launcher() {
    let hydra = |case| Job::bare(&*WITH_LINES).arg(case).under(["mpiexec.hydra", "-n", "2"]);
    let jobs = [
        job(2, PATHS[0], &WITH_LINES).arg("crashes"),
        job(2, PATHS[1], &WITH_LINES).arg("gives_up"),
        job(2, PATHS[0], &WITH_LINES).arg("hangs").flags(["--timeout", "2"]),
        hydra("gives_up").offline(),
        hydra("crashes").offline(),
    ];
    for job in jobs {
        let profile = Profiled::new(job);
        profile.ended.check(profile.ended.status != 0, "succeeded");
        assert_eq!(profile.counts("gex_RMA_GetBlocking", "get"), [200, 1600]);
    }
    let profile = Profiled::new(hydra("counted").offline());
    profile.ended.succeeded().said(&["profile of 2 ranks"]);
    assert_eq!(profile.counts("gex_RMA_GetBlocking", "get"), [4000, 32_000]);
}

#[test]
fn a_profile_that_cannot_be_written_is_refused_before_the_job_runs() {
    let ended = job(2, PATHS[0], &WITH_LINES).flags(["--profile", "/no/such"]).arg("counted").run();
    ended.exited(2).said_only(&["/no/such", "give another FILE"]);
}

#[test]
fn a_hang_report_gives_lines_whether_or_not_calls_are_recorded() {
    for strict in ["0", "1"] {
        let job = job(2, PATHS[0], &WITH_LINES).flags(["--timeout", "2"]).arg("hangs");
        let ended = job.env("GASLINE_STRICT", strict).run();
        ended.exited(124).said(&["rank 0", &place("costs.c", "stuck")]);
        ended.said(&["rank 1", "GASNET_BLOCKUNTIL", &place("costs.c", "never")]);
    }
}

fn strict(ranks: u32, path: &[&str], program: &Path) -> Job {
    job(ranks, path, program).flags(["--strict"])
}

#[test]
fn strict_ends_the_job_at_each_misuse_with_its_line() {
    let cases = [
        ("other_count", "a Short request with 2 arguments"),
        ("other_kind", "a Medium request"),
        ("put_under_lock", "holds the handler-safe lock"),
        ("poll_under_lock", "holds the handler-safe lock"),
        ("locked_twice", "already holds"),
        ("unlocked_out_of_order", "opposite order"),
        ("unlocked_unheld", "does not hold"),
        ("handler_keeps_lock", "has returned with"),
        ("waited_twice", "used twice"),
        ("leaf_after_root", "its root was waited for"),
        ("never_waited", "never waited for"),
        ("source_changed", "changed before local completion"),
        ("group_source_changed", "changed before local completion"),
        ("outside_segment", "GEX_FLAG_SELF_SEG_BOUND"),
        ("self_after_all", "GEX_FLAG_PEER_NEVER_SELF"),
        ("group_with_event", "for the NBI form"),
    ];
    for path in &PATHS[..2] {
        for (case, cause) in cases {
            let ended = strict(2, path, &WITH_LINES).arg(format!("{case}_misuse")).run();
            ended.exited(1).said(&[&place("misuse.c", case), cause]);
        }
    }
}

#[test]
fn a_correct_client_is_clean_under_strict() {
    let cases = "put_and_get values put_with_signal am_arguments am_payloads am_negotiated \
        atomic_operations collectives old_collectives teams vis_strided vis_lists \
        endpoints client_segment legacy";
    for case in cases.split(' ') {
        passes(strict(3, PATHS[2], &CLIENT), case);
    }
}
