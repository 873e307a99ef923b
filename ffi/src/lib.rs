//! The GASNet-EX C API on Gasline.
