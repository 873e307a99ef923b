//! Ranks that are slow or behind, under the least timeout. This is a program with a single test,
//! because it sets a variable.

mod support;

use gasline_conduit::Body;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use support::{End, job, until};

/// Longer than it takes to give up on a peer that cannot be reached.
const LONG_ENOUGH: Duration = Duration::from_millis(5500);

/// Rank 0 sends a message, and `step` drives both ranks for a long while. Before each step the
/// socket of the rank `flooded` is filled, so that it loses whatever comes next.
fn survives(flooded: Option<usize>, mut step: impl FnMut(&mut End, &mut End)) {
    let mut ends = job(2, true);
    let target = flooded.map(|rank| ends[rank].addresses()[0]);
    let other_traffic = UdpSocket::bind("127.0.0.1:0").unwrap();
    let [sender, receiver] = &mut ends[..] else { unreachable!() };
    assert!(sender.conduit.try_send(1, &[7], Body::EMPTY).unwrap());
    let start = Instant::now();
    while start.elapsed() < LONG_ENOUGH {
        for target in target.iter().cycle().take(200) {
            other_traffic.send_to(&[0], target).unwrap();
        }
        step(sender, receiver);
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(!sender.conduit.is_drained(), "the acknowledgement was not held up");
    until(|| {
        receiver.poll();
        sender.poll();
        sender.conduit.is_drained()
    });
    assert_eq!(receiver.inbox.0, [(0, vec![7])]);
}

fn a_receiver_that_never_catches_up() {
    survives(Some(1), |sender, receiver| _ = (sender.poll(), receiver.poll()));
}

fn a_receiver_that_overflows_between_polls() {
    survives(Some(1), |sender, receiver| {
        sender.poll();
        while receiver.poll() {}
    });
}

fn a_sender_that_loses_the_replies() {
    survives(Some(0), |sender, receiver| {
        while receiver.poll() {}
        while sender.poll() {}
    });
}

fn a_sender_that_seldom_polls_and_a_receiver_that_does_not() {
    survives(None, |sender, _| {
        sender.poll();
        std::thread::sleep(Duration::from_millis(600));
    });
}

#[test]
fn a_rank_that_is_slow_or_behind_is_not_taken_for_dead() {
    // SAFETY: no other thread of this program is using the environment yet.
    unsafe { std::env::set_var("GASLINE_PEER_TIMEOUT", "0.001") };
    std::thread::scope(|scope| {
        scope.spawn(a_receiver_that_never_catches_up);
        scope.spawn(a_receiver_that_overflows_between_polls);
        scope.spawn(a_sender_that_loses_the_replies);
        scope.spawn(a_sender_that_seldom_polls_and_a_receiver_that_does_not);
    });
}
