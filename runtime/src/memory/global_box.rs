//! Memory that one rank allocates by itself, and that any rank can reach.

mod owner;

use std::any::type_name;
use std::hash::BuildHasher;
use std::marker::PhantomData;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use gasline_core::extension::profile::{self, Kind};
use gasline_core::extension::{Locate, placed};
use gasline_pshm::copy;
use rustc_hash::FxBuildHasher;

pub use self::owner::Boxes;
use self::owner::{CLOSE, CLOSE_AND_FREE, Header, OPEN, Order, READ};
use crate::job::activity::{Sending, client, has_left, is_client};
use crate::job::team::{Common, Team};
use crate::memory::allocation::{Allocation, Part};
use crate::memory::pointer::{GlobalAddress, GlobalPtr, GlobalSlice};
use crate::memory::segment::Memory;
use crate::memory::shared::Element;
use crate::messages::messenger::{NO_REPLY, Service, stray};
use crate::raw::MAX_MEDIUM;
use crate::{Error, Rank, Result};

impl Order {
    /// Returns the header, after filling `read` if the owner has read anything.
    #[track_caller]
    fn ask(self, call: &'static str, common: &Common, read: &mut [u8]) -> Result<Header> {
        let owner = Memory::maker_of(self.id);
        let header = if owner == common.messenger.runtime.rank() && self.verb != READ {
            self.obey(common, &mut Vec::new())
        } else {
            let take_reply = |reply: &[u8]| {
                let (bytes, header) =
                    reply.split_last_chunk::<{ size_of::<Header>() }>().ok_or_else(stray)?;
                if bytes.len() == read.len() {
                    read.copy_from_slice(bytes);
                }
                Ok(pod_read_unaligned(header))
            };
            let target = (owner, Service::Boxes.index());
            common.messenger.call(Sending::begin(call)?, target, bytes_of(&self), take_reply)?
        };
        if header.id == 0 { Err(Error::StaleAddress).here() } else { Ok(header) }
    }

    fn tell(self, common: &Common) -> Result<()> {
        let owner = Memory::maker_of(self.id);
        if owner == common.messenger.runtime.rank() {
            self.obey(common, &mut Vec::new());
            return Ok(());
        }
        let head = [Service::Boxes.index(), NO_REPLY];
        common.messenger.send(&Sending::begin("drop")?, owner, head, bytes_of(&self))
    }
}

/// A handle to elements that one rank has allocated, with no collective.
///
/// Send its [`address`](Self::address), or store it in shared memory. Any rank turns that into a
/// handle of its own with [`Team::open`], and then reads and writes the elements under the rules
/// of [`Shared`](crate::Shared). To read just once, [`Team::get_at`] needs no handle. A box belongs
/// to no team, so the ranks of its pointers are those of the job.
///
/// The elements are freed when the first handle is dropped, unless it is [leaked](Self::leak), or
/// when any handle calls [`free`](Self::free). Opening the address then gives
/// [`variant@Error::StaleAddress`]. Handles that are open keep the memory from being reused.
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
///
/// # Errors
/// An allocation that does not fit gives [`Error::SegmentFull`]. A handler can open and free only its
/// own rank's boxes.
#[derive(Debug)]
pub struct GlobalBox<T> {
    allocation: Allocation,
    part: Part,
    handle: u64,
    /// What a drop asks of the owner, if anything.
    on_drop: Option<u64>,
    element: PhantomData<T>,
}

#[inline]
fn element<T>() -> u64 {
    FxBuildHasher.hash_one((type_name::<T>(), size_of::<T>()))
}

/// # Boxes
impl Team {
    /// Allocates `len` zeroed elements on this rank alone. A handler or a task may call this too.
    #[track_caller]
    pub fn alloc_box<T: Element>(&self, len: usize) -> Result<GlobalBox<T>> {
        const { assert!(size_of::<T>() > 0, "a shared element needs at least one byte") };
        let bytes = len.saturating_mul(size_of::<T>());
        match Boxes::allocate(self.shared, element::<T>(), bytes, align_of::<T>()) {
            Ok(header) => Ok(self.handle_to(header, header.id, CLOSE_AND_FREE)),
            Err(largest) => Err(Error::SegmentFull {
                rank: self.runtime.rank(),
                bytes,
                largest,
                at: placed(()),
            }),
        }
    }

