//! Runs `src/applications/kmers.rs`.

#![forbid(unsafe_code)]

use gasline_cli::applications::{self, kmers};

fn main() {
    applications::main(kmers::run);
}
