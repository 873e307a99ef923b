//! Many channels in one process. This is a program with a single test, because it lowers a limit.

mod support;

use gasline_conduit::{Body, Channel};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use support::{End, open_channel, until};

const CHANNELS: usize = 64;
const MESSAGES: usize = 300;

/// Sends numbered messages both ways, which name their channel.
fn exchange(channel: usize, ends: &mut [End]) {
    let message = |nth: usize| [vec![channel as u8], vec![nth as u8; nth * 20]].concat();
    let mut sent = [0; 2];
    until(|| {
        for ((end, sent), peer) in ends.iter_mut().zip(&mut sent).zip([1, 0]) {
            while *sent < MESSAGES
                && end.conduit.try_send(peer, &message(*sent), Body::EMPTY).unwrap()
            {
                *sent += 1;
            }
            while end.poll() {}
        }
        ends.iter().all(|end| end.inbox.0.len() == MESSAGES && end.conduit.is_drained())
    });
    for (end, peer) in ends.iter().zip([1, 0]) {
        assert!(end.inbox.0.iter().cloned().eq((0..MESSAGES).map(|nth| (peer, message(nth)))));
    }
}

#[test]
fn channels_open_beyond_the_soft_limit_and_run_independently() {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 32, hard).unwrap();
    let open = |index| open_channel(Channel { index, count: CHANNELS }, 2, false);
    let mut channels: Vec<_> = (0..CHANNELS).map(open).collect();

    // Channel 0 is left with a full queue and unpolled while the others work.
    let (stalled, others) = channels.split_first_mut().unwrap();
    let mut queued = 0;
    while stalled[0].conduit.try_send(1, &[9; 1000], Body::EMPTY).unwrap() {
        queued += 1;
    }
    std::thread::scope(|scope| {
        for (ends, channel) in others.iter_mut().zip(1..) {
            scope.spawn(move || exchange(channel, ends));
        }
    });
    until(|| {
        stalled.iter_mut().for_each(|end| while end.poll() {});
        stalled[0].conduit.is_drained()
    });
    assert_eq!(stalled[1].inbox.0, vec![(0, vec![9; 1000]); queued]);
}
