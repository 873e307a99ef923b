//! The environment variables that Gasline reads.

use std::path::PathBuf;
use std::str::FromStr;

use gasline_env::{BadValue, ENVIRONMENT, Source, count, number, switch, text};
use strsim::levenshtein;

use crate::{Error, Result, SegmentLimit, error, quoted};

/// The most network channels that a rank may have.
pub const MAX_CHANNELS: u32 = 64;

/// What the progress thread does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// It runs the client's handlers as well as the runtime's own traffic.
    Handlers,
    /// It serves the runtime's own traffic alone.
    Runtime,
    /// There is no thread.
    Off,
}

impl FromStr for Progress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "handlers" => Ok(Self::Handlers),
            "runtime" => Ok(Self::Runtime),
            "off" => Ok(Self::Off),
            _ => Err(error!("{} is not one of handlers, runtime and off", quoted(text))),
        }
    }
}

/// One of Gasline's environment variables.
#[derive(Debug, Clone, Copy)]
pub struct Variable {
    /// Its name.
    pub name: &'static str,
    /// What it does, in a few words.
    pub meaning: &'static str,
}

const fn variable(name: &'static str, meaning: &'static str) -> Variable {
    Variable { name, meaning }
}

/// Every variable that a user may set. Any other `GASLINE_*` name draws a warning.
pub const VARIABLES: &[Variable] = &[
    variable("GASLINE_CONDUIT", "the conduit between neighbourhoods (--conduit)"),
    variable("GASLINE_PROGRESS", "handlers, runtime or off (--progress)"),
    variable("GASLINE_PROGRESS_CORE", "the CPU of the progress thread (--progress-core)"),
    variable("GASLINE_NO_PSHM", "1 sends all traffic through the conduit (--no-pshm)"),
    variable("GASLINE_PSHM_SIZE", "the most ranks in a neighbourhood (--pshm-size)"),
    variable("GASLINE_CHANNELS", "the independent network channels of each rank, from 1 to 64"),
    variable("GASLINE_MAX_SEGSIZE", "the largest segment, as in 128MB/P or 0.5/H"),
    variable("GASLINE_PHYSMEM_MAX", "the most memory that a host's ranks pin, as in 64G or 2/3"),
    variable(
        "GASLINE_KEEP_REGISTRATIONS",
        "0 registers memory outside a segment for each transfer",
    ),
    variable(
        "GASLINE_DEVICE_RDMA",
        "0 keeps adapters from device memory; 1 asks libfabric for that",
    ),
    variable("GASLINE_HUGE_PAGES", "1 insists on huge pages for segments, and 0 asks for none"),
    variable("GASLINE_IFACE", "the interfaces to use, by name or subnet"),
    variable("GASLINE_PORTS", "the range of ports to use, as in 50000-50100"),
    variable("GASLINE_OFI_INJECT", "0 sends small ofi messages from registered memory too"),
    variable("GASLINE_IBV_PORTS", "the verbs ports to use, as in mlx5_0,mlx5_2:1"),
    variable("GASLINE_IBV_GID_INDEX", "the GID to use on each verbs port"),
    variable("GASLINE_IBV_FENCED_PUTS", "1 reads each verbs put back before it completes"),
    variable("GASLINE_IBV_ODP", "0 pins segments even where the adapter can page on demand"),
    variable("GASLINE_IBV_PKEY", "the partition key on InfiniBand"),
    variable("GASLINE_IBV_SERVICE_LEVEL", "the service level, from 0 to 15"),
    variable("GASLINE_IBV_TRAFFIC_CLASS", "the traffic class on RoCE, from 0 to 255"),
    variable("GASLINE_IBV_MAX_CONNECTIONS", "the most connections that a channel keeps open"),
    variable("GASLINE_STATS", "1 prints each path's counters at the end (--stats)"),
    variable("GASLINE_LOG", "what to log, as in debug or gasline::progress=trace"),
    variable("GASLINE_TRACE", "a file for a timeline that opens in Perfetto (--trace)"),
    variable("GASLINE_PROFILE", "a name for the profile's .html and .json files (--profile)"),
    variable("GASLINE_STRICT", "1 ends the job at any misuse of the C API (--strict)"),
    variable("GASLINE_SMALL_BUFFERS", "1 uses the least buffering that works, for tests"),
    variable("GASLINE_BIND", "auto, core or none (--bind)"),
    variable("GASLINE_TIMEOUT", "seconds after which the job is ended (--timeout)"),
    variable("GASLINE_GRACE", "seconds that ranks get to end after a signal; 10 by default"),
    variable("GASLINE_RSH", "the remote shell (--rsh)"),
    variable("GASLINE_PMIX_LIBRARY", "the PMIx library; libpmix.so.2 by default"),
    variable("GASLINE_PMI_LIBRARY", "the site's PMI library, where the launcher needs one"),
    variable("GASLINE_HOST_TIMEOUT", "seconds that a host may stay silent; 30 by default"),
    variable("GASLINE_PEER_TIMEOUT", "seconds that a peer may leave a conduit unanswered"),
    variable("GASLINE_START_TIMEOUT", "seconds that a rank may lag at start-up; 90 by default"),
];

