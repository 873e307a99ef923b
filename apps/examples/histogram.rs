//! Runs `src/applications/histogram.rs`.

#![forbid(unsafe_code)]

use gasline_cli::applications::{self, histogram};

fn main() {
    applications::main(histogram::run);
}
