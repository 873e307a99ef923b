//! The habits of real adapters and fabrics, as `verbs.c` models them. The guest preloads it for the
//! tests of this module.

use std::path::PathBuf;

use gasline_conduit::{Atomic, AtomicOp, AtomicType, Body, Channel, Posted, Rank, Remote, Setup};
use gasline_conduit_ibv::DRIVER;
use gasline_tests::{Job, Scratch, launcher, program};

use crate::c_library;
use crate::conduit::{self, pattern};
use crate::vm::{guest, set};

/// Builds the shim.
pub fn library() -> PathBuf {
    let verbs = c_library::installed("libibverbs.so.1");
    c_library::build("verbs.so", include_str!("verbs.c"), &["-Wl,--no-as-needed", &verbs])
}

/// A message and a put from rank 0 to rank 1.
fn talk() -> conduit::Job {
    let mut job = conduit::Job::open(2, true);
    let far = job.segment(1, 64);
    job.send(0, 1, b"hello");
    job.put(far.at(0), b"a put".as_ptr(), 5);
    assert_eq!((job.receive(1).1, far.read(0, 5)), (b"hello".to_vec(), b"a put".to_vec()));
    job
}

#[test]
fn check_passes_with_no_inline_data_and_with_routes_that_time_out() {
    guest(|| {
        let job = Job::bare(launcher()).args(["check", "--conduit", "ibv", "--stats"]);
        let job = job.env("GASLINE_IBV_MAX_CONNECTIONS", "2");
        let ended = job.env("GASLINE_TEST_NO_INLINE", "1").env("GASLINE_TEST_TIMEOUTS", "1").run();
        ended.succeeded().printed(": rxe0:1, rxe1:1\n", 2).printed("by the network", 1);
        assert!(ended.counted("ibv", "inline") == 0 && ended.counted("ibv", "connect_retries") > 0);
        assert!(ended.counted("ibv", "unconnected_sends") > 0);
    });
}

#[test]
fn a_segment_is_registered_whole_where_the_adapters_page_on_demand() {
    guest(|| {
        let job = Job::conformance(2).flags(["--conduit", "ibv", "--no-pshm"]).arg("signal");
        let job = job.env("GASLINE_TEST_PAGING", "1");
        let ended = job.clone().run();
        assert_eq!(ended.conformed().stderr.matches("8388608 bytes on demand").count(), 4);
        assert_eq!(ended.counted("ibv", "registrations"), 2);
        let ended = job.env("GASNET_USE_ODP", "0").run();
        ended.conformed().check(!ended.stderr.contains("on demand"), "paged on demand");
    });
}

#[test]
fn device_memory_goes_through_the_adapter_or_is_staged_with_a_reason() {
    guest(|| {
        let driver = std::env::var("GASLINE_TEST_CUDA").unwrap();
        let on =
            |job: Job, means| job.env("LD_LIBRARY_PATH", &driver).env("GASLINE_TEST_GPUS", means);
        for (means, case) in
            [("dma-buf", "sources"), ("peer memory", "signals"), ("none", "signals")]
        {
            let job = Job::new(2, program("device-ranks")).arg(case);
            let ended = on(job.flags(["--conduit", "ibv", "--no-pshm", "--stats"]), means).run();
            let direct = ended.succeeded().counted("cuda", "adapter_transfers");
            assert_eq!(direct > 0, means != "none");
            let way = match means {
                "none" => {
                    "staged through the host, since it cannot be registered by dma-buf".into()
                }
                _ => format!("straight through the adapter, by {means}"),
            };
            on(Job::bare(launcher()).arg("info"), means)
                .run()
                .printed(&format!("over ibv: {way}"), 1);
        }
    });
}

