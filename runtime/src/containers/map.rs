//! A distributed hash map.

use std::any::type_name_of_val;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, Mutex};

use gasline_core::extension::{Locate, lock};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::containers::aggregate::without_communication;
use crate::job::team::Team;
use crate::messages::message::{Message, append, take, with_scratch};
use crate::messages::messenger::{RESULTS, Request, stray};
use crate::messages::outbox::Writer;
use crate::messages::route::{Codec, Route};
use crate::{Rank, Result};

const INSERT: u8 = 0;
const UPDATE: u8 = 1;
const REMOVE: u8 = 2;

/// A hash map whose entries are spread over the members of a team by their keys.
///
/// Changes are held back and sent in batches. Those made through one handle take effect in order,
/// and before that handle's later look-ups. Every rank sees them after a
/// [`quiesce`](Self::quiesce).
///
/// A clone is another handle with batches of its own: give one to each thread or task.
///
/// ```
/// gasline::run(|world| {
///     let mut counts = world.hash_map(|count: &mut u32, more| *count += more)?;
///     for word in "to be or not to be".split(' ') {
///         counts.update(&word.to_string(), &1)?;
///     }
///     assert_eq!(counts.len()?, 4);
///     let found = counts.get_many(&["be".into(), "question".into()])?;
///     assert_eq!(found, [Some(2 * world.size()), None]);
///     counts.for_each_local(|word, count| println!("{word}: {count}"));
///     Ok(())
/// });
/// ```
pub struct DistMap<K, V> {
    writer: Writer,
    table: Arc<Table<K, V>>,
}

struct Table<K, V> {
    entries: Mutex<FxHashMap<K, V>>,
    key: Codec<K>,
    value: Codec<V>,
}

impl Team {
    /// Collective: makes an empty map. Keys and values are [messages](Message), and a key has the
    /// same hash on every rank. `merge` is how an [`update`](DistMap::update) changes a value that
    /// is there; it runs as a [`Handler`](crate::Handler) does.
    #[track_caller]
    pub fn hash_map<K, V, X, Y>(
        &self,
        merge: impl Fn(&mut V, V) + Send + Sync + 'static,
    ) -> Result<DistMap<K, V>>
    where
        K: Message<X> + Hash + Eq + Send,
        V: Message<Y> + Send,
    {
        let entries = Mutex::default();
        let name = type_name_of_val(&merge);
        let table = Arc::new(Table { entries, key: Codec::<K>::new(), value: Codec::<V>::new() });
        let own = Arc::clone(&table);
        let receiver = move |request: &mut Request<'_>, batch: &[u8]| {
            with_scratch(|found| {
                match request.has(RESULTS) {
                    true => look_up(&lock(&own.entries), batch, found)?,
                    false => change(&mut lock(&own.entries), batch, &merge)?,
                }
                request.reply(found)
            })
        };
        let index = self.shared.messenger.add_temporary(receiver);
        let route = Route::agree::<(K, V)>(self, name, 0, index)?;
        Ok(DistMap { writer: Writer::new(&route, true), table })
    }
}

/// For each key of a batch, adds whether it is there, and then its value if it is.
fn look_up<K: Message<X> + Hash + Eq, V: Message<Y>, X, Y>(
    entries: &FxHashMap<K, V>,
    mut keys: &[u8],
    found: &mut Vec<u8>,
) -> Result<()> {
    while !keys.is_empty() {
        let value = entries.get(&take::<K, X>(&mut keys)?);
        append(&value.is_some(), found)?;
        value.into_iter().try_for_each(|value| append(value, found))?;
    }
    Ok(())
}

fn change<K: Message<X> + Hash + Eq, V: Message<Y>, X, Y>(
    entries: &mut FxHashMap<K, V>,
    mut batch: &[u8],
    merge: impl Fn(&mut V, V),
) -> Result<()> {
    while let Some(&verb) = batch.split_off_first() {
        let key = take(&mut batch)?;
        match verb {
            INSERT => drop(entries.insert(key, take(&mut batch)?)),
            UPDATE => match (entries.entry(key), take(&mut batch)?) {
                (Entry::Occupied(entry), value) => merge(entry.into_mut(), value),
                (Entry::Vacant(entry), value) => drop(entry.insert(value)),
            },
            REMOVE => drop(entries.remove(&key)),
            _ => return Err(stray()),
        }
    }
    Ok(())
}

