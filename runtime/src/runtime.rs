//! The one runtime of a process, and how it starts.

use std::sync::{Mutex, OnceLock};

use gasline_boot::{Job, Progress, Settings};
use gasline_pshm::{Address, Invitation, Neighbourhood, Sender};

use crate::am::{Backlog, Handlers};
use crate::collective::Engine;
use crate::device::Devices;
use crate::net::Net;
use crate::progress::Shared;
use crate::segment::Segments;
use crate::sync::lock;
use crate::team::Team;
use crate::topology::{Topology, host_identity};
use crate::{Error, Rank, Result, conduits, diagnostics};

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// A program's own defaults. The user's flags and variables override them.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    /// What the progress thread does.
    pub progress: Progress,
    /// The conduit to use, if not the best usable one.
    pub conduit: Option<String>,
    /// Start no progress thread: the program will call [`Runtime::run_progress_thread`].
    pub defer_progress_thread: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { progress: Progress::Handlers, conduit: None, defer_progress_thread: false }
    }
}

/// This process's part in the job.
pub struct Runtime {
    pub(crate) rank: Rank,
    pub(crate) topology: Topology,
    pub(crate) pshm: Neighbourhood,
    pub(crate) progress: Shared,
    pub(crate) handlers: Handlers,
    pub(crate) segments: Segments,
    pub(crate) devices: Devices,
    pub(crate) net: Net,
    pub(crate) collectives: Engine,
    pub(crate) backlog: Backlog,
    pub(crate) idle_senders: Mutex<Vec<Sender>>,
    pub(crate) world: Team,
    pub(crate) job: &'static Job,
    pub(crate) settings: Settings,
    pub(crate) conduit: &'static str,
    /// For each host, its name.
    host_names: Vec<String>,
    process: u32,
}

impl std::fmt::Debug for Runtime {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Runtime").field("rank", &self.rank).finish_non_exhaustive()
    }
}

/// What each rank tells the others at start-up.
struct Card<'a> {
    address: Address,
    /// The settings on which all ranks must agree.
    choices: &'a str,
    host_identity: &'a str,
    host_name: &'a str,
}

impl<'a> Card<'a> {
    fn encode(&self) -> String {
        format!("{}\n{}\n{}\n{}", self.address, self.choices, self.host_identity, self.host_name)
    }

    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let mut lines = str::from_utf8(bytes).ok()?.splitn(4, '\n');
        Some(Self {
            address: lines.next()?.parse().ok()?,
            choices: lines.next()?,
            host_identity: lines.next()?,
            host_name: lines.next()?,
        })
    }
}

