//! The table of a rank's shared things, and the messages by which ranks find those to reclaim.
//!
//! A drop or a handler only leaves a [`Notice`] in the inbox, so neither waits or sends. A *step*
//! then acts on the inbox, as [`tally`](super::tally) describes. The [keeper](crate::job::keeper)
//! takes steps in the background. A creation and a `quiesce` take them in a *pass*, with barriers
//! between, so that they return with all reclaimed that can be.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use bytemuck::{CheckedBitPattern, NoUninit};
use gasline_core::extension::{Extension, lock};
use rustc_hash::{FxHashMap, FxHashSet};

use super::tally::{Report, Tally, Verdict};
use super::{Hold, Life, Thing};
use crate::job::activity::{Sending, await_senders, has_left};
use crate::job::team::{Common, Team};
use crate::messages::message::for_each;
use crate::messages::messenger::{NO_REPLY, Request, Service};
use crate::{Rank, Result};

#[repr(u64)]
#[derive(Clone, Copy, PartialEq, NoUninit, CheckedBitPattern)]
enum Verb {
    /// From a rank to itself: its last hold is gone.
    Dropped,
    /// To the home.
    Report,
    /// From the home.
    Question,
    /// To the home.
    Confirmation,
    /// From the home.
    Reclaim,
}

#[repr(C)]
#[derive(Clone, Copy, NoUninit, CheckedBitPattern)]
struct Notice {
    verb: Verb,
    id: u64,
    version: u64,
    balance: i64,
    round: u64,
}

impl Notice {
    fn new(verb: Verb, id: u64) -> Self {
        Self { verb, id, version: 0, balance: 0, round: 0 }
    }
}

/// The things that a step looks at.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    /// Those whose members are all in this team. For others it might wait for a rank that is not polling.
    Within(&'a Team),
    /// The same, when the team has no message in flight. A handle that was sent and has not been
    /// received then never will be.
    Quiet(&'a Team),
}

impl<'a> Reach<'a> {
    fn team(self) -> &'a Team {
        let (Self::Within(team) | Self::Quiet(team)) = self;
        team
    }
}

struct Entry {
    life: Arc<Life>,
    thing: Thing,
    /// On the home, from the first report on.
    tally: Option<Box<Tally>>,
}

#[derive(Default)]
struct State {
    entries: FxHashMap<u64, Entry>,
    /// With each sender's rank in the job.
    inbox: Vec<(Rank, Notice)>,
    /// The things at home here whose tallies are [`Verdict::Unbalanced`].
    unbalanced: FxHashSet<u64>,
}

/// What a step has decided, to be done once the table is unlocked.
#[derive(Default)]
struct Outcome {
    /// By rank in the job.
    notices: FxHashMap<Rank, Vec<Notice>>,
    has_report: bool,
    reclaimed: Vec<Entry>,
}

#[derive(Default)]
pub struct Census {
    state: Mutex<State>,
    /// How many things are being made. A notice may come for one before it is in the table.
    pub(super) births: AtomicUsize,
    is_stepping: AtomicBool,
    /// Whether notices may be on their way, which no barrier has yet followed.
    has_sent: AtomicBool,
}

thread_local! {
    /// A step runs the program's destructors, which may call for another.
    static IS_IN_STEP: Cell<bool> = const { Cell::new(false) };
}

impl Census {
    pub(super) fn insert(&self, life: &Arc<Life>, thing: Thing) {
        let entry = Entry { life: Arc::clone(life), thing, tally: None };
        lock(&self.state).entries.insert(life.id(), entry);
    }

    pub(super) fn remove(&self, id: u64) {
        let mut state = lock(&self.state);
        state.unbalanced.remove(&id);
        let entry = state.entries.remove(&id);
        // Its destructor is the program's code, which must not run under the lock.
        drop(state);
        drop(entry);
    }

    /// The thing for a handle that has come in a message.
    pub fn receive(&self, id: u64) -> Option<(Thing, Hold)> {
        let state = lock(&self.state);
        let Entry { life, thing, .. } = state.entries.get(&id)?;
        let thing = Arc::clone(thing);
        let life = Arc::clone(life);
        drop(state);
        Some((thing, life.note_received()))
    }

