//! A block of the segment on each member of a team, and the changes of its mode.
//!
//! A block is reused, or lent out as a slice, only when every member has said that it has no
//! pointer to it and no transfer in flight. When that cannot be shown, the block is left alone.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gasline_core::extension::{Locate, placed};

use crate::collectives::agreement::Motion;
use crate::job::lifecycle::{Birth, Hold, Revival};
use crate::job::team::Team;
use crate::memory::gate::Gate;
use crate::memory::in_flight::InFlight;
use crate::memory::segment::Memory;
use crate::raw::{Event, Runtime};
use crate::{Error, Rank, Result};

/// How long a member waits for its proxies' users before it has all open their gates again. One of
/// those users may be waiting for a task that stands at another member's gate.
const GATE_PATIENCE: Duration = Duration::from_millis(5);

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

impl Part {
    pub fn new(runtime: &Runtime, owner: Rank, address: usize, bytes: usize) -> Self {
        let mapped = runtime.mapped(owner.into(), address, bytes).map_or(0, |at| at as usize);
        Self { owner, address, mapped, bytes }
    }
}

#[derive(Debug)]
pub struct Allocation {
    pub team: Team,
    /// The same on all members, never 0 and never used again.
    pub id: u64,
    parts: Arc<[Part]>,
    /// Whether some member may hold a slice of its part. If so, the gate knows for sure.
    may_be_local: bool,
    /// Whether any member had used its gate when the mode last changed.
    has_proxies: bool,
    in_flight: Arc<InFlight>,
    /// None for a box, whose owner counts its handles.
    block: Option<Block>,
}

#[derive(Debug, Clone)]
struct Block {
    gate: Arc<Gate>,
    hold: Hold,
}

/// This rank's block, which goes back to the segment when this is dropped.
struct Owned {
    memory: &'static Memory,
    addresses: Range<usize>,
    gate: Arc<Gate>,
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.gate.updates.take();
        // SAFETY: either the vote on it failed for all, or its life has ended on all; and no update
        // passes the gate.
        unsafe { self.memory.give_back(self.addresses.clone()) };
    }
}

impl Allocation {
    /// Collective: takes zeroed memory. `element` stands for the type, on which members agree.
    #[track_caller]
    pub fn new(team: &Team, element: u64, bytes: usize, align: usize) -> Result<Self> {
        /// Marks the size of the largest free block, which stands in place of an address.
        const FULL: u64 = 1 << 63;

        let memory = &team.shared.memory;
        let mut birth = Birth::new(team, Revival::Never);
        let (owned, remarks) =
            birth.agree(Motion::Allocate, element, || match memory.take(bytes, align) {
                Ok(addresses) => {
                    let remark = [addresses.start as u64, bytes as u64];
                    (Some(Owned { memory, addresses, gate: Arc::new(Gate::new()) }), remark)
                }
                Err(largest) => (None, [FULL | largest as u64, bytes as u64]),
            })?;
        if let Some(rank) = remarks.iter().position(|[address, _]| address & FULL != 0) {
            let [largest, bytes] = remarks[rank];
            let largest = (largest & !FULL) as usize;
            let bytes = bytes as usize;
            return Err(Error::SegmentFull { rank: rank as Rank, bytes, largest, at: placed(()) });
        }
        let part = |(&[address, bytes], owner): (&[u64; 2], Rank)| {
            Part::new(team.runtime, owner, address as usize, bytes as usize)
        };
        let owned = owned.expect("no member was full");
        let gate = Arc::clone(&owned.gate);
        let hold = birth.enrol(Arc::new(owned));
        Ok(Self {
            team: team.clone(),
            id: hold.id(),
            parts: remarks.iter().zip(team.job_ranks()).map(part).collect(),
            may_be_local: false,
            has_proxies: false,
            in_flight: Arc::default(),
            block: Some(Block { gate, hold }),
        })
    }

    /// Stands for a box.
    pub fn of_one_part(team: Team, id: u64, part: Part) -> Self {
        Self {
            team,
            id,
            parts: [part].into(),
            may_be_local: false,
            has_proxies: false,
            in_flight: Arc::default(),
            block: None,
        }
    }

    /// Another handle, which may be used only with a pass of the gate.
    pub fn alias(&self) -> Self {
        Self {
            team: self.team.clone(),
            parts: Arc::clone(&self.parts),
            may_be_local: false,
            in_flight: Arc::clone(&self.in_flight),
            block: self.block.clone(),
            ..*self
        }
    }

    pub fn is_box(&self) -> bool {
        self.block.is_none()
    }

    fn block(&self) -> &Block {
        self.block.as_ref().expect("a box has no collectives")
    }

    pub fn gate(&self) -> &Arc<Gate> {
        &self.block().gate
    }

    pub fn hold(&self) -> &Hold {
        &self.block().hold
    }

    /// The owner's own address of the start of a part.
    pub fn start_of(&self, rank: Rank) -> usize {
        self.parts[if self.is_box() { 0 } else { rank as usize }].address
    }

