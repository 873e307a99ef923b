//! A burst is packed if its sender waits afterwards, and leaves at once if it goes on to compute.

use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::raw::{Completion, Event, Local, Mode, Piece};

const REQUEST: u8 = 1;

fn send_burst(node: Node, count: u64) {
    (0..count).for_each(|_| node.runtime.request(1, short(REQUEST), Mode::Wait).unwrap());
}

/// The messages of the conduit that `send` leads to before it returns.
fn messages(node: Node, send: impl FnOnce()) -> u64 {
    let before = node.counted("messages").unwrap();
    send();
    node.counted("messages").unwrap() - before
}

#[test]
fn the_sender_of_a_burst_is_judged_by_what_it_did_after_the_last() {
    for count in [2, 4, 7] {
        Job::new(2, Progress::Runtime).run(move |node| {
            node.register_counter(REQUEST);
            if node.rank == 1 {
                return;
            }
            let burst_then = |computes: bool| {
                let sent = messages(node, || send_burst(node, count));
                if !computes {
                    node.runtime.poll().unwrap();
                }
                node.compute(5 * MS);
                sent
            };
            node.compute(5 * MS);
            assert_eq!([true; 3].map(burst_then), [count; 3]);
            assert_eq!([false; 6].map(burst_then), [count, count, count, count, 1, 1]);
            assert_eq!([true; 3].map(burst_then), [1, count, count]);
        });
    }
}

#[test]
fn the_progress_thread_coming_just_after_a_burst_is_not_its_sender_polling() {
    Job::new(2, Progress::Runtime).run(|node| {
        node.register_counter(REQUEST);
        // A lone request brings the thread 150 µs later, so some of these bursts end just before that.
        for delay in (60_000..200_000).step_by(10_000).filter(|_| node.rank == 0) {
            for _ in 0..6 {
                send_burst(node, 4);
                node.runtime.poll().unwrap();
            }
            let [_, second] = [(); 2].map(|()| {
                node.compute(20 * MS);
                send_burst(node, 1);
                node.compute(delay);
                messages(node, || send_burst(node, 4))
            });
            assert_eq!(second, 4, "after {delay} ns");
        }
    });
}

#[test]
fn a_long_burst_is_packed_whatever_follows_it() {
    Job::new(2, Progress::Runtime).run(|node| {
        let received = node.register_counter(REQUEST);
        if node.rank == 1 {
            return node.wait_for(received, 3000);
        }
        let burst = |()| {
            messages(node, || {
                send_burst(node, 1000);
                node.compute(5 * MS);
            })
        };
        let [_, rest @ ..] = [(); 3].map(burst);
        assert!(rest.iter().all(|sent| *sent < 10), "{rest:?}");
        assert_eq!(received.load(SeqCst), 0);
    });
}

#[test]
fn puts_that_free_their_source_at_once_share_messages_where_rdma_is_emulated() {
    Job { rdma: true, is_rdma_emulated: true, ..Job::new(2, Progress::Runtime) }.run(|node| {
        let data = pattern(node.rank, 1500);
        let peer = 1 - node.rank;
        let mut done = Event::new();
        for nth in 0..20 {
            let completion = Completion { local: Local::Now, ..Completion::new(&mut done) };
            let address = node.address(peer, nth * data.len());
            // SAFETY: the source is free on return, and only this rank uses the remote range.
            unsafe {
                node.runtime.put(peer.into(), address, data.as_ptr(), data.len(), completion)
            }
            .unwrap();
        }
        node.runtime.wait(&done).unwrap();
        assert_eq!(node.counted("rdma_ops"), Some(0));
    });
}

