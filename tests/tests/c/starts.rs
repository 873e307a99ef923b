//! Starts that must run rightly, or be refused with the reason.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use gasline_tests::{Job, launcher, program};
use nix::sys::signal::{Signal, kill};

use crate::install::{PREFIX, build, source};

const UDP: [&str; 3] = ["--conduit", "udp", "--no-pshm"];

fn built(name: &str, package: &str, files: &[&str], options: &[&str]) -> PathBuf {
    let files = files.iter().map(|file| source(&format!("tests/tests/c/starts/{file}.c")));
    build(name, package, &Vec::from_iter(files.chain(options.iter().map(PathBuf::from))))
}

static LOADER: LazyLock<PathBuf> =
    LazyLock::new(|| built("loader", "gasline", &["loader", "module"], &[]));

/// Two files, since one is loaded only once.
static MODULES: LazyLock<[PathBuf; 2]> = LazyLock::new(|| {
    let first = built("first.so", "gasline", &["module"], &["-shared", "-fPIC"]);
    let second = PREFIX.join("second.so");
    std::fs::copy(&first, &second).unwrap();
    [first, second]
});

static THREADS: LazyLock<PathBuf> =
    LazyLock::new(|| built("threads", "gasnet-udp-par", &["threads"], &[]));

fn under_hydra(ranks: u32, job: Job) -> Job {
    job.under(["mpiexec.hydra", "-n", &ranks.to_string()]).offline()
}

fn under_gasline(flags: &str, job: Job) -> Job {
    job.under(flags.split(' ')).under(["run"]).under([launcher()])
}

/// GCC's OpenMP library pins the main thread as it loads, before any code of the program's.
fn with_openmp(program: &Path, setting: &str) -> Job {
    Job::bare(program).under(["env", "LD_PRELOAD=libgomp.so.1"]).flags(setting.split(' '))
}

fn on_two_cpus(job: Job) -> Job {
    job.under(["taskset", "-c", "0,1"])
}

#[test]
fn a_second_copy_of_the_library_is_refused() {
    let [first, second] = &*MODULES;
    let modules = Job::bare(&*LOADER).args([first, second]);
    let own_first = Job::bare(&*LOADER).arg("own").arg(second);
    let own_second = Job::bare(&*LOADER).arg(first).arg("own");
    let rust_first = Job::bare(program("start-ranks")).arg("plug-in").arg(second);
    for (job, ranks) in [
        (under_gasline("-n 2", modules.clone()), 2),
        (under_gasline("-n 2", rust_first), 2),
        (under_hydra(2, own_first.clone()), 2),
        (own_first.env("GASNET_PSHM_NODES", "2"), 2),
        (own_second, 1),
    ] {
        let ended = job.run();
        ended.succeeded().printed(&format!("step 1: {ranks}"), ranks).printed("step 2: -1", ranks);
        ended.check(ended.stderr.contains("another copy of Gasline"), "gave no reason");
    }
}

#[test]
fn a_ranks_child_may_start_a_copy_and_a_module_outlasts_its_unloading() {
    let job = |steps: &[&str]| Job::new(2, &*LOADER).args(steps);
    let module = MODULES[0].to_str().unwrap();
    job(&["own", "fork", module]).run().succeeded().printed("step 3: 1", 2);
    job(&["own", "exec", "own"]).run().succeeded().printed("step 1: 1", 2);
    // A thread of the module's would keep it loaded by itself.
    job(&[module, "close"]).flags(["--progress", "off"]).run().succeeded().printed("step 1: 2", 2);
}

#[test]
fn ranks_that_disagree_are_refused() {
    let everything = built(
        "threads-everything",
        "gasnet-udp-par",
        &["threads"],
        &["-DGASNET_SEGMENT_EVERYTHING"],
    );
    let beside = |flags: &[&str], other: &Path| {
        Job::new(1, &*THREADS).flags(UDP).arg(":").args(flags).arg(other).run()
    };
    let small = beside(&["-x", "GASLINE_SMALL_BUFFERS=1"], &THREADS);
    small.exited(1).said_only(&["rank 1 has GASLINE_SMALL_BUFFERS=1"]);
    beside(&["-x", "GASLINE_CHANNELS=2"], &THREADS).exited(1).said_only(&["GASLINE_CHANNELS 2"]);
    beside(&[], &everything).exited(1).said_only(&["rank 1 has the C API with segment-everything"]);
    beside(&[], &program("start-ranks")).exited(1).said_only(&["rank 1 has the Rust API"]);

    let free = "PROGRESS=off HUGE_PAGES=0 MAX_SEGSIZE=4M PEER_TIMEOUT=200 STATS=1 LOG=error";
    let flags = Vec::from_iter(free.split(' ').map(|setting| format!("GASLINE_{setting}")));
    let flags = Vec::from_iter(flags.iter().flat_map(|flag| ["-x", flag]));
    beside(&flags, &THREADS).succeeded();
}

