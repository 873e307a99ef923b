//! Source buffers that change before the client has seen their local completion.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hasher};

use gasline_core::extension::profile::{self, Site};
use gasline_core::raw::{Piece, copy};

use crate::error::fail_at;

/// A thread that never waits for its implicit operations has only so many of them checked.
const MOST_IMPLICIT: usize = 4096;

pub struct Source {
    pieces: Vec<Piece>,
    digest: Option<u64>,
    site: Option<&'static Site>,
}

/// Each with the categories whose completion frees it.
type Implicit = Vec<(u32, Source)>;

thread_local! {
    /// Those of this thread's implicit operations; and in an access region, those from before it.
    static IMPLICIT: RefCell<[Implicit; 2]> = const { RefCell::new([Vec::new(), Vec::new()]) };
}

/// None if some of the memory is not mapped.
fn digest(pieces: &[Piece]) -> Option<u64> {
    let mut mapped = 0..0;
    let mut hasher = DefaultHasher::new();
    let mut buffer = [0; 1024];
    for &Piece { address, len } in pieces {
        let end = address.checked_add(len)?;
        if !(mapped.contains(&address) && end <= mapped.end) {
            // SAFETY: it only asks.
            let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
            mapped = address - address % page..end.checked_next_multiple_of(page)?;
            // SAFETY: with this flag it does nothing but fail for memory that is not mapped.
            (unsafe { libc::msync(mapped.start as _, mapped.len(), libc::MS_ASYNC) } == 0)
                .then_some(())?;
        }
        for at in (address..end).step_by(buffer.len()) {
            let len = buffer.len().min(end - at);
            // SAFETY: the bytes are mapped, and `copy` tolerates races.
            unsafe { copy(buffer.as_mut_ptr(), at as *const u8, len) };
            hasher.write(&buffer[..len]);
        }
    }
    Some(hasher.finish())
}

impl Source {
    /// That of the current call, unless it is empty.
    pub fn new(mut pieces: Vec<Piece>) -> Option<Self> {
        pieces.retain(|piece| piece.len > 0);
        (!pieces.is_empty()).then(|| Self {
            digest: digest(&pieces),
            pieces,
            site: profile::current(),
        })
    }

    /// Ends the job if it has changed.
    pub fn check(&self) {
        self.check_or("wait for that first, or give GEX_EVENT_NOW");
    }

    /// The same, with another `remedy`.
    pub fn check_or(&self, remedy: &str) {
        let now = digest(&self.pieces);
        if now != self.digest {
            let fate = if now.is_none() { "was freed" } else { "changed" };
            let address = self.pieces[0].address;
            fail_at(
                self.site,
                format_args!(
                    "the source buffer at {address:#x} {fate} before local completion; {remedy}"
                ),
            );
        }
    }

    pub fn add_to_implicit(self, categories: u32) {
        with_implicit(|[current, _]| {
            current.extend((current.len() < MOST_IMPLICIT).then_some((categories, self)));
        });
    }
}

/// A thread that is ending has none.
fn with_implicit<T: Default>(body: impl FnOnce(&mut [Implicit; 2]) -> T) -> T {
    IMPLICIT.try_with(|implicit| body(&mut implicit.borrow_mut())).unwrap_or_default()
}

/// For a thread that has found its implicit operations in `categories` complete.
#[cold]
pub fn check_implicit(categories: u32) {
    let done: Vec<_> = with_implicit(|[current, _]| {
        current.extract_if(.., |(own, _)| *own & categories != 0).collect()
    });
    done.iter().for_each(|(_, source)| source.check());
}

pub fn begin_region() {
    if super::is_on() {
        with_implicit(|both| both.swap(0, 1));
    }
}

/// Returns those of the region's operations.
pub fn end_region() -> Vec<Source> {
    with_implicit(|[current, outside]| {
        let region = std::mem::replace(current, std::mem::take(outside));
        region.into_iter().map(|(_, source)| source).collect()
    })
}
