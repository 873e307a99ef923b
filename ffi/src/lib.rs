//! The GASNet-EX C API and OpenSHMEM, translated onto [`gasline_core::raw`].
//!
//! The headers in `include` declare every function here, and the GASNet-EX specification says what
//! their callers owe. A pointer from C arrives as a reference where it must be valid, as an
//! `Option` of one where null gets an error, or as one of the wrappers in `abi`. A panic cannot
//! leave an `extern "C"` function: it ends the process.

#[macro_use]
mod abi;

mod am;
mod atomic;
mod barrier;
mod client;
mod collective;
mod endpoint;
mod error;
mod event;
mod gpu;
mod handler;
mod job;
mod kind;
mod legacy;
mod old_collectives;
mod prepared;
mod recording;
mod rma;
mod sanitizer;
mod segment;
mod shmem;
mod strict;
mod team;
mod vis;

/// The integer constants of the headers.
#[allow(dead_code, reason = "the build takes them all")]
mod c {
    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}
