//! The distributed hash map.

use std::collections::BTreeMap;

use gasline::{Error, Serde, Test};

use crate::{block_on, everywhere};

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

#[test]
fn a_visit_may_communicate_and_use_its_own_map() {
    everywhere(|world| {
        const KEYS: u32 = 300;
        let size = world.size();
        let mut map = world.hash_map(|count: &mut u32, more| *count += more)?;
        (0..KEYS).try_for_each(|key| map.update(&key, &1))?;
        map.quiesce()?;

        let mut other = map.clone();
        let mut visited = 0;
        map.for_each_local(|key, count| {
            visited += 1;
            *count += 1000;
            // Its own entry, and one that another rank may be visiting.
            assert!(map.get(key).unwrap().is_some_and(|seen| seen % 1000 >= size));
            other.update(&(key ^ 1), &1).unwrap();
            assert!(other.get(&(key ^ 1)).unwrap().is_some_and(|seen| seen % 1000 == size + 1));
            assert!(map.fetch_update(&[(*key, 1)]).is_err());
        });
        assert_eq!(world.sum(visited)?, KEYS);
        map.quiesce()?;
        assert_eq!(map.get_many(&Vec::from_iter(0..KEYS))?, [Some(1001 + size); KEYS as usize]);
        world.barrier()?;

        let mut pairs = 0;
        map.for_each_local(|_, _| {
            map.for_each_local(|_, count| {
                pairs += 1;
                *count += 1;
            });
        });
        assert_eq!(pairs, visited * visited);
        assert!(map.finish()?.all(|(_, count)| count == 1001 + size + visited));
        Ok(())
    });
}

#[test]
fn between_rounds_a_map_has_just_the_changes_of_the_last() {
    everywhere(|world| {
        let words = Vec::from_iter((0..2000).map(|number| format!("word {number}")));
        let words = Vec::from_iter(words.iter().map(String::as_str));
        let mut counts = world.hash_map(|count: &mut u32, more| *count += more)?;
        words.iter().try_for_each(|word| counts.update(*word, &1))?;
        for round in 1..=4 {
            let expected = round * world.size();
            counts.between_rounds(|counts| {
                words.iter().try_for_each(|word| counts.update(word, &1))?;
                assert!(counts.get_many(&words)? == [Some(expected); 2000]);
                counts.for_each_local(|_, count| assert_eq!(*count, expected));
                gasline::Result::Ok(())
            })??;
            assert!(block_on(counts.get_async("word 7")?)? > Some(expected));
        }
        assert_eq!(counts.get_async("word")?.wait()?, None);
        Ok(())
    });
}

#[test]
fn fetching_updates_of_a_map_are_atomic_even_during_visits() {
    everywhere(|world| {
        let map = world.hash_map(|count: &mut u32, more| *count += more)?;
        let mut tickets = Vec::new();
        for _ in 0..20 {
            let updates = Vec::from_iter((0..50u8).map(|key| (key, 1)));
            tickets.push(map.fetch_update(&updates)?[9].unwrap_or(0));
            map.for_each_local(|_, _| _ = world.poll().unwrap());
        }
        let mut all = world.allgather(&tickets)?;
        all.sort_unstable();
        assert!(all.into_iter().eq(0..20 * world.size()));
        Ok(())
    });
}

#[test]
fn visits_never_lose_each_others_changes() {
    gasline::test(1, |world| {
        let mut map = world.hash_map(|count: &mut u32, more| *count += more)?;
        (0..500u32).try_for_each(|key| map.insert(&key, &0))?;
        let add_one = |_: &u32, count: &mut u32| {
            *count += 1;
            std::thread::yield_now();
        };
        map.between_rounds(|map| {
            std::thread::scope(|threads| {
                threads.spawn(|| (0..20).for_each(|_| map.for_each_local(add_one)));
                (0..20).for_each(|_| map.for_each_local(add_one));
            });
        })?;
        assert!(map.finish()?.all(|(_, count)| count == 40));
        Ok(())
    });
    Test::new(1).fails_with("one change would be lost", |world| {
        let mut map = world.hash_map(|count: &mut u32, more| *count += more)?;
        map.insert(&1u8, &0)?;
        map.quiesce()?;
        map.for_each_local(|_, outer| {
            *outer += 1;
            map.for_each_local(|_, inner| *inner += 10);
        });
        Ok(())
    });
}
