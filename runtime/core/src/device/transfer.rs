//! Starting a transfer that has an end in device memory: checking it, and choosing its path.

use std::sync::Arc;

use gasline_conduit::Atomic;

use super::Devices;
use super::batches::Route;
use crate::event::{Completion, Event, Local, Waiter, WhenFull};
use crate::layout::{Direction, Pair, Piece, Run, Span, pairs};
use crate::memory::{Location, Region, SegmentView};
use crate::transport::Place;
use crate::transport::net::{AtomicRequest, Means, Target, Tracking};
use crate::transport::record::OwnedRecord;
use crate::{Error, Result};

/// The ends of a transfer, each with its segment if that is in device memory.
pub(crate) struct Ends {
    pub(super) call: &'static str,
    pub(super) direction: Direction,
    pub(super) at: Location,
    pub(super) local: Option<Arc<Region>>,
    pub(super) remote: Option<Arc<Region>>,
}

/// The remote completion of a put.
pub(crate) enum Then {
    Request(OwnedRecord),
    /// With the flag's endpoint and range.
    Signal(Location, Piece, Atomic),
}

impl Devices {
    /// The ends of a transfer with `at` whose first local byte is `local`, unless both are in host memory.
    #[inline(always)]
    pub fn ends(
        &self,
        call: &'static str,
        direction: Direction,
        at: Location,
        local: impl FnOnce() -> *const u8,
    ) -> Option<Ends> {
        self.transport
            .regions
            .has_devices()
            .then(|| self.find_ends(call, direction, at, local() as usize))?
    }

    #[inline(never)]
    fn find_ends(
        &self,
        call: &'static str,
        direction: Direction,
        at: Location,
        local: usize,
    ) -> Option<Ends> {
        let regions = self.transport.regions;
        // Host and device addresses never clash.
        let local = regions.local_holding(local, 1).filter(|region| region.device().is_some());
        let remote = regions.bound_on_device(at);
        (local.is_some() || remote.is_some()).then_some(Ends { call, direction, at, local, remote })
    }

    pub(super) fn check_range(
        &self,
        call: &'static str,
        at: Location,
        range: Piece,
    ) -> Result<SegmentView> {
        self.transport.topology.check_rank(call, at.rank)?;
        Ok(self.transport.regions.find(call, at, range)?.view)
    }

    /// Checks the signal of a put. The flag may be in any segment of the target.
    pub fn signal_after(&self, ends: &Ends, flag: Piece, atomic: Atomic) -> Result<Then> {
        self.locate_flag(ends.call, ends.at, flag).map(|at| Then::Signal(at, flag, atomic))
    }

    pub(super) fn locate_flag(
        &self,
        call: &'static str,
        near: Location,
        flag: Piece,
    ) -> Result<Location> {
        let at = self.transport.regions.endpoint_holding(near.rank, flag).unwrap_or(near);
        self.check_range(call, at, flag).map(|_| at)
    }

    /// Starts a transfer between any kinds of memory for a stream or a kernel. It neither waits nor
    /// calls the driver.
    ///
    /// # Safety
    /// As for [`transfer`](Self::transfer).
    pub(super) unsafe fn start_for_gpu(
        &'static self,
        ends: Ends,
        extent: Piece,
        runs: impl IntoIterator<Item = Run>,
        done: &mut Event,
    ) -> Result<()> {
        let Ends { call, direction, at, .. } = ends;
        let net = &self.transport.net;
        // SAFETY: the remote side is checked, and the caller vouches for the local one.
        unsafe {
            if ends.local.is_some() || ends.remote.is_some() {
                let pairs = pairs(runs.into_iter(), extent.address);
                return self.start_data(ends, extent, pairs, done, None, WhenFull::Queue);
            }
            match (self.transport.place(call, at, extent, None)?, direction) {
                (Place::Mapped(start), _) => {
                    runs.into_iter()
                        .for_each(|it| direction.copy(it.local, start.add(it.offset), it.element));
                    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
                    Ok(())
                }
                (Place::Far(target), Direction::Get) => {
                    net.get(&target, runs, done, WhenFull::Queue)
                }
                (Place::Far(target), Direction::Put) => {
                    let tracking = Tracking { done: Some(done), local: None, copy: false };
                    let target = Target { packed: true, ..target };
                    net.put(&target, runs, None, tracking, WhenFull::Queue).map(drop)
                }
            }
        }
    }

    /// Does `then` once the data has `arrived`, and keeps `held` until that is complete too.
    pub(super) fn follow(
        &'static self,
        to: Location,
        arrived: Event,
        then: Then,
        held: impl Send + 'static,
    ) {
        self.spawn(async move {
            self.until(|| arrived.is_done()).await;
            self.complete_remotely(to, then).await;
            drop(held);
        });
    }

