//! Ranks that outlast others, and exit handlers that communicate.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use gasline_tests::{Ended, Job, Slurm};

use crate::install::{PATHS, PREFIX, build, cc, job, pkg_config, run, source};

/// Longer than any rank may be idle before it is ended.
const LONG: &str = "4.5";

const HYDRA: &str = "mpiexec.hydra -n 3";
const MPIRUN: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe -n 3";

fn file(name: &str) -> PathBuf {
    source("tests/tests/c/last_words").join(name)
}

fn build_conduct(name: &str, options: &[&str]) -> PathBuf {
    let options = options.iter().map(PathBuf::from);
    build(name, "gasline", &Vec::from_iter(options.chain([file("conduct.c")])))
}

static CONDUCT: LazyLock<PathBuf> = LazyLock::new(|| build_conduct("conduct", &["-O2"]));

/// Three ranks of `program`, in the way of that number. Between them, the ways have each conduit,
/// progress mode and launcher.
fn started(way: usize, program: &Path) -> Job {
    let under = |launcher: &str| Job::bare(program).under(launcher.split(' ')).offline();
    let on_udp = |job: Job| job.env("GASLINE_CONDUIT", "udp").env("GASLINE_NO_PSHM", "1");
    match way % WAYS {
        0 => job(3, PATHS[0], program),
        1 => job(3, PATHS[1], program).env("GASLINE_PROGRESS", "off"),
        2 => on_udp(under(HYDRA)),
        3 => job(3, PATHS[3], program),
        4 => Job::bare(program).env("GASNET_PSHM_NODES", "3").env("GASLINE_PROGRESS", "off"),
        5 => under(MPIRUN).env("GASNET_RCV_THREAD", "1"),
        _ => on_udp(Job::bare(program).under_gasnet("amudprun", "-np 3")),
    }
}

const WAYS: usize = 7;

/// Runs the jobs side by side, since they mostly wait.
fn run_all(jobs: impl IntoIterator<Item = Job>) -> Vec<Ended> {
    let running: Vec<_> = jobs.into_iter().map(Job::start).collect();
    running.into_iter().map(|job| job.wait()).collect()
}

/// Runs each of `conducts` in the next way.
fn conducts(ending: &str, conducts: &[&str], seconds: &str) -> Vec<Ended> {
    let job = |(way, conduct): (_, &&str)| started(way, &CONDUCT).args([ending, conduct, seconds]);
    run_all(conducts.iter().enumerate().map(job))
}

#[track_caller]
fn ended_well(ended: &Ended, results: usize) {
    ended.succeeded().printed("[here]", 3).printed("result", results);
    ended.check(ended.stderr.is_empty(), "complained");
}

#[test]
fn a_sleeping_rank_is_awaited_and_then_served_in_every_way() {
    conducts("return", &["asks-late"; WAYS], LONG).iter().for_each(|it| ended_well(it, 1));
}

#[test]
fn a_rank_that_runs_its_own_code_is_awaited() {
    let all = [
        "gets-and-polls",
        "gets",
        "asks",
        "sleeps-and-polls",
        "thread-computes",
        "thread-sleeps",
        "thread-polls",
        "thread-awaits-child",
        "threads-take-turns",
        "awaits-handler",
        "computes",
        "computes-and-polls",
    ];
    conducts("return", &all, LONG).iter().for_each(|ended| ended_well(ended, 1));
}

#[test]
fn a_rank_that_only_polls_is_ended() {
    for all in [&["blocks"; WAYS][..], &["polls", "yields", "naps", "naps", "polls", "parks"]] {
        conducts("return", all, "0").iter().for_each(|ended| ended_well(ended, 0));
    }
}

#[test]
fn requests_that_are_sent_just_before_a_return_are_handled() {
    conducts("return", &["sends-last"; WAYS], "0").iter().for_each(|ended| ended_well(ended, 3));
    ended_well(&started(1, &CONDUCT).args(["return", "sends-last", "0"]).lossy(20).run(), 3);
}

