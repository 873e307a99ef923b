//! The one module that names the concrete conduits, and the choice among them.

use std::sync::OnceLock;

use gasline_boot::{Job, Settings};
use gasline_conduit::{AtomicOp, AtomicType, Channel, Conduit, Driver, Setup};

use crate::topology::Topology;
use crate::transport::net::{Limits, Network, Pinning, atomic_bit};
use crate::{Error, Rank, Result};

const SMP: &Driver = &gasline_conduit_smp::DRIVER;
const UDP: &Driver = &gasline_conduit_udp::DRIVER;
const OFI: &Driver = &gasline_conduit_ofi::DRIVER;
const IBV: &Driver = &gasline_conduit_ibv::DRIVER;
const ALL: [&Driver; 4] = [SMP, UDP, OFI, IBV];

/// The default number of channels is at most this many for each NIC, and this many in all.
const CHANNELS_PER_NIC: usize = 4;
const MAX_DEFAULT_CHANNELS: usize = 16;
/// The most ports that a channel of ofi listens on: two endpoints', and one for probes.
const OFI_PORTS: usize = 3;

/// The driver that this process has opened, and the NICs that its channels are tied to.
static IN_USE: OnceLock<(&Driver, Vec<String>)> = OnceLock::new();

/// Whether a conduit can be used on this host.
///
/// ```
/// # use gasline_core::raw::*;
/// for conduit in conduits() {
///     match conduit.usable {
///         Ok(found) => println!("{}: {found}", conduit.name),
///         Err(reason) => println!("{} is unusable: {reason}", conduit.name),
///     }
/// }
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ConduitStatus {
    /// The name given to `--conduit`.
    pub name: &'static str,
    /// What it found, or why it is unusable.
    pub usable: std::result::Result<String, String>,
}

/// Probes every conduit, which loads their libraries. It needs no job.
pub fn conduits() -> Vec<ConduitStatus> {
    let status = |driver: &&Driver| ConduitStatus {
        name: driver.name,
        usable: (driver.probe)().map(|probe| probe.detail).map_err(|error| error.to_string()),
    };
    ALL.iter().map(status).collect()
}

/// The NICs of this rank, for `gasline check`. A conduit that is tied to none gives what it found.
pub fn nics_in_use() -> String {
    match IN_USE.get() {
        Some((driver, nics)) if nics.is_empty() => {
            (driver.probe)().map_or_else(|error| error.to_string(), |probe| probe.detail)
        }
        Some((_, nics)) => nics.join(", "),
        None => String::new(),
    }
}

/// The conduit that was asked for by name. [`open`] finds out whether it is usable here.
pub fn named(name: &str) -> Result<&'static Driver> {
    ALL.into_iter().find(|driver| driver.name == name).ok_or_else(|| {
        let names = ALL.map(|driver| driver.name).join(", ");
        Error::invalid(format!("there is no conduit `{name}`; choose one of {names}"))
    })
}

fn unusable(driver: &Driver, error: &gasline_conduit::Error, topology: &Topology) -> Error {
    let reason = match error {
        gasline_conduit::Error::Peer { rank, cause } => {
            format!("{} is unreachable: {cause}", rank_and_host(*rank, topology))
        }
        gasline_conduit::Error::Local(reason) => reason.clone(),
    };
    Error::resource(format!("cannot use the {} conduit: {reason}", driver.name))
}

fn rank_and_host(rank: Rank, topology: &Topology) -> String {
    format!("rank {rank} on {}", topology.host_name(rank).unwrap_or("an unknown host"))
}

/// Why `driver` is no better than udp on this host, which has an adapter. `None` if it is better.
fn objection(driver: &Driver) -> Option<String> {
    match (driver.probe)() {
        Ok(probe) if probe.accelerated => None,
        Ok(probe) => {
            let found = Vec::from_iter(probe.detail.lines().take(2)).join("; ");
            Some(format!("it would drive no hardware ({found})"))
        }
        Err(error) => Some(error.to_string()),
    }
}

