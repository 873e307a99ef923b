//! Cutting a transfer into pieces that each fit a staging buffer.

use crate::layout::{Pair, Span};

/// The most spans in a chunk, so that their description fits one message.
pub(super) const MAX_SPANS: usize = 512;

/// The two sides of a chunk. Their bytes correspond in order.
#[derive(Debug, Default)]
pub(super) struct Chunk {
    pub local: Vec<Span>,
    pub remote: Vec<Span>,
}

/// The first `count` elements of a span, or the first `element` bytes of its first.
fn front(span: Span, element: usize, count: usize) -> Span {
    Span { element, count, ..span }.flattened()
}

/// The chunks of `pairs`, of at most `most` bytes each.
pub(super) fn cut(pairs: Vec<Pair>, most: usize) -> impl Iterator<Item = Chunk> {
    let mut pairs = pairs.into_iter().peekable();
    // How much has been taken of the first element of the first pair.
    let mut taken = 0;
    std::iter::from_fn(move || {
        let mut chunk = Chunk::default();
        let mut room = most;
        while let Some(pair) =
            pairs.peek_mut().filter(|_| room > 0 && chunk.local.len() < MAX_SPANS)
        {
            let whole = pair.local.element;
            let (element, count) = match room / whole {
                fit @ 1.. if taken == 0 => (whole, fit.min(pair.local.count)),
                _ => (room.min(whole - taken), 1),
            };
            let is_end_of_element = taken + element == whole;
            for (span, side) in
                [(&mut pair.local, &mut chunk.local), (&mut pair.remote, &mut chunk.remote)]
            {
                side.push(front(Span { address: span.address + taken, ..*span }, element, count));
                if is_end_of_element {
                    *span = Span { address: span.at(count), count: span.count - count, ..*span };
                }
            }
            taken = if is_end_of_element { 0 } else { taken + element };
            room -= element * count;
            pairs.next_if(|pair| pair.local.count == 0);
        }
        (room < most).then_some(chunk)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::layout::{Run, pairs};

    const ORIGIN: usize = 1 << 30;

    fn bytes(span: Span) -> impl Iterator<Item = usize> {
        (0..span.count).flat_map(move |index| span.at(index)..span.at(index) + span.element)
    }

    fn any_run() -> impl Strategy<Value = Run> {
        let side = || (1000..1012usize, -6..7isize);
        (side(), side(), 0..6usize, 1..5usize).prop_map(|(local, remote, element, count)| Run {
            local: local.0 as *mut u8,
            local_stride: local.1,
            offset: remote.0,
            remote_stride: remote.1,
            element,
            count,
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn chunks_move_the_same_bytes_as_their_runs(
            runs in proptest::collection::vec(any_run(), 0..12),
            most in 1..40usize,
        ) {
            let expected: Vec<_> = runs.iter().flat_map(|run| {
                let side = |address, stride| Span { address, stride, element: run.element, count: run.count };
                let remote = side(ORIGIN + run.offset, run.remote_stride);
                bytes(side(run.local as usize, run.local_stride)).zip(bytes(remote))
            }).collect();
            let mut moved = Vec::new();
            for Chunk { local, remote } in cut(pairs(runs.into_iter(), ORIGIN), most) {
                let [local, remote] = [local, remote].map(|side| Vec::from_iter(side.into_iter().flat_map(bytes)));
                prop_assert!(local.len() == remote.len() && local.len() <= most);
                moved.extend(local.into_iter().zip(remote));
            }
            prop_assert_eq!(moved, expected);
        }
    }
}
