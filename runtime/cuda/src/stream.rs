//! Streams, and the copies that run on them.

use std::ffi::c_uint;

use crate::context::Current;
use crate::driver::{Handle, Result, status};

const STREAM_NON_BLOCKING: c_uint = 1;
const MEMORY_TYPE_UNIFIED: c_uint = 4;

/// A stream of some context. It is not ordered against the default stream.
#[derive(Debug)]
pub struct Stream(pub(crate) Handle);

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
struct Side {
    x: usize,
    y: usize,
    kind: c_uint,
    host: usize,
    device: Handle,
    array: Handle,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub(crate) struct Copy2d {
    source: Side,
    destination: Side,
    width: usize,
    height: usize,
}

const _: () = assert!(size_of::<Copy2d>() == 128);

impl Current {
    /// Makes a stream.
    pub fn create_stream(&self) -> Result<Stream> {
        let mut handle = 0;
        // SAFETY: it writes one handle.
        unsafe { call!(self.driver, cuStreamCreate(&mut handle, STREAM_NON_BLOCKING)) }?;
        Ok(Stream(handle))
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
