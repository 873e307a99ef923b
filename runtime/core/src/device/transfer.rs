//! Starting a transfer that has an end in device memory: checking it, and choosing its path.

use std::sync::Arc;

use gasline_conduit::Atomic;

use super::Devices;
use crate::event::{Completion, Event, Local, Waiter, WhenFull};
use crate::layout::{Direction, Pair, Piece, Run, Span, pairs};
use crate::memory::{Location, Region, SegmentView};
use crate::transport::Place;
use crate::transport::net::{Means, Target};
use crate::transport::record::OwnedRecord;
use crate::{Error, Result};

/// The ends of a transfer, each with its segment if that is in device memory. At least one is.
pub(crate) struct Ends {
    call: &'static str,
    direction: Direction,
    at: Location,
    local: Option<Arc<Region>>,
    remote: Option<Arc<Region>>,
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

    fn check_range(&self, call: &'static str, at: Location, range: Piece) -> Result<SegmentView> {
        self.transport.topology.check_rank(call, at.rank)?;
        Ok(self.transport.regions.find(call, at, range)?.view)
    }

    /// Checks the signal of a put. The flag of a device segment may be in its owner's host segment.
    pub fn signal_after(&self, ends: &Ends, flag: Piece, atomic: Atomic) -> Result<Then> {
        let host = Location::from(ends.at.rank);
        let is_on_host = ends.remote.is_some() && self.check_range(ends.call, host, flag).is_ok();
        let at = if is_on_host { host } else { ends.at };
        self.check_range(ends.call, at, flag).map(|_| Then::Signal(at, flag, atomic))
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
                self.wait_for_room(when_full, || self.staging.has_room())?;
            }
            if !pairs.is_empty() {
                let data = if then.is_some() { &mut arrived } else { &mut *done };
                // SAFETY: the caller's promise.
                unsafe { self.start_data(ends, extent, pairs, data, local, when_full) }?;
            }
            if let Some(then) = then {
                let held = (self.staging.count_transfer(), done.hold());
                self.spawn(async move {
                    self.until(|| arrived.is_done()).await;
                    self.complete_remotely(at, then).await;
                    drop(held);
                });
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
        if let Some(own) = local.as_ref().map(|region| region.view)
            && let Some(pair) = pairs.iter().find(|pair| !pair.local.lies_in(own.range()))
        {
            let rank = self.transport.rank;
            let address = pair.local.address;
            let len = pair.local.len();
            return Err(Error::OutsideSegment {
                call: call.into(),
                rank,
                address,
                len,
                base: own.base,
                size: own.len,
            });
        }
        let own_gpu = local.as_ref().and_then(|region| region.gpu());
        let reach = match remote.as_ref().and_then(|region| region.device()) {
            Some(memory) => memory.access().map(|way| (own_gpu.unwrap_or(&way.gpu), way.base)),
            None => own_gpu.zip(Some(view.local).filter(|base| *base != 0)),
        };
        let Some((gpu, base)) = reach else {
            self.wait_for_room(when_full, || self.staging.has_room())?;
            // SAFETY: the caller's promise.
            unsafe { self.stage(direction, at, own_gpu.cloned(), pairs, done, source_read) };
            return Ok(());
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

    pub(super) fn wait_for_room(
        &self,
        when_full: WhenFull<'_>,
        mut has_room: impl FnMut() -> bool,
    ) -> Result<()> {
        match when_full {
            WhenFull::Wait(waiter) => waiter.wait_for(&mut has_room),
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
            Then::Signal(at, flag, atomic) if transport.regions.bound_on_device(at).is_some() => {
                return self.signal_device(at, flag.address, atomic).await;
            }
            // SAFETY: the flag is checked, the put's caller vouched for it, and nothing is fetched.
            Then::Signal(at, flag, atomic) => unsafe {
                transport.place("put with signal", at, flag, None).and_then(|place| match place {
                    Place::Mapped(flag) => {
                        transport.signal_mapped(at.rank, flag, atomic);
                        Ok(())
                    }
                    Place::Far(target) => {
                        let target = Target { means: Means::Messages, ..target };
                        let nowhere = std::ptr::null_mut();
                        transport.net.atomic(
                            &target,
                            atomic,
                            nowhere,
                            &mut changed,
                            WhenFull::Queue,
                        )
                    }
                })
            },
        };
        sent.unwrap_or_else(|error| transport.platform.fatal(&error.to_string()));
        self.until(|| changed.is_done()).await;
    }
}
