//! Records that have come by a stream and wait to be handled.

use gasline_pshm::Record;

/// Laid out as in a ring: each record follows its 8-byte length, which is aligned to 16.
#[derive(Default)]
pub struct Arrivals(Vec<u128>);

/// A buffer that a burst has grown past this is given back.
const KEPT_BYTES: usize = 1 << 20;

fn words_for(len: usize) -> usize {
    (8 + len).div_ceil(16)
}

impl Arrivals {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, record: &[u8]) {
        let start = self.0.len();
        self.0.resize(start + words_for(record.len()), 0);
        let (len, rest) = bytemuck::cast_slice_mut::<_, u8>(&mut self.0[start..]).split_at_mut(8);
        len.copy_from_slice(&(record.len() as u64).to_ne_bytes());
        rest[..record.len()].copy_from_slice(record);
    }

    pub fn for_each(&mut self, mut take: impl FnMut(Record)) {
        let mut rest = &mut self.0[..];
        while let Some(first) = rest.first() {
            let len = bytemuck::cast_ref::<_, [u64; 2]>(first)[0] as usize;
            let (words, after) = rest.split_at_mut(words_for(len));
            take(Record { bytes: words.as_mut_ptr().cast::<u8>().wrapping_add(8), len });
            rest = after;
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
        self.0.shrink_to(KEPT_BYTES / 16);
    }
}
