//! All of it still works where the kernel refuses `membarrier`.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

/// Runs `test` on a thread to which, as to the threads that it starts, the call is unknown.
fn without_membarrier(test: fn()) {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_membarrier as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let thread = std::thread::spawn(move || {
        let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        nix::sys::prctl::set_no_new_privs().unwrap();
        // SAFETY: the program outlives the call, which copies it.
        unsafe {
            let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program), 0);
            assert_eq!(libc::syscall(libc::SYS_membarrier, 0, 0, 0), -1);
        }
        test();
    });
    thread.join().unwrap();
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
