//! A block of the segment on each member of a team, and the rules for its reuse.
//!
//! A block is reused, or lent out as a slice, only when every member has said that it has no
//! pointer to it and no transfer in flight. When that cannot be shown, the block is left alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use gasline_core::extension::{Locate, lock, placed};

use crate::collectives::agreement::{Motion, Remark};
use crate::job::team::Team;
use crate::memory::pages::Pages;
use crate::raw::{Event, Runtime};
use crate::{Error, Rank, Result};

/// This rank's segment.
pub struct Memory {
    pages: Mutex<Pages>,
    /// The blocks whose handles are gone from this rank, by identity, with their teams' sizes.
    dropped: Mutex<BTreeMap<u64, (Block, Rank)>>,
    serial: AtomicU64,
}

/// Whether handlers may update a block. They hold the lock while they do.
pub type Gate = Arc<Mutex<bool>>;

#[derive(Debug, Default)]
struct Block {
    addresses: Range<usize>,
    gate: Gate,
    /// Transfers from this rank that no borrow accounts for.
    in_flight: Mutex<Vec<Event>>,
}

/// One member's share.
#[derive(Debug, Clone, Copy)]
pub struct Part {
    /// The owner's rank in the job.
    pub owner: Rank,
    /// The owner's own address.
    pub address: usize,
    /// The address in this process, or 0 if it is not mapped here.
    pub mapped: usize,
    pub bytes: usize,
}

#[derive(Debug)]
pub struct Allocation {
    pub team: Team,
    /// The same on all members, never 0 and never used again.
    pub id: u64,
    parts: Box<[Part]>,
    /// Whether some member may hold a slice of its part.
    is_local: bool,
    block: Block,
}

impl Memory {
    pub fn new(segment: Range<usize>, is_pinned: bool) -> Self {
        Self {
            pages: Pages::new(segment, !is_pinned).into(),
            dropped: Mutex::default(),
            serial: 1.into(),
        }
    }

    /// A number that no other rank or call gets.
    pub fn new_id(&self, rank: Rank) -> u64 {
        self.serial.fetch_add(1, Relaxed) << 20 | u64::from(rank)
    }

    /// Takes a zeroed block, or else returns the size of the largest that is free.
    pub fn take(&self, bytes: usize, align: usize) -> std::result::Result<Range<usize>, usize> {
        let mut pages = lock(&self.pages);
        let (block, used) = pages.take(bytes, align).ok_or_else(|| pages.heap.largest_hole())?;
        drop(pages);
        // SAFETY: the block is in this rank's segment, and nobody else knows of it yet.
        unsafe { (block.start as *mut u8).write_bytes(0, used) };
        Ok(block)
    }

    /// # Safety
    /// The block came from [`take`](Self::take), and no rank will use it again.
    pub unsafe fn give_back(&self, block: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe { lock(&self.pages).give_back(block) }
    }

    /// Stops giving pages back to the system, before a GPU may pin them.
    pub fn keep_pages(&self) {
        lock(&self.pages).are_returned = false;
    }

    /// For a block that every member has given up.
    fn release(&self, block: Block) {
        *lock(&block.gate) = false;
        // SAFETY: no member has a pointer or a transfer left, and no handler passes the gate.
        unsafe { self.give_back(block.addresses) };
    }
}

impl Part {
    pub fn new(runtime: &Runtime, owner: Rank, address: usize, bytes: usize) -> Self {
        let mapped = runtime.mapped(owner.into(), address, bytes).map_or(0, |at| at as usize);
        Self { owner, address, mapped, bytes }
    }
}

impl Team {
    /// Frees the allocations that all their members have dropped, if those are all in this team.
    #[track_caller]
    fn reclaim(&self, element: u64) -> Result<()> {
        let memory = &self.shared.memory;
        let is_idle = |block: &Block| lock(&block.in_flight).iter().all(Event::is_done);
        let mut mine: Vec<Remark> = (lock(&memory.dropped).iter())
            .filter_map(|(id, (block, _))| is_idle(block).then_some([*id, 0, 0]))
            .collect();
        let counts = self.agree(Motion::Allocate, element, &[[mine.len() as u64, 0, 0]])?;
        mine.resize(counts.iter().map(|[count, ..]| *count as usize).max().unwrap_or(0), [0; 3]);
        if mine.is_empty() {
            return Ok(());
        }
        let mut droppers = BTreeMap::<u64, Rank>::new();
        for [id, ..] in self.continued().agree(Motion::Reclaim, element, &mine)? {
            *droppers.entry(id).or_default() += 1;
        }
        let by_all = |id: &u64, (_, size): &mut (Block, Rank)| droppers.get(id) == Some(size);
        let free: Vec<_> = lock(&memory.dropped).extract_if(.., by_all).collect();
        free.into_iter().for_each(|(_, (block, _))| memory.release(block));
        Ok(())
    }
}

