//! The Gasline conduit over libfabric.
//!
//! Each channel opens two reliable-datagram endpoints on one device: one for messages, and one for
//! put, get and atomics, so that bulk data never queues ahead of a message. `rules` says how
//! providers differ.

mod atomic;
mod control;
mod data;
mod domain;
mod endpoint;
mod info;
mod library;
mod memory;
mod nameplate;
mod network;
mod order;
mod pair;
mod provider;
mod reach;
mod rules;
mod sockets;
mod terms;

use std::time::{Duration, Instant};

use gasline_conduit::{
    Body, Conduit, Driver, Error, Placement, Rank, Rdma, Result, Setup, Sink, Sleep, TICK,
};

pub use crate::library::expect_ranks;
use crate::network::Network;
pub use crate::provider::{channels_for_nics, has_own_adapter};

/// The ofi conduit.
pub const DRIVER: Driver = Driver { name: "ofi", probe: provider::probe, open };

/// How long a failure is kept back. A peer that ends, normally or not, breaks its connections
/// before the launcher can say why, and the launcher's account is the better one.
const GRACE: Duration = Duration::from_secs(1);

fn open(setup: Setup<'_>) -> Result<Box<dyn Conduit>> {
    let network = Network::open(setup)?;
    let max_message = network.max_message;
    let is_poll_cheap = network.is_poll_cheap();
    Ok(Box::new(Ofi { max_message, is_poll_cheap, network: Some(network), failure: None }))
}

struct Ofi {
    max_message: usize,
    is_poll_cheap: bool,
    /// `None` once closed.
    network: Option<Network>,
    /// The first failure, and when to report it.
    failure: Option<(Error, Instant)>,
}

impl Ofi {
    /// Runs `work`, or gives `idle` if the network has closed or has only just failed.
    #[inline]
    fn attempt<T>(&mut self, idle: T, work: impl FnOnce(&mut Network) -> Result<T>) -> Result<T> {
        match (&self.failure, &mut self.network) {
            (None, Some(network)) => match work(network) {
                Ok(outcome) => return Ok(outcome),
                Err(error) => self.failure = Some((error, Instant::now() + GRACE)),
            },
            (Some((error, due)), _) if Instant::now() >= *due => return Err(error.clone()),
            _ => {}
        }
        Ok(idle)
    }
}

impl Conduit for Ofi {
    fn max_message(&self, _: Rank) -> usize {
        self.max_message
    }

    fn is_poll_cheap(&self) -> bool {
        self.is_poll_cheap
    }

    fn try_send(&mut self, peer: Rank, head: &[u8], body: Body<'_>) -> Result<bool> {
        self.attempt(false, |network| network.try_send(peer, head, body))
    }

    fn flush(&mut self) -> Result<()> {
        self.attempt((), |network| network.data.flush())
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        self.attempt(false, |network| network.poll(sink))
    }

    fn prepare_sleep(&mut self) -> Result<Sleep> {
        let nap = Sleep::Until { readable: Vec::new(), timeout: Some(TICK) };
        self.attempt(nap, Network::prepare_sleep)
    }

    fn is_drained(&self) -> bool {
        self.network.as_ref().is_none_or(Network::is_drained)
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(&mut self.network.as_mut()?.data)
    }

    fn placement(&self) -> Placement {
        self.network.as_ref().map(|network| network.placement.clone()).unwrap_or_default()
    }

    fn warnings(&self) -> Vec<String> {
        self.network.as_ref().map(|network| network.warnings.clone()).unwrap_or_default()
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        self.network.as_ref().map(Network::counters).unwrap_or_default()
    }

    fn waiting_for(&self) -> Vec<String> {
        self.network.as_ref().map(Network::waiting_for).unwrap_or_default()
    }

    fn close(&mut self) {
        if let Some(network) = self.network.take() {
            network.close();
        }
    }
}

impl Drop for Ofi {
    fn drop(&mut self) {
        self.close();
    }
}
