//! Programs in CUDA C: on the stand-in, which runs their kernels on the host; and on a GPU where there is one.

use std::path::{Path, PathBuf};
use std::process::Command;

use gasline_tests::{GpuDriver, Job};

use crate::install::{PATHS, PREFIX, STRICT, job, pkg_config, run, source};

const CASES: &str = "tests/tests/c/gpu/cases.cu";
const HALO: &str = "apps/examples/gpu-halo.cu";

fn program_for(file: &str) -> PathBuf {
    PREFIX.join(Path::new(file).file_stem().unwrap())
}

fn build_for_stand_in(file: &str, driver: &GpuDriver, options: &[&str]) -> PathBuf {
    let (program, text) = (program_for(file), std::fs::read_to_string(source(file)).unwrap());
    let rewritten = program.with_extension("cc");
    std::fs::write(&rewritten, text.replace("<<<", " % chevrons(").replace(">>>", ")")).unwrap();
    let mut compile = Command::new("c++");
    compile
        .args(STRICT)
        .args(["-O1", "-include", "cuda_runtime.h", "-I"])
        .arg(GpuDriver::sources());
    compile.args(options).args(pkg_config("gasline", &["--cflags"])).arg(rewritten);
    compile.arg(driver.path().join("libcuda.so.1")).args(pkg_config("gasline", &["--libs"]));
    run(compile.args(["-Wl,--strip-debug", "-o"]).arg(&program));
    program
}

fn build_for_gpu(file: &str) -> PathBuf {
    let program = program_for(file).with_extension("gpu");
    let mut compile = Command::new("nvcc");
    compile.args(["-arch=native", "-o"]).arg(&program).arg(source(file));
    run(compile.args(pkg_config("gasline", &["--cflags-only-I", "--libs-only-L", "--libs-only-l"])));
    program
}

fn check_cases(job_on: impl Fn(&[&str]) -> Job) {
    for path in PATHS {
        for case in ["ring", "graph", "threads", "held_driver", "kernels", "pointer", "refusals"] {
            let ended = job_on(path).arg(case).run();
            ended.succeeded().printed(&format!("{case} passed"), 3);
            ended.check(ended.stderr.is_empty(), "complained");
        }
    }
    for path in &PATHS[..2] {
        job_on(path).arg("bad_rank").run().exited(1).said(&["a kernel's transfer", "rank 77"]);
        job_on(path).arg("bad_address").run().exited(1).said(&["a kernel's transfer", "outside"]);
    }
}

fn check_halo(job_on: impl Fn(&[&str]) -> Job) {
    for path in &PATHS[..3] {
        job_on(path).run().succeeded().printed("on 3 ranks match the host", 1);
    }
}

#[test]
fn streams_and_kernels_communicate_on_every_path() {
    let driver = GpuDriver::cuda_with_kernels();
    let program = build_for_stand_in(CASES, &driver, &[]);
    check_cases(|path| driver.under(job(3, path, &program)));
}

#[test]
fn the_example_matches_a_serial_answer() {
    let driver = GpuDriver::cuda_with_kernels();
    let program = build_for_stand_in(HALO, &driver, &["-DROWS=4", "-DSTEPS=10"]);
    check_halo(|path| driver.under(job(3, path, &program)));
}

#[test]
fn gpu_suite() {
    if GpuDriver::real().is_some() {
        let [cases, halo] = [CASES, HALO].map(build_for_gpu);
        check_cases(|path| job(3, path, &cases));
        check_halo(|path| job(3, path, &halo));
    }
}
