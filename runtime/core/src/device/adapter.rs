//! Transfers that an adapter makes straight to and from device memory.
//!
//! A host can accept the registration and still lose the data, as when a bridge or the IOMMU is in the
//! way, or fail the transfer and with it the connection. So the path is first proved on a conduit of its
//! own, with memory of its own.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gasline_conduit::transfer::Span as Bytes;
use gasline_conduit::{
    Channel, Conduit, Domain, LocalKey, Posted, RegionKey, Remote, Setup, Sink, Ticket,
};

use super::Devices;
use crate::diagnostics::record;
use crate::event::WhenFull;
use crate::gpu::Device;
use crate::layout::{Direction, Pair, Piece, Run};
use crate::memory::{DeviceMemory, Location, Region};
use crate::sync::lock;
use crate::transport::Transport;
use crate::transport::net::{Means, Target, Tracking};
use crate::{Error, Rank, Result, conduits};

/// Smaller pieces of a strided or vector transfer are faster packed, by one copy of the driver's.
const LEAST_PIECE: usize = 4 << 10;

const PROOF_BYTES: usize = 20_000;
const PROOF_TIME: Duration = Duration::from_secs(10);

/// For each device that has had a segment, whether the path works.
#[derive(Default)]
pub(super) struct Proofs(Mutex<Vec<(Device, bool)>>);

impl Devices {
    /// Registers a new segment with the adapters, if they can reach it. Returns each channel's key.
    pub fn register(&self, memory: &DeviceMemory, range: Piece) -> Box<[RegionKey]> {
        let net = &self.transport.net;
        let Some(gpu) = memory.mapped_by().filter(|_| net.has_rdma) else { return Box::default() };
        let note = |error: &Error| {
            _ = record(|| tracing::info!(%error, "device memory is staged through the host"));
        };
        let mut proofs = lock(&self.proofs.0);
        let known = proofs.iter().find(|(device, _)| *device == gpu.device).map(|it| it.1);
        let works = known.unwrap_or_else(|| {
            let refusal = net.why_no_devices().map_or(Ok(()), |cause| Err(Error::resource(cause)));
            let works = refusal.and_then(|()| device_path(gpu.device, net.name)).inspect_err(note);
            proofs.push_mut((gpu.device, works.is_ok())).1
        });
        // SAFETY: the memory holds its registrations, and ends them before it is freed.
        let register =
            |domain: &dyn Domain| unsafe { memory.register(domain, range.len) }.map(|it| it.0);
        let registered = works.then(|| net.register_device(range, register).map_err(resource));
        let Some((registrations, keys)) = registered.and_then(|it| it.inspect_err(note).ok())
        else {
            return Box::default();
        };
        *lock(&memory.registrations) = registrations;
        keys
    }

    /// The way by which the adapter makes a transfer with these device `segments` at its ends, if it does.
    pub(super) fn adapter_target(
        &self,
        at: Location,
        segments: [&Option<Arc<Region>>; 2],
        pairs: &[Pair],
    ) -> Option<Target> {
        let Transport { net, topology, regions, .. } = self.transport;
        let is_plain = |pair: &Pair| {
            pair.local.count == 1 && (pairs.len() == 1 || pair.local.element >= LEAST_PIECE)
        };
        let region = regions.lookup(at.rank, at.endpoint.into())?.region;
        let is_fit = net.has_rdma
            && topology.neighbour(at.rank).is_none()
            && self.transport.means_by_rdma(region) == Means::Rdma
            && segments.into_iter().flatten().all(|segment| !segment.keys.is_empty())
            && pairs.iter().all(is_plain);
        let channel = net.channel_or_home(None);
        is_fit.then_some(Target { channel, ..Target::new(at.rank, region, 0, Means::Device) })
    }

    /// `base` is the first address of the target's segment.
    ///
    /// # Safety
    /// As for a put or a get, for each pair.
    pub(super) unsafe fn start_on_adapter(
        &self,
        direction: Direction,
        target: Target,
        base: usize,
        pairs: Vec<Pair>,
        tracking: Tracking<'_>,
        when_full: WhenFull<'_>,
    ) -> Result<()> {
        let net = &self.transport.net;
        let runs = pairs.into_iter().map(|Pair { local, remote }| {
            Run::contiguous(local.address as *mut u8, remote.address - base, local.element)
        });
        self.adapter_transfers.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe {
            match (direction, tracking) {
                (Direction::Get, Tracking { done: Some(done), .. }) => {
                    net.get(&target, runs, done, when_full)
                }
                (_, tracking) => net.put(&target, runs, None, tracking, when_full).map(drop),
            }
        }
    }
}

