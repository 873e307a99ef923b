//! Strided and vector transfers. Both come down to runs of equal, evenly spaced elements.
//!
//! The local side is all in host memory, or all in one device segment of this rank.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use gasline_pshm::{Class, copy_strided};

use crate::am::{MAX_MEDIUM, Message};
use crate::device::Direction;
use crate::event::{Completion, Mode};
use crate::net::{MAX_PACKED_ELEMENT, Notice, Run, Target};
use crate::runtime::Runtime;
use crate::segment::{Location, Place};
use crate::thread::Thread;
use crate::{Error, Result};

/// The most elements in one run, so that a long one cannot overfill a queue.
const RUN_ELEMENTS: usize = 4096;

/// A block of elements in any number of dimensions. Strides are in bytes, of any sign and order.
#[derive(Debug, Clone, Copy)]
pub struct Strided<'a> {
    /// The first element here.
    pub local: *mut u8,
    /// For each dimension, the distance between elements here.
    pub local_strides: &'a [isize],
    /// The first element in the remote segment.
    pub address: usize,
    /// For each dimension, the distance between elements there.
    pub remote_strides: &'a [isize],
    /// The size of an element in bytes.
    pub element: usize,
    /// For each dimension, the number of elements.
    pub counts: &'a [usize],
}

/// Contiguous bytes, here or in a remote segment.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Piece {
    /// The first byte.
    pub address: usize,
    /// The number of bytes.
    pub len: usize,
}

#[derive(Clone, Copy)]
struct Dimension {
    count: usize,
    local: isize,
    remote: isize,
}

/// Joins what is contiguous on both sides. Returns the larger element and what is left.
fn simplify(block: &Strided<'_>) -> (usize, Vec<Dimension>) {
    let (mut element, mut dimensions) = (block.element, Vec::<Dimension>::new());
    for (index, &count) in block.counts.iter().enumerate().filter(|(_, count)| **count != 1) {
        let (local, remote) = (block.local_strides[index], block.remote_strides[index]);
        let follows =
            |stride: isize, count: usize, next| stride.checked_mul(count as isize) == Some(next);
        match dimensions.last_mut() {
            None if local == element as isize && remote == local => element *= count,
            Some(last)
                if follows(last.local, last.count, local)
                    && follows(last.remote, last.count, remote) =>
            {
                last.count *= count;
            }
            _ => dimensions.push(Dimension { count, local, remote }),
        }
    }
    (element, dimensions)
}

/// The runs of a block, with offsets from `origin` bytes before its first remote element.
fn strided_runs(block: &Strided<'_>, origin: usize) -> impl Iterator<Item = Run> + use<> {
    let (element, mut outer) = simplify(block);
    let inner = if outer.is_empty() || element > MAX_PACKED_ELEMENT {
        Dimension { count: 1, local: 0, remote: 0 }
    } else {
        outer.remove(0)
    };
    let rows = outer.iter().map(|dimension| dimension.count).product();
    let first = block.local;
    (0..rows).flat_map(move |mut row: usize| {
        let (mut local, mut offset) = (first, origin);
        for dimension in &outer {
            let index = (row % dimension.count) as isize;
            row /= dimension.count;
            local = local.wrapping_offset(dimension.local.wrapping_mul(index));
            offset = offset.wrapping_add_signed(dimension.remote * index);
        }
        let (local_stride, remote_stride) = (inner.local, inner.remote);
        let whole = Run { local, local_stride, offset, remote_stride, element, count: inner.count };
        whole.chunks(RUN_ELEMENTS)
    })
}

/// The runs that pair two lists of pieces, with offsets from `base`.
fn vector_runs(
    local: impl Iterator<Item = Piece>,
    remote: impl Iterator<Item = Piece>,
    base: usize,
) -> impl Iterator<Item = Run> {
    let mut local = local.filter(|piece| piece.len > 0).peekable();
    let mut remote = remote.filter(|piece| piece.len > 0).peekable();
    std::iter::from_fn(move || {
        let (here, there) = (local.peek_mut()?, remote.peek_mut()?);
        let len = here.len.min(there.len);
        let run = Run::contiguous(here.address as *mut u8, there.address - base, len);
        for piece in [here, there] {
            *piece = Piece { address: piece.address + len, len: piece.len - len };
        }
        local.next_if(|piece| piece.len == 0);
        remote.next_if(|piece| piece.len == 0);
        Some(run)
    })
}

