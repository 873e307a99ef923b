//! Exclusive use of a lane or a watch, which passes from a quiet thread to a busy one.
//!
//! The holder pays no locked instruction, and need not be running for its lease to be taken.
//! Around each use it raises a [`Flag`] of its own, and then checks that the lease still has its
//! ticket. A contender marks the lease as revoked, waits for a [heavy fence](crate::fence), and
//! then reads the flag. So either the holder sees the mark and keeps out, or the contender sees the
//! flag and leaves the lease alone. The flag is not in the lease, because a former holder may raise
//! and lower it at any later time.
//!
//! | Field | Written by | Read by |
//! |---|---|---|
//! | `Lease::ticket` | any thread, by compare-and-swap | any thread |
//! | `Lease::progress` | the holder, during a use | the holder; contenders, as a hint |
//! | `Flag` | the one sender that it belongs to | contenders |

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use crate::fence::{self, HostFences};
use crate::sync::AtomicU64;

/// The most leases that a [`Contender`] chooses among.
pub const MAX_LEASES: usize = 8;

/// A lease passes only to a thread that is this many times as busy as its holder, so that equals
/// do not take it from each other.
const ADVANTAGE: u64 = 4;

/// How long a contender compares the traffic, and how long it then waits to share another's fence.
/// So a neighbourhood is interrupted about once in this time at most.
const PERIOD: Duration = Duration::from_millis(if cfg!(test) { 0 } else { 1 });

// A ticket is a serial number in the upper half, these two bits, and the number of its flag.
const REVOKED: u64 = 1 << 31;
/// Heavy fences do not reach the holder, which therefore fences for itself.
const SELF_FENCING: u64 = 1 << 30;

/// Zero, or the ticket of the lease that its sender is using now.
#[cfg_attr(test, derive(Default))]
pub struct Flag(AtomicU64);

/// Valid, and free, when all zero.
#[cfg_attr(test, derive(Default))]
pub struct Lease {
    ticket: AtomicU64,
    /// Grows by at least one with each use.
    pub progress: AtomicU64,
}

/// Proof that a lease was granted. It may have been revoked since.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

/// One use of a lease, during which it cannot be taken.
pub struct InUse<'a>(&'a Flag);

impl Flag {
    #[inline(always)]
    fn raise(&self, ticket: Ticket) -> InUse<'_> {
        self.0.store(ticket.0, Release);
        fence::light();
        InUse(self)
    }
}

impl Drop for InUse<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.0.store(0, Release);
    }
}

impl Lease {
    /// Starts a use, unless the lease is lost for good. `flag` is the one that the ticket names.
    #[inline(always)]
    pub fn enter<'a>(&self, ticket: Ticket, flag: &'a Flag) -> Option<InUse<'a>> {
        let in_use = flag.raise(ticket);
        (self.ticket.load(Relaxed) == ticket.0 || self.check_with_fence(ticket)).then_some(in_use)
    }

    /// For a lease that has been revoked, or whose holder must fence for itself.
    #[cold]
    fn check_with_fence(&self, Ticket(ticket): Ticket) -> bool {
        crate::sync::fence(SeqCst);
        let current = self.ticket.load(Relaxed);
        if current & !SELF_FENCING == ticket | REVOKED {
            // Giving it up spares the contender a fence.
            let _ = self.ticket.compare_exchange(current, 0, Release, Relaxed);
        }
        current == ticket | SELF_FENCING
    }
}

/// What is held under a lease.
pub trait Leased {
    fn lease(&self) -> &Lease;

    /// False if it is quiet only because it is blocked.
    fn is_worth_taking(&self) -> bool {
        true
    }
}

/// What the threads of a neighbourhood share to pass leases. Valid when all zero.
#[cfg_attr(test, derive(Default))]
pub struct Registry {
    tickets: AtomicU64,
    fences: HostFences,
}

/// The thread that wants a lease.
#[derive(Clone, Copy)]
pub struct Applicant<'a> {
    pub registry: &'a Registry,
    /// Finds any neighbour's flag by its number.
    pub flags: &'a dyn Fn(u32) -> &'a Flag,
    /// The number of its own flag, below 2^30.
    pub flag: u32,
    /// Whether heavy fences reach it.
    pub is_registered: bool,
}

