//! The conduit by itself, on libfabric's software providers.

pub mod job;
mod load;
pub mod strangers;
pub mod traffic;

use gasline_conduit::{Body, Error};
use gasline_conduit_ofi::DRIVER;
use job::with_environment;

/// For each provider: traffic, channels, stopped peers, strangers, and a peer that is lost before and after first contact.
macro_rules! providers {
    ($($name:ident: $provider:literal, atomics $atomics:literal;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn carries_traffic() {
                with_environment(&[("FI_PROVIDER", $provider)], || traffic::check(Some($atomics)));
            }

            #[test]
            fn channels_carry_traffic_at_once() {
                with_environment(&[("FI_PROVIDER", $provider)], traffic::channels);
            }

            #[test]
            fn stopped_peers_are_sent_little_and_delay_nobody() {
                with_environment(&[("FI_PROVIDER", $provider)], load::stopped_peers);
            }

            #[test]
            fn keeps_strangers_out() {
                let settings = [("FI_PROVIDER", $provider), ("GASLINE_PEER_TIMEOUT", "1")];
                with_environment(&settings, || {
                    strangers::are_kept_out();
                    strangers::are_looked_for_once_a_connection(false);
                });
            }

            #[test]
            fn names_a_lost_peer() {
                let settings = [("FI_PROVIDER", $provider), ("GASLINE_PEER_TIMEOUT", "2")];
                with_environment(&settings, || {
                    std::thread::scope(|scope| {
                        scope.spawn(|| lose_a_peer(false));
                        lose_a_peer(true);
                    })
                });
            }
        }
    )*};
}

providers! {
    rxm: "tcp;ofi_rxm", atomics false;
    rxd: "udp;ofi_rxd", atomics false;
    sockets: "sockets", atomics true;
    net: "net", atomics false;
}

fn lose_a_peer(after_contact: bool) {
    job::run(2, false, |mut node| {
        if after_contact {
            node.send(1 - node.rank, b"hello");
            node.until(|node| node.conduit.is_drained());
        }
        node.meet();
        if node.rank == 0 {
            let error = loop {
                if let Err(error) =
                    node.conduit.try_send(1, b"anyone?", Body::EMPTY).and_then(|_| node.step())
                {
                    break error;
                }
            };
            assert!(matches!(error, Error::Peer { rank: 1, .. }), "{error}");
        }
    });
}

#[test]
fn a_slow_peer_is_not_taken_for_dead() {
    let settings = [("FI_PROVIDER", "tcp;ofi_rxm"), ("GASLINE_PEER_TIMEOUT", "0.1")];
    with_environment(&settings, load::slow_peers);
}

#[test]
fn the_soft_limit_on_descriptors_is_raised() {
    with_environment(&[("FI_PROVIDER", "tcp;ofi_rxm")], load::few_descriptors);
}

#[test]
fn a_rank_that_cannot_accept_a_connection_says_why() {
    let settings = [("FI_PROVIDER", "tcp;ofi_rxm"), ("GASLINE_PEER_TIMEOUT", "0.1")];
    with_environment(&settings, load::no_descriptors);
}

#[test]
fn traffic_needs_no_injection() {
    let settings = [("FI_PROVIDER", "tcp;ofi_rxm"), ("GASLINE_OFI_INJECT", "0")];
    with_environment(&settings, || traffic::check(Some(false)));
}

#[test]
fn loading_leaves_signals_and_affinity_alone() {
    with_environment(&[], || {
        let state = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            let kept = ["SigCgt", "SigIgn", "Cpus_allowed:"];
            let lines = status.lines().filter(|line| kept.iter().any(|key| line.starts_with(key)));
            lines.map(str::to_owned).collect::<Vec<_>>()
        };
        let before = state();
        let probe = (DRIVER.probe)().unwrap();
        assert_eq!((before.len(), state()), (3, before));
        assert!(probe.detail.contains("tcp") && probe.detail.contains("sockets"), "{probe:?}");
        assert!(std::fs::exists("/sys/class/infiniband").unwrap() || !probe.accelerated);
    });
}

#[test]
fn an_unknown_provider_is_answered_with_the_known_ones() {
    with_environment(&[("FI_PROVIDER", "pigeon")], || {
        let error = (DRIVER.probe)().unwrap_err().to_string();
        assert!(error.contains("FI_PROVIDER=pigeon") && error.contains("sockets"), "{error}");
    });
}

/// Takes the provider from `FI_PROVIDER`, so that it can be run on any device.
#[test]
fn the_chosen_provider_carries_traffic() {
    with_environment(&[], || traffic::check(None));
}
