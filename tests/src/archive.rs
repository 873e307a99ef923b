//! The library that C clients link.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// `libgasline_ffi.a` for this test's profile. Cargo builds a static library for no test.
pub fn c_library() -> &'static Path {
    static ARCHIVE: OnceLock<PathBuf> = OnceLock::new();
    ARCHIVE.get_or_init(|| {
        let mut cargo = Command::new(env!("CARGO"));
        // Naming a test keeps the features as they were, so that nothing is compiled again.
        cargo.args(["build", "-q", "--workspace", "--lib", "--test", "c"]);
        cargo.args((!cfg!(debug_assertions)).then_some("--release"));
        let status = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).status().expect("cargo runs");
        assert!(status.success(), "the C library does not build");
        crate::launcher().with_file_name("libgasline_ffi.a")
    })
}
