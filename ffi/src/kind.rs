//! `gex_MK_t`: the kinds of memory that a segment can be in.

use gasline::raw::{Runtime, Segment};

use crate::abi::{Flags, Out};
use crate::client::Client;
use crate::error::{Refusal, Status, bad_argument, fail, no_flags, status, valid};

/// A `gex_MK_t`.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Kind(usize);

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
        match self {
            Self::HOST if address.is_null() => Ok(runtime.create_segment(size)?),
            // SAFETY: the caller's promise.
            Self::HOST => Ok(unsafe { runtime.adopt_segment(address, size) }?),
            _ => Err(bad_argument("the kind is not GEX_MK_HOST, nor one from gex_MK_Create")),
        }
    }
}

#[repr(C)]
struct CreateArgs {
    flags: u64,
    class: u32,
    /// A union of each class's arguments.
    arguments: [u64; 3],
}
layout!(CreateArgs = 40, class @ 8, arguments @ 16);

const CLASSES: [&str; 4] = ["HOST", "CUDA_UVA", "HIP", "ZE"];

#[unsafe(no_mangle)]
extern "C" fn gex_MK_Create(
    _out: Out<Kind>,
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
        Err(bad_argument(match CLASSES.get(args.class as usize) {
            Some(&"HOST") => "host memory needs no new kind: use GEX_MK_HOST".into(),
            Some(class) => format!("GEX_MK_CLASS_{class} is not supported; use host memory"),
            None => format!("{} is not a class of memory", args.class),
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn gex_MK_Destroy(_kind: Kind, _flags: Flags) {
    fail("gex_MK_Destroy", "the kind is not one from gex_MK_Create")
}
