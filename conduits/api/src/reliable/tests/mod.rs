//! The protocol on a simulated network. Times here are simulated, so limits on them are exact.

mod simulator;

use proptest::collection::vec;
use proptest::prelude::*;
use simulator::{FAIR, Job, SECRET, Weather};

use super::peer::Peer;
use super::wire::{Codec, Header, Kind};
use super::*;

const FULL: usize = FAIR.interface - HEADER;

/// Two ranks that have shaken hands and measured their round trip.
fn acquainted(weather: Weather) -> Job {
    let mut job = Job::new(2, weather, 1);
    for turn in 0..60 {
        job.plan(turn % 2, 1 - turn % 2, [8]);
        job.run(SECOND, Job::is_delivered);
    }
    job.finish();
    job.ranks.iter_mut().for_each(|rank| rank.counters = Counters::default());
    job
}

#[test]
fn every_message_arrives_once_and_in_order_in_any_weather() {
    let seeds =
        std::env::var("GASLINE_SOAK_SECONDS").map_or(60, |time| 30 * time.parse::<u64>().unwrap());
    for seed in 0..seeds {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut pick = |choices: &[usize]| choices[rng.usize(..choices.len())];
        let weather = Weather {
            loss: pick(&[0, 1, 5, 20, 40]) as u32,
            duplication: pick(&[0, 10]) as u32,
            refusal: pick(&[0, 20]) as u32,
            delay: pick(&[5, 200, 30_000]) as Time * MICROSECOND,
            jitter: pick(&[0, 20, 3000]) as Time * MICROSECOND,
            interface: pick(&[1232, 1472, 8972, 65_507]),
            path: pick(&[usize::MAX, usize::MAX, 1252, 600]),
            first_route: pick(&[0, 2]),
            window: pick(&[4 << 10, 1 << 20]),
            pool: pick(&[8 << 10, 4 << 20]),
            ..FAIR
        };
        let mut job = Job::new(3, weather, seed);
        let full = weather.interface - HEADER;
        for (from, to) in [(0, 1), (1, 0), (2, 0), (2, 2)] {
            // Enough to take the numbers past their wrap.
            let lengths = (0..150).map(|_| match rng.usize(..full / 500 + 2) {
                0 | 1 => full,
                2 => rng.usize(..=full),
                _ => rng.usize(..100),
            });
            job.plan(from, to, lengths);
        }
        job.finish();
        job.run(10 * SECOND, |_| false);
        for rank in &mut job.ranks {
            assert_eq!(rank.incoming.lent(), 0, "seed {seed}");
            assert_eq!(rank.settle(job.now), NEVER, "seed {seed}");
        }
    }
}

#[test]
fn a_round_trip_is_two_datagrams() {
    let mut job = acquainted(FAIR);
    for turn in 0..200 {
        job.plan(turn % 2, 1 - turn % 2, [32]);
        job.run(SECOND, Job::is_delivered);
    }
    assert_eq!(job.total(|counters| counters.datagrams), 200);
}

#[test]
fn a_clean_network_is_filled_without_a_retransmission() {
    let mut job = acquainted(Weather { byte_time: 1, ..FAIR });
    job.plan(0, 1, [FULL; 5000]);
    assert!(job.finish() < 5000 * 1472 * 105 / 100);
    assert_eq!(job.total(|counters| counters.retransmits + counters.drops + counters.splits), 0);
    assert!(job.total(|counters| counters.acks) < 100);
}

/// 22 ms for a round trip, at 50 MB/s, behind a queue that holds a tenth of that.
const LONG_LINK: Weather = Weather {
    delay: 11 * MILLISECOND,
    byte_time: 20,
    longest_queue: 2 * MILLISECOND,
    window: 2 << 20,
    pool: 16 << 20,
    ..FAIR
};

/// The percentage of the link's rate at which `count` full messages arrive.
fn share_of_long_link(job: &mut Job, count: usize) -> Time {
    job.plan(0, 1, vec![FULL; count]);
    100 * (count * FAIR.interface) as Time * LONG_LINK.byte_time / job.finish()
}

#[test]
fn a_long_link_with_a_short_queue_is_filled() {
    // The second is the socket buffer that Linux allows by default.
    for (window, loss, least) in
        [(2 << 20, 0, 90), (208 << 10, 0, 90), (2 << 20, 1, 90), (2 << 20, 4, 60)]
    {
        let mut job = acquainted(Weather { window, loss, ..LONG_LINK });
        let share = share_of_long_link(&mut job, 60_000);
        let resent = job.total(|counters| counters.retransmits);
        assert!(share >= least && resent < 4500, "{share}% with {resent} resent, at {loss}% loss");
    }
}

#[test]
fn a_long_link_that_becomes_narrower_is_soon_not_overrun() {
    let mut job = acquainted(LONG_LINK);
    share_of_long_link(&mut job, 30_000);
    let before = job.total(|counters| counters.retransmits);
    job.weather.byte_time *= 10;
    let share = 10 * share_of_long_link(&mut job, 10_000);
    let resent = job.total(|counters| counters.retransmits) - before;
    assert!(share >= 70 && resent < 8000, "{share}% with {resent} resent");
}