    /// A handle to the [`GlobalBox`] that holds `address`, for a round trip to its owner. An address
    /// that is null, freed or of another type gives [`variant@Error::StaleAddress`].
    #[track_caller]
    pub fn open<T: Element>(&self, address: GlobalAddress) -> Result<GlobalBox<T>> {
        let _call = profile::call("open", Kind::BlockingCall);
        self.owner_of(address)?;
        let handle = self.shared.memory.new_id(self.runtime.rank());
        let id = address.allocation();
        let order = Order { verb: OPEN, id, element: element::<T>(), handle, ..Order::default() };
        Ok(self.handle_to(order.ask("open", self.shared, &mut [])?, handle, CLOSE))
    }

    /// Reads the element of a [`GlobalBox`] at `address`, without opening the box. That takes one
    /// round trip, or none to a neighbour. It fails as [`open`](Self::open) does.
    ///
    /// ```
    /// use gasline::GlobalAddress;
    ///
    /// gasline::run(|world| {
    ///     // A list with one link on each rank, which leads to the rank before.
    ///     let link = world.alloc_box::<GlobalAddress>(1)?;
    ///     let all = world.allgather(&[link.address()])?;
    ///     if world.rank() > 0 {
    ///         link.at(0)?.put(all[world.rank() as usize - 1])?;
    ///     }
    ///     world.barrier()?;
    ///     let mut address = link.address();
    ///     for _ in 0..=world.rank() {
    ///         address = world.get_at(address)?;
    ///     }
    ///     assert!(address.is_null());
    ///     Ok(world.barrier()?)
    /// });
    /// ```
    #[inline]
    #[track_caller]
    pub fn get_at<T: Pod>(&self, address: GlobalAddress) -> Result<T> {
        let mut value = T::zeroed();
        self.read_at(address, std::slice::from_mut(&mut value)).map(|()| value)
    }

    /// The same for the elements from `address` on. After an error, `buffer` may hold anything.
    #[inline]
    #[track_caller]
    pub fn read_at<T: Pod>(&self, address: GlobalAddress, buffer: &mut [T]) -> Result<()> {
        let _call = profile::call("read_at", Kind::BlockingGet);
        const { assert!(size_of::<T>() > 0, "a shared element needs at least one byte") };
        let owner = self.owner_of(address)?;
        if owner != self.runtime.rank() {
            client("get")?;
        }
        let start = address.index();
        let end = start.saturating_add(buffer.len());
        let order = Order {
            verb: READ,
            id: address.allocation(),
            element: element::<T>(),
            handle: 0,
            offset: start.saturating_mul(size_of::<T>()),
            len: size_of_val(buffer),
        };
        let header = if self.runtime.neighbours().binary_search(&owner).is_ok() {
            profile::note_transfer(owner, order.len);
            let header = self.read_mapped(order, address.part(), bytemuck::cast_slice_mut(buffer));
            header.ok_or(Error::StaleAddress).here()?
        } else if order.len <= MAX_MEDIUM - size_of::<Header>() {
            order.ask("get", self.shared, bytemuck::cast_slice_mut(buffer))?
        } else {
            // Beside so many bytes, another round trip costs less than copying them into a reply.
            return self.open::<T>(address)?.slice().slice(start..end)?.get(buffer);
        };
        let len = header.bytes / size_of::<T>();
        if end <= len {
            Ok(())
        } else {
            Err(Error::BadRange { call: placed("get"), start, end, len })
        }
    }

