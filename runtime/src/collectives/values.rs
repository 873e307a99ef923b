//! Collectives on messages, whose sizes only their senders know.

use std::borrow::Cow;

use gasline_core::extension::Locate;

use crate::checks::check_length;
use crate::job::lifecycle::for_many;
use crate::job::team::Team;
use crate::messages::message::Message;
use crate::{Error, Rank, Result};

type Block<'a> = Cow<'a, [u8]>;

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
        let _turn = self.turn_of::<M>("scatter_values")?;
        let is_root = self.rank() == root;
        if is_root {
            check_length("scatter_values", values.len(), self.size() as usize)?;
        }
        let values = if is_root { values } else { &[] };
        let mine = encode_each(values, Vec::new(), 0, &|blocks| self.scatter_varying(root, blocks));
        mine.and_then(|bytes| M::decode(&bytes)).here()
    }

    /// Sends `values[i]` to member `i`. Returns the value from each member.
    #[track_caller]
    pub fn all_to_all_values<M: Message<K>, K>(&self, values: &[M]) -> Result<Vec<M>> {
        let _turn = self.turn_of::<M>("all_to_all_values")?;
        check_length("all_to_all_values", values.len(), self.size() as usize)?;
        let received =
            encode_each(values, Vec::new(), 0, &|blocks| self.all_to_all_varying(blocks));
        received.and_then(decode_all).here()
    }
}

/// Gives `send` the `blocks`, and then the bytes of each of the `values`.
///
/// Bytes are only lent, for the length of a call. So to send long ones with no copy, the rest of the
/// work is done within that call, to a `depth` that any stack has room for.
fn encode_each<M: Message<K>, K, R>(
    values: &[M],
    mut blocks: Vec<Block<'_>>,
    depth: usize,
    send: &dyn Fn(&[Block<'_>]) -> Result<R>,
) -> Result<R> {
    const LEAST_LOAN: usize = 16 << 10;
    const MOST_LOANS: usize = 64;
    for (index, value) in values.iter().enumerate() {
        let sent = value.encode(|bytes| {
            if bytes.len() < LEAST_LOAN || depth == MOST_LOANS {
                blocks.push(bytes.to_vec().into());
                return Ok(None);
            }
            let mut blocks = std::mem::take(&mut blocks);
            blocks.push(bytes.into());
            encode_each(&values[index + 1..], blocks, depth + 1, send).map(Some)
        })?;
        if let Some(result) = sent {
            return Ok(result);
        }
    }
    send(&blocks)
}

/// Frees each block once it is decoded, so that the next can have its memory.
fn decode_all<M: Message<K>, K>(all: Vec<Vec<u8>>) -> Result<Vec<M>> {
    all.into_iter().map(|bytes| M::decode(&bytes)).collect()
}
