//! A PGAS communication runtime in the style of GASNet-EX.
//!
//! A job is several copies of one program, called ranks. Each owns a segment of memory that the
//! others read and write without its help, and runs handlers for the messages that they send it.
//!
//! ```
#![doc = include_str!("../examples/ring.rs")]
//! ```
//!
//! Run that with `gasline run -n 4 PROGRAM`, or by itself as a job of one rank.
//!
//! | To | Use |
//! |---|---|
//! | start and end | [`run`], [`Builder`], [`World`] |
//! | share memory | [`Team::alloc`], [`Shared`], [`Atomic`]; on one rank alone, [`GlobalBox`] |
//! | read and write it | [`GlobalPtr`], [`GlobalSlice`]; without blocking, [`scope`] and [`Transfer`] |
//! | compute on it in place | [`Shared::with_local`], [`Local`] |
//! | run code on another rank | [`Team::handler`], [`Handler`], [`Message`] |
//! | run code there that communicates | [`Team::task`], [`Task`], [`Team::task_scope`] |
//! | keep a value on each rank, or a table over all | [`Object`], [`DistMap`] |
//! | send many small messages | [`Batch`], [`Aggregator`], [`Updater`], [`World::quiesce`] |
//! | synchronise and reduce | [`Team`]; without blocking, [`Reply`] |
//! | spread an array over the ranks | [`Team::array`], [`DistArray`]; with halos, [`Grid`] |
//! | share the memory of GPUs | [`Team::alloc_device`], [`DeviceSegment`], [`Block`] |
//! | test on several ranks | [`test()`], [`Test`] |
//!
//! Safe code never holds a reference to memory that another rank may write. Shared data is plain
//! data ([`bytemuck::Pod`]) and is copied in and out, so a race gives stale or mixed values, never
//! undefined behaviour. [`raw`] is the unsafe layer underneath.

#![allow(clippy::needless_doctest_main, reason = "the example is a whole program")]

mod pgas;

#[doc(inline)]
pub use gasline_core::raw;
pub use gasline_core::{Device, DeviceClass, Error, Progress, Rank, Result, WaitMode};
pub use pgas::{
    Aggregator, Atomic, Batch, Block, Boundary, Builder, Counter, DeviceSegment, DeviceSlice,
    DistArray, DistMap, Distribution, Element, GlobalAddress, GlobalBox, GlobalPtr, GlobalSlice,
    Grid, Handler, Integer, Local, MainResult, Message, Number, Object, ReadOnly, Reply, Scope,
    Serde, Shared, Task, Team, Test, Tile, Transfer, Updater, World, run, scope, test, try_scope,
};

#[cfg(doctest)]
#[doc = include_str!("../../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/tasks.md")]
struct Tasks;
