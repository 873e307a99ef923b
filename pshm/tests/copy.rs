//! `copy` gives what `memmove` does, however it cuts its work.

#[test]
fn copies_of_every_kind_of_length_and_distance_are_exact() {
    let original = Vec::from_iter((0..200_000u32).map(|at| (at % 251) as u8));
    for len in (0..=66).chain([2048, 2049, 4096, 8192, 8193, 30_000]) {
        for distance in [0, 1, 16, 31, 32, 2048, 4096 + 16, 8 * 4096 + 16, 50_000] {
            for (from, to) in
                [(100, 100 + distance), (100 + distance, 100), (70_000, 70_000 + 32 - distance)]
            {
                let mut expected = original.clone();
                let mut memory = original.clone();
                expected.copy_within(from..from + len, to);
                let base = memory.as_mut_ptr();
                // SAFETY: `copy_within` has checked both ranges.
                unsafe { gasline_pshm::copy(base.add(to), base.add(from), len) };
                assert!(memory == expected, "{len} bytes from {from} to {to}");
            }
        }
    }
}
