//! The ibv conduit on soft-RoCE, in the virtual machine that `tests/rdma-vm` boots.

mod conduit;
mod conformance;
mod jobs;
mod vm;
