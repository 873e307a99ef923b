//! Kernels from PTX text, which the driver compiles.

use std::ffi::CStr;

use crate::context::Current;
use crate::driver::{Handle, Result};
use crate::stream::Stream;

const THREADS_PER_BLOCK: u32 = 256;

/// A kernel of some context, loaded for good.
#[derive(Debug, Clone, Copy)]
pub struct Kernel(Handle);

impl Current {
    /// Compiles `ptx` and finds the kernel `name` in it.
    pub fn load_kernel(&self, ptx: &CStr, name: &CStr) -> Result<Kernel> {
        let (mut module, mut function) = (0, 0);
        // SAFETY: each call reads a string and writes one handle.
        unsafe {
            call!(self.driver, cuModuleLoadData(&mut module, ptx.as_ptr()))?;
            call!(self.driver, cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
        }
        Ok(Kernel(function))
    }

    /// Starts a kernel on at least `threads` threads, in one dimension.
    ///
    /// # Safety
    /// The kernel takes these 64-bit arguments, and may use the memory that it does.
    pub unsafe fn launch(
        &self,
        Kernel(function): Kernel,
        threads: u32,
        arguments: &[u64],
        stream: &Stream,
    ) -> Result<()> {
        let pointers: Vec<*const u64> = arguments.iter().map(std::ptr::from_ref).collect();
        let (grid, block) = (threads.div_ceil(THREADS_PER_BLOCK), THREADS_PER_BLOCK);
        let (pointers, extra) = (pointers.as_ptr(), std::ptr::null());
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                self.driver,
                cuLaunchKernel(function, grid, 1, 1, block, 1, 1, 0, stream.0, pointers, extra)
            )
        }
    }
}
