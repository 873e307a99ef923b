//! Large transfers to a neighbour that has opened all its memory: one copy, made by the kernel.

use super::Transport;
use super::net::Target;
use crate::layout::{Direction, Run};
use crate::memory::ALL_MEMORY;

/// Below this, a system call costs more than two copies through the neighbour's inbox.
const LEAST_RUN: usize = 4 << 10;

impl Transport {
    /// Returns whether it made the whole transfer. If not, messages must, and the target then
    /// reports a bad address.
    ///
    /// # Safety
    /// The local sides of the runs are valid, and the owner of a put's range expects it to change.
    #[inline]
    pub unsafe fn try_copy_privately(
        &self,
        direction: Direction,
        target: &Target,
        runs: impl IntoIterator<Item = Run>,
    ) -> bool {
        let Some(process) = self.regions.process(target.rank).filter(|_| target.region == 0) else {
            return false;
        };
        // Messages would repeat the runs before a short one, which does no harm.
        runs.into_iter().all(|Run { local, offset, element: len, count, .. }| {
            let remote = ALL_MEMORY.address + target.offset + offset;
            // SAFETY: the caller's promise.
            let copy = || unsafe {
                match direction {
                    Direction::Put => process.write(local, remote, len),
                    Direction::Get => process.read(local, remote, len),
                }
            };
            count == 1 && len >= LEAST_RUN && copy()
        })
    }
}