    #[inline]
    pub fn own_part(&self) -> Part {
        self.parts[self.team.rank() as usize]
    }

    /// The same, once the members have left a phase whose kernel has failed here. If they cannot be
    /// waited for, the part is still safe to copy.
    #[inline]
    pub fn own_part_in_shared_mode(&self) -> Part {
        if self.may_be_local {
            self.has_left_local_mode();
        }
        self.own_part()
    }

    /// The part of a member, if it may be read and written.
    #[inline(always)]
    #[track_caller]
    pub fn part(&self, call: &'static str, rank: Rank) -> Result<Part> {
        if self.may_be_local && !self.has_left_local_mode() {
            return Err(Error::StillLocal { call: placed(call) });
        }
        match self.parts.get(rank as usize) {
            Some(part) => Ok(*part),
            None => {
                let size = self.parts.len() as Rank;
                Err(Error::RankOutOfRange { call: placed(call), rank, size })
            }
        }
    }

    /// After a kernel has failed here, and the program has carried on.
    #[cold]
    fn has_left_local_mode(&self) -> bool {
        self.gate().is_open() || (self.team.pay_debts().is_ok() && self.gate().is_open())
    }

    /// Every member's part, if they may be read and written.
    #[track_caller]
    pub fn parts(&self, call: &'static str) -> Result<&[Part]> {
        self.part(call, 0).map(|_| &*self.parts)
    }

    /// Makes a free or a change of mode wait for `event`.
    #[inline]
    pub fn track(&self, event: &Event) {
        self.in_flight.track(event);
    }

    pub fn in_flight(&self) -> &InFlight {
        &self.in_flight
    }

    /// Waits until the updates that this rank has accepted, and its transfers, are done.
    #[track_caller]
    pub fn complete_changes(&self) -> Result<()> {
        self.team.shared.outboxes.wait(self.id)?;
        self.in_flight.wait(self.team.runtime)
    }

    /// Collective: returns once no member has a pointer, a transfer in flight or a pass, and then no
    /// update changes this rank's part. That there is no other pointer is shown by `&mut`.
    #[track_caller]
    pub fn stop(&mut self, call: &'static str, motion: Motion) -> Result<()> {
        let _turn = self.team.turn(call)?;
        let gate = self.gate();
        if gate.is_used() && gate.has_passed() {
            return Err(Error::invalid(format!(
                "{call}: this thread still has an `Access` to the memory; drop that first"
            )));
        }
        let was_open = gate.is_open();
        // At first a gate that is in use stays open: another member may need a task of this one's
        // to get here at all.
        let mut is_closed = !gate.is_used() && gate.try_close();
        let mut has_proxies = false;
        loop {
            let vote = [is_closed.into(), 0, 0];
            let votes =
                self.complete_changes().and_then(|()| self.team.agree(motion, self.id, &[vote]));
            if votes.as_ref().is_ok_and(|votes| votes.iter().all(|[is_closed, ..]| *is_closed == 1))
            {
                break;
            }
            if was_open {
                gate.open();
            }
            votes.here()?;
            // Those who were waiting at the gate get time to pass.
            let opened = Instant::now();
            self.team.runtime.wait_until(|| !has_proxies || opened.elapsed() > GATE_PATIENCE)?;
            has_proxies = true;
            self.team.runtime.wait_until(|| {
                is_closed = gate.try_close();
                is_closed || opened.elapsed() > 2 * GATE_PATIENCE
            })?;
        }
        gate.updates.take();
        // A kernel may send updates, which no member must apply yet.
        if has_proxies {
            self.team.barrier()?;
        }
        self.has_proxies = has_proxies;
        Ok(())
    }

    /// The collective that undoes [`stop`](Self::stop), for when this rank's slices are gone.
    pub fn restarter(&self) -> impl FnOnce(&Team) -> Result<()> + Send + use<> {
        let Block { gate, hold } = self.block().clone();
        let has_proxies = self.has_proxies;
        move |team| {
            // Updates that were sent meanwhile must not be seen by a member that is still reading.
            if has_proxies {
                team.confirm(Motion::IntoShared, hold.id())?;
            }
            gate.updates.restore(());
            team.confirm(Motion::IntoShared, hold.id())?;
            gate.open();
            Ok(())
        }
    }

    /// Has this handle refuse transfers for as long as the gate is closed.
    pub fn follow_gate(&mut self) {
        self.may_be_local = !self.gate().is_open();
    }

    #[track_caller]
    pub fn free(mut self) -> Result<()> {
        let team = self.team.clone();
        let _turn = team.turn("free")?;
        self.stop("free", Motion::Free)?;
        if self.has_proxies {
            self.hold().refuse_handles()?;
            team.barrier()?;
        }
        self.hold().reclaim();
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.block.iter().for_each(|block| self.in_flight.outlive(&block.hold));
    }
}
