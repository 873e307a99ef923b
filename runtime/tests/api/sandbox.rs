//! Closing a closure fences every thread, which a sandbox may refuse from the middle of a run.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use gasline::{MainResult, Test};
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Makes these system calls fail in this thread, and in those that it starts.
fn refuse(calls: &[i64]) -> MainResult {
    let calls = calls.iter().map(|call| (*call, Vec::new())).collect();
    let refusal = SeccompAction::Errno(libc::EPERM as u32);
    let machine = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refusal, machine)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

#[test]
fn without_membarrier_all_that_a_racing_thread_got_accepted_is_delivered() {
    gasline::test(2, |world| {
        refuse(&[libc::SYS_membarrier])?;
        let processors = sched_getaffinity(Pid::from_raw(0))?;
        let handled = Arc::new(AtomicU64::new(0));
        let count = Arc::clone(&handled);
        let aggregator =
            world.aggregator((), move |(), _, _: u64| _ = count.fetch_add(1, SeqCst))?;
        let mut batch = aggregator.batch();
        let peer = 1 - world.rank();
        batch.send(peer, &0)?;
        let sender = std::thread::spawn(move || {
            1 + (0..).take_while(|number| batch.send(peer, number).is_ok()).count() as u64
        });
        aggregator.finish()?;
        let accepted = sender.join().unwrap();
        assert_eq!(world.sum(accepted)?, world.sum(handled.load(SeqCst))?);
        assert_eq!(sched_getaffinity(Pid::from_raw(0))?, processors);
        Ok(())
    });
}

#[test]
fn with_no_way_to_fence_nothing_is_closed_unsafely() {
    Test::new(1).fails_with("the kernel refuses membarrier", |world| {
        let aggregator = world.aggregator((), |(), _, _: u64| {})?;
        refuse(&[libc::SYS_membarrier, libc::SYS_sched_setaffinity])?;
        Ok(aggregator.finish()?)
    });
}
