//! Loading the driver, its errors, and the calls that need no context.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::mem::ManuallyDrop;

use gasline_env::load_library;
use libloading::os::unix::{Library, RTLD_LAZY};
use once_cell::sync::OnceCell;

use crate::kernel::Launch;
use crate::memory::IpcHandle;
use crate::stream::Copy2d;

/// A context, stream, module, function or device address.
pub(crate) type Handle = usize;

/// The values of `CUresult` that are told apart.
pub(crate) mod status {
    pub const INVALID_VALUE: i32 = 1;
    pub const OUT_OF_MEMORY: i32 = 2;
    pub const NOT_INITIALIZED: i32 = 3;
    pub const DEINITIALIZED: i32 = 4;
    pub const NO_DEVICE: i32 = 100;
    pub const INVALID_DEVICE: i32 = 101;
    pub const NOT_READY: i32 = 600;
    pub const NOT_SUPPORTED: i32 = 801;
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

/// A family of drivers. Each is used through CUDA's calls.
pub(crate) struct Vendor {
    pub name: &'static str,
    /// The names that its library may have, best first.
    pub libraries: &'static [&'static str],
    /// For messages: what to install, the tool that lists devices, and the variable that hides them.
    pub package: &'static str,
    pub tool: &'static str,
    pub visible: &'static str,
    /// The function that does what the CUDA call of this name does, with the same type.
    pub find: fn(&Library, &str) -> Option<*const ()>,
}

const CUDA: Vendor = Vendor {
    name: "CUDA",
    libraries: &["libcuda.so.1"],
    package: "NVIDIA's driver for CUDA 11 or later",
    tool: "nvidia-smi",
    visible: "CUDA_VISIBLE_DEVICES",
    find: symbol,
};

pub(crate) fn symbol(library: &Library, name: &str) -> Option<*const ()> {
    // SAFETY: only the address is taken.
    unsafe { library.get(name.as_bytes()) }.ok().map(|symbol| *symbol)
}

