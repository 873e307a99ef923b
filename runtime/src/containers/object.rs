//! Distributed objects.

use std::any::type_name;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Result;
use crate::collectives::agreement::{Motion, digest};
use crate::job::lifecycle::{Birth, Hold, Revival};
use crate::job::team::{Common, Team};
use crate::messages::message::{Message, Whole, Wire, unfit};

/// A value on each member of a team, under one handle. On any member the handle dereferences to
/// that member's own value, so sending it to a handler or a task says which value to use there.
///
/// It is a [`Message`], and may be part of a tuple or of a [`Serde`](crate::Serde) value. The values
/// are dropped when no member has a handle and no message does, or by [`free`](Self::free).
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
///
/// # Errors
/// A handle cannot be sent once the object has been freed, nor received outside its team.
#[derive(Debug)]
pub struct Object<T> {
    /// First, so that it is gone when the hold is.
    value: Arc<T>,
    hold: Hold,
}

impl Team {
    /// Collective: makes an object of which this rank has `value`.
    #[track_caller]
    pub fn object<T: Send + Sync + 'static>(&self, value: T) -> Result<Object<T>> {
        let _turn = self.turn("object")?;
        let mut birth = Birth::new(self, Revival::ByMessage);
        birth.agree(Motion::Object, digest(type_name::<T>()), || ((), [0; 2]))?;
        let value = Arc::new(value);
        let hold = birth.enrol(value.clone());
        // No member may send the handle before all know it.
        self.barrier()?;
        Ok(Object { value, hold })
    }
}

impl<T: Send + Sync + 'static> Object<T> {
    /// The team that made it.
    pub fn team(&self) -> &Team {
        &self.hold.team
    }

    /// Collective: waits for the messages that carry the handle, and for the tasks that have it in
    /// their arguments. It can then no longer be sent. Returns this rank's value, unless a clone of
    /// the handle still holds it.
    #[track_caller]
    pub fn free(self) -> Result<Option<T>> {
        let Self { value, hold } = self;
        let _turn = hold.team.turn("free")?;
        hold.close("free")?;
        hold.reclaim();
        Ok(Arc::into_inner(value))
    }

    /// What stands for the handle in a message.
    fn send(&self) -> Result<u64> {
        self.hold.check_open("send")?;
        self.hold.note_sent();
        Ok(self.hold.id())
    }

    fn receive(id: u64) -> Result<Self> {
        let found = Common::if_started().and_then(|common| common.census.receive(id));
        let cause = "this rank is not in the object's team, or the object has been freed";
        found
            .and_then(|(value, hold)| Some(Self { value: value.downcast().ok()?, hold }))
            .ok_or_else(|| unfit::<Self>(cause))
    }
}

impl<T> Clone for Object<T> {
    fn clone(&self) -> Self {
        Self { value: Arc::clone(&self.value), hold: self.hold.clone() }
    }
}

impl<T> Deref for Object<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Send + Sync + 'static> Message for Object<T> {}

impl<T: Send + Sync + 'static> Wire<Whole> for Object<T> {
    const SIZE: usize = size_of::<u64>();

    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        self.send()?.encode(send)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        Self::receive(u64::decode(bytes)?)
    }
}

impl<T: Send + Sync + 'static> Serialize for Object<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.send().map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de, T: Send + Sync + 'static> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        Self::receive(u64::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
