//! Environment variables and resource limits, as every part of Gasline reads them.

mod descriptors;
mod library;
mod ports;
mod sockets;
mod variables;

pub use descriptors::{raise_descriptor_limit, reserve_descriptors};
pub use library::{LoadError, is_statically_linked, load_library};
pub use ports::{port_range, ports};
pub use sockets::{connect_tcp, connect_tcp_from, listen_tcp, own_addresses, with_free_port};
pub use variables::{
    BadValue, ENVIRONMENT, Source, count, number, own_variable, quoted, seconds, switch, text,
};
