//! Endings and the cost of start-up, on a simulated clock.

use super::*;
use crate::ending::{Decision, Stance};
use crate::link::frame;

const SECOND: Duration = Duration::from_secs(1);
const SIGKILL: Death = Death::Killed { signal: 9 };

fn starting(size: u32, per_host: usize) -> (Termination, Instant) {
    let hosts = (0..size).step_by(per_host).zip(0..).map(|(first, n)| (first, format!("h{n}")));
    let now = Instant::now();
    let times = Times { start: 90 * SECOND, grace: 10 * SECOND, total: Some(1000 * SECOND) };
    (Termination::new(size, hosts.collect(), times, now), now)
}

fn running(size: u32) -> (Termination, Instant) {
    let (mut termination, now) = starting(size, 2);
    (0..size).for_each(|rank| termination.joined(rank, now));
    (termination, now)
}

fn exit(status: i32, reason: Option<&str>) -> Request {
    Request::Exit { status, reason: reason.map(String::from) }
}

#[track_caller]
fn assert_verdict(termination: &Termination, status: i32, line: &str) {
    let verdict = termination.verdict();
    assert_eq!(verdict.status, status);
    assert!(verdict.line.as_ref().is_some_and(|said| said.contains(line)), "{verdict:?}");
}

#[test]
fn one_exit_ends_the_job_within_a_second() {
    for status in [0, 3] {
        let (mut termination, now) = running(4);
        termination.asked(1, exit(status, None), now);
        assert_eq!(termination.ended, None);
        termination.tick(now + SECOND / 2);
        assert!(
            termination.actions.contains(&Action::Broadcast(Down::End { status, patient: false }))
        );
    }
}

fn leaving(status: i32, seconds: u64) -> Request {
    Request::Leaving { status, is_quiet: true, millis: 1000 * seconds }
}

#[test]
fn an_exit_gives_the_others_their_time_and_a_fault_cuts_it_short() {
    for (requests, seconds) in [
        (vec![leaving(0, 8), exit(0, None)], 8),
        (vec![leaving(3, 2), leaving(4, 8)], 8),
        (vec![leaving(3, 2), leaving(0, 8)], 2),
        (vec![leaving(0, 8), exit(1, Some("a fault")), leaving(3, 8)], 0),
    ] {
        let (mut termination, now) = running(4);
        (0..).zip(requests).for_each(|(rank, request)| termination.asked(rank, request, now));
        termination.tick(now + seconds * SECOND - SECOND / 100);
        assert_eq!(termination.ended, None, "{seconds}");
        termination.tick(now + seconds * SECOND + AFTER_FAULT);
        assert!(termination.is_killing(), "{seconds}");
    }
}

fn decisions(termination: &mut Termination) -> Vec<Decision> {
    let decision = |action| match action {
        Action::Broadcast(Down::Tell { notice: Notice::Decided { decision } }) => Some(decision),
        _ => None,
    };
    termination.actions.drain(..).filter_map(decision).collect()
}

#[test]
fn a_rank_that_gives_no_stance_is_awaited_for_ever() {
    let (mut termination, now) = running(3);
    let stand = |stance| Request::Stand { stance };
    termination.asked(0, stand(Stance::Ended { is_settled: false, has_requests: false }), now);
    termination.died(1, Death::Exited { status: 0 }, now);
    termination.tick(now + 999 * SECOND);
    assert_eq!((decisions(&mut termination), termination.ended), (vec![], None));
    termination.asked(2, stand(Stance::Idle { is_settled: false }), now);
    termination.asked(2, stand(Stance::Idle { is_settled: true }), now);
    assert_eq!(decisions(&mut termination), [Decision::Again]);
    termination.asked(0, stand(Stance::Ended { is_settled: true, has_requests: false }), now);
    assert_eq!(decisions(&mut termination), [Decision::Over]);
}

#[test]
fn an_exit_or_a_signal_stops_the_rounds() {
    let (mut termination, now) = running(2);
    termination.asked(0, leaving(0, 5), now);
    assert_eq!(decisions(&mut termination), [Decision::Exit]);
    let (mut termination, now) = running(2);
    termination.interrupt(15, Verdict::new(143, None), now);
    assert_eq!(decisions(&mut termination), [Decision::Exit]);
}

#[test]
fn start_up_does_not_wait_for_a_rank_that_has_gone() {
    let (mut termination, now) = running(2);
    termination.died(1, Death::Exited { status: 0 }, now);
    termination.asked(0, Request::Gather { bytes: Vec::new() }, now);
    assert_verdict(&termination, 1, "rank 1 on h0 exited while the job was starting");
}

