//! What one thread has done, where the sampler can read it.
//!
//! Each count has one writer, so adding to it takes no locked instruction.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use gasline_pshm::CachePadded;
use gasline_report::profile::Matrix;
use rustc_hash::FxHashMap;

use super::place::Named;
use super::{Key, Kind, Place};
use crate::Rank;
use crate::platform::Nanos;
use crate::sync::{leak, lock};
use crate::thread::at_thread_end;

/// A client that gives its own lines could give any number. Past this many, a thread's sites of
/// one name are counted together.
const MOST_SITES: usize = 10_000;

pub(super) static ALL: Mutex<Vec<&'static Ledger>> = Mutex::new(Vec::new());
/// Those whose threads have ended. The next threads add to them.
static SPARE: Mutex<Vec<&'static Ledger>> = Mutex::new(Vec::new());
static RANKS: OnceLock<Rank> = OnceLock::new();

thread_local! {
    static OWN: Cell<Option<&'static Ledger>> = const { Cell::new(None) };
}

#[derive(Default)]
pub(super) struct Count(AtomicU64);

impl Count {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// One thread's calls of one function from one place, or its runs of one handler.
pub struct Site {
    /// The name of the function or the handler.
    pub name: String,
    /// What it does.
    pub kind: Kind,
    /// Whether the library makes the call for itself. Its time counts, but it is not listed.
    pub(super) is_internal: bool,
    origin: Place,
    named: OnceLock<Named>,
    pub(super) calls: Count,
    pub(super) bytes: Count,
    /// The calls that moved no bytes, 1, 2, up to 4, and so on.
    pub(super) sizes: [Count; 40],
    /// The sampler's count of its time.
    pub(super) sampled: Count,
    /// The time of its first call, for a site that is too cheap for a sample to meet.
    pub(super) first: Count,
    made: Instant,
    /// The time for which it had nothing to do.
    pub(super) idle: Count,
}

impl Site {
    pub(super) fn named(&self) -> &Named {
        self.named.get_or_init(|| self.origin.look_up())
    }

    /// `file:line`, or else the name of a function. The first call may be slow.
    pub fn place(&self) -> &str {
        &self.named().place
    }

    #[inline]
    fn count(&self, calls: u64, bytes: u64, each: u64) {
        let size =
            if each == 0 { 0 } else { 1 + (u64::BITS - (each - 1).leading_zeros()) as usize };
        self.sizes[size.min(self.sizes.len() - 1)].add(calls);
        self.bytes.add(bytes);
    }
}

#[derive(Default)]
pub(super) struct Traffic {
    pub bytes: Count,
    pub operations: Count,
}

#[derive(Clone, Copy, Default)]
struct Level {
    /// None in the program's own code.
    site: Option<&'static Site>,
    /// Whether it is a call, of which the calls inside it are part.
    is_call: bool,
    /// Whether it was counted as it began, and its size is to be as it ends.
    is_counted: bool,
    /// How many of those the thread is in.
    inner_calls: u32,
    bytes: u64,
}

#[derive(Default)]
struct Private {
    by_key: FxHashMap<Key, &'static Site>,
    /// The last that was looked up, which a loop will want again.
    recent: Option<(Key, &'static Site)>,
    level: Level,
    outer: Vec<Level>,
    idle_until: Nanos,
}

#[derive(Default)]
pub(super) struct Ledger {
    current: AtomicPtr<Site>,
    /// The site of its last poll, and how many polls it has made.
    last_poll: AtomicPtr<Site>,
    pub polls: Count,
    /// Whether its thread is the program's. Between handlers, the library's own do not compute.
    pub is_programs: AtomicBool,
    pub sites: Mutex<Vec<&'static Site>>,
    /// For each column of the matrix.
    pub traffic: Box<[Traffic]>,
    group: Rank,
    private: RefCell<Private>,
}

// SAFETY: `private` is used only through `Ledger::own`, and a lock hands it to the next thread.
unsafe impl Sync for Ledger {}

impl Ledger {
    pub fn start(ranks: Rank) {
        RANKS.get_or_init(|| ranks);
        Self::own().is_programs.store(true, Relaxed);
    }

    #[inline]
    pub fn own() -> &'static Self {
        OWN.get().unwrap_or_else(Self::lease)
    }

    #[cold]
    fn lease() -> &'static Self {
        let spare = lock(&SPARE).pop();
        let ledger = spare.unwrap_or_else(|| {
            let ranks = RANKS.get().copied().unwrap_or(1);
            let group = Matrix::group_for(ranks);
            let traffic = (0..ranks.div_ceil(group)).map(|_| Traffic::default()).collect();
            let ledger = &**leak(CachePadded::new(Self { traffic, group, ..Self::default() }));
            lock(&ALL).push(ledger);
            ledger
        });
        at_thread_end(move || {
            OWN.set(None);
            ledger.is_programs.store(false, Relaxed);
            // A thread can end inside a call, by `pthread_exit`.
            let mut borrowed = ledger.private.borrow_mut();
            let private = &mut *borrowed;
            private.outer.clear();
            ledger.set_level(private, Level::default());
            drop(borrowed);
            lock(&SPARE).push(ledger);
        });
        OWN.set(Some(ledger));
        ledger
    }

