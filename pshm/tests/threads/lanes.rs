//! Lanes and watches pass from quiet senders to busy ones.

use std::time::{Duration, Instant};

use gasline_pshm::{Class, Neighbourhood, Sender};

use crate::{LANES, drain, exchange, ranks, read, try_send, until, win_lanes, write};

/// A receiver, and a sender on each of `count` other ranks.
fn job(count: usize) -> (Vec<&'static Neighbourhood>, Vec<Sender>) {
    let ranks = ranks(count + 1);
    let senders = ranks[1..].iter().map(|rank| Sender::new(rank)).collect();
    (ranks, senders)
}

/// Sends a small request and replies to it if that can be done in place. Returns whether it could.
fn ask(receiver: &Neighbourhood, sender: &mut Sender, number: u64) -> bool {
    assert!(try_send(sender, Class::Request, 16, number));
    let mut has_replied = false;
    assert!(receiver.receive(Class::Request, |record, reply| {
        assert_eq!(read(record), number);
        has_replied = reply.map(|it| it.send(24, |to| write(to, 24, number))).is_some();
        true
    }));
    has_replied
}

#[test]
pub fn each_phase_of_eight_among_32_senders_gets_the_lanes() {
    let (ranks, mut senders) = job(32);
    for class in Class::ALL {
        for phase in [0, 1, 2, 3, 0, 2] {
            let busy = &mut senders[phase * LANES..][..LANES];
            win_lanes(ranks[0], busy, class);
            assert_eq!(exchange(ranks[0], busy, class, 2000), 0);
        }
        assert_eq!(ranks[0].lanes_granted(class), 6 * LANES as u64);
    }
}

#[test]
fn senders_that_are_equally_busy_leave_the_lanes_where_they_are() {
    let (ranks, mut senders) = job(32);
    win_lanes(ranks[0], &mut senders[..LANES], Class::Request);
    let started = Instant::now();
    while started.elapsed() < Duration::from_millis(100) {
        assert_eq!(exchange(ranks[0], &mut senders, Class::Request, 500), 24 * 500);
    }
    assert_eq!(ranks[0].lanes_granted(Class::Request), LANES as u64);
}

#[test]
fn a_lane_passes_from_a_trickle_to_a_stream() {
    let (ranks, mut senders) = job(LANES + 1);
    let (trickles, stream) = senders.split_at_mut(LANES);
    win_lanes(ranks[0], trickles, Class::Request);
    until(|| {
        exchange(ranks[0], trickles, Class::Request, 1);
        exchange(ranks[0], stream, Class::Request, 32) == 0
    });
    assert_eq!(exchange(ranks[0], trickles, Class::Request, 10), 10);
}

#[test]
fn the_lanes_of_senders_that_are_gone_pass_on() {
    let ranks = ranks(2);
    for _ in 0..3 {
        let mut senders: Vec<_> = (0..LANES).map(|_| Sender::new(ranks[1])).collect();
        win_lanes(ranks[0], &mut senders, Class::Request);
    }
    // More than a rank can have at once.
    (0..5000).for_each(|_| drop(Sender::new(ranks[1])));
    win_lanes(ranks[0], &mut [Sender::new(ranks[1])], Class::Request);
}

#[test]
fn a_held_slot_keeps_its_lane_and_no_other() {
    let (ranks, mut senders) = job(2 * LANES);
    let (first, second) = senders.split_at_mut(LANES);
    win_lanes(ranks[0], first, Class::Request);
    let slot = first[0].reserve(0, Class::Request, 5000).unwrap();
    write(slot.record(), 5000, 77);
    until(|| exchange(ranks[0], second, Class::Request, 16) == 16);
    let started = Instant::now();
    while started.elapsed() < Duration::from_millis(20) {
        assert_eq!(exchange(ranks[0], second, Class::Request, 2000), 2000);
    }
    slot.commit(5000);
    assert_eq!(drain(ranks[0], Class::Request), [77]);
    win_lanes(ranks[0], second, Class::Request);
}

#[test]
fn a_slot_in_the_inbox_holds_up_nobody_and_sends_only_what_is_committed() {
    const LEN: usize = 60_000;
    let (ranks, mut senders) = job(2);
    let [holder, other] = &mut senders[..] else { unreachable!() };
    let class = Class::Request;
    let mut records = 0;
    for is_held_long in [false, true] {
        for committed in [Some(LEN), Some(30_000), Some(8), None] {
            let slot = holder.reserve(0, class, LEN).unwrap();
            assert!(other.reserve(0, class, LEN).is_none());
            // These go round the inbox several times.
            for number in 0..if is_held_long { 40 } else { 0 } {
                until(|| drain(ranks[0], class).is_empty() && try_send(other, class, LEN, number));
                until(|| drain(ranks[0], class) == [number]);
                records += 1;
            }
            match committed {
                Some(len) => {
                    write(slot.record(), len, 77);
                    slot.commit(len);
                    records += 1;
                }
                None => drop(slot),
            }
            assert_eq!(drain(ranks[0], class), Vec::from_iter(committed.map(|_| 77)));
            assert!(ranks[0].is_drained(class) && !ranks[0].has_records(class));
            assert_eq!(ranks[0].received(class).0, records);
        }
    }
}

