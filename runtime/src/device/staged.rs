//! Transfers that pass through host memory, a chunk at a time.
//!
//! Whichever rank has a chunk's source packs it into a buffer and offers it. The other fetches it
//! into a buffer of its own, and unpacks it. Contiguous host memory needs no buffer, and a small
//! chunk travels in the offer. Several chunks are under way at once, so the steps overlap.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use gasline_conduit::{Atomic, AtomicOp, AtomicType};
use gasline_pshm::{copy, copy_strided};

use super::chunks::{Chunk, cut};
use super::gpu::Gpu;
use super::letter::{Letter, Post, Verb};
use super::pool::{Buffer, Pool, Way};
use super::span::{Pair, Span, packed};
use super::transfer::Direction;
use crate::Rank;
use crate::atomic::apply_atomic;
use crate::event::{Event, Pending};
use crate::net::{Run, Target};
use crate::runtime::Runtime;
use crate::segment::{Endpoint, Location};

/// A chunk up to this size travels in its offer.
const MAX_INLINE: usize = 16 << 10;

/// The largest chunk. Every rank's buffers have this size.
const BUFFER_SIZE: usize = 1 << 20;

/// The transfers that a rank may have started and not finished.
const MAX_TRANSFERS: usize = 64;

#[derive(Default)]
pub(super) struct Staging {
    pool: OnceLock<Pool>,
    pub post: Post,
    /// Each transfer, and each chunk, that this rank has started holds a clone.
    transfers: Arc<()>,
    chunks: Arc<()>,
    /// Held from the read of a flag in device memory to its write.
    is_signalling: AtomicBool,
}

impl Staging {
    pub fn has_room(&self) -> bool {
        Arc::strong_count(&self.transfers) <= MAX_TRANSFERS
    }

