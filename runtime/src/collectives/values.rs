//! Collectives on messages, whose sizes only their senders know.

use gasline_core::extension::Locate;

use crate::job::team::Team;
use crate::messages::message::Message;
use crate::{Error, Rank, Result};

/// # Collectives on any [`Message`]
///
/// ```
/// use gasline::Serde;
///
/// gasline::run(|world| {
///     let settings = (world.rank() == 0).then(|| Serde(vec![Some("fast".to_string()), None]));
///     assert_eq!(world.broadcast_value(0, settings.as_ref())?.0.len(), 2);
///     let names = world.allgather_values(&format!("rank {}", world.rank()))?;
///     assert_eq!(names[0], "rank 0");
///     Ok(())
/// });
/// ```
impl Team {
    /// Gives every member the root's value. The others' are ignored, and may be `None`.
    #[track_caller]
    pub fn broadcast_value<M: Message<K>, K>(&self, root: Rank, value: Option<&M>) -> Result<M> {
        let _turn = self.turn_of::<M>("broadcast_value")?;
        let encode = |value: &M| value.encode(|bytes| Ok(bytes.to_vec()));
        let encoded = value.filter(|_| self.rank() == root).map(encode).transpose();
        let mut len = [encoded.iter().flatten().next().map_or(usize::MAX, Vec::len)];
        self.broadcast(root, &mut len)?;
        if len == [usize::MAX] {
            let cause = format!("broadcast: the root, rank {root}, has no value that it can send");
            return encoded.and(Err(Error::invalid(cause)));
        }
        let mut bytes = encoded?.unwrap_or_else(|| vec![0; len[0]]);
        self.broadcast(root, &mut bytes)?;
        M::decode(&bytes).here()
    }

    /// Gives the root all members' values, in rank order.
    #[track_caller]
    pub fn gather_values<M: Message<K>, K>(&self, root: Rank, value: &M) -> Result<Option<Vec<M>>> {
        let _turn = self.turn_of::<M>("gather_values")?;
        let all = value.encode(|bytes| self.gather_varying(root, bytes)).here()?;
        all.map(decode_all).transpose().here()
    }

    /// Gives every member all members' values, in rank order.
    #[track_caller]
    pub fn allgather_values<M: Message<K>, K>(&self, value: &M) -> Result<Vec<M>> {
        let _turn = self.turn_of::<M>("allgather_values")?;
        value.encode(|bytes| self.allgather_varying(bytes)).and_then(decode_all).here()
    }
}

fn decode_all<M: Message<K>, K>(all: Vec<Vec<u8>>) -> Result<Vec<M>> {
    all.into_iter().map(|bytes| M::decode(&bytes)).collect()
}
