//! Put, get and atomics.

use gasline_conduit::{Atomic, AtomicOp, AtomicType, Body, Channel, Rank, Sink, Ticket};
use gasline_conduit_ibv::DRIVER;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use super::{Job, Segment, pattern};
use crate::vm::{guest, set};

/// Moves sizes on both sides of each limit, from and to the segment and the heap.
fn move_every_size(small: bool) -> Job {
    let mut job = Job::open(2, small);
    let most = if small { 100_001 } else { (1 << 20) + 70_001 };
    let [near, far] = [0, 1].map(|rank| job.segment(rank, most + 8));
    let sizes = [1, 220, 221, 257, 8193, 16_385, 65_536, 65_537, most];
    for (seed, len) in sizes.into_iter().enumerate() {
        let mut data = pattern(seed, len);
        job.put(far.at(3), data.as_ptr(), len);
        assert!(far.read(0, len + 4) == [&[0; 3], &data[..], &[0]].concat(), "heap put of {len}");
        job.get(far.at(3), near.start, len);
        assert!(near.read(0, len + 1) == [&data[..], &[0]].concat(), "segment get of {len}");

        data.reverse();
        near.write(&data);
        job.put(far.at(3), near.start, len);
        let mut back = vec![0; len + 1];
        job.get(far.at(3), back.as_mut_ptr(), len);
        assert!(back == [&data[..], &[0]].concat(), "segment put and heap get of {len}");
    }
    job
}

#[test]
fn large_transfers_are_striped_over_two_rails() {
    guest(|| {
        for small in [false, true] {
            let node = &move_every_size(small).nodes[0];
            assert!(node.count("striped") >= 4);
            let first = node.count("rail0_bytes");
            let second = node.count("rail1_bytes");
            assert!(second > first / 3, "{first} and {second} bytes");
        }
    });
}

#[test]
fn one_named_rail_carries_everything() {
    guest(|| {
        set("GASLINE_IBV_PORTS", "rxe1:1");
        let node = &move_every_size(true).nodes[0];
        assert_eq!((node.count("striped"), node.count("connections")), (0, 1));
    });
}

#[test]
fn more_ports_than_a_channel_has_rails_are_dealt_to_channels() {
    guest(|| {
        set("GASLINE_IBV_PORTS", "rxe0,rxe1,rxe0,rxe1,rxe0,rxe1");
        for index in 0..2 {
            let mut job = Job::open_channel(&DRIVER, 2, true, Channel { index, count: 2 });
            let placement = job.nodes[0].conduit.placement();
            assert_eq!((placement.nics, placement.stripes), (vec![format!("rxe{index}:1"); 3], 2));
            job.send(0, 1, b"hello");
            job.receive(1);
        }
    });
}

#[test]
fn fenced_puts_are_read_back() {
    guest(|| {
        set("GASLINE_IBV_FENCED_PUTS", "1");
        let node = &move_every_size(true).nodes[0];
        assert_eq!(node.count("fences"), node.count("writes"));
    });
}

#[test]
fn a_notice_never_overtakes_its_put() {
    /// What the segment held when the notice arrived.
    struct Witness(Segment, usize, Option<Vec<u8>>);
    impl Sink for Witness {
        fn message(&mut self, _: Rank, _: &[u8]) {
            self.2 = Some(self.0.read(0, self.1));
        }
        fn completed(&mut self, _: Ticket) {}
    }
    guest(|| {
        let mut job = Job::open(2, true);
        let far = job.segment(1, 32 << 10);
        assert!(!job.nodes[0].rdma().orders_message_after_put(32 << 10), "that is striped");
        // The last needs more bounce buffers than there are, so it starts over several polls.
        for len in [8, 5000, 32_000] {
            assert!(job.nodes[0].rdma().orders_message_after_put(len));
            let data = pattern(len, len);
            // SAFETY: `data` outlives the put.
            job.start(0, |rdma| unsafe { rdma.try_put(far.at(0), data.as_ptr(), len, None, 0) });
            let mut witness = Witness(far, len, None);
            let mut sent = false;
            while witness.2.is_none() {
                sent = sent || job.nodes[0].conduit.try_send(1, b"notice", Body::EMPTY).unwrap();
                job.nodes[0].poll().unwrap();
                job.nodes[1].conduit.poll(&mut witness).unwrap();
            }
            assert!(witness.2 == Some(data), "{len} bytes");
            job.finish(0, 1);
        }
    });
}

#[test]
fn atomics_from_every_rank_and_the_owner_agree() {
    guest(|| {
        const EACH: u64 = 40;
        let mut job = Job::open(3, false);
        let word = job.segment(1, 64);
        let rdma = job.nodes[0].rdma();
        assert!(rdma.has_atomic(AtomicType::I64, AtomicOp::Add));
        assert!(!rdma.has_atomic(AtomicType::U32, AtomicOp::Add));
        assert!(!rdma.has_atomic(AtomicType::U64, AtomicOp::Xor));
        let start = |job: &mut Job, rank, (op, operand, comparand), fetched: *mut u64, ticket| {
            let atomic = Atomic { ty: AtomicType::U64, op, operand, comparand };
            // SAFETY: `fetched` is null, or is not looked at until the ticket is back.
            job.start(rank, |it| unsafe {
                it.try_atomic(word.at(8), atomic, fetched.cast(), ticket)
            });
        };

        let mut seen = [u64::MAX; 3 * EACH as usize];
        for (at, fetched) in seen.iter_mut().enumerate() {
            start(&mut job, at % 3, (AtomicOp::Add, 1, 0), fetched, at as Ticket / 3);
        }
        (0..3).for_each(|rank| job.finish(rank, EACH));
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..3 * EACH));

        start(&mut job, 2, (AtomicOp::Sub, 3 * EACH + 1, 0), std::ptr::null_mut(), 0);
        job.finish(2, 1);
        let swaps = [(AtomicOp::CompareSwap, 5, 0), (AtomicOp::CompareSwap, 7, u64::MAX)];
        for (step, old) in [(swaps[0], u64::MAX), (swaps[1], u64::MAX), ((AtomicOp::Get, 9, 9), 7)]
        {
            let mut fetched = 0;
            start(&mut job, 0, step, &raw mut fetched, 0);
            job.finish(0, 1);
            assert_eq!(fetched, old, "{step:?}");
        }
        assert_eq!(word.read(0, 24), [0u64, 7, 0].map(u64::to_ne_bytes).concat());
    });
}

#[test]
fn a_forked_child_can_read_the_segment_and_disturbs_nothing() {
    guest(|| {
        let mut job = Job::open(2, false);
        let [near, far] = [0, 1].map(|rank| job.segment(rank, 4096));
        near.write(b"inherited");
        job.put(far.at(0), near.start, 4096);
        // SAFETY: the other threads are waiting or have done their work, and hold no lock.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            std::thread::sleep(std::time::Duration::from_millis(300));
            let can_read = near.read(0, 9) == b"inherited";
            drop(job);
            // SAFETY: the child ends here.
            unsafe { nix::libc::_exit((!can_read).into()) }
        };
        for seed in 1..3 {
            // A store to a page that the child shares must not move it away from the adapter.
            near.write(&pattern(seed, 4096));
            far.write(&[0; 4096]);
            job.put(far.at(0), near.start, 4096);
            job.send(0, 1, &pattern(seed, 4096));
            assert!(far.read(0, 4096) == pattern(seed, 4096));
            assert!(job.receive(1).1 == pattern(seed, 4096));
            if seed == 1 {
                assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
            }
        }
    });
}
