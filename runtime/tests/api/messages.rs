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
        // Each side of a short reply's limit and of a Medium's.
        for len in [0, 64, 65, 65_536, 65_537, 600_000] {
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

#[test]
fn slices_tuples_and_batched_calls_arrive_whole() {
    #[repr(C, align(256))]
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    struct Wide([u64; 32]);

    everywhere(|world| {
        let (me, size, (_, next)) = (world.rank(), world.size(), ring(world));
        let sum =
            world.slice_handler(|_, words: &[u64]| (words.len(), words.iter().sum::<u64>()))?;
        for len in [0, 3, 8192, 8193, 300_000, 100_000] {
            let words = Vec::from_iter(0..len as u64);
            assert_eq!(sum.call(next, &words)?, (len, words.iter().sum()));
        }
        let last = world.slice_handler(|_, wide: &[Wide]| wide[1].0[31])?;
        assert_eq!(last.call(next, &[Wide([1; 32]), Wide([2; 32])])?, 2);
        let mut batch = last.batch();
        batch.send(next, &[Wide([1; 32]); 3])?;
        batch.wait()?;

        let flip = world
            .handler(|_, (flag, (letter, text)): (bool, (char, String))| (text, letter, !flag))?;
        assert_eq!(flip.call(next, &(true, ('é', "x".into())))?, ("x".into(), 'é', false));

        let tag = world.handler(move |from, n: usize| (vec![from; n % 3], n + me as usize))?;
        let calls = Vec::from_iter((0..20_000).map(|n| ((n * n % 7) as u32 % size, n)));
        let expected = calls.iter().map(|&(rank, n)| (vec![me; n % 3], n + rank as usize));
        assert!(tag.call_many(&calls)?.into_iter().eq(expected) && tag.call_many(&[])?.is_empty());
        assert!(tag.call_many(&[(0, 1), (size, 1)]).is_err());

        let name = |rank| Serde((format!("rank {rank}"), vec![Some(()); rank as usize]));
        assert_eq!(world.broadcast_value(1, (me == 1).then(|| name(1)).as_ref())?, name(1));
        assert_eq!(world.allgather_values(&name(me))?, Vec::from_iter((0..size).map(name)));
        assert_eq!(
            world.gather_values(1, &name(me))?.map(|all| all.len()),
            (me == 1).then_some(size as usize)
        );
        assert!(world.broadcast_value::<u8, _>(0, None).is_err());
        Ok(())
    });
}

#[test]
fn several_threads_feed_one_aggregator_and_one_updater() {
    everywhere(|world| {
        let (size, array) = (world.size(), world.array::<u64>(7, gasline::Distribution::Cyclic)?);
        let totals = world.aggregator(0, |total, _, (amount, _): (u64, bool)| *total += amount)?;
        let updater = array.updater(|value, ()| *value += 1)?;
        let work = || {
            let (mut batch, mut updater) = (totals.batch(), updater.clone());
            for step in 0..12_000 {
                batch.send(step % size, &(2, true)).unwrap();
                updater.update(step as usize % 7, ()).unwrap();
            }
            (batch, updater)
        };
        // They come back with messages still in them.
        let [(mut batch, mut late), _] = std::thread::scope(|threads| {
            [threads.spawn(work), threads.spawn(work)].map(|thread| thread.join().unwrap())
        });
        assert_eq!(totals.finish()?, 48_000);
        updater.finish()?;
        assert!(batch.send(0, &(1, true)).is_err() && late.update(0, ()).is_err());
        assert_eq!(array.sum()?, 24_000 * u64::from(size));
        Ok(())
    });
}
