//! The layer under the safe API and the C API: addresses, handler numbers and events.
//!
//! Everything is a method of [`Runtime`], may be called from any thread, and takes ranks of the
//! whole job unless it takes a [`Team`]. A remote address is the owner's own, and is checked
//! against the owner's segment. Local buffers may be anywhere. Each `unsafe` function says what its
//! caller owes.
//!
//! A handler may reply to a request once, and make no other call that communicates or waits.

pub use gasline_conduit::{Atomic, AtomicOp, AtomicType};
pub use gasline_pshm::copy;

pub use crate::am::{Handler, HandlerFn, Negotiated, Negotiation, Prepared, Recipient, Token};
pub use crate::collective::{Reduction, Team, UserOperator};
#[doc(hidden)]
pub use crate::conduits::nics_in_use;
pub use crate::conduits::{ConduitStatus, conduits};
pub use crate::event::{Completion, Event, Local, Mode};
#[doc(hidden)]
pub use crate::layout::Direction;
pub use crate::layout::{Piece, Strided};
pub use crate::memory::{Endpoint, EndpointPair, Location, SegmentView};
pub use crate::policy::Wait;
pub use crate::rma::{AtomicDomain, Signal};
#[doc(hidden)]
pub use crate::rma::{try_copy_strided, try_copy_vector};
pub use crate::runtime::{Config, Runtime};
#[doc(hidden)]
pub use crate::runtime::{Interface, init_through};
pub use crate::segment::Segment;
#[doc(hidden)]
pub use crate::thread::at_thread_end;
pub use crate::transport::record::{Kind, MAX_ARGS, MAX_LONG, MAX_MEDIUM, Message};
