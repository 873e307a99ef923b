//! Distributed arrays.

use gasline::Distribution::{Block, Cyclic};

use crate::everywhere;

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
