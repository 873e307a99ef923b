//! Handlers run on several threads at once.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc;
use std::thread::{JoinHandle, scope, sleep, spawn};
use std::time::{Duration, Instant};

use gasline_pshm::{Class, MAX_RECORD, Neighbourhood, Sender};

use crate::{Tally, drain, ranks, read, try_send, until, win_lanes, write};

/// A thread that stays in the handler of one record.
struct Stuck(mpsc::Sender<()>, JoinHandle<()>);

impl Stuck {
    fn start(rank: &'static Neighbourhood, class: Class) -> Self {
        let (entered, has_entered) = mpsc::channel();
        let (resume, resumed) = mpsc::channel();
        let thread = spawn(move || {
            until(|| {
                rank.receive(class, |record, _reply| {
                    let number = read(record);
                    entered.send(()).unwrap();
                    resumed.recv().unwrap();
                    assert_eq!(read(record), number);
                    false
                })
            });
        });
        has_entered.recv().unwrap();
        Self(resume, thread)
    }

    fn finish(self) {
        self.0.send(()).unwrap();
        self.1.join().unwrap();
    }
}

/// Sends and handles records of many lengths, enough to go round every ring many times.
fn flow(rank: &Neighbourhood, class: Class, mut try_send: impl FnMut(usize, u64) -> bool) {
    const LENS: [usize; 7] = [8, 56, 200, 3000, 16_000, 40_000, MAX_RECORD];
    let tally = Tally::new(700);
    let before = rank.received(class).0;
    let poll = || drain(rank, class).into_iter().for_each(|number| tally.note(number));
    for (number, len) in (0..700).zip(LENS.into_iter().cycle()) {
        until(|| {
            try_send(len, number) || {
                poll();
                false
            }
        });
    }
    until(|| {
        poll();
        rank.received(class).0 == before + 700
    });
    tally.assert_each_once();
}

#[test]
fn traffic_flows_past_a_stuck_handler_whose_record_stays_whole() {
    for class in [Class::Request, Class::Reply] {
        // In a line that is open for a reply, in the ring, in a payload slot, and in the inbox.
        for len in [16, 300, 3000, MAX_RECORD] {
            let ranks = ranks(2);
            let mut senders = [Sender::new(ranks[1])];
            win_lanes(ranks[0], &mut senders, class);
            assert!(try_send(&mut senders[0], class, 16, 0));
            drain(ranks[0], class);
            assert!(try_send(&mut senders[0], class, len, 999));
            let stuck = Stuck::start(ranks[0], class);
            assert!(!ranks[0].has_records(class) && !ranks[0].is_drained(class));
            assert!(!ranks[0].is_receiving(class));
            flow(ranks[0], class, |len, number| try_send(&mut senders[0], class, len, number));
            assert!(!ranks[0].has_records(class) && !ranks[0].is_drained(class));
            stuck.finish();
            assert!(ranks[0].is_drained(class));
            win_lanes(ranks[0], &mut senders, class);
        }
    }
}

#[test]
fn the_inbox_flows_around_several_stuck_handlers() {
    let rank = ranks(1)[0];
    let class = Class::Request;
    let send = |len, number| rank.try_send_in_order(0, class, len, |to| write(to, len, number));
    let mut stuck = Vec::new();
    for len in [MAX_RECORD, 8, 30_000, 100] {
        assert!(send(len, 999));
        stuck.push(Stuck::start(rank, class));
        flow(rank, class, send);
    }
    for stuck in stuck {
        assert!(!rank.is_drained(class));
        stuck.finish();
        flow(rank, class, send);
    }
    assert!(rank.is_drained(class));
}

/// Sends a record to `rank` itself, and runs `meanwhile` between the claim and the commit.
fn stall_in_send(rank: &Neighbourhood, class: Class, len: usize, meanwhile: impl FnOnce()) {
    let fill = |to| {
        meanwhile();
        write(to, len, 999);
    };
    assert!(rank.try_send_in_order(0, class, len, fill));
}

#[test]
fn the_inbox_flows_around_stalled_senders_whose_records_keep_their_turn() {
    for class in Class::ALL {
        for len in [8, 30_000, MAX_RECORD] {
            let rank = ranks(1)[0];
            let send =
                |len, number| rank.try_send_in_order(0, class, len, |to| write(to, len, number));
            stall_in_send(rank, class, len, || {
                stall_in_send(rank, class, 100, || flow(rank, class, send));
                assert_eq!(drain(rank, class), [999]);
                flow(rank, class, send);
                assert!(rank.is_drained(class) && !rank.has_records(class));
            });
            assert!(rank.has_records(class) && !rank.is_drained(class));
            assert!(send(8, 1000));
            assert_eq!(drain(rank, class), [999, 1000]);
            flow(rank, class, send);
        }
    }
}

#[test]
fn a_mark_waits_for_earlier_requests_alone() {
    let rank = ranks(1)[0];
    let class = Class::Request;
    for has_lane in [false, true] {
        let mut senders = [Sender::new(rank)];
        if has_lane {
            win_lanes(rank, &mut senders, class);
        }
        assert!(try_send(&mut senders[0], class, 64, 1));
        let mark = rank.mark_requests().unwrap();
        assert!(try_send(&mut senders[0], class, 64, 2) && !rank.has_handled_requests(&mark));
        let earlier = Stuck::start(rank, class);
        assert!(!rank.has_handled_requests(&mark));
        let later = Stuck::start(rank, class);
        assert!(!rank.has_handled_requests(&mark));
        earlier.finish();
        assert!(rank.has_handled_requests(&mark));
        later.finish();
        assert!(rank.is_drained(class));
    }
}

