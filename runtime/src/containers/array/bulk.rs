//! Copies between a buffer and many elements of an array, on any members.

use std::sync::atomic::Ordering::AcqRel;
use std::sync::atomic::fence;

use bytemuck::Pod;
use gasline_core::extension::{Awaited, Direction, Extension, placed};
use gasline_pshm::{Spaced, copy, copy_strided};

use super::DistArray;
use super::layout::Layout;
use crate::checks::check_index;
use crate::job::activity::{client, is_client, is_open};
use crate::job::team::Team;
use crate::memory::allocation::Part;
use crate::raw::{Completion, Piece, Runtime, Strided};
use crate::{Error, Result};

/// How many indices a gather or scatter sorts by owner at a time, so that they stay in cache.
const WINDOW: usize = 1 << 14;

/// How many such windows are in flight.
const WINDOWS_AHEAD: usize = 8;

/// Returns the destination and the source.
#[inline(always)]
fn ends<P>(direction: Direction, local: P, remote: P) -> (P, P) {
    match direction {
        Direction::Get => (local, remote),
        Direction::Put => (remote, local),
    }
}

impl<T: Pod> DistArray<T> {
    /// A thread that may not communicate may still reach the elements of this rank.
    #[track_caller]
    fn check_reach(
        &self,
        call: &'static str,
        mut indices: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let is_own = |index| self.layout.locate(index).0 == self.shared.team().rank();
        client(call).or_else(|refusal| if indices.all(is_own) { Ok(()) } else { Err(refusal) })
    }

    /// # Safety
    /// `buffer` is readable, and for a get writable.
    #[track_caller]
    pub(super) unsafe fn copy_range(
        &self,
        call: &'static str,
        direction: Direction,
        start: usize,
        buffer: *mut [T],
    ) -> Result<()> {
        let end = start.saturating_add(buffer.len());
        let len = self.len();
        if end > len {
            return Err(Error::BadRange { call: placed(call), start, end, len });
        }
        let runs = self.layout.runs(start..end);
        let runtime = self.shared.team().runtime;
        self.check_reach(call, runs.iter().map(|(first, _)| *first))?;
        let mut done = Awaited::new(runtime.waiter());
        let element = size_of::<T>();
        for (first, count) in runs {
            let (rank, offset) = self.layout.locate(first);
            let remote = self.shared.on(rank)?.slice(offset..offset + count)?.start;
            let local = buffer.cast::<T>().wrapping_add(first - start).cast();
            let strides = [element * self.layout.stride(), element].map(|bytes| bytes as isize);
            let block = Strided {
                local,
                local_strides: &strides[..1],
                address: remote.address,
                remote_strides: &strides[1..],
                element,
                counts: &[count],
            };
            let at = remote.owner.into();
            let completion = Completion::new(&mut done.0);
            // SAFETY: the run lies in the buffer and in the part, and `done` waits when dropped.
            unsafe {
                match direction {
                    _ if remote.is_this_ranks() => {
                        let here = Spaced { start: local, stride: strides[0] };
                        let there = Spaced { start: remote.address as _, stride: strides[1] };
                        let (to, from) = ends(direction, here, there);
                        let is_whole = strides[0] == strides[1];
                        let (len, count) =
                            if is_whole { (element * count, 1) } else { (element, count) };
                        copy_strided(to, from, len, count);
                    }
                    Direction::Get => runtime.get_strided(at, &block, completion)?,
                    Direction::Put => runtime.put_strided(at, &block, None, completion)?,
                }
            }
        }
        fence(AcqRel);
        Ok(())
    }

    /// # Safety
    /// `values` has an element for each index, readable and for a get writable.
    #[inline(always)]
    #[track_caller]
    pub(super) unsafe fn copy_indexed(
        &self,
        call: &'static str,
        direction: Direction,
        indices: &[usize],
        values: *mut T,
    ) -> Result<()> {
        let team = self.shared.team();
        let allocation = &self.shared.allocation;
        let is_plain_get = direction == Direction::Get && is_client() && is_open();
        if !is_plain_get {
            // A call that is refused must have written nothing.
            check_index(call, indices.iter().copied().max().unwrap_or(0), self.len().max(1))?;
            self.check_reach(call, indices.iter().copied())?;
        }
        let parts = allocation.parts(call)?;
        let only_own = !is_plain_get && client(call).is_err();
        if only_own || parts.iter().all(|part| part.mapped != 0) {
            for (position, index) in indices.iter().enumerate() {
                check_index(call, *index, self.len())?;
                let (rank, offset) = self.layout.locate(*index);
                let mapped = (parts[rank as usize].mapped as *mut T).wrapping_add(offset);
                // SAFETY: the element is in the array, and its part is this rank's or is mapped.
                unsafe { copy_one(direction, values.add(position), mapped) };
            }
        } else {
            let count = indices.len().div_ceil(WINDOW).min(WINDOWS_AHEAD);
            let mut windows = Vec::from_iter((0..count).map(|_| Window::new(team)));
            for (indices, number) in indices.chunks(WINDOW).zip(0..) {
                let window = &mut windows[number % WINDOWS_AHEAD];
                // SAFETY: the caller's promise.
                unsafe { window.finish(direction) }?;
                window.sort(call, &self.layout, indices)?;
                // SAFETY: the caller's promise, and the offsets are those of the array's elements.
                unsafe { window.start(direction, parts, values.add(number * WINDOW)) }?;
            }
            for window in &mut windows {
                // SAFETY: the caller's promise.
                unsafe { window.finish(direction) }?;
            }
        }
        fence(AcqRel);
        Ok(())
    }
}

