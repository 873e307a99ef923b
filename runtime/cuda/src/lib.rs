//! The part of the CUDA driver that Gasline, its benchmarks and its examples use, and its twin in HIP.
//!
//! Nothing of either is needed to build, and the driver is loaded by the first [`Driver::get`]. Every
//! call that needs a context is a method of [`Current`], so none can be made without one.

#[macro_use]
mod driver;
mod context;
mod hip;
mod kernel;
mod memory;
mod stream;

pub use context::{Context, Current};
pub use driver::{Driver, Error, Result};
pub use kernel::{Kernel, Kernels};
pub use memory::{Allocation, IpcHandle};
pub use stream::{Rows, Stream};
