//! A conduit's own registered buffers, which are lent to peers.

use std::rc::Rc;

use crate::{Pool, Quota, Rank, Result};

/// A network's registration of a range, which ends when it is dropped.
pub trait Registration {
    /// What a local operation quotes: a descriptor, or local keys.
    type Handle: Copy;

    /// The handle for any part of the range.
    fn handle(&self) -> Self::Handle;
}

/// Registers a new pool of buffers, which outlives the registration.
pub type Registrar<R> = Rc<dyn Fn(&Pool) -> Result<R>>;

/// A registered buffer.
#[derive(Clone, Copy)]
pub struct Buffer<Handle> {
    /// Its first byte.
    pub start: *mut u8,
    /// Its registration's handle.
    pub handle: Handle,
    /// The peer that it was last taken for.
    pub peer: Rank,
}

/// Equal registered buffers, named by index and shared among peers by a [`Quota`]. More are mapped
/// only to replace those that stalled peers hold.
pub struct Buffers<R: Registration> {
    /// Dropped before the pools.
    registrations: Vec<R>,
    pools: Vec<Pool>,
    buffers: Vec<Buffer<R::Handle>>,
    /// The last is the likeliest to be in cache.
    free: Vec<u32>,
    size: usize,
    /// Who holds how many. Indices stay below its [`most`](Quota::most).
    pub quota: Quota,
    registrar: Registrar<R>,
}

impl<R: Registration> Buffers<R> {
    /// Maps and registers the quota's shared number of buffers, of `size` bytes each.
    pub fn new(quota: Quota, size: usize, registrar: &Registrar<R>) -> Result<Self> {
        let registrar = registrar.clone();
        let mut this = Self {
            registrations: Default::default(),
            pools: Default::default(),
            buffers: Default::default(),
            free: Default::default(),
            size,
            quota,
            registrar,
        };
        this.add(this.quota.shared())?;
        Ok(this)
    }

    fn add(&mut self, count: u32) -> Result<()> {
        let pool = Pool::new(count, self.size)?;
        let registration = (self.registrar)(&pool)?;
        let first = self.buffers.len() as u32;
        let handle = registration.handle();
        let buffer = |index| Buffer { start: pool.buffer(index), handle, peer: 0 };
        self.buffers.extend((0..count).map(buffer));
        self.free.extend((first..first + count).rev());
        self.registrations.push(registration);
        self.pools.push(pool);
        Ok(())
    }

    /// Where no more memory can be locked, peers wait for the buffers that there are.
    #[cold]
    fn grow(&mut self) -> bool {
        let count = self.buffers.len() as u32;
        let grown = self.add(count.div_ceil(4).min(self.quota.most() - count)).is_ok();
        if !grown {
            self.quota.limit(count as usize);
        }
        grown
    }

    /// The size of each buffer.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether [`take`](Self::take) would give `peer` a buffer.
    #[inline]
    pub fn has_room(&mut self, peer: Rank) -> bool {
        self.quota.admits(peer) && (!self.free.is_empty() || self.grow())
    }

    /// Takes a buffer for an operation on `peer`.
    #[inline]
    pub fn take(&mut self, peer: Rank) -> Option<u32> {
        let index = self.has_room(peer).then(|| self.free.pop())??;
        self.quota.take(peer);
        self.buffers[index as usize].peer = peer;
        Some(index)
    }

    /// Frees a buffer that was taken.
    #[inline]
    pub fn give(&mut self, index: u32) {
        self.quota.give(self.get(index).peer, 1);
        self.free.push(index);
    }

    /// A buffer that was taken.
    #[inline]
    pub fn get(&self, index: u32) -> Buffer<R::Handle> {
        self.buffers[index as usize]
    }

    /// Ends the registrations, but leaves the memory mapped until the buffers are dropped.
    pub fn deregister(&mut self) {
        self.registrations.clear();
    }
}
