//! Runs `src/applications/index_gather.rs`.

#![forbid(unsafe_code)]

use gasline_cli::applications::{self, index_gather};

fn main() {
    applications::main(index_gather::run);
}
