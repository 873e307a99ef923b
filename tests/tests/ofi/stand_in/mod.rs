//! Providers of real hardware, as `fabric.c` models them.

mod devices;

use std::sync::LazyLock;
use std::time::Duration;

use gasline_conduit::Sleep;
use gasline_tests::{Ended, Job, Scratch, launcher};

use crate::c_library;
use crate::conduit::{job, strangers, traffic};

static DIRECTORY: LazyLock<String> = LazyLock::new(|| {
    let real = format!("-DREAL_LIBRARY={:?}", c_library::installed("libfabric.so.1"));
    let library = c_library::build("libfabric.so.1", include_str!("fabric.c"), &[&real]);
    library.parent().unwrap().to_str().unwrap().into()
});

fn settings(profile: &str) -> [(&str, &str); 3] {
    [("LD_LIBRARY_PATH", &DIRECTORY), ("GASLINE_TEST_FABRIC", profile), ("SLINGSHOT_VNIS", "7")]
}

pub fn on(profile: &str, job: Job) -> Job {
    settings(profile).into_iter().fold(job, |job, (name, value)| job.env(name, value))
}

fn suite(profile: &str, ranks: u32) -> Job {
    let job = Job::conformance(ranks).flags(["--conduit", "ofi"]);
    on(profile, job.limit(Duration::from_secs(400)))
}

fn check(profile: &str, ranks: u32) -> Job {
    on(
        profile,
        Job::bare(launcher()).args(["check", "--no-pshm", "--stats", "-n", &ranks.to_string()]),
    )
}

/// A host with `count` hardware contexts.
fn contexts(count: usize) -> Scratch {
    let scratch = Scratch::default();
    (0..count).for_each(|number| _ = scratch.file(&number.to_string(), ""));
    scratch
}

/// Gives `job` a sysfs whose buses and classes have only what `script` makes there.
fn with_sysfs(job: Job, script: &str) -> Job {
    let mount = "mount -t tmpfs none /sys/class; mount -t tmpfs none /sys/bus; cd /sys";
    job.under([
        "unshare",
        "--mount",
        "sh",
        "-ec",
        &format!("({mount}; {script}); exec \"$@\""),
        "sh",
    ])
}

/// The NICs that `gasline check` printed for each rank.
fn nics(ended: &Ended) -> Vec<&str> {
    let ranks = ended.succeeded().stdout.lines().filter(|line| line.starts_with("  rank "));
    ranks.map(|line| line.split_once(": ").unwrap().1).collect()
}

#[test]
fn cxi_conforms_beside_shared_memory_with_the_adapters_atomics() {
    let ended = suite("cxi", 3).flags(["--pshm-size", "2"]).run();
    for counter in ["rdma_atomics", "pinned_bytes", "injected_sends"] {
        ended
            .conformed()
            .check(ended.counted("ofi", counter) > 0, &format!("counted no {counter}"));
    }
    assert!(ended.counted("pshm", "requests") > 0);
    assert_eq!(ended.counted("ofi", "read_backs"), 0);
}

#[test]
fn what_cannot_be_flushed_or_followed_at_once_is_read_back_later() {
    let cxi = check("cxi", 2).env("FI_CXI_MR_MATCH_EVENTS", "1").env("GASLINE_TEST_RELEASE", "2.2");
    for job in [cxi, check("novel", 2)] {
        let ended = job.args(["--conduit", "ofi"]).run();
        assert!(ended.succeeded().counted("ofi", "late_read_backs") > 0);
    }
}

#[test]
fn cxis_descriptor_is_slept_on_only_in_releases_where_it_works() {
    let releases = ["1.22", "2.0", "2.1", "2.3"];
    let of = |release| [&settings("cxi")[..], &[("GASLINE_TEST_RELEASE", release)]].concat();
    job::with_each(&releases.map(of), || {
        job::run(1, false, |mut node| {
            std::thread::sleep(Duration::from_millis(100));
            let Sleep::Until { timeout, .. } = node.conduit.prepare_sleep().unwrap() else {
                panic!("an idle conduit is busy");
            };
            let is_old = std::env::var("GASLINE_TEST_RELEASE").unwrap().as_str() < "2.1";
            assert_eq!(timeout == Some(Duration::from_micros(250)), is_old);
        });
    });
}

