//! What is sent arrives, on any channel, and one kind of traffic does not wait for another.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};

use super::*;
use crate::raw::{Completion, Event, Local, MAX_MEDIUM, Mode};

const THREADS: u32 = 2;
const REQUEST: u8 = 1;
const REPLY: u8 = 2;

/// Random operations, each with bytes that its target can check. Returns the handlers they will run.
fn send_randomly(node: Node, thread: u32) -> u64 {
    let runtime = node.runtime;
    let writer = node.rank * THREADS + thread;
    let mut handlers = 0;
    let mut random = fastrand::Rng::with_seed(node.job.seed << 8 | u64::from(writer));
    let mut offset = writer as usize * (SEGMENT / 16);
    for _ in 0..30 {
        let to = random.u32(..node.job.ranks);
        let number = random.u32(..);
        let most = [40, 2000, 30_000][random.usize(..3)];
        let data = pattern(number, random.usize(..most));
        let address = node.address(to, offset);
        let mut back = vec![0; data.len()];
        let message = Message { handler: REQUEST, args: &[number], payload: Some(&data) };
        offset += data.len();
        // SAFETY: each range is used once, and each buffer outlasts its blocking call.
        unsafe {
            match random.u8(..3) {
                0 => runtime.request(to, message, Mode::Wait).unwrap(),
                1 => runtime.request_long(to, message, address, Local::Now, Mode::Wait).unwrap(),
                _ => {
                    runtime.put_blocking(to.into(), address, data.as_ptr(), data.len()).unwrap();
                    runtime
                        .get_blocking(back.as_mut_ptr(), to.into(), address, back.len())
                        .unwrap();
                    assert!(back == data);
                    continue;
                }
            }
        }
        handlers += 2;
    }
    handlers
}

#[test]
fn random_traffic_arrives_once_and_whole() {
    for seed in 0..36 {
        Job::random(seed).run(|node| {
            let runtime = node.runtime;
            let sent = counter();
            let handled = counter();
            let check = |args: &[u32], payload: &[u8]| {
                assert!(payload == pattern(args[0], payload.len()));
                handled.fetch_add(1, SeqCst);
            };
            node.register(REPLY, move |_, args, payload| check(args, payload));
            node.register(REQUEST, move |token, args, payload| {
                check(args, payload);
                let most = if args[0] >> 28 == 0 { MAX_MEDIUM } else { 2000 };
                let data = pattern(args[0], args[0] as usize % most);
                runtime
                    .reply(
                        token,
                        Message { handler: REPLY, args, payload: Some(&data) },
                        Mode::Wait,
                    )
                    .unwrap();
            });
            let other = node.spawn(move || _ = sent.fetch_add(send_randomly(node, 1), SeqCst));
            sent.fetch_add(send_randomly(node, 0), SeqCst);
            node.wait_for(other, 1);
            runtime.quiesce().unwrap();
            let all = runtime
                .allgather_values(runtime.world(), &[[sent, handled].map(|it| it.load(SeqCst))]);
            let total =
                |index: usize| all.iter().flatten().map(|counts| counts[index]).sum::<u64>();
            assert_eq!(total(0), total(1));
        });
    }
}

/// Starts a put of most of the segment to rank 1.
fn start_bulk_put(node: Node) -> Event {
    let mut done = Event::new();
    let source = node.address(node.rank, 0) as *const u8;
    // SAFETY: both segments last, and nothing else uses them.
    unsafe {
        node.runtime.put(
            1.into(),
            node.address(1, 0),
            source,
            SEGMENT / 2,
            Completion::new(&mut done),
        )
    }
    .unwrap();
    done
}

#[test]
fn messages_and_collectives_overtake_bulk_data() {
    for (progress, rdma) in MODES.into_iter().zip([false, true, false]) {
        Job { rdma, ..Job::new(2, progress) }.run(|node| {
            let runtime = node.runtime;
            let replies = node.register_counter(REPLY);
            node.register(REQUEST, move |token, _, _| {
                runtime.reply(token, short(REPLY), Mode::Wait).unwrap()
            });
            if node.rank == 0 {
                let puts = [(); 10].map(|()| start_bulk_put(node));
                runtime.request(1, short(REQUEST), Mode::Wait).unwrap();
                node.wait_for(replies, 1);
                node.barrier();
                assert!(!puts[0].is_done());
            } else {
                node.barrier();
            }
        });
    }
}

