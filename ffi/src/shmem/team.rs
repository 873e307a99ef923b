//! Teams, and the active sets that came before them.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{c_int, c_long};
use std::sync::Mutex;

use gasline_core::extension::{Extension, lock};
use gasline_core::raw::{Runtime, Team};
use gasline_core::{Rank, Result};

use super::Site;
use super::handles::Handles;
use super::job::{Pe, any_has_threads};
use crate::abi::Out;
use crate::c;
use crate::error::{OrFail, fail};

/// A `shmem_team_t`: one of the constants, or the handle of a [`Made`].
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TeamHandle(usize);

impl TeamHandle {
    pub const INVALID: Self = Self(0);
    pub const WORLD: Self = Self(1);
    const SHARED: Self = Self(2);
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Config {
    num_contexts: c_int,
}

/// A team that is not predefined.
struct Made {
    team: Team,
    config: Config,
    /// Such a team lasts, since a set that is used again must go on counting its collectives.
    is_active_set: bool,
}

/// The members `start`, `start + stride` and so on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Triplet {
    start: i64,
    stride: i64,
    size: i64,
}

impl Triplet {
    /// The members, if they are different ranks below `limit`.
    fn members(self, limit: Rank) -> Option<Vec<Rank>> {
        let Self { start, stride, size } = self;
        let is_rank = |rank| (0..limit.into()).contains(&rank);
        let is_valid = size > 0 && (stride != 0 || size == 1);
        (is_valid && is_rank(start) && is_rank(start + (size - 1) * stride))
            .then(|| (0..size).map(|nth| (start + nth * stride) as Rank).collect())
    }
}

pub struct Teams {
    world: &'static Team,
    shared: Team,
    made: Handles<Made>,
    /// By their members, and by what else tells them apart.
    active_sets: Mutex<HashMap<(Triplet, u64), TeamHandle>>,
}

impl Teams {
    pub fn new(runtime: &'static Runtime) -> Result<Self> {
        let shared = runtime.create_team(runtime.world(), runtime.neighbours())?;
        let shared = shared.expect("a rank is its own neighbour");
        Ok(Self {
            world: runtime.world(),
            shared,
            made: Handles::new(),
            active_sets: Mutex::default(),
        })
    }

    pub fn clear(&self) {
        self.made.remove_where(|made| !made.is_active_set);
    }

    #[inline(always)]
    fn made(&self, handle: TeamHandle, site: Site) -> Option<&Made> {
        // SAFETY: the program gives a handle that it was given.
        let made = || unsafe { self.made.get(handle.0) }.unwrap_or_else(|| stale(site));
        (handle.0 > TeamHandle::SHARED.0).then(made)
    }

    /// None for `SHMEM_TEAM_INVALID`.
    #[inline(always)]
    pub fn find(&self, handle: TeamHandle, site: Site) -> Option<&Team> {
        match handle {
            TeamHandle::WORLD => Some(self.world),
            TeamHandle::SHARED => Some(&self.shared),
            _ => self.made(handle, site).map(|made| &made.team),
        }
    }

    /// The team; or else the job ends.
    #[inline(always)]
    pub fn get(&self, handle: TeamHandle, site: Site) -> &Team {
        let cause =
            "the team is SHMEM_TEAM_INVALID; only the members of a team call its collectives";
        self.find(handle, site).unwrap_or_else(|| fail(site, cause))
    }
}

fn stale(site: Site) -> ! {
    fail(site, "the team has been destroyed, or was never made; give one that a split returned")
}

impl Pe {
    /// Collective over `parent`: makes the team of `members`, if this PE is one of them.
    fn make_team(&self, site: Site, parent: &Team, members: &[Rank], config: Config) -> TeamHandle {
        let members = if members.contains(&parent.rank()) { members } else { &[] };
        let Some(team) = self.runtime.create_team(parent, members).or_fail(site) else {
            return TeamHandle::INVALID;
        };
        TeamHandle(self.teams.made.add([0; 2], Made { team, config, is_active_set: false }))
    }
}

/// The parts of a configuration that `mask` names. They limit nothing, so none makes a split fail.
fn chosen(config: Option<&Config>, mask: c_long) -> Config {
    config
        .copied()
        .filter(|_| mask & c_long::from(c::SHMEM_TEAM_NUM_CONTEXTS) != 0)
        .unwrap_or_default()
}

