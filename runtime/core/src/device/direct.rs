//! Copies that the driver makes in one step.
//!
//! A transfer has a stream to itself, unless its thread has one running for the same event: those
//! are waited for together in any case. So a copy is complete when its stream is idle.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex};

use super::Devices;
use crate::event::{DeferWakers, Event, Pending, WhenFull};
use crate::gpu::{Gpu, Lease};
use crate::layout::Span;
use crate::sync::{lock, try_lock};
use crate::thread::Thread;
use crate::{Error, Result};

/// A thread with this many streams running waits for one of them.
const STREAMS_PER_THREAD: usize = 16;

/// A stream with copies on it.
struct Stream {
    lease: Lease,
    thread: usize,
    /// For the sources, whose events come first.
    local: Vec<Pending>,
    done: Pending,
}

#[derive(Default)]
pub(super) struct Streams {
    /// A stream is taken out while it is given a copy, which with pageable memory can take long.
    running: Mutex<Vec<Stream>>,
    count: AtomicUsize,
}

impl Devices {
    pub fn is_copying(&self) -> bool {
        self.streams.count.load(Relaxed) != 0
    }

    /// Starts to copy the second span of each pair to the first.
    ///
    /// # Safety
    /// The spans may be read and written until `done` is done.
    pub(super) unsafe fn copy_directly(
        &'static self,
        gpu: &Arc<Gpu>,
        pairs: impl Iterator<Item = (Span, Span)>,
        done: &mut Event,
        local: Option<&mut Event>,
        when_full: WhenFull<'_>,
    ) -> Result<()> {
        let mut stream = self.take_stream(gpu, done, when_full)?;
        // SAFETY: the stream holds `done` until it is idle.
        let started = unsafe { stream.lease.copy(pairs) };
        if let Some(local) = local
            && !stream.local.last().is_some_and(|held| local.is_held_by(held))
        {
            stream.local.push(local.hold());
        }
        lock(&self.streams.running).push(stream);
        self.direct_copies.fetch_add(1, Relaxed);
        started.map_err(|error| Error::resource(format!("cannot copy device memory: {error}")))
    }

    fn take_stream(
        &'static self,
        gpu: &Arc<Gpu>,
        done: &mut Event,
        when_full: WhenFull<'_>,
    ) -> Result<Stream> {
        let streams = &self.streams;
        let thread = std::ptr::from_ref(Thread::current()) as usize;
        let has_room = |running: &[Stream]| {
            running.iter().filter(|stream| stream.thread == thread).count() < STREAMS_PER_THREAD
        };
        let mut running = lock(&streams.running);
        let is_shared = |stream: &Stream| {
            stream.thread == thread
                && done.is_held_by(&stream.done)
                && Arc::ptr_eq(&stream.lease.gpu, gpu)
        };
        if let Some(index) = running.iter().position(is_shared) {
            return Ok(running.swap_remove(index));
        }
        let is_full = !has_room(&running);
        drop(running);
        if is_full {
            self.wait_for_room(when_full, || has_room(&lock(&streams.running)))?;
        }
        let lease = gpu.lease()?;
        streams.count.fetch_add(1, Relaxed);
        self.unfinished.fetch_add(1, Relaxed);
        Ok(Stream { lease, thread, local: Vec::new(), done: done.hold() })
    }

    /// Returns whether any copy has finished.
    pub(super) fn advance_streams(&self) -> bool {
        let streams = &self.streams;
        let _wakers = DeferWakers::new();
        let Some(mut running) = try_lock(&streams.running) else { return false };
        let before = running.len();
        let mut failure = None;
        let is_progress_thread = Thread::current().is_progress_thread.get();
        running.retain(|stream| {
            let _leave = match stream.lease.gpu.service_or_driver() {
                Err(service) if is_progress_thread => {
                    service.wake_helper();
                    return true;
                }
                leave => leave.ok(),
            };
            !stream.lease.is_idle().map_err(|error| failure = Some(error)).unwrap_or(false)
        });
        let finished = before - running.len();
        drop(running);
        if let Some(error) = failure {
            self.fail(error);
        }
        if finished > 0 {
            streams.count.fetch_sub(finished, Relaxed);
            self.unfinished.fetch_sub(finished, Release);
        }
        finished > 0
    }
}
