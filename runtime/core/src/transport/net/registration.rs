//! Joins the channels to this rank's [`Registry`].
//!
//! A thread that holds the registry takes a channel's lock only for a moment, to fetch its chores or to
//! leave it an answer. So channels go on moving data while memory is registered.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gasline_conduit::{Access, Domain, Error, RegionKey, Registered, Result, memlock};

use super::keys::Chore;
use super::leases::{IN_SEGMENT, Lease, OwnSegment, Spot};
use super::rdma::Verb;
use super::serve::{OUTSIDE, segment};
use super::wire::{Ask, At, Granted, Op};
use super::{Channels, Context, Net, link};
use crate::Rank;
use crate::event::DeferWakers;
use crate::hot_lock::Guard;
use crate::layout::Piece;
use crate::memory::registry::{Answer, Grant, Holder, LOCAL, Recall, Registry, Request};
use crate::memory::{FIRST_WINDOW, RegionId};

/// What the program and its user have chosen.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Pinning {
    /// Whether a segment is registered as it is made, if it can be.
    pub is_in_advance: bool,
    /// Whether the registration of a buffer may outlast its transfer.
    pub keeps_buffers: bool,
    /// The most bytes that this rank may pin, whatever the kernel allows.
    pub most: Option<usize>,
}

/// A request that has not been answered.
struct Waiting {
    request: Request,
    ask: Ask,
}

pub(super) struct Registrations {
    pub registry: Registry,
    /// The requests that insist, and have found no room.
    waiting: Vec<Waiting>,
    /// The channels that have been left something to do.
    touched: u64,
}

impl Registrations {
    /// `domains` has one for each channel, or none.
    pub fn new(domains: Vec<Arc<dyn Domain>>, pinning: Pinning, context: Context) -> Self {
        let terms = Vec::from_iter(domains.iter().map(|domain| domain.terms()));
        let lockable = terms.iter().any(|it| it.locks_memory).then(memlock::available).flatten();
        let allowed = pinning.most.map(|most| (most as u64).saturating_sub(memlock::pinned()));
        // Connections that are made later lock their queues too.
        let reserve: usize = terms.iter().map(|it| it.reserve).sum();
        let room = lockable.into_iter().chain(allowed).min().map(|room| room as usize);
        let limit = room.map_or(usize::MAX, |room| room - reserve.min(room / 2));
        let unmaps = pinning.keeps_buffers.then_some(context.unmaps);
        let registry = Registry::new(domains, limit, context.platform, unmaps);
        Self { registry, waiting: Vec::new(), touched: 0 }
    }
}

fn addresses(Piece { address, len }: Piece) -> Range<usize> {
    address..address + len
}

impl Net {
    /// Runs `work` on the registry. What that leaves to be sent waits for a poll, since sending can wake
    /// tasks, and the caller may hold locks that they need.
    fn with_registry<T>(&self, work: impl FnOnce(&mut Registrations) -> T) -> T {
        let _wakers = DeferWakers::new();
        let mut guard = self.registrations.lock();
        let outcome = work(&mut guard);
        let result = self.answer_waiting(&mut guard).and_then(|()| self.finish(guard, false));
        self.or_fail(result);
        outcome
    }

    /// Does the chores of a channel, whose lock is not held. If another thread has the registry, they
    /// wait for a later poll. Returns whether they were done.
    #[cold]
    pub(super) fn do_chores(&self, channel: usize) -> bool {
        let _wakers = DeferWakers::new();
        let Some(mut guard) = self.registrations.try_lock() else { return false };
        guard.registry.review();
        guard.touched |= 1 << channel;
        self.or_fail(self.finish(guard, true));
        true
    }

    /// Goes once round the channels that were touched, and again for those that this has touched. An
    /// operation that has its key can start, and may then ask for the next.
    fn finish(&self, mut this: Guard<'_, Registrations>, sends: bool) -> Result<()> {
        /// The rest of a long transfer is left to later polls, so that its caller can go on.
        const ROUNDS: usize = 4;
        for _ in 0..ROUNDS {
            self.deliver_recalls(&mut this);
            for channel in Channels(std::mem::take(&mut this.touched)) {
                let chores = self.channels[channel].lock().take_chores();
                let has_chores = !chores.is_empty();
                for chore in chores {
                    self.do_chore(&mut this, channel, chore)?;
                }
                let mut link = self.channels[channel].lock();
                if sends {
                    link.flush_if_open()?;
                }
                this.touched |= u64::from(has_chores && link.has_chores()) << channel;
            }
        }
        self.deliver_recalls(&mut this);
        Ok(())
    }

    fn do_chore(&self, this: &mut Registrations, channel: usize, chore: Chore) -> Result<()> {
        match chore {
            Chore::Ask { rank, ask } => {
                let holder = Holder { channel, rank, region: ask.at.region };
                let request =
                    self.request(holder, &ask).ok_or_else(|| link::refused(rank, OUTSIDE))?;
                self.answer(this, Waiting { request, ask })
            }
            Chore::GiveBack { rank, region, pin } => {
                let was_last = this.registry.give_back(Holder { channel, rank, region }, pin);
                if was_last { self.answer_waiting(this) } else { Ok(()) }
            }
        }
    }

