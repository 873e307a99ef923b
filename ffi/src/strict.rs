//! `--strict`: ending the job at misuse that would otherwise go unnoticed, or work only by luck.

mod events;
mod locks;
mod signatures;
mod sources;

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gasline_core::extension::{at_failure, lock};
use gasline_core::raw::{Location, Piece};

pub use self::events::{check_all_waited, leaf_of, redeem, retire};
pub use self::locks::{check_no_lock, check_none_left};
pub use self::signatures::Signature;
pub use self::sources::{Source, begin_region, check_implicit};
use crate::abi::Flags;
use crate::client::Client;
use crate::error::{Call, fail};
use crate::event::{Form, Handle, LocalOption};
use crate::{c, segment};

unsafe extern "C" {
    safe fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

static IS_ON: AtomicBool = AtomicBool::new(false);

/// The segments that the client has created, and has not destroyed.
static CREATED_SEGMENTS: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

pub fn start() {
    extern "C" fn at_exit(status: c_int, process: *mut c_void) {
        // A forked child has only copies of the events.
        if status == 0 && process.addr() == std::process::id() as usize {
            check_all_waited();
        }
    }
    IS_ON.store(true, Relaxed);
    on_exit(at_exit, std::ptr::without_provenance_mut(std::process::id() as usize));
    at_failure(signatures::name_suspects);
}

#[inline]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Notes that a segment has been created with `size` bytes, or else destroyed.
pub fn note_segment(base: usize, size: Option<usize>) {
    let segments = &mut *lock(&CREATED_SEGMENTS);
    match size {
        Some(size) => segments.push(base..base + size),
        None => {
            _ = segments.iter().position(|it| it.start == base).map(|at| segments.swap_remove(at))
        }
    }
}

/// What a call is about to start.
pub struct Operation {
    /// For a message, [`c::GASLINEI_NBI`]: it has no event but the one that `local` may ask for.
    pub form: Form,
    /// The `GEX_EC_*` that it belongs to.
    pub category: u32,
    pub local: LocalOption,
    pub flags: Flags,
    /// This rank's endpoint, and the other end.
    pub ends: Option<(u16, Location)>,
    /// The memory on this rank that it reads or writes.
    pub pieces: Vec<Piece>,
    pub signature: Option<Signature>,
}

impl Operation {
    /// One that returns an event, and of which nothing more is checked.
    pub fn plain() -> Self {
        Self {
            form: c::GASLINEI_NB,
            category: 0,
            local: LocalOption::NOW,
            flags: 0,
            ends: None,
            pieces: Vec::new(),
            signature: None,
        }
    }

    fn check_local_option(&self) -> Result<(), &'static str> {
        let is_message = self.category == c::GEX_EC_AM;
        match self.local {
            LocalOption::DEFER if is_message => Err(
                "a message cannot have GEX_EVENT_DEFER; give GEX_EVENT_NOW, GEX_EVENT_GROUP or the address of an event",
            ),
            LocalOption::GROUP if self.form == c::GASLINEI_NB => Err(
                "GEX_EVENT_GROUP is for the NBI form; give GEX_EVENT_NOW, GEX_EVENT_DEFER or the address of an event",
            ),
            local if local.has_place() && self.form == c::GASLINEI_NBI && !is_message => Err(
                "the NBI form has no event to give; use GEX_EVENT_NOW, GEX_EVENT_DEFER or GEX_EVENT_GROUP",
            ),
            _ => Ok(()),
        }
    }

    /// Checks what the flags say of the two ends.
    fn check_flags(&self, client: &Client, endpoint: u16, peer: Location) -> Result<(), String> {
        let runtime = client.runtime;
        let rank = peer.rank;
        let is_self = rank == runtime.rank();
        let is_neighbour =
            is_self || (!client.has_everything && runtime.neighbours().contains(&rank));
        let claims = [
            (c::GEX_FLAG_PEER_NEVER_SELF, "PEER_NEVER_SELF", !is_self, "is this rank"),
            (c::GEX_FLAG_PEER_NEVER_NBRHD, "PEER_NEVER_NBRHD", !is_neighbour, "is a neighbour"),
            (c::GEX_FLAG_AD_MY_RANK, "AD_MY_RANK", is_self, "is another rank"),
            (c::GEX_FLAG_AD_MY_NBRHD, "AD_MY_NBRHD", is_neighbour, "is no neighbour"),
        ];
        if let Some((_, flag, _, truth)) = claims.iter().find(|it| self.flags & it.0 != 0 && !it.2)
        {
            return Err(format!(
                "the target, rank {rank} of the job, {truth}; leave out GEX_FLAG_{flag}"
            ));
        }
        let bound = |endpoint| {
            let [base, _, len] =
                segment::describe(client, Location { rank: runtime.rank(), endpoint })?;
            Some(base..base.saturating_add(len))
        };
        let (flag, segments, which) = if self.flags & c::GEX_FLAG_SELF_SEG_BOUND != 0 {
            ("BOUND", Vec::from_iter(bound(endpoint)), "the segment of this rank's endpoint")
        } else if self.flags & c::GEX_FLAG_SELF_SEG_SOME != 0 {
            (
                "SOME",
                lock(&CREATED_SEGMENTS).iter().cloned().chain(bound(0)).collect(),
                "any segment of this rank",
            )
        } else {
            return Ok(());
        };
        let is_inside = |&Piece { address, len }: &Piece| {
            len == 0 || segments.iter().any(|it| it.contains(&address) && len <= it.end - address)
        };
        self.pieces.iter().find(|piece| !is_inside(piece)).map_or(Ok(()), |Piece { address, len }| {
            Err(format!("the {len} bytes at {address:#x} are not within {which}; leave out GEX_FLAG_SELF_SEG_{flag}"))
        })
    }
}