impl Applicant<'_> {
    fn take(self, lease: &Lease, from: u64) -> Option<Ticket> {
        let serial = self.registry.tickets.fetch_add(1, Relaxed) % u64::from(u32::MAX) + 1;
        let ticket = serial << 32 | u64::from(self.flag);
        // The extra bit fails the holder's first comparison, so that it takes the path that fences.
        let stored = if self.is_registered { ticket } else { ticket | SELF_FENCING };
        lease.ticket.compare_exchange(from, stored, AcqRel, Relaxed).ok().map(|_| Ticket(ticket))
    }

    fn sees_in_use(self, stored: u64) -> bool {
        let ticket = stored & !(REVOKED | SELF_FENCING);
        (self.flags)(ticket as u32).0.load(Acquire) == ticket
    }
}

/// One thread's efforts to get one of a set of leases.
#[derive(Default)]
pub struct Contender(Option<Box<(Instant, Stage)>>);

enum Stage {
    /// Each lease's ticket and progress at the start, and the contender's own traffic since.
    Comparing { start: [(u64, u64); MAX_LEASES], traffic: u64 },
    /// The lease that is revoked, what it then held, and the fence that must finish.
    Revoking { index: usize, stored: u64, fence: u64 },
}

impl Contender {
    /// Takes the next step, for a thread that has had `traffic` more uses for a lease since the
    /// last. Returns the place and ticket of the one that it has won. It never waits.
    #[cold]
    pub fn step(
        &mut self,
        all: &[impl Leased],
        traffic: u64,
        applicant: Applicant<'_>,
    ) -> Option<(usize, Ticket)> {
        let leases = all.iter().map(Leased::lease).enumerate();
        let mut free = leases.filter(|(_, lease)| lease.ticket.load(Relaxed) == 0);
        let won = free.find_map(|(index, lease)| Some((index, applicant.take(lease, 0)?)));
        let won = won.or_else(|| self.contend(all, traffic, applicant));
        if won.is_some() {
            self.0 = None;
        }
        won
    }

    fn contend(
        &mut self,
        all: &[impl Leased],
        more: u64,
        applicant: Applicant<'_>,
    ) -> Option<(usize, Ticket)> {
        let now = Instant::now();
        let Some((since, stage)) = self.0.as_deref_mut() else {
            self.0 = Some(Box::new((now, start_comparing(all))));
            return None;
        };
        let is_due = now - *since >= PERIOD;
        let fences = &applicant.registry.fences;
        let next = match *stage {
            Stage::Comparing { ref start, ref mut traffic } => {
                *traffic += more;
                if !is_due {
                    return None;
                }
                revoke_quietest(all, start, *traffic, applicant)
            }
            Stage::Revoking { index, stored, fence } => {
                let lease = all[index].lease();
                let is_fenced = || stored & SELF_FENCING != 0 || fences.has_finished(fence);
                if lease.ticket.load(Relaxed) == stored && !is_fenced() {
                    if !is_due {
                        return None;
                    }
                    fences.run();
                }
                crate::sync::fence(SeqCst);
                if is_fenced()
                    && !applicant.sees_in_use(stored)
                    && let Some(ticket) = applicant.take(lease, stored)
                {
                    return Some((index, ticket));
                }
                None
            }
        };
        *since = now;
        *stage = next.unwrap_or_else(|| start_comparing(all));
        None
    }
}

fn start_comparing(all: &[impl Leased]) -> Stage {
    let mut start = [(0, 0); MAX_LEASES];
    for (sample, lease) in start.iter_mut().zip(all.iter().map(Leased::lease)) {
        *sample = (lease.ticket.load(Relaxed), lease.progress.load(Relaxed));
    }
    Stage::Comparing { start, traffic: 0 }
}

fn revoke_quietest(
    all: &[impl Leased],
    start: &[(u64, u64)],
    traffic: u64,
    applicant: Applicant<'_>,
) -> Option<Stage> {
    let candidates = all.iter().zip(start).enumerate().filter_map(|(index, (leased, start))| {
        let stored = leased.lease().ticket.load(Relaxed);
        let uses = leased.lease().progress.load(Relaxed).saturating_sub(start.1);
        // A new holder has not had the whole period to show its traffic.
        let is_quiet = stored | REVOKED == start.0 | REVOKED && uses * ADVANTAGE < traffic;
        (stored != 0 && is_quiet && leased.is_worth_taking() && !applicant.sees_in_use(stored))
            // One that is revoked already probably has another contender.
            .then_some((stored & REVOKED, uses, index, stored))
    });
    let (.., index, stored) = candidates.min()?;
    all[index].lease().ticket.compare_exchange(stored, stored | REVOKED, AcqRel, Relaxed).ok()?;
    let fence = applicant.registry.fences.next();
    Some(Stage::Revoking { index, stored: stored | REVOKED, fence })
}
