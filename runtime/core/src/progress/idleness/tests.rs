//! Each kind of rank, on a simulated clock.

use ThreadState::{Blocked, Parked, Runnable, Timed};

use super::*;

const LOOK: Duration = Duration::from_millis(100);
const CALL: Duration = Duration::from_nanos(250);
const MICROSECOND: Duration = Duration::from_micros(1);

/// Moves a thread on by one [`LOOK`].
type Behaviour = Box<dyn Fn(&mut ThreadLook)>;

/// Between polls it computes for `nanos`, and then sleeps for `micros`.
fn polls(nanos: u64, micros: u64) -> Behaviour {
    let cpu = CALL + Duration::from_nanos(nanos);
    let elapsed = cpu + Duration::from_micros(micros);
    let gap = Gap { elapsed, cpu, call_cost: CALL, has_slept: micros > 0, ..Gap::default() };
    let count = (LOOK.div_duration_f64(elapsed + MICROSECOND) as u32).clamp(1, 1000);
    Box::new(move |thread| {
        (0..count).for_each(|_| thread.gaps.add(gap));
        thread.record.cpu += (cpu + MICROSECOND) * count;
        thread.record.state = Runnable;
        thread.since_poll = Some(Duration::ZERO);
    })
}

/// It never polls. Each look finds it in `state`, after `wakings` and `micros` of computing.
fn waits(state: ThreadState, wakings: u64, micros: u32) -> Behaviour {
    Box::new(move |thread| {
        thread.record.state = state;
        thread.record.sleeps += wakings;
        thread.record.cpu += MICROSECOND * micros;
    })
}

fn and(first: Behaviour, change: fn(&mut ThreadLook)) -> Behaviour {
    Box::new(move |thread| {
        first(thread);
        change(thread);
    })
}

/// After how many seconds the rank is taken to only poll, if within 20.
fn verdict(threads: &[Behaviour], change: impl Fn(&mut Look)) -> Option<f64> {
    let mut idleness = Idleness::default();
    let mut look = Look::default();
    (0..200).find_map(|step| {
        look.at = LOOK * step;
        (0..).zip(threads).for_each(|(id, behave)| behave(look.threads.entry(id).or_default()));
        change(&mut look);
        idleness.observe(look.clone());
        idleness.only_polls().then_some(look.at.as_secs_f64())
    })
}

#[test]
fn a_rank_only_polls_if_none_of_its_threads_does_anything_else() {
    let spins = || polls(20, 0);
    let prints = |thread: &mut ThreadLook| thread.record.written += 1;
    let falls_asleep = |thread: &mut ThreadLook| {
        thread.record.state = Blocked;
        thread.since_poll = Some(LOOK / 2);
    };
    let faults =
        |thread: &mut ThreadLook| thread.gaps.add(Gap { has_faulted: true, ..Gap::default() });
    let is_starved = |thread: &mut ThreadLook| thread.since_poll = Some(Duration::ZERO);
    let sleeps_in_wait = and(waits(Timed, 6, 150), |thread| {
        (0..6).for_each(|_| thread.gaps.add(Gap { cpu: 5 * MICROSECOND, ..Gap::default() }));
        thread.since_poll = Some(Duration::ZERO);
    });
    for (what, threads, expected) in [
        ("spins", vec![spins()], Some(0.5)),
        ("sleeps in its wait", vec![sleeps_in_wait], Some(0.5)),
        ("yields", vec![polls(600, 0)], Some(3.0)),
        ("naps for 1 ms", vec![polls(9000, 1000)], Some(3.0)),
        ("naps for 10 ms", vec![polls(9000, 10_000)], Some(5.1)),
        ("sleeps for 50 ms", vec![polls(9000, 50_000)], None),
        ("computes for 2 µs", vec![polls(2000, 0)], None),
        ("computes for 1 s", vec![polls(1_000_000_000, 0)], None),
        ("computes and naps", vec![polls(200_000, 1000)], None),
        ("reads a neighbour's memory", vec![and(spins(), faults)], None),
        ("prints", vec![and(spins(), prints)], None),
        ("has gone to sleep", vec![and(spins(), falls_asleep)], None),
        ("gets no processor", vec![and(waits(Runnable, 0, 0), is_starved)], None),
        ("never polls", vec![waits(Runnable, 0, 100_000)], None),
        ("is parked alone", vec![waits(Parked, 0, 0)], None),
        ("has a parked thread", vec![spins(), waits(Parked, 0, 0)], Some(0.5)),
        ("has an idle pool", vec![spins(), waits(Timed, 1, 20)], Some(3.0)),
        ("has a timer set", vec![spins(), waits(Timed, 0, 0)], None),
        ("has a thread that computes", vec![spins(), waits(Runnable, 0, 5000)], None),
        ("has one that works in bursts", vec![spins(), waits(Parked, 2, 5000)], None),
        ("has one that is given short jobs", vec![spins(), waits(Parked, 900, 9000)], None),
        ("has one that is starved", vec![spins(), waits(Runnable, 0, 0)], None),
        ("has one that sleeps or writes", vec![spins(), waits(Blocked, 9, 90)], None),
        ("has one that is hidden", vec![spins(), waits(ThreadState::Unknown, 0, 0)], None),
    ] {
        assert_eq!(verdict(&threads, |_| {}), expected, "a rank that {what}");
    }
}

#[test]
fn traffic_is_work_and_a_progress_thread_may_be_the_poller() {
    let spins = [polls(20, 0)];
    assert_eq!(verdict(&spins, |look| look.operations += 1), None);
    assert_eq!(verdict(&spins, |look| look.has_work_in_flight = true), None);
    assert_eq!(verdict(&spins, |look| look.operations = (look.at >= 3 * LOOK).into()), Some(0.8));
    let starts_threads = |look: &mut Look| {
        let parked = ThreadRecord { state: Parked, ..ThreadRecord::default() };
        let thread = ThreadLook { record: parked, ..ThreadLook::default() };
        look.threads.insert(look.threads.len() as i32, thread);
    };
    assert_eq!(verdict(&spins, starts_threads), None);

    let serves = |look: &mut Look| look.serves_unaided = true;
    assert_eq!(verdict(&[waits(Parked, 0, 0)], serves), Some(3.0));
    assert_eq!(verdict(&[waits(Parked, 0, 0), waits(Timed, 1, 20)], serves), None);
}

#[test]
fn a_message_of_the_runtimes_is_noticed_but_costs_no_patience() {
    let mut idleness = Idleness::default();
    let look = |step, messages| Look {
        at: LOOK * step,
        messages,
        serves_unaided: true,
        ..Look::default()
    };
    idleness.observe(look(0, 0));
    assert_eq!(idleness.observe(look(4, 1)), Conduct::Stirred);
    assert_eq!(idleness.observe(look(5, 1)), Conduct::Idle(PATIENCE));
    assert!(idleness.only_polls());
}
