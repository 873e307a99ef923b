//! What every provider must carry.

use gasline_conduit::{Atomic, AtomicOp, AtomicType, Channel, Posted};

use super::job::{self, Node, SEGMENT};

const RANKS: u32 = 3;
/// Either side of the stage, a small bounce buffer, and all the lanes of large ones.
const SIZES: [usize; 9] = [1, 8, 256, 257, 4096, 4097, 70_001, 262_145, 400_000];
static READ_ONLY: [u8; 5000] = [0x5a; 5000];

/// Runs everything with ordinary buffers, then with the smallest.
pub fn check(native_atomics: Option<bool>) {
    for small_buffers in [false, true] {
        job::run(RANKS as usize, small_buffers, |mut node| {
            messages(&mut node);
            transfers(&mut node);
            small_puts(&mut node);
            mixed_puts(&mut node);
            assert!(!small_buffers || node.counter("bounced_bytes") > 0);
            let native = node.rdma().has_atomic(AtomicType::U64, AtomicOp::Add);
            assert!(native_atomics.is_none_or(|expected| native == expected));
            if native {
                atomics(&mut node);
            }
            node.until(|node| node.conduit.is_drained());
            node.meet();
        });
    }
}

/// Three channels of two ranks run at once. Each has its own part of segments that all register.
pub fn channels() {
    const LEN: usize = 300_000;
    let segments = &job::segments(2);
    let channel = |index| {
        job::run_channel(segments, false, Channel { index, count: 3 }, |mut node| {
            let peer = 1 - node.rank;
            let to = node.remote(peer, index * LEN);
            for round in 0..10 {
                let data = pattern(10 * index + round, LEN);
                // SAFETY: `data` outlives the put.
                node.post(|rdma| unsafe { rdma.try_put(to, data.as_ptr(), LEN, None, 0) });
                node.complete(1);
                assert!(node.peek(peer, to.offset, LEN) == data);
                node.send(peer, &data[..1000]);
                node.until(|node| !node.seen.messages.is_empty());
                assert!(node.seen.messages.pop_front() == Some((peer, data[..1000].to_vec())));
            }
            node.meet();
        })
    };
    std::thread::scope(|scope| (0..3).for_each(|index| _ = scope.spawn(move || channel(index))));
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (seed + at + at / 251) as u8).collect()
}

/// Every rank streams to every other, mixing injected and buffered sizes.
fn messages(node: &mut Node) {
    let sizes = [0, 1, 64, 65, 257, node.conduit.max_message(0), 7, 1000];
    let message = |source: u32, n: usize| pattern(source as usize + n, sizes[n % sizes.len()]);
    let (me, count) = (node.rank, 80);
    for n in 0..count {
        (0..RANKS).filter(|peer| *peer != me).for_each(|peer| node.send(peer, &message(me, n)));
    }
    node.until(|node| node.seen.messages.len() == count * (RANKS as usize - 1));
    let mut next = [0; RANKS as usize];
    for (source, bytes) in node.seen.messages.drain(..) {
        assert!(bytes == message(source, next[source as usize]), "{source}: {next:?}");
        next[source as usize] += 1;
    }
    let inject = std::env::var("GASLINE_OFI_INJECT").as_deref() != Ok("0");
    let injected = node.counter("injected_sends");
    assert!(if inject { injected >= count as u64 } else { injected == 0 }, "{injected}");
    assert!(node.counter("buffered_sends") >= count as u64 / 2);
}

/// A put is in the target's memory the moment that it completes, whatever its source.
fn transfers(node: &mut Node) {
    let (me, peer) = (node.rank, (node.rank + 1) % RANKS);
    let (to, own) = (node.remote(peer, 3), node.pointer(me, SEGMENT / 2));
    let key = node.own_key();
    for len in SIZES {
        let (data, mut back) = (pattern(len, len), vec![0; len]);
        let mut source = data.clone();
        // SAFETY: here and below, each buffer outlives its operation and is long enough.
        if node.post(|rdma| unsafe { rdma.try_put(to, source.as_ptr(), len, None, 0) })
            == Posted::Copied
        {
            source.fill(0);
        }
        node.complete(1);
        assert!(node.peek(peer, 3, len) == data, "put of {len}");
        for (ticket, (destination, key)) in (0..).zip([(back.as_mut_ptr(), None), (own, key)]) {
            // SAFETY: as above.
            node.post(|rdma| unsafe { rdma.try_get(to, destination, len, key, ticket) });
        }
        node.complete(2);
        assert!(back == data && node.peek(me, SEGMENT / 2, len) == data, "get of {len}");
        let shifted = node.remote(peer, 8);
        // SAFETY: as above.
        node.post(|rdma| unsafe { rdma.try_put(shifted, own, len, key, 0) });
        node.complete(1);
        assert!(node.peek(peer, 8, len) == data, "put of {len} from the segment");
    }
    // SAFETY: as above.
    node.post(|rdma| unsafe { rdma.try_put(to, READ_ONLY.as_ptr(), READ_ONLY.len(), None, 0) });
    node.complete(1);
    assert!(node.peek(peer, 3, READ_ONLY.len()) == READ_ONLY);
    node.meet();
}

