//! How a C program's job ends: on purpose, and when it misuses a call.

use std::process::Command;

use gasline_tests::{Job, Scratch};

use crate::install::{CLIENT, PATHS, build, job, run};

#[test]
fn one_rank_ends_the_job_and_every_rank_flushes() {
    let cases = [
        ("exit_call", 21),
        ("exit_from_libc", 22),
        ("exit_in_handler", 23),
        ("exit_on_interrupt", 24),
        ("exit_in_background", 24),
        ("exit_while_prepared", 25),
    ];
    for path in &PATHS[..2] {
        for (case, status) in cases {
            let job = job(3, path, &CLIENT).arg(case).env("GASNET_EXITTIMEOUT", "0.2");
            job.run().exited(status).printed("was here", 3);
        }
    }
}

#[test]
fn an_explicit_exit_is_silent() {
    let ended = job(2, PATHS[0], &CLIENT).arg("exit_call").run();
    ended.exited(21).check(ended.stderr.is_empty(), "printed something");
}

#[test]
fn what_cxx_and_fortran_have_buffered_survives_another_ranks_exit() {
    let scratch = Scratch::default();
    let fortran = "subroutine greet() bind(c)
        print '(a)', 'from Fortran'
        open (newunit=number, status='new', file='unit')
        write (number, '(a)') 'to a file'
        end";
    let object = scratch.path().join("greet.o");
    run(Command::new("gfortran")
        .arg("-c")
        .arg(scratch.file("f.f90", fortran))
        .arg("-o")
        .arg(&object));
    let cxx = r#"#include <gasnet.h>
        #include <iostream>
        extern "C" void greet();
        int main(int argc, char **argv) {
          gasnet_init(&argc, &argv);
          std::ios::sync_with_stdio(false);
          if (gasnet_mynode() == 1) std::cout << "from C++\n", greet();
          gasnet_barrier(0, 0);
          if (gasnet_mynode() == 0) gasnet_exit(3);
          GASNET_BLOCKUNTIL(0);
        }"#;
    let arguments = [scratch.file("main.cc", cxx), object, "-lstdc++".into(), "-lgfortran".into()];
    let program = build("languages", "gasline", &arguments);
    let ended = job(2, PATHS[0], &program).directory(scratch.path()).run();
    ended.exited(3).printed("from C++", 1).printed("from Fortran", 1);
    assert_eq!(std::fs::read_to_string(scratch.path().join("unit")).unwrap(), "to a file\n");
}

#[test]
fn a_crash_prints_a_backtrace_only_if_asked() {
    let crash = || job(2, PATHS[0], &CLIENT).arg("crash");
    crash().run().exited(139).said_only(&["rank 0", "SIGSEGV"]);
    let ended = crash().env("GASNET_BACKTRACE", "1").run();
    ended.exited(139).check(ended.stderr.contains("client("), "printed no backtrace");
}

#[test]
fn a_core_file_has_the_used_pages_of_the_ranks_own_segments() {
    let pattern = std::fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    for (case, status) in [("dump_on_fault", 139), ("dump_on_abort", 134)] {
        let scratch = Scratch::default();
        let job = job(4, PATHS[0], &CLIENT).arg(case).directory(scratch.path());
        let ended = job.under(["prlimit", "--core=unlimited"]).run();
        let core = std::fs::read_dir(scratch.path()).unwrap().flatten().next();
        let core = core.unwrap_or_else(|| panic!("set kernel.core_pattern to core, not {pattern}"));
        let bytes = std::fs::read(core.path()).unwrap();
        let pages = |mark: u8| bytes.chunks(4096).filter(|page| *page == [mark; 4096]).count();
        ended.exited(status).check(bytes.len() < 64 << 20, &format!("dumped {}", bytes.len()));
        assert_eq!([0xA0, 0xA1, 0xB0].map(pages), [2, 0, 1]);
    }
}

#[test]
fn misuse_ends_the_job_naming_the_call_and_the_values() {
    let cases: [(&str, &[&str]); _] = [
        ("put_past_end", &["gex_RMA_PutBlocking: 8 bytes", "outside the segment of rank 1"]),
        ("long_put_past_end", &["gex_RMA_PutBlocking: 100 bytes", "outside the segment"]),
        ("value_past_end", &["gex_RMA_GetBlockingVal: 3 bytes", "outside the segment"]),
        ("indexed_past_end", &["gex_VIS_IndexedPutBlocking", "outside the segment"]),
        ("get_before_start", &["gex_RMA_GetNBI: 2 bytes", "outside the segment"]),
        ("own_overrun", &["gex_RMA_PutBlocking: 8 bytes", "outside the segment"]),
        ("own_null", &["gex_RMA_PutBlocking: 8 bytes at address 0x0", "outside the segment"]),
        ("put_to_no_rank", &["gex_RMA_PutNB: rank 77", "2 ranks"]),
        ("wide_value", &["gex_RMA_PutBlockingVal", "not 9"]),
        ("strided_past_end", &["gex_VIS_StridedPutBlocking", "outside the segment"]),
        ("uneven_vectors", &["gex_VIS_VectorPutBlocking", "9", "8"]),
        ("am_to_no_rank", &["gex_AM_RequestShort: rank 77"]),
        ("no_handler", &["handler 199"]),
        ("large_medium", &["gex_AM_RequestMedium", "65537", "65536"]),
        ("long_past_end", &["gex_AM_RequestLong: 9 bytes", "outside the segment"]),
        ("large_commit", &["gex_AM_CommitRequestMedium", "9", "8"]),
        ("second_reply", &["gex_AM_ReplyMedium", "second reply"]),
        ("reply_to_reply", &["gex_AM_ReplyMedium", "handling a reply"]),
        ("put_in_handler", &["gex_RMA_PutBlocking", "inside a handler"]),
        ("barrier_in_handler", &["gex_Coll_BarrierNB", "inside a handler"]),
        ("poll_in_handler", &["gasnet_AMPoll", "inside a handler"]),
        ("request_in_handler", &["gex_AM_RequestMedium", "inside a handler"]),
        ("pair_collective", &["gex_Coll_BarrierNB", "gex_TM_Pair"]),
        ("bad_root", &["gex_Coll_BroadcastNB", "77"]),
        ("bitwise_floats", &["gex_Coll_ReduceToAllNB", "no reduction"]),
        ("wait_for_no_op", &["gex_Event_Wait", "GEX_EVENT_NO_OP"]),
        ("wait_without_notify", &["gasnet_barrier_wait", "gasnet_barrier_notify"]),
        ("atomic_misaligned", &["gex_AD_OpNBI_U64", "not aligned"]),
        ("atomic_past_end", &["gex_AD_OpNBI_U64", "outside the segment"]),
        ("atomic_other_op", &["gex_AD_OpNBI_U64", "GEX_OP_XOR", "GEX_OP_ADD"]),
        ("atomic_other_type", &["gex_AD_OpNBI_I32", "GEX_DT_I32", "GEX_DT_U64"]),
    ];
    for path in &PATHS[..2] {
        for (case, parts) in cases {
            job(2, path, &CLIENT).arg(case).run().exited(1).said(parts);
        }
    }
    let early = Job::bare(&*CLIENT).arg("before_init").run();
    early.exited(1).said_only(&["gasnet_AMPoll", "gex_Client_Init"]);
}
