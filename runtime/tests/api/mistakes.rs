//! Misuse fails to compile, returns a typed error, or ends the job and says why.

use std::fmt::Debug;
use std::sync::Arc;

use gasline::raw::{Message, Mode};
use gasline::{Atomic, Distribution, Error, Test};

use crate::network;

macro_rules! assert_refused {
    ($call:expr, $error:pat) => {
        let result = $call;
        assert!(matches!(result, Err($error)), "{:?}", result.map(|_| "it was accepted"));
    };
}

#[test]
fn unsound_programs_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/api/misuse/*.rs");
}

#[test]
fn bad_arguments_are_refused() {
    gasline::test(2, |world| {
        let (shared, flags) = (world.alloc::<u32>(4)?, world.alloc::<Atomic<u64>>(1)?);
        let (part, array) = (shared.on(1)?, world.array::<u32>(4, Distribution::Block)?);
        assert_refused!(shared.at(2, 0), Error::RankOutOfRange { rank: 2, size: 2, .. });
        assert_refused!(shared.at(1, 4), Error::OutOfBounds { index: 4, len: 4, .. });
        assert_refused!(part.slice(2..=4), Error::BadRange { start: 2, end: 5, len: 4, .. });
        assert_refused!(part.slice(..=usize::MAX), Error::BadRange { .. });
        assert_refused!(part.slice(5..), Error::BadRange { .. });
        assert_refused!(part.put(&[1; 5]), Error::WrongLength { given: 5, expected: 4, .. });
        assert_refused!(part.get_owned(vec![]), Error::WrongLength { .. });
        assert_refused!(part.put_signal(&[1; 4], flags.at(0, 0)?, 1), Error::Invalid(_));
        assert_refused!(array.gather(&[0, 4]), Error::OutOfBounds { index: 4, .. });
        assert_refused!(array.scatter(&[0, 4], &[1, 1]), Error::OutOfBounds { .. });
        assert_refused!(array.write(usize::MAX, &[1, 1]), Error::BadRange { .. });
        assert_refused!(array.updater(|_, ()| ())?.update(4, ()), Error::OutOfBounds { .. });
        assert_eq!(array.sum()?, 0);
        assert_refused!(world.broadcast(2, &mut [0u8]), Error::RankOutOfRange { .. });
        assert_refused!(
            world.scatter(world.rank(), &[0; 3], &mut [0; 2]),
            Error::WrongLength { .. }
        );
        assert_refused!(world.all_to_all(&[0; 3]), Error::Invalid(_));
        let nothing = world.handler(|_, ()| ())?;
        assert_refused!(nothing.call(2, &()), Error::RankOutOfRange { .. });
        assert_refused!(nothing.batch().send(2, &()), Error::RankOutOfRange { .. });
        Ok(())
    });
}

#[test]
fn a_handler_reaches_its_own_memory_alone() {
    let body = |world: &gasline::World| {
        let (shared, inner) = (Arc::new(world.alloc::<u8>(1)?), world.clone());
        let echo = world.handler(|_, ()| ())?;
        let probe = world.handler(move |from, ()| {
            shared.local().put(&[1]).unwrap();
            assert_refused!(shared.on(from).unwrap().put(&[1]), Error::InHandler { .. });
            assert_refused!(echo.call(from, &()), Error::InHandler { .. });
            assert_refused!(inner.alloc::<u8>(1), Error::InHandler { .. });
            assert_refused!(inner.barrier(), Error::InHandler { .. });
        })?;
        probe.call(1 - world.rank(), &())?;
        Ok(())
    };
    gasline::test(2, body);
    network(2, "udp").run(body);
}

#[test]
fn ranks_that_disagree_all_learn_of_it() {
    #[track_caller]
    fn assert_mismatch(result: gasline::Result<impl Debug>, text: &str) {
        let error = result.unwrap_err();
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
        assert!(error.to_string().contains(text), "{error}");
    }

    gasline::test(3, |world| {
        let is_odd = world.rank() == 1;
        let other_type =
            if is_odd { world.alloc::<u32>(1).map(drop) } else { world.alloc::<f32>(1).map(drop) };
        assert_mismatch(other_type, "another element type");
        assert_mismatch(world.array::<u8>(usize::from(is_odd), Distribution::Block), "length");
        let other_handler =
            if is_odd { world.handler(|_, n: u8| n + 1) } else { world.handler(|_, n: u8| n + 2) };
        assert_mismatch(other_handler, "mistakes.rs");

        let mut both = [world.alloc::<u8>(1)?, world.alloc::<u8>(1)?];
        let kernel = |_: &mut [u8]| unreachable!("others may still write to this");
        assert_mismatch(both[usize::from(is_odd)].with_local(kernel), "another allocation");
        let [mut first, second] = both;
        assert_mismatch(if is_odd { first.with_local(|_| ()) } else { first.free() }, "is at");
        assert_eq!(world.handler(|_, n: u8| n + 3)?.call(1, &1)?, 4);
        Ok(second.free()?)
    });
}

#[test]
fn no_other_collective_can_stand_in_for_a_change_of_mode() {
    Test::new(2).fails_with("mismatched collectives", |world| {
        let shared = world.alloc::<u8>(1)?;
        if world.rank() == 0 {
            shared.into_local()?;
        } else {
            world.allgather(&[0u64; 6])?;
        }
        world.exit(0)
    });
}

#[test]
fn a_forgotten_updater_cannot_write_to_a_slice() {
    gasline::test(2, |world| {
        let mut array = world.array::<u8>(2, Distribution::Block)?;
        let mut set = array.updater(|value, ()| *value = 1)?;
        set.update(1 - world.rank() as usize, ())?;
        std::mem::forget(set);
        array.with_local(|mine| {
            assert_eq!(std::mem::take(&mut mine[0]), 1);
            world.quiesce().map(|()| assert_eq!(mine, [0]))
        })??;
        Ok(())
    });
}

#[test]
fn a_failure_ends_the_job_with_its_cause() {
    let job = Test::new(2);
    job.fails_with("a message from rank 0 panicked: too odd", |world| {
        let halve = world.handler(|_, number: u32| assert!(number.is_multiple_of(2), "too odd"))?;
        Ok(halve.call(1, &(world.rank() + 1))?)
    });
    job.fails_with("operator panicked: no order", |world| {
        Ok(world.allreduce(1u8, |_, _| panic!("no order")).map(drop)?)
    });
    job.fails_with("index 9 is out of bounds", |world| {
        Ok(world.alloc::<u8>(1)?.at(0, 9 * world.rank() as usize).map(drop)?)
    });
}

#[test]
fn a_raw_message_cannot_reach_the_safe_apis_handlers() {
    gasline::test(1, |world| {
        let runtime = world.raw_runtime();
        for handler in 253..=255 {
            let forged = Message { handler, args: &[0, 0], payload: Some(&[0; 32]) };
            let refusal = runtime.request(0, forged, Mode::Wait).unwrap_err();
            assert!(refusal.to_string().contains("belongs to the safe API"), "{refusal}");
            let prepared = runtime.prepare_request(0, 2, (32, 32), Mode::Wait)?;
            assert_refused!(prepared.commit(handler, &[0, 0], 32), Error::Invalid(_));
        }
        Ok(world.quiesce()?)
    });
}

#[test]
fn a_handler_copies_its_own_elements_in_bulk() {
    gasline::test(2, |world| {
        let (array, first) =
            (world.array::<u64>(8, Distribution::Block)?, 4 * world.rank() as usize);
        let probe = world.handler(move |_, ()| {
            let mine = array.parts().local();
            array.write(first, &[1, 2]).unwrap();
            gasline::Block::from(mine.slice(2..).unwrap())
                .copy_from(mine.slice(..2).unwrap())
                .unwrap();
            assert_refused!(array.scatter(&[first, 4 - first], &[9, 9]), Error::InHandler { .. });
            assert_refused!(array.to_vec(), Error::InHandler { .. });
            array.gather(&[first, first + 3]).unwrap()
        })?;
        assert_eq!(probe.call(0, &())?, [1, 2]);
        Ok(())
    });
}

#[test]
fn an_error_knows_where_the_call_was() {
    macro_rules! assert_here {
        ($call:expr) => {
            let error: Error = $call.map(drop).unwrap_err();
            let place = error.location().map(|place| (place.file(), place.line()));
            assert_eq!(place, Some((file!(), line!())), "{error}");
            assert!(
                error.to_string().contains(&format!("(at {}:{}:", file!(), line!())),
                "{error}"
            );
        };
    }

    gasline::test(1, |world| {
        let (shared, array) = (world.alloc::<u8>(4)?, world.array::<u8>(4, Distribution::Cyclic)?);
        let (echo, task) = (world.handler(|_, ()| ())?, world.task(|_, _, ()| async { Ok(()) })?);
        assert_here!(shared.at(0, 4));
        assert_here!(shared.at(0, 4));
        assert_here!(shared.local().slice(5..));
        assert_here!(shared.local().put(&[]));
        assert_here!(shared.local().get_owned(vec![]));
        assert_here!(shared.resolve(Default::default()));
        assert_here!(gasline::scope(|scope| scope.put(shared.local(), &[])));
        assert_here!(array.get(4));
        assert_here!(array.gather(&[4]));
        assert_here!(array.read(4, &mut [0]));
        assert_here!(echo.call(1, &()));
        assert_here!(echo.call_many(&[(1, ())]));
        assert_here!(echo.batch().send(1, &()));
        assert_here!(task.spawn(1, &()));
        assert_here!(world.broadcast(1, &mut [0u8]));
        assert_here!(world.reduce_async(1, 0u8, u8::max));
        assert_here!(world.alloc::<u8>(usize::MAX));
        assert_eq!(
            array.owner(4),
            Err(Error::OutOfBounds { call: "owner".into(), index: 4, len: 4 })
        );
        Ok(())
    });
}

#[test]
fn an_error_keeps_its_place_whatever_errors_follow() {
    gasline::test(1, |world| {
        let cells = world.alloc::<u8>(1)?;
        let line = line!() + 1;
        let first = cells.resolve(Default::default()).unwrap_err();
        let second = cells.resolve(Default::default()).unwrap_err();
        (2..99).for_each(|width| drop(gasline::Block::from(cells.local()).runs(width, 1)));
        assert_eq!([&first, &second].map(|it| it.location().unwrap().line()), [line, line + 1]);
        assert!(first == second && first == Error::StaleAddress);
        Ok(())
    });
}
