//! Teams and their collectives.

use gasline::{Error, MainResult, Team};

use crate::{everywhere, network};

/// Joins runs of consecutive ranks. It does not commute, so it shows any change of order.
fn join(left: [u32; 2], right: [u32; 2]) -> [u32; 2] {
    if left[1] == right[0] { [left[0], right[1]] } else { [u32::MAX; 2] }
}

fn check(team: &Team) -> MainResult {
    let me = team.rank();
    let size = team.size();
    let root = size - 1;
    let ranks = || 0..size;
    assert_eq!([team.any(me == root)?, team.any(false)?], [true, false]);
    assert_eq!([team.all(me != root)?, team.all(true)?], [false, true]);
    assert_eq!(team.exclusive_scan([me, me + 1], [0, 0], join)?, [0, me]);
    assert_eq!([team.sum(me + 1)?, team.min(me)?, team.max(me)?], [size * (size + 1) / 2, 0, root]);
    assert_eq!(team.allreduce([me, me + 1], join)?, [0, size]);
    assert_eq!(team.reduce(root, [me, me + 1], join)?, (me == root).then_some([0, size]));
    assert_eq!(team.scan([me, me + 1], join)?, [0, me + 1]);
    for len in [0, 3, 12, 20_000] {
        let block = |rank: u32| vec![rank; len];
        let all: Vec<u32> = ranks().flat_map(block).collect();
        let mut values = block(me);
        team.broadcast(root, &mut values)?;
        assert!(values == block(root));
        team.scatter(root, if me == root { &all } else { &[] }, &mut values)?;
        assert!(values == block(me));
        assert!(team.allgather(&values)? == all);
        assert!(team.gather(root, &values)? == (me == root).then(|| all.clone()));
        assert!(team.all_to_all(&values.repeat(size as usize))? == all);

        let mut received = vec![u32::MAX; all.len()];
        team.gather_into(root, &values, if me == root { &mut received } else { &mut [] })?;
        assert!(me != root || received == all);
        team.all_to_all_into(&all, &mut received)?;
        assert!(received == values.repeat(size as usize));
        team.allgather_into(&values, &mut received)?;
        assert!(received == all);

        // Each block has its own offset, so one that reaches the wrong member shows.
        let shares = Vec::from_iter(all.iter().map(|to| [to + me, to + me + 1]));
        assert!(team.reduce_scatter(&shares, join)? == vec![[me, me + size]; len]);
        let mut before = vec![[9, 9]; len];
        team.reduce_scatter_into(&shares, &mut before, join)?;
        assert!(before == vec![[me, me + size]; len]);
        before.fill([me, me + 1]);
        team.exclusive_scan_slice(&mut before, [0, 0], join)?;
        assert!(before == vec![[0, me]; len]);

        let [mut reduced, mut everywhere, mut scanned] = [(); 3].map(|()| vec![[me, me + 1]; len]);
        team.reduce_slice(root, &mut reduced, join)?;
        team.allreduce_slice(&mut everywhere, join)?;
        team.scan_slice(&mut scanned, join)?;
        assert!(reduced == vec![if me == root { [0, size] } else { [me, me + 1] }; len]);
        assert!(everywhere == vec![[0, size]; len] && scanned == vec![[0, me + 1]; len]);

        let parcel = |from: u32, to: u32| vec![[from, to]; len * ((from + to) % 3) as usize];
        let outgoing = Vec::from_iter(ranks().map(|to| parcel(me, to)));
        let incoming = Vec::from_iter(ranks().map(|from| parcel(from, me)));
        assert!(team.all_to_all_varying(&outgoing)? == incoming);
        assert!(team.scatter_varying(root, &outgoing)? == parcel(root, me));
        let gathered = team.gather_varying(root, &parcel(me, root))?;
        assert!(gathered == (me == root).then(|| incoming.clone()));
        let firsts = Vec::from_iter(ranks().map(|from| parcel(from, 0)));
        assert!(team.allgather_varying(&parcel(me, 0))? == firsts);

        let lengths = |blocks: &[Vec<_>]| Vec::from_iter(blocks.iter().map(Vec::len));
        let mut joined = vec![[7, 7]; 5];
        assert_eq!(team.all_to_all_varying_into(&outgoing, &mut joined)?, lengths(&incoming));
        assert!(joined == incoming.concat());
        assert_eq!(team.allgather_varying_into(&parcel(me, 0), &mut joined)?, lengths(&firsts));
        assert!(joined == firsts.concat());
        let gathered = team.gather_varying_into(root, &parcel(me, root), &mut joined)?;
        assert_eq!(gathered, (me == root).then(|| lengths(&incoming)));
        assert!(joined == if me == root { incoming.concat() } else { firsts.concat() });

        let letter = |from: u32, to: u32| (from, format!("to {to}").repeat(len));
        let letters = Vec::from_iter(ranks().map(|to| letter(me, to)));
        let expected = Vec::from_iter(ranks().map(|from| letter(from, me)));
        assert!(team.all_to_all_values(&letters)? == expected);
        assert!(team.scatter_values(root, &letters)? == letter(root, me));
        assert!(team.broadcast_value(root, Some(&letters[0]))? == letter(root, 0));
    }
    Ok(())
}