#[test]
fn our_threads_have_the_cpus_of_a_process_whose_main_thread_openmp_has_pinned() {
    for setting in ["OMP_PROC_BIND=true OMP_PLACES=threads", "OMP_PLACES={0}"] {
        let job = with_openmp(&THREADS, setting);
        for (job, ranks) in [
            (job.clone(), 1),
            (under_gasline("-n 2 --bind none", job.clone()), 2),
            (under_hydra(2, job.clone()), 2),
            (job.clone().env("GASNET_PSHM_NODES", "2"), 2),
            (job.clone().arg("2").env("GASNET_SPAWNFN", "L"), 2),
        ] {
            let ended = on_two_cpus(job).run();
            ended.succeeded().printed("main has 1", ranks).printed("gasline-progres has 2", ranks);
            ended.printed(" has 1", ranks);
        }
    }
}

#[test]
fn a_binding_of_the_whole_process_is_kept() {
    let job = with_openmp(&THREADS, "OMP_PROC_BIND=true");
    let wrapped = job.clone().under(["taskset", "-c", "1"]);
    for job in [
        wrapped.clone(),
        under_gasline("-n 1", wrapped.clone()),
        under_hydra(2, wrapped),
        under_gasline("-n 2", job.clone()),
        job.env("GASNET_PSHM_NODES", "2").env("GASLINE_BIND", "auto"),
    ] {
        let ended = on_two_cpus(job).run();
        ended.succeeded().printed(" has 2", 0);
        ended.check(ended.stdout.contains("gasline-progres has 1"), "had no progress thread");
    }
}

#[test]
fn tasks_run_on_the_cpus_of_the_process() {
    let ranks = program("start-ranks");
    let setting = "OMP_PROC_BIND=true OMP_PLACES=threads";
    for job in [with_openmp(&ranks, setting).arg("task"), Job::bare(&ranks).arg("pin-then-task")] {
        on_two_cpus(job).run().succeeded().printed("main has 1, and a task 2", 1);
    }
}

#[test]
fn a_module_that_is_loaded_after_openmp_finds_the_cpus_too() {
    let options = ["-shared", "-fPIC", "-DMODULE"];
    let module = built("threads.so", "gasline", &["threads"], &options);
    let job = with_openmp(&LOADER, "OMP_PROC_BIND=true OMP_PLACES=threads").arg(module);
    on_two_cpus(job).run().succeeded().printed("main has 1", 1).printed("progres has 2", 1);
}

#[test]
fn a_variable_of_gasnets_that_has_no_effect_draws_one_warning() {
    let job = Job::bare(&*THREADS).env("GASNET_SND_THREAD", "0").env("GASNET_PREFIX", "/opt");
    let all = job.clone().env("GASNET_BARRIER", "AMDISSEM");
    let one = job.args([":", "-x", "GASNET_BARRIER=AMDISSEM"]).arg(&*THREADS);
    for job in [
        under_gasline("-n 3", all.clone()),
        under_hydra(3, all.clone()),
        all.clone().env("GASNET_PSHM_NODES", "3"),
        under_gasline("-n 1", one),
    ] {
        job.run().succeeded().said_only(&["warning", "GASNET_BARRIER is ignored"]);
    }
    let quiet = all.env("GASNET_QUIET", "Y").run();
    quiet.succeeded().check(quiet.stderr.is_empty(), "warned");
}

#[test]
fn gasnets_variables_for_debugging_are_obeyed() {
    let job = Job::bare(&*THREADS);
    let verbose = job.clone().env("GASNET_VERBOSEENV", "1").env("GASNET_MAX_SEGSIZE", "4MB");
    verbose.run().succeeded().said(&["GASNET_MAX_SEGSIZE = 4MB"]);
    let traced = job.clone().env("GASNET_BACKTRACE_SIGNAL", "usr2").env("RAISE", "1").run();
    traced.succeeded().check(traced.stderr.contains("threads("), "printed no backtrace");
    for (name, value) in [("GASNET_FREEZE", "1"), ("GASNET_FREEZE_SIGNAL", "SIGUSR2")] {
        let mut running = job.clone().env(name, value).env("RAISE", "1").start();
        running.wait_until(|job| job.stderr().contains("is frozen"));
        kill(running.pid(), Signal::SIGKILL).unwrap();
        running.wait().exited(-9);
    }
}
