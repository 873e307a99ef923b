//! Running the program's code between two collectives, as `with_local` does.
//!
//! If that code fails on one rank, the others may be waiting for it in a halo exchange or in a
//! collective that it has skipped. So the rank must say why before it waits for them. A panic ends
//! the job at once. An `Err` can be printed only by the caller, who knows its type; so it is
//! returned at once, and the closing collective is *owed*. Usually the caller passes the error on,
//! and `run` ends the job with it. If it carries on instead, the rank pays before it next needs the others.

use std::any::type_name;
use std::mem::discriminant;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use gasline_core::extension::profile;
use gasline_core::extension::{Extension, Label, Turn, lock, panic_text, spawn_own};

use crate::Result;
use crate::collectives::agreement::digest;
use crate::job::activity::{IS_WORKER, client, is_client};
use crate::job::team::{Common, Team};

/// A rank that has not paid by then is taken to have handled its error, and another thread pays for
/// it. It may be waiting for the others in a way that the library cannot see.
const GRACE: Duration = Duration::from_secs(5);

type Close = Box<dyn FnOnce() -> Result<()> + Send>;

/// It comes before the later collectives of its team and of its thread, and holds up no others.
struct Debt {
    team: Team,
    debtor: ThreadId,
    due: Instant,
    state: State,
}

enum State {
    Owed(Close),
    BeingPaid(ThreadId),
}

/// Oldest first.
static DEBTS: Mutex<Vec<Debt>> = Mutex::new(Vec::new());
/// Changed under that lock.
static IS_ANY_OWED: AtomicBool = AtomicBool::new(false);

impl Debt {
    fn is_own(&self) -> bool {
        self.debtor == thread::current().id()
    }

    /// Whether it must be paid before this thread makes a collective of `team`.
    fn precedes(&self, team: &Team) -> bool {
        std::ptr::eq(self.team.raw(), team.raw()) || self.is_own()
    }

    fn is_being_paid_here(&self) -> bool {
        matches!(self.state, State::BeingPaid(payer) if payer == thread::current().id())
    }
}

impl Team {
    /// Runs `kernel`, and then `close`, which is collective. The caller has opened the phase in `turn`.
    #[track_caller]
    pub(crate) fn phase<R>(
        &self,
        turn: Turn<'_>,
        kernel: impl FnOnce() -> R,
        close: impl FnOnce(&Team) -> Result<()> + Send + 'static,
    ) -> Result<R> {
        let Label { call, place, .. } = turn.label();
        let resume = turn.suspend();
        let kernel = || {
            let _own_code = profile::aside();
            kernel()
        };
        let result = catch_unwind(AssertUnwindSafe(kernel)).unwrap_or_else(|panic| {
            self.runtime.fatal(&format!("{call} at {place} panicked: {}", panic_text(&*panic)))
        });
        // A debt would be from a phase inside this one, whose error is somewhere in the result.
        let has_debt =
            IS_ANY_OWED.load(Acquire) && lock(&DEBTS).iter().any(|debt| debt.precedes(self));
        if !is_err(&result) && !has_debt {
            resume()?;
            return close(self).map(|()| result);
        }
        drop(turn);
        let team = self.clone();
        let close = Box::new(move || {
            let _turn = team.turn_at(call, place)?;
            close(&team)
        });
        let mut debts = lock(&DEBTS);
        debts.push(Debt {
            team: self.clone(),
            debtor: thread::current().id(),
            due: Instant::now() + GRACE,
            state: State::Owed(close),
        });
        IS_ANY_OWED.store(true, Release);
        drop(debts);
        self.shared.keeper.wake();
        Ok(result)
    }

    /// Makes the collectives that this rank owes to the team, and those that this thread owes to any.
    #[inline]
    pub(crate) fn pay_debts(&self) -> Result<()> {
        pay(|debt| debt.precedes(self))
    }
}

/// Whether `value` is an `Err`. A kernel may return any type, and no bound can tell a `Result` from
/// the rest, so this goes by the type's name. A wrong answer would only move the closing collective.
fn is_err<R>(value: &R) -> bool {
    let generic = |name: &'static str| name.split_once('<').map(|(path, _)| path);
    generic(type_name::<R>()) == generic(type_name::<Result<()>>())
        && digest(discriminant(value)) == digest(discriminant(&Err::<(), ()>(())))
}

/// Makes the collectives that this thread owes, unless it is in a task or a handler. One of those
/// would only race with the code that is about to print the error.
#[inline]
pub fn pay_own_debts() -> Result<()> {
    pay(|debt| debt.is_own() && !IS_WORKER.get() && is_client())
}

/// Makes every collective that this rank owes.
pub fn pay_all_debts() -> Result<()> {
    pay(|_| true)
}

/// Returns when the debts that are `wanted` have been paid. It costs one load if there are none.
#[inline]
fn pay(wanted: impl Fn(&Debt) -> bool) -> Result<()> {
    #[cold]
    fn pay_in_order(wanted: &dyn Fn(&Debt) -> bool) -> Result<()> {
        let runtime = Common::get().messenger.runtime;
        let is_paid_elsewhere = |debt: &Debt| matches!(debt.state, State::BeingPaid(_));
        loop {
            let mut debts = lock(&DEBTS);
            // A payment takes a turn, and so comes here again for the debts before it.
            let first = debts.iter_mut().find(|debt| wanted(debt));
            let Some(debt) = first.filter(|debt| !debt.is_being_paid_here()) else { return Ok(()) };
            client("wait")?;
            if is_paid_elsewhere(debt) {
                drop(debts);
                let is_held_up =
                    || lock(&DEBTS).iter().find(|it| wanted(it)).is_some_and(is_paid_elsewhere);
                runtime.wait_until(|| !is_held_up())?;
                continue;
            }
            let state =
                std::mem::replace(&mut debt.state, State::BeingPaid(thread::current().id()));
            drop(debts);
            let State::Owed(close) = state else { unreachable!("nobody was paying it") };
            let paid = close();
            let mut debts = lock(&DEBTS);
            // Any other that this thread is paying is later, and is waiting for this one.
            let place = debts.iter().position(Debt::is_being_paid_here);
            debts.remove(place.expect("only its payer removes a debt"));
            IS_ANY_OWED.store(!debts.is_empty(), Release);
            paid?;
        }
    }
    if IS_ANY_OWED.load(Acquire) { pay_in_order(&wanted) } else { Ok(()) }
}

/// For the keeper: has what is overdue paid. Returns whether anything is owed.
pub fn tick() -> bool {
    let mut debts = lock(&DEBTS);
    let now = Instant::now();
    for debt in debts.iter_mut().filter(|it| it.due < now && matches!(it.state, State::Owed(_))) {
        debt.due = now + GRACE;
        let team = debt.team.clone();
        let runtime = team.runtime;
        let pay =
            move |_| team.pay_debts().unwrap_or_else(|error| runtime.fatal(&error.to_string()));
        // A collective may take any time, and the keeper has other work.
        let _ = spawn_own("gasline-phase", runtime.spare_cpus(), pay);
    }
    !debts.is_empty()
}

#[test]
fn an_err_of_any_type_is_known_and_nothing_else_is() {
    assert!(is_err(&Err::<(), String>("no".into())) && is_err(&Err::<Vec<u8>, ()>(())));
    assert!(is_err(&crate::MainResult::<f64>::Err("no".into())));
    assert!(!is_err(&Ok::<u8, u8>(1)) && !is_err(&crate::MainResult::Ok(())));
    assert!(
        !is_err(&Some(1)) && !is_err(&1u8) && !is_err(&true) && !is_err(&vec![Err::<(), ()>(())])
    );
}
