//! Runs `src/applications/sort.rs`.

#![forbid(unsafe_code)]

use gasline_cli::applications::{self, sort};

fn main() {
    applications::main(sort::run);
}
