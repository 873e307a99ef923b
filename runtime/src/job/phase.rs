//! Running the program's code between two collectives, as `with_local` does.
//!
//! If that code fails on one rank, the others may be waiting for it in a halo exchange or in a
//! collective that it has skipped. So the rank must say why before it waits for them. A panic ends
//! the job at once. An `Err` can be printed only by the caller, who knows its type; so it is
//! returned at once, and the closing collective is *owed*. Usually the caller passes the error on,
//! and `run` ends the job with it. If it carries on instead, the rank pays before it next needs the others.

use std::any::type_name;
use std::cell::Cell;
use std::collections::VecDeque;
use std::mem::discriminant;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use gasline_core::extension::{Extension, Label, Turn, lock, panic_text, spawn_own};

use crate::Result;
use crate::collectives::agreement::digest;
use crate::job::activity::{IS_WORKER, is_client};
use crate::job::team::{Common, Team};

/// A rank that has not paid by then is taken to have handled its error, and another thread pays for
/// it. It may be waiting for the others in a way that the library cannot see.
const GRACE: Duration = Duration::from_secs(5);

struct Debt {
    pay: Box<dyn FnOnce() -> Result<()> + Send>,
    due: Instant,
}

static DEBTS: Mutex<VecDeque<Debt>> = Mutex::new(VecDeque::new());
/// With the one that is being paid.
static UNPAID: AtomicUsize = AtomicUsize::new(0);
static IS_ANY_PAYING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_PAYING: Cell<bool> = const { Cell::new(false) };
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
        let result =
            turn.aside(|| catch_unwind(AssertUnwindSafe(kernel)))?.unwrap_or_else(|panic| {
                self.runtime.fatal(&format!("{call} at {place} panicked: {}", panic_text(&*panic)))
            });
        // A debt may be from a phase inside this one, whose error is somewhere in the result.
        if !is_err(&result) && UNPAID.load(Acquire) == 0 {
            return close(self).map(|()| result);
        }
        drop(turn);
        let team = self.clone();
        let pay = Box::new(move || {
            let _turn = team.turn_at(call, place)?;
            close(&team)
        });
        let mut debts = lock(&DEBTS);
        UNPAID.fetch_add(1, SeqCst);
        debts.push_back(Debt { pay, due: Instant::now() + GRACE });
        drop(debts);
        self.shared.keeper.wake();
        Ok(result)
    }
}

/// Whether `value` is an `Err`. A kernel may return any type, and no bound can tell a `Result` from
/// the rest, so this goes by the type's name. A wrong answer would only move the closing collective.
fn is_err<R>(value: &R) -> bool {
    let generic = |name: &'static str| name.split_once('<').map(|(path, _)| path);
    generic(type_name::<R>()) == generic(type_name::<Result<()>>())
        && digest(discriminant(value)) == digest(discriminant(&Err::<(), ()>(())))
}

/// Makes the collectives that this rank owes. It costs one load if there are none.
#[inline]
pub fn pay_debts() -> Result<()> {
    #[cold]
    fn pay() -> Result<()> {
        if IS_PAYING.get() {
            return Ok(());
        }
        Common::get().messenger.runtime.wait_until(|| !IS_ANY_PAYING.swap(true, SeqCst))?;
        IS_PAYING.set(true);
        let paid = std::iter::from_fn(|| lock(&DEBTS).pop_front()).try_for_each(|debt| {
            let paid = (debt.pay)();
            UNPAID.fetch_sub(1, SeqCst);
            paid
        });
        IS_PAYING.set(false);
        IS_ANY_PAYING.store(false, SeqCst);
        paid
    }
    if UNPAID.load(Acquire) == 0 { Ok(()) } else { pay() }
}

/// The same, unless the caller is a task or a handler. One of those would only race with the thread
/// that is about to print the error.
#[inline]
pub fn pay_own_debts() -> Result<()> {
    if UNPAID.load(Acquire) == 0 || IS_WORKER.get() || !is_client() { Ok(()) } else { pay_debts() }
}

/// For the keeper: has what is overdue paid. Returns whether anything is owed.
pub fn tick() -> bool {
    let Some(due) = lock(&DEBTS).front().map(|debt| debt.due) else { return false };
    if due < Instant::now() && !IS_ANY_PAYING.load(Relaxed) {
        let runtime = Common::get().messenger.runtime;
        let pay = |_| pay_debts().unwrap_or_else(|error| runtime.fatal(&error.to_string()));
        // A collective may take any time, and the keeper has other work.
        let _ = spawn_own("gasline-phase", runtime.spare_cpus(), pay);
    }
    true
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
