//! Runs `src/applications/uts.rs`.

#![forbid(unsafe_code)]

use gasline_cli::applications::{self, uts};

fn main() {
    applications::main(uts::run);
}