/// What is left to do once an operation has started.
pub struct Loan {
    form: Form,
    category: u32,
    local: LocalOption,
    /// Unless it may be used again when the call returns.
    source: Option<Source>,
}

/// Ends the job if `operation` is a misuse.
pub fn check(call: impl Call, operation: Operation) -> Box<Loan> {
    check_no_lock(call);
    operation.check_local_option().unwrap_or_else(|cause| fail(call, cause));
    if let Some((endpoint, peer)) = operation.ends {
        operation
            .check_flags(Client::get(call), endpoint, peer)
            .unwrap_or_else(|cause| fail(call, cause));
        operation.signature.inspect(|signature| signature.note_sent(peer.rank));
    }
    let Operation { form, category, local, ends, pieces, .. } = operation;
    let is_read_later = matches!(category, c::GEX_EC_PUT | c::GEX_EC_AM)
        && form != c::GASLINEI_BLOCKING
        && local != LocalOption::NOW;
    // Another endpoint's memory may be a device's.
    let is_on_host = ends.is_some_and(|(endpoint, _)| endpoint == 0);
    let source = (is_read_later && is_on_host).then(|| Source::new(pieces)).flatten();
    Box::new(Loan { form, category, local, source })
}

impl Loan {
    /// Takes the operation's event, and returns the one that the client gets. That is never
    /// `GEX_EVENT_INVALID`, so a client that fails to wait is found out between neighbours too.
    pub fn issue(self, event: Handle) -> Handle {
        let Self { form, category, local, source } = self;
        if event == Handle::NO_OP || form == c::GASLINEI_BLOCKING {
            return event;
        }
        if form == c::GASLINEI_NB {
            let ticket = events::issue(event, Vec::from_iter(source));
            local.report(leaf_of(ticket, c::GEX_EC_LC));
            return ticket;
        }
        match local.reported() {
            Some(own) => local.report(events::issue(own, Vec::from_iter(source))),
            None if local != LocalOption::DEFER && category == c::GEX_EC_PUT => {
                source.into_iter().for_each(|it| it.add_to_implicit(category | c::GEX_EC_LC));
            }
            None => source.into_iter().for_each(|it| it.add_to_implicit(category)),
        }
        event
    }
}

/// Takes the event of an access region that has ended, and returns the one that the client gets.
pub fn end_region(event: Handle) -> Handle {
    if is_on() { events::issue(event, sources::end_region()) } else { event }
}
