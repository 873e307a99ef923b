//! AMD's HIP, under the names and types of CUDA's calls.
//!
//! Most have a twin of the same type. The rest go through the functions here. HIP has one context for
//! each device, so a context is its device's number plus one.

use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::os::unix::Library;

use crate::driver::{Handle, Vendor, status, symbol};
use crate::memory::{IpcHandle, MEMORY_TYPE_DEVICE, POINTER_CONTEXT, POINTER_MEMORY_TYPE};
use crate::stream::Copy2d;

pub const VENDOR: Vendor = Vendor {
    name: "HIP",
    libraries: &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"],
    package: "ROCm 5.2 or later",
    tool: "rocm-smi",
    visible: "HIP_VISIBLE_DEVICES",
    find,
};

/// `hipMemcpyDefault`, which tells the kinds of memory by their addresses.
const ANY_KINDS: c_int = 4;

/// Each CUDA call, the HIP call that does its work, and the function between them if they differ.
const CALLS: &[(&str, &str, Option<*const ()>)] = &[
    ("cuInit", "hipInit", None),
    ("cuGetErrorName", "hipGetErrorName", Some(error_name as _)),
    ("cuDeviceGetCount", "hipGetDeviceCount", None),
    ("cuDeviceGetName", "hipDeviceGetName", None),
    ("cuDeviceGetUuid", "hipDeviceGetUuid", None),
    ("cuDevicePrimaryCtxRetain", "hipSetDevice", Some(context_of as _)),
    ("cuCtxSynchronize", "hipDeviceSynchronize", None),
    ("cuCtxGetStreamPriorityRange", "hipDeviceGetStreamPriorityRange", None),
    ("cuCtxGetCurrent", "hipGetDevice", Some(current as _)),
    ("cuCtxPushCurrent", "hipSetDevice", Some(push as _)),
    ("cuCtxPopCurrent", "hipSetDevice", Some(pop as _)),
    ("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode", None),
    ("cuMemAlloc", "hipMalloc", None),
    ("cuMemFree", "hipFree", None),
    ("cuMemGetInfo", "hipMemGetInfo", None),
    ("cuMemHostRegister", "hipHostRegister", None),
    ("cuMemHostUnregister", "hipHostUnregister", None),
    ("cuMemHostGetDevicePointer", "hipHostGetDevicePointer", None),
    ("cuMemGetHandleForAddressRange", "hipMemGetHandleForAddressRange", None),
    ("cuPointerGetAttributes", "hipPointerGetAttribute", Some(attributes as _)),
    ("cuPointerSetAttribute", "hipPointerSetAttribute", None),
    ("cuIpcGetMemHandle", "hipIpcGetMemHandle", None),
    ("cuIpcOpenMemHandle", "hipIpcOpenMemHandle", Some(import as _)),
    ("cuIpcCloseMemHandle", "hipIpcCloseMemHandle", None),
    ("cuStreamCreateWithPriority", "hipStreamCreateWithPriority", None),
    ("cuStreamIsCapturing", "hipStreamIsCapturing", None),
    ("cuStreamWaitValue64", "hipStreamWaitValue64", Some(wait as _)),
    ("cuStreamWriteValue64", "hipStreamWriteValue64", None),
    ("cuStreamDestroy", "hipStreamDestroy", None),
    ("cuStreamQuery", "hipStreamQuery", None),
    ("cuStreamSynchronize", "hipStreamSynchronize", None),
    ("cuMemcpyAsync", "hipMemcpyAsync", Some(copy as _)),
    ("cuMemcpyDtoDAsync", "hipMemcpyDtoDAsync", None),
    ("cuMemcpy2DAsync", "hipMemcpy2DAsync", Some(copy_rows as _)),
    ("cuMemsetD8Async", "hipMemsetD8Async", None),
];

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        /// The calls that the functions here make.
        #[expect(non_snake_case, reason = "these are the driver's names")]
        struct Hip {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Hip {
            fn find(library: &Library) -> Option<Self> {
                // SAFETY: the types are those of hip_runtime_api.h.
                unsafe { Some(Self { $($name: *library.get(stringify!($name).as_bytes()).ok()?,)* }) }
            }
        }
    };
}

functions! {
    hipGetErrorName(c_int) -> *const c_char;
    hipRuntimeGetVersion(*mut c_int) -> c_int;
    hipGetDevice(*mut c_int) -> c_int;
    hipSetDevice(c_int) -> c_int;
    hipPointerGetAttribute(*mut c_void, c_int, Handle) -> c_int;
    hipIpcOpenMemHandle(*mut Handle, IpcHandle, c_uint) -> c_int;
    hipStreamWaitValue64(Handle, Handle, u64, c_uint, u64) -> c_int;
    hipMemcpyAsync(Handle, Handle, usize, c_int, Handle) -> c_int;
    hipMemcpy2DAsync(Handle, usize, Handle, usize, usize, usize, c_int, Handle) -> c_int;
}

