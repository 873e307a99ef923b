//! Registering memory, by the counters. The stand-ins place pages as an adapter does, but go by
//! addresses, so only the ibv tests would see the data of a stale registration.

use gasline_tests::Job;

use crate::stand_in::on;

fn job(profile: &str, cases: &[&str]) -> Job {
    let job = Job::conformance(2).flags(["--conduit", "ofi", "--no-pshm"]).args(cases);
    match profile {
        "tcp" => job.env("FI_PROVIDER", "tcp"),
        "efa" => on(profile, job).env("GASNET_OFI_DEVICE", "rdmap0-rdm"),
        _ => on(profile, job),
    }
}

#[test]
fn a_working_set_is_registered_once_whatever_the_channels() {
    for channels in ["1", "4"] {
        let run = |profile| {
            job(profile, &["untouched", "passes"]).env("GASLINE_CHANNELS", channels).run()
        };
        // Each rank has 8 MiB registered. With one device, that is once.
        assert_eq!(run("novel").conformed().counted("ofi", "registered_bytes"), 16 << 20);
        assert_eq!(run("efa").conformed().counted("ofi", "registered_bytes"), 16 << 20);
        run("cxi").conformed();
        run("tcp").conformed();
    }
}

#[test]
fn a_working_set_past_the_users_limit_or_the_adapters_is_right_and_stays_within_it() {
    for profile in ["cxi", "efa", "tcp"] {
        let ended = job(profile, &["overflow"]).env("GASNET_PHYSMEM_MAX", "32M").run();
        assert!(ended.conformed().counted("ofi", "refused_registrations") > 0);
    }
    let ended = job("efa", &["overflow"]).env("GASLINE_TEST_PINNABLE", "16").run();
    assert!(ended.conformed().counted("ofi", "refused_registrations") > 0);
}

#[test]
fn the_adapters_atomics_force_other_parts_out() {
    let ended = job("cxi", &["crowded-atomics"]).env("GASNET_PHYSMEM_MAX", "24M").run();
    assert!(ended.conformed().counted("ofi", "deregistrations") > 0);
    assert!(ended.counted("ofi", "rdma_atomics") > 0);
}

#[test]
fn a_buffer_is_registered_again_only_when_its_pages_have_changed() {
    job("efa", &["kept-buffers", "changed-buffers", "racing-unmaps"]).run().conformed();
    let ended = job("efa", &["changed-buffers"]).env("GASLINE_KEEP_REGISTRATIONS", "0").run();
    let pins = ended.conformed().counted("ofi", "pins");
    assert!(pins > 0 && pins == ended.counted("ofi", "deregistrations"));
}

#[test]
fn everything_uses_rdma_for_large_transfers() {
    for profile in ["efa", "tcp"] {
        job(profile, &["everything"]).run().conformed();
    }
}

#[test]
fn freed_pages_go_back_though_peers_have_used_them() {
    for profile in ["efa", "tcp"] {
        job(profile, &["freed-pages"]).run().conformed();
    }
}

#[test]
fn a_fast_segment_is_registered_after_its_hook_unless_the_adapter_refuses_it() {
    let run = |job: Job| job.run().conformed().counted("ofi", "registered_bytes");
    assert_eq!(run(job("efa", &["in-advance"])), 128 << 20);
    assert!(run(job("efa", &["in-advance"]).env("GASLINE_TEST_PINNABLE", "32")) <= 8 << 20);
    assert!(run(job("efa", &["in-advance"]).env("GASLINE_TEST_SEGMENT", "4096")) <= 8 << 20);
}
