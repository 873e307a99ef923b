//! Kernels from PTX text, which the driver compiles.

use std::ffi::{CStr, CString, c_int, c_uint};

use crate::context::Current;
use crate::driver::{Handle, Result};
use crate::stream::Stream;

const THREADS_PER_BLOCK: u32 = 256;
const MOST_ARGUMENTS: usize = 16;

const DEVICE_MAJOR_VERSION: c_int = 75;
/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`.
const MAY_START_EARLY: u64 = 6;

/// A kernel of some context, loaded for good.
#[derive(Debug, Clone, Copy)]
pub struct Kernel {
    function: Handle,
    /// Whether it waits for its predecessor itself, which makes a launch cheaper.
    starts_early: bool,
}

/// The library's own kernels, which `kernels/library.cu` describes. Each is launched on one block.
#[derive(Debug, Clone, Copy)]
pub struct Kernels {
    /// Copies bytes, and then signals a flag.
    pub copy: Kernel,
    /// Runs errands until a word has reached a value.
    pub wait: Kernel,
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct Launch {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    stream: Handle,
    /// Each is a name, and a value in 64 bytes.
    attributes: *const [u64; 9],
    count: c_uint,
}

impl Current {
    /// Compiles `ptx` and finds the kernel `name` in it.
    pub fn load_kernel(&self, ptx: &CStr, name: &CStr) -> Result<Kernel> {
        self.load_kernels(ptx, [name]).map(|[kernel]| kernel)
    }

    /// The same for several kernels of one text.
    pub fn load_kernels<const N: usize>(
        &self,
        ptx: &CStr,
        names: [&CStr; N],
    ) -> Result<[Kernel; N]> {
        let mut module = 0;
        let mut kernels = [Kernel { function: 0, starts_early: false }; N];
        // SAFETY: each call reads a string and writes one handle.
        unsafe {
            call!(self.driver, cuModuleLoadData(&mut module, ptx.as_ptr()))?;
            for (Kernel { function, .. }, name) in kernels.iter_mut().zip(names) {
                call!(self.driver, cuModuleGetFunction(function, module, name.as_ptr()))?;
            }
        }
        Ok(kernels)
    }

    /// Compiles the library's kernels for `device`, which is this context's.
    pub fn load_library_kernels(&self, device: i32) -> Result<Kernels> {
        let [mut major, mut version] = [0; 2];
        // SAFETY: each call writes one integer, unless it fails.
        unsafe {
            (self.driver.functions.cuDeviceGetAttribute)(&mut major, DEVICE_MAJOR_VERSION, device);
            (self.driver.functions.cuDriverGetVersion)(&mut version);
        }
        // An earlier driver cannot capture such a launch in a graph.
        let starts_early = major >= 9 && version >= 12030;
        let mut ptx = String::from(include_str!("../kernels/library.ptx"));
        if starts_early {
            ptx = ptx.replace(".version 6.3\n.target sm_70", ".version 7.8\n.target sm_90");
            ptx = ptx.replace("// after earlier work", "griddepcontrol.wait;");
        }
        let ptx = CString::new(ptx).expect("PTX is text");
        let kernels = self.load_kernels(&ptx, [c"copy", c"await"])?;
        let [copy, wait] = kernels.map(|kernel| Kernel { starts_early, ..kernel });
        Ok(Kernels { copy, wait })
    }

    /// Starts a kernel on at least `threads` threads, in one dimension and blocks of 256.
    ///
    /// # Safety
    /// The kernel takes these 64-bit arguments, at most 16, and may use the memory that it does.
    pub unsafe fn launch(
        &self,
        Kernel { function, starts_early }: Kernel,
        threads: u32,
        arguments: &[u64],
        stream: &Stream,
    ) -> Result<()> {
        assert!(arguments.len() <= MOST_ARGUMENTS, "a kernel has too many arguments");
        let pointers: [_; MOST_ARGUMENTS] =
            std::array::from_fn(|index| arguments.as_ptr().wrapping_add(index));
        let pointers = pointers.as_ptr();
        let extra = std::ptr::null();
        let grid = threads.div_ceil(THREADS_PER_BLOCK);
        let block = THREADS_PER_BLOCK;
        let launch = Launch {
            grid: [grid, 1, 1],
            block: [block, 1, 1],
            shared_bytes: 0,
            stream: stream.0,
            attributes: &[MAY_START_EARLY, 1, 0, 0, 0, 0, 0, 0, 0],
            count: 1,
        };
        // SAFETY: the caller's promise.
        unsafe {
            match starts_early {
                true => call!(self.driver, cuLaunchKernelEx(&launch, function, pointers, extra)),
                false => call!(
                    self.driver,
                    cuLaunchKernel(function, grid, 1, 1, block, 1, 1, 0, stream.0, pointers, extra)
                ),
            }
        }
    }
}
