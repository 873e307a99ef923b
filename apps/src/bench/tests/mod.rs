//! Tests that need no job.

use std::path::Path;
use std::time::Duration;

use gasline::Progress;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use super::passes::{self, Account, PASSES};
use super::plan::Fixed;
use super::results::{Against, Host, Kind, Larger, Results, Row};
use super::show;

/// Written by the first release. It must never be changed, and must always open.
const FORMAT_1: &str = include_str!("format-1.json");

const HOSTILE: &str = "=</text></title><script>alert('x')</script>&\"\u{1b}[2J\n,";

fn stored() -> Results {
    Results::parse(FORMAT_1.as_bytes()).unwrap()
}

/// The stored file as a comparison with a peer, in which only `am_short` loses.
fn against_a_peer() -> Results {
    let mut results = Results { peer: Some("GASNet-EX 1 in /x".into()), ..stored() };
    results.runs.truncate(1);
    for row in &mut results.runs[0].rows {
        let ratio = if row.name == "am_short" { 4.0 } else { 0.5 };
        let slower_than = (row.name == "am_short").then_some(Larger { bytes: 64, ratio: 1.5 });
        row.median_ns = 200.0;
        row.against = Some(Against { median_ns: 200.0 / ratio, ratio, slower_than });
    }
    results
}

fn edited(edit: impl FnOnce(&mut Value)) -> Result<Results, String> {
    let mut value = serde_json::from_str(FORMAT_1).unwrap();
    edit(&mut value);
    Results::parse(value.to_string().as_bytes())
}

fn compare(a: &Results, b: &Results) -> super::Result<String> {
    show::comparison([(Path::new("a"), a), (Path::new("b"), b)])
}

/// The words of the first line that starts with `word`.
fn line<'a>(text: &'a str, word: &str) -> Vec<&'a str> {
    let mut lines = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    lines.find(|words| words.first() == Some(&word)).unwrap_or_else(|| panic!("{word}: {text}"))
}

/// Every node of `value`, as a JSON pointer.
fn pointers(value: &Value, here: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Array(items) => {
            items.iter().enumerate().map(|(at, it)| (at.to_string(), it)).collect()
        }
        Value::Object(fields) => fields.iter().map(|(name, it)| (name.clone(), it)).collect(),
        _ => Vec::new(),
    };
    let below =
        children.iter().flat_map(|(step, child)| pointers(child, &format!("{here}/{step}")));
    below.chain([here.into()]).collect()
}

/// Shows the results in every way, and checks what must hold for any that were accepted.
fn show_all(results: &Results) {
    assert_eq!(
        Results::parse(results.to_json().as_bytes()).unwrap().runs.len(),
        results.runs.len()
    );
    let csv = show::csv(results);
    let pictures = [show::page(results), show::picture(results)];
    let rows: usize = results.runs.iter().map(|run| run.rows.len()).sum();
    assert_eq!(csv.lines().count(), 1 + rows);
    for markup in &pictures {
        assert!(!markup.contains("<script") && !markup.contains("alert('"));
        assert_eq!(markup.matches("<text").count(), markup.matches("</text>").count());
    }
    let texts = [show::text(results), compare(&stored(), results).unwrap_or_default(), csv];
    for output in texts.iter().chain(&pictures) {
        assert!(!output.contains(|c: char| c.is_control() && c != '\n'));
        assert!(
            ["NaN", "inf,", "'inf", "inf "].iter().all(|word| !output.contains(word)),
            "{output}"
        );
    }
}

#[test]
fn a_format_1_file_opens() {
    let results = stored();
    let run = &results.runs[0];
    assert_eq!(run.setup.to_string(), "smp, PSHM on, progress handlers");
    assert_eq!((run.rows[0].key(), run.rows[0].kind), (("am_short", 0), Kind::Latency));
    assert_eq!((results.settings.ranks, &*results.skipped[0].what), (2, "ibv"));
    let written: Value = serde_json::from_str(&results.to_json()).unwrap();
    let original: Value = serde_json::from_str(FORMAT_1).unwrap();
    for pointer in pointers(&original, "") {
        assert!(written.pointer(&pointer).is_some(), "{pointer} is no longer written");
    }
    show_all(&results);

    let from_windows = format!("\u{feff}{}", FORMAT_1.replace('\n', "\r\n"));
    assert_eq!(Results::parse(from_windows.as_bytes()).as_ref(), Ok(&results));
    assert_eq!(edited(|file| file["runs"][0]["rows"][0]["later"] = json!([1])), Ok(results));
}

