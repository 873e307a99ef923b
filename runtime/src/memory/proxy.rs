//! Handles by which tasks, handlers and threads reach shared memory without borrowing it.

use std::ops::Deref;
use std::sync::Arc;

use crate::Result;
use crate::job::lifecycle::Hold;
use crate::memory::allocation::Allocation;
use crate::memory::gate::{Gate, Pass};

/// A second way to a [`Shared`](crate::Shared), a [`DistArray`](crate::DistArray) or a
/// [`Grid`](crate::Grid), which a task, a handler or a thread may own and clone. It keeps the memory
/// alive, but unlike an `Arc` it forbids neither `with_local` nor `free`.
///
/// To name one in a message, put it in an [`Object`](crate::Object).
///
/// ```
/// gasline::run(|world| {
///     let mut squares = world.array::<usize>(10, gasline::Distribution::Block)?;
///     let proxy = squares.proxy();
///     let read = world.task(move |_, _, index: usize| {
///         let proxy = proxy.clone();
///         async move { Ok(proxy.access()?.get(index)?) }
///     })?;
///     squares.for_each_local(|index, square| *square = index * index)?;
///     assert_eq!(read.call(0, &9)?, 81);
///     Ok(squares.free()?)
/// });
/// ```
#[derive(Debug)]
pub struct Proxy<C>(Arc<Inner<C>>);

#[derive(Debug)]
struct Inner<C> {
    container: C,
    gate: Arc<Gate>,
    hold: Hold,
}

/// Dereferences to what a [`Proxy`] stands for. While it lives, `with_local`, `read_only` and `free`
/// wait, so drop it soon.
///
/// ```
/// gasline::run(|world| {
///     let proxy = world.alloc::<u8>(1)?.proxy();
///     let bytes = proxy.access()?;
///     bytes.local().put(&[7])?;
///     assert_eq!(bytes.local().to_vec()?, [7]);
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct Access<'a, C> {
    container: &'a C,
    _pass: Pass<'a>,
}

impl<C> Proxy<C> {
    /// `container` is made of an [alias](Allocation::alias) of `allocation`.
    pub(crate) fn new(container: C, allocation: &Allocation) -> Self {
        let gate = Arc::clone(allocation.gate());
        gate.note_use();
        Self(Arc::new(Inner { container, gate, hold: allocation.hold().clone() }))
    }

    /// Gives access to the memory. While the members are in `with_local` or `read_only`, it waits
    /// until they have left.
    ///
    /// # Errors
    /// [`Error::Released`](crate::Error::Released) if the memory has been freed or its
    /// [`Local`](crate::Local) dropped, and
    /// [`Error::StillLocal`](crate::Error::StillLocal) if it would have to wait in a handler, or on
    /// the thread that runs the kernel.
    #[track_caller]
    pub fn access(&self) -> Result<Access<'_, C>> {
        let Inner { container, gate, hold } = &*self.0;
        Ok(Access { container, _pass: gate.pass("access", hold)? })
    }
}

impl<C> Clone for Proxy<C> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<C> Deref for Access<'_, C> {
    type Target = C;

    #[inline]
    fn deref(&self) -> &C {
        self.container
    }
}