/// Names that Gasline sets, or that only its developers set.
const OTHER_NAMES: &[&str] = &[
    "GASLINE_JOB",
    "GASLINE_JOINED",
    "GASLINE_LOCAL_RANK",
    "GASLINE_LOCAL_SIZE",
    "GASLINE_RANK",
    "GASLINE_SIZE",
    "GASLINE_SOAK_SECONDS",
    "GASLINE_TUNING",
];
const TEST_PREFIX: &str = "GASLINE_TEST_";

/// The settings of one rank. `None` leaves the choice to the runtime.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// The name of the conduit.
    pub conduit: Option<String>,
    /// What the progress thread does.
    pub progress: Option<Progress>,
    /// The CPU to which the progress thread is pinned.
    pub progress_core: Option<usize>,
    /// The most ranks in a neighbourhood.
    pub pshm_size: Option<u32>,
    /// The number of network channels.
    pub channels: Option<u32>,
    /// Whether to print counters at the end.
    pub stats: bool,
    /// Whether to use the least buffering that works.
    pub small_buffers: bool,
    /// A cap on the size of segments.
    pub max_segment: Option<SegmentLimit>,
    /// A cap on the memory that is registered with adapters.
    pub max_pinned: Option<SegmentLimit>,
    /// Whether memory outside a segment stays registered between transfers.
    pub keeps_registrations: Option<bool>,
    /// Whether adapters may reach device memory.
    pub device_rdma: Option<bool>,
    /// Whether segments must have huge pages, or are not to ask for them.
    pub huge_pages: Option<bool>,
    /// The filter for log lines.
    pub log: Option<String>,
    /// The file for a timeline.
    pub trace: Option<PathBuf>,
    /// The name of the profile's files.
    pub profile: Option<PathBuf>,
    /// Whether to look for misuse.
    pub strict: bool,
    /// Other values for the constants of waiting, polling and packing.
    pub tuning: Option<String>,
}

impl Settings {
    /// Reads the environment as it is now. A `GASLINE_*` variable beats its `GASNET_*` twin.
    pub fn from_env() -> Result<Self> {
        Self::read(&ENVIRONMENT)
    }

    pub(crate) fn read(source: &Source<'_>) -> Result<Self> {
        let no_pshm = source.get("GASLINE_NO_PSHM", switch)? == Some(true);
        let pshm_size = match source.get("GASLINE_PSHM_SIZE", count)? {
            None => source.get("GASNET_SUPERNODE_MAXSIZE", number)?.filter(|&size| size > 0),
            size => size,
        };
        let receive_thread = source.get("GASNET_RCV_THREAD", switch)? == Some(true);
        let progress = source.get("GASLINE_PROGRESS", str::parse)?;
        Ok(Self {
            conduit: source.get("GASLINE_CONDUIT", text)?.map(|name| name.to_ascii_lowercase()),
            progress: progress.or(receive_thread.then_some(Progress::Handlers)),
            progress_core: source.get("GASLINE_PROGRESS_CORE", number)?,
            pshm_size: if no_pshm { Some(1) } else { pshm_size },
            channels: source.get("GASLINE_CHANNELS", channel_count)?,
            tuning: source.get("GASLINE_TUNING", text)?,
            stats: source.get("GASLINE_STATS", switch)? == Some(true),
            small_buffers: source.get("GASLINE_SMALL_BUFFERS", switch)? == Some(true),
            max_segment: match source.get("GASLINE_MAX_SEGSIZE", str::parse)? {
                None => source.get("GASNET_MAX_SEGSIZE", str::parse)?,
                limit => limit,
            },
            max_pinned: match source.get("GASLINE_PHYSMEM_MAX", SegmentLimit::of_host)? {
                None => source.get("GASNET_PHYSMEM_MAX", SegmentLimit::of_host)?,
                limit => limit,
            },
            keeps_registrations: source.get("GASLINE_KEEP_REGISTRATIONS", switch)?,
            device_rdma: source.get("GASLINE_DEVICE_RDMA", switch)?,
            huge_pages: match source.get("GASLINE_HUGE_PAGES", switch)? {
                // GASNet's 1 only asks for them, as the default does.
                None => source.get("GASNET_USE_HUGEPAGES", switch)?.filter(|is_on| !is_on),
                choice => choice,
            },
            log: source.get("GASLINE_LOG", text)?,
            trace: file(source, "GASLINE_TRACE", "GASNET_TRACEFILE", "gasline-trace.json")?,
            profile: file(source, "GASLINE_PROFILE", "GASNET_STATSFILE", "gasline-profile")?,
            strict: source.get("GASLINE_STRICT", switch)? == Some(true),
        })
    }

