//! The gasline command and example applications.
