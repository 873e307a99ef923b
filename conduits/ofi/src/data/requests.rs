//! Turns the runtime's puts, gets and atomics into the data endpoint's ops.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use gasline_conduit::transfer::{self, Pending, Span, Transfers};
use gasline_conduit::{
    Atomic, AtomicOp, AtomicType, Body, Domain, LocalKey, Posted, Rdma, Remote, Result, Ticket,
};

use super::{Data, STAGE, Work};
use crate::atomic;
use crate::domain::Region;
use crate::memory::descriptor;
use crate::rules::Atomics;

/// Where RMA is emulated, puts of up to this many bytes share a write too, each from its own source.
const MAX_MERGED: usize = 256 << 10;

impl transfer::Network for Data {
    type Registration = Region;

    fn transfers(&mut self) -> &mut Transfers<Region> {
        &mut self.transfers
    }

    fn has_room(&mut self, _: usize, span: &Span) -> Result<bool> {
        self.has_op(span.remote.rank)
    }

    unsafe fn post(
        &mut self,
        Span { is_put, remote, local, len, has_device }: Span,
        _: usize,
        descriptor: Option<*mut c_void>,
        pending: Pending,
    ) -> Result<()> {
        let local = (local, descriptor.unwrap_or(null_mut()));
        let may_merge = is_put
            && !has_device
            && self.max_sources > 1
            && (STAGE + 1..=MAX_MERGED).contains(&len);
        if may_merge && self.join_sources(remote, (local, len), pending) {
            return Ok(());
        }
        let work =
            if is_put { Work::Write { from: local, len } } else { Work::Read { to: local, len } };
        let index = self.new_op(remote, len, pending, |_| work);
        self.ops[index as usize].has_device = has_device;
        let due = if may_merge { self.open.replace(index) } else { Some(index) };
        due.map_or(Ok(()), |index| self.start(index))
    }
}

impl Rdma for Data {
    fn domain(&self) -> Arc<dyn Domain> {
        self.memory.clone()
    }

    unsafe fn try_put(
        &mut self,
        to: Remote,
        source: *const u8,
        len: usize,
        key: Option<LocalKey>,
        ticket: Ticket,
    ) -> Result<Posted> {
        if len > self.stage_room() {
            let span =
                Span { is_put: true, remote: to, local: source.cast_mut(), len, has_device: false };
            // SAFETY: the caller's promise; a put only reads.
            return unsafe { transfer::start(self, span, key.map(descriptor), ticket) };
        }
        // A small put waits in a stage for others to the same peer, until the flush.
        let mut place = self.join_open(to, len, Pending::of(ticket));
        if place.is_none() && self.has_op(to.rank)? {
            self.flush()?;
            let index = self.new_op(to, len, Pending::of(ticket), |from| Work::Write { from, len });
            (self.open, place) = (Some(index), Some(self.stage(index).0));
        }
        let Some(place) = place else { return Ok(Posted::Retry) };
        // SAFETY: the caller's promise; the bytes fit in the stage, which is not yet posted.
        unsafe { Body::new(source, len).copy_to(place) };
        Ok(Posted::Copied)
    }

    unsafe fn try_get(
        &mut self,
        remote: Remote,
        local: *mut u8,
        len: usize,
        key: Option<LocalKey>,
        ticket: Ticket,
    ) -> Result<Posted> {
        let span = Span { is_put: false, remote, local, len, has_device: false };
        // SAFETY: the caller's promise.
        unsafe { transfer::start(self, span, key.map(descriptor), ticket) }
    }

    unsafe fn try_device(
        &mut self,
        span: Span,
        key: Option<LocalKey>,
        ticket: Ticket,
    ) -> Result<Posted> {
        // SAFETY: the caller's promise.
        unsafe { transfer::start(self, span, key.map(descriptor), ticket) }
    }

    fn is_emulated(&self) -> bool {
        self.endpoint.info.rules.emulates_rma.0
    }

    /// `ofi_rxd` can queue a read's answer ahead of a write that has lower sequence numbers. The answer
    /// then holds places in the window that the write needs, for ever (`rxd_progress_tx_list`).
    fn serves_gets(&self) -> bool {
        !self.endpoint.info.provider().ends_with("ofi_rxd")
    }

    /// Nothing orders one endpoint's traffic against another's, nor is order asked of a shared one.
    fn orders_message_after_put(&self, _: usize) -> bool {
        false
    }

    fn has_atomic(&self, ty: AtomicType, op: AtomicOp) -> bool {
        atomic::is_supported(&self.endpoint.domain, ty, op)
    }

    fn offloads_atomics(&self) -> bool {
        self.endpoint.info.rules.atomics.0 == Atomics::Adapter
    }

    unsafe fn try_atomic(
        &mut self,
        at: Remote,
        atomic: Atomic,
        fetched: *mut u8,
        ticket: Ticket,
    ) -> Result<Posted> {
        if !self.has_op(at.rank)? {
            return Ok(Posted::Retry);
        }
        let work = |_| Work::Atomic { atomic, fetched };
        let index = self.new_op(at, atomic.ty.size(), Pending::of(ticket), work);
        self.start(index).map(|()| Posted::Borrowed)
    }
}
