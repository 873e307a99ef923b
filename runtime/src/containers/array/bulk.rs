//! Copies between a buffer and many elements of an array, on any members.

use std::sync::atomic::Ordering::AcqRel;
use std::sync::atomic::fence;

use bytemuck::Pod;
use gasline_core::extension::profile::{self, Kind};
use gasline_core::extension::{Awaited, Direction, Extension, placed};
use gasline_pshm::copy;
use smallvec::SmallVec;

use super::DistArray;
use super::layout::{Layout, Run};
use crate::checks::check_index;
use crate::job::activity::client;
use crate::job::team::Team;
use crate::memory::allocation::Part;
use crate::raw::{Completion, Piece, Runtime, Strided};
use crate::{Error, Result};

/// How many indices a gather or scatter sorts by owner at a time, so that they stay in cache.
const WINDOW: usize = 1 << 14;

/// How many such windows are in flight.
const WINDOWS_AHEAD: usize = 8;

/// How many elements of mapped parts are on their way to the cache while one is copied.
pub const AHEAD: usize = 32;

/// The bytes of a buffer that are dealt to all members before the next, so that they stay in cache.
const DEALT_AT_ONCE: usize = 16 << 10;

/// Returns the destination and the source.
#[inline]
fn ends<P>(direction: Direction, local: P, remote: P) -> (P, P) {
    match direction {
        Direction::Get => (local, remote),
        Direction::Put => (remote, local),
    }
}

impl<T: Pod> DistArray<T> {
    /// A thread that may not communicate may still reach the elements of this rank.
    #[inline]
    #[track_caller]
    fn check_reach(
        &self,
        call: &'static str,
        mut indices: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let is_own = |index| self.layout.locate(index).0 == self.shared.team().rank();
        match client(call) {
            Err(refusal) if !indices.all(is_own) => Err(refusal),
            _ => Ok(()),
        }
    }

    /// # Safety
    /// `buffer` is readable, and for a get writable.
    #[inline]
    #[track_caller]
    pub(super) unsafe fn copy_range(
        &self,
        call: &'static str,
        direction: Direction,
        start: usize,
        buffer: *mut [T],
    ) -> Result<()> {
        let _call = profile::call(call, Kind::Transfer);
        let layout = self.layout;
        let end = start.saturating_add(buffer.len());
        if end > layout.len {
            return Err(Error::BadRange { call: placed(call), start, end, len: layout.len });
        }
        self.check_reach(call, layout.runs(start..end).map(|run| run.first))?;
        let parts = self.shared.allocation.parts(call)?;
        let runtime = self.shared.team().runtime;
        let stride = layout.stride();
        let local = |run: Run| buffer.cast::<T>().wrapping_add(run.first - start);
        let place = |run: Run| {
            let (rank, offset) = layout.locate(run.first);
            (&parts[rank as usize], offset * size_of::<T>())
        };

        let mut done = Awaited::new(runtime.waiter());
        let mut has_mapped = false;
        for run in layout.runs(start..end) {
            let (part, offset) = place(run);
            // SAFETY: the run lies in the buffer and in the part, and `done` waits when dropped.
            unsafe {
                if part.mapped == 0 {
                    let block = Strided {
                        local: local(run).cast(),
                        local_strides: &[(stride * size_of::<T>()) as isize],
                        address: part.address + offset,
                        remote_strides: &[size_of::<T>() as isize],
                        element: size_of::<T>(),
                        counts: &[run.count],
                    };
                    let at = part.owner.into();
                    let completion = Completion::new(&mut done.0);
                    match direction {
                        Direction::Get => runtime.get_strided(at, &block, completion)?,
                        Direction::Put => runtime.put_strided(at, &block, None, completion)?,
                    }
                } else if stride == 1 {
                    let (to, from) =
                        ends(direction, local(run).cast(), (part.mapped + offset) as _);
                    profile::note_transfer(part.owner, run.count * size_of::<T>());
                    copy(to, from, run.count * size_of::<T>());
                } else {
                    profile::note_transfer(part.owner, run.count * size_of::<T>());
                    has_mapped = true;
                }
            }
        }
        if has_mapped {
            let step = (DEALT_AT_ONCE / size_of::<T>()).max(64 * stride);
            let pieces = (start..end).step_by(step).map(|from| from..end.min(from + step));
            for run in pieces.flat_map(|piece| layout.runs(piece)) {
                let (part, offset) = place(run);
                if part.mapped != 0 {
                    let mapped = (part.mapped + offset) as *mut T;
                    // SAFETY: the run lies in the buffer and in the part.
                    unsafe { deal(direction, local(run), stride, mapped, run.count) };
                }
            }
        }
        drop(done);
        fence(AcqRel);
        Ok(())
    }

    /// The loops are compiled for one direction only if this is inlined.
    ///
    /// # Safety
    /// `values` has room for an element for each index. For a put they are readable.
    #[inline(always)]
    #[track_caller]
    pub(super) unsafe fn copy_indexed(
        &self,
        call: &'static str,
        direction: Direction,
        indices: &[usize],
        values: *mut T,
    ) -> Result<()> {
        let _call = profile::call(call, Kind::Transfer);
        let parts = self.shared.allocation.parts(call)?;
        let is_confined = client(call).is_err();
        if direction == Direction::Put || is_confined {
            // A call that is refused must have written nothing.
            check_indices(call, indices, self.len())?;
            self.check_reach(call, indices.iter().copied())?;
        }
        // SAFETY: the caller's promise. A thread that is confined has only this rank's indices.
        unsafe {
            if is_confined || parts.iter().all(|part| part.mapped != 0 || part.bytes == 0) {
                let mut bases = SmallVec::<[*mut T; 16]>::new();
                for (rank, part) in parts.iter().enumerate() {
                    bases.push((part.mapped as *mut T).wrapping_sub(self.layout.bias(rank)));
                }
                let copied = self.layout.specialise(
                    #[inline(always)]
                    |layout| copy_mapped(direction, layout, &bases, indices, values),
                );
                if copied.is_none() {
                    return check_indices(call, indices, self.len());
                }
                if profile::is_recording() {
                    note_owners::<T>(self.layout, parts, indices);
                }
            } else {
                self.copy_by_windows(call, direction, indices, values)?;
            }
        }
        fence(AcqRel);
        Ok(())
    }

