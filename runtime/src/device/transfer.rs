//! Starting a transfer that has an end in device memory: checking it, and choosing its path.

use std::sync::Arc;

use gasline_conduit::Atomic;
use gasline_pshm::Class;

use super::memory::DeviceMemory;
use super::span::{Pair, Span, pairs};
use crate::am::Message;
use crate::event::{Completion, Event, Local, Mode};
use crate::net::Run;
use crate::runtime::Runtime;
use crate::segment::{Location, Place};
use crate::vis::Piece;
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Put,
    Get,
}

/// The ends of a transfer, at least one of which is in device memory.
pub(crate) struct Ends {
    call: &'static str,
    at: Location,
    local: Option<Arc<DeviceMemory>>,
    remote: Option<Arc<DeviceMemory>>,
}

/// What follows a put's data.
enum Sequel {
    Request {
        handler: u8,
        args: Vec<u32>,
        payload: Option<Vec<u8>>,
    },
    /// The flag's endpoint and address.
    Signal(Location, usize, Atomic),
}

impl Runtime {
    /// The ends of a transfer with `at` whose first local byte is `local`, unless both are in host memory.
    #[inline(always)]
    pub(crate) fn device_ends(
        &self,
        call: &'static str,
        at: Location,
        local: impl FnOnce() -> *const u8,
    ) -> Option<Ends> {
        self.devices.is_used().then(|| self.find_device_ends(call, at, local() as usize))?
    }

    #[inline(never)]
    fn find_device_ends(&self, call: &'static str, at: Location, local: usize) -> Option<Ends> {
        let (local, remote) = (self.devices.holding(local), self.devices.bound(at));
        (local.is_some() || remote.is_some()).then_some(Ends { call, at, local, remote })
    }

    /// Starts a put or a get. The runs' offsets count from `extent`, which holds their remote
    /// sides. `notice` is sent as a request once the data is there.
    ///
    /// # Safety
    /// As for [`put`](Self::put) or [`get`](Self::get), for each element.
    #[inline(never)]
    pub(crate) unsafe fn device_transfer(
        &'static self,
        (direction, ends): (Direction, Ends),
        (extent, runs): (Piece, impl Iterator<Item = Run>),
        notice: Option<Message<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        let sequel = notice.map(|Message { handler, args, payload }| Sequel::Request {
            handler,
            args: args.to_vec(),
            payload: payload.map(<[u8]>::to_vec),
        });
        let pairs = pairs(runs, extent.address);
        // SAFETY: the caller's promise.
        unsafe { self.start_with_sequel((direction, ends), (extent, pairs), sequel, completion) }
    }

    /// Starts a put with a signal. The flag of a device segment may be in its owner's host segment.
    ///
    /// # Safety
    /// As for [`put_signal`](Self::put_signal).
    #[inline(never)]
    pub(crate) unsafe fn device_put_signal(
        &'static self,
        ends: Ends,
        (extent, source): (Piece, *const u8),
        (flag, atomic): (usize, Atomic),
        completion: Completion<'_>,
    ) -> Result<()> {
        let holds_flag =
            |at| self.segment(at).is_some_and(|view| view.offset_of(flag, 8).is_some());
        let host = Location::from(ends.at.rank);
        let at = if ends.remote.is_some() && holds_flag(host) { host } else { ends.at };
        self.check_range(ends.call, at, flag, 8)?;
        let run = Run::contiguous(source.cast_mut(), 0, extent.len);
        let data = (extent, pairs([run].into_iter(), extent.address));
        let sequel = Some(Sequel::Signal(at, flag, atomic));
        // SAFETY: the caller's promise.
        unsafe { self.start_with_sequel((Direction::Put, ends), data, sequel, completion) }
    }

    unsafe fn start_with_sequel(
        &'static self,
        (direction, ends): (Direction, Ends),
        (extent, pairs): (Piece, Vec<Pair>),
        sequel: Option<Sequel>,
        Completion { done, local, mode }: Completion<'_>,
    ) -> Result<()> {
        let (at, mut source_read, mut arrived) = (ends.at, Event::new(), Event::new());
        let local = match local {
            Local::Now if direction == Direction::Put => Some(&mut source_read),
            Local::Event(event) if direction == Direction::Put => Some(event),
            _ => None,
        };
        if sequel.is_some() {
            self.wait_for_device_room(mode, || self.devices.staging.has_room())?;
        }
        if !pairs.is_empty() {
            let data = if sequel.is_some() { &mut arrived } else { &mut *done };
            // SAFETY: the caller's promise.
            unsafe { self.start_data((direction, ends), (extent, pairs), (data, local), mode) }?;
        }
        if let Some(sequel) = sequel {
            let held = (self.devices.staging.count_transfer(), done.hold());
            self.devices.spawn(async move {
                self.devices.until(|| arrived.is_done()).await;
                self.follow(at, sequel).await;
                drop(held);
            });
        }
        self.devices.run_tasks();
        self.progress.note_poll();
        self.rouse_progress_thread();
        self.wait_in_any_context(&source_read);
        Ok(())
    }