    fn answer_waiting(&self, this: &mut Registrations) -> Result<()> {
        for waiting in std::mem::take(&mut this.waiting) {
            self.answer(this, waiting)?;
            self.context.doorbell.wake_for_retry();
        }
        Ok(())
    }

    /// `None` if the bytes are not in this rank's memory.
    fn request(&self, holder: Holder, ask: &Ask) -> Option<Request> {
        let offset = ask.at.offset as usize;
        let len = ask.len as usize;
        if holder.rank == LOCAL {
            let link = self.channels[holder.channel].lock();
            let segment =
                link.streams.leases.segment(offset, len).filter(|_| holder.region == IN_SEGMENT);
            let is_put = matches!(link.streams.tickets[ask.ticket as usize].verb, Verb::Put);
            return Some(Request {
                holder,
                base: 0,
                range: offset..offset + len,
                segment: segment.map(|it| it.range.clone()),
                access: if is_put { Access::Source } else { Access::Local },
                insists: false,
            });
        }
        let regions = self.context.regions;
        let whole = match holder.region {
            FIRST_WINDOW.. => regions.lookup(regions.rank, holder.region)?.view.range(),
            region => segment(regions, region).ok()?,
        };
        let end = offset.checked_add(len).filter(|end| len > 0 && *end <= whole.len)?;
        let is_everything = holder.region == 0 && regions.has_everything();
        Some(Request {
            holder,
            base: whole.address,
            range: whole.address + offset..whole.address + end,
            segment: (!is_everything).then(|| addresses(whole)),
            access: Access::Remote,
            insists: ask.insists && !is_everything,
        })
    }

    fn answer(&self, this: &mut Registrations, Waiting { request, ask }: Waiting) -> Result<()> {
        // SAFETY: the holder asks for an operation of its own, whose caller has vouched for the range.
        let answer = unsafe { this.registry.request(&request) }.map_err(|error| {
            Error::Local(format!(
                "an atomic or a transfer of device memory from rank {} needs memory registered: {error}",
                request.holder.rank
            ))
        })?;
        self.deliver_recalls(this);
        let grant = match answer {
            Answer::Granted(grant) => Some(grant),
            Answer::Refused => None,
            Answer::Later => {
                this.waiting.push(Waiting { request, ask });
                return Ok(());
            }
        };
        let Holder { channel, rank, region } = request.holder;
        let is_kept = grant.as_ref().is_some_and(|grant| grant.is_kept);
        let lease = grant.map(|Grant { pin, range, remote, local, .. }| {
            let start = Spot { rank, region, offset: range.start - request.base };
            Lease::new(start, range.len(), pin, remote, local)
        });
        let streams = &mut self.channels[channel].lock().streams;
        this.touched |= 1 << channel;
        let refusal = Granted { ticket: ask.ticket, is_kept, ..Granted::default() };
        match lease {
            _ if rank == LOCAL => {
                streams.answer_near(&ask, lease, is_kept, self.context.platform.now())
            }
            Some(Lease { start, len, pin, remote, .. }) => {
                let granted =
                    Granted { start: start.offset as u64, len: len as u64, pin, ..refusal };
                streams.tell_of_keys(rank, Op::Granted(granted), bytemuck::bytes_of(&remote.0));
            }
            None => streams.tell_of_keys(rank, Op::Granted(refusal), &[]),
        }
        Ok(())
    }

    fn deliver_recalls(&self, this: &mut Registrations) {
        let has_any = !this.registry.recalls.is_empty();
        for Recall { holder, pin, offset, if_unused } in this.registry.recalls.drain(..) {
            let Holder { channel, rank, region } = holder;
            // A peer that has left the job would never answer.
            if rank != LOCAL && self.is_leaving.load(Relaxed) {
                continue;
            }
            let streams = &mut self.channels[channel].lock().streams;
            let at = At { region, offset: offset as u64 };
            match rank {
                LOCAL => streams.recall_lease(Spot::local(region, offset), pin, if_unused),
                _ => streams.tell_of_keys(rank, Op::Recall(at, pin, if_unused), &[]),
            }
            this.touched |= 1 << channel;
        }
        self.context.unmaps.note_handled(this.registry.reviewed);
        if has_any {
            self.context.doorbell.wake_for_retry();
        }
    }

    /// Lets RDMA reach a segment, a part at a time.
    ///
    /// # Safety
    /// The range stays mapped until it is [`release`](Self::release)d.
    pub unsafe fn add_segment(&self, range: Piece) {
        if self.has_rdma && range.len > 0 {
            // SAFETY: the caller's promise.
            self.with_registry(|this| unsafe { this.registry.add_segment(addresses(range)) });
            for channel in &self.channels {
                let segments = &mut channel.lock().streams.leases.segments;
                if segments.iter().all(|it| it.range != addresses(range)) {
                    segments.push(OwnSegment { range: addresses(range), key: None });
                }
            }
        }
    }

