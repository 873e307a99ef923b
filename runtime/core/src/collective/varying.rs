//! Blocking collectives in which each member's block has its own length. Each passes the lengths
//! as its plain form would pass a word, and then the blocks along the same way.
//!
//! Where every member hears from every other, short blocks go with their lengths, so that one round
//! does. A gather or a scatter has no need of that, since its two steps overlap.

use bytemuck::{Pod, Zeroable};
use gasline_pshm::copy;

use super::landing::{Joined, Landing, make_room};
use super::plan::{Blocks, MAX_BUNDLED, Plan};
use super::{Call, Collectives, Name, Team};
use crate::event::Waiter;
use crate::layout::Piece;
use crate::{Rank, Result, profile};

const WORD: Blocks<'_> = Blocks::Equal(size_of::<usize>());

/// The most bytes that go with a length.
const SHORT: usize = 48;

/// Announces a block, and holds it if it is short.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Notice {
    len: usize,
    /// The bytes of its sender's longest block, so that all learn the longest of all.
    longest: usize,
    bytes: [u8; SHORT],
}

impl Notice {
    fn new<T: Pod>(block: &[T], longest: usize) -> Self {
        let mut notice = Self { len: block.len(), longest, bytes: [0; SHORT] };
        if (1..=SHORT).contains(&size_of_val(block)) {
            notice.bytes[..size_of_val(block)].copy_from_slice(bytemuck::cast_slice(block));
        }
        notice
    }
}

/// One of a team's members, about to make such a call.
#[derive(Clone, Copy)]
#[doc(hidden)]
pub struct Varying<'a> {
    pub collectives: &'static Collectives,
    pub team: &'a Team,
    pub waiter: &'a dyn Waiter,
}

fn buffers<T>(destination: &mut [T], source: &[T]) -> (*mut u8, *const u8) {
    (destination.as_mut_ptr().cast(), source.as_ptr().cast())
}

fn piece<T>(block: &[T]) -> Piece {
    Piece { address: block.as_ptr() as usize, len: size_of_val(block) }
}