#[test]
fn replies_flow_past_the_stuck_handler_of_an_in_place_reply() {
    let ranks = ranks(2);
    let mut requester = Sender::new(ranks[0]);
    let mut responder = Sender::new(ranks[1]);
    let mut has_replied = false;
    until(|| {
        assert!(requester.try_send(1, Class::Request, 8, |to| write(to, 8, 0)));
        ranks[1].receive(Class::Request, |_, reply| {
            has_replied = reply.map(|it| it.send(40, |to| write(to, 40, 999))).is_some();
            true
        });
        has_replied
    });
    let stuck = Stuck::start(ranks[0], Class::Reply);
    assert!(!ranks[0].has_records(Class::Reply) && !ranks[0].is_drained(Class::Reply));
    flow(ranks[0], Class::Reply, |len, number| try_send(&mut responder, Class::Reply, len, number));
    flow(ranks[1], Class::Request, |len, number| {
        requester.try_send(1, Class::Request, len, |to| write(to, len, number))
    });
    stuck.finish();
    assert!(ranks[0].is_drained(Class::Reply));
}

#[test]
pub fn each_of_a_chain_of_handlers_waits_for_the_next() {
    run_chains([ranks(1)[0], ranks(1)[0]]);
}

/// Takes a fresh rank for the inbox, and one for a lane.
pub fn run_chains(ranks: [&'static gasline_pshm::Neighbourhood; 2]) {
    const CHAIN: u64 = 12;
    for (rank, has_lane) in ranks.into_iter().zip([false, true]) {
        let class = Class::Request;
        let mut senders = [Sender::new(rank)];
        if has_lane {
            win_lanes(rank, &mut senders, class);
        }
        (0..CHAIN).for_each(|number| assert!(try_send(&mut senders[0], class, 64, number)));
        let unfinished = AtomicU64::new(CHAIN);
        let take = |record, _| {
            until(|| unfinished.load(SeqCst) == read(record) + 1);
            unfinished.fetch_sub(1, SeqCst);
            true
        };
        let poll = || !rank.receive(class, take) && unfinished.load(SeqCst) == 0;
        scope(|scope| (0..CHAIN).for_each(|_| _ = scope.spawn(|| until(poll))));
        assert!(rank.is_drained(class));
    }
}

#[test]
fn the_runtimes_own_records_have_one_reader_and_keep_their_order() {
    let rank = ranks(1)[0];
    let class = Class::System;
    for number in 0..4 {
        assert!(rank.try_send_in_order(0, class, 8, |to| write(to, 8, number)));
    }
    let stuck = Stuck::start(rank, class);
    let started = Instant::now();
    while started.elapsed() < Duration::from_millis(10) {
        assert!(rank.is_receiving(class) && drain(rank, class).is_empty());
    }
    stuck.finish();
    assert_eq!(drain(rank, class), [1, 2, 3]);
}

/// Senders come and go, so lanes and watches pass, and some handlers are slow, so the turn does.
#[test]
pub fn every_request_of_32_threads_and_its_reply_is_handled_once() {
    const SENDERS: u64 = 32;
    const EACH: u64 = 8000;
    let ranks = ranks(3);
    let [requests, replies] = [(); 2].map(|()| Tally::new(SENDERS * EACH));
    let is_over = AtomicBool::new(false);
    let bytes = AtomicU64::new(0);
    let requester = |number: u64| 1 + (number / EACH % 2) as usize;
    let handle = |tally: &Tally, record| {
        let number = read(record);
        if number.is_multiple_of(1009) {
            sleep(Duration::from_micros(200));
            assert_eq!(read(record), number);
        }
        tally.note(number);
        number
    };
    let take_replies = |rank: &Neighbourhood| {
        rank.receive(Class::Reply, |record, _| handle(&replies, record) % 5 != 0)
    };
    let serve = || {
        let mut sender = Sender::new(ranks[0]);
        until(|| {
            let mut take = |record, reply: Option<gasline_pshm::InPlaceReply>| {
                let number = handle(&requests, record);
                let (to, fill) = (requester(number), |to| write(to, 32, number));
                match reply.filter(|_| !number.is_multiple_of(7)) {
                    Some(reply) => reply.send(32, fill),
                    None => until(|| sender.try_send(to, Class::Reply, 32, fill)),
                }
                true
            };
            while ranks[0].receive(Class::Request, &mut take) {}
            is_over.load(SeqCst)
        });
    };
    let ask = |index: u64| {
        let rank = ranks[requester(index * EACH)];
        let mut sender = Sender::new(rank);
        for number in index * EACH..(index + 1) * EACH {
            let len = match number % 997 {
                0 => 40_000,
                rest @ 1..20 => rest as usize * 300,
                rest => 8 + rest as usize % 60,
            };
            until(|| try_send(&mut sender, Class::Request, len, number));
            bytes.fetch_add(len as u64, Relaxed);
            if number.is_multiple_of(500) {
                sleep(Duration::from_millis((number / 500 + index) % 7));
            }
        }
    };
    scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(serve));
        for rank in [ranks[1], ranks[1], ranks[2], ranks[2]] {
            scope.spawn(|| until(|| !take_replies(rank) && is_over.load(SeqCst)));
        }
        let askers: Vec<_> = (0..SENDERS).map(|index| scope.spawn(move || ask(index))).collect();
        askers.into_iter().for_each(|asker| asker.join().unwrap());
        until(|| ranks[0].is_drained(Class::Request));
        requests.assert_each_once();
        ranks[1..].iter().for_each(|rank| until(|| rank.is_drained(Class::Reply)));
        replies.assert_each_once();
        is_over.store(true, SeqCst);
    });
    assert_eq!(ranks[0].received(Class::Request), (SENDERS * EACH, bytes.load(Relaxed)));
    assert_eq!(ranks[1].received(Class::Reply), (SENDERS * EACH / 2, SENDERS * EACH * 16));
}
