//! Runs this binary's tests in the virtual machine, all in one boot.
//!
//! On the host, the first test to call [`guest`] boots the machine, which runs every selected test
//! again, each in a process of its own. Each test on the host then reports its counterpart's result.

use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use gasline_tests::GpuDriver;

/// Set inside the machine.
const INSIDE: &str = "GASLINE_TEST_IN_VM";

/// Runs the tests that are named after the binary, and frames the output of each.
const RUN_EACH: &str = r#"
for name; do
    echo "<<< $name"
    start=$SECONDS
    [[ $name = shim::* ]] && preload=$GASLINE_TEST_SHIM || preload=
    timeout -k 5 400 env LD_PRELOAD="$preload" "$0" --exact "$name" --nocapture --test-threads 1 2>&1
    echo ">>> $name: status $? after $((SECONDS - start)) s"
done"#;

/// Runs `body` in the machine, as root and as the only test of its process.
pub fn guest(body: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    static TRANSCRIPT: OnceLock<String> = OnceLock::new();
    let transcript = TRANSCRIPT.get_or_init(boot);
    let name = std::thread::current().name().expect("a test's thread has its name").to_owned();
    let part = || {
        let (_, rest) = transcript.split_once(&format!("<<< {name}\n"))?;
        let (output, rest) = rest.split_once(&format!(">>> {name}: "))?;
        Some((output, rest.lines().next()?))
    };
    let (output, ending) = part().unwrap_or_else(|| panic!("it did not finish:\n{transcript}"));
    assert!(ending.starts_with("status 0 ") && output.contains(" 1 passed"), "{ending}:\n{output}");
    println!("{name}: {ending}");
}

fn boot() -> String {
    let this = std::env::current_exe().unwrap();
    let listing = Command::new(&this).args(std::env::args_os().skip(1)).arg("--list").output();
    let listing = String::from_utf8(listing.unwrap().stdout).unwrap();
    // The guest has no time for a compiler.
    let gpu = GpuDriver::cuda();
    let output = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("rdma-vm"))
        .args(["bash", "-c", RUN_EACH])
        .arg(this)
        .args(listing.lines().filter_map(|line| line.strip_suffix(": test")))
        .env("GASLINE_TEST_SHIM", crate::shim::library())
        .env("GASLINE_TEST_CUDA", gpu.path())
        .envs([(INSIDE, "1"), ("RDMA_VM_TIMEOUT", "1200"), ("RUST_BACKTRACE", "0")])
        .output()
        .unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

/// Sets a variable for the rest of a guest test.
pub fn set(name: &str, value: &str) {
    assert!(std::env::var_os(INSIDE).is_some(), "on the host, tests share a process");
    // SAFETY: the test is alone in its process, and calls this while it has no other thread.
    unsafe { std::env::set_var(name, value) };
}

/// Runs `change` on the machine's devices, and `undo` when the result is dropped.
pub fn reconfigure(change: &str, undo: &'static str) -> impl Drop + use<> {
    struct Undo(&'static str);
    impl Drop for Undo {
        fn drop(&mut self) {
            shell(self.0);
        }
    }
    shell(change);
    Undo(undo)
}

fn shell(script: &str) {
    assert!(std::env::var_os(INSIDE).is_some(), "only the machine's devices are ours to change");
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success(), "{script}");
}