    /// Counts one more transfer until the result is dropped.
    pub fn count_transfer(&self) -> Arc<()> {
        Arc::clone(&self.transfers)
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

impl Runtime {
    /// Starts a transfer. `gpu` is that of the local side, unless that is host memory.
    ///
    /// # Safety
    /// The local spans may be used until `done` is done, or a put's until `local` is.
    pub(super) unsafe fn stage(
        &'static self,
        (direction, at): (Direction, Location),
        gpu: Option<Arc<Gpu>>,
        pairs: Vec<Pair>,
        (done, local): (&mut Event, Option<&mut Event>),
    ) {
        let staging = &self.devices.staging;
        let (done, local) = (Arc::new(done.hold()), local.map(|local| Arc::new(local.hold())));
        let (size, window) =
            if self.settings.small_buffers { (2 * MAX_INLINE, 3) } else { (BUFFER_SIZE, 8) };
        let transfer = staging.count_transfer();
        self.devices.spawn(async move {
            for Chunk { local: spans, remote } in cut(pairs, size) {
                // Every transfer may have one chunk under way, so a large one holds up no other.
                let is_idle = || Arc::strong_count(&done) == 1;
                self.devices
                    .until(|| is_idle() || Arc::strong_count(&staging.chunks) <= window)
                    .await;
                self.devices.staged_chunks.fetch_add(1, Relaxed);
                let held = (Arc::clone(&staging.chunks), Arc::clone(&transfer), Arc::clone(&done));
                let (side, local) = (Side { gpu: gpu.clone(), spans }, local.clone());
                self.devices.spawn(async move {
                    if direction == Direction::Put {
                        let put = Letter::new(Verb::Put, at.endpoint, remote);
                        self.send_chunk(at.rank, side, (put, true), local).await;
                    } else {
                        let get = Letter::new(Verb::Get, at.endpoint, remote);
                        let offer = self.ask(at.rank, get).await;
                        self.receive_chunk(side, &offer, false).await;
                    }
                    drop(held);
                });
            }
        });
    }

    async fn take_buffer(&'static self, way: Way, side: &Side) -> Buffer {
        let count = if self.settings.small_buffers { 1 } else { 16 };
        let pool = self.devices.staging.pool.get_or_init(|| {
            Pool::new(BUFFER_SIZE, count).unwrap_or_else(|error| {
                self.fatal(&format!(
                    "cannot map buffers for device memory: {error}; raise `ulimit -v`"
                ))
            })
        });
        self.devices
            .until_some(|| pool.try_take(way, side.gpu.as_ref().map(|gpu| gpu.device)))
            .await
    }

    /// Packs a side into a buffer that goes out, or unpacks one that has come in.
    async fn repack(&'static self, side: &Side, buffer: &Buffer, way: Way) {
        let pairs = packed(&side.spans, buffer.address).map(|(span, place)| match way {
            Way::Out => (place, span),
            Way::In => (span, place),
        });
        let Some(gpu) = &side.gpu else {
            return pairs.for_each(|(to, from)| {
                let from = (from.address as *const u8, from.stride);
                // SAFETY: a side is valid, and no larger than a buffer.
                unsafe {
                    copy_strided((to.address as *mut u8, to.stride), from, to.element, to.count)
                }
            });
        };
        // SAFETY: as above; and both are kept until the stream is idle.
        let lease = gpu.lease().and_then(|lease| unsafe { lease.copy(pairs) }.map(|()| lease));
        let lease = match lease {
            Err(error) if error.is_shutdown() => std::future::pending().await,
            lease => lease.unwrap_or_else(|error| self.device_failed(error)),
        };
        let is_idle = || lease.is_idle().unwrap_or_else(|error| self.device_failed(error));
        self.devices.until(is_idle).await;
    }

    /// Offers a side's bytes in `letter`. `source_read` is dropped when the side may be used again.
    async fn send_chunk(
        &'static self,
        rank: Rank,
        side: Side,
        (mut letter, is_put): (Letter, bool),
        mut source_read: Option<Arc<Pending>>,
    ) {
        let (len, mut buffer) = (side.len(), None);
        let address = match side.in_place() {
            Some(address) => address,
            None => {
                let buffer = buffer.insert(self.take_buffer(Way::Out, &side).await);
                self.repack(&side, buffer, Way::Out).await;
                source_read = None;
                buffer.address
            }
        };
        if len <= MAX_INLINE {
            letter.data = vec![0; len];
            // SAFETY: both have `len` bytes.
            unsafe { copy(letter.data.as_mut_ptr(), address as *const u8, len) };
            drop((buffer, source_read));
            return if is_put {
                drop(self.ask(rank, letter).await)
            } else {
                self.tell(rank, letter)
            };
        }
        let mut window = None;
        letter.offer(match &buffer {
            Some(buffer) => buffer.source(self),
            None => self.attached_source(address, len).unwrap_or_else(|| {
                let region = *window.insert(self.net.open_window(address, len));
                (Target { rank: self.rank, region, key: None, packed: false }, 0)
            }),
        });
        self.ask(rank, letter).await;
        window.inspect(|window| self.net.close_region(*window));
    }

    /// The region and offset of a range of the attached segment, which RDMA can read.
    fn attached_source(&self, address: usize, len: usize) -> Option<(Target, usize)> {
        let (target, offset, _) = self.locate("put", self.rank.into(), address, len).ok()?;
        Some((target, offset))
    }

    /// Stores the bytes that `offer` offers in a side.
    async fn receive_chunk(&'static self, side: Side, offer: &Letter, is_put: bool) {
        let (rank, len) = (offer.header.source, side.len());
        let buffer = match side.in_place() {
            Some(_) => None,
            None => Some(self.take_buffer(Way::In, &side).await),
        };
        let address = buffer.as_ref().map_or(side.spans[0].address, |buffer| buffer.address);
        if len <= MAX_INLINE {
            if offer.data.len() != len {
                self.refuse_letter(rank, MALFORMED);
            }
            // SAFETY: both have `len` bytes.
            unsafe { copy(address as *mut u8, offer.data.as_ptr(), len) };
        } else {
            let ((mut source, offset), mut fetched) = (offer.offered(), Event::new());
            source.key = source.key.filter(|_| self.topology.neighbour(rank).is_none());
            // SAFETY: the destination has `len` bytes, and is kept until they are there.
            unsafe {
                self.net_fetch(source, Run::contiguous(address as _, offset, len), &mut fetched)
            };
            self.devices.until(|| fetched.is_done()).await;
            if !is_put {
                self.tell(rank, offer.answer(Verb::Done));
            }
        }
        if let Some(buffer) = buffer {
            self.repack(&side, &buffer, Way::In).await;
        }
        if is_put {
            self.tell(rank, offer.answer(Verb::Done));
        }
    }

    /// Has the owner of a flag in device memory change it, so that its changes come one at a time.
    pub(super) async fn signal_device(&'static self, at: Location, flag: usize, atomic: Atomic) {
        let mut letter = Letter::new(Verb::Signal, at.endpoint, vec![Span::contiguous(flag, 8)]);
        (letter.header.op, letter.header.operand) = (atomic.op as u32, atomic.operand);
        self.ask(at.rank, letter).await;
    }

    async fn change_flag(&'static self, flag: Side, letter: Letter) {
        let rank = letter.header.source;
        let Some(&op) = AtomicOp::ALL.get(letter.header.op as usize).filter(|_| flag.len() == 8)
        else {
            self.refuse_letter(rank, MALFORMED)
        };
        let is_signalling = &self.devices.staging.is_signalling;
        self.devices.until(|| !is_signalling.swap(true, Relaxed)).await;
        let buffer = self.take_buffer(Way::In, &flag).await;
        if op != AtomicOp::Set {
            self.repack(&flag, &buffer, Way::Out).await;
        }
        let atomic =
            Atomic { ty: AtomicType::U64, op, operand: letter.header.operand, comparand: 0 };
        // SAFETY: a buffer is aligned, and this task's alone.
        unsafe { apply_atomic(buffer.address as *mut u8, atomic) };
        self.repack(&flag, &buffer, Way::In).await;
        is_signalling.store(false, Relaxed);
        self.tell(rank, letter.answer(Verb::Done));
    }

    /// Waits until each rank has unmapped and forgotten the segment of an endpoint of this one.
    pub(super) fn recall_segment(
        &'static self,
        audience: impl IntoIterator<Item = (Rank, Endpoint)>,
    ) {
        let mut forgotten = Event::new();
        for (rank, endpoint) in audience {
            let pending = forgotten.hold();
            self.devices.spawn(async move {
                self.ask(rank, Letter::new(Verb::Recall, endpoint, Vec::new())).await;
                drop(pending);
            });
        }
        self.wait_in_any_context(&forgotten);
    }

    /// Takes a system record for which [`is_letter`](super::is_letter) holds.
    pub(crate) fn deliver_letter(&'static self, record: &[u8]) {
        let Some((verb, mut letter)) =
            Letter::decode(record).filter(|(_, letter)| letter.header.source < self.size())
        else {
            self.fatal(&format!("a message about device memory {MALFORMED}"))
        };
        let (rank, endpoint) = (letter.header.source, letter.header.endpoint);
        let mut side = || self.own_side(rank, endpoint, std::mem::take(&mut letter.spans));
        match verb {
            Verb::Put => {
                let side = side();
                self.devices.spawn(async move { self.receive_chunk(side, &letter, true).await });
            }
            Verb::Get => {
                let (side, offer) = (side(), letter.answer(Verb::Offer));
                self.devices.spawn(self.send_chunk(rank, side, (offer, false), None));
            }
            Verb::Signal => self.devices.spawn(self.change_flag(side(), letter)),
            Verb::Recall => {
                self.forget_segment(Location { rank, endpoint });
                self.tell(rank, letter.answer(Verb::Done));
            }
            Verb::Offer | Verb::Done => {
                if !self.devices.staging.post.deliver(letter) {
                    self.refuse_letter(rank, MALFORMED);
                }
            }
        }
        self.rouse_progress_thread();
    }

    /// Checks the spans that `rank` has named in a segment of this rank.
    fn own_side(&'static self, rank: Rank, endpoint: Endpoint, spans: Vec<Span>) -> Side {
        let at = Location { rank: self.rank, endpoint };
        if !self.segment(at).is_some_and(|view| spans.iter().all(|span| span.lies_in(view))) {
            self.refuse_letter(
                rank,
                "names memory outside this rank's segments; was one destroyed in use?",
            );
        }
        let add = |len: usize, span: &Span| len.checked_add(span.element.checked_mul(span.count)?);
        if !spans.iter().try_fold(0, add).is_some_and(|len| (1..=BUFFER_SIZE).contains(&len)) {
            self.refuse_letter(rank, MALFORMED);
        }
        Side { gpu: self.devices.bound(at).map(|memory| Arc::clone(memory.gpu())), spans }
    }

    #[cold]
    fn refuse_letter(&'static self, rank: Rank, refusal: &str) -> ! {
        self.fatal(&format!("a transfer of device memory from rank {rank} {refusal}"))
    }
}

const MALFORMED: &str = "is malformed; do all ranks run the same version of Gasline?";
