//! Multi-process tests of Gasline.