/// # Safety
/// Each side is one element.
#[inline(always)]
unsafe fn copy_one<T>(direction: Direction, local: *mut T, remote: *mut T) {
    let (to, from) = ends(direction, local, remote);
    // SAFETY: the caller's promise.
    unsafe { copy(to.cast(), from.cast(), size_of::<T>()) }
}

/// Some indices of a gather or scatter, sorted by owner. A branch on each one's owner would be
/// mispredicted, and the network takes one long local piece faster than many short ones.
struct Window<T> {
    /// First, so that it is dropped before the buffers.
    done: Awaited<'static>,
    runtime: &'static Runtime,
    /// For each member, the offsets of its elements there, above their positions in the window.
    places: Vec<Vec<usize>>,
    /// The elements of the members that are not mapped here, one member's after another's.
    far: Vec<T>,
    /// The caller's value for the window's first index.
    values: *mut T,
}

impl<T: Pod> Window<T> {
    fn new(team: &Team) -> Self {
        let runtime = team.runtime;
        let values = std::ptr::null_mut();
        let places = vec![Vec::new(); team.size() as usize];
        Self { done: Awaited::new(runtime.waiter()), runtime, places, far: Vec::new(), values }
    }

    #[inline(always)]
    #[track_caller]
    fn sort(&mut self, call: &'static str, layout: &Layout, indices: &[usize]) -> Result<()> {
        let layout = *layout;
        let places = &mut self.places[..];
        for (position, index) in indices.iter().enumerate() {
            check_index(call, *index, layout.len)?;
            let (rank, offset) = layout.locate(*index);
            places[rank as usize].push(offset * WINDOW + position);
        }
        Ok(())
    }

    /// # Safety
    /// The places are in `parts`, and `values` has an element for each until this is finished.
    #[inline(always)]
    unsafe fn start(&mut self, direction: Direction, parts: &[Part], values: *mut T) -> Result<()> {
        let far_ones = self.places.iter().zip(parts).filter(|(_, part)| part.mapped == 0);
        self.far.resize(far_ones.map(|(places, _)| places.len()).sum(), T::zeroed());
        self.values = values;
        let mut far = self.far.as_mut_ptr();
        let len = size_of::<T>();
        for (places, part) in self.places.iter_mut().zip(parts).filter(|(it, _)| !it.is_empty()) {
            // SAFETY: the caller's promise; `far` has room, and is left alone until `done` is done.
            unsafe {
                if part.mapped != 0 {
                    let mapped = part.mapped as *mut T;
                    let copy =
                        |at| copy_one(direction, values.add(at % WINDOW), mapped.add(at / WINDOW));
                    places.drain(..).for_each(copy);
                    continue;
                }
                let local =
                    std::iter::once(Piece { address: far as usize, len: places.len() * len });
                let remote = places
                    .iter()
                    .map(|at| Piece { address: part.address + at / WINDOW * len, len });
                let owner = part.owner.into();
                let done = Completion::new(&mut self.done.0);
                if direction == Direction::Get {
                    self.runtime.get_vector(local, owner, remote, done)?;
                } else {
                    (0..)
                        .zip(&*places)
                        .for_each(|(to, at)| *far.add(to) = *values.add(at % WINDOW));
                    self.runtime.put_vector(owner, remote, local, None, done)?;
                }
                far = far.add(places.len());
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`start`](Self::start), if it has been started.
    #[inline(always)]
    unsafe fn finish(&mut self, direction: Direction) -> Result<()> {
        self.runtime.wait(&self.done.0)?;
        let mut far = self.far.iter();
        for places in &mut self.places {
            for (at, value) in places.iter().zip(&mut far).filter(|_| direction == Direction::Get) {
                // SAFETY: the caller's promise.
                unsafe { *self.values.add(at % WINDOW) = *value };
            }
            places.clear();
        }
        Ok(())
    }
}
