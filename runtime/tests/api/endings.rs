//! What was accepted is delivered, and ranks that have returned are known to have.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use gasline::{Atomic, Batch, Error, MainResult, Test, World};

use crate::{everywhere, network, ring};

/// Runs a job, and returns what each rank's closure gives once `gasline::run` has returned there.
fn after_run<F: FnOnce() -> String + 'static>(
    (job, name): (Test, &str),
    body: impl FnOnce(&World) -> MainResult<F>,
) -> Vec<String> {
    /// A rank exits after `run`, which runs the destructors of its thread.
    struct AtExit(PathBuf, Option<Box<dyn FnOnce() -> String>>);

    impl Drop for AtExit {
        fn drop(&mut self) {
            std::fs::write(&self.0, self.1.take().unwrap()()).unwrap();
        }
    }

    thread_local!(static AT_EXIT: RefCell<Option<AtExit>> = const { RefCell::new(None) });
    let path = |rank| PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{rank}"));
    let launcher = std::env::var_os("GASLINE_TEST_JOB").is_none();
    job.run(|world| {
        AT_EXIT.set(Some(AtExit(path(world.rank()), Some(Box::new(body(world)?)))));
        Ok(())
    });
    let take = |path| {
        std::fs::read_to_string(&path).and_then(|it| std::fs::remove_file(path).map(|()| it))
    };
    (0..2).filter(|_| launcher).map(|rank| take(path(rank)).unwrap()).collect()
}

fn both_ways(test: &str) -> [(Test, &str); 2] {
    [(Test::new(2), test), (network(2, "udp"), test)]
}

#[test]
fn handles_that_outlive_run_give_errors() {
    for job in both_ways("outlive") {
        let reports = after_run(job, |world| {
            let (words, cells) = (world.alloc::<u64>(1)?, world.alloc::<Atomic<u64>>(1)?);
            let (echo, task) =
                (world.handler(|_, ()| ())?, world.task(|_, _, ()| async { Ok(()) })?);
            let (array, other) =
                (world.array::<u8>(2, gasline::Distribution::Block)?, 1 - world.rank());
            let (mut batch, world) = (echo.batch(), world.clone());
            Ok(move || {
                let results = [
                    echo.call(other, &()),
                    echo.send(other, &()),
                    batch.send(other, &()),
                    echo.batch().send(other, &()),
                    task.spawn(other, &()),
                    words.at(other, 0).and_then(|word| word.put(1)),
                    words.on(other).and_then(|part| part.get_owned(vec![0])).map(drop),
                    cells.at(other, 0).and_then(|cell| cell.load()).map(drop),
                    array.gather(&[0, 1]).map(drop),
                    world.barrier(),
                    world.sum_async(1).map(drop),
                    world.alloc::<u8>(1).map(drop),
                    world.quiesce(),
                ];
                let wrong = results.iter().position(|it| !matches!(it, Err(Error::Ended { .. })));
                format!("{wrong:?} {:?}", words.local().to_vec())
            })
        });
        assert!(reports.iter().all(|report| report == "None Ok([0])"), "{reports:?}");
    }
}

#[test]
fn what_other_threads_send_as_the_job_ends_is_refused_or_handled() {
    for job in both_ways("racing") {
        let reports = after_run(job, |world| {
            let (handled, other) = (Arc::new(AtomicU64::new(0)), 1 - world.rank());
            let seen = handled.clone();
            let count = world.handler(move |_, ()| seen.fetch_add(1, SeqCst))?;
            let (mut batch, (started, has_started)) = (count.batch(), mpsc::channel());
            let sender = std::thread::spawn(move || {
                let mut accepted = 0;
                while [count.send(other, &()), batch.send(other, &())]
                    .iter()
                    .flatten()
                    .map(|()| accepted += 1)
                    .count()
                    > 0
                {
                    let _ = started.send(());
                    std::thread::sleep(Duration::from_micros(50));
                }
                accepted
            });
            has_started.recv()?;
            Ok(move || format!("{} {}", sender.join().unwrap(), handled.load(SeqCst)))
        });
        if let [first, second] = &reports[..] {
            assert!(first.split(' ').eq(second.rsplit(' ')), "{reports:?}");
        }
    }
}

