//! Memory that other ranks read and write.
//!
//! Its one rule: safe code never holds a reference to memory that another rank may write. Shared
//! data is plain data and is copied in and out; a real slice comes only after an agreement that no
//! member has a pointer or a transfer left. Nothing here trusts a destructor to run, the ranks to
//! make the same calls, or a message to be well formed.
//!
//! Any code of the client's may panic, so the guard that owns a buffer exists before its transfer
//! starts.

pub mod allocation;
pub mod atomic;
pub mod block;
pub mod counter;
pub mod device;
pub mod gate;
pub mod global_box;
pub mod in_flight;
pub mod pages;
pub mod pointer;
pub mod proxy;
pub mod segment;
pub mod shared;
pub mod transfer;