#[test]
fn scattered_pieces_travel_as_a_few_lists() {
    for (seed, rdma, narrow_rank) in [(0, false, None), (1, true, None), (2, false, Some(1))] {
        Job { seed, rdma, narrow_rank, ..Job::new(2, Progress::Runtime) }.run(move |node| {
            let runtime = node.runtime;
            let mut random = fastrand::Rng::with_seed(seed);
            let peer = 1 - node.rank;
            let mut slots = Vec::from_iter(0..3000);
            random.shuffle(&mut slots);
            let piece =
                |slot: &usize| Piece { address: node.address(peer, 16 * slot), len: slot % 17 };
            let remote = slots.iter().map(piece);
            let data = pattern(node.rank, remote.clone().map(|piece| piece.len).sum());
            let mut back = vec![0u8; 2 * data.len()];
            let mut done = Event::new();
            let whole = std::iter::once(Piece { address: data.as_ptr() as usize, len: data.len() });
            let start = back.as_mut_ptr() as usize;
            let every_other = (0..data.len()).map(|at| Piece { address: start + 2 * at, len: 1 });
            // SAFETY: the buffers outlast the waits, and only this rank uses the remote pieces.
            unsafe {
                runtime
                    .put_vector(
                        peer.into(),
                        remote.clone(),
                        whole,
                        None,
                        Completion::new(&mut done),
                    )
                    .unwrap();
                runtime.wait(&done).unwrap();
                runtime
                    .get_vector(every_other, peer.into(), remote, Completion::new(&mut done))
                    .unwrap();
            }
            runtime.wait(&done).unwrap();
            assert!(back.chunks(2).zip(&data).all(|(pair, byte)| pair == [*byte, 0]));
            assert!(narrow_rank.is_some() || node.counted("emulated_ops").unwrap() < 40);
        });
    }
}

#[test]
fn a_gather_sends_four_bytes_for_each_piece() {
    for (seed, len) in [1, 3, 8, 24, 256].into_iter().enumerate() {
        let rdma = seed % 2 == 1;
        let small_buffers = seed == 2;
        let narrow_rank = (seed >= 3).then_some(1);
        Job { rdma, small_buffers, narrow_rank, ..Job::new(2, Progress::Runtime) }.run(
            move |node| {
                const PIECES: usize = 5000;
                let runtime = node.runtime;
                let table = pattern(7, 1 << 16);
                let start = node.address(1, SEGMENT - table.len());
                if node.rank == 1 {
                    // SAFETY: the range is in this rank's segment, and is read only after the barrier.
                    unsafe { (start as *mut u8).copy_from(table.as_ptr(), table.len()) };
                    return node.barrier();
                }
                node.barrier();
                let last = table.len() - len;
                let mut random = fastrand::Rng::with_seed(seed as u64);
                let offsets =
                    Vec::from_iter((1..PIECES).map(|_| random.usize(..last)).chain([last]));
                let remote = offsets.iter().map(|offset| Piece { address: start + offset, len });
                let mut got = vec![0u8; PIECES * len];
                let mut done = Event::new();
                // With two local pieces it goes as a list.
                let address = got.as_mut_ptr() as usize;
                let each = got.len() / (1 + seed / 4);
                let whole = (0..got.len())
                    .step_by(each)
                    .map(|at| Piece { address: address + at, len: each });
                let before = node.counted("bytes").unwrap();
                // SAFETY: the buffer outlasts the wait.
                unsafe { runtime.get_vector(whole, 1.into(), remote, Completion::new(&mut done)) }
                    .unwrap();
                runtime.wait(&done).unwrap();
                assert!(
                    got.chunks(len).zip(&offsets).all(|(piece, at)| *piece == table[*at..][..len])
                );
                let sent = (node.counted("bytes").unwrap() - before) as usize;
                assert!(len > 24 || sent < 5 * PIECES, "{sent} bytes for pieces of {len}");
            },
        );
    }
}

