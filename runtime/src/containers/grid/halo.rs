//! Passing faces between tiles, to fill halos or to empty them.
//!
//! The axes go one after another, each with the halos of the others, so that corners are passed on.

use std::array::from_fn;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use gasline_core::extension::profile;
use gasline_core::extension::{Awaited, Extension};
use gasline_pshm::{Spaced, copy_strided};

use super::mailboxes::{FACE, Mailboxes};
use super::tiling::Tiling;
use crate::job::activity::client;
use crate::memory::allocation::Allocation;
use crate::raw::{AtomicOp, Completion, Runtime, Signal};
use crate::{Error, Rank, Result};

/// How often a rank that waits for a face asks whether its sender's kernel has returned.
const LOOK_AFTER: Duration = Duration::from_millis(250);

/// How long it then says nothing. That kernel may have failed, and its error is the one to show.
const GRACE: Duration = Duration::from_secs(2);

/// The steps of a wait between two readings of the clock, which would delay a prompt face.
const STEPS_BY_CLOCK: u32 = 16;

/// The exchanges of one kernel, for its tile and all clones of that.
#[derive(Debug)]
pub struct Exchanger<T, const N: usize> {
    runtime: &'static Runtime,
    /// The number of the kernel, from 1.
    phase: u64,
    /// The address of this rank's count of kernels, unless its tile is empty.
    returns: Option<usize>,
    axes: [Axis; N],
    state: Mutex<State<T>>,
}

#[derive(Debug)]
struct State<T> {
    exchanges: u64,
    /// Whether one was cut short. The neighbours are then out of step until the next kernel.
    is_broken: bool,
    /// For the faces that go over the network from each side.
    outgoing: [Vec<T>; 2],
    /// For a face that is being accumulated.
    incoming: Vec<T>,
}

/// A tile is `runs` blocks, in each of which every layer along the axis is one run of cells.
#[derive(Debug, Clone, Copy)]
struct Axis {
    runs: usize,
    /// The cells of a block.
    block: usize,
    /// The cells of a run that is as thick as the halo.
    run: usize,
    /// Whether the tile is its own neighbour on both sides.
    wraps: bool,
    /// The other tiles, on the low side and the high side.
    neighbours: [Option<Neighbour>; 2],
    mailbox_size: usize,
}

#[derive(Debug, Clone, Copy)]
struct Neighbour {
    /// In the team, for messages.
    rank: Rank,
    /// In the job.
    owner: Rank,
    /// Its own addresses of its count of kernels, and of its first mailbox for this rank's faces.
    returns: usize,
    mailbox: usize,
    /// What turns those into addresses in this process, if its segment is mapped.
    to_mapped: Option<usize>,
    /// This rank's first mailbox for its faces.
    own_mailbox: usize,
}

/// The cells on one side of a tile that an exchange reads or writes.
#[derive(Clone, Copy, PartialEq)]
enum Layer {
    Halo,
    /// The cells for which the neighbour's halo stands.
    Edge,
}

/// One exchange or accumulation.
#[derive(Clone, Copy)]
struct Round {
    phase: u64,
    /// Its place in the kernel, from 1.
    number: u64,
    sent: Layer,
}

impl Layer {
    /// The call that sends it.
    fn call(self) -> &'static str {
        if self == Self::Edge { "exchange_halos" } else { "accumulate_halos" }
    }
}

impl Round {
    /// What a mailbox's signal is set to. Only the lowest bit tells the two calls apart.
    fn signal(self) -> u64 {
        self.phase << 32
            | u64::from((self.number as u32) << 1)
            | u64::from(self.sent == Layer::Edge)
    }
}

impl Axis {
    fn face_len(&self) -> usize {
        self.runs * self.run
    }

    /// Where a layer is in each block.
    fn start(&self, layer: Layer, side: usize) -> usize {
        let depth = if layer == Layer::Halo { 0 } else { self.run };
        if side == 0 { depth } else { self.block - self.run - depth }
    }

    fn face<T>(&self, tile: *mut T, layer: Layer, side: usize) -> Spaced {
        let start = tile.wrapping_add(self.start(layer, side)).cast();
        Spaced { start, stride: (self.block * size_of::<T>()) as isize }
    }

    fn packed<T>(&self, face: *const T) -> Spaced {
        Spaced::packed(face.cast(), self.run * size_of::<T>())
    }

    /// # Safety
    /// Each side has the runs of a face of `T`.
    unsafe fn copy<T>(&self, to: Spaced, from: Spaced) {
        // SAFETY: the caller's promise.
        unsafe { copy_strided(to, from, self.run * size_of::<T>(), self.runs) }
    }

    fn neighbours(&self) -> impl Iterator<Item = (usize, &Neighbour)> {
        (0..2).filter_map(|side| Some((side, self.neighbours[side].as_ref()?)))
    }
}

