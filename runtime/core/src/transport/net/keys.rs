//! Finds the keys for the two sides of an RDMA operation, and asks for those that the channel lacks.
//!
//! A peer is asked on the stream. This rank's own registry cannot be used under the channel's lock, so
//! what it is to do is left as a [`Chore`], as is whatever peers ask of it.

use gasline_conduit::{LocalKey, Rdma, RegionKey, Remote, Ticket};

use super::leases::{IN_SEGMENT, Lease, OUTSIDE, Spot};
use super::rdma::Verb;
use super::serve::{MALFORMED, Refusal};
use super::streams::Streams;
use super::wire::{Ask, At, Granted, Op, Queue};
use super::{Means, Target};
use crate::Rank;
use crate::layout::MAX_PACKED_ELEMENT;
use crate::memory::registry::{LOCAL, PinId, SWEEP_EVERY, least_useful};
use crate::memory::{FIRST_WINDOW, RegionId, Unmaps};
use crate::platform::{Nanos, Platform};

/// A smaller buffer outside the segments is copied sooner than the kernel can vouch for its key.
const LEAST_BUFFER: usize = 32 << 10;
/// One that is smaller than this gains by its registration only if it is used many times.
const SURE_BUFFER: usize = 256 << 10;
/// So at most one is registered for this many transfers, after a first few.
const TRANSFERS_FOR_BUFFER: u32 = 32;
const FIRST_BUFFERS: u32 = 64;

/// How far an operation has got with the key for one of its sides.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// It has no lease, and may need none.
    Open,
    Asked,
    /// The rest of its data is to be copied.
    Refused,
    Held(u32),
}

/// What the registry is to do for `rank`, which is [`LOCAL`] for the channel's own sake.
pub enum Chore {
    Ask { rank: Rank, ask: Ask },
    GiveBack { rank: Rank, region: RegionId, pin: PinId },
}

/// What finding a key takes from outside the channel.
#[derive(Clone, Copy)]
pub struct Surroundings {
    pub platform: &'static dyn Platform,
    pub unmaps: &'static Unmaps,
}

/// The state of a channel's asking.
#[derive(Default)]
pub struct Asking {
    pub channel: usize,
    pub needs_local_keys: bool,
    pub chores: Vec<Chore>,
    /// When this rank's registry may be asked for a part again, and when to trim the leases.
    asks_from: Nanos,
    next_trim: Nanos,
    /// The transfers that must pass before small buffers are as free to register as at first.
    debt: u32,
}

/// A key, and the bytes of the operation that it covers.
pub struct Covered<Key> {
    pub key: Key,
    pub len: usize,
}

impl Target {
    /// Whether the key to it serves only the operation that asks for it.
    #[inline]
    pub(super) fn has_fleeting_keys(&self) -> bool {
        self.means == Means::RdmaIfLarge || self.region >= FIRST_WINDOW
    }
}

impl Streams {
    /// The remote side of an operation, if its key is at hand.
    #[inline(always)]
    pub(super) fn far_key(&mut self, ticket: Ticket) -> Option<Covered<Remote>> {
        let op = &mut self.tickets[ticket as usize];
        let Target { rank, region, .. } = op.target;
        let offset = op.run.offset;
        let lease = match op.far {
            Side::Open => {
                let whole = match region {
                    0 => self.leases.attached.get(rank as usize).copied().flatten(),
                    _ => self.regions.key(rank, region, self.asking.channel),
                };
                if let Some(key) = whole {
                    return Some(Covered {
                        key: Remote { rank, key, offset },
                        len: op.run.element,
                    });
                }
                let (index, lease) = self.leases.hold(Spot { rank, region, offset })?;
                op.far = Side::Held(index);
                lease
            }
            Side::Held(index) => &self.leases[index],
            Side::Asked | Side::Refused => return None,
        };
        let key = Remote { rank, key: lease.remote, offset: offset - lease.start.offset };
        Some(Covered { key, len: lease.left(offset).min(op.run.element) })
    }

