//! The example applications, and so the safe API, on the ibv conduit.

#[path = "../../../apps/tests/applications/small.rs"]
mod small;

use std::time::Duration;

use crate::vm::guest;

#[test]
fn every_application_gets_the_serial_answer() {
    guest(|| {
        let test = gasline::Test::new(2).timeout(Duration::from_secs(300));
        let test = test.env("GASLINE_CONDUIT", "ibv").env("GASLINE_NO_PSHM", "1");
        test.env("GASLINE_MAX_SEGSIZE", "16MB/P").run(small::all);
    });
}