/// What a call returns that has a result unless an argument is invalid.
pub fn status(outcome: Option<()>) -> c_int {
    outcome.map_or(-1, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_split(
    parent: TeamHandle,
    start: c_int,
    stride: c_int,
    size: c_int,
    config: Option<&Config>,
    mask: c_long,
    out: Out<TeamHandle>,
    site: Site,
) -> c_int {
    let pe = Pe::get(site);
    out.set(TeamHandle::INVALID);
    status(pe.teams.find(parent, site).and_then(|parent| {
        let triplet = Triplet { start: start.into(), stride: stride.into(), size: size.into() };
        out.set(pe.make_team(site, parent, &triplet.members(parent.size())?, chosen(config, mask)));
        Some(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_split_2d(
    parent: TeamHandle,
    width: c_int,
    row_config: Option<&Config>,
    row_mask: c_long,
    row_out: Out<TeamHandle>,
    column_config: Option<&Config>,
    column_mask: c_long,
    column_out: Out<TeamHandle>,
    site: Site,
) -> c_int {
    let pe = Pe::get(site);
    row_out.set(TeamHandle::INVALID);
    column_out.set(TeamHandle::INVALID);
    status(pe.teams.find(parent, site).filter(|_| width > 0).map(|parent| {
        let row_config = chosen(row_config, row_mask);
        let column_config = chosen(column_config, column_mask);
        let width = parent.size().min(width as Rank);
        let x = parent.rank() % width;
        let first = parent.rank() - x;
        let row = Vec::from_iter(first..parent.size().min(first + width));
        let column = Vec::from_iter((x..parent.size()).step_by(width as usize));
        row_out.set(pe.make_team(site, parent, &row, row_config));
        column_out.set(pe.make_team(site, parent, &column, column_config));
    }))
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_destroy_team(handle: TeamHandle, site: Site) {
    let pe = Pe::get(site);
    match handle {
        TeamHandle::INVALID => {}
        TeamHandle::WORLD | TeamHandle::SHARED => {
            fail(site, "a predefined team cannot be destroyed; leave it")
        }
        _ => {
            pe.contexts.destroy_where(|context| context.team == handle && !context.is_private);
            pe.teams.made.remove(handle.0).unwrap_or_else(|| stale(site));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_team_rank(handle: TeamHandle, site: Site) -> c_int {
    Pe::get(site).teams.find(handle, site).map_or(-1, |team| team.rank() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_team_size(handle: TeamHandle, site: Site) -> c_int {
    Pe::get(site).teams.find(handle, site).map_or(-1, |team| team.size() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_team_config(
    handle: TeamHandle,
    mask: c_long,
    out: Out<Config>,
    site: Site,
) -> c_int {
    let config =
        Pe::get(site).teams.made(handle, site).map_or(Config::default(), |made| made.config);
    let is_wanted = mask == c::SHMEM_TEAM_NUM_CONTEXTS.into() && out.is_wanted();
    if is_wanted {
        out.set(config);
    }
    status((handle != TeamHandle::INVALID && (is_wanted || mask == 0)).then_some(()))
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_translate(
    from: TeamHandle,
    rank: c_int,
    to: TeamHandle,
    site: Site,
) -> c_int {
    let teams = &Pe::get(site).teams;
    let job_rank = teams.find(from, site).and_then(|from| from.job_rank(rank as Rank));
    job_rank.and_then(|rank| teams.find(to, site)?.rank_of(rank)).map_or(-1, |rank| rank as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_active_set(
    start: c_int,
    log_stride: c_int,
    size: c_int,
    work: usize,
    site: Site,
) -> TeamHandle {
    type Given = (c_int, c_int, c_int, usize);
    thread_local! {
        static LAST: Cell<Option<(Given, TeamHandle)>> = const { Cell::new(None) };
    }
    // Threads may use one set at once, each with its own `pSync`.
    let work = if any_has_threads() { work } else { 0 };
    let given = (start, log_stride, size, work);
    LAST.get().filter(|(last, _)| *last == given).map(|(_, handle)| handle).unwrap_or_else(|| {
        let handle = Pe::get(site).active_set(site, start, log_stride, size, work);
        LAST.set(Some((given, handle)));
        handle
    })
}

impl Pe {
    #[cold]
    fn active_set(
        &self,
        site: Site,
        start: c_int,
        log_stride: c_int,
        size: c_int,
        work: usize,
    ) -> TeamHandle {
        let refuse = |cause: &str| -> ! {
            let set = format!("PE_start {start}, logPE_stride {log_stride} and PE_size {size}");
            fail(site, format_args!("the active set of {set} {cause}"))
        };
        // One set has one name, and a stride of 0 is refused.
        let stride =
            if size == 1 { 1 } else { 1i32.checked_shl(log_stride as u32).unwrap_or(0).into() };
        let triplet = Triplet { start: start.into(), stride, size: size.into() };
        let name = self.space.area_of(work, 1).map_or(0, |(area, offset)| area.name_of(offset));
        let make = || {
            let pes = self.runtime.size();
            let members = triplet
                .members(pes)
                .unwrap_or_else(|| refuse(&format!("is not within the {pes} PEs")));
            let team = self.runtime.team_of(members.into(), name);
            let team =
                team.unwrap_or_else(|| refuse("lacks this PE; only its members make the call"));
            TeamHandle(
                self.teams
                    .made
                    .add([0; 2], Made { team, config: Config::default(), is_active_set: true }),
            )
        };
        *lock(&self.teams.active_sets).entry((triplet, name)).or_insert_with(make)
    }
}
