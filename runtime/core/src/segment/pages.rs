//! Which pages a segment is made of.

use gasline_pshm::{Mapping, huge_page_size, segment_alignment};

use super::Segments;
use crate::collective::Team;
use crate::{Error, Result};

/// The offsets of segments with these sizes in one mapping, and its length.
pub(super) fn lay_out(sizes: impl Iterator<Item = usize>) -> (Vec<usize>, usize) {
    let mut end: usize = 0;
    let place = |size| {
        let start =
            end.next_multiple_of(if size >= huge_page_size() { huge_page_size() } else { 1 });
        end = start + size;
        start
    };
    let offsets = sizes.map(place).collect();
    (offsets, end.max(segment_alignment()))
}

impl Segments {
    /// Collective over `world`: maps the `len` bytes of the neighbourhood's segments. The inner error is
    /// this rank's alone.
    pub(super) fn map_attached(&self, world: &Team, len: usize) -> Result<Result<Mapping>> {
        let pshm = &self.transport.shm.pshm;
        // With `Some(true)` the pages are all placed at once, so that a refusal is only an error.
        let is_safe = || self.settings.huge_pages.is_some() || gasline_boot::may_use_whole_pool();
        let is_wanted = self.settings.huge_pages != Some(false);
        let pooled =
            is_wanted.then(|| pshm.map_pooled_segments(len)).flatten().filter(|_| is_safe());
        let all = self.allgather(world, &[u8::from(pooled.is_some())])?;
        let is_agreed = self.transport.topology.neighbours.iter().all(|it| all[*it as usize] == 1);
        if let Some(mapping) = pooled.filter(|_| is_agreed) {
            return Ok(Ok(mapping));
        }
        pshm.release_pool();
        let refused = |error| Error::resource(format!("cannot map {len} bytes: {error}"));
        Ok(pshm.map_segments(len).map_err(refused))
    }

    /// For a new mapping, of which this rank owns `len` bytes at `offset`.
    pub(super) fn use_huge_pages(
        &self,
        mapping: &Mapping,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        if self.settings.huge_pages != Some(false) {
            mapping.ask_for_huge_pages();
        }
        let whole =
            if self.settings.huge_pages == Some(true) { len - len % huge_page_size() } else { 0 };
        mapping.insist_on_huge_pages(offset..offset + whole).map_err(|error| {
            Error::resource(format!(
                "GASLINE_HUGE_PAGES=1, but {whole} bytes of huge pages cannot be had: {error}; that \
                 needs the memory to be free, Linux 6.1, and transparent huge pages that are not \
                 denied; ask for a smaller segment, or unset it"
            ))
        })
    }
}
