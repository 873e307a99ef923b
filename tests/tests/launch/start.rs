//! Starting jobs on one host.

use std::io::Read;

use gasline_boot::launch::Launch;
use gasline_tests::{Ended, Job, Scratch, launcher, program};

use crate::{bare, ranks, script, shell};

#[track_caller]
pub fn all_said_hello(ended: &Ended, size: u32) {
    ended.succeeded().printed("rank ", size as usize);
    (0..size).for_each(|rank| _ = ended.printed(&format!("rank {rank} of {size} on "), 1));
}

#[test]
fn ranks_learn_their_places() {
    for size in [1, 4, 256] {
        let ended = ranks(size, "hello").run();
        all_said_hello(ended.check(ended.stderr.is_empty(), "complained"), size);
    }
}

#[test]
fn a_bare_program_is_one_rank_unless_told_to_fork() {
    all_said_hello(&bare("hello").run(), 1);
    for (nodes, size) in [("", 1), ("1", 1), ("3", 3)] {
        all_said_hello(&bare("hello").env("GASNET_PSHM_NODES", nodes).run(), size);
    }
    bare("hello").env("GASNET_PSHM_NODES", "few").run().exited(9).said_only(&["GASNET_PSHM_NODES"]);
    bare("refuse").env("GASNET_PSHM_NODES", "4").run().exited(7).said_only(&["no such conduit"]);
}

#[test]
fn a_ranks_child_is_a_job_of_its_own() {
    for job in [ranks(2, "parent"), bare("parent").env("GASNET_PSHM_NODES", "2")] {
        job.run().succeeded().printed("rank 0 of 1 ", 2);
    }
    let nested = Job::new(2, launcher()).args(["run", "-n", "3"]).arg(program("launch-ranks"));
    nested.arg("hello").run().succeeded().printed(" of 3 ", 6);
}

#[test]
fn a_failure_at_start_up_is_told_once() {
    ranks(8, "refuse").run().exited(7).said_only(&["rank ", " on ", "no such conduit"]);
}

#[test]
fn a_program_that_cannot_run_is_named() {
    Job::new(4, "no-such-program").run().exited(127).said_only(&["no-such-program", "PATH"]);
    Job::new(4, "/dev/null").run().exited(126).said_only(&["/dev/null", "Permission denied"]);
}

#[test]
fn programs_that_are_no_clients_run_to_their_ends() {
    script(3, "sleep 0.$((GASLINE_RANK * 4)); echo of $GASLINE_SIZE")
        .run()
        .succeeded()
        .printed("of 3", 3);
    let one_fails = script(3, "test $GASLINE_RANK = 1 && exit 5; sleep 1000").run();
    one_fails.exited(5).said_only(&["rank 1 on ", "status 5"]);
}

#[test]
fn a_rank_that_never_joins_is_named() {
    let absent = script(3, r#"test $GASLINE_RANK = 2 || exec "$0" hello"#).run();
    absent.exited(1).said_only(&["rank 2 on ", "without joining"]);
    let late = script(2, r#"test $GASLINE_RANK = 1 && sleep 1000; "$0" hello"#);
    late.env("GASLINE_START_TIMEOUT", "0.3")
        .run()
        .exited(1)
        .said_only(&["rank 1 on ", "did not join"]);
}

#[test]
fn half_set_variables_are_refused() {
    for (variables, cause) in [
        ("PMI_RANK=1 PMI_SIZE=2", "PMI_FD"),
        ("PMI_FD=0 PMI_RANK=1", "PMI_SIZE"),
        ("PMI_FD=77 PMI_RANK=1 PMI_SIZE=2", "not an open socket"),
        ("PMIX_RANK=1", "PMIX_NAMESPACE"),
        ("PMIX_RANK=1 PMIX_NAMESPACE=n GASLINE_PMIX_LIBRARY=/none.so", "/none.so"),
        ("OMPI_COMM_WORLD_SIZE=2", "PMIx"),
        ("SLURM_STEP_NUM_TASKS=4", "--mpi=pmi2"),
        ("GASLINE_RANK=1", "GASLINE_JOB"),
        ("GASLINE_JOB=77:1:4", "must leave it open"),
        ("GASLINE_JOB=77:1:999", "versions"),
    ] {
        bare("hello")
            .under(variables.split(' '))
            .under(["env"])
            .run()
            .exited(9)
            .said_only(&[cause]);
    }
}

#[test]
fn a_misspelt_setting_draws_one_warning_and_a_bad_one_an_error() {
    let by_wrapper = script(4, r#"GASLINE_CONDIUT=udp exec "$0" hello"#);
    let inherited = [ranks(4, "hello"), bare("hello")].map(|job| job.env("GASLINE_CONDIUT", "udp"));
    for job in inherited.into_iter().chain([by_wrapper]) {
        job.run().succeeded().said_only(&["warning", "GASLINE_CONDIUT", "GASLINE_CONDUIT?"]);
    }
    ranks(4, "hello")
        .env("GASLINE_PROGRESS", "yes")
        .run()
        .exited(2)
        .said_only(&["GASLINE_PROGRESS"]);
    ranks(0, "hello").run().exited(2).said_only(&["from 1 to"]);
}

#[test]
fn ranks_are_bound_only_when_there_are_enough_cpus() {
    let run = |count, flags: &[&str]| {
        ranks(count, "cpus").flags(flags).under(["taskset", "-c", "0,1"]).run()
    };
    run(2, &[]).succeeded().printed("bound to 1 of 2", 2);
    run(3, &[]).succeeded().printed("bound to 2 of 2", 3);
    run(2, &["--bind", "none"]).succeeded().printed("bound to 2 of 2", 2);
}

#[test]
fn a_low_descriptor_limit_is_raised_or_explained() {
    let soft =
        shell("ulimit -Sn 32; $gasline run -n 40 sh -c 'ulimit -n; exec $ranks hello'").run();
    soft.succeeded().printed(" of 40 ", 40).printed("32\n", 40);
    shell("ulimit -n 32; $gasline run -n 40 $ranks hello")
        .run()
        .exited(1)
        .said_only(&["ulimit -n"]);
    all_said_hello(&shell("ulimit -n 32; $gasline run -n 4 $ranks hello").run(), 4);
}

#[test]
fn an_ordinary_user_can_run_two_jobs_at_once() {
    let scratch = Scratch::default();
    let copy = |from, name| std::fs::copy(from, scratch.path().join(name)).unwrap();
    copy(launcher(), "gasline");
    copy(program("launch-ranks"), "ranks");
    let job = Job::bare("./gasline")
        .args(["run", "-n", "3", "./ranks", "hello"])
        .directory(scratch.path());
    let job = job.under(["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]);
    for running in [job.clone().start(), job.start()] {
        all_said_hello(&running.wait(), 3);
    }
}

#[test]
fn the_launcher_works_as_a_library() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let launch = Launch {
        command: vec![program("launch-ranks").into(), "hello".into()],
        ranks: Some(3),
        env: vec![("GASLINE_TIMEOUT".into(), "100".into())],
        output: Some([writer.try_clone().unwrap().into(), writer.into()]),
        ..Launch::default()
    };
    assert_eq!(launch.run(), Ok(0));
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert_eq!(text.matches(" of 3 on ").count(), 3, "{text}");
}
