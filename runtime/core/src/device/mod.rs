//! Transfers to and from the memory of a GPU.
//!
//! A transfer whose two ends this process can name to the driver is one [`direct`] copy: within a
//! rank, or to a neighbour's memory mapped by CUDA IPC. Any other is cut into [`chunks`] and
//! [`staged`] through a [`pool`] of host buffers, by [`tasks`] that every poll advances on both
//! ranks. Nothing here touches the driver until a device segment is used.

mod chunks;
mod direct;
mod pool;
mod staged;
mod tasks;
mod transfer;

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};

pub(crate) use self::transfer::Then;
use crate::control::Control;
use crate::transport::Transport;

pub(crate) struct Devices {
    transport: &'static Transport,
    control: &'static Control,
    /// Streams with direct copies, and tasks.
    unfinished: AtomicUsize,
    streams: direct::Streams,
    tasks: tasks::Tasks,
    staging: staged::Staging,
    direct_copies: AtomicU64,
    staged_chunks: AtomicU64,
}

impl Devices {
    pub fn new(control: &'static Control, small_buffers: bool) -> Self {
        let transport = control.transport;
        let staging = staged::Staging::new(small_buffers);
        Self {
            transport,
            control,
            unfinished: Default::default(),
            streams: Default::default(),
            tasks: Default::default(),
            staging,
            direct_copies: Default::default(),
            staged_chunks: Default::default(),
        }
    }

    /// Whether a poll has anything to advance. No doorbell rings when a copy ends.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.unfinished.load(Acquire) != 0
    }

    /// Returns whether anything got further.
    pub fn advance(&self) -> bool {
        self.advance_streams() | self.run_tasks()
    }

    /// The counts for `--stats`.
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![
            ("direct_copies", self.direct_copies.load(Relaxed)),
            ("staged_chunks", self.staged_chunks.load(Relaxed)),
        ]
    }

    /// The lines of a hang report.
    pub fn waiting_for(&self) -> Vec<String> {
        let owes = |rank| format!("waiting for rank {rank} to serve a transfer of device memory");
        let mut lines: Vec<String> = self.control.calls.awaited().into_iter().map(owes).collect();
        lines.extend(self.is_copying().then(|| "waiting for the GPU to finish a copy".into()));
        lines
    }

    /// Ends the job for a failure that no call can answer for.
    #[cold]
    fn fail(&self, error: gasline_cuda::Error) -> ! {
        self.transport.platform.fatal(&format!(
            "a transfer of device memory failed: {error}; look for a kernel that faulted, or for \
             memory that was freed in use"
        ))
    }
}
