//! Models of passing a lane between senders, and the turn between readers. Here a queue has one
//! lane, no time need pass, and a light or heavy fence is an ordinary one.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use loom::thread::spawn;

use super::{Bodies, Senders, model, model_with_preemptions, shared, sole_writer};
use crate::in_place::ReplyWatch;
use crate::lane::{Lane, LaneWriter};
use crate::lease::Contender;
use crate::line::Record;
use crate::mailbox::{Class, Queue};
use crate::reader::Reader;
use crate::sync::AtomicU32;

#[test]
fn a_lane_has_one_writer_at_a_time_and_loses_no_record_as_it_passes() {
    for is_registered in [true, false] {
        let was_taken: &AtomicBool = shared();
        model(move || {
            let lane = shared::<Lane>();
            let senders = shared::<Senders>();
            let bodies = shared::<Bodies>();
            let send = move |ticket, flag: usize, len| {
                let mut writer = lane.writer(ticket, &senders.flags[flag])?;
                // Both write this cell, so loom fails the model unless they take turns.
                bodies.write(0, 8, 0);
                writer.reserve(len, false).unwrap();
                writer.commit(len, len, false);
                Some(len)
            };
            let ticket = senders.step(&mut Contender::default(), lane, (0, is_registered)).unwrap();
            let holder = spawn(move || [8, 9].map(|len| send(ticket, 0, len)));
            let mut contender = Contender::default();
            let won = (0..3).find_map(|_| senders.step(&mut contender, lane, (1, true)));
            let last = won.map(|ticket| send(ticket, 1, 10).unwrap());
            let sent: Vec<_> = holder.join().unwrap().into_iter().chain([last]).flatten().collect();
            let lens = (0..).map_while(|position| Some(lane.peek(position)?.record().len));
            assert_eq!(lens.collect::<Vec<_>>(), sent);
            was_taken.fetch_or(sent == [8, 10], Relaxed);
        });
        assert!(was_taken.load(Relaxed));
    }
}

#[test]
fn one_of_two_threads_takes_an_in_place_reply_and_it_is_not_drained_until_then() {
    model(|| {
        let (lane, watch) = shared::<(Lane, ReplyWatch)>();
        let bodies = shared::<Bodies>();
        let mut writer = sole_writer(lane);
        writer.reserve(8, false).unwrap();
        writer.commit_open(8, watch);
        lane.in_place_reply(0).send(9, |_| ());
        let take = move || {
            let taken = watch.take()?;
            bodies.write(0, 9, 1);
            taken.finish();
            Some(())
        };
        let takers = [spawn(take), spawn(take)];
        if watch.is_drained() {
            assert_eq!(bodies.read(0, 9), [1]);
        }
        assert_eq!(takers.map(|taker| taker.join().unwrap()).iter().flatten().count(), 1);
    });
}

/// A queue whose lane or inbox holds records of 8 and 9 bytes.
fn two_records(by_lane: bool) -> (&'static Queue, LaneWriter<'static>) {
    let queue = shared::<Queue>();
    let mut writer = sole_writer(&queue.lanes[0]);
    queue.lanes_used.store(1, Relaxed);
    for len in [8, 9] {
        if by_lane {
            writer.reserve(len, false).unwrap();
            writer.commit(len, len, false);
        } else {
            queue.inbox.claim(len).unwrap().commit(len);
        }
    }
    (queue, writer)
}

#[test]
fn two_readers_handle_each_record_once_and_a_pinned_one_is_not_overwritten() {
    for (by_lane, can_fence) in [(true, true), (false, true), (false, false)] {
        let overlapped: &AtomicBool = shared();
        model_with_preemptions(2, move || {
            let (queue, mut writer) = two_records(by_lane);
            let bodies = shared::<Bodies>();
            let reader: &Reader = Box::leak(Box::new(Reader::new(can_fence)));
            let ring = if by_lane {
                queue.lanes[0].peek(0).unwrap().record()
            } else {
                queue.inbox.peek(0).unwrap()
            };
            let first = ring.bytes.addr();
            let line = move |bytes: *mut u8| (bytes.addr() - first) as u64 / 64;
            let handlers: &AtomicU32 = shared();
            let receive = move || {
                let mut lens = Vec::new();
                reader.receive(queue, Class::Request, |Record { bytes, len }, _| {
                    overlapped.fetch_or(handlers.fetch_add(1, Relaxed) > 0, Relaxed);
                    bodies.write(line(bytes), len, 0);
                    handlers.fetch_sub(1, Relaxed);
                    lens.push(len);
                    true
                });
                lens
            };
            let other = spawn(receive);
            let mut handled = receive();
            if reader.is_drained(queue) {
                assert_eq!(reader.totals(), (2, 17));
                bodies.read(0, 100);
            }
            // The third of these is in the first line again, unless that is pinned.
            let mut sent = vec![8, 9];
            for len in 10..13 {
                if by_lane {
                    let Some(bytes) = writer.reserve(len, false) else { break };
                    bodies.write(line(bytes), len, 0);
                    writer.commit(len, len, false);
                } else {
                    let Some(claim) = queue.inbox.claim(len) else { break };
                    bodies.write(line(claim.record()), len, 0);
                    claim.commit(len);
                }
                sent.push(len);
            }
            handled.extend(other.join().unwrap());
            handled.extend(receive());
            handled.sort_unstable();
            assert_eq!(handled, sent);
            assert!(reader.is_drained(queue));
        });
        assert!(overlapped.load(Relaxed));
    }
}
