//! The conduit for jobs on one host. Shared memory carries everything, so it has no peers.

use gasline_conduit::{
    Body, Conduit, Driver, Error, MIN_MESSAGE, Probe, Rank, Result, Setup, Sink, Sleep,
};

/// The smp conduit.
pub const DRIVER: Driver = Driver { name: "smp", probe, open };

fn probe() -> Result<Probe> {
    Ok(Probe {
        detail: "shared memory; one host only".into(),
        accelerated: false,
        nics: 1,
        affordable_channels: 1,
    })
}

fn open(setup: Setup<'_>) -> Result<Box<dyn Conduit>> {
    match setup.hosts.iter().position(|host| *host != setup.hosts[0]) {
        None => Ok(Box::new(Smp)),
        Some(rank) => Err(Error::Local(format!(
            "the smp conduit needs one host, but ranks 0 and {rank} are on two; \
             leave out --conduit, or choose udp, ofi or ibv"
        ))),
    }
}

struct Smp;

impl Conduit for Smp {
    fn max_message(&self, _: Rank) -> usize {
        MIN_MESSAGE
    }

    fn try_send(&mut self, peer: Rank, _: &[u8], _: Body<'_>) -> Result<bool> {
        Err(Error::Peer { rank: peer, cause: "the smp conduit reaches neighbours only".into() })
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self, _: &mut dyn Sink) -> Result<bool> {
        Ok(false)
    }

    fn prepare_sleep(&mut self) -> Result<Sleep> {
        Ok(Sleep::Until { readable: Vec::new(), timeout: None })
    }

    fn is_drained(&self) -> bool {
        true
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}
