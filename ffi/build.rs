//! Compiles the library's C files, and gives Rust the headers' integer constants.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

const HEADERS: [&str; 9] = [
    "shmem.h",
    "gasnet_fwd.h",
    "gasnet_config.h",
    "gasnet_vis.h",
    "gasline/job.h",
    "gasline/events.h",
    "gasline/rma.h",
    "gasline/am.h",
    "gasline/old_collectives.h",
];

/// Turns `#define NAME 0x1FU` or `#define NAME (1U << 3)` into a constant.
fn constant(line: &str) -> Option<(&str, u32)> {
    let (name, value) = line.strip_prefix("#define ")?.split_once(' ')?;
    let value = match (value.strip_prefix("(1U << "), value.strip_prefix("0x")) {
        (Some(shift), _) => 1 << shift.strip_suffix(')')?.parse::<u32>().ok()?,
        (_, Some(hex)) => u32::from_str_radix(hex.trim_end_matches('U'), 16).ok()?,
        _ => value.parse().ok()?,
    };
    // These are defined twice, under a condition, or are for Python.
    (!name.starts_with("GASNETT_") && !name.starts_with("Py") && name != "GASNET_PSHM")
        .then_some((name, value))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=c");
    println!("cargo::rerun-if-changed=include");

    let mut constants = String::new();
    for header in HEADERS {
        let text = fs::read_to_string(Path::new("include").join(header))?;
        for (name, value) in text.lines().filter_map(constant) {
            writeln!(constants, "pub const {name}: u32 = {value};")?;
        }
    }
    fs::write(Path::new(&env::var("OUT_DIR")?).join("constants.rs"), constants)?;

    let version = format!("#define GASLINE_VERSION \"{}\"", env!("CARGO_PKG_VERSION"));
    if !fs::read_to_string("include/gasnet_config.h")?.contains(&version) {
        return Err(format!("include/gasnet_config.h should say {version}").into());
    }

    let sources = [
        "bytes",
        "debug_requests",
        "debugging",
        "dispatch",
        "environment",
        "layout",
        "recording",
        "sanitizer",
        "system",
    ];
    let mut build = cc::Build::new();
    build.include("include").define("_GNU_SOURCE", "1").std("gnu11");
    // With descriptors, reaching a thread-local variable spoils no register, so running a handler saves none.
    build.flag_if_supported("-mtls-dialect=gnu2");
    // A reduction of small integers may overflow, and a hang report finds a call's name on the stack.
    let mut shmem = build.clone();
    shmem.file("c/shmem.c").flag("-fwrapv").flag("-fno-optimize-sibling-calls").debug(false);
    build.objects(shmem.compile_intermediates());
    build.files(sources.map(|name| format!("c/{name}.c"))).compile("gasline_c");
    Ok(())
}
