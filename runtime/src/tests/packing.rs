//! A burst is packed if its sender waits afterwards, and leaves at once if it goes on to compute.

use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::raw::{Completion, Event, Mode, Piece};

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
fn scattered_pieces_travel_as_a_few_lists() {
    for (seed, rdma) in [(0, false), (1, true)] {
        Job { seed, rdma, ..Job::new(2, Progress::Runtime) }.run(move |node| {
            let (runtime, mut random) = (node.runtime, fastrand::Rng::with_seed(seed));
            let (peer, mut slots) = (1 - node.rank, Vec::from_iter(0..3000));
            random.shuffle(&mut slots);
            let piece =
                |slot: &usize| Piece { address: node.address(peer, 16 * slot), len: slot % 17 };
            let remote = slots.iter().map(piece);
            let data = pattern(node.rank, remote.clone().map(|piece| piece.len).sum());
            let (mut back, mut done) = (vec![0u8; 2 * data.len()], Event::new());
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
            assert!(node.counted("emulated_ops").unwrap() < 40);
        });
    }
}
