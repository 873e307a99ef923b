//! Code of the program's that runs between collectives: its failures, and what others do meanwhile.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gasline::{Atomic, Boundary, Distribution, Error, MainResult, Test, World};

use crate::{block_on, everywhere, network, ring};

/// Fails on rank 1, and on the others makes a collective that rank 1 has skipped.
fn fail_or_sum(world: &World) -> Result<f64, std::io::Error> {
    match world.rank() {
        1 => Err(std::io::Error::other("no forcing file")),
        _ => world.sum(1.0).map_err(std::io::Error::other),
    }
}

#[test]
fn an_error_in_a_phase_ends_the_job_with_that_error() {
    let phases: [fn(&World) -> MainResult; _] = [
        |world| {
            let mut plate = world.grid::<f64, 2>([16, 16], 1, Boundary::Periodic)?;
            plate.with_local(|tile| -> MainResult {
                for step in 0..10 {
                    tile.exchange_halos()?;
                    if world.rank() == 1 && step == 3 {
                        Err("no forcing file")?;
                    }
                }
                Ok(())
            })?
        },
        |world| Ok(world.alloc::<u8>(1)?.with_local(|_| fail_or_sum(world))?.map(drop)?),
        |world| {
            let mut array = world.array::<u8>(9, Distribution::Block)?;
            let mut inner = world.alloc::<u8>(1)?;
            Ok(array.read_only(|_| inner.with_local(|_| fail_or_sum(world)))??.map(drop)?)
        },
        |world| {
            let mut map = world.hash_map(|_: &mut u8, _| ())?;
            (0..99u8).try_for_each(|key| map.insert(&key, &1))?;
            Ok(map.between_rounds(|_| fail_or_sum(world))?.map(drop)?)
        },
        |world| {
            let waiting = world.task(|_, _, ()| {
                std::thread::sleep(Duration::from_secs(1000));
                async { Ok(()) }
            })?;
            world.task_scope(|| {
                waiting.spawn(0, &())?;
                Ok(fail_or_sum(world).map(drop)?)
            })
        },
    ];
    for phase in phases {
        Test::new(3).fails_with("no forcing file", phase);
    }
    network(3, "udp").fails_with("no forcing file", phases[0]);
}

#[test]
fn a_panic_in_a_phase_ends_the_job_even_if_it_is_caught() {
    Test::new(2).fails_with("panicked: as planned", |world| {
        let mut shared = world.alloc::<u8>(1)?;
        let kernel = |_: &mut [u8]| assert!(world.rank() == 0, "as planned");
        let _ = catch_unwind(AssertUnwindSafe(|| shared.with_local(kernel)));
        Ok(())
    });
}

#[test]
fn a_rank_that_handles_its_kernels_error_carries_on_in_step() {
    everywhere(|world| {
        let (before, next) = ring(world);
        let mut shared = world.alloc::<u32>(1)?;
        let signals = world.alloc::<Atomic<u32>>(1)?;
        for round in 1..=4 {
            let outcome = shared.with_local(|mine| {
                if world.rank() != 0 {
                    std::thread::sleep(Duration::from_millis(20));
                }
                mine[0] = round;
                if world.rank() == 0 { Err("no luck") } else { Ok(()) }
            })?;
            assert_eq!(outcome.is_err(), world.rank() == 0);
            // Each of these needs the others to have left their kernels.
            match round {
                1 => assert_eq!(shared.at(next, 0)?.get()?, 1),
                2 => assert_eq!(world.sum(1)?, world.size()),
                3 => assert_eq!(world.split(0, 0)?.size(), world.size()),
                _ => {
                    signals.at(before, 0)?.store(1)?;
                    signals.local().at(0)?.wait_until(|signal| signal == 1)?;
                }
            }
        }
        Ok(shared.with_local(|_| Err::<(), _>("the last")).map(drop)?)
    });
}

#[test]
fn a_rank_that_handles_the_error_and_then_only_spins_holds_nobody_up() {
    static IS_TOLD: AtomicBool = AtomicBool::new(false);
    gasline::test(2, |world| {
        let tell = world.handler(|_, ()| IS_TOLD.store(true, SeqCst))?;
        let mut shared = world.alloc::<u8>(1)?;
        if shared.with_local(|_| if world.rank() == 0 { Err(()) } else { Ok(()) })?.is_ok() {
            return Ok(tell.send(0, &())?);
        }
        while !IS_TOLD.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    });
}

#[test]
fn a_collective_on_an_array_first_applies_the_updates_that_were_accepted() {
    everywhere(|world| {
        let size = u64::from(world.size());
        let mut array = world.array::<u64>(1000, Distribution::Cyclic)?;
        let mut add = array.updater(|total, amount: u64| *total += amount)?.detach();
        let mut add_one = || (0..1000).try_for_each(|index| add.update(index, 1));
        add_one()?;
        assert_eq!(array.sum()?, 1000 * size);
        add_one()?;
        array.with_local(|mine| assert!(mine.iter().all(|total| *total == 2 * size)))?;
        add_one()?;
        array.read_only(|all| {
            // These belong after the phase.
            add_one()?;
            world.quiesce()?;
            assert_eq!((all.get(999)?, all.local()[0]), (3 * size, 3 * size));
            gasline::Result::Ok(())
        })??;
        assert_eq!((array.get(999)?, array.min()?), (4 * size, Some(4 * size)));
        add_one()?;
        array.free()?;
        assert!(matches!(add.update(0, 1), Err(Error::Released { .. })));
        assert!(matches!(add.fetch_update(&[(0, 1)]), Err(Error::Released { .. })));
        Ok(())
    });
}

