//! Environment variables and resource limits, as every part of Gasline reads them.

mod descriptors;

pub use descriptors::{raise_descriptor_limit, reserve_descriptors};
