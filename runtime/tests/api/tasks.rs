//! Remote tasks, their scopes, and distributed objects.

use std::future::pending;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::time::Duration;

use gasline::{Error, Object, Serde, Task, Test, World};

use crate::{block_on, everywhere, network, ring};

/// A task that counts itself and spawns `fan` more on the next ranks, down to a depth.
fn tree(world: &World, count: &Arc<AtomicU64>) -> gasline::Result<Task<(u32, u32)>> {
    let (me, size, count) = (world.rank(), world.size(), count.clone());
    world.task(move |this, _, (depth, fan): (u32, u32)| {
        count.fetch_add(1, SeqCst);
        async move {
            for child in (1..=fan).filter(|_| depth > 0) {
                this.spawn((me + child) % size, &(depth - 1, fan))?;
            }
            Ok(())
        }
    })
}

#[test]
fn quiesce_and_scopes_wait_for_whole_trees() {
    everywhere(|world| {
        let (count, size) = (Arc::new(AtomicU64::new(0)), u64::from(world.size()));
        let (tree, seen) = (tree(world, &count)?, count.clone());
        let take = world.handler(move |_, ()| seen.swap(0, SeqCst))?;
        let take_all = || take.call_many(&Vec::from_iter((0..world.size()).map(|rank| (rank, ()))));
        tree.spawn(0, &(60, 1))?;
        tree.spawn(1, &(5, 3))?;
        world.quiesce()?;
        assert_eq!(world.sum(count.swap(0, SeqCst))?, size * (61 + 364));

        if world.rank() == 1 {
            world.task_scope(|| tree.spawn(0, &(100, 1)))?;
            assert_eq!(take_all()?.iter().sum::<u64>(), 101);
            world.task_scope(|| tree.call(0, &(9, 2)))?;
            assert_eq!(take_all()?.iter().sum::<u64>(), 1023);
            // More than a thread may spawn ahead.
            world.task_scope(|| (0..5000).try_for_each(|_| tree.spawn(0, &(0, 0))))?;
            assert_eq!(take_all()?[0], 5000);
        }
        world.barrier()?;

        let relay = tree.clone();
        world.handler(move |from, ()| relay.spawn(from, &(9, 1)).unwrap())?.send(0, &())?;
        let kept = tree.clone();
        tree.release()?;
        assert_eq!((world.sum(count.load(SeqCst))?, Arc::strong_count(&count)), (size * 10, 2));
        assert!(matches!(kept.spawn(0, &(0, 0)), Err(Error::Released { .. })));
        Ok(())
    });
}

#[test]
fn tasks_call_await_transfer_and_return_anything() {
    everywhere(|world| {
        let (_, next) = ring(world);
        let cells = Arc::new(world.alloc::<gasline::Atomic<u64>>(1)?);
        let (double, counter) = (world.handler(|_, n: u64| 2 * n)?, cells.clone());
        let fibonacci = world.task(move |this, _, (n, blocks): (u64, bool)| {
            let (double, cells) = (double.clone(), counter.clone());
            async move {
                if n < 2 {
                    let added = cells.at(next, 0)?.fetch_add_async(1)?;
                    added.await?;
                    return Ok(double.call_async(next, &n)?.await? / 2);
                }
                let first = this.call_async(next, &(n - 1, blocks))?;
                let second: u64 = match blocks {
                    true => this.call(next, &(n - 2, blocks))?,
                    false => this.call_async(next, &(n - 2, blocks))?.await?,
                };
                Ok(first.await? + second)
            }
        })?;
        assert_eq!(block_on(fibonacci.call_async(next, &(9, false))?)?, 34);
        assert_eq!(fibonacci.call(next, &(5, true))?, 5);
        world.barrier()?;
        assert_eq!(world.sum(cells.local().at(0)?.load()?)?, u64::from(world.size()) * (55 + 8));

        let twice = world.task(|_, _, text: String| async move { Ok(text.repeat(2)) })?;
        let long = "ab".repeat(50_000);
        assert!(world.task_scope(|| twice.call(next, &long))? == long.repeat(2));
        Ok(())
    });
}

#[test]
fn tasks_that_block_hold_up_nothing() {
    let body = |world: &World| {
        let (all_there, done) = (Arc::new(Barrier::new(5)), Arc::new(AtomicBool::new(false)));
        let (gate, flag) = (all_there.clone(), done.clone());
        let meet = world.task(move |_, _, ()| {
            gate.wait();
            async { Ok(()) }
        })?;
        let (echo, finish) = (
            world.task(|_, _, n: u8| async move { Ok(n) })?,
            world.handler(move |_, ()| flag.store(true, SeqCst))?,
        );
        if world.rank() == 0 {
            (0..4).try_for_each(|_| meet.spawn(1, &()))?;
            assert_eq!(echo.call(1, &7)?, 7);
            finish.call(1, &())?;
        } else {
            // This thread makes no call of the library.
            while !done.load(SeqCst) {
                std::thread::yield_now();
            }
            all_there.wait();
        }
        Ok(())
    };
    gasline::test(2, body);
    network(2, "udp").run(body);
}