/// Collective: the best conduit that every rank can use. If that is udp although some host has an
/// adapter, the user is told why.
fn best(job: &Job, topology: &Topology) -> Result<&'static Driver> {
    const NO_ADAPTER: &str = "its host has no adapter";
    // Loading libfabric is slow, and pointless on a host with no adapter.
    let has_entries = |path| std::fs::read_dir(path).is_ok_and(|mut list| list.next().is_some());
    let has_adapter = ["/sys/class/infiniband", "/sys/class/cxi"].into_iter().any(has_entries);
    let on_all =
        |vote: bool| Result::Ok(job.allgather(&[vote.into()])?.iter().all(|it| it == &[1]));
    if on_all(!has_adapter)? {
        return Ok(UDP);
    }
    // Verbs would drive Omni-Path badly, and beside Slingshot or EFA only a management NIC.
    if on_all(gasline_conduit_ofi::has_own_adapter() && objection(OFI).is_none())? {
        return Ok(OFI);
    }
    let mut reasons = Vec::new();
    for driver in [IBV, OFI] {
        let mine = if has_adapter { objection(driver) } else { Some(NO_ADAPTER.into()) };
        let all = job.allgather(mine.unwrap_or_default().as_bytes())?;
        let Some((rank, reason)) = (0..).zip(all).find(|(_, reason)| !reason.is_empty()) else {
            return Ok(driver);
        };
        let who = rank_and_host(rank, topology);
        reasons.push(format!(
            "{who} cannot use {}: {}",
            driver.name,
            String::from_utf8_lossy(&reason)
        ));
    }
    if job.rank() == 0 {
        job.warn(&format!(
            "this job falls back to udp, which is far slower, beside an RDMA adapter: {}. \
             GASLINE_CONDUIT=udp chooses it without this warning",
            reasons.join(". And ")
        ));
    }
    Ok(UDP)
}

/// Collective: the least that any rank can use well. A channel is of use only to a thread that has
/// a processor, or to reach one more NIC, for which it takes `for_nics`.
fn default_channels(
    driver: &Driver,
    for_nics: usize,
    job: &Job,
    topology: &Topology,
) -> Result<usize> {
    let mut mine = (job.cpus().len() / topology.host_ranks.len()).clamp(1, MAX_DEFAULT_CHANNELS);
    if mine > 1 {
        let probe = (driver.probe)().map_err(|error| unusable(driver, &error, topology))?;
        mine = mine.min(CHANNELS_PER_NIC * probe.nics).min(probe.affordable_channels);
    }
    mine = mine.max(for_nics.min(MAX_DEFAULT_CHANNELS));
    // A bad range is reported as the conduit opens.
    if let Ok(Some(ports)) = gasline_conduit::ports() {
        let for_each = if driver.name == OFI.name { OFI_PORTS } else { 1 };
        mine = mine.min(ports.len() / (for_each * topology.host_ranks.len()));
    }
    let all = job.allgather(&[mine as u8])?;
    Ok(all.iter().flatten().min().map_or(1, |least| usize::from(*least).max(1)))
}

/// Collective: the atomics that every rank's adapter does.
fn native_atomics(conduit: &mut dyn Conduit, job: &Job, topology: &Topology) -> Result<u128> {
    // One word must never get both kinds, so neighbours would lose the processor's atomics.
    let has_neighbours = topology.neighbourhood_count < job.size();
    let Some(rdma) = conduit.rdma().filter(|rdma| rdma.offloads_atomics() || !has_neighbours)
    else {
        return Ok(0);
    };
    let all = AtomicType::ALL.into_iter().flat_map(|ty| AtomicOp::ALL.map(|op| (ty, op)));
    let mine = all.filter(|(ty, op)| rdma.has_atomic(*ty, *op));
    let mine = mine.fold(0, |set, (ty, op)| set | atomic_bit(ty, op));
    let set = |bytes: &Vec<u8>| bytes[..].try_into().map_or(0, u128::from_le_bytes);
    Ok(job.allgather(&mine.to_le_bytes())?.iter().map(set).fold(mine, |both, set| both & set))
}