    /// A warning for each `GASLINE_*` variable in the environment that Gasline does not know.
    pub fn warnings() -> Vec<String> {
        std::env::vars_os().filter_map(|(name, _)| misspelling(name.to_str()?)).collect()
    }
}

/// The file that one of our variables names, or else its twin. In that, `%` stands for the rank, but
/// here the job has one file. It may also name a stream, in place of which this gives `usual`.
fn file(source: &Source<'_>, ours: &str, twin: &str, usual: &str) -> Result<Option<PathBuf>> {
    let translate = |name: String| match name.as_str() {
        "-" | "stdout" | "stderr" => usual.into(),
        _ => name.replace('%', "all"),
    };
    Ok(source.get(ours, text)?.or(source.get(twin, text)?.map(translate)).map(PathBuf::from))
}

fn channel_count(text: &str) -> std::result::Result<u32, BadValue> {
    let channels = count(text).ok().filter(|channels| *channels <= MAX_CHANNELS);
    channels.ok_or_else(|| BadValue::new(text, &format!("a count from 1 to {MAX_CHANNELS}")))
}

/// The warning that `name` deserves, if any.
pub(crate) fn misspelling(name: &str) -> Option<String> {
    let mut known = VARIABLES.iter().map(|variable| variable.name);
    if !name.starts_with("GASLINE_")
        || name.starts_with(TEST_PREFIX)
        || OTHER_NAMES.contains(&name)
        || known.clone().any(|known| known == name)
    {
        return None;
    }
    let nearest = known.clone().min_by_key(|known| levenshtein(known, name));
    let advice = match nearest.filter(|near| levenshtein(near, name) <= 3) {
        Some(near) => format!("did you mean {near}?"),
        None => match known.find(|known| name.starts_with(known)) {
            Some(stem) => format!("did you mean {stem}?"),
            None => "`gasline info` lists the settings".into(),
        },
    };
    Some(format!("{name} is not a Gasline setting and is ignored; {advice}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> Result<Settings> {
        Settings::read(&Source(&|name| pairs.iter().find(|p| p.0 == name).map(|p| p.1.into())))
    }

    #[test]
    fn our_variables_beat_gasnets() {
        let gasnet = [("GASNET_RCV_THREAD", "1"), ("GASNET_SUPERNODE_MAXSIZE", "2")];
        let settings = read(&gasnet).unwrap();
        assert_eq!((settings.progress, settings.pshm_size), (Some(Progress::Handlers), Some(2)));
        let both = [gasnet, [("GASLINE_PROGRESS", "off"), ("GASLINE_NO_PSHM", "yes")]].concat();
        let settings = read(&both).unwrap();
        assert_eq!((settings.progress, settings.pshm_size), (Some(Progress::Off), Some(1)));
        assert_eq!(read(&[("GASNET_SUPERNODE_MAXSIZE", "0")]).unwrap().pshm_size, None);
        let huge_pages = |value| read(&[("GASNET_USE_HUGEPAGES", value)]).unwrap().huge_pages;
        assert_eq!(["0", "1"].map(huge_pages), [Some(false), None]);
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for name in ["GASLINE_PROGRESS", "GASLINE_PSHM_SIZE", "GASNET_MAX_SEGSIZE"] {
            let text = read(&[(name, "lots")]).unwrap_err().to_string();
            assert!(text.contains(name) && text.contains("lots"), "{text}");
        }
    }

    #[test]
    fn channels_number_from_1_to_64() {
        let channels = |value| read(&[("GASLINE_CHANNELS", value)]).map(|read| read.channels);
        assert_eq!(["", "1", "64"].map(channels), [Ok(None), Ok(Some(1)), Ok(Some(64))]);
        for bad in ["0", "65", "-1", "2.5", "all"] {
            let expected =
                format!("GASLINE_CHANNELS: expected a count from 1 to 64, not \"{bad}\"");
            assert_eq!(channels(bad).unwrap_err().to_string(), expected);
        }
    }

    #[test]
    fn a_misspelling_gets_the_nearest_name() {
        assert!(misspelling("GASLINE_CONDIUT").unwrap().ends_with("GASLINE_CONDUIT?"));
        assert!(misspelling("GASLINE_WHATEVER").unwrap().contains("gasline info"));
        assert_eq!(misspelling("GASLINE_CONDUIT").or(misspelling("PATH")), None);
    }
}
