//! Spreads a large put or get over the channels that have NICs of their own.

use super::rdma::Verb;
use super::streams::Tracking;
use super::submit::TRANSFER;
use super::{Net, Target};
use crate::event::WhenFull;
use crate::layout::Run;

/// The least stripe. A shorter one costs more in locks and completions than it saves on the wire.
const LEAST_STRIPE: usize = 64 << 10;
/// Stripes are whole pages, so that no packet but the last is short.
const UNIT: usize = 4096;

/// The parts of a transfer that wait for the lock of its own channel to be released.
pub(super) type Stripes = Vec<(Target, Run)>;

impl Net {
    /// Takes the other channels' parts out of a run that goes by RDMA, and returns what is left.
    #[inline]
    pub(super) fn cut_stripes(&self, target: &Target, run: Run, stripes: &mut Stripes) -> Run {
        match self.stripes > 1 && run.element >= 2 * LEAST_STRIPE {
            true => self.cut_large(target, run, stripes),
            false => run,
        }
    }

    #[cold]
    fn cut_large(&self, target: &Target, mut run: Run, stripes: &mut Stripes) -> Run {
        let count = self.stripes.min(run.element / LEAST_STRIPE);
        let len = run.element / count / UNIT * UNIT;
        for channel in (1..count).map(|step| (target.channel + step) % self.stripes) {
            stripes.push((Target { channel, ..*target }, Run { element: len, ..run }));
            run = Run::contiguous(run.local.wrapping_add(len), run.offset + len, run.element - len);
        }
        run
    }

    /// Starts the parts that were cut. The transfer has begun, so none is refused.
    ///
    /// # Safety
    /// As for the transfer that they were cut from, which has these events.
    #[cold]
    pub(super) unsafe fn start_stripes(
        &self,
        verb: Verb,
        stripes: Stripes,
        Tracking { mut done, mut local, .. }: Tracking<'_>,
        when_full: WhenFull<'_>,
    ) {
        let when_full = if let WhenFull::Wait(_) = when_full { when_full } else { WhenFull::Queue };
        for (target, run) in stripes {
            let link = self.admit(target.rank, target.channel, TRANSFER, when_full);
            let mut link = link.expect("an operation that waits or is queued is never refused");
            let local = local.as_deref_mut();
            let done = done.as_deref_mut();
            // SAFETY: the caller's promise.
            unsafe { link.streams.start_rdma(verb, &target, run, local, done) };
            self.launch(link, target.rank, target.channel, None);
        }
    }
}
