//! Puts one peer's messages in order, and remembers what to acknowledge.

use std::collections::VecDeque;
use std::ops::Range;

use super::pool::Pool;
use super::wire::{Frame, Header, Kind, ahead};
use super::{FIRST_NUMBER, MAX_QUEUE, NEVER, Time};

/// A message that came early, or of which pieces have come.
struct Held {
    bytes: Vec<u8>,
    missing: Vec<Range<usize>>,
}

impl Held {
    fn fill(&mut self, at: usize, piece: &[u8]) {
        let end = at + piece.len();
        self.bytes[at..end].copy_from_slice(piece);
        let rest = |gap: &Range<usize>| [gap.start..gap.end.min(at), gap.start.max(end)..gap.end];
        self.missing = self.missing.iter().flat_map(rest).filter(|gap| !gap.is_empty()).collect();
    }
}

fn is_whole(slot: &Option<Held>) -> bool {
    slot.as_ref().is_some_and(|held| held.missing.is_empty())
}

/// The receiving half of a stream.
pub struct Receiver {
    expected: u32,
    /// Messages from `expected` on.
    held: VecDeque<Option<Held>>,
    newest_serial: u32,
    /// When an acknowledgement must leave. Zero means that only an `Ack` frame will do.
    ack_at: Time,
}

impl Receiver {
    pub fn new() -> Self {
        let expected = FIRST_NUMBER;
        let newest_serial = FIRST_NUMBER;
        Self { expected, held: VecDeque::new(), newest_serial, ack_at: NEVER }
    }

    pub fn expected(&self) -> u32 {
        self.expected
    }

    pub fn deadline(&self) -> Time {
        self.ack_at
    }

    /// Takes a `Data` frame and delivers what it completes. It is acknowledged by `ack_by`. False if
    /// it was of no use.
    pub fn data(
        &mut self,
        frame: &Frame<'_>,
        ack_by: Time,
        pool: &mut Pool,
        mut deliver: impl FnMut(&[u8]),
    ) -> bool {
        let Frame { header, body, .. } = frame;
        let place = header.number.wrapping_sub(self.expected) as usize;
        if place >= MAX_QUEUE {
            return false;
        }
        self.saw(header.serial);
        let whole = body.len() == header.total.into();
        // The sender should learn at once of a gap, and of its filling.
        let gap = place > 0 || self.held.len() > 1;
        let last_piece = usize::from(header.offset) + body.len() == header.total.into();
        let urgent = last_piece && (header.urgent != 0 || gap);
        self.ack_at = self.ack_at.min(if urgent { 0 } else { ack_by });

        if place == 0 && whole {
            deliver(body);
            self.advance(pool);
        } else if !self.hold(place, frame, pool) {
            return false;
        }
        while let Some(Some(held)) = self.held.front().filter(|slot| is_whole(slot)) {
            deliver(&held.bytes);
            self.advance(pool);
        }
        true
    }

    fn advance(&mut self, pool: &mut Pool) {
        self.expected = self.expected.wrapping_add(1);
        if let Some(slot) = self.held.pop_front() {
            slot.into_iter().for_each(|held| pool.give(held.bytes));
            if self.held.is_empty() {
                self.held = VecDeque::new();
            }
        }
    }

    fn hold(&mut self, place: usize, frame: &Frame<'_>, pool: &mut Pool) -> bool {
        let total = usize::from(frame.header.total);
        if let Some(Some(held)) = self.held.get_mut(place) {
            let useful = held.bytes.len() == total && !held.missing.is_empty();
            if useful {
                held.fill(frame.header.offset.into(), frame.body);
            }
            return useful;
        }
        if place > 0 && pool.is_spent() && place * total >= pool.share() {
            return false;
        }
        let mut held = Held { bytes: pool.take(total), missing: Vec::new() };
        if frame.body.len() == total {
            held.bytes.extend_from_slice(frame.body);
        } else {
            held.bytes.resize(total, 0);
            held.missing.push(0..total);
            held.fill(frame.header.offset.into(), frame.body);
        }
        self.held.resize_with(self.held.len().max(place + 1), || None);
        self.held[place] = Some(held);
        true
    }

    /// The peer asks what has arrived up to transmission `serial`.
    pub fn ping(&mut self, serial: u32) {
        self.saw(serial);
        self.ack_at = 0;
    }

    fn saw(&mut self, serial: u32) {
        if ahead(serial, self.newest_serial) > 0 {
            self.newest_serial = serial;
        }
    }

    /// A `Data` frame has carried [`expected`](Self::expected) to the peer.
    pub fn ack_piggybacked(&mut self) {
        if self.ack_at != 0 {
            self.ack_at = NEVER;
        }
    }

    /// The header and body of an `Ack` frame, which the caller owes from now on.
    pub fn take_ack(&mut self) -> (Header, Vec<u8>) {
        self.ack_at = NEVER;
        let mut bitmap = vec![0; self.held.len().div_ceil(8)];
        for (place, slot) in self.held.iter().enumerate() {
            bitmap[place / 8] |= u8::from(is_whole(slot)) << (place % 8);
        }
        let header = Header::new(Kind::Ack, 0);
        (Header { ack: self.expected, serial: self.newest_serial, ..header }, bitmap)
    }
}
