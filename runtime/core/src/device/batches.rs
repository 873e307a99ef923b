//! Deciding when the chunks of staged transfers start, and which transfers share them.

use std::sync::{Arc, Mutex};

use super::Devices;
use super::chunks::{MAX_SPANS, cut};
use crate::event::{Event, Pending, WhenFull};
use crate::gpu::Gpu;
use crate::layout::{Direction, Pair};
use crate::memory::Location;
use crate::sync::lock;

/// A batch holds this many chunks, so that the next is full when there is room for it.
const BATCH_CHUNKS: usize = 4;

/// The transfers that a rank may have started and not finished.
const MAX_TRANSFERS: usize = 64;

#[derive(Default)]
pub(super) struct Batches {
    open: Mutex<Vec<Batch>>,
    /// Each transfer, and each chunk, that this rank has started holds a clone.
    transfers: Arc<()>,
    chunks: Arc<()>,
}

/// Where a transfer goes. `gpu` is that of the local side, unless that is host memory.
#[derive(Clone)]
pub(super) struct Route {
    pub direction: Direction,
    pub at: Location,
    pub gpu: Option<Arc<Gpu>>,
}

/// Later transfers that have joined one which is under way, since they have its route and its event.
/// They share chunks, and so the messages and the waits that each chunk costs.
struct Batch {
    route: Route,
    /// Each of its chunks holds a clone.
    done: Arc<Pending>,
    pairs: Vec<Pair>,
    len: usize,
}

impl Route {
    fn is(&self, other: &Self) -> bool {
        let gpu = |route: &Self| route.gpu.as_ref().map(Arc::as_ptr);
        self.direction == other.direction && self.at == other.at && gpu(self) == gpu(other)
    }
}

impl Batches {
    /// Adds `pairs` to a batch, if one has room.
    fn join(&self, route: &Route, done: &Event, pairs: &[Pair], chunk: usize) -> bool {
        let len: usize = pairs.iter().map(|pair| pair.local.len()).sum();
        let fits = |batch: &&mut Batch| {
            done.is_held_by(&batch.done)
                && batch.route.is(route)
                && batch.len + len <= BATCH_CHUNKS * chunk
                && batch.pairs.len() + pairs.len() <= MAX_SPANS
        };
        let mut open = lock(&self.open);
        let Some(batch) = open.iter_mut().find(fits) else { return false };
        batch.pairs.extend(pairs);
        batch.len += len;
        true
    }

    pub fn has_room(&self) -> bool {
        Arc::strong_count(&self.transfers) <= MAX_TRANSFERS
    }

    /// Counts one more transfer until the result is dropped.
    pub fn count_transfer(&self) -> Arc<()> {
        Arc::clone(&self.transfers)
    }
}

impl Devices {
    /// Starts a transfer.
    ///
    /// # Safety
    /// The local spans may be used until `done` is done, or a put's until `local` is.
    pub(super) unsafe fn stage(
        &'static self,
        route: Route,
        mut pairs: Vec<Pair>,
        done: &mut Event,
        local: Option<&mut Event>,
        when_full: WhenFull<'_>,
    ) -> crate::Result<()> {
        let (batches, (size, window)) = (&self.batches, self.staging.limits());
        let mut has_joined = pairs.is_empty();
        self.wait_for_room(when_full, || {
            has_joined =
                has_joined || (local.is_none() && batches.join(&route, done, &pairs, size));
            has_joined || batches.has_room()
        })?;
        if has_joined {
            return Ok(());
        }
        let done = Arc::new(done.hold());
        let mut local = local.map(|local| Arc::new(local.hold()));
        let batch =
            Batch { route: route.clone(), done: Arc::clone(&done), pairs: Vec::new(), len: 0 };
        lock(&batches.open).push(batch);
        let transfer = batches.count_transfer();
        self.spawn(async move {
            // Every transfer may have one chunk under way, so a large one holds up no other.
            let is_idle = || Arc::strong_count(&done) == 2;
            let has_turn = || is_idle() || Arc::strong_count(&batches.chunks) <= window;
            while !pairs.is_empty() {
                for chunk in cut(pairs, size) {
                    self.until(has_turn).await;
                    let held = (Arc::clone(&batches.chunks), Arc::clone(&done));
                    self.start_chunk(route.clone(), chunk, local.clone(), held);
                }
                local = None;
                let joined = || {
                    let mut open = has_turn().then(|| lock(&batches.open))?;
                    let own = open.iter().position(|it| Arc::ptr_eq(&it.done, &done))?;
                    match open[own].pairs.is_empty() {
                        true => is_idle().then(|| open.swap_remove(own).pairs),
                        false => {
                            open[own].len = 0;
                            Some(std::mem::take(&mut open[own].pairs))
                        }
                    }
                };
                pairs = self.until_some(joined).await;
            }
            drop(transfer);
        });
        Ok(())
    }
}