impl<T: Pod, const N: usize> Exchanger<T, N> {
    /// It may be used only within the `with_local` that follows.
    #[track_caller]
    pub fn new(allocation: &Allocation, tiling: &Tiling<N>, phase: u64) -> Result<Self> {
        let me = allocation.team.rank();
        let parts = allocation.parts("with_local")?;
        let mailboxes = Mailboxes::new(tiling, size_of::<T>());
        let returns = |rank: Rank| {
            let tile_bytes = tiling.cell_count(rank) * size_of::<T>();
            Mailboxes::<N>::start(parts[rank as usize].address + tile_bytes)
        };
        let own_returns = returns(me);
        let neighbour = |axis: usize, side: usize| {
            let rank = tiling.neighbour(me, axis, side).filter(|rank| *rank != me)?;
            let part = parts[rank as usize];
            let returns = returns(rank);
            Some(Neighbour {
                rank,
                owner: part.owner,
                returns,
                mailbox: returns + mailboxes.offset(axis, 1 - side),
                to_mapped: (part.mapped != 0).then(|| part.mapped.wrapping_sub(part.address)),
                own_mailbox: own_returns + mailboxes.offset(axis, side),
            })
        };
        let extents = tiling.extents(&tiling.ranges(me));
        let axis = |axis: usize| Axis {
            runs: extents[..axis].iter().product(),
            block: extents[axis..].iter().product(),
            run: tiling.halo * extents[axis + 1..].iter().product::<usize>(),
            wraps: tiling.neighbour(me, axis, 0) == Some(me),
            neighbours: from_fn(|side| neighbour(axis, side)),
            mailbox_size: mailboxes.size(axis),
        };
        Ok(Self {
            runtime: allocation.team.runtime,
            phase,
            returns: (extents[0] > 0).then_some(own_returns),
            axes: from_fn(axis),
            state: State {
                exchanges: 0,
                is_broken: false,
                outgoing: Default::default(),
                incoming: Vec::new(),
            }
            .into(),
        })
    }

    /// Shows the neighbours that no more faces will come from this kernel.
    pub fn leave(&self) {
        if let Some(address) = self.returns {
            // SAFETY: the word is aligned and in this rank's part, and others only read it.
            unsafe { AtomicU64::from_ptr(address as _) }.store(self.phase, Release);
        }
    }

    pub fn exchange(&self, cells: &mut [T]) -> Result<()> {
        let (round, mut state) = self.begin(Layer::Edge)?;
        for axis in self.axes.iter().filter(|axis| axis.run > 0) {
            if axis.wraps {
                wrap(axis, cells, |halo, edge| *halo = *edge);
            }
            let tile = cells.as_mut_ptr();
            // SAFETY: the cells are this rank's tile or a clone of it, and only its halo is written.
            unsafe {
                self.trade(round, axis, tile, &mut state.outgoing, |side, face| {
                    axis.copy::<T>(axis.face(tile, Layer::Halo, side), face);
                })
            }?;
        }
        state.is_broken = false;
        Ok(())
    }

    pub fn accumulate(&self, cells: &mut [T], mut combine: impl FnMut(&mut T, T)) -> Result<()> {
        let (round, mut state) = self.begin(Layer::Halo)?;
        let State { outgoing, incoming, .. } = &mut *state;
        for axis in self.axes.iter().filter(|axis| axis.run > 0) {
            if axis.wraps {
                wrap(axis, cells, |halo, edge| combine(edge, std::mem::replace(halo, T::zeroed())));
                continue;
            }
            incoming.resize(incoming.len().max(axis.face_len()), T::zeroed());
            let tile = cells.as_mut_ptr();
            // SAFETY: as for `exchange`, but only edges are written, and `incoming` has room for a face.
            unsafe {
                self.trade(round, axis, tile, outgoing, |side, face| {
                    axis.copy::<T>(axis.packed(incoming.as_mut_ptr()), face);
                    let edge = axis.face(tile, Layer::Edge, side);
                    for (at, run) in incoming[..axis.face_len()].chunks(axis.run).enumerate() {
                        let edge = std::slice::from_raw_parts_mut(edge.at(at).cast(), axis.run);
                        edge.iter_mut().zip(run).for_each(|(cell, more)| combine(cell, *more));
                    }
                })
            }?;
            for (side, _) in axis.neighbours() {
                for block in cells.chunks_exact_mut(axis.block) {
                    block[axis.start(Layer::Halo, side)..][..axis.run].fill(T::zeroed());
                }
            }
        }
        state.is_broken = false;
        Ok(())
    }

    fn begin(&self, sent: Layer) -> Result<(Round, MutexGuard<'_, State<T>>)> {
        let call = sent.call();
        client(call)?;
        let Some(mut state) = self.state.try_lock().ok().filter(|state| !state.is_broken) else {
            return Err(Error::invalid(format!(
                "{call}: an earlier exchange in this kernel has failed, or is still under way on \
                 another thread; make one at a time, and return after an error"
            )));
        };
        state.exchanges += 1;
        state.is_broken = true;
        Ok((Round { phase: self.phase, number: state.exchanges, sent }, state))
    }

