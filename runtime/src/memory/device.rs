//! Segments in the memory of a GPU. The host has no reference to one, in any mode.

mod stream;

use std::any::type_name;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, Weak};

use bytemuck::Pod;
use gasline_core::extension::profile::{self, Kind};
use gasline_core::extension::{Locate, lock, placed};

pub use self::stream::Stream;
use crate::checks::{check_length, check_range};
use crate::collectives::agreement::{Motion, digest};
use crate::job::activity::{Sending, client};
use crate::job::lifecycle::{Birth, Hold, Revival};
use crate::job::team::Team;
use crate::memory::block::Block;
use crate::memory::in_flight::InFlight;
use crate::memory::transfer::{Transfer, complete};
use crate::messages::messenger::Service;
use crate::raw::{Completion, Endpoint, Event, Location, Runtime, Segment};
use crate::{Device, Error, Rank, Result};

/// The endpoints of segments that have been freed.
static SPARE_ENDPOINTS: Mutex<Vec<Endpoint>> = Mutex::new(Vec::new());

/// Device memory of which each member of a team owns a part, and all can read and write every part.
///
/// A plain transfer is not ordered against the program's kernels. One on a [`Stream`] is, and kernels can
/// [communicate themselves](Self::kernel_handle).
///
/// The memory is reclaimed when every member has dropped its handle, or at once by
/// [`free`](Self::free). Keep the handle for as long as a kernel uses it.
///
/// ```no_run
/// use gasline::{Device, DeviceClass};
///
/// gasline::run(|world| {
///     let field = world.alloc_device::<f32>(Device::open(DeviceClass::Cuda, 0)?, 1024)?;
///     let next = (world.rank() + 1) % world.size();
///     field.on(next)?.slice(..2)?.put(&[1.0, 2.0])?;
///     world.barrier()?;
///     println!("a kernel may now read {:#x}", field.device_pointer());
///     Ok(field.free()?)
/// });
/// ```
///
/// # Errors
/// If any member's device lacks the room, the allocation fails on all. A rank that is not in the team
/// is refused.
#[derive(Debug)]
pub struct DeviceSegment<T> {
    team: Team,
    hold: Hold,
    /// For each member, its endpoint, its first address and its number of elements.
    parts: Box<[(Location, usize, usize)]>,
    in_flight: InFlight,
    /// The devices whose streams or kernels may be using it.
    users: Mutex<Vec<Device>>,
    own: Weak<Option<Owned>>,
    element: PhantomData<T>,
}

/// Consecutive elements of a [`DeviceSegment`] on one rank. To copy between it and other shared
/// memory, with strides or with a signal, see [`Block`].
///
/// ```no_run
/// use gasline::{Device, DeviceClass};
///
/// gasline::run(|world| {
///     let field = world.alloc_device::<u8>(Device::open(DeviceClass::Cuda, 0)?, 4)?;
///     field.local().slice(1..3)?.put(&[7, 8])?;
///     assert_eq!(field.local().to_vec()?, [0, 7, 8, 0]);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// A range outside it is refused, and so are a buffer of another length and any transfer in a handler.
#[derive(Debug, Clone, Copy)]
pub struct DeviceSlice<'a, T> {
    segment: &'a DeviceSegment<T>,
    at: Location,
    address: usize,
    len: usize,
}

impl Team {
    /// Collective: allocates `len` zeroed elements on a device of this rank. Devices and lengths may
    /// differ between members, and one that gives no device owns no elements. If any fails, all do.
    #[track_caller]
    pub fn alloc_device<T: Pod>(
        &self,
        device: impl Into<Option<Device>>,
        len: usize,
    ) -> Result<DeviceSegment<T>> {
        const { assert!(size_of::<T>() > 0, "a shared element needs at least one byte") };
        let runtime = self.runtime;
        let device = device.into();
        let element = digest((type_name::<DeviceSegment<T>>(), size_of::<T>()));
        let _turn = self.turn("alloc_device")?;
        let mut birth = Birth::new(self, Revival::Never);
        birth.agree(Motion::Allocate, element, || ((), [0; 2]))?;
        self.keep_neighbours_pages(device.is_some())?;
        let own = device
            .map(|device| self.bind_device(device, len.saturating_mul(size_of::<T>())))
            .transpose();
        let remark = match &own {
            Ok(Some(own)) => [own.endpoint.into(), own.base as u64, len as u64],
            Ok(None) => [0; 3],
            Err(_) => [u64::MAX; 3],
        };
        let remarks = self.agree(Motion::Place, element, &[remark])?;
        let own = own.here()?;
        if let Some(rank) = remarks.iter().position(|[endpoint, ..]| *endpoint == u64::MAX) {
            return Err(Error::resource(format!(
                "alloc_device: rank {rank} could not allocate its part; ask for less there"
            )))
            .here();
        }
        runtime.publish(self.raw(), own.as_ref().map(|own| own.endpoint).as_slice())?;
        let part = |(&[endpoint, address, len], rank): (&[u64; 3], Rank)| {
            (Location { rank, endpoint: endpoint as Endpoint }, address as usize, len as usize)
        };
        let own = Arc::new(own);
        Ok(DeviceSegment {
            team: self.clone(),
            users: Mutex::default(),
            own: Arc::downgrade(&own),
            hold: birth.enrol(own),
            parts: remarks.iter().zip(self.job_ranks()).map(part).collect(),
            in_flight: InFlight::default(),
            element: PhantomData,
        })
    }

