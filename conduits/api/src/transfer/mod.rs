//! Cuts puts and gets into pieces that a network can take, spreads them over rails, and
//! copies memory that is not registered through bounce buffers.
//!
//! Most transfers are one piece, which starts at once or not at all. The rest of a longer one
//! starts from [`resume`] as room comes. A peer has at most one such transfer waiting.

#[cfg(test)]
mod tests;

use std::time::Duration;

use slab::Slab;

use crate::{Body, Buffer, Buffers, Posted, Rank, Registration, Remote, Result, Sink, Ticket};

/// Stripes are whole pages, so that no packet but the last is short.
const STRIPE_UNIT: usize = 4096;

/// What a local operation of the network `N` quotes.
pub type Handle<N> = <<N as Network>::Registration as Registration>::Handle;

/// A network that moves pieces.
pub trait Network {
    /// Its registered memory.
    type Registration: Registration;

    /// The state that it keeps for this module.
    fn transfers(&mut self) -> &mut Transfers<Self::Registration>;

    /// The rail for what is not striped.
    fn primary_rail(&self, _peer: Rank) -> usize {
        0
    }

    /// Whether a transfer to `peer` can have the other rails without taking them from anybody.
    fn can_stripe(&self, _peer: Rank) -> bool {
        true
    }

    /// The largest put that [`post`](Self::post) copies itself.
    fn inline_limit(&self, _rail: usize) -> usize {
        0
    }

    /// Whether a piece of `span` can be posted.
    fn has_room(&mut self, rail: usize, span: &Span) -> Result<bool>;

    /// Starts a piece for which there is room. `handle` is `None` if it is inline or the network
    /// needs no registration. Once it is complete at its target, `pending` goes to
    /// [`Transfers::complete`].
    ///
    /// # Safety
    /// The local bytes may be used until then, or only in this call if the piece is inline.
    unsafe fn post(
        &mut self,
        piece: Span,
        rail: usize,
        handle: Option<Handle<Self>>,
        pending: Pending,
    ) -> Result<()>;

    /// Starts whatever `post` has kept back.
    fn flush_pieces(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Bytes to move.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    /// Whether they go from `local` to `remote`.
    pub is_put: bool,
    /// Their place on the peer.
    pub remote: Remote,
    /// Their place here.
    pub local: *mut u8,
    /// Their number, which is not 0.
    pub len: usize,
    /// Whether an end is in [device memory](crate::Rdma::try_device).
    pub has_device: bool,
}

/// How transfers are cut.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The most bytes in one piece.
    pub piece: usize,
    /// The number of rails.
    pub rails: usize,
    /// The least transfer that is spread over the rails.
    pub stripe: usize,
}

impl Limits {
    /// Whether a transfer of `len` bytes is spread over the rails.
    #[inline]
    pub fn stripes(&self, len: usize) -> bool {
        self.rails > 1 && len >= self.stripe
    }
}

#[derive(Debug, Clone, Copy, Default)]
enum Outcome {
    #[default]
    Nothing,
    Complete(Ticket),
    /// A piece of the transfer with this key is complete.
    Piece(usize),
}

/// What to do when an operation of the network completes. The default is nothing.
#[derive(Debug, Clone, Copy, Default)]
pub struct Pending {
    outcome: Outcome,
    /// The size class and index of a bounce buffer to free.
    buffer: Option<(u8, u32)>,
    /// Where to copy the start of that buffer first, and how much of it.
    copy_out: Option<(*mut u8, usize)>,
}

impl Pending {
    /// Gives `ticket` back.
    #[inline]
    pub fn of(ticket: Ticket) -> Self {
        Self { outcome: Outcome::Complete(ticket), ..Self::default() }
    }
}

/// A put or get of several pieces.
#[derive(Clone, Copy)]
struct Transfer<Handle> {
    /// What has not been started.
    rest: Span,
    handle: Option<Handle>,
    piece_len: usize,
    striped: bool,
    /// The rail of the next piece.
    rail: usize,
    /// Pieces that have started and not completed.
    pieces: usize,
    ticket: Ticket,
}

/// What has been done, for `--stats`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    /// Pieces that were copied through a bounce buffer.
    pub bounced: u64,
    /// Their bytes.
    pub bounced_bytes: u64,
    /// Transfers that were spread over the rails.
    pub striped: u64,
}