#[test]
fn threads_send_on_their_own_channels_and_one_thread_serves_them_all() {
    for progress in MODES {
        Job { channels: 4, ..Job::new(2, progress) }.run(|node| {
            let runtime = node.runtime;
            let replies = node.register_counter(REPLY);
            node.register(REQUEST, move |token, _, _| {
                runtime.reply(token, short(REPLY), Mode::Wait).unwrap()
            });
            let calls = move || {
                (0..50).for_each(|_| runtime.request(1, short(REQUEST), Mode::Wait).unwrap());
                node.wait_for(replies, 200);
            };
            if node.rank == 0 {
                let threads = [(); 3].map(|()| node.spawn(calls));
                calls();
                threads.into_iter().for_each(|ended| node.wait_for(ended, 1));
            }
            node.barrier();
            assert_eq!(node.counted("channels_used"), Some(4));
        });
    }
}

#[test]
fn a_rank_that_polls_rarely_gets_the_messages_of_every_channel() {
    for progress in [Progress::Runtime, Progress::Off] {
        Job { channels: 3, ..Job::new(2, progress) }.run(|node| {
            let runtime = node.runtime;
            let requests = node.register_counter(REQUEST);
            if node.rank == 0 {
                node.compute(20 * MS);
                node.wait_for(
                    node.spawn(|| runtime.request(1, short(REQUEST), Mode::Wait).unwrap()),
                    1,
                );
            } else {
                (0..5000).for_each(|_| _ = runtime.poll().unwrap());
                node.compute(100 * MS);
                runtime.poll().unwrap();
                assert_eq!(requests.load(SeqCst), 1);
            }
        });
    }
}

#[test]
fn a_handler_that_blocks_holds_up_no_other() {
    const LATER: u64 = 20_000;
    for (pshm_size, channels) in [(1, 1), (1, 2), (2, 1)] {
        Job { pshm_size, channels, ..Job::new(2, Progress::Runtime) }.run(|node| {
            let runtime = node.runtime;
            let later = node.register_counter(REQUEST);
            node.register(3, move |_, _, _| node.compute_until(|| later.load(SeqCst) == LATER));
            if node.rank == 0 {
                // Rank 1 must have left the barrier, since it has only one thread until then.
                node.compute(MS);
                runtime.request(1, short(3), Mode::Wait).unwrap();
                (0..LATER).for_each(|_| runtime.request(1, short(REQUEST), Mode::Wait).unwrap());
            } else {
                node.compute(5 * MS);
                let other = node.spawn(move || node.wait_for(later, LATER));
                node.wait_for(later, LATER);
                node.wait_for(other, 1);
            }
        });
    }
}

/// Counts its wakings, each of which must find the channel unlocked.
struct Probe(Node, &'static AtomicU64);

impl Wake for Probe {
    fn wake(self: Arc<Self>) {
        self.1.fetch_add(self.0.counted("messages").is_some().into(), SeqCst);
    }
}

#[test]
fn every_task_that_awaits_an_event_is_woken_with_no_lock_held() {
    for rdma in [false, true] {
        Job { rdma, ..Job::new(2, Progress::Handlers) }.run(|node| {
            if node.rank == 0 {
                let done = start_bulk_put(node);
                let woken = counter();
                for mut clone in [done.clone(), done.clone()] {
                    let waker = Waker::from(Arc::new(Probe(node, woken)));
                    let mut context = std::task::Context::from_waker(&waker);
                    (0..3).for_each(|_| {
                        assert!(std::pin::Pin::new(&mut clone).poll(&mut context).is_pending())
                    });
                }
                node.compute_until(|| done.is_done());
                assert_eq!(woken.load(SeqCst), 2);
            }
        });
    }
}