    /// A copy to or from a device pins whole parts of the neighbours' segments. Members hear of it
    /// from this call, and the other neighbours by a message.
    fn keep_neighbours_pages(&self, has_device: bool) -> Result<()> {
        self.shared.memory.keep_pages();
        let outside = self.runtime.neighbours().iter().filter(|it| self.rank_of(**it).is_none());
        outside.filter(|_| has_device).try_for_each(|rank| {
            let sending = Sending::begin("alloc_device")?;
            let target = (*rank, Service::KeepPages.index());
            self.shared.messenger.call(sending, target, &[], |_| Ok(()))
        })
    }

    fn bind_device(&self, device: Device, bytes: usize) -> Result<Owned> {
        let spare = lock(&SPARE_ENDPOINTS).pop();
        let endpoint = spare.map_or_else(|| self.runtime.create_endpoint(), Ok)?;
        let segment = (self.runtime.create_device_segment(device, bytes))
            .inspect_err(|_| lock(&SPARE_ENDPOINTS).push(endpoint))?;
        self.runtime.bind_segment(endpoint, &segment)?;
        Ok(Owned {
            runtime: self.runtime,
            endpoint,
            base: segment.base().addr(),
            segment: Some(segment),
            device,
            kernel_handle: Mutex::default(),
        })
    }
}

/// This rank's part, which goes back to the device when this is dropped.
struct Owned {
    runtime: &'static Runtime,
    endpoint: Endpoint,
    base: usize,
    segment: Option<Segment>,
    device: Device,
    kernel_handle: Mutex<Option<usize>>,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // After a panic in the middle of the allocation, the others may have the address.
        if let Some(segment) = self.segment.take().filter(|_| !std::thread::panicking()) {
            // SAFETY: either the allocation has failed on all members, or its life has ended on all.
            unsafe {
                // It fails only if the GPU has, and then there is nothing to free.
                lock(&self.kernel_handle).take().map(|it| self.runtime.close_to_kernels(it));
                self.runtime.destroy_segment(segment);
            }
            lock(&SPARE_ENDPOINTS).push(self.endpoint);
        }
    }
}

impl<T> Drop for DeviceSegment<T> {
    fn drop(&mut self) {
        match self.track_streams() {
            Ok(()) => self.in_flight.outlive(&self.hold),
            // With no way to learn when the GPU has finished, the memory must stay.
            Err(_) => std::mem::forget(self.hold.clone()),
        }
    }
}

impl<T> DeviceSegment<T> {
    fn note_user(&self, device: Device) {
        let mut users = lock(&self.users);
        if !users.contains(&device) {
            users.push(device);
        }
    }

    /// Counts all that its users' streams have now as transfers in flight.
    fn track_streams(&self) -> Result<()> {
        let mut users = lock(&self.users);
        for device in &*users {
            self.in_flight.track(&self.team.runtime.after_streams(*device)?);
        }
        users.clear();
        Ok(())
    }
}

impl<T: Pod> DeviceSegment<T> {
    /// The part that `rank` owns.
    #[track_caller]
    pub fn on(&self, rank: Rank) -> Result<DeviceSlice<'_, T>> {
        let Some(&(at, address, len)) = self.parts.get(rank as usize) else {
            return Err(Error::RankOutOfRange { call: placed("on"), rank, size: self.team.size() });
        };
        Ok(DeviceSlice { segment: self, at, address, len })
    }

    /// The part that this rank owns.
    pub fn local(&self) -> DeviceSlice<'_, T> {
        self.on(self.team.rank()).expect("a member has a part")
    }

    /// The `CUdeviceptr` of this rank's part, for a kernel in its device's primary context. It is 0
    /// on a rank that gave no device.
    pub fn device_pointer(&self) -> u64 {
        self.local().address as u64
    }

    /// The address at which this rank's kernels reach the part of `rank` by loads and stores, if they can.
    #[track_caller]
    pub fn device_pointer_on(&self, rank: Rank) -> Result<Option<u64>> {
        let part = self.on(rank)?;
        client("device_pointer_on")?;
        let own = self.with_own("device_pointer_on", |own| Ok(own.device))?;
        self.note_user(own);
        let found = (part.len > 0).then(|| self.team.runtime.device_pointer(part.at, part.address));
        Ok(found.transpose().here()?.flatten().map(|address| address as u64))
    }

    /// The `gasline_device_t` by which this rank's kernels communicate with every member's part, through
    /// `gasline_device.cuh`. They name it by [`DeviceSlice::address`].
    #[track_caller]
    pub fn kernel_handle(&self) -> Result<u64> {
        client("kernel_handle")?;
        self.with_own("kernel_handle", |own| {
            self.note_user(own.device);
            let targets = Vec::from_iter(self.parts.iter().map(|part| part.0));
            let mut handle = lock(&own.kernel_handle);
            let opened =
                handle.map_or_else(|| own.runtime.open_to_kernels(own.endpoint, &targets), Ok)?;
            Ok(*handle.insert(opened) as u64)
        })
    }

    #[track_caller]
    fn with_own<R>(&self, call: &str, act: impl FnOnce(&Owned) -> Result<R>) -> Result<R> {
        let none = || Error::invalid(format!("{call}: this rank gave alloc_device no device"));
        self.own.upgrade().as_deref().and_then(Option::as_ref).ok_or_else(none).and_then(act).here()
    }

    /// Collective: gives the memory back, once every member's transfers are complete, on streams too.
    #[track_caller]
    pub fn free(self) -> Result<()> {
        let _turn = self.team.turn("free")?;
        self.track_streams().here()?;
        self.in_flight.wait(self.team.runtime)?;
        self.team.confirm(Motion::Free, self.hold.id())?;
        self.hold.reclaim();
        // Each member needs its neighbours to poll until they have unmapped its part.
        self.team.barrier()
    }
}