#[test]
fn tables_give_each_figure_its_unit_and_column() {
    let mut results = stored();
    results.runs.truncate(1);
    for row in &mut results.runs[0].rows {
        row.median_ns = if row.versus.is_some() { 125.0 } else { 250.0 };
        row.p99_ns = 1500.0;
    }
    let text = show::text(&results);
    let (opening, text) = text.split_once("\n  host ").unwrap();
    assert_eq!(line(opening, "am_short"), ["am_short", "250", "ns"]);
    assert_eq!(line(text, "am_short"), ["am_short", "250", "ns", "1.50", "µs"]);
    assert_eq!(line(text, "put_stream"), ["put_stream", "8", "B", "4.00", "M/s", "32.0", "MB/s"]);
    assert_eq!(line(text, "ratio"), ["ratio", "2.00"]);
    let latencies = text.lines().filter(|line| line.ends_with("1.50 µs") || line.ends_with("p99"));
    let widths: Vec<_> = latencies.map(|line| line.chars().count()).collect();
    assert!(widths.len() > 10 && widths.iter().all(|width| *width == widths[0]), "{text}");
    let row = "\nsmp,true,handlers,2,1,bandwidth,put_stream,8,rate,250,1500,4000000.0,32000000,";
    assert!(show::csv(&results).contains(row));
}

#[test]
fn ratios_to_a_peer_are_shown_worst_first() {
    let mut results = against_a_peer();
    results.runs[0].rows.truncate(3);
    results.runs[0].rows.reverse();
    assert_eq!(Results::parse(results.to_json().as_bytes()).as_ref(), Ok(&results));
    let text = show::text(&results);
    // The points, their geometric mean, the worst, those that lose, and those out of order.
    assert_eq!(line(&text, "smp"), ["smp", "3", "1.00", "4.00", "1", "1"]);
    let worst = text.split_once("worst first\n").unwrap().1.lines().nth(1).unwrap();
    assert_eq!(
        line(worst, "am_short")[1..],
        ["200", "ns", "50.0", "ns", "4.00", "loses", "|######"]
    );
    let order = text.split_once(": out of order\n").unwrap().1;
    assert_eq!(line(order, "am_short")[1..], ["200", "ns", "64", "B", "1.50"]);
    assert!(show::csv(&results).ends_with(",50,4,true,64\n"));
    show_all(&results);
}

/// A run of three jobs on a simulated clock. For a quarter of the run, everything is five times slower.
#[test]
fn one_disturbance_shows_in_no_row() {
    const CASES: u32 = 100;
    const STARTING: Duration = Duration::from_millis(300);
    let share = Duration::from_secs(7);
    let row = stored().runs.remove(0).rows.remove(0);
    for tenths in 0..210 {
        let from = Duration::from_millis(100 * tenths);
        let disturbed = from..from + 3 * share / 4;
        let mut jobs = [(); 3].map(|()| (Account::new(share), vec![Vec::new(); CASES as usize]));
        let mut now = Duration::ZERO;
        for pass in 0..PASSES {
            for (account, cases) in &mut jobs {
                let Some(time) = account.allow(pass) else { continue };
                now += STARTING;
                for case in cases {
                    now += time / CASES;
                    let timed = |ns| {
                        let median_ns = if disturbed.contains(&now) { 5.0 * ns } else { ns };
                        Row { median_ns, p99_ns: median_ns, samples: 1, ..row.clone() }
                    };
                    case.push(vec![timed(100.0), timed(150.0)]);
                }
                account.charge(time, STARTING);
            }
        }
        assert!(now < 3 * share + 4 * STARTING, "{now:?}");
        for case in jobs.iter().flat_map(|job| &job.1) {
            let merged: Vec<_> =
                passes::merge(case).iter().map(|it| (it.median_ns, it.samples)).collect();
            assert_eq!(merged, [(100.0, 3), (150.0, 3)], "{disturbed:?}");
        }
    }
}

