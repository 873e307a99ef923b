//! The suites that go through the message sizes.

use gasline::raw::MAX_MEDIUM;

use super::{Case, Choice, Measure, Suite, messages, transfers};

const USUAL: [usize; 8] = [8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20];

pub const LATENCY: Suite = Suite {
    name: "latency",
    title: "Latency",
    about: "One operation at a time, from rank 0 to the last rank. An active message (AM) is timed \
            until its reply has been handled, and a put until its data is at the target.",
    cases: |choice| {
        let mut cases = vec![Case::new("am_short", 0, messages::short).headline(true)];
        cases.extend(by_size(choice, "am_medium", messages::medium).filter(fits_a_medium));
        for (name, run) in [("put", transfers::put as Measure), ("get", transfers::get)] {
            let sized = by_size(choice, name, run).enumerate();
            cases.extend(sized.map(|(index, case)| case.headline(index == 0)));
        }
        cases
    },
};

pub const BANDWIDTH: Suite = Suite {
    name: "bandwidth",
    title: "Message rate and bandwidth",
    about: "A one-way stream from rank 0 to the last rank, timed until all of it has arrived.",
    cases: |choice| {
        let mut cases =
            vec![Case::new("am_short_stream", 0, messages::short_stream).headline(true)];
        let mediums = by_size(choice, "am_medium_stream", messages::medium_stream);
        cases.extend(mediums.filter(fits_a_medium));
        cases.extend(by_size(choice, "am_long_stream", messages::long_stream));
        cases.extend(by_size(choice, "put_stream", transfers::put_stream));
        cases.last_mut().expect("there is a size").headline = true;
        cases.extend(by_size(choice, "get_stream", transfers::get_stream));
        cases
    },
};

fn by_size(choice: &Choice, name: &'static str, run: Measure) -> impl Iterator<Item = Case> {
    choice.sizes(&USUAL, 1).into_iter().map(move |bytes| Case::new(name, bytes, run))
}

fn fits_a_medium(case: &Case) -> bool {
    case.bytes <= MAX_MEDIUM
}
