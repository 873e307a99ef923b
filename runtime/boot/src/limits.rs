//! What this host and this process's control group allow.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{SysconfVar, sysconf};

use crate::Settings;
pub use crate::cpus::allowed_cpus;

/// The share of memory that segments may take by default. Programs need the rest.
const SEGMENT_SHARE: f64 = 0.8;

/// The largest segment that each of `ranks_on_host` ranks can attach at once, in whole pages.
pub fn max_segment_bytes(settings: &Settings, ranks_on_host: usize) -> usize {
    let ranks = ranks_on_host.max(1) as u64;
    let memory = memory_bytes();
    let wanted = match settings.max_segment {
        Some(limit) => limit.bytes_per_rank(memory, ranks).min(memory / ranks),
        None => (memory as f64 * SEGMENT_SHARE) as u64 / ranks,
    };
    let soft = |resource| getrlimit(resource).map_or(u64::MAX, |(soft, _)| soft);
    // The segments of a neighbourhood are one file in memory, and each of its ranks maps it all.
    let neighbours = settings.pshm_size.map_or(ranks, |size| ranks.min(size.max(1).into()));
    let file = mappable_bytes(soft(Resource::RLIMIT_AS)).min(soft(Resource::RLIMIT_FSIZE));
    // One that can hold a huge page starts on one, so its share of the file is whole ones.
    let (share, huge_page) = (file / neighbours, page_bytes() * page_bytes() / 8);
    let share = if share < huge_page { share } else { share - share % huge_page };
    (wanted.min(share) / page_bytes()).max(1) as usize * page_bytes() as usize
}

/// A rank's share of the memory that its host may pin, if the user has limited that.
pub fn max_pinned_bytes(settings: &Settings, ranks_on_host: usize) -> Option<usize> {
    Some(settings.max_pinned?.bytes_per_rank(memory_bytes(), ranks_on_host.max(1) as u64) as usize)
}

/// What segments may take of an address space of `limit` bytes: half of what was free when this
/// was first asked. Measuring once keeps the answer the same between a query and the attach.
fn mappable_bytes(limit: u64) -> u64 {
    static MAPPED: LazyLock<u64> = LazyLock::new(|| {
        let sizes = read_to_string("/proc/self/statm").unwrap_or_default();
        sizes.split(' ').next().and_then(|pages| pages.parse().ok()).unwrap_or(0) * page_bytes()
    });
    limit.saturating_sub(*MAPPED) / 2
}

fn page_bytes() -> u64 {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096) as u64
}

/// The memory that this process's job may use on this host: RAM, or a lower cgroup limit.
pub fn memory_bytes() -> u64 {
    let pages = sysconf(SysconfVar::_PHYS_PAGES).ok().flatten().unwrap_or(0) as u64;
    own_cgroups("memory")
        .iter()
        .flat_map(|group| [group.join("memory.max"), group.join("memory.limit_in_bytes")])
        .filter_map(|file| read_to_string(file).ok()?.trim().parse().ok())
        .fold(pages * page_bytes(), u64::min)
}

/// Whether this process may have any of the huge pages that hugetlbfs sets aside for it. The kernel
/// applies a cgroup's limit, and a choice of NUMA nodes, only as a page is touched, and by SIGBUS.
pub fn may_use_whole_pool() -> bool {
    let files = own_cgroups("hugetlb").into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let mut limits = files.filter(|file| {
        let name = file.file_name().to_string_lossy().into_owned();
        name.starts_with("hugetlb.")
            && (name.ends_with("B.max") || name.ends_with("B.limit_in_bytes"))
    });
    let read = |file: &Path| read_to_string(file).unwrap_or_default();
    let is_low = |text: String| text.trim().parse().is_ok_and(|most: u64| most < memory_bytes());
    let nodes = read("/sys/devices/system/node/has_memory".as_ref());
    let mut policy = libc::MPOL_DEFAULT;
    // SAFETY: it writes only the mode. A kernel with no NUMA refuses, and has no policies.
    unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, 0usize, 0usize, 0usize, 0usize)
    };
    !limits.any(|file| is_low(read(&file.path())))
        && read("/proc/self/status".as_ref()).contains(&format!("Mems_allowed_list:\t{nodes}"))
        && policy == libc::MPOL_DEFAULT
}

/// How many CPUs' worth of time a cgroup allows this process's job, if one limits it.
pub fn cpu_quota() -> Option<f64> {
    let quota_of = |group: &PathBuf| {
        let read = |name| read_to_string(group.join(name)).ok();
        let text = read("cpu.max")
            .or_else(|| Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?))?;
        let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
        Some(numbers.next()?? as f64 / numbers.next()?? as f64)
    };
    own_cgroups("cpu").iter().filter_map(quota_of).reduce(f64::min)
}

fn own_cgroups(controller: &str) -> Vec<PathBuf> {
    let read = |file| read_to_string(file).unwrap_or_default();
    cgroups(controller, &read("/proc/self/cgroup"), &read("/proc/self/mountinfo"))
}

/// The directories of a process's groups and their visible ancestors, in cgroup v1 and v2.
fn cgroups(controller: &str, memberships: &str, mounts: &str) -> Vec<PathBuf> {
    let names = |list: &str| list.split(',').any(|name| name == controller);
    let groups_under = |mount: &str| {
        let (place, filesystem) = mount.split_once(" - ")?;
        let mut place = place.split(' ').skip(3);
        let (root, point) = (place.next()?, Path::new(place.next()?));
        let unified = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => true,
            ["cgroup", _, options] if names(options) => false,
            _ => return None,
        };
        let path = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            (if unified { controllers.is_empty() } else { names(controllers) }).then_some(path)
        })?;
        let inside = Path::new(path).strip_prefix(root).unwrap_or(Path::new(""));
        Some(inside.ancestors().map(|group| point.join(group)).collect::<Vec<_>>())
    };
    mounts.lines().filter_map(groups_under).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_found_in_both_versions_and_in_containers() {
        let v2 = "30 23 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw";
        assert_eq!(cgroups("memory", "0::/a/b", v2), ["/cg/a/b", "/cg/a", "/cg"].map(Path::new));
        let v1 = "1 2 0:3 /box /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
                  1 2 0:4 /box /cg/mem rw - cgroup cgroup rw,memory";
        let own = "5:cpu,cpuacct:/box\n4:memory:/box/job";
        assert_eq!(cgroups("memory", own, v1), ["/cg/mem/job", "/cg/mem"].map(Path::new));
        assert_eq!(cgroups("cpu", own, v1), [Path::new("/cg/cpu")]);
    }

    #[test]
    fn segments_fit_in_memory_together() {
        let huge = Settings { max_segment: "900T".parse().ok(), ..Settings::default() };
        for settings in [Settings::default(), huge] {
            let bytes = max_segment_bytes(&settings, 3) as u64;
            assert!(bytes.is_multiple_of(page_bytes()) && 3 * bytes <= memory_bytes());
        }
    }
}
