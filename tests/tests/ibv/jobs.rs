//! Whole jobs on the ibv conduit.

use gasline_tests::{Job, Scratch, launcher, program};
use nix::sys::signal::{Signal, kill};

use crate::vm::guest;

fn ranks(count: u32, action: &str) -> Job {
    Job::new(count, program("ibv-ranks")).flags(["--conduit", "ibv"]).arg(action)
}

#[test]
fn a_sleeping_rank_serves_a_neighbour_and_a_remote_rank() {
    guest(|| {
        let ended = ranks(3, "idle").flags(["--pshm-size", "2", "--stats"]).run();
        ended.succeeded().printed("idle ", 3);
        for line in ended.stdout.lines() {
            let share: f64 = line.strip_prefix("idle ").unwrap().parse().unwrap();
            ended.check(share < 0.01, "used 1% of a core while idle");
        }
        assert_eq!(["pshm", "ibv"].map(|path| ended.counted(path, "requests")), [1, 1]);
    });
}

#[test]
fn the_runtime_adds_nothing_to_what_an_operation_costs() {
    guest(|| {
        // With one thread, what is counted does not depend on which thread sees a completion.
        let ended = ranks(2, "costs").flags(["--no-pshm", "--progress", "off"]).run();
        ended
            .succeeded()
            .printed("put: work_requests=1 inline=1 writes=1 allocations=0\n", 1)
            .printed("get: work_requests=1 reads=1 allocations=0\n", 1)
            .printed("large put: work_requests=2 writes=2 striped=1 allocations=0\n", 1)
            .printed("add: work_requests=1 atomics=1 allocations=0\n", 1)
            .printed("long: work_requests=2 inline=1 sends=1 writes=1 allocations=", 1);
    });
}

#[test]
fn a_killed_peer_ends_the_job() {
    guest(|| {
        let mut job = ranks(2, "flood").flags(["--no-pshm"]).start();
        job.wait_for_output("flooding", 2);
        kill(job.rank_pid(1).unwrap(), Signal::SIGKILL).unwrap();
        job.wait().exited(137).said_only(&["rank 1 on ", "killed by SIGKILL"]);
    });
}

#[test]
fn an_ordinary_user_moves_far_more_than_the_locked_memory_limit() {
    guest(|| {
        // That user may not be able to enter the build's directory.
        let scratch = Scratch::default();
        let [gasline, ranks] = [launcher(), program("conformance")].map(|program| {
            let copy = scratch.path().join(program.file_name().unwrap());
            std::fs::copy(program, &copy).unwrap();
            copy
        });
        let ended = Job::bare(&gasline)
            .args(["run", "-n", "2", "--conduit", "ibv", "--no-pshm", "--stats"])
            .arg(&ranks)
            .args(["kept-buffers", "overflow"])
            .under(["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"])
            .under(["prlimit", "--memlock=65536:16777216"])
            .directory(scratch.path())
            .run();
        assert!(ended.conformed().counted("ibv", "refused_registrations") > 0);
    });
}

#[test]
fn a_program_starts_without_libibverbs_until_it_asks_for_it() {
    guest(|| {
        let scratch = Scratch::default();
        scratch.file("libibverbs.so.1", "");
        let run = |conduit| {
            let job = Job::bare(program("ibv-ranks")).arg("nothing");
            job.env("GASLINE_CONDUIT", conduit).env("LD_LIBRARY_PATH", scratch.path()).run()
        };
        run("udp").succeeded();
        run("ibv").exited(1).said_only(&["cannot load libibverbs.so.1", "install rdma-core"]);
    });
}

#[test]
fn random_traffic_past_the_bound_connects_no_more_and_a_busy_peer_gets_a_connection() {
    guest(|| {
        const RANKS: u64 = 6;
        const EACH: u64 = 100;
        let job = ranks(RANKS as u32, "scatter").arg(EACH.to_string()).flags(["--no-pshm"]);
        let ended = job.env("GASLINE_IBV_MAX_CONNECTIONS", "2").run();
        ended.succeeded();
        let total = |phase: &str, counter: &str| -> u64 {
            let lines = ended.stdout.lines().filter_map(|line| line.strip_prefix(phase));
            let counts = lines.flat_map(str::split_whitespace);
            counts.filter_map(|it| it.strip_prefix(counter)?.parse::<u64>().ok()).sum()
        };
        for phase in ["put:", "get:", "request:", "add:"] {
            ended.check(total(phase, "connections=") == 0, &format!("connected in {phase}"));
            ended.check(total(phase, "datagrams=") > EACH, &format!("no datagrams in {phase}"));
        }
        ended.check(total("add:", "relayed_atomics=") > EACH, "relayed no atomics");
        assert_eq!(total("added", ""), 2 * RANKS * EACH);
        ended.check(total("busy:", "writes=") == RANKS * EACH, "a busy peer had no connection");
    });
}
