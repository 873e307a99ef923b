//! Strided and vector transfers of any shape move the bytes that a plain loop would, on every path.

use fastrand::Rng;

use super::*;
use crate::Error;
use crate::raw::{Completion, Event, Mode, Piece, Strided};

/// The bytes of a rank's buffer, and of the part of a segment that it uses.
const ROOM: usize = 1 << 19;

/// Either side of each length at which a copy or a transfer changes its method.
const LENGTHS: [usize; 23] =
    [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 256, 257, 300, 2049, 4096, 4097, 8193];

/// A rank's own buffer, and what the next rank's segment should hold.
struct Model {
    node: Node,
    next: Rank,
    local: Vec<u8>,
    remote: Vec<u8>,
}

impl Model {
    fn new(node: Node) -> Self {
        let next = (node.rank + 1) % node.job.ranks;
        Self { node, next, local: pattern(node.rank, ROOM), remote: vec![0; ROOM] }
    }

    /// Makes a transfer with `start`, which should move each local byte of `pairs` to or from the
    /// remote one beside it.
    fn check(
        &mut self,
        is_put: bool,
        mode: Mode,
        pairs: impl Iterator<Item = (usize, usize)>,
        start: impl Fn(*mut u8, Completion<'_>) -> crate::Result<()>,
    ) {
        let runtime = self.node.runtime;
        let mut expected = self.local.clone();
        for (here, there) in pairs {
            if is_put {
                self.remote[there] = expected[here]
            } else {
                expected[here] = self.remote[there]
            }
        }
        let mut done = Event::new();
        let local = self.local.as_mut_ptr();
        let has_started = || match start(local, Completion { mode, ..Completion::new(&mut done) }) {
            Err(Error::WouldBlock) => false,
            other => other.map(|()| true).unwrap(),
        };
        runtime.wait_until(has_started).unwrap();
        runtime.wait(&done).unwrap();
        assert!(self.local == expected);
    }

    fn check_remote(&self) {
        let mut found = vec![0; ROOM];
        let address = self.node.address(self.next, 0);
        // SAFETY: the buffer has that length.
        unsafe {
            self.node.runtime.get_blocking(found.as_mut_ptr(), self.next.into(), address, ROOM)
        }
        .unwrap();
        assert!(found == self.remote);
    }
}

/// Strides in any order and of any sign, with or without gaps, and the offset of the first element.
fn spacing(random: &mut Rng, element: usize, counts: &[usize]) -> (Vec<isize>, usize) {
    let mut order = Vec::from_iter(0..counts.len());
    if random.bool() {
        random.shuffle(&mut order);
    }
    let mut strides = vec![0; counts.len()];
    let mut first = random.usize(..9);
    let mut span = element;
    for level in order {
        span += [0, 0, 1, 8][random.usize(..4)];
        strides[level] = span as isize;
        if random.u8(..4) == 0 {
            strides[level] *= -1;
            first += span * (counts[level] - 1);
        }
        span *= counts[level];
    }
    (strides, first)
}

#[test]
fn strided_transfers_have_any_dimensions() {
    for seed in 0..8 {
        let narrow_rank = (seed % 4 == 1).then_some(1);
        Job { ranks: 2, narrow_rank, ..Job::random(seed) }.run(move |node| {
            let mut random = Rng::with_seed(seed * 2 + u64::from(node.rank));
            let mut model = Model::new(node);
            for (round, element) in LENGTHS.into_iter().cycle().take(46).enumerate() {
                let mut counts = Vec::new();
                let mut left = ROOM / 2 / (element + 40);
                for _ in 0..random.usize(..10) {
                    counts.push([1, 2, 2, 3, 5, 17, 40][random.usize(..7)].min(left));
                    left /= counts[counts.len() - 1];
                }
                // At times the sides are alike, so that dimensions join.
                let mut same = random.clone();
                let (local_strides, here) = spacing(&mut random, element, &counts);
                let other = if round % 3 == 0 { &mut same } else { &mut random };
                let (remote_strides, there) = spacing(other, element, &counts);
                let place = |strides: &[isize], first: usize, mut index: usize| {
                    strides.iter().zip(&counts).fold(first, |offset, (stride, count)| {
                        let step = index % count;
                        index /= count;
                        offset.wrapping_add_signed(stride * step as isize)
                    })
                };
                let pairs = (0..counts.iter().product()).flat_map(|index| {
                    let here = place(&local_strides, here, index);
                    (here..here + element).zip(place(&remote_strides, there, index)..)
                });
                let is_put = round % 2 == 0;
                let mode = if random.bool() { Mode::Wait } else { Mode::Immediate };
                let at = model.next.into();
                let address = node.address(model.next, there);
                model.check(is_put, mode, pairs, |local, completion| {
                    let block = Strided {
                        local: local.wrapping_add(here),
                        local_strides: &local_strides,
                        address,
                        remote_strides: &remote_strides,
                        element,
                        counts: &counts,
                    };
                    // SAFETY: the elements lie in the buffer, which outlasts the transfer.
                    unsafe {
                        match is_put {
                            true => node.runtime.put_strided(at, &block, None, completion),
                            false => node.runtime.get_strided(at, &block, completion),
                        }
                    }
                });
            }
            model.check_remote();
        });
    }
}

/// Cuts `total` bytes into pieces that lie apart, in any order, with offsets for addresses.
fn cut(random: &mut Rng, total: usize, each: usize) -> Vec<Piece> {
    let style = random.u8(..4);
    let mut pieces = Vec::new();
    let mut left = total;
    let mut address = random.usize(..9);
    while left > 0 {
        let len = match style {
            0 => total,
            1 => each,
            2 => random.usize(..=2 * each),
            _ if pieces.len() == 3 => total / 2,
            _ => each,
        };
        let len = len.min(left);
        pieces.push(Piece { address, len });
        address += len + random.usize(..2);
        left -= len;
    }
    random.shuffle(&mut pieces);
    pieces
}

#[test]
fn the_sides_of_a_vector_transfer_are_cut_anyhow() {
    for seed in 0..8 {
        let narrow_rank = (seed % 4 == 1).then_some(1);
        Job { ranks: 2, narrow_rank, ..Job::random(seed) }.run(move |node| {
            let mut random = Rng::with_seed(seed * 2 + u64::from(node.rank));
            let mut model = Model::new(node);
            for (round, each) in LENGTHS.into_iter().cycle().take(46).enumerate() {
                let total = each * [1, 2, 50, 9000][random.usize(..4)].min(ROOM / 4 / each);
                let here = cut(&mut random, total, each);
                let there = cut(&mut random, total, each);
                let bytes = |piece: &Piece| piece.address..piece.address + piece.len;
                let pairs = here.iter().flat_map(bytes).zip(there.iter().flat_map(bytes));
                let is_put = round % 2 == 0;
                let mode = if random.bool() { Mode::Wait } else { Mode::Immediate };
                let at = model.next.into();
                let segment = node.address(model.next, 0);
                let from =
                    |base| move |piece: &Piece| Piece { address: base + piece.address, ..*piece };
                model.check(is_put, mode, pairs, |local, completion| {
                    let local = here.iter().map(from(local as usize));
                    let remote = there.iter().map(from(segment));
                    // SAFETY: the pieces lie in the buffer, which outlasts the transfer.
                    unsafe {
                        match is_put {
                            true => node.runtime.put_vector(at, remote, local, None, completion),
                            false => node.runtime.get_vector(local, at, remote, completion),
                        }
                    }
                });
            }
            model.check_remote();
        });
    }
}

#[test]
fn one_piece_outside_the_segment_stops_them_all() {
    for pshm_size in [1, 2] {
        Job { pshm_size, ..Job::new(2, Progress::Runtime) }.run(|node| {
            let mut model = Model::new(node);
            let at = model.next.into();
            let start = node.address(model.next, 0);
            let local = model.local.as_mut_ptr();
            let mut done = Event::new();
            for address in [start - 1, start + SEGMENT - 7, 0, usize::MAX] {
                let remote = [start, address, start + 8].map(|address| Piece { address, len: 8 });
                let whole = std::iter::once(Piece { address: local as usize, len: 24 });
                let completion = Completion::new(&mut done);
                // SAFETY: the buffer is long enough.
                let put = unsafe {
                    node.runtime.put_vector(at, remote.into_iter(), whole, None, completion)
                };
                assert!(matches!(put, Err(Error::OutsideSegment { .. })), "{put:?}");
            }
            for stride in [-1, SEGMENT as isize - 7, isize::MAX, isize::MIN] {
                let block = Strided {
                    local,
                    local_strides: &[8],
                    address: start,
                    remote_strides: &[stride],
                    element: 8,
                    counts: &[2],
                };
                // SAFETY: the buffer is long enough.
                let put = unsafe {
                    node.runtime.put_strided(at, &block, None, Completion::new(&mut done))
                };
                assert!(
                    matches!(put, Err(Error::OutsideSegment { .. } | Error::Invalid(_))),
                    "{put:?}"
                );
            }
            model.check_remote();
        });
    }
}
