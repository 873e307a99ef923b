//! Distributed objects.

use std::any::{Any, type_name};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use gasline_core::extension::{lock, placed};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::collectives::agreement::{Motion, digest};
use crate::job::team::Team;
use crate::messages::message::{Message, Whole, Wire, unfit};
use crate::{Error, Rank, Result};

/// This rank's value of an object, and the size of its team.
type Entry = (Arc<dyn Any + Send + Sync>, Rank);

/// Global, since decoding a handle has no other context.
static OBJECTS: Mutex<BTreeMap<u64, Entry>> = Mutex::new(BTreeMap::new());

/// A value on each member of a team, under one handle. On any member the handle dereferences to
/// that member's own value, so sending it to a handler or a task says which value to use there.
///
/// It is a [`Message`], and may be part of a tuple or of a [`Serde`](crate::Serde) value. The values
/// are dropped by [`free`](Self::free), or by the first [`World::quiesce`](crate::World::quiesce)
/// after every member has dropped its handles.
///
/// ```
/// use std::sync::Mutex;
///
/// use gasline::Object;
///
/// gasline::run(|world| {
///     let note = world.task(|_, _, (list, word): (Object<Mutex<Vec<String>>>, String)| async move {
///         list.lock().unwrap().push(word);
///         Ok(())
///     })?;
///     let list = world.object(Mutex::new(Vec::new()))?;
///     note.spawn((world.rank() + 1) % world.size(), &(list.clone(), "hello".into()))?;
///     world.quiesce()?;
///     assert_eq!(*list.lock().unwrap(), ["hello"]);
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct Object<T>(Arc<Part<T>>);

#[derive(Debug)]
struct Part<T> {
    value: T,
    team: Team,
    id: u64,
    is_freed: AtomicBool,
}

impl Team {
    /// Collective: makes an object of which this rank has `value`.
    #[track_caller]
    pub fn object<T: Send + Sync + 'static>(&self, value: T) -> Result<Object<T>> {
        let mine = [self.shared.memory.new_id(self.runtime.rank()), 0, 0];
        let id = self.agree(Motion::Object, digest(type_name::<T>()), &[mine])?[0][0];
        let part = Arc::new(Part { value, team: self.clone(), id, is_freed: false.into() });
        lock(&OBJECTS).insert(id, (part.clone(), self.size()));
        // No member may send the handle before all know it.
        self.continued().barrier()?;
        Ok(Object(part))
    }

    /// Collective, once nothing is in flight: drops the objects that are `unused` on all their members.
    pub(crate) fn reclaim_objects(&self, mut unused: Vec<u64>) -> Result<()> {
        // A message that was in flight may have left a handle here.
        let still_unused = unused_objects();
        unused.retain(|id| still_unused.binary_search(id).is_ok());
        let mut members = BTreeMap::<u64, Rank>::new();
        for id in self.allgather_varying(&unused)?.into_iter().flatten() {
            *members.entry(id).or_default() += 1;
        }
        let by_all = |id: &u64, (_, size): &mut (_, Rank)| members.get(id) == Some(size);
        // Their destructors are the client's code, which must not run under the lock.
        let freed = Vec::from_iter(lock(&OBJECTS).extract_if(.., by_all));
        drop(freed);
        Ok(())
    }
}

/// The objects to which this rank has no handle, in order.
pub fn unused_objects() -> Vec<u64> {
    let objects = lock(&OBJECTS);
    objects
        .iter()
        .filter(|(_, (part, _))| Arc::strong_count(part) == 1)
        .map(|(id, _)| *id)
        .collect()
}

impl<T: Send + Sync + 'static> Object<T> {
    /// The team that made it.
    pub fn team(&self) -> &Team {
        &self.0.team
    }

    /// Collective: waits as [`World::quiesce`](crate::World::quiesce) does, after which the handle
    /// can no longer be sent. Returns this rank's value, unless a clone of the handle still holds it.
    #[track_caller]
    pub fn free(self) -> Result<Option<T>> {
        self.team().confirm(Motion::Release, self.id("free")?)?;
        self.team().continued().settle()?;
        self.0.is_freed.store(true, Relaxed);
        // Other threads may have sent it meanwhile.
        self.team().continued().settle()?;
        lock(&OBJECTS).remove(&self.0.id);
        Ok(Arc::into_inner(self.0).map(|part| part.value))
    }

    #[track_caller]
    fn id(&self, call: &'static str) -> Result<u64> {
        match self.0.is_freed.load(Relaxed) {
            true => Err(Error::Released { call: placed(call) }),
            false => Ok(self.0.id),
        }
    }

    fn find(id: u64) -> Result<Self> {
        let part = lock(&OBJECTS).get(&id).map(|(part, _)| Arc::clone(part));
        let cause = "this rank is not in the object's team, or the object has been freed";
        part.and_then(|part| part.downcast().ok()).map(Self).ok_or_else(|| unfit::<Self>(cause))
    }
}

impl<T> Clone for Object<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Deref for Object<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T: Send + Sync + 'static> Message for Object<T> {}

impl<T: Send + Sync + 'static> Wire<Whole> for Object<T> {
    const SIZE: usize = size_of::<u64>();

    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        self.id("send")?.encode(send)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        Self::find(u64::decode(bytes)?)
    }
}

impl<T: Send + Sync + 'static> Serialize for Object<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.id("send").map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de, T: Send + Sync + 'static> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        Self::find(u64::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
