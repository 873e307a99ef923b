//! A distributed hash map.

mod table;

use std::borrow::Borrow;
use std::hash::Hash;
use std::panic::Location;
use std::sync::Arc;

use gasline_core::extension::Locate;
use gasline_core::extension::profile::{self, Kind};

use self::table::{
    FETCH_UPDATE, GET, INSERT, REMOVE, Table, UPDATE, holding_back, is_holding_back, read_found,
    spread,
};
use crate::job::activity::Place;
use crate::job::lifecycle::{Birth, Revival};
use crate::job::phase::pay_own_debts;
use crate::job::team::Team;
use crate::messages::message::{Message, append, encode_item, with_scratch};
use crate::messages::messenger::Request;
use crate::messages::outbox::{Order, Writer};
use crate::messages::recording::Caller;
use crate::messages::route::{Route, Signature};
use crate::reply::Reply;
use crate::{Error, Rank, Result};

/// What the calls of a [`DistMap`] borrow as a key: any sized type, or `str`.
///
/// ```
/// gasline::run(|world| {
///     let mut ages: gasline::DistMap<str, u8> = world.hash_map(|age, new| *age = new)?;
///     ages.insert("oak", &200)?;
///     assert_eq!(ages.get_many(&["oak", "elm"])?, [Some(200), None]);
///     assert!(ages.finish()?.all(|(name, _): (String, u8)| name == "oak"));
///     Ok(())
/// });
/// ```
pub trait Key: sealed::Sealed {
    /// What the map stores: the type itself, or `String`.
    type Owned: Borrow<Self>;
    /// What a list of keys has: the type itself, or `&str`.
    type Listed<'a>: Borrow<Self>;
}

mod sealed {
    pub trait Sealed {}
    impl<K> Sealed for K {}
    impl Sealed for str {}
}

impl<K> Key for K {
    type Owned = K;
    type Listed<'a> = K;
}

impl Key for str {
    type Owned = String;
    type Listed<'a> = &'a str;
}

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
///         counts.update(word, &1)?;
///     }
///     assert_eq!(counts.len()?, 4);
///     assert_eq!(counts.get_many(&["be", "question"])?, [Some(2 * world.size()), None]);
///     counts.for_each_local(|word, count| println!("{word}: {count}"));
///     Ok(())
/// });
/// ```
///
/// # Errors
/// A call is refused if its key or value cannot be encoded, or the map has been freed. A handler may
/// make changes, but no look-up.
pub struct DistMap<K: Key + ?Sized, V> {
    writer: Writer,
    table: Arc<Table<K::Owned, V>>,
    codec: Codec<K, V>,
}

type PushItem<K, V> = fn(&mut Writer, Place, Rank, u8, &K, Option<&V>) -> Result<()>;

/// How keys and values are encoded, which the map's own type cannot name.
struct Codec<K: ?Sized, V> {
    push_item: PushItem<K, V>,
    write_item: fn(u8, &K, Option<&V>, &mut Vec<u8>) -> Result<()>,
    read_found: fn(&mut &[u8]) -> Result<Option<V>>,
    read_one: fn(&[u8]) -> Result<Option<V>>,
}

/// Adds a change to the batch for its key's owner.
fn push_item<K: Message<X> + ?Sized, V: Message<Y>, X, Y>(
    writer: &mut Writer,
    place: Place,
    owner: Rank,
    verb: u8,
    key: &K,
    value: Option<&V>,
) -> Result<()> {
    let call = match verb {
        INSERT => "insert",
        UPDATE => "update",
        _ => "remove",
    };
    let caller = Caller { call, place };
    encode_item(key, |[key_len, key]| match value {
        Some(value) => encode_item(value, |[len, value]| {
            writer.push(caller, owner, [&[verb], key_len, key, len, value])
        }),
        None => writer.push(caller, owner, [&[verb], key_len, key]),
    })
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
        K: Key + Message<X> + ?Sized,
        K::Owned: Message<X> + Hash + Eq + Send,
        V: Message<Y> + Send,
    {
        let signature = Signature::of::<(K::Owned, V), _>(&merge);
        let table = Arc::new(Table::new(merge));
        let own = Arc::clone(&table);
        let receiver = move |request: &mut Request<'_>, batch: &[u8]| own.serve(request, batch);
        let birth = Birth::new(self, Revival::Never);
        let route = Route::register(birth, "hash_map", signature, receiver)?;
        let codec = Codec::<K, V> {
            push_item: push_item::<K, V, X, Y>,
            write_item: |verb, key, value, batch| {
                batch.push(verb);
                append(key, batch)?;
                value.map_or(Ok(()), |value| append(value, batch))
            },
            read_found: read_found::<V, Y>,
            read_one: |mut found| read_found(&mut found),
        };
        Ok(DistMap { writer: Writer::new(&route, Order::Kept, None), table, codec })
    }
}