/// A conduit's bounce buffers, and its transfers of several pieces.
pub struct Transfers<R: Registration> {
    /// How transfers are cut.
    pub limits: Limits,
    /// What has been done.
    pub counts: Counts,
    bounces: Vec<Buffers<R>>,
    open: Slab<Transfer<R::Handle>>,
    /// The transfers that have pieces left to start, oldest first.
    waiting: Vec<usize>,
    /// For each peer, its transfer in `waiting`.
    waiting_of: Vec<Option<u32>>,
}

impl<R: Registration> Transfers<R> {
    /// `bounces` are in order of size. With none, any memory is used in place.
    pub fn new(ranks: usize, limits: Limits, bounces: Vec<Buffers<R>>) -> Self {
        Self {
            limits,
            counts: Default::default(),
            bounces,
            open: Default::default(),
            waiting: Default::default(),
            waiting_of: vec![None; ranks],
        }
    }

    /// Takes a buffer of the smallest size that holds `len` bytes, which `pending` will free.
    #[inline]
    pub fn buffer(
        &mut self,
        peer: Rank,
        len: usize,
        pending: &mut Pending,
    ) -> Option<Buffer<R::Handle>> {
        let class = self.bounces.iter().position(|class| class.size() >= len)?;
        let index = self.bounces[class].take(peer)?;
        pending.buffer = Some((class as u8, index));
        Some(self.bounces[class].get(index))
    }

    /// As [`buffer`](Self::buffer), and `pending` will first copy `len` bytes from it to `to`.
    ///
    /// # Safety
    /// `to` is writable until `pending` is completed.
    #[inline]
    pub unsafe fn buffer_for(
        &mut self,
        peer: Rank,
        to: *mut u8,
        len: usize,
        pending: &mut Pending,
    ) -> Option<Buffer<R::Handle>> {
        self.buffer(peer, len, pending).inspect(|_| pending.copy_out = Some((to, len)))
    }

    /// Does what an operation left pending.
    ///
    /// # Safety
    /// The network has finished the operation, and this is the only call for it.
    #[inline]
    pub unsafe fn complete(&mut self, pending: Pending, sink: &mut dyn Sink) {
        if let Some((class, index)) = pending.buffer {
            let buffers = &mut self.bounces[usize::from(class)];
            if let Some((to, len)) = pending.copy_out {
                // SAFETY: `buffer_for` was promised `to`, and the network has filled the buffer.
                unsafe { Body::new(buffers.get(index).start, len).copy_to(to) };
            }
            buffers.give(index);
        }
        match pending.outcome {
            Outcome::Nothing => {}
            Outcome::Complete(ticket) => sink.completed(ticket),
            Outcome::Piece(key) => {
                let transfer = &mut self.open[key];
                transfer.pieces -= 1;
                if transfer.pieces == 0 && transfer.rest.len == 0 {
                    sink.completed(self.open.remove(key).ticket);
                }
            }
        }
    }

    /// Whether a put to `peer` has pieces left to start, all on its primary rail.
    #[inline]
    pub fn is_starting_unstriped_put(&self, peer: Rank) -> bool {
        let transfer = self.waiting_of[peer as usize].map(|key| &self.open[key as usize]);
        transfer.is_some_and(|transfer| transfer.rest.is_put && !transfer.striped)
    }

    /// Whether every transfer of several pieces is complete.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// As [`Quota::review`](crate::Quota::review), for the bounce buffers.
    pub fn review(&mut self) -> Option<Duration> {
        self.bounces.iter_mut().filter_map(|class| class.quota.review()).min()
    }

    /// Ends every registration.
    pub fn deregister(&mut self) {
        self.bounces.iter_mut().for_each(Buffers::deregister);
    }

    /// The most bytes in a piece that has no registration.
    #[inline]
    fn largest_bounce(&self) -> usize {
        self.bounces.last().map_or(usize::MAX, Buffers::size)
    }

    /// Whether memory with this registration must be copied.
    #[inline]
    fn must_bounce(&self, handle: Option<R::Handle>) -> bool {
        handle.is_none() && !self.bounces.is_empty()
    }
}

