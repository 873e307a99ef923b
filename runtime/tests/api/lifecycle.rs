//! Every shared thing is reclaimed when all have dropped it, or by `free`.

use std::any::Any;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use gasline::{Distribution, Error, MainResult, Object, Team, Test, World};

use crate::{everywhere, network, ring};

/// Makes and uses one thing of each kind that owns a value of the program's, with `witness` in it.
fn one_of_each(team: &Team, witness: &Arc<()>) -> MainResult<Vec<Box<dyn Any>>> {
    let next = (team.rank() + 1) % team.size();
    let captured = || {
        let witness = Arc::clone(witness);
        move || drop(Arc::clone(&witness))
    };
    let touch = captured();
    let handler = team.handler(move |_, _: Object<Arc<()>>| touch())?;
    let touch = captured();
    let task = team.task(move |this, from, hops: u8| {
        touch();
        async move {
            if hops > 0 {
                this.spawn(from, &(hops - 1))?;
            }
            Ok(())
        }
    })?;
    let object = team.object(Arc::clone(witness))?;
    let mut aggregator = team.aggregator(Arc::clone(witness), |_, _, _: u8| ())?;
    let touch = captured();
    let mut map = team.hash_map(move |_: &mut u8, _| touch())?;
    let touch = captured();
    let array = team.array::<u8>(9, Distribution::Cyclic)?;
    let mut updater = array.updater(move |_, ()| touch())?.detach();

    let mut batch = handler.batch();
    handler.send(next, &object)?;
    batch.send(next, &object)?;
    task.spawn(next, &5)?;
    aggregator.send(next, &1)?;
    (0..9u8).try_for_each(|key| map.update(&key, &1))?;
    (0..9).try_for_each(|index| updater.update(index, ()))?;
    Ok(vec![Box::new((handler, batch, task, object, aggregator, map, updater))])
}

#[test]
fn quiesce_reclaims_what_every_rank_has_dropped_and_nothing_else() {
    everywhere(|world| {
        let witness = Arc::new(());
        for team in [&**world, &world.split(world.rank() % 2, 0)?] {
            let things = one_of_each(team, &witness)?;
            let kept = Some(things).filter(|_| team.rank() == 0);
            team.quiesce()?;
            assert_eq!(Arc::strong_count(&witness), 7);
            team.barrier()?;
            drop(kept);
            team.quiesce()?;
            assert_eq!(Arc::strong_count(&witness), 1);
        }
        Ok(())
    });
}

#[test]
fn a_loop_that_only_makes_and_drops_things_stays_level() {
    everywhere(|world| {
        let witness = Arc::new(());
        for _ in 0..20 {
            let owned = world.aggregator(Arc::clone(&witness), |_, _, ()| ())?;
            let object = world.object(Arc::clone(&witness))?;
            assert_eq!(Arc::strong_count(&witness), 3);
            drop((owned, object));
        }
        Ok(())
    });
}

