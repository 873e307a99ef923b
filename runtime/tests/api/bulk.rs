//! Copies of many elements of an array, whatever their size.

use std::array::from_fn;

use gasline::Distribution::{Block, Cyclic};
use gasline::{Error, MainResult, World};

use crate::everywhere;

fn check<const N: usize>(world: &World) -> MainResult {
    let element = |index: usize| -> [u8; N] { from_fn(|at| ((index * 7 + at) % 251) as u8) };
    for distribution in [Block, Cyclic] {
        let len = 40_000 / N + 1;
        let model = Vec::from_iter((0..len).map(element));
        let array = world.array::<[u8; N]>(len, distribution)?;
        if world.rank() == 1 {
            array.write(0, &model[..5])?;
            array.write(5, &model[5..])?;
            for wrong in [len, usize::MAX, 1 << 63] {
                let indices = [0, wrong, 1];
                for refused in
                    [array.scatter(&indices, &[[9; N]; 3]).err(), array.gather(&indices).err()]
                {
                    assert!(
                        matches!(refused, Some(Error::OutOfBounds { index, .. }) if index == wrong)
                    );
                }
            }
        }
        world.barrier()?;
        for range in [0..0, 1..2, 3..14, 2..len - 1, len..len] {
            let mut got = vec![[0; N]; range.len()];
            array.read(range.start, &mut got)?;
            assert!(got == model[range]);
        }
        assert_eq!(array.gather(&[len - 1, 0, 1])?, [len - 1, 0, 1].map(element));

        // One at a time, and then by whole lines.
        let mut mine = array.iter_local();
        let mut seen = Vec::from_iter(mine.by_ref().take(3));
        mine.for_each(|it| seen.push(it));
        assert!(seen.into_iter().eq(array.local_indices().map(|index| (index, element(index)))));
    }
    Ok(())
}

#[test]
fn ranges_and_lists_are_copied_whole_or_refused_whole() {
    everywhere(|world| {
        [check::<1>, check::<8>, check::<24>, check::<200>].iter().try_for_each(|it| it(world))
    });
}
