//! The safe API.

use gasline::{Atomic, Block, Builder, Error, scope};

use crate::client::device;

const LEN: usize = 30_000;

pub fn segments_and_blocks() {
    Builder::new().segment_size(1 << 20).run(|world| {
        let (rank, size) = (world.rank(), world.size());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let values = |rank: u32| Vec::from_iter((0..LEN as u32).map(|index| index * 8 + rank));
        let (host, arrived) = (world.alloc::<u32>(LEN)?, world.alloc::<Atomic<u64>>(1)?);
        for round in 1..=2 {
            let [a, b] = [(); 2].map(|()| world.alloc_device::<u32>(device(), LEN));
            let (a, b) = (a?, b?);
            assert!(a.device_pointer() != 0 && a.local().to_vec()? == [0; LEN]);
            world.barrier()?;
            a.on(next)?.put_owned(values(next))?.wait()?;
            world.barrier()?;
            scope(|scope| scope.copy_signal(b.on(next)?, a.local(), arrived.at(next, 0)?, 1))?;
            arrived.at(rank, 0)?.wait_until(|count| count == round)?;
            assert!(b.local().to_vec()? == values(previous));

            let columns = Block::from(a.on(next)?.slice(1..)?).runs(2, 100)?;
            let packed = host.local().slice(..LEN / 50)?;
            Block::from(packed).copy_from(columns)?;
            let expected =
                values(next).into_iter().enumerate().filter(|(at, _)| (1..3).contains(&(at % 100)));
            assert!(packed.to_vec()?.into_iter().eq(expected.map(|(_, value)| value)));

            assert!(matches!(a.local().put(&[1]), Err(Error::WrongLength { .. })));
            assert!(matches!(a.local().slice(..=LEN), Err(Error::BadRange { .. })));
            assert!(matches!(a.on(size), Err(Error::RankOutOfRange { .. })));
            assert!(Block::from(a.on(next)?).copy_from(b.on(next)?).is_err());
            assert!(columns.runs(1, 2).is_err() && Block::from(packed).runs(3, 2).is_err());
            world.barrier()?;
            std::mem::forget(a.on(next)?.put_owned(values(rank))?);
            a.free()?;
            b.free()?;
        }

        let too_much = if rank == 1 { usize::MAX } else { 1 };
        let cause = world.alloc_device::<u32>(device(), too_much).unwrap_err().to_string();
        assert!(cause.contains(if rank == 1 { "out of memory" } else { "rank 1" }), "{cause}");

        let first_only = world.alloc_device::<u32>((rank == 0).then(device), size as usize)?;
        assert_eq!(first_only.on(1)?.len(), 0);
        first_only.on(0)?.slice(rank as usize..=rank as usize)?.put(&[rank])?;
        world.barrier()?;
        assert!(first_only.on(0)?.to_vec()?.into_iter().eq(0..size));
        Ok(first_only.free()?)
    });
}
