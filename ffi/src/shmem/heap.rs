//! The symmetric heap. Every PE makes the same calls, and so finds the same offsets.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Once;

use gasline_core::extension::{Heap, lock};
use gasline_core::raw::{AtomicOp, copy};

use super::collective::Member;
use super::job::Pe;
use super::team::TeamHandle;
use super::{Site, settings};
use crate::error::{fail, say};
use crate::strict;

/// The blocks that are allocated, as offsets.
pub struct Blocks {
    free: Heap,
    /// By their starts.
    live: BTreeMap<usize, Block>,
    /// From here on, nothing has ever been allocated.
    fresh_from: usize,
}

#[derive(Clone)]
struct Block {
    taken: Range<usize>,
    /// The bytes that were asked for.
    len: usize,
}

impl Blocks {
    pub fn new(len: usize) -> Self {
        Self { free: Heap::new(0..len), live: BTreeMap::new(), fresh_from: 0 }
    }

    /// Forgets every block.
    pub fn clear(&mut self) {
        std::mem::take(&mut self.live).into_values().for_each(|it| self.free.give_back(it.taken));
    }

    /// Whether a range lies within one block.
    pub fn holds(&self, offset: usize, len: usize) -> bool {
        let last = self.live.range(..=offset).next_back();
        last.is_some_and(|(start, block)| offset - start + len <= block.len)
    }

    fn add(&mut self, taken: Range<usize>, len: usize) -> usize {
        let start = taken.start;
        self.fresh_from = self.fresh_from.max(taken.end);
        self.live.insert(start, Block { taken, len });
        start
    }

    fn take(&mut self, len: usize, alignment: usize) -> Option<usize> {
        self.free.take(len, alignment).map(|taken| self.add(taken, len))
    }

    fn give_back(&mut self, offset: usize) {
        self.live.remove(&offset).into_iter().for_each(|block| self.free.give_back(block.taken));
    }
}

impl Member {
    /// A barrier, which returns the largest `len` that any PE has given. `detail` must be the same on all.
    fn agree(&self, len: usize, detail: usize) -> usize {
        let site = self.site;
        self.pe.contexts.default.quiet();
        let mut words = [len, detail, !detail].map(|word| word as u64);
        self.combine(&mut words, AtomicOp::Max);
        let [most, high, low] = words.map(|word| word as usize);
        if high != !low {
            fail(
                site,
                "the PEs give different blocks or alignments; all must make the same calls on the heap, in one order",
            );
        }
        if most != len && strict::is_on() {
            fail(
                site,
                format_args!(
                    "this PE asks for {len} bytes, and another for {most}; give all the same size"
                ),
            );
        }
        most
    }
}

impl Pe {
    fn address(&self, offset: usize) -> *mut u8 {
        (self.space.heap().start + offset) as *mut u8
    }

    /// Returns null. Many programs do not look for that, so one PE says why, once.
    fn refuse(&self, site: Site, cause: impl FnOnce() -> String) -> *mut c_void {
        static SAID: Once = Once::new();
        if self.runtime.rank() == 0 {
            SAID.call_once(|| say(&format!("{site} returns NULL: {}", cause())));
        }
        std::ptr::null_mut()
    }

    fn refuse_size(&self, site: Site, len: usize, blocks: &Blocks) -> *mut c_void {
        self.refuse(site, || {
            let remedy = match settings::heap_size() {
                Ok(Some(_)) => format!("raise or unset {}", settings::SIZE),
                _ => "run fewer PEs on a host, or raise GASLINE_MAX_SEGSIZE".into(),
            };
            format!(
                "{len} bytes do not fit the symmetric heap, whose largest free part has {} of its {}; {remedy}",
                blocks.free.largest_hole(),
                self.space.heap_len()
            )
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_allocate(
    count: usize,
    size: usize,
    alignment: usize,
    zeroed: bool,
    site: Site,
) -> *mut c_void {
    let pe = Pe::get(site);
    if count == 0 || size == 0 {
        return std::ptr::null_mut();
    }
    let member = Member::enter(TeamHandle::WORLD, site);
    // Odd, so that it matches no block that is being freed.
    let len = member.agree(count.saturating_mul(size), alignment << 1 | 1);
    if !alignment.is_power_of_two() || alignment > pe.space.alignment {
        let most = pe.space.alignment;
        return pe.refuse(site, || {
            format!("the alignment is {alignment}; give a power of two up to {most}")
        });
    }
    let mut blocks = lock(&pe.blocks);
    let fresh_from = blocks.fresh_from;
    let Some(offset) = blocks.take(len, alignment) else {
        return pe.refuse_size(site, len, &blocks);
    };
    drop(blocks);
    // To write pages that have never been used would only take their memory sooner.
    let used = len.min(fresh_from.saturating_sub(offset));
    if zeroed && used > 0 {
        // SAFETY: the block is in the heap, and no PE has its address until the barrier.
        unsafe { pe.address(offset).write_bytes(0, used) };
        member.barrier();
    }
    pe.address(offset).cast()
}

/// With a `len` of 0, it frees the block.
#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_reallocate(address: usize, len: usize, site: Site) -> *mut c_void {
    if address == 0 {
        return if len == 0 {
            std::ptr::null_mut()
        } else {
            gaslinei_shmem_allocate(1, len, 1, false, site)
        };
    }
    let pe = Pe::get(site);
    let member = Member::enter(TeamHandle::WORLD, site);
    let offset = address.wrapping_sub(pe.space.heap().start);
    let Some(old) = lock(&pe.blocks).live.get(&offset).cloned() else {
        fail(
            site,
            format_args!(
                "{address:#x} is not a block of the symmetric heap; give what shmem_malloc returned, and free it once"
            ),
        )
    };
    let len = member.agree(len, offset);
    let mut blocks = lock(&pe.blocks);
    if len == 0 {
        blocks.give_back(offset);
        return std::ptr::null_mut();
    }
    if let Some(taken) = blocks.free.resize(old.taken, len) {
        return pe.address(blocks.add(taken, len)).cast();
    }
    let Some(moved) = blocks.take(len, 1) else { return pe.refuse_size(site, len, &blocks) };
    blocks.give_back(offset);
    drop(blocks);
    // SAFETY: the new block is the larger, and no PE uses either between the barriers.
    unsafe { copy(pe.address(moved), pe.address(offset), old.len) };
    member.barrier();
    pe.address(moved).cast()
}
