//! `Serde` carries whatever serde can describe.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::time::Duration;

use gasline::{Serde, World};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Job {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    limit: Option<u32>,
    #[serde(skip)]
    cache: u8,
    #[serde(rename = "n")]
    steps: u32,
    cells: Vec<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Marker;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Metres(f32);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
enum External {
    Unit,
    Newtype(Option<Option<Metres>>),
    Tuple(i8, char, Marker),
    Struct { peer: SocketAddr, next: Option<Box<External>> },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Internal {
    Unit,
    Newtype(Job),
    Struct { inner: External, done: Option<()> },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "t", content = "c")]
enum Adjacent {
    Unit,
    Tuple(u64, External),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Number(i64),
    Text(String),
    Pair(bool, External),
    Job(Job),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Flat {
    #[serde(flatten)]
    job: Job,
    #[serde(flatten)]
    rest: BTreeMap<String, Untagged>,
}

fn survives<T: Serialize + DeserializeOwned + PartialEq + Debug + 'static>(
    world: &World,
    value: T,
) {
    let value = Serde(value);
    assert_eq!(world.broadcast_value(0, Some(&value)).as_ref(), Ok(&value));
}

#[test]
fn every_attribute_and_shape_arrives_unchanged() {
    gasline::test(1, |world| {
        let job = Job { limit: None, cache: 0, steps: 1, cells: vec![7, 1, 9] };
        let externals = [
            External::Unit,
            External::Newtype(None),
            External::Newtype(Some(None)),
            External::Newtype(Some(Some(Metres(0.1)))),
            External::Tuple(-128, '𝄞', Marker),
            External::Struct { peer: "[::1]:80".parse()?, next: Some(External::Unit.into()) },
        ];
        for inner in externals {
            survives(world, Internal::Struct { inner: inner.clone(), done: Some(()) });
            survives(world, [Adjacent::Unit, Adjacent::Tuple(u64::MAX, inner.clone())]);
            let rest = [
                Untagged::Number(-1),
                Untagged::Text("1".into()),
                Untagged::Pair(true, inner.clone()),
            ];
            let rest = ["a", "b", "c"].map(String::from).into_iter().zip(rest).collect();
            survives(world, Flat { job: Job { limit: Some(0), ..job.clone() }, rest });
            survives(world, inner);
        }
        survives(
            world,
            (Internal::Unit, Internal::Newtype(job.clone()), Untagged::Job(job.clone()), job),
        );
        survives(
            world,
            (u128::MAX, i128::MIN, Duration::MAX, f64::MIN_POSITIVE, c"bytes".to_owned()),
        );
        survives(world, BTreeMap::from([((1u8, Some(())), vec![(); 300]), ((1, None), vec![])]));
        survives(world, ("long".repeat(5000), Ok::<u8, ()>(1), 3..9));
        survives(world, vec![-1.5f64; 3]);
        let odd = f64::from_bits(0x7ff8_0000_dead_beef);
        assert_eq!(world.broadcast_value(0, Some(&Serde([odd])))?.0[0].to_bits(), odd.to_bits());
        Ok(())
    });
}
