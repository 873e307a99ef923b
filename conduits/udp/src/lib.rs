//! The Gasline conduit over UDP.
