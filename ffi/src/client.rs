//! `gex_Client_t`: there is one, and making it starts the job.

use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Release;

use gasline_boot::{Claim, Unpinned, gasnet_variables};
use gasline_core::raw::{Config, Interface, Runtime, init_through};
use gasline_core::{Error, Progress, Rank};

use crate::abi::{Array, ClientData, Flags, Out, QuietFloats, Text};
use crate::endpoint::Endpoint;
use crate::error::{Call, Refusal, Status, bad_argument, fail, no_flags, status};
use crate::segment::Window;
use crate::team::Tm;
use crate::{c, collective, sanitizer};

static CLIENT: OnceLock<Client> = OnceLock::new();

/// Until the job starts this is a team of no ranks, so that a call on it gets an error.
#[unsafe(export_name = "gaslinei_world")]
static WORLD: AtomicPtr<Tm> = AtomicPtr::new((&raw const NO_TEAM).cast_mut());
static NO_TEAM: Tm = Tm::empty();

unsafe extern "C" {
    safe fn gaslinei_debug_init();
    safe fn gaslinei_obey_debug_requests();
    fn gasnett_getenv_withdefault(key: *const c_char, otherwise: *const c_char) -> *mut c_char;
    safe fn gaslinei_set_reporting(on: c_int);
}

pub struct Client {
    pub runtime: &'static Runtime,
    pub world: Tm,
    /// By job rank.
    pub windows: &'static [Window],
    /// Every job rank, in order.
    pub ranks: &'static [Rank],
    pub endpoints: [OnceLock<Endpoint>; c::GASNET_MAXEPS as usize],
    /// The largest segment here, and the least such size on any rank.
    pub max_segment: (usize, usize),
    /// Whether this is segment-everything mode.
    pub has_everything: bool,
    pub conduit: CString,
    name: CString,
    flags: Flags,
    data: ClientData,
}

impl Client {
    /// The client; or else the process ends, since the job has not started.
    pub fn get(call: impl Call) -> &'static Self {
        CLIENT.get().unwrap_or_else(|| Self::missing(call))
    }

    #[cold]
    fn missing(call: impl Call) -> ! {
        if Runtime::current().is_none() && Claim::is_taken() {
            fail(call, Claim::refusal())
        }
        fail(call, "call gex_Client_Init or gasnet_init first")
    }

    /// The endpoint that the client began with.
    pub fn endpoint(&self) -> &Endpoint {
        self.endpoints[0].get().expect("a client is made with its first endpoint")
    }

    fn start(name: Text, flags: Flags, conduit: Text, segment: Text) -> gasline_core::Result<Self> {
        let _quiet = QuietFloats::begin();
        let conduit = Some(conduit.to_string().to_lowercase()).filter(|name| name != "auto");
        let interface = match segment.get().to_bytes() {
            b"EVERYTHING" => Interface::CWithEverything,
            b"LARGE" => Interface::CWithLargeSegment,
            _ => Interface::C,
        };
        let has_everything = interface == Interface::CWithEverything;
        let runtime = join(interface, conduit, flags & c::GEX_FLAG_DEFER_THREADS != 0)?;

        let ranks = Vec::leak((0..runtime.size()).collect());
        let windows = Window::table(ranks.len());
        // SAFETY: a C client answers for its own addresses, and has asked for this mode.
        let max_segment = unsafe {
            runtime.allow_own_memory();
            if has_everything {
                runtime.attach_everything()?;
                Window::open_all(windows, runtime);
                (usize::MAX, usize::MAX)
            } else {
                largest_segments(runtime)?
            }
        };
        let endpoints = [const { OnceLock::new() }; _];
        endpoints[0].get_or_init(|| Endpoint::new(0, 0, windows, ranks));
        Ok(Self {
            runtime,
            world: Tm::world(runtime, windows, ranks, flags),
            windows,
            ranks,
            endpoints,
            max_segment,
            has_everything,
            conduit: CString::new(runtime.conduit()).unwrap_or_default(),
            name: name.get().into(),
            flags,
            data: ClientData::new(),
        })
    }
}

/// Collective: joins the job. If `is_deferred`, the client will run the progress thread.
pub fn join(
    interface: Interface,
    conduit: Option<String>,
    is_deferred: bool,
) -> gasline_core::Result<&'static Runtime> {
    let mut config = Config::default();
    config.progress = Progress::Runtime;
    config.conduit = conduit;
    config.defer_progress_thread = is_deferred || sanitizer::is_present();
    let runtime = init_through(interface, &config)?;
    crate::recording::start(runtime);
    if sanitizer::is_present() && !is_deferred && runtime.progress_mode() != Progress::Off {
        let _unpinned = Unpinned::begin();
        std::thread::Builder::new()
            .spawn(|| (sanitizer::enter(), runtime.run_progress_thread()).1)
            .map_err(|error| Error::resource(format!("cannot start a thread: {error}")))?;
    }
    if let Ok(Some(mode)) = crate::job::EARLY_WAIT_MODE.lock().as_deref() {
        runtime.set_wait_mode(*mode);
    }
    gaslinei_set_reporting((runtime.rank() == 0).into());
    gaslinei_debug_init();
    show_settings();
    gaslinei_obey_debug_requests();
    Ok(runtime)
}

