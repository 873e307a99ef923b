//! Where a rank's memory and its progress thread are.

use std::fs::{read_dir, read_to_string};

use crate::support::{Job, SEGMENT, kibibytes_in};

/// Prints how much of the neighbours' segments this rank reaches through huge pages.
pub fn huge_pages(job: &Job) {
    for view in job.runtime.attached_segments() {
        assert!(view.local.is_multiple_of(2 << 20));
    }
    (0..job.size).for_each(|rank| _ = job.get(rank, 0, SEGMENT));
    println!("huge {} MiB", kibibytes_in("/proc/self/smaps_rollup", "ShmemPmdMapped:") >> 10);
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