/// Starts a put or get, whose local side has `handle` if it is registered.
///
/// # Safety
/// As for [`Rdma::try_put`](crate::Rdma::try_put) or [`Rdma::try_get`](crate::Rdma::try_get).
#[inline]
pub unsafe fn start<N: Network>(
    network: &mut N,
    span: Span,
    handle: Option<Handle<N>>,
    ticket: Ticket,
) -> Result<Posted> {
    let peer = span.remote.rank;
    let rail = network.primary_rail(span.remote.rank);
    let limits = network.transfers().limits;
    let striped = limits.stripes(span.len) && network.can_stripe(peer);
    let transfers = network.transfers();
    let mut piece_len = limits.piece;
    if handle.is_none() {
        piece_len = piece_len.min(transfers.largest_bounce());
    }
    if striped {
        piece_len = piece_len.min(span.len.div_ceil(limits.rails).next_multiple_of(STRIPE_UNIT));
    }
    if span.len <= piece_len {
        // SAFETY: the caller's promise.
        return unsafe { start_piece(network, span, rail, handle, Pending::of(ticket)) };
    }

    let copies = span.is_put && transfers.must_bounce(handle);
    if transfers.waiting_of[peer as usize].is_some() || !network.has_room(rail, &span)? {
        return Ok(Posted::Retry);
    }
    let transfers = network.transfers();
    transfers.counts.striped += u64::from(striped);
    let transfer = Transfer { rest: span, handle, piece_len, striped, rail, pieces: 0, ticket };
    let key = transfers.open.insert(transfer);
    if start_pieces(network, key)? {
        return Ok(if copies { Posted::Copied } else { Posted::Borrowed });
    }
    let transfers = network.transfers();
    transfers.waiting_of[peer as usize] = Some(key as u32);
    transfers.waiting.push(key);
    Ok(Posted::Borrowed)
}

/// Starts more of each waiting transfer. Every poll calls it.
#[inline]
pub fn resume(network: &mut impl Network) -> Result<()> {
    let mut at = 0;
    while let Some(&key) = network.transfers().waiting.get(at) {
        if start_pieces(network, key)? {
            let transfers = network.transfers();
            transfers.waiting_of[transfers.open[key].rest.remote.rank as usize] = None;
            transfers.waiting.remove(at);
        } else {
            at += 1;
        }
    }
    Ok(())
}

/// Starts as much of a transfer as there is room for. Returns whether that was all of it.
fn start_pieces(network: &mut impl Network, key: usize) -> Result<bool> {
    loop {
        let Transfer { rest, handle, piece_len, rail, .. } = network.transfers().open[key];
        let piece = Span { len: rest.len.min(piece_len), ..rest };
        let pending = Pending { outcome: Outcome::Piece(key), ..Pending::default() };
        // SAFETY: the transfer's ticket has not come back, so its bytes are still lent.
        if unsafe { start_piece(network, piece, rail, handle, pending) }? == Posted::Retry {
            return Ok(false);
        }
        if handle.is_none() {
            // The network can move this piece while the next is being copied.
            network.flush_pieces()?;
        }
        let Transfers { open, limits, .. } = network.transfers();
        let transfer = &mut open[key];
        transfer.pieces += 1;
        transfer.rest.local = rest.local.wrapping_add(piece.len);
        transfer.rest.remote.offset += piece.len;
        transfer.rest.len -= piece.len;
        if transfer.rest.len == 0 {
            return Ok(true);
        }
        if transfer.striped {
            transfer.rail = (rail + 1) % limits.rails;
        }
    }
}

/// # Safety
/// The local bytes may be used for as long as the result says.
#[inline]
unsafe fn start_piece<N: Network>(
    network: &mut N,
    mut piece: Span,
    rail: usize,
    mut handle: Option<Handle<N>>,
    mut pending: Pending,
) -> Result<Posted> {
    let Span { is_put, remote: Remote { rank: peer, .. }, local, len, has_device } = piece;
    if !network.has_room(rail, &piece)? {
        return Ok(Posted::Retry);
    }
    let is_inline = is_put && !has_device && len <= network.inline_limit(rail);
    let transfers = network.transfers();
    let bounces = !is_inline && transfers.must_bounce(handle);
    if is_inline {
        handle = None;
    } else if bounces {
        // SAFETY: the caller's promise; a buffer that was taken is ours, and large enough.
        let buffer = unsafe {
            match is_put {
                true => (transfers.buffer(peer, len, &mut pending))
                    .inspect(|buffer| Body::new(local, len).copy_to(buffer.start)),
                false => transfers.buffer_for(peer, local, len, &mut pending),
            }
        };
        let Some(buffer) = buffer else { return Ok(Posted::Retry) };
        piece.local = buffer.start;
        handle = Some(buffer.handle);
        transfers.counts.bounced += 1;
        transfers.counts.bounced_bytes += len as u64;
    }
    // SAFETY: the caller's promise; a bounce buffer is kept until `pending` is completed.
    unsafe { network.post(piece, rail, handle, pending) }?;
    Ok(if is_inline || is_put && bounces { Posted::Copied } else { Posted::Borrowed })
}
