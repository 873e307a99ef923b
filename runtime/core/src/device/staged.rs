//! Transfers that pass through host memory, a chunk at a time.
//!
//! Whichever rank has a chunk's source packs it into a buffer, and the other reads that by a
//! rendezvous and unpacks it. Contiguous host memory needs no buffer, and a small chunk travels in
//! the message. Several chunks are under way at once, so the steps overlap.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use bytemuck::{Pod, Zeroable};
use gasline_conduit::{Atomic, AtomicOp, AtomicType};
use gasline_pshm::{Spaced, copy, copy_strided};
use serde::{Deserialize, Serialize};

use super::Devices;
use super::batches::Route;
use super::chunks::Chunk;
use super::pool::{Buffer, Pool, Way};
use crate::Rank;
use crate::control::{Head, ReadyToSend, Topic};
use crate::event::{Event, Pending};
use crate::gpu::{Action, Errand, Gpu, Service};
use crate::layout::{Direction, Span, packed};
use crate::memory::{Endpoint, Location, apply_atomic};
use crate::sync::lock;
use crate::transport::Place;

/// A chunk up to this size travels in its message.
const MAX_INLINE: usize = 16 << 10;

/// The largest chunk. Every rank's buffers have this size.
const BUFFER_SIZE: usize = 1 << 20;

/// Begins a [`Request`], whose response is to name this ticket.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct DeviceCall(u32);

impl Head for DeviceCall {
    const TOPIC: Topic = Topic::Device;
}

/// A chunk's contents are its bytes if it is small, and otherwise a [`ReadyToSend`].
#[derive(Serialize, Deserialize)]
enum Request {
    /// Store the contents that follow in these spans.
    Put(Endpoint, Vec<Span>),
    /// Respond with the contents of these spans.
    Get(Endpoint, Vec<Span>),
    Signal {
        endpoint: Endpoint,
        flag: usize,
        op: u8,
        operand: u64,
    },
    /// Unmap and forget the caller's segment.
    Forget(Endpoint),
    /// From now on the caller's kernels may add to flags here.
    ShareFlags,
}

#[derive(Default)]
pub(super) struct Staging {
    small_buffers: bool,
    pool: OnceLock<Pool>,
    /// Held from the read of a flag in device memory to its write.
    is_signalling: AtomicBool,
    /// Whether a neighbour's kernels may add to a flag between those two, so that a kernel must do both.
    shares_flags: AtomicBool,
}

impl Staging {
    pub fn new(small_buffers: bool) -> Self {
        Self { small_buffers, ..Self::default() }
    }

    /// The size of a chunk, and how many may be under way.
    pub fn limits(&self) -> (usize, usize) {
        if self.small_buffers { (2 * MAX_INLINE, 3) } else { (BUFFER_SIZE, 8) }
    }
}

/// What a kernel does for a signal, if it can.
pub(super) fn action_of(op: AtomicOp) -> Option<Action> {
    match op {
        AtomicOp::Set => Some(Action::Set),
        AtomicOp::Add => Some(Action::Add),
        _ => None,
    }
}

/// One rank's side of a chunk. Its spans stay valid until the chunk is complete: the caller of
/// the transfer vouches for one side, and the other is checked against a segment.
struct Side {
    /// None for host memory.
    gpu: Option<Arc<Gpu>>,
    spans: Vec<Span>,
}

impl Side {
    fn len(&self) -> usize {
        self.spans.iter().map(Span::len).sum()
    }

    /// The address, if the network can use it as it is.
    fn in_place(&self) -> Option<usize> {
        match (&self.gpu, &self.spans[..]) {
            (None, [Span { address, count: 1, .. }]) => Some(*address),
            _ => None,
        }
    }
}

