//! The example applications, and so the safe API, on the ibv conduit.

#[path = "../../../apps/tests/applications/small.rs"]
mod small;

use std::time::Duration;

use gasline::{Atomic, Counter};

use crate::vm::guest;

#[test]
fn counters_use_the_adapter_among_neighbours_too_and_atomic_cells_do_not() {
    guest(|| {
        let test = gasline::Test::new(3).timeout(Duration::from_secs(300));
        let test = test.env("GASLINE_CONDUIT", "ibv").env("GASLINE_PSHM_SIZE", "2");
        test.env("GASLINE_MAX_SEGSIZE", "4MB/P").run(|world| {
            let by_adapter = || {
                let counters = world.raw_runtime().counters().pop().unwrap().1;
                counters.into_iter().find(|(name, _)| *name == "atomics").unwrap().1
            };
            let (counter, cell) = (world.alloc::<Counter>(1)?, world.alloc::<Atomic<u64>>(1)?);
            let near = world.neighbourhood()?.alloc::<Counter>(1)?;
            for _ in 0..20 {
                counter.at(0, 0)?.fetch_add(1)?;
                cell.at(0, 0)?.fetch_add(1)?;
                near.at(0, 0)?.fetch_add(1)?;
            }
            assert_eq!(by_adapter(), 20);
            world.barrier()?;
            assert_eq!([counter.at(0, 0)?.load()?, cell.at(0, 0)?.load()?], [60; 2]);
            Ok(())
        });
    });
}

#[test]
fn every_application_gets_the_serial_answer() {
    guest(|| {
        let test = gasline::Test::new(2).timeout(Duration::from_secs(300));
        let test = test.env("GASLINE_CONDUIT", "ibv").env("GASLINE_NO_PSHM", "1");
        test.env("GASLINE_MAX_SEGSIZE", "16MB/P").run(small::all);
    });
}
