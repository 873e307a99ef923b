//! Memory that one rank allocates by itself, and that any rank can reach.
//!
//! The owner keeps a list of the handles to each block, on all ranks. A free makes the address stale
//! at once, but the memory is reused only when the last handle is gone. So a transfer, which needs
//! nothing of the owner, can never land in another allocation.

use std::any::type_name;
use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Mutex;

use bytemuck::{Pod, Zeroable};
use gasline_core::extension::{Locate, lock};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::collectives::agreement::digest;
use crate::job::activity::{Sending, has_left, is_client};
use crate::job::team::{Common, Team};
use crate::job::world::World;
use crate::memory::allocation::{Allocation, Part};
use crate::memory::pointer::{GlobalAddress, GlobalPtr, GlobalSlice};
use crate::memory::shared::Element;
use crate::messages::message::Wire;
use crate::messages::messenger::{NO_REPLY, Request, Service};
use crate::{Error, Rank, Result};

/// The blocks that this rank owns, by identity.
#[derive(Default)]
pub struct Boxes {
    blocks: Mutex<FxHashMap<u64, Block>>,
    /// Makes the names of handles, which no other message may guess.
    secret: RandomState,
}

struct Block {
    addresses: Range<usize>,
    bytes: usize,
    element: u64,
    handles: FxHashSet<u64>,
    is_freed: bool,
}

const OPEN: u64 = 0;
const CLOSE: u64 = 1;
const CLOSE_AND_FREE: u64 = 2;

/// What a rank asks of a block's owner.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Order {
    verb: u64,
    block: u64,
    handle: u64,
    element: u64,
}

/// The order's handle, and the block's address and size. All zero if it is stale.
type Answer = [u64; 3];

impl Order {
    fn obey(self, common: &Common) -> Answer {
        let mut blocks = lock(&common.boxes.blocks);
        let Some(block) = blocks.get_mut(&self.block) else { return Answer::default() };
        let is_valid = !block.is_freed && block.element == self.element;
        let answer = [self.handle, block.addresses.start as u64, block.bytes as u64];
        if self.verb == OPEN {
            block.handles.extend(is_valid.then_some(self.handle));
        } else if block.handles.remove(&self.handle) {
            block.is_freed |= self.verb == CLOSE_AND_FREE;
        }
        if block.is_freed && block.handles.is_empty() {
            // SAFETY: no handle is left, and each waited for its transfers.
            unsafe { common.memory.give_back(block.addresses.clone()) };
            blocks.remove(&self.block);
        }
        if is_valid { answer } else { Answer::default() }
    }

    /// Returns the block's address and size.
    #[track_caller]
    fn ask(self, call: &'static str, team: &Team, owner: Rank) -> Result<[usize; 2]> {
        let [handle, address, bytes] = if owner == team.rank() {
            self.obey(team.shared)
        } else {
            let sending = Sending::begin(call)?;
            let target = (owner, Service::Boxes.index());
            team.shared.messenger.call(
                sending,
                target,
                bytemuck::bytes_of(&self),
                Answer::decode,
            )?
        };
        let is_valid = handle == self.handle && address != 0;
        is_valid.then_some([address as usize, bytes as usize]).ok_or(Error::StaleAddress).here()
    }

    fn tell(self, common: &Common, owner: Rank) -> Result<()> {
        if owner == common.messenger.runtime.rank() {
            self.obey(common);
            return Ok(());
        }
        let head = [Service::Boxes.index(), NO_REPLY];
        common.messenger.send(&Sending::begin("drop")?, owner, head, bytemuck::bytes_of(&self))
    }
}

pub fn serve_boxes(common: &Common, request: &mut Request<'_>, bytes: &[u8]) -> Result<()> {
    let answer = Order::decode(bytes)?.obey(common);
    if request.wants_reply() { request.reply(bytemuck::bytes_of(&answer)) } else { Ok(()) }
}

/// A handle to elements that one rank has allocated, with no collective.
///
/// Send its [`address`](Self::address), or store it in shared memory. Any rank turns that into a
/// handle of its own with [`World::open`], and then reads and writes the elements under the rules
/// of [`Shared`](crate::Shared).
///
/// The elements are freed when the first handle is dropped, unless it is [leaked](Self::leak), or
/// when any handle calls [`free`](Self::free). Opening the address then gives
/// [`Error::StaleAddress`]. Handles that are open keep the memory from being reused.
///
/// ```
/// gasline::run(|world| {
///     let mine = world.alloc_box::<u32>(3)?;
///     mine.slice().put(&[1, 2, 3])?;
///     let all = world.allgather(&[mine.address()])?;
///     assert_eq!(world.open::<u32>(all[0])?.slice().to_vec()?, [1, 2, 3]);
///     world.barrier()?;
///     mine.free()?;
///     world.barrier()?;
///     assert!(world.open::<u32>(all[0]).is_err());
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct GlobalBox<T> {
    allocation: Allocation,
    part: Part,
    handle: u64,
    /// What a drop asks of the owner, if anything.
    on_drop: Option<u64>,
    element: PhantomData<T>,
}

