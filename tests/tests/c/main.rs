//! The C API, through C programs that are built against a real install.

mod api;
#[path = "../ofi/c_library.rs"]
mod c_library;
mod edges;
mod endings;
mod everything;
mod gpu;
mod install;
mod last_words;
mod layout;
mod model;
mod observed;
mod package;
mod sanitizers;
mod shmem;
mod starts;
mod static_program;
mod sweep;
mod tree;
