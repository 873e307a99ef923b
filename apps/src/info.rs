//! `gasline info`: what this host offers, and what is likely to cause trouble on it.

use std::fmt::Write as _;
use std::io::Write;

use gasline::raw::{MAX_ARGS, MAX_LONG, MAX_MEDIUM, conduits};
use gasline_boot::launch::{MAX_RANKS, descriptors_for};
use gasline_boot::{
    Settings, VARIABLES, cpu_quota, gasnet_variables, max_pinned_bytes, max_segment_bytes,
    memory_bytes,
};
use gasline_conduit::memlock;
use gasline_core::extension::why_unmaps_are_unseen;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use crate::{Outcome, devices};

/// A host should have room for this many ranks, or for one on each CPU.
const USUAL_RANKS: usize = 64;

pub fn main() -> Outcome {
    let settings = Settings::from_env();
    let cpus = gasline_boot::allowed_cpus().len();
    let mut text = format!("Gasline {}\n\nConduits\n", env!("CARGO_PKG_VERSION"));
    let conduits = conduits();
    memlock::raise_limit();
    for conduit in &conduits {
        match &conduit.usable {
            Ok(detail) => {
                let detail = detail.replace('\n', "\n         ");
                writeln!(text, "  {:<5}usable: {detail}", conduit.name)?;
            }
            Err(cause) => writeln!(text, "  {:<5}not usable: {cause}", conduit.name)?,
        }
    }

    text.push_str("\nDevice memory\n");
    for (name, class) in devices::CLASSES {
        match class.devices() {
            Ok(names) => writeln!(text, "  {name:<5}usable: {}", names.join(", "))?,
            Err(cause) => writeln!(text, "  {name:<5}not usable: {cause}")?,
        }
        for conduit in conduits.iter().filter(|it| it.usable.is_ok()) {
            text.extend(devices::path(class, conduit.name).map(|line| format!("       {line}\n")));
        }
    }

    let segments = max_segment_bytes(&settings.clone().unwrap_or_default(), cpus) as u64;
    text.push_str("\nLimits\n");
    for (name, value) in [
        ("CPUs", cpus.to_string()),
        ("memory", size(memory_bytes())),
        ("largest segment", format!("{} a rank, with one rank on each CPU", size(segments))),
        ("pinned memory", pinning(&settings.clone().unwrap_or_default())),
        ("heap buffers", keeping(&settings.clone().unwrap_or_default())),
        ("Medium payload", size(MAX_MEDIUM as u64)),
        ("Long payload", size(MAX_LONG as u64)),
        ("AM arguments", MAX_ARGS.to_string()),
        ("ranks", MAX_RANKS.to_string()),
    ] {
        writeln!(text, "  {name:<17}{value}")?;
    }

    text.push_str("\nSettings\n");
    for variable in VARIABLES {
        let value = std::env::var_os(variable.name).map(|value| format!("={}", value.display()));
        let setting = format!("{}{}", variable.name, value.unwrap_or_default());
        writeln!(text, "  {setting:<28} {}", variable.meaning)?;
    }

    let mut troubles = Settings::warnings();
    let ignored = gasnet_variables::ignored(true);
    troubles.extend(ignored.iter().map(|name| gasnet_variables::warning(name)));
    match settings {
        Err(cause) => troubles.push(format!("{cause}; no job will start until it is mended")),
        Ok(Settings { conduit: Some(name), .. })
            if !conduits.iter().any(|conduit| conduit.name == name && conduit.usable.is_ok()) =>
        {
            troubles.push(format!("GASLINE_CONDUIT is {name}, which is not usable here; unset it"));
        }
        Ok(_) => {}
    }
    troubles.extend(host_troubles(cpus).into_iter().flatten());
    text.push_str("\nChecks\n");
    if troubles.is_empty() {
        text.push_str("  no trouble found\n");
    }
    troubles.iter().try_for_each(|trouble| writeln!(text, "  warning: {trouble}"))?;
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => Err(cause.into()),
        _ => Ok(0),
    }
}

/// How much an adapter may be given to pin.
fn pinning(settings: &Settings) -> String {
    let of_rank = memlock::available().map(|bytes| format!("{} a rank (ulimit -l)", size(bytes)));
    let of_host =
        max_pinned_bytes(settings, 1).map(|bytes| format!("{} a host", size(bytes as u64)));
    let limits = Vec::from_iter(of_rank.into_iter().chain(of_host));
    match limits.is_empty() {
        true => "no limit".into(),
        false => format!("{}; what does not fit is copied", limits.join(", and ")),
    }
}

/// How long memory outside a segment stays registered.
fn keeping(settings: &Settings) -> String {
    let is_off = (settings.keeps_registrations == Some(false))
        .then(|| "GASLINE_KEEP_REGISTRATIONS=0".into());
    match is_off.or_else(why_unmaps_are_unseen) {
        Some(cause) => format!("registered for each transfer, or copied: {cause}"),
        None => "stay registered until they are unmapped".into(),
    }
}

fn size(bytes: u64) -> String {
    let step = (bytes.max(1).ilog2() / 10).min(4);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * step)) as f64);
    format!(
        "{} {}",
        number.trim_end_matches(".0"),
        ["B", "KiB", "MiB", "GiB", "TiB"][step as usize]
    )
}

/// Each names a cause and its remedy. A conduit's own troubles are in its line above.
fn host_troubles(cpus: usize) -> [Option<String>; 8] {
    let limits = |resource| getrlimit(resource).unwrap_or((RLIM_INFINITY, RLIM_INFINITY));
    let below = |limit: u64, wanted: u64| (limit < wanted).then_some(limit);
    let ranks = cpus.max(USUAL_RANKS) as u32;
    let has_adapter =
        std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut list| list.next().is_some());
    let strict = std::fs::read_to_string("/proc/sys/vm/overcommit_memory")
        .is_ok_and(|mode| mode.trim() == "2");
    let memory = memory_bytes();
    [
        memfd_create(c"gasline", MFdFlags::MFD_CLOEXEC).err().map(|cause| {
            format!("ranks cannot share memory ({cause}); allow memfd_create in this sandbox")
        }),
        below(limits(Resource::RLIMIT_NOFILE).1, descriptors_for(ranks)).map(|limit| {
            format!("{limit} open files are too few for {ranks} ranks; raise the hard limit, `ulimit -Hn`")
        }),
        below(limits(Resource::RLIMIT_NPROC).0, 4 * u64::from(ranks)).map(|limit| {
            format!("{limit} processes and threads are too few for {ranks} ranks; raise `ulimit -u`")
        }),
        below(limits(Resource::RLIMIT_AS).0, 2 * memory).map(|limit| {
            format!("an address space of {} makes segments small; set `ulimit -v unlimited`", size(limit))
        }),
        below(limits(Resource::RLIMIT_FSIZE).0, memory).map(|limit| {
            format!("a file size limit of {} also caps segments; set `ulimit -f unlimited`", size(limit))
        }),
        below(limits(Resource::RLIMIT_MEMLOCK).1, memory / 2).filter(|_| has_adapter).map(|limit| {
            format!("RDMA can lock only {} of memory; set memlock to unlimited in limits.conf", size(limit))
        }),
        cpu_quota().filter(|&quota| quota < cpus as f64).map(|quota| {
            format!("a cgroup allows the time of {quota:.1} of these {cpus} CPUs, so polling ranks will be paused; run fewer ranks, or raise its quota")
        }),
        strict.then(|| "the kernel does not overcommit, so a rank may get SIGBUS as it first touches its segment; set vm.overcommit_memory to 0".into()),
    ]
}