#[test]
fn packets_carry_the_sites_partition_level_and_class() {
    guest(|| {
        // The first partition of the table has only limited membership.
        set("GASLINE_TEST_SITE", "1 0 106");
        talk();
        set("GASNET_IBV_PKEY", "0x7");
        set("GASLINE_IBV_SERVICE_LEVEL", "3");
        set("GASLINE_IBV_TRAFFIC_CLASS", "0x68");
        set("GASLINE_TEST_SITE", "2 3 104");
        talk();
        set("GASLINE_IBV_PKEY", "0x8009");
        let error = (DRIVER.probe)().unwrap_err().to_string();
        let expected = "rxe0:1 is not in partition 0x0009 (GASLINE_IBV_PKEY), only 0x7fff, 0x8005";
        assert!(error.contains(expected), "{error}");
    });
}

#[test]
fn a_route_that_is_slow_to_find_holds_up_no_other_peer() {
    guest(|| {
        let scratch = Scratch::default();
        set("GASLINE_TEST_GATE", scratch.path().join("gate").to_str().unwrap());
        let mut job = conduit::Job::open(3, true);
        job.send(0, 1, b"first");
        job.receive(1);
        let gate = scratch.file("gate", "");
        assert!(!job.nodes[0].conduit.try_send(2, b"held", Body::EMPTY).unwrap());
        job.send(0, 1, b"meanwhile");
        assert_eq!(job.receive(1).1, b"meanwhile");
        assert!(job.nodes[0].conduit.waiting_for().concat().contains("rank 2: the kernel to find"));
        std::fs::remove_file(gate).unwrap();
        job.send(0, 2, b"held");
        assert_eq!(job.receive(2).1, b"held");
    });
}

#[test]
fn an_all_to_all_keeps_to_two_connections_and_loses_nothing_though_handshakes_are_lost() {
    guest(|| {
        const RANKS: usize = 5;
        const ROUNDS: usize = 6;
        const LEN: usize = 40_000;
        for (name, value) in [
            ("GASLINE_IBV_MAX_CONNECTIONS", "2"),
            ("GASLINE_TEST_MOST", "2"),
            ("GASLINE_TEST_LOSS", "5"),
        ] {
            set(name, value);
        }
        let mut job = conduit::Job::open(RANKS, true);
        let far = Vec::from_iter((0..RANKS).map(|rank| job.segment(rank, (RANKS + 1) * LEN)));
        let data = Vec::from_iter((0..RANKS).map(|rank| pattern(rank, LEN)));
        let add = Atomic { ty: AtomicType::U64, op: AtomicOp::Add, operand: 1, comparand: 0 };
        // Every rank has work for every rank at once: messages, then an atomic, then a put.
        let mut done = [[0usize; RANKS]; RANKS];
        job.until(|nodes| {
            for (from, to) in (0..RANKS).flat_map(|from| (0..RANKS).map(move |to| (from, to))) {
                let node = &mut nodes[from];
                let step = done[from][to];
                let ticket = 2 * to as u64;
                let word = far[to].at(RANKS * LEN);
                let place = far[to].at(from * LEN);
                // SAFETY: `data` outlives the puts, and the atomic fetches nothing.
                done[from][to] += usize::from(unsafe {
                    match step.checked_sub(ROUNDS) {
                        None => {
                            node.conduit.try_send(to as Rank, &[step as u8], Body::EMPTY).unwrap()
                        }
                        Some(0) => {
                            node.rdma().try_atomic(word, add, std::ptr::null_mut(), ticket).unwrap()
                                != Posted::Retry
                        }
                        Some(1) => {
                            node.rdma()
                                .try_put(place, data[from].as_ptr(), LEN, None, ticket + 1)
                                .unwrap()
                                != Posted::Retry
                        }
                        Some(_) => false,
                    }
                });
            }
            done == [[ROUNDS + 2; RANKS]; RANKS]
        });
        (0..RANKS).for_each(|rank| job.finish(rank, 2 * RANKS as u64));
        for (rank, segment) in far.iter().enumerate() {
            assert!(
                segment.read(0, RANKS * LEN + 8)
                    == [&data.concat()[..], &(RANKS as u64).to_ne_bytes()].concat()
            );
            let mut next = [0; RANKS];
            for _ in 0..RANKS * ROUNDS {
                let (source, bytes) = job.receive(rank);
                assert_eq!(bytes, [next[source as usize]]);
                next[source as usize] += 1;
            }
            let node = &job.nodes[rank];
            assert!(node.count("most_connections") == 2 && node.count("closed_connections") >= 3);
        }
    });
}

