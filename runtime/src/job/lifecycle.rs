//! The one lifecycle of all that a team shares: allocations, closures and objects.
//!
//! Each member has a [`Life`] for the shared thing, and every handle to it contains a [`Hold`] on
//! that life. The rank's part of the thing itself is kept in a table, and dropping it from there is
//! what reclaims it. That happens in one of two ways:
//!
//! - the [`census`] finds that no member has a hold and that nothing is in flight;
//! - the members call `free` together, which ends in [`Life::close`] and [`Life::reclaim`].

mod census;
mod tally;

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};

use gasline_core::extension::placed;

pub use self::census::{Census, Reach};
use crate::collectives::agreement::Motion;
use crate::job::activity::refuse_task;
use crate::job::team::Team;
use crate::lock_free::TaskCounts;
use crate::{Error, Result};

/// A rank's part of a shared thing. Its destructor reclaims it.
pub type Thing = Arc<dyn Any + Send + Sync>;

/// How often a creation goes round the census before it carries on regardless. Threads that keep
/// dropping handles could otherwise hold it up for ever.
const PASSES: usize = 4;

/// Whether a message can give a rank a new handle, after it has dropped its last.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Revival {
    Never,
    ByMessage,
}

/// What one member knows of a shared thing.
#[derive(Debug)]
pub struct Life {
    pub team: Team,
    /// The same on all members, and never used again. It is 0 until they have agreed on it.
    id: AtomicU64,
    revival: Revival,
    holds: AtomicUsize,
    /// Whether the census has yet to look at the drop of the last hold.
    is_noted: AtomicBool,
    /// The messages that have brought it work or a handle, and how many of those are done with.
    pub uses: TaskCounts,
    /// The handles that this rank has put in messages, less those that it has taken out.
    balance: AtomicI64,
    was_sent: AtomicBool,
    is_freed: AtomicBool,
}

/// Keeps a shared thing alive on every member.
#[derive(Debug)]
pub struct Hold(Arc<Life>);

/// Work that a message has brought, for which `free` waits.
pub struct Use(Hold);

impl Life {
    pub fn id(&self) -> u64 {
        self.id.load(Relaxed)
    }

    #[inline]
    pub fn is_freed(&self) -> bool {
        self.is_freed.load(Relaxed)
    }

    #[inline]
    #[track_caller]
    pub fn check_open(&self, call: &'static str) -> Result<()> {
        if self.is_freed() { Err(Error::Released { call: placed(call) }) } else { Ok(()) }
    }

    /// A new hold. If it is not made from another, the caller then starts one of the [`uses`](Self::uses),
    /// which is how the census learns of it.
    #[inline]
    pub fn hold(self: &Arc<Self>) -> Hold {
        self.holds.fetch_add(1, SeqCst);
        Hold(Arc::clone(self))
    }

    /// Counts a handle that goes into a message.
    pub fn note_sent(self: &Arc<Self>) {
        let copies = if IS_FOR_MANY.get() { i64::from(u32::MAX) } else { 1 };
        self.was_sent.store(true, Relaxed);
        self.balance.fetch_add(copies, SeqCst);
        self.begin_use().keep();
    }

    /// The hold for a handle that has come in a message.
    pub fn note_received(self: &Arc<Self>) -> Hold {
        let arrival = self.begin_use();
        self.balance.fetch_sub(1, SeqCst);
        let hold = arrival.0.clone();
        arrival.keep();
        hold
    }

    pub fn begin_use(self: &Arc<Self>) -> Use {
        let hold = self.hold();
        self.uses.start();
        Use(hold)
    }

    /// Collective: waits for the messages and tasks that use the thing, and for no others.
    /// Afterwards every handle is refused, and nothing is in flight.
    #[track_caller]
    pub fn close(&self, call: &'static str) -> Result<()> {
        refuse_task(call)?;
        self.check_open(call)?;
        self.team.confirm(Motion::Free, self.id())?;
        // Tasks that are under way may still send to it.
        if self.revival == Revival::ByMessage {
            self.await_uses()?;
        }
        self.refuse_handles()?;
        // Other threads may have used it until now.
        self.await_uses()
    }

    /// Refuses further messages from this rank, and sends those that its batches hold.
    pub fn refuse_handles(&self) -> Result<()> {
        self.is_freed.store(true, SeqCst);
        self.team.shared.outboxes.close(Some(self.id()))
    }

    /// Collective: a use is started only by a message, and a barrier leaves none in flight. So if
    /// no member has started one since it last had none, none is left.
    #[track_caller]
    fn await_uses(&self) -> Result<()> {
        let team = &self.team;
        loop {
            let mut unfinished = 0..0;
            loop {
                // A handle that was sent may lie in any batch.
                let group = (!self.was_sent.load(Relaxed)).then(|| self.id());
                team.shared.outboxes.flush(group)?;
                if unfinished == self.uses.unfinished() && unfinished.is_empty() {
                    break;
                }
                team.runtime.wait_until(|| {
                    unfinished = self.uses.unfinished();
                    unfinished.is_empty()
                })?;
            }
            team.barrier()?;
            if !team.any(self.uses.started() != unfinished.end)? {
                return Ok(());
            }
        }
    }

