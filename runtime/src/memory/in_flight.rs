//! The transfers from this rank to some memory that no borrow of it accounts for.

use std::sync::Mutex;

use gasline_core::extension::{EventExtension, Locate, lock};

use crate::Result;
use crate::job::lifecycle::Hold;
use crate::raw::{Event, Runtime};

#[derive(Debug, Default)]
pub struct InFlight(Mutex<Vec<Event>>);

impl InFlight {
    #[inline]
    pub fn track(&self, event: &Event) {
        if !event.is_done() {
            let mut events = lock(&self.0);
            if events.len() == events.capacity() {
                events.retain(|event| !event.is_done());
                // Room for as many again, so that the scan is paid for.
                let left = events.len();
                events.reserve(left);
            }
            events.push(event.clone());
        }
    }

    /// Those that are not complete.
    pub fn events(&self) -> Vec<Event> {
        let mut events = lock(&self.0);
        events.retain(|event| !event.is_done());
        events.clone()
    }

    #[track_caller]
    pub fn wait(&self, runtime: &'static Runtime) -> Result<()> {
        self.events().iter().try_for_each(|event| runtime.wait(event)).here()
    }

    /// For a handle that is dropped: keeps the memory alive until they are complete.
    pub fn outlive(&self, hold: &Hold) {
        self.events().iter().for_each(|event| event.keep(hold.clone()));
    }
}
