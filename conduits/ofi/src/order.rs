//! Message tags, and the order that they restore.
//!
//! Providers need not complete receives in the order of sending: a large message can be overtaken
//! by a small one. So each message is numbered, in its tag, which costs no inject space.

use std::collections::HashMap;

use gasline_conduit::Rank;

const RANK_BITS: u32 = 24;
const NUMBER_BITS: u32 = 22;

/// The most ranks that tags can name.
pub const MAX_RANKS: usize = 1 << RANK_BITS;
/// The bits in use. Some adapters match no more than 48.
pub const TAG_BITS: u64 = (1 << 48) - 1;

/// A message's place in its stream. It wraps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Number(u32);

impl Number {
    #[inline]
    pub fn next(self) -> Self {
        Self((self.0 + 1) % (1 << NUMBER_BITS))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The runtime's bytes.
    Data,
    /// Asks for a receipt.
    Query,
    /// Says that everything before its number has arrived. It has no place in the stream itself.
    Receipt,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tag {
    pub kind: Kind,
    pub source: Rank,
    pub number: Number,
}

impl Tag {
    #[inline]
    pub fn encode(self) -> u64 {
        ((self.kind as u64) << NUMBER_BITS | self.number.0 as u64) << RANK_BITS | self.source as u64
    }

    #[inline]
    pub fn decode(bits: u64) -> Option<Self> {
        let kinds = [Kind::Data, Kind::Query, Kind::Receipt];
        Some(Self {
            kind: *kinds.get(((bits & TAG_BITS) >> (RANK_BITS + NUMBER_BITS)) as usize)?,
            source: (bits % (1 << RANK_BITS)) as Rank,
            number: Number(((bits >> RANK_BITS) % (1 << NUMBER_BITS)) as u32),
        })
    }
}

/// Puts each peer's messages back in order.
pub struct Sequencer {
    expected: Vec<Number>,
    /// Copies, so that no receive buffer waits for a slow peer.
    early: HashMap<(Rank, Number), (Kind, Vec<u8>)>,
    /// How many messages have come early.
    pub reordered: u64,
}

impl Sequencer {
    pub fn new(ranks: usize) -> Self {
        Self { expected: vec![Number::default(); ranks], early: HashMap::new(), reordered: 0 }
    }

    /// The number of the first message from `source` that has not been delivered.
    pub fn expected(&self, source: Rank) -> Number {
        self.expected[source as usize]
    }

    /// Takes a message, and delivers those from its source whose turn has come.
    #[inline]
    pub fn accept(&mut self, tag: Tag, bytes: &[u8], mut deliver: impl FnMut(Kind, &[u8])) {
        let expected = &mut self.expected[tag.source as usize];
        if tag.number != *expected {
            self.reordered += 1;
            self.early.insert((tag.source, tag.number), (tag.kind, bytes.to_vec()));
            return;
        }
        deliver(tag.kind, bytes);
        *expected = expected.next();
        while !self.early.is_empty()
            && let Some((kind, bytes)) = self.early.remove(&(tag.source, *expected))
        {
            deliver(kind, &bytes);
            *expected = expected.next();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAST: Number = Number((1 << NUMBER_BITS) - 1);

    #[test]
    fn the_largest_tag_fits_and_comes_back() {
        let tag = Tag { kind: Kind::Receipt, source: MAX_RANKS as Rank - 1, number: LAST };
        assert_eq!(Tag::decode(tag.encode() & TAG_BITS), Some(tag));
        assert_eq!(Tag::decode(TAG_BITS), None);
    }

    #[test]
    fn early_messages_wait_for_their_own_stream_only_and_across_the_wrap() {
        let mut sequencer = Sequencer::new(2);
        sequencer.expected[1] = LAST;
        let mut seen = Vec::new();
        for (source, number, byte) in [(1, 1, 3), (1, 0, 2), (0, 0, 0), (1, LAST.0, 1), (1, 2, 4)] {
            let tag = Tag { kind: Kind::Data, source, number: Number(number) };
            sequencer.accept(tag, &[byte], |_, bytes| seen.push(bytes[0]));
        }
        assert_eq!(seen, [0, 1, 2, 3, 4]);
        assert_eq!((sequencer.reordered, sequencer.early.len()), (2, 0));
    }
}
