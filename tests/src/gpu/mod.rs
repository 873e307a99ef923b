//! Choosing the GPU driver that a job finds, whatever this host has.

use std::io::Write;
use std::path::{Path, PathBuf};

use gasline::DeviceClass;

use crate::{Job, Scratch};

/// A directory with a `libcuda.so.1`, or HIP's like.
pub struct GpuDriver {
    folder: Scratch,
    /// What a job must have set.
    variable: Option<&'static str>,
}

impl GpuDriver {
    /// The folder of the stand-ins' sources, whose `cuda_runtime.h` stands in for CUDA C.
    pub fn sources() -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("src/gpu")
    }

    fn build(library: &str, arguments: &[&str], variable: Option<&'static str>) -> Self {
        let folder = Scratch::default();
        let shell = Job::bare("sh").args(["-ec", r#"cd "$0"; cc "$@""#]).arg(Self::sources());
        let flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"];
        let compile = shell.args(flags).arg(format!("-Wl,-soname,{library}")).args(arguments);
        compile.arg("-o").arg(folder.path().join(library)).run().succeeded();
        Self { folder, variable }
    }

    /// The stand-in of `driver.c`, which has two devices of 256 MiB in all.
    pub fn cuda() -> Self {
        Self::build("libcuda.so.1", &["driver.c"], None)
    }

    /// The same, able to run the library's kernels and the benchmark's.
    pub fn cuda_with_kernels() -> Self {
        let arguments = ["-I../../../ffi/include", "driver.c", "kernels.cc", "-lstdc++"];
        Self::build("libcuda.so.1", &arguments, Some("GASLINE_TEST_KERNELS"))
    }

    /// The stand-in of `hip.c`.
    pub fn hip() -> Self {
        Self::build("libamdhip64.so.7", &["hip.c"], Some("GASLINE_TEST_HIP"))
    }

    /// A CUDA driver that cannot be loaded.
    pub fn absent() -> Self {
        let folder = Scratch::default();
        folder.file("libcuda.so.1", "");
        Self { folder, variable: None }
    }

    /// The name of this host's first GPU. If it has none, this says so; or fails, with
    /// `GASLINE_TEST_GPU` set.
    pub fn real() -> Option<String> {
        let found = DeviceClass::Cuda.devices().map(|mut names| names.swap_remove(0));
        assert!(found.is_ok() || std::env::var_os("GASLINE_TEST_GPU").is_none(), "{found:?}");
        let line = match &found {
            Ok(name) => format!("the GPU suite runs on {name}"),
            Err(cause) => format!("the GPU suite did not run: {cause}"),
        };
        // Written past the test runner, which hides what a test that passes prints.
        writeln!(std::io::stderr(), "{line}").expect("standard error is open");
        found.ok()
    }

    /// The folder of the library.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Makes `job` find it.
    pub fn under(&self, job: Job) -> Job {
        let job = job.env("LD_LIBRARY_PATH", self.path());
        self.variable.into_iter().fold(job, |job, name| job.env(name, "1"))
    }
}