    /// Carries out an order to read a neighbour's box, whose elements begin at `start` there.
    /// Returns the header, unless the box is gone. An identity is never used again, so if the header is
    /// there before and after, the bytes were the box's.
    #[inline]
    fn read_mapped(&self, order: Order, start: usize, buffer: &mut [u8]) -> Option<Header> {
        let owner = Memory::maker_of(order.id).into();
        let with_header = |len: usize| {
            let first = start.checked_sub(size_of::<Header>())?;
            let mapped =
                self.runtime.mapped(owner, first, len.checked_add(size_of::<Header>())?)?;
            Some(mapped.wrapping_add(size_of::<Header>()))
        };
        // SAFETY: that much is mapped.
        let header = unsafe { Header::before(with_header(0)?) };
        if (header.id, header.element, header.start) != (order.id, order.element, start) {
            return None;
        }
        let end = order.offset.saturating_add(order.len);
        if end > header.bytes {
            return Some(header);
        }
        let mapped = with_header(end)?;
        // SAFETY: that much is mapped, and `copy` tolerates races.
        unsafe { copy(buffer.as_mut_ptr(), mapped.add(order.offset), buffer.len()) };
        // SAFETY: as before.
        (unsafe { Header::before(mapped) } == header).then_some(header)
    }

    /// The rank in the job that owns the box at `address`, if that can be one.
    #[inline]
    #[track_caller]
    fn owner_of(&self, address: GlobalAddress) -> Result<Rank> {
        let owner = Memory::maker_of(address.allocation());
        let is_possible = !address.is_null() && owner < self.runtime.size();
        if is_possible { Ok(owner) } else { Err(Error::StaleAddress).here() }
    }

    fn handle_to<T>(&self, header: Header, handle: u64, on_drop: u64) -> GlobalBox<T> {
        let Header { id, start, bytes, .. } = header;
        let part = Part::new(self.runtime, Memory::maker_of(id), start, bytes);
        let allocation = Allocation::of_one_part(self.shared.world(), id, part);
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
        GlobalAddress::new(self.allocation.id, self.part.address, 0)
    }

    /// The pointer that the address of one of its elements stands for.
    #[track_caller]
    pub fn resolve(&self, address: GlobalAddress) -> Result<GlobalPtr<'_, T>> {
        if address.allocation() != self.allocation.id {
            return Err(Error::StaleAddress).here();
        }
        self.at(address.index())
    }

    /// Gives up the handle, and leaves the elements allocated until some other calls `free`.
    pub fn leak(mut self) -> GlobalAddress {
        self.on_drop = Some(CLOSE);
        self.address()
    }

    /// Frees the elements, once this handle's transfers are complete. When it returns, their address
    /// is stale on every rank. A second free gives [`variant@Error::StaleAddress`].
    #[track_caller]
    pub fn free(mut self) -> Result<()> {
        let team = &self.allocation.team;
        self.allocation.in_flight().wait(team.runtime)?;
        let freed = self.order(CLOSE_AND_FREE).ask("free", team.shared, &mut []);
        if matches!(freed, Ok(_) | Err(Error::StaleAddress { .. })) {
            self.on_drop = None;
        }
        freed.map(drop)
    }
}

impl<T> GlobalBox<T> {
    fn order(&self, verb: u64) -> Order {
        let id = self.allocation.id;
        Order { verb, id, element: element::<T>(), handle: self.handle, ..Order::default() }
    }
}

impl<T> Drop for GlobalBox<T> {
    fn drop(&mut self) {
        let Some(verb) = self.on_drop.filter(|_| !has_left()) else { return };
        let common = self.allocation.team.shared;
        let owner = self.part.owner;
        let order = self.order(verb);
        let in_flight = self.allocation.in_flight().events();
        if in_flight.is_empty() && (is_client() || owner == self.allocation.team.rank()) {
            // It fails only as the job closes, when the memory no longer matters.
            let _ = order.tell(common);
            return;
        }
        common.executor.defer(async move {
            for transfer in in_flight {
                transfer.await;
            }
            order.tell(common)
        });
    }
}
