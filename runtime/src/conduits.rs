//! The one module that names the concrete conduits, and the choice among them.

use gasline_boot::{Job, Settings};
use gasline_conduit::{Conduit, Driver, Setup};

use crate::topology::Topology;
use crate::{Error, Result};

const SMP: &Driver = &gasline_conduit_smp::DRIVER;
const UDP: &Driver = &gasline_conduit_udp::DRIVER;
const OFI: &Driver = &gasline_conduit_ofi::DRIVER;
const IBV: &Driver = &gasline_conduit_ibv::DRIVER;
const ALL: [&Driver; 4] = [SMP, UDP, OFI, IBV];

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

/// Collective. Returns the conduit's name with it. No network opens if all ranks are neighbours.
pub fn open(
    wanted: Option<&'static Driver>,
    job: &Job,
    settings: &Settings,
    topology: &Topology,
) -> Result<(&'static str, Box<dyn Conduit>)> {
    let needs_network = topology.neighbourhood_count > 1;
    let driver = match wanted {
        _ if !needs_network => SMP,
        Some(driver) => driver,
        None => best(job)?,
    };
    let mut allgather = |mine: &[u8]| {
        job.allgather(mine).map_err(|error| gasline_conduit::Error::Local(error.to_string()))
    };
    let setup = Setup {
        channel: gasline_conduit::Channel::ONLY,
        rank: job.rank(),
        hosts: &topology.hosts,
        secret: job.secret(),
        small_buffers: settings.small_buffers,
        allgather: &mut allgather,
    };
    let conduit = (driver.open)(setup).map_err(|error| unusable(driver, &error))?;
    if needs_network && driver.name == SMP.name {
        return Err(Error::Invalid(
            "the smp conduit needs all ranks in one neighbourhood; leave out --no-pshm and \
             --pshm-size, or choose udp, ofi or ibv"
                .into(),
        ));
    }
    Ok((wanted.unwrap_or(driver).name, conduit))
}