    /// Starts a put or a get. The runs' offsets count from `extent`, which holds their remote sides.
    ///
    /// # Safety
    /// As for a put or a get, for each element.
    #[inline(never)]
    pub unsafe fn transfer(
        &'static self,
        ends: Ends,
        extent: Piece,
        runs: impl IntoIterator<Item = Run>,
        then: Option<Then>,
        Completion { done, local, mode }: Completion<'_>,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let at = ends.at;
        let pairs = pairs(runs.into_iter(), extent.address);
        let when_full = WhenFull::new(mode, waiter);
        let local = if ends.direction == Direction::Put { local } else { Local::WithRemote };
        local.track(waiter, |local| {
            let mut arrived = Event::new();
            if then.is_some() {
                self.wait_for_room(when_full, || self.batches.has_room())?;
            }
            if !pairs.is_empty() {
                let data = if then.is_some() { &mut arrived } else { &mut *done };
                // SAFETY: the caller's promise.
                unsafe { self.start_data(ends, extent, pairs, data, local, when_full) }?;
            }
            if let Some(then) = then {
                self.follow(at, arrived, then, (self.batches.count_transfer(), done.hold()));
            }
            self.run_tasks();
            self.transport.doorbell.note_poll();
            self.transport.doorbell.wake_for_retry();
            Ok(())
        })
    }

    unsafe fn start_data(
        &'static self,
        Ends { call, direction, at, local, remote }: Ends,
        extent: Piece,
        pairs: Vec<Pair>,
        done: &mut Event,
        source_read: Option<&mut Event>,
        when_full: WhenFull<'_>,
    ) -> Result<()> {
        let view = self.check_range(call, at, extent)?;
        for pair in &pairs {
            self.check_local(call, local.as_deref(), pair.local)?;
        }
        let own_gpu = local.as_ref().and_then(|region| region.gpu());
        let reach = match remote.as_ref().and_then(|region| region.device()) {
            _ if matches!(when_full, WhenFull::Queue) => None,
            Some(memory) => memory.access().map(|way| (own_gpu.unwrap_or(&way.gpu), way.base)),
            None => own_gpu.zip(Some(view.local).filter(|base| *base != 0)),
        };
        let Some((gpu, base)) = reach else {
            if let Some(target) = self.adapter_target(at, [&local, &remote], &pairs) {
                let tracking = Tracking { done: Some(done), local: source_read, copy: false };
                // SAFETY: the remote side is checked, and the caller vouches for the local one.
                return unsafe {
                    self.start_on_adapter(direction, target, view.base, pairs, tracking, when_full)
                };
            }
            let route = Route { direction, at, gpu: own_gpu.cloned() };
            // SAFETY: the caller's promise.
            return unsafe { self.stage(route, pairs, done, source_read, when_full) };
        };
        let regions = self.transport.regions;
        let mut copies = Vec::with_capacity(pairs.len());
        let mut add = |here, there| {
            copies.push(if direction == Direction::Put { (there, here) } else { (here, there) });
        };
        for Pair { local: here, remote: there } in pairs {
            let there = Span { address: there.address - view.base + base, ..there };
            match (&local, &remote) {
                (None, _) => regions.pin(here, there, gpu.device, &mut add),
                (_, None) => regions.pin(there, here, gpu.device, |there, here| add(here, there)),
                _ => add(here, there),
            }
        }
        // SAFETY: the remote side is checked, and the caller vouches for the local one.
        unsafe { self.copy_directly(gpu, copies.into_iter(), done, source_read, when_full) }
    }

    /// Refuses a span that starts in this rank's device `segment`, and leaves it.
    pub(super) fn check_local(
        &self,
        call: &'static str,
        segment: Option<&Region>,
        span: Span,
    ) -> Result<()> {
        let Some(own) = segment.map(|it| it.view).filter(|own| !span.lies_in(own.range())) else {
            return Ok(());
        };
        Err(Error::OutsideSegment {
            call: call.into(),
            rank: self.transport.rank,
            address: span.address,
            len: span.len(),
            base: own.base,
            size: own.len,
        })
    }

    pub(super) fn wait_for_room(
        &'static self,
        when_full: WhenFull<'_>,
        mut has_room: impl FnMut() -> bool,
    ) -> Result<()> {
        match when_full {
            WhenFull::Wait(waiter) => waiter.wait_for(&mut has_room),
            WhenFull::Queue => {}
            _ if has_room() || (self.advance() && has_room()) => {}
            _ => return Err(Error::WouldBlock),
        }
        Ok(())
    }

    async fn complete_remotely(&'static self, to: Location, then: Then) {
        let transport = self.transport;
        let mut changed = Event::new();
        let sent = match then {
            Then::Request(record) => transport
                .destination("put", to.rank)
                .and_then(|to| transport.send(to, record.message(), WhenFull::Queue)),
            Then::Signal(at, flag, atomic) => self.start_signal(at, flag, atomic, &mut changed),
        };
        sent.unwrap_or_else(|error| transport.platform.fatal(&error.to_string()));
        self.until(|| changed.is_done()).await;
    }

    /// Starts to change a flag that has been checked.
    pub(super) fn start_signal(
        &'static self,
        at: Location,
        flag: Piece,
        atomic: Atomic,
        done: &mut Event,
    ) -> Result<()> {
        let transport = self.transport;
        if transport.regions.bound_on_device(at).is_some() {
            self.signal_device(at, flag.address, atomic, done);
            return Ok(());
        }
        // SAFETY: the flag is checked, the put's caller vouched for it, and nothing is fetched.
        unsafe {
            match transport.place("put with signal", at, flag, None)? {
                Place::Mapped(flag) => transport.signal_mapped(at.rank, flag, atomic),
                Place::Far(target) => {
                    let target = Target { means: Means::Messages, ..target };
                    transport.net.atomic(
                        &target,
                        AtomicRequest { atomic, fetched: std::ptr::null_mut() },
                        Some(done),
                        WhenFull::Queue,
                    )?;
                }
            }
        }
        Ok(())
    }
}