#[test]
fn batches_are_delivered_from_any_thread_and_from_handlers() {
    thread_local!(static BATCH: RefCell<Option<Batch<u64>>> = const { RefCell::new(None) });

    everywhere(|world| {
        let (total, (_, next)) = (Arc::new(AtomicU64::new(0)), ring(world));
        let sum = total.clone();
        let add = world.handler(move |_, amount| sum.fetch_add(amount, SeqCst))?;
        let send = move || {
            BATCH.with_borrow_mut(|it| it.get_or_insert_with(|| add.batch()).send(next, &1))
        };
        let (in_thread, in_handler) = (send.clone(), send.clone());
        let forward = world.handler(move |_, ()| send().unwrap())?;
        (0..100).try_for_each(|_| forward.send(next, &()))?;

        let ((sent, has_sent), (_keep, parked)) = (mpsc::channel(), mpsc::channel::<()>());
        std::thread::spawn(move || {
            sent.send((0..100).try_for_each(|_| in_thread())).unwrap();
            let _ = parked.recv();
        });
        has_sent.recv()??;

        // More than a buffer holds, where nothing may be sent.
        let many = world.handler(move |_, ()| (0..5000).try_for_each(|_| in_handler()).unwrap())?;
        many.send(next, &())?;
        world.quiesce()?;
        assert_eq!(total.load(SeqCst), 5200);
        Ok(())
    });
}

#[test]
fn a_released_handler_gives_up_what_it_captured() {
    everywhere(|world| {
        let (log, (_, next)) = (Arc::new(Mutex::new(Vec::new())), ring(world));
        let (first, second) = (log.clone(), log.clone());
        let dropped = world.handler(move |_, ()| first.lock().unwrap().len())?;
        let note = world.handler(move |_, number: u8| second.lock().unwrap().push(number))?;
        let (kept, mut batch) = (note.clone(), note.batch());
        note.send(next, &1)?;
        batch.send(next, &1)?;
        note.release()?;
        assert_eq!((Arc::strong_count(&log), log.lock().unwrap().len()), (2, 2));
        for refused in [kept.call(next, &2), batch.send(next, &2), kept.batch().send(next, &2)] {
            assert!(matches!(refused, Err(Error::Released { .. })));
        }
        world.quiesce()?;
        if world.rank() == 0 {
            assert_eq!(dropped.call(1, &())?, 2);
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_has_returned_passes_no_collective() {
    let gone = "rank 0 has ended, but rank 1 called";
    for job in [Test::new(2), network(7, "udp")] {
        let place = format!("{}:{}:23", file!(), line!() + 4);
        job.fails_with(&format!("{gone} barrier at {place} (collective 3 of the world"), |world| {
            world.alloc::<u8>(1)?.with_local(|_| ())?;
            if world.rank() != 0 {
                world.barrier()?;
                world.exit(0);
            }
            Ok(())
        });
    }
    // In a team, and where no message of the collective goes to the rank that has returned.
    network(3, "udp").fails_with(&format!("{gone} broadcast"), |world| {
        let team = world.split(u32::from(world.rank() == 2), 0)?;
        if world.rank() == 1 {
            team.broadcast(0, &mut [0u8])?;
        }
        Ok(())
    });
}

#[test]
fn a_hang_report_names_the_handler_that_is_stuck() {
    let line = line!() + 4;
    let job = network(2, "udp").timeout(Duration::from_secs(4));
    job.fails_with(&format!("in the handler at {}:{line}", file!()), |world| {
        let (table, other) = (&*Box::leak(Box::new(Mutex::new(0u8))), 1 - world.rank());
        let (_held, find) = (table.lock(), world.handler(|_, ()| *table.lock().unwrap())?);
        // One for each thread that could answer the launcher.
        find.send(other, &())?;
        Ok(find.call(other, &()).map(drop)?)
    });
}
