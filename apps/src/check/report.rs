//! What the ranks found, and the text that rank 0 makes of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gasline::raw::{Runtime, conduits};
use gasline::{Progress, Rank};
use serde::{Deserialize, Serialize};

use super::watchdog::Step;

/// A link is far slower than the rest if it is slower by this factor.
const FAR: f64 = 4.0;
/// The most lines of one kind of trouble.
const MOST_LINES: usize = 10;
/// The variables that bear on a job.
const PREFIXES: [&str; 6] = ["GASLINE_", "GASNET_", "FI_", "PSM", "SLINGSHOT_", "RDMAV_"];

/// One rank's results.
#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub links: Vec<Link>,
    pub failures: Vec<Failure>,
}

/// The speed to one peer.
#[derive(Serialize, Deserialize)]
pub struct Link {
    pub peer: Rank,
    pub round_trip: Duration,
    /// Bytes a second.
    pub rate: f64,
    /// The time of a get when neither rank polls.
    pub unpolled: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub step: Step,
    pub peer: Option<Rank>,
    pub cause: String,
}

/// The release, the system and the settings.
pub fn surroundings() -> String {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let (version, machine) = (env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    let settings = std::env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str().filter(|name| PREFIXES.iter().any(|it| name.starts_with(it)))?;
        let is_setting = gasline_boot::VARIABLES.iter().any(|variable| variable.name == name);
        (is_setting || !name.starts_with("GASLINE_"))
            .then(|| format!("  {name}={}\n", value.display()))
    });
    let settings = String::from_iter(BTreeSet::from_iter(settings));
    format!("Gasline {version} on Linux {} ({machine})\n\nSettings\n{settings}", kernel.trim())
}

fn host(runtime: &Runtime, rank: Rank) -> &str {
    runtime.host_name(rank).unwrap_or_default()
}

/// The conduit, and each rank's `nics`.
pub fn placement(runtime: &Runtime, nics: &[String]) -> String {
    let is_shared = runtime.neighbours().len() == nics.len();
    let mut text = format!("\nConduit {}\n", runtime.conduit());
    if is_shared {
        text += "  all ranks share memory, so no network is checked; give --hosts or --no-pshm\n";
    } else if let Some(status) = conduits().into_iter().find(|it| it.name == runtime.conduit()) {
        let detail = status.usable.unwrap_or_else(|cause| cause);
        text.extend(detail.lines().map(|line| format!("  {line}\n")));
    }
    text += "\nRanks\n";
    let places = Vec::from_iter((0..).zip(nics));
    let hosts = runtime.hosts();
    let is_alike = |one: &(Rank, &String), other: &(Rank, &String)| {
        one.1 == other.1 && hosts[one.0 as usize] == hosts[other.0 as usize]
    };
    // A small job has a line for each rank.
    for run in places.chunk_by(|one, other| nics.len() > 64 && is_alike(one, other)) {
        let ((first, nics), (last, _)) = (run[0], run[run.len() - 1]);
        let ranks =
            if first == last { format!("rank {first}") } else { format!("ranks {first}-{last}") };
        text += &format!("  {ranks} on {}: {nics}\n", host(runtime, first));
    }
    text
}

/// Each way that device memory takes, with the hosts on which it does.
pub fn device_paths(runtime: &Runtime, of_ranks: &[Vec<String>]) -> String {
    let mut ranks = BTreeMap::<&str, Vec<Rank>>::new();
    for (rank, paths) in (0..).zip(of_ranks) {
        paths.iter().for_each(|path| ranks.entry(path).or_default().push(rank));
    }
    let line = |(path, ranks): (&&str, &Vec<Rank>)| {
        let more = (ranks.len() > 1).then(|| format!(" and {} more", ranks.len() - 1));
        format!("  on {}{}, {path}\n", host(runtime, ranks[0]), more.unwrap_or_default())
    };
    let title = (!ranks.is_empty()).then(|| "\nDevice memory\n".into());
    title.into_iter().chain(ranks.iter().map(line)).collect()
}

/// The value that the fraction `part` of `values` lie below.
fn quantile(values: impl Iterator<Item = f64>, part: f64) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(((values.len() as f64 * part) as usize).min(values.len().checked_sub(1)?)).copied()
}

