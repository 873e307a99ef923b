//! Loom models of the rings and of going to sleep. Here a ring has four lines.

mod handover;

use std::sync::atomic::Ordering::SeqCst;

use loom::cell::UnsafeCell;
use loom::thread::{spawn, yield_now};

use crate::barrier::{self, Barriers, Member};
use crate::doorbell::{Armed, Reasons};
use crate::in_place::ReplyWatch;
use crate::inbox::Inbox;
use crate::lane::{self, Entry, Lane, LaneWriter};
use crate::lease::{Applicant, Contender, Flag, Registry, Ticket};
use crate::line::lines_for;
use crate::mailbox::{Class, Queue};
use crate::reader::Reader;
use crate::sync::fence;

/// Stands for the bytes of each line, so that loom sees every access to them.
#[derive(Default)]
struct Bodies([UnsafeCell<u64>; lane::LINES as usize]);

// SAFETY: loom checks that the accesses are ordered; that is the point of the models.
unsafe impl Sync for Bodies {}

impl Bodies {
    fn cells(&self, position: u64, len: usize) -> impl Iterator<Item = &UnsafeCell<u64>> {
        (position..position + lines_for(len)).map(|line| &self.0[(line % lane::LINES) as usize])
    }

    fn write(&self, position: u64, len: usize, value: u64) {
        // SAFETY: loom fails the model if this races.
        self.cells(position, len).for_each(|cell| cell.with_mut(|body| unsafe { *body = value }));
    }

    fn read(&self, position: u64, len: usize) -> Vec<u64> {
        // SAFETY: loom fails the model if this races.
        self.cells(position, len).map(|cell| cell.with(|body| unsafe { *body })).collect()
    }
}

fn shared<T: Default>() -> &'static T {
    Box::leak(Box::default())
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => yield_now(),
        }
    }
}

fn model(body: impl Fn() + Send + Sync + 'static) {
    model_with_preemptions(3, body);
}

fn model_with_preemptions(most: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(most);
    builder.check(body);
}

/// What two senders share to pass leases.
#[derive(Default)]
struct Senders {
    registry: Registry,
    flags: [Flag; 2],
}

impl Senders {
    fn step(&self, contender: &mut Contender, lane: &Lane, who: (u32, bool)) -> Option<Ticket> {
        let (flag, is_registered) = who;
        let flags = &|number| &self.flags[number as usize];
        let applicant = Applicant { registry: &self.registry, flags, flag, is_registered };
        contender.step(std::slice::from_ref(lane), 64, applicant).map(|(_, ticket)| ticket)
    }
}

