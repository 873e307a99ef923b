use gasline_tests::Job;

#[test]
fn huge_pages_are_had_on_demand_or_the_job_says_why_not() {
    let job = || Job::conformance(2).arg("huge-pages").env("GASLINE_HUGE_PAGES", "1");
    job().run().conformed().printed("huge 16 MiB", 2);
    let (prctl, disable) = (nix::libc::SYS_prctl, nix::libc::PR_SET_THP_DISABLE);
    let deny = format!("syscall({prctl}, {disable}, 1, 0, 0, 0) == 0 or die; exec @ARGV");
    let denied = job().under(["perl", "-e", &deny]).run();
    denied
        .check(denied.status != 0, "it ran")
        .check(denied.stderr.contains("GASLINE_HUGE_PAGES=1, but"), "no cause");
}

#[test]
fn a_rank_with_no_neighbour_has_private_pages_unless_those_are_limited() {
    let job = || Job::conformance(2).flags(["--conduit", "udp", "--no-pshm"]);
    job().arg("lone-pages").run().conformed();
    job().arg("freed-pages").run().conformed();
    job().arg("freed-pages").under(["prlimit", "--data=500000000"]).run().conformed();
}

#[test]
fn a_bound_rank_keeps_its_queues_and_its_progress_thread_near() {
    let job = Job::conformance(2).flags(["--bind", "core"]).arg("numa");
    job.under(["taskset", "-c", "0,1"]).run().conformed();
}
