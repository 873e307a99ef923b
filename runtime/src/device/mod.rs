//! Segments in the memory of a GPU, and transfers to and from them.
//!
//! A transfer whose two ends this process can name to the driver is one [`direct`] copy: within a
//! rank, or to a neighbour's [`memory`] mapped by CUDA IPC. Any other is cut into [`chunks`] and
//! [`staged`] through a [`pool`] of host buffers, by [`tasks`] that every poll advances on both
//! ranks. Nothing here touches the driver until a device is opened or a device segment is used.

mod chunks;
mod direct;
mod gpu;
mod host;
mod letter;
mod memory;
mod pool;
mod span;
mod staged;
mod tasks;
mod transfer;

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

pub use self::gpu::{Device, DeviceClass};
pub(crate) use self::letter::is_letter;
pub(crate) use self::memory::{DeviceMemory, Export};
pub(crate) use self::transfer::Direction;
use crate::runtime::Runtime;
use crate::thread::Thread;

#[derive(Default)]
pub(crate) struct Devices {
    /// Whether this rank has had a device segment, or heard of one.
    is_used: AtomicBool,
    /// Streams with direct copies, and tasks.
    unfinished: AtomicUsize,
    memory: memory::Table,
    pub host: host::Table,
    lanes: direct::Lanes,
    tasks: tasks::Tasks,
    staging: staged::Staging,
    direct_copies: AtomicU64,
    staged_chunks: AtomicU64,
}

impl Devices {
    #[inline(always)]
    pub fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    /// Whether a poll has anything to advance. No bell rings when a copy ends.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.unfinished.load(Acquire) != 0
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
        let mut lines: Vec<String> = self.staging.post.debtors().into_iter().map(owes).collect();
        lines.extend(
            self.lanes.are_copying().then(|| "waiting for the GPU to finish a copy".into()),
        );
        lines
    }
}

impl Runtime {
    /// Returns whether the caller should poll again at once.
    #[inline(never)]
    pub(crate) fn advance_devices(&'static self, thread: &Thread) -> bool {
        let worked = self.advance_lanes() | self.devices.run_tasks();
        // A client that waits for the GPU spins, as the driver would: a nap would outlast the copy.
        let spins = !worked && !thread.is_progress_thread.get() && self.devices.lanes.are_copying();
        if spins && self.progress.is_crowded() {
            std::thread::yield_now();
        }
        worked || spins
    }

    /// Ends the job for a failure that no call can answer for.
    #[cold]
    fn device_failed(&'static self, error: gasline_cuda::Error) -> ! {
        self.fatal(&format!(
            "a transfer of device memory failed: {error}; look for a kernel that faulted, or for \
             memory that was freed in use"
        ))
    }
}
