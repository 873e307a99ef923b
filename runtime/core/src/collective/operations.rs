//! The operations that a rank knows of, by key.

use rustc_hash::FxHashMap;

use super::messages::Key;
use super::operation::{Operation, Phase};

/// The finished operations that are kept for their buffers.
const MAX_SPARE: usize = 4;

/// A map that a burst has grown past this many entries is given back.
const KEPT_ENTRIES: usize = 1024;

#[derive(Default)]
pub struct Operations {
    /// Usually there is only one, which then costs no hashing.
    first: Option<(Key, Box<Operation>)>,
    others: FxHashMap<Key, Box<Operation>>,
    #[expect(clippy::vec_box, reason = "they move to and from the map without a copy")]
    spare: Vec<Box<Operation>>,
}

impl Operations {
    #[inline]
    pub fn get(&self, key: Key) -> Option<&Operation> {
        match &self.first {
            Some((first, operation)) if *first == key => Some(operation),
            _ => self.others.get(&key).map(Box::as_ref),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &Operation)> {
        let first = self.first.iter().map(|(key, operation)| (key, operation));
        first.chain(&self.others).map(|(key, operation)| (*key, &**operation))
    }

    /// Takes out the operation with this key, or else a blank one.
    #[inline(always)]
    pub fn take(&mut self, key: Key) -> Box<Operation> {
        let first = self.first.take_if(|(first, _)| *first == key).map(|(_, operation)| operation);
        let known = first.or_else(|| (!self.others.is_empty()).then(|| self.take_other(key))?);
        known.or_else(|| self.spare.pop()).unwrap_or_default()
    }

    #[inline(never)]
    fn take_other(&mut self, key: Key) -> Option<Box<Operation>> {
        let operation = self.others.remove(&key);
        if self.others.capacity() > KEPT_ENTRIES + 8 * self.others.len() {
            self.others.shrink_to_fit();
        }
        operation
    }

    /// Puts back one that is unfinished.
    #[inline(always)]
    pub fn put(&mut self, key: Key, mut operation: Box<Operation>) {
        if self.first.is_none() {
            self.first = Some((key, operation));
            return;
        }
        // Any number may be waiting, so they keep no buffers from their last use.
        if operation.phase != Phase::Active {
            operation.trim_buffers(0);
        }
        self.others.insert(key, operation);
    }

    /// Completes one that is finished.
    #[inline(always)]
    pub fn retire(&mut self, mut operation: Box<Operation>) {
        operation.retire();
        if self.spare.len() < MAX_SPARE {
            self.spare.push(operation);
        }
    }
}
