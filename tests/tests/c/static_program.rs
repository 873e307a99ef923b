//! Clients that are linked with `-static`, and so can load no library.

use gasline_tests::{GpuDriver, Job};

use crate::install::{PATHS, build, build_client, job, source};

const REFUSAL: &str = "a statically linked program cannot load";
/// Unlike a release build, this profile's archive keeps unused code that needs a shared C library.
const DROP_UNUSED: &str = "-Wl,--gc-sections";

#[test]
fn a_static_client_runs_on_udp_and_is_told_why_not_on_ofi_or_ibv() {
    for option in ["-static", "-static-pie"] {
        let arguments = [source("ffi/examples/hello.c"), option.into(), DROP_UNUSED.into()];
        let hello = build(&format!("hello{option}"), "gasline", &arguments);
        for path in [PATHS[0], PATHS[2], &["--no-pshm"]] {
            job(3, path, &hello).run().succeeded().printed("heard", 3);
        }
        let mut refused = vec![("ofi", "libfabric.so.1")];
        refused.extend(cfg!(feature = "ibv").then_some(("ibv", "libibverbs.so.1")));
        for (conduit, library) in refused {
            let ended = job(2, &["--conduit", conduit, "--no-pshm"], &hello).run();
            ended.exited(1).said_only(&[REFUSAL, library, "without -static"]);
        }
    }
}

#[test]
fn a_static_client_is_told_why_it_has_no_device_memory() {
    let client = build_client("client-static", &["-static", DROP_UNUSED]);
    let driver = GpuDriver::cuda();
    let ended = driver.under(Job::bare(client)).arg("cuda_unusable").run();
    ended.succeeded().said_only(&["gex_MK_Create", REFUSAL, "libcuda.so.1"]);
}
