//! Runs `src/applications/bfs.rs`.

#![forbid(unsafe_code)]

use gasline_cli::applications::{self, bfs};

fn main() {
    applications::main(bfs::run);
}
