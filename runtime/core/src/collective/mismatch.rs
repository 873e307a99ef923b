//! Ending a job whose members have made different calls, with each call as its program wrote it.
//!
//! A message carries its [`Call`], but has no room for a [`Label`]. So a member that sees a mismatch
//! describes its own call to the other in a *dispute*, and that one ends the job. Meanwhile the
//! collective stays unfinished.

use std::sync::atomic::Ordering::Relaxed;

use super::call::Call;
use super::engine::{Collectives, Table};
use super::messages::{DISPUTE, Header, Key};
use super::turn::Label;
use super::wording::{self, Title};
use crate::Rank;
use crate::platform::Nanos;

/// A member may have finished this many collectives that another has yet to start, as a root does
/// until it runs out of credit.
const REMEMBERED: usize = 2048;

/// A member that computes with no progress thread does not answer. After this long, the job ends
/// without its label.
const PATIENCE: Nanos = 2_000_000_000;

/// The most bytes of a description that a dispute carries.
const LONGEST_DESCRIPTION: usize = 4096;

/// An error is a mismatch between members, for which the job must end.
pub type Outcome<T> = Result<T, Box<Mismatch>>;

pub enum Mismatch {
    /// The whole message.
    Worded(String),
    /// This rank's call, and the other that `peer` has made in its place.
    Calls { ours: Header, title: Title, peer: Rank, theirs: Call },
    /// The two agree on the call, but not on the bytes that one sends the other.
    Length { ours: Header, title: Title, peer: Rank, sent: u64, expected: usize },
}

/// The latest calls that had turns.
#[derive(Default)]
pub struct History {
    entries: Vec<Entry>,
    /// How many there have been in all.
    count: usize,
}

#[derive(Clone, Copy)]
struct Entry {
    team: u64,
    sequence: u32,
    label: Label,
}

impl History {
    #[inline]
    pub fn add(&mut self, header: &Header, label: Label) {
        let entry = Entry { team: header.team, sequence: header.sequence, label };
        match self.entries.get_mut(self.count % REMEMBERED) {
            Some(oldest) => *oldest = entry,
            None => self.entries.push(entry),
        }
        self.count += 1;
    }

    pub fn label(&self, key: Key) -> Option<Label> {
        self.entries.iter().find(|it| (it.team, it.sequence) == key).map(|it| it.label)
    }
}

/// One that this rank has begun.
pub struct Dispute {
    deadline: Nanos,
    /// What to say if the other member says nothing.
    message: String,
}

impl Collectives {
    /// The message with which to end the job, unless that is left to the other member.
    #[cold]
    pub(super) fn report(&self, table: &mut Table, mismatch: Mismatch) -> Option<String> {
        let rank = self.transport.rank;
        let (ours, title, peer, theirs) = match mismatch {
            Mismatch::Worded(message) => return Some(message),
            Mismatch::Length { ours, title, peer, sent, expected } => {
                let call = wording::call(table.history.label(ours.key()), ours.call);
                let theirs = format!("it with {sent} bytes where {expected} were expected");
                return Some(wording::differs(title, rank, &call, peer, &theirs));
            }
            Mismatch::Calls { ours, title, peer, theirs } => (ours, title, peer, theirs),
        };
        let label = table.history.label(ours.key());
        if theirs == Call::RETURN {
            let call = wording::call(label, ours.call);
            return Some(wording::returned(peer, rank, format_args!("{call} ({title})")));
        }
        let call = wording::contrast(label, ours.call, theirs);
        let their_call = wording::contrast(None, theirs, ours.call);
        let message = wording::differs(title, rank, &call, peer, &their_call);
        if label.is_none() && !theirs.is_signed() {
            return Some(message);
        }
        if table.dispute.is_none() {
            let header = Header { tag: DISPUTE, call: theirs, ..ours };
            let text = &call.as_bytes()[..call.len().min(LONGEST_DESCRIPTION)];
            let payload = [bytemuck::bytes_of(&ours.call), &title.number.to_le_bytes(), text];
            table.messenger.control.send(peer, header, &payload.concat());
            let deadline = self.transport.platform.now() + PATIENCE;
            table.dispute = Some(Dispute { deadline, message });
            self.is_disputed.store(true, Relaxed);
        }
        None
    }

    /// The message for a dispute that `peer` has begun. The `header` has this rank's own call.
    #[cold]
    pub(super) fn word_dispute(
        &self,
        table: &Table,
        peer: Rank,
        header: &Header,
        payload: &[u8],
    ) -> String {
        let control = table.messenger.control;
        let (theirs, rest) = control.decode::<Call>(peer, payload);
        let (number, text) = control.decode::<[u8; 4]>(peer, rest);
        let title = Title { team: header.team, number: u32::from_le_bytes(number) };
        let call = wording::contrast(table.history.label(header.key()), header.call, theirs);
        wording::differs(title, self.transport.rank, &call, peer, &String::from_utf8_lossy(text))
    }

    /// For a rank that is idle: ends the job if its dispute has long had no effect.
    #[cold]
    pub(super) fn check_dispute(&self) {
        let Some(table) = self.table.try_lock() else { return };
        let now = self.transport.platform.now();
        self.locked(table, |table| match &table.dispute {
            Some(dispute) if dispute.deadline <= now => {
                Err(Mismatch::Worded(dispute.message.clone()).into())
            }
            _ => Ok(()),
        });
    }
}
