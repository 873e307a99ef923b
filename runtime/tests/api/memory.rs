//! Allocation, put, get, atomics and signals.

use gasline::{Atomic, Error, GlobalAddress, Test, scope};

use crate::{block_on, everywhere, ring};

fn pattern(rank: u32, len: usize) -> Vec<u64> {
    (0..len as u64).map(|index| index << 8 | u64::from(rank)).collect()
}

#[test]
fn every_kind_of_put_and_get_moves_the_data() {
    everywhere(|world| {
        let (me, (previous, next)) = (world.rank(), ring(world));
        for len in [0, 1, 7, 100_000] {
            let shared = world.alloc::<u64>(4 * len)?;
            let quarter = |index: usize| shared.on(next)?.slice(index * len..(index + 1) * len);
            let mine = pattern(me, len);
            quarter(0)?.put(&mine)?;
            assert_eq!(quarter(1)?.put_owned(mine.clone())?.wait()?, mine);
            assert_eq!(block_on(quarter(2)?.put_owned(mine.clone())?), mine);
            scope(|scope| scope.put(quarter(3)?, &mine))?;
            block_on(world.barrier_async()?);
            assert_eq!(shared.local().to_vec()?, pattern(previous, len).repeat(4));

            let mut scoped = vec![0; len];
            scope(|scope| scope.get(quarter(0)?, &mut scoped))?;
            assert_eq!(scoped, mine);
            assert_eq!(quarter(1)?.to_vec()?, mine);
            assert_eq!(block_on(quarter(2)?.get_owned(vec![0; len])?), mine);
            let polled = quarter(3)?.get_owned(vec![0; len])?;
            while !polled.is_done() {}
            assert_eq!(polled.wait()?, mine);
            shared.free()?;
        }
        Ok(())
    });
}

#[test]
fn atomics_and_signals_count_exactly() {
    everywhere(|world| {
        let (me, size, (previous, next)) = (world.rank(), world.size(), ring(world));
        let (counters, data) = (world.alloc::<Atomic<u64>>(2)?, world.alloc::<u64>(5000)?);
        let counter = counters.at(0, 0)?;
        let tickets = (0..50).map(|_| counter.fetch_add(1)).collect::<Result<Vec<_>, _>>()?;
        let mut tickets = world.allgather(&tickets)?;
        tickets.sort_unstable();
        assert_eq!(tickets, Vec::from_iter(0..50 * u64::from(size)));
        scope(|scope| (0..50).try_for_each(|_| scope.add(counter, 2)))?;
        counter.wait_until(|count| count == 150 * u64::from(size))?;

        data.on(next)?.put_signal(&pattern(me, 5000), counters.at(next, 1)?, 3)?;
        assert_eq!(counters.at(me, 1)?.wait_until(|signal| signal > 0)?, 3);
        assert_eq!(data.local().to_vec()?, pattern(previous, 5000));

        let (integers, floats) = (world.alloc::<Atomic<i32>>(1)?, world.alloc::<Atomic<f64>>(1)?);
        let (cell, float) = (integers.at(next, 0)?, floats.at(next, 0)?);
        cell.store(-6)?;
        let olds = [
            cell.fetch_mul(-2)?,
            cell.fetch_sub(2)?,
            cell.fetch_or(5)?,
            cell.fetch_and(6)?,
            cell.fetch_xor(3)?,
            cell.fetch_min(-1)?,
            cell.fetch_max(4)?,
            cell.compare_and_swap(0, 8)?,
            cell.compare_and_swap(4, 9)?,
            cell.swap(1)?,
        ];
        assert_eq!(olds, [-6, 12, 10, 15, 6, 5, -1, 4, 4, 9]);
        assert_eq!([float.fetch_add(1.5)?, float.fetch_mul(3.0)?, float.load()?], [0.0, 1.5, 4.5]);
        Ok(())
    });
}

