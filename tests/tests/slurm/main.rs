//! Jobs on a real Slurm cluster. Needs root, and Debian's slurmctld, slurmd and slurm-client.

use gasline_tests::{Ended, Job, Running, Slurm, launcher, program};
use nix::sys::signal::{Signal, kill, killpg};

/// A script in which `$gasline` and `$ranks` are the programs.
fn shell(script: &str) -> Job {
    let job = Job::bare("bash").args(["-ec", script]);
    job.env("gasline", launcher()).env("ranks", program("launch-ranks"))
}

fn hello() -> Job {
    Job::bare(program("launch-ranks")).arg("placement")
}

#[track_caller]
fn placed(ended: &Ended, [first, second]: [usize; 2]) {
    let size = first + second;
    ended.succeeded().check(ended.stderr.is_empty(), "complained");
    ended.printed(&format!("of {size} on n1"), first).printed(&format!("of {size} on n2"), second);
}

#[test]
fn gasline_run_uses_the_allocation() {
    let slurm = Slurm::default();
    let run = |allocation, flags: &str| {
        slurm.salloc(allocation, shell(&format!("$gasline run {flags} $ranks hello"))).run()
    };
    placed(&run("-N2 -n5", ""), [4, 1]);
    placed(&run("-N2 --exclusive", "-n 2"), [1, 1]);
    placed(&run("-N2 --ntasks-per-node=2", "--hosts n2:3"), [0, 3]);
    run("-N2", "-n 4 -N 3").exited(2).said_only(&["-N 3", "allocation"]);
    let stale = shell("SLURM_JOB_ID=999 $gasline run $ranks hello");
    slurm.salloc("-N2", stale).run().exited(1).said(&["cannot start", "n1, n2", "srun"]);
    // A task keeps to its own node, and a step that holds every CPU does not block ours.
    placed(
        &slurm.salloc("-N2", shell("srun -N1 -n1 -w n2 $gasline run -n 2 $ranks hello")).run(),
        [0, 2],
    );
    let typed = shell("script -qec 'srun -n1 -N1 --pty $gasline run -n 2 $ranks hello' /dev/null");
    slurm.salloc("-N2", typed).run().succeeded().printed("1 of 2 on n2", 1);
    let beside = shell("test $SLURM_PROCID != 0 || $gasline run -n 2 $ranks hello");
    placed(&slurm.srun("-N2 -n8", beside).run(), [1, 1]);
}

#[test]
fn the_agents_are_one_step_that_carries_everything() {
    let slurm = Slurm::default();
    let rank = "echo $GASLINE_RANK $SLURMD_NODENAME step $SLURM_STEP_ID cpus $SLURM_CPUS_PER_TASK \
                $GIVEN stack $(ulimit -s) read $(cksum); seq 100000; head -c 300000 /dev/zero >&2; \
                exec $ranks attach 1M";
    let script = format!("ulimit -Ss 4000; seq 50000 | $gasline run -x GIVEN=it bash -c '{rank}'");
    let job = shell(&script).env("SLURM_LABELIO", "1").env("SLURM_UNBUFFEREDIO", "1");
    let ended = slurm.salloc("-N2 --ntasks-per-node=2 -c2", job).run();
    let input = shell("seq 50000 | cksum").run().stdout;
    ended.succeeded().printed(&format!("0 n1 step 0 cpus 2 it stack 4000 read {input}"), 1);
    ended.printed("3 n2 step 0 cpus 2 it stack 4000 read 4294967295 0\n", 1).printed("attached", 4);
    assert_eq!(ended.stdout.lines().filter(|line| line.parse::<u32>().is_ok()).count(), 400_000);
    assert_eq!(ended.stderr.matches('\0').count(), 1_200_000);

    let dying = slurm.salloc("-N2", shell("$gasline run $ranks end signal 9 wait")).run();
    dying.exited(137).said_only(&["rank 1 on n2 killed by SIGKILL"]);
}

