//! Communication on a GPU's streams, and from its kernels.

use std::ffi::c_void;

use super::Runtime;
use crate::Result;
use crate::event::Event;
use crate::gpu::{Device, Gpu};
use crate::layout::Piece;
use crate::memory::{Endpoint, Location};
use crate::profile::{self, Kind};
use crate::rma::{Signal, Transfer};
use crate::thread::Thread;

impl Runtime {
    /// A put, and then perhaps a signal, which start after a stream's earlier work. Its later work starts
    /// when they are complete. The source may be any memory of the host or of the stream's device.
    ///
    /// # Safety
    /// The stream is live, and of the source's context; or if that is host memory, of a context that
    /// this rank uses. Until the stream has passed the put, the source is readable, the segments last, and
    /// the flag is changed by signals and atomics only.
    #[track_caller]
    pub unsafe fn put_on_stream(
        &'static self,
        to: Location,
        address: usize,
        (source, len): (*const u8, usize),
        signal: Option<Signal>,
        stream: *mut c_void,
    ) -> Result<()> {
        let _call = profile::transfer("put_on_stream", Kind::Transfer, to.rank, || len);
        let transfer = Transfer::put("put on stream", to);
        // SAFETY: the caller's promise.
        unsafe {
            self.rma.on_stream(transfer, source.cast_mut(), Piece { address, len }, signal, stream)
        }
    }

    /// The same for a get.
    ///
    /// # Safety
    /// As for [`put_on_stream`](Self::put_on_stream), and the destination is writable.
    #[track_caller]
    pub unsafe fn get_on_stream(
        &'static self,
        (destination, len): (*mut u8, usize),
        from: Location,
        address: usize,
        stream: *mut c_void,
    ) -> Result<()> {
        let _call = profile::transfer("get_on_stream", Kind::Transfer, from.rank, || len);
        let transfer = Transfer::get("get on stream", from);
        // SAFETY: the caller's promise.
        unsafe { self.rma.on_stream(transfer, destination, Piece { address, len }, None, stream) }
    }

    /// Holds back a stream's later work until a flag in a segment of this rank is at least `value`.
    ///
    /// # Safety
    /// The stream is live, and of the flag's context. The segment lasts until the stream has passed.
    #[track_caller]
    pub unsafe fn signal_wait_on_stream(
        &'static self,
        flag: usize,
        value: u64,
        stream: *mut c_void,
    ) -> Result<()> {
        let _call = profile::call("signal_wait_on_stream", Kind::Transfer);
        // SAFETY: the caller's promise.
        unsafe { self.rma.wait_on_stream(flag, value, stream) }
    }

    /// The address at which this rank's kernels reach `address` in a device segment, until that is
    /// destroyed; or `None` if they cannot. The first call for a neighbour's waits for its progress.
    pub fn device_pointer(&'static self, at: Location, address: usize) -> Result<Option<usize>> {
        const CALL: &str = "device pointer";
        Thread::client(CALL)?;
        self.rma.devices.device_pointer(CALL, at, address, self.rma.waiter)
    }

    /// A `gasline_device_t`, by which kernels know `targets` as ranks 0, 1 and so on. They run in the
    /// context of the segment of the `local` endpoint; or if that is the host's, in one that this rank uses.
    pub fn open_to_kernels(&'static self, local: Endpoint, targets: &[Location]) -> Result<usize> {
        const CALL: &str = "open to kernels";
        Thread::client(CALL)?;
        let own =
            self.transport.regions.bound_on_device(Location { rank: self.rank, endpoint: local });
        let gpu =
            own.and_then(|it| it.gpu().cloned()).map_or_else(|| Gpu::for_streams(CALL), Ok)?;
        self.rma.devices.open_queue(CALL, gpu, targets, self.rma.waiter)
    }

    /// Waits for the kernels of that context and for what they have asked, and frees the handle.
    ///
    /// # Safety
    /// No later kernel uses it.
    pub unsafe fn close_to_kernels(&'static self, handle: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.rma.devices.close_queue("close to kernels", handle, self.rma.waiter) }
    }

    /// An event for the end of all the work that the streams of a device's primary context have now.
    pub fn after_streams(&'static self, device: Device) -> Result<Event> {
        self.rma.devices.after_streams(device.primary()?)
    }
}
