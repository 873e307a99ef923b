//! The constants of the policy, each with its reason. Times are in nanoseconds. Time limits that
//! detect faults, and those inside a lock, stand beside their code.
//!
//! To try other values on a new machine, with no rebuild, give every rank a list such as
//! `GASLINE_TUNING=wake=30000,spin_polls=512`, and time the result with `gasline bench`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Error, Result};

/// A constant that [`apply`] may change before the rank starts.
pub struct Knob(AtomicU64);

impl Knob {
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

macro_rules! knobs {
    ($($(#[$reason:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$reason])* pub static $name: Knob = Knob(AtomicU64::new($value));)*
        static ALL: &[(&str, &Knob)] = &[$((stringify!($name), &$name)),*];
    };
}

const MICROSECOND: u64 = 1000;
const MILLISECOND: u64 = 1000 * MICROSECOND;

/// The most spin hints in a pause. Where a hint does nothing, no number of them would make one.
pub const MOST_HINTS: u32 = 16;

/// A first pause is timed over this many waits, so that reading the clock costs little.
pub const WAITS_PER_BATCH: u32 = 64;

/// How long one first pause is used: for several batches of round trips between neighbours.
pub const PAUSE_SLOT: u64 = 1 << 16;

/// One slot in this many tries another first pause.
pub const SLOTS_PER_TRIAL: u64 = 32;

/// Another first pause must save this part of the time, so that noise does not choose.
pub const PAUSE_MARGIN: u64 = 32;

/// To ask which members a barrier waits for takes a lock, so one answer serves this many polls.
pub const POLLS_PER_QUESTION: u32 = 8;

/// A payload counts towards `REQUESTS_PER_POLL` as one more request for this many bytes. Replies of
/// the same size are then taken before they fill their ring, beyond which each is copied twice more.
pub const BYTES_PER_REQUEST: usize = 1 << 10;

knobs! {
    // What the machine and its scheduler take.

    /// What it costs to sleep and be woken. A delay that is no longer is not worth a waking, so this is
    /// also the longest between a spinner's yields, and the longest that a client's polls hold a stream.
    WAKE = 50 * MICROSECOND;
    /// A yield that takes longer has let another rank run. One that finds nobody takes 0.2 to 1.3 µs.
    SWITCH = 1500;
    /// A yield that takes longer has given a time slice to a thread that computes. Linux's shortest
    /// slice is 0.7 ms.
    SLICE = 500 * MICROSECOND;
    /// The longest pause before a wait's first poll. A look at the cache line that a neighbour is about
    /// to write only takes the line from it, and between distant cores no answer comes sooner than this.
    FIRST_PAUSE = 120;

    // Waiting.

    /// The polls between two readings of the clock, which then cost under 1% of the time. A round trip
    /// between neighbours is over before the first.
    SPIN_POLLS = 256;
    /// What a channel's poll counts for among those, if it is a system call. It takes longer still, but a
    /// round trip on the network should be over before the first yield too.
    NETWORK_POLL = 4;
    /// A thread that waits for a neighbour's store, as in a barrier, first looks this often for it alone, for
    /// under a microsecond. If it comes that soon, no poll delays it, and a barrier need not be noted as open.
    LOOKS = 16;
    /// How long a waiter spins before it sleeps, if its processor is wanted: about one time slice, so
    /// that a peer which was waiting for a processor has had one.
    SHORT_SPIN = 2 * MILLISECOND;
    /// The same if nobody wants it. That outlasts the imbalance of an ordinary time step.
    LONG_SPIN = 250 * MILLISECOND;
    /// A plain put wakes nobody, so a sleeper looks again after the time that it has waited, divided by
    /// this. Its lateness is then a small share of the wait.
    NAP_SHARE = 8;
    /// The longest before a sleeper, or a progress thread in standby, notices what woke nobody. Its
    /// looks then take well under 1% of a processor.
    LONGEST_NAP = 16 * MILLISECOND;
    /// With no progress thread, how long a poll waits for a neighbour that takes none of its replies.
    /// One that is merely waiting for a processor has had many slices by then.
    LINGER = 100 * MILLISECOND;

    // Polling.

    /// A client that has made no call for this long has gone to compute, and the progress thread takes
    /// over. To put that off takes a system call of up to 4 µs, so it cannot be much shorter.
    ABSENCE = 150 * MICROSECOND;
    /// The longest before the progress thread tries again what found no room, or sends what was held.
    /// Each such look takes about 1% of this from the client.
    RETRY = MILLISECOND;
    /// After this many empty polls a channel is *quiet*: no answer is on its way.
    QUIET_POLLS = 1000;
    /// An idle thread polls quiet channels once in this many polls. That hardly delays a message if the
    /// thread spins, and spares most of the system calls of one that polls as it computes.
    QUIET_STRIDE = 4;
    /// A thread that only sends still runs handlers, once in this many requests.
    REQUESTS_PER_POLL = 64;
    /// A reader just behind a neighbour's stream keeps taking the cache lines that are about to be
    /// written. So one that has caught up drops back by this many polls.
    STEPS_BEHIND = 96;

    // Packing.

    /// Operations further apart than this are no burst: to send each takes a small share of the time.
    BURST_GAP = 20 * MICROSECOND;
    /// The operations at the start of a burst that leave at once, if its sender may go on to compute.
    /// To send more singly would take longer than the progress thread does to come for them.
    EAGER = 64;
    /// After a burst whose sender went on to compute, this many more are expected to end in that way.
    /// A loop may have several bursts, of which only one does.
    PROBATION = 4;
    /// No more messages than this are held, so that their handlers run while the next are packed.
    MOST_HELD = 1024;
    /// After this many writes on a context with no wait for them, its small ones ask for no acknowledgement,
    /// which would delay their target as long as its own answer does. The next wait then takes a round trip.
    UNAWAITED = 64;
    /// The most polls that a client may make after each operation, and be taken for one that sends a
    /// stream. With more it is waiting for an answer.
    POLLS_IN_STREAM = 4;
}

/// Sets the constants in a list of `name=value`, with commas between.
pub fn apply(list: &str) -> Result<()> {
    for entry in list.split(',') {
        let (knob, value) = parse(entry.trim()).ok_or_else(|| {
            let names: Vec<_> = ALL.iter().map(|(name, _)| name.to_lowercase()).collect();
            Error::invalid(format!(
                "GASLINE_TUNING: {entry:?} is not NAME=NUMBER, with a number from 1 to {} and one of \
                 the names {}",
                i32::MAX,
                names.join(", ")
            ))
        })?;
        knob.0.store(value, Relaxed);
    }
    Ok(())
}

fn parse(entry: &str) -> Option<(&'static Knob, u64)> {
    let (wanted, value) = entry.split_once('=')?;
    let (_, knob) = ALL.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
    let value = value.parse::<i32>().ok().filter(|value| *value > 0)?;
    Some((knob, value as u64))
}

#[test]
fn a_list_sets_constants_and_a_bad_entry_is_named() {
    // Other tests share the constants, so these keep their values.
    let list = format!("wake={}, Spin_Polls={}", WAKE.get(), SPIN_POLLS.get());
    assert_eq!(apply(&list), Ok(()));
    assert!(parse("eager=7").is_some_and(|(knob, value)| std::ptr::eq(knob, &EAGER) && value == 7));
    for entry in ["wake", "wake=", "wake=0", "wake=-1", "wake=50us", "wake=9999999999", "woke=1"] {
        let error = apply(entry).unwrap_err().to_string();
        assert!(error.contains(&format!("{entry:?}")) && error.contains("spin_polls"), "{error}");
    }
}
