//! Installs the library that goes with this test's profile, and builds C programs against it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use gasline_tests::{Job, c_library, launcher};

pub const STRICT: [&str; 3] = ["-Wall", "-Wextra", "-Werror"];

/// Every path between two ranks that needs no special device. All but the first need 3 ranks.
pub const PATHS: [&[&str]; 4] = [
    &["--conduit", "smp"],
    &["--conduit", "udp", "--no-pshm"],
    &["--conduit", "udp", "--pshm-size", "2"],
    &["--conduit", "ofi", "--no-pshm"],
];

/// Runs a tool, and returns its output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|why| panic!("cannot run {command:?}: {why}"));
    assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

/// A path in the repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Where the install is. Programs are built there too.
pub static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c-install");
    let _ = std::fs::remove_dir_all(&prefix);
    let mut install = Command::new(source("ffi/install"));
    run(install.arg(&prefix).arg(launcher()).arg(c_library()).env_remove("DESTDIR"));
    prefix
});

pub fn pkg_config(package: &str, options: &[&str]) -> Vec<String> {
    let mut command = Command::new("pkg-config");
    command.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig")).args(options).arg(package);
    run(&mut command).split_whitespace().map(String::from).collect()
}

/// The C compiler, with the flags of `package` for the preprocessor.
pub fn cc(package: &str) -> Command {
    let mut command = Command::new(&pkg_config(package, &["--variable=GASNET_CC"])[0]);
    command.args(STRICT).args(pkg_config(package, &["--cflags"]));
    command
}

/// Builds a program as a user would.
pub fn build(name: &str, package: &str, arguments: &[impl AsRef<OsStr>]) -> PathBuf {
    let program = PREFIX.join(name);
    let libraries = pkg_config(package, &["--libs"]);
    run(cc(package)
        .args(arguments)
        .args(libraries)
        .args(["-Wl,--strip-debug", "-o"])
        .arg(&program));
    program
}

pub fn build_client(name: &str, options: &[&str]) -> PathBuf {
    let files = std::fs::read_dir(source("tests/tests/c/client")).expect("the client's folder");
    let files = files.flatten().map(|file| file.path());
    let mut arguments: Vec<_> =
        files.filter(|file| file.extension() == Some("c".as_ref())).collect();
    arguments.extend(options.iter().map(PathBuf::from));
    build(name, "gasline", &arguments)
}

/// The program whose cases are in `client`.
pub static CLIENT: LazyLock<PathBuf> = LazyLock::new(|| build_client("client", &["-O2"]));

pub static SANITIZED_CLIENT: LazyLock<PathBuf> = LazyLock::new(|| {
    build_client("client-asan", &["-fsanitize=address,undefined", "-fno-sanitize-recover=all"])
});

/// A job of `program` that takes one of the [`PATHS`].
pub fn job(ranks: u32, path: &[&str], program: &Path) -> Job {
    Job::new(ranks, program).flags(path).env("FI_PROVIDER", "tcp;ofi_rxm")
}
