//! The entries of a map that one rank holds, and the batches that read and change them.
//!
//! A visit gives the program `&mut` to entries, and the program may communicate meanwhile: it may
//! look keys up on a rank that is visiting too. So a look-up must never wait for a visit. The
//! entries are therefore kept in shards, and a visit borrows one at a time. It leaves an image of
//! that shard behind, from which a stand-in is made if a look-up comes. Changes to the shard are kept
//! until it is back.

use std::cell::Cell;
use std::hash::{BuildHasher, Hash};
use std::slice::from_mut;
use std::sync::Mutex;

use gasline_core::extension::lock;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::job::activity::is_client;
use crate::job::team::Common;
use crate::lendable::as_late_handler;
use crate::messages::message::{Message, append, take, take_bytes, with_scratch};
use crate::messages::messenger::{Request, stray};
use crate::{Error, Rank, Result};

/// Each item of a batch is one of these, a key, and for the first four a value.
pub const INSERT: u8 = 0;
pub const UPDATE: u8 = 1;
pub const FETCH_UPDATE: u8 = 2;
/// Fails unless the key has this value.
const EXPECT: u8 = 3;
pub const REMOVE: u8 = 4;
pub const GET: u8 = 5;

/// With more, an image is smaller and an empty map larger.
const SHARDS: usize = 64;

thread_local! {
    /// How many visits and rounds, of any map, this thread is inside.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    /// How many shards, of any map, it has borrowed.
    static LOANS: Cell<u32> = const { Cell::new(0) };
}

/// Runs `body` as part of a visit or a round.
pub fn holding_back<R>(body: impl FnOnce() -> R) -> R {
    struct Leave;

    impl Drop for Leave {
        fn drop(&mut self) {
            DEPTH.set(DEPTH.get() - 1);
        }
    }

    DEPTH.set(DEPTH.get() + 1);
    let _leave = Leave;
    body()
}

/// Whether this thread is holding changes to some map back, and so must wait for none.
pub fn is_holding_back() -> bool {
    DEPTH.get() > 0
}

