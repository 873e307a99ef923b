//! `gex_TM_t`: a team, or a pair of endpoints that stands in for one.

use std::borrow::Cow;
use std::ffi::c_int;

use gasline_core::extension::profile;
use gasline_core::raw::{self, Location, Piece, Runtime, Team};
use gasline_core::{Error, Rank};

use crate::abi::{Array, ClientData, Flags, Out};
use crate::client::Client;
use crate::endpoint::Endpoint;
use crate::error::{Call, OrFail, fail, fail_with, valid};
use crate::segment::Window;
use crate::{c, sanitizer};

/// Collectives need no scratch space, but clients take a size of 0 for an error.
const SCRATCH_SIZE: usize = 4096;
const SCRATCH_QUERY: Flags =
    c::GEX_FLAG_TM_SCRATCH_SIZE_MIN | c::GEX_FLAG_TM_SCRATCH_SIZE_RECOMMENDED;

/// What the inline calls need to find a neighbour's segment.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Reach {
    windows: usize,
    job_ranks: usize,
    ranks: Rank,
    /// The same if the ranks index the fixed windows, and otherwise 0.
    plain_ranks: Rank,
}
layout!(Reach = 24, job_ranks @ 8, ranks @ 16, plain_ranks @ 20);

impl Reach {
    /// Sends every call to the library.
    pub const NONE: Self = Self { windows: 0, job_ranks: 0, ranks: 0, plain_ranks: 0 };

    fn new(windows: &'static [Window], job_ranks: &[Rank]) -> Self {
        // A call that is done inline could not be recorded.
        let ranks = if profile::is_recording() { 0 } else { job_ranks.len() as Rank };
        Self {
            windows: windows.as_ptr() as usize,
            job_ranks: job_ranks.as_ptr() as usize,
            ranks,
            plain_ranks: 0,
        }
    }

    /// For a team of the whole job in its own order, which spares each call some loads.
    fn whole(windows: &'static [Window], ranks: &[Rank]) -> Self {
        let reach = Self::new(windows, ranks);
        Self { plain_ranks: if Window::are_fixed(windows) { reach.ranks } else { 0 }, ..reach }
    }
}

enum Role {
    World(&'static Team),
    Made(Box<Team>),
    Pair,
}

#[repr(C)]
pub struct Tm {
    pub reach: Reach,
    job_ranks: Cow<'static, [Rank]>,
    /// This rank's endpoint.
    pub local: raw::Endpoint,
    /// The endpoint that a rank's number names.
    pub remote: raw::Endpoint,
    flags: Flags,
    role: Role,
    /// Unused, but handed back when the team is destroyed.
    scratch: Option<Piece>,
    data: ClientData,
}

impl Tm {
    pub const fn empty() -> Self {
        Self {
            reach: Reach::NONE,
            job_ranks: Cow::Borrowed(&[]),
            local: 0,
            remote: 0,
            flags: 0,
            role: Role::Pair,
            scratch: None,
            data: ClientData::new(),
        }
    }

    pub fn pair(
        local: raw::Endpoint,
        remote: raw::Endpoint,
        windows: &'static [Window],
        ranks: &'static [Rank],
    ) -> Self {
        let reach =
            if (local, remote) == (0, 0) { Reach::whole(windows, ranks) } else { Reach::NONE };
        Self { reach, job_ranks: ranks.into(), local, remote, ..Self::empty() }
    }

    pub fn world(
        runtime: &'static Runtime,
        windows: &'static [Window],
        ranks: &'static [Rank],
        flags: Flags,
    ) -> Self {
        Self { flags, role: Role::World(runtime.world()), ..Self::pair(0, 0, windows, ranks) }
    }

    fn made(client: &Client, team: Team, flags: Flags, scratch: Option<Piece>) -> Box<Self> {
        let job_ranks: Vec<Rank> =
            (0..team.size()).filter_map(|rank| team.job_rank(rank)).collect();
        Box::new(Self {
            reach: Reach::new(client.windows, &job_ranks),
            job_ranks: job_ranks.into(),
            flags,
            role: Role::Made(Box::new(team)),
            scratch,
            ..Self::empty()
        })
    }

    /// How many ranks it can name.
    pub fn reachable(&self) -> Rank {
        self.job_ranks.len() as Rank
    }

    /// The endpoint that `rank` names; or else the job ends.
    #[inline(always)]
    pub fn locate(&self, call: impl Call, rank: Rank) -> Location {
        // In the job's own order, the caller's next loads need not wait for this one.
        if rank < self.reach.plain_ranks {
            return Location { rank, endpoint: self.remote };
        }
        let Some(&job_rank) = self.job_ranks.get(rank as usize) else {
            let size = self.reachable();
            fail_with(call, Error::RankOutOfRange { call: "team".into(), rank, size })
        };
        Location { rank: job_rank, endpoint: self.remote }
    }

