//! The profile and the timeline of a Rust program.

use std::time::Duration;

use gasline::Test;
use serde_json::Value;

use crate::{scratch, small};

fn read(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(scratch(name)).unwrap()).unwrap()
}

/// The number of the line of this file whose comment is `mark`.
fn place(mark: &str) -> String {
    let is_marked = |line: &str| line.ends_with(&format!("// {mark}"));
    format!("{}:{}", file!(), include_str!("profile.rs").lines().position(is_marked).unwrap() + 1)
}

#[test]
fn calls_handlers_and_tasks_are_counted_at_their_lines() {
    let test = Test::new(2).env("GASLINE_PROFILE", scratch("lines"));
    test.env("GASLINE_TRACE", scratch("lines-trace.json")).run(|world| {
        let next = 1 - world.rank();
        let words = world.alloc::<u64>(100)?;
        let double = world.handler(|_, number: u32| 2 * number)?; // handler
        let task = world.task(|_, _, ()| async { Ok(()) })?; // task
        let mut batch = double.batch();
        for index in 0..100 {
            words.at(next, index)?.get()?; // get
            batch.send(next, &7)?; // batch
        }
        batch.flush()?;
        double.call(next, &1)?; // call
        task.spawn(next, &())?; // spawn
        world.sum(1u32)?; // sum
        world.scatter_varying(0, &[vec![1u32; 1000], vec![2; 10]])?; // scatter
        let mut map = world.hash_map(|sum: &mut u32, one: u32| {
            std::thread::sleep(Duration::from_millis(if *sum == 1 { 300 } else { 0 }));
            *sum += one;
        })?;
        let far = (0u32..).find(|key| map.owner(key) == 1).unwrap();
        for _ in (0..200_000).filter(|_| next == 1) {
            map.update(&far, &1)?; // update
        }
        Ok(())
    });
    let profile = read("lines.json");
    let count = |list: &str, mark, field: &str| {
        let mut sites = profile[list].as_array().unwrap().iter();
        sites.find(|site| site["place"] == place(mark)).map(|site| site[field].clone())
    };
    for (mark, calls) in [("get", 200), ("batch", 200), ("call", 2), ("spawn", 2), ("sum", 2)] {
        assert_eq!(count("sites", mark, "calls"), Some(calls.into()), "{mark}: {profile}");
    }
    assert_eq!(count("sites", "scatter", "bytes"), Some(4040.into()));
    // A full batch waits for the one before it, whose merge sleeps.
    assert!(count("sites", "update", "seconds").unwrap().as_f64() > Some(0.15));
    assert_eq!(count("sites", "get", "bytes"), Some(1600.into()));
    assert_eq!(count("handlers", "task", "calls"), Some(2.into()));
    assert!(count("handlers", "handler", "calls").is_some());
    let timeline = read("lines-trace.json");
    let is_task = |event: &&Value| event["ph"] == "X" && event["args"]["place"] == place("task");
    let spans = Vec::from_iter(timeline.as_array().unwrap().iter().filter(is_task));
    assert!((0..2).all(|rank| spans.iter().any(|span| span["pid"] == rank + 1)), "{spans:?}");
}

#[test]
fn every_site_of_the_applications_is_in_their_own_source() {
    Test::new(2).env("GASLINE_PROFILE", scratch("all")).run(small::all);
    let profile = read("all.json");
    let sites = profile["sites"].as_array().unwrap();
    assert!(sites.len() > 50);
    for site in sites {
        assert!(site["place"].as_str().unwrap().starts_with("apps/"), "{site}");
    }
}