    /// For an operation that lacks that key. Returns false if it is to go in messages instead.
    #[cold]
    pub(super) fn seek_far_key(
        &mut self,
        ticket: Ticket,
        rdma: &dyn Rdma,
        around: Surroundings,
    ) -> bool {
        let op = &self.tickets[ticket as usize];
        let rank = op.target.rank;
        let is_fleeting = op.target.has_fleeting_keys();
        let insists = op.insists();
        let is_small = op.run.element < SURE_BUFFER;
        match op.far {
            Side::Refused => {
                if !is_fleeting {
                    self.peer(rank).0.asks_from = around.platform.now() + SWEEP_EVERY;
                }
                false
            }
            Side::Open if !insists && rdma.would_decline(rank, op.run.element) => false,
            Side::Open => {
                let now = around.platform.now();
                if self.leases.is_full() && now >= self.asking.next_trim {
                    self.asking.next_trim = now + SWEEP_EVERY;
                    self.leases.trim().into_iter().for_each(|index| self.release_lease(index));
                }
                let is_futile =
                    now < self.peer(rank).0.asks_from || (is_small && self.leases.is_full());
                let asks = insists || is_fleeting || !is_futile;
                if asks {
                    self.ask_peer(ticket);
                }
                asks
            }
            Side::Asked | Side::Held(_) => true,
        }
    }

    #[cold]
    pub(super) fn ask_peer(&mut self, ticket: Ticket) {
        let op = &mut self.tickets[ticket as usize];
        op.far = Side::Asked;
        let ask = Ask {
            at: At { region: op.target.region, offset: op.run.offset as u64 },
            len: op.run.element as u64,
            ticket: ticket as u32,
            insists: op.insists(),
        };
        let rank = op.target.rank;
        self.tell_of_keys(rank, Op::Ask(ask), &[]);
    }

    /// All that concerns keys goes in one queue, so that a recall cannot overtake its grant.
    pub(super) fn tell_of_keys(&mut self, rank: Rank, op: Op, data: &[u8]) {
        let (peer, pool) = self.peer_to_fence(rank);
        peer.outbox.pack(pool, Queue::Control, op, false, &[data]);
    }

    /// The local side of an operation's first `len` bytes, which has no key if it is to be copied.
    /// `None` while the registry has yet to answer.
    #[inline(always)]
    pub(super) fn near_key(
        &mut self,
        ticket: Ticket,
        len: usize,
        around: Surroundings,
    ) -> Option<Covered<Option<LocalKey>>> {
        let op = &mut self.tickets[ticket as usize];
        let copied = Some(Covered { key: None, len });
        if op.target.means == Means::Device
            && let Some(key) = self.leases.segment(op.run.local as usize, len).and_then(|it| it.key)
        {
            return Some(Covered { key: Some(key), len });
        }
        let needs_key = match op.verb {
            // The smallest are copied by any conduit.
            Verb::Put => len > MAX_PACKED_ELEMENT,
            Verb::Get => true,
            Verb::Atomic(_) => false,
        };
        if !needs_key || !self.asking.needs_local_keys {
            return copied;
        }
        let address = op.run.local as usize;
        if op.near == Side::Open {
            match self.leases.segment(address, op.run.element) {
                Some(segment) if segment.key.is_some() => {
                    return Some(Covered { key: segment.key, len });
                }
                Some(_) => {
                    if let Some((index, lease)) = self.leases.hold(Spot::local(IN_SEGMENT, address))
                    {
                        op.near = Side::Held(index);
                        return Some(Covered {
                            key: Some(lease.local),
                            len: len.min(lease.left(address)),
                        });
                    }
                    self.seek_part(ticket, around);
                }
                None if op.run.element < LEAST_BUFFER => return copied,
                None => self.seek_buffer(ticket, around),
            }
        }
        match self.tickets[ticket as usize].near {
            Side::Held(index) => {
                let lease = &self.leases[index];
                Some(Covered { key: Some(lease.local), len: len.min(lease.left(address)) })
            }
            Side::Asked => None,
            Side::Open | Side::Refused => copied,
        }
    }

    #[cold]
    fn seek_part(&mut self, ticket: Ticket, around: Surroundings) {
        if around.platform.now() >= self.asking.asks_from {
            self.ask_registry(ticket, IN_SEGMENT);
        }
    }

