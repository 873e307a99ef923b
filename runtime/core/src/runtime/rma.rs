//! Put, get and atomics.
//!
//! The local side of a strided or vector transfer is all in host memory, or all in one device
//! segment of this rank.

use gasline_conduit::{Atomic, AtomicOp, AtomicType};

use super::Runtime;
use crate::Result;
use crate::event::{Completion, Event};
use crate::layout::{Piece, Strided};
use crate::memory::Location;
use crate::profile::{self, Kind};
use crate::rma::{AtomicDomain, Notice, Signal, Transfer};
use crate::transport::record::Message;

// These two are for the profile, and see a transfer before it is checked.

fn bytes_of_block(block: &Strided<'_>) -> usize {
    block.counts.iter().fold(block.element, |bytes, count| bytes.saturating_mul(*count))
}

fn bytes_of_list(pieces: impl Iterator<Item = Piece>) -> usize {
    pieces.fold(0, |bytes, piece| bytes.saturating_add(piece.len))
}

impl Runtime {
    /// Starts to copy `len` bytes from `source` to `address` in the segment of `to`. The source is
    /// host memory.
    ///
    /// # Safety
    /// `source` is readable until local completion, and the owner of the target range expects it
    /// to change.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn put(
        &'static self,
        to: Location,
        address: usize,
        source: *const u8,
        len: usize,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call = profile::transfer("put", Kind::Transfer, to.rank, || len);
        let transfer = Transfer::put("put", to);
        let range = Piece { address, len };
        // SAFETY: the caller's promise.
        unsafe { self.rma.contiguous_on_host(transfer, source.cast_mut(), range, completion) }
    }

    /// Like [`put`](Self::put), from host memory or a device segment of this rank.
    ///
    /// # Safety
    /// As for `put`.
    #[track_caller]
    pub unsafe fn put_from_any(
        &'static self,
        to: Location,
        address: usize,
        source: *const u8,
        len: usize,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call = profile::transfer("put", Kind::Transfer, to.rank, || len);
        let transfer = Transfer::put("put", to);
        let range = Piece { address, len };
        // SAFETY: the caller's promise.
        unsafe { self.rma.contiguous(transfer, source.cast_mut(), range, completion) }
    }

    /// Like [`put_from_any`](Self::put_from_any), and then changes a flag. The flag never
    /// precedes the data.
    ///
    /// # Safety
    /// As for `put`; and the flag is changed by signals and the processor's atomics only.
    #[track_caller]
    pub unsafe fn put_signal(
        &'static self,
        to: Location,
        address: usize,
        (source, len): (*const u8, usize),
        signal: Signal,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call = profile::transfer("put_signal", Kind::Transfer, to.rank, || len);
        // SAFETY: the caller's promise.
        unsafe { self.rma.put_signal(to, Piece { address, len }, source, signal, completion) }
    }

    /// Starts to copy `len` bytes from `address` in the segment of `from` to `destination`, which
    /// is host memory.
    ///
    /// # Safety
    /// `destination` is writable, and otherwise unused, until completion.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn get(
        &'static self,
        destination: *mut u8,
        from: Location,
        address: usize,
        len: usize,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call = profile::transfer("get", Kind::Transfer, from.rank, || len);
        let transfer = Transfer::get("get", from);
        let range = Piece { address, len };
        // SAFETY: the caller's promise.
        unsafe { self.rma.contiguous_on_host(transfer, destination, range, completion) }
    }

    /// Like [`get`](Self::get), into host memory or a device segment of this rank.
    ///
    /// # Safety
    /// As for `get`.
    #[track_caller]
    pub unsafe fn get_into_any(
        &'static self,
        destination: *mut u8,
        from: Location,
        address: usize,
        len: usize,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call = profile::transfer("get", Kind::Transfer, from.rank, || len);
        let transfer = Transfer::get("get", from);
        let range = Piece { address, len };
        // SAFETY: the caller's promise.
        unsafe { self.rma.contiguous(transfer, destination, range, completion) }
    }

    /// A [`put`](Self::put) that returns when the data is there.
    ///
    /// # Safety
    /// As for `put`.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn put_blocking(
        &'static self,
        to: Location,
        address: usize,
        source: *const u8,
        len: usize,
    ) -> Result<()> {
        let _call = profile::call("put_blocking", Kind::BlockingPut);
        let mut done = Event::new();
        // SAFETY: the caller's promise lasts until the wait ends.
        unsafe { self.put(to, address, source, len, Completion::new(&mut done)) }?;
        self.wait(&done)
    }

    /// A [`get`](Self::get) that returns when the data is here.
    ///
    /// # Safety
    /// As for `get`.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn get_blocking(
        &'static self,
        destination: *mut u8,
        from: Location,
        address: usize,
        len: usize,
    ) -> Result<()> {
        let _call = profile::call("get_blocking", Kind::BlockingGet);
        let mut done = Event::new();
        // SAFETY: the caller's promise lasts until the wait ends.
        unsafe { self.get(destination, from, address, len, Completion::new(&mut done)) }?;
        self.wait(&done)
    }

    /// Starts a strided put. `notice`, if any, is sent as a request once the data is there.
    ///
    /// # Safety
    /// As for [`put`](Self::put), for each element.
    #[inline]
    #[track_caller]
    pub unsafe fn put_strided(
        &'static self,
        to: Location,
        block: &Strided<'_>,
        notice: Option<Message<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call =
            profile::transfer("put_strided", Kind::Transfer, to.rank, || bytes_of_block(block));
        let transfer = Transfer::put("strided put", to);
        // SAFETY: the caller's promise.
        unsafe { self.rma.strided(transfer, block, notice.map(Notice::Request), completion) }
    }

    /// Starts a strided get.
    ///
    /// # Safety
    /// As for [`get`](Self::get), for each element.
    #[inline]
    #[track_caller]
    pub unsafe fn get_strided(
        &'static self,
        from: Location,
        block: &Strided<'_>,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call =
            profile::transfer("get_strided", Kind::Transfer, from.rank, || bytes_of_block(block));
        let transfer = Transfer::get("strided get", from);
        // SAFETY: the caller's promise.
        unsafe { self.rma.strided(transfer, block, None, completion) }
    }

    /// Starts to copy the bytes of the `local` pieces to the `remote` ones, which may be cut
    /// differently. `notice`, if any, is sent as a request once the data is there.
    ///
    /// # Safety
    /// As for [`put`](Self::put), for each piece; and a clone of a list gives the same pieces.
    #[inline]
    #[track_caller]
    pub unsafe fn put_vector(
        &'static self,
        to: Location,
        remote: impl Iterator<Item = Piece> + Clone,
        local: impl Iterator<Item = Piece> + Clone,
        notice: Option<Message<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call = profile::transfer("put_vector", Kind::Transfer, to.rank, || {
            bytes_of_list(local.clone())
        });
        let transfer = Transfer::put("vector put", to);
        // SAFETY: the caller's promise.
        unsafe { self.rma.vector(transfer, local, remote, notice.map(Notice::Request), completion) }
    }

    /// Starts to copy the bytes of the `remote` pieces to the `local` ones.
    ///
    /// # Safety
    /// As for [`get`](Self::get), for each piece; and a clone of a list gives the same pieces.
    #[inline]
    #[track_caller]
    pub unsafe fn get_vector(
        &'static self,
        local: impl Iterator<Item = Piece> + Clone,
        from: Location,
        remote: impl Iterator<Item = Piece> + Clone,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call = profile::transfer("get_vector", Kind::Transfer, from.rank, || {
            bytes_of_list(local.clone())
        });
        let transfer = Transfer::get("vector get", from);
        // SAFETY: the caller's promise.
        unsafe { self.rma.vector(transfer, local, remote, None, completion) }
    }

    /// Like [`put_strided`](Self::put_strided), but the notice is a peer completion: its handler sees
    /// a Medium that is not a request.
    ///
    /// # Safety
    /// As for `put_strided`.
    #[inline]
    #[track_caller]
    pub unsafe fn put_strided_with_peer_completion(
        &'static self,
        to: Location,
        block: &Strided<'_>,
        notice: Option<Message<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call =
            profile::transfer("put_strided", Kind::Transfer, to.rank, || bytes_of_block(block));
        let transfer = Transfer::put("strided put", to);
        // SAFETY: the caller's promise.
        unsafe { self.rma.strided(transfer, block, notice.map(Notice::PeerCompletion), completion) }
    }

    /// The same for [`put_vector`](Self::put_vector).
    ///
    /// # Safety
    /// As for `put_vector`.
    #[inline]
    #[track_caller]
    pub unsafe fn put_vector_with_peer_completion(
        &'static self,
        to: Location,
        remote: impl Iterator<Item = Piece> + Clone,
        local: impl Iterator<Item = Piece> + Clone,
        notice: Option<Message<'_>>,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call = profile::transfer("put_vector", Kind::Transfer, to.rank, || {
            bytes_of_list(local.clone())
        });
        let transfer = Transfer::put("vector put", to);
        // SAFETY: the caller's promise.
        unsafe {
            self.rma.vector(transfer, local, remote, notice.map(Notice::PeerCompletion), completion)
        }
    }

    /// The domain for `ops` on words of type `ty`. It needs no communication.
    pub fn atomic_domain(&self, ty: AtomicType, ops: &[AtomicOp]) -> Result<AtomicDomain> {
        self.rma.atomic_domain(ty, ops)
    }

    /// Starts `atomic` on the word at `address`. The old value goes to `fetched` unless that is null.
    ///
    /// # Safety
    /// `fetched` is null, or writable for one word until completion. Meanwhile the word is used
    /// through this domain alone.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn atomic(
        &'static self,
        domain: AtomicDomain,
        (at, address): (Location, usize),
        atomic: Atomic,
        fetched: *mut u8,
        completion: Completion<'_>,
    ) -> Result<()> {
        let _call = profile::transfer("atomic", Kind::Atomic, at.rank, || atomic.ty.size());
        // SAFETY: the caller's promise.
        unsafe { self.rma.atomic(domain, at, address, atomic, fetched, completion) }
    }
}
