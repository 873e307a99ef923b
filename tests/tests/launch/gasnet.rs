//! Starting jobs in GASNet's ways.

use gasline_tests::{Job, Scratch, program};

use crate::start::all_said_hello;
use crate::{LOCAL_RSH, bare, hydra, ranks};

fn called(name: &str, flags: &str) -> Job {
    bare("hello").under_gasnet(name, flags)
}

fn with_hosts(job: Job) -> Job {
    job.env("GASNET_SSH_SERVERS", "a b,c").env("GASNET_SSH_CMD", LOCAL_RSH)
}

#[test]
fn gasnets_launchers_start_jobs() {
    all_said_hello(&called("amudprun", "-np 3").run(), 3);
    all_said_hello(&called("gasnetrun_smp", "-n2 --").run(), 2);
    with_hosts(called("amudprun", "-n 3"))
        .env("GASNET_SPAWNFN", "S")
        .run()
        .succeeded()
        .printed("on c\n", 1);
    with_hosts(called("amudprun", "-n 3"))
        .env("GASNET_SPAWNFN", "L")
        .run()
        .succeeded()
        .printed("on c\n", 0);
    let ended = with_hosts(called("gasnetrun_ibv", "-n 4 -N 2 -c 0 -E HOME,UNSET -v")).run();
    ended.succeeded().printed("on b\n", 2).said(&["ranks 2-3 on b"]);
    called("gasnetrun_ibv", "-n 2 -N 2").run().succeeded().said_only(&["reduced to 1"]);
    let by_mpi =
        called("gasnetrun_ofi", "-n 2 -spawner=mpi").env("MPIRUN_CMD", "mpiexec.hydra -n %N %C");
    all_said_hello(&by_mpi.offline().run(), 2);
    called("amudprun", "-n 2")
        .env("GASNET_SPAWNFN", "S")
        .run()
        .exited(2)
        .said(&["GASNET_SSH_SERVERS"]);
    called("amudprun", "-np two").run().exited(2).said(&["needs a number"]);
}

#[test]
fn amudprun_takes_what_chapel_gives_it() {
    let arguments = ["-nl", "2", "-E", "A=1,2 3", "-E", "B=", ":", "-v"];
    let job = Job::bare("printf").arg("%s|").args(arguments);
    for flags in ["-np 2", "-N 2 -depth 4 -spawn L"] {
        let ended = job.clone().under_gasnet("amudprun", flags).run();
        ended.succeeded().printed("-nl|2|-E|A=1,2 3|-E|B=|:|-v|", 2);
        ended.check(ended.stderr.is_empty(), "complained");
    }
}

#[test]
fn amudprun_and_forked_ranks_are_bound_only_when_asked() {
    let forked = bare("cpus").env("GASNET_PSHM_NODES", "2");
    for job in [bare("cpus").under_gasnet("amudprun", "-np 2"), forked] {
        let job = job.under(["taskset", "-c", "0,1"]);
        job.clone().run().succeeded().printed("bound to 2 of 2", 2);
        job.env("GASLINE_BIND", "auto").run().succeeded().printed("bound to 1 of 2", 2);
    }
}

#[test]
fn a_quiet_exit_gives_its_status_and_no_line() {
    let scratch = Scratch::default();
    for meanwhile in ["wait", "too"] {
        let ended = ranks(3, &format!("end quiet 3 {meanwhile}")).directory(scratch.path()).run();
        ended.exited(3).printed("[from C]", 3).check(ended.stderr.is_empty(), "commented");
    }
}

#[test]
fn a_udp_client_launches_itself() {
    let client =
        |job: Job, spawner| job.env("GASLINE_TEST_UDP_CLIENT", "1").env("GASNET_SPAWNFN", spawner);
    all_said_hello(&client(bare("3 hello"), "L").run(), 3);
    all_said_hello(&client(bare("1 hello"), "L").run(), 1);
    // The client is its own agent, and finds its variable although the remote shell drops it.
    let rsh = "sh -c 'cd / && exec env -u GASNET_SPAWNFN sh -c \"$1\"'";
    let ended = with_hosts(client(bare("3 hello"), "S")).env("GASNET_SSH_CMD", rsh).run();
    all_said_hello(ended.printed("on c\n", 1), 3);
    let custom = client(bare("2 hello"), "C").env("GASNET_CSPAWN_CMD", "mpiexec.hydra -n %N %C");
    all_said_hello(&custom.offline().run(), 2);

    client(bare("hello"), "L").run().exited(2).said_only(&["number of ranks", "GASNET_SPAWNFN"]);
    all_said_hello(&client(bare("hello"), "").run(), 1);
    // A rank keeps a first argument that is a number.
    client(ranks(2, "3 hello"), "L").run().exited(101).printed("rank ", 0);
    all_said_hello(&client(hydra(2, bare("hello")), "L").run(), 2);
    all_said_hello(&client(hydra(1, bare("hello")), "L").run(), 1);
}

