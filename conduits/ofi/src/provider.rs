//! Chooses the provider and the device.

use std::net::IpAddr;
use std::sync::OnceLock;

use gasline_conduit::nics::{Nic, Survey, Sysfs};
use gasline_conduit::settings::{self, Interfaces};
use gasline_conduit::{Error, Placement, Probe, Result, Setup, memlock};

use crate::info::{Info, MESSAGES, RMA};
use crate::library::{Libfabric, expect_ranks, undisturbed};
use crate::reach::{self, Candidate, Verdict};
use crate::rules::{Carrier, Cost, Rules};
use crate::terms;

/// Providers that are never used. They reach only neighbours, which share memory anyway, and leave
/// files behind when a rank is killed.
const REFUSED: [&str; 2] = ["shm", "sm2"];

const GASNET_DEVICE: &str = "GASNET_OFI_DEVICE";

/// Whether this host has an adapter that a provider drives better than verbs does.
pub fn has_own_adapter() -> bool {
    Rules::made_for(&Sysfs::here().drivers()).is_some()
}

/// What the providers allowed by `FI_PROVIDER` offer, best first. Never empty.
fn offers() -> Result<Vec<Info>> {
    let library = Libfabric::get()?;
    let mut offers = undisturbed(|| Info::list(library, MESSAGES | RMA));
    offers.retain(|offer| !REFUSED.contains(&offer.provider().as_str()));
    if offers.is_empty() {
        return Err(no_provider(library));
    }
    let has_adapter = !Sysfs::here().drivers().is_empty();
    offers.sort_by_key(|offer| offer.rules.preference(has_adapter));
    Ok(offers)
}

/// Keeps the first offer of the best provider for each device and network, in an order that like
/// hosts agree on.
fn keep_best(offers: &mut Vec<Info>) {
    let provider = offers[0].provider();
    offers.retain(|offer| offer.provider() == provider);
    let place = |offer: &Info| {
        let subnet = offer.ip().map(|ip| (ip.is_ipv6(), offer.network()));
        // The length puts device 10 after device 9.
        (subnet, offer.device().len(), offer.device())
    };
    offers.sort_by_cached_key(place);
    offers.dedup_by_key(|offer| place(offer));
}

fn distinct(names: impl Iterator<Item = String>) -> Vec<String> {
    let mut seen = Vec::new();
    for name in names {
        if !seen.contains(&name) {
            seen.push(name);
        }
    }
    seen
}

fn no_provider(library: &'static Libfabric) -> Error {
    let release = library.release();
    let usable = |name: &String| !REFUSED.contains(&name.as_str());
    Error::Local(match std::env::var("FI_PROVIDER") {
        Ok(wanted) if !usable(&wanted) => format!(
            "the ofi conduit does not use FI_PROVIDER={wanted}; for shared memory choose the smp \
             conduit, or else unset it"
        ),
        Ok(wanted) => format!(
            "libfabric {release} has no usable provider for FI_PROVIDER={wanted} (unknown name, no \
             device, or port down); unset it, or choose among those built in: {}",
            distinct(Info::provider_names(library).filter(usable)).join(", "),
        ),
        Err(_) => format!(
            "libfabric {release} has no provider of reliable messages and RMA here; check that an \
             interface or port is up (FI_LOG_LEVEL=info says more), or choose another conduit"
        ),
    })
}

/// Lists the providers, and says which is the default, why, and how it is driven.
pub fn probe() -> Result<Probe> {
    let mut offers = offers()?;
    let all = distinct(offers.iter().map(Info::provider)).join(", ");
    let release = offers[0].library.release();
    let rules = offers[0].rules;
    keep_best(&mut offers);
    // A job on one host ignores the setting, so a bad one is left for `choose` to report.
    let _ = keep_named(&mut offers);
    let devices = distinct(offers.iter().map(Info::device));
    let drivers = Sysfs::here().drivers();
    let accelerated = rules.is_accelerated(!drivers.is_empty());
    let reason = match Rules::made_for(&drivers).map(|row| row.carrier) {
        _ if std::env::var_os("FI_PROVIDER").is_some() => "FI_PROVIDER allows it".into(),
        Some(own @ Carrier::OwnAdapter(driver)) if own != rules.carrier => format!(
            "this libfabric has no working provider for the {driver} adapter; put the site's own \
             in LD_LIBRARY_PATH, and check that the port is up"
        ),
        _ if accelerated => "it drives an adapter".into(),
        _ => "no provider drives an adapter here".into(),
    };
    let nics = if rules.uses_sockets() { 1 } else { devices.len().max(1) };
    Ok(Probe {
        detail: format!(
            "libfabric {release}; providers: {all}\nchose the first, on {}, because {reason}{}",
            devices.join(", "),
            rules.describe(offers[0].library.release)
        ),
        accelerated,
        nics,
        affordable_channels: match rules.endpoint.0 {
            Cost::Memory => 4,
            Cost::Queues => nics.min(memlock::affordable_channels()),
            _ => 1,
        },
    })
}

/// The offers that can reach the other ranks, and how they fit with theirs.
struct Usable<'a> {
    offers: Vec<Info>,
    survey: Survey<'a>,
    warnings: Vec<String>,
}

