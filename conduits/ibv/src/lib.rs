//! The Gasline conduit over InfiniBand and RoCE verbs.
