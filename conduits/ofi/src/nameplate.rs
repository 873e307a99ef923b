//! Keeps puts, gets and atomics from reaching another job that has taken a dead peer's address.
//!
//! Keys that come from the job's secret do that by themselves. But a provider that chooses keys
//! gives every job the same few, and makes a new connection unasked when one breaks. There each
//! rank registers a word that only it can hold, its *nameplate*. A peer reads that before its first
//! operation, and again whenever the provider has refused one, as it does while it connects.

use std::rc::Rc;

use gasline_conduit::nics::digest;
use gasline_conduit::{Error, Pool, Rank, Result, Setup};
use gasline_libfabric_sys::*;

use crate::domain::Region;
use crate::endpoint::Endpoint;

/// The bytes of a nameplate.
pub const SIZE: usize = size_of::<u64>();

/// What is known of who is at a peer's address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Identity {
    Known,
    Doubted,
    /// Its nameplate is being read. Other operations wait for that.
    Checking,
}

/// This rank's nameplate, and where to find those of the others.
pub struct Nameplates {
    /// Closed before its memory is freed.
    region: Option<Region>,
    _memory: Pool,
    places: Vec<fi_rma_iov>,
    job: u64,
}

impl Nameplates {
    /// Collective.
    pub fn exchange(endpoint: &Rc<Endpoint>, setup: &mut Setup<'_>) -> Result<Self> {
        let job = setup.mark("nameplates");
        let memory = Pool::new(1, SIZE)?;
        // SAFETY: the buffer is aligned, large enough and not yet shared.
        unsafe { memory.buffer(0).cast::<u64>().write(digest((job, setup.rank))) };
        let region = endpoint.registrar("a word of memory", FI_REMOTE_READ)(&memory)?;
        let place = |bytes: &Vec<u8>| {
            let [addr, key] = bytemuck::pod_read_unaligned(bytes);
            fi_rma_iov { addr, len: SIZE, key }
        };
        let all = (setup.allgather)(bytemuck::bytes_of(&[region.address, region.key]))?;
        Ok(Self {
            region: Some(region),
            _memory: memory,
            places: all.iter().map(place).collect(),
            job,
        })
    }

    pub fn place(&self, peer: Rank) -> fi_rma_iov {
        self.places[peer as usize]
    }

    /// Judges the word that was `found` at the peer's [`place`](Self::place).
    pub fn check(&self, peer: Rank, found: u64) -> Result<()> {
        if found == digest((self.job, peer)) {
            return Ok(());
        }
        Err(Error::Peer {
            rank: peer,
            cause: "it has ended, and another job has its address".into(),
        })
    }

    pub fn deregister(&mut self) {
        self.region = None;
    }
}
