//! Gives a stream arbitrary messages, for `cargo fuzz` and for a property test.

use std::sync::{LazyLock, Mutex};

use super::block::{Axis, Landing, Side};
use super::limits::{Limits, MAX_OWED, MAX_SHARED};
use super::peer::Destination;
use super::streams::Streams;
use crate::event::Event;
use crate::layout::Piece;
use crate::memory::{Regions, SegmentView};
use crate::sync::{leak, lock};
use crate::transport::record::OwnedRecord;

const SIZE: usize = 256;
const GUARD: [u64; SIZE / 8] = [0xA5A5_A5A5_A5A5_A5A5; _];

/// Memory between two guards.
pub(crate) struct Guarded(Box<[[u64; SIZE / 8]; 3]>);

impl Guarded {
    pub fn new() -> Self {
        Self(Box::new([GUARD; 3]))
    }

    pub fn view(&mut self) -> SegmentView {
        let base = self.0.as_mut_ptr() as usize + SIZE;
        SegmentView { base, len: SIZE, local: base }
    }

    pub fn check(&self) {
        assert!(self.0[0] == GUARD && self.0[2] == GUARD, "memory beside the segment has changed");
    }
}

/// Serves `messages` until one is refused, on a rank that has a small segment and awaits two gets.
pub fn stream(messages: &[&[u8]]) {
    // A table of regions lasts for ever, so every call shares one.
    static RANK: LazyLock<Mutex<(Guarded, &Regions)>> = LazyLock::new(|| {
        let mut segment = Guarded::new();
        let regions = leak(Regions::new(0));
        regions.attach([segment.view()].into());
        Mutex::new((segment, regions))
    });
    let (segment, regions) = &*lock(&RANK);
    let mut landing = Guarded::new();
    let mut done = Event::new();
    let mut streams = Streams::new(regions, Box::new([1024]), Limits::new(1, 1));

    let base = landing.view().base;
    let axes = [Axis { count: 8, stride: 1 }, Axis { count: 4, stride: 16 }][..].into();
    let pieces = [Piece { address: base + 64, len: 3 }, Piece { address: base + SIZE - 5, len: 5 }];
    let peer = streams.peer(0).0;
    peer.expect(Destination::Block(Landing::new(Side { address: base, axes })), 0, &mut done);
    peer.expect(Destination::List(pieces.into()), 0, &mut done);
    peer.expect_acknowledgement(Some(&mut done));

    for message in messages {
        let queued = streams.pool.queued;
        let outcome = streams.receive(0, message);
        segment.check();
        landing.check();
        // A plain get has 24 bytes, and copies no more than can share a message.
        assert!(streams.pool.queued - queued <= message.len() * MAX_SHARED / 16 + 3 * MAX_OWED);
        if outcome.is_err() {
            break;
        }
    }
    // A handler reads an active message with no further check.
    for arrivals in &mut streams.arrivals[..2] {
        let Some(batch) = arrivals.start() else { continue };
        batch.take_each(|record| {
            // SAFETY: the batch holds the record, and nothing else uses it.
            let bytes = unsafe { std::slice::from_raw_parts(record.bytes, record.len) };
            assert_eq!(OwnedRecord::new(bytes).message().len(), record.len);
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    /// An operation whose length is right, and whose fields are mostly small.
    fn operation() -> impl Strategy<Value = Vec<u8>> {
        let byte = prop_oneof![12 => Just(0), 3 => 1..10u8, 1 => any::<u8>()];
        (0..17u8, any::<bool>(), vec(byte, 0..48)).prop_map(|(code, acknowledge, body)| {
            [&[code | u8::from(acknowledge) << 7, body.len() as u8, 0, 0], &body[..]].concat()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_messages_are_served_or_refused(all in vec(operation(), 1..6)) {
            super::stream(&Vec::from_iter(all.iter().map(Vec::as_slice)));
        }
    }
}
