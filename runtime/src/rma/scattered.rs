//! Strided and vector transfers.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use gasline_pshm::{Class, copy, copy_strided};

use super::Rma;
use crate::device::Then;
use crate::event::{Completion, Event, WhenFull};
use crate::layout::vis::{
    Strided, as_gather, strided_extent, strided_runs, vector_extent, vector_runs,
};
use crate::layout::{Direction, Piece, Run};
use crate::memory::Location;
use crate::thread::Thread;
use crate::transport::Place;
use crate::transport::net::{RemoteCompletion, Target};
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

impl Rma {
    pub unsafe fn put_strided(
        &self,
        to: Location,
        block: &Strided<'_>,
        notice: Option<Notice<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "strided put";
        let (extent, runs) = (strided_extent(CALL, block)?, |base| strided_runs(block, base));
        // SAFETY: the runs lie in the extent, and the caller vouches for their local sides.
        unsafe { self.put_scattered(CALL, to, extent, runs, notice, completion) }
    }

    pub unsafe fn get_strided(
        &self,
        from: Location,
        block: &Strided<'_>,
        completion: Completion<'_>,
    ) -> Result<()> {
        const CALL: &str = "strided get";
        let (extent, runs) = (strided_extent(CALL, block)?, |base| strided_runs(block, base));
        // SAFETY: the runs lie in the extent, and the caller vouches for their local sides.
        unsafe {
            let far = |target: &_, extent: Piece, done: &mut _, when_full: WhenFull<'_>| {
                self.transport.net.get(target, runs(extent.address), done, when_full)
            };
            self.get_scattered(CALL, from, extent, runs, far, completion)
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
        // SAFETY: the runs lie in the extent, and the caller vouches for their local sides.
        unsafe { self.put_scattered(CALL, to, extent, runs, notice, completion) }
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
        // SAFETY: the pieces lie in the extent, and the caller vouches for their local sides.
        unsafe {
            let far = |target: &_, extent: Piece, done: &mut _, when_full: WhenFull<'_>| {
                let Some(shape) = as_gather(local.clone(), remote.clone()) else {
                    return self.transport.net.get(target, runs(extent.address), done, when_full);
                };
                let offsets = remote.clone().map(move |piece| piece.address - extent.address);
                self.transport.net.gather(target, shape, (offsets, extent.len), done, when_full)
            };
            self.get_scattered(CALL, from, extent, runs, far, completion)
        }
    }

    /// The attached segment, unless a device may be involved, whose transfers need the least extent.
    fn likely_extent(&self, at: Location) -> Option<Piece> {
        let regions = self.transport.regions;
        let is_attached = at.endpoint == 0 && !regions.has_devices();
        Some(regions.attached().get(at.rank as usize).filter(|_| is_attached)?.range())
    }

    /// `extent` holds the remote pieces, unless all are empty. `runs` counts offsets from its argument.
    unsafe fn put_scattered<R: Iterator<Item = Run>>(
        &self,
        call: &'static str,
        at: Location,
        extent: Option<Piece>,
        runs: impl Fn(usize) -> R,
        notice: Option<Notice<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client(call)?;
        let (transport, mode) = (self.transport, completion.mode);
        let (to, mut when_full) =
            (transport.destination(call, at.rank)?, WhenFull::new(mode, self.waiter));
        let notice = notice.map(|notice| notice.encode(call, transport.rank)).transpose()?;
        if let Some(notice) = notice {
            when_full = transport.refuse_now_or_never(to, notice.len(), when_full)?;
        }
        if let Some(extent) = extent {
            let ends =
                self.devices.ends(call, Direction::Put, at, || first_local(runs(extent.address)));
            let runs = || runs(extent.address);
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
                            notice.map(|it| RemoteCompletion::Message(Class::Request, it.to_vec()));
                        return self.put_far(
                            &Target { key, packed: true, ..target },
                            runs(),
                            then,
                            completion,
                        );
                    }
                }
            }
        }
        fence(Release);
        if let Some(notice) = notice {
            transport.send(to, notice, when_full)?;
            self.waiter.count_request(mode);
        }
        Ok(())
    }

    /// Likewise. `far` starts the get of an extent that is not mapped here.
    unsafe fn get_scattered<R: Iterator<Item = Run>>(
        &self,
        call: &'static str,
        at: Location,
        extent: Option<Piece>,
        runs: impl Fn(usize) -> R,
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
                    let when_full = WhenFull::new(completion.mode, self.waiter);
                    far(&Target { packed: true, ..target }, extent, completion.done, when_full)?;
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