fn speed(link: &Link) -> String {
    format!("{:.1} us and {:.0} MB/s", link.round_trip.as_secs_f64() * 1e6, link.rate / 1e6)
}

/// A line for each host, and each other link, that is far slower than the better links. The median
/// would not do as the measure, since in a small job most links may touch the slow host.
fn slow_places(
    links: &[(Rank, &Link)],
    hosts: &[u32],
    name: impl Fn(Rank) -> String,
) -> Vec<String> {
    let rate = quantile(links.iter().map(|(_, link)| link.rate), 0.75).unwrap_or(0.0);
    let times = links.iter().map(|(_, link)| link.round_trip.as_secs_f64());
    let time = quantile(times, 0.25).unwrap_or(f64::MAX);
    // A few microseconds more can be a switch or two.
    let is_slow =
        |link: &Link| link.rate * FAR < rate || link.round_trip.as_secs_f64() > FAR * time + 20e-6;

    // For each host and direction: one of its ranks, whether all its links are slow, and their far hosts.
    let mut sides = BTreeMap::<(u32, bool), (Rank, bool, BTreeSet<u32>)>::new();
    for &(from, link) in links {
        for (here, there, is_sending) in [(from, link.peer, true), (link.peer, from, false)] {
            let side = sides.entry((hosts[here as usize], is_sending)).or_insert((
                here,
                true,
                BTreeSet::new(),
            ));
            side.1 &= is_slow(link);
            side.2.insert(hosts[there as usize]);
        }
    }
    sides.retain(|_, (_, are_all_slow, others)| *are_all_slow && others.len() > 1);
    let better = format!("the better links have {:.1} us and {:.0} MB/s", time * 1e6, rate / 1e6);
    let of_hosts = sides.iter().map(|((_, is_sending), (rank, ..))| {
        let way = if *is_sending { "from" } else { "to" };
        format!("every link {way} host {} is far slower than the rest; {better}", name(*rank))
    });
    let is_explained = |from: Rank, to: Rank| {
        sides.contains_key(&(hosts[from as usize], true))
            || sides.contains_key(&(hosts[to as usize], false))
    };
    let others =
        links.iter().filter(|(from, link)| is_slow(link) && !is_explained(*from, link.peer));
    let of_links = others.map(|(from, link)| {
        let ends =
            format!("rank {from} on {} to rank {} on {}", name(*from), link.peer, name(link.peer));
        format!("the link from {ends} is far slower than the rest: {}, but {better}", speed(link))
    });
    of_hosts.chain(of_links).collect()
}

/// Indents `lines`, and counts those that are too many to show.
fn list(lines: Vec<String>) -> String {
    let more = (lines.len() > MOST_LINES).then(|| format!("and {} more", lines.len() - MOST_LINES));
    lines.into_iter().take(MOST_LINES).chain(more).map(|line| format!("    {line}\n")).collect()
}

/// The verdict on each test.
fn verdicts(runtime: &Runtime, all: &[Findings], has_adapter_atomics: bool) -> String {
    let mut text = String::from("\nTests\n");
    for step in Step::TESTS {
        let describe = |(rank, failure): (Rank, &Failure)| {
            let with =
                failure.peer.map(|peer| format!(" with rank {peer} on {}", host(runtime, peer)));
            format!(
                "rank {rank} on {}{}: {}",
                host(runtime, rank),
                with.unwrap_or_default(),
                failure.cause
            )
        };
        let failures =
            (0..).zip(all).flat_map(|(rank, it)| it.failures.iter().map(move |it| (rank, it)));
        let failures = Vec::from_iter(failures.filter(|(_, it)| it.step == step).map(describe));
        let verdict = match (step, runtime.progress_mode()) {
            _ if !failures.is_empty() => {
                format!(
                    "FAILED\n{}    to mend it: {}",
                    list(failures),
                    step.remedy(runtime.conduit())
                )
            }
            (Step::Progress, Progress::Off) => "not tested, since --progress is off".into(),
            (Step::Atomics, _) if has_adapter_atomics => {
                "ok, by the network and by processors".into()
            }
            _ => "ok".into(),
        };
        text += &format!("  {:<26}{verdict}\n", step.name());
    }
    text
}