#[test]
fn an_in_place_reply_that_nobody_came_for_outlives_the_passing_of_its_lane() {
    let (ranks, mut senders) = job(2 * LANES);
    let (first, second) = senders.split_at_mut(LANES);
    win_lanes(ranks[0], first, Class::Request);
    first.iter_mut().for_each(|sender| until(|| ask(ranks[0], sender, 5)));
    win_lanes(ranks[0], second, Class::Request);
    // In its first lap, each finds the old reply in its way once.
    assert!(exchange(ranks[0], second, Class::Request, 5000) <= LANES as u64);
    for rank in &ranks[1..=LANES] {
        assert!(!rank.is_drained(Class::Reply));
        assert_eq!(drain(rank, Class::Reply), [5]);
        assert_eq!(rank.received(Class::Reply), (1, 24));
        assert!(rank.is_drained(Class::Reply));
    }
}

#[test]
fn watches_pass_to_the_threads_that_make_round_trips_now() {
    let ranks = ranks(2);
    let mut senders: Vec<_> = (0..12).map(|_| Sender::new(ranks[1])).collect();
    for sender in &mut senders {
        let mut call = |number| {
            let has_replied = ask(ranks[0], sender, number);
            assert_eq!(
                drain(ranks[1], Class::Reply),
                Vec::from_iter(has_replied.then_some(number))
            );
            has_replied
        };
        until(|| call(0));
        assert!((0..2000).all(call));
    }
}

#[test]
fn a_reply_goes_by_the_inbox_when_its_lane_is_full_and_a_request_waits() {
    let (ranks, mut senders) = job(1);
    for (class, spills) in [(Class::Request, false), (Class::Reply, true)] {
        win_lanes(ranks[0], &mut senders, class);
        let before = ranks[0].received_by_inbox(class);
        let mut sent = 0;
        while senders[0].has_room(0, class, 64) {
            assert!(try_send(&mut senders[0], class, 64, sent));
            sent += 1;
        }
        assert!(!try_send(&mut senders[0], class, 64, sent));
        assert_eq!(ranks[0].has_room_in_order(0, class, 64), !spills);
        assert_eq!(drain(ranks[0], class).len() as u64, sent);
        assert_eq!(ranks[0].received_by_inbox(class) > before, spills);
    }
}

#[test]
fn a_reader_learns_that_it_has_caught_up_only_with_a_stream_of_short_requests() {
    let (ranks, mut senders) = job(1);
    for class in [Class::Request, Class::Reply] {
        win_lanes(ranks[0], &mut senders, class);
        ranks[0].take_caught_up(class);
        for (is_streaming, len) in
            [(true, 16), (false, 16), (true, 1500), (false, 1500), (true, 8000)]
        {
            senders[0].set_streaming(is_streaming);
            (0..5).for_each(|number| until(|| try_send(&mut senders[0], class, len, number)));
            assert_eq!(drain(ranks[0], class), [0, 1, 2, 3, 4]);
            let is_marked = is_streaming && class == Class::Request && len < 8000;
            assert_eq!([(); 2].map(|()| ranks[0].take_caught_up(class)), [is_marked, false]);
        }
    }
}

#[test]
fn only_a_record_too_long_for_a_lane_has_the_whole_inbox_mapped() {
    let mut sender = Sender::new(ranks(2)[1]);
    let mut is_mapped_ahead = |len| {
        let mut ahead = 0;
        assert!(sender.try_send(0, Class::Request, len, |to| ahead = to.addr() + (400 << 10)));
        let page = ahead - ahead % gasline_pshm::page_size();
        let mut is_resident = 0;
        // SAFETY: it writes one byte, for one page.
        assert_eq!(unsafe { libc::mincore(page as _, 1, &raw mut is_resident) }, 0);
        is_resident & 1 == 1
    };
    // Where shared memory takes huge pages, the first touch maps them all.
    let huge_pages = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
    assert!(!is_mapped_ahead(100) || huge_pages.is_ok_and(|it| !it.contains("[never]")));
    assert!(is_mapped_ahead(30_000));
}
