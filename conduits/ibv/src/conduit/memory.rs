//! Memory that is registered on the rails.

use std::rc::Rc;
use std::sync::Arc;

use gasline_conduit::transfer::Pinner;
use gasline_conduit::{Pool, RegionKey, Registrar, Registration, Remote, Result, memlock};

use super::MAX_RAILS;
use super::rail::Rail;
use super::verbs::{Adapter, MemoryRegion, sys};

/// A range's local key on each rail.
pub type Keys = [u32; MAX_RAILS];

/// A range that is registered on some rails.
pub struct Region(Vec<MemoryRegion>);

/// Each rail's adapter, and its port's name.
pub fn adapters(rails: &[Rail]) -> Vec<(Arc<Adapter>, String)> {
    rails.iter().map(|rail| (rail.adapter.clone(), rail.port.to_string())).collect()
}

impl Region {
    /// Registers `range`, which is `what` to the user.
    ///
    /// # Safety
    /// The adapters may read and write the range for as long as the region lives.
    pub unsafe fn new(
        adapters: &[(Arc<Adapter>, String)],
        range: *mut [u8],
        access: u32,
        what: &str,
    ) -> Result<Self> {
        let mut on_rail = Vec::new();
        for (adapter, port) in adapters {
            // SAFETY: the caller's promise.
            let region = unsafe { adapter.register(range, access) }.map_err(|cause| {
                // The kernel counts each rail's registration against the limit.
                let need = range.len() * (adapters.len() - on_rail.len());
                memlock::explain(&format!("register {what} with {port}"), need, cause)
            })?;
            on_rail.push(region);
        }
        Ok(Self(on_rail))
    }

    /// The address of its start, `base`, then a 32-bit key for each rail.
    pub fn key(&self, base: *mut u8) -> RegionKey {
        const { assert!(MAX_RAILS <= 6) };
        let mut words = [base.addr() as u64, 0, 0, 0];
        for (rail, region) in self.0.iter().enumerate() {
            words[1 + rail / 2] |= u64::from(region.remote_key()) << (rail % 2 * 32);
        }
        RegionKey(words)
    }
}

impl Registration for Region {
    type Handle = Keys;

    #[inline]
    fn handle(&self) -> Keys {
        // A piece is registered on its own rail alone.
        std::array::from_fn(|rail| self.0.get(rail).unwrap_or(&self.0[0]).local_key())
    }
}

/// Registers pools of buffers on `rails`.
pub fn registrar(rails: &[Rail]) -> Registrar<Region> {
    let adapters = adapters(rails);
    let access = sys::IBV_ACCESS_LOCAL_WRITE;
    // SAFETY: a pool outlives its registration, and is reached only through pointers.
    Rc::new(move |pool| unsafe { Region::new(&adapters, pool.range(), access, "network buffers") })
}

/// Registers the local side of a piece on one of `rails`.
pub fn pinner(rails: &[Rail]) -> Pinner<Region> {
    let adapters = Vec::from_iter(rails.iter().map(|rail| rail.adapter.clone()));
    Box::new(move |range, rail, is_put| {
        let access = if is_put { 0 } else { sys::IBV_ACCESS_LOCAL_WRITE };
        // SAFETY: the range is lent for as long as the registration lasts.
        Some(Region(vec![unsafe { adapters[rail].register(range, access) }.ok()?]))
    })
}

/// Names registered bytes in a work request.
#[inline]
pub fn part(start: *const u8, len: usize, lkey: u32) -> sys::ibv_sge {
    sys::ibv_sge { addr: start.expose_provenance() as u64, length: len as u32, lkey }
}

/// The address and key by which a rail reaches `place`.
#[inline]
pub fn resolve(place: &Remote, rail: usize) -> (u64, u32) {
    let words = &place.key.0;
    (words[0] + place.offset as u64, (words[1 + rail / 2] >> (rail % 2 * 32)) as u32)
}

/// A pool that belongs to one rail and to no peer, and its registration, which is dropped first.
pub struct RailPool {
    region: Region,
    /// The buffers.
    pub pool: Pool,
}

impl RailPool {
    /// Maps `count` buffers and registers them.
    pub fn new(rail: &Rail, count: u32, size: usize) -> Result<Self> {
        let pool = Pool::new(count, size)?;
        Ok(Self { region: registrar(std::slice::from_ref(rail))(&pool)?, pool })
    }

    /// Names the start of a buffer in a work request.
    #[inline]
    pub fn part(&self, index: u32, len: usize) -> sys::ibv_sge {
        part(self.pool.buffer(index), len, self.region.0[0].local_key())
    }

    /// Names a whole buffer.
    #[inline]
    pub fn whole(&self, index: u32) -> sys::ibv_sge {
        self.part(index, self.pool.buffer_size())
    }
}