#[test]
fn gasnet_exit_leaves_a_rank_that_has_returned_to_its_exit_handlers() {
    let saves = |way| {
        let job = started(way, &CONDUCT).args(["gasnet_exit", "saves-at-exit", LONG]);
        job.env("GASNET_EXITTIMEOUT", "1")
    };
    run_all([0, 1, 2, 5].map(saves)).iter().for_each(|ended| ended_well(ended, 1));
}

#[test]
fn a_rank_may_end_with_0_in_a_handler_or_abruptly() {
    for ended in conducts("handler", &["asks-late", "gets", "sleeps"], "1.5") {
        ended_well(&ended, 1);
    }
    for (ending, conduct, results) in
        [("handler", "blocks", 0), ("_exit", "blocks", 0), ("_exit", "sleeps", 1)]
    {
        ended_well(&conducts(ending, &[conduct], "1.5")[0], results);
    }
}

#[test]
fn several_handlers_of_one_rank_may_exit_with_0() {
    conducts("handlers", &["sleeps"; WAYS], "0.5").iter().for_each(|ended| ended_well(ended, 1));
}

#[test]
fn srun_waits_in_the_same_way() {
    let slurm = Slurm::default();
    for (mpi, conduct, results) in [("pmi2", "asks-late", 1), ("pmix", "blocks", 0)] {
        let job = Job::bare(&*CONDUCT).args(["return", conduct, "2"]);
        ended_well(&slurm.srun(&format!("-N2 -n3 --mpi={mpi}"), job).run(), results);
    }
}

#[test]
fn a_collective_that_waits_for_an_ended_rank_fails() {
    let kinds = ["c-barrier", "c-early", "c-named", "c-broadcast", "c-behind-poller"];
    for ended in conducts("return", &[kinds, kinds].concat(), "0.5") {
        ended.exited(1).said(&["mismatched collectives", "has ended"]).printed("result", 0);
    }
}

#[test]
fn a_collective_that_does_not_need_an_ended_rank_completes() {
    let kinds = ["c-loop", "c-other-team", "c-done-its-part"];
    for ended in conducts("return", &kinds.repeat(2), "1.5") {
        ended_well(&ended, 2);
    }
}

#[test]
fn gasnet_exit_ends_the_job_after_its_timeout() {
    let exit = |way, timeout, conduct, seconds| {
        let job = started(way, &CONDUCT).args(["gasnet_exit", conduct, seconds]);
        job.env("GASNET_EXITTIMEOUT", timeout)
    };
    let in_time = [0, 2, 5].map(|way| exit(way, "100", "sleeps", LONG));
    let by_default = [1, 3].map(|way| exit(way, "", "sleeps", "1"));
    run_all(in_time.into_iter().chain(by_default)).iter().for_each(|ended| ended_well(ended, 1));
    for ended in run_all([exit(0, "3", "sleeps", "1000"), exit(2, "3", "blocks", "0")]) {
        ended_well(&ended, 0);
        ended.check(ended.elapsed >= Duration::from_secs(3), "ended too soon");
    }
    exit(0, "soon", "sleeps", "0").run().exited(1).said_only(&["GASNET_EXITTIMEOUT", "soon"]);
}

