//! Telling the launcher that this process has ended well, which can be done only once.
//!
//! MPI may need the launcher after Gasline has finished, and `gasnet_exit` may come with no
//! `MPI_Finalize`. MPICH, from 4.2, even puts off its own signing off to an exit handler. So in a
//! process with MPI it is put off to the very end, and stands for both.

use std::sync::{Arc, Mutex};

use crate::job::lock;
use crate::job::mpi::Mpi;
use crate::job::store::Store;

/// The store that has yet to be finalised, and the process that is to do it: not a child of it.
static DUE: Mutex<Option<(u32, Arc<dyn Store>)>> = Mutex::new(None);

/// Called when this rank has left the job in good order.
pub fn begin(store: Arc<dyn Store>) {
    if Mpi::now() == Mpi::Absent {
        return store.finalize();
    }
    *lock(&DUE) = Some((std::process::id(), store));
}

/// Called as the process ends.
pub fn complete() {
    if let Some((_, store)) = lock(&DUE).take_if(|(process, _)| *process == std::process::id()) {
        store.finalize();
    }
}
