//! Which CPUs each rank of a host gets.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, error, quoted};

/// How ranks are bound to CPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
pub enum Bind {
    /// Each rank has an equal share of the cores, if there are enough.
    #[default]
    Auto,
    /// Each rank has one core, shared with others if there are too few.
    Core,
    /// Ranks are not bound.
    None,
}

impl FromStr for Bind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "core" | "cores" => Ok(Self::Core),
            "none" | "off" => Ok(Self::None),
            _ => Err(error!("{} is not one of auto, core and none", quoted(text))),
        }
    }
}

/// Groups `cpus` into cores, with the cores of one package together.
pub fn cores(cpus: &[usize]) -> Vec<Vec<usize>> {
    let mut cores = BTreeMap::<_, Vec<usize>>::new();
    for &cpu in cpus {
        let first_of = |list| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{list}_siblings_list");
            std::fs::read_to_string(path).ok()?.split([',', '-', '\n']).next()?.parse().ok()
        };
        let key = (first_of("core").unwrap_or(0), first_of("thread").unwrap_or(cpu));
        cores.entry(key).or_default().push(cpu);
    }
    cores.into_values().collect()
}

impl Bind {
    /// The CPUs of rank `index` of the `count` on a host, or `None` to leave it unbound.
    pub(super) fn cpus(
        self,
        cores: &[Vec<usize>],
        index: usize,
        count: usize,
    ) -> Option<Vec<usize>> {
        let share = |total: usize| index * total / count..(index + 1) * total / count;
        let threads = cores.concat();
        match self {
            Self::None => None,
            Self::Core => cores.get(index % cores.len().max(1)).cloned(),
            Self::Auto if count <= cores.len() => Some(cores[share(cores.len())].concat()),
            Self::Auto if count <= threads.len() => Some(threads[share(threads.len())].to_vec()),
            Self::Auto => None,
        }
    }
}

#[test]
fn ranks_get_whole_cores_while_there_are_enough() {
    let cores = [vec![0, 4], vec![1, 5], vec![2, 6], vec![3, 7]];
    assert_eq!(Bind::Auto.cpus(&cores, 1, 2), Some(vec![2, 6, 3, 7]));
    assert_eq!(Bind::Auto.cpus(&cores, 1, 4), Some(vec![1, 5]));
    assert_eq!(Bind::Auto.cpus(&cores, 1, 8), Some(vec![4]));
    assert_eq!(Bind::Auto.cpus(&cores, 1, 9), None);
    assert_eq!(Bind::Core.cpus(&cores, 5, 9), Some(vec![1, 5]));
}
