//! Reads arbitrary bytes as each kind of list of hosts, and places ranks on those that are accepted.

use gasline_env::Source;

use super::{Hosts, Layout, Place};
use crate::Result;

/// A larger list is read, but placing ranks on it in every way would slow a fuzzer down.
const MOST_HOSTS: u32 = 1000;

/// Takes `bytes` as a host file, a list, GASNet's servers and Slurm's counts of tasks.
pub fn host_lists(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let slurm = |name: &str| match name {
        "SLURM_JOB_NODELIST" => Some("n[1-3]".into()),
        "SLURM_TASKS_PER_NODE" => Some(text.to_string()),
        _ => None,
    };
    check(Hosts::from_bytes(bytes, "f"));
    check(Hosts::from_list(&text));
    check(Hosts::from_servers(&text));
    check(Hosts::allocated(&Source(&slurm)));
}

fn check(hosts: Result<Hosts>) {
    let hosts = match hosts {
        Ok(hosts) => hosts,
        Err(refusal) => return assert!(refusal.0.len() < 800, "{refusal}"),
    };
    // A name goes on the command line of a remote shell.
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "._-@:%".contains(it);
    assert!(
        hosts
            .names()
            .all(|name| !name.is_empty() && !name.starts_with('-') && name.chars().all(is_plain))
    );
    if hosts.count() > MOST_HOSTS {
        return;
    }
    for (ranks, host_count) in [(1, None), (7, None), (5, Some(2))] {
        let layouts = [Layout::OverHosts, Layout::OverEntries, Layout::RankForEach];
        let laid_out =
            layouts.into_iter().filter_map(|it| hosts.laid_out(it, ranks, host_count).ok()?);
        let placings = laid_out.map(|hosts| hosts.place(Some(ranks), None));
        for places in placings.chain([hosts.place(Some(ranks), host_count)]).flatten() {
            assert!(places.iter().flat_map(Place::ranks).eq(0..ranks));
        }
    }
}
