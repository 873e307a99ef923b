//! Passing on the ranks' output: in whole lines, except for what a person is waiting to see.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::Agent;
use crate::launch::inspect::is_reading_input;
use crate::launch::protocol::{LAST_OUTPUT, Up};
use crate::link::Inbox;

/// A longer line is passed on in pieces.
const MAX_LINE: usize = 16 << 20;

/// How long an unfinished line waits for its end before it may be a prompt or a progress bar.
const PROMPT_DELAY: Duration = Duration::from_millis(50);

/// A pipe that is read in whole lines.
pub struct Lines {
    pub inbox: Inbox,
    /// How much of what is unread is known to hold no newline.
    searched: usize,
    /// When to consider passing on the unfinished line.
    pub due: Option<Instant>,
}

impl Lines {
    pub fn new(pipe: OwnedFd) -> Self {
        Self { inbox: Inbox::new(pipe), searched: 0, due: None }
    }

    /// Takes every whole line, and with `all` the unfinished one too.
    fn take(&mut self, all: bool) -> Vec<u8> {
        let unread = self.inbox.unread();
        let count = match unread[self.searched..].iter().rposition(|&byte| byte == b'\n') {
            _ if all => unread.len(),
            Some(last) => self.searched + last + 1,
            None if unread.len() >= MAX_LINE => unread.len(),
            None => 0,
        };
        self.searched = unread.len() - count;
        self.inbox.take(count).to_vec()
    }
}

impl Agent {
    pub(super) fn may_read_output(&self) -> bool {
        let last = if self.leave_at.is_some() { LAST_OUTPUT.into() } else { 0 };
        self.credit + last > 0 || self.launcher.is_none()
    }

    /// Reads from one of a rank's pipes and passes on whole lines, and the unfinished one if `all`
    /// is set and nothing more came. Returns whether anything did.
    pub(super) fn pass_output(&mut self, index: usize, stream: usize, all: bool) -> bool {
        let Some(lines) = &mut self.ranks[index].output[stream] else { return false };
        let more = lines.inbox.fill();
        let all = all && !more || lines.inbox.is_closed() || self.plan.size == 1;
        self.pass_read_output(index, stream, all);
        more
    }

    fn pass_read_output(&mut self, index: usize, stream: usize, all: bool) {
        let rank = self.number(index);
        let may_prompt = self.plan.is_terminal(stream) || self.plan.input == Some(rank);
        let slot = &mut self.ranks[index].output[stream];
        let Some(lines) = slot else { return };
        let bytes = lines.take(all);
        let due = lines.due.filter(|_| bytes.is_empty());
        let is_unfinished = may_prompt && !lines.inbox.unread().is_empty();
        lines.due = is_unfinished.then(|| due.unwrap_or(Instant::now() + PROMPT_DELAY));
        slot.take_if(|lines| lines.inbox.is_closed());
        if !bytes.is_empty() {
            self.credit -= bytes.len() as i64;
            self.tell(&Up::Output { rank, is_error: stream == 1, bytes });
        }
    }

    /// Passes on an unfinished line that is due, if it is for a terminal or its rank is waiting
    /// for the answer. In a file it would only be broken by other ranks' lines.
    pub(super) fn pass_prompt(&mut self, index: usize, stream: usize, now: Instant) {
        let rank = &mut self.ranks[index];
        let is_due = |lines: &&mut Lines| lines.due.is_some_and(|due| due <= now);
        let Some(lines) = rank.output[stream].as_mut().filter(is_due) else { return };
        lines.due = Some(now + 2 * PROMPT_DELAY);
        let is_awaited = self.plan.is_terminal(stream) || rank.pid.is_some_and(is_reading_input);
        // Without credit, the rest of the line may be in the pipe.
        if is_awaited && self.may_read_output() {
            self.pass_read_output(index, stream, true);
        }
    }
}