fn resource(error: gasline_conduit::Error) -> Error {
    Error::resource(error.to_string())
}

/// Proves that a conduit's adapter can move a device's memory, by checked transfers within this process.
/// Returns the means by which it is registered; or else why transfers are staged.
pub fn device_path(device: Device, conduit: &str) -> Result<&'static str> {
    if gasline_boot::Settings::from_env()?.device_rdma == Some(false) {
        return Err(Error::resource("GASLINE_DEVICE_RDMA=0"));
    }
    let random = RandomState::new();
    let setup = Setup {
        rank: 0,
        hosts: &[0],
        channel: Channel::ONLY,
        secret: bytemuck::cast([0, 1].map(|half| random.hash_one(half))),
        small_buffers: true,
        allgather: &mut |mine| Ok(vec![mine.to_vec()]),
    };
    let mut conduit = (conduits::named(conduit)?.open)(setup).map_err(resource)?;
    let proved = prove(&mut *conduit, device);
    conduit.close();
    proved
}

fn prove(conduit: &mut dyn Conduit, device: Device) -> Result<&'static str> {
    let rdma = conduit.rdma().filter(|rdma| rdma.serves_gets());
    let domain = rdma.ok_or_else(|| Error::resource("the conduit has no RDMA"))?.domain();
    if let Some(cause) = domain.why_no_devices() {
        return Err(Error::resource(cause));
    }
    // To free it would wait for the program's kernels, and a failed transfer may yet write to it.
    let (memory, base) = DeviceMemory::allocate(device, 2 * PROOF_BYTES)?;
    let memory = std::mem::ManuallyDrop::new(memory);
    // SAFETY: the memory is never freed.
    let (registered, means) =
        unsafe { memory.register(&*domain, 2 * PROOF_BYTES) }.map_err(resource)?;
    let sent = Vec::from_iter((0..PROOF_BYTES).map(|at| (at % 251) as u8 + 1)).leak();
    let found = vec![0u8; PROOF_BYTES].leak();
    let mut transfer = |is_put, local, key, offset| {
        let remote = Remote { rank: 0, key: registered.remote, offset };
        // SAFETY: each range is one of the buffers above, none of which is freed.
        unsafe {
            complete(
                conduit,
                Bytes { is_put, remote, local, len: PROOF_BYTES, has_device: true },
                key,
            )
        }
    };
    // Into the first half, from there to the second, and out again both by the adapter and by the driver.
    transfer(true, sent.as_mut_ptr(), None, 0)?;
    transfer(true, base as *mut u8, Some(registered.local), PROOF_BYTES)?;
    transfer(false, found.as_mut_ptr(), None, PROOF_BYTES)?;
    let is_read_right = found == sent;
    found.fill(0);
    let lease = device.primary()?.lease()?;
    let current = lease.gpu.context.enter()?;
    // SAFETY: as above.
    unsafe {
        current.copy(found.as_mut_ptr().addr(), base + PROOF_BYTES, PROOF_BYTES, lease.stream())
    }?;
    current.synchronize(lease.stream())?;
    match is_read_right && found == sent {
        true => Ok(means),
        false => Err(Error::resource(format!(
            "the adapter registered it by {means}, but moved the wrong data; look at the IOMMU, and at \
             ACS on the bridges between them"
        ))),
    }
}

/// # Safety
/// The local bytes are never freed.
unsafe fn complete(conduit: &mut dyn Conduit, bytes: Bytes, key: Option<LocalKey>) -> Result<()> {
    struct IsDone(bool);

    impl Sink for IsDone {
        fn message(&mut self, _: Rank, _: &[u8]) {}

        fn completed(&mut self, _: Ticket) {
            self.0 = true;
        }
    }

    let started = Instant::now();
    let mut is_done = IsDone(false);
    let mut posted = Posted::Retry;
    while !is_done.0 {
        if let (Posted::Retry, Some(rdma)) = (posted, conduit.rdma()) {
            // SAFETY: the caller's promise.
            posted = unsafe { rdma.try_device(bytes, key, 0) }.map_err(resource)?;
        }
        conduit.flush().and_then(|()| conduit.poll(&mut is_done)).map_err(resource)?;
        if started.elapsed() > PROOF_TIME {
            return Err(Error::resource("the adapter did not complete a transfer of it"));
        }
        std::thread::yield_now();
    }
    Ok(())
}