impl<K: Key + Hash + ?Sized, V> DistMap<K, V> {
    /// The team that made it.
    pub fn team(&self) -> &Team {
        &self.writer.route().team
    }

    /// The member that holds the entry for `key`.
    #[inline]
    pub fn owner(&self, key: &K) -> Rank {
        (((spread(key) >> 32) * u64::from(self.team().size())) >> 32) as Rank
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
        (self.codec.push_item)(&mut self.writer, Location::caller(), owner, verb, key, value).here()
    }

    /// The value for `key`, for a round trip to its owner.
    #[track_caller]
    pub fn get(&self, key: &K) -> Result<Option<V>> {
        let _call = profile::call("get", Kind::BlockingCall);
        let route = self.writer.route();
        let read = self.codec.read_one;
        self.ask(key, |owner, item| {
            route.messenger.call(route.admit("get")?, route.target("get", owner)?, item, read)
        })
    }

    /// Starts a [`get`](Self::get), once this handle's changes for the same owner have taken effect.
    #[track_caller]
    pub fn get_async(&self, key: &K) -> Result<Reply<Option<V>>> {
        let _call = profile::call("get_async", Kind::Message);
        let route = self.writer.route();
        self.ask(key, |owner, item| route.call_async("get", owner, item, self.codec.read_one))
    }

    #[inline]
    #[track_caller]
    fn ask<R>(&self, key: &K, send: impl FnOnce(Rank, &[u8]) -> Result<R>) -> Result<R> {
        let owner = self.owner(key);
        pay_own_debts()?;
        self.writer.wait_for(owner)?;
        let ask = |item: &mut Vec<u8>| {
            (self.codec.write_item)(GET, key, None, item)?;
            send(owner, item)
        };
        with_scratch(ask).here()
    }