/// A key's hash, mixed again. Its high half chooses the owner and its low half the shard, and
/// neither tells anything about the bits that a shard's own table uses.
#[inline]
pub fn spread(key: &(impl Hash + ?Sized)) -> u64 {
    let hash = FxBuildHasher.hash_one(key);
    (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub type Entries<K, V> = FxHashMap<K, V>;

enum Shard<K, V> {
    Here(Entries<K, V>),
    Lent(Box<Lent<K, V>>),
}

struct Lent<K, V> {
    /// Its entries as they were, as a batch of inserts.
    image: Result<Vec<u8>>,
    changes: Vec<u8>,
    /// The image with so many bytes of the changes.
    stand_in: Option<(Shard<K, V>, usize)>,
}

/// Applies a batch to shards, and adds what it finds to a reply.
type Apply<K, V> = dyn Fn(&mut [Shard<K, V>], &[u8], &mut Vec<u8>) -> Result<()> + Send + Sync;

/// The same for a batch of changes, which finds nothing.
type Replay<'a, K, V> = &'a dyn Fn(&mut [Shard<K, V>], &[u8]) -> Result<()>;

pub struct Table<K, V> {
    state: Mutex<State<K, V>>,
    apply: Box<Apply<K, V>>,
    write_image: fn(&Entries<K, V>) -> Result<Vec<u8>>,
    write_insert: fn(&K, &V, &mut Vec<u8>) -> Result<()>,
}

struct State<K, V> {
    shards: Box<[Shard<K, V>]>,
    /// How many of them are lent.
    loans: usize,
    /// While it is not 0, every change is held.
    freezes: usize,
    held: Vec<u8>,
    /// Fetching updates must be atomic, which they could not be on a stand-in. So they wait.
    fetches: Vec<Fetch>,
}

struct Fetch {
    source: Rank,
    ticket: u32,
    batch: Vec<u8>,
}

#[inline]
fn write_insert<K: Message<X>, V: Message<Y>, X, Y>(
    key: &K,
    value: &V,
    batch: &mut Vec<u8>,
) -> Result<()> {
    batch.push(INSERT);
    append(key, batch)?;
    append(value, batch)
}

/// Adds whether there is a value, and then the value.
#[inline]
fn write_found<V: Message<Y>, Y>(value: Option<&V>, found: &mut Vec<u8>) -> Result<()> {
    append(&value.is_some(), found)?;
    value.map_or(Ok(()), |value| append(value, found))
}

#[inline]
pub fn read_found<V: Message<Y>, Y>(found: &mut &[u8]) -> Result<Option<V>> {
    take::<bool, _>(found)?.then(|| take(found)).transpose()
}

#[cold]
fn expect<V: Message<Y>, Y>(value: Option<&V>, expected: &[u8]) -> Result<()> {
    if value.map_or(Ok(false), |value| value.encode(|bytes| Ok(bytes == expected)))? {
        return Ok(());
    }
    Err(Error::invalid(
        "a for_each_local inside another has changed an entry that was also changed meanwhile, and one \
         change would be lost; make the inner one's changes with `update`",
    ))
}

fn apply<K: Message<X> + Hash + Eq, V: Message<Y>, X, Y>(
    shards: &mut [Shard<K, V>],
    mut batch: &[u8],
    found: &mut Vec<u8>,
    merge: &impl Fn(&mut V, V),
) -> Result<()> {
    while let item @ [verb, rest @ ..] = batch {
        batch = rest;
        let key: K = take(&mut batch)?;
        let shard = ((spread(&key) as u32 as usize) * shards.len()) >> 32;
        let entries = match &mut shards[shard] {
            Shard::Here(entries) => entries,
            Shard::Lent(lent) if *verb == GET => {
                lent.stand_in(&|shard, batch| apply(shard, batch, &mut Vec::new(), merge))?
            }
            Shard::Lent(lent) => {
                if *verb != REMOVE {
                    take_bytes::<V, Y>(&mut batch)?;
                }
                lent.changes.extend_from_slice(&item[..item.len() - batch.len()]);
                continue;
            }
        };
        match *verb {
            INSERT => drop(entries.insert(key, take(&mut batch)?)),
            UPDATE | FETCH_UPDATE => {
                let value = take(&mut batch)?;
                let entry = entries.get_mut(&key);
                if *verb == FETCH_UPDATE {
                    write_found(entry.as_deref(), found)?;
                }
                match entry {
                    Some(entry) => merge(entry, value),
                    None => drop(entries.insert(key, value)),
                }
            }
            EXPECT => expect(entries.get(&key), take_bytes::<V, Y>(&mut batch)?)?,
            REMOVE => drop(entries.remove(&key)),
            GET => write_found(entries.get(&key), found)?,
            _ => return Err(stray()),
        }
    }
    Ok(())
}

impl<K, V> Lent<K, V> {
    /// The shard's entries as they were when it was lent, with the changes since.
    #[cold]
    fn stand_in(&mut self, replay: Replay<'_, K, V>) -> Result<&mut Entries<K, V>> {
        if self.stand_in.is_none() {
            let mut shard = Shard::Here(Entries::default());
            replay(from_mut(&mut shard), self.image.as_ref().map_err(Error::clone)?)?;
            self.stand_in = Some((shard, 0));
        }
        let (shard, replayed) = self.stand_in.as_mut().expect("it has been made");
        replay(from_mut(shard), &self.changes[*replayed..])?;
        *replayed = self.changes.len();
        Ok(shard.entries().expect("a stand-in is not lent"))
    }
}

impl<K, V> Shard<K, V> {
    fn entries(&mut self) -> Option<&mut Entries<K, V>> {
        match self {
            Self::Here(entries) => Some(entries),
            Self::Lent(_) => None,
        }
    }
}

/// Gives a shard back when it is dropped.
struct Loan<'a, K, V> {
    table: &'a Table<K, V>,
    index: usize,
    entries: Entries<K, V>,
}

impl<K, V> Drop for Loan<'_, K, V> {
    fn drop(&mut self) {
        LOANS.set(LOANS.get() - 1);
        let state = &mut *lock(&self.table.state);
        let here = Shard::Here(std::mem::take(&mut self.entries));
        if let Shard::Lent(lent) = std::mem::replace(&mut state.shards[self.index], here) {
            state.loans -= 1;
            self.table.catch_up(state, &lent.changes);
        }
    }
}