impl Devices {
    /// `held` is kept until the chunk is complete, and `local` until a put's source has been read.
    pub(super) fn start_chunk(
        &'static self,
        Route { direction, at: Location { rank, endpoint }, gpu }: Route,
        Chunk { local: spans, remote }: Chunk,
        local: Option<Arc<Pending>>,
        held: impl Send + 'static,
    ) {
        self.staged_chunks.fetch_add(1, Relaxed);
        let side = Side { gpu, spans };
        self.spawn(async move {
            if direction == Direction::Put {
                let put =
                    |contents: &[u8]| self.call(rank, &Request::Put(endpoint, remote), contents);
                self.send_chunk(rank, side, local, put).await.await;
            } else {
                let contents = self.call(rank, &Request::Get(endpoint, remote), &[]).await;
                self.receive_chunk(rank, side, contents).await;
            }
            drop(held);
        });
    }

    /// Sends a request at once. The future gives the response.
    fn call(
        &'static self,
        rank: Rank,
        request: &Request,
        contents: &[u8],
    ) -> impl Future<Output = Vec<u8>> + use<> {
        let mut payload = postcard::to_stdvec(request).expect("a request is plain data");
        payload.extend_from_slice(contents);
        let (done, response) = self.control.call(rank, DeviceCall, &payload);
        self.until_some(move || done.is_done().then(|| std::mem::take(&mut *lock(&response))))
    }

    pub(super) fn pool(&self) -> &Pool {
        let count = if self.staging.small_buffers { 1 } else { 16 };
        self.staging.pool.get_or_init(|| {
            Pool::new(self.transport, BUFFER_SIZE, count).unwrap_or_else(|error| {
                let reason =
                    format!("cannot map buffers for device memory: {error}; raise `ulimit -v`");
                self.transport.platform.fatal(&reason)
            })
        })
    }

    async fn take_buffer(&'static self, way: Way, side: &Side) -> Buffer {
        let device = side.gpu.as_ref().map(|gpu| gpu.device);
        self.until_some(|| self.pool().try_take(way, device)).await
    }

    /// # Safety
    /// The errands' memory may be used until this ends.
    async unsafe fn run_errands(&self, service: &Service, errands: &[Errand]) {
        // SAFETY: the caller's promise; and the pool was page-locked before the service began.
        let end = self.until_some(|| unsafe { service.post(errands) }).await;
        self.until(|| service.served() >= end).await;
    }

    /// Packs a side into a buffer that goes out, or unpacks one that has come in.
    async fn repack(&self, side: &Side, buffer: &Buffer, way: Way) {
        let pairs = packed(&side.spans, buffer.address).map(|(span, place)| match way {
            Way::Out => (place, span),
            Way::In => (span, place),
        });
        let Some(gpu) = &side.gpu else {
            return pairs.for_each(|(to, from)| {
                let spaced = |span: Span| Spaced { start: span.address as _, stride: span.stride };
                // SAFETY: a side is valid, and no larger than a buffer.
                unsafe { copy_strided(spaced(to), spaced(from), to.element, to.count) }
            });
        };
        match gpu.service_or_driver() {
            Ok(_leave) => self.copy_by_driver(gpu, pairs).await,
            Err(service) => {
                let errands = Vec::from_iter(pairs.map(|(to, from)| Errand::copy(to, from)));
                // SAFETY: as above.
                unsafe { self.run_errands(service, &errands) }.await;
            }
        }
    }

    /// For the pairs of a side and a buffer.
    async fn copy_by_driver(&self, gpu: &Arc<Gpu>, pairs: impl Iterator<Item = (Span, Span)>) {
        // SAFETY: a side is valid, and both are kept until the stream is idle.
        let lease = gpu.lease().and_then(|lease| unsafe { lease.copy(pairs) }.map(|()| lease));
        let lease = match lease {
            Err(error) if error.is_shutdown() => std::future::pending().await,
            lease => lease.unwrap_or_else(|error| self.fail(error)),
        };
        self.until(|| lease.is_idle().unwrap_or_else(|error| self.fail(error))).await;
    }