    /// # Safety
    /// As for [`copy_indexed`](Self::copy_indexed).
    #[track_caller]
    unsafe fn copy_by_windows(
        &self,
        call: &'static str,
        direction: Direction,
        indices: &[usize],
        values: *mut T,
    ) -> Result<()> {
        let parts = self.shared.allocation.parts(call)?;
        let count = indices.len().div_ceil(WINDOW).min(WINDOWS_AHEAD);
        let mut windows = Vec::from_iter((0..count).map(|_| Window::new(self.shared.team())));
        for (indices, number) in indices.chunks(WINDOW).zip(0..) {
            let window = &mut windows[number % WINDOWS_AHEAD];
            // SAFETY: the caller's promise.
            unsafe { window.finish(direction) }?;
            window.sort(call, &self.layout, indices)?;
            // SAFETY: the caller's promise, and the offsets are those of the array's elements.
            unsafe { window.start(direction, parts, values.add(number * WINDOW)) }?;
        }
        // SAFETY: the caller's promise.
        windows.iter_mut().try_for_each(|window| unsafe { window.finish(direction) })
    }
}

/// For the profile. To find every index's owner again would slow a gather by a third, so a long one's
/// bytes are shared among the owners of a sample.
#[cold]
fn note_owners<T>(layout: Layout, parts: &[Part], indices: &[usize]) {
    const SAMPLE: usize = 1024;
    let mut counts = vec![0; parts.len()];
    let mut position = 0;
    for chunk in indices.chunks(indices.len().div_ceil(SAMPLE).max(1)) {
        // A fixed place in each chunk could fall in step with the indices.
        position = (position + 7) % chunk.len();
        counts[layout.locate(chunk[position]).0 as usize] += chunk.len();
    }
    for (part, count) in parts.iter().zip(counts).filter(|(_, count)| *count > 0) {
        profile::note_transfer(part.owner, count * size_of::<T>());
    }
}

#[inline]
#[track_caller]
fn check_indices(call: &'static str, indices: &[usize], len: usize) -> Result<()> {
    // An index that is too large sets the top bit. Unlike a comparison, this can be vectorised.
    let last = len.wrapping_sub(1);
    let bits = indices.iter().fold(0, |bits, index| bits | index | last.wrapping_sub(*index));
    if bits > isize::MAX as usize {
        for index in indices {
            check_index(call, *index, len)?;
        }
    }
    Ok(())
}

/// Returns `None` if it has stopped at an index that is out of bounds.
///
/// # Safety
/// `bases` has the address of each part less its bias, and the owners of `indices` are mapped. `values`
/// is as for [`DistArray::copy_indexed`].
#[inline(always)]
unsafe fn copy_mapped<T>(
    direction: Direction,
    layout: Layout,
    bases: &[*mut T],
    indices: &[usize],
    values: *mut T,
) -> Option<()> {
    let find = move |index: usize| {
        let (rank, offset) = layout.locate_biased(Some(index).filter(|it| *it < layout.len)?);
        // SAFETY: the element is in the array, so its owner has a part.
        let element = unsafe { bases.get_unchecked(rank) }.wrapping_add(offset);
        prefetch(element);
        Some(element)
    };
    // SAFETY: the caller's promise, for an element that `find` gave.
    let copy = move |position: usize, element| unsafe {
        copy_one(direction, values.add(position), element)
    };

    let mut found = [std::ptr::null_mut(); AHEAD];
    let (first, rest) = indices.split_at(indices.len().min(AHEAD));
    for (element, index) in found.iter_mut().zip(first) {
        *element = find(*index)?;
    }
    for (position, index) in rest.iter().enumerate() {
        let element = &mut found[position % AHEAD];
        copy(position, *element);
        *element = find(*index)?;
    }
    for position in rest.len()..indices.len() {
        copy(position, found[position % AHEAD]);
    }
    Some(())
}

#[inline]
pub fn prefetch<T>(element: *const T) {
    // SAFETY: a prefetch has no effect but on the caches, whatever its address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(element.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = element;
}

/// Copies between every `stride`th element from `local`, and consecutive ones from `mapped`.
///
/// # Safety
/// Each side has `count` elements.
#[inline(always)]
unsafe fn deal<T>(
    direction: Direction,
    local: *mut T,
    stride: usize,
    mapped: *mut T,
    count: usize,
) {
    // SAFETY: the caller's promise.
    let copy = |at: usize| unsafe { copy_one(direction, local.add(at * stride), mapped.add(at)) };
    // The compiler does not unroll a loop of assembly by itself.
    for four in 0..count / 4 {
        (0..4).for_each(|at| copy(4 * four + at));
    }
    (count / 4 * 4..count).for_each(copy);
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
                    profile::note_transfer(part.owner, places.len() * size_of::<T>());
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
