//! What the conduit has done, for `--stats`.

macro_rules! counts {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// The counters that are not kept by rail.
        #[derive(Clone, Copy, Default)]
        pub struct Counts {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counts {
            /// Each counter under the name of its field.
            pub fn list(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($name), self.$name)),*]
            }
        }
    };
}

counts! {
    /// Queue pairs joined to a peer's.
    connections,
    /// Those that were closed to make room for others.
    closed_connections,
    /// Calls to find a route that timed out and were made again.
    connect_retries,
    /// Work requests on connections.
    work_requests,
    /// Those that held their own bytes.
    inline,
    /// Those that asked for a completion: one for each call that posted any.
    signalled,
    /// Messages.
    sends,
    /// Messages that went in datagrams, for want of a connection.
    unconnected_sends,
    /// Pieces of puts.
    writes,
    /// Pieces of gets.
    reads,
    /// Atomics.
    atomics,
    /// Those that their target was asked to post, for want of a connection.
    relayed_atomics,
    /// Reads that confirmed a write.
    fences,
    /// Messages that only returned credits.
    credit_messages,
    /// Sends refused for want of a credit.
    credit_stalls,
    /// Requests to connect, and messages in datagrams, that were sent again.
    retransmits,
    /// Datagrams and messages that were not of this job, or of no use.
    drops,
}