#[test]
fn cxis_variables_are_set_before_an_mpi_could_start_and_efas_yield_to_the_users() {
    // The launcher opens no conduit, and its ranks inherit what it was given as it loaded.
    let job = || Job::new(1, "sh").args(["-c", "echo mode=$FI_CXI_RX_MATCH_MODE."]);
    with_sysfs(job(), "mkdir -p class/cxi/cxi0/device").run().printed("mode=hybrid.", 1);
    with_sysfs(job(), "true").run().printed("mode=.", 1);
    check("efa", 2).args(["--conduit", "ofi"]).env("FI_EFA_USE_HUGE_PAGE", "1").run().succeeded();
}

#[test]
fn efa_conforms_on_two_devices_a_rank() {
    let ended = suite("efa", 2).flags(["--no-pshm"]).run();
    assert_eq!(ended.conformed().counted("ofi", "channels_used"), 4);
    assert!(ended.counted("ofi", "pinned_bytes") > 0);
}

#[test]
fn opx_conforms_with_one_context_a_rank() {
    let host = contexts(4);
    let job = suite("opx", 3).flags(["--no-pshm"]).env("GASLINE_TEST_CONTEXTS", host.path());
    assert_eq!(job.run().conformed().counted("ofi", "endpoints"), 3);
}

#[test]
fn a_second_endpoint_is_opened_where_there_are_contexts_for_it() {
    let job = |host: &Scratch| {
        check("psm2", 2).args(["--conduit", "ofi"]).env("GASLINE_TEST_CONTEXTS", host.path())
    };
    let plenty = contexts(4);
    assert_eq!(job(&plenty).run().succeeded().counted("ofi", "endpoints"), 4);
    // What the driver says is believed, since some releases abort when they find no context.
    let adapter =
        "mkdir -p class/infiniband/hfi1_0/device; echo 3 >class/infiniband/hfi1_0/nfreectxts";
    assert_eq!(with_sysfs(job(&plenty), adapter).run().succeeded().counted("ofi", "endpoints"), 2);
    job(&contexts(1)).run().exited(1).said(&["psm2 on hfi1_0", "open an endpoint", "fewer ranks"]);
}

#[test]
fn every_profile_carries_traffic_from_any_memory() {
    job::with_each(&["cxi", "efa", "novel"].map(settings), || {
        traffic::check(Some(std::env::var("GASLINE_TEST_FABRIC").unwrap() == "cxi"));
    });
}

#[test]
fn every_profile_keeps_strangers_out() {
    let brief = |profile| [&settings(profile)[..], &[("GASLINE_PEER_TIMEOUT", "1")]].concat();
    job::with_each(&["cxi", "efa", "opx", "novel"].map(brief), || {
        strangers::are_kept_out();
        let is_guessable = std::env::var("GASLINE_TEST_FABRIC").unwrap() != "opx";
        strangers::are_looked_for_once_a_connection(is_guessable);
    });
}

#[test]
fn a_job_that_falls_back_to_udp_beside_an_adapter_says_why_once() {
    let job = || Job::conformance(3).flags(["--no-pshm"]).arg("exchange").env("FI_PROVIDER", "tcp");
    let adapter = "mkdir -p class/infiniband/mlx5_0/device";
    let parts = ["falls back to udp", "rank 0 on ", "cannot use ibv: ", "ofi: it would drive no"];
    with_sysfs(job(), adapter).run().conformed().said(&parts);
    for quiet in [with_sysfs(job().flags(["--conduit", "udp"]), adapter), with_sysfs(job(), "true")]
    {
        let ended = quiet.run();
        ended.conformed().check(!ended.stderr.contains("falls back"), "warned");
    }
}

#[test]
fn a_provider_that_cannot_wake_a_sleeper_is_polled_often() {
    job::with_each(&["efa", "opx", "psm2", "novel"].map(settings), || {
        job::run(1, false, |mut node| {
            std::thread::sleep(Duration::from_millis(100));
            let Sleep::Until { timeout, .. } = node.conduit.prepare_sleep().unwrap() else {
                panic!("an idle conduit is busy");
            };
            assert_eq!(timeout, Some(Duration::from_micros(250)));
        });
    });
}