/// The offsets of blocks of these sizes, and then their end.
fn offsets(sizes: impl Iterator<Item = usize>) -> Vec<usize> {
    let ends = sizes.scan(0, |end, size| {
        *end += size;
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

/// # Safety
/// Each piece is writable, and `source` gives as many readable bytes for its index.
unsafe fn fill(pieces: &[Piece], source: impl Fn(usize) -> *const u8) {
    for (index, piece) in pieces.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { copy(piece.address as *mut u8, source(index), piece.len) };
    }
}

impl Varying<'_> {
    /// # Safety
    /// The plan keeps within buffers that outlast this call.
    unsafe fn run(self, call: Call, build: impl FnOnce(&mut Plan<'_>)) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.collectives.run(self.team, call, self.waiter, build) }
    }

    fn size(self) -> usize {
        self.team.size() as usize
    }

    /// Whether no member passes on another's block, so that blocks need not lie end to end.
    fn is_flat(self) -> bool {
        self.team.place.top.len() == self.size()
    }

    /// Runs a plan that collects a block from each member, in `pieces` of the `landing`.
    ///
    /// # Safety
    /// The plan fills the blocks of the destination that it is given, and has a valid source.
    unsafe fn collect<T>(
        self,
        call: Call,
        landing: &impl Landing<T>,
        pieces: &[Piece],
        build: impl FnOnce(&mut Plan<'_>, *mut u8, Blocks<'_>),
    ) -> Result<()> {
        let first = pieces[0].address as *mut u8;
        // SAFETY: the caller's promise, and each destination has room for the pieces.
        unsafe {
            if self.is_flat() {
                return self.run(call, |plan| build(plan, first, Blocks::Apart(pieces)));
            }
            let offsets = offsets(pieces.iter().map(|piece| piece.len));
            if landing.is_joined() {
                return self.run(call, |plan| build(plan, first, Blocks::At(&offsets)));
            }
            let mut joined = Vec::<u8>::new();
            let all = make_room(&mut joined, offsets[pieces.len()]).address as *mut u8;
            self.run(call, |plan| build(plan, all, Blocks::At(&offsets)))?;
            fill(pieces, |index| all.add(offsets[index]));
        }
        Ok(())
    }

    /// Lands the blocks that `notices` announce. Unless all are short, `receive` fills their pieces,
    /// and is told the bytes of the longest.
    ///
    /// # Safety
    /// `receive` does fill them, and the notices are of `T`s.
    unsafe fn land<T, L: Landing<T>>(
        notices: &[Notice],
        landing: &mut L,
        receive: impl FnOnce(&L, &[Piece], usize) -> Result<()>,
    ) -> Result<()> {
        let lengths = Vec::from_iter(notices.iter().map(|notice| notice.len));
        let longest = notices.iter().map(|notice| notice.longest).max().unwrap_or(0);
        let pieces = landing.make_room(&lengths);
        if longest <= SHORT {
            // SAFETY: no piece is longer than a notice's bytes.
            unsafe { fill(&pieces, |index| notices[index].bytes.as_ptr()) };
        } else {
            receive(landing, &pieces, longest)?;
        }
        // SAFETY: the caller's promise.
        unsafe { landing.set_filled(lengths) };
        Ok(())
    }

    /// Only the root's `landing` is used.
    pub fn gather<T: Pod>(
        self,
        root: Rank,
        mine: &[T],
        landing: &mut impl Landing<T>,
    ) -> Result<()> {
        let call = Call::varying::<T>(Name::Gather, self.team, root)?;
        profile::note_bytes(|| size_of_val(mine));
        let mut lengths = vec![0; self.size()];
        let own = [mine.len()];
        let words = buffers(&mut lengths, &own);
        // SAFETY: there is a word for each member.
        unsafe { self.run(call, |plan| plan.gather(root, words, WORD, true)) }?;
        let gather = |plan: &mut Plan<'_>, destination, blocks: Blocks<'_>| {
            plan.gather(root, (destination, mine.as_ptr().cast()), blocks, false);
        };
        if self.team.rank() != root {
            let offsets = offsets(lengths.iter().map(|len| len * size_of::<T>()));
            let nowhere = std::ptr::null_mut();
            // SAFETY: only the root has a destination.
            return unsafe { self.run(call, |plan| gather(plan, nowhere, Blocks::At(&offsets))) };
        }
        let pieces = landing.make_room(&lengths);
        // SAFETY: a gather fills the root's destination.
        unsafe {
            self.collect(call, landing, &pieces, gather)?;
            landing.set_filled(lengths);
        }
        Ok(())
    }

    pub fn allgather<T: Pod>(self, mine: &[T], landing: &mut impl Landing<T>) -> Result<()> {
        let call = Call::varying::<T>(Name::Allgather, self.team, 0)?;
        profile::note_bytes(|| size_of_val(mine));
        let told = [Notice::new(mine, size_of_val(mine))];
        let mut heard = vec![Notice::zeroed(); self.size()];
        let notices = buffers(&mut heard, &told);
        let allgather = |plan: &mut Plan<'_>, destination, blocks: Blocks<'_>| {
            plan.allgather((destination, mine.as_ptr().cast()), blocks);
        };
        // SAFETY: there is a notice for each member, and an allgather fills its destination.
        unsafe {
            self.run(call, |plan| plan.allgather(notices, Blocks::Equal(size_of::<Notice>())))?;
            Self::land(&heard, landing, |landing, pieces, _| {
                self.collect(call, landing, pieces, allgather)
            })
        }
    }

    /// Gives every member the root's `values`, or nothing if it has none. The root's own result is
    /// empty.
    pub fn broadcast(self, root: Rank, values: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        const ABSENT: usize = usize::MAX;
        let call = Call::varying::<u8>(Name::Broadcast, self.team, root)?;
        profile::note_bytes(|| values.map_or(0, <[u8]>::len));
        let values = values.filter(|_| self.team.rank() == root);
        let absent = Notice { len: ABSENT, ..Notice::zeroed() };
        let mut notice = values.map_or(absent, |values| Notice::new(values, values.len()));
        let at = (&raw mut notice).cast();
        // SAFETY: that is the size of the buffer.
        unsafe { self.run(call, |plan| plan.broadcast(root, at, at, size_of::<Notice>())) }?;
        let mut received = Vec::new();
        // The root's destination is its source, so it is not written.
        let broadcast = |Piece { address, len }| {
            let at = address as *mut u8;
            // SAFETY: the piece is the root's values, or room for them.
            unsafe { self.run(call, |plan| plan.broadcast(root, at, at, len)) }
        };
        match values {
            _ if notice.len == ABSENT => return Ok(None),
            Some(values) if values.len() <= SHORT => {}
            Some(values) => broadcast(piece(values))?,
            // SAFETY: a broadcast fills its destination.
            None => unsafe {
                let landing = &mut Joined::new(&mut received);
                Self::land(&[notice], landing, |_, pieces, _| broadcast(pieces[0]))?;
            },
        }
        Ok(Some(received))
    }

    /// The root gives a block for each member, and the others none.
    pub fn scatter<T: Pod>(self, root: Rank, blocks: &[&[T]]) -> Result<Vec<T>> {
        let call = Call::varying::<T>(Name::Scatter, self.team, root)?;
        profile::note_bytes(|| blocks.iter().map(|block| size_of_val(*block)).sum());
        let is_root = self.team.rank() == root;
        assert!(!is_root || blocks.len() == self.size());
        let given = Vec::from_iter(blocks.iter().map(|block| block.len()));
        let mut kept = vec![0; self.size()];
        let rank = self.team.rank() as usize;
        let words = buffers(&mut kept[rank..], &given);
        // SAFETY: a member stands only for itself and later ones, and the root has every word.
        unsafe { self.run(call, |plan| plan.scatter(root, words, WORD, true)) }?;
        let lengths = if is_root { &given } else { &kept };
        let mut mine = Vec::<T>::new();
        let destination = make_room(&mut mine, lengths[rank]).address as *mut u8;
        let scatter = |source: *const T, blocks: Blocks<'_>| {
            let buffers = (destination, source.cast());
            // SAFETY: the root's source has the blocks, and the destination has room for one.
            unsafe { self.run(call, |plan| plan.scatter(root, buffers, blocks, false)) }
        };
        if is_root && self.is_flat() {
            let pieces = Vec::from_iter(blocks.iter().map(|block| piece(block)));
            scatter(std::ptr::null(), Blocks::Apart(&pieces))?;
        } else {
            let offsets = offsets(lengths.iter().map(|len| len * size_of::<T>()));
            scatter(blocks.concat().as_ptr(), Blocks::At(&offsets))?;
        }
        // SAFETY: the scatter has filled it.
        unsafe { mine.set_len(lengths[rank]) };
        Ok(mine)
    }

    /// Takes a block for each member.
    pub fn all_to_all<T: Pod>(self, blocks: &[&[T]], landing: &mut impl Landing<T>) -> Result<()> {
        assert_eq!(blocks.len(), self.size());
        let call = Call::varying::<T>(Name::AllToAll, self.team, 0)?;
        profile::note_bytes(|| blocks.iter().map(|block| size_of_val(*block)).sum());
        let sources = Vec::from_iter(blocks.iter().map(|block| piece(block)));
        let longest = sources.iter().map(|source| source.len).max().unwrap_or(0);
        let told = Vec::from_iter(blocks.iter().map(|block| Notice::new(block, longest)));
        let mut heard = vec![Notice::zeroed(); self.size()];
        let notices = buffers(&mut heard, &told);
        // SAFETY: both have a notice for each member, and each end of a block has its length.
        unsafe {
            self.run(call, |plan| plan.all_to_all_equal(notices, size_of::<Notice>()))?;
            Self::land(&heard, landing, |_, pieces, longest| {
                if longest <= MAX_BUNDLED && !self.is_flat() {
                    return self.all_to_all_padded(call, pieces, &sources, longest);
                }
                self.run(call, |plan| plan.all_to_all(pieces, &sources))
            })
        }
    }

    /// Pads every block to the `longest`, so that they can be forwarded in bundles.
    ///
    /// # Safety
    /// The pieces are valid, and none is longer.
    unsafe fn all_to_all_padded(
        self,
        call: Call,
        destinations: &[Piece],
        sources: &[Piece],
        longest: usize,
    ) -> Result<()> {
        let mut padded = vec![0u8; self.size() * longest];
        let mut received = padded.clone();
        // SAFETY: the caller's promise, and both vectors have a longest block for each member.
        unsafe {
            for (room, source) in padded.chunks_mut(longest).zip(sources) {
                copy(room.as_mut_ptr(), source.address as *const u8, source.len);
            }
            let both = buffers(&mut received, &padded);
            self.run(call, |plan| plan.all_to_all_equal(both, longest))?;
            fill(destinations, |index| received[index * longest..].as_ptr());
        }
        Ok(())
    }
}