    /// Gives `send` a side's contents for `rank`, and waits until its memory has been read.
    /// `source_read` is dropped when the side may be used again.
    async fn send_chunk<T>(
        &'static self,
        rank: Rank,
        side: Side,
        mut source_read: Option<Arc<Pending>>,
        send: impl FnOnce(&[u8]) -> T,
    ) -> T {
        let len = side.len();
        let mut buffer = None;
        let address = match side.in_place() {
            Some(address) => address,
            None => {
                let buffer = buffer.insert(self.take_buffer(Way::Out, &side).await);
                self.repack(&side, buffer, Way::Out).await;
                source_read.take();
                buffer.address
            }
        };
        if len <= MAX_INLINE {
            let mut bytes = vec![0; len];
            // SAFETY: both have `len` bytes.
            unsafe { copy(bytes.as_mut_ptr(), address as *const u8, len) };
            return send(&bytes);
        }
        let (offer, ready) = self.control.offer(rank, address, len);
        let sent = send(bytemuck::bytes_of(&ready));
        self.until(|| offer.read.is_done()).await;
        sent
    }

    /// Stores in a side the contents that `rank` has sent.
    async fn receive_chunk(&'static self, rank: Rank, side: Side, contents: Vec<u8>) {
        let control = self.control;
        let len = side.len();
        let buffer = match side.in_place() {
            Some(_) => None,
            None => Some(self.take_buffer(Way::In, &side).await),
        };
        let address = buffer.as_ref().map_or(side.spans[0].address, |buffer| buffer.address);
        if len <= MAX_INLINE && contents.len() == len {
            // SAFETY: both have `len` bytes.
            unsafe { copy(address as *mut u8, contents.as_ptr(), len) };
        } else {
            let ready = bytemuck::try_pod_read_unaligned::<ReadyToSend>(&contents).ok();
            let ready =
                ready.filter(|it| it.len == len as u64).unwrap_or_else(|| control.malformed(rank));
            let mut fetched = Event::new();
            // SAFETY: both ends have `len` bytes, and the destination is kept until they are there.
            unsafe {
                match control.locate(rank, &ready) {
                    Place::Mapped(from) => copy(address as *mut u8, from, len),
                    Place::Far(target) => fetched = control.fetch(target, address as *mut u8, len),
                }
            }
            self.until(|| fetched.is_done()).await;
            control.finish(rank, &ready);
        }
        if let Some(buffer) = buffer {
            self.repack(&side, &buffer, Way::In).await;
        }
    }

    /// Has the owner of a flag in device memory change it, so that its changes come one at a time.
    pub(super) fn signal_device(
        &'static self,
        at: Location,
        flag: usize,
        atomic: Atomic,
        done: &mut Event,
    ) {
        let endpoint = at.endpoint;
        let op = atomic.op as u8;
        let operand = atomic.operand;
        self.ask(at.rank, &Request::Signal { endpoint, flag, op, operand }, done);
    }

    async fn change_flag(&'static self, flag: Side, op: AtomicOp, operand: u64) {
        let Staging { is_signalling, shares_flags, .. } = &self.staging;
        let gpu = flag.gpu.as_ref().expect("only a flag in device memory is changed by its owner");
        let word = flag.spans[0];
        self.until(|| !is_signalling.swap(true, Acquire)).await;
        if shares_flags.load(Relaxed) {
            self.start_service_aside(gpu).await;
        }
        match gpu.service_or_driver() {
            Ok(_leave) => {
                let buffer = self.take_buffer(Way::In, &flag).await;
                let copy = Span::contiguous(buffer.address, word.element);
                if op != AtomicOp::Set {
                    self.copy_by_driver(gpu, std::iter::once((copy, word))).await;
                }
                let atomic = Atomic { ty: AtomicType::U64, op, operand, comparand: 0 };
                // SAFETY: a buffer is aligned, and this task's alone.
                unsafe { apply_atomic(buffer.address as *mut u8, atomic) };
                self.copy_by_driver(gpu, std::iter::once((word, copy))).await;
                is_signalling.store(false, Release);
            }
            Err(service) => {
                is_signalling.store(false, Release);
                let Some(action) = action_of(op) else {
                    self.transport.platform.fatal(&format!(
                        "a signal did {op:?} to a flag in device memory; where streams or kernels \
                         communicate, a signal must set or add"
                    ))
                };
                let errands = [Errand::signal(word.address, action, operand)];
                // SAFETY: the flag is checked.
                unsafe { self.run_errands(service, &errands) }.await;
            }
        }
    }

