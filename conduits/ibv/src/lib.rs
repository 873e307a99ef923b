//! The Gasline conduit over InfiniBand and RoCE verbs. `docs/ibv.md` describes the protocol.

use gasline_conduit::Driver;

#[cfg(feature = "ibv")]
mod conduit;

/// The ibv conduit.
#[cfg(feature = "ibv")]
pub const DRIVER: Driver = Driver { name: "ibv", probe: conduit::probe, open: conduit::open };

#[cfg(feature = "ibv")]
pub use conduit::channels_for_nics;

/// Stands in for the function of the conduit that this build leaves out.
#[cfg(not(feature = "ibv"))]
pub fn channels_for_nics(_: gasline_conduit::Setup<'_>) -> gasline_conduit::Result<usize> {
    left_out()
}

/// The ibv conduit, which this build leaves out.
#[cfg(not(feature = "ibv"))]
pub const DRIVER: Driver = Driver { name: "ibv", probe: left_out, open: |_| left_out() };

#[cfg(not(feature = "ibv"))]
fn left_out<T>() -> gasline_conduit::Result<T> {
    let text = "the ibv conduit was not built; build Gasline with `--features ibv`";
    Err(gasline_conduit::Error::Local(text.into()))
}
