//! The safe API, on real ranks.

#![forbid(unsafe_code)]

mod arrays;
mod bulk;
mod collectives;
mod encoding;
mod endings;
mod futures;
mod grids;
mod lifecycle;
mod maps;
mod memory;
mod messages;
mod mismatches;
mod mistakes;
mod phases;
mod sandbox;
mod tasks;
mod unwinding;

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;

use gasline::{MainResult, Rank, Test, World};

fn network(ranks: u32, conduit: &str) -> Test {
    let test = Test::new(ranks).env("GASLINE_CONDUIT", conduit).env("GASLINE_IFACE", "lo");
    test.env("GASLINE_NO_PSHM", "1")
}

/// Runs `body` through shared memory, over each network, and over a mixture with no thread.
#[track_caller]
fn everywhere(body: fn(&World) -> MainResult) {
    Test::new(3).env("GASLINE_CONDUIT", "smp").run(body);
    network(3, "udp").run(body);
    // `make check` needs no libfabric.
    let second = if std::env::var_os("GASLINE_TEST_NO_OFI").is_some() { "udp" } else { "ofi" };
    network(2, second).env("GASLINE_PROGRESS", "runtime").run(body);
    let mixed = network(4, "udp").env("GASLINE_NO_PSHM", "0").env("GASLINE_PSHM_SIZE", "2");
    mixed.env("GASLINE_PROGRESS", "off").run(body);
}

/// The ranks before and after this one, in a ring.
fn ring(world: &World) -> (Rank, Rank) {
    ((world.rank() + world.size() - 1) % world.size(), (world.rank() + 1) % world.size())
}

/// An executor that sleeps until it is woken, and knows nothing of Gasline.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => std::thread::park(),
        }
    }
}

#[test]
#[should_panic(expected = "rank 1 disagrees")]
fn a_failing_rank_fails_its_test() {
    gasline::test(2, |world| {
        assert!(world.rank() != 1, "rank 1 disagrees");
        Ok(())
    });
}
