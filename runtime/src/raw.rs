//! The layer under the safe API and the C API: addresses, handler numbers and events.
//!
//! Everything is a method of [`Runtime`], may be called from any thread, and takes ranks of the
//! whole job unless it takes a [`Team`]. A remote address is the owner's own, and is always checked
//! against the owner's segment. Local buffers may be anywhere. Each `unsafe` function says what its
//! caller owes.
//!
//! A handler may reply to a request once, and make no other call that communicates or waits.

pub use gasline_conduit::{Atomic, AtomicOp, AtomicType};
pub use gasline_pshm::copy;

pub use crate::am::{
    Handler, HandlerFn, Kind, MAX_ARGS, MAX_LONG, MAX_MEDIUM, Message, Prepared, Token,
};
pub use crate::atomic::AtomicDomain;
pub use crate::collective::{Reduction, UserOperator};
pub use crate::conduits::{ConduitStatus, conduits};
pub use crate::event::{Completion, Event, Local, Mode};
pub use crate::progress::Wait;
pub use crate::rma::Signal;
pub use crate::runtime::{Config, Runtime};
pub use crate::segment::{Endpoint, Location, Segment, SegmentView};
pub use crate::team::Team;
pub use crate::vis::{Piece, Strided};