#[test]
fn a_change_of_mode_waits_for_forgotten_transfers() {
    everywhere(|world| {
        let (me, (previous, next)) = (world.rank(), ring(world));
        let mut shared = world.alloc::<u64>(200_000)?;
        std::mem::forget(shared.on(next)?.put_owned(pattern(me, 200_000))?);
        shared.with_local(|mine| {
            assert_eq!(mine, pattern(previous, 200_000));
            mine[0] = 77;
        })?;
        assert_eq!(shared.at(next, 0)?.get()?, 77);
        let mut local = shared.into_local()?;
        local[1] = 78;
        assert_eq!(local.into_shared()?.at(next, 1)?.get()?, 78);
        Ok(())
    });
}

#[test]
fn an_address_travels_but_does_not_outlive_its_allocation() {
    gasline::test(2, |world| {
        let (me, (_, next)) = (world.rank(), ring(world));
        let (links, values) =
            (world.alloc::<GlobalAddress>(1)?, world.alloc::<u8>(3 + me as usize)?);
        assert_eq!(values.on(next)?.len(), 3 + next as usize);
        assert!(links.at(me, 0)?.get()?.is_null());
        values.at(me, 2)?.put(10 + me as u8)?;
        links.at(me, 0)?.put(values.at(me, 2)?.address()?)?;
        world.barrier()?;
        let (address, place) = (links.at(next, 0)?.get()?, values.at(next, 2)?.to_raw());
        assert_eq!(values.resolve(address)?.get()?, 10 + next as u8);
        values.free()?;

        let successor = world.alloc::<u8>(3)?;
        assert_eq!(successor.at(next, 2)?.to_raw(), place);
        assert_eq!(successor.resolve(address).unwrap_err(), Error::StaleAddress);
        Ok(())
    });
}

#[test]
fn memory_comes_back_zeroed_once_every_member_lets_go() {
    const MOST: usize = 3 << 20;
    Test::new(2).env("GASLINE_MAX_SEGSIZE", "4MB/P").run(|world| {
        for round in 0..6 {
            let mut shared = world.alloc::<u8>(MOST)?;
            shared.with_local(|mine| {
                assert!(mine.iter().all(|byte| *byte == 0));
                mine.fill(1);
            })?;
            if round % 2 == 0 {
                shared.free()?;
            }
        }
        let kept = Some(world.alloc::<u8>(MOST)?).filter(|_| world.rank() == 1);
        let refused = world.alloc::<u8>(MOST).unwrap_err();
        assert!(matches!(refused, Error::SegmentFull { rank: 0, bytes: MOST, .. }), "{refused}");
        drop(kept);
        let refused = world.alloc::<u64>(if world.rank() == 1 { usize::MAX } else { MOST / 8 });
        assert!(matches!(refused, Err(Error::SegmentFull { rank: 1, .. })));
        Ok(world.alloc::<u8>(MOST)?.free()?)
    });
}

#[test]
fn a_box_is_reached_by_its_address_until_it_is_freed() {
    everywhere(|world| {
        let (me, (before, next)) = (world.rank(), ring(world));
        let stale = |address| world.open::<u64>(address).err() == Some(Error::StaleAddress);
        let mine = world.alloc_box::<u64>(100)?;
        let all = world.allgather(&[mine.at(7)?.address()?])?;
        let theirs = world.open::<u64>(all[next as usize])?;
        theirs.resolve(all[next as usize])?.put(me.into())?;
        assert!(world.open::<u8>(all[0]).is_err() && stale(Default::default()));
        world.barrier()?;
        assert_eq!(mine.at(7)?.get()?, u64::from(before));

        // A handle that is open keeps the memory from the next allocation.
        drop(mine);
        let fresh = world.alloc_box::<u64>(100)?;
        world.barrier()?;
        assert!(all.iter().all(|address| stale(*address)));
        theirs.slice().put(&[1; 100])?;
        world.barrier()?;
        assert_eq!(
            (fresh.slice().to_vec()?, theirs.free()),
            (vec![0; 100], Err(Error::StaleAddress))
        );

        let inner = world.clone();
        let make = world.handler(move |_, len| inner.alloc_box::<u64>(len).unwrap().leak())?;
        let address = make.call(next, &5)?;
        assert_eq!(world.open::<u64>(address)?.slice().to_vec()?, [0; 5]);
        world.open::<u64>(address)?.free()?;
        assert!(stale(address));
        assert!(matches!(world.alloc_box::<u64>(usize::MAX), Err(Error::SegmentFull { .. })));
        Ok(())
    });
}