#[test]
fn collectives_give_the_serial_answer() {
    everywhere(|world| {
        check(world)?;
        check(&world.neighbourhood()?)?;
        check(&world.split(world.rank() % 2, world.size() - world.rank())?)
    });
}

#[test]
fn a_team_of_several_levels_gives_the_serial_answer() {
    let job = network(11, "udp").env("GASLINE_NO_PSHM", "0").env("GASLINE_PSHM_SIZE", "3");
    job.run(|world| check(world));
}

#[test]
fn blocks_too_large_for_the_cache_arrive_whole() {
    const LEN: usize = (5 << 20) + 3;
    let body = |world: &gasline::World| {
        let me = world.rank() as usize;
        let block = |from: usize, to: usize| (0..LEN).map(move |at| (at / 7 + 3 * from + to) as u8);
        let values = Vec::from_iter((0..3).flat_map(|to| block(me, to)));
        let received = world.all_to_all(&values)?;
        assert!(received.into_iter().eq((0..3).flat_map(|from| block(from, me))));
        Ok(())
    };
    network(3, "udp").env("GASLINE_NO_PSHM", "0").env("GASLINE_PSHM_SIZE", "2").run(body);
}

#[test]
fn a_buffer_of_the_wrong_length_is_refused_before_anything_is_sent() {
    gasline::test(2, |world| {
        let add = |left: u8, right| left + right;
        for result in [
            world.gather_into(world.rank(), &[0; 2], &mut [0; 3]),
            world.allgather_into(&[0; 2], &mut [0; 5]),
            world.all_to_all_into(&[0; 2], &mut [0; 4]),
            world.reduce_scatter_into(&[0; 4], &mut [0; 3], add),
            world.all_to_all_values(&[0]).map(drop),
            world.scatter_values(world.rank(), &[0; 3]).map(drop),
            world.all_to_all_varying_into(&[[0]], &mut Vec::new()).map(drop),
        ] {
            let error = result.unwrap_err();
            assert!(matches!(error, Error::WrongLength { .. }), "{error}");
            assert_eq!(error.location().map(|place| place.file()), Some(file!()));
        }
        assert!(matches!(world.reduce_scatter(&[0; 3], add), Err(Error::Invalid(_))));
        assert!(matches!(world.all_to_all_into(&[0; 3], &mut [0; 3]), Err(Error::Invalid(_))));
        assert_eq!(world.sum(1)?, 2);
        Ok(())
    });
}

#[test]
fn what_a_team_creates_uses_its_ranks() {
    gasline::test(4, |world| {
        let pair = world.split(world.rank() % 2, world.size() - world.rank())?;
        let (other, its_job_rank) = (1 - pair.rank(), world.rank() ^ 2);
        assert_eq!((pair.rank(), pair.job_rank(other)), (1 - world.rank() / 2, Some(its_job_rank)));
        // The pairs now differ in how many handlers and allocations they have.
        let _extra = (world.rank() % 2 == 0)
            .then(|| (pair.handler(|_, ()| ()).unwrap(), pair.alloc::<u8>(999).unwrap()));
        let job_rank = world.rank();
        let who = pair.handler(move |from, ()| [from, job_rank])?;
        assert_eq!(who.call(other, &())?, [pair.rank(), its_job_rank]);
        let (near, all) = (pair.alloc::<u32>(1)?, world.alloc::<u32>(1)?);
        let double = world.handler(|_, number: u32| 2 * number)?;
        near.at(other, 0)?.put(job_rank)?;
        all.at(job_rank ^ 1, 0)?.put(double.call(job_rank ^ 1, &job_rank)?)?;
        assert_eq!(*near.into_local()?, [its_job_rank]);
        assert_eq!(*all.into_local()?, [2 * (job_rank ^ 1)]);
        Ok(())
    });
}
