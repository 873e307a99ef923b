//! The site's own PMI library, for a launcher whose protocol only that library knows, as Cray's is.
//! It may have the PMI-2 calls, or only the PMI-1 calls.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use gasline_env::{ENVIRONMENT, is_statically_linked, load_library, text};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::mpi::{Mpi, loaded};
use super::store::{Session, Store, watch_parent};
use crate::{Result, error};

const VARIABLE: &str = "GASLINE_PMI_LIBRARY";
const NAMES: [&str; 4] = ["libpmi2.so.0", "libpmi.so.0", "libpmi2.so", "libpmi.so"];

/// Room for any name or value, and its terminator.
const ROOM: usize = 1024;

type Text = *const c_char;

/// Calls a function of the library, which takes the arguments' types and returns an `int`.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        let name = stringify!($name);
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(name.as_bytes());
        function.map(|function| function($($value),*)).map_err(|cause| error!("{cause}"))
    }};
}

/// The same, for a function that returns 0 on success.
macro_rules! check {
    ($library:expr, $name:ident $arguments:tt) => {
        call!($library, $name $arguments).and_then(|status| match status {
            0 => Ok(()),
            _ => Err(error!("{} failed with error {status}", stringify!($name))),
        })
    };
}

/// The library that the user chose.
fn chosen() -> Option<String> {
    ENVIRONMENT.get(VARIABLE, text).ok()?
}

/// A library that MPI has started.
fn in_use() -> Option<&'static str> {
    NAMES.into_iter().find(|name| loaded(name).is_some_and(|library| has_started(&library)))
}

/// Whether a library is to be used even where we could speak to the launcher ourselves.
pub fn is_wanted() -> bool {
    chosen().is_some() || in_use().is_some()
}

fn has_started(library: &Library) -> bool {
    let mut flag = 0;
    // SAFETY: the types are those of the PMI headers.
    unsafe {
        call!(library, PMI2_Initialized()).is_ok_and(|started| started != 0)
            || check!(library, PMI_Initialized(&mut flag => *mut c_int)).is_ok() && flag != 0
    }
}

fn load() -> Result<(String, Library)> {
    let names = chosen().or(in_use().map(String::from));
    let names = names.map_or(NAMES.map(String::from).into(), |name| vec![name]);
    let mut first_failure = None;
    for name in names {
        // SAFETY: it is the library that the site gives its programs. Plug-ins need its symbols.
        match unsafe { load_library(&name, RTLD_NOW | RTLD_GLOBAL) } {
            Ok(library) => return Ok((name, library)),
            Err(cause) => _ = first_failure.get_or_insert(cause.to_string()),
        }
    }
    Err(error!("{}", first_failure.unwrap_or_default()))
}

/// Starts the library, which must agree with the launcher's variables that this is `rank` of `size`.
pub fn connect((rank, size): (u32, u32)) -> Result<Session> {
    let connected = load().and_then(|(name, library)| {
        let (pmi, place) = Site::start(library).map_err(|cause| error!("in {name}, {cause}"))?;
        // One that finds no launcher makes each process a job of one.
        if place.is_some_and(|place| place != (rank as c_int, size as c_int)) {
            return Err(error!("{name} does not know this launcher's {size} ranks"));
        }
        Ok(Session { store: Arc::new(pmi), rank, size, parent: watch_parent() })
    });
    connected.map_err(|cause| {
        if is_statically_linked() {
            return error!("the launcher needs its PMI library, but {cause}");
        }
        error!(
            "{cause}; with no PMI_FD, start-up needs the launcher's own PMI library: load its \
             module (cray-pmi on a Cray), or give its path in {VARIABLE}"
        )
    })
}

struct Site {
    /// It may have threads and exit handlers, so it is never unloaded.
    library: ManuallyDrop<Library>,
    is_pmi2: bool,
    /// The job's name in PMI-2, and that of its store in PMI-1.
    space: CString,
    longest_value: usize,
}

fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

/// What `fill` writes to a buffer of the length that it is given.
fn read(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<CString> {
    let mut buffer = [0u8; ROOM + 1];
    fill(buffer.as_mut_ptr().cast(), ROOM as c_int)?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().into())
}