impl<'a, T: Pod> DeviceSlice<'a, T> {
    /// The number of elements.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The address of its first element, as its owner has it.
    pub fn address(self) -> u64 {
        self.address as u64
    }

    /// A range of its elements.
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = check_range(range, self.len)?;
        Ok(Self { address: self.address + range.start * size_of::<T>(), len: range.len(), ..self })
    }

    /// Writes `values`, which has the same length, and returns when they are there.
    #[track_caller]
    pub fn put(self, values: &[T]) -> Result<()> {
        // SAFETY: `values` outlasts the wait.
        complete("put", Kind::BlockingPut, self.segment.team.runtime, |done| unsafe {
            self.start_put(values, done)
        })
    }

    /// Reads the elements into `buffer`, which has the same length.
    #[track_caller]
    pub fn get(self, buffer: &mut [T]) -> Result<()> {
        // SAFETY: as for `put`.
        complete("get", Kind::BlockingGet, self.segment.team.runtime, |done| unsafe {
            self.start_get(buffer, done)
        })
    }

    /// Reads the elements into a new vector.
    #[track_caller]
    pub fn to_vec(self) -> Result<Vec<T>> {
        self.get_owned(bytemuck::zeroed_vec(self.len))?.wait()
    }

    /// Starts to write `values`, which has the same length.
    #[track_caller]
    pub fn put_owned(self, values: Vec<T>) -> Result<Transfer<Vec<T>>> {
        let _call = profile::call("put_owned", Kind::Transfer);
        // SAFETY: the transfer keeps the vector, or leaks it, and the segment tracks the event.
        let transfer = unsafe {
            Transfer::start(self.segment.team.runtime, values, |values, done| {
                self.start_put(values, done).map(|()| self.segment.in_flight.track(done))
            })
        };
        transfer.map(Transfer::of_put)
    }

    /// Starts to read the elements into `buffer`, which has the same length.
    #[track_caller]
    pub fn get_owned(self, buffer: Vec<T>) -> Result<Transfer<Vec<T>>> {
        let _call = profile::call("get_owned", Kind::Transfer);
        // SAFETY: as for `put_owned`.
        unsafe {
            Transfer::start(self.segment.team.runtime, buffer, |buffer, done| {
                self.start_get(buffer, done).map(|()| self.segment.in_flight.track(done))
            })
        }
    }

    /// # Safety
    /// Until `done` is done, `values` is unchanged and the segment is not freed.
    unsafe fn start_put(self, values: &[T], done: &mut Event) -> Result<()> {
        check_length("put", values.len(), self.len)?;
        client("put")?;
        let runtime = self.segment.team.runtime;
        let source = values.as_ptr().cast();
        let bytes = size_of_val(values);
        // SAFETY: the caller's promise.
        unsafe { runtime.put(self.at, self.address, source, bytes, Completion::new(done)) }
    }

    /// # Safety
    /// Until `done` is done, `buffer` is left alone and the segment is not freed.
    unsafe fn start_get(self, buffer: &mut [T], done: &mut Event) -> Result<()> {
        check_length("get", buffer.len(), self.len)?;
        client("get")?;
        let runtime = self.segment.team.runtime;
        let to = buffer.as_mut_ptr().cast();
        let bytes = size_of_val(buffer);
        // SAFETY: the caller's promise; and any bytes are a valid `T`.
        unsafe { runtime.get(to, self.at, self.address, bytes, Completion::new(done)) }
    }
}

impl<'a, T: Pod> From<DeviceSlice<'a, T>> for Block<'a, T> {
    fn from(slice: DeviceSlice<'a, T>) -> Self {
        Self::new(slice.segment.team.runtime, (slice.at, slice.address), slice.len)
    }
}