    /// The value for each of `keys`, with few messages.
    #[track_caller]
    pub fn get_many(&self, keys: &[K::Listed<'_>]) -> Result<Vec<Option<V>>> {
        let _call = profile::call("get_many", Kind::Transfer);
        self.ask_many(GET, keys.iter().map(|key| (key.borrow(), None)))
    }

    /// Makes an [`update`](Self::update) for each key and value, with few messages and in no order.
    /// Returns each key's value as it was just before, so `None` tells who was first.
    ///
    /// ```
    /// gasline::run(|world| {
    ///     let finders = world.hash_map::<u64, u32, _, _>(|_first, _later| ())?;
    ///     let before = finders.fetch_update(&[(42, world.rank())])?;
    ///     assert_eq!(world.sum(u32::from(before == [None]))?, 1);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// It waits while the owner is in [`for_each_local`](Self::for_each_local) or
    /// [`between_rounds`](Self::between_rounds), and so is refused inside either.
    #[track_caller]
    pub fn fetch_update(&self, updates: &[(impl Borrow<K>, V)]) -> Result<Vec<Option<V>>> {
        let _call = profile::call("fetch_update", Kind::Transfer);
        if is_holding_back() {
            return Err(Error::invalid(
                "fetch_update: not allowed inside for_each_local or between_rounds, which hold changes \
                 back; collect the updates, and make them afterwards",
            ));
        }
        self.ask_many(FETCH_UPDATE, updates.iter().map(|(key, value)| (key.borrow(), Some(value))))
    }

    #[track_caller]
    fn ask_many<'a>(
        &'a self,
        verb: u8,
        items: impl Iterator<Item = (&'a K, Option<&'a V>)>,
    ) -> Result<Vec<Option<V>>> {
        let Codec { write_item, read_found, .. } = self.codec;
        pay_own_debts()?;
        self.writer.wait()?;
        self.writer.route().call_many(
            items,
            |(key, value), batches| write_item(verb, key, value, batches.next(self.owner(key))),
            read_found,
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

    /// Collective: runs `body` while the map has every change that any member has made before this
    /// call, and no later one. So it marks the end of a round. `body` gets this handle, to visit,
    /// look up and change entries; those changes belong to the next round.
    ///
    /// This returns when every member's `body` has. One that fails is treated as in
    /// [`Shared::with_local`](crate::Shared::with_local).
    ///
    /// ```
    /// gasline::run(|world| {
    ///     let mut visits = world.hash_map(|count: &mut u32, more| *count += more)?;
    ///     for round in 1..10 {
    ///         visits.update("home", &1)?;
    ///         let seen = visits.between_rounds(|visits| visits.get("home"))??;
    ///         assert_eq!(seen, Some(round * world.size()));
    ///     }
    ///     Ok(())
    /// });
    /// ```
    #[track_caller]
    pub fn between_rounds<R>(&mut self, body: impl FnOnce(&mut Self) -> R) -> Result<R>
    where
        K::Owned: Send + 'static,
        V: Send + 'static,
    {
        let team = self.team().clone();
        let turn = team.turn("between_rounds")?;
        self.quiesce()?;
        self.table.freeze();
        team.barrier()?;
        let table = Arc::clone(&self.table);
        // First no member is left looking up, and then none is left holding changes back.
        let close = move |team: &Team| {
            team.barrier()?;
            table.thaw();
            team.barrier()
        };
        team.phase(turn, || holding_back(|| body(self)), close)
    }

    /// Collective: waits as [`quiesce`](Self::quiesce) does, and counts the entries of all members.
    #[track_caller]
    #[expect(clippy::len_without_is_empty, reason = "it is a collective, not a field")]
    pub fn len(&self) -> Result<usize> {
        let _turn = self.team().turn("len")?;
        self.quiesce()?;
        self.team().sum(self.table.len()?)
    }

    /// Gives `visit` each entry that this rank holds, in no order. It may communicate, and use this
    /// map too. Until this returns, a look-up or a visit inside it may still see a value that it has
    /// changed as it was. If a visit inside it changes an entry that something else has changed
    /// meanwhile, one change would be lost, so the job ends with a message.
    ///
    /// Other ranks' changes go on meanwhile. To keep them out, use [`between_rounds`](Self::between_rounds).
    pub fn for_each_local(&self, mut visit: impl FnMut(&K, &mut V)) {
        // A mismatch is reported by the next call that can.
        let _ = pay_own_debts();
        holding_back(|| self.table.visit(|key, value| visit(key.borrow(), value)));
    }

    /// Collective: waits as [`quiesce`](Self::quiesce) does, and drops the entries. Handles that
    /// remain get [`Error::Released`].
    #[track_caller]
    pub fn free(self) -> Result<()> {
        self.end("free").map(drop)
    }

    /// Collective: a [`free`](Self::free) that gives up the entries that this rank holds.
    #[track_caller]
    pub fn finish(self) -> Result<impl ExactSizeIterator<Item = (K::Owned, V)>> {
        let shards = self.end("finish")?;
        let len = shards.iter().map(|entries| entries.len()).sum();
        let mut entries = shards.into_iter().flatten();
        Ok((0..len).map(move |_| entries.next().expect("they have been counted")))
    }

    #[track_caller]
    fn end(&self, call: &'static str) -> Result<Vec<table::Entries<K::Owned, V>>> {
        if is_holding_back() && self.table.is_busy() {
            return Err(Error::invalid(format!(
                "{call}: the map's for_each_local or between_rounds has not returned; call this afterwards"
            )));
        }
        self.writer.route().free(call)?;
        self.table.drain()
    }
}

impl<K: Key + ?Sized, V> Clone for DistMap<K, V> {
    fn clone(&self) -> Self {
        let codec = Codec { ..self.codec };
        Self { writer: self.writer.clone(), table: Arc::clone(&self.table), codec }
    }
}

impl<K: Key + ?Sized, V> std::fmt::Debug for DistMap<K, V> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_tuple("DistMap").field(&self.writer).finish()
    }
}
