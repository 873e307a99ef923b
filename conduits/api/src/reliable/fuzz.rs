//! Gives an endpoint arbitrary packets, for `cargo fuzz` and for a property test.

use crate::{Body, Rank};

use super::wire::{Codec, HEADER, Header};
use super::{Endpoint, FIRST_NUMBER, MILLISECOND, Message, Network, Profile};

const SECRET: [u8; 16] = [7; 16];
const RANKS: usize = 3;
const MAX_MESSAGE: usize = 2000;
const BUDGET: usize = 16 << 10;

/// It loses every datagram. Rank 1 needs no handshake, and rank 2 has two routes to try.
struct Void;

impl Network for Void {
    type Route = u8;

    fn profile(&self, peer: Rank) -> Profile<u8> {
        Profile { max_message: MAX_MESSAGE, window: BUDGET, certain: (peer == 1).then_some(0) }
    }

    fn routes(&self, _: Rank) -> Vec<u8> {
        vec![0, 1]
    }

    fn datagram_size(&mut self, _: &u8) -> usize {
        1400
    }

    fn transmit(&mut self, _: &u8, _: &[Body<'_>], _: Option<usize>) -> bool {
        true
    }

    fn reply(&mut self, _: Rank, _: &[u8]) {}
}

/// Each packet comes twice: as it is, when it must be dropped, and signed as a rank would sign it.
pub fn packets(packets: &[&[u8]]) {
    let mut endpoint = Endpoint::new(0, RANKS, &SECRET, BUDGET, Void);
    let mut now = MILLISECOND;
    for packet in packets {
        // Acknowledgements need something to acknowledge.
        for (peer, len) in [(1, 10), (2, 10), (1, MAX_MESSAGE)] {
            endpoint.send(
                peer,
                Message::Parts(&[0; MAX_MESSAGE][..len], Body::EMPTY, Body::EMPTY),
                || now,
            );
        }
        endpoint.flush(now);
        let drops = endpoint.counters.drops;
        endpoint.receive(packet, now, |_, _| panic!("an unsigned packet was delivered"));
        assert_eq!(endpoint.counters.drops, drops + 1);

        let Some((header, body)) = packet.split_first_chunk::<HEADER>() else { continue };
        let header: Header = bytemuck::cast(*header);
        // The signature is about to be replaced, so its first byte is free to move the clock.
        now += u64::from(packet[0]).pow(2) * MILLISECOND / 16;
        endpoint.receive(&signed(header, body), now, |source, message| {
            assert!((source as usize) < RANKS && message.len() <= usize::from(u16::MAX));
        });
        endpoint.settle(now);
        assert!(endpoint.incoming.lent() <= BUDGET + RANKS * (64 << 10));
    }
}

/// Counters are taken from their first values, so that small numbers are the plausible ones.
fn signed(header: Header, body: &[u8]) -> Vec<u8> {
    let is_data = header.kind == super::wire::Kind::Data as u8;
    let header = Header {
        number: header.number.wrapping_add(if is_data { FIRST_NUMBER } else { 0 }),
        ack: header.ack.wrapping_add(FIRST_NUMBER),
        serial: header.serial.wrapping_add(FIRST_NUMBER),
        ..header
    };
    [&Codec::new(header.source, &SECRET).seal(0, header, body)[..], body].concat()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn packet() -> impl Strategy<Value = Vec<u8>> {
        let number = || prop_oneof![9 => 0..12u32, 1 => any::<u32>()];
        let fields = (0..8u8, 0..4u32, [number(), number(), number()], 0..20u16, 0..60u16);
        (fields, any::<u64>(), vec(any::<u8>(), 0..30)).prop_map(|(fields, signature, body)| {
            let (kind, source, [number, ack, serial], offset, total) = fields;
            let unset = Header::default();
            let header =
                Header { signature, kind, source, number, ack, serial, offset, total, ..unset };
            [bytemuck::bytes_of(&header), &body].concat()
        })
    }

    proptest! {
        #[test]
        fn any_packets_are_taken_or_dropped(all in vec(packet(), 1..30)) {
            packets(&Vec::from_iter(all.iter().map(Vec::as_slice)));
        }
    }
}
