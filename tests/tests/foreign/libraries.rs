//! Launchers that give a rank its number and no descriptor, as Cray's do.

use gasline_tests::Slurm;

use crate::{MPIRUN, compiler, is_job_of, launch, ranks, shell};

#[test]
fn pmix_comes_before_the_pmi_library() {
    let job = shell("PMI_RANK=$PMIX_RANK PMI_SIZE=3 GASLINE_PMI_LIBRARY=/none.so exec $0 hello");
    is_job_of(&launch(MPIRUN, 3, job).run(), 3);
}

#[test]
fn the_sites_library_is_found_and_ends_jobs_too() {
    let slurm = Slurm::default();
    let folder = slurm.scratch.path();
    let library = compiler("cc", "site_pmi.c", &folder.join("libpmi2.so.0"));
    // The loader must take Slurm's library for another than this one.
    let real = "-Wl,--no-as-needed,--auxiliary=libpmi2.so.0.0.0";
    library.args(["-shared", "-fPIC", real]).run().succeeded();
    let run = |command: &str| {
        let job = shell(&format!("export SITE_FD=$PMI_FD; unset PMI_FD; {command}"));
        slurm.srun("-N2 -n4 --mpi=pmi2", job.env("LD_LIBRARY_PATH", folder)).run()
    };
    is_job_of(&run("exec $0 hello"), 4);
    let broken_pmix = "PMIX_NAMESPACE=n PMIX_RANK=$PMI_RANK GASLINE_PMIX_LIBRARY=/none.so";
    is_job_of(&run(&format!("{broken_pmix} exec $0 hello")), 4);
    run("exec $0 end exit 3 compute").exited(3).printed("[from C]", 4);
    let late = run("[ $PMI_RANK = 3 ] && exec sleep 600; GASLINE_START_TIMEOUT=1 exec $0 hello");
    late.check(late.status != 0 && late.stderr.contains("not every rank joined"), "was not ended");
}

#[test]
fn a_chosen_library_may_have_either_interface() {
    let slurm = Slurm::default();
    for (mpi, library) in [("pmi2", "libpmi2.so.0"), ("none", "libpmi.so.0")] {
        let job = ranks("attach 1M").env("GASLINE_PMI_LIBRARY", library);
        let ended = slurm.srun(&format!("-N2 -n3 --mpi={mpi}"), job).run();
        ended.succeeded().printed("attached", 3);
    }
}

#[test]
fn a_library_that_is_missing_or_finds_no_launcher_is_refused() {
    for (library, cause) in
        [("/none.so", "/none.so"), ("libm.so.6", "PMI_Init"), ("libpmi2.so.0", "libpmi2.so.0")]
    {
        let job = ranks("hello").env("PMI_RANK", "0").env("PMI_SIZE", "2");
        let ended = job.env("GASLINE_PMI_LIBRARY", library).run();
        ended.exited(9).said(&[cause, "GASLINE_PMI_LIBRARY"]);
    }
}
