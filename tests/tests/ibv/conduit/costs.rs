//! What each operation costs, by the conduit's counters and the allocator's.

use gasline_conduit::{Atomic, AtomicOp, AtomicType, Posted};
use gasline_tests::CountingAllocator;

use super::Job;
use crate::vm::guest;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// How `work` changed rank 0's counters and this thread's allocations, leaving out bytes and zeros.
fn cost(job: &mut Job, work: impl FnOnce(&mut Job)) -> String {
    let before = job.nodes[0].conduit.counters();
    let allocations = ("allocations", ALLOCATOR.during(|| work(job)));
    let after = job.nodes[0].conduit.counters();
    let changes = before.iter().zip(after).map(|((_, old), (name, new))| (name, new - old));
    let changes = changes.chain([allocations]).filter(|it| it.1 > 0 && !it.0.ends_with("_bytes"));
    changes.map(|(name, change)| format!("{name}={change}")).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_operation_costs_what_the_manual_says() {
    guest(|| {
        const LARGE: usize = 256 << 10;
        let job = &mut Job::open(2, false);
        let [near, far] = [0, 1].map(|rank| job.segment(rank, LARGE));
        let mut outside = vec![0u8; 4096];
        let outside = outside.as_mut_ptr();
        // Connect on both rails.
        job.put(far.at(0), near.start, LARGE);
        job.nodes[0].inbox.tickets.reserve(64);

        let put = |source, len, posted| {
            move |job: &mut Job| assert_eq!(job.put(far.at(0), source, len), posted)
        };
        let small = cost(job, put(outside, 8, Posted::Copied));
        assert_eq!(small, "work_requests=1 inline=1 signalled=1 writes=1");
        let direct = cost(job, put(near.start, 4096, Posted::Borrowed));
        assert_eq!(direct, "work_requests=1 signalled=1 writes=1");
        let bounced = cost(job, put(outside, 4096, Posted::Copied));
        assert_eq!(bounced, "work_requests=1 signalled=1 writes=1 bounced=1");
        let striped = cost(job, put(near.start, LARGE, Posted::Borrowed));
        assert_eq!(striped, "work_requests=2 signalled=2 writes=2 striped=1");
        let get = cost(job, |job| job.get(far.at(0), near.start, 8));
        assert_eq!(get, "work_requests=1 signalled=1 reads=1");

        let add = Atomic { ty: AtomicType::U64, op: AtomicOp::Add, operand: 1, comparand: 0 };
        let atomic = cost(job, |job| {
            // SAFETY: `outside` outlives the operation.
            job.start(0, |rdma| unsafe { rdma.try_atomic(far.at(0), add, outside, 0) });
            job.finish(0, 1);
        });
        assert_eq!(atomic, "work_requests=1 signalled=1 atomics=1");

        let burst = cost(job, |job| {
            for ticket in 0..64 {
                // SAFETY: `outside` has 8 bytes.
                let posted =
                    unsafe { job.nodes[0].rdma().try_put(far.at(0), outside, 8, None, ticket) };
                assert_eq!(posted.unwrap(), Posted::Copied);
            }
            job.finish(0, 64);
        });
        assert_eq!(burst, "work_requests=64 inline=64 signalled=4 writes=64");

        let message = cost(job, |job| job.send(0, 1, &[0; 64]));
        assert_eq!(message, "work_requests=1 inline=1 signalled=1 sends=1");
        // Replies carry the credits back.
        for _ in 0..40 {
            job.receive(1);
            job.send(1, 0, b"reply");
            job.receive(0);
            job.send(0, 1, b"request");
        }
        assert_eq!([0, 1].map(|rank| job.nodes[rank].count("credit_messages")), [0, 0]);
    });
}
