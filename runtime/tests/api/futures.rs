//! Collectives and atomics as futures.

use std::pin::Pin;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::time::Duration;

use gasline::{Atomic, Counter};

use crate::{block_on, everywhere, ring};

#[test]
fn an_awaited_barrier_follows_earlier_messages_whichever_thread_runs_handlers() {
    everywhere(|world| {
        let handled = Arc::new(AtomicU32::new(0));
        let counter = Arc::clone(&handled);
        let count = world.handler(move |_, amount: u32| _ = counter.fetch_add(amount, SeqCst))?;
        for round in 1..=5 {
            // The first rank is asleep in its executor by the time that its messages come.
            std::thread::sleep(Duration::from_millis(10) * world.rank());
            (0..100).try_for_each(|_| count.send(ring(world).1, &1))?;
            block_on(world.barrier_async()?);
            assert_eq!(handled.load(SeqCst), 100 * round);
            world.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_handler_may_drop_a_barrier_that_waits_for_that_handler() {
    everywhere(|world| {
        let slot = Arc::new(Mutex::new(None));
        let taken = Arc::clone(&slot);
        let take = world.handler(move |_, _: u8| drop(taken.lock().unwrap().take()))?;
        let nothing = world.handler(|_, _: u8| ())?;
        if world.rank() == 0 {
            *slot.lock().unwrap() = Some(world.barrier_async()?);
        } else {
            std::thread::sleep(Duration::from_millis(50));
            take.send(0, &0)?;
            nothing.send(0, &0)?;
            world.barrier()?;
        }
        Ok(world.barrier()?)
    });
}

#[test]
fn futures_give_what_the_blocking_calls_do() {
    everywhere(|world| {
        let (me, size, (_, next)) = (world.rank(), world.size(), ring(world));
        let (cells, counters) = (world.alloc::<Atomic<usize>>(1)?, world.alloc::<Counter>(1)?);
        let digits =
            |left: [u64; 2], right: [u64; 2]| [left[0] * right[1] + right[0], left[1] * right[1]];
        let (sum, least, most) =
            (world.sum_async(me as usize)?, world.min_async(-(me as isize))?, world.max_async(me)?);
        let joined = world.allreduce_async([me.into(), 10], digits)?;
        let at_root = world.reduce_async(1, [me.into(), 10], digits)?;
        let long = world.allreduce_vec_async(vec![me; 5000], u32::max)?;
        let told = world.broadcast_async(1, vec![me; 30_000])?;
        block_on(async {
            assert!(told.await? == [1; 30_000] && long.await? == [size - 1; 5000]);
            let expected = (0..u64::from(size)).fold(0, |all, digit| 10 * all + digit);
            assert_eq!(at_root.await?.map(|it| it[0]), (me == 1).then_some(expected));
            assert_eq!((joined.await?[0], most.await?), (expected, size - 1));
            assert_eq!((least.await?, sum.await?), (1 - size as isize, (0..size as usize).sum()));
            let cell = cells.at(next, 0)?;
            assert_eq!(cell.fetch_add_async(usize::MAX)?.await?, 0);
            assert_eq!(cell.compare_and_swap_async(usize::MAX, 6)?.await?, usize::MAX);
            assert_eq!(cell.fetch_xor_async(3)?.await?, 6);
            cell.load_async()?.await.map(|value| assert_eq!(value, 5))
        })?;
        let counter = counters.at(next, 0)?;
        gasline::scope(|scope| scope.count(counter, 5))?;
        assert_eq!(
            [counter.fetch_sub(1)?, counter.compare_and_swap(4, 9)?, counter.load()?],
            [5, 4, 9]
        );
        assert_eq!(block_on(counter.fetch_add_async(3)?)?, 9);
        assert_eq!(block_on(counter.fetch_sub_async(2)?)?, 12);
        assert_eq!(block_on(counter.compare_and_swap_async(10, 1)?)?, 10);
        assert_eq!(block_on(counter.load_async()?)?, 1);
        Ok(())
    });
}

#[test]
fn dropping_a_future_does_not_wait_for_the_others() {
    everywhere(|world| {
        let go = world.alloc::<Atomic<u64>>(1)?;
        if world.rank() != 0 {
            // They start only when rank 0 has dropped its futures.
            go.local().at(0)?.wait_until(|value| value == 1)?;
            world.barrier()?;
            world.barrier()?;
            assert!(
                world.allreduce_vec_async(vec![1u64; 4000], |a, b| a + b)?.wait()?
                    == [u64::from(world.size()); 4000]
            );
            world.broadcast(1, &mut [9u64; 4000])?;
            return Ok(world.quiesce()?);
        }
        drop(world.barrier_async()?);
        let mut barrier = world.barrier_async()?;
        assert!(Pin::new(&mut barrier).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        drop(barrier);
        drop(world.allreduce_vec_async(vec![1u64; 4000], |a, b| a + b)?);
        drop(world.broadcast_async(1, vec![0u64; 4000])?);
        let innocent = std::hint::black_box([vec![7u64; 4000], vec![7; 4000]]);
        (1..world.size()).try_for_each(|rank| go.at(rank, 0)?.store(1))?;
        world.quiesce()?;
        assert!(std::hint::black_box(innocent).concat() == [7; 8000]);
        Ok(())
    });
}

#[test]
fn a_put_that_is_dropped_is_complete_by_the_next_barrier() {
    everywhere(|world| {
        const LEN: usize = 1 << 20;
        let shared = world.alloc::<u32>(LEN)?;
        drop(shared.on(ring(world).1)?.put_owned(vec![7; LEN])?);
        world.barrier()?;
        assert_eq!(shared.local().at(LEN - 1)?.get()?, 7);
        Ok(())
    });
}
