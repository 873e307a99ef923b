//! A PGAS communication runtime in the style of GASNet-EX.

pub mod raw;

mod am;
mod atomic;
mod collective;
mod conduits;
mod diagnostics;
mod error;
mod event;
mod exit;
mod net;
mod progress;
mod report;
mod rma;
mod runtime;
mod segment;
mod sync;
mod team;
mod thread;
mod topology;
mod vis;

pub use error::{Error, Result};
pub use gasline_boot::Progress;
pub use gasline_conduit::Rank;
