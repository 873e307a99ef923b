//! The ibv conduit on soft-RoCE, in the virtual machine that `tests/rdma-vm` boots.

mod applications;
mod conduit;
mod conformance;
mod jobs;
mod vm;
