//! Messages that differ from their handlers' entries.
//!
//! Only the target can tell, since ranks may register different handlers. Only the sender knows the
//! line. So a sender notes what does not suit its own entry, and says so if the job fails.

use std::collections::BTreeMap;
use std::sync::Mutex;

use gasline_core::Rank;
use gasline_core::extension::lock;
use gasline_core::extension::profile::{self, Site};
use gasline_core::raw::{Kind, Token};

use crate::c;
use crate::error::{fail, say};
use crate::handler::Entry;

/// With the first call that sent each, and its target.
static SUSPECTS: Mutex<BTreeMap<Signature, (&Site, Rank)>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signature {
    handler: u8,
    /// Its kind and its role, as in an entry.
    flags: u32,
    args: usize,
}

/// What an entry's flags allow, in words.
fn describe(flags: u32, args: usize) -> String {
    let names = |all: &[(u32, &str)]| {
        Vec::from_iter(all.iter().filter(|(bit, _)| flags & bit != 0).map(|(_, name)| *name))
            .join(" or ")
    };
    let kind = names(&[
        (c::GEX_FLAG_AM_SHORT, "Short"),
        (c::GEX_FLAG_AM_MEDIUM, "Medium"),
        (c::GEX_FLAG_AM_LONG, "Long"),
    ]);
    let role = names(&[(c::GEX_FLAG_AM_REQUEST, "request"), (c::GEX_FLAG_AM_REPLY, "reply")]);
    format!("a {kind} {role} with {args} argument{}", if args == 1 { "" } else { "s" })
}

impl Signature {
    pub fn new(handler: u8, kind: Kind, is_request: bool, args: usize) -> Self {
        let kind = match kind {
            Kind::Short => c::GEX_FLAG_AM_SHORT,
            Kind::Long => c::GEX_FLAG_AM_LONG,
            _ => c::GEX_FLAG_AM_MEDIUM,
        };
        let role = if is_request { c::GEX_FLAG_AM_REQUEST } else { c::GEX_FLAG_AM_REPLY };
        Self { handler, flags: kind | role, args }
    }

    /// What is wrong with it, by this rank's entry.
    fn fault(self) -> Option<String> {
        let entry = Entry::at(self.handler).filter(|entry| !entry.takes_any_message())?;
        let args = entry.args as usize;
        (entry.flags & self.flags != self.flags || args != self.args).then(|| {
            let sent = describe(self.flags, self.args);
            format!("{sent} to {}, whose entry says {}", entry.name(), describe(entry.flags, args))
        })
    }

    pub fn note_sent(self, target: Rank) {
        if let Some(site) = profile::current().filter(|_| self.fault().is_some()) {
            lock(&SUSPECTS).entry(self).or_insert((site, target));
        }
    }

    /// Ends the job unless the message suits its handler.
    pub fn check_arrived(token: &Token, args: usize) {
        if let Some(fault) =
            Self::new(token.handler(), token.kind(), token.is_request(), args).fault()
        {
            let source = token.source();
            fail(
                "a message",
                format_args!("rank {source} sent {fault}; make the call and the entry agree"),
            );
        }
    }
}

pub fn name_suspects() {
    for (signature, (site, target)) in std::mem::take(&mut *lock(&SUSPECTS)) {
        let fault = signature.fault().unwrap_or_default();
        say(&format!("{} at {} sent rank {target} {fault}", site.name, site.place()));
    }
}