#[test]
fn losses_among_small_messages_do_not_slow_a_later_transfer_on_a_long_link() {
    let mut job = acquainted(Weather { loss: 20, ..LONG_LINK });
    for _ in 0..100 {
        job.plan(0, 1, [FULL; 4]);
        job.finish();
    }
    job.weather.loss = 0;
    let share = share_of_long_link(&mut job, 20_000);
    assert!(share >= 70, "{share}%");
}

#[test]
fn only_what_was_lost_is_sent_again() {
    let mut job = acquainted(Weather { loss: 5, ..FAIR });
    job.plan(0, 1, [FULL; 4000]);
    job.finish();
    assert!((150..270).contains(&job.total(|counters| counters.retransmits)));
    assert_eq!(job.total(|counters| counters.drops), 0);
}

#[test]
fn a_lost_last_message_costs_a_measured_timeout() {
    let mut job = acquainted(FAIR);
    job.weather.loss = 100;
    job.plan(0, 1, [8]);
    job.run(MICROSECOND, |_| false);
    job.weather.loss = 0;
    assert!(job.finish() < 500 * MICROSECOND);
}

#[test]
fn after_a_loss_a_lone_message_is_asked_after_early_for_a_while() {
    let mut job = acquainted(Weather { delay: 4 * MICROSECOND, ..FAIR });
    let mut lose_one = || {
        job.weather.loss = 100;
        job.plan(0, 1, [8]);
        job.run(MICROSECOND, |_| false);
        job.weather.loss = 0;
        let start = job.now;
        job.run(SECOND, Job::is_delivered);
        let took = job.now - start;
        job.finish();
        took
    };
    let first = lose_one();
    let second = lose_one();
    assert!(first > 200 * MICROSECOND && second < first / 2, "{first} ns, then {second}");

    let before = job.total(|counters| counters.pings);
    for _ in 0..100 {
        job.plan(0, 1, [8]);
        job.finish();
    }
    assert!(job.total(|counters| counters.pings) - before <= 16);
}

#[test]
fn eight_senders_share_a_bottleneck() {
    let weather = Weather { byte_time: 1, longest_queue: 300 * MICROSECOND, ..FAIR };
    let mut job = Job::new(9, weather, 1);
    (1..9).for_each(|from| job.plan(from, 0, [FULL; 2000]));
    let time = job.finish();
    let retransmits = job.total(|counters| counters.retransmits);
    assert!(time < 16_000 * 1472 * 13 / 10, "{time} ns");
    assert!((1..1600).contains(&retransmits), "{retransmits}");
}

#[test]
fn the_best_route_that_answers_is_chosen() {
    for seed in 0..20 {
        let weather = Weather { first_route: 2, loss: 10, jitter: MILLISECOND, ..FAIR };
        let mut job = Job::new(2, weather, seed);
        job.plan(0, 1, [8]);
        job.run(2 * SECOND, |_| false);
        assert_eq!(job.ranks[0].route(1), Some((1, 2)));
        assert!(job.ranks[0].counters.drops > 0, "its own request came back and was refused");
    }
}

#[test]
fn a_narrow_path_is_measured_and_so_is_its_recovery() {
    let mut job = acquainted(Weather { interface: 8972, path: 1472, ..FAIR });
    job.plan(0, 1, [8940; 200]);
    assert!(job.finish() < 20 * MILLISECOND);
    assert!(job.ranks[0].counters.datagrams < 200 * 8, "seven pieces to a message");

    job.weather.path = usize::MAX;
    job.run(20 * SECOND, |_| false);
    job.plan(0, 1, [8]);
    job.finish();
    let splits = job.ranks[0].counters.splits;
    job.plan(0, 1, [8940; 20]);
    job.finish();
    assert_eq!(job.ranks[0].counters.splits, splits);
}

#[test]
fn silence_is_reported_cheaply_and_survived() {
    let mut job = acquainted(FAIR);
    job.weather.loss = 100;
    job.plan(0, 1, [FULL; 10]);
    job.ranks[1].ping(0);
    job.run(SECOND, |_| false);
    assert!(!job.ranks[0].has_suspects());
    job.run(59 * SECOND, |_| false);
    assert_eq!([job.ranks[0].take_suspects(), job.ranks[1].take_suspects()], [[1], [0]]);
    assert!(job.ranks[0].counters.datagrams < 150);
    job.weather.loss = 0;
    assert!(job.finish() < SECOND);
    assert_eq!([job.ranks[0].silent_since(1), job.ranks[1].silent_since(0)], [None; 2]);
}

#[test]
fn many_slow_peers_draw_few_pings() {
    let mut job = Job::new(101, FAIR, 1);
    for loss in [0, 100] {
        job.weather.loss = loss;
        (1..101).for_each(|to| job.plan(0, to, [8]));
        job.run(SECOND, |_| false);
    }
    assert!(job.ranks[0].counters.pings <= 32 + 10);
    job.weather.loss = 0;
    assert!(job.finish() < 5 * SECOND);
}

