//! A PGAS communication runtime in the style of GASNet-EX.