#[test]
fn ranks_take_the_nics_near_their_cpus() {
    let [first, second, ..] = gasline_boot::allowed_cpus()[..] else { panic!("it takes two CPUs") };
    let host = format!(
        "mkdir -p class/cxi/cxi0/device class/infiniband/mlx5_0/device bus/pci/devices
         cd bus/pci/devices; for n in 0 1 2 3; do mkdir 0000:${{n}}1:00.0; done
         for n in 0 3; do echo {second} >0000:${{n}}1:00.0/local_cpulist; done
         for n in 1 2; do echo {first} >0000:${{n}}1:00.0/local_cpulist; done"
    );
    let bind = format!(
        "cpu={first}; [ $GASLINE_RANK = 0 ] || cpu={second}; exec taskset -c $cpu \"$0\" check"
    );
    let job = Job::new(2, "sh").flags(["--no-pshm", "--bind", "none"]).args(["-c", &bind]);
    let ended = with_sysfs(on("cxi", job.arg(launcher())), &host).run();
    assert_eq!(nics(&ended), ["cxi1 (cxi), cxi2 (cxi)", "cxi0 (cxi), cxi3 (cxi)"]);
    let named = check("cxi", 2).args(["--conduit", "ofi"]).run();
    assert_eq!(nics(&named), ["cxi0 (cxi), cxi2 (cxi)", "cxi1 (cxi), cxi3 (cxi)"]);
}

#[test]
fn verbs_is_tried_first_only_where_no_adapter_has_a_provider_of_its_own() {
    let adapter = |name, driver| {
        format!("d=class/infiniband/{name}/device; mkdir -p $d; ln -s ../{driver} $d/driver")
    };
    for (profile, beside) in [
        ("cxi", "mkdir -p class/cxi/cxi0/device".into()),
        ("efa", adapter("rdmap0", "efa")),
        ("opx", adapter("hfi1_0", "hfi1")),
        ("novel", "true".into()),
    ] {
        let job = Job::conformance(2).flags(["--no-pshm"]).arg("exchange").env("LD_DEBUG", "files");
        let host = format!("{}; {beside}", adapter("mlx5_0", "mlx5_core"));
        let ended = with_sysfs(on(profile, job), &host).run();
        assert!(ended.conformed().counted("ofi", "messages") > 0);
        let tried_verbs = ended.stderr.contains("libibverbs.so.1 [0];  dynamically loaded");
        assert_eq!(tried_verbs, profile == "novel", "{profile}");
    }
}

#[test]
fn a_job_without_a_vni_is_told_how_to_get_one() {
    let job = check("cxi", 2).args(["--conduit", "ofi"]).under(["env", "-u", "SLINGSHOT_VNIS"]);
    job.run().exited(1).said(&["cxi on cxi", "open the device", "VNI", "srun"]);
}

#[test]
fn check_reports_wrong_data_and_a_hang_with_the_ranks_and_a_remedy() {
    let job = |fault| check("opx", 2).args(["--conduit", "ofi"]).env("GASLINE_TEST_FAULT", fault);
    job("short")
        .run()
        .exited(1)
        .printed("put                       FAILED\n    rank 0 on ", 1)
        .printed("5000 bytes were wrong at the target", 2)
        .printed("get                       ok", 1)
        .printed("The check failed", 1);
    let hung = job("lost").env("GASLINE_PEER_TIMEOUT", "100").run();
    hung.exited(1).said(&["get did not finish in 15 s with rank", "hfi1_0 (opx)", "GASLINE_IFACE"]);
}

#[test]
fn info_gives_each_choice_with_its_source() {
    let info = |profile| on(profile, Job::bare(launcher()).arg("info")).run();
    info("cxi")
        .printed("on cxi0, cxi1, cxi2, cxi3, because it drives an adapter", 1)
        .printed("each atomic update is flushed to memory (cxip_atomic.c", 1)
        .printed("FI_CXI_RX_MATCH_MODE=hybrid", 1);
    let host = "mkdir -p class/cxi/cxi0/device class/infiniband/mlx5_0/device";
    with_sysfs(on("novel", Job::bare(launcher()).arg("info")), host)
        .run()
        .printed("no working provider for the cxi adapter", 1);
    info("novel").printed("polls on a short timer (nothing is known of this provider)", 1);
}
