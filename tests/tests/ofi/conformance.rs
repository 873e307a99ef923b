//! The conformance suite on each provider, alone and beside shared memory.

use std::time::Duration;

use gasline_tests::Job;

use crate::PROVIDERS;

const ALONE: [&str; 1] = ["--no-pshm"];
const MIXED: [&str; 2] = ["--pshm-size", "2"];

fn suite(ranks: u32, provider: &str) -> Job {
    let job = Job::conformance(ranks).limit(Duration::from_secs(400));
    job.flags(["--conduit", "ofi"]).env("FI_PROVIDER", provider)
}

fn alone(provider: &str) {
    let ended = suite(3, provider).flags(ALONE).run();
    assert!(ended.conformed().counted("ofi", "rdma_writes") > 0);
    assert_eq!(ended.counted("ofi", "rdma_atomics") > 0, provider == "sockets");
}

/// Neighbours' own instructions beat these providers' atomics, so nobody uses those.
fn mixed(provider: &str) {
    let ended = suite(3, provider).flags(MIXED).run();
    assert!(ended.conformed().counted("ofi", "rdma_writes") > 0);
    assert!(ended.counted("pshm", "requests") > 0);
    assert_eq!(ended.counted("ofi", "rdma_atomics"), 0);
    suite(3, provider).flags(MIXED).arg("computing").run().conformed();
}

macro_rules! each_provider {
    ($($name:ident: $index:literal),*) => {$(
        mod $name {
            #[test]
            fn alone() {
                super::alone(crate::PROVIDERS[$index]);
            }

            #[test]
            fn mixed() {
                super::mixed(crate::PROVIDERS[$index]);
            }
        }
    )*};
}

each_provider!(rxm: 0, sockets: 1, rxd: 2);

#[test]
fn the_smallest_buffers_with_no_injection_and_no_thread() {
    let job = suite(2, PROVIDERS[0]).flags(ALONE).flags(["--progress", "off"]);
    let ended = job.env("GASLINE_SMALL_BUFFERS", "1").env("GASLINE_OFI_INJECT", "0").run();
    assert!(ended.conformed().counted("ofi", "bounced_bytes") > 0);
    assert_eq!(ended.counted("ofi", "injected_sends"), 0);
}

#[test]
fn several_channels() {
    let ended = suite(3, PROVIDERS[0]).flags(MIXED).env("GASLINE_CHANNELS", "2").run();
    assert_eq!(ended.conformed().counted("ofi", "channels_used"), 6);
}
