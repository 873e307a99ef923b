//! Choosing the CUDA driver that a job finds, whatever this host has.

use crate::{Job, Scratch};

/// A directory with a `libcuda.so.1`.
pub struct CudaDriver(Scratch);

impl CudaDriver {
    /// The stand-in of `stand_in_cuda.c`, which has two devices of 256 MiB in all.
    pub fn stand_in() -> Self {
        let driver = Self(Scratch::default());
        let source = driver.0.file("cuda.c", include_str!("stand_in_cuda.c"));
        let flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"];
        let compile = Job::bare("cc").args(flags).arg(source).arg("-o");
        compile.arg(driver.0.path().join("libcuda.so.1")).run().succeeded();
        driver
    }

    /// One that cannot be loaded.
    pub fn absent() -> Self {
        let driver = Self(Scratch::default());
        driver.0.file("libcuda.so.1", "");
        driver
    }

    /// Makes `job` find it.
    pub fn under(&self, job: Job) -> Job {
        job.env("LD_LIBRARY_PATH", self.0.path())
    }
}