/// Those marked `optional` give `NOT_SUPPORTED` where the driver lacks them.
macro_rules! functions {
    ($($(#[$optional:ident])? $name:ident($($parameter:ty),*);)*) => {
        #[expect(non_snake_case, reason = "these are the driver's names")]
        pub(crate) struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        impl Functions {
            /// The error is the name of one that is missing.
            fn find(
                find: impl Fn(&str) -> Option<*const ()>,
            ) -> std::result::Result<Self, &'static str> {
                Ok(Self { $($name: {
                    type Function = unsafe extern "C" fn($($parameter),*) -> c_int;
                    extern "C" fn missing($(_: $parameter),*) -> c_int {
                        status::NOT_SUPPORTED
                    }
                    match find(stringify!($name)) {
                        // SAFETY: the types are those of cuda.h.
                        Some(it) => unsafe { std::mem::transmute::<*const (), Function>(it) },
                        None if stringify!($($optional)?).is_empty() => return Err(stringify!($name)),
                        None => missing,
                    }
                },)* })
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
    #[optional] cuDriverGetVersion(*mut c_int);
    #[optional] cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    #[optional] cuDeviceGetP2PAttribute(*mut c_int, c_int, c_int, c_int);
    cuCtxSynchronize();
    cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuMemAlloc_v2(*mut Handle, usize);
    cuMemFree_v2(Handle);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemHostRegister_v2(usize, usize, c_uint);
    cuMemHostUnregister(usize);
    cuMemHostGetDevicePointer_v2(*mut Handle, usize, c_uint);
    #[optional] cuMemGetHandleForAddressRange(*mut c_int, Handle, usize, c_int, u64);
    cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, Handle);
    #[optional] cuPointerSetAttribute(*const c_uint, c_int, Handle);
    cuIpcGetMemHandle(*mut IpcHandle, Handle);
    cuIpcOpenMemHandle_v2(*mut Handle, IpcHandle, c_uint);
    cuIpcCloseMemHandle(Handle);
    cuStreamCreateWithPriority(*mut Handle, c_uint, c_int);
    cuStreamIsCapturing(Handle, *mut c_int);
    #[optional] cuStreamWaitValue64_v2(Handle, Handle, u64, c_uint);
    #[optional] cuStreamWriteValue64_v2(Handle, Handle, u64, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuMemcpyAsync(Handle, Handle, usize, Handle);
    cuMemcpyDtoDAsync_v2(Handle, Handle, usize, Handle);
    cuMemcpy2DAsync_v2(*const Copy2d, Handle);
    cuMemsetD8Async(Handle, u8, usize, Handle);
    #[optional] cuModuleLoadData(*mut Handle, *const c_char);
    #[optional] cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    #[optional] cuLaunchKernelEx(*const Launch, Handle, *const *const u64, *const *const c_void);
    #[optional] cuLaunchKernel(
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
    vendor: &'static Vendor,
}

impl Driver {
    /// Loads and initialises CUDA's driver, unless that is done. It makes no context. After a failure
    /// the next call tries again.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceCell<Driver> = OnceCell::new();
        DRIVER.get_or_try_init(|| Self::load(&CUDA))
    }

    /// The same for HIP's.
    pub fn hip() -> Result<&'static Self> {
        static DRIVER: OnceCell<Driver> = OnceCell::new();
        DRIVER.get_or_try_init(|| Self::load(&crate::hip::VENDOR))
    }

    fn load(vendor: &'static Vendor) -> Result<Self> {
        let Vendor { name, libraries, package, tool, visible, find } = *vendor;
        let refusal = |text| Error { status: status::NOT_INITIALIZED, text };
        let explain = |cause| {
            format!(
                "no {name} driver ({cause}); install {package}, or add the directory of {} to \
                 LD_LIBRARY_PATH",
                libraries[libraries.len() - 1]
            )
        };
        // SAFETY: the driver's initialisers ask nothing of their caller.
        let open = |flags, library: &&str| unsafe { load_library(library, RTLD_LAZY | flags) };
        // The program's streams belong to the one that it has loaded.
        let attempts =
            [libc::RTLD_NOLOAD, 0].map(|flags| libraries.iter().map(move |it| (flags, it)));
        let library = attempts.into_iter().flatten().find_map(|(flags, it)| open(flags, it).ok());
        let library = library.map_or_else(|| open(0, &libraries[libraries.len() - 1]), Ok);
        // The driver starts threads, so it is never unloaded.
        let library = ManuallyDrop::new(library.map_err(|error| refusal(error.message(explain)))?);
        let functions = Functions::find(|call| find(&library, call)).map_err(|call| {
            refusal(format!("the {name} driver is too old (it has no {call}); install {package}"))
        })?;
        let driver = Self { functions, vendor };
        // SAFETY: it has no preconditions.
        let count = unsafe { call!(driver, cuInit(0)) }.and_then(|()| driver.device_count());
        match count {
            Ok(0) | Err(Error { status: status::NO_DEVICE | status::INVALID_DEVICE, .. }) => {
                Err(refusal(format!(
                    "no {name} device, though the driver is installed; check {tool} and {visible}"
                )))
            }
            Err(error) if error.status == status::NOT_INITIALIZED => Err(refusal(format!(
                "the {name} driver cannot start ({error}); a process that forked after using {name} \
                 cannot use it again, so start the ranks with `gasline run`"
            ))),
            Err(error) => {
                Err(refusal(format!("the {name} driver cannot start ({error}); check {tool}")))
            }
            Ok(_) => Ok(driver),
        }
    }

    /// `CUDA` or `HIP`.
    pub fn name(&self) -> &'static str {
        self.vendor.name
    }

    /// The command that shows the state of its devices.
    pub fn tool(&self) -> &'static str {
        self.vendor.tool
    }

    /// The variable that chooses which devices a process sees.
    pub fn visibility_variable(&self) -> &'static str {
        self.vendor.visible
    }

    /// Whether it compiles PTX.
    pub fn runs_kernels(&self) -> bool {
        self.vendor.name == CUDA.name
    }

    /// Whether the atomics of `device` on the memory of `owner` are atomic with the owner's own.
    pub fn has_peer_atomics(&self, device: i32, owner: i32) -> bool {
        const NATIVE_ATOMICS: c_int = 3;
        let mut has_them = 0;
        // SAFETY: it writes one integer.
        let ask = || unsafe {
            (self.functions.cuDeviceGetP2PAttribute)(&mut has_them, NATIVE_ATOMICS, device, owner);
            has_them != 0
        };
        device == owner || { ask }()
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
        let call = if self.runs_kernels() { call } else { crate::hip::name_for(call) };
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