#[test]
fn a_job_that_is_slow_to_start_makes_fewer_passes_far_apart() {
    let mut account = Account::new(Duration::from_secs(3));
    let is_run = |pass: &u32| {
        let time = account.allow(*pass);
        time.inspect(|time| account.charge(*time, Duration::from_secs(2) - *time)).is_some()
    };
    assert_eq!((0..PASSES).filter(is_run).collect::<Vec<_>>(), [0, 2]);
}

#[test]
fn a_comparison_pairs_setups_and_rows() {
    let a = stored();
    let mut b = stored();
    b.runs.iter_mut().flat_map(|run| &mut run.rows).for_each(|row| row.median_ns *= 2.0);
    b.runs[0].rows.pop();
    b.runs.reverse();
    let text = compare(&a, &b).unwrap();
    assert_eq!(line(&text, "am_short").last(), Some(&"2.00"));
    assert!(
        text.ends_with("ratios: 2.00\nRows with no counterpart: 1 in A and 0 in B\n"),
        "{text}"
    );

    let only = |conduit| {
        let mut results = stored();
        results.runs.retain(|run| run.setup.conduit == conduit);
        results
    };
    assert!(compare(&only("smp"), &only("udp")).unwrap().contains("; B: udp, PSHM off"));
    assert!(compare(&a, &only("none")).unwrap_err().to_string().contains("no row in common"));
}

#[test]
fn hostile_names_stay_text() {
    let original: Value = serde_json::from_str(FORMAT_1).unwrap();
    let mut hostile = edited(|file| {
        for (pointer, serial) in pointers(&original, "").iter().zip(0..) {
            let value = file.pointer_mut(pointer).unwrap();
            if value.is_string() && !pointer.ends_with("/kind") {
                *value = json!(format!("{HOSTILE}{serial}"));
            }
        }
    })
    .unwrap();
    hostile.settings.variables.insert(HOSTILE.into(), HOSTILE.into());
    show_all(&hostile);
    let against = against_a_peer().runs.remove(0).rows.remove(0).against;
    hostile
        .runs
        .iter_mut()
        .flat_map(|run| &mut run.rows)
        .for_each(|row| row.against = against.clone());
    show_all(&Results { peer: Some(HOSTILE.into()), ..hostile.clone() });
    let csv = show::csv(&hostile);
    assert!(!csv.contains("\n=") && !csv.contains(",=") && !csv.contains("\"="));
    assert!(show::page(&hostile).contains("&lt;script&gt;alert(&#39;x&#39;)&lt;/script&gt;&amp;"));
}

#[test]
fn a_file_past_a_limit_is_refused() {
    let refused = |outcome: Result<Results, String>, words: &str| {
        let why = outcome.expect_err(words);
        assert!(why.contains(words) && why.len() < 300, "{why}");
    };
    let row = |field: &str, value: Value| edited(|file| file["runs"][0]["rows"][1][field] = value);
    refused(edited(|file| *file = json!({"format": 2})), "has format 2");
    refused(edited(|file| file["runs"] = json!(vec![&file["runs"][1]; 65])), "limit of 64");
    refused(edited(|file| file["runs"][1] = file["runs"][0].clone()), "repeats an earlier setup");
    refused(
        edited(|file| file["runs"][0]["rows"][1] = file["runs"][0]["rows"][0].clone()),
        "rows[1]",
    );
    refused(row("name", json!("n".repeat(65))), "over 64 bytes");
    refused(row("median_ns", json!(0)), "time outside");
    refused(row("against", json!({"median_ns": 1, "ratio": 0})), "ratio outside");
    refused(row("p99_ns", json!(1e300)), "time outside");
    refused(row("bytes", json!("µ".repeat(100_000))), "at line 1 column");
    refused(Results::parse(&[b'['; 100_000]), "is not a file");
    refused(Results::parse(b"\xff\xfe{\0"), "UTF-16");
    refused(
        Results::read(Path::new("/dev/zero")).map_err(|why| why.to_string()),
        "limit of 16 MiB",
    );

    let mut long = stored();
    let first = long.runs[0].rows[0].clone();
    long.runs[0].rows = (0..=2000).map(|bytes| Row { bytes, ..first.clone() }).collect();
    refused(Results::parse(long.to_json().as_bytes()), "limit of 2000");
}

