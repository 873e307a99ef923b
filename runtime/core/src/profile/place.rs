//! Places in the program, and their names.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::transmute;
use std::panic::Location;
use std::path::{Path, PathBuf};

/// A place in the program.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    address: usize,
    /// A line of the file whose name is at `address`, or one of the constants below.
    line: u64,
}

const RUST: u64 = u64::MAX;
const CODE: u64 = u64::MAX - 1;

impl From<&'static Location<'static>> for Place {
    #[inline(always)]
    fn from(location: &'static Location<'static>) -> Self {
        Self { address: std::ptr::from_ref(location) as usize, line: RUST }
    }
}

/// A place in words.
#[derive(Default)]
pub(super) struct Named {
    /// `file:line`, or else the best that is known.
    pub place: String,
    pub function: String,
}

impl Place {
    /// That of the call which returns to `address`, or an unknown one if that is 0.
    #[inline]
    pub fn before(address: usize) -> Self {
        Self { address, line: CODE }
    }

    /// Where a function is defined.
    pub fn of_function(function: usize) -> Self {
        Self::before(function + 1)
    }

    /// A line that a client has given.
    ///
    /// # Safety
    /// `file` is a terminated string for as long as the result is used.
    #[inline]
    pub unsafe fn given(file: *const std::ffi::c_char, line: u32) -> Self {
        Self { address: file as usize, line: line.into() }
    }

    /// `file:line`, or else the name of a function. It may be slow.
    pub fn name(self) -> String {
        self.name_at_once().unwrap_or_else(|| self.look_up()).place
    }

    /// Whether it is in Gasline's own source.
    pub(super) fn is_internal(self) -> bool {
        self.location().is_some_and(|it| is_own_source(it.file().as_ref(), file!().as_ref()))
    }

    fn location(self) -> Option<&'static Location<'static>> {
        // SAFETY: `from` took the address of a static location.
        (self.line == RUST).then(|| unsafe { &*(self.address as *const Location<'static>) })
    }

    /// Its name, unless that takes a search of the program's debugging information.
    pub(super) fn name_at_once(self) -> Option<Named> {
        let place = match self.line {
            CODE => return None,
            RUST => self.location().map(|it| format!("{}:{}", it.file(), it.line()))?,
            line => {
                // SAFETY: the promise of `given`'s caller.
                let file = unsafe { CStr::from_ptr(self.address as _) };
                format!("{}:{line}", file.to_string_lossy())
            }
        };
        Some(Named { place, ..Named::default() })
    }

    /// The name of one for which [`name_at_once`](Self::name_at_once) has none.
    pub(super) fn look_up(self) -> Named {
        let mut callers = functions_at(self.address);
        // The outermost is the program's, even if its name is like ours.
        let outermost = callers.pop();
        let caller = callers.into_iter().find(|it| !it.is_c_api()).or(outermost);
        caller.map_or_else(|| in_module(self.address), Function::named)
    }
}

/// Whether `file` is Gasline's. `sibling` is one in this folder, spelt in the same way.
pub(super) fn is_own_source(file: &Path, sibling: &Path) -> bool {
    const FOLDERS: [&str; 5] = ["runtime/src", "runtime/core", "runtime/boot", "ffi/src", "ffi/c"];
    let root =
        sibling.ancestors().nth(Path::new("runtime/core/src/profile/place.rs").iter().count());
    root.is_some_and(|root| FOLDERS.iter().any(|folder| file.starts_with(root.join(folder))))
}

/// A function that is running, and how far it has got.
pub(super) struct Function {
    pub name: String,
    pub file: Option<PathBuf>,
    line: Option<u32>,
}

/// What a C++ symbol stands for, from the C++ library that such a program has loaded.
fn cpp_name(symbol: &str) -> Option<String> {
    type Demangle = unsafe extern "C" fn(*const c_char, usize, usize, usize) -> *mut c_char;
    let symbol = CString::new(symbol).ok().filter(|_| symbol.starts_with("_Z"))?;
    // SAFETY: that is the function's type, and it gives null or a string from `malloc`.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"__cxa_demangle".as_ptr());
        let name = transmute::<*mut c_void, Option<Demangle>>(found)?(symbol.as_ptr(), 0, 0, 0);
        let text = (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into());
        libc::free(name.cast());
        text
    }
}

/// Those at a return address. All but the last are inlined in the next.
pub(super) fn functions_at(address: usize) -> Vec<Function> {
    let mut functions = Vec::new();
    backtrace::resolve(address as *mut c_void, |symbol| {
        let name = symbol.name().map(|name| format!("{name:#}")).unwrap_or_default();
        let name = cpp_name(&name).unwrap_or(name);
        functions.push(Function {
            // A compiler names the parts and copies of a function as in `solve.cold`.
            name: name.split('.').next().unwrap_or_default().into(),
            file: symbol.filename().map(Path::to_path_buf),
            line: symbol.lineno(),
        });
    });
    functions
}

impl Function {
    /// Whether it is one of the headers' inline functions, or one that the C library exports.
    pub fn is_c_api(&self) -> bool {
        let is_in_header = |file: &Path| file.extension().is_some_and(|extension| extension == "h");
        ["gex_", "gasnet_", "gasnett_", "gasline_", "gaslinei_", "shmem_", "pshmem_"]
            .iter()
            .any(|it| self.name.starts_with(it))
            && !self.name.contains("::")
            && self.file.as_deref().is_none_or(is_in_header)
    }

    pub fn named(self) -> Named {
        let here = std::env::current_dir().unwrap_or_default();
        let place = match (&self.file, self.line) {
            (Some(file), Some(line)) => {
                let within = file.strip_prefix(&here).ok().filter(|_| here.parent().is_some());
                format!("{}:{line}", within.unwrap_or(file).display())
            }
            _ => self.name.clone(),
        };
        Named { place, function: self.name }
    }
}

/// For a program with no symbols. The offset is the same on every rank, and `addr2line` takes it.
fn in_module(address: usize) -> Named {
    // SAFETY: the structure is plain data, any address may be asked about, and a module has a name.
    let place = unsafe {
        let mut module: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as _, &raw mut module) != 0).then(|| {
            let name = CStr::from_ptr(module.dli_fname).to_string_lossy();
            format!("{name}+{:#x}", address - 1 - module.dli_fbase as usize)
        })
    };
    Named { place: place.unwrap_or_else(|| "an unknown place".into()), ..Named::default() }
}
