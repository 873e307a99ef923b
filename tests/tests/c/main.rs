//! The C API, through C programs that are built against a real install.

mod api;
mod endings;
mod install;
mod layout;
