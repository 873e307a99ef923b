//! An adapter for the simulated network, which fails an operation whose keys are wrong or have ended.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gasline_conduit::{
    Access, Domain, Error, LocalKey, Outside, RegionKey, Registered, Remote, Result, Terms,
};

use crate::sync::lock;

/// The registrations of every simulated job, by key.
static LIVE: Mutex<BTreeMap<u64, Range<usize>>> = Mutex::new(BTreeMap::new());

pub struct Adapter {
    /// Channels with the same number reach each other.
    pub network: u64,
    pub is_emulated: bool,
}

struct Key(u64);

impl Drop for Key {
    fn drop(&mut self) {
        lock(&LIVE).remove(&self.0);
    }
}

impl Domain for Adapter {
    fn terms(&self) -> Terms {
        Terms {
            adapters: 1,
            locks_memory: false,
            reserve: 0,
            largest: usize::MAX,
            needs_local_keys: !self.is_emulated,
            outside: Outside::EachTime,
        }
    }

    unsafe fn register(&self, range: *mut [u8], access: Access) -> Result<Registered> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        if access == Access::OnDemand {
            return Err(Error::Local("it pins".into()));
        }
        let key = NEXT.fetch_add(1, Relaxed);
        lock(&LIVE).insert(key, range.addr()..range.addr() + range.len());
        Ok(Registered {
            remote: RegionKey([range.addr() as u64, self.network, key, 0]),
            local: LocalKey([key, self.network]),
            object: Box::new(Key(key)),
        })
    }
}

/// The registered memory that an operation needs until it is complete.
#[derive(Clone, Copy)]
pub struct Uses {
    pub remote_address: usize,
    remote_key: u64,
    local_address: usize,
    local_key: Option<u64>,
    len: usize,
}

impl Adapter {
    pub fn uses(
        &self,
        remote: Remote,
        local_address: usize,
        key: Option<LocalKey>,
        len: usize,
    ) -> Uses {
        let [start, network, remote_key, _] = remote.key.0;
        let is_own = network == self.network && key.is_none_or(|key| key.0[1] == network);
        assert!(is_own, "a key is another adapter's");
        let local_key = key.map(|key| key.0[0]);
        Uses {
            remote_address: start as usize + remote.offset,
            remote_key,
            local_address,
            local_key,
            len,
        }
    }
}

impl Uses {
    pub fn check(&self) {
        let holds = |key, address| {
            lock(&LIVE)
                .get(&key)
                .is_some_and(|it| it.start <= address && address + self.len <= it.end)
        };
        assert!(holds(self.remote_key, self.remote_address), "the remote side is not registered");
        assert!(
            self.local_key.is_none_or(|key| holds(key, self.local_address)),
            "nor is the local"
        );
    }
}
