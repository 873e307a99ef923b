//! What the owner of a box keeps, and what other ranks ask of it.
//!
//! The owner lists the handles to each box, on all ranks. A free makes the address stale at once, but
//! the memory is reused only when the last handle is gone. So a transfer, which needs nothing of the
//! owner, can never land in another allocation.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use bytemuck::{Pod, Zeroable, bytes_of};
use gasline_core::extension::lock;
use gasline_pshm::copy;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Result;
use crate::job::team::Common;
use crate::messages::message::{Wire, with_scratch};
use crate::messages::messenger::Request;

/// Lies just before the elements of a box, so that a neighbour can tell by itself whether an address
/// is stale. It is zeroed when the box is freed.
#[repr(C, align(32))]
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
pub struct Header {
    pub id: u64,
    /// Stands for the type of the elements.
    pub element: u64,
    /// The owner's own address of the first, and the size of all.
    pub start: usize,
    pub bytes: usize,
}

impl Header {
    /// # Safety
    /// `start` is where a segment is mapped here, and so are a header's bytes before it.
    #[inline]
    pub unsafe fn before(start: *const u8) -> Self {
        let mut header = Self::default();
        fence(Acquire);
        // SAFETY: the caller's promise, and `copy` tolerates races.
        unsafe { copy((&raw mut header).cast(), start.sub(size_of::<Self>()), size_of::<Self>()) };
        fence(Acquire);
        header
    }

    /// # Safety
    /// `start` is that of a box of this rank's.
    unsafe fn put_before(self, start: usize) {
        fence(Release);
        // SAFETY: the caller's promise.
        unsafe {
            copy((start - size_of::<Self>()) as _, (&raw const self).cast(), size_of::<Self>())
        };
        fence(Release);
    }
}

/// The boxes that this rank owns, by identity.
#[derive(Default)]
pub struct Boxes(Mutex<FxHashMap<u64, Block>>);

struct Block {
    addresses: Range<usize>,
    header: Header,
    /// The first has the identity of the box.
    handles: FxHashSet<u64>,
    is_freed: bool,
}

impl Boxes {
    /// Makes a box with one handle, or else returns the size of the largest free block.
    pub fn allocate(
        common: &Common,
        element: u64,
        bytes: usize,
        align: usize,
    ) -> std::result::Result<Header, usize> {
        let offset = size_of::<Header>().max(align);
        let taken = common.memory.take(bytes.saturating_add(offset), align);
        let addresses = taken.map_err(|largest| largest.saturating_sub(offset))?;
        let id = common.memory.new_id(common.messenger.runtime.rank());
        let header = Header { id, element, start: addresses.start + offset, bytes };
        // SAFETY: it is such a box.
        unsafe { header.put_before(header.start) };
        let block =
            Block { addresses, header, handles: FxHashSet::from_iter([id]), is_freed: false };
        lock(&common.boxes.0).insert(id, block);
        Ok(header)
    }

    pub fn serve(common: &Common, request: &mut Request<'_>, bytes: &[u8]) -> Result<()> {
        let order = Order::decode(bytes)?;
        with_scratch(|read| {
            let header = order.obey(common, read);
            read.extend_from_slice(bytes_of(&header));
            if request.wants_reply() { request.reply(read) } else { Ok(()) }
        })
    }
}

pub const OPEN: u64 = 0;
pub const CLOSE: u64 = 1;
pub const CLOSE_AND_FREE: u64 = 2;
pub const READ: u64 = 3;

/// What a rank asks of the owner of a box. The reply has the bytes that were read, and then the header.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Order {
    pub verb: u64,
    pub id: u64,
    pub element: u64,
    pub handle: u64,
    /// The bytes to read. None are if some lie outside the box.
    pub offset: usize,
    pub len: usize,
}

impl Order {
    /// Returns the header as it was before, or zeros if the order names no box that is there.
    pub fn obey(self, common: &Common, read: &mut Vec<u8>) -> Header {
        let mut blocks = lock(&common.boxes.0);
        let found = blocks.get_mut(&self.id).filter(|block| block.header.element == self.element);
        let Some(block) = found else { return Header::default() };
        let Header { start, bytes, .. } = block.header;
        let header = if block.is_freed { Header::default() } else { block.header };
        match self.verb {
            OPEN if !block.is_freed => _ = block.handles.insert(self.handle),
            READ if !block.is_freed && self.offset.saturating_add(self.len) <= bytes => {
                read.resize(self.len, 0);
                // SAFETY: the bytes are in the box, which the lock keeps from being freed.
                unsafe { copy(read.as_mut_ptr(), (start + self.offset) as _, self.len) };
            }
            CLOSE => _ = block.handles.remove(&self.handle),
            CLOSE_AND_FREE => {
                block.handles.remove(&self.handle);
                block.is_freed = true;
                // SAFETY: it is a box of this rank's.
                unsafe { Header::default().put_before(start) };
            }
            _ => {}
        }
        if block.is_freed && block.handles.is_empty() {
            // SAFETY: no handle is left, and each waited for its transfers.
            unsafe { common.memory.give_back(block.addresses.clone()) };
            blocks.remove(&self.id);
        }
        header
    }
}
