//! A profile's page. However large the job, it has a bounded number of lines and shapes.

use super::findings::{caveat, division, findings, name_late_ranks};
use super::{Kind, PARTS, Profile, Site, dearest_first, plots, shortened};
use crate::html::{Page, Section, Table};
use crate::units::{amount, count, percent, seconds, size};

/// The lines of a table. The JSON file has all.
const MOST_LINES: usize = 200;

/// The page's text.
pub fn page(profile: &Profile) -> String {
    let mut asides = vec![("Findings", findings(profile))];
    asides.extend(caveat(profile).map(|caveat| ("Incomplete", vec![caveat])));
    let mut facts = vec![
        ("program", shortened(&profile.program, 1000)),
        ("conduit", shortened(&profile.conduit, 100)),
    ];
    facts.retain(|(_, fact)| !fact.is_empty());
    let sections =
        [ranks(profile), calls(profile), lateness(profile), handlers(profile), matrix(profile)];
    let sections = sections.into_iter().flatten().collect();
    Page { title: "Gasline profile", summary: division(profile), facts, asides, sections }.finish()
}

fn table(labels: usize, head: &[&str], lines: impl Iterator<Item = Vec<String>>) -> Table {
    let head = head.iter().map(|name| String::from(*name)).collect();
    Table { pairs: Vec::new(), labels, head, lines: lines.take(MOST_LINES).collect() }
}

/// `about`, and a word on what a table of `lines` leaves out.
fn with_limit(about: &str, lines: usize) -> String {
    match lines > MOST_LINES {
        true => format!("{about} The table has the first {MOST_LINES} of {}.", count(lines as u64)),
        false => about.into(),
    }
}

fn ranks(profile: &Profile) -> Option<Section> {
    let mut busiest = Vec::from_iter(profile.ranks.iter().enumerate());
    if busiest.len() > MOST_LINES {
        busiest.sort_by(|(_, a), (_, b)| b.computing.total_cmp(&a.computing));
    }
    let lines = busiest.iter().map(|(number, rank)| {
        let names = [number.to_string(), shortened(&rank.host, 60)];
        names.into_iter().chain(rank.parts().map(seconds)).collect()
    });
    let table = table(2, &[&["rank", "host"], &PARTS[..]].concat(), lines);
    let mut about = String::from(
        "Computing is time outside Gasline, and handling is time in handlers and tasks. Waiting is \
         time in waits and polls, and in collectives with nothing to do. A rank's threads are added up.",
    );
    if busiest.len() > MOST_LINES {
        about += &format!(" The table has the {MOST_LINES} ranks that computed most.");
    }
    let plots = vec![plots::ranks(profile), plots::sites(profile)];
    (!busiest.is_empty()).then(|| Section::new("Time", &about, plots, vec![table]))
}

/// The sizes that most calls had.
fn sizes(site: &Site) -> String {
    let mut sizes = site.sizes.clone();
    sizes.sort_by_key(|size| std::cmp::Reverse(size.calls));
    sizes.truncate(3);
    let share = |calls: u64| calls as f64 / site.calls.max(1) as f64;
    let shown = sizes.iter().filter(|it| site.bytes > 0 && share(it.calls) >= 0.01);
    let shown = shown.map(|it| format!("{} ≤ {}", percent(share(it.calls)), size(it.up_to)));
    Vec::from_iter(shown).join(", ")
}

fn names(site: &Site) -> Vec<String> {
    vec![shortened(&site.place, 70), shortened(&site.call, 60)]
}

fn by_time(profile: &Profile, what: &str, sites: &[Site]) -> Table {
    let share = profile.share();
    let lines = dearest_first(sites).into_iter().map(|site| {
        let figures = [
            seconds(site.seconds),
            percent(share(site.seconds)),
            count(site.calls),
            seconds(site.seconds / site.calls.max(1) as f64),
            amount(site.bytes),
            sizes(site),
        ];
        [names(site), vec![shortened(&site.function, 40)], figures.into()].concat()
    });
    table(3, &["place", what, "in", "time", "share", "calls", "each", "bytes", "sizes"], lines)
}

fn calls(profile: &Profile) -> Option<Section> {
    let about = "The program's calls, over all ranks, dearest first. Counts are exact, and times are sampled.";
    let table = by_time(profile, "call", &profile.sites);
    Some(
        Section::new("Calls", &with_limit(about, profile.sites.len()), Vec::new(), vec![table])
            .open(),
    )
}

fn handlers(profile: &Profile) -> Option<Section> {
    let about = "Each is placed where it is defined. A batch of messages counts as one call. The calls \
                 that it makes are listed with the others.";
    let about = with_limit(about, profile.handlers.len());
    let table = by_time(profile, "name", &profile.handlers);
    let section = Section::new("Handlers and tasks", &about, Vec::new(), vec![table]).open();
    (!profile.handlers.is_empty()).then_some(section)
}

fn lateness(profile: &Profile) -> Option<Section> {
    let mut sites = Vec::from_iter(&profile.sites);
    sites.retain(|site| site.kind == Kind::Collective && site.waiting > 0.0);
    sites.sort_by(|a, b| b.waiting.total_cmp(&a.waiting));
    let lines = sites.iter().map(|site| {
        let latest = site.late.first();
        let late = latest.map_or("none in particular".into(), |_| name_late_ranks(site, 8));
        let by = latest.map_or(String::new(), |late| seconds(late.seconds));
        [names(site), vec![late, by, seconds(site.waiting), count(site.calls)]].concat()
    });
    let table = table(3, &["place", "call", "late", "by up to", "waiting", "calls"], lines);
    let about = "A rank is late to a collective if, over all its calls there, it waited less than half \
                 as long as the rank that waited most.";
    let section = Section::new(
        "Late to collectives",
        &with_limit(about, sites.len()),
        Vec::new(),
        vec![table],
    );
    (!sites.is_empty()).then(|| section.open())
}

fn matrix(profile: &Profile) -> Option<Section> {
    let matrix = &profile.matrix;
    let plots = vec![
        plots::matrix("Bytes", matrix.group, &matrix.bytes, amount),
        plots::matrix("Operations", matrix.group, &matrix.operations, count),
    ];
    let about = "Each row is the rank that started a transfer, an atomic or a message, and each column \
                 its target. Collectives count where they send messages.";
    (!matrix.bytes.is_empty()).then(|| Section::new("Rank to rank", about, plots, Vec::new()))
}