impl Allocation {
    /// Collective: takes zeroed memory. `element` stands for the type, on which members agree.
    #[track_caller]
    pub fn new(team: &Team, element: u64, bytes: usize, align: usize) -> Result<Self> {
        team.reclaim(element)?;
        let runtime = team.runtime;
        let memory = &team.shared.memory;
        let taken = memory.take(bytes, align);
        let remark = match &taken {
            Ok(block) => [block.start as u64, bytes as u64, memory.new_id(runtime.rank())],
            Err(largest) => [0, bytes as u64, *largest as u64],
        };
        let remarks = team.continued().agree(Motion::Place, element, &[remark])?;
        let addresses = taken.ok();
        if let Some(rank) = remarks.iter().position(|[address, ..]| *address == 0) {
            // SAFETY: every member fails here, and so none uses its block.
            addresses.into_iter().for_each(|block| unsafe { memory.give_back(block) });
            let [_, bytes, largest] = remarks[rank].map(|number| number as usize);
            return Err(Error::SegmentFull { rank: rank as Rank, bytes, largest, at: placed(()) });
        }
        let part = |(&[address, bytes, _], owner): (&Remark, Rank)| {
            Part::new(runtime, owner, address as usize, bytes as usize)
        };
        Ok(Self {
            team: team.clone(),
            id: remarks[0][2],
            parts: remarks.iter().zip(team.job_ranks()).map(part).collect(),
            is_local: false,
            block: Block {
                addresses: addresses.expect("no member failed"),
                gate: Arc::new(Mutex::new(true)),
                in_flight: Mutex::default(),
            },
        })
    }

    /// Stands for memory that is managed elsewhere.
    pub fn of_one_part(team: &Team, id: u64, part: Part) -> Self {
        Self {
            team: team.clone(),
            id,
            parts: [part].into(),
            is_local: false,
            block: Block::default(),
        }
    }

    /// The owner's own address of the start of a part.
    pub fn start_of(&self, rank: Rank) -> usize {
        match &*self.parts {
            [only] => only.address,
            parts => parts[rank as usize].address,
        }
    }

    #[inline]
    pub fn own_part(&self) -> Part {
        self.parts[self.team.rank() as usize]
    }

    /// The part of a member, if it may be read and written.
    #[inline(always)]
    #[track_caller]
    pub fn part(&self, call: &'static str, rank: Rank) -> Result<Part> {
        match self.parts.get(rank as usize) {
            Some(part) if !self.is_local => Ok(*part),
            Some(_) => Err(Error::StillLocal { call: placed(call) }),
            None => Err(Error::RankOutOfRange {
                call: placed(call),
                rank,
                size: self.parts.len() as Rank,
            }),
        }
    }

    /// Every member's part, if they may be read and written.
    #[track_caller]
    pub fn parts(&self, call: &'static str) -> Result<&[Part]> {
        self.part(call, 0).map(|_| &*self.parts)
    }

    pub fn gate(&self) -> Gate {
        self.block.gate.clone()
    }

    /// Makes a free or a change of mode wait for `event`.
    #[inline]
    pub fn track(&self, event: &Event) {
        if !event.is_done() {
            let mut in_flight = lock(&self.block.in_flight);
            if in_flight.len() == in_flight.capacity() {
                in_flight.retain(|event| !event.is_done());
                // Room for as many again, so that the scan is paid for.
                let left = in_flight.len();
                in_flight.reserve(left);
            }
            in_flight.push(event.clone());
        }
    }

    /// The transfers that it tracks, and that are not complete.
    pub fn in_flight(&self) -> Vec<Event> {
        lock(&self.block.in_flight).iter().filter(|event| !event.is_done()).cloned().collect()
    }

    /// Returns once no member has a pointer, which `&mut` shows, or a transfer in flight.
    #[track_caller]
    fn settle(&mut self, motion: Motion) -> Result<()> {
        self.in_flight().iter().try_for_each(|event| self.team.runtime.wait(event)).here()?;
        lock(&self.block.in_flight).clear();
        self.team.confirm(motion, self.id)
    }

    /// Collective: afterwards nothing but this rank's slices reaches its part.
    #[track_caller]
    pub fn enter_local_mode(&mut self) -> Result<()> {
        self.settle(Motion::IntoLocal)?;
        self.is_local = true;
        *lock(&self.block.gate) = false;
        Ok(())
    }

    /// Collective: afterwards no handler changes this rank's part. The caller sees to the rest.
    #[track_caller]
    pub fn enter_read_only_mode(&mut self) -> Result<()> {
        self.settle(Motion::IntoReadOnly)?;
        *lock(&self.block.gate) = false;
        Ok(())
    }

    /// Until the mode has been left.
    pub fn forbid_transfers(&mut self) {
        self.is_local = true;
    }

    /// Collective. The caller's slices are gone.
    #[track_caller]
    pub fn leave_local_mode(&mut self) -> Result<()> {
        *lock(&self.block.gate) = true;
        self.team.confirm(Motion::IntoShared, self.id)?;
        self.is_local = false;
        Ok(())
    }

    #[track_caller]
    pub fn free(mut self) -> Result<()> {
        self.settle(Motion::Free)?;
        self.team.shared.memory.release(std::mem::take(&mut self.block));
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.block.addresses.is_empty() {
            let entry = (std::mem::take(&mut self.block), self.team.size());
            lock(&self.team.shared.memory.dropped).insert(self.id, entry);
        }
    }
}