#[test]
fn the_plan_varies_what_the_user_left_open() {
    let host = stored().machine.hosts.remove(0);
    let plan = |fixed: Fixed, hosts: &[Host]| {
        let (runs, skipped) = fixed.plan(hosts, false).map_err(|why| why.to_string())?;
        let full = runs.iter().filter(|run| run.full).map(|run| run.setup.to_string());
        let skipped = skipped.iter().map(|it| it.what.clone());
        Ok::<_, String>((runs.len(), full.chain(skipped).collect::<Vec<_>>().join("; ")))
    };
    let one = std::slice::from_ref(&host);
    let (count, names) = plan(Fixed::default(), one).unwrap();
    assert!(count == 15 && names.ends_with("ofi, PSHM off, progress handlers; ibv"), "{names}");

    let mut other = Host { name: "far".into(), ..host.clone() };
    other.conduits.iter_mut().for_each(|conduit| conduit.usable = conduit.name != "ofi");
    let across = plan(Fixed::default(), &[host.clone(), other]);
    assert_eq!(across, Ok((6, "udp, PSHM on, progress handlers; smp; ofi; ibv".into())));

    let fixed = |names: &[&str]| Fixed {
        conduits: Some(names.iter().map(|name| (*name).into()).collect()),
        progress: Some(Progress::Off),
        pshm_size: Some(1),
    };
    assert_eq!(
        plan(fixed(&["udp", "smp"]), one),
        Ok((1, "udp, PSHM off, progress off; smp".into()))
    );
    assert!(plan(fixed(&["ibv"]), one).unwrap_err().starts_with("cannot use ibv: "));
    assert!(plan(fixed(&["udp", "tcp"]), one).unwrap_err().contains("no conduit `tcp`"));
}

fn awkward_value() -> impl Strategy<Value = Value> {
    let edges = json!([null, true, false, [], {}, "", "rate", "latency", "put", "udp", HOSTILE]);
    let numbers = json!([0, 1, -1, 1e-3, 1e15, 1e308, u32::MAX, 1u64 << 63, u64::MAX]);
    let all = [edges, numbers].map(|list| list.as_array().unwrap().clone()).concat();
    prop_oneof![4 => select(all), 1 => "[^nN]{0,40}".prop_map(Value::from)]
}

/// `GASLINE_SOAK_SECONDS` asks for a long run.
fn effort() -> ProptestConfig {
    let seconds = std::env::var("GASLINE_SOAK_SECONDS").ok().and_then(|text| text.parse().ok());
    ProptestConfig::with_cases(256 + seconds.unwrap_or(0u32).saturating_mul(4))
}

proptest! {
    #![proptest_config(effort())]

    #[test]
    fn any_change_of_values_is_refused_or_shown(
        changes in prop::collection::vec((any::<Index>(), awkward_value()), 1..60),
        has_peer: bool,
    ) {
        let text = if has_peer { against_a_peer().to_json() } else { FORMAT_1.into() };
        let mut file: Value = serde_json::from_str(&text).unwrap();
        file["runs"].as_array_mut().unwrap().truncate(3);
        let places = pointers(&file, "");
        // Changes that are accepted pile up, so that odd values meet.
        for (place, mut value) in changes {
            let place = place.get(&places);
            let Some(node) = file.pointer_mut(place) else { continue };
            std::mem::swap(node, &mut value);
            if let Err(why) = Results::parse(file.to_string().as_bytes()) {
                prop_assert!(why.len() < 300);
                *file.pointer_mut(place).unwrap() = value;
            }
        }
        show_all(&Results::parse(file.to_string().as_bytes()).unwrap());
    }

    #[test]
    fn any_damage_to_the_bytes_is_refused_or_shown(
        place: Index,
        cut in prop_oneof![0..3usize, 0..50_000usize],
        added in prop_oneof![any::<Vec<u8>>(), "[-0-9e.\"\\\\,:{}\\[\\]]{0,3}".prop_map(Vec::from)],
    ) {
        let mut bytes = FORMAT_1.as_bytes().to_vec();
        let start = place.index(bytes.len());
        bytes.splice(start..FORMAT_1.len().min(start + cut), added);
        match Results::parse(&bytes) {
            Ok(results) => show_all(&results),
            Err(why) => prop_assert!(why.len() < 300),
        }
    }
}
