//! Whole jobs over udp, across network namespaces. They need root, iproute2 and nftables.

mod addresses;
mod cluster;
mod faults;
mod firewalls;
mod paths;
