//! Aggregated updates of a distributed array, which each element's owner applies.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of};
use gasline_core::extension::profile::{self, Kind};
use gasline_pshm::copy;

use super::DistArray;
use super::bulk::{AHEAD, prefetch};
use super::layout::Layout;
use crate::Result;
use crate::checks::check_index;
use crate::job::lifecycle::{Birth, Hold, Revival};
use crate::memory::allocation::Part;
use crate::memory::gate::Gate;
use crate::messages::message::{take, with_scratch};
use crate::messages::messenger::{RESULTS, Request, stray};
use crate::messages::outbox::{Order, Writer};
use crate::messages::recording::Caller;
use crate::messages::route::{Route, Signature};

/// An element's offset on its owner, and the operand.
#[repr(C, packed)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Update<U>(u64, U);

/// Changes elements of a [`DistArray`] by sending their owners small operands `U` in batches.
///
/// Updates are atomic with each other, but race with puts and gets until they are known to be done.
/// A clone has batches of its own: give one to each thread. The collective calls cover them all.
///
/// ```
/// use gasline::Distribution;
///
/// gasline::run(|world| {
///     let counts = world.array::<u64>(10, Distribution::Cyclic)?;
///     let mut add = counts.updater(|count, amount: u64| *count += amount)?;
///     (0..1000).try_for_each(|number| add.update(number % 10, 2))?;
///     add.finish()?;
///     assert_eq!(counts.get(3)?, 200 * u64::from(world.size()));
///     Ok(())
/// });
/// ```
///
/// # Errors
/// An index outside the array is refused, and so is any once the updater or the array has been freed.
#[derive(Debug)]
pub struct Updater<'a, T, U> {
    writer: Writer,
    layout: Layout,
    gate: Arc<Gate>,
    array: Hold,
    borrow: PhantomData<&'a ()>,
    types: PhantomData<fn(U) -> T>,
}

/// Applies a batch to this rank's part, and gives `before` each element as it was.
///
/// # Safety
/// The caller has the gate's right to update.
#[inline(always)]
unsafe fn apply_batch<T: Pod, U: Pod>(
    part: Part,
    batch: &[u8],
    apply: &impl Fn(&mut T, U),
    mut before: impl FnMut(&T),
) -> Result<()> {
    let first = part.address as *mut T;
    let len = part.bytes / size_of::<T>();
    let updates: &[Update<U>] = bytemuck::try_cast_slice(batch).map_err(|_| stray())?;
    for (position, &Update(offset, operand)) in updates.iter().enumerate() {
        if let Some(&Update(later, _)) = updates.get(position + AHEAD) {
            prefetch(first.wrapping_add(later as usize));
        }
        assert!(offset < len as u64, "an update is outside this rank's part of the array");
        let mut value = T::zeroed();
        // SAFETY: the element is in the part, of which no slice exists while updates are allowed.
        unsafe {
            let element = first.add(offset as usize).cast();
            copy((&raw mut value).cast(), element, size_of::<T>());
            before(&value);
            apply(&mut value, operand);
            copy(element, (&raw const value).cast(), size_of::<T>());
        }
    }
    Ok(())
}

