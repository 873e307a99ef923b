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
//! | run code there that communicates | [`Team::task`], [`Task`], [`Team::task_scope`]; with shared memory, [`Proxy`] |
//! | keep a value on each rank, or a table over all | [`Object`], [`DistMap`] |
//! | send many small messages | [`Batch`], [`Aggregator`], [`Updater`], [`Team::quiesce`] |
//! | synchronise and reduce | [`Team`]; without blocking, [`Reply`] |
//! | spread an array over the ranks | [`Team::array`], [`DistArray`]; with halos, [`Grid`] |
//! | share the memory of GPUs | [`Team::alloc_device`], [`DeviceSegment`], [`Block`] |
//! | test on several ranks | [`test()`], [`Test`] |
//!
//! Safe code never holds a reference to memory that another rank may write. Shared data is plain
//! data ([`bytemuck::Pod`]) and is copied in and out, so a race gives stale or mixed values, never
//! undefined behaviour. [`raw`] is the unsafe layer underneath.

#![allow(clippy::needless_doctest_main, reason = "the example is a whole program")]

mod checks;
mod collectives;
mod containers;
mod job;
mod lendable;
mod lock_free;
mod memory;
mod messages;
mod reply;
mod tasks;

#[doc(inline)]
pub use gasline_core::raw;
pub use gasline_core::{Device, DeviceClass, Error, Placed, Progress, Rank, Result, WaitMode};

pub use self::containers::aggregate::Aggregator;
pub use self::containers::array::{DistArray, Distribution, ReadOnly, Updater};
pub use self::containers::grid::{Boundary, Grid, GridLayout, Tile};
pub use self::containers::map::{DistMap, Key};
pub use self::containers::object::Object;
pub use self::job::team::Team;
pub use self::job::testing::{Test, test};
pub use self::job::world::{Builder, MainResult, World, run};
pub use self::memory::atomic::{Atomic, Integer, Number};
pub use self::memory::block::Block;
pub use self::memory::counter::Counter;
pub use self::memory::device::{DeviceSegment, DeviceSlice, Stream};
pub use self::memory::global_box::GlobalBox;
pub use self::memory::pointer::{GlobalAddress, GlobalPtr, GlobalSlice};
pub use self::memory::proxy::{Access, Proxy};
pub use self::memory::shared::{Element, Local, Shared};
pub use self::memory::transfer::{Scope, Transfer, scope, try_scope};
pub use self::messages::batch::Batch;
pub use self::messages::handler::Handler;
pub use self::messages::message::{Message, Serde};
pub use self::reply::Reply;
pub use self::tasks::Task;

#[cfg(doctest)]
#[doc = include_str!("../../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/tasks.md")]
struct Tasks;

#[cfg(doctest)]
#[doc = include_str!("../../docs/grids.md")]
struct Grids;

#[cfg(doctest)]
#[doc = include_str!("../../docs/collectives.md")]
struct Collectives;
