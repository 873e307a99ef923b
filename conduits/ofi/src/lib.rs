//! The Gasline conduit over libfabric.
