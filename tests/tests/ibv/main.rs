//! The ibv conduit on soft-RoCE, in the virtual machine that `tests/rdma-vm` boots.

mod applications;
#[path = "../ofi/c_library.rs"]
mod c_library;
mod conduit;
mod conformance;
mod jobs;
mod registration;
mod shim;
mod vm;
