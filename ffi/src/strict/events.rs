//! Events that are used twice, or never.
//!
//! The client gets a *ticket* in place of each event. No number is used again, so one that has been
//! waited for can never be taken for another.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use gasline_core::extension::lock;
use gasline_core::extension::profile::{self, Site};
use gasline_core::raw::at_thread_end;

use super::sources::Source;
use crate::c;
use crate::error::{Call, fail, fail_at};
use crate::event::{Handle, LEAF, TICKET};

/// Where a ticket has the slot of a leaf's category, and its number.
const CATEGORY_SHIFT: u32 = 3;
const NUMBER_SHIFT: u32 = 8;

/// The messages name the origin of so many of the latest tickets that have been used.
const REMEMBERED: usize = 1024;

struct Live {
    event: Handle,
    site: Option<&'static Site>,
    sources: Vec<Source>,
    /// The thread that started it, until that ends.
    thread: Option<usize>,
}

struct Tickets {
    issued: usize,
    live: BTreeMap<usize, Live>,
    used: VecDeque<(usize, Option<&'static Site>)>,
}

static TICKETS: Mutex<Tickets> =
    Mutex::new(Tickets { issued: 0, live: BTreeMap::new(), used: VecDeque::new() });

/// A number that no other running thread has.
fn own_thread() -> usize {
    thread_local!(static IS_KNOWN: Cell<bool> = const { Cell::new(false) });
    let own = IS_KNOWN.with(|it| std::ptr::from_ref(it).addr());
    if !IS_KNOWN.replace(true) {
        at_thread_end(move || {
            lock(&TICKETS).live.values_mut().for_each(|it| _ = it.thread.take_if(|it| *it == own));
        });
    }
    own
}

pub fn issue(event: Handle, sources: Vec<Source>) -> Handle {
    let live = Live { event, site: profile::current(), sources, thread: Some(own_thread()) };
    let tickets = &mut *lock(&TICKETS);
    tickets.issued += 1;
    tickets.live.insert(tickets.issued, live);
    Handle(tickets.issued << NUMBER_SHIFT | TICKET)
}

/// The ticket for one category of a root's.
pub fn leaf_of(root: Handle, category: u32) -> Handle {
    Handle(root.0 | LEAF | (category.trailing_zeros() as usize) << CATEGORY_SHIFT)
}

/// That of a leaf.
fn category(ticket: Handle) -> Option<u32> {
    (ticket.0 & LEAF != 0).then(|| 1 << ((ticket.0 % (1 << NUMBER_SHIFT)) >> CATEGORY_SHIFT))
}

/// The event that a ticket stands for; or else the job ends.
pub fn redeem(call: impl Call, ticket: Handle) -> Handle {
    let number = ticket.0 >> NUMBER_SHIFT;
    let tickets = lock(&TICKETS);
    let is_ours = ticket.0 & TICKET != 0 && (1..=tickets.issued).contains(&number);
    if let Some(&Live { event, .. }) = tickets.live.get(&number).filter(|_| is_ours) {
        return category(ticket).map_or(event, |category| event.leaf_for(category));
    }
    let site = tickets.used.iter().find(|(used, _)| *used == number).and_then(|(_, site)| *site);
    drop(tickets);
    let origin =
        site.map(|site| format!(" of {} at {}", site.name, site.place())).unwrap_or_default();
    match category(ticket) {
        _ if !is_ours => fail(
            call,
            format_args!("{:#x} is not an event; give one that a call has returned", ticket.0),
        ),
        Some(_) => fail(
            call,
            format_args!(
                "the leaf event{origin} ended when its root was waited for; wait for the leaf first, or not at all"
            ),
        ),
        None => fail(
            call,
            format_args!(
                "the event{origin} is used twice; once a wait or a test has found an event complete, forget it"
            ),
        ),
    }
}

/// For a ticket that has been found complete. Returns the event to release.
pub fn retire(ticket: Handle) -> Handle {
    let number = ticket.0 >> NUMBER_SHIFT;
    let mut tickets = lock(&TICKETS);
    let (event, sources) = match (category(ticket), tickets.live.get_mut(&number)) {
        (None, Some(live)) => {
            let retired = (live.event, std::mem::take(&mut live.sources));
            let site = live.site;
            tickets.live.remove(&number);
            tickets.used.truncate(REMEMBERED);
            tickets.used.push_front((number, site));
            retired
        }
        (Some(c::GEX_EC_LC | c::GEX_EC_PUT | c::GEX_EC_AM), Some(live)) => {
            (Handle::DONE, std::mem::take(&mut live.sources))
        }
        _ => (Handle::DONE, Vec::new()),
    };
    drop(tickets);
    sources.iter().for_each(Source::check);
    event
}

/// For a thread that ends its rank. Other threads that are running may yet wait for their own.
pub fn check_all_waited() {
    let own = own_thread();
    let tickets = lock(&TICKETS);
    let mut forgotten = tickets.live.values().filter(|live| live.thread.is_none_or(|it| it == own));
    let Some(site) = forgotten.next().map(|first| first.site) else { return };
    let others = match forgotten.count() {
        0 => String::new(),
        more => format!(", nor {more} later ones"),
    };
    drop(tickets);
    fail_at(
        site,
        format_args!("the event was never waited for{others}; wait for it, or use the NBI form"),
    )
}
