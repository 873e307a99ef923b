//! Running code just before the destructors of the libraries that a rank needs to communicate.
//!
//! At exit the loader runs the destructors of the program, of its own libraries, and then of those
//! that were loaded later, such as libfabric. A rank must stay in the job for the first two, and
//! must have left it before the third. The loader offers no hook between them. So, once the process
//! is exiting, the first destructor of each such library is replaced by one that calls ours first.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

use nix::sys::mman::{ProtFlags, mprotect};

const LIBRARIES: [&str; 6] =
    ["libfabric.", "libibverbs.", "libcuda.", "libpmix.", "libpmi2.", "libpmi."];

/// The tags, in an object's dynamic section, of its table of destructors and of that table's size.
const DT_FINI_ARRAY: usize = 26;
const DT_FINI_ARRAYSZ: usize = 28;

type Destructor = extern "C" fn();

static HOOK: OnceLock<fn()> = OnceLock::new();
static REPLACED: [OnceLock<Destructor>; LIBRARIES.len()] = [const { OnceLock::new() }; _];
const STAND_INS: [Destructor; LIBRARIES.len()] =
    [stand_in::<0>, stand_in::<1>, stand_in::<2>, stand_in::<3>, stand_in::<4>, stand_in::<5>];

extern "C" fn stand_in<const LIBRARY: usize>() {
    HOOK.get().inspect(|hook| hook());
    REPLACED[LIBRARY].get().inspect(|destructor| destructor());
}

/// Has `hook` called before the destructors of each of these libraries that is loaded.
pub fn precede(hook: fn()) {
    if HOOK.set(hook).is_ok() {
        // SAFETY: the callback needs no data.
        unsafe { libc::dl_iterate_phdr(Some(visit), std::ptr::null_mut()) };
    }
}

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
    // SAFETY: the loader gives a whole description, whose name is terminated.
    let (object, path) = unsafe { (&*object, CStr::from_ptr((*object).dlpi_name)) };
    let name = path.to_bytes().rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    let library = LIBRARIES.iter().position(|stem| name.starts_with(stem.as_bytes()));
    if let Some((library, slot)) = library.and_then(|it| Some((it, first_destructor(object)?))) {
        replace(library, slot);
    }
    0
}

/// The place of the destructor that runs first, which is the last in its table.
fn first_destructor(object: &libc::dl_phdr_info) -> Option<*mut Destructor> {
    let base = object.dlpi_addr as usize;
    // SAFETY: the object has that many headers.
    let headers = unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
    let dynamic = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
    // SAFETY: the section is mapped, and is an array of tags and values.
    let entries: &[[usize; 2]] = unsafe {
        let count = dynamic.p_memsz as usize / size_of::<[usize; 2]>();
        std::slice::from_raw_parts((base + dynamic.p_vaddr as usize) as *const _, count)
    };
    let value = |wanted| entries.iter().find(|[tag, _]| *tag == wanted).map(|[_, value]| *value);
    let last = value(DT_FINI_ARRAYSZ)?.checked_sub(size_of::<Destructor>())?;
    Some((base + value(DT_FINI_ARRAY)? + last) as *mut Destructor)
}

fn replace(library: usize, slot: *mut Destructor) {
    // SAFETY: `sysconf` has no conditions. The slot holds a function, in a page of data that the
    // loader made read-only after it had relocated it.
    unsafe {
        let page_size = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let page = NonNull::new((slot as usize / page_size * page_size) as *mut c_void);
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        if page.is_some_and(|page| mprotect(page, page_size, access).is_ok())
            && REPLACED[library].set(slot.read()).is_ok()
        {
            slot.write(STAND_INS[library]);
        }
    }
}
