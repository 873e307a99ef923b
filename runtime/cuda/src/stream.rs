//! Streams, and the copies that run on them.

use std::ffi::{c_uint, c_void};

use crate::context::Current;
use crate::driver::{Handle, Result, status};

const STREAM_NON_BLOCKING: c_uint = 1;
const WAIT_AT_LEAST: c_uint = 0;
const MEMORY_TYPE_UNIFIED: c_uint = 4;

/// A stream of some context.
#[derive(Debug)]
pub struct Stream(pub(crate) Handle);

impl Stream {
    /// A `CUstream`, `cudaStream_t` or `hipStream_t`.
    ///
    /// # Safety
    /// It is live for as long as the result is used.
    pub unsafe fn from_raw(handle: *mut c_void) -> Self {
        Self(handle.expose_provenance())
    }

    /// The driver's handle.
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// One side of a copy of rows: the first, and the distance from each to the next.
#[derive(Debug, Clone, Copy)]
pub struct Rows {
    /// The first byte of the first row, in host or device memory.
    pub address: usize,
    /// In bytes, of either sign.
    pub stride: isize,
}

impl Rows {
    fn at(self, row: usize) -> usize {
        self.address.wrapping_add_signed(self.stride.wrapping_mul(row as isize))
    }

    fn reversed(self, count: usize) -> Self {
        Self { address: self.at(count - 1), stride: self.stride.wrapping_neg() }
    }

    fn side(self, width: usize) -> Option<Side> {
        let pitch = usize::try_from(self.stride).ok().filter(|pitch| *pitch >= width)?;
        let (kind, device) = (MEMORY_TYPE_UNIFIED, self.address);
        Some(Side { x: 0, y: 0, kind, host: 0, device, array: 0, pitch })
    }
}

#[repr(C)]
pub(crate) struct Side {
    x: usize,
    y: usize,
    kind: c_uint,
    host: usize,
    pub device: Handle,
    array: Handle,
    pub pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub(crate) struct Copy2d {
    pub source: Side,
    pub destination: Side,
    pub width: usize,
    pub height: usize,
}

const _: () = assert!(size_of::<Copy2d>() == 128);

impl Current {
    /// Makes a stream that is not ordered against the default one.
    pub fn create_stream(&self) -> Result<Stream> {
        self.create_stream_at(0)
    }

    /// The same, with the highest priority. Its kernels get the next free place on the GPU, and in HIP
    /// it shares no queue with ordinary streams, which may be waiting for it.
    pub fn create_urgent_stream(&self) -> Result<Stream> {
        let mut highest = 0;
        // SAFETY: it writes two integers.
        unsafe { call!(self.driver, cuCtxGetStreamPriorityRange(&mut 0, &mut highest)) }?;
        self.create_stream_at(highest)
    }

    fn create_stream_at(&self, priority: i32) -> Result<Stream> {
        let mut handle = 0;
        // SAFETY: it writes one handle.
        unsafe {
            call!(
                self.driver,
                cuStreamCreateWithPriority(&mut handle, STREAM_NON_BLOCKING, priority)
            )
        }?;
        Ok(Stream(handle))
    }

    /// Whether a stream's work is going into a graph.
    pub fn is_capturing(&self, stream: &Stream) -> Result<bool> {
        let mut state = 0;
        // SAFETY: the stream is live, and it writes one integer.
        unsafe { call!(self.driver, cuStreamIsCapturing(stream.0, &mut state)) }
            .map(|()| state != 0)
    }

    /// Holds back a stream's later work until a 64-bit word is at least `value`.
    ///
    /// # Safety
    /// The device can read the word until then.
    pub unsafe fn wait_for_word(&self, word: usize, value: u64, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuStreamWaitValue64_v2(stream.0, word, value, WAIT_AT_LEAST)) }
    }

    /// Stores a 64-bit word after a stream's earlier work.
    ///
    /// # Safety
    /// The device can write the word until then.
    pub unsafe fn store_word(&self, word: usize, value: u64, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuStreamWriteValue64_v2(stream.0, word, value, 0)) }
    }

    /// Waits for the work of all the context's streams.
    pub fn synchronize_all(&self) -> Result<()> {
        // SAFETY: a context is current.
        unsafe { call!(self.driver, cuCtxSynchronize()) }
    }

    /// Releases a stream once its work is done.
    pub fn destroy_stream(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is live, and this consumes it.
        unsafe { call!(self.driver, cuStreamDestroy_v2(stream.0)) }
    }

    /// Whether all of a stream's work is done.
    pub fn is_idle(&self, stream: &Stream) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { (self.driver.functions.cuStreamQuery)(stream.0) } {
            status::NOT_READY => Ok(false),
            status => self.driver.check("cuStreamQuery", status).map(|()| true),
        }
    }

    /// Waits for all of a stream's work.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(self.driver, cuStreamSynchronize(stream.0)) }
    }

    /// Starts to set `len` bytes of device memory.
    ///
    /// # Safety
    /// They may be written until the stream is idle.
    pub unsafe fn fill(&self, to: usize, byte: u8, len: usize, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuMemsetD8Async(to, byte, len, stream.0)) }
    }

    /// Starts a copy between any two kinds of memory.
    ///
    /// # Safety
    /// The ranges are apart, and may be read and written until the stream is idle.
    pub unsafe fn copy(&self, to: usize, from: usize, len: usize, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuMemcpyAsync(to, from, len, stream.0)) }
    }

    /// Like [`copy`](Self::copy), by the call that takes device memory alone.
    ///
    /// # Safety
    /// As for `copy`.
    pub unsafe fn copy_on_device(
        &self,
        to: usize,
        from: usize,
        len: usize,
        stream: &Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuMemcpyDtoDAsync_v2(to, from, len, stream.0)) }
    }

    /// Starts to copy `count` rows of `width` bytes, in one call if the driver takes their strides.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), for each row.
    pub unsafe fn copy_rows(
        &self,
        (mut to, mut from): (Rows, Rows),
        (width, count): (usize, usize),
        stream: &Stream,
    ) -> Result<()> {
        if count > 1 && to.stride < 0 && from.stride < 0 {
            (to, from) = (to.reversed(count), from.reversed(count));
        }
        if let (2.., Some(destination), Some(source)) = (count, to.side(width), from.side(width)) {
            let copy = Copy2d { source, destination, width, height: count };
            // SAFETY: the caller's promise.
            match unsafe { call!(self.driver, cuMemcpy2DAsync_v2(&copy, stream.0)) } {
                // The driver has limits on pitches that it does not fully state.
                Err(error) if error.status == status::INVALID_VALUE => {}
                result => return result,
            }
        }
        // SAFETY: the caller's promise.
        (0..count).try_for_each(|row| unsafe { self.copy(to.at(row), from.at(row), width, stream) })
    }
}
