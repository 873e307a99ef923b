//! Data that shows when it is stale, misplaced or cut short.

/// The byte at `index`. Seeds that are under 256 apart differ at every index.
#[inline]
pub fn byte(seed: u32, index: usize) -> u8 {
    ((index as u32).wrapping_mul(0x9e37_79b1) >> 24).wrapping_add(seed) as u8
}

pub fn fill(bytes: &mut [u8], seed: u32) {
    bytes.iter_mut().enumerate().for_each(|(index, place)| *place = byte(seed, index));
}

pub fn matches(bytes: &[u8], seed: u32) -> bool {
    bytes.iter().enumerate().fold(0, |wrong, (index, found)| wrong | (found ^ byte(seed, index)))
        == 0
}

#[test]
fn stale_shifted_and_changed_data_is_noticed() {
    let mut bytes = vec![0; 8192];
    fill(&mut bytes, 7);
    assert!(matches(&bytes, 7) && !matches(&bytes[..1], 8));
    assert!([1, 8, 256, 4096].iter().all(|shift| !matches(&bytes[*shift..], 7)));
    bytes[5000] ^= 1;
    assert!(!matches(&bytes, 7));
}