    /// Sends a face to each other tile along `axis`, and gives `receive` each side and its face.
    ///
    /// # Safety
    /// `tile` has this rank's extents, and `receive` leaves alone the layers that are sent.
    unsafe fn trade(
        &self,
        round: Round,
        axis: &Axis,
        tile: *mut T,
        outgoing: &mut [Vec<T>; 2],
        mut receive: impl FnMut(usize, Spaced),
    ) -> Result<()> {
        let parity = round.number as usize % 2 * axis.mailbox_size;
        let mut done = Awaited::new(self.runtime.waiter());
        for (side, neighbour) in axis.neighbours() {
            let face = axis.face(tile, round.sent, side);
            let mailbox = neighbour.mailbox + parity;
            let signal = Signal { address: mailbox, op: AtomicOp::Set, value: round.signal() };
            let bytes = axis.face_len() * size_of::<T>();
            // SAFETY: the mailbox has room for a face. Its owner has read the last one there, since it
            // has sent a face after that. The source is left alone until `done` is dropped.
            unsafe {
                let source = if axis.runs == 1 {
                    (face.start.cast_const(), bytes)
                } else if let Some(to_mapped) = neighbour.to_mapped {
                    profile::note_transfer(neighbour.owner, bytes);
                    let there = (mailbox + FACE).wrapping_add(to_mapped);
                    axis.copy::<T>(axis.packed(there as *const T), face);
                    (face.start.cast_const(), 0)
                } else {
                    let buffer = &mut outgoing[side];
                    buffer.resize(buffer.len().max(axis.face_len()), T::zeroed());
                    axis.copy::<T>(axis.packed(buffer.as_mut_ptr()), face);
                    (buffer.as_ptr().cast(), bytes)
                };
                let to = neighbour.owner.into();
                let completion = Completion::new(&mut done.0);
                self.runtime.put_signal(to, mailbox + FACE, source, signal, completion)?;
            }
        }
        for (side, neighbour) in axis.neighbours() {
            let mailbox = neighbour.own_mailbox + parity;
            // SAFETY: the word is aligned and in this rank's part, and only signals change it.
            self.await_face(round, neighbour, unsafe { AtomicU64::from_ptr(mailbox as _) })?;
            receive(side, axis.packed((mailbox + FACE) as *const T));
        }
        Ok(())
    }

    fn await_face(&self, round: Round, from: &Neighbour, signal: &AtomicU64) -> Result<()> {
        let Round { number, sent, .. } = round;
        let call = sent.call();
        let has_come = || signal.load(Acquire) | 1 == round.signal() | 1;
        while !self.wait_briefly(LOOK_AFTER, has_come)? {
            // A kernel's faces have all arrived before it returns.
            if self.has_returned(from)? && !self.wait_briefly(GRACE, has_come)? {
                return Err(Error::invalid(format!(
                    "{call}: rank {} has returned from its kernel without making exchange number \
                     {number}; all members must make as many in each `with_local`",
                    from.rank
                )));
            }
        }
        if signal.load(Acquire) != round.signal() {
            let other = if sent == Layer::Edge { Layer::Halo } else { Layer::Edge };
            return Err(Error::Mismatch {
                call: call.into(),
                rank: from.rank,
                theirs: format!("is at {}", other.call()),
            });
        }
        Ok(())
    }

    /// Makes progress until `condition` holds, or for about `limit`. Returns whether it holds.
    fn wait_briefly(&self, limit: Duration, condition: impl Fn() -> bool) -> Result<bool> {
        let mut steps = 0u32;
        let mut since = None;
        self.runtime.wait_until(|| {
            steps = steps.wrapping_add(1);
            let is_due = steps.is_multiple_of(STEPS_BY_CLOCK);
            condition() || (is_due && since.get_or_insert_with(Instant::now).elapsed() > limit)
        })?;
        Ok(condition())
    }

    fn has_returned(&self, neighbour: &Neighbour) -> Result<bool> {
        let mut returns = 0u64;
        let mut done = Awaited::new(self.runtime.waiter());
        let to = (&raw mut returns).cast();
        let completion = Completion::new(&mut done.0);
        // SAFETY: `returns` outlasts the wait.
        unsafe { self.runtime.get(to, neighbour.owner.into(), neighbour.returns, 8, completion) }?;
        drop(done);
        Ok(returns == self.phase)
    }
}

/// Gives `visit` each halo cell along an axis that has one tile, with the cell for which it stands.
#[inline]
fn wrap<T>(axis: &Axis, cells: &mut [T], mut visit: impl FnMut(&mut T, &mut T)) {
    let run = axis.run;
    for block in cells.chunks_exact_mut(axis.block) {
        let (low_halo, rest) = block.split_at_mut(run);
        let (owned, high_halo) = rest.split_at_mut(axis.block - 2 * run);
        if run == 1 {
            // A loop that is ready for long runs costs several times as much.
            visit(&mut low_halo[0], &mut owned[axis.block - 3]);
            visit(&mut high_halo[0], &mut owned[0]);
            continue;
        }
        let high_edge = &mut owned[axis.block - 3 * run..];
        low_halo.iter_mut().zip(high_edge).for_each(|(halo, edge)| visit(halo, edge));
        high_halo.iter_mut().zip(owned).for_each(|(halo, edge)| visit(halo, edge));
    }
}