impl<K: Hash, V> DistMap<K, V> {
    /// The member that holds the entry for `key`.
    #[inline]
    pub fn owner(&self, key: &K) -> Rank {
        // Mixed again, or a member's keys would share bits of the hash that its own table uses.
        let hash = FxBuildHasher.hash_one(key);
        let hash = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        ((hash * u64::from(self.writer.route().team.size())) >> 32) as Rank
    }

    /// Sets the value for `key`.
    #[inline]
    #[track_caller]
    pub fn insert(&mut self, key: &K, value: &V) -> Result<()> {
        self.push(INSERT, key, Some(value))
    }

    /// Merges `value` into the one for `key`, or sets it if there is none.
    #[inline]
    #[track_caller]
    pub fn update(&mut self, key: &K, value: &V) -> Result<()> {
        self.push(UPDATE, key, Some(value))
    }

    /// Removes the entry for `key`, if there is one.
    #[inline]
    #[track_caller]
    pub fn remove(&mut self, key: &K) -> Result<()> {
        self.push(REMOVE, key, None)
    }

    #[inline]
    #[track_caller]
    fn push(&mut self, verb: u8, key: &K, value: Option<&V>) -> Result<()> {
        let owner = self.owner(key);
        let write = |bytes: &mut Vec<u8>| {
            bytes.push(verb);
            (self.table.key.append)(key, bytes)?;
            value.into_iter().try_for_each(|value| (self.table.value.append)(value, bytes))?;
            self.writer.push(owner, bytes)
        };
        with_scratch(write).here()
    }

    /// The value for `key`, for a round trip to its owner.
    #[track_caller]
    pub fn get(&self, key: &K) -> Result<Option<V>> {
        Ok(self.get_many(std::slice::from_ref(key))?.pop().flatten())
    }

    /// The value for each of `keys`, with few messages.
    #[track_caller]
    pub fn get_many(&self, keys: &[K]) -> Result<Vec<Option<V>>> {
        let Table { key: keys_codec, value, .. } = &*self.table;
        self.writer.wait()?;
        self.writer.route().call_many(
            keys,
            |key, batches| (keys_codec.append)(key, batches.next(self.owner(key))),
            |found| take::<bool, _>(found)?.then(|| (value.take)(found)).transpose(),
        )
    }

    /// Sends what this handle has held back.
    #[track_caller]
    pub fn flush(&mut self) -> Result<()> {
        self.writer.flush()
    }

    /// Collective: returns when the changes so far have taken effect, from every handle of every member.
    #[track_caller]
    pub fn quiesce(&self) -> Result<()> {
        self.writer.quiesce()
    }

    /// Collective: waits as [`quiesce`](Self::quiesce) does, and counts the entries of all members.
    #[track_caller]
    #[expect(clippy::len_without_is_empty, reason = "it is a collective, not a field")]
    pub fn len(&self) -> Result<usize> {
        self.quiesce()?;
        let mine = lock(&self.table.entries).len();
        self.writer.route().team.continued().sum(mine)
    }

    /// Gives `visit` each entry that this rank holds, in no order. Changes and look-ups wait
    /// meanwhile, so it may communicate no more than a handler.
    pub fn for_each_local(&self, mut visit: impl FnMut(&K, &mut V)) {
        let mut entries = lock(&self.table.entries);
        without_communication(|| entries.iter_mut().for_each(|(key, value)| visit(key, value)));
    }

    /// Collective: waits as [`quiesce`](Self::quiesce) does, and gives up the entries that this rank
    /// holds. Handles that remain get [`Error::Released`](crate::Error::Released).
    #[track_caller]
    pub fn finish(self) -> Result<impl ExactSizeIterator<Item = (K, V)>> {
        self.writer.finish()?;
        Ok(std::mem::take(&mut *lock(&self.table.entries)).into_iter())
    }
}

impl<K, V> Clone for DistMap<K, V> {
    fn clone(&self) -> Self {
        Self { writer: self.writer.clone(), table: Arc::clone(&self.table) }
    }
}

impl<K, V> std::fmt::Debug for DistMap<K, V> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_tuple("DistMap").field(&self.writer).finish()
    }
}