fn element<T>() -> u64 {
    digest((type_name::<T>(), size_of::<T>()))
}

impl World {
    /// Allocates `len` zeroed elements on this rank alone. A handler or a task may call this too.
    #[track_caller]
    pub fn alloc_box<T: Element>(&self, len: usize) -> Result<GlobalBox<T>> {
        const { assert!(size_of::<T>() > 0, "a shared element needs at least one byte") };
        let Common { memory, boxes, .. } = self.shared;
        let rank = self.rank();
        let bytes = len.saturating_mul(size_of::<T>());
        let full = |largest| Error::SegmentFull { rank, bytes, largest, at: ().into() };
        let addresses = memory.take(bytes, align_of::<T>()).map_err(full).here()?;
        let id = memory.new_id(rank);
        let handle = self.new_handle();
        let address = addresses.start;
        let element = element::<T>();
        let handles = FxHashSet::from_iter([handle]);
        lock(&boxes.blocks)
            .insert(id, Block { addresses, bytes, element, handles, is_freed: false });
        Ok(self.handle_to(
            id,
            Part::new(self.runtime, rank, address, bytes),
            handle,
            CLOSE_AND_FREE,
        ))
    }

    /// A handle to the [`GlobalBox`] that holds `address`, for a round trip to its owner. An address
    /// that is null, freed or of another type gives [`Error::StaleAddress`].
    #[track_caller]
    pub fn open<T: Element>(&self, address: GlobalAddress) -> Result<GlobalBox<T>> {
        let block = address.allocation();
        let handle = self.new_handle();
        let place = address.within(block).filter(|(owner, _)| *owner < self.size());
        let (owner, _) = place.filter(|_| !address.is_null()).ok_or(Error::StaleAddress).here()?;
        let order = Order { verb: OPEN, block, handle, element: element::<T>() };
        let [start, bytes] = order.ask("open", self, owner)?;
        Ok(self.handle_to(block, Part::new(self.runtime, owner, start, bytes), handle, CLOSE))
    }

    fn new_handle(&self) -> u64 {
        self.shared.boxes.secret.hash_one(self.shared.memory.new_id(self.rank()))
    }

    fn handle_to<T>(&self, id: u64, part: Part, handle: u64, on_drop: u64) -> GlobalBox<T> {
        let allocation = Allocation::of_one_part(self, id, part);
        GlobalBox { allocation, part, handle, on_drop: Some(on_drop), element: PhantomData }
    }
}

impl<T: Element> GlobalBox<T> {
    /// All its elements.
    #[inline]
    pub fn slice(&self) -> GlobalSlice<'_, T> {
        GlobalSlice::new(&self.allocation, self.part.owner, self.part)
    }

    /// One of its elements.
    #[inline]
    #[track_caller]
    pub fn at(&self, index: usize) -> Result<GlobalPtr<'_, T>> {
        self.slice().at(index)
    }

    /// The address of its start.
    pub fn address(&self) -> GlobalAddress {
        GlobalAddress::new(self.allocation.id, self.part.owner, 0)
    }

    /// The pointer that the address of one of its elements stands for.
    #[track_caller]
    pub fn resolve(&self, address: GlobalAddress) -> Result<GlobalPtr<'_, T>> {
        self.at(address.within(self.allocation.id).ok_or(Error::StaleAddress).here()?.1)
    }

    /// Gives up the handle, and leaves the elements allocated until some other calls `free`.
    pub fn leak(mut self) -> GlobalAddress {
        self.on_drop = Some(CLOSE);
        self.address()
    }

    /// Frees the elements, once this handle's transfers are complete. When it returns, their address
    /// is stale on every rank. A second free gives [`Error::StaleAddress`].
    #[track_caller]
    pub fn free(mut self) -> Result<()> {
        let team = &self.allocation.team;
        self.allocation.in_flight().iter().try_for_each(|it| team.runtime.wait(it)).here()?;
        let freed = self.order(CLOSE_AND_FREE).ask("free", team, self.part.owner);
        if matches!(freed, Ok(_) | Err(Error::StaleAddress { .. })) {
            self.on_drop = None;
        }
        freed.map(drop)
    }
}

impl<T> GlobalBox<T> {
    fn order(&self, verb: u64) -> Order {
        Order { verb, block: self.allocation.id, handle: self.handle, element: element::<T>() }
    }
}

impl<T> Drop for GlobalBox<T> {
    fn drop(&mut self) {
        let Some(verb) = self.on_drop.filter(|_| !has_left()) else { return };
        let common = self.allocation.team.shared;
        let owner = self.part.owner;
        let order = self.order(verb);
        let in_flight = self.allocation.in_flight();
        if in_flight.is_empty() && (is_client() || owner == self.allocation.team.rank()) {
            // It fails only as the job closes, when the memory no longer matters.
            let _ = order.tell(common, owner);
            return;
        }
        common.executor.defer(async move {
            for transfer in in_flight {
                transfer.await;
            }
            order.tell(common, owner)
        });
    }
}