    /// Holds `done` until `rank` is ready for this rank's kernels to add to its flags.
    pub(super) fn ask_to_share_flags(&'static self, rank: Rank, done: &mut Event) {
        self.ask(rank, &Request::ShareFlags, done);
    }

    fn ask(&'static self, rank: Rank, request: &Request, done: &mut Event) {
        let pending = done.hold();
        let response = self.call(rank, request, &[]);
        self.spawn(async move { drop((response.await, pending)) });
    }

    /// Holds `done` until `rank` has unmapped and forgotten the segment of an endpoint of this one.
    pub fn ask_to_forget(&'static self, rank: Rank, endpoint: Endpoint, done: &mut Event) {
        self.ask(rank, &Request::Forget(endpoint), done);
    }

    /// Serves a call from `rank`.
    pub fn receive(&'static self, rank: Rank, (DeviceCall(ticket), payload): (DeviceCall, &[u8])) {
        let control = self.control;
        let respond = move |contents: &[u8]| control.respond(rank, ticket, contents);
        let Ok((request, contents)) = postcard::take_from_bytes(payload) else {
            control.malformed(rank)
        };
        match request {
            Request::Put(endpoint, spans) => {
                let stored = self.receive_chunk(
                    rank,
                    self.own_side(rank, endpoint, spans),
                    contents.to_vec(),
                );
                self.spawn(async move {
                    stored.await;
                    respond(&[]);
                });
            }
            Request::Get(endpoint, spans) => {
                self.spawn(self.send_chunk(
                    rank,
                    self.own_side(rank, endpoint, spans),
                    None,
                    respond,
                ));
            }
            Request::Signal { endpoint, flag, op, operand } => {
                let flag = self.own_side(rank, endpoint, vec![Span::contiguous(flag, 8)]);
                let op = AtomicOp::ALL.get(usize::from(op)).filter(|_| flag.gpu.is_some());
                let Some(&op) = op else { control.malformed(rank) };
                self.spawn(async move {
                    self.change_flag(flag, op, operand).await;
                    respond(&[]);
                });
            }
            Request::Forget(endpoint) => {
                let at = Location { rank, endpoint };
                let regions = self.transport.regions;
                let gpu =
                    regions.bound_on_device(at).and_then(|it| it.device()?.mapped_by().cloned());
                let forget = move || {
                    regions.bind(at, None);
                    respond(&[]);
                };
                match gpu.as_ref().map(|gpu| gpu.service_or_driver()) {
                    Some(Err(service)) => {
                        lock(&service.jobs).push(Box::new(forget));
                        service.wake_helper();
                    }
                    _ => forget(),
                }
            }
            Request::ShareFlags => self.spawn(async move {
                let Staging { is_signalling, shares_flags, .. } = &self.staging;
                self.until(|| !is_signalling.swap(true, Acquire)).await;
                shares_flags.store(true, Relaxed);
                is_signalling.store(false, Release);
                respond(&[]);
            }),
        }
        self.transport.doorbell.wake_for_retry();
    }

    /// Checks the spans that `rank` has named in a segment of this rank.
    fn own_side(&self, rank: Rank, endpoint: Endpoint, spans: Vec<Span>) -> Side {
        let at = Location { rank: self.transport.rank, endpoint };
        let regions = self.transport.regions;
        if !regions
            .segment(at)
            .is_some_and(|view| spans.iter().all(|span| span.lies_in(view.range())))
        {
            self.transport.platform.fatal(&format!(
                "a transfer of device memory from rank {rank} names memory outside this rank's \
                 segments; was one destroyed in use?"
            ));
        }
        let add = |len: usize, span: &Span| len.checked_add(span.element.checked_mul(span.count)?);
        if !spans.iter().try_fold(0, add).is_some_and(|len| (1..=BUFFER_SIZE).contains(&len)) {
            self.control.malformed(rank);
        }
        Side { gpu: regions.bound_on_device(at).and_then(|region| region.gpu().cloned()), spans }
    }
}
