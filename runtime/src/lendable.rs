//! State that messages change, and that the program may borrow meanwhile.
//!
//! The program's code may communicate while it has the state, and so run handlers on its own thread.
//! They cannot wait for it. Their changes are kept instead, and made when the state comes back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use gasline_core::extension::{Thread, lock, panic_text};

use crate::Result;
use crate::job::team::Common;

type Change<S> = Box<dyn FnOnce(&mut S) -> Result<()> + Send>;

pub struct Lendable<S>(Mutex<Inner<S>>);

struct Inner<S> {
    /// None while it is lent.
    state: Option<S>,
    kept: Vec<Change<S>>,
}

/// Gives the state back when it is dropped.
pub struct Loan<'a, S> {
    lender: &'a Lendable<S>,
    state: Option<S>,
}

impl<S> Lendable<S> {
    pub fn new(state: S) -> Self {
        Self(Mutex::new(Inner { state: Some(state), kept: Vec::new() }))
    }

    /// Has `change` apply a batch to the state, now or when it is back.
    #[inline]
    pub fn change(
        &self,
        batch: &[u8],
        change: impl FnOnce(&mut S, &[u8]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let inner = &mut *lock(&self.0);
        if let Some(state) = &mut inner.state {
            return change(state, batch);
        }
        let batch = batch.to_vec();
        inner.kept.push(Box::new(move |state| change(state, &batch)));
        Ok(())
    }

    /// Runs `body` on the state, unless it is lent.
    pub fn if_present<R>(&self, body: impl FnOnce(&mut S) -> R) -> Option<R> {
        lock(&self.0).state.as_mut().map(body)
    }

    /// Takes the state away until it is [restored](Self::restore), unless it is lent already.
    pub fn take(&self) -> Option<S> {
        lock(&self.0).state.take()
    }

    pub fn restore(&self, state: S) {
        let Inner { state: place, kept } = &mut *lock(&self.0);
        let state = place.insert(state);
        if !kept.is_empty() {
            as_late_handler(|| std::mem::take(kept).into_iter().try_for_each(|it| it(state)));
        }
    }

    /// The same for a while. The caller sees to it that there is one loan at a time.
    pub fn lend(&self) -> Loan<'_, S> {
        Loan { lender: self, state: self.take() }
    }
}

impl<S> Loan<'_, S> {
    pub fn state(&mut self) -> &mut S {
        self.state.as_mut().expect("there is one loan at a time")
    }
}

impl<S> Drop for Loan<'_, S> {
    fn drop(&mut self) {
        self.state.take().into_iter().for_each(|state| self.lender.restore(state));
    }
}

impl<S> std::fmt::Debug for Lendable<S> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Lendable").finish_non_exhaustive()
    }
}

/// Handles messages that were kept, under the rules for a handler: no other runs on this thread
/// meanwhile, and a failure ends the job.
pub fn as_late_handler(body: impl FnOnce() -> Result<()>) {
    let cause = match Thread::current().as_handler(|| catch_unwind(AssertUnwindSafe(body))) {
        Ok(Ok(())) => return,
        Ok(Err(error)) => format!("cannot handle a message: {error}"),
        Err(panic) => format!("the handler of a message panicked: {}", panic_text(&*panic)),
    };
    Common::get().messenger.runtime.fatal(&cause)
}