    #[cold]
    pub(super) fn note_drop(&self, life: &Life) {
        if life.id() != 0 && !life.is_freed() && !has_left() {
            let notice = Notice::new(Verb::Dropped, life.id());
            lock(&self.state).inbox.push((life.team.runtime.rank(), notice));
            life.team.shared.keeper.wake();
        }
    }

    pub fn serve(common: &Common, request: &Request<'_>, notices: &[u8]) -> Result<()> {
        let mut state = lock(&common.census.state);
        for_each(notices, |notice| state.inbox.push((request.source(), notice)))?;
        drop(state);
        common.keeper.wake();
        Ok(())
    }

    /// Whether a pass could get anywhere because of this rank.
    pub fn has_work(&self, reach: Reach<'_>) -> bool {
        if IS_IN_STEP.get() {
            return false;
        }
        let state = lock(&self.state);
        let is_in_reach = |id: &u64| state.is_in_reach(*id, reach) == Some(true);
        state.inbox.iter().any(|(_, notice)| is_in_reach(&notice.id))
            || (matches!(reach, Reach::Quiet(_)) && state.unbalanced.iter().any(is_in_reach))
            || self.is_stepping.load(SeqCst)
            || self.has_sent.load(SeqCst)
    }

    /// Collective: takes enough steps to reclaim a thing that no message can revive. Others take two passes.
    #[track_caller]
    pub fn pass(&self, reach: Reach<'_>) -> Result<()> {
        for _ in 0..2 {
            self.step(reach)?;
            self.has_sent.store(false, SeqCst);
            reach.team().barrier()?;
        }
        self.step(reach)
    }

    fn step(&self, reach: Reach<'_>) -> Result<()> {
        if IS_IN_STEP.get() {
            return Ok(());
        }
        self.exclude_steps(reach.team())?;
        self.act(reach)
    }

    /// A step, unless another thread is taking one.
    pub fn step_in_background(&self, world: &Team) -> Result<()> {
        let may_step = self.has_notices() && !self.is_stepping.swap(true, SeqCst);
        if may_step { self.act(Reach::Within(world)) } else { Ok(()) }
    }

    /// Acts on the notices that have come. The caller has excluded other steps, which this undoes.
    fn act(&self, reach: Reach<'_>) -> Result<()> {
        struct Stepping<'a>(&'a Census);

        impl Drop for Stepping<'_> {
            fn drop(&mut self) {
                IS_IN_STEP.set(false);
                self.0.is_stepping.store(false, SeqCst);
            }
        }

        let team = reach.team();
        IS_IN_STEP.set(true);
        let _stepping = Stepping(self);

        let notices = self.take_notices(reach);
        // All members' messages have arrived by now, and one may yet revive the thing or need it.
        if notices.iter().any(|(_, it)| matches!(it.verb, Verb::Question | Verb::Reclaim)) {
            team.runtime.await_handlers(team.raw())?;
        }
        let outcome = lock(&self.state).decide(notices, reach);
        if outcome.has_report {
            // Another thread may be sending what it has taken from a batch that is now dropped.
            await_senders(team.runtime)?;
            team.runtime.await_delivery(team.raw())?;
        }
        for (rank, notices) in &outcome.notices {
            let head = [Service::Census.index(), NO_REPLY];
            let sending = Sending::begin("drop")?;
            team.shared.messenger.send(&sending, *rank, head, bytemuck::cast_slice(notices))?;
            self.has_sent.store(true, SeqCst);
        }
        Ok(())
    }

    /// Waits for the step that another thread is taking, and keeps all others from starting one.
    pub fn exclude_steps(&self, team: &Team) -> Result<()> {
        team.runtime.wait_until(|| !self.is_stepping.swap(true, SeqCst))
    }

    fn take_notices(&self, reach: Reach<'_>) -> Vec<(Rank, Notice)> {
        let mut state = lock(&self.state);
        let may_be_unborn = self.births.load(SeqCst) > 0;
        let mut due = std::mem::take(&mut state.inbox);
        // A notice for a thing that is neither here nor coming is about one that has been freed.
        let is_early = |(_, notice): &mut (Rank, Notice)| {
            state.is_in_reach(notice.id, reach).map_or(may_be_unborn, |is_in_reach| !is_in_reach)
        };
        state.inbox = due.extract_if(.., is_early).collect();
        due
    }

    pub fn has_notices(&self) -> bool {
        !lock(&self.state).inbox.is_empty()
    }
}

