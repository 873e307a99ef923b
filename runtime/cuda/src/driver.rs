//! Loading the driver, its errors, and the calls that need no context.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;

use gasline_env::load_library;
use libloading::os::unix::{Library, RTLD_LAZY};
use once_cell::sync::OnceCell;

use crate::memory::IpcHandle;
use crate::stream::Copy2d;

const SONAME: &str = "libcuda.so.1";

/// A context, stream, module, function or device address.
pub(crate) type Handle = usize;

/// The values of `CUresult` that are told apart.
pub(crate) mod status {
    pub const INVALID_VALUE: i32 = 1;
    pub const OUT_OF_MEMORY: i32 = 2;
    pub const NOT_INITIALIZED: i32 = 3;
    pub const DEINITIALIZED: i32 = 4;
    pub const NO_DEVICE: i32 = 100;
    pub const NOT_READY: i32 = 600;
}

/// The result of a call to the driver.
pub type Result<T> = std::result::Result<T, Error>;

/// Why the driver could not be loaded, or refused a call.
#[derive(Debug, Clone)]
pub struct Error {
    pub(crate) status: c_int,
    text: String,
}

impl Error {
    /// Whether the driver ran out of memory.
    pub fn is_out_of_memory(&self) -> bool {
        self.status == status::OUT_OF_MEMORY
    }

    /// Whether the driver has shut down, because another thread is ending the process.
    pub fn is_shutdown(&self) -> bool {
        self.status == status::DEINITIALIZED
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl std::error::Error for Error {}

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[expect(non_snake_case, reason = "these are the driver's names")]
        pub(crate) struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        impl Functions {
            fn find(library: &Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the types are those of cuda.h.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorName(c_int, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetUuid(*mut [u8; 16], c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuMemAlloc_v2(*mut Handle, usize);
    cuMemFree_v2(Handle);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemHostRegister_v2(usize, usize, c_uint);
    cuMemHostUnregister(usize);
    cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, Handle);
    cuPointerSetAttribute(*const c_uint, c_int, Handle);
    cuIpcGetMemHandle(*mut IpcHandle, Handle);
    cuIpcOpenMemHandle_v2(*mut Handle, IpcHandle, c_uint);
    cuIpcCloseMemHandle(Handle);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuMemcpyAsync(Handle, Handle, usize, Handle);
    cuMemcpyDtoDAsync_v2(Handle, Handle, usize, Handle);
    cuMemcpy2DAsync_v2(*const Copy2d, Handle);
    cuMemsetD8Async(Handle, u8, usize, Handle);
    cuModuleLoadData(*mut Handle, *const c_char);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *const *const u64, *const *const c_void
    );
}

/// Calls a function of the driver, and names it in the error.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.functions.$name)($($argument),*))
    };
}

/// The driver, loaded and initialised, with at least one device.
pub struct Driver {
    pub(crate) functions: Functions,
}

impl Driver {
    /// Loads and initialises the driver, unless that is done. It makes no context. After a failure
    /// the next call tries again.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceCell<Driver> = OnceCell::new();
        DRIVER.get_or_try_init(Self::load)
    }

    fn load() -> Result<Self> {
        let refusal = |text| Error { status: status::NOT_INITIALIZED, text };
        let explain = |cause| {
            format!(
                "no CUDA driver ({cause}); install NVIDIA's driver, or add the directory of \
                 {SONAME} to LD_LIBRARY_PATH"
            )
        };
        // SAFETY: the driver's initialisers ask nothing of their caller.
        let library = unsafe { load_library(SONAME, RTLD_LAZY) };
        let library = library.map_err(|error| refusal(error.message(explain)))?;
        let functions = Functions::find(&library).map_err(|cause| {
            refusal(format!(
                "the CUDA driver is too old ({cause}); install one for CUDA 11 or later"
            ))
        })?;
        // The driver starts threads, so it is never unloaded.
        std::mem::forget(library);
        let driver = Self { functions };
        // SAFETY: it has no preconditions.
        let count = unsafe { call!(driver, cuInit(0)) }.and_then(|()| driver.device_count());
        match count {
            Ok(0) | Err(Error { status: status::NO_DEVICE, .. }) => Err(refusal(
                "no CUDA device, though the driver is installed; check nvidia-smi and \
                 CUDA_VISIBLE_DEVICES"
                    .into(),
            )),
            Err(error) if error.status == status::NOT_INITIALIZED => Err(refusal(format!(
                "the CUDA driver cannot start ({error}); a process that forked after using CUDA \
                 cannot use it again, so start the ranks with `gasline run`"
            ))),
            Err(error) => {
                Err(refusal(format!("the CUDA driver cannot start ({error}); check nvidia-smi")))
            }
            Ok(_) => Ok(driver),
        }
    }

    #[inline]
    pub(crate) fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.describe(call, status)) }
    }

    #[cold]
    fn describe(&self, call: &str, status: c_int) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: the driver gives a static string, or null for a status that it does not know.
        let name = unsafe {
            (self.functions.cuGetErrorName)(status, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let call = call.trim_end_matches("_v2");
        Error { status, text: format!("{call} gave {}", name.to_string_lossy()) }
    }

    /// The number of devices. They are numbered from 0.
    pub fn device_count(&self) -> Result<i32> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self, cuDeviceGetCount(&mut count)) }.map(|()| count)
    }

    /// The model of a device.
    pub fn device_name(&self, device: i32) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: it writes no more than it is told to.
        unsafe { call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
    }

    /// The name by which every process knows a device, whatever its number there.
    pub fn device_uuid(&self, device: i32) -> Result<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: it writes 16 bytes.
        unsafe { call!(self, cuDeviceGetUuid(&mut uuid, device)) }.map(|()| uuid)
    }
}
