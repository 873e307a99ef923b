//! Aggregated updates of a distributed array, which each element's owner applies.

use std::any::type_name_of_val;
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use gasline_core::extension::lock;
use gasline_pshm::copy;

use super::DistArray;
use crate::checks::check_index;
use crate::messages::message::for_each;
use crate::messages::messenger::Request;
use crate::messages::outbox::Writer;
use crate::messages::route::Route;
use crate::{Error, Result};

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
#[derive(Debug)]
pub struct Updater<'a, T, U> {
    array: &'a DistArray<T>,
    writer: Writer,
    operand: PhantomData<fn(U)>,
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
        let gate = allocation.gate();
        let name = type_name_of_val(&apply);
        let receiver = move |request: &mut Request<'_>, batch: &[u8]| {
            let is_open = lock(&gate);
            if !*is_open {
                return Err(Error::invalid(
                    "it updates an array that is freed or in local mode; finish updaters first",
                ));
            }
            let first = part.address as *mut T;
            let len = part.bytes / size_of::<T>();
            for_each(batch, |Update(offset, operand): Update<U>| {
                assert!(offset < len as u64, "an update is outside this rank's part of the array");
                let mut value = T::zeroed();
                // SAFETY: the element is in the part, of which no slice exists while the gate is open.
                unsafe {
                    let element = first.add(offset as usize).cast();
                    copy((&raw mut value).cast(), element, size_of::<T>());
                    apply(&mut value, operand);
                    copy(element, (&raw const value).cast(), size_of::<T>());
                }
            })?;
            drop(is_open);
            request.reply(&[])
        };
        let index = allocation.team.shared.messenger.add_temporary(receiver);
        let route = Route::agree::<(T, U)>(&allocation.team, name, allocation.id, index)?;
        Ok(Updater { array: self, writer: Writer::new(&route, false), operand: PhantomData })
    }
}

impl<T, U: Pod> Updater<'_, T, U> {
    /// Adds an update of the element at `index`.
    #[inline(always)]
    #[track_caller]
    pub fn update(&mut self, index: usize, operand: U) -> Result<()> {
        check_index("update", index, self.array.layout.len)?;
        let (rank, offset) = self.array.layout.locate(index);
        let update = Update(offset as u64, operand);
        self.writer.push(rank, bytemuck::bytes_of(&update))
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
        self.writer.finish()
    }
}

impl<T, U> Clone for Updater<'_, T, U> {
    fn clone(&self) -> Self {
        Self { array: self.array, writer: self.writer.clone(), operand: PhantomData }
    }
}

impl<T, U> Drop for Updater<'_, T, U> {
    fn drop(&mut self) {
        self.writer.flush_quietly().iter().for_each(|it| self.array.shared.allocation.track(it));
    }
}
