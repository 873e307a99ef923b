//! Data structures that are spread over the members of a team.

pub mod aggregate;
pub mod array;
pub mod grid;
pub mod map;
pub mod object;
