//! Distributed arrays.

use std::array::from_fn;

use gasline::Distribution::{Block, Cyclic};
use gasline::{MainResult, World};

use crate::everywhere;

#[test]
fn a_nan_wins_every_minimum_and_maximum_wherever_it_is() {
    everywhere(|world| {
        let mut array = world.array::<f64>(70, Block)?;
        for odd_one in 0..70 {
            array
                .for_each_local(|at, it| *it = if at == odd_one { f64::NAN } else { at as f64 })?;
            assert!(array.min()?.unwrap().is_nan() && array.max()?.unwrap().is_nan());
        }
        let cells = world.alloc::<gasline::Atomic<f32>>(2)?;
        for odd_one in 0..world.size() {
            let mine = if world.rank() == odd_one { f32::NAN } else { 1.0 };
            assert!(world.min(mine)?.is_nan() && world.max_async(mine)?.wait()?.is_nan());
            cells.at(odd_one, 0)?.fetch_min(mine)?;
            cells.at(odd_one, 1)?.fetch_max(mine)?;
        }
        world.barrier()?;
        assert!(cells.at(0, 0)?.load()?.is_nan() && cells.at(0, 1)?.load()?.is_nan());
        Ok(())
    });
}

#[test]
fn an_array_behaves_as_one_vector() {
    everywhere(|world| {
        let (me, size) = (world.rank() as usize, world.size() as usize);
        for (len, distribution) in
            [0, 1, 40_001].into_iter().flat_map(|n| [(n, Block), (n, Cyclic)])
        {
            let mut array = world.array::<u64>(len, distribution)?;
            array.for_each_local(|index, value| *value = 3 * index as u64)?;
            let mut model = Vec::from_iter((0..len as u64).map(|index| 3 * index));
            assert!(array.to_vec()? == model);
            assert!(array.iter_local().all(|(index, value)| value == model[index]));
            assert_eq!(world.sum(array.iter_local().count() as u64)?, len as u64);
            assert_eq!(array.sum()?, model.iter().sum::<u64>());
            assert_eq!(
                [array.min()?, array.max()?],
                [model.first().copied(), model.last().copied()]
            );

            let owned = Vec::from_iter(array.local_indices());
            assert!(owned.iter().all(|index| array.owner(*index) == Ok(me as u32)));
            array.read_only(|all| {
                assert!(all.local().iter().eq(owned.iter().map(|index| &model[*index])));
                assert_eq!(all.get(len / 2).ok(), model.get(len / 2).copied());
            })?;

            let shuffled = Vec::from_iter((0..len).map(|step| step * 7919 % len));
            assert!(array.gather(&shuffled)?.into_iter().eq(shuffled.iter().map(|at| model[*at])));
            world.barrier()?;
            let share = Vec::from_iter(shuffled.iter().copied().skip(me).step_by(size));
            array.scatter(&share, &Vec::from_iter(share.iter().map(|at| model[*at] + 1)))?;
            model.iter_mut().for_each(|value| *value += 1);
            world.barrier()?;
            let middle = len / 5..len - len / 7;
            model[middle.clone()].reverse();
            if me == size - 1 {
                array.write(middle.start, &model[middle])?;
            }
            world.barrier()?;

            let mut add = array.updater(|value, amount: u8| *value += u64::from(amount))?;
            shuffled.iter().try_for_each(|index| add.update(*index, 2))?;
            // A drop does not wait, but the change of mode must.
            drop(add);
            array.with_local(|_| ())?;
            model.iter_mut().for_each(|value| *value += 2 * size as u64);
            let mut tail = vec![0; len - len / 3];
            array.read(len / 3, &mut tail)?;
            assert!(tail == model[len / 3..] && array.to_vec()? == model);
            array.free()?;
        }
        Ok(())
    });
}

#[test]
fn a_reduction_takes_each_element_once_whatever_its_size() {
    fn check<const N: usize>(world: &World) -> MainResult {
        let add = |left: [u8; N], right: [u8; N]| from_fn(|at| left[at].wrapping_add(right[at]));
        let element = |index: usize| from_fn(|at| ((index * index + at) % 251) as u8);
        for len in [1, 16, 131, 4099] {
            let mut array = world.array::<[u8; N]>(len, Block)?;
            array.for_each_local(|index, value| *value = element(index))?;
            assert_eq!(array.reduce(add)?, (0..len).map(element).reduce(add), "{len} of {N} bytes");
        }
        Ok(())
    }
    gasline::test(2, |world| {
        [check::<1>, check::<3>, check::<8>, check::<64>, check::<128>]
            .iter()
            .try_for_each(|it| it(world))
    });
}
