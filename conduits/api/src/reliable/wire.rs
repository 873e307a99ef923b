//! Frames: a signed header and a body. A datagram holds one or more, end to end.
//!
//! Each frame states its length, so datagrams that the kernel has merged (GRO) parse as one.

use std::hash::Hasher;

use crate::Rank;
use bytemuck::{Pod, Zeroable};
use siphasher::sip::SipHasher13;

/// The bytes before a frame's body.
pub const HEADER: usize = size_of::<Header>();

/// What a frame is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// Message `number`, or the piece of it at `offset`.
    Data,
    /// `serial` is the newest that has arrived; body bit `i` says that `ack + i` has.
    Ack,
    /// Asks for an `Ack`.
    Ping,
    /// A connection request: asks whether the sender's route `number` leads to the rank that it
    /// is signed for.
    Connect,
    /// Says that route `number` does.
    Accept,
    /// Padded to `number` bytes, to learn whether the path carries that many.
    Measure,
    /// Says that it carries `number` bytes.
    Measured,
}

impl Kind {
    /// Every kind, in the order of the discriminants.
    pub const ALL: [Self; 7] = [
        Self::Data,
        Self::Ack,
        Self::Ping,
        Self::Connect,
        Self::Accept,
        Self::Measure,
        Self::Measured,
    ];
}

/// The start of every frame, in the byte order that the job's hosts share.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// Proves the job, the destination and the other fields.
    pub signature: u64,
    /// The sender.
    pub source: Rank,
    /// See [`Kind`].
    pub number: u32,
    /// The next message that the sender expects (`Data` and `Ack`).
    pub ack: u32,
    /// Counts transmissions, so that a second copy can be told from the first.
    pub serial: u32,
    /// The length of the body.
    pub len: u16,
    /// Where the body belongs in its message.
    pub offset: u16,
    /// The length of the whole message.
    pub total: u16,
    /// A [`Kind`].
    pub kind: u8,
    /// Non-zero if the acknowledgement should not wait.
    pub urgent: u8,
}

impl Header {
    /// A header with the other fields zero.
    pub fn new(kind: Kind, number: u32) -> Self {
        Self { kind: kind as u8, number, ..Self::default() }
    }
}

/// A frame that a rank of this job made for this rank.
#[derive(Debug, Clone, Copy)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub header: Header,
    pub body: &'a [u8],
}

/// Signs and checks one rank's frames.
#[derive(Clone, Copy)]
pub struct Codec {
    rank: Rank,
    secret: [u8; 16],
}

impl Codec {
    pub fn new(rank: Rank, secret: &[u8; 16]) -> Self {
        Self { rank, secret: *secret }
    }

    /// Completes `header` for a frame that carries `body` to `peer`.
    pub fn seal(&self, peer: Rank, header: Header, body: &[u8]) -> [u8; HEADER] {
        self.sign(peer, Header { len: body.len() as u16, ..header }, body)
    }

    /// The same for a `Data` frame that carries a whole message.
    pub fn seal_whole(&self, peer: Rank, header: Header) -> [u8; HEADER] {
        self.sign(peer, Header { len: header.total, ..header }, &[])
    }

    fn sign(&self, peer: Rank, mut header: Header, body: &[u8]) -> [u8; HEADER] {
        header.source = self.rank;
        header.signature = self.signature(peer, &header, body);
        bytemuck::cast(header)
    }

    /// Splits the first frame from `bytes`, unless it is truncated, foreign or malformed.
    pub fn open<'a>(&self, bytes: &'a [u8]) -> Option<(Frame<'a>, &'a [u8])> {
        let (header, rest) = bytes.split_first_chunk::<HEADER>()?;
        let header: Header = bytemuck::cast(*header);
        let (body, rest) = rest.split_at_checked(header.len.into())?;
        let kind = *Kind::ALL.get(usize::from(header.kind))?;
        let fits = usize::from(header.offset) + body.len() <= header.total.into();
        let genuine = header.signature == self.signature(self.rank, &header, body);
        (genuine && (fits || kind != Kind::Data)).then_some((Frame { kind, header, body }, rest))
    }

    /// Covers all that steers the protocol. Payloads are left to the UDP checksum, for speed.
    fn signature(&self, destination: Rank, header: &Header, body: &[u8]) -> u64 {
        // Made afresh, since the compiler can then drop its buffering.
        let mut hasher = SipHasher13::new_with_key(&self.secret);
        let words: [u64; 4] = bytemuck::cast(*header);
        words[1..].iter().for_each(|word| hasher.write_u64(*word));
        hasher.write_u32(destination);
        if header.kind == Kind::Ack as u8 {
            hasher.write(body);
        }
        hasher.finish()
    }
}

/// How far `a` is ahead of `b`, for counters that wrap.
pub fn ahead(a: u32, b: u32) -> i32 {
    a.wrapping_sub(b) as i32
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const SECRET: [u8; 16] = [7; 16];

    /// A frame from rank 1 to rank 2.
    fn frames() -> impl Strategy<Value = Vec<u8>> {
        (0..Kind::ALL.len(), any::<[u32; 3]>(), vec(any::<u8>(), 0..200)).prop_map(
            |(kind, [number, ack, serial], body)| {
                let total = body.len() as u16;
                let header = Header { ack, serial, total, ..Header::new(Kind::ALL[kind], number) };
                [&Codec::new(1, &SECRET).seal(2, header, &body)[..], &body].concat()
            },
        )
    }

    proptest! {
        #[test]
        fn merged_frames_come_apart(frames in vec(frames(), 1..5)) {
            let merged = frames.concat();
            let mut rest = &merged[..];
            for sent in &frames {
                let (frame, after) = Codec::new(2, &SECRET).open(rest).unwrap();
                prop_assert_eq!(bytemuck::bytes_of(&frame.header), &sent[..HEADER]);
                prop_assert_eq!(frame.body, &sent[HEADER..]);
                prop_assert_eq!((frame.header.source, frame.kind as u8), (1, frame.header.kind));
                rest = after;
            }
            prop_assert!(rest.is_empty());
        }

        #[test]
        fn truncation_is_refused(frame in frames(), at: prop::sample::Index) {
            prop_assert!(Codec::new(2, &SECRET).open(&frame[..at.index(frame.len())]).is_none());
        }

        #[test]
        fn a_changed_header_is_refused(mut frame in frames(), bit in 0..HEADER * 8) {
            frame[bit / 8] ^= 1 << (bit % 8);
            prop_assert!(Codec::new(2, &SECRET).open(&frame).is_none());
        }

        #[test]
        fn another_job_or_rank_refuses(frame in frames()) {
            prop_assert!(Codec::new(2, &[8; 16]).open(&frame).is_none());
            prop_assert!(Codec::new(3, &SECRET).open(&frame).is_none());
        }

        #[test]
        fn noise_is_refused(noise in vec(any::<u8>(), 0..300)) {
            prop_assert!(Codec::new(2, &SECRET).open(&noise).is_none());
        }
    }
}