    #[inline]
    pub fn current(&self) -> Option<&'static Site> {
        // SAFETY: sites are never freed.
        unsafe { self.current.load(Acquire).as_ref() }
    }

    pub fn last_poll(&self) -> Option<&'static Site> {
        // SAFETY: sites are never freed.
        unsafe { self.last_poll.load(Acquire).as_ref() }
    }

    #[inline]
    fn set_level(&self, private: &mut Private, level: Level) {
        private.level = level;
        let site = level.site.map_or(std::ptr::null(), std::ptr::from_ref);
        self.current.store(site.cast_mut(), Release);
    }

    #[inline]
    fn push(&self, private: &mut Private, level: Level) {
        private.outer.push(private.level);
        self.set_level(private, level);
    }

    #[inline]
    fn site(
        &self,
        private: &mut Private,
        key: Key,
        kind: Kind,
        name: impl FnOnce() -> String,
    ) -> &'static Site {
        if let Some((_, site)) = private.recent.filter(|(recent, _)| *recent == key) {
            return site;
        }
        let known = private.by_key.get(&key).copied();
        let site = known.unwrap_or_else(|| self.add_site(private, key, kind, name()));
        private.recent = Some((key, site));
        site
    }

    #[cold]
    fn add_site(
        &self,
        private: &mut Private,
        mut key: Key,
        kind: Kind,
        name: String,
    ) -> &'static Site {
        if private.by_key.len() >= MOST_SITES {
            key.place = Place::before(0);
        }
        private.by_key.entry(key).or_insert_with(|| {
            let site = leak(Site {
                name,
                kind,
                is_internal: key.place.is_internal(),
                origin: key.place,
                named: key.place.name_at_once().map(OnceLock::from).unwrap_or_default(),
                calls: Count::default(),
                bytes: Count::default(),
                sizes: std::array::from_fn(|_| Count::default()),
                sampled: Count::default(),
                first: Count::default(),
                made: Instant::now(),
                idle: Count::default(),
            });
            lock(&self.sites).push(site);
            site
        })
    }

    #[inline]
    pub fn enter_call(&self, key: Key, kind: Kind, calls: u64, name: impl FnOnce() -> String) {
        let private = &mut *self.private.borrow_mut();
        if private.level.is_call {
            private.level.inner_calls += 1;
            return;
        }
        let site = self.site(private, key, kind, name);
        if private.outer.is_empty() && !site.is_internal {
            self.is_programs.store(true, Relaxed);
        }
        site.calls.add(calls);
        if kind == Kind::Poll {
            self.last_poll.store(std::ptr::from_ref(site).cast_mut(), Release);
            self.polls.add(1);
        }
        self.push(
            private,
            Level { site: Some(site), is_call: true, is_counted: calls > 0, ..Level::default() },
        );
    }

    pub fn resume(&self, site: &'static Site) {
        self.push(
            &mut self.private.borrow_mut(),
            Level { site: Some(site), is_call: true, ..Level::default() },
        );
    }

    pub fn enter_batch(&self, key: Key, name: &'static str, calls: u64, bytes: u64) {
        let site = self.site(&mut self.private.borrow_mut(), key, Kind::Batched, || name.into());
        site.calls.add(calls);
        site.count(calls, bytes, bytes / calls.max(1));
        self.resume(site);
    }

    pub fn enter_program(&self) {
        self.push(&mut self.private.borrow_mut(), Level::default());
    }

    pub fn enter_run(
        &self,
        key: Key,
        kind: Kind,
        bytes: Option<usize>,
        name: impl FnOnce() -> String,
    ) -> &'static Site {
        let private = &mut *self.private.borrow_mut();
        let site = self.site(private, key, kind, name);
        if let Some(bytes) = bytes {
            site.calls.add(1);
            site.count(1, bytes as u64, bytes as u64);
        }
        self.push(private, Level { site: Some(site), ..Level::default() });
        site
    }

    #[inline]
    pub fn leave(&self) {
        let private = &mut *self.private.borrow_mut();
        let Level { site, is_counted, inner_calls, bytes, .. } = private.level;
        if inner_calls > 0 {
            private.level.inner_calls -= 1;
            return;
        }
        if let Some(site) = site.filter(|_| is_counted) {
            site.count(1, bytes, bytes);
            if site.first.get() == 0 {
                site.first.add(site.made.elapsed().as_nanos().max(1) as u64);
            }
        }
        let outer = private.outer.pop().unwrap_or_default();
        self.set_level(private, outer);
    }

    #[inline]
    pub fn note_bytes(&self, bytes: usize) {
        let level = &mut self.private.borrow_mut().level;
        level.bytes = level.bytes.saturating_add(bytes as u64);
    }

    #[inline]
    pub fn note_traffic(&self, peer: Rank, bytes: usize) {
        let column = if self.group == 1 { peer } else { peer / self.group };
        // A rank that does not exist is for the call to refuse.
        if let Some(traffic) = self.traffic.get(column as usize) {
            traffic.bytes.add(bytes as u64);
            traffic.operations.add(1);
        }
    }

    #[inline]
    pub fn note_transfer(&self, peer: Rank, bytes: usize) {
        self.note_bytes(bytes);
        self.note_traffic(peer, bytes);
    }

    pub fn note_idle(&self, since: Nanos, now: Nanos) {
        let private = &mut *self.private.borrow_mut();
        let since = since.max(std::mem::replace(&mut private.idle_until, now));
        private.level.site.inspect(|site| site.idle.add(now.saturating_sub(since)));
    }
}
