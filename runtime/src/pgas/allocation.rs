//! A block of the segment on each member of a team, and the rules for its reuse.
//!
//! A block is reused, or lent out as a slice, only when every member has said that it has no
//! pointer to it and no transfer in flight. When that cannot be shown, the block is left alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::agreement::{Motion, Remark};
use super::team::Team;
use crate::event::Event;
use crate::memory::Heap;
use crate::sync::lock;
use crate::{Error, Rank, Result};

/// This rank's segment.
pub struct Memory {
    heap: Mutex<Heap>,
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
    pub fn new(segment: Range<usize>) -> Self {
        Self { heap: Mutex::new(Heap::new(segment)), dropped: Mutex::default(), serial: 1.into() }
    }

    /// A number that no other rank or call gets.
    pub fn new_id(&self, rank: Rank) -> u64 {
        self.serial.fetch_add(1, Relaxed) << 20 | u64::from(rank)
    }

    fn release(&self, block: Block) {
        *lock(&block.gate) = false;
        lock(&self.heap).give_back(block.addresses);
    }
}

impl Team {
    /// Frees the allocations that all their members have dropped, if those are all in this team.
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
        for [id, ..] in self.agree(Motion::Reclaim, element, &mine)? {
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
    pub fn new(team: &Team, element: u64, bytes: usize, align: usize) -> Result<Self> {
        team.reclaim(element)?;
        let (runtime, memory) = (team.runtime, &team.shared.memory);
        let taken = lock(&memory.heap).take(bytes, align);
        let remark = match &taken {
            Some((block, used)) => {
                // SAFETY: the block is in this rank's segment, and nobody else knows of it yet.
                unsafe { (block.start as *mut u8).write_bytes(0, *used) };
                [block.start as u64, bytes as u64, memory.new_id(runtime.rank())]
            }
            None => [0, bytes as u64, lock(&memory.heap).largest_hole() as u64],
        };
        let remarks = team.agree(Motion::Place, element, &[remark])?;
        let addresses = taken.map(|(block, _)| block);
        if let Some(rank) = remarks.iter().position(|[address, ..]| *address == 0) {
            addresses.into_iter().for_each(|block| lock(&memory.heap).give_back(block));
            let [_, bytes, largest] = remarks[rank].map(|number| number as usize);
            return Err(Error::SegmentFull { rank: rank as Rank, bytes, largest });
        }
        let part = |(&[address, bytes, _], owner): (&Remark, Rank)| {
            let (address, bytes) = (address as usize, bytes as usize);
            let mapped = runtime.mapped(owner.into(), address, bytes).map_or(0, |at| at as usize);
            Part { owner, address, mapped, bytes }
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

    #[inline]
    pub fn own_part(&self) -> Part {
        self.parts[self.team.rank() as usize]
    }

    /// The part of a member, if it may be read and written.
    #[inline(always)]
    pub fn part(&self, call: &'static str, rank: Rank) -> Result<Part> {
        match self.parts.get(rank as usize) {
            Some(part) if !self.is_local => Ok(*part),
            Some(_) => Err(Error::StillLocal { call }),
            None => Err(Error::RankOutOfRange { call, rank, size: self.parts.len() as Rank }),
        }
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

    /// Returns once no member has a pointer, which `&mut` shows, or a transfer in flight.
    fn settle(&mut self, motion: Motion) -> Result<()> {
        for event in lock(&self.block.in_flight).iter() {
            self.team.runtime.wait(event)?;
        }
        lock(&self.block.in_flight).clear();
        self.team.confirm(motion, self.id)
    }

    /// Collective: afterwards nothing but this rank's slices reaches its part.
    pub fn enter_local_mode(&mut self) -> Result<()> {
        self.settle(Motion::IntoLocal)?;
        self.is_local = true;
        *lock(&self.block.gate) = false;
        Ok(())
    }

    /// Collective. The caller's slices are gone.
    pub fn leave_local_mode(&mut self) -> Result<()> {
        *lock(&self.block.gate) = true;
        self.team.confirm(Motion::IntoShared, self.id)?;
        self.is_local = false;
        Ok(())
    }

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