/// A burst of small puts, some adjacent and some apart, shares writes.
fn small_puts(node: &mut Node) {
    let (peer, count, before) = ((node.rank + 1) % RANKS, 600, node.counter("rdma_writes"));
    let offset = |n: u64| (n / 3 * 64 + n % 3 * 8) as usize;
    for n in 0..count {
        let (to, value) = (node.remote(peer, offset(n)), (!n).to_ne_bytes());
        // SAFETY: the source is copied, as is asserted.
        let posted = node.post(|rdma| unsafe { rdma.try_put(to, value.as_ptr(), 8, None, n) });
        assert_eq!(posted, Posted::Copied);
    }
    node.complete(count);
    (0..count).for_each(|n| assert_eq!(node.peek(peer, offset(n), 8), (!n).to_ne_bytes()));
    assert!(node.counter("rdma_writes") - before <= count / 2);
    node.meet();
}

/// A burst of larger puts, which some providers merge, with small ones between them.
fn mixed_puts(node: &mut Node) {
    const LENGTHS: [usize; 11] = [257, 3000, 256, 8, 700, 700, 700, 700, 700, 100, 5000];
    let (peer, data) =
        ((node.rank + 1) % RANKS, Vec::from_iter((0..6000).map(|n| (n % 251) as u8)));
    for (n, len) in LENGTHS.into_iter().enumerate() {
        let to = node.remote(peer, n * 5001);
        // SAFETY: the data outlasts the completions.
        node.post(|rdma| unsafe { rdma.try_put(to, data[n..].as_ptr(), len, None, n as u64) });
    }
    node.complete(LENGTHS.len() as u64);
    for (n, len) in LENGTHS.into_iter().enumerate() {
        assert!(node.peek(peer, n * 5001, len) == data[n..][..len], "put {n}");
    }
    node.meet();
}

/// Each operation on each type, on a peer's word and on this rank's own.
fn atomics(node: &mut Node) {
    use AtomicOp::*;
    use AtomicType::*;
    // The operation, its operand and comparand, and the word afterwards.
    let steps = [
        (Set, 6, 0, 6),
        (Add, 4, 0, 10),
        (Sub, 3, 0, 7),
        (Mul, 2, 0, 14),
        (Min, 9, 0, 9),
        (Max, 12, 0, 12),
        (CompareSwap, 1, 11, 12),
        (CompareSwap, 13, 12, 13),
        (Get, 0, 0, 13),
        (And, 7, 0, 5),
        (Or, 3, 0, 7),
        (Xor, 5, 0, 2),
    ];
    for (ty, owner) in AtomicType::ALL.into_iter().flat_map(|ty| (0..RANKS).map(move |it| (ty, it)))
    {
        let bits = |value: u8| match ty {
            F32 => f32::from(value).to_bits().into(),
            F64 => f64::from(value).to_bits(),
            _ => value.into(),
        };
        let bytes = |value| bits(value).to_ne_bytes()[..ty.size()].to_vec();
        let offset = SEGMENT - 64 * (1 + node.rank as usize) + 8 * ty as usize;
        let (at, mut before) = (node.remote(owner, offset), 0);
        let count = if matches!(ty, F32 | F64) { 9 } else { steps.len() };
        for &(op, operand, comparand, after) in &steps[..count] {
            // A provider's minimum and maximum would lose a NaN.
            let is_offered = !matches!((ty, op), (F32 | F64, Min | Max));
            assert_eq!(node.rdma().has_atomic(ty, op), is_offered, "{ty:?} {op:?}");
            let op = if is_offered { op } else { Set };
            let atomic = Atomic { ty, op, operand: bits(operand), comparand: bits(comparand) };
            let mut old = vec![0xff; ty.size()];
            // SAFETY: `old` outlives the operation.
            node.post(|rdma| unsafe { rdma.try_atomic(at, atomic, old.as_mut_ptr(), 0) });
            node.complete(1);
            let now = node.peek(owner, offset, ty.size());
            assert_eq!((old, now), (bytes(before), bytes(after)), "{atomic:?}");
            before = after;
        }
    }
}
