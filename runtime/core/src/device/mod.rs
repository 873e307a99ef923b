//! Transfers to and from the memory of a GPU.
//!
//! A transfer whose two ends this process can name to the driver is one [`direct`] copy: within a
//! rank, or to a neighbour's memory mapped by IPC. Across a network it goes through the [`adapter`] if
//! that can reach both ends. Any other is cut into [`chunks`] and [`staged`] through a [`pool`] of host
//! buffers, by [`tasks`] that every poll advances on both ranks.
//!
//! A transfer can also start [`on_stream`], or [`from_kernels`]. A GPU may then wait for the runtime, which
//! leaves the driver to a [`helper`]. Nothing here touches the driver until a device segment is used.

mod adapter;
mod batches;
mod chunks;
mod direct;
mod from_kernels;
mod helper;
mod on_stream;
mod pool;
mod staged;
mod tasks;
mod transfer;

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};

pub use self::adapter::device_path;
pub(crate) use self::on_stream::StreamWork;
pub(crate) use self::transfer::Then;
use crate::control::Control;
use crate::transport::Transport;

pub(crate) struct Devices {
    transport: &'static Transport,
    control: &'static Control,
    /// Streams with direct copies, tasks, and kernels' queues.
    unfinished: AtomicUsize,
    /// The gates and queues in which a GPU may leave work at any moment.
    watched: AtomicUsize,
    gates: on_stream::Gates,
    queues: from_kernels::Queues,
    proofs: adapter::Proofs,
    has_progress_thread: bool,
    streams: direct::Streams,
    tasks: tasks::Tasks,
    staging: staged::Staging,
    batches: batches::Batches,
    direct_copies: AtomicU64,
    staged_chunks: AtomicU64,
    adapter_transfers: AtomicU64,
    gated_operations: AtomicU64,
    kernel_requests: AtomicU64,
}

impl Devices {
    pub fn new(control: &'static Control, small_buffers: bool, has_progress_thread: bool) -> Self {
        let transport = control.transport;
        let staging = staged::Staging::new(small_buffers);
        Self {
            transport,
            control,
            unfinished: Default::default(),
            watched: Default::default(),
            gates: Default::default(),
            queues: Default::default(),
            proofs: Default::default(),
            has_progress_thread,
            streams: Default::default(),
            tasks: Default::default(),
            staging,
            batches: Default::default(),
            direct_copies: Default::default(),
            staged_chunks: Default::default(),
            adapter_transfers: Default::default(),
            gated_operations: Default::default(),
            kernel_requests: Default::default(),
        }
    }

    /// Whether a poll has anything to advance. No doorbell rings when a copy ends.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.unfinished.load(Acquire) != 0
    }

    /// Whether an operation has been started, and is not complete.
    pub fn has_unfinished(&self) -> bool {
        self.is_busy()
            && (self.has_kernel_requests() || self.unfinished.load(Acquire) > self.open_queues())
    }

    /// Whether a GPU may leave work at any moment, and then wait for it.
    pub fn is_watching(&self) -> bool {
        self.watched.load(Relaxed) != 0
    }

    /// Returns whether anything got further.
    pub fn advance(&'static self) -> bool {
        self.advance_streams() | self.serve_kernels() | self.run_tasks()
    }

    /// The counts for `--stats`.
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![
            ("direct_copies", self.direct_copies.load(Relaxed)),
            ("staged_chunks", self.staged_chunks.load(Relaxed)),
            ("adapter_transfers", self.adapter_transfers.load(Relaxed)),
            ("gated_operations", self.gated_operations.load(Relaxed)),
            ("kernel_requests", self.kernel_requests.load(Relaxed)),
        ]
    }

    /// The lines of a hang report.
    pub fn waiting_for(&self) -> Vec<String> {
        let owes = |rank| format!("waiting for rank {rank} to serve a transfer of device memory");
        let mut lines: Vec<String> = self.control.calls.awaited().into_iter().map(owes).collect();
        lines.extend(self.is_copying().then(|| "waiting for the GPU to finish a copy".into()));
        let has_gates = self.watched.load(Relaxed) > self.open_queues();
        lines.extend(has_gates.then(|| "has a transfer on a stream that has not ended".into()));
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
