//! The conformance suite on shared memory and on udp, alone and mixed. The ofi and ibv tests run
//! the same suite on their conduits.

mod faults;
mod load;
mod placement;
mod progress;
mod suite;

const UDP: [&str; 3] = ["--conduit", "udp", "--no-pshm"];
const MIXED: [&str; 4] = ["--conduit", "udp", "--pshm-size", "2"];
