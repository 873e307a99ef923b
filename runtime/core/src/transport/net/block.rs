//! The elements of a strided transfer, as a [`scattered`](super::scattered) operation.
//!
//! A block is described by a count and a stride for each dimension. The bytes of an element stand as
//! the first, so a transfer can be cut along any dimension to fit a message.

use smallvec::SmallVec;

use super::peer::Destination;
use super::scattered::Scattered;
use super::serve::{MALFORMED, OUTSIDE, Refusal, segment, within};
use super::streams::Streams;
use super::wire::{At, Op};
use crate::Rank;
use crate::layout::{Block, Dimension, Direction, Piece, Position, Run};

/// One dimension of one side.
#[derive(Clone, Copy)]
pub struct Axis {
    pub count: usize,
    pub stride: isize,
}

/// The bytes of an axis in a description.
const AXIS: usize = size_of::<u32>() + size_of::<i64>();

/// Every dimension but the first and the last has two steps or more, so no message holds more.
const MOST_AXES: usize = 20;

/// One side of a block, in this process.
#[derive(Clone, Default)]
pub struct Side {
    pub address: usize,
    pub axes: SmallVec<[Axis; 4]>,
}

impl Side {
    /// The number of its bytes, unless that overflows.
    fn len(&self) -> Option<usize> {
        self.axes.iter().try_fold(1, |len: usize, axis| len.checked_mul(axis.count))
    }

    /// The transfer between this, as the remote side, and its bytes end to end at `packed`.
    fn against(&self, packed: *mut u8) -> Option<Block> {
        let mut volume = 1isize;
        let dimensions = self.axes.iter().map(|&Axis { count, stride }| {
            let packed_stride = volume;
            volume = volume.wrapping_mul(count as isize);
            Dimension::new(count, packed_stride, stride)
        });
        let mut block = Block::new();
        block.try_set_from(packed, Piece { address: self.address, len: 1 }, dimensions)?;
        Some(block)
    }

    /// Copies from `packed` to this for a put, and the other way for a get. Refuses if any of it lies
    /// outside `memory`.
    ///
    /// # Safety
    /// `packed` has all its bytes, and those of them that lie in `memory` are valid.
    unsafe fn copy(
        &self,
        direction: Direction,
        packed: *mut u8,
        memory: Piece,
    ) -> Result<(), Refusal> {
        let mut block = self.against(packed).ok_or(OUTSIDE)?;
        let Piece { address, len } = block.extent;
        memory.offset_of(address, len).ok_or(OUTSIDE)?;
        // SAFETY: the caller's promise.
        unsafe { block.copy(direction, address as *mut u8) };
        Ok(())
    }
}

/// For a side that a caller has vouched for.
const ANYWHERE: Piece = Piece { address: 0, len: usize::MAX };

/// What is still to be queued of a strided transfer.
pub(crate) struct Blocks {
    /// Those of the transfer, after one for the bytes of an element.
    dimensions: SmallVec<[Dimension; 7]>,
    /// The start of the current row of the dimension that is being cut, and the steps taken along it.
    row: Position,
    steps: usize,
    left: usize,
    /// The local side of the part that was described last.
    local: Side,
}

impl Blocks {
    /// None unless there are several elements, of at most `largest` bytes.
    pub fn new(block: &Block, largest: usize) -> Option<Self> {
        (!block.dimensions.is_empty() && block.element <= largest).then(|| {
            let bytes = Dimension::new(block.element, 1, 1);
            Self {
                dimensions: std::iter::once(bytes)
                    .chain(block.dimensions.iter().copied())
                    .collect(),
                row: Position { local: block.local, offset: 0 },
                steps: 0,
                left: block.len,
                local: Side::default(),
            }
        })
    }
}

impl Scattered for Blocks {
    fn left(&self) -> usize {
        self.left
    }