#[test]
fn messages_keep_their_order_as_connections_follow_the_busy_peer_and_datagrams_are_lost() {
    guest(|| {
        const RANKS: usize = 5;
        set("GASLINE_IBV_MAX_CONNECTIONS", "2");
        set("GASLINE_TEST_MOST", "2");
        set("GASLINE_TEST_LOSS", "20");
        let mut job = conduit::Job::open(RANKS, false);
        // Some take several datagrams.
        let message = |number: usize| pattern(number, if number % 50 == 7 { 8192 } else { 8 });
        let mut sent = [0; RANKS];
        let mut send = |job: &mut conduit::Job, to: usize| {
            job.send(0, to as Rank, &message(sent[to]));
            sent[to] += 1;
        };
        for busy in [1, 2, 3, 4, 1] {
            let connected = job.nodes[0].count("sends");
            for step in 0.. {
                send(&mut job, if step % 16 == 0 { 1 + step / 16 % 4 } else { busy });
                job.nodes.iter_mut().for_each(|node| _ = node.poll().unwrap());
                if job.nodes[0].count("sends") - connected > 100 + step as u64 / 16 {
                    break;
                }
                assert!(step < 20_000, "rank {busy} got no connection");
            }
        }
        for (rank, count) in sent.into_iter().enumerate() {
            (0..count).for_each(|number| assert!(job.receive(rank) == (0, message(number))));
        }
        for counter in ["unconnected_sends", "closed_connections", "retransmits"] {
            assert!(job.nodes[0].count(counter) >= 2, "{counter}");
        }
    });
}

#[test]
fn a_rank_among_1000_hosts_of_128_keeps_to_its_share_of_queue_pairs() {
    guest(|| {
        const RANKS: Rank = 128_000;
        set("GASLINE_TEST_MOST", "256");
        set("GASLINE_IBV_PORTS", "rxe0");
        // Every rank gets this one's address, and every datagram is lost.
        set("GASLINE_TEST_LOSS", "1");
        let mut conduit = (DRIVER.open)(Setup {
            rank: 0,
            hosts: &Vec::from_iter((0..RANKS).map(|rank| rank / 128)),
            channel: Channel::ONLY,
            secret: [7; 16],
            small_buffers: false,
            allgather: &mut |mine| Ok(vec![mine.to_vec(); RANKS as usize]),
        })
        .unwrap();
        let large = vec![0; 1 << 20];
        for peer in (128..RANKS).step_by(16) {
            let to = Remote { rank: peer, key: Default::default(), offset: 0 };
            // SAFETY: the conduit is closed before the source is dropped.
            let mut put =
                |len| unsafe { conduit.rdma().unwrap().try_put(to, large.as_ptr(), len, None, 0) };
            assert_eq!(put(8).unwrap(), Posted::Declined);
            assert_eq!(put(large.len()).unwrap(), Posted::Retry);
        }
        // The other half of its 256 places is kept for peers that ask to connect.
        assert!(conduit.counters().contains(&("most_connections", 128)));
        conduit.close();
    });
}

#[test]
fn a_job_conforms_with_a_bound_of_two() {
    guest(|| {
        let cases = ["longs", "signal", "visibility", "one-sided"];
        let job = Job::conformance(4).flags(["--conduit", "ibv", "--no-pshm"]).args(cases);
        let job = job.env("GASLINE_IBV_MAX_CONNECTIONS", "2").env("GASLINE_TEST_MOST", "2");
        let ended = job.limit(std::time::Duration::from_secs(360)).run();
        assert!(ended.conformed().counted("ibv", "closed_connections") > 0);
    });
}
