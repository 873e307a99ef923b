//! Runs `src/applications/cg.rs`.

#![forbid(unsafe_code)]

use gasline_cli::applications::{self, cg};

fn main() {
    applications::main(cg::run);
}
