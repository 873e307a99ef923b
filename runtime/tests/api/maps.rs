//! The distributed hash map.

use std::collections::BTreeMap;

use gasline::{Error, Serde};

use crate::everywhere;

#[test]
fn a_map_behaves_as_one_table() {
    everywhere(|world| {
        let (me, size) = (u64::from(world.rank()), u64::from(world.size()));
        let mut map = world.hash_map(|count: &mut u64, more| *count += more)?;
        std::thread::scope(|threads| {
            for mut map in [map.clone(), map.clone()] {
                threads
                    .spawn(move || (0..9000u64).for_each(|n| map.update(&(n % 3000), &1).unwrap()));
            }
        });
        assert_eq!(map.len()?, 3000);
        let keys = Vec::from_iter((0..6000).rev());
        let expected = keys.iter().map(|key| (*key < 3000).then_some(6 * size));
        assert!(map.get_many(&keys)?.into_iter().eq(expected));
        let mut mine = 0;
        map.for_each_local(|key, _| mine += u64::from(map.owner(key) == world.rank()));
        assert!(world.sum(mine)? == 3000 && mine > 2400 / size);

        // One handle's changes keep their order over many batches.
        let key = 5000 + me;
        (0..10_000).try_for_each(|value| map.insert(&key, &value))?;
        map.update(&key, &1)?;
        assert_eq!(map.get(&key)?, Some(10_000));
        map.remove(&key)?;
        let mut kept = map.clone();
        assert_eq!(map.finish()?.len() as u64, mine);
        assert!(
            matches!(kept.insert(&1, &1), Err(Error::Released { .. })) && kept.get(&1).is_err()
        );

        let mut index =
            world.hash_map(|all: &mut Serde<BTreeMap<u64, ()>>, more| all.0.extend(more.0))?;
        index.update(&("x".repeat(70_000), true), &Serde([(me, ())].into()))?;
        index.quiesce()?;
        let found = index.get_many(&[("x".repeat(70_000), true), (String::new(), true)])?;
        assert!(found[0].as_ref().unwrap().0.keys().copied().eq(0..size) && found[1].is_none());
        Ok(())
    });
}
