//! Handlers, remote calls and aggregation.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gasline::{Atomic, Serde};

use crate::{block_on, everywhere, ring};

#[test]
fn calls_return_values_of_any_size() {
    everywhere(|world| {
        let (me, (_, next)) = (world.rank(), ring(world));
        let who = world.handler(move |from, ()| [from, me])?;
        let reverse = world.handler(|_, Serde(mut bytes): Serde<Vec<u8>>| {
            bytes.reverse();
            Serde(bytes)
        })?;
        let lengths = world.handler(|_, Serde(words): Serde<Vec<String>>| {
            Serde(BTreeMap::from_iter(words.into_iter().map(|word| (word.len(), word))))
        })?;
        for rank in 0..world.size() {
            assert_eq!(who.call(rank, &())?, [me, rank]);
        }
        let table = lengths.call(next, &Serde(vec!["a".into(), "bcd".into()]))?.0;
        assert_eq!(table, BTreeMap::from([(1, "a".into()), (3, "bcd".into())]));
        // Each side of a slot's limit and of a Medium's, with the length that goes first.
        for len in [0, 63, 64, 65_533, 65_534, 600_000] {
            let bytes = Serde((0..len).map(|index| (index % 251) as u8).collect::<Vec<_>>());
            let reversed = Vec::from_iter(bytes.0.iter().copied().rev());
            drop(reverse.call_async(next, &bytes)?);
            let (waited, awaited) =
                (reverse.call_async(me, &bytes)?, reverse.call_async(next, &bytes)?);
            assert!(reverse.call(next, &bytes)?.0 == reversed);
            assert!(block_on(awaited)?.0 == reversed && waited.wait()?.0 == reversed);
        }
        Ok(())
    });
}

#[test]
fn threads_send_call_and_batch_at_once() {
    everywhere(|world| {
        let total = Arc::new(world.alloc::<Atomic<u64>>(1)?);
        let cell = total.clone();
        let add = world.handler(move |_, amount: u64| {
            cell.local().at(0).and_then(|cell| cell.fetch_add(amount)).unwrap();
            amount
        })?;
        let work = |thread: u64| {
            let mut batch = add.batch();
            for step in 0..120 {
                let (rank, amount) = (step % world.size(), thread * 1000 + u64::from(step));
                assert_eq!(add.call(rank, &amount).unwrap(), amount);
                add.send(rank, &amount).unwrap();
                batch.send(rank, &amount).unwrap();
            }
        };
        std::thread::scope(|threads| {
            (0..3).for_each(|thread| drop(threads.spawn(move || work(thread))))
        });
        world.quiesce()?;
        let each = 3 * (120 * 3000 + 3 * 119 * 60);
        assert_eq!(world.sum(total.local().at(0)?.load()?)?, each * u64::from(world.size()));
        Ok(())
    });
}

#[test]
fn aggregated_messages_arrive_once() {
    everywhere(|world| {
        static TICKS: AtomicU64 = AtomicU64::new(0);
        let (me, size, (_, next)) = (world.rank(), world.size(), ring(world));
        let mut ticks = world.handler(|_, ()| TICKS.fetch_add(1, Relaxed))?.batch();
        (0..5000).try_for_each(|_| ticks.send(next, &()))?;
        world.quiesce()?;
        assert_eq!(TICKS.load(Relaxed), 5000);

        let mut keys =
            world.aggregator(Vec::new(), |keys, from, key: u32| keys.push((from, key)))?;
        (0..60_000).try_for_each(|key| keys.send(key % size, &key))?;
        keys.quiesce()?;
        let mut seen = keys.with_state(std::mem::take);
        seen.sort_unstable();
        let mine = |from| (me..60_000).step_by(size as usize).map(move |key| (from, key));
        assert!(seen == Vec::from_iter((0..size).flat_map(mine)));
        assert!(keys.finish()?.is_empty());

        let mut texts =
            world.aggregator(0, |total, _, Serde::<String>(text)| *total += text.len())?;
        for len in [0, 5, 200_000, 9] {
            texts.send(next, &Serde("x".repeat(len)))?;
        }
        assert_eq!(texts.finish()?, 200_014);
        Ok(())
    });
}

#[test]
fn a_normal_end_handles_what_is_in_flight() {
    gasline::Test::new(2).fails_with("rank 1 on", |world| {
        let late = world.handler::<(), (), _>(|_, ()| panic!("handled"))?;
        if world.rank() == 0 {
            let mut batch = late.batch();
            batch.send(1, &())?;
            std::mem::forget(batch);
        }
        Ok(())
    });
}
