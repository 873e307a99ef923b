//! Shared memory between the Gasline ranks of one host.
