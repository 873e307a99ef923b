//! Making mappings while other threads make theirs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gasline_pshm::{Mapping, page_size};

use crate::ranks;

#[test]
fn a_mapping_that_is_refused_unmaps_no_other_threads_memory() {
    // No pool has this much. The other mapping is as large, so that it fits no other gap.
    const LEN: usize = 1 << 40;
    let rank = ranks(1)[0];
    let is_over = AtomicBool::new(false);
    let is_mapped = |mapping: &Mapping| {
        // SAFETY: with this flag it does nothing but fail for memory that is not mapped.
        unsafe { libc::msync(mapping.base().cast(), page_size(), libc::MS_ASYNC) == 0 }
    };
    let lost = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                assert!(rank.map_pooled_segments(LEN).is_none());
            }
        });
        let is_lost = |_: &u32| {
            let mapping = Mapping::private(LEN / 2).unwrap();
            !(0..8).all(|_| is_mapped(&mapping))
        };
        let lost = (0..20_000).find(is_lost);
        is_over.store(true, Relaxed);
        lost
    });
    assert_eq!(lost, None);
}