fn first_local(mut runs: impl Iterator<Item = Run>) -> *const u8 {
    runs.next().map_or(std::ptr::null(), |run| run.local)
}

/// The least range that holds a block's remote elements, or `None` if it has none.
fn strided_extent(call: &str, block: &Strided<'_>) -> Result<Option<Piece>> {
    let levels = block.counts.len();
    if block.local_strides.len() != levels || block.remote_strides.len() != levels {
        return Err(Error::Invalid(format!("{call}: give one stride a side for each count")));
    }
    if block.element == 0 || block.counts.contains(&0) {
        return Ok(None);
    }
    let extent = || {
        let (mut address, mut len, mut total) = (block.address, block.element, block.element);
        for (&count, &stride) in block.counts.iter().zip(block.remote_strides) {
            let reach = stride.unsigned_abs().checked_mul(count - 1)?;
            address = address.checked_sub(if stride < 0 { reach } else { 0 })?;
            len = len.checked_add(reach)?;
            total = total.checked_mul(count).filter(|total| *total <= isize::MAX as usize)?;
        }
        Some(Piece { address, len })
    };
    extent().map(Some).ok_or_else(|| {
        Error::Invalid(format!(
            "{call}: counts {:?} with strides {:?} from address {:#x} reach outside any segment",
            block.counts, block.remote_strides, block.address
        ))
    })
}

/// The least range that holds the remote pieces, or `None` if they are all empty.
fn vector_extent(
    call: &str,
    local: impl Iterator<Item = Piece>,
    remote: impl Iterator<Item = Piece>,
) -> Result<Option<Piece>> {
    let here = local.fold(0, |total: usize, piece| total.saturating_add(piece.len));
    let (mut there, mut start, mut end) = (0usize, usize::MAX, 0);
    for piece in remote.filter(|piece| piece.len > 0) {
        there = there.saturating_add(piece.len);
        start = start.min(piece.address);
        end = end.max(piece.address.saturating_add(piece.len));
    }
    if here != there {
        return Err(Error::Invalid(format!(
            "{call}: the local pieces have {here} bytes and the remote ones {there}; make them equal"
        )));
    }
    Ok((there > 0).then(|| Piece { address: start, len: end - start }))
}

impl Runtime {
    /// Starts a strided put. `notice`, if any, is sent as a request once the data is there.
    ///
    /// # Safety
    /// As for [`put`](Self::put), for each element.
    pub unsafe fn put_strided(
        &'static self,
        to: Location,
        block: &Strided<'_>,
        notice: Option<Message<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "strided put";
        let extent = strided_extent(CALL, block)?;
        let runs = |start| strided_runs(block, block.address - start);
        // SAFETY: the runs lie in the extent, and the caller vouches for their local sides.
        unsafe { self.put_runs(CALL, (to, extent), runs, notice, completion) }
    }

    /// Starts a strided get.
    ///
    /// # Safety
    /// As for [`get`](Self::get), for each element.
    pub unsafe fn get_strided(
        &'static self,
        from: Location,
        block: &Strided<'_>,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "strided get";
        let extent = strided_extent(CALL, block)?;
        let runs = |start| strided_runs(block, block.address - start);
        // SAFETY: the runs lie in the extent, and the caller vouches for their local sides.
        unsafe { self.get_runs(CALL, (from, extent), runs, completion) }
    }

    /// Starts to copy the bytes of the `local` pieces to the `remote` ones, which may be cut
    /// differently. `notice`, if any, is sent as a request once the data is there.
    ///
    /// # Safety
    /// As for [`put`](Self::put), for each piece; and a clone of a list gives the same pieces.
    pub unsafe fn put_vector(
        &'static self,
        to: Location,
        remote: impl Iterator<Item = Piece> + Clone,
        local: impl Iterator<Item = Piece> + Clone,
        notice: Option<Message<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "vector put";
        let extent = vector_extent(CALL, local.clone(), remote.clone())?;
        let runs = |start| vector_runs(local.clone(), remote.clone(), start);
        // SAFETY: the runs lie in the extent, and the caller vouches for their local sides.
        unsafe { self.put_runs(CALL, (to, extent), runs, notice, completion) }
    }