#[test]
fn freed_memory_goes_back_to_the_system() {
    fn resident_mib() -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() >> 10
    }

    fn await_return(to: usize) {
        while resident_mib() > to {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }

    Test::new(1).env("GASLINE_MAX_SEGSIZE", "1GB/P").run(|world| {
        let before = resident_mib();
        let mut large = world.alloc::<u8>((48 << 20) + 77)?;
        large.with_local(|mine| mine[..24 << 20].fill(1))?;
        large.free()?;
        // The pages that it had are used again, and those that it never touched are not made.
        let mut again = world.alloc::<u8>(56 << 20)?;
        assert!(resident_mib() <= before + 28);
        again.with_local(|mine| assert!(*mine == vec![0; 56 << 20]))?;
        again.free()?;
        await_return(before + 4);

        // So much is not kept even for a moment.
        let mut huge = world.alloc::<u8>(80 << 20)?;
        huge.with_local(|mine| mine.fill(1))?;
        huge.free()?;
        assert!(resident_mib() <= before + 4);

        let small = (0..12_000).map(|_| world.alloc_box::<u8>(4000));
        let mut small = small.collect::<Result<Vec<_>, _>>()?;
        small.iter().try_for_each(|it| it.slice().put(&[1; 4000]))?;
        let kept = small.swap_remove(100);
        drop(small);
        await_return(before + 4);
        assert!(kept.slice().to_vec()? == [1; 4000]);
        assert!(world.alloc_box::<u8>(300_000)?.slice().to_vec()? == vec![0; 300_000]);
        Ok(())
    });
}

#[test]
fn a_box_is_read_through_its_address_until_it_is_freed() {
    everywhere(|world| {
        const LEN: usize = 40_000;
        let (_, next) = ring(world);
        let mine = world.alloc_box::<u32>(LEN)?;
        mine.slice().put(&Vec::from_iter(world.rank()..world.rank() + LEN as u32))?;
        let theirs = world.allgather(&[mine.at(3)?.address()?])?[next as usize];
        assert_eq!(world.get_at::<u32>(theirs)?, next + 3);
        assert_eq!(world.get_at::<u32>(mine.address())?, world.rank());
        for len in [0, 100, LEN - 3] {
            let mut buffer = vec![0; len];
            world.read_at(theirs, &mut buffer)?;
            assert!(buffer.into_iter().eq((next + 3..).take(len)));
        }
        let last = world.allgather(&[mine.at(LEN - 1)?.address()?])?[next as usize];
        for len in [2, LEN] {
            let refusal = world.read_at(last, &mut vec![0u32; len]);
            assert!(matches!(refusal, Err(Error::BadRange { len: LEN, .. })), "{refusal:?}");
        }
        let of_a_team = world.alloc::<u32>(1)?.at(next, 0)?.address()?;
        let wild = bytemuck::cast([99u64 << 20, u64::MAX - 7, 0]);
        for address in [Default::default(), of_a_team, wild] {
            assert_eq!(world.get_at::<u32>(address), Err(Error::StaleAddress));
        }
        assert_eq!(world.get_at::<f32>(theirs), Err(Error::StaleAddress));
        world.barrier()?;

        drop(mine);
        let _successor = world.alloc_box::<u32>(LEN)?;
        world.barrier()?;
        assert_eq!(world.get_at::<u32>(theirs), Err(Error::StaleAddress));
        Ok(())
    });
}
