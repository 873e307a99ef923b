//! Registered memory: the client's regions, and pools of buffers.
//!
//! Nothing else is ever registered. Other memory is copied through a buffer, so no registration
//! can outlive its mapping, and a fork hides none of the client's pages.

use gasline_conduit::{Pool, RegionKey, Remote, Result, memlock};

use super::MAX_RAILS;
use super::rail::Rail;
use super::verbs::{MemoryRegion, sys};

/// A range that is registered on some rails.
pub struct Region {
    base: usize,
    len: usize,
    on_rail: Vec<MemoryRegion>,
}

impl Region {
    /// Registers `range`, which is `what` to the user.
    ///
    /// # Safety
    /// The adapters may read and write the range for as long as the region lives.
    pub unsafe fn new(
        rails: &[Rail],
        range: (*mut u8, usize),
        access: u32,
        what: &str,
    ) -> Result<Self> {
        let mut on_rail = Vec::new();
        for rail in rails {
            // SAFETY: the caller's promise.
            let region = unsafe { rail.adapter.register(range, access) }.map_err(|cause| {
                // The kernel counts each rail's registration against the limit.
                let need = range.1 * (rails.len() - on_rail.len());
                memlock::explain(&format!("register {what} with {}", rail.port), need, cause)
            })?;
            on_rail.push(region);
        }
        Ok(Self { base: range.0.addr(), len: range.1, on_rail })
    }

    /// Whether it covers `len` bytes at `start`.
    #[inline]
    pub fn contains(&self, start: *const u8, len: usize) -> bool {
        len <= self.len && start.addr().wrapping_sub(self.base) <= self.len - len
    }

    /// Names a part of it in a work request.
    #[inline]
    pub fn part(&self, rail: usize, start: *const u8, len: usize) -> sys::ibv_sge {
        let addr = start.expose_provenance() as u64;
        sys::ibv_sge { addr, length: len as u32, lkey: self.on_rail[rail].local_key() }
    }

    /// The base address, then a 32-bit key for each rail.
    pub fn key(&self) -> RegionKey {
        const { assert!(MAX_RAILS <= 6) };
        let mut words = [self.base as u64, 0, 0, 0];
        for (rail, region) in self.on_rail.iter().enumerate() {
            words[1 + rail / 2] |= u64::from(region.remote_key()) << (rail % 2 * 32);
        }
        RegionKey(words)
    }
}

/// The address and key by which a rail reaches `place`.
#[inline]
pub fn resolve(place: &Remote, rail: usize) -> (u64, u32) {
    let words = &place.key.0;
    (words[0] + place.offset as u64, (words[1 + rail / 2] >> (rail % 2 * 32)) as u32)
}

/// A pool and its registration, which is dropped first.
pub struct Buffers {
    region: Region,
    /// The buffers.
    pub pool: Pool,
}

impl Buffers {
    /// Maps `count` buffers and registers them on `rails`.
    pub fn new(rails: &[Rail], count: u32, size: usize) -> Result<Self> {
        let (pool, access) = (Pool::new(count, size)?, sys::IBV_ACCESS_LOCAL_WRITE);
        // SAFETY: the pool outlives the region, and is reached only through pointers.
        let region = unsafe { Region::new(rails, pool.range(), access, "network buffers") }?;
        Ok(Self { region, pool })
    }

    /// Names the start of a buffer in a work request. `rail` counts among those given to `new`.
    #[inline]
    pub fn part(&self, rail: usize, index: u32, len: usize) -> sys::ibv_sge {
        self.region.part(rail, self.pool.buffer(index), len)
    }

    /// Names a whole buffer of a pool that is on one rail.
    #[inline]
    pub fn whole(&self, index: u32) -> sys::ibv_sge {
        self.part(0, index, self.pool.buffer_size())
    }
}

/// A buffer that was taken from [`Bounce`].
#[derive(Clone, Copy)]
pub struct Buffer {
    class: u8,
    index: u32,
}

/// Buffers of several sizes for what this rank sends and fetches.
pub struct Bounce {
    classes: Vec<Buffers>,
    /// Receives bytes that nobody reads.
    sink: Buffers,
}

impl Bounce {
    /// Makes a pool for each count and size. They are in order of size.
    pub fn new(rails: &[Rail], classes: &[(u32, usize)]) -> Result<Self> {
        let classes = classes.iter().map(|(count, size)| Buffers::new(rails, *count, *size));
        Ok(Self { classes: classes.collect::<Result<_>>()?, sink: Buffers::new(rails, 1, 8)? })
    }

    /// The size of the largest buffers.
    #[inline]
    pub fn largest(&self) -> usize {
        self.classes.last().map_or(0, |class| class.pool.buffer_size())
    }

    /// Takes a buffer of the smallest size that holds `len` bytes.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<Buffer> {
        let class = self.classes.iter().position(|class| class.pool.buffer_size() >= len)?;
        Some(Buffer { class: class as u8, index: self.classes[class].pool.take()? })
    }

    /// Frees a buffer.
    #[inline]
    pub fn give(&mut self, buffer: Buffer) {
        self.classes[usize::from(buffer.class)].pool.give(buffer.index);
    }

    /// The start of a buffer.
    #[inline]
    pub fn start(&self, buffer: Buffer) -> *mut u8 {
        self.classes[usize::from(buffer.class)].pool.buffer(buffer.index)
    }

    /// Names the start of a buffer in a work request.
    #[inline]
    pub fn part(&self, rail: usize, buffer: Buffer, len: usize) -> sys::ibv_sge {
        self.classes[usize::from(buffer.class)].part(rail, buffer.index, len)
    }

    /// A place for up to 8 bytes that are fetched only for the effect of fetching them.
    pub fn discard(&self, rail: usize, len: usize) -> sys::ibv_sge {
        self.sink.part(rail, 0, len)
    }
}