/// Collective.
fn survey<'a>(setup: &mut Setup<'a>) -> Result<Usable<'a>> {
    expect_ranks(setup.hosts.len());
    let mut offers = offers()?;
    keep_best(&mut offers);
    terms::agree(&offers[0], setup)?;
    let provider = offers[0].provider();
    let rules = offers[0].rules;
    let mut warnings = Vec::new();
    let is_loopback = |offer: &Info| offer.ip().is_some_and(|ip| ip.is_loopback());
    if setup.spans_hosts() {
        keep_named(&mut offers)?;
        if offers.iter().all(is_loopback) {
            return Err(Error::Local(format!(
                "the libfabric provider {provider} cannot reach other hosts through {}; bring up \
                 an interface, or choose another provider with FI_PROVIDER",
                offers[0].device(),
            )));
        }
        prefer(&mut offers, |offer| !is_loopback(offer));
    } else {
        // GASNet obeys its variable on one host too, where ours is only for reaching others.
        if matches!(named(), Ok(Some((GASNET_DEVICE, _)))) {
            let refusal = keep_named(&mut offers).err();
            warnings
                .extend(refusal.map(|error| format!("{error}; this job on one host ignores it")));
        }
        if rules.uses_sockets() {
            prefer(&mut offers, is_loopback);
            offers.truncate(1);
        }
    }
    // verbs also offers each port by its GID, at which a RoCE port cannot be opened.
    prefer(&mut offers, |offer| offer.ip().is_some());
    prefer(&mut offers, |offer| !is_link_local(offer));
    // psm3 lists a device that stands for whichever real one it likes.
    prefer(&mut offers, |offer| !offer.device().starts_with("autoselect"));

    let sysfs = Sysfs::here();
    let nic = |offer: &Info| {
        let name = offer.device();
        let device = offer.pci_address().map_or_else(|| sysfs.named(&name), |it| sysfs.pci(&it));
        let distance = sysfs.distance(&device);
        Nic::new(&name, &offer.network(), offer.ip(), offer.megabits(), distance)
    };
    if setup.spans_hosts() && rules.uses_sockets() {
        let verdict = verdict(setup, &offers, nic)?;
        offers.retain(|offer| offer.ip().is_none_or(|ip| !verdict.left_out.contains(&ip)));
        warnings.extend_from_slice(&verdict.warnings);
    }
    let survey =
        Survey::take(setup, &Vec::from_iter(offers.iter().map(nic)), !rules.uses_sockets())?;
    Ok(Usable { offers, survey, warnings })
}

/// Collective: which networks work. They are tried once, for all channels.
fn verdict(
    setup: &mut Setup<'_>,
    offers: &[Info],
    nic: impl Fn(&Info) -> Nic,
) -> Result<&'static Verdict> {
    static VERDICT: OnceLock<Verdict> = OnceLock::new();
    if let Some(verdict) = VERDICT.get() {
        return Ok(verdict);
    }
    let candidate = |offer: &Info| {
        // A link-local address means nothing to another host without an interface.
        let ip = offer.ip().filter(|_| !is_link_local(offer))?;
        let name = format!("{} ({})", offer.network(), offer.device());
        Some(Candidate { nic: nic(offer), ip, name })
    };
    let candidates = Vec::from_iter(offers.iter().filter_map(candidate));
    let verdict = match setup.all(!candidates.is_empty())? {
        true => reach::judge(setup, offers[0].rules.carrier, &candidates)?,
        false => Verdict::default(),
    };
    Ok(VERDICT.get_or_init(|| verdict))
}

fn is_link_local(offer: &Info) -> bool {
    matches!(offer.ip(), Some(IpAddr::V6(ip)) if ip.is_unicast_link_local())
}

/// Keeps the offers that pass `test`, if any does.
fn prefer(offers: &mut Vec<Info>, test: impl Fn(&Info) -> bool) {
    if offers.iter().any(&test) {
        offers.retain(test);
    }
}

/// Collective: the channels that it takes for this rank to use its share of the NICs.
pub fn channels_for_nics(mut setup: Setup<'_>) -> Result<usize> {
    let Usable { offers, survey, .. } = survey(&mut setup)?;
    let affordable =
        if offers[0].rules.uses_sockets() { usize::MAX } else { memlock::affordable_channels() };
    Ok(survey.spread().channels.min(affordable))
}

/// What a channel is to use.
pub struct Choice {
    pub offer: Info,
    pub placement: Placement,
    pub warnings: Vec<String>,
}

/// Collective.
pub fn choose(setup: &mut Setup<'_>) -> Result<Choice> {
    let Usable { mut offers, survey, warnings } = survey(setup)?;
    let spread = survey.spread();
    let offer = offers.swap_remove(spread.nic(setup.channel.index));
    let placement = Placement {
        nics: vec![format!("{} ({})", offer.device(), offer.provider())],
        stripes: spread.channels.min(setup.channel.count),
        home: spread.home % setup.channel.count,
    };
    Ok(Choice { offer, placement, warnings })
}

/// The variable that names the devices to use, and its value.
fn named() -> Result<Option<(&'static str, String)>> {
    settings::first_of(&["GASLINE_IFACE", GASNET_DEVICE], gasline_env::text)
}

/// Keeps the offers that `GASLINE_IFACE` or its GASNet twin names, if either is set.
fn keep_named(offers: &mut Vec<Info>) -> Result<()> {
    let Some((variable, wanted)) = named()? else { return Ok(()) };
    let interfaces = Interfaces::parse(&wanted)?;
    let is_named = |offer: &Info| interfaces.include(&offer.device(), offer.ip());
    if !offers.iter().any(is_named) {
        return Err(Error::Local(format!(
            "{variable}={wanted} matches none of the provider's devices, which are: {}",
            distinct(offers.iter().map(Info::device)).join(", ")
        )));
    }
    offers.retain(is_named);
    Ok(())
}