impl Site {
    /// Also gives the rank and size, unless MPI has started PMI-2, which tells them only once.
    fn start(library: Library) -> Result<(Self, Option<(c_int, c_int)>)> {
        let library = ManuallyDrop::new(library);
        let (mut spawned, mut size, mut rank, mut program) = (0, 0, 0, 0);
        let mut longest = ROOM as c_int;
        let is_first = !has_started(&library);
        // SAFETY: the types are those of the PMI headers, and buffers go with their lengths.
        unsafe {
            let is_pmi2 =
                call!(library, PMI2_Initialized()).is_ok_and(|started| is_first || started != 0);
            let space = if is_pmi2 {
                if is_first {
                    check!(library, PMI2_Init(
                        &mut spawned => *mut c_int, &mut size => *mut c_int,
                        &mut rank => *mut c_int, &mut program => *mut c_int
                    ))?;
                }
                read(
                    |name, room| check!(library, PMI2_Job_GetId(name => *mut c_char, room => c_int)),
                )?
            } else {
                if is_first {
                    check!(library, PMI_Init(&mut spawned => *mut c_int))?;
                }
                check!(library, PMI_Get_rank(&mut rank => *mut c_int))?;
                check!(library, PMI_Get_size(&mut size => *mut c_int))?;
                check!(library, PMI_KVS_Get_value_length_max(&mut longest => *mut c_int))?;
                read(
                    |name, room| check!(library, PMI_KVS_Get_my_name(name => *mut c_char, room => c_int)),
                )?
            };
            let place = (is_first || !is_pmi2).then_some((rank, size));
            Ok((Self { library, is_pmi2, space, longest_value: longest.max(0) as usize }, place))
        }
    }
}

impl Store for Site {
    fn longest_value(&self) -> usize {
        self.longest_value
    }

    fn put(&self, key: &str, value: &str) -> Result<()> {
        let strings = [key, value].map(c_string);
        let [space, key, value] = [&self.space, &strings[0], &strings[1]].map(|text| text.as_ptr());
        // SAFETY: the types are those of the PMI headers, and the strings outlive the call.
        unsafe {
            if self.is_pmi2 {
                return check!(self.library, PMI2_KVS_Put(key => Text, value => Text));
            }
            check!(self.library, PMI_KVS_Put(space => Text, key => Text, value => Text))
        }
    }

    fn fence(&self) -> Result<()> {
        // SAFETY: the types are those of the PMI headers.
        unsafe {
            if self.is_pmi2 {
                return check!(self.library, PMI2_KVS_Fence());
            }
            check!(self.library, PMI_KVS_Commit(self.space.as_ptr() => Text))?;
            check!(self.library, PMI_Barrier())
        }
    }

    fn get(&self, owner: u32, key: &str) -> Result<String> {
        let (space, key, mut length) = (self.space.as_ptr(), c_string(key), 0);
        // SAFETY: the types are those of the PMI headers, and the buffer goes with its length.
        let value = read(|value, room| unsafe {
            if self.is_pmi2 {
                return check!(self.library, PMI2_KVS_Get(
                    space => Text, owner as c_int => c_int, key.as_ptr() => Text,
                    value => *mut c_char, room => c_int, &mut length => *mut c_int
                ));
            }
            check!(self.library, PMI_KVS_Get(
                space => Text, key.as_ptr() => Text, value => *mut c_char, room => c_int
            ))
        });
        Ok(value?.to_string_lossy().into())
    }

    fn finalize(&self) {
        // SAFETY: neither takes an argument.
        let _ = unsafe {
            match Mpi::now() {
                // It has finalised the library, which does not count its users.
                Mpi::Finalized => Ok(0),
                _ if self.is_pmi2 => call!(self.library, PMI2_Finalize()),
                _ => call!(self.library, PMI_Finalize()),
            }
        };
    }

    fn abort(&self, status: i32) {
        let message = c"a Gasline rank ended the job".as_ptr();
        // SAFETY: the types are those of the PMI headers, and the message is static.
        let _ = unsafe {
            match self.is_pmi2 {
                // Its number is both the status and, unless 0, the order to end every rank.
                true => call!(self.library, PMI2_Abort(status.max(1) => c_int, message => Text)),
                false => call!(self.library, PMI_Abort(status => c_int, message => Text)),
            }
        };
    }
}
