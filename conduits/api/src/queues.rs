//! The smallest conduit, which stands in for a network in benchmarks and fuzz tests.

use std::sync::mpsc::{Receiver, Sender, channel};

use crate::{Body, Conduit, Rank, Result, Sink, Sleep};

/// A message and its sender.
type Message = (Rank, Vec<u8>);

/// A conduit of queues in memory. What it has no queue for, it discards.
pub struct Queues {
    rank: Rank,
    outgoing: Vec<Sender<Message>>,
    incoming: Receiver<Message>,
}

impl Queues {
    /// One for each rank of a job, all joined to each other.
    pub fn joined(ranks: usize) -> Vec<Self> {
        let (outgoing, incoming): (Vec<_>, Vec<_>) = (0..ranks).map(|_| channel()).unzip();
        let open = |(rank, incoming)| Self { rank, outgoing: outgoing.clone(), incoming };
        (0..).zip(incoming).map(open).collect()
    }

    /// One for rank 0, whose messages go nowhere.
    pub fn discarding() -> Self {
        Self { rank: 0, outgoing: Vec::new(), incoming: channel().1 }
    }
}

impl Conduit for Queues {
    fn max_message(&self, _: Rank) -> usize {
        8 << 10
    }

    fn try_send(&mut self, to: Rank, head: &[u8], body: Body<'_>) -> Result<bool> {
        let queue = self.outgoing.get(to as usize);
        queue
            .into_iter()
            .for_each(|queue| _ = queue.send((self.rank, Body::concat(&[head.into(), body]))));
        Ok(true)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        Ok(self.incoming.try_recv().map(|(source, bytes)| sink.message(source, &bytes)).is_ok())
    }

    fn is_poll_cheap(&self) -> bool {
        true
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
