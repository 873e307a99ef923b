//! Runs `src/applications/hello.rs`.

#![forbid(unsafe_code)]

use gasline_cli::applications::{self, hello};

fn main() {
    applications::main(hello::run);
}