    /// Registers all of such a segment now, if the program has chosen that or no page need be pinned.
    /// Returns each channel's key if it has.
    pub fn register_segment(&self, range: Piece) -> Box<[RegionKey]> {
        if !self.has_rdma {
            return Box::default();
        }
        let range = addresses(range);
        let access = if self.pinning.is_in_advance { Access::Remote } else { Access::OnDemand };
        let keys = self.with_registry(|this| this.registry.register_whole(&range, access));
        for (channel, keys) in self.channels.iter().zip(keys.iter().flatten()) {
            let segments = &mut channel.lock().streams.leases.segments;
            segments
                .iter_mut()
                .filter(|it| it.range == range)
                .for_each(|it| it.key = Some(keys.local));
        }
        keys.iter().flatten().map(|keys| keys.remote).collect()
    }

    /// Why no adapter can reach device memory, if that is known without trying.
    pub fn why_no_devices(&self) -> Option<String> {
        self.registrations.lock().registry.domains().0.iter().find_map(|it| it.why_no_devices())
    }

    /// Has `register` register a device segment with each domain. Returns the registrations, which
    /// must last until [`release_device`](Self::release_device), and each channel's key.
    pub fn register_device(
        &self,
        range: Piece,
        register: impl Fn(&dyn Domain) -> Result<Registered>,
    ) -> Result<(Vec<Registered>, Box<[RegionKey]>)> {
        let (domains, of_channels) = self.registrations.lock().registry.domains();
        let all = domains.iter().map(|it| register(&**it)).collect::<Result<Vec<_>>>()?;
        for (channel, domain) in self.channels.iter().zip(&of_channels) {
            let own = OwnSegment { range: addresses(range), key: Some(all[*domain].local) };
            channel.lock().streams.leases.segments.push(own);
        }
        let keys = of_channels.iter().map(|domain| all[*domain].remote).collect();
        Ok((all, keys))
    }

    /// Undoes [`register_device`](Self::register_device), but for the registrations.
    pub fn release_device(&self, range: Piece, registrations: &[Registered]) {
        // The same memory may be in another segment too, whose key must stay.
        let is_own = |it: &mut OwnSegment| {
            it.range == addresses(range)
                && registrations.iter().any(|own| it.key == Some(own.local))
        };
        for channel in &self.channels {
            channel.lock().streams.leases.segments.extract_if(.., is_own).next();
        }
    }

    /// Enters the keys to the attached segments, which `key` gives for a rank and a channel.
    pub fn learn_attached_keys(&self, key: impl Fn(Rank, usize) -> Option<RegionKey>) {
        for (index, channel) in self.channels.iter().enumerate() {
            let keys = (0..self.context.topology.size()).map(|rank| key(rank, index)).collect();
            channel.lock().streams.leases.attached = keys;
        }
    }

    /// Gives back the keys to a segment of `rank`, which has put another in its place.
    pub fn forget_keys(&self, rank: Rank, region: RegionId) {
        for channel in self.channels.iter().filter(|_| self.has_rdma) {
            let streams = &mut channel.lock().streams;
            let withdrawn = streams.leases.withdraw_region(rank, region);
            withdrawn.into_iter().for_each(|index| streams.release_lease(index));
        }
        self.context.doorbell.wake_for_retry();
    }

    /// Lets go of a segment that has left the table of regions. Afterwards no channel touches it.
    pub fn release(&self, range: Piece) {
        self.channels.iter().for_each(|channel| channel.lock().stop_reading(addresses(range)));
        if self.has_rdma {
            self.with_registry(|this| {
                if this.registry.remove_segment(&addresses(range)) {
                    for channel in &self.channels {
                        channel
                            .lock()
                            .streams
                            .leases
                            .segments
                            .retain(|it| it.range != addresses(range));
                    }
                }
            });
        }
    }

    /// Gives `release` the pages of a segment that no adapter has pinned, out of those in `pages` and in
    /// the parts around them, and gives `keep` the rest of `pages`. All are in `unused`, which is whole
    /// pages that no rank uses. Returns false, having called neither, while peers have yet to answer.
    pub fn unpin(
        &self,
        pages: &Range<usize>,
        unused: &Range<usize>,
        mut release: impl FnMut(Range<usize>),
        mut keep: impl FnMut(Range<usize>),
    ) -> bool {
        if !self.has_rdma {
            release(pages.clone());
            return true;
        }
        let mut attempt = |this: &mut Registrations| {
            // Registering has placed the pages that nobody used as well.
            let parts = this.registry.parts_around(pages);
            let wide = parts.start.max(unused.start)..parts.end.min(unused.end);
            let Some(staying) = this.registry.unpin(&wide, unused) else { return false };
            let mut start = wide.start;
            for pinned in staying.into_iter().chain(std::iter::once(wide.end..wide.end)) {
                if start < pinned.start {
                    release(start..pinned.start);
                }
                let kept = pinned.start.max(start).max(pages.start)..pinned.end.min(pages.end);
                if !kept.is_empty() {
                    keep(kept);
                }
                start = start.max(pinned.end);
            }
            true
        };
        // This rank's own keys are back as soon as the first attempt has ended.
        self.with_registry(&mut attempt) || self.with_registry(&mut attempt)
    }
}
