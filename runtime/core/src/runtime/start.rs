//! Start-up: joining the job, and putting the layers together.

use std::collections::BTreeSet;
use std::sync::Mutex;

use gasline_boot::{
    Claim, Job, NumaNode, Progress, Settings, Unpinned, allowed_cpus, cpu_quota, gasnet_variables,
    is_bound_by_wrapper, thread_cpus,
};
use gasline_pshm::{Invitation, Neighbourhood};

use super::introduction::{Interface, Introduction, terms};
use super::termination::Process;
use super::{Config, RUNTIME, Runtime};
use crate::am::ActiveMessages;
use crate::collective::{Collectives, Team};
use crate::control::Control;
use crate::device::Devices;
use crate::platform::Platform;
use crate::profile;
use crate::progress::ask_for_short_slices;
use crate::progress::{Arrangement, ProgressEngine};
use crate::rma::Rma;
use crate::segment::Segments;
use crate::sync::{leak, lock};
use crate::thread::spawn_own;
use crate::topology::{Topology, host_identity};
use crate::transport::Transport;
use crate::transport::net::Network;
use crate::{Error, Result, conduits, diagnostics};

/// All that the layers need from outside.
pub(crate) struct Parts {
    pub topology: Topology,
    pub pshm: Neighbourhood,
    pub network: Network,
    pub platform: &'static dyn Platform,
    pub arrangement: Arrangement,
    /// Whether a control group allows the host's ranks less time than a processor each.
    pub is_rationed: bool,
    pub settings: Settings,
}

/// Builds the layers, from the bottom up.
pub(crate) fn assemble(
    Parts { topology, pshm, network, platform, arrangement, is_rationed, settings }: Parts,
) -> Runtime {
    let transport = leak(Transport::new(topology, pshm, network, platform));
    let control = leak(Control::new(transport));
    let am = leak(ActiveMessages::new(transport));
    let collectives = leak(Collectives::new(control, settings.small_buffers));
    let devices =
        leak(Devices::new(control, settings.small_buffers, arrangement.mode != Progress::Off));
    let progress =
        leak(ProgressEngine::new(control, am, collectives, devices, arrangement, is_rationed));
    let waiter = progress;
    Runtime {
        rank: transport.rank,
        world: Team::world(transport.topology),
        transport,
        am,
        rma: Rma { transport, am, devices, waiter, attached: Default::default() },
        collectives,
        segments: Segments {
            transport,
            collectives,
            devices,
            waiter,
            settings,
            attaching: false.into(),
            attached: Default::default(),
        },
        progress,
    }
}

pub fn init(config: &Config) -> Result<&'static Runtime> {
    init_through(Interface::Rust, config)
}

/// [`Runtime::init`], for a program that uses `interface`.
pub fn init_through(interface: Interface, config: &Config) -> Result<&'static Runtime> {
    static TRIED: Mutex<bool> = Mutex::new(false);
    if std::mem::replace(&mut *lock(&TRIED), true) {
        return Err(Error::invalid("Gasline was started before in this process"));
    }
    let claim = Claim::take()?;
    let _unpinned = Unpinned::begin();
    let job: &Job = leak(Job::join()?);
    let parts = connect(job, claim, interface, config).inspect_err(|error| {
        // The others cannot start without this rank, and may all be failing in the same way.
        if job.size() > 1 {
            gasline_boot::flush_and_exit(job.exit(1, Some(&error.to_string()), &mut || {}));
        }
    })?;
    let runtime = RUNTIME.get_or_init(|| assemble(parts));
    Process::get().watch_for_exit(runtime);
    start_recording(job, runtime)?;
    if runtime.progress_mode() != Progress::Off && !config.defer_progress_thread {
        runtime.progress.spawn_thread()?;
    }
    tracing::debug!(
        conduit = runtime.conduit(),
        channels = runtime.transport.net.all().count(),
        neighbours = runtime.neighbours().len(),
        progress = ?runtime.progress_mode(),
        "started"
    );
    Ok(runtime)
}

