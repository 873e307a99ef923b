//! Contexts, and making one current for a while.

use std::ffi::c_int;
use std::marker::PhantomData;

use crate::driver::{Driver, Handle, Result};

const CAPTURE_MODE_RELAXED: c_int = 2;

/// A context of some device.
#[derive(Clone, Copy)]
pub struct Context {
    pub(crate) driver: &'static Driver,
    pub(crate) handle: Handle,
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle
    }
}

/// Proof that a context is current on this thread. Dropping it restores the one before.
pub struct Current {
    pub(crate) driver: &'static Driver,
    pushed: bool,
    capture_mode: c_int,
    not_send: PhantomData<*const ()>,
}

impl Driver {
    /// A device's primary context, which the CUDA runtime uses too. It is kept for good. The first
    /// call for a device takes about half a second.
    pub fn primary_context(&'static self, device: i32) -> Result<Context> {
        let mut handle = 0;
        // SAFETY: it writes one handle.
        unsafe { call!(self, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        Ok(Context { driver: self, handle })
    }

    /// This thread's current context, if it has one.
    pub fn current_context(&'static self) -> Result<Option<Context>> {
        let mut handle = 0;
        // SAFETY: it writes one handle.
        unsafe { call!(self, cuCtxGetCurrent(&mut handle)) }?;
        Ok((handle != 0).then_some(Context { driver: self, handle }))
    }
}

impl Context {
    /// Makes it current on this thread. Guards are dropped in the opposite order to their making.
    pub fn enter(self) -> Result<Current> {
        let driver = self.driver;
        let pushed = driver.current_context()? != Some(self);
        let mut capture_mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the handle came from the driver, and the guard undoes both calls.
        unsafe {
            if pushed {
                call!(driver, cuCtxPushCurrent_v2(self.handle))?;
            }
            // Otherwise our calls would fail, and spoil a graph that any thread is capturing.
            (driver.functions.cuThreadExchangeStreamCaptureMode)(&mut capture_mode);
        }
        Ok(Current { driver, pushed, capture_mode, not_send: PhantomData })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes `enter`, on the same thread. It fails only as the process ends.
        unsafe {
            (self.driver.functions.cuThreadExchangeStreamCaptureMode)(&mut self.capture_mode);
            if self.pushed {
                (self.driver.functions.cuCtxPopCurrent_v2)(&mut 0);
            }
        }
    }
}
