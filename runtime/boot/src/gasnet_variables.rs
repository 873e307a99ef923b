//! What Gasline makes of each variable that GASNet documents.
//!
//! A name that is not here draws no warning, since clients' build and launch scripts have many of
//! their own, such as `GASNET_PREFIX`.

use std::net::IpAddr;

use gasline_env::{ENVIRONMENT, number, own_variable, switch, text};

use crate::Result;

const PREFIX: &str = "GASNET_";

#[derive(Clone, Copy)]
enum Effect {
    Obeyed,
    /// The C library obeys it, and a Rust program does not.
    InC,
    /// It has none, for this reason.
    Ignored(&'static str),
    /// The same, but a value that passes the test asks for what Gasline does anyway.
    IgnoredUnless(fn(&str) -> bool, &'static str),
}

use Effect::*;

const SIZES_ITSELF: &str = "flow control and buffers size themselves";
const CHOOSES_ITSELF: &str = "Gasline chooses its own algorithms";
const ONE_THREAD: &str = "there is one progress thread; see GASLINE_PROGRESS";
const REGISTERS_ITSELF: &str = "memory is registered as it is used, within GASNET_PHYSMEM_MAX";
const NOT_PREFERRED: &str = "each rank takes the NICs nearest to it, of those that are listed";
const NO_SUCH_FEATURE: &str = "Gasline does not have that feature";

/// Names less their prefix, where a `*` stands for anything. The first row that fits counts.
#[rustfmt::skip]
const TABLE: &[(&str, Effect)] = &[
    // Launchers.
    ("SPAWNFN SPAWNER SMP_SPAWNER OFI_SPAWNER IBV_SPAWNER SPAWN_VERBOSE PSHM_NODES", Obeyed),
    ("SSH_SERVERS SSH_NODEFILE NODEFILE SSH_KEEPDUP SSH_CMD SSH_OPTIONS SSH_REMOTE_PATH", Obeyed),
    ("CSPAWN_CMD CSPAWN_SERVERS", Obeyed),
    // Output always comes by way of the launcher, which is what both values ask for.
    ("ROUTE_OUTPUT", Obeyed),
    ("CSPAWN_ROUTE_OUTPUT", IgnoredUnless(is_off, "the spawner's command must pass on the output")),
    ("LINEBUFFERSZ", Ignored("output arrives in whole lines")),
    ("MASTERIP", IgnoredUnless(is_loopback, "ranks never connect back to the launcher; GASNET_WORKERIP chooses their network")),
    ("SSH_OUT_DEGREE", IgnoredUnless(is_off, "the launcher reaches every host itself")),
    ("ENV_CMD ENVCMD", Ignored("the launcher sends the environment itself")),
    ("DISABLE_ENVDECODE DISABLE_ARGDECODE", Ignored("arguments and variables are never encoded")),
    ("WORKER_RANK", Ignored("a process has the rank that its launcher gives it")),
    ("MPI_THREAD MPI_FINALIZE", Ignored("Gasline neither starts nor ends MPI")),
    ("HOST_DETECT USE_GETHOSTID", Ignored("ranks are on one host if they share a kernel and its network")),
    ("NODEMAP_EXACT", IgnoredUnless(is_on, "neighbours are always found exactly")),
    // Memory and threads.
    ("MAX_SEGSIZE PHYSMEM_MAX SUPERNODE_MAXSIZE USE_HUGEPAGES RCV_THREAD", Obeyed),
    // Chapel sets these on every run. The progress thread sends only while the client does not poll.
    ("SND_THREAD", Obeyed),
    ("SND_THREAD_POLL_MODE", IgnoredUnless(|mode| mode == "exclusive", ONE_THREAD)),
    ("RCV_THREAD_* SND_THREAD_*", Ignored(ONE_THREAD)),
    ("THREAD_STACK_MIN THREAD_STACK_PAD", IgnoredUnless(is_off, "Gasline's threads have stacks of 8 MiB")),
    ("MAX_THREADS", Ignored("any number of threads may call Gasline")),
    ("USE_PSHM_SINGLETON", IgnoredUnless(is_on, "an attached segment is always shared memory")),
    ("DISABLE_MUNMAP", IgnoredUnless(is_off, "no registration outlives its pages, so freeing memory is safe")),
    ("TMPDIR", Ignored("Gasline makes no temporary files")),
    // Endings and debugging.
    ("QUIET EXITTIMEOUT EXITTIMEOUT_MAX EXITTIMEOUT_MIN EXITTIMEOUT_FACTOR", Obeyed),
    ("VERBOSEENV BACKTRACE BACKTRACE_TYPE BACKTRACE_SIGNAL MAXIMIZE_RLIMIT_*", InC),
    ("FREEZE FREEZE_ON_ERROR FREEZE_SIGNAL", InC),
    ("BACKTRACE_NODES", IgnoredUnless(|nodes| nodes == "*", "every rank that fails prints its backtrace")),
    ("BACKTRACE_MT", IgnoredUnless(is_off, "a backtrace shows one thread")),
    ("CATCH_EXIT", IgnoredUnless(is_on, "a rank's exit always takes part in the ending of the job")),
    ("NO_CATCH_SIGNAL", Ignored("crashes are caught only for GASNET_BACKTRACE and GASNET_FREEZE_ON_ERROR")),
    ("FS_SYNC", IgnoredUnless(is_off, "output is flushed at the end, but not synced")),
    ("TRACEFILE STATSFILE", Obeyed),
    ("TRACEMASK TRACEFLUSH TRACELOCAL TRACENODES", Ignored("the timeline has every rank's waits, handlers and collectives")),
    ("STATSMASK STATSNODES", Ignored("the profile has every call of every rank")),
    ("MALLOCFILE MALLOCNODES MALLOC_* SD_INIT SD_INITVAL SD_INITLEN", Ignored("use AddressSanitizer or Valgrind to check memory")),
    ("TSC_*", Ignored("timers use the kernel's clock")),
    // Algorithms.
    ("BARRIER PSHM_BARRIER_* COLL_* VIS_*", Ignored(CHOOSES_ITSELF)),
    ("PSHM_NETWORK_DEPTH NETWORKDEPTH NETWORKDEPTH_* RECVDEPTH SENDDEPTH", Ignored(SIZES_ITSELF)),
    // Networks.
    ("WORKERIP REQUESTTIMEOUT_MAX OFI_DEVICE", Obeyed),
    ("IBV_PORTS IBV_PKEY USE_FENCED_PUTS QP_TIMEOUT QP_RETRY_COUNT USE_ODP", Obeyed),
    ("REQUESTTIMEOUT_INITIAL REQUESTTIMEOUT_BACKOFF", Ignored("udp measures each peer's round trip")),
    ("IBV_PORTS_VERBOSE IBV_LIST_PORTS OFI_LIST_DEVICES", IgnoredUnless(is_off, "`gasline info` lists the devices")),
    ("IBV_LIST_PORTS_NODES OFI_LIST_DEVICES_NODES", Ignored("`gasline info` lists the devices")),
    ("IBV_PORTS_* OFI_DEVICE_* HWLOC_QUERY", Ignored(NOT_PREFERRED)),
    ("HCA_ID PORT_NUM", Ignored("set GASNET_IBV_PORTS")),
    ("NUM_QPS", Ignored("GASLINE_CHANNELS sets the number of channels")),
    ("CONNECT_* CONNECTFILE_*", Ignored("ibv connects to a peer on first use")),
    ("MAX_MTU", Ignored("ibv uses the largest that both ports have")),
    ("USE_SRQ", IgnoredUnless(is_on, "ibv always shares its receive queues")),
    ("USE_XRC ODP_VERBOSE USE_FIREHOSE", IgnoredUnless(is_off, NO_SUCH_FEATURE)),
    // Chapel sets this value on every run, to lift a limit that Gasline does not have.
    ("PINNED_REGIONS_MAX", IgnoredUnless(|share| share == "0.95", REGISTERS_ITSELF)),
    ("FIREHOSE_* PHYSMEM_* MAXIMIZE_MEMLOCK", Ignored(REGISTERS_ITSELF)),
    ("SOCKETBUFFER_* AM_CREDITS_* AM_GATHER_MIN BBUF_COUNT RBUF_* RATOMICBUF_COUNT", Ignored(SIZES_ITSELF)),
    ("INLINESEND_LIMIT NONBULKPUT_BOUNCE_LIMIT PACKEDLONG_LIMIT PUTINMOVE_LIMIT", Ignored(SIZES_ITSELF)),
    ("PUT_STRIPE_SZ GET_STRIPE_SZ QP_RD_ATOM", Ignored(SIZES_ITSELF)),
    ("OFI_*_LIMIT OFI_BBUF_* OFI_MAX_* OFI_NUM_* OFI_RECEIVE_BUFF_SIZE OFI_RMA_POLL_FREQ", Ignored(SIZES_ITSELF)),
    ("OFI_RX_CQ_SIZE OFI_TX_CQ_SIZE OFI_SET_UNIVERSE_SIZE", Ignored(SIZES_ITSELF)),
    ("UCX_*", Ignored("there is no ucx conduit")),
];

fn is_on(value: &str) -> bool {
    switch(value) == Ok(true)
}

fn is_off(value: &str) -> bool {
    switch(value) == Ok(false)
}

fn is_loopback(value: &str) -> bool {
    value == "localhost" || value.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn effect(name: &str) -> Option<Effect> {
    let name = name.strip_prefix(PREFIX)?;
    let fits = |pattern: &str| match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => name == pattern,
    };
    TABLE.iter().find(|(names, _)| names.split(' ').any(fits)).map(|(_, effect)| *effect)
}

fn is_ignored(name: &str, value: &str, is_c: bool) -> bool {
    match effect(name) {
        None | Some(Obeyed) => false,
        Some(InC) => !is_c && !is_off(value),
        Some(Ignored(_)) => true,
        Some(IgnoredUnless(is_given, _)) => !is_given(value),
    }
}

/// Those of GASNet's variables that are set here and have no effect, in a C program or a Rust one.
/// `GASNET_QUIET` asks to hear of none.
pub fn ignored(is_c: bool) -> Vec<String> {
    if ENVIRONMENT.get("GASNET_QUIET", switch) == Ok(Some(true)) {
        return Vec::new();
    }
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let value = |name: &str| ENVIRONMENT.get(name, text).ok().flatten();
    names.filter(|name| value(name).is_some_and(|value| is_ignored(name, &value, is_c))).collect()
}

/// The warning for one of the [`ignored`].
pub fn warning(name: &str) -> String {
    let reason = match effect(name) {
        Some(Ignored(reason) | IgnoredUnless(_, reason)) => reason,
        _ => "only the C library reads it",
    };
    format!("{name} is ignored: {reason}")
}

/// The variables that are obeyed, for `GASNET_VERBOSEENV`.
pub fn obeyed() -> impl Iterator<Item = String> {
    let rows = TABLE.iter().filter(|(_, effect)| matches!(effect, Obeyed | InC));
    let names = rows.flat_map(|(names, _)| names.split(' '));
    names.filter(|name| !name.contains('*')).map(|name| format!("{PREFIX}{name}"))
}

/// Gives the conduits `GASNET_REQUESTTIMEOUT_MAX` as `GASLINE_PEER_TIMEOUT`, unless that is set.
///
/// # Safety
///
/// No C thread may be reading the environment.
pub unsafe fn export_peer_timeout() -> Result<()> {
    const OURS: &str = "GASLINE_PEER_TIMEOUT";
    let microseconds = ENVIRONMENT.get("GASNET_REQUESTTIMEOUT_MAX", number::<u64>)?;
    let is_unset = own_variable(OURS).is_none_or(|value| value.trim().is_empty());
    if let Some(microseconds) = microseconds.filter(|_| is_unset) {
        // To GASNet, 0 is for ever.
        let seconds = if microseconds == 0 { u64::MAX } else { microseconds } as f64 / 1e6;
        // SAFETY: Rust's readers take the same lock, and the caller answers for the others.
        unsafe { std::env::set_var(OURS, seconds.to_string()) };
    }
    Ok(())
}

#[test]
fn a_variable_is_ignored_unless_it_is_obeyed_or_asks_for_what_happens_anyway() {
    let is_ignored = |setting: &str, is_c| {
        let (name, value) = setting.split_once('=').unwrap();
        is_ignored(&format!("{PREFIX}{name}"), value, is_c)
    };
    let by_clients = "RCV_THREAD=1 SND_THREAD=0 SND_THREAD_POLL_MODE=exclusive IBV_PORTS_VERBOSE=0 \
                      PINNED_REGIONS_MAX=0.95 SMP_SPAWNER=fork MAX_SEGSIZE=128MB/P PREFIX=/opt";
    for setting in by_clients.split(' ').chain(["USE_XRC=no", "MASTERIP=127.0.0.1", "FREEZE=0"]) {
        assert!(!is_ignored(setting, true) && !is_ignored(setting, false), "{setting}");
    }
    let others = "BARRIER=DISSEM USE_XRC=1 MASTERIP=10.0.0.1 OFI_AM_INJECT_LIMIT=8 VIS_AMPIPE=0";
    for setting in others.split(' ') {
        assert!(is_ignored(setting, true), "{setting}");
    }
    assert!(!is_ignored("BACKTRACE=1", true) && is_ignored("BACKTRACE=1", false));
}
