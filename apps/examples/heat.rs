//! Runs `src/applications/heat.rs`.

#![forbid(unsafe_code)]

use gasline_cli::applications::{self, heat};

fn main() {
    applications::main(heat::run);
}
