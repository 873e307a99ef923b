//! Every shape of transfer between every pair of memories, checked byte for byte against a model.

use gasline::raw::{Completion, Event, Location, Piece, Runtime, Strided};

use crate::client::*;

/// Each memory is a source of this size and then a destination.
const HALF: usize = 5 << 20;

/// A count, and its strides in the source and the destination.
type Level = (usize, isize, isize);

/// Elements in up to two dimensions.
struct Shape {
    from: usize,
    to: usize,
    element: usize,
    levels: Vec<Level>,
    as_vector: bool,
}

impl Shape {
    /// The offsets of each element in the source and the destination.
    fn elements(&self) -> Vec<(usize, usize)> {
        self.levels.iter().fold(vec![(self.from, self.to)], |inner, &(count, from, to)| {
            let shifted = |index: isize| {
                let shift = move |at: usize, stride| at.wrapping_add_signed(index * stride);
                inner.iter().map(move |pair| (shift(pair.0, from), shift(pair.1, to)))
            };
            (0..count as isize).flat_map(shifted).collect()
        })
    }
}

/// Shapes whose destinations lie apart, at odd offsets.
fn shapes(seed: u64) -> Vec<Shape> {
    let mut random = fastrand::Rng::with_seed(seed);
    let contiguous = [1, 7, 8, 4097, 16384, 16385, 70_001, (2 << 20) + 3].map(|len| (len, vec![]));
    let strided = [
        (8, vec![(5000, 24, 16)]),
        (3, vec![(17, 5, 3), (9, 100, 61)]),
        (1001, vec![(1100, 1003, 1001)]),
        (12, vec![(40, -20, -12)]),
        (4, vec![(600, 8, -4)]),
        (5, vec![(9, 0, 7)]),
        (2, vec![(20, 60, 2), (30, 2, 41)]),
        (9, vec![(2, (1 << 20) + 1, 11)]),
    ];
    let plain = contiguous.into_iter().chain(strided).map(|shape| (shape, false));
    let vectors = [((33, vec![(7, 40, 35), (90, 301, 290)]), true), ((300_000, vec![]), true)];
    let mut end = 0;
    let place = |((element, levels), as_vector): ((usize, Vec<Level>), bool)| {
        let reach = |stride: fn(&Level) -> isize, sign: isize| -> usize {
            levels.iter().map(|level| (level.0 - 1) * (sign * stride(level)).max(0) as usize).sum()
        };
        let from = reach(|level| level.1, -1) + random.usize(..1 << 20);
        let to = end + random.usize(1..64) + reach(|level| level.2, -1);
        end = to + reach(|level| level.2, 1) + element;
        Shape { from, to, element, levels, as_vector }
    };
    let shapes = plain.chain(vectors).map(place).collect();
    assert!(end < HALF);
    shapes
}

fn start(
    runtime: &'static Runtime,
    (shape, is_put): (&Shape, bool),
    local: Memory,
    (at, base): (Location, usize),
    done: &mut Event,
) {
    let sides = |from: isize, to: isize| if is_put { (from, to) } else { (to, from) };
    let addresses = |(from, to): (usize, usize)| {
        let (here, there) = sides(from as isize, (HALF + to) as isize);
        (local.at(here as usize), base + there as usize)
    };
    let (here, address) = addresses((shape.from, shape.to));
    let (len, completion) = (shape.element, Completion::new(done));
    let counts: Vec<usize> = shape.levels.iter().map(|level| level.0).collect();
    let strides: (Vec<_>, Vec<_>) =
        shape.levels.iter().map(|level| sides(level.1, level.2)).unzip();
    let (local_strides, remote_strides) = (&strides.0[..], &strides.1[..]);
    let block = Strided {
        local: here,
        local_strides,
        address,
        remote_strides,
        element: len,
        counts: &counts,
    };
    // SAFETY: the shapes lie in their halves, which are left alone until the event is done.
    let started = unsafe {
        if shape.as_vector {
            let ends: Vec<_> = shape.elements().into_iter().map(addresses).collect();
            // The local pieces are cut differently from the remote ones.
            let halves = |at: usize| {
                [(at, 1), (at + 1, len - 1)].map(|(address, len)| Piece { address, len })
            };
            let here = ends.iter().flat_map(|end| halves(end.0 as usize));
            let there = ends.iter().map(|end| Piece { address: end.1, len });
            match is_put {
                true => runtime.put_vector(at, there, here, None, completion),
                false => runtime.get_vector(here, at, there, completion),
            }
        } else {
            match (is_put, counts.is_empty()) {
                (true, true) => runtime.put_from_any(at, address, here, len, completion),
                (false, true) => runtime.get_into_any(here, at, address, len, completion),
                (true, false) => runtime.put_strided(at, &block, None, completion),
                (false, false) => runtime.get_strided(at, &block, completion),
            }
        }
    };
    started.unwrap();
}

