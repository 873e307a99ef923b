//! Strided and vector transfers.

use gasline_pshm::Class;

use super::shape::Shape;
use super::{Rma, Transfer, fence_after};
use crate::device::Then;
use crate::event::{Completion, Local, Mode, WhenFull};
use crate::layout::{Block, Direction, Piece, Pieces, Strided, Vector};
use crate::memory::Location;
use crate::thread::Thread;
use crate::transport::Place;
use crate::transport::net::{Means, RemoteCompletion, Target, Tracking};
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

/// How far a transfer has got when its call returns.
#[derive(PartialEq, Eq)]
pub(super) enum Progress {
    /// The data is there, and its notice is still to be sent.
    Copied,
    /// It goes on by itself, notice and all.
    Started,
}

impl Rma {
    #[inline]
    pub unsafe fn strided(
        &self,
        transfer: Transfer,
        strided: &Strided<'_>,
        notice: Option<Notice<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        let mut block = Block::new();
        block.set(transfer.call, strided)?;
        // SAFETY: the caller vouches for the local side.
        unsafe { self.scattered(transfer, &mut block, notice, completion) }
    }

    #[inline]
    pub unsafe fn vector(
        &self,
        transfer: Transfer,
        local: impl Pieces,
        remote: impl Pieces,
        notice: Option<Notice<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        let within = |extent| Vector::within(extent, local.clone(), remote.clone());
        let mut vector = match self.likely_extent(transfer.at).and_then(within) {
            Some(vector) => vector,
            None => Vector::new(transfer.call, local, remote)?,
        };
        // SAFETY: the caller vouches for the local side.
        unsafe { self.scattered(transfer, &mut vector, notice, completion) }
    }

    /// The attached segment, unless the least extent is worth finding: a device needs it, and in a
    /// vast segment it may shorten a list's entries.
    #[inline]
    fn likely_extent(&self, at: Location) -> Option<Piece> {
        let regions = self.transport.regions;
        let is_attached = at.endpoint == 0 && !regions.has_devices();
        let view = regions.attached().get(at.rank as usize).filter(|_| is_attached)?;
        (view.local != 0 || u32::try_from(view.len).is_ok()).then(|| view.range())
    }

    #[inline(always)]
    unsafe fn scattered(
        &self,
        transfer: Transfer,
        shape: &mut impl Shape,
        notice: Option<Notice<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        Thread::client(transfer.call)?;
        // SAFETY: the caller's promise.
        unsafe {
            match notice {
                None => self.move_data(transfer, shape, None, completion).map(drop),
                Some(notice) => self.put_and_notify(transfer, shape, notice, completion),
            }
        }
    }

    #[inline(never)]
    unsafe fn put_and_notify(
        &self,
        transfer: Transfer,
        shape: &mut impl Shape,
        notice: Notice<'_>,
        completion: Completion<'_>,
    ) -> Result<()> {
        let to = self.am.for_request(transfer.call, transfer.at.into())?;
        let notice = notice.encode(transfer.call, self.transport.rank)?;
        let mode = completion.mode;
        let when_full = WhenFull::new(mode, self.waiter);
        let when_full = self.transport.refuse_now_or_never(to, notice.len(), when_full)?;
        let mut room = [0; _];
        let record = notice.between(to.endpoints, &mut room);
        // SAFETY: the caller's promise.
        if unsafe { self.move_data(transfer, shape, Some(&record), completion) }?
            == Progress::Copied
        {
            self.am.send(to, notice, when_full)?;
            self.waiter.count_request(mode, notice.payload.len());
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn move_data(
        &self,
        transfer: Transfer,
        shape: &mut impl Shape,
        notice: Option<&Encoded<'_>>,
        completion: Completion<'_>,
    ) -> Result<Progress> {
        let Transfer { call, direction, at } = transfer;
        let extent = shape.extent();
        // SAFETY: the extent is checked, and the caller vouches for the local side.
        unsafe {
            if extent.len == 0 {
                self.transport.topology.check_rank(call, at.rank)?;
            } else if let Some(ends) = self.devices.ends(call, direction, at, || shape.some_local())
            {
                let then = notice.map(|notice| Then::Request(notice.to_record()));
                self.devices.transfer(ends, extent, shape.runs(), then, completion, self.waiter)?;
                return Ok(Progress::Started);
            } else {
                match self.transport.place_pieces(call, at, extent)? {
                    Place::Mapped(start) => shape.copy(direction, start),
                    Place::Far(target) => {
                        return self.move_far(transfer, &target, shape, notice, completion);
                    }
                }
            }
        }
        fence_after(direction);
        Ok(Progress::Copied)
    }

    #[inline(never)]
    pub(super) unsafe fn move_far(
        &self,
        transfer: Transfer,
        target: &Target,
        shape: &impl Shape,
        notice: Option<&Encoded<'_>>,
        completion: Completion<'_>,
    ) -> Result<Progress> {
        let direction = transfer.direction;
        // SAFETY: the caller's promise.
        if unsafe { self.transport.try_copy_privately(direction, target, shape.runs()) } {
            fence_after(direction);
            return Ok(Progress::Copied);
        }
        // One ordered stream is the cheapest way to put a notice after many pieces.
        let means = if notice.is_none() { target.means } else { Means::Messages };
        let target = Target { means, packed: true, ..*target };
        let then = notice.map(|notice| RemoteCompletion::message(Class::Request, notice.to_vec()));
        let net = &self.transport.net;
        let largest = net.largest_scattered_piece(&target);
        // A source that must be free at once is copied in any case.
        let may_linger = direction == Direction::Get || !matches!(completion.local, Local::Now);
        // SAFETY: the caller's promise.
        unsafe {
            if completion.mode == Mode::Immediate && may_linger && net.is_past_bound(shape.len()) {
                let local = match completion.local {
                    Local::Event(event) if direction == Direction::Put => Some(event),
                    _ => None,
                };
                let tracking = Tracking { done: Some(completion.done), local, copy: false };
                net.start_gradually(direction, &target, shape.rest(largest), then, tracking)?;
            } else if let Some(mut pieces) = shape.scattered(largest) {
                let when_full = WhenFull::new(completion.mode, self.waiter);
                net.start_scattered(
                    direction,
                    &target,
                    &mut pieces,
                    then,
                    completion.done,
                    when_full,
                )?;
            } else {
                self.start_runs(direction, &target, shape.runs(), then, false, completion)?;
            }
        }
        Ok(Progress::Started)
    }
}
