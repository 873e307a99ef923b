//! Handlers that a library keeps for itself.
//!
//! The safe API trusts its own messages, so the safe calls of `raw` must not be able to forge one.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Error, Result};

static FIRST_RESERVED: AtomicU16 = AtomicU16::new(u16::MAX);

/// Has the safe calls of [`raw`](crate::raw) refuse messages for the handlers from `first` up.
pub fn reserve_handlers(first: u8) {
    FIRST_RESERVED.store(first.into(), Relaxed);
}

#[inline]
pub fn check_unreserved(call: &'static str, handler: u8) -> Result<()> {
    #[cold]
    fn refusal(call: &'static str, handler: u8) -> Error {
        let first = FIRST_RESERVED.load(Relaxed);
        Error::invalid(format!(
            "{call}: handler {handler} belongs to the safe API; use one below {first}"
        ))
    }
    if u16::from(handler) < FIRST_RESERVED.load(Relaxed) {
        Ok(())
    } else {
        Err(refusal(call, handler))
    }
}
