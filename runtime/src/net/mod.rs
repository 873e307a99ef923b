//! Everything that is not a direct copy or a ring of a neighbour's.
//!
//! Each peer has one ordered stream of [`wire`] operations, packed into messages of the conduit.
//! Put, get and atomics are emulated on it wherever the conduit has no RDMA. A neighbour's memory
//! that is not mapped here is reached the same way, with its inbox in place of the conduit.
//!
//! All state is under one lock, beneath which no client code runs: one-sided operations are served
//! as they arrive, and active messages are queued. So a stream never waits on a handler, and
//! credits bound the requests that it can have queued.

mod arrivals;
mod issue;
mod link;
mod outbox;
mod rdma;
mod run;
mod serve;
mod streams;
mod wire;

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU8};

use gasline_boot::{Job, Settings};
use gasline_conduit::{AtomicOp, AtomicType, Conduit, RegionKey};
use gasline_pshm::Class;

use self::arrivals::Arrivals;
pub(crate) use self::link::FRAME;
use self::link::Link;
pub(crate) use self::run::{MAX_PACKED_ELEMENT, Run};
pub(crate) use self::streams::Notice;
use crate::sync::{lock, lock_briefly, try_lock};
use crate::topology::Topology;
use crate::{Error, Rank, Result};

/// Names memory on the wire: an endpoint's number, or above those a window's.
pub(crate) type Region = u32;

/// A region of another rank.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Target {
    pub rank: Rank,
    pub region: Region,
    /// Present if RDMA is to be used.
    pub key: Option<RegionKey>,
    /// Whether small pieces travel packed in messages even so.
    pub packed: bool,
}

/// The bit of [`Net::chores`] for unsent operations. Bits 0 to 2 are arrivals of each class.
const UNSENT: u8 = 1 << 3;

pub(crate) struct Net {
    /// Whether any rank is beyond this neighbourhood.
    pub is_open: bool,
    /// Set while the network is idle and polling it would slow the neighbours.
    pub is_quiet: AtomicBool,
    /// Written under the lock, and read without it.
    chores: AtomicU8,
    link: Mutex<Link>,
    /// For each class, the batch whose handlers are running.
    handling: [Mutex<Arrivals>; 3],
    /// A bit for each type and operation that every rank's adapter does.
    native_atomics: u128,
    /// The most that the conduit could register when it opened.
    pub largest_region: Option<usize>,
}

fn atomic_bit(ty: AtomicType, op: AtomicOp) -> u128 {
    1 << (ty as usize * AtomicOp::ALL.len() + op as usize)
}

impl Net {
    pub fn new(
        mut conduit: Box<dyn Conduit>,
        job: &Job,
        settings: &Settings,
        topology: &Topology,
    ) -> Result<Self> {
        let is_open = topology.neighbourhood_count > 1;
        let mut native_atomics = 0;
        // Neighbours want the processor's atomics, and one word must never get both kinds.
        if topology.neighbourhood_count == job.size()
            && let Some(rdma) = conduit.rdma()
        {
            let all = AtomicType::ALL.into_iter().flat_map(|ty| AtomicOp::ALL.map(|op| (ty, op)));
            let mine = all.filter(|(ty, op)| rdma.has_atomic(*ty, *op));
            let mine = mine.fold(0, |set, (ty, op)| set | atomic_bit(ty, op));
            let sets = job.allgather(&mine.to_le_bytes())?;
            let set = |bytes: &Vec<u8>| bytes[..].try_into().map_or(0, u128::from_le_bytes);
            native_atomics = sets.iter().map(set).fold(mine, |both, set| both & set);
        }
        Ok(Self {
            is_open,
            largest_region: conduit.rdma().and_then(|rdma| rdma.room_to_register()),
            is_quiet: AtomicBool::new(false),
            chores: AtomicU8::new(0),
            link: Mutex::new(Link::new(conduit, topology, settings.small_buffers)),
            handling: Default::default(),
            native_atomics,
        })
    }

    pub fn has_native_atomic(&self, ty: AtomicType, op: AtomicOp) -> bool {
        self.native_atomics & atomic_bit(ty, op) != 0
    }

    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        self.chores.load(Relaxed) != 0
    }

    pub fn has_arrivals(&self, class: Class) -> bool {
        self.chores.load(Acquire) & 1 << class as u8 != 0
    }

    pub fn has_unsent(&self) -> bool {
        self.chores.load(Relaxed) & UNSENT != 0
    }

    /// Exact, since arrivals are acknowledged under the lock, before `has_arrivals` shows them.
    pub fn has_unhandled(&self, class: Class) -> bool {
        let is_queued = !lock(&self.link).streams.arrivals[class as usize].is_empty();
        is_queued || self.is_handling(class)
    }

    pub fn is_handling(&self, class: Class) -> bool {
        try_lock(&self.handling[class as usize]).is_none()
    }

    pub fn registers_memory(&self) -> bool {
        lock(&self.link).conduit.rdma().is_some()
    }

    /// Registers memory with the conduit, if that has RDMA.
    ///
    /// # Safety
    /// The range stays mapped and writable until it is deregistered.
    pub unsafe fn register(&self, base: *mut u8, len: usize) -> Result<Option<RegionKey>> {
        let mut link = lock(&self.link);
        let Some(rdma) = link.conduit.rdma().filter(|_| len > 0) else { return Ok(None) };
        // SAFETY: the caller's promise.
        let key = unsafe { rdma.register(base, len) };
        key.map(Some).map_err(|error| Error::Resource(error.to_string()))
    }

    pub fn deregister(&self, key: Option<RegionKey>) {
        if let (Some(key), Some(rdma)) = (key, lock(&self.link).conduit.rdma()) {
            rdma.deregister(key);
        }
    }

    /// Lets peers read and write a segment by messages.
    pub fn open_region(&self, region: Region, base: usize, len: usize) {
        lock(&self.link).streams.regions.open(region, base, len);
    }

    /// Lets peers read a buffer by messages.
    pub fn open_window(&self, base: usize, len: usize) -> Region {
        lock(&self.link).streams.regions.open_window(base, len)
    }

    pub fn close_region(&self, region: Region) {
        lock(&self.link).close_region(region);
    }

    /// The counts for `--stats`: the runtime's, then the conduit's own.
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        lock_briefly(&self.link).map(|link| link.counters()).unwrap_or_default()
    }

    /// One line for each thing that a peer owes this rank.
    pub fn waiting_for(&self) -> Vec<String> {
        lock_briefly(&self.link).map(|link| link.waiting_for()).unwrap_or_default()
    }

    /// Releases the conduit. Nothing can be sent after this.
    pub fn close(&self) {
        lock(&self.link).close();
    }

    /// The same, unless a thread is in the network.
    pub fn try_close(&self) {
        if let Some(mut link) = try_lock(&self.link) {
            link.close();
        }
    }
}
