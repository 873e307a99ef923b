//! A panic in any code of the program's leaves nothing in flight on a buffer that is gone.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Wake, Waker};

use gasline::{Atomic, Block, Distribution, Serde, Test, World, scope};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata};

use crate::network;

const LEN: usize = 512;

/// The place in the program's code at which this reaches zero panics.
static FUSE: AtomicI32 = AtomicI32::new(0);

fn burn() {
    if FUSE.fetch_sub(1, SeqCst) == 1 {
        resume_unwind(Box::new(()));
    }
}

/// Burns the fuse in every method that the library may call.
struct Bomb;

impl tracing::Subscriber for Bomb {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        burn();
        true
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        burn();
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &Id) {
        burn();
    }
    fn exit(&self, _: &Id) {
        burn();
    }
    fn try_close(&self, _: Id) -> bool {
        burn();
        true
    }
}

impl serde::Serialize for Bomb {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        burn();
        serializer.serialize_unit()
    }
}

impl<'de> serde::Deserialize<'de> for Bomb {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        burn();
        <()>::deserialize(deserializer).map(|()| Self)
    }
}

/// Runs `operation` with a panic at its first place, then its second, and so on. After each, memory
/// that is likely to be the operation's buffer must stay as it is.
fn try_every_place(world: &World, name: &str, operation: &dyn Fn() -> gasline::Result<()>) {
    // Both ranks make as many collectives. No operation has more places than this.
    for place in 1..=10 {
        let outcome = tracing::subscriber::with_default(Bomb, || {
            FUSE.store(if world.rank() == 0 { place } else { 0 }, SeqCst);
            (catch_unwind(AssertUnwindSafe(operation)), FUSE.store(0, SeqCst)).0
        });
        let innocent = std::hint::black_box([8, LEN / 2, LEN, 2 * LEN].map(|len| vec![7u64; len]));
        world.quiesce().unwrap();
        assert!(!matches!(outcome, Ok(Err(_))), "{name} failed");
        let is_intact = std::hint::black_box(&innocent).iter().flatten().all(|word| *word == 7);
        assert!(is_intact, "{name} wrote to freed memory after a panic at place {place}");
    }
}

#[test]
fn a_panic_at_any_place_leaves_no_operation_behind() {
    network(2, "udp").run(|world| {
        let (other, ones) = (1 - world.rank(), vec![1u64; LEN]);
        let (shared, cells) = (world.alloc::<u64>(LEN)?, world.alloc::<Atomic<u64>>(1)?);
        let (array, landing) = (world.array::<u64>(LEN, Distribution::Cyclic)?, world.alloc(LEN)?);
        let (far, cell, indices) = (shared.on(other)?, cells.at(other, 0)?, Vec::from_iter(0..LEN));
        let echo = world.handler(|_, words: Vec<u64>| words)?;
        let add = |left: u64, right| left + right;
        let operations: [(&str, &dyn Fn() -> gasline::Result<()>); _] = [
            ("get", &|| far.to_vec().map(drop)),
            ("put", &|| far.put(&ones.clone())),
            ("put_signal", &|| far.put_signal(&ones.clone(), cell, 1)),
            ("get_owned", &|| far.get_owned(vec![0; LEN])?.wait().map(drop)),
            ("fetch_add", &|| cell.fetch_add(1).map(drop)),
            ("fetch_add_async", &|| cell.fetch_add_async(1)?.wait().map(drop)),
            ("copy", &|| Block::from(landing.local()).copy_from(far)),
            ("read", &|| array.to_vec().map(drop)),
            ("gather", &|| array.gather(&indices).map(drop)),
            ("call", &|| echo.call(other, &ones).map(|back| assert!(back == ones))),
            ("broadcast", &|| world.broadcast(1, &mut ones.clone())),
            ("allreduce", &|| world.allreduce_slice(&mut ones.clone(), add)),
            ("allreduce_async", &|| world.allreduce_vec_async(ones.clone(), add)?.wait().map(drop)),
            ("allgather", &|| world.allgather(&ones).map(drop)),
            ("allgather_varying", &|| world.allgather_varying(&ones).map(drop)),
            ("all_to_all", &|| world.all_to_all(&ones).map(drop)),
            ("scope", &|| {
                let mut buffer = vec![0; LEN];
                scope(|scope| {
                    scope.get(far, &mut buffer)?;
                    burn();
                    world.wait_until(|| (burn(), true).1)
                })
            }),
        ];
        operations
            .into_iter()
            .for_each(|(name, operation)| try_every_place(world, name, operation));

        // Only rank 0 may panic, so only it encodes and decodes these.
        let bombs = world.handler(|_, Serde(()): Serde<()>| Serde(()))?;
        let unit = world.handler(|_, bomb: Serde<Bomb>| bomb)?;
        try_every_place(world, "serde", &|| match world.rank() {
            0 => unit.call(1, &Serde(Bomb)).map(drop),
            _ => bombs.call(0, &Serde(())).map(drop),
        });
        Ok(())
    });
}

#[test]
fn a_waker_that_panics_ends_the_job() {
    struct Fragile;

    impl Wake for Fragile {
        fn wake(self: Arc<Self>) {}
    }

    impl Drop for Fragile {
        fn drop(&mut self) {
            panic!("fragile");
        }
    }

    Test::new(2).fails_with("a waker panicked, so its task is lost: fragile", |world| {
        let go = world.alloc::<Atomic<u64>>(1)?;
        if world.rank() == 1 {
            go.local().at(0)?.wait_until(|value| value == 1)?;
        }
        let mut barrier = world.barrier_async()?;
        if world.rank() == 0 {
            let waker = Waker::from(Arc::new(Fragile));
            assert!(Pin::new(&mut barrier).poll(&mut Context::from_waker(&waker)).is_pending());
            drop(waker);
            go.at(1, 0)?.store(1)?;
        }
        Ok(barrier.wait()?)
    });
}
