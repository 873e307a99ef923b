//! The largest segment that a rank reports can be attached, whatever limits it.

use gasline_tests::{Ended, Job};

use crate::{UDP, ranks};

const SIZES: [u32; 3] = [1, 2, 12];

/// The size in MiB that every one of `count` ranks attached, at the least.
#[track_caller]
fn attached(ended: &Ended, count: u32) -> u32 {
    ended.succeeded().printed("attached", count as usize);
    ended.stdout.split_whitespace().filter_map(|word| word.parse().ok()).min().unwrap()
}

fn under(limit: &str, job: Job) -> Ended {
    job.under(["prlimit", limit]).run()
}

#[test]
fn the_limit_on_file_size_is_shared_by_a_neighbourhood() {
    let limit = &format!("--fsize={}", 240 << 20);
    for count in SIZES {
        assert_eq!(attached(&under(limit, ranks(count, "attach most")), count), 240 / count);
    }
    assert_eq!(attached(&under(limit, ranks(2, "attach most").flags(UDP)), 2), 240);
    under("--fsize=65536", ranks(2, "attach most")).exited(1).said(&["ulimit -f"]);
}

#[test]
fn the_limit_on_address_space_allows_for_what_is_mapped() {
    let limit = &format!("--as={}", 4u64 << 30);
    for count in SIZES {
        let most = attached(&under(limit, ranks(count, "attach most after-mapping 3G")), count);
        assert!((128..512).contains(&(most * count)), "{count} ranks attached {most} MiB each");
    }
}

#[test]
fn the_limit_on_data_does_not_count_segments() {
    for count in SIZES {
        let job = ranks(count, "attach most").env("GASLINE_MAX_SEGSIZE", "768M/H");
        assert_eq!(attached(&under(&format!("--data={}", 256 << 20), job), count), 768 / count);
    }
}

#[test]
fn a_control_groups_limit_is_shared_by_a_host() {
    // In a mount namespace of the job's own, plain files stand in for each hierarchy's root.
    let script = r#"for root in $(findmnt -nt cgroup,cgroup2 -o TARGET); do
            mount -t tmpfs limits $root && echo $((600 << 20)) >$root/memory.max
        done && exec "$@""#;
    for count in SIZES {
        let job = ranks(count, "attach most").under(["unshare", "-m", "bash", "-c", script, "sh"]);
        assert_eq!(attached(&job.run(), count), 480 / count);
    }
}