fn start_recording(job: &'static Job, runtime: &'static Runtime) -> Result<()> {
    let settings = &runtime.segments.settings;
    if settings.profile.is_some() || settings.strict || diagnostics::is_tracing() {
        profile::start(job.size());
    }
    if settings.profile.is_none() {
        return Ok(());
    }
    let sampler = profile::Sampler::new(job, runtime.conduit());
    let sample = |_| {
        // Otherwise it would run mostly when a thread waits, and so see too little computing.
        ask_for_short_slices();
        sampler.run();
    };
    spawn_own("gasline-profile", &runtime.progress.arrangement.thread_cpus, sample).map_err(
        |cause| {
            Error::resource(format!(
                "cannot start the profile's thread: {cause}; raise `ulimit -u`"
            ))
        },
    )
}

fn connect(
    job: &'static Job,
    claim: Claim,
    interface: Interface,
    config: &Config,
) -> Result<Parts> {
    claim.keep()?;
    // SAFETY: joining has changed the environment already, so no C thread may be reading it.
    unsafe { gasnet_variables::export_peer_timeout() }?;
    let settings = Settings::from_env()?;
    diagnostics::start(job, &settings)?;
    settings.profile.as_deref().map(|path| job.start_profile(path)).transpose()?;
    let _scope = diagnostics::scope(|| tracing::trace_span!("start"));
    let wanted = settings.conduit.as_deref().or(config.conduit.as_deref());
    let driver = wanted.map(conduits::named).transpose()?;
    let no_sharing =
        |error| Error::resource(format!("cannot set up shared memory on this host: {error}"));
    let invitation = Invitation::new().map_err(no_sharing)?;

    settings.tuning.as_deref().map(crate::policy::tuning::apply).transpose()?;
    let rank = job.rank();
    let limit = settings.pshm_size.unwrap_or(u32::MAX).max(1);
    let identity = host_identity(job.host_name());
    let ignored = gasnet_variables::ignored(interface != Interface::Rust);
    let terms = terms(interface, wanted, &settings);
    let mine = Introduction {
        address: invitation.address(),
        host_identity: &identity,
        host_name: job.host_name(),
        ignored: ignored.iter().map(String::as_str).collect(),
        terms: terms.iter().map(String::as_str).collect(),
    };
    let encoded = mine.exchange(job)?;
    let all = Introduction::read_all(&encoded)?;
    if rank == 0 {
        let ignored = BTreeSet::from_iter(all.iter().flat_map(|other| &other.ignored));
        ignored.iter().for_each(|name| job.warn(&gasnet_variables::warning(name)));
    }

    let identities: Vec<&str> = all.iter().map(|other| other.host_identity).collect();
    let mut topology = Topology::new(rank, &identities, limit);
    let hosts = topology.hosts.iter().max().map_or(1, |last| last + 1);
    gasline_boot::launch::gasnet::check_placement(job, hosts)?;
    topology.name_hosts(all.iter().map(|other| other.host_name));
    let addresses = topology.neighbours.iter().map(|rank| all[*rank as usize].address);
    let place = topology.neighbour(rank).expect("a rank is its own neighbour");
    let pshm = invitation.meet(addresses.collect(), place).map_err(no_sharing)?;
    let cpus = job.cpus();
    let node = NumaNode::holding(&thread_cpus(), &cpus);
    node.iter().for_each(|node| pshm.keep_on_node(node.number));
    // Ranks that outnumber the processors wait far longer for each other, and may lack the memory.
    if pshm.size() > 1 && topology.host_ranks.len() <= cpus.len() {
        pshm.allocate_inboxes();
    }

    let network = conduits::open(driver, job, &settings, &topology, interface == Interface::C)?;
    let mode = settings.progress.unwrap_or(config.progress);
    let is_rationed = cpu_quota().is_some_and(|quota| quota < topology.host_ranks.len() as f64);
    // With no processor to spare, the progress thread takes its time from its own rank. Nor does
    // it leave the processors that the user has chosen for the rank.
    let may_roam = cpus.len() > topology.host_ranks.len() && !is_bound_by_wrapper();
    let thread_cpus =
        if may_roam { node.map_or(cpus.clone(), |node| node.cpus) } else { allowed_cpus() };
    let arrangement = Arrangement { mode, cpus, thread_cpus, core: settings.progress_core };
    let platform = Process::set(job, settings.stats)?;
    Ok(Parts { topology, pshm, network, platform, arrangement, is_rationed, settings })
}
