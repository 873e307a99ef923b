//! Knowing when a tree of tasks has ended, by the method of Dijkstra and Scholten.
//!
//! A rank is *engaged* in a scope while it runs a task of it, or has sent one that is not yet
//! acknowledged. It acknowledges the task that engaged it when that is over, and any other at once.
//! So the engaged ranks form a tree under the one that opened the scope, however long a chain of
//! tasks is, and the scope has ended when its root is no longer engaged.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Weak};

use gasline_core::extension::profile::{self, Kind};
use gasline_core::extension::{EventExtension, Locate, Pending, lock};
use rustc_hash::FxHashMap;

use crate::job::activity::{Activity, client, is_client};
use crate::job::team::{Common, Team};
use crate::messages::messenger::Request;
use crate::raw::Event;
use crate::{Error, Rank, Result};

thread_local! {
    static CURRENT: RefCell<Option<Arc<Engagement>>> = const { RefCell::new(None) };
}

/// The scopes in which a rank is engaged.
#[derive(Default)]
pub struct Scopes(Mutex<FxHashMap<u64, Weak<Engagement>>>);

/// Held by each task of a scope on this rank, and for each that this rank has sent.
pub struct Engagement {
    pub id: u64,
    common: &'static Common,
    parent: Parent,
}

enum Parent {
    /// This rank has opened the scope, inside these others.
    Opener { outer: [Option<Arc<Engagement>>; 2], _open: Option<Pending> },
    /// The rank that waits for an acknowledgement, and its ticket.
    Sender(Rank, u32),
}

impl Engagement {
    fn open(common: &'static Common, parent: Parent) -> Arc<Self> {
        let id = common.memory.new_id(common.messenger.runtime.rank());
        let root = Arc::new(Self { id, common, parent });
        lock(&common.scopes.0).insert(id, Arc::downgrade(&root));
        root
    }

    /// One whose tasks belong both to this and to `other`.
    pub fn and(self: Arc<Self>, other: Arc<Self>) -> Arc<Self> {
        if self.is_within(&other) {
            return self;
        }
        Self::open(self.common, Parent::Opener { outer: [Some(self), Some(other)], _open: None })
    }

    fn is_within(&self, other: &Self) -> bool {
        let outer = match &self.parent {
            Parent::Opener { outer, .. } => &outer[..],
            Parent::Sender(..) => &[],
        };
        self.id == other.id || outer.iter().flatten().any(|outer| outer.is_within(other))
    }

    /// For a request that brings a task of scope `id`.
    pub fn join(common: &'static Common, id: u64, request: &mut Request<'_>) -> Result<Arc<Self>> {
        let mut scopes = lock(&common.scopes.0);
        if let Some(engagement) = scopes.get(&id).and_then(Weak::upgrade) {
            drop(scopes);
            return request.reply(&[]).map(|()| engagement);
        }
        let parent = Parent::Sender(request.source(), request.ticket);
        let engagement = Arc::new(Self { id, common, parent });
        scopes.insert(id, Arc::downgrade(&engagement));
        Ok(engagement)
    }

    /// That of the scope or task that this thread is running. A handler is part of neither.
    #[inline]
    pub fn current() -> Option<Arc<Self>> {
        let current = CURRENT.try_with(|current| current.borrow().clone()).ok()??;
        Activity::current().handler().is_none().then_some(current)
    }

    /// Runs `body` with this as the current one.
    pub fn enter<R>(self: &Arc<Self>, body: impl FnOnce() -> R) -> R {
        struct Restore(Option<Arc<Engagement>>);

        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }

        let _outer = Restore(CURRENT.replace(Some(Arc::clone(self))));
        body()
    }

    /// The ticket for a task that goes to `rank`. This stays engaged until it is acknowledged.
    pub fn ticket(self: Arc<Self>, rank: Rank) -> u32 {
        let mut acknowledged = Event::new();
        let ticket = self.common.messenger.ticket(rank, acknowledged.hold(), None);
        acknowledged.keep(self);
        ticket
    }
}

impl Drop for Engagement {
    fn drop(&mut self) {
        let Common { scopes, messenger, executor, .. } = self.common;
        let mut scopes = lock(&scopes.0);
        // Another task may have engaged this rank anew.
        if scopes.get(&self.id).is_some_and(|entry| entry.strong_count() == 0) {
            scopes.remove(&self.id);
        }
        drop(scopes);
        if let Parent::Sender(rank, ticket) = self.parent
            && !(is_client() && messenger.answer(rank, ticket, &[]).is_ok())
        {
            executor.defer(async move { messenger.answer(rank, ticket, &[]) });
        }
    }
}

impl Team {
    /// Runs `body`, and returns when the [tasks](crate::Task) that it spawned or called have ended,
    /// and all that they did in turn, on whatever rank. No other rank takes part in this call.
    ///
    /// It covers what this thread starts, what the tasks' own threads start, and what any thread
    /// starts through the handle that a task is given. It does not wait for messages to handlers;
    /// [`quiesce`](crate::Team::quiesce) waits for everything.
    ///
    /// # Errors
    /// An error of `body` is returned at once, since the tasks may be waiting for what it left undone.
    #[track_caller]
    pub fn task_scope<R, E: From<Error>>(
        &self,
        body: impl FnOnce() -> std::result::Result<R, E>,
    ) -> std::result::Result<R, E> {
        client("task_scope")?;
        let common = self.shared;
        let mut ended = Event::new();
        let outer = [Engagement::current(), None];
        let root = Engagement::open(common, Parent::Opener { outer, _open: Some(ended.hold()) });
        common.executor.expect_wait();
        let result = root.enter(body)?;
        drop(root);
        let _call = profile::call("task_scope", Kind::Wait);
        common.executor.wait_for_tasks(&ended).here()?;
        Ok(result)
    }
}