    /// Starts to copy the bytes of the `remote` pieces to the `local` ones.
    ///
    /// # Safety
    /// As for [`get`](Self::get), for each piece; and a clone of a list gives the same pieces.
    pub unsafe fn get_vector(
        &'static self,
        local: impl Iterator<Item = Piece> + Clone,
        from: Location,
        remote: impl Iterator<Item = Piece> + Clone,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "vector get";
        let extent = vector_extent(CALL, local.clone(), remote.clone())?;
        let runs = |start| vector_runs(local.clone(), remote.clone(), start);
        // SAFETY: the runs lie in the extent, and the caller vouches for their local sides.
        unsafe { self.get_runs(CALL, (from, extent), runs, completion) }
    }

    /// `runs` is given the extent's first address, and counts offsets from there.
    unsafe fn put_runs<R: Iterator<Item = Run>>(
        &'static self,
        call: &'static str,
        (to, extent): (Location, Option<Piece>),
        runs: impl Fn(usize) -> R,
        notice: Option<Message<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client(call)?;
        self.topology.route(call, to.rank)?;
        notice.map(|message| message.check(call, MAX_MEDIUM)).transpose()?;
        if let (Some(message), Mode::Immediate) = (notice, completion.mode)
            && !self.has_room(to.rank, Class::Request, message.encode(self.rank).len())
        {
            return Err(Error::WouldBlock);
        }
        if let Some(extent) = extent {
            let ends = self.device_ends(call, to, || first_local(runs(extent.address)));
            let runs = runs(extent.address);
            if let Some(ends) = ends {
                // SAFETY: the caller vouches for the local side.
                return unsafe {
                    self.device_transfer((Direction::Put, ends), (extent, runs), notice, completion)
                };
            }
            match self.place(call, to, extent.address, extent.len)? {
                Place::Mapped(start) => runs.for_each(|run| {
                    let remote = (start.wrapping_add(run.offset), run.remote_stride);
                    // SAFETY: the extent is checked, and the caller vouches for the local side.
                    unsafe {
                        copy_strided(remote, (run.local, run.local_stride), run.element, run.count)
                    }
                }),
                Place::Far(target, start) => {
                    // One ordered stream is the cheapest way to put a notice after many pieces.
                    let key = target.key.filter(|_| notice.is_none());
                    let target = Target { key, packed: true, ..target };
                    let runs = runs.map(|run| Run { offset: start + run.offset, ..run });
                    let notice = notice.map(|message| {
                        Notice::Message(Class::Request, message.encode(self.rank).to_vec())
                    });
                    // SAFETY: as above.
                    return unsafe { self.net_put(target, runs, notice, completion) };
                }
            }
        }
        // As after a contiguous put.
        fence(Release);
        match notice {
            Some(message) if completion.mode == Mode::Immediate => {
                self.send_regardless(to.rank, Class::Request, message);
                Ok(())
            }
            Some(message) => self.request(to.rank, message, Mode::Wait),
            None => Ok(()),
        }
    }

    unsafe fn get_runs<R: Iterator<Item = Run>>(
        &'static self,
        call: &'static str,
        (from, extent): (Location, Option<Piece>),
        runs: impl Fn(usize) -> R,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client(call)?;
        let Some(extent) = extent else { return self.topology.route(call, from.rank).map(drop) };
        let ends = self.device_ends(call, from, || first_local(runs(extent.address)));
        let runs = runs(extent.address);
        if let Some(ends) = ends {
            // SAFETY: the caller vouches for the local side.
            return unsafe {
                self.device_transfer((Direction::Get, ends), (extent, runs), None, completion)
            };
        }
        match self.place(call, from, extent.address, extent.len)? {
            Place::Mapped(start) => runs.for_each(|run| {
                let remote = (start.wrapping_add(run.offset).cast_const(), run.remote_stride);
                // SAFETY: the extent is checked, and the caller vouches for the local side.
                unsafe {
                    copy_strided((run.local, run.local_stride), remote, run.element, run.count)
                }
            }),
            Place::Far(target, start) => {
                let target = Target { packed: true, ..target };
                let runs = runs.map(|run| Run { offset: start + run.offset, ..run });
                // SAFETY: as above.
                unsafe { self.net_get(target, runs, completion.done, completion.mode) }?;
            }
        }
        fence(Acquire);
        Ok(())
    }
}
