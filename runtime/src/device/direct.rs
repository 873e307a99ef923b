//! Copies that the driver makes in one step.
//!
//! A transfer has a stream to itself, unless its thread has one running for the same event: those
//! are waited for together in any case. So a copy is complete when its stream is idle.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex};

use super::gpu::{Gpu, Lease};
use super::span::Span;
use crate::event::{Event, Mode, Pending};
use crate::runtime::Runtime;
use crate::sync::{lock, try_lock};
use crate::thread::Thread;
use crate::{Error, Result};

/// A thread with this many streams running waits for one of them.
const LANES_PER_THREAD: usize = 16;

/// A stream with copies on it.
struct Lane {
    lease: Lease,
    thread: usize,
    /// For the sources, whose events come first.
    local: Vec<Pending>,
    done: Pending,
}

#[derive(Default)]
pub(super) struct Lanes {
    /// A lane is taken out while it is given a copy, which with pageable memory can take long.
    running: Mutex<Vec<Lane>>,
    count: AtomicUsize,
}

impl Lanes {
    pub fn are_copying(&self) -> bool {
        self.count.load(Relaxed) != 0
    }
}

impl Runtime {
    /// Starts to copy the second span of each pair to the first.
    ///
    /// # Safety
    /// The spans may be read and written until `done` is done.
    pub(super) unsafe fn copy_directly(
        &'static self,
        gpu: &Arc<Gpu>,
        pairs: impl Iterator<Item = (Span, Span)>,
        (done, local): (&mut Event, Option<&mut Event>),
        mode: Mode,
    ) -> Result<()> {
        let mut lane = self.take_lane(gpu, done, mode)?;
        // SAFETY: the lane holds `done` until its stream is idle.
        let started = unsafe { lane.lease.copy(pairs) };
        if let Some(local) = local
            && !lane.local.last().is_some_and(|held| local.is_held_by(held))
        {
            lane.local.push(local.hold());
        }
        lock(&self.devices.lanes.running).push(lane);
        self.devices.direct_copies.fetch_add(1, Relaxed);
        started.map_err(|error| Error::Resource(format!("cannot copy device memory: {error}")))
    }

    fn take_lane(&'static self, gpu: &Arc<Gpu>, done: &mut Event, mode: Mode) -> Result<Lane> {
        let (lanes, thread) = (&self.devices.lanes, std::ptr::from_ref(Thread::current()) as usize);
        let has_room = |running: &[Lane]| {
            running.iter().filter(|lane| lane.thread == thread).count() < LANES_PER_THREAD
        };
        let mut running = lock(&lanes.running);
        let is_shared = |lane: &Lane| {
            lane.thread == thread
                && done.is_held_by(&lane.done)
                && Arc::ptr_eq(&lane.lease.gpu, gpu)
        };
        if let Some(index) = running.iter().position(is_shared) {
            return Ok(running.swap_remove(index));
        }
        let is_full = !has_room(&running);
        drop(running);
        if is_full {
            self.wait_for_device_room(mode, || has_room(&lock(&lanes.running)))?;
        }
        let lease = gpu.lease()?;
        lanes.count.fetch_add(1, Relaxed);
        self.devices.unfinished.fetch_add(1, Relaxed);
        Ok(Lane { lease, thread, local: Vec::new(), done: done.hold() })
    }

    /// Returns whether any copy has finished.
    pub(super) fn advance_lanes(&'static self) -> bool {
        let lanes = &self.devices.lanes;
        let Some(mut running) = try_lock(&lanes.running) else { return false };
        let (before, mut failure) = (running.len(), None);
        running.retain(|lane| {
            !lane.lease.is_idle().map_err(|error| failure = Some(error)).unwrap_or(false)
        });
        let finished = before - running.len();
        drop(running);
        if let Some(error) = failure {
            self.device_failed(error);
        }
        if finished > 0 {
            lanes.count.fetch_sub(finished, Relaxed);
            self.devices.unfinished.fetch_sub(finished, Release);
        }
        finished > 0
    }
}