    /// Drops this rank's part, which nothing can reach any more.
    pub fn reclaim(&self) {
        self.is_freed.store(true, SeqCst);
        self.team.shared.census.remove(self.id());
    }
}

impl std::ops::Deref for Hold {
    type Target = Arc<Life>;

    #[inline]
    fn deref(&self) -> &Arc<Life> {
        &self.0
    }
}

impl Clone for Hold {
    #[inline]
    fn clone(&self) -> Self {
        self.0.hold()
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        let life = &*self.0;
        if life.holds.fetch_sub(1, SeqCst) == 1 && !life.is_noted.swap(true, SeqCst) {
            life.team.shared.census.note_drop(life);
        }
    }
}

thread_local! {
    /// Present while [`with_uses`] runs.
    static USES: RefCell<Option<Vec<Use>>> = const { RefCell::new(None) };
    static IS_FOR_MANY: Cell<bool> = const { Cell::new(false) };
}

/// Runs `encode` for a message that several ranks will decode. Its handles are counted too often to
/// balance, which leaves their things to a `quiesce`, since that needs no count.
pub fn for_many<R>(encode: impl FnOnce() -> R) -> R {
    let outer = IS_FOR_MANY.replace(true);
    let result = encode();
    IS_FOR_MANY.set(outer);
    result
}

/// Runs `body`, and also returns a use of each handle that it encodes or decodes. A task keeps those
/// of its argument until it ends.
#[inline]
pub fn with_uses<R>(body: impl FnOnce() -> R) -> (R, Vec<Use>) {
    /// Restores the outer list, even after a panic.
    struct Outer(Option<Vec<Use>>);

    impl Drop for Outer {
        #[inline]
        fn drop(&mut self) {
            replace(self.0.take());
        }
    }

    #[inline]
    fn replace(new: Option<Vec<Use>>) -> Option<Vec<Use>> {
        USES.try_with(|uses| uses.replace(new)).ok().flatten()
    }

    let _outer = Outer(replace(Some(Vec::new())));
    let result = body();
    (result, replace(None).unwrap_or_default())
}

impl Use {
    /// Hands it to [`with_uses`], or else ends it.
    fn keep(self) {
        let _ = USES.try_with(|uses| uses.borrow_mut().as_mut().map(|uses| uses.push(self)));
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        self.0.uses.finish();
    }
}

/// A shared thing on which the members have yet to agree.
pub struct Birth {
    hold: Hold,
    passes: usize,
}

impl Birth {
    pub fn new(team: &Team, revival: Revival) -> Self {
        team.shared.census.births.fetch_add(1, SeqCst);
        let life = Arc::new(Life {
            team: team.clone(),
            id: AtomicU64::new(0),
            revival,
            holds: AtomicUsize::new(0),
            is_noted: AtomicBool::new(false),
            uses: TaskCounts::default(),
            balance: AtomicI64::new(0),
            was_sent: AtomicBool::new(false),
            is_freed: AtomicBool::new(false),
        });
        Self { hold: life.hold(), passes: 0 }
    }

    pub fn life(&self) -> &Arc<Life> {
        &self.hold
    }

    /// Collective: checks that all members are making the same thing, and returns what `prepare`
    /// gave here and said on each.
    ///
    /// What they have all dropped is reclaimed first, so that the new thing may take its room. The
    /// vote tells whether there is any, and so `prepare` may have to be run again.
    #[track_caller]
    pub fn agree<T>(
        &mut self,
        motion: Motion,
        subject: u64,
        mut prepare: impl FnMut() -> (T, [u64; 2]),
    ) -> Result<(T, Vec<[u64; 2]>)> {
        let team = &self.hold.team;
        let census = &team.shared.census;
        loop {
            let is_ready = self.passes == PASSES || !census.has_work(Reach::Within(team));
            // After a panic, or an error that the others may not have, they may use what it says.
            let prepared = ManuallyDrop::new(is_ready.then(&mut prepare));
            let mine = prepared.as_ref().map_or([0; 3], |(_, [first, second])| {
                [team.shared.memory.new_id(team.runtime.rank()), *first, *second]
            });
            let remarks = match team.agree(motion, subject, &[mine]) {
                Err(error) if !matches!(error, Error::Mismatch { .. }) => return Err(error),
                remarks => remarks,
            };
            let prepared = ManuallyDrop::into_inner(prepared);
            let remarks = remarks?;
            let are_all_ready = remarks.iter().all(|[id, ..]| *id != 0);
            if let Some((prepared, _)) = prepared.filter(|_| are_all_ready) {
                self.hold.id.store(remarks[0][0], SeqCst);
                return Ok((prepared, remarks.iter().map(|[_, said @ ..]| *said).collect()));
            }
            // No notice can be for this thing yet, so it is no reason to keep those for unknown ones.
            census.births.fetch_sub(1, SeqCst);
            let passed = census.pass(Reach::Within(team));
            census.births.fetch_add(1, SeqCst);
            passed?;
            self.passes += 1;
        }
    }

    /// Keeps `thing` until it is reclaimed, and returns the first hold on it.
    pub fn enrol(self, thing: Thing) -> Hold {
        self.hold.team.shared.census.insert(&self.hold, thing);
        self.hold.clone()
    }
}

impl Drop for Birth {
    fn drop(&mut self) {
        self.hold.team.shared.census.births.fetch_sub(1, SeqCst);
    }
}
