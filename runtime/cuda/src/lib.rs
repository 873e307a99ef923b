//! The part of the CUDA driver that Gasline, its benchmarks and its examples use.
//!
//! Nothing of CUDA is needed to build, and the driver is loaded by the first [`Driver::get`]. Every
//! call that needs a context is a method of [`Current`], so none can be made without one.

#[macro_use]
mod driver;
mod context;
mod kernel;
mod memory;
mod stream;

pub use context::{Context, Current};
pub use driver::{Driver, Error, Result};
pub use kernel::Kernel;
pub use memory::{Allocation, IpcHandle};
pub use stream::{Rows, Stream};