/// All that follows the tests.
pub fn results(
    runtime: &Runtime,
    all: &[Findings],
    has_adapter_atomics: bool,
    time: Duration,
) -> String {
    let mut text = verdicts(runtime, all, has_adapter_atomics);
    let links = Vec::from_iter(
        (0..).zip(all).flat_map(|(rank, it)| it.links.iter().map(move |it| (rank, it))),
    );
    let (hosts, count) = (runtime.hosts(), BTreeSet::from_iter(runtime.hosts()).len());
    let pairs = links.iter().map(|(from, link)| (hosts[*from as usize], hosts[link.peer as usize]));
    text += &match (BTreeSet::from_iter(pairs).len(), count * (count - 1)) {
        (_, 0) => format!("\nSpeed of {} pairs of ranks on one host", links.len()),
        (tested, all) => format!("\nSpeed of {tested} of the {all} ordered pairs of hosts"),
    };
    text += " (least, median, most)\n";
    type Figure = fn(&Link) -> Option<f64>;
    let figures: [(_, _, Figure); 3] = [
        ("round trip", "us", |link| Some(link.round_trip.as_secs_f64() * 1e6)),
        ("put of 1 MiB", "MB/s", |link| Some(link.rate / 1e6)),
        ("get with nobody polling", "us", |link| Some(link.unpolled?.as_secs_f64() * 1e6)),
    ];
    for (name, unit, figure) in figures {
        let at = |part| quantile(links.iter().filter_map(|(_, link)| figure(link)), part);
        if let [Some(least), Some(median), Some(most)] = [0.0, 0.5, 1.0].map(at) {
            text += &format!("  {name:<26}{least:.1}, {median:.1}, {most:.1} {unit}\n");
        }
    }
    let slow = if count > 1 {
        slow_places(&links, hosts, |it| host(runtime, it).into())
    } else {
        Vec::new()
    };
    if !slow.is_empty() {
        text += &format!(
            "  warning: slow\n{}    to mend it: look at the link's rate and error counters, its \
             cable, and other load on the host\n",
            list(slow)
        );
    }
    let failures: usize = all.iter().map(|findings| findings.failures.len()).sum();
    let verdict =
        if failures == 0 { "All tests passed".into() } else { format!("{failures} tests FAILED") };
    text + &format!("\n{verdict} on {} ranks in {:.1} s.\n", all.len(), time.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The slow places among `count` hosts, where `slowness` gives factors for time and for rate.
    fn judge(count: Rank, slowness: impl Fn(Rank, Rank) -> (u64, f64)) -> Vec<String> {
        let pairs = (0..count).flat_map(|from| (0..count).map(move |to| (from, to)));
        let link = |(from, peer)| {
            let (time, rate) = slowness(from, peer);
            (
                from,
                Link {
                    peer,
                    round_trip: Duration::from_micros(3 * time),
                    rate: 1e10 / rate,
                    unpolled: None,
                },
            )
        };
        let links = Vec::from_iter(pairs.filter(|(from, to)| from != to).map(link));
        let links = Vec::from_iter(links.iter().map(|(from, link)| (*from, link)));
        slow_places(&links, &Vec::from_iter(0..count), |rank| format!("n{rank}"))
    }

    #[test]
    fn a_slow_host_is_named_once_and_a_slow_link_by_both_ends() {
        assert!(judge(8, |from, to| (1 + u64::from(from % 3), 1.0 + f64::from(to % 3))).is_empty());
        for count in [3, 20] {
            let lines = judge(count, |from, to| (1, if from == 2 || to == 2 { 10.0 } else { 1.0 }));
            assert!(
                lines.len() == 2 && lines.iter().all(|it| it.contains("host n2 ")),
                "{lines:?}"
            );
        }
        let lines = judge(4, |from, to| (if (from, to) == (1, 3) { 100 } else { 1 }, 1.0));
        assert!(
            matches!(&lines[..], [line] if line.contains("on n1 to rank 3 on n3")),
            "{lines:?}"
        );
    }
}
