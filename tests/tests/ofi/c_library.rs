//! Builds a shared library from C, once for each text of it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use gasline_tests::{Job, Scratch};

/// The path of the library `name`, which is alone in its directory.
pub fn build(name: &str, source: &str, flags: &[&str]) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    (source, flags).hash(&mut hasher);
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{:x}", hasher.finish()));
    let library = directory.join(name);
    if !library.exists() {
        std::fs::create_dir_all(&directory).unwrap();
        // Other tests may be building it too, so it gets its name only when it is whole.
        let scratch = Scratch::default();
        let draft = directory.join(scratch.path().file_name().unwrap());
        let compile = Job::bare("cc").args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]);
        let compile = compile.arg(scratch.file("library.c", source)).args(flags);
        compile.arg("-o").arg(&draft).run().succeeded();
        std::fs::rename(draft, &library).unwrap();
    }
    library
}

/// The path of a library that the compiler would link.
pub fn installed(name: &str) -> String {
    let found = Job::bare("cc").arg(format!("-print-file-name={name}")).run();
    found.check(found.stdout.starts_with('/'), &format!("did not find {name}")).stdout.trim().into()
}
