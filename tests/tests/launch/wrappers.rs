//! What stands between the launcher and a rank, and what a rank inherits.

use gasline_tests::Job;

use crate::start::all_said_hello;
use crate::{LOCAL_RSH, on_two_hosts, ranks, script, shell};

/// Ranks that run `script` in bash, where `$0` is the rank program and `$close` is a redirection
/// that closes the join socket.
fn closing(count: u32, script: &str) -> Job {
    let script = format!(r#"close="${{GASLINE_JOB%%:*}}>&-"; eval '{script}'"#);
    let script = script.replace("$close", r#"'"$close"'"#);
    Job::new(count, "bash").args(["-c", &script]).arg(gasline_tests::program("launch-ranks"))
}

#[test]
fn a_wrapper_may_close_descriptors() {
    for script in [r#""$0" hello $close; exit $?"#, r#"exec $close; exec "$0" hello"#] {
        all_said_hello(&closing(3, script).run(), 3);
        all_said_hello(&on_two_hosts(closing(3, script)).run(), 3);
    }
    let twice = closing(1, r#""$0" hello $close; "$0" hello $close"#).run();
    twice.exited(9).printed("rank 0", 1).said(&["another program has joined"]);
}

#[test]
fn another_user_cannot_take_a_ranks_place() {
    let ended = closing(2, r#""$0" stranger $close && "$0" hello $close"#).run();
    ended.succeeded().printed("another user's", 2).printed(" of 2 on ", 2);
}

#[test]
fn closed_standard_descriptors_are_not_given_to_sockets() {
    ranks(2, "closed").flags(crate::UDP).run().succeeded();
    crate::bare("closed").env("GASNET_PSHM_NODES", "2").run().succeeded();
    shell("$gasline run -n 2 $ranks hello <&- >&- 2>&-").run().succeeded();
}

#[test]
fn ranks_learn_their_places_on_the_host() {
    let job = script(5, "echo $GASLINE_RANK is $GASLINE_LOCAL_RANK/$GASLINE_LOCAL_SIZE");
    let ended = on_two_hosts(job).run();
    for line in ["0 is 0/3", "2 is 2/3", "3 is 0/2", "4 is 1/2"] {
        ended.succeeded().printed(line, 1);
    }
}

#[test]
fn soft_limits_reach_other_hosts() {
    let lowered = "ulimit -Ss 4000 -Sc 7 -Sn 99 -Sl 60 -St 999";
    let run = |remote: &str| {
        let rsh = format!(r#"bash -c '{remote}; exec sh -c "$1"'"#);
        let show = "echo $(ulimit -Ss) $(ulimit -Sc) $(ulimit -Sn) $(ulimit -Sl) $(ulimit -St)";
        shell(&format!(r#"{lowered}; $gasline run --hosts a,b --rsh "$rsh" bash -c '{show}'"#))
            .env("rsh", rsh)
            .run()
    };
    run("ulimit -Ss 2000 -Sc 0 -Sn 500 -Sl 30 -St 500")
        .succeeded()
        .printed("4000 7 99 60 999\n", 2);
    run("ulimit -s 3000")
        .succeeded()
        .printed("3000 7 ", 2)
        .said_only(&["warning", "ulimit -s 3000"]);
}

#[test]
fn one_job_runs_several_programs() {
    let run = |line: &str| shell(&format!("$gasline run {line}")).env("rsh", LOCAL_RSH).run();
    let show = |name| format!(r#"sh -c 'echo {name}$X is $GASLINE_RANK; exec $ranks hello'"#);
    let (a, b, c) = (show("a"), show("b"), show("c"));
    let ended = run(&format!(r#"--hosts h,i --rsh "$rsh" {a} : -n 2 -x X=+ {b} : -np 1 -- {c}"#));
    all_said_hello(&ended, 4);
    for line in ["a is 0", "b+ is 1", "b+ is 2", "c is 3"] {
        ended.printed(line, 1);
    }
    run("-np 2 echo a : -n3 echo b : echo c").printed("a\n", 2).printed("b\n", 3).printed("c\n", 1);
    run(r"echo a '\:' b :").succeeded().printed("a : b :\n", 1);
    run("echo a : --conduit udp echo b").exited(2).said_only(&["--conduit", "colon"]);
    run("echo a : -n 2").exited(2).said_only(&["no program"]);
    run("echo a : -n 0 echo b").exited(2).said_only(&["-n", "1 or more"]);
    run("sleep 1000 : /none").exited(127).said_only(&["rank 1 ", "/none"]);
}
