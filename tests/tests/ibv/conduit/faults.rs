//! Each failure ends in bounded time with its cause and remedy.

use std::time::Duration;

use gasline_conduit::{Body, Error, Result, Setup};
use gasline_conduit_ibv::DRIVER;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Uid, setuid};

use super::{Job, Node};
use crate::vm::{guest, reconfigure, set};

#[track_caller]
fn assert_says<T>(result: Result<T>, parts: &[&str]) {
    let text = result.err().expect("it should fail").to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

fn poll_until_error(node: &mut Node) -> Result<()> {
    loop {
        node.poll()?;
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn probe_lists_the_ports_with_their_routable_addresses() {
    guest(|| {
        let probe = (DRIVER.probe)().unwrap();
        let ports =
            "rxe0:1 (software RoCE v2, 203.0.113.1), rxe1:1 (software RoCE v2, 198.51.100.1)";
        assert_eq!((probe.detail.lines().next(), probe.accelerated), (Some(ports), false));
        assert!(probe.detail.ends_with("partition 0x7fff, service level 0, traffic class 106"));
        set("GASNET_IBV_PORTS", "mlx5_0+rxe1:1,2");
        assert!(
            (DRIVER.probe)()
                .unwrap()
                .detail
                .starts_with("rxe1:1 (software RoCE v2, 198.51.100.1)\n")
        );
    });
}

#[test]
fn bad_settings_are_named() {
    guest(|| {
        for (name, value, says) in [
            ("GASLINE_IBV_PORTS", "mlx5_0", "the usable ports are rxe0:1, rxe1:1"),
            ("GASNET_IBV_PORTS", "mlx5_0+mlx5_1", "the usable ports are rxe0:1, rxe1:1"),
            ("GASLINE_IBV_PKEY", "0x10000", "from 1 to 65535"),
            ("GASLINE_IBV_SERVICE_LEVEL", "16", "from 0 to 15"),
            ("GASLINE_IBV_TRAFFIC_CLASS", "high", "from 0 to 255"),
            ("GASLINE_IBV_MAX_CONNECTIONS", "1", "from 2 to"),
            ("GASLINE_IBV_GID_INDEX", "9", "rxe0:1 has no GID 9"),
            ("GASLINE_IBV_GID_INDEX", "-1", "from 0 to 255"),
            ("GASLINE_IBV_FENCED_PUTS", "maybe", "0 or 1"),
            ("GASLINE_PEER_TIMEOUT", "0", "above 0"),
        ] {
            set(name, value);
            assert_says((DRIVER.probe)(), &[name, says]);
            set(name, "");
        }
    });
}

#[test]
fn a_port_that_is_down_and_a_missing_device_are_named() {
    guest(|| {
        let down = reconfigure(
            "ip link set rail0 down; ip link set rail1 down",
            "ip link set rail0 up; ip link set rail1 up",
        );
        assert_says((DRIVER.probe)(), &["port rxe0:1 is down", "port rxe1:1 is down", "cable"]);
        let _gone = reconfigure(
            "rdma link delete rxe0; rdma link delete rxe1",
            "for n in 0 1; do rdma link add rxe$n type rxe netdev rail$n; done",
        );
        drop(down);
        assert_says((DRIVER.probe)(), &["no verbs device", "ibverbs-providers"]);
    });
}

#[test]
fn a_port_that_goes_down_under_a_busy_or_an_idle_connection_is_named() {
    guest(|| {
        set("GASLINE_PEER_TIMEOUT", "1");
        let mut job = Job::open(2, true);
        job.send(0, 1, b"hello");
        job.receive(1);
        job.finish(0, 0);
        let _down = reconfigure("ip link set rail0 down", "ip link set rail0 up");
        let busy = &mut job.nodes[1];
        assert!(busy.conduit.try_send(0, b"anyone?", Body::EMPTY).unwrap());
        assert_says(poll_until_error(busy), &["port rxe0:1 is down", "cable"]);
        let node = &mut job.nodes[0];
        let error = std::iter::repeat_with(|| node.poll()).find(Result::is_err).unwrap();
        assert_says(error, &["port rxe0:1 is down", "cable"]);
    });
}

#[test]
fn a_dead_peer_is_named_unless_it_was_only_owed_credits() {
    guest(|| {
        set("GASLINE_PEER_TIMEOUT", "5");
        let mut job = Job::open(4, true);
        for rank in [0, 1] {
            job.send(rank, 3, b"hello");
        }
        job.send(3, 1, b"goodbye");
        let mut last = job.nodes.pop().unwrap();
        while !last.conduit.is_drained() {
            last.poll().unwrap();
        }
        drop(last);

        let [talker, debtor, stranger] = &mut job.nodes[..] else { unreachable!() };
        while debtor.count("credit_messages") == 0 {
            debtor.poll().unwrap();
        }
        assert!(talker.conduit.try_send(3, b"anyone?", Body::EMPTY).unwrap());
        talker.conduit.flush().unwrap();
        assert!(!stranger.conduit.try_send(3, b"anyone?", Body::EMPTY).unwrap());
        assert_says(poll_until_error(stranger), &["rank 3 is unreachable", "no answer in 5s"]);
        assert_says(poll_until_error(talker), &["rank 3 is unreachable", "stopped answering"]);

        while !debtor.conduit.waiting_for().is_empty() {
            debtor.poll().unwrap();
            assert!(debtor.conduit.is_drained());
        }
        assert!(matches!(
            debtor.conduit.try_send(3, b"x", Body::EMPTY),
            Err(Error::Peer { rank: 3, .. })
        ));
    });
}

#[test]
fn past_the_bound_a_dead_peer_is_named_and_a_stopped_one_is_waited_for() {
    guest(|| {
        set("GASLINE_PEER_TIMEOUT", "0.5");
        set("GASLINE_IBV_MAX_CONNECTIONS", "2");
        let mut job = Job::open(3, true);
        drop(job.nodes.pop());
        let _stopped = job.nodes.pop();
        for peer in [1, 2] {
            job.send(0, peer, b"anyone?");
        }
        let talker = &mut job.nodes[0];
        assert_says(poll_until_error(talker), &["rank 2 is unreachable", "datagrams on rxe"]);
        let waits = talker.conduit.waiting_for().concat();
        assert!(waits.contains("messages in datagrams (stopped, busy or"), "{waits}");
    });
}

#[test]
fn an_ordinary_user_gets_the_hard_limit_and_is_told_what_it_lacks() {
    guest(|| {
        setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, 16 << 20).unwrap();
        setuid(Uid::from_raw(65534)).unwrap();
        let mut job = Job::open(1, false);
        job.segment(0, 1 << 20);
        let segment = job.try_segment(0, 8 << 20);
        assert_says(segment, &["register memory", "limit is 16384 KiB", "at least 2", "ulimit -l"]);
        drop(job);

        setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, 64 << 10).unwrap();
        let allgather = &mut |card: &[u8]| Ok(vec![card.to_vec()]);
        let alone = Setup {
            channel: gasline_conduit::Channel::ONLY,
            rank: 0,
            hosts: &[0],
            secret: [0; 16],
            small_buffers: false,
            allgather,
        };
        assert_says((DRIVER.open)(alone), &["network buffers", "limit is 64 KiB", "ulimit -l"]);
    });
}
