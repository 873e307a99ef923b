//! Making progress: [`poll`]ing every layer below, [`wait`]ing, and the [`thread`] that does both
//! when the client does neither. It carries out what the [`policy`](crate::policy) decides.

mod idleness;
mod meter;
mod poll;
mod report;
mod thread;
mod wait;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use gasline_boot::Progress;
use gasline_pshm::CachePadded;
use gasline_pshm::Neighbourhood;
use nix::unistd::Pid;

pub(crate) use self::idleness::{Conduct, Idleness};
use self::meter::Meter;
pub(crate) use self::meter::Subject;
pub use self::thread::ask_for_short_slices;
use self::wait::Parking;
use crate::am::ActiveMessages;
use crate::collective::Collectives;
use crate::control::Control;
use crate::device::Devices;
use crate::platform::Platform;
use crate::policy::{Alarm, Host, PollCost, WaitMode};
use crate::transport::net::Net;
use crate::transport::{Doorbell, Transport};

/// How a rank is to make progress, and where.
pub(crate) struct Arrangement {
    pub mode: Progress,
    /// The processors that the job has on this host.
    pub cpus: Vec<usize>,
    /// Those on which the progress thread may run.
    pub thread_cpus: Vec<usize>,
    /// The one to which the progress thread is pinned.
    pub core: Option<usize>,
}

#[doc(hidden)]
pub struct ProgressEngine {
    transport: &'static Transport,
    control: &'static Control,
    am: &'static ActiveMessages,
    collectives: &'static Collectives,
    devices: &'static Devices,
    // Parts of the transport that every poll uses.
    pshm: &'static Neighbourhood,
    net: &'static Net,
    doorbell: &'static Doorbell,
    platform: &'static dyn Platform,
    pub(crate) arrangement: Arrangement,
    host: Host,
    poll_cost: PollCost,
    /// The most spin hints before the first poll of a wait. On a crowded host they would delay a yield.
    most_first_hints: u32,
    /// How long a waiter with a processor to itself spins before it sleeps.
    spin_time: AtomicU64,
    /// None where a rank that computes owes no prompt answers, or could not give them.
    alarm: Option<CachePadded<Alarm>>,
    stop: AtomicBool,
    /// The thread that is running the process's last destructors, with the network closed.
    last_thread: OnceLock<Pid>,
    pub meter: Meter,
    parking: Parking,
    /// With no thread: when polls stop waiting for the replies in the backlog to leave, or 0.
    linger_until: AtomicU64,
    /// Adds the lines of the layer above to a hang report.
    pub reporter: OnceLock<Box<dyn Fn() -> Vec<String> + Send + Sync>>,
}

impl ProgressEngine {
    pub(crate) fn new(
        control: &'static Control,
        am: &'static ActiveMessages,
        collectives: &'static Collectives,
        devices: &'static Devices,
        arrangement: Arrangement,
        is_rationed: bool,
    ) -> Self {
        let transport = control.transport;
        let pshm = transport.shm.pshm;
        let net = &transport.net;
        let host = Host {
            ranks: transport.topology.host_ranks.len(),
            processors: arrangement.cpus.len(),
            is_rationed,
        };
        let owes_answers = net.is_open || arrangement.mode == Progress::Handlers;
        Self {
            transport,
            control,
            am,
            collectives,
            devices,
            pshm,
            net,
            doorbell: transport.doorbell,
            platform: transport.platform,
            host,
            poll_cost: PollCost::new(net.is_poll_cheap, pshm.size() > 1),
            most_first_hints: if host.is_crowded() { 1 } else { wait::hints_in_first_pause() },
            spin_time: WaitMode::default().spin_time().into(),
            alarm: (owes_answers && !host.is_crowded()).then(CachePadded::default),
            arrangement,
            stop: AtomicBool::new(false),
            last_thread: OnceLock::new(),
            meter: Meter::default(),
            parking: Parking::default(),
            linger_until: AtomicU64::new(0),
            reporter: OnceLock::new(),
        }
    }

    /// Whether this rank has left the job.
    pub fn has_stopped(&self) -> bool {
        self.stop.load(SeqCst)
    }
}
