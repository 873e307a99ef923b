//! The rank program of the conformance suite, which every conduit must pass.
//!
//! With no arguments it runs every case of [`SUITE`]; otherwise those named. Rank 0 prints
//! `ok NAME` after each. Any failure ends the job.

mod atomics;
mod buffers;
mod collectives;
mod flood;
mod load;
mod messages;
mod misuse;
mod placement;
mod progress;
mod segments;
mod support;
mod transfers;

use gasline::raw::{Config, Interface, init_through};

use support::{Job, SEGMENT};

type Case = (&'static str, fn(&Job));

const SUITE: &[Case] = &[
    ("messages", messages::every_shape),
    ("round-trips", messages::round_trips),
    ("longs", messages::longs),
    ("prepared", messages::prepared),
    ("try-send", messages::try_send),
    ("put-get", transfers::put_and_get),
    ("many-puts", transfers::many_in_flight),
    ("signal", transfers::signal),
    ("visibility", transfers::visibility),
    ("strided", transfers::strided),
    ("vector", transfers::vector),
    ("endpoints", transfers::endpoints),
    ("atomic-ops", atomics::every_operation),
    ("atomic-race", atomics::race),
    ("collectives", collectives::every_kind),
    ("in-flight", collectives::many_in_flight),
    ("teams", collectives::teams),
    ("flood", flood::flood),
    ("refusals", misuse::refusals),
    ("one-sided", progress::one_sided),
];

/// Cases that end the job, or that only some settings pass.
const OTHERS: &[Case] = &[
    ("computing", progress::answers_while_computing),
    ("held", progress::held_messages_leave),
    ("handlers-wait", progress::handlers_wait_for_a_poll),
    ("owing", progress::idle_while_owing_replies),
    ("rare-polls", progress::rare_polls),
    ("only-sending", progress::only_sending),
    ("busy-end", progress::end_while_handlers_are_busy),
    ("idle", progress::idle),
    ("threads", progress::count_threads),
    ("huge-pages", placement::huge_pages),
    ("lone-pages", placement::lone_pages),
    ("numa", placement::numa),
    ("exchange", flood::exchange),
    ("soak", flood::soak),
    ("many-collectives", load::many_collectives),
    ("new-teams", load::new_teams),
    ("unread-replies", load::unread_replies),
    ("stopped-peer", load::stopped_peer),
    ("blocked-handler", load::blocked_handler),
    ("unregistered", misuse::unregistered_handler),
    ("mismatch", misuse::mismatched_collectives),
    ("mismatch-waiting", misuse::mismatch_while_waiting),
    ("mismatch-polling", misuse::mismatch_while_polling),
    ("mismatch-barrier", misuse::mismatch_before_a_barrier),
    ("panic", misuse::panicking_handler),
];

/// Cases that count registrations. They have a larger segment, which they attach as the first says.
const REGISTERING: &[Case] = &[
    ("untouched", segments::untouched),
    ("passes", segments::passes),
    ("overflow", segments::overflow),
    ("crowded-atomics", segments::crowded_atomics),
    ("in-advance", segments::in_advance),
    ("kept-buffers", buffers::kept),
    ("changed-buffers", buffers::changed),
    ("racing-unmaps", buffers::racing_unmaps),
    ("everything", buffers::everything),
];

fn main() {
    let first = std::env::args().nth(1).unwrap_or_default();
    if first == "freed-pages" {
        return segments::freed_pages();
    }
    let interface = if first == "in-advance" { Interface::C } else { Interface::Rust };
    let runtime = init_through(interface, &Config::default()).unwrap_or_else(|error| {
        eprintln!("conformance: {error}");
        std::process::exit(1)
    });
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if !panic.to_string().contains(misuse::EXPECTED_PANIC) {
            runtime.fatal("a check failed");
        }
    }));
    match REGISTERING.iter().any(|case| case.0 == first) {
        true => segments::attach(runtime, &first),
        false => assert_eq!(runtime.attach(SEGMENT).unwrap().len, SEGMENT),
    }
    let job = Job::new(runtime);
    let find = |name: String| {
        *SUITE.iter().chain(OTHERS).chain(REGISTERING).find(|case| case.0 == name).expect("a case")
    };
    let named: Vec<Case> = std::env::args().skip(1).map(find).collect();
    for (name, case) in if named.is_empty() { SUITE } else { &named } {
        job.quiesce();
        case(&job);
        job.quiesce();
        if job.rank == 0 {
            println!("ok {name}");
        }
    }
    runtime.finish().unwrap();
    if job.rank == 0 {
        println!("conformed");
    }
}