#[test]
fn ranks_that_all_succeed_may_take_their_time_but_not_past_the_limit() {
    let (mut termination, now) = running(3);
    (0..3).for_each(|rank| termination.asked(rank, exit(0, None), now));
    assert_eq!(termination.ended, Some(true));
    termination.tick(now + 1000 * SECOND);
    assert!(termination.is_killing());
    assert_verdict(&termination, 124, "timed out");
}

#[test]
fn a_failure_outranks_a_success_and_a_death_outranks_complaints() {
    let (mut termination, now) = running(4);
    termination.asked(0, exit(0, None), now);
    termination.asked(1, exit(1, Some("rank 2 is unreachable")), now);
    termination.asked(3, exit(5, Some("so it is")), now);
    assert_verdict(&termination, 1, "rank 1 on h0: rank 2 is unreachable");
    termination.died(2, SIGKILL, now);
    assert_verdict(&termination, 137, "rank 2 on h1 killed by SIGKILL");
}

#[test]
fn what_follows_from_the_end_does_not_change_it() {
    let (mut termination, now) = running(2);
    termination.asked(0, exit(0, None), now);
    termination.tick(now + SECOND);
    termination.asked(1, exit(1, Some("rank 0 is unreachable")), now);
    termination.died(1, Death::Exited { status: 1 }, now);
    assert_eq!(termination.verdict(), Verdict::new(0, None));
}

#[test]
fn ranks_that_have_finished_do_not_end_each_other() {
    let (mut termination, now) = running(2);
    (0..2).for_each(|rank| termination.asked(rank, Request::Finish, now));
    termination.died(0, Death::Exited { status: 4 }, now);
    termination.tick(now + 100 * SECOND);
    assert_eq!(termination.ended, None);
    assert_verdict(&termination, 4, "rank 0 on h0 exited with status 4");
}

#[test]
fn only_a_rank_that_never_joins_is_timed() {
    let (mut termination, now) = starting(4, 2);
    termination.tick(now + 500 * SECOND);
    [0, 1, 2].into_iter().for_each(|rank| termination.joined(rank, now + 500 * SECOND));
    termination.tick(now + 589 * SECOND);
    assert_eq!(termination.ended, None);
    termination.tick(now + 590 * SECOND);
    assert_verdict(&termination, 1, "rank 3 on h1 did not join");

    let (mut termination, now) = running(4);
    termination.tick(now + 999 * SECOND);
    assert_eq!(termination.ended, None);
}

#[test]
fn nothing_but_its_end_cuts_a_grace_period_short() {
    let (mut termination, now) = running(4);
    termination.interrupt(15, Verdict::new(143, String::from("SIGTERM")), now);
    termination.asked(0, exit(0, None), now);
    termination.died(1, SIGKILL, now);
    termination.abort(Verdict::new(141, None));
    termination.postpone(100 * SECOND);
    termination.tick(now + 109 * SECOND);
    assert_eq!(termination.ended, None);
    termination.host_done(2..4);
    assert_eq!(termination.ended, Some(true));
    termination.tick(now + 110 * SECOND);
    assert!(termination.is_killing());
    assert_verdict(&termination, 143, "SIGTERM");
}

#[test]
fn a_fault_on_the_network_does_not_stop_a_rank_from_saving() {
    let (mut termination, now) = running(2);
    termination.interrupt(15, Verdict::new(143, String::from("SIGTERM")), now);
    termination.died(1, Death::Exited { status: 0 }, now);
    termination.asked(0, exit(1, Some("rank 1 is unreachable")), now);
    assert_eq!(termination.ended, None);
    termination.tick(now + 10 * SECOND);
    let line =
        "rank 0 did not end within 10 s (GASLINE_GRACE); rank 0 on h0: rank 1 is unreachable";
    assert_verdict(&termination, 143, line);
}

/// The figures of docs/running.md.
#[test]
fn an_exchange_costs_one_message_from_each_rank_and_one_to_each_host() {
    for size in [1000, 100_000] {
        let (mut termination, now) = starting(size, 100);
        for rank in 0..size {
            termination.joined(rank, now);
            termination.asked(rank, Request::Gather { bytes: vec![0; 64] }, now);
        }
        let [Action::Broadcast(gathered)] = &termination.actions[..] else {
            panic!("one broadcast")
        };
        assert!(frame(gathered).len() <= 10 + 65 * size as usize);
        (0..size).for_each(|rank| termination.asked(rank, exit(0, None), now));
        assert!(termination.actions.len() <= 5 && termination.ended == Some(true));
    }
}
