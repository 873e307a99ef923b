//! The one module that names the concrete conduits, and the choice among them.

use gasline_boot::{Job, Settings};
use gasline_conduit::{AtomicOp, AtomicType, Channel, Conduit, Driver, Setup};

use crate::topology::Topology;
use crate::transport::net::{Limits, Network, atomic_bit};
use crate::{Error, Result};

const SMP: &Driver = &gasline_conduit_smp::DRIVER;
const UDP: &Driver = &gasline_conduit_udp::DRIVER;
const OFI: &Driver = &gasline_conduit_ofi::DRIVER;
const IBV: &Driver = &gasline_conduit_ibv::DRIVER;
const ALL: [&Driver; 4] = [SMP, UDP, OFI, IBV];

/// The default number of channels is at most this many for each NIC, and this many in all.
const CHANNELS_PER_NIC: usize = 4;
const MAX_DEFAULT_CHANNELS: usize = 16;

/// Whether a conduit can be used on this host.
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

/// The conduit that was asked for by name, if it is usable here.
pub fn named(name: &str) -> Result<&'static Driver> {
    let Some(driver) = ALL.iter().find(|driver| driver.name == name) else {
        let names = ALL.map(|driver| driver.name).join(", ");
        return Err(Error::Invalid(format!("there is no conduit `{name}`; choose one of {names}")));
    };
    (driver.probe)().map_err(|error| unusable(driver, &error))?;
    Ok(driver)
}

fn unusable(driver: &Driver, error: &gasline_conduit::Error) -> Error {
    Error::Resource(format!("cannot use the {} conduit: {error}", driver.name))
}

/// Collective: the best conduit that every rank can use.
fn best(job: &Job) -> Result<&'static Driver> {
    // Loading libfabric is slow, and pointless on a host with no adapter.
    let has_entries = |path| std::fs::read_dir(path).is_ok_and(|mut list| list.next().is_some());
    let has_adapter = ["/sys/class/infiniband", "/sys/class/cxi"].into_iter().any(has_entries);
    for driver in [IBV, OFI] {
        let good = has_adapter && (driver.probe)().is_ok_and(|probe| probe.accelerated);
        if job.allgather(&[u8::from(good)])?.iter().all(|vote| vote == &[1]) {
            return Ok(driver);
        }
    }
    Ok(UDP)
}

/// Collective: the least that any rank can use well. A channel is of use only to a thread that has
/// a processor.
fn default_channels(driver: &Driver, job: &Job, topology: &Topology) -> Result<usize> {
    let mut mine = (job.cpus().len() / topology.host_ranks.len()).clamp(1, MAX_DEFAULT_CHANNELS);
    if mine > 1 {
        let probe = (driver.probe)().map_err(|error| unusable(driver, &error))?;
        mine = mine.min(CHANNELS_PER_NIC * probe.nics).min(probe.affordable_channels);
    }
    let all = job.allgather(&[mine as u8])?;
    Ok(all.iter().flatten().min().map_or(1, |least| usize::from(*least).max(1)))
}

/// Collective: the atomics that every rank's adapter does.
fn native_atomics(conduit: &mut dyn Conduit, job: &Job, topology: &Topology) -> Result<u128> {
    // Neighbours want the processor's atomics, and one word must never get both kinds.
    let Some(rdma) = conduit.rdma().filter(|_| topology.neighbourhood_count == job.size()) else {
        return Ok(0);
    };
    let all = AtomicType::ALL.into_iter().flat_map(|ty| AtomicOp::ALL.map(|op| (ty, op)));
    let mine = all.filter(|(ty, op)| rdma.has_atomic(*ty, *op));
    let mine = mine.fold(0, |set, (ty, op)| set | atomic_bit(ty, op));
    let set = |bytes: &Vec<u8>| bytes[..].try_into().map_or(0, u128::from_le_bytes);
    Ok(job.allgather(&mine.to_le_bytes())?.iter().map(set).fold(mine, |both, set| both & set))
}

/// Collective. No network opens if all ranks are neighbours.
pub fn open(
    wanted: Option<&'static Driver>,
    job: &Job,
    settings: &Settings,
    topology: &Topology,
) -> Result<Network> {
    let needs_network = topology.neighbourhood_count > 1;
    let driver = match wanted {
        _ if !needs_network => SMP,
        Some(driver) => driver,
        None => best(job)?,
    };
    let count = match settings.channels {
        _ if driver.name == SMP.name => 1,
        Some(count) => count as usize,
        None => default_channels(driver, job, topology)?,
    };
    let open = |index| {
        let mut allgather = |mine: &[u8]| {
            job.allgather(mine).map_err(|error| gasline_conduit::Error::Local(error.to_string()))
        };
        let setup = Setup {
            rank: job.rank(),
            hosts: &topology.hosts,
            channel: Channel { index, count },
            secret: job.secret(),
            small_buffers: settings.small_buffers,
            allgather: &mut allgather,
        };
        (driver.open)(setup).map_err(|error| match index {
            0 => unusable(driver, &error),
            _ => Error::Resource(format!(
                "cannot open {count} channels of the {} conduit: {error}; or set GASLINE_CHANNELS={index}",
                driver.name
            )),
        })
    };
    let mut conduits: Vec<_> = (0..count).map(open).collect::<Result<_>>()?;
    if needs_network && driver.name == SMP.name {
        return Err(Error::Invalid(
            "the smp conduit needs all ranks in one neighbourhood; leave out --no-pshm and \
             --pshm-size, or choose udp, ofi or ibv"
                .into(),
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
        conduits,
    })
}