#[test]
fn in_a_burst_of_large_puts_the_short_ends_share_a_message() {
    const LEN: usize = 16 << 10;
    Job::new(2, Progress::Runtime).run(|node| {
        let runtime = node.runtime;
        let peer = 1 - node.rank;
        let data = pattern(3, 32 * LEN);
        let window = |round: usize| {
            messages(node, || {
                let mut done = Event::new();
                for at in (0..3).map(|nth| (round % 2 * 16 + nth) * LEN) {
                    let to = node.address(peer, at);
                    let from = data[at..].as_ptr();
                    // SAFETY: the data outlasts the wait, and only this rank writes the range.
                    unsafe { runtime.put(peer.into(), to, from, LEN, Completion::new(&mut done)) }
                        .unwrap();
                }
                runtime.wait(&done).unwrap();
            })
        };
        if node.rank == 0 {
            // Each put is two messages and a little more.
            assert_eq!([0, 1, 2, 3].map(window)[3], 3 + 2 + 2 + 1);
        }
        node.barrier();
        for at in [0, 16 * LEN].into_iter().filter(|_| node.rank == 1) {
            // SAFETY: the range is in this rank's segment, and every put to it is complete.
            let got =
                unsafe { std::slice::from_raw_parts(node.address(1, at) as *const u8, 3 * LEN) };
            assert!(*got == data[at..][..3 * LEN]);
        }
    });
}

#[test]
fn a_burst_of_broadcasts_is_packed_only_if_a_thread_can_send_its_end() {
    for (progress, is_packed) in [(Progress::Runtime, true), (Progress::Off, false)] {
        Job::new(2, progress).run(move |node| {
            let runtime = node.runtime;
            let burst = || {
                for number in 0..20u64 {
                    let mut word = if node.rank == 0 { number } else { u64::MAX };
                    let buffer = (&raw mut word).cast::<u8>();
                    let mut done = Event::new();
                    // SAFETY: the word outlasts the wait.
                    unsafe {
                        runtime.broadcast(runtime.world(), 0, (buffer, buffer), 8, &mut done)
                    }
                    .unwrap();
                    runtime.wait(&done).unwrap();
                    assert_eq!(word, number);
                }
            };
            for _ in 0..3 {
                burst();
                node.barrier();
            }
            let start = node.now();
            let sent = messages(node, burst);
            if node.rank == 0 {
                assert_eq!(sent < 5, is_packed, "{sent} messages");
                node.compute(50 * MS);
            } else if is_packed {
                assert!(node.now() < start + 10 * MS, "the end waited for the root's next call");
            }
        });
    }
}

#[test]
fn transfers_of_which_two_fit_a_message_share_them_in_a_burst() {
    const LEN: usize = 9000;
    for rdma in [false, true] {
        let job = Job { rdma, is_rdma_emulated: rdma, ..Job::new(2, Progress::Runtime) };
        Job { max_message: 64 << 10, ..job }.run(|node| {
            let runtime = node.runtime;
            let data = pattern(3, 21 * LEN);
            let window = |is_put: bool| {
                let mut buffer = if is_put { data.clone() } else { vec![0; data.len()] };
                let count = || {
                    ["messages", "received_messages", "rdma_ops"]
                        .map(|it| node.counted(it).unwrap())
                };
                let before: u64 = count().iter().sum();
                let mut done = Event::new();
                for (nth, piece) in buffer.chunks_mut(LEN).enumerate() {
                    let local = piece.as_mut_ptr();
                    let remote = node.address(1, nth * LEN);
                    let completion = Completion::new(&mut done);
                    // SAFETY: the buffer outlasts the wait, and only this rank uses the range.
                    let started = unsafe {
                        match is_put {
                            true => runtime.put(1.into(), remote, local, LEN, completion),
                            false => runtime.get(local, 1.into(), remote, LEN, completion),
                        }
                    };
                    started.unwrap();
                }
                runtime.wait(&done).unwrap();
                assert!(buffer == data);
                count().iter().sum::<u64>() - before
            };
            if node.rank == 0 {
                let [.., puts, gets] = [true, true, true, true, false].map(window);
                assert!(puts < 15 && gets < 15, "{puts} and {gets} messages");
            }
            node.barrier();
        });
    }
}