pub fn every_direction() {
    let runtime = join(2 * HALF);
    let adopted = on_stream(|cuda, _| cuda.allocate(2 * HALF + 100).unwrap()) + 13;
    // SAFETY: the allocation is never freed.
    let adopted = unsafe { runtime.adopt_device_segment(device(), adopted as *mut u8, 2 * HALF) };
    let private = vec![0u8; 2 * HALF].leak().as_mut_ptr() as usize;
    let memories = [
        ("attached", Memory::attached(runtime)),
        ("created host", publish(runtime, &runtime.create_segment(2 * HALF).unwrap())),
        ("device", Memory::on_device(runtime, 2 * HALF)),
        ("adopted device", publish(runtime, &adopted.unwrap())),
        ("private", Memory { base: private, endpoint: 0, on_device: false }),
    ];
    // Each memory of each rank has its own window on these bytes.
    let noise = random(7, HALF + 1000);
    let source = |rank: u32, memory: usize| &noise[rank as usize * 8 + memory..][..HALF];
    for (index, (_, memory)) in memories.iter().enumerate() {
        memory.write(0, source(runtime.rank(), index));
    }

    let pairs = [(0, 2), (4, 3), (1, 3), (2, 0), (3, 1), (2, 3)];
    let mut seed = 0;
    for (peer, visitor) in [(runtime.rank(), runtime.rank()), (next(runtime), previous(runtime))] {
        for ((here, there), is_put) in
            pairs.into_iter().flat_map(|pair| [(pair, true), (pair, false)])
        {
            seed += 1;
            let (shapes, local, remote) = (shapes(seed), memories[here].1, memories[there].1);
            let (destination, source) =
                if is_put { (remote, source(visitor, here)) } else { (local, source(peer, there)) };
            let mut expected = vec![POISON; HALF];
            destination.write(HALF, &expected);
            barrier(runtime);
            // Some transfers share an event, and more have their own than a thread has streams.
            let mut events = vec![Event::new(); shapes.len()];
            for (index, shape) in shapes.iter().enumerate() {
                let done = &mut events[if seed % 4 < 2 { index } else { index % 2 }];
                start(runtime, (shape, is_put), local, remote.of(runtime, peer), done);
            }
            events.iter().for_each(|done| runtime.wait(done).unwrap());
            if is_put {
                barrier(runtime);
            }
            for shape in &shapes {
                for (from, to) in shape.elements() {
                    expected[to..][..shape.element]
                        .copy_from_slice(&source[from..][..shape.element]);
                }
            }
            let verb = if is_put { "put to" } else { "get from" };
            let what = format!("{}, {verb} {} of rank {peer}", memories[here].0, memories[there].0);
            destination.check(HALF, &expected, &what);
        }
    }
    runtime.finish().unwrap();
}

/// Transfers across the place where two page-locked parts of a large host segment meet.
pub fn large_segment() {
    const LEN: usize = 300_000;
    const START: usize = (64 << 20) - LEN / 2 - 1;
    let runtime = join(1100 << 20);
    let (host, gpu) = (Memory::attached(runtime), Memory::on_device(runtime, LEN));
    host.write(START, &random(runtime.rank().into(), LEN));
    let (at, address) = gpu.of(runtime, next(runtime));
    // SAFETY: both ranges are in their segments, here and below.
    unsafe { runtime.put_blocking(at, address, host.at(START), LEN) }.unwrap();
    barrier(runtime);
    gpu.check(0, &random(previous(runtime).into(), LEN), "a put across parts");

    host.write(START, &vec![POISON; LEN]);
    barrier(runtime);
    let (at, base) = host.of(runtime, previous(runtime));
    let (local_strides, remote_strides, counts) = (&[1000], &[1000], &[LEN / 1000]);
    let (local, address) = (gpu.at(0), base + START);
    let rows = Strided { local, local_strides, address, remote_strides, element: 999, counts };
    // SAFETY: as above.
    complete(runtime, |done| unsafe { runtime.put_strided(at, &rows, None, done) }).unwrap();
    barrier(runtime);
    let mut expected = random(runtime.rank().into(), LEN);
    expected.iter_mut().skip(999).step_by(1000).for_each(|byte| *byte = POISON);
    host.check(START, &expected, "rows across parts");
    runtime.finish().unwrap();
}

/// Many small transfers with one event, which share chunks where they are staged.
pub fn batches() {
    const PIECE: usize = 1001;
    const LEN: usize = 6000 * PIECE;
    let runtime = join(LEN);
    let (host, gpu) = (Memory::attached(runtime), Memory::on_device(runtime, LEN));
    let (at, base) = gpu.of(runtime, next(runtime));
    let sent = |rank: u32| random(rank.into(), LEN);
    let [mut put, mut got] = [Event::new(), Event::new()];
    host.write(0, &sent(runtime.rank()));
    for offset in (0..LEN).step_by(PIECE) {
        // SAFETY: both ranges are in their segments.
        unsafe {
            runtime.put(at, base + offset, host.at(offset), PIECE, Completion::new(&mut put))
        }
        .unwrap();
    }
    runtime.wait(&put).unwrap();
    host.write(0, &vec![POISON; LEN]);
    for offset in (0..LEN).step_by(PIECE).rev() {
        // SAFETY: as above.
        unsafe {
            runtime.get(host.at(offset), at, base + offset, PIECE, Completion::new(&mut got))
        }
        .unwrap();
    }
    runtime.wait(&got).unwrap();
    host.check(0, &sent(runtime.rank()), "what was read back");
    barrier(runtime);
    gpu.check(0, &sent(previous(runtime)), "what was put");
    runtime.finish().unwrap();
}
