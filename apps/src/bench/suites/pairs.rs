//! Each feature of the safe API against the plain way to do the same.
//!
//! To add a pair, write a function that ends in [`compare`], and list it in its module's `PAIRS`.

mod arrays;
mod collectives;
mod grids;
mod maps;
mod memory;
mod messages;

use super::{Case, Choice, Measure, Meter, Result, Row, Suite};
use crate::bench::results::Kind;

const GROUPS: &[&[Pair]] =
    &[memory::PAIRS, messages::PAIRS, arrays::PAIRS, maps::PAIRS, grids::PAIRS, collectives::PAIRS];

const WORD: usize = size_of::<u64>();

/// Every size that is not fixed is a multiple of this.
const UNIT: usize = 64;

const SMALL: usize = 512;
const LARGE: usize = 1 << 20;

/// Pairs leave out larger sizes, since they hold several copies of their data.
const LARGEST: usize = 64 << 20;

/// The segment has room for a pair to allocate this many times its size.
pub const COPIES: usize = 8;

pub const SUITE: Suite = Suite {
    name: "pairs",
    title: "Features against plain code",
    about: "Each feature of the safe API, timed in turns with what a program would write without \
            it, whose row ends in _plain. A ratio of 1 means that the feature costs nothing. The \
            size is that of one rank's data.",
    cases: |choice| GROUPS.iter().copied().flatten().flat_map(|pair| pair.cases(choice)).collect(),
};

/// A feature, and the function that times it beside its plain equivalent.
#[derive(Clone, Copy)]
struct Pair {
    name: &'static str,
    run: Measure,
    /// Those that are measured unless the user chooses others.
    sizes: &'static [usize],
    is_collective: bool,
}

impl Pair {
    /// One that every rank runs, at a small size and a large one.
    const fn new(name: &'static str, run: Measure) -> Self {
        Self { name, run, sizes: &[SMALL, LARGE], is_collective: true }
    }

    /// Only rank 0 runs it, while the others poll.
    const fn on_one_rank(self) -> Self {
        Self { is_collective: false, ..self }
    }

    /// With the one size of a [`WORD`], it takes no other.
    const fn sizes(self, sizes: &'static [usize]) -> Self {
        Self { sizes, ..self }
    }

    fn cases(self, choice: &Choice) -> impl Iterator<Item = Case> + use<> {
        let sizes = if self.sizes == [WORD] { vec![WORD] } else { choice.sizes(self.sizes, UNIT) };
        sizes.into_iter().filter(|bytes| *bytes <= LARGEST).map(move |bytes| Case {
            collective: self.is_collective,
            ..Case::new(self.name, bytes, self.run)
        })
    }
}

/// Times `plain` and `feature` in turns. Each does one operation.
fn compare(
    meter: &Meter<'_>,
    mut plain: impl FnMut() -> Result<()>,
    mut feature: impl FnMut() -> Result<()>,
) -> Result<Vec<Row>> {
    let plain_name = format!("{}_plain", meter.name());
    let mut plain = |count| (0..count).try_for_each(|_| plain());
    let mut feature = |count| (0..count).try_for_each(|_| feature());
    meter.side_by_side(Kind::Latency, [(&plain_name, &mut plain), (meter.name(), &mut feature)])
}

/// `count` numbers below `limit`, in no order that a processor could predict.
fn scattered(count: usize, limit: usize) -> Vec<usize> {
    let mix = |number: usize| (number ^ number >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (1..=count).map(|number| (mix(mix(number)) >> 20) % limit).collect()
}