#[test]
fn dropped_things_are_reclaimed_with_no_further_call() {
    let body = |world: &World| {
        let witness = Arc::new(());
        drop(one_of_each(world, &witness)?);
        while Arc::strong_count(&witness) > 1 {
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    };
    gasline::test(3, body);
    network(3, "udp").run(body);
}

#[test]
fn a_chain_of_tasks_keeps_its_closure_and_its_object_when_no_rank_has_a_handle() {
    everywhere(|world| {
        static TOTAL: AtomicU64 = AtomicU64::new(0);
        let (_, next) = ring(world);
        let hop = world.task(move |this, _, (step, left): (Object<u64>, u32)| async move {
            TOTAL.fetch_add(*step, SeqCst);
            if left > 1 {
                this.spawn(next, &(step, left - 1))?;
            }
            Ok(())
        })?;
        hop.spawn(next, &(world.object(2)?, 300))?;
        drop(hop);
        // Each takes the census round, while the chain is under way.
        (0..30).try_for_each(|_| world.alloc::<u8>(1).map(drop))?;
        world.quiesce()?;
        assert_eq!(world.sum(TOTAL.load(SeqCst))?, 600 * u64::from(world.size()));
        Ok(())
    });
}

#[test]
fn a_handle_in_a_batch_or_in_an_unread_result_keeps_its_object() {
    everywhere(|world| {
        let (_, next) = ring(world);
        let churn = || (0..4).try_for_each(|_| world.object(()).map(drop));
        let slot = Arc::new(Mutex::new(Some(world.object(7u8)?)));
        let taken = Arc::clone(&slot);
        let give = world.handler(move |_, ()| taken.lock().unwrap().take().unwrap())?;
        let check = world.handler(|_, object: Object<u8>| assert_eq!(*object, 7))?;
        let unread = give.call_async(next, &())?;
        world.barrier()?;
        churn()?;
        let mut batch = check.batch();
        batch.send(next, &unread.wait()?)?;
        churn()?;
        Ok(batch.wait()?)
    });
}

#[test]
fn an_object_whose_handle_was_discarded_or_broadcast_is_reclaimed_by_quiesce() {
    gasline::test(3, |world| {
        let witness = Arc::new(());
        let echo = world.handler(|_, object: Object<Arc<()>>| object)?;
        drop(echo.call_async(0, &world.object(Arc::clone(&witness))?)?);
        drop(world.allgather_values(&world.object(Arc::clone(&witness))?)?);
        world.quiesce()?;
        assert_eq!(Arc::strong_count(&witness), 1);
        Ok(())
    });
}

#[test]
fn free_waits_for_what_uses_the_thing_and_for_no_other_task() {
    everywhere(|world| {
        let (_, next) = ring(world);
        let (release, released) = mpsc::channel::<()>();
        let released = Mutex::new(released);
        let stuck = world.task(move |_, _, ()| {
            let _ = released.lock().unwrap().recv();
            async { Ok(()) }
        })?;
        stuck.spawn(next, &())?;

        let count = Arc::new(AtomicU64::new(0));
        let counted = Arc::clone(&count);
        let chain = world.task(move |this, _, left: u32| {
            counted.fetch_add(1, SeqCst);
            async move {
                if left > 1 {
                    this.spawn(next, &(left - 1))?;
                }
                Ok(())
            }
        })?;
        chain.spawn(next, &20)?;
        chain.free()?;
        assert_eq!((count.load(SeqCst), Arc::strong_count(&count)), (20, 1));

        let counted = Arc::clone(&count);
        let add = world.handler(move |_, amount| counted.fetch_add(amount, SeqCst))?;
        let mut batch = add.batch();
        add.send(next, &1)?;
        batch.send(next, &2)?;
        add.free()?;
        assert_eq!((count.load(SeqCst), Arc::strong_count(&count)), (23, 1));
        assert!(matches!(batch.send(next, &1), Err(Error::Released { .. })));

        let slow = world.task(|_, _, flag: Object<AtomicBool>| async move {
            std::thread::sleep(Duration::from_millis(30));
            flag.store(true, SeqCst);
            Ok(())
        })?;
        let relay = world.handler(move |from, flag| slow.spawn(from, &flag).unwrap())?;
        let flag = world.object(AtomicBool::new(false))?;
        let mut batch = relay.batch();
        batch.send(next, &flag)?;
        assert!(flag.free()?.unwrap().into_inner());

        world.aggregator((), |(), _, ()| ())?.free()?;
        world.hash_map::<u8, u8, _, _>(|_, _| ())?.free()?;
        world.array::<u8>(9, Distribution::Block)?.free()?;
        drop(release);
        Ok(())
    });
}

#[test]
fn memory_is_not_reused_under_a_dropped_transfer_or_update() {
    network(3, "udp").run(|world| {
        const LEN: usize = 1 << 18;
        let (_, next) = ring(world);
        for _ in 0..10 {
            let array = world.array::<u64>(3 * LEN, Distribution::Block)?;
            assert_eq!(array.sum()?, 0);
            let mut set = array.updater(|value, ()| *value = 1)?;
            (0..3000).try_for_each(|index| set.update(index * 200, ()))?;
            std::mem::forget(array.parts().on(next)?.put_owned(vec![1; LEN])?);
        }
        Ok(())
    });
}

#[test]
#[should_panic(expected = "only 0 of its ranks got to the end")]
fn a_test_whose_job_exits_early_with_0_fails() {
    gasline::test(1, |world| world.exit(0));
}

#[test]
#[should_panic(expected = "only 1 of its ranks got to the end")]
fn a_test_in_which_one_rank_exits_early_with_0_fails() {
    Test::new(2).run(|world| if world.rank() == 1 { std::process::exit(0) } else { Ok(()) });
}

#[test]
fn a_library_needs_only_a_team() {
    everywhere(|world| {
        let team = world.split(world.rank() % 2, 0)?;
        let heard = Arc::new(AtomicU64::new(0));
        let inner = team.clone();
        let sum = Arc::clone(&heard);
        let read = team.task(move |_, _, address| {
            let value = inner.get_at::<u64>(address).map(|value| sum.fetch_add(value, SeqCst));
            async move { Ok(value.map(drop)?) }
        })?;
        let mine = team.alloc_box::<u64>(1)?;
        mine.at(0)?.put(5)?;
        // The teams do so a different number of times.
        for round in 1..=1 + u64::from(world.rank() % 2) {
            read.spawn((team.rank() + 1) % team.size(), &mine.address())?;
            team.wait_until(|| heard.load(SeqCst) == 5 * round)?;
            team.quiesce()?;
        }
        assert_eq!((team.host_name(), team.conduit()), (world.host_name(), world.conduit()));
        Ok(())
    });
}