#[test]
fn fetching_updates_of_an_array_are_atomic() {
    everywhere(|world| {
        let array = world.array::<u32>(7, Distribution::Block)?;
        let mut add = array.updater(|total, amount: u32| *total += amount)?;
        assert!(add.fetch_update(&[(0, 1), (7, 1)]).is_err());
        let updates = Vec::from_iter((0..7000).map(|number| (number % 7, 1)));
        let tickets = add.fetch_update(&updates)?;
        let mut all = world.allgather(&Vec::from_iter(tickets.into_iter().skip(3).step_by(7)))?;
        all.sort_unstable();
        assert!(all.into_iter().eq(0..1000 * world.size()));
        if world.rank() == 0 {
            add.update(6, 5)?;
            assert_eq!(add.fetch_update(&[(6, 0)])?, [1000 * world.size() + 5]);
        }
        Ok(())
    });
}

#[test]
fn tasks_use_an_array_between_its_phases_and_never_during_one() {
    everywhere(|world| {
        let (_, next) = ring(world);
        let mut array = world.array::<u32>(30, Distribution::Cyclic)?;
        let proxy = array.proxy();
        let read = world.task(move |this, _, is_first: bool| {
            let proxy = proxy.clone();
            async move {
                let array = proxy.access()?;
                let all = array.to_vec()?;
                assert!(all.iter().all(|value| *value == all[0] && *value != u32::MAX), "{all:?}");
                // It keeps its access while another rank's task needs one.
                if is_first {
                    let second = this.call_async(next, &false)?;
                    second.await?;
                }
                Ok(all[0])
            }
        })?;
        for round in 1..=8 {
            let replies = [read.call_async(next, &true)?, read.call_async(0, &true)?];
            array.with_local(|mine| {
                mine.fill(u32::MAX);
                std::thread::sleep(Duration::from_millis(1));
                mine.fill(round);
            })?;
            for reply in replies {
                assert!(block_on(reply)? >= round - 1);
            }
            // The others may be in the next phase by now.
            assert_eq!(read.call(next, &true)?, round);
        }

        let proxy = array.proxy();
        let refusal = array
            .with_local(|_| proxy.access().is_err_and(|it| matches!(it, Error::StillLocal { .. })));
        assert_eq!(refusal, Ok(true));
        let access = proxy.access()?;
        assert!(
            array.with_local(|_| ()).unwrap_err().to_string().contains("still has an `Access`")
        );
        drop(access);
        array.free()?;
        assert!(matches!(proxy.access(), Err(Error::Released { .. })));
        Ok(())
    });
}

#[test]
fn between_rounds_an_aggregator_has_just_the_messages_of_the_last() {
    everywhere(|world| {
        let size = world.size();
        let mut inbox = world.aggregator(Vec::new(), |seen, _, round: u32| seen.push(round))?;
        // More than a batch holds.
        let each = 5000;
        (0..each * size).try_for_each(|number| inbox.send(number % size, &0))?;
        for round in 0..6 {
            inbox.between_rounds(|seen, sender| {
                if world.rank() == round % size {
                    std::thread::sleep(Duration::from_millis(10));
                }
                (0..each * size).try_for_each(|number| sender.send(number % size, &(round + 1)))?;
                sender.wait()?;
                assert!(std::mem::take(seen) == vec![round; (each * size) as usize]);
                gasline::Result::Ok(())
            })??;
        }
        assert_eq!(inbox.with_state(|_| world.sum(1))?, size);
        assert_eq!(inbox.finish()?.len(), (each * size) as usize);
        Ok(())
    });
}

#[test]
fn a_rank_that_handles_the_error_finds_its_updates_in_its_own_part() {
    gasline::test(2, |world| {
        let mut array = world.array::<u32>(2, Distribution::Block)?;
        let mut add = array.updater(|total, amount: u32| *total += amount)?.detach();
        let outcome = array.with_local(|_| {
            add.update(world.rank() as usize, 7).and_then(|()| add.flush()).unwrap();
            Err::<(), _>("no luck")
        })?;
        assert!(outcome.is_err() && array.iter_local().all(|(_, total)| total == 7));
        Ok(())
    });
}

#[test]
fn a_failed_phase_holds_up_no_other_threads_team() {
    gasline::test(2, |world| {
        let other = world.split(0, 0)?;
        let mut shared = world.alloc::<u8>(1)?;
        let sum_on_a_thread = || std::thread::scope(|it| it.spawn(|| other.sum(1)).join().unwrap());
        // Rank 1 leaves its kernel only after a sum that rank 0 makes once its own has failed.
        let outcome = shared.with_local(|_| match world.rank() {
            0 => Err(Error::invalid("no luck")),
            _ => sum_on_a_thread(),
        })?;
        assert_eq!(outcome.or_else(|_| sum_on_a_thread())?, 2);
        Ok(())
    });
}

#[test]
fn nobody_waits_for_a_local_that_has_been_dropped() {
    gasline::test(2, |world| {
        let shared = world.alloc::<u8>(1)?;
        let proxy = shared.proxy();
        let local = shared.into_local()?;
        let waiter = std::thread::spawn(move || proxy.access().map(drop));
        drop(local);
        assert!(matches!(waiter.join().unwrap(), Err(Error::Released { .. })));
        Ok(())
    });
}

#[test]
fn an_array_that_is_made_while_one_rank_has_something_to_reclaim_takes_updates() {
    Test::new(3).env("GASLINE_PROGRESS", "runtime").run(|world| {
        let _kept = Some(world.alloc::<u8>(1)?).filter(|_| world.rank() != 0);
        let array = world.array::<u32>(30, Distribution::Cyclic)?;
        let mut add = array.updater(|total, amount: u32| *total += amount)?;
        (0..30).try_for_each(|index| add.update(index, 1))?;
        assert_eq!(array.sum()?, 90);
        Ok(())
    });
}