    /// The team; or else the job ends, since this is a pair.
    #[inline(always)]
    pub fn team(&self, call: impl Call) -> &Team {
        match &self.role {
            Role::World(team) => team,
            Role::Made(team) => team,
            Role::Pair => fail(call, "this needs a team, not a pair from gex_TM_Pair"),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn gex_TM_Split(
    out: Out<Box<Tm>>,
    parent: Option<&Tm>,
    colour: c_int,
    key: c_int,
    address: usize,
    len: usize,
    flags: Flags,
) -> usize {
    const CALL: &str = "gex_TM_Split";
    let _inside = sanitizer::enter();
    let client = Client::get(CALL);
    let parent = valid(CALL, parent).team(CALL);
    if flags & SCRATCH_QUERY != 0 {
        return if out.is_wanted() { SCRATCH_SIZE } else { 0 };
    }
    let colour = out.is_wanted().then_some(colour.into());
    if let Some(team) = client.runtime.split_team(parent, colour, key.into()).or_fail(CALL) {
        let scratch = (flags & c::GEX_FLAG_TM_NO_SCRATCH == 0).then_some(Piece { address, len });
        out.set(Tm::made(client, team, flags, scratch));
    }
    0
}

#[repr(C)]
struct Member {
    rank: Rank,
    endpoint: raw::Endpoint,
}
layout!(Member = 8, endpoint @ 4);

#[unsafe(no_mangle)]
extern "C" fn gex_TM_Create(
    out: Out<Box<Tm>>,
    _out_count: usize,
    parent: Option<&Tm>,
    members: Array<Member>,
    member_count: usize,
    addresses: Array<usize>,
    len: usize,
    flags: Flags,
) -> usize {
    const CALL: &str = "gex_TM_Create";
    let _inside = sanitizer::enter();
    let client = Client::get(CALL);
    let parent = valid(CALL, parent).team(CALL);
    if flags & SCRATCH_QUERY != 0 {
        return SCRATCH_SIZE;
    }
    let in_parent = |&Member { rank, endpoint }: &Member| match endpoint {
        0 if flags & c::GEX_FLAG_RANK_IS_JOBRANK == 0 => rank,
        0 => (parent.rank_of(rank)).unwrap_or_else(|| {
            fail(CALL, format_args!("job rank {rank} is not in the parent team"))
        }),
        _ => fail(CALL, format_args!("endpoint {endpoint} cannot join a team; use gex_TM_Pair")),
    };
    let members: Vec<Rank> = members.get(member_count).iter().map(in_parent).collect();
    let Some(team) = client.runtime.create_team(parent, &members).or_fail(CALL) else { return 0 };

    let own = if flags & c::GEX_FLAG_TM_GLOBAL_SCRATCH != 0 { team.rank() as usize } else { 0 };
    let scratch = (flags & c::GEX_FLAG_TM_NO_SCRATCH == 0)
        .then(|| Piece { address: addresses.get(own + 1)[own], len });
    if flags & c::GEX_FLAG_TM_LOCAL_SCRATCH != 0 {
        client.runtime.barrier_blocking(&team).or_fail(CALL);
    }
    out.set(Tm::made(client, team, flags, scratch));
    0
}

#[unsafe(no_mangle)]
extern "C" fn gex_TM_Destroy(tm: *mut Tm, scratch_out: Out<Piece>, _flags: Flags) -> c_int {
    const CALL: &str = "gex_TM_Destroy";
    let _inside = sanitizer::enter();
    // SAFETY: the handle is null or one that the library made.
    if !matches!(valid(CALL, unsafe { tm.as_ref() }).role, Role::Made(_)) {
        fail(CALL, "only a team from gex_TM_Split or gex_TM_Create can be destroyed");
    }
    // SAFETY: such a team is boxed, and the client has finished with it.
    let scratch = unsafe { Box::from_raw(tm) }.scratch.filter(|_| scratch_out.is_wanted());
    scratch.inspect(|scratch| scratch_out.set(*scratch)).is_some().into()
}

#[unsafe(no_mangle)]
extern "C" fn gex_TM_TranslateRankToJobrank(tm: Option<&Tm>, rank: Rank) -> Rank {
    const CALL: &str = "gex_TM_TranslateRankToJobrank";
    valid(CALL, tm).locate(CALL, rank).rank
}

#[unsafe(no_mangle)]
extern "C" fn gex_TM_TranslateJobrankToRank(tm: Option<&Tm>, job_rank: Rank) -> Rank {
    const CALL: &str = "gex_TM_TranslateJobrankToRank";
    valid(CALL, tm).team(CALL).rank_of(job_rank).unwrap_or(c::GEX_RANK_INVALID)
}

#[unsafe(no_mangle)]
extern "C" fn gex_TM_TranslateRankToEP(tm: Option<&Tm>, rank: Rank, _flags: Flags) -> Member {
    const CALL: &str = "gex_TM_TranslateRankToEP";
    let Location { rank, endpoint } = valid(CALL, tm).locate(CALL, rank);
    Member { rank, endpoint }
}

queries! { tm: Tm;
    gex_TM_QueryClient -> &'static Client = Client::get("gex_TM_QueryClient");
    gex_TM_QueryEP -> Option<&'static Endpoint> =
        Client::get("gex_TM_QueryEP").endpoints[usize::from(tm.local)].get();
    gex_TM_QueryFlags -> Flags = tm.flags;
    gex_TM_QueryRank -> Rank = tm.team("gex_TM_QueryRank").rank();
    gex_TM_QuerySize -> Rank = tm.team("gex_TM_QuerySize").size();
}
client_data!(Tm, gex_TM_SetCData, gex_TM_QueryCData);