    #[inline(never)]
    fn seek_buffer(&mut self, ticket: Ticket, around: Surroundings) {
        let op = &mut self.tickets[ticket as usize];
        let address = op.run.local as usize;
        let len = op.run.element;
        let debt = &mut self.asking.debt;
        *debt = debt.saturating_sub(1);
        let found = self.leases.find(Spot::local(OUTSIDE, address));
        match found.filter(|index| self.leases[*index].left(address) >= least_useful(len)) {
            Some(index) => {
                let Lease { start, len, .. } = self.leases[index];
                if around.unmaps.vouches_for(&(start.offset..start.offset + len)) {
                    self.leases.hold_again(index);
                    op.near = Side::Held(index);
                    return;
                }
            }
            None if len >= SURE_BUFFER => {}
            None if *debt < FIRST_BUFFERS * TRANSFERS_FOR_BUFFER => *debt += TRANSFERS_FOR_BUFFER,
            None => return op.near = Side::Refused,
        }
        self.ask_registry(ticket, OUTSIDE);
    }

    fn ask_registry(&mut self, ticket: Ticket, region: RegionId) {
        let op = &mut self.tickets[ticket as usize];
        op.near = Side::Asked;
        let ask = Ask {
            at: At { region, offset: op.run.local as u64 },
            len: op.run.element as u64,
            ticket: ticket as u32,
            insists: false,
        };
        self.asking.chores.push(Chore::Ask { rank: LOCAL, ask });
    }

    /// Gives an operation the registry's answer for its local side.
    pub(super) fn answer_near(
        &mut self,
        ask: &Ask,
        lease: Option<Lease>,
        is_kept: bool,
        now: Nanos,
    ) {
        if lease.is_none() && ask.at.region == IN_SEGMENT {
            self.asking.asks_from = now + SWEEP_EVERY;
        }
        let side = lease.map_or(Side::Refused, |lease| self.accept_lease(lease, is_kept));
        let op = &mut self.tickets[ask.ticket as usize];
        op.near = side;
        let rank = op.target.rank;
        self.peer(rank);
    }

    /// Gives an operation its target's answer, which has a `key` unless it is a refusal.
    #[cold]
    pub(super) fn answer_far(
        &mut self,
        source: Rank,
        granted: Granted,
        key: &[u8],
    ) -> Result<(), Refusal> {
        let ticket = granted.ticket as usize;
        let op = self.tickets.get(ticket).filter(|op| op.far == Side::Asked).ok_or(MALFORMED)?;
        let Target { rank, region, .. } = op.target;
        let start = Spot { rank, region, offset: granted.start as usize };
        let len = granted.len as usize;
        let is_atomic = matches!(op.verb, Verb::Atomic(_));
        let least = if is_atomic { op.run.element } else { 1 };
        let holds_start = start.offset <= op.run.offset
            && start.offset.checked_add(len).is_some_and(|end| end >= op.run.offset + least);
        let is_kept = granted.is_kept && !op.target.has_fleeting_keys();
        self.tickets[ticket].far = match bytemuck::try_pod_read_unaligned(key) {
            _ if rank != source => return Err(MALFORMED),
            Ok(key) if holds_start => {
                let lease =
                    Lease::new(start, len, granted.pin, RegionKey(key), LocalKey::default());
                self.accept_lease(lease, is_kept)
            }
            Err(_) if key.is_empty() && !op.insists() => Side::Refused,
            _ => return Err(MALFORMED),
        };
        self.peer(source);
        Ok(())
    }

    fn accept_lease(&mut self, lease: Lease, is_kept: bool) -> Side {
        let has_room = lease.start.rank == LOCAL || !self.leases.is_full();
        let index = self.leases.insert(lease);
        if is_kept && has_room {
            self.leases.keep(index).into_iter().for_each(|replaced| self.release_lease(replaced));
        }
        Side::Held(index)
    }

    #[cold]
    pub(super) fn recall_lease(&mut self, start: Spot, pin: PinId, if_unused: bool) {
        self.leases.recall(start, pin, if_unused).into_iter().for_each(|it| self.release_lease(it));
    }

    /// Ends an operation's hold on the lease of one side, if it has one.
    #[inline(always)]
    pub(super) fn release_side(&mut self, side: Side) {
        if let Side::Held(index) = side {
            self.release_lease(index);
        }
    }

    #[inline(always)]
    pub(super) fn release_lease(&mut self, index: u32) {
        if let Some(Lease { start, pin, .. }) = self.leases.release(index) {
            self.give_back(start.rank, start.region, pin);
        }
    }

    #[cold]
    fn give_back(&mut self, rank: Rank, region: RegionId, pin: PinId) {
        match rank {
            LOCAL => self.asking.chores.push(Chore::GiveBack { rank, region, pin }),
            _ => self.tell_of_keys(rank, Op::GiveBack(region, pin), &[]),
        }
    }
}
