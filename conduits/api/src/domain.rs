//! Registering a client's memory with a network. The runtime decides what is registered, and when.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::{Error, RegionKey, Result, Setup, nics};

/// What this rank's own operations quote for registered memory. Only the conduit reads it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LocalKey(pub [u64; 2]);

/// What the network may do to a range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Read it, for this rank's puts.
    Source,
    /// Read and write it, for this rank's puts and gets.
    Local,
    /// That, and whatever peers ask.
    Remote,
    /// The same with no page pinned, which a domain refuses unless its adapters page on demand.
    OnDemand,
}

/// A registration, which ends when it is dropped.
pub struct Registered {
    /// For peers. Their offsets count from the start of the range.
    pub remote: RegionKey,
    /// For this rank.
    pub local: LocalKey,
    /// The network's own object.
    pub object: Box<dyn Send>,
}

/// How memory outside a segment may be registered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outside {
    /// Not at all.
    Never,
    /// For the length of a transfer.
    EachTime,
    /// Until it is unmapped, if the runtime can learn of that.
    Kept,
}

/// What a [`Domain`] needs and allows.
#[derive(Debug, Clone, Copy)]
pub struct Terms {
    /// How many adapters pin each range. The kernel counts each against the locked-memory limit.
    pub adapters: usize,
    /// Whether that limit applies.
    pub locks_memory: bool,
    /// About the bytes that each of its channels may yet lock for queues.
    pub reserve: usize,
    /// The most bytes in one registration that pins.
    pub largest: usize,
    /// Whether the local side of a transfer is copied unless it is registered.
    pub needs_local_keys: bool,
    /// What may be done with memory outside a segment.
    pub outside: Outside,
}

/// Memory of a GPU.
pub struct DeviceRange<'a> {
    /// Its first byte, which no processor may touch.
    pub address: usize,
    /// Its size.
    pub len: usize,
    /// Whether the GPU is AMD's, and not NVIDIA's.
    pub is_hip: bool,
    /// The number by which its driver knows the GPU.
    pub device: i32,
    /// Makes a dma-buf that holds it, and gives its offset in that; or says why not.
    pub export: &'a dyn Fn() -> std::result::Result<(OwnedFd, usize), String>,
}

/// The adapters of a channel. Channels that can use each other's registrations have the same one.
///
/// Unlike a conduit's, its calls may take long, and are made under no channel's lock.
pub trait Domain: Send + Sync {
    /// They never change.
    fn terms(&self) -> Terms;

    /// Registers a range that is not empty.
    ///
    /// # Safety
    /// The network may use the range's present pages, as `access` says, until the result is dropped.
    unsafe fn register(&self, range: *mut [u8], access: Access) -> Result<Registered>;

    /// Why it cannot register device memory, if that is known without trying.
    fn why_no_devices(&self) -> Option<String> {
        Some("the conduit cannot register device memory".into())
    }

    /// Registers device memory for this rank and its peers, and names the means.
    ///
    /// # Safety
    /// The network may use the range until the result is dropped.
    unsafe fn register_device(&self, _: &DeviceRange<'_>) -> Result<(Registered, &'static str)> {
        Err(Error::Local(self.why_no_devices().unwrap_or_default()))
    }
}

impl Setup<'_> {
    /// The `T` that another channel of this rank has under `name`, or else the one that `open` makes.
    pub fn share<T: Any + Send + Sync>(
        &self,
        name: &str,
        open: impl FnOnce() -> Result<Arc<T>>,
    ) -> Result<Arc<T>> {
        struct Entry {
            identity: u64,
            value: Weak<dyn Any + Send + Sync>,
        }
        static OPEN: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
        let entries = || OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let identity = nics::digest((self.secret, self.rank, name));
        let is_wanted = |entry: &Entry| {
            let value = (entry.identity == identity).then(|| entry.value.upgrade())??;
            value.downcast().ok()
        };
        // A rank opens its channels in order, so the first has nobody to share with.
        if self.channel.index > 0
            && let Some(value) = entries().iter().rev().find_map(is_wanted)
        {
            return Ok(value);
        }
        let value = open()?;
        let weak: Weak<T> = Arc::downgrade(&value);
        entries().push(Entry { identity, value: weak });
        Ok(value)
    }
}
