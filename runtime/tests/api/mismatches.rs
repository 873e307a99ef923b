//! Members whose collectives differ are told so, in the words of their program.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gasline::{Error, MainResult, Serde, Test, World};

use crate::network;

/// Expects a job to fail with both calls, of which either may be named first.
macro_rules! assert_mismatch {
    ($job:expr, $world:ident, $first:literal => $zero:expr, $second:literal => $others:expr) => {
        for text in [format!("rank 0 called {} at {}", $first, file!()), format!("{} at ", $second)]
        {
            $job.fails_with(&text, |$world| {
                match $world.rank() {
                    0 => drop($zero?),
                    _ => drop($others?),
                }
                Ok(())
            });
        }
    };
}

#[test]
fn members_that_give_different_types_end_the_job() {
    let near = Test::new(2);
    let far = network(2, "udp");
    assert_mismatch!(near, world,
        "allreduce of u64" => world.allreduce(1u64, |a, b| a + b),
        "allreduce of f64" => world.allreduce(1f64, |a, b| a + b));
    assert_mismatch!(far, world,
        "broadcast_async of i8" => world.broadcast_async(0, vec![0i8; 4])?.wait(),
        "broadcast of u32" => world.broadcast(0, &mut [0u32]));
    assert_mismatch!(near, world,
        "all_to_all_varying of i32" => world.all_to_all_varying(&[[1i32]; 2]),
        "all_to_all_varying of f32" => world.all_to_all_varying(&[[1f32]; 2]));
    assert_mismatch!(far, world,
        "allgather_values of alloc::string::String" => world.allgather_values(&String::new()),
        "Serde<u8>" => world.allgather_values(&Serde(1u8)));
}

#[test]
fn a_mismatch_names_each_call_and_what_differs() {
    let job = Test::new(2);
    assert_mismatch!(job, world,
        "sum of u32" => world.sum(1u32),
        "max of u32" => world.max(1u32));
    assert_mismatch!(job, world,
        "allgather of u16 on 2 bytes" => world.allgather(&[0u16]),
        "allgather of u16 on 4 bytes" => world.allgather(&[0u16; 2]));
}

#[test]
fn a_root_that_has_run_ahead_still_names_its_call() {
    let text = format!("rank 0 called broadcast of u8 at {}:{}:", file!(), line!() + 3);
    network(2, "udp").fails_with(&text, |world| {
        if world.rank() == 0 {
            world.broadcast(0, &mut [0u8])?;
            (0..100).try_for_each(|_| world.broadcast(0, &mut [0u16]))?;
        } else {
            std::thread::sleep(Duration::from_millis(100));
            world.broadcast(0, &mut [0i8])?;
        }
        Ok(())
    });
}

#[test]
fn a_mismatch_ends_the_job_though_the_other_member_never_polls() {
    let job = Test::new(2).env("GASLINE_PROGRESS", "off").env("GASNET_EXITTIMEOUT", "0.1");
    job.fails_with("rank 0 called broadcast of 1 bytes with root 0", |world| {
        if world.rank() == 0 {
            world.broadcast(0, &mut [0u8])?;
            std::thread::sleep(Duration::from_secs(1000));
        }
        Ok(world.broadcast(0, &mut [0i8])?)
    });
}

#[test]
fn members_may_make_a_call_in_different_forms_and_places() {
    crate::everywhere(|world| {
        if world.rank() == 0 {
            world.barrier_async()?.wait()?;
            assert_eq!(world.sum_async(1)?.wait()?, world.size());
            assert_eq!(world.allreduce(3u8, u8::max)?, 3);
        } else {
            world.barrier()?;
            assert_eq!(world.sum(1)?, world.size());
            world.allreduce_slice(&mut [0u8], u8::max)?;
        }
        Ok(())
    });
}

#[test]
fn a_hang_report_names_the_call() {
    let text = format!("in sum of u32 at {}:{}:", file!(), line!() + 3);
    Test::new(2).timeout(Duration::from_secs(2)).fails_with(&text, |world| {
        world.wait_until(|| world.rank() == 0)?;
        world.sum(1u32)?;
        Ok(())
    });
}

#[test]
fn a_second_thread_in_a_teams_collectives_is_refused() {
    static HAS_CLASHED: AtomicBool = AtomicBool::new(false);
    fn is_clash<T>(result: gasline::Result<T>) -> bool {
        matches!(result, Err(Error::Invalid(cause)) if cause.contains("two threads"))
    }

    gasline::test(2, |world| {
        let team = world.split(0, 0)?;
        let tell = world.handler(|_, ()| HAS_CLASHED.store(true, SeqCst))?;
        if world.rank() == 1 {
            world.wait_until(|| HAS_CLASHED.load(SeqCst))?;
            team.sum(0u64)?;
            return Ok(world.barrier()?);
        }
        // The first of these cannot return until the second has been refused.
        let sum = |team: gasline::Team| {
            let result = team.sum(1u64);
            tell.send(1, &()).unwrap();
            result
        };
        let results = std::thread::scope(|threads| {
            [(); 2].map(|()| threads.spawn(|| sum(team.clone()))).map(|it| it.join().unwrap())
        });
        assert!(results.into_iter().all(is_clash));
        assert!(is_clash(team.barrier()));
        Ok(world.barrier()?)
    });
}

#[test]
fn threads_may_take_turns_or_have_a_team_each() {
    fn body(world: &World) -> MainResult {
        let pending = world.sum_async(1)?;
        let total = std::thread::scope(|threads| threads.spawn(|| world.sum(2)).join().unwrap())?;
        assert_eq!([pending.wait()?, total], [world.size(), 2 * world.size()]);
        let teams = [world.split(0, 0)?, world.split(0, 0)?];
        std::thread::scope(|threads| {
            for (team, value) in teams.iter().zip([1, 1000]) {
                threads.spawn(move || {
                    (0..200).for_each(|_| assert_eq!(team.sum(value), Ok(value * team.size())));
                });
            }
        });
        Ok(())
    }

    gasline::test(2, body);
    network(2, "udp").run(body);
}