/// Lists the variables of GASNet's that are obeyed, if `GASNET_VERBOSEENV` asks.
fn show_settings() {
    for name in gasnet_variables::obeyed().flat_map(CString::new) {
        // SAFETY: the name is terminated, and there need be no default.
        unsafe { gasnett_getenv_withdefault(name.as_ptr(), std::ptr::null()) };
    }
}

/// Collective over the job.
fn largest_segments(runtime: &'static Runtime) -> gasline_core::Result<(usize, usize)> {
    let page = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };
    let here = runtime.max_segment_size() / page * page;
    Ok((here, collective::least(runtime, here as u64)? as usize))
}

/// Returns unless this process was started as `PROGRAM RANKS`, and so is to launch the job.
#[unsafe(no_mangle)]
extern "C" fn gaslinei_launch_self(count: c_int, words: Array<Text>) {
    let words = words.get(count.try_into().unwrap_or(0)).iter();
    let words: Vec<_> = words.map(|word| OsStr::from_bytes(word.get().to_bytes()).into()).collect();
    if !Claim::is_taken() && Runtime::current().is_none() {
        gasline_boot::launch::gasnet::launch_udp_client(&words);
    }
}

/// What programs call that were compiled with the headers of version 0.1.0.
#[unsafe(no_mangle)]
extern "C" fn gaslinei_init(
    client: Out<&'static Client>,
    endpoint: Out<&'static Endpoint>,
    team: Out<&'static Tm>,
    name: Text,
    flags: Flags,
    conduit: Text,
    ident: Text,
) -> Status {
    gaslinei_start(client, endpoint, team, name, flags, conduit, c"FAST".into(), ident)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_start(
    client_out: Out<&'static Client>,
    endpoint_out: Out<&'static Endpoint>,
    team_out: Out<&'static Tm>,
    name: Text,
    flags: Flags,
    conduit: Text,
    segment: Text,
    _ident: Text,
) -> Status {
    status("gex_Client_Init", || {
        if Runtime::current().is_some() {
            let cause = "the job has started already; a process has one client";
            return Err(Refusal(c::GASNET_ERR_NOT_INIT, cause.into()));
        }
        if Claim::is_taken() {
            return Err(Refusal(c::GASNET_ERR_NOT_INIT, Claim::refusal().to_string()));
        }
        let client = Client::start(name, flags, conduit, segment)?;
        let client = CLIENT.get_or_init(|| client);
        WORLD.store(std::ptr::from_ref(&client.world).cast_mut(), Release);
        client_out.set(client);
        endpoint_out.set(client.endpoint());
        team_out.set(&client.world);
        Ok(())
    })
}

queries! { client: Client;
    gex_Client_QueryFlags -> Flags = client.flags;
    gex_Client_QueryName -> *const c_char = client.name.as_ptr();
}
client_data!(Client, gex_Client_SetCData, gex_Client_QueryCData);

#[repr(C)]
struct ProgressThreadInfo {
    devices: &'static u8,
    roles: u32,
    function: extern "C" fn(&'static Client) -> *mut c_void,
    argument: &'static Client,
}
layout!(ProgressThreadInfo = 32, roles @ 8, function @ 16, argument @ 24);

extern "C" fn run_progress(client: &'static Client) -> *mut c_void {
    let _inside = sanitizer::enter();
    client.runtime.run_progress_thread();
    // The specification says that this never returns.
    loop {
        std::thread::park();
    }
}

#[unsafe(no_mangle)]
extern "C" fn gex_System_QueryProgressThreads(
    client: Option<&'static Client>,
    count_out: Out<u32>,
    info_out: Out<&'static ProgressThreadInfo>,
    flags: Flags,
) -> Status {
    status("gex_System_QueryProgressThreads", || {
        no_flags(flags)?;
        let Some(client) = client.filter(|_| count_out.is_wanted() && info_out.is_wanted()) else {
            return Err(bad_argument("an argument is null"));
        };
        if client.flags & c::GEX_FLAG_DEFER_THREADS == 0 {
            let cause = "gex_Client_Init was not given GEX_FLAG_DEFER_THREADS";
            return Err(Refusal(c::GASNET_ERR_RESOURCE, cause.into()));
        }
        let mode = client.runtime.progress_mode();
        let receives = if mode == Progress::Handlers { c::GEX_THREAD_ROLE_RCV } else { 0 };
        count_out.set((mode != Progress::Off).into());
        static INFO: OnceLock<ProgressThreadInfo> = OnceLock::new();
        info_out.set(INFO.get_or_init(|| ProgressThreadInfo {
            devices: &client.conduit.as_bytes_with_nul()[0],
            roles: c::GEX_THREAD_ROLE_SND | receives,
            function: run_progress,
            argument: client,
        }));
        Ok(())
    })
}
