//! Where a rank's memory and its progress thread are.

use std::fs::{read_dir, read_to_string};

use crate::support::{Job, SEGMENT, kibibytes_in};

/// Prints how much of the neighbours' segments this rank reaches through huge pages.
pub fn huge_pages(job: &Job) {
    for view in job.runtime.attached_segments() {
        assert!(view.local.is_multiple_of(2 << 20));
    }
    (0..job.size).for_each(|rank| _ = job.get(rank, 0, SEGMENT));
    let total = |name| kibibytes_in("/proc/self/smaps_rollup", name) >> 10;
    println!("huge {} MiB", total("ShmemPmdMapped:"));
    println!("pooled {} MiB", total("Shared_Hugetlb:") + total("Private_Hugetlb:"));
}

/// For a rank with no neighbour: its segment is private, and asks for huge pages.
pub fn lone_pages(job: &Job) {
    let maps = read_to_string("/proc/self/smaps").unwrap();
    let (_, own) = maps.split_once(&format!("\n{:x}-", job.address(job.rank, 0))).unwrap();
    assert_eq!(own.split(' ').nth(1), Some("rw-p"));
    assert!(own.lines().find(|line| line.starts_with("VmFlags:")).unwrap().contains(" hg"));
}

/// For ranks that are bound, with no processor to spare.
pub fn numa(_: &Job) {
    let maps = read_to_string("/proc/self/numa_maps").unwrap();
    let is_placed = |line: &&str| line.contains("gasline-queues") && line.contains(" prefer:");
    assert!(maps.lines().any(|line| is_placed(&line)), "{maps}");
    let cpus = read_dir("/proc/self/task").unwrap().map(|task| {
        let status = read_to_string(task.unwrap().path().join("status")).unwrap();
        status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap().to_owned()
    });
    let cpus = Vec::from_iter(cpus);
    assert!(cpus.len() == 2 && cpus[0] == cpus[1], "{cpus:?}");
}
