//! Transfers in the order of a GPU's stream.

use std::ffi::c_void;

use bytemuck::Pod;
use gasline_core::extension::Locate;

use super::DeviceSlice;
use crate::checks::check_length;
use crate::job::activity::client;
use crate::raw::{AtomicOp, Signal};
use crate::{Device, Error, Result};

/// A stream of a device's primary context. A transfer on it starts after its earlier work and holds
/// back its later work, and the host waits for neither.
///
/// A segment that a stream has used is not reclaimed until the device has finished the work that it had
/// when the segment was dropped or freed.
///
/// ```no_run
/// use gasline::{Device, DeviceClass, Stream};
///
/// gasline::run(|world| {
///     let device = Device::open(DeviceClass::Cuda, 0)?;
///     let field = world.alloc_device::<f32>(device, 2048)?;
///     let arrived = world.alloc_device::<u64>(device, 1)?;
///     let next = (world.rank() + 1) % world.size();
///     let stream = Stream::new(device)?;
///     let halo = field.on(next)?.slice(1024..)?;
///     halo.put_signal_on_stream(field.local().slice(..1024)?, arrived.on(next)?, 1, &stream)?;
///     arrived.local().signal_wait_on_stream(1, &stream)?;
///     // A kernel that is launched on `stream.as_raw()` now sees the halo.
///     Ok(stream.synchronize()?)
/// });
/// ```
///
/// # Errors
/// A call is refused if its local side is another rank's or on another device, if the lengths differ, or
/// in a handler. With `--progress off`, so is one that the GPU cannot do by itself.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    handle: usize,
    is_owned: bool,
}

impl Stream {
    /// Makes a stream that is not ordered against the default one.
    #[track_caller]
    pub fn new(device: Device) -> Result<Self> {
        let made = || Ok(device.context()?.enter()?.create_stream()?);
        let stream: Result<gasline_cuda::Stream> = made();
        Ok(Self { device, handle: stream.here()?.as_raw().expose_provenance(), is_owned: true })
    }

    /// A `CUstream`, `cudaStream_t` or `hipStream_t` that another library has made.
    ///
    /// # Safety
    /// It is of the primary context of `device`, and outlasts the result. A graph that captures a
    /// transfer is not launched once the transfer's segments are dropped.
    pub unsafe fn from_raw(device: Device, stream: *mut c_void) -> Self {
        Self { device, handle: stream.expose_provenance(), is_owned: false }
    }

    /// The driver's handle, on which to launch kernels.
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }

    /// Waits for all its work.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.with_driver(|current, stream| current.synchronize(&stream)).here()
    }

    fn with_driver(
        &self,
        call: impl FnOnce(gasline_cuda::Current, gasline_cuda::Stream) -> gasline_cuda::Result<()>,
    ) -> Result<()> {
        // SAFETY: the stream lasts as long as this.
        Ok(call(self.device.context()?.enter()?, unsafe {
            gasline_cuda::Stream::from_raw(self.as_raw())
        })?)
    }

    /// Checks that `local` is this rank's, and on this stream's device.
    #[track_caller]
    fn admit<T: Pod>(&self, call: &'static str, local: DeviceSlice<'_, T>) -> Result<()> {
        client(call)?;
        let segment = local.segment;
        let is_own = local.at.rank == segment.team.runtime.rank();
        if !is_own || segment.with_own(call, |own| Ok(own.device))? != self.device {
            let cause = format!("{call}: the local side must be this rank's, on {}", self.device);
            return Err(Error::invalid(cause)).here();
        }
        segment.note_user(self.device);
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_owned {
            // The driver lets its work finish. One that cannot be destroyed goes with its context.
            let _ = self.with_driver(|current, stream| current.destroy_stream(stream));
        }
    }
}

impl<T: Pod> DeviceSlice<'_, T> {
    /// Writes `source`, which is this rank's and has the same length, in the order of `stream`.
    #[track_caller]
    pub fn put_on_stream(self, source: DeviceSlice<'_, T>, stream: &Stream) -> Result<()> {
        self.put_then("put_on_stream", source, None, stream)
    }

    /// The same, and then adds `amount` to `flag`, which is one word on the same rank as this.
    #[track_caller]
    pub fn put_signal_on_stream(
        self,
        source: DeviceSlice<'_, T>,
        flag: DeviceSlice<'_, u64>,
        amount: u64,
        stream: &Stream,
    ) -> Result<()> {
        const CALL: &str = "put_signal_on_stream";
        check_length(CALL, flag.len, 1)?;
        if flag.at.rank != self.at.rank {
            return Err(Error::invalid(format!("{CALL}: the flag must be on the data's rank")))
                .here();
        }
        flag.segment.note_user(stream.device);
        let signal = Signal { address: flag.address, op: AtomicOp::Add, value: amount };
        self.put_then(CALL, source, Some(signal), stream)
    }

    #[track_caller]
    fn put_then(
        self,
        call: &'static str,
        source: DeviceSlice<'_, T>,
        signal: Option<Signal>,
        stream: &Stream,
    ) -> Result<()> {
        check_length(call, source.len, self.len)?;
        stream.admit(call, source)?;
        self.segment.note_user(stream.device);
        let source = (source.address as *const u8, source.len * size_of::<T>());
        // SAFETY: each segment is kept until this device's streams have passed, and the host has no
        // reference to any.
        unsafe {
            self.segment.team.runtime.put_on_stream(
                self.at,
                self.address,
                source,
                signal,
                stream.as_raw(),
            )
        }
        .here()
    }

    /// Reads the elements into `destination`, which is this rank's and has the same length, in the order
    /// of `stream`.
    #[track_caller]
    pub fn get_on_stream(self, destination: DeviceSlice<'_, T>, stream: &Stream) -> Result<()> {
        check_length("get_on_stream", destination.len, self.len)?;
        stream.admit("get_on_stream", destination)?;
        self.segment.note_user(stream.device);
        let destination = (destination.address as *mut u8, destination.len * size_of::<T>());
        // SAFETY: as for a put.
        unsafe {
            self.segment.team.runtime.get_on_stream(
                destination,
                self.at,
                self.address,
                stream.as_raw(),
            )
        }
        .here()
    }
}

impl DeviceSlice<'_, u64> {
    /// Holds back the later work of `stream` until this, which is one word of this rank's, is at least `value`.
    #[track_caller]
    pub fn signal_wait_on_stream(self, value: u64, stream: &Stream) -> Result<()> {
        check_length("signal_wait_on_stream", self.len, 1)?;
        stream.admit("signal_wait_on_stream", self)?;
        // SAFETY: as for a put.
        unsafe {
            self.segment.team.runtime.signal_wait_on_stream(self.address, value, stream.as_raw())
        }
        .here()
    }
}
