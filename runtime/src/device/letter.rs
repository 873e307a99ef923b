//! The messages of staged transfers, and waiting for their answers.

use std::sync::Mutex;

use bytemuck::{Pod, Zeroable};
use gasline_conduit::RegionKey;
use slab::Slab;

use super::span::Span;
use crate::Rank;
use crate::net::{Region, Target};
use crate::runtime::Runtime;
use crate::segment::Endpoint;
use crate::sync::{lock, try_lock};

/// The first word of a system record that is a letter. Collectives use small numbers.
const MARK: u32 = u32::from_le_bytes(*b"gpu1");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    /// Store the offered bytes in these spans, and answer with `Done`.
    Put,
    /// Answer with an `Offer` of the bytes of these spans.
    Get,
    /// Answered with `Done`, unless the bytes are in the letter.
    Offer,
    Done,
    /// Change the flag in this span, and answer with `Done`.
    Signal,
    /// Forget the sender's segment, and answer with `Done`.
    Recall,
}

const VERBS: [Verb; 6] =
    [Verb::Put, Verb::Get, Verb::Offer, Verb::Done, Verb::Signal, Verb::Recall];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Header {
    mark: u32,
    pub source: Rank,
    verb: u8,
    has_key: u8,
    pub endpoint: Endpoint,
    spans: u32,
    /// The sender's slot for an answer, and the receiver's that this answers.
    question: u32,
    answers: u32,
    /// Where the offered bytes are, unless they are in the letter.
    region: Region,
    /// A signal's operation and operand.
    pub op: u32,
    pub operand: u64,
    offset: u64,
    key: [u64; 4],
}

pub(super) struct Letter {
    pub header: Header,
    pub spans: Vec<Span>,
    pub data: Vec<u8>,
}

pub(crate) fn is_letter(record: &[u8]) -> bool {
    record.starts_with(&MARK.to_ne_bytes())
}

impl Letter {
    pub fn new(verb: Verb, endpoint: Endpoint, spans: Vec<Span>) -> Self {
        let header = Header { mark: MARK, verb: verb as u8, endpoint, ..Header::zeroed() };
        Self { header, spans, data: Vec::new() }
    }

    pub fn answer(&self, verb: Verb) -> Self {
        let mut answer = Self::new(verb, 0, Vec::new());
        answer.header.answers = self.header.question;
        answer
    }

    pub fn decode(record: &[u8]) -> Option<(Verb, Self)> {
        let (header, rest) = record.split_at_checked(size_of::<Header>())?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        let (spans, data) = rest.split_at_checked(header.spans as usize * size_of::<Span>())?;
        let spans = spans.chunks(size_of::<Span>()).map(bytemuck::pod_read_unaligned).collect();
        Some((*VERBS.get(usize::from(header.verb))?, Self { header, spans, data: data.to_vec() }))
    }

    /// Says where the receiver can read the bytes.
    pub fn offer(&mut self, (target, offset): (Target, usize)) {
        let header = &mut self.header;
        (header.region, header.offset) = (target.region, offset as u64);
        (header.has_key, header.key) =
            (target.key.is_some().into(), target.key.unwrap_or_default().0);
    }

    pub fn offered(&self) -> (Target, usize) {
        let Header { source: rank, region, has_key, key, offset, .. } = self.header;
        let key = (has_key != 0).then_some(RegionKey(key));
        (Target { rank, region, key, packed: false }, offset as usize)
    }
}

/// For each question that is out, the rank asked and its answer.
#[derive(Default)]
pub(super) struct Post(Mutex<Slab<(Rank, Option<Letter>)>>);

impl Post {
    /// Returns whether the answer was expected.
    pub fn deliver(&self, answer: Letter) -> bool {
        match lock(&self.0).get_mut(answer.header.answers as usize) {
            Some((rank, slot @ None)) if *rank == answer.header.source => *slot = Some(answer),
            _ => return false,
        }
        true
    }

    /// The ranks that owe an answer. It waits for no lock.
    pub fn debtors(&self) -> Vec<Rank> {
        let Some(slots) = try_lock(&self.0) else { return Vec::new() };
        let ranks = std::collections::BTreeSet::from_iter(slots.iter().map(|(_, slot)| slot.0));
        ranks.into_iter().collect()
    }
}

impl Runtime {
    pub(super) fn tell(&'static self, rank: Rank, Letter { header, spans, data }: Letter) {
        let header = Header { source: self.rank, spans: spans.len() as u32, ..header };
        let body = [bytemuck::cast_slice(&spans), &data[..]].concat();
        self.net_system(rank, [bytemuck::bytes_of(&header), &body]);
    }

    pub(super) async fn ask(&'static self, rank: Rank, mut letter: Letter) -> Letter {
        let slots = &self.devices.staging.post.0;
        let slot = lock(slots).insert((rank, None));
        letter.header.question = slot as u32;
        self.tell(rank, letter);
        let take = || {
            let mut slots = lock(slots);
            slots[slot].1.is_some().then(|| slots.remove(slot).1)?
        };
        self.devices.until_some(take).await
    }
}