impl State {
    /// None if the thing is not in the table.
    fn is_in_reach(&self, id: u64, reach: Reach<'_>) -> Option<bool> {
        self.entries.get(&id).map(|entry| reach.team().includes(&entry.life.team))
    }

    fn decide(&mut self, notices: Vec<(Rank, Notice)>, reach: Reach<'_>) -> Outcome {
        let mut outcome = Outcome::default();
        for (source, notice) in notices {
            let Some(entry) = self.entries.get_mut(&notice.id) else { continue };
            let Notice { verb, id, version, balance, round } = notice;
            match verb {
                Verb::Dropped => entry.report(&mut outcome),
                Verb::Report => {
                    let verdict = entry.tally().take_report(source, Report { version, balance });
                    if verdict == Verdict::Unbalanced {
                        self.unbalanced.insert(id);
                    } else if verdict != Verdict::Wait {
                        self.unbalanced.remove(&id);
                    }
                    entry.announce(verdict, &mut outcome);
                }
                Verb::Question if entry.is_idle() && entry.life.uses.started() == version => {
                    outcome.send(entry.home(), Notice { verb: Verb::Confirmation, ..notice });
                }
                Verb::Question => {}
                Verb::Confirmation => {
                    let verdict = entry.tally().take_confirmation(round);
                    entry.announce(verdict, &mut outcome);
                }
                Verb::Reclaim => outcome.reclaimed.extend(self.entries.remove(&id)),
            }
        }
        if let Reach::Quiet(team) = reach {
            self.unbalanced.retain(|id| {
                let Some(entry) = self.entries.get_mut(id) else { return false };
                let is_in_reach = team.includes(&entry.life.team);
                if is_in_reach {
                    let verdict = entry.tally().ask();
                    entry.announce(verdict, &mut outcome);
                }
                !is_in_reach
            });
        }
        outcome
    }
}

impl Entry {
    /// The home's rank in the job. Things that are made one after another have different ones.
    fn home(&self) -> Rank {
        let team = &self.life.team;
        let member = crate::collectives::agreement::digest(self.life.id()) % u64::from(team.size());
        team.job_rank(member as Rank).expect("it is a member")
    }

    fn tally(&mut self) -> &mut Tally {
        let life = &self.life;
        self.tally.get_or_insert_with(|| Box::new(Tally::new(life.team.size(), life.revival)))
    }

    fn is_idle(&self) -> bool {
        self.life.holds.load(SeqCst) == 0
    }

    /// If the thing is revived meanwhile, the version is out of date and the next drop is noted.
    fn report(&self, outcome: &mut Outcome) {
        let life = &self.life;
        life.is_noted.store(false, SeqCst);
        let version = life.uses.started();
        if self.is_idle() {
            let balance = life.balance.load(SeqCst);
            outcome.send(
                self.home(),
                Notice { version, balance, ..Notice::new(Verb::Report, life.id()) },
            );
            outcome.has_report = true;
        }
    }

    fn announce(&mut self, verdict: Verdict, outcome: &mut Outcome) {
        let id = self.life.id();
        let notice = match verdict {
            Verdict::Wait | Verdict::Unbalanced => return,
            Verdict::Ask { round } => Notice { round, ..Notice::new(Verb::Question, id) },
            Verdict::Reclaim => Notice::new(Verb::Reclaim, id),
        };
        for (member, Report { version, .. }) in self.tally().reports() {
            outcome.send(member, Notice { version, ..notice });
        }
    }
}

impl Outcome {
    fn send(&mut self, rank: Rank, notice: Notice) {
        self.notices.entry(rank).or_default().push(notice);
    }
}
