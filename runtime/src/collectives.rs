//! The collectives of a [`Team`]. Each opens a [turn](turn), and runs one or two of the core's.

pub mod agreement;
mod blocks;
mod futures;
mod reductions;
pub mod turn;
mod values;
mod varying;

use bytemuck::Pod;
use gasline_core::extension::{Awaited, Extension, Locate};

use self::turn::Turn;
use crate::job::team::Team;
use crate::raw::Event;
use crate::{Rank, Result};

/// # Collectives
///
/// Every member makes the same collectives in the same order, on the same type. Data is plain data
/// ([`Pod`]), and all members give the same number of elements, unless the name says otherwise:
///
/// | A name that ends in | Means |
/// |---|---|
/// | `_into` | the result goes to the caller's buffer |
/// | `_slice` | a reduction of each element, in place |
/// | `_varying` | each member has its own number of elements |
/// | `_value`, `_values` | the data is any [`Message`](crate::Message) |
/// | `_async` | it returns a future |
///
/// ```
/// gasline::run(|world| {
///     let mut settings = if world.rank() == 0 { [640, 480] } else { [0; 2] };
///     world.broadcast(0, &mut settings)?;
///     assert_eq!(settings, [640, 480]);
///     Ok(world.barrier()?)
/// });
/// ```
///
/// ## Errors
///
/// Any collective gives [`InHandler`](crate::Error::InHandler) in a handler,
/// [`Ended`](crate::Error::Ended) after [`run`](crate::run), and
/// [`RankOutOfRange`](crate::Error::RankOutOfRange) for a root that is no member. Once two threads
/// of a rank have been in one team's collectives at once, those and all later ones on that team give
/// [`Invalid`](crate::Error::Invalid). Members whose calls or types differ end the job.
impl Team {
    /// Returns when every member has reached it. What a member wrote before, all can read after;
    /// and the messages that members had sent to this one, outside batches, have been handled.
    #[inline]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        let turn = self.barrier_turn("barrier")?;
        self.runtime.barrier_blocking(self.raw())?;
        turn.check()
    }

    /// Copies the root's `values` over every member's.
    #[track_caller]
    pub fn broadcast<T: Pod>(&self, root: Rank, values: &mut [T]) -> Result<()> {
        let turn = self.turn_of::<T>("broadcast")?;
        let bytes = size_of_val(values);
        let at = values.as_mut_ptr().cast();
        // SAFETY: the buffer has this size.
        self.complete(&turn, |done| unsafe {
            self.runtime.broadcast(self.raw(), root, (at, at), bytes, done)
        })
    }

    /// Starts a collective and waits for it, however this call ends. So buffers that outlive the call
    /// outlive the collective.
    #[inline]
    #[track_caller]
    fn complete(
        &self,
        turn: &Turn<'_>,
        start: impl FnOnce(&mut Event) -> Result<()>,
    ) -> Result<()> {
        let mut done = Awaited::new(self.runtime.waiter());
        start(&mut done.0).here()?;
        self.runtime.wait(&done.0)?;
        turn.check()
    }

    /// The length of each member's block in `len` elements.
    #[track_caller]
    fn block_len(&self, call: &str, len: usize) -> Result<usize> {
        let size = self.size() as usize;
        if len.is_multiple_of(size) {
            return Ok(len / size);
        }
        Err(crate::Error::invalid(format!(
            "{call}: {len} elements do not divide among {size} members; pad them{}",
            if call.starts_with("all_to_all") { ", or use all_to_all_varying" } else { "" }
        )))
    }

    /// The length of a block of `len` elements from each member.
    fn all_blocks(&self, len: usize) -> usize {
        len.saturating_mul(self.size() as usize)
    }
}
