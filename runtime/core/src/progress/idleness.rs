//! Tells a rank that only polls from one that is running its own code. Nothing here does I/O: looks
//! at the rank go in, and its conduct comes out.
//!
//! A wrong "idle" loses a result, and a wrong "working" only keeps a job waiting. So a rank is idle
//! only if every one of its threads is, and the less sure that is, the longer it must last.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use gasline_boot::threads::{ThreadRecord, ThreadState};

/// How long a rank must be idle if its threads do nothing at all between polls.
const PATIENCE: Duration = Duration::from_millis(500);

/// The same if a thread yields, naps or wakes by a timer, any of which may hide a little work.
const LONG_PATIENCE: Duration = Duration::from_secs(3);

/// A thread that naps between polls must also have had this many naps.
const NAPS: u32 = 500;

/// A thread whose naps are longer than this is sleeping, and only polls now and then.
const LONGEST_NAP: Duration = Duration::from_millis(20);

/// The processor time between two polls that a loop's own test may take.
const LOOP_COST: Duration = Duration::from_nanos(300);

/// What `sched_yield` may take besides, beyond that of a plain system call.
const YIELD_COST: Duration = Duration::from_nanos(400);

/// What it may take to leave the processor and come back.
const SWITCH_COST: Duration = Duration::from_micros(60);

/// Interrupts are charged to the thread that they hit. So up to one part in this many of a polling
/// thread's time may go unexplained.
const NOISE: u32 = 25;

/// A thread that sleeps in its waits makes few polls, each with a cold cache. So this much time, and
/// this many long gaps, may go unexplained too.
const COLD_TIME: Duration = Duration::from_micros(250);
const COLD_GAPS: u32 = 50;

/// The time from the end of one of a thread's polls to the start of its next.
#[derive(Debug, Default, Clone, Copy)]
pub struct Gap {
    pub elapsed: Duration,
    pub cpu: Duration,
    /// What it takes to read the processor time, which `cpu` includes. That is a plain system call.
    pub call_cost: Duration,
    pub has_slept: bool,
    pub was_preempted: bool,
    /// Whether it touched a page that was not mapped, which a loop that only polls seldom does.
    pub has_faulted: bool,
}

/// The sum of a thread's gaps.
#[derive(Debug, Default, Clone, Copy)]
pub struct Gaps {
    count: u32,
    /// Those that held more than a loop's own test.
    long: u32,
    naps: u32,
    faults: u32,
    napped: Duration,
    /// The processor time that no loop, yield or nap explains.
    work: Duration,
}

impl Gaps {
    pub fn add(&mut self, gap: Gap) {
        let own = gap.cpu.saturating_sub(gap.call_cost);
        let allowed = match gap.has_slept || gap.was_preempted {
            true => SWITCH_COST,
            false => LOOP_COST + gap.call_cost + YIELD_COST,
        };
        self.count = self.count.saturating_add(1);
        self.long = self.long.saturating_add((own > LOOP_COST).into());
        self.faults = self.faults.wrapping_add(gap.has_faulted.into());
        self.work += own.saturating_sub(allowed);
        if gap.has_slept {
            self.naps = self.naps.saturating_add(1);
            self.napped += gap.elapsed;
        }
    }

    fn since(&self, before: &Self) -> Self {
        Self {
            count: self.count.saturating_sub(before.count),
            long: self.long.saturating_sub(before.long),
            naps: self.naps.saturating_sub(before.naps),
            faults: self.faults.wrapping_sub(before.faults),
            napped: self.napped.saturating_sub(before.napped),
            work: self.work.saturating_sub(before.work),
        }
    }
}

/// One of the client's threads at one moment.
#[derive(Debug, Default, Clone, Copy)]
pub struct ThreadLook {
    pub record: ThreadRecord,
    pub gaps: Gaps,
    /// How long ago its last poll ended, which is zero if it is in one; or none if it has made none.
    pub since_poll: Option<Duration>,
}

impl ThreadLook {
    fn polls(&self) -> bool {
        // One that has yielded may be kept from its next poll for any time.
        let is_held_back = self.record.state == ThreadState::Runnable;
        self.since_poll.is_some_and(|time| time <= LONGEST_NAP || is_held_back)
    }
}

/// A rank at one moment.
#[derive(Debug, Default, Clone)]
pub struct Look {
    pub at: Duration,
    /// Changes with each active message, transfer and collective of the client's.
    pub operations: u64,
    /// Changes with each message that it sends or receives, the runtime's own included.
    pub messages: u64,
    /// Whether a message or a transfer is under way, or a handler is running.
    pub has_work_in_flight: bool,
    /// Whether it answers requests with no thread of the client's polling.
    pub serves_unaided: bool,
    pub threads: BTreeMap<i32, ThreadLook>,
}

/// What a thread or a rank has done between two looks. That of a rank is the greatest of its
/// threads'.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Conduct {
    /// Nothing. It has to keep that up for this long, to be taken for one that only polls.
    Idle(Duration),
    /// Nothing but a page fault or a message of the runtime's own. Twice in a row, that is work.
    Stirred,
    /// It has had too little processor time to tell.
    Unknown,
    Working,
}

