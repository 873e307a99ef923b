//! Real threads on several neighbourhoods of one process.

mod handlers;
mod lanes;
mod mappings;
mod no_membarrier;

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gasline_pshm::{Class, Invitation, Neighbourhood, Record, Sender};

/// The lanes that a rank has for each class.
const LANES: usize = 8;

/// Ranks that have met.
fn ranks(count: usize) -> Vec<&'static Neighbourhood> {
    let invitations: Vec<_> = (0..count).map(|_| Invitation::new().unwrap()).collect();
    let addresses: Vec<_> = invitations.iter().map(Invitation::address).collect();
    let meetings = invitations.into_iter().enumerate().map(|(index, invitation)| {
        let addresses = addresses.clone();
        std::thread::spawn(move || {
            &*Box::leak(Box::new(invitation.meet(addresses, index).unwrap()))
        })
    });
    meetings.collect::<Vec<_>>().into_iter().map(|meeting| meeting.join().unwrap()).collect()
}

/// Repeats `attempt` until it succeeds. The limit only turns a hang into a failure.
#[track_caller]
fn until(mut attempt: impl FnMut() -> bool) {
    let started = Instant::now();
    while !attempt() {
        assert!(started.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::yield_now();
    }
}

/// A record is its number, followed by bytes that depend on the number and the length.
fn write(to: *mut u8, len: usize, number: u64) {
    // SAFETY: the caller has room for `len` bytes.
    let bytes = unsafe { std::slice::from_raw_parts_mut(to, len) };
    bytes[..8].copy_from_slice(&number.to_ne_bytes());
    bytes[8..].fill((number as usize + len) as u8);
}

/// The number of a record, which must be whole.
fn read(record: Record) -> u64 {
    // SAFETY: the caller is the record's handler.
    let bytes = unsafe { std::slice::from_raw_parts(record.bytes, record.len) };
    let number = u64::from_ne_bytes(bytes[..8].try_into().unwrap());
    let filler = (number as usize + record.len) as u8;
    assert!(bytes[8..].iter().fold(true, |all, byte| all & (*byte == filler)), "{number} is torn");
    number
}

/// Sends to the first rank.
fn try_send(sender: &mut Sender, class: Class, len: usize, number: u64) -> bool {
    sender.try_send(0, class, len, |to| write(to, len, number))
}

/// Handles all that waits, and returns the numbers.
fn drain(rank: &Neighbourhood, class: Class) -> Vec<u64> {
    let mut numbers = Vec::new();
    let mut take = |record, _| {
        numbers.push(read(record));
        true
    };
    while rank.receive(class, &mut take) {}
    numbers
}

/// Sends `rounds` records from each sender in turn, and returns how many went by the inbox.
fn exchange(receiver: &Neighbourhood, senders: &mut [Sender], class: Class, rounds: u64) -> u64 {
    let before = receiver.received_by_inbox(class);
    for round in 0..rounds {
        senders.iter_mut().for_each(|sender| assert!(try_send(sender, class, 64, round)));
        assert_eq!(drain(receiver, class), vec![round; senders.len()]);
    }
    receiver.received_by_inbox(class) - before
}

/// Keeps the senders busy until each has a lane.
fn win_lanes(receiver: &Neighbourhood, senders: &mut [Sender], class: Class) {
    until(|| exchange(receiver, senders, class, 16) == 0);
}

/// How often each numbered record has been handled.
struct Tally(Vec<AtomicU8>);

impl Tally {
    fn new(records: u64) -> Self {
        Self((0..records).map(|_| AtomicU8::new(0)).collect())
    }

    fn note(&self, number: u64) {
        self.0[number as usize].fetch_add(1, Relaxed);
    }

    fn assert_each_once(&self) {
        let wrong = self.0.iter().enumerate().find(|(_, count)| count.load(Relaxed) != 1);
        assert!(wrong.is_none(), "(record, times handled) is {wrong:?}");
    }
}
