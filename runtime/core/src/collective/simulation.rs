//! Runs the plans of a whole team against each other, with no memory and no network, to see that
//! every message meets its receive and to count what each collective costs at scale.

use std::collections::{BTreeSet, HashMap};

use super::plan::{Blocks, Plan, Scan, Step};
use super::tree::Tree;
use crate::Rank;
use crate::layout::Piece;

type Algorithm = fn(&mut Plan<'_>, Rank);

const TO: *mut u8 = std::ptr::without_provenance_mut(1 << 40);
const FROM: *const u8 = std::ptr::without_provenance(1 << 41);

/// Each with 8 bytes a member, and a root where it has one.
const ALGORITHMS: [(&str, Algorithm); 8] = [
    ("barrier", |plan, _| plan.barrier()),
    ("broadcast", |plan, root| plan.broadcast(root, TO, FROM, 8)),
    ("reduce", |plan, root| plan.reduce(root, TO, FROM, 8, 1)),
    ("allreduce", |plan, _| plan.allreduce(TO, FROM, 8, 1)),
    ("gather", |plan, root| plan.gather(root, (TO, FROM), Blocks::Equal(8), false)),
    ("scatter", |plan, root| plan.scatter(root, (TO, FROM), Blocks::Equal(8), false)),
    ("allgather", |plan, _| plan.allgather((TO, FROM), Blocks::Equal(8))),
    ("scan", |plan, _| plan.scan(TO, FROM, 8, 1, Scan::Inclusive)),
];

const ALL_TO_ALL: Algorithm = |plan, _| {
    let pieces = vec![Piece { address: 0, len: 8 }; plan.place.size as usize];
    plan.all_to_all(&pieces, &pieces);
};

#[derive(Debug, Default)]
struct Cost {
    messages: usize,
    bytes: usize,
    /// The longest chain of messages, each of which waits for the one before.
    rounds: u32,
    /// The most messages that one member sends and receives.
    busiest: usize,
    /// The most bytes that one member sends.
    most_sent: usize,
    most_scratch: usize,
}

#[derive(Default)]
struct Member {
    steps: Vec<Step>,
    next: usize,
    round: u32,
    /// The steps whose sends have not been read.
    unread: BTreeSet<usize>,
}

/// Every send is treated as an offer, the case in which a fence has to wait.
fn simulate(neighbourhoods: &[u32], root: Rank, algorithm: Algorithm) -> Cost {
    let tree = Tree::new(neighbourhoods);
    let mut cost = Cost::default();
    let mut members: Vec<Member> = neighbourhoods.iter().map(|_| Member::default()).collect();
    for (rank, Member { steps, .. }) in (0..).zip(&mut members) {
        let place = tree.place(rank);
        let mut plan = Plan::new(&place, steps);
        algorithm(&mut plan, root);
        cost.most_scratch = cost.most_scratch.max(plan.scratch_len);
        let is_message = |step: &&Step| matches!(step, Step::Send { .. } | Step::Receive { .. });
        cost.busiest = cost.busiest.max(steps.iter().filter(is_message).count());
        let sent = |step: &Step| if let Step::Send { len, .. } = step { *len } else { 0 };
        cost.most_sent = cost.most_sent.max(steps.iter().map(sent).sum());
    }
    let mut in_flight = HashMap::new();
    let mut ready: Vec<Rank> = (0..members.len() as Rank).collect();
    while let Some(rank) = ready.pop() {
        let me = rank as usize;
        while let Some(&step) = members[me].steps.get(members[me].next) {
            match step {
                Step::Send { peer, tag, len, .. } => {
                    let Member { round, next, .. } = members[me];
                    let twin = in_flight.insert((rank, peer, tag), (len, round + 1, next));
                    assert!(twin.is_none() && peer != rank, "{rank} to {peer} cannot be matched");
                    (cost.messages, cost.bytes) = (cost.messages + 1, cost.bytes + len);
                    members[me].unread.insert(next);
                    ready.push(peer);
                }
                Step::Receive { peer, tag, len, .. } => {
                    let Some((sent, round, send)) = in_flight.remove(&(peer, rank, tag)) else {
                        break;
                    };
                    assert_eq!(sent, len);
                    members[me].round = members[me].round.max(round);
                    cost.rounds = cost.rounds.max(round);
                    members[peer as usize].unread.remove(&send);
                    ready.push(peer);
                }
                Step::Fence(before) if members[me].unread.range(..before).next().is_some() => break,
                Step::Fence(_) | Step::Join | Step::Take { .. } => {}
            }
            members[me].next += 1;
        }
    }
    assert!(in_flight.is_empty() && members.iter().all(|member| member.next == member.steps.len()));
    cost
}

#[test]
fn every_plan_finishes_on_every_small_team() {
    let in_pieces: [Algorithm; 14] = [
        |plan, root| plan.broadcast(root, TO, FROM, 3 << 20),
        |plan, root| plan.reduce(root, TO, TO, 24, 100_000),
        |plan, _| plan.allreduce(TO, TO, 24, 87_400),
        |plan, _| plan.allreduce(TO, FROM, 5000, 3),
        |plan, _| plan.scan(TO, FROM, 8, 300_000, Scan::Inclusive),
        |plan, _| plan.scan(TO, TO, 8, 300_000, Scan::Exclusive),
        |plan, _| plan.reduce_scatter(TO, FROM, 24, 30_000),
        |plan, root| plan.gather(root, (TO, FROM), Blocks::Equal(1 << 20), false),
        |plan, root| plan.scatter(root, (TO, FROM), Blocks::Equal(700_000), false),
        |plan, root| plan.gather(root, (TO, FROM), Blocks::Equal(3_500_000), false),
        |plan, root| plan.scatter(root, (TO, FROM), Blocks::Equal(4 << 20), false),
        |plan, _| plan.allgather((TO, FROM), Blocks::Equal(700_000)),
        |plan, _| plan.all_to_all_equal((TO, FROM), 2_500_000),
        |plan, _| plan.all_to_all_equal((TO, FROM), 8),
    ];
    let all = ALGORITHMS.map(|(_, algorithm)| algorithm).into_iter().chain(in_pieces);
    for algorithm in all.chain([ALL_TO_ALL]) {
        for size in (1..=20).chain([65]) {
            let layouts: [fn(u32) -> u32; 5] = [|_| 0, |r| r, |r| r / 3, |r| r / 9, |r| r % 2];
            for layout in layouts {
                let neighbourhoods: Vec<u32> = (0..size).map(layout).collect();
                for root in [0, size / 2, size - 1] {
                    let cost = simulate(&neighbourhoods, root, algorithm);
                    assert!(cost.most_scratch <= 16 << 20, "{cost:?}");
                }
            }
        }
    }
}

/// Prints the table of docs/scaling.md.
#[test]
fn costs_grow_no_faster_than_they_must() {
    for size in [1000u32, 100_000] {
        let neighbourhoods: Vec<u32> = (0..size).map(|rank| rank / 16).collect();
        let depth = size.ilog2() + 1;
        for (name, algorithm) in ALGORITHMS {
            let cost = simulate(&neighbourhoods, size - 1, algorithm);
            println!("{name} on {size}: {cost:?}");
            assert!(cost.rounds <= depth + 2 && cost.busiest <= 4 * depth as usize, "{name}");
            assert!(cost.messages <= 2 * size as usize + 12, "{name}");
        }
    }
    let cost = simulate(&(0..1000).map(|rank| rank / 16).collect::<Vec<_>>(), 0, ALL_TO_ALL);
    println!("all-to-all on 1000: {cost:?}");
    assert_eq!((cost.messages, cost.rounds), (999_000, 1));
}

/// Prints the figures of docs/scaling.md.
#[test]
fn no_member_sends_much_more_than_twice_a_large_buffer() {
    const LEN: usize = 4 << 20;
    let large: [(&str, Algorithm); 2] = [
        ("broadcast", |plan, root| plan.broadcast(root, TO, FROM, LEN)),
        ("allreduce", |plan, _| plan.allreduce(TO, FROM, 8, LEN / 8)),
    ];
    for (hosts, each) in [(1024, 1), (1024, 2), (1024, 16), (1000, 3), (65, 9), (9, 1), (2, 128)] {
        let neighbourhoods: Vec<u32> = (0..hosts * each).map(|rank| rank / each).collect();
        for (name, algorithm) in large {
            let times = simulate(&neighbourhoods, each, algorithm).most_sent as f64 / LEN as f64;
            println!("{name} on {hosts} hosts of {each}: {times:.2} times the buffer");
            assert!(times <= 2.5, "{name}");
        }
    }
}

#[test]
fn a_small_all_to_all_takes_a_message_for_each_binary_digit() {
    for (size, digits) in [(9, 4), (1000, 10), (1024, 10)] {
        let all_to_all: Algorithm = |plan, _| plan.all_to_all_equal((TO, FROM), 8);
        let cost = simulate(&Vec::from_iter(0..size), 0, all_to_all);
        println!("small all-to-all on {size}: {cost:?}");
        assert_eq!((cost.busiest, cost.rounds), (2 * digits as usize, digits));
    }
}
