//! The few things in a profile that matter, in plain words.

use super::{Kind, PARTS, Profile, Site, dearest_first, shortened};
use crate::printable;
use crate::units::{amount, count, percent, seconds};

const MOST_FINDINGS: usize = 5;

/// What takes a smaller share of the job's time is not worth a change.
const LEAST_SHARE: f64 = 0.03;

/// Operations up to this size cost nearly as much as one of no size, and this many are worth packing.
const SMALL: u64 = 512;
const MANY: u64 = 1000;

/// The sentence on ranks whose figures are cut short, if there are any.
pub fn caveat(profile: &Profile) -> Option<String> {
    let ranks = profile.ranks.iter().zip(0..).filter(|(rank, _)| !rank.is_complete);
    let ranks = Vec::from_iter(ranks.map(|(_, number)| number));
    (!ranks.is_empty()).then(|| {
        let who = name_ranks(&ranks[..ranks.len().min(8)], ranks.len());
        format!("The figures stop early on {who}: the job was still running, or was killed there.")
    })
}

/// `ranks` are the first few of `all`.
pub fn name_ranks(ranks: &[u32], all: usize) -> String {
    let mut names = Vec::from_iter(ranks.iter().map(u32::to_string));
    names.extend((all > ranks.len()).then(|| format!("{} more", all - ranks.len())));
    match &names[..] {
        [] => "no rank".into(),
        [only] => format!("rank {only}"),
        [first @ .., last] => format!("ranks {} and {last}", first.join(", ")),
    }
}

pub fn name_late_ranks(site: &Site, most: usize) -> String {
    let named = Vec::from_iter(site.late.iter().take(most).map(|late| late.rank));
    name_ranks(&named, site.late_ranks as usize)
}

/// What to do about a site, in the terms of the API that it calls.
fn advice(site: &Site) -> String {
    let is_c =
        ["gex_", "gasnet_", "gasline_", "GASNET_"].iter().any(|it| site.call.starts_with(it));
    let is_shmem = site.call.starts_with("shmem_");
    let either = |c: &str, rust: &str| String::from(if is_c || is_shmem { c } else { rust });
    let is_many = site.calls >= MANY;
    let are_small = is_many && site.bytes / site.calls <= SMALL;
    match site.kind {
        Kind::BlockingGet if is_shmem => {
            "Each get blocks. Get a range at once, or start many with shmem_get_nbi and call shmem_quiet once.".into()
        }
        Kind::BlockingAtomic if is_shmem && is_many => {
            "Each atomic blocks. Use the form that fetches nothing, or start many with the _nbi form.".into()
        }
        Kind::BlockingGet if are_small => either(
            "Each get blocks. Get a range at once, gather with gex_VIS_IndexedGet, or start many with gex_RMA_GetNBI and wait once.",
            "Each get blocks. Get a slice at once, use the array's gather, or start many in a scope.",
        ),
        Kind::BlockingPut if are_small => either(
            "Each put blocks. Put a range at once, or start many with gex_RMA_PutNBI and wait once.",
            "Each put blocks. Put a slice at once, use the array's scatter, or start many in a scope.",
        ),
        Kind::BlockingGet | Kind::BlockingPut => either(
            "Each transfer blocks. Start it with the NB form, and compute before you wait.",
            "Each transfer blocks. Start it in a scope, and compute before the scope ends.",
        ),
        Kind::BlockingAtomic if is_many => {
            "Each atomic blocks. Use an updater, or add in a scope if the old value is not needed.".into()
        }
        Kind::BlockingCall if is_many => {
            "Each waits for an answer. Ask for many at once, as call_many and get_many do, or start them with the async form.".into()
        }
        Kind::Transfer | Kind::Atomic | Kind::Message if are_small => either(
            "They are small. Send fewer and larger ones.",
            "They are small. Pack them with a batch, an aggregator or an updater.",
        ),
        Kind::Collective if !site.late.is_empty() && site.waiting > site.seconds / 2.0 => format!(
            "Most of that is spent waiting for {}, late by up to {} in all. Balance the work before it.",
            name_late_ranks(site, 4),
            seconds(site.late[0].seconds),
        ),
        Kind::Collective if site.waiting > site.seconds / 2.0 => {
            "Most of that is waiting, and no one rank is always last. Balance the work before it, or synchronise less often.".into()
        }
        Kind::Collective if are_small => "Make fewer, by combining several into one.".into(),
        Kind::Wait | Kind::Poll => "Look at what it waits for, and give this rank other work meanwhile.".into(),
        _ => String::new(),
    }
}

fn describe(site: &Site, share: f64) -> String {
    let [call, place] = [&site.call, &site.place].map(|name| shortened(name, 200));
    let noun = match (site.kind.is_handling(), site.calls) {
        (true, 1) => "run",
        (true, _) => "runs",
        (false, 1) => "call",
        (false, _) => "calls",
    };
    let each = match site.bytes.checked_div(site.calls) {
        None | Some(0) => String::new(),
        Some(each) if site.calls == 1 => format!(", of {},", amount(each)),
        Some(each) => format!(", of {} each,", amount(each)),
    };
    let (calls, time, share) = (count(site.calls), seconds(site.seconds), percent(share));
    let fact =
        format!("{calls} {noun} of {call} at {place}{each} took {time}, {share} of the time.");
    format!("{fact} {}", advice(site)).trim_end().into()
}

/// The dearest first.
pub fn findings(profile: &Profile) -> Vec<String> {
    let share = profile.share();
    let mut sites = dearest_first(&profile.sites);
    sites.extend(dearest_first(&profile.handlers).into_iter().take(1));
    sites.retain(|site| share(site.seconds) >= LEAST_SHARE);
    sites.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let found = sites.iter().take(MOST_FINDINGS).map(|site| describe(site, share(site.seconds)));
    let mut findings = Vec::from_iter(found);
    if findings.is_empty() {
        findings.push(format!("No one call takes {} of the time.", percent(LEAST_SHARE)));
    }
    findings
}

/// How the time of all ranks divides.
pub fn division(profile: &Profile) -> String {
    let share = profile.share();
    let parts = profile.parts().into_iter().zip(PARTS);
    let parts =
        Vec::from_iter(parts.map(|(time, name)| format!("{} {name}", percent(share(time)))));
    let longest = profile.ranks.iter().map(|rank| rank.seconds).fold(0.0, f64::max);
    let ranks = profile.ranks.len();
    let plural = if ranks == 1 { "" } else { "s" };
    format!("{} rank{plural} for {}: {}", count(ranks as u64), seconds(longest), parts.join(", "))
}

/// A few lines for a terminal.
pub fn summary(profile: &Profile) -> Vec<String> {
    let findings = findings(profile).into_iter().take(3);
    let lines = [division(profile)].into_iter().chain(caveat(profile)).chain(findings);
    lines.map(|line| printable(&line)).collect()
}
