//! Runs `src/applications/gups.rs`.

#![forbid(unsafe_code)]

use gasline_cli::applications::{self, gups};

fn main() {
    applications::main(gups::run);
}
