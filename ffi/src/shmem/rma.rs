//! Puts and gets.

use std::ffi::c_int;

use gasline_core::Rank;
use gasline_core::extension::{Return, profile};
use gasline_core::raw::{self, AtomicOp, Location, Signal, copy};

use super::context::{Context, ContextHandle};
use super::job::Pe;
use super::{Site, bytes_of};
use crate::c;
use crate::error::{OrFail, fail};
use crate::recording::{Inside, Kind};

/// A call that names a PE.
pub struct Access {
    pub pe: &'static Pe,
    pub context: &'static Context,
    pub rank: Rank,
    pub _inside: Inside,
}

impl Access {
    #[inline(always)]
    pub fn begin(site: Site, kind: Kind, context: ContextHandle, target: c_int) -> Self {
        let _inside = site.enter(kind);
        let pe = Pe::get(site);
        if pe.must_poll {
            pe.runtime.poll().or_fail(site);
        }
        let context = pe.contexts.get(context, site);
        Self { pe, context, rank: context.job_rank(site, target), _inside }
    }

    /// For a put of `len` bytes.
    #[inline(always)]
    fn note_put(&self, source: *const u8, len: usize, blocks: bool) {
        profile::note_transfer(self.rank, len);
        if !blocks {
            self.context.note_source(source, len);
        }
    }
}