impl<K, V> Table<K, V> {
    pub fn new<X, Y>(merge: impl Fn(&mut V, V) + Send + Sync + 'static) -> Self
    where
        K: Message<X> + Hash + Eq,
        V: Message<Y>,
    {
        let shards = (0..SHARDS).map(|_| Shard::Here(Entries::default())).collect();
        let state = State { shards, loans: 0, freezes: 0, held: Vec::new(), fetches: Vec::new() };
        Self {
            state: Mutex::new(state),
            apply: Box::new(move |shards, batch, found| apply(shards, batch, found, &merge)),
            write_image: |entries| {
                let mut image = Vec::with_capacity(entries.len() * (1 + K::SIZE + V::SIZE));
                entries.iter().try_for_each(|(key, value)| write_insert(key, value, &mut image))?;
                Ok(image)
            },
            write_insert: write_insert::<K, V, X, Y>,
        }
    }

    /// The items of a batch are all look-ups, or all fetching updates, or all other changes.
    pub fn serve(&self, request: &mut Request<'_>, batch: &[u8]) -> Result<()> {
        with_scratch(|found| {
            let mut state = lock(&self.state);
            match batch.first() {
                Some(&FETCH_UPDATE) if state.loans + state.freezes > 0 => {
                    let source = request.source();
                    state.fetches.push(Fetch {
                        source,
                        ticket: request.ticket,
                        batch: batch.to_vec(),
                    });
                    return Ok(());
                }
                Some(&(INSERT | UPDATE | REMOVE)) if state.freezes > 0 => {
                    state.held.extend_from_slice(batch);
                }
                _ => (self.apply)(&mut state.shards, batch, found)?,
            }
            drop(state);
            request.reply(found)
        })
    }

    fn replay(&self, shards: &mut [Shard<K, V>], changes: &[u8]) -> Result<()> {
        (self.apply)(shards, changes, &mut Vec::new())
    }

    /// Makes `changes`, and the fetching updates that need wait no longer.
    fn catch_up(&self, state: &mut State<K, V>, changes: &[u8]) {
        let may_fetch = state.loans + state.freezes == 0;
        let fetches = if may_fetch { std::mem::take(&mut state.fetches) } else { Vec::new() };
        as_late_handler(|| {
            self.replay(&mut state.shards, changes)?;
            for Fetch { source, ticket, batch } in fetches {
                let mut found = Vec::new();
                (self.apply)(&mut state.shards, &batch, &mut found)?;
                let Common { executor, messenger, .. } = Common::get();
                executor.defer(async move { messenger.answer(source, ticket, &found) });
            }
            Ok(())
        });
    }

    /// Holds every change that comes, until [`thaw`](Self::thaw).
    pub fn freeze(&self) {
        lock(&self.state).freezes += 1;
    }

    pub fn thaw(&self) {
        let state = &mut *lock(&self.state);
        state.freezes -= 1;
        let held = if state.freezes == 0 { std::mem::take(&mut state.held) } else { Vec::new() };
        self.catch_up(state, &held);
    }

    /// Gives `visit` every entry, with no lock held.
    pub fn visit(&self, mut visit: impl FnMut(&K, &mut V)) {
        for index in 0..SHARDS {
            let mut loan = self.lend(index);
            // Another thread's visit is waited for, by a thread that it cannot be waiting for in turn.
            if loan.is_none() && LOANS.get() == 0 && is_client() {
                let _ = Common::get().messenger.runtime.wait_until(|| {
                    loan = self.lend(index);
                    loan.is_some()
                });
            }
            match &mut loan {
                Some(loan) => loan.entries.iter_mut().for_each(|(key, value)| visit(key, value)),
                None => self.visit_copy(index, &mut visit),
            }
        }
    }

    /// None if it is lent already.
    fn lend(&self, index: usize) -> Option<Loan<'_, K, V>> {
        let state = &mut *lock(&self.state);
        let entries = state.shards[index].entries()?;
        let image = (self.write_image)(entries);
        let entries = std::mem::take(entries);
        let lent = Lent { image, changes: Vec::new(), stand_in: None };
        state.shards[index] = Shard::Lent(Box::new(lent));
        state.loans += 1;
        LOANS.set(LOANS.get() + 1);
        Some(Loan { table: self, index, entries })
    }

    /// Runs `read` on a shard's entries, or on their stand-in.
    fn read<R>(&self, index: usize, read: impl FnOnce(&Entries<K, V>) -> R) -> Result<R> {
        Ok(read(match &mut lock(&self.state).shards[index] {
            Shard::Here(entries) => entries,
            Shard::Lent(lent) => lent.stand_in(&|shard, changes| self.replay(shard, changes))?,
        }))
    }

    /// Visits a copy of a shard that is lent. The values that `visit` changes become inserts, each
    /// on the condition that the entry is still as it was copied.
    #[cold]
    fn visit_copy(&self, index: usize, visit: &mut dyn FnMut(&K, &mut V)) {
        let mut copy = Shard::Here(Entries::default());
        as_late_handler(|| self.replay(from_mut(&mut copy), &self.read(index, self.write_image)??));
        let insert = |key: &K, value: &V| {
            let mut insert = Vec::new();
            (self.write_insert)(key, value, &mut insert).map(|()| insert)
        };
        for (key, value) in copy.entries().into_iter().flatten() {
            let before = insert(key, value);
            visit(key, value);
            let after = insert(key, value);
            if after != before {
                as_late_handler(|| {
                    let change = [&[EXPECT][..], &before?[1..], &after?].concat();
                    self.replay(&mut lock(&self.state).shards, &change)
                });
            }
        }
    }

    pub fn len(&self) -> Result<usize> {
        (0..SHARDS).map(|index| self.read(index, Entries::len)).sum()
    }

    /// Whether a visit or a round is under way.
    pub fn is_busy(&self) -> bool {
        let state = lock(&self.state);
        state.loans + state.freezes > 0
    }

    /// Takes all the entries, once every visit has given its shard back.
    pub fn drain(&self) -> Result<Vec<Entries<K, V>>> {
        let mut all = Vec::new();
        Common::get().messenger.runtime.wait_until(|| {
            let mut state = lock(&self.state);
            if state.loans == 0 {
                all.extend(state.shards.iter_mut().filter_map(Shard::entries).map(std::mem::take));
            }
            state.loans == 0
        })?;
        Ok(all)
    }
}
