//! The core of Gasline: transfers, active messages, atomics and collectives over shared memory and
//! a network.
//!
//! The C API and the safe API (the crate `gasline`) are both clients of [`raw`]. The modules are
//! layers, which docs/architecture.md describes.

pub mod extension;
pub mod raw;

mod am;
mod collective;
mod conduits;
mod control;
mod device;
mod diagnostics;
mod error;
mod event;
mod float;
mod gpu;
mod hot_lock;
mod layout;
mod memory;
mod platform;
mod policy;
mod profile;
mod progress;
mod rma;
mod runtime;
mod segment;
mod stand_in;
mod sync;
#[cfg(test)]
mod tests;
mod thread;
mod topology;
mod transport;

pub use error::{Error, Placed, Result};
pub use gasline_boot::Progress;
pub use gasline_conduit::Rank;
pub use gpu::{Device, DeviceClass};
pub use policy::WaitMode;

/// The entry points for `cargo fuzz`.
#[cfg(fuzzing)]
pub mod fuzz {
    pub use crate::stand_in::fuzz::control_messages;
    pub use crate::transport::net::fuzz::stream;
}
