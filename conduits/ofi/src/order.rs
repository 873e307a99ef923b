//! Message tags, and the order that they restore.
//!
//! Providers need not complete receives in the order of sending: a large message can be overtaken
//! by a small one. So each message is numbered, in its tag, which costs no inject space. The bits
//! that are left over show that it is of this job, and meant for the rank that got it.

use std::collections::HashMap;

use gasline_conduit::Rank;

const NUMBER_BITS: u32 = 12;
/// The most messages of one stream that may be under way, so that their numbers differ.
pub const MAX_WINDOW: usize = 1 << (NUMBER_BITS - 1);
/// The most ranks that tags can name.
pub const MAX_RANKS: usize = 1 << 24;
/// Some layers keep the top bits of a tag for themselves, and do not say so.
const FREE_BITS: u64 = u64::MAX >> 4;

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

/// Writes and reads one rank's tags.
pub struct Codec {
    rank: Rank,
    ranks: usize,
    rank_bits: u32,
    job: u64,
    mask: u64,
}

impl Codec {
    /// `job` is a word that only this job has, and `mask` the bits that the provider carries.
    pub fn new(rank: Rank, ranks: usize, job: u64, mask: u64) -> Self {
        let rank_bits = ranks.next_power_of_two().ilog2();
        Self { rank, ranks, rank_bits, job, mask: mask & FREE_BITS }
    }

    /// What is mixed into every tag for `rank`. Under any other seal, the spare bits are not zero.
    #[inline]
    fn seal(&self, rank: Rank) -> u64 {
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        (self.job ^ u64::from(rank).wrapping_mul(SPREAD)) & self.mask
    }

    #[inline]
    pub fn encode(&self, to: Rank, kind: Kind, number: Number) -> u64 {
        let place = (kind as u64) << NUMBER_BITS | u64::from(number.0);
        (place << self.rank_bits | u64::from(self.rank)) ^ self.seal(to)
    }

    /// `None` unless a rank of this job made the tag for this rank.
    #[inline]
    pub fn decode(&self, bits: u64) -> Option<Tag> {
        let plain = bits ^ self.seal(self.rank);
        let place = plain >> self.rank_bits;
        let source = plain - (place << self.rank_bits);
        let kind =
            *[Kind::Data, Kind::Query, Kind::Receipt].get((place >> NUMBER_BITS) as usize)?;
        let number = Number((place % (1 << NUMBER_BITS)) as u32);
        (source < self.ranks as u64).then_some(Tag { kind, source: source as Rank, number })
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
    use gasline_conduit::nics::digest;

    use super::*;

    const LAST: Number = Number((1 << NUMBER_BITS) - 1);

    const NARROWEST: u64 = (1 << 48) - 1;

    #[test]
    fn the_largest_tag_fits_and_comes_back() {
        let source = MAX_RANKS as Rank - 1;
        let codec = |rank| Codec::new(rank, MAX_RANKS, u64::MAX, NARROWEST);
        let bits = codec(source).encode(5, Kind::Receipt, LAST);
        assert!(bits <= NARROWEST);
        assert_eq!(codec(5).decode(bits), Some(Tag { kind: Kind::Receipt, source, number: LAST }));
    }

    #[test]
    fn a_tag_of_another_job_or_for_another_rank_is_refused() {
        let codec = |rank, job: u32| Codec::new(rank, 1000, digest(job), NARROWEST);
        for other in 1..1000 {
            let tag = |job, to| codec(7, job).encode(to, Kind::Data, Number(0));
            assert!(codec(0, 0).decode(tag(0, 0)).is_some());
            assert_eq!(codec(0, 0).decode(tag(other, 0)), None);
            assert_eq!(codec(0, 0).decode(tag(0, other)), None);
        }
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