#[test]
fn tasks_use_rayon_while_all_its_threads_wait_for_tasks() {
    Test::new(2).env("RAYON_NUM_THREADS", "2").run(|world| {
        let add = world.task(|_, _, n: u64| async move {
            let (left, right) = rayon_core::join(|| n, || n);
            let (give, take) = mpsc::channel();
            rayon_core::spawn(move || give.send(n).unwrap());
            Ok(left + right + take.recv()?)
        })?;
        let (add, other) = (&add, 1 - world.rank());
        rayon_core::scope(|pool| {
            (0..40).for_each(|n| pool.spawn(move |_| assert_eq!(add.call(other, &n), Ok(3 * n))));
        });
        Ok(())
    });
}

#[test]
fn a_task_that_goes_wrong_ends_the_job_and_is_named() {
    let (job, run) = (Test::new(2), |world: &World, how: u8| {
        let (inner, me) = (world.clone(), world.rank());
        let task = world.task(move |this, _, (hops, how): (u8, u8)| {
            let world = inner.clone();
            async move {
                match (hops, how) {
                    (1.., _) => this.spawn(1 - me, &(hops - 1, how))?,
                    (_, 0) => panic!("on rank {me}"),
                    (_, 1) => world.quiesce()?,
                    _ => pending().await,
                }
                Ok(())
            }
        })?;
        // The end of the job must follow every hop to get to the failure.
        if me == 0 {
            task.spawn(0, &(51, how))?;
        }
        Ok(())
    });
    job.fails_with("started by rank 0, panicked: on rank 1", |world| run(world, 0));
    job.fails_with("failed: quiesce: a task cannot wait", |world| run(world, 1));
    job.fails_with("can never wake it", |world| run(world, 2));
}

#[test]
fn an_object_is_reached_by_its_handle_and_then_dropped() {
    type List = Object<Mutex<Vec<u32>>>;

    everywhere(|world| {
        let (before, next) = ring(world);
        let push =
            world.task(|_, from, (list, Serde(more)): (List, Serde<Vec<List>>)| async move {
                more.iter().chain([&list]).for_each(|list| list.lock().unwrap().push(from));
                Ok(())
            })?;
        let (first, second): (List, List) =
            (world.object(vec![7].into())?, world.object(vec![].into())?);
        push.spawn(next, &(first.clone(), Serde(vec![second.clone(); 2])))?;
        assert_eq!(first.free()?.unwrap().into_inner()?, [7, before]);
        let kept = second.clone();
        assert!(second.free()?.is_none() && *kept.lock().unwrap() == [before; 2]);
        assert!(matches!(push.spawn(next, &(kept, Serde(vec![]))), Err(Error::Released { .. })));

        let witness = Arc::new(());
        let touch = world.handler(|_, object: Object<Arc<()>>| Arc::strong_count(&*object))?;
        let last = Some(world.object(witness.clone())?).filter(|_| world.rank() == 0);
        world.quiesce()?;
        if let Some(last) = last {
            assert_eq!(touch.call(1, &last)?, 2);
        }
        world.quiesce()?;
        assert_eq!(Arc::strong_count(&witness), 1);
        Ok(())
    });
}

#[test]
fn a_rayon_thread_that_waits_for_a_task_runs_no_other_job() {
    network(2, "udp").env("RAYON_NUM_THREADS", "1").run(|world| {
        let slow = world.task(|_, _, n: u8| async move {
            std::thread::sleep(Duration::from_millis(2));
            Ok(n)
        })?;
        let log = Mutex::new(Vec::new());
        let call = |n| {
            let mut log = log.try_lock().expect("another job runs under this thread's lock");
            log.push(world.task_scope(|| slow.call(1 - world.rank(), &n)).unwrap());
        };
        rayon_core::scope(|pool| (0..20).for_each(|n| pool.spawn(move |_| call(n))));
        assert_eq!(log.into_inner()?.len(), 20);
        Ok(())
    });
}

#[test]
fn a_child_belongs_to_the_scope_of_its_handle_and_to_that_of_its_thread() {
    static HAS_ENDED: AtomicBool = AtomicBool::new(false);
    gasline::test(1, |world| {
        let (give, take) = mpsc::channel();
        let task: Task<bool> = world.task(move |this, _, is_child: bool| {
            if is_child {
                std::thread::sleep(Duration::from_millis(200));
                HAS_ENDED.store(true, SeqCst);
            } else {
                let (spawned, has_spawned) = mpsc::channel::<()>();
                give.send((this, spawned)).unwrap();
                let _ = has_spawned.recv();
            }
            async { Ok(()) }
        })?;
        std::thread::scope(|threads| {
            threads.spawn(move || {
                let (this, spawned) = take.recv().unwrap();
                world.task_scope(|| this.spawn(0, &true).map(|()| drop(spawned))).unwrap();
                assert!(HAS_ENDED.load(SeqCst));
            });
            world.task_scope(|| task.spawn(0, &false)).unwrap();
            assert!(HAS_ENDED.load(SeqCst));
        });
        Ok(())
    });
}