#[inline(always)]
pub fn returns(blocks: bool) -> Return {
    if blocks { Return::WhenFree } else { Return::AtOnce }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_put(
    destination: usize,
    source: *const u8,
    count: usize,
    target: c_int,
    context: ContextHandle,
    size: usize,
    blocks: bool,
    site: Site,
) {
    let access = Access::begin(site, Kind::Transfer, context, target);
    let len = bytes_of(site, count, size);
    if len > 0 {
        let to = access.pe.locate(site, destination, len, access.rank);
        access.note_put(source, len, blocks);
        // SAFETY: the program keeps the source for as long as the specification says.
        unsafe { access.context.operations.put(to.at, to.range, source, returns(blocks)) }
            .or_fail(site);
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_get(
    destination: *mut u8,
    source: usize,
    count: usize,
    target: c_int,
    context: ContextHandle,
    size: usize,
    blocks: bool,
    site: Site,
) {
    let kind = if blocks { Kind::BlockingGet } else { Kind::Transfer };
    let Access { pe, context, rank, _inside } = Access::begin(site, kind, context, target);
    let len = bytes_of(site, count, size);
    // SAFETY: the source is checked, and the program keeps the destination until the data has come.
    unsafe {
        if len == 0 || pe.space.is_constant(source, len) {
            return copy(destination, source as *const u8, len);
        }
        let from = pe.locate(site, source, len, rank);
        profile::note_transfer(rank, len);
        context.operations.get(destination, from.at, from.range, returns(blocks)).or_fail(site);
    }
}

/// The flag at `address` on the access's PE, and what is to be done to it.
#[inline(always)]
fn signal(
    access: &Access,
    site: Site,
    address: usize,
    value: u64,
    op: c_int,
) -> (Location, Signal) {
    let op = match op as u32 {
        c::SHMEM_SIGNAL_SET => AtomicOp::Set,
        c::SHMEM_SIGNAL_ADD => AtomicOp::Add,
        _ => fail(site, format_args!("sig_op is {op}; give SHMEM_SIGNAL_SET or SHMEM_SIGNAL_ADD")),
    };
    let flag = access.pe.locate_word(site, address, size_of::<u64>(), access.rank);
    (flag.at, Signal { address: flag.range.address, op, value })
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_put_signal(
    destination: usize,
    source: *const u8,
    count: usize,
    flag: usize,
    value: u64,
    op: c_int,
    target: c_int,
    context: ContextHandle,
    size: usize,
    blocks: bool,
    site: Site,
) {
    let access = Access::begin(site, Kind::Transfer, context, target);
    let len = bytes_of(site, count, size);
    let (flag_at, signal) = signal(&access, site, flag, value, op);
    let to = access.pe.locate(site, if len == 0 { flag } else { destination }, len, access.rank);
    access.note_put(source, len, blocks);
    let operations = &access.context.operations;
    // SAFETY: the program keeps the source for as long as the specification says.
    unsafe { operations.put_signal(to.at, to.range, source, flag_at, signal, returns(blocks)) }
        .or_fail(site);
}

/// `count` blocks of `block` elements, with strides in elements.
#[repr(C)]
pub struct Strided {
    pub destination: *mut u8,
    pub source: *mut u8,
    pub destination_stride: isize,
    pub source_stride: isize,
    pub block: usize,
    pub count: usize,
    pub size: usize,
}

/// The blocks of one side of a strided transfer.
#[derive(Clone, Copy)]
pub struct Side {
    pub first: *mut u8,
    /// In bytes.
    pub stride: isize,
    /// The lowest address, and the bytes from there to the end of the highest block.
    pub lowest: usize,
    pub span: usize,
}

impl Strided {
    /// Its destination and its source, if each has `count` blocks, which is not 0.
    pub fn sides(&self, site: Site, count: usize) -> [Side; 2] {
        let side = |(first, elements): (*mut u8, isize)| {
            let stride = elements.checked_mul(self.size as isize)?;
            let last = stride.checked_mul((count - 1).try_into().ok()?)?;
            let span = last.unsigned_abs().checked_add(bytes_of(site, self.block, self.size))?;
            Some(Side {
                first,
                stride,
                lowest: (first as usize).checked_add_signed(last.min(0))?,
                span,
            })
        };
        let cause = "the elements span more than memory holds; check the count and the strides";
        [(self.destination, self.destination_stride), (self.source, self.source_stride)]
            .map(|it| side(it).unwrap_or_else(|| fail(site, cause)))
    }

    /// Gives `start` the transfer between two sides, and where the `remote` one is.
    fn start(
        &self,
        site: Site,
        access: &Access,
        local: Side,
        remote: Side,
        start: impl FnOnce(Location, &raw::Strided<'_>),
    ) {
        let found = access.pe.locate(site, remote.lowest, remote.span, access.rank);
        let element = self.block * self.size;
        profile::note_transfer(access.rank, bytes_of(site, self.count, element));
        let transfer = raw::Strided {
            local: local.first,
            local_strides: &[local.stride],
            address: found.range.address + (remote.first as usize - remote.lowest),
            remote_strides: &[remote.stride],
            element,
            counts: &[self.count],
        };
        start(found.at, &transfer);
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_put_strided(
    strided: &Strided,
    target: c_int,
    context: ContextHandle,
    site: Site,
) {
    let access = Access::begin(site, Kind::Transfer, context, target);
    if strided.count > 0 && strided.block > 0 {
        let [destination, source] = strided.sides(site, strided.count);
        strided.start(site, &access, source, destination, |to, transfer| {
            // SAFETY: the program has the source, which is free on return.
            unsafe { access.context.operations.put_strided(to, transfer) }.or_fail(site);
        });
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_get_strided(
    strided: &Strided,
    target: c_int,
    context: ContextHandle,
    site: Site,
) {
    let access = Access::begin(site, Kind::BlockingGet, context, target);
    if strided.count == 0 || strided.block == 0 {
        return;
    }
    let [destination, source] = strided.sides(site, strided.count);
    if access.pe.space.is_constant(source.lowest, source.span) {
        // SAFETY: the source is checked, and the program has the destination.
        return unsafe {
            copy_blocks(destination, source, strided.block * strided.size, strided.count)
        };
    }
    strided.start(site, &access, destination, source, |from, transfer| {
        // SAFETY: the program has the destination.
        unsafe { access.context.operations.get_strided(from, transfer) }.or_fail(site);
    });
}

/// # Safety
/// Each side has `count` blocks of `len` bytes in this process.
pub unsafe fn copy_blocks(to: Side, from: Side, len: usize, count: usize) {
    for index in 0..count as isize {
        // SAFETY: the caller's promise.
        unsafe {
            copy(to.first.offset(index * to.stride), from.first.offset(index * from.stride), len)
        };
    }
}
