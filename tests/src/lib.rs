//! Multi-process tests of Gasline.
//!
//! ```no_run
//! use gasline_tests::{Job, program};
//!
//! let ended = Job::new(4, program("launch-ranks")).flags(["--no-pshm"]).arg("hello").run();
//! assert_eq!(ended.succeeded().stdout.lines().count(), 4);
//! ```

mod allocations;
mod archive;
mod conformance;
mod gpu;
mod harness;
mod host;
mod loss;
mod slurm;

pub use allocations::CountingAllocator;
pub use archive::c_library;
pub use gpu::GpuDriver;
pub use harness::{Ended, Job, Running, Scratch, launcher, program, soak_time};
pub use host::Host;
pub use slurm::Slurm;