impl Runtime {
    /// Collective: joins the job. A process does so once. In a job of several ranks, a failure
    /// after the launcher has been found ends the job with the error.
    pub fn init(config: &Config) -> Result<&'static Self> {
        static TRIED: Mutex<bool> = Mutex::new(false);
        if std::mem::replace(&mut *lock(&TRIED), true) {
            return Err(Error::Invalid("Gasline was started before in this process".into()));
        }
        let job: &Job = Box::leak(Box::new(Job::join()?));
        let runtime = Self::connect(job, config).inspect_err(|error| {
            // The others cannot start without this rank, and may all be failing in the same way.
            if job.size() > 1 {
                gasline_boot::flush_and_exit(job.exit(1, Some(&error.to_string()), &mut || {}));
            }
        })?;
        let runtime = RUNTIME.get_or_init(|| runtime);
        runtime.watch_for_exit();
        if runtime.progress.mode != Progress::Off && !config.defer_progress_thread {
            runtime.spawn_progress_thread()?;
        }
        tracing::debug!(
            conduit = runtime.conduit,
            neighbours = runtime.pshm.size(),
            progress = ?runtime.progress.mode,
            "started"
        );
        Ok(runtime)
    }

    fn connect(job: &'static Job, config: &Config) -> Result<Self> {
        let settings = Settings::from_env()?;
        diagnostics::start(job, &settings)?;
        let _scope = diagnostics::scope(|| tracing::trace_span!("start"));
        let wanted = settings.conduit.as_deref().or(config.conduit.as_deref());
        let driver = wanted.map(conduits::named).transpose()?;
        let no_sharing =
            |error| Error::Resource(format!("cannot set up shared memory on this host: {error}"));
        let invitation = Invitation::new().map_err(no_sharing)?;

        let (rank, limit) = (job.rank(), settings.pshm_size.unwrap_or(u32::MAX).max(1));
        let choices = format!(
            "conduit {}, pshm size {}",
            wanted.unwrap_or("unset"),
            settings.pshm_size.map_or("unset".into(), |size| size.to_string()),
        );
        let card = Card {
            address: invitation.address(),
            choices: &choices,
            host_identity: &host_identity(job.host_name()),
            host_name: job.host_name(),
        };
        let encoded = job.allgather(card.encode().as_bytes())?;
        let cards: Vec<Card> =
            encoded.iter().map(|bytes| Card::decode(bytes)).collect::<Option<_>>().ok_or_else(
                || Error::Invalid("the ranks run different versions of Gasline".into()),
            )?;
        if let Some(other) = cards.iter().position(|card| card.choices != cards[0].choices) {
            return Err(Error::Invalid(format!(
                "rank 0 has {}, but rank {other} has {}; give every rank the same settings",
                cards[0].choices, cards[other].choices
            )));
        }

        let identities: Vec<&str> = cards.iter().map(|card| card.host_identity).collect();
        let topology = Topology::new(rank, &identities, limit);
        let mut host_names = Vec::new();
        for (card, host) in cards.iter().zip(&topology.hosts) {
            if *host as usize == host_names.len() {
                host_names.push(card.host_name.to_owned());
            }
        }
        let addresses = topology.neighbours.iter().map(|rank| cards[*rank as usize].address);
        let place = topology.neighbour(rank).expect("a rank is its own neighbour");
        let pshm = invitation.meet(addresses.collect(), place).map_err(no_sharing)?;

        let (name, conduit) = conduits::open(driver, job, &settings, &topology)?;
        let mode = settings.progress.unwrap_or(config.progress);
        Ok(Self {
            rank,
            net: Net::new(conduit, job, &settings, &topology)?,
            progress: Shared::new(mode, topology.host_ranks.len(), job.cpus()),
            world: Team::world(rank, &topology),
            handlers: Handlers::new(),
            segments: Segments::default(),
            devices: Devices::default(),
            collectives: Engine::default(),
            backlog: Backlog::default(),
            idle_senders: Mutex::default(),
            conduit: name,
            process: std::process::id(),
            topology,
            pshm,
            job,
            settings,
            host_names,
        })
    }

    /// The runtime, once it has started.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        RUNTIME.get()
    }

    /// False in a child that a rank forked.
    pub(crate) fn is_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    /// This process's rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> Rank {
        self.topology.hosts.len() as Rank
    }

    /// The team of all ranks.
    #[inline]
    pub fn world(&self) -> &Team {
        &self.world
    }

    /// The name of the job's conduit.
    pub fn conduit(&self) -> &'static str {
        self.conduit
    }

    /// What the progress thread does.
    pub fn progress_mode(&self) -> Progress {
        self.progress.mode
    }

    /// The ranks that share memory with this one, itself included, in order.
    pub fn neighbours(&self) -> &[Rank] {
        &self.topology.neighbours
    }

    /// The ranks on this host, in order.
    pub fn host_ranks(&self) -> &[Rank] {
        &self.topology.host_ranks
    }

    /// For each rank, its neighbourhood. They are numbered from 0 in order of their first ranks.
    pub fn neighbourhoods(&self) -> &[u32] {
        &self.topology.neighbourhoods
    }

    /// For each rank, its host. They are numbered from 0 in order of their first ranks.
    pub fn hosts(&self) -> &[u32] {
        &self.topology.hosts
    }

    /// The name of the host of `rank`, if there is such a rank.
    pub fn host_name(&self, rank: Rank) -> Option<&str> {
        Some(&self.host_names[*self.topology.hosts.get(rank as usize)? as usize])
    }
}