#[test]
fn a_silent_peer_does_not_starve_the_others() {
    let mut job = Job::new(3, Weather { pool: 8 << 10, ..FAIR }, 1);
    while job.ranks[0].send(1, Message::Parts(&[0; FULL], Body::EMPTY, Body::EMPTY), || 0) {}
    assert!(job.ranks[0].outgoing.is_spent());
    assert!(job.ranks[0].send(2, Message::Parts(&[0; FULL], Body::EMPTY, Body::EMPTY), || 0));
}

/// A job in which rank 0 has exchanged bulk data with every rank, and then all but rank 1 stop.
fn with_stopped_ranks(stopped: usize) -> Job {
    let mut job = Job::new(2 + stopped, Weather { byte_time: 1, ..FAIR }, 1);
    for to in 1..2 + stopped {
        job.plan(0, to, vec![FULL; if to < 10 { 2000 } else { 1 }]);
        job.finish();
    }
    for to in 2..2 + stopped {
        job.deaf[to] = true;
        job.plan(0, to, [FULL; 2000]);
    }
    job.run(100 * MILLISECOND, |_| false);
    job
}

#[test]
fn stopped_peers_hold_bounded_memory_and_do_not_slow_the_others() {
    for stopped in [0, 8, 40] {
        let mut job = with_stopped_ranks(stopped);
        assert_eq!(job.ranks[0].outgoing.is_spent(), stopped > 0);
        assert!(job.ranks[0].outgoing.lent() <= FAIR.pool / 2 + (stopped + 1) * 2048);
        job.plan(0, 1, [FULL; 5000]);
        job.run(5000 * 1472 * 13 / 10, |job| job.has_delivered(0, 1));
        assert!(job.has_delivered(0, 1), "beside {stopped} stopped ranks");
        job.deaf.fill(false);
        job.streams[0].iter_mut().for_each(|(planned, sent, _)| planned.truncate(*sent));
        job.finish();
    }
}

#[test]
fn stopped_peers_do_not_delay_the_repair_of_a_loss() {
    let mut job = with_stopped_ranks(60);
    // The first losses are repaired with pings that the peer has earned, and the rest regardless.
    for limit in [2 * MILLISECOND; 3].into_iter().chain([3 * SECOND; 8]) {
        // As if more ranks had just stopped, and drawn the last of the common pings.
        while job.ranks[0].ping_budget.take(job.now, 0) {}
        job.weather.loss = 100;
        job.plan(0, 1, [8]);
        job.run(MICROSECOND, |_| false);
        job.weather.loss = 0;
        job.run(limit, |job| job.ranks[0].backlog(1) == 0);
        assert!(job.has_delivered(0, 1));
    }
}

#[test]
fn a_peer_that_only_pings_is_alive_and_is_the_one_to_complain() {
    let mut job = acquainted(FAIR);
    job.deaf[1] = true;
    job.plan(0, 1, [8]);
    job.ranks[1].ping(0);
    job.run(20 * SECOND, |_| false);
    assert_eq!([job.ranks[0].take_suspects(), job.ranks[1].take_suspects()], [vec![], vec![0]]);
}

#[test]
fn a_replayed_datagram_is_dropped_and_counted() {
    let mut job = acquainted(FAIR);
    let header = Header { total: 1, ack: FIRST_NUMBER, ..Header::new(Kind::Data, FIRST_NUMBER) };
    job.arrive(1, &[&Codec::new(0, &SECRET).seal(1, header, &[0])[..], &[0]].concat());
    job.arrive(1, &[]);
    assert_eq!(job.ranks[1].counters.drops, 2);
}

#[test]
fn an_idle_peer_is_small() {
    // The rest of the kibibyte allows for an emptied queue and the directory's entry.
    // A route of the udp conduit has two addresses.
    assert!(size_of::<Peer<[std::net::SocketAddr; 2]>>() <= 520);
}

proptest! {
    /// Even a rank that holds the secret cannot make another panic or hoard memory.
    #[test]
    fn signed_nonsense_is_survived(frames in vec(
        (0..8u8, 0..3u32, [-3..70i32, -3..70i32, -3..300i32], 0..40u16, 0..60u16, vec(any::<u8>(), 0..40)),
        1..60,
    )) {
        let mut job = acquainted(FAIR);
        let endpoint = &mut job.ranks[0];
        while endpoint.send(1, Message::Parts(&[0; FULL], Body::EMPTY, Body::EMPTY), || job.now) {}
        for (kind, source, [number, ack, serial], offset, total, body) in frames {
            let near = |by| (FIRST_NUMBER + 30).wrapping_add_signed(by);
            let number = if kind == Kind::Data as u8 { near(number) } else { number as u32 };
            let ack = near(ack);
            let serial = near(serial);
            let header = Header { kind, number, ack, serial, offset, total, ..Header::default() };
            let frame = [&Codec::new(source, &SECRET).seal(0, header, &body)[..], &body].concat();
            job.now += 100 * MICROSECOND;
            endpoint.receive(&frame, job.now, |source, got| assert!(source < 2 && got.len() < 60));
            endpoint.settle(job.now);
        }
        prop_assert!(endpoint.incoming.lent() <= 60 * 128);
    }
}
