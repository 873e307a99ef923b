//! All of it still works where the kernel refuses `membarrier`.

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Runs `test` on a thread to which, as to the threads that it starts, the call is unknown.
fn without_membarrier(test: impl FnOnce() + Send + 'static) {
    let calls = [(libc::SYS_membarrier, Vec::new())].into();
    let refusal = SeccompAction::Errno(libc::ENOSYS as u32);
    let machine = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refusal, machine).unwrap();
    let thread = std::thread::spawn(move || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::syscall(libc::SYS_membarrier, 0, 0, 0) }, -1);
        test();
    });
    thread.join().unwrap();
}

#[test]
fn handlers_run_at_once_when_the_refusal_comes_after_start_up() {
    let ranks = [crate::ranks(1)[0], crate::ranks(1)[0]];
    without_membarrier(move || crate::handlers::run_chains(ranks));
}

#[test]
fn lanes_pass() {
    without_membarrier(crate::lanes::each_phase_of_eight_among_32_senders_gets_the_lanes);
}

#[test]
fn handlers_run_at_once() {
    without_membarrier(crate::handlers::each_of_a_chain_of_handlers_waits_for_the_next);
}

#[test]
fn every_record_is_handled_once() {
    without_membarrier(crate::handlers::every_request_of_32_threads_and_its_reply_is_handled_once);
}
