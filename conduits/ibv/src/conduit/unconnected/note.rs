//! What two ranks' conduits tell each other among the datagrams of the runtime's messages.

use bytemuck::{Pod, Zeroable};

/// The first byte of a message that is the runtime's.
pub const MESSAGE: u8 = 0;

/// What a note says. The first five are about the pair's connection on a rail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The sender keeps a place for it. The receiver answers with one of the next three.
    Offer = 1,
    /// The sender has started to connect.
    Accept,
    /// The sender has no place for it.
    Decline,
    /// The sender may soon have one.
    Later,
    /// The sender would like its place for a connection with this score.
    Yield,
    /// Asks for a fetch-and-add.
    Add,
    /// Asks for a compare-and-swap.
    CompareSwap,
    /// An atomic is complete, and `operands[0]` is the old value.
    Fetched,
}

/// One note. Each kind uses some of the fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Note {
    /// Its [`Kind`].
    pub kind: u8,
    pub rail: u8,
    /// The score of a connection, or the asker's name for an atomic.
    pub number: u32,
    /// The key and address of an atomic's word.
    pub key: u32,
    pub address: u64,
    /// As in an atomic's work request.
    pub operands: [u64; 2],
}

impl Note {
    /// One with no word or operands.
    pub fn new(kind: Kind, rail: usize, number: u32) -> Self {
        Self { kind: kind as u8, rail: rail as u8, number, ..Self::zeroed() }
    }

    /// `None` if no rank of this build sent it.
    pub fn kind(&self) -> Option<Kind> {
        use Kind::*;
        let all = [Offer, Accept, Decline, Later, Yield, Add, CompareSwap, Fetched];
        all.into_iter().find(|kind| *kind as u8 == self.kind)
    }
}