/// One long use of a lane that nobody else wants.
fn sole_writer(lane: &'static Lane) -> LaneWriter<'static> {
    let senders = shared::<Senders>();
    let ticket = senders.step(&mut Contender::default(), lane, (0, true)).unwrap();
    lane.writer(ticket, &senders.flags[0]).unwrap()
}

fn consume(lane: &Lane, position: u64, entry: Entry) -> u64 {
    entry.clear(|_| position == 0);
    lane.consume(position, entry);
    entry.next()
}

#[test]
fn a_lane_wraps_and_never_takes_old_payload_for_a_header() {
    const LENS: [usize; 5] = [100, 8, 9, 10, 11];
    model(|| {
        let lane = shared::<Lane>();
        let bodies = shared::<Bodies>();
        let mut writer = sole_writer(lane);
        let mut position = 0;
        let writer = spawn(move || {
            for len in LENS {
                until(|| writer.reserve(len, false));
                bodies.write(position, len, len as u64);
                if lines_for(len) > 1 {
                    lane.forge(position + 1);
                }
                writer.commit(len, len, false);
                position += lines_for(len);
            }
        });
        let mut position = 0;
        for len in LENS {
            let entry = until(|| lane.peek(position));
            assert_eq!(entry.record().len, len);
            assert!(bodies.read(position, len).iter().all(|value| *value == len as u64));
            position = consume(lane, position, entry);
        }
        writer.join().unwrap();
        assert!(lane.peek(position).is_none());
    });
}

#[test]
fn a_payload_slot_is_not_reused_until_its_record_has_been_read() {
    const LENS: [usize; 4] = [80, 81, 82, 83];
    model(|| {
        let lane = shared::<Lane>();
        let bodies = [(); 3].map(|()| shared::<Bodies>());
        let place = move |bytes: *mut u8, position| match lane.payload_slot_of(bytes) {
            Some(slot) => (bodies[slot], 0),
            None => (bodies[2], position),
        };
        let mut writer = sole_writer(lane);
        let mut position = 0;
        let writer = spawn(move || {
            for len in LENS {
                let bytes = until(|| writer.reserve(len, false));
                let (bodies, at) = place(bytes, position);
                bodies.write(at, len, len as u64);
                writer.commit(len, len, false);
                position += if lane.payload_slot_of(bytes).is_some() { 1 } else { lines_for(len) };
            }
        });
        let mut position = 0;
        for len in LENS {
            let entry = until(|| lane.peek(position));
            let (bodies, at) = place(entry.record().bytes, position);
            assert_eq!(bodies.read(at, entry.record().len), [len as u64; 2]);
            position = consume(lane, position, entry);
        }
        writer.join().unwrap();
    });
}

#[test]
fn a_line_is_not_reused_until_its_reply_has_been_read() {
    for replies in [true, false] {
        model(move || {
            let (lane, watch) = shared::<(Lane, ReplyWatch)>();
            let bodies = shared::<Bodies>();
            let mut writer = sole_writer(lane);
            writer.reserve(8, false).unwrap();
            writer.commit_open(8, watch);
            for _ in 1..3 {
                writer.reserve(8, false).unwrap();
                writer.commit(8, 8, false);
            }
            let responder = spawn(move || {
                let entries = [0, 1].map(|position| lane.peek(position).unwrap());
                assert!(entries[0].is_open());
                let reply = lane.in_place_reply(0);
                if replies {
                    reply.send(9, |_| bodies.write(0, 9, 77));
                } else {
                    drop(reply);
                }
                consume(lane, consume(lane, 0, entries[0]), entries[1]);
            });
            let poller = spawn(move || {
                let taken = watch.take()?;
                assert_eq!((taken.record.len, bodies.read(0, 9)), (9, vec![77]));
                taken.finish();
                Some(())
            });
            // The second of these takes the first line again.
            let sent = (3..5).take_while(|position| {
                let has_room = writer.reserve(8, false).is_some();
                if has_room {
                    bodies.write(*position, 8, 0);
                    writer.commit(8, 8, false);
                }
                has_room
            });
            let sent = sent.count();
            responder.join().unwrap();
            let read = poller.join().unwrap().is_some();
            assert_eq!(read || watch.has_reply(), replies);
            assert!(sent == 0 || read || !replies);
        });
    }
}

#[test]
fn an_inbox_gives_each_record_of_two_writers_once_and_in_order() {
    model(|| {
        let inbox = shared::<Inbox>();
        let bodies = shared::<Bodies>();
        let send = move |len: usize| {
            let Some(claim) = inbox.claim(len) else { return false };
            bodies.write(claim.position(), len, len as u64);
            claim.commit(len);
            true
        };
        // Five lines in all: the last claim succeeds only if the reader has released some.
        let first = spawn(move || [90, 91].into_iter().filter(|len| send(*len)).collect());
        let second = spawn(move || [8].into_iter().filter(|len| send(*len)).collect::<Vec<_>>());
        let mut position = 0;
        let mut seen = Vec::new();
        let mut drain = || {
            while let Some(record) = inbox.peek(position) {
                assert!(bodies.read(position, record.len).iter().all(|v| *v == record.len as u64));
                seen.push(record.len);
                position = inbox.consume(position, record.len);
            }
        };
        yield_now();
        drain();
        let sent: [Vec<usize>; 2] = [first.join().unwrap(), second.join().unwrap()];
        drain();
        let (long, short): (Vec<usize>, _) = seen.iter().partition(|len| **len > 8);
        assert_eq!([long, short], sent);
    });
}

#[test]
fn the_unused_lines_of_a_lent_claim_are_padding_and_only_one_is_lent_at_a_time() {
    model(|| {
        let inbox = shared::<Inbox>();
        let bodies = shared::<Bodies>();
        let lent = inbox.lend(100).unwrap();
        assert!(inbox.lend(8).is_none());
        let borrower = spawn(move || {
            bodies.write(0, 8, 7);
            lent.commit(8);
        });
        let canceller = spawn(move || inbox.lend(100).is_some());
        assert_eq!(until(|| inbox.peek(0)).len, 8);
        assert!(!inbox.is_padding(0) && bodies.read(0, 8) == [7]);
        assert!(lines_for(until(|| inbox.peek(1)).len) == 1 && inbox.is_padding(1));
        borrower.join().unwrap();
        if canceller.join().unwrap() {
            assert!(lines_for(inbox.peek(2).unwrap().len) == 2 && inbox.is_padding(2));
        }
    });
}

#[test]
fn a_reader_learns_of_records_that_wait_behind_a_stalled_writer() {
    model(|| {
        let queue = shared::<Queue>();
        let reader = Reader::new(true);
        let stalled = queue.inbox.claim(8).unwrap();
        assert!(!reader.has_records(queue));
        let writers = [(); 2].map(|()| spawn(|| queue.inbox.claim(8).unwrap().commit(8)));
        let [first, second] = writers;
        first.join().unwrap();
        assert!(reader.has_records(queue));
        second.join().unwrap();
        drop(stalled);
    });
}

/// The sender's fence stands for the time that passes before the sleeper's first timed rescan.
#[test]
fn a_sleeper_sees_the_record_or_is_rung_once() {
    model(|| {
        let inbox = shared::<Inbox>();
        let armed = shared::<Armed>();
        let reason = Reasons::of(Class::Request);
        let senders = [(); 2].map(|()| {
            spawn(move || {
                inbox.claim(8).unwrap().commit(8);
                fence(SeqCst);
                armed.take(reason)
            })
        });
        armed.set(reason);
        let saw_both = inbox.peek(0).is_some() && inbox.peek(1).is_some();
        let rings = senders.map(|sender| sender.join().unwrap()).iter().filter(|r| **r).count();
        assert!(rings == 1 || (saw_both && rings == 0));
    });
}

#[test]
fn a_barrier_publishes_earlier_stores_and_somebody_sees_it_complete() {
    model(|| {
        let entries = shared::<[barrier::Entry; 2]>();
        let bodies = shared::<Bodies>();
        let meet = move |rank: usize| {
            bodies.write(rank as u64, 8, 7);
            entries[rank].write(1, [rank as u64 + 5, 0, 0]);
            let was_last = entries[1 - rank].has(1);
            until(|| entries[1 - rank].has(1).then_some(()));
            assert_eq!(bodies.read(1 - rank as u64, 8), [7]);
            assert_eq!(entries[1 - rank].value()[0], 6 - rank as u64);
            was_last
        };
        let other = spawn(move || meet(1));
        assert!(meet(0) | other.join().unwrap());
    });
}

#[test]
fn members_agree_on_a_place_while_another_group_leaves_it_and_it_is_free_again_later() {
    let alone = |group| Member { group, of: 1, is_first: true };
    model(move || {
        let barriers = shared::<Barriers>();
        let earlier = barriers.claim(alone(0x105), 2).unwrap();
        earlier.round(0)[0].write(1, [0; 3]);
        let claim = move |is_first| barriers.claim(Member { group: 0x207, of: 2, is_first }, 2);
        let leaving = spawn(move || earlier.leave());
        let other = spawn(move || claim(false));
        let places = [claim(true), other.join().unwrap()];
        leaving.join().unwrap();
        assert_eq!(places[0].is_some(), places[1].is_some());
        for place in places.into_iter().flatten() {
            assert!(!place.round(0)[0].has(1));
            place.leave();
        }
        assert!(barriers.claim(alone(0x309), 2).is_some());
    });
}
