//! Transfers in the order of a stream, through the safe API.

use gasline::{Builder, Stream};

use crate::client::device;

/// Each rank passes on what it was last sent, so any step that runs early spoils the result.
pub fn rounds_with_no_synchronisation() {
    Builder::new().segment_size(1 << 20).run(|world| {
        let (rank, size) = (world.rank(), world.size());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let stream = Stream::new(device())?;
        for len in [1, 1000, 300_001] {
            const ROUNDS: usize = 5;
            let values = |rank: u32| Vec::from_iter((0..len as u32).map(|at| at * 8 + rank));
            let data = world.alloc_device::<u32>(device(), (ROUNDS + 3) * len)?;
            let arrived = world.alloc_device::<u64>(device(), 1)?;
            let part = |rank, index: usize| data.on(rank)?.slice(index * len..(index + 1) * len);
            part(rank, 0)?.put(&values(rank))?;
            world.barrier()?;
            for round in 1..=ROUNDS {
                let source = part(rank, round - 1)?;
                part(next, round)?.put_signal_on_stream(source, arrived.on(next)?, 1, &stream)?;
                arrived.local().signal_wait_on_stream(round as u64, &stream)?;
            }
            part(next, ROUNDS + 1)?.put_on_stream(part(rank, ROUNDS)?, &stream)?;
            part(next, ROUNDS + 1)?.get_on_stream(part(rank, ROUNDS + 2)?, &stream)?;
            stream.synchronize()?;
            let origin = (rank + size * ROUNDS as u32 - ROUNDS as u32) % size;
            assert!(part(rank, ROUNDS + 2)?.to_vec()? == values(origin));

            assert!(part(next, 0)?.put_on_stream(part(previous, 0)?, &stream).is_err());
            assert!(part(next, 0)?.put_on_stream(data.local(), &stream).is_err());
            assert!(arrived.on(next)?.signal_wait_on_stream(1, &stream).is_err());
            data.free()?;
            arrived.free()?;
        }
        Ok(())
    });
}

/// A put waits on its stream while every rank drops both of its segments, and makes others.
pub fn a_dropped_segment_outlasts_its_transfers() {
    const LEN: usize = 100_000;
    Builder::new().segment_size(1 << 20).run(|world| {
        let next = (world.rank() + 1) % world.size();
        let stream = Stream::new(device())?;
        let new = || world.alloc_device::<u64>(device(), LEN);
        let (gate, result, dropped) = (new()?, new()?, new()?);
        dropped.local().put(&vec![7; LEN])?;
        // This maps the neighbours' segments before any stream waits.
        for segment in [&gate, &result, &dropped] {
            segment.on(next)?.slice(..1)?.to_vec()?;
        }
        world.barrier()?;
        gate.local().slice(..1)?.signal_wait_on_stream(1, &stream)?;
        dropped.on(next)?.get_on_stream(result.local(), &stream)?;
        drop(dropped);
        for _ in 0..20 {
            world.barrier()?;
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        gate.on(next)?.slice(..1)?.put(&[1])?;
        stream.synchronize()?;
        assert!(result.local().to_vec()? == vec![7; LEN]);
        Ok(world.barrier()?)
    });
}
