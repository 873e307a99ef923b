//! Endings and the cost of start-up, on a simulated clock.

use super::*;
use crate::link::frame;

const SECOND: Duration = Duration::from_secs(1);
const SIGKILL: Death = Death::Killed { signal: 9 };

fn starting(size: u32, per_host: usize) -> (Referee, Instant) {
    let hosts = (0..size).step_by(per_host).zip(0..).map(|(first, n)| (first, format!("h{n}")));
    let now = Instant::now();
    (Referee::new(size, hosts.collect(), 90 * SECOND, Some(1000 * SECOND), now), now)
}

fn running(size: u32) -> (Referee, Instant) {
    let (mut referee, now) = starting(size, 2);
    (0..size).for_each(|rank| referee.joined(rank, now));
    (referee, now)
}

fn exit(status: i32, reason: Option<&str>) -> Request {
    Request::Exit { status, reason: reason.map(String::from) }
}

#[track_caller]
fn assert_verdict(referee: &Referee, status: i32, line: &str) {
    let verdict = referee.verdict();
    assert_eq!(verdict.status, status);
    assert!(verdict.line.as_ref().is_some_and(|said| said.contains(line)), "{verdict:?}");
}

#[test]
fn one_exit_ends_the_job_within_a_second() {
    for status in [0, 3] {
        let (mut referee, now) = running(4);
        referee.asked(1, exit(status, None), now);
        assert_eq!(referee.ended, None);
        referee.tick(now + SECOND / 2);
        assert!(referee.actions.contains(&Action::Broadcast(Down::End { status, patient: false })));
    }
}

#[test]
fn ranks_that_all_succeed_may_take_their_time_but_not_past_the_limit() {
    let (mut referee, now) = running(3);
    (0..3).for_each(|rank| referee.asked(rank, exit(0, None), now));
    assert_eq!(referee.ended, Some(true));
    referee.tick(now + 1000 * SECOND);
    assert!(referee.is_killing());
    assert_verdict(&referee, 124, "timed out");
}

#[test]
fn a_failure_outranks_a_success_and_a_death_outranks_complaints() {
    let (mut referee, now) = running(4);
    referee.asked(0, exit(0, None), now);
    referee.asked(1, exit(1, Some("rank 2 is unreachable")), now);
    referee.asked(3, exit(5, Some("so it is")), now);
    assert_verdict(&referee, 1, "rank 1 on h0: rank 2 is unreachable");
    referee.died(2, SIGKILL, now);
    assert_verdict(&referee, 137, "rank 2 on h1 killed by SIGKILL");
}

#[test]
fn what_follows_from_the_end_does_not_change_it() {
    let (mut referee, now) = running(2);
    referee.asked(0, exit(0, None), now);
    referee.tick(now + SECOND);
    referee.asked(1, exit(1, Some("rank 0 is unreachable")), now);
    referee.died(1, Death::Exited { status: 1 }, now);
    assert_eq!(referee.verdict(), Verdict::new(0, None));
}

#[test]
fn ranks_that_have_finished_do_not_end_each_other() {
    let (mut referee, now) = running(2);
    (0..2).for_each(|rank| referee.asked(rank, Request::Finish, now));
    referee.died(0, Death::Exited { status: 4 }, now);
    referee.tick(now + 100 * SECOND);
    assert_eq!(referee.ended, None);
    assert_verdict(&referee, 4, "rank 0 on h0 exited with status 4");
}

#[test]
fn only_a_rank_that_never_joins_is_timed() {
    let (mut referee, now) = starting(4, 2);
    referee.tick(now + 500 * SECOND);
    [0, 1, 2].into_iter().for_each(|rank| referee.joined(rank, now + 500 * SECOND));
    referee.tick(now + 589 * SECOND);
    assert_eq!(referee.ended, None);
    referee.tick(now + 590 * SECOND);
    assert_verdict(&referee, 1, "rank 3 on h1 did not join");

    let (mut referee, now) = running(4);
    referee.tick(now + 999 * SECOND);
    assert_eq!(referee.ended, None);
}

/// The figures of docs/running.md.
#[test]
fn an_exchange_costs_one_message_from_each_rank_and_one_to_each_host() {
    for size in [1000, 100_000] {
        let (mut referee, now) = starting(size, 100);
        for rank in 0..size {
            referee.joined(rank, now);
            referee.asked(rank, Request::Gather { bytes: vec![0; 64] }, now);
        }
        let [Action::Broadcast(gathered)] = &referee.actions[..] else { panic!("one broadcast") };
        assert_eq!(frame(gathered).len(), 10 + 68 * size as usize);
        (0..size).for_each(|rank| referee.asked(rank, exit(0, None), now));
        assert!(referee.actions.len() <= 4 && referee.ended == Some(true));
    }
}
