//! `gex_MK_t`: the kinds of memory that a segment can be in.

use std::sync::{Mutex, MutexGuard, PoisonError};

use gasline_core::raw::{Runtime, Segment};
use gasline_core::{Device, DeviceClass};

use crate::abi::{Flags, Out, QuietFloats};
use crate::client::Client;
use crate::error::{Refusal, Status, bad_argument, fail, no_flags, status, valid};

/// A `gex_MK_t`.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Kind(usize);

/// The handle of the first kind that is made.
const FIRST_DEVICE: usize = 2;

impl Kind {
    const HOST: Self = Self(1);

    /// Makes a segment of new memory, or of the client's if `address` is not null.
    ///
    /// # Safety
    /// As for [`Runtime::adopt_segment`], if `address` is not null.
    pub unsafe fn create_segment(
        self,
        runtime: &Runtime,
        address: *mut u8,
        size: usize,
    ) -> Result<Segment, Refusal> {
        let _quiet = QuietFloats::begin();
        let device = self.with_slot(|slot| *slot);
        if self != Self::HOST && device.is_none() {
            return Err(bad_argument("the kind is not GEX_MK_HOST, nor one from gex_MK_Create"));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe {
            match (device, address.is_null()) {
                (None, true) => runtime.create_segment(size),
                (None, false) => runtime.adopt_segment(address, size),
                (Some(device), true) => runtime.create_device_segment(device, size),
                (Some(device), false) => runtime.adopt_device_segment(device, address, size),
            }
        }?)
    }

    fn with_slot(self, act: impl FnOnce(&mut Option<Device>) -> Option<Device>) -> Option<Device> {
        devices().get_mut(self.0.checked_sub(FIRST_DEVICE)?).and_then(act)
    }
}

/// The device of each kind that has been made, until it is destroyed.
fn devices() -> MutexGuard<'static, Vec<Option<Device>>> {
    static DEVICES: Mutex<Vec<Option<Device>>> = Mutex::new(Vec::new());
    DEVICES.lock().unwrap_or_else(PoisonError::into_inner)
}

#[repr(C)]
struct CreateArgs {
    flags: u64,
    class: u32,
    arguments: Arguments,
}
layout!(CreateArgs = 40, class @ 8, arguments @ 16);

/// A union of each class's arguments, of which the client sets only its own class's.
#[repr(C)]
struct Arguments {
    device: i32,
    rest: std::mem::MaybeUninit<[u64; 2]>,
}

#[unsafe(no_mangle)]
extern "C" fn gex_MK_Create(
    out: Out<Kind>,
    client: Option<&Client>,
    args: Option<&CreateArgs>,
    flags: Flags,
) -> Status {
    const CALL: &str = "gex_MK_Create";
    status(CALL, || {
        no_flags(flags)?;
        valid(CALL, client);
        let args = args.ok_or_else(|| bad_argument("args is null"))?;
        if args.flags != 0 {
            return Err(bad_argument(format!("gex_flags is {:#x}; give 0", args.flags)));
        }
        let (name, class) = match args.class {
            0 => return Err(bad_argument("host memory needs no new kind: use GEX_MK_HOST")),
            1 => ("CUDA_UVA", DeviceClass::Cuda),
            2 => ("HIP", DeviceClass::Hip),
            3 => ("ZE", DeviceClass::LevelZero),
            class => return Err(bad_argument(format!("{class} is not a class of memory"))),
        };
        let _quiet = QuietFloats::begin();
        let device = Device::open(class, args.arguments.device).map_err(|error| {
            let Refusal(status, cause) = error.into();
            Refusal(status, format!("GEX_MK_CLASS_{name}: {cause}"))
        })?;
        let mut devices = devices();
        out.set(Kind(FIRST_DEVICE + devices.len()));
        devices.push(Some(device));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gex_MK_Destroy(kind: Kind, _flags: Flags) {
    if kind.with_slot(Option::take).is_none() {
        fail("gex_MK_Destroy", "the kind is not one from gex_MK_Create, or is destroyed already");
    }
}