    fn describe(
        &mut self,
        direction: Direction,
        mut at: At,
        room: usize,
        description: &mut Vec<u8>,
    ) -> (Op, usize) {
        // A peer's room never changes, so each part is cut along the same dimension.
        let room = room - AXIS * self.dimensions.len().min(MOST_AXES);
        let mut level = 0;
        let mut volume = 1;
        while level + 1 < self.dimensions.len() && volume * self.dimensions[level].count <= room {
            volume *= self.dimensions[level].count;
            level += 1;
        }
        let (inner, rest) = self.dimensions.split_at_mut(level);
        let (cut, outer) = rest.split_first_mut().expect("the level is one of the dimensions");
        let count = (room / volume).min(cut.count - self.steps);
        let start = self.row.moved(cut, self.steps as isize);

        at.offset += start.offset as u64;
        self.local.address = start.local as usize;
        self.local.axes.clear();
        for dimension in inner.iter().chain([&Dimension::new(count, cut.local, cut.remote)]) {
            description.extend_from_slice(&(dimension.count as u32).to_le_bytes());
            description.extend_from_slice(&(dimension.remote as i64).to_le_bytes());
            self.local.axes.push(Axis { count: dimension.count, stride: dimension.local });
        }

        self.left -= count * volume;
        self.steps += count;
        if self.steps == cut.count {
            self.steps = 0;
            self.row = self.row.next(outer).unwrap_or(self.row);
        }
        let axes = level as u8 + 1;
        let op = match direction {
            Direction::Put => Op::PutBlock(at, axes),
            Direction::Get => Op::GetBlock(at, axes),
        };
        (op, count * volume)
    }

    unsafe fn collect(&mut self, to: *mut u8, _: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.local.copy(Direction::Get, to, ANYWHERE) }.expect("the local side is memory");
    }

    fn destination(&mut self, len: usize) -> (Destination, usize) {
        let after =
            |volume, axis: &Axis| (axis.stride == volume).then(|| volume * axis.count as isize);
        if self.local.axes.iter().try_fold(1, after).is_some() {
            return (Destination::Run(Run::contiguous(self.local.address as _, 0, len)), 0);
        }
        (Destination::Block(Landing::new(self.local.clone())), size_of::<Landing>())
    }
}

/// Where the data of a strided get goes.
pub struct Landing {
    side: Side,
    /// What has come so far, if the target's messages are too short for all of it.
    received: Vec<u8>,
}

impl Landing {
    pub fn new(side: Side) -> Box<Self> {
        Box::new(Self { side, received: Vec::new() })
    }

    /// Takes the next of the data, and returns whether that was the last.
    ///
    /// # Safety
    /// Its side is writable.
    pub unsafe fn store(&mut self, data: &[u8]) -> Result<bool, Refusal> {
        let len = self.side.len().ok_or(MALFORMED)?;
        let mut whole = data;
        if data.len() < len || !self.received.is_empty() {
            self.received.extend_from_slice(data);
            whole = &self.received;
        }
        if whole.len() != len {
            return if whole.len() < len { Ok(false) } else { Err(MALFORMED) };
        }
        // SAFETY: the caller's promise; and the data has the side's length, and is only read.
        unsafe { self.side.copy(Direction::Put, whole.as_ptr().cast_mut(), ANYWHERE) }
            .map(|()| true)
    }
}

impl Streams {
    /// Serves a block whose description, of this many `axes`, is at the front of `data`.
    pub(super) fn serve_block(
        &mut self,
        source: Rank,
        direction: Direction,
        at: At,
        axes: u8,
        mut data: &[u8],
    ) -> Result<(), Refusal> {
        let memory = segment(self.regions, at.region)?;
        let description = data.split_off(..usize::from(axes) * AXIS).ok_or(MALFORMED)?;
        let axis = |&[a, b, c, d, ref stride @ ..]: &[u8; AXIS]| Axis {
            count: u32::from_le_bytes([a, b, c, d]) as usize,
            stride: i64::from_le_bytes(*stride) as isize,
        };
        let side = Side {
            address: within(memory, at.offset, 0)? as usize,
            axes: description.as_chunks().0.iter().map(axis).collect(),
        };
        let len = side.len().ok_or(MALFORMED)?;
        // SAFETY: the memory is a segment, and the packed data has the side's length.
        unsafe {
            match direction {
                Direction::Put if len != data.len() => Err(MALFORMED),
                Direction::Put => side.copy(direction, data.as_ptr().cast_mut(), memory),
                Direction::Get => self.answer(source, len, |to| side.copy(direction, to, memory)),
            }
        }
    }
}
