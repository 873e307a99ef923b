//! Every kind of message arrives as it was sent, and `Serde` carries whatever serde can describe.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use gasline::{Error, Message, Object, Serde, World};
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

/// Alone, a short value has its names in it. Among others, it refers to a table of them.
fn survives<T: Serialize + DeserializeOwned + Clone + PartialEq + Debug + 'static>(
    world: &World,
    value: T,
) {
    arrives(world, Serde(vec![value.clone(); 3]));
    arrives(world, Serde(value));
}

/// Sends `message` by itself, and as a part of another.
fn arrives<M: Message<K> + PartialEq + Debug, K>(world: &World, message: M) {
    assert_eq!(world.broadcast_value(0, Some(&message)).as_ref(), Ok(&message));
    let between = (1u8, message, 2u8);
    assert_eq!(world.broadcast_value(0, Some(&between)).as_ref(), Ok(&between));
}

#[test]
fn options_results_and_lists_nest_and_their_encodings_are_inferred() {
    gasline::test(2, |world| {
        let text = || String::from("é");
        arrives(world, vec![None, Some(None), Some(Some(()))]);
        arrives(world, (Some(1), Some(2.5), Some(true), Some('x'), None::<[u64; 3]>));
        arrives(world, (Some(String::new()), Some(vec![1u64, 2]), Some(Serde(Marker))));
        arrives(world, (NonZeroU32::new(7), Some(NonZeroU32::new(0)), vec![NonZeroU32::new(1)]));
        arrives(world, vec![Ok(Some((1u32, text()))), Ok(None), Err(text())]);
        arrives(world, (vec![1, 2], vec![true], vec![vec![], vec![0.5]], vec![(1u8, 2u64); 9000]));
        arrives(world, (Vec::<String>::new(), vec![String::new(); 3], Ok::<(), ()>(())));

        let cells = world.alloc::<u8>(1)?;
        arrives(world, vec![cells.at(0, 5).and_then(|cell| cell.get()), cells.at(0, 0)?.get()]);
        arrives(world, vec![Error::WouldBlock, Error::StaleAddress, Error::invalid("no")]);
        arrives(world, world.alloc::<u8>(usize::MAX).err());

        let read = world.handler(|_, object: Option<Object<u32>>| object.map(|it| *it))?;
        assert_eq!(read.call(1, &Some(world.object(world.rank())?))?, Some(1));
        let length = world.handler(|_, text: String| text.len())?;
        assert_eq!(length.call(1, &"x".into())?, 1);

        let mut map = world.hash_map(|count: &mut u32, more| *count += more)?;
        let keys = [None, Some(Ok(1u8)), Some(Err(text())), Some(Ok(2))];
        keys[..3].iter().try_for_each(|key| map.update(key, &1))?;
        map.quiesce()?;
        assert_eq!(map.get_many(&keys)?, [Some(2), Some(2), Some(2), None]);
        Ok(())
    });
}

#[test]
fn text_is_sent_from_a_borrow_and_read_in_place() {
    gasline::test(2, |world| {
        let (log, lines) = std::sync::mpsc::channel();
        let parse = world.str_handler(move |_, text| {
            log.send(text.len()).unwrap();
            text.trim().parse::<u8>().map_err(|error| error.to_string())
        })?;
        let other = 1 - world.rank();
        assert_eq!(parse.call(other, &format!("{}7", " ".repeat(99_999)))?, Ok(7));
        assert!(parse.call(other, "")?.unwrap_err().contains("empty"));
        parse.batch().send(other, "𝄞")?;
        world.quiesce()?;
        assert_eq!(Vec::from_iter(lines.try_iter()), [100_000, 0, 4]);
        Ok(())
    });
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

/// Each subset of its options is a shape of its own.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Sparse {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    a: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    b: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    c: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    d: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    e: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    f: Option<u8>,
}

/// It writes as many fields as it reads, but not the same ones.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Lopsided {
    #[serde(skip_deserializing)]
    written: u8,
    #[serde(serialize_with = "without_a_count")]
    both: Vec<u16>,
    #[serde(default, skip_serializing)]
    read: u8,
}

fn without_a_count<S: serde::Serializer>(items: &[u16], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(items.iter().filter(|_| true))
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Empty {}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Aliased {
    #[serde(alias = "old")]
    new: Empty,
    last: u8,
}

/// Its visitor is written by hand, and takes only a map.
#[derive(Debug, Clone, PartialEq, Serialize)]
struct ByName {
    only: u8,
}

impl<'de> Deserialize<'de> for ByName {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_struct("ByName", &["only"], Self { only: 0 })
    }
}

impl<'de> serde::de::Visitor<'de> for ByName {
    type Value = Self;

    fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("struct ByName")
    }

    fn visit_map<A: serde::de::MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        Ok(Self { only: map.next_entry::<String, u8>()?.expect("it has a field").1 })
    }
}

#[test]
fn fields_are_matched_by_name_wherever_their_order_would_mislead() {
    gasline::test(1, |world| {
        let sparse = (0..128u8).map(|subset| {
            let [a, b, c, d, e, f] = std::array::from_fn(|at| Some(at as u8 + subset))
                .map(|it| it.filter(|it| subset >> (it - subset) & 1 == 1));
            Sparse { a, b, c, d, e, f }
        });
        survives(world, Vec::from_iter(sparse));
        for len in [0, 30, 31, 200, 20_000] {
            survives(world, Lopsided { written: 0, both: (0..len).collect(), read: 0 });
        }
        survives(world, (Aliased { new: Empty {}, last: 1 }, ByName { only: 2 }));
        for bit in 0..64 {
            let word = 1u64 << bit;
            survives(world, (word, word - 1, word as i64, !word as i64, word as i32, word as i16));
            survives(world, (Untagged::Number(word as i64), word as u32, word as u16));
        }
        Ok(())
    });
}