/// A collective entry point of a conduit.
type Collective<T> = fn(Setup<'_>) -> gasline_conduit::Result<T>;

/// Counts the channels that it takes for a rank to use its share of the host's NICs.
fn channels_for_nics(driver: &Driver) -> Collective<usize> {
    match driver.name {
        "ofi" => gasline_conduit_ofi::channels_for_nics,
        "ibv" => gasline_conduit_ibv::channels_for_nics,
        _ => |_| Ok(1),
    }
}

/// What a conduit is told of the job.
struct Starter<'a> {
    job: &'a Job,
    settings: &'a Settings,
    topology: &'a Topology,
}

impl Starter<'_> {
    fn call<T>(&self, channel: Channel, entry: Collective<T>) -> gasline_conduit::Result<T> {
        let Self { job, settings, topology } = self;
        let mut allgather = |mine: &[u8]| {
            job.allgather(mine).map_err(|error| gasline_conduit::Error::Local(error.to_string()))
        };
        entry(Setup {
            rank: job.rank(),
            hosts: &topology.hosts,
            channel,
            secret: job.secret(),
            small_buffers: settings.small_buffers,
            allgather: &mut allgather,
        })
    }
}

/// Collective. No network opens if all ranks are neighbours.
pub fn open(
    wanted: Option<&'static Driver>,
    job: &Job,
    settings: &Settings,
    topology: &Topology,
    registers_in_advance: bool,
) -> Result<Network> {
    gasline_conduit_ofi::expect_ranks(topology.hosts.len());
    if let Some(driver) = wanted {
        (driver.probe)().map_err(|error| unusable(driver, &error, topology))?;
    }
    let needs_network = topology.neighbourhood_count > 1;
    let driver = match wanted {
        _ if !needs_network => SMP,
        Some(driver) => driver,
        None => best(job, topology)?,
    };
    let starter = Starter { job, settings, topology };
    let count = match settings.channels {
        _ if driver.name == SMP.name => 1,
        Some(count) => count as usize,
        None => {
            let for_nics = starter.call(Channel::ONLY, channels_for_nics(driver));
            let for_nics = for_nics.map_err(|error| unusable(driver, &error, topology))?;
            default_channels(driver, for_nics, job, topology)?
        }
    };
    let open = |index| {
        starter.call(Channel { index, count }, driver.open).map_err(|error| match index {
            0 => unusable(driver, &error, topology),
            _ => Error::resource(format!(
                "cannot open {count} channels of the {} conduit: {error}; or set GASLINE_CHANNELS={index}",
                driver.name
            )),
        })
    };
    let mut conduits: Vec<_> = (0..count).map(open).collect::<Result<_>>()?;
    if job.rank() == 0 {
        conduits[0].warnings().iter().for_each(|warning| job.warn(warning));
    }
    let mut nics = Vec::from_iter(conduits.iter().flat_map(|conduit| conduit.placement().nics));
    nics.sort();
    nics.dedup();
    IN_USE.get_or_init(|| (driver, nics));
    if needs_network && driver.name == SMP.name {
        return Err(Error::invalid(
            "the smp conduit needs all ranks in one neighbourhood; leave out --no-pshm and \
             --pshm-size, or choose udp, ofi or ibv",
        ));
    }
    Ok(Network {
        name: wanted.unwrap_or(driver).name,
        native_atomics: native_atomics(&mut *conduits[0], job, topology)?,
        limits: if settings.small_buffers {
            Limits::SMALL
        } else {
            Limits::new(topology.hosts.len(), count)
        },
        pinning: Pinning {
            is_in_advance: registers_in_advance,
            keeps_buffers: settings.keeps_registrations != Some(false),
            most: gasline_boot::max_pinned_bytes(settings, topology.host_ranks.len()),
        },
        conduits,
    })
}
