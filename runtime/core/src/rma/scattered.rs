//! Strided and vector transfers.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use gasline_pshm::{Class, copy, copy_strided};

use super::Rma;
use crate::device::Then;
use crate::event::{Completion, Event, Local, Mode, WhenFull};
use crate::layout::vis::{
    Strided, as_gather, strided_extent, strided_runs, vector_extent, vector_runs,
};
use crate::layout::{Direction, Piece, Run};
use crate::memory::Location;
use crate::thread::Thread;
use crate::transport::Place;
use crate::transport::net::{OwnedRuns, RemoteCompletion, Target, Tracking};
use crate::transport::record::{Encoded, MAX_MEDIUM, Message, PEER_COMPLETION};
use crate::{Rank, Result};

/// A message that is sent once a put's data is there.
pub(crate) enum Notice<'a> {
    Request(Message<'a>),
    PeerCompletion(Message<'a>),
}

impl<'a> Notice<'a> {
    fn encode(self, call: &'static str, source: Rank) -> Result<Encoded<'a>> {
        let (Self::Request(message) | Self::PeerCompletion(message)) = self;
        message.check(call, MAX_MEDIUM)?;
        Ok(match self {
            Self::Request(_) => message.encode(source),
            Self::PeerCompletion(_) => {
                message.encode_as(source, PEER_COMPLETION, message.payload.unwrap_or_default())
            }
        })
    }
}

/// The runs of a transfer, with offsets that count from the address that each function is given.
struct Shape<F, G> {
    /// A range that holds the remote pieces, unless all are empty.
    extent: Option<Piece>,
    runs: F,
    /// The same runs, for a transfer that outlasts its call.
    owned_runs: G,
}

/// Copies both lists, which a caller need not keep.
fn owned_vector_runs(
    local: impl Iterator<Item = Piece>,
    remote: impl Iterator<Item = Piece>,
    base: usize,
) -> OwnedRuns {
    Box::new(vector_runs(
        Vec::from_iter(local).into_iter(),
        Vec::from_iter(remote).into_iter(),
        base,
    ))
}

impl Rma {
    pub unsafe fn put_strided(
        &self,
        to: Location,
        block: &Strided<'_>,
        notice: Option<Notice<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "strided put";
        let runs = |base| strided_runs(block, base);
        let owned_runs = |base| Box::new(runs(base)) as OwnedRuns;
        let shape = Shape { extent: strided_extent(CALL, block)?, runs, owned_runs };
        // SAFETY: the runs lie in the extent, and the caller vouches for their local sides.
        unsafe { self.put_scattered(CALL, to, shape, notice, completion) }
    }

    pub unsafe fn get_strided(
        &self,
        from: Location,
        block: &Strided<'_>,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "strided get";
        let runs = |base| strided_runs(block, base);
        let owned_runs = |base| Box::new(runs(base)) as OwnedRuns;
        let shape = Shape { extent: strided_extent(CALL, block)?, runs, owned_runs };
        // SAFETY: the runs lie in the extent, and the caller vouches for their local sides.
        unsafe {
            let far = |target: &_, extent: Piece, done: &mut _, when_full: WhenFull<'_>| {
                self.transport.net.get(target, runs(extent.address), done, when_full)
            };
            self.get_scattered(CALL, from, shape, far, completion)
        }
    }

    pub unsafe fn put_vector(
        &self,
        to: Location,
        remote: impl Iterator<Item = Piece> + Clone,
        local: impl Iterator<Item = Piece> + Clone,
        notice: Option<Notice<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "vector put";
        let extent = vector_extent(CALL, self.likely_extent(to), local.clone(), remote.clone())?;
        let runs = |base| vector_runs(local.clone(), remote.clone(), base);
        let owned_runs = |base| owned_vector_runs(local.clone(), remote.clone(), base);
        let shape = Shape { extent, runs, owned_runs };
        // SAFETY: the runs lie in the extent, and the caller vouches for their local sides.
        unsafe { self.put_scattered(CALL, to, shape, notice, completion) }
    }

    pub unsafe fn get_vector(
        &self,
        local: impl Iterator<Item = Piece> + Clone,
        from: Location,
        remote: impl Iterator<Item = Piece> + Clone,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "vector get";
        let extent = vector_extent(CALL, self.likely_extent(from), local.clone(), remote.clone())?;
        let runs = |base| vector_runs(local.clone(), remote.clone(), base);
        let owned_runs = |base| owned_vector_runs(local.clone(), remote.clone(), base);
        let shape = Shape { extent, runs, owned_runs };
        // SAFETY: the pieces lie in the extent, and the caller vouches for their local sides.
        unsafe {
            let far = |target: &_, extent: Piece, done: &mut _, when_full: WhenFull<'_>| {
                let Some(shape) = as_gather(local.clone(), remote.clone()) else {
                    return self.transport.net.get(target, runs(extent.address), done, when_full);
                };
                let offsets = remote.clone().map(move |piece| piece.address - extent.address);
                self.transport.net.gather(target, shape, (offsets, extent.len), done, when_full)
            };
            self.get_scattered(CALL, from, shape, far, completion)
        }
    }

    /// The attached segment, unless a device may be involved, whose transfers need the least extent.
    fn likely_extent(&self, at: Location) -> Option<Piece> {
        let regions = self.transport.regions;
        let is_attached = at.endpoint == 0 && !regions.has_devices();
        Some(regions.attached().get(at.rank as usize).filter(|_| is_attached)?.range())
    }

    unsafe fn put_scattered<R: Iterator<Item = Run>>(
        &self,
        call: &'static str,
        at: Location,
        Shape { extent, runs, owned_runs }: Shape<
            impl Fn(usize) -> R,
            impl FnOnce(usize) -> OwnedRuns,
        >,
        notice: Option<Notice<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        let (transport, mode) = (self.transport, completion.mode);
        let (to, mut when_full) =
            (self.am.for_request(call, at.into())?, WhenFull::new(mode, self.waiter));
        let notice = notice.map(|notice| notice.encode(call, transport.rank)).transpose()?;
        if let Some(notice) = notice {
            when_full = transport.refuse_now_or_never(to, notice.len(), when_full)?;
        }
        if let Some(extent) = extent {
            let ends =
                self.devices.ends(call, Direction::Put, at, || first_local(runs(extent.address)));
            let runs = || runs(extent.address);
            let mut room = [0; _];
            let notice = notice.map(|notice| notice.between(to.endpoints, &mut room));
            // SAFETY: the extent is checked, and the caller vouches for the local side.
            unsafe {
                if let Some(ends) = ends {
                    let runs = runs();
                    let then = notice.map(|notice| Then::Request(notice.to_record()));
                    return self.devices.transfer(
                        ends,
                        extent,
                        runs,
                        then,
                        completion,
                        self.waiter,
                    );
                }
                match transport.place_pieces(call, at, extent)? {
                    Place::Mapped(start) => copy_runs::<true>(start, runs()),
                    Place::Far(target)
                        if transport.try_copy_privately(Direction::Put, &target, runs()) => {}
                    Place::Far(target) => {
                        // One ordered stream is the cheapest way to put a notice after many pieces.
                        let key = target.key.filter(|_| notice.is_none());
                        let then =
                            notice.map(|it| RemoteCompletion::message(Class::Request, it.to_vec()));
                        let target = Target { key, packed: true, ..target };
                        // A source that must be free at once is copied in any case.
                        let may_linger = !matches!(completion.local, Local::Now);
                        if mode == Mode::Wait || !may_linger || !transport.net.is_past_bound(runs())
                        {
                            return self.put_far(&target, runs(), then, completion);
                        }
                        let runs = owned_runs(extent.address);
                        return completion.local.track(self.waiter, |local| {
                            let tracking =
                                Tracking { done: Some(completion.done), local, copy: false };
                            transport.net.start_gradually(
                                Direction::Put,
                                &target,
                                runs,
                                then,
                                tracking,
                            )
                        });
                    }
                }
            }
        }
        fence(Release);
        if let Some(notice) = notice {
            self.am.send(to, notice, when_full)?;
            self.waiter.count_request(mode);
        }
        Ok(())
    }

    /// `far` starts the get of an extent that is not mapped here.
    unsafe fn get_scattered<R: Iterator<Item = Run>>(
        &self,
        call: &'static str,
        at: Location,
        Shape { extent, runs, owned_runs }: Shape<
            impl Fn(usize) -> R,
            impl FnOnce(usize) -> OwnedRuns,
        >,
        far: impl FnOnce(&Target, Piece, &mut Event, WhenFull<'_>) -> Result<()>,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client(call)?;
        let Some(extent) = extent else {
            return self.transport.topology.route(call, at.rank).map(drop);
        };
        let ends =
            self.devices.ends(call, Direction::Get, at, || first_local(runs(extent.address)));
        let runs = || runs(extent.address);
        // SAFETY: the extent is checked, and the caller vouches for the local side.
        unsafe {
            if let Some(ends) = ends {
                return self.devices.transfer(ends, extent, runs(), None, completion, self.waiter);
            }
            match self.transport.place_pieces(call, at, extent)? {
                Place::Mapped(start) => copy_runs::<false>(start, runs()),
                Place::Far(target)
                    if self.transport.try_copy_privately(Direction::Get, &target, runs()) => {}
                Place::Far(target) => {
                    let Completion { done, mode, .. } = completion;
                    let target = Target { packed: true, ..target };
                    let net = &self.transport.net;
                    if mode == Mode::Immediate && net.is_past_bound(runs()) {
                        let tracking = Tracking { done: Some(done), local: None, copy: false };
                        let runs = owned_runs(extent.address);
                        net.start_gradually(Direction::Get, &target, runs, None, tracking)?;
                    } else {
                        far(&target, extent, done, WhenFull::new(mode, self.waiter))?;
                    }
                }
            }
        }
        fence(Acquire);
        Ok(())
    }
}

/// Copies runs to or from memory that is mapped at `start`. As a function of its own, it keeps the
/// state of `runs` in registers.
///
/// # Safety
/// Both sides of every run are valid.
#[inline(never)]
unsafe fn copy_runs<const IS_PUT: bool>(start: *mut u8, runs: impl Iterator<Item = Run>) {
    for run in runs {
        let (local, remote) =
            ((run.local, run.local_stride), (start.wrapping_add(run.offset), run.remote_stride));
        let (to, (from, stride)) = if IS_PUT { (remote, local) } else { (local, remote) };
        // SAFETY: the caller's promise.
        unsafe {
            match run.count {
                1 => copy(to.0, from, run.element),
                count => copy_strided(to, (from, stride), run.element, count),
            }
        }
    }
}

fn first_local(mut runs: impl Iterator<Item = Run>) -> *const u8 {
    runs.next().map_or(std::ptr::null(), |run| run.local)
}