#[test]
fn a_spawner_that_starts_too_few_ranks_or_hosts_is_found_out() {
    let attach = Job::bare(program("launch-ranks")).arg("placement");
    let custom = attach.clone().under_gasnet("amudprun", "-np 2 -spawn C");
    custom.env("GASNET_CSPAWN_CMD", "%C").run().exited(9).said_only(&["1 of the 2 ranks"]);
    let by_mpi = attach.under_gasnet("gasnetrun_ofi", "-n 2 -N 2 -spawner=mpi");
    let ended = by_mpi.env("MPIRUN_CMD", "mpiexec.hydra -n %N %C").offline().run();
    ended.succeeded().said_only(&["warning", "-N 2", "1"]);
}

#[test]
fn the_mpi_spawner_is_told_the_hosts() {
    let dry_run = |command: &str, servers: &str| {
        let job = called("gasnetrun_ofi", "-t -n 5 -N 2 -spawner=mpi").env("MPIRUN_CMD", command);
        job.env("GASNET_SSH_SERVERS", servers).run()
    };
    dry_run("mpiexec.hydra -n %N %C", "a b c").printed("-n 5 -host a:3,b:2 ", 1);
    dry_run("mpiexec.hydra -f list -n %N %C", "a b c").printed("-n 5 -ppn 3 ", 1);
    dry_run("mpirun.openmpi -np %N %P %A", "").printed("-np 5 --map-by ppr:3:node ", 1);
    dry_run("srun -n %N %C", "").printed("-n 5 -N 2 ", 1);
    let custom = called("amudprun", "-t -np 2 -spawn C").env("GASNET_CSPAWN_CMD", "pdsh -w %M %C");
    custom.env("GASNET_CSPAWN_SERVERS", "a,b,c").run().printed("-w 'a','b' ", 1);
    dry_run("launch %M 100%% %N%V %C", "").printed("launch 2 100% 5 \"", 1);
    dry_run("launch %P %Q", "").exited(2).said_only(&["%Q", "%A"]);

    let allocated = |flags: &str| {
        let job = called("gasnetrun_ofi", flags).env("MPIRUN_CMD", "mpiexec.hydra %V -n %N %C");
        job.env("LSB_MCPU_HOSTS", "a 4 b 1 c 4").run()
    };
    allocated("-t -v -n 6 -spawner=mpi").printed("-v -n 6 -host a:3,b:1,c:2 ", 1);
    allocated("-t -n 9 -spawner=mpi").printed("-n 9 \"", 1);
}

#[test]
fn repeated_hosts_are_laid_out_as_gasnet_does() {
    let scratch = Scratch::default();
    let file = scratch.file("nodes", "a\na\nb\nb\n").into_os_string();
    let placed = |job: Job, hosts: &str| {
        let ended = job.env("GASNET_SSH_CMD", LOCAL_RSH).run();
        for (rank, host) in hosts.chars().enumerate() {
            ended.succeeded().printed(&format!("rank {rank} of {} on {host}\n", hosts.len()), 1);
        }
    };
    for (name, value) in [
        ("GASNET_SSH_SERVERS", "a a b b".into()),
        ("GASNET_SSH_NODEFILE", file.clone()),
        ("PBS_NODEFILE", file.clone()),
    ] {
        let job = called("gasnetrun_ofi", "-n 2").env(name, value);
        placed(job.clone(), "ab");
        placed(job.env("GASNET_SSH_KEEPDUP", "1"), "aa");
    }
    let listed = |name, flags| called(name, flags).env("GASNET_SSH_SERVERS", "a b a b");
    placed(listed("gasnetrun_ibv", "-n 5 -N 3").env("GASNET_SSH_KEEPDUP", "yes"), "aabba");
    placed(listed("amudprun", "-np 2"), "ab");
    placed(listed("gasnetrun_smp", "-n 2 -spawner=ssh"), "aa");
    placed(
        called("gasnetrun_ibv", "-n 1").env("GASNET_SSH_SERVERS", "c").env("GASNET_NODEFILE", file),
        "c",
    );
}

#[test]
fn a_host_that_comes_twice_numbers_and_binds_its_ranks_as_one() {
    let scratch = Scratch::default();
    let script = "echo $GASLINE_RANK $GASLINE_LOCAL_RANK/$GASLINE_LOCAL_SIZE $(pwd -P) \
                  $(grep Cpus_allowed_list /proc/self/status)";
    let job = Job::bare("sh").args(["-c", script]).under_gasnet("gasnetrun_ofi", "-n 3");
    let job = job.env("GASNET_SSH_SERVERS", "a b a").env("GASNET_SSH_KEEPDUP", "1");
    let job = job.env("GASNET_SSH_CMD", LOCAL_RSH).env("GASNET_SSH_REMOTE_PATH", scratch.path());
    let ended = job.under(["taskset", "-c", "0,1"]).run();
    let directory = scratch.path().canonicalize().unwrap();
    for (place, cpus) in [("0 0/2", "0"), ("1 0/1", "0-1"), ("2 1/2", "1")] {
        ended.printed(&format!("{place} {} Cpus_allowed_list: {cpus}\n", directory.display()), 1);
    }
}