#[test]
fn a_slow_reader_gets_all_the_output() {
    let slowly = ["bash", "-o", "pipefail", "-c", r#""$@" | (sleep 8; cat)"#, "bash"];
    let prints = |way| started(way, &CONDUCT).args(["return", "prints", "0"]).under(slowly);
    for ended in run_all([0, 2].map(prints)) {
        // Another launcher may put one rank's text in the middle of another's line.
        let text = ended.succeeded().stdout.replace("[here]", "");
        ended.check(text.matches("line").count() == 200_000, "lost lines");
        ended.check(text.contains("result"), "lost its result");
    }
}

#[test]
fn last_words_survive_packet_loss() {
    let lossy = |ending| job(8, PATHS[1], &CONDUCT).args([ending, "sleeps", "0"]).lossy(35);
    let jobs = ["return", "gasnet_exit"].repeat(3).into_iter().map(lossy);
    for ended in run_all(jobs) {
        ended.succeeded().printed("[here]", 8).printed("result", 1);
    }
}

#[test]
fn every_ending_is_clean_under_thread_sanitizer() {
    let program = build_conduct("conduct-tsan", &["-O1", "-fsanitize=thread"]);
    let cases = [
        (0, "gasnet_exit", "sleeps", 1),
        (1, "gasnet_exit", "sleeps", 1),
        (6, "gasnet_exit", "blocks", 0),
        (2, "gasnet_exit", "sleeps", 1),
        (6, "return", "asks-late", 1),
        (0, "return", "blocks", 0),
        (4, "return", "polls", 0),
    ];
    let jobs = cases.map(|(way, ending, conduct, _)| {
        started(way, &program).args([ending, conduct, "0.5"]).under(["setarch", "-R"])
    });
    run_all(jobs).iter().zip(cases).for_each(|(ended, (.., results))| ended_well(ended, results));
}

#[test]
fn a_rank_that_only_polls_is_ended_under_valgrind() {
    let checked = |conduct| {
        let job = job(3, PATHS[0], "valgrind".as_ref()).arg("-q").arg(&*CONDUCT);
        job.args(["return", conduct, "0"])
    };
    run_all(["polls", "blocks"].map(checked)).iter().for_each(|ended| ended_well(ended, 0));
}

#[test]
fn a_static_program_runs_unless_its_launcher_needs_a_library() {
    let program = build_conduct("conduct-static", &["-static", "-Wl,--gc-sections"]);
    let run = |way| started(way, &program).args(["return", "asks-late", "1"]);
    run_all([0, 2].map(run)).iter().for_each(|ended| ended_well(ended, 1));
    for job in [run(5), run(2).env("GASLINE_PMI_LIBRARY", "libpmi2.so.0")] {
        let refused = job.run();
        refused.check(refused.status > 0 && refused.status != 139, "crashed or succeeded");
        refused.check(refused.stderr.contains("without -static"), "gave no remedy");
    }
}

/// Programs with handlers and destructors of three kinds in each of two parts: one that starts the
/// job, and a shared library that is loaded before it.
static FAREWELLS: LazyLock<[PathBuf; 3]> = LazyLock::new(|| {
    let words = |text: &str| Vec::from_iter(text.split(' ').map(String::from));
    let compile = |name: &str, inputs: &[&str], options: &str, libraries: &[String]| {
        let mut command = cc("gasline");
        command.current_dir(&*PREFIX).args(inputs.iter().map(|it| file(it))).args(words(options));
        command.args(libraries).args(["-lstdc++", "-Wl,--strip-debug,-rpath,$ORIGIN:$ORIGIN/lib"]);
        run(command.args(["-o", name]));
        PREFIX.join(name)
    };
    let archive = pkg_config("gasline", &["--libs"]);
    let start = "-DPART=start -DHAS_START -Wl,--no-as-needed -L. -learly";
    let both = ["host.c", "farewells.cc"];
    compile("libearly.so", &both[1..], "-shared -fPIC -DPART=early", &[]);
    compile("module.so", &both[1..], &format!("-shared -fPIC {start}"), &archive);
    [
        compile("farewells-static", &both, start, &archive),
        compile("farewells-shared", &both, start, &words("-Llib -lgasline")),
        compile("farewells-module", &both[..1], r#"-DMODULE="module.so""#, &[]),
    ]
});

#[test]
fn exit_handlers_and_destructors_communicate() {
    let cases = [(0, 1, 0), (0, 3, 0), (0, 5, 0), (1, 2, 0), (1, 3, 0), (2, 3, 0), (2, 6, 0)];
    let cases = cases.into_iter().chain([(0, 6, 3), (1, 2, 3)]);
    let jobs = cases.clone().map(|(program, way, status)| {
        let job = started(way, &FAREWELLS[program]).arg(status.to_string());
        job.env("GASNET_EXITTIMEOUT", "100")
    });
    for (ended, (.., status)) in run_all(jobs).iter().zip(cases) {
        ended.exited(status).printed("farewell: ", 7 * 3);
    }
}

#[test]
fn destructors_are_put_off_while_other_ranks_may_send_requests() {
    let ended = started(0, &FAREWELLS[0]).args(["0", "ask"]).run();
    ended.succeeded().printed("answer 7\n", 1);
    ended.check(ended.stdout.starts_with("answer"), "ran a destructor first");
}
