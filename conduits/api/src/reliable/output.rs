//! Turns frames into calls on the [`Network`], and counts them.

use crate::{Body, Rank};

use super::congestion::PingBudget;
use super::wire::{Codec, HEADER, Header};
use super::{Counters, MAX_BURST, MAX_SEGMENTS, Network, Time};

/// What is needed to send to one peer at one moment.
pub struct Output<'a, N> {
    pub peer: Rank,
    pub now: Time,
    pub codec: &'a Codec,
    pub network: &'a mut N,
    pub counters: &'a mut Counters,
    pub ping_budget: &'a mut PingBudget,
}

impl<N: Network> Output<'_, N> {
    /// As [`Network::transmit`].
    pub fn datagrams(
        &mut self,
        route: &N::Route,
        frames: &[Body<'_>],
        segment: Option<usize>,
    ) -> bool {
        let accepted = self.network.transmit(route, frames, segment);
        if accepted {
            let bytes = || frames.iter().map(|part| part.len()).sum::<usize>();
            self.counters.datagrams += segment.map_or(1, |size| bytes().div_ceil(size) as u64);
        }
        accepted
    }

    /// Sends a frame that the protocol can afford to lose.
    pub fn control(&mut self, route: &N::Route, header: Header, body: &[u8]) {
        let header = self.codec.seal(self.peer, header, body);
        if body.is_empty() {
            self.datagrams(route, &[Body::from(&header[..])], None);
        } else {
            self.datagrams(route, &[Body::from(&header[..]), Body::from(body)], None);
        }
    }

    /// Sends a message that the path is too narrow for, in frames of `size` bytes. False if none
    /// of them left.
    pub fn pieces(
        &mut self,
        route: &N::Route,
        header: Header,
        message: &[u8],
        size: usize,
    ) -> bool {
        let step = size - HEADER;
        let mut frames = Vec::with_capacity(message.len().div_ceil(step) * size);
        for (piece, offset) in message.chunks(step).zip((0..).step_by(step)) {
            let header = Header { offset: offset as u16, ..header };
            frames.extend_from_slice(&self.codec.seal(self.peer, header, piece));
            frames.extend_from_slice(piece);
        }
        self.counters.splits += 1;
        let mut any = false;
        for burst in frames.chunks(size * (MAX_BURST / size).clamp(1, MAX_SEGMENTS)) {
            let parts: Vec<_> = burst.chunks(size).map(Body::from).collect();
            any |= self.datagrams(route, &parts, (parts.len() > 1).then_some(size));
        }
        any
    }
}