static HIP: OnceLock<Option<Hip>> = OnceLock::new();

fn hip() -> &'static Hip {
    HIP.get().and_then(Option::as_ref).expect("`find` gives out no function until they are found")
}

fn find(library: &Library, call: &str) -> Option<*const ()> {
    HIP.get_or_init(|| Hip::find(library)).as_ref()?;
    let (_, own, between) = CALLS.iter().find(|it| it.0 == call.trim_end_matches("_v2"))?;
    between.or_else(|| symbol(library, own))
}

/// The name by which a user of HIP knows a call.
pub fn name_for(call: &str) -> &str {
    CALLS.iter().find(|it| it.0 == call).map_or(call, |it| it.1)
}

unsafe extern "C" fn error_name(status: c_int, name: &mut *const c_char) -> c_int {
    // SAFETY: it takes any status.
    *name = unsafe { (hip().hipGetErrorName)(status) };
    0
}

extern "C" fn context_of(context: &mut Handle, device: c_int) -> c_int {
    *context = device as Handle + 1;
    0
}

extern "C" fn current(context: &mut Handle) -> c_int {
    let mut device = 0;
    // SAFETY: it writes one integer.
    let status = unsafe { (hip().hipGetDevice)(&mut device) };
    context_of(context, device) | status
}

thread_local! {
    /// The contexts to go back to. `hipCtxPopCurrent` would leave the device as it is.
    static OUTER: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

fn make_current(context: Handle) -> c_int {
    // SAFETY: it checks the number.
    unsafe { (hip().hipSetDevice)(context as c_int - 1) }
}

extern "C" fn push(context: Handle) -> c_int {
    let mut outer = 0;
    current(&mut outer);
    let status = make_current(context);
    // A thread that is ending has no use for its device.
    let _ = OUTER.try_with(|all| all.borrow_mut().extend((status == 0).then_some(outer)));
    status
}

extern "C" fn pop(_: *mut Handle) -> c_int {
    OUTER.try_with(|all| all.borrow_mut().pop()).ok().flatten().map_or(0, make_current)
}

/// HIP has no attribute for a context, and refuses an address that it does not know.
unsafe extern "C" fn attributes(
    count: c_uint,
    names: *const c_int,
    values: *const *mut c_void,
    address: Handle,
) -> c_int {
    let mut version = 0;
    // SAFETY: the caller gives `count` names, each with room for its value.
    unsafe {
        (hip().hipRuntimeGetVersion)(&mut version);
        // ROCm 6 took CUDA's numbers for the types.
        let on_device = if version >= 60_000_000 { MEMORY_TYPE_DEVICE } else { 1 };
        for index in (0..count as usize).filter(|index| *names.add(*index) != POINTER_CONTEXT) {
            let value = *values.add(index);
            if (hip().hipPointerGetAttribute)(value, *names.add(index), address) != 0 {
                break;
            }
            if *names.add(index) == POINTER_MEMORY_TYPE {
                let kind = value.cast::<c_uint>();
                *kind = if *kind == on_device { MEMORY_TYPE_DEVICE } else { 0 };
            }
        }
    }
    0
}

/// The one flag that it takes was 0 at first, and later CUDA's 1.
unsafe extern "C" fn import(base: *mut Handle, handle: IpcHandle, flag: c_uint) -> c_int {
    // SAFETY: as for CUDA's call.
    let open = |flag| unsafe { (hip().hipIpcOpenMemHandle)(base, handle, flag) };
    match open(flag) {
        status::INVALID_VALUE => open(0),
        status => status,
    }
}

unsafe extern "C" fn wait(stream: Handle, word: Handle, value: u64, test: c_uint) -> c_int {
    // SAFETY: as for CUDA's call, with a mask that keeps every bit.
    unsafe { (hip().hipStreamWaitValue64)(stream, word, value, test, u64::MAX) }
}

unsafe extern "C" fn copy(to: Handle, from: Handle, len: usize, stream: Handle) -> c_int {
    // SAFETY: as for CUDA's call.
    unsafe { (hip().hipMemcpyAsync)(to, from, len, ANY_KINDS, stream) }
}

unsafe extern "C" fn copy_rows(rows: &Copy2d, stream: Handle) -> c_int {
    let Copy2d { source: from, destination: to, width, height } = rows;
    let copy = hip().hipMemcpy2DAsync;
    // SAFETY: as for CUDA's call.
    unsafe {
        copy(to.device, to.pitch, from.device, from.pitch, *width, *height, ANY_KINDS, stream)
    }
}
