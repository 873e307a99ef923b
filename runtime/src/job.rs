//! The job: starting and ending it, its teams, and waiting until it has nothing left to do.

pub mod activity;
pub mod keeper;
pub mod lifecycle;
pub mod phase;
pub mod quiescence;
pub mod team;
pub mod testing;
pub mod world;
