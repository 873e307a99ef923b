//! Collectives on messages, whose sizes only their senders know.

use gasline_core::extension::Locate;

use crate::checks::check_length;
use crate::job::lifecycle::for_many;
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
///     let echoes = world.all_to_all_values(&names)?;
///     assert!(echoes.iter().all(|name| *name == names[world.rank() as usize]));
///     Ok(())
/// });
/// ```
///
/// ## Errors
///
/// [`Error::Encoding`] if a value cannot be encoded or decoded, [`Error::WrongLength`] unless
/// `values` has one for each member, and [`Error::Invalid`] if a broadcast's root has no value.
impl Team {
    /// Gives every member the root's value. The others' are ignored, and may be `None`.
    #[track_caller]
    pub fn broadcast_value<M: Message<K>, K>(&self, root: Rank, value: Option<&M>) -> Result<M> {
        let turn = self.turn_of::<M>("broadcast_value")?;
        let broadcast = |bytes: Option<&[u8]>| {
            let Some(received) = self.varying().broadcast(root, bytes)? else {
                let cause = "has no value that it can send";
                return Err(Error::invalid(format!(
                    "broadcast_value: the root, rank {root}, {cause}"
                )));
            };
            turn.check()?;
            M::decode(bytes.unwrap_or(&received))
        };
        let Some(value) = value.filter(|_| self.rank() == root) else {
            return broadcast(None).here();
        };
        let sent = for_many(|| value.encode(|bytes| Ok(broadcast(Some(bytes)))));
        // The others are told if the value cannot be encoded.
        sent.inspect_err(|_| drop(broadcast(None))).flatten().here()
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
        for_many(|| value.encode(|bytes| self.allgather_varying(bytes))).and_then(decode_all).here()
    }

    /// Gives member `i` the root's `values[i]`. The others' `values` are ignored.
    #[track_caller]
    pub fn scatter_values<M: Message<K>, K>(&self, root: Rank, values: &[M]) -> Result<M> {
        let call = "scatter_values";
        let _turn = self.turn_of::<M>(call)?;
        let blocks = if self.rank() == root { self.encode_each(call, values)? } else { Vec::new() };
        M::decode(&self.scatter_varying(root, &blocks)?).here()
    }

    /// Sends `values[i]` to member `i`. Returns the value from each member.
    #[track_caller]
    pub fn all_to_all_values<M: Message<K>, K>(&self, values: &[M]) -> Result<Vec<M>> {
        let call = "all_to_all_values";
        let _turn = self.turn_of::<M>(call)?;
        let received = self.all_to_all_varying(&self.encode_each(call, values)?)?;
        decode_all(received).here()
    }

    #[track_caller]
    fn encode_each<M: Message<K>, K>(
        &self,
        call: &'static str,
        values: &[M],
    ) -> Result<Vec<Vec<u8>>> {
        check_length(call, values.len(), self.size() as usize)?;
        let encode = |value: &M| {
            let mut bytes = Vec::new();
            value.write(&mut bytes).map(|()| bytes)
        };
        values.iter().map(encode).collect::<Result<_>>().here()
    }
}

/// Frees each block once it is decoded, so that the next can have its memory.
fn decode_all<M: Message<K>, K>(all: Vec<Vec<u8>>) -> Result<Vec<M>> {
    all.into_iter().map(|bytes| M::decode(&bytes)).collect()
}
