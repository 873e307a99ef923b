//! Typed messages to closures on other ranks, one at a time or in batches.

pub mod batch;
pub mod handler;
pub mod message;
pub mod messenger;
pub mod outbox;
pub mod recording;
pub mod route;