fn judge_poller(before: &ThreadLook, now: &ThreadLook) -> Conduct {
    let gaps = now.gaps.since(&before.gaps);
    let cpu = now.record.cpu.saturating_sub(before.record.cpu);
    let nap = gaps.napped / gaps.naps.max(1);
    let is_in_poll = now.since_poll == Some(Duration::ZERO);
    let has_left_for_good = gaps.count == 0 && !is_in_poll && cpu > SWITCH_COST;
    let has_computed = gaps.work > cpu / NOISE + COLD_TIME;
    if has_computed || nap > LONGEST_NAP || has_left_for_good {
        Conduct::Working
    } else if gaps.count < 2 || now.since_poll > Some(LONGEST_NAP) {
        // It may not have tested its condition, or may have begun to compute since.
        Conduct::Unknown
    } else if gaps.faults > 0 {
        Conduct::Stirred
    } else if gaps.long > gaps.count / 2 + COLD_GAPS || gaps.naps > 0 {
        Conduct::Idle(LONG_PATIENCE.max(nap * NAPS))
    } else {
        Conduct::Idle(PATIENCE)
    }
}

/// Whether a thread that does not poll has done more than wake and go back to sleep.
fn has_computed(before: &ThreadRecord, now: &ThreadRecord) -> bool {
    let wakings = u32::try_from(now.sleeps.saturating_sub(before.sleeps)).unwrap_or(u32::MAX);
    now.cpu.saturating_sub(before.cpu) > SWITCH_COST.saturating_mul(wakings.saturating_add(1))
}

/// What is known of a rank from its earlier looks.
#[derive(Debug, Default)]
pub struct Idleness {
    last: Option<Look>,
    /// For each thread, how often it had gone to sleep when it last computed.
    sleeps_at_work: BTreeMap<i32, u64>,
    is_stirred: bool,
    idle_since: Duration,
    patience: Duration,
}

impl Idleness {
    /// Says what the rank has done since the last look that told anything.
    pub fn observe(&mut self, look: Look) -> Conduct {
        let conduct = self.last.as_ref().map_or(Conduct::Working, |last| self.judge(last, &look));
        if conduct == Conduct::Unknown {
            return conduct;
        }
        let was_stirred = std::mem::replace(&mut self.is_stirred, conduct == Conduct::Stirred);
        let conduct = if was_stirred && self.is_stirred { Conduct::Working } else { conduct };
        match conduct {
            Conduct::Stirred | Conduct::Unknown => {}
            Conduct::Idle(patience) => self.patience = self.patience.max(patience),
            Conduct::Working => (self.idle_since, self.patience) = (look.at, PATIENCE),
        }
        self.sleeps_at_work.retain(|thread, _| look.threads.contains_key(thread));
        for (thread, ThreadLook { record, .. }) in &look.threads {
            let before = self.last.as_ref().and_then(|last| last.threads.get(thread));
            if before.is_none_or(|before| has_computed(&before.record, record)) {
                self.sleeps_at_work.insert(*thread, record.sleeps);
            }
        }
        self.last = Some(look);
        conduct
    }

    /// Judges the next look against this one, and takes the time until now for work.
    pub fn restart(&mut self, look: Look) {
        self.observe(look.clone());
        self.idle_since = look.at;
        self.patience = PATIENCE;
        self.is_stirred = false;
        self.last = Some(look);
    }

    /// Whether the rank has been idle for long enough.
    pub fn only_polls(&self) -> bool {
        self.last.as_ref().is_some_and(|last| last.at >= self.idle_since + self.patience)
    }

    fn judge(&self, last: &Look, look: &Look) -> Conduct {
        let has_poller = look.threads.values().any(ThreadLook::polls);
        if look.operations != last.operations
            || look.has_work_in_flight
            || !look.threads.keys().eq(last.threads.keys())
            || !(has_poller || look.serves_unaided)
        {
            return Conduct::Working;
        }
        let judge = |((thread, now), before): ((&i32, &ThreadLook), &ThreadLook)| {
            let has_woken_idly = self.sleeps_at_work.get(thread) < Some(&now.record.sleeps);
            match now.record.state {
                _ if now.record.written != before.record.written => Conduct::Working,
                _ if now.polls() => judge_poller(before, now),
                _ if has_computed(&before.record, &now.record) => Conduct::Working,
                ThreadState::Runnable => Conduct::Unknown,
                // No timer has woken it, so another thread has given it something to do.
                ThreadState::Parked if now.record.sleeps != before.record.sleeps => {
                    Conduct::Working
                }
                ThreadState::Parked if has_poller => Conduct::Idle(PATIENCE),
                ThreadState::Parked => Conduct::Idle(LONG_PATIENCE),
                // Until its time has run out once, it may be sleeping before some work.
                ThreadState::Timed if has_poller && has_woken_idly => Conduct::Idle(LONG_PATIENCE),
                _ => Conduct::Working,
            }
        };
        let threads = look.threads.iter().zip(last.threads.values());
        let stir = (look.messages != last.messages).then_some(Conduct::Stirred);
        threads.map(judge).chain(stir).max().unwrap_or(Conduct::Idle(PATIENCE))
    }
}
