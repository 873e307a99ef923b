//! The objects that a program creates and destroys, and names by their addresses.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use gasline_core::extension::lock;

use crate::strict;

/// The places of this many destroyed objects are kept, so that a use of one gets an error.
const MOST_RETIRED: usize = 256;

#[repr(C)]
struct Slot<T> {
    /// What C reads. It is zero once the object is destroyed.
    head: [usize; 2],
    object: Option<T>,
}

pub struct Handles<T> {
    live: Mutex<HashMap<usize, Box<Slot<T>>>>,
    retired: Mutex<VecDeque<Box<Slot<T>>>>,
}

impl<T> Handles<T> {
    pub fn new() -> Self {
        Self { live: Mutex::default(), retired: Mutex::default() }
    }

    /// Returns its handle.
    pub fn add(&self, head: [usize; 2], object: T) -> usize {
        let slot = Box::new(Slot { head, object: Some(object) });
        let handle = &raw const *slot as usize;
        lock(&self.live).insert(handle, slot);
        handle
    }

    /// None if it has been destroyed.
    ///
    /// # Safety
    /// Unless `--strict` is on, [`add`](Self::add) gave the handle, and it was not destroyed long ago.
    /// Nothing destroys it while the result is used.
    #[inline(always)]
    pub unsafe fn get(&self, handle: usize) -> Option<&T> {
        if strict::is_on() && !self.is_live(handle) {
            return None;
        }
        // SAFETY: the caller's promise.
        unsafe { &*(handle as *const Slot<T>) }.object.as_ref()
    }

    #[cold]
    fn is_live(&self, handle: usize) -> bool {
        lock(&self.live).contains_key(&handle)
    }

    /// None if it has been destroyed, or was never made.
    pub fn remove(&self, handle: usize) -> Option<T> {
        let slot = lock(&self.live).remove(&handle)?;
        self.retire(slot)
    }

    pub fn remove_where(&self, is_meant: impl Fn(&T) -> bool) -> Vec<T> {
        let mut live = lock(&self.live);
        let meant = live.extract_if(|_, slot| slot.object.as_ref().is_some_and(&is_meant));
        meant.filter_map(|(_, slot)| self.retire(slot)).collect()
    }

    fn retire(&self, mut slot: Box<Slot<T>>) -> Option<T> {
        slot.head = [0; 2];
        let object = slot.object.take();
        let mut retired = lock(&self.retired);
        retired.truncate(MOST_RETIRED - 1);
        retired.push_front(slot);
        object
    }
}
