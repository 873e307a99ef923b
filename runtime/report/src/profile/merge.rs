//! Making one profile of the ranks' figures.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{FORMAT, Kind, Late, Matrix, Profile, Rank, Site, Size, dearest_first};

/// The late ranks that are named for each collective.
const MOST_LATE: usize = 8;

/// A shorter wait is no sign that anyone was late.
const LEAST_LATENESS: f64 = 1e-3;

/// One rank's figures so far.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Its command.
    pub program: String,
    /// The job's conduit.
    pub conduit: String,
    /// Its time.
    pub rank: Rank,
    /// Its calls, handlers and tasks. Each thread's may be apart.
    pub sites: Vec<Site>,
    /// Its row of the [`Matrix`].
    pub bytes: Vec<u64>,
    /// The same for operations.
    pub operations: Vec<u64>,
}

#[derive(Default)]
struct Total {
    site: Site,
    sizes: BTreeMap<u64, u64>,
    /// Each rank that made the call, in order, with its wait.
    waits: Vec<(u32, f64)>,
}

impl Total {
    fn add(&mut self, rank: u32, site: &Site) {
        self.site.calls += site.calls;
        self.site.bytes += site.bytes;
        self.site.seconds += site.seconds;
        self.site.waiting += site.waiting;
        for size in &site.sizes {
            *self.sizes.entry(size.up_to).or_default() += size.calls;
        }
        match self.waits.last_mut() {
            Some((last, wait)) if *last == rank => *wait += site.waiting,
            _ => self.waits.push((rank, site.waiting)),
        }
    }

    /// All leave a collective at about the same time, so those who waited least came last. That
    /// needs no common clock.
    fn finish(self) -> Site {
        let longest = self.waits.iter().map(|(_, wait)| *wait).fold(0.0, f64::max);
        let lateness = |&(rank, wait): &(u32, f64)| Late { rank, seconds: longest - wait };
        let mut late = Vec::from_iter(self.waits.iter().map(lateness));
        let least = LEAST_LATENESS.max(longest / 2.0);
        late.retain(|late| self.site.kind == Kind::Collective && late.seconds > least);
        late.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        let late_ranks = late.len() as u32;
        late.truncate(MOST_LATE);
        let sizes = self.sizes.into_iter().map(|(up_to, calls)| Size { up_to, calls }).collect();
        Site { sizes, ranks: self.waits.len() as u32, late_ranks, late, ..self.site }
    }
}

/// Takes each rank's snapshot in order, or the default for one that has given none.
pub fn merge(snapshots: impl ExactSizeIterator<Item = Snapshot>) -> Profile {
    let size = snapshots.len() as u32;
    let group = Matrix::group_for(size);
    let rows = size.div_ceil(group) as usize;
    let empty = vec![vec![0; rows]; rows];
    let matrix = Matrix { group, bytes: empty.clone(), operations: empty };
    let mut profile = Profile { format: FORMAT, matrix, ..Profile::default() };
    let mut totals = BTreeMap::<_, Total>::new();
    for (snapshot, rank) in snapshots.zip(0..) {
        if profile.program.is_empty() {
            profile.program = snapshot.program;
            profile.conduit = snapshot.conduit;
        }
        profile.ranks.push(snapshot.rank);
        let row = (rank / group) as usize;
        let add = |totals: &mut [u64], own: Vec<u64>| {
            totals.iter_mut().zip(own).for_each(|(total, own)| *total += own);
        };
        add(&mut profile.matrix.bytes[row], snapshot.bytes);
        add(&mut profile.matrix.operations[row], snapshot.operations);
        for mut site in snapshot.sites {
            let [place, call, function] =
                [&mut site.place, &mut site.call, &mut site.function].map(std::mem::take);
            let kind = site.kind;
            let total = totals.entry((place, call, kind)).or_insert_with_key(|(place, call, _)| {
                let site = Site {
                    place: place.clone(),
                    call: call.clone(),
                    function,
                    kind,
                    ..Site::default()
                };
                Total { site, ..Total::default() }
            });
            total.add(rank, &site);
        }
    }
    let sites = Vec::from_iter(totals.into_values().map(Total::finish));
    (profile.handlers, profile.sites) =
        dearest_first(&sites).into_iter().cloned().partition(|site| site.kind.is_handling());
    profile
}