    unsafe fn start_data(
        &'static self,
        (direction, Ends { call, at, local, remote }): (Direction, Ends),
        (extent, pairs): (Piece, Vec<Pair>),
        events: (&mut Event, Option<&mut Event>),
        mode: Mode,
    ) -> Result<()> {
        let view = self.check_range(call, at, extent.address, extent.len)?;
        if let Some(memory) = &local
            && let Some(pair) = pairs.iter().find(|pair| !pair.local.lies_in(memory.view))
        {
            let (address, len) = (pair.local.address, pair.local.len());
            let (base, size) = (memory.view.base, memory.view.len);
            return Err(Error::OutsideSegment { call, rank: self.rank, address, len, base, size });
        }
        let own_gpu = local.as_ref().map(|memory| memory.gpu());
        let reach = match &remote {
            Some(memory) => memory.access().map(|way| (own_gpu.unwrap_or(&way.gpu), way.base)),
            None => own_gpu.zip(Some(view.local).filter(|base| *base != 0)),
        };
        let Some((gpu, base)) = reach else {
            self.wait_for_device_room(mode, || self.devices.staging.has_room())?;
            // SAFETY: the caller's promise.
            unsafe { self.stage((direction, at), own_gpu.cloned(), pairs, events) };
            return Ok(());
        };
        let (host, mut copies) = (&self.devices.host, Vec::with_capacity(pairs.len()));
        let mut add = |here, there| {
            copies.push(if direction == Direction::Put { (there, here) } else { (here, there) });
        };
        for Pair { local: here, remote: there } in pairs {
            let there = Span { address: there.address - view.base + base, ..there };
            match (&local, &remote) {
                (None, _) => host.pin((here, there), gpu.device, &mut add),
                (_, None) => host.pin((there, here), gpu.device, |there, here| add(here, there)),
                _ => add(here, there),
            }
        }
        // SAFETY: the remote side is checked, and the caller vouches for the local one.
        unsafe { self.copy_directly(gpu, copies.into_iter(), events, mode) }
    }

    pub(super) fn wait_for_device_room(
        &'static self,
        mode: Mode,
        mut has_room: impl FnMut() -> bool,
    ) -> Result<()> {
        if mode == Mode::Wait {
            return self.wait_until(has_room);
        }
        if !has_room() {
            self.advance_lanes();
            self.devices.run_tasks();
        }
        if has_room() { Ok(()) } else { Err(Error::WouldBlock) }
    }

    async fn follow(&'static self, to: Location, sequel: Sequel) {
        match sequel {
            Sequel::Request { handler, args, payload } => {
                let message = Message { handler, args: &args, payload: payload.as_deref() };
                self.send_regardless(to.rank, Class::Request, message);
            }
            Sequel::Signal(at, flag, atomic) if self.devices.bound(at).is_some() => {
                self.signal_device(at, flag, atomic).await;
            }
            Sequel::Signal(at, flag, atomic) => {
                let mut changed = Event::new();
                self.devices.until(|| self.try_signal_host(at, flag, atomic, &mut changed)).await;
                self.devices.until(|| changed.is_done()).await;
            }
        }
    }

    /// Returns whether there was room to start.
    fn try_signal_host(
        &'static self,
        at: Location,
        flag: usize,
        atomic: Atomic,
        done: &mut Event,
    ) -> bool {
        let place = self.place("put with signal", at, flag, 8);
        match place.unwrap_or_else(|error| self.fatal(&error.to_string())) {
            Place::Mapped(flag) => {
                // SAFETY: the flag was checked, and the put's caller vouched for it.
                unsafe { self.signal_mapped(at.rank, flag, atomic) };
                true
            }
            Place::Far(mut target, offset) => {
                target.key = None;
                let completion =
                    Completion { done, local: Local::WithRemote, mode: Mode::Immediate };
                // SAFETY: as above; and nothing is fetched.
                unsafe { self.net_atomic(target, offset, atomic, std::ptr::null_mut(), completion) }
                    .is_ok()
            }
        }
    }
}