#[test]
fn gasnets_launchers_use_the_allocation() {
    let slurm = Slurm::default();
    let in_allocation = |job| slurm.salloc("-N2 --ntasks-per-node=4", job).run();
    placed(&in_allocation(hello().under_gasnet("gasnetrun_ofi", "-n 2")), [1, 1]);
    placed(&in_allocation(hello().under_gasnet("amudprun", "-np 3 -spawn S")), [2, 1]);
    placed(&in_allocation(hello().under_gasnet("gasnetrun_ibv", "-n 2 -N 1 -spawner=pmi")), [2, 0]);
    for (mpirun, flags) in
        [("mpiexec.hydra", "-n 2 -N 2"), ("mpirun.openmpi --allow-run-as-root", "-n 2")]
    {
        let by_mpi = hello().under_gasnet("gasnetrun_ofi", &format!("{flags} -spawner=mpi"));
        let ended = in_allocation(by_mpi.env("MPIRUN_CMD", format!("{mpirun} -n %N %C")));
        ended.succeeded().printed("of 2 on n1", 1).printed("of 2 on n2", 1);
    }
    let client = shell("$ranks 2 hello").env("GASLINE_TEST_UDP_CLIENT", "1");
    placed(&in_allocation(client.env("GASNET_SPAWNFN", "S")), [1, 1]);

    let chapel = hello().under_gasnet("amudprun", "-np 2").env("GASNET_SPAWNFN", "C");
    let chapel = chapel.env("GASNET_CSPAWN_CMD", "srun -N%N %C");
    placed(&slurm.on_login(chapel.clone()).run(), [1, 1]);
    placed(&in_allocation(chapel), [1, 1]);
}

/// Starts two ranks that catch signals, and returns the job with its launcher.
fn catching(slurm: &Slurm) -> (Running, nix::unistd::Pid) {
    // The allocation outlasts the step, or Slurm's own SIGTERM could start a grace period.
    let script = r#"
        setsid env --default-signal \
            sh -c 'echo $$ >launcher; exec $gasline run --grace 1000 $ranks catch 2' &
        wait -f $! || status=$?
        while test -n "$(squeue -hs)"; do sleep 0.05; done
        exit $status"#;
    let mut job = slurm.salloc("-N2 --ntasks-per-node=1", shell(script)).start();
    job.wait_for_output("up", 2);
    let pid = std::fs::read_to_string(slurm.scratch.path().join("launcher")).unwrap();
    (job, nix::unistd::Pid::from_raw(pid.trim().parse().unwrap()))
}

#[test]
fn signals_to_the_launcher_cross_the_step() {
    let slurm = Slurm::default();
    let (job, launcher) = catching(&slurm);
    kill(launcher, Signal::SIGKILL).unwrap();
    job.wait();

    let (mut job, launcher) = catching(&slurm);
    for (signal, stopped) in [(Signal::SIGTSTP, true), (Signal::SIGCONT, false)] {
        killpg(launcher, signal).unwrap();
        job.wait_until(|job| {
            let mut all = [job.rank_pid(0), job.rank_pid(1), Some(launcher)].into_iter().flatten();
            all.all(|pid| Running::is_stopped(pid) == stopped)
        });
    }
    killpg(launcher, Signal::SIGTERM).unwrap();
    job.wait_for_output("caught SIGTERM", 2);
    slurm.scratch.file("save", "");
    job.wait().exited(143).printed("caught", 2).printed("saved", 2);
}

#[test]
fn a_batch_job_that_is_cancelled_can_save_its_state() {
    let slurm = Slurm::default();
    let script = r#"
        trap 'cat *.out' USR1
        seen() { until test "0$(grep -sc $1 ranks.out)" -ge 2; do sleep 0.05; done; }
        job=$(sbatch --parsable -N2 --ntasks-per-node=1 \
            --wrap '$gasline run --grace 1000 sh -c "exec $ranks catch 2 >>ranks.out"')
        seen up; scancel --signal=USR2 $job
        seen SIGUSR2; scancel $job
        seen SIGTERM; touch save
        seen saved; cat ranks.out"#;
    slurm.on_login(shell(script)).run().succeeded().printed("saved", 2);
}

#[test]
fn srun_starts_ranks_through_pmi() {
    let slurm = Slurm::default();
    for service in ["pmi2", "pmix"] {
        let ranks = Job::bare(program("launch-ranks")).args(["attach", "1M"]);
        let ended = slurm.srun(&format!("-N2 -n4 --mpi={service}"), ranks).run();
        ended.succeeded().printed("attached", 4);
    }
}