impl<T: Pod> DistArray<T> {
    /// Collective: makes an updater, in which the owner of an element gives it and an operand to
    /// `apply`. That runs as a [`Handler`](crate::Handler) does.
    #[track_caller]
    pub fn updater<U, F>(&self, apply: F) -> Result<Updater<'_, T, U>>
    where
        U: Pod,
        F: Fn(&mut T, U) + Send + Sync + 'static,
    {
        let allocation = &self.shared.allocation;
        let part = allocation.own_part();
        let gate = Arc::clone(allocation.gate());
        let signature = Signature { array: allocation.id, ..Signature::of::<(T, U), _>(&apply) };
        let apply = Arc::new(apply);
        let receiver = move |request: &mut Request<'_>, batch: &[u8]| {
            if request.has(RESULTS) {
                return with_scratch(|old| {
                    let keep = |value: &T| old.extend_from_slice(bytes_of(value));
                    // SAFETY: the right is present.
                    let fetch = |(): &mut ()| unsafe { apply_batch(part, batch, &*apply, keep) };
                    // The sender has a pass of its own gate, so no member's is closed.
                    gate.updates.if_present(fetch).ok_or_else(stray)??;
                    request.reply(old)
                });
            }
            let apply = Arc::clone(&apply);
            // SAFETY: a change is given the right.
            gate.updates.change(batch, move |(), batch| unsafe {
                apply_batch(part, batch, &*apply, |_| ())
            })?;
            request.reply(&[])
        };
        let birth = Birth::new(&allocation.team, Revival::Never);
        let route = Route::register(birth, "updater", signature, receiver)?;
        Ok(Updater {
            writer: Writer::new(&route, Order::Any, Some(allocation.hold().clone())),
            layout: self.layout,
            gate: Arc::clone(allocation.gate()),
            array: allocation.hold().clone(),
            borrow: PhantomData,
            types: PhantomData,
        })
    }
}

impl<T, U: Pod> Updater<'_, T, U> {
    /// Adds an update of the element at `index`.
    #[inline(always)]
    #[track_caller]
    pub fn update(&mut self, index: usize, operand: U) -> Result<()> {
        check_index("update", index, self.layout.len)?;
        let (rank, offset) = self.layout.locate(index);
        self.writer.push(Caller::here("update"), rank, [bytes_of(&Update(offset as u64, operand))])
    }

    /// Applies each operand at its index, with few messages and after this updater's earlier updates.
    /// Returns each element as it was just before. If an index is refused, none is applied.
    ///
    /// ```
    /// gasline::run(|world| {
    ///     let parents = world.array::<u32>(8, gasline::Distribution::Cyclic)?;
    ///     let claim = parents.updater(|parent, by: u32| *parent = by.max(*parent))?;
    ///     let before = claim.fetch_update(&[(5, world.rank() + 1)])?;
    ///     assert_eq!(world.sum(u32::from(before == [0]))?, 1);
    ///     Ok(())
    /// });
    /// ```
    #[track_caller]
    pub fn fetch_update(&self, updates: &[(usize, U)]) -> Result<Vec<T>>
    where
        T: Pod,
    {
        let _call = profile::call("fetch_update", Kind::Transfer);
        let _pass = self.gate.pass("fetch_update", &self.array)?;
        self.writer.wait()?;
        self.writer.route().call_many(
            updates,
            |&(index, operand), batches| {
                check_index("fetch_update", index, self.layout.len)?;
                let (rank, offset) = self.layout.locate(index);
                batches.next(rank).extend_from_slice(bytes_of(&Update(offset as u64, operand)));
                Ok(())
            },
            take,
        )
    }

    /// Ends its borrow of the array, so that a task can own it or a clone. Updates that come while
    /// the members are in `with_local` or `read_only` then take effect when that returns.
    pub fn detach(self) -> Updater<'static, T, U> {
        let Self { writer, layout, gate, array, types, .. } = self;
        gate.note_use();
        Updater { writer, layout, gate, array, borrow: PhantomData, types }
    }

    /// Sends what has been held back.
    #[track_caller]
    pub fn flush(&mut self) -> Result<()> {
        self.writer.flush()
    }

    /// Collective: returns when every member's updates so far are done.
    #[track_caller]
    pub fn quiesce(&mut self) -> Result<()> {
        self.writer.quiesce()
    }

    /// Collective: waits as [`quiesce`](Self::quiesce) does, and drops the closure.
    #[track_caller]
    pub fn finish(self) -> Result<()> {
        self.writer.route().free("finish")
    }
}

impl<T, U> Clone for Updater<'_, T, U> {
    fn clone(&self) -> Self {
        Self {
            writer: self.writer.clone(),
            gate: Arc::clone(&self.gate),
            array: self.array.clone(),
            ..*self
        }
    }
}
