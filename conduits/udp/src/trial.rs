//! Connects to a few ranks at the start, so that a host which cannot be reached is named then.

use std::time::{Duration, Instant};

use gasline_conduit::trial::{self, FIRST_ROUND, Failure};
use gasline_conduit::{Conduit, Error, Rank, Result, Setup, Sink, Ticket};

use crate::conduit::Udp;
use crate::directory::published_addresses;

/// Keeps the lines for the log. No rank sends a message until all have opened.
#[derive(Default)]
struct Log(Vec<String>);

impl Sink for Log {
    fn message(&mut self, _: Rank, _: &[u8]) {}

    fn completed(&mut self, _: Ticket) {}

    fn log(&mut self, line: String) {
        self.0.push(line);
    }
}

/// Collective. `published` is what each rank told the others of its addresses.
pub fn run(
    udp: &mut Udp,
    setup: &mut Setup<'_>,
    published: &[Vec<u8>],
    patience: Duration,
) -> Result<()> {
    let from = setup.rank;
    let mut unreached = trial::partners(from, setup.hosts);
    let mut log = Log::default();
    let failures = trial::run(setup, patience, |length| {
        let start = Instant::now();
        unreached.iter().for_each(|rank| udp.endpoint.ping(*rank));
        // A later round means that some rank lacks an answer, so all stay to give theirs.
        while start.elapsed() < length && (length > FIRST_ROUND || !unreached.is_empty()) {
            udp.flush()?;
            if !udp.poll(&mut log)? {
                std::thread::sleep((start.elapsed() / 8).min(FIRST_ROUND));
            }
            unreached.retain(|rank| udp.endpoint.route(*rank).is_none());
        }
        Ok(unreached.iter().map(|&to| Failure { from, to, network: 0, errno: 0 }).collect())
    })?;
    udp.endpoint.network.log.append(&mut log.0);
    let Some(failure) = failures.first() else { return Ok(()) };
    let cause = format!(
        "UDP from rank {} does not reach it at {} ({}); check the network and GASLINE_IFACE",
        failure.from,
        published_addresses(&published[failure.to as usize]),
        failure.explain(&failures)
    );
    Err(Error::Peer { rank: failure.to, cause })
}
