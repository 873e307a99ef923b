//! Blocking collectives in which each member's block has its own length. Each passes the lengths
//! as its plain form would pass a word, and then the blocks along the same way.

use bytemuck::{Pod, zeroed_vec};

use super::plan::{Blocks, MAX_BUNDLED, Plan};
use super::{Call, Collectives, Name, Team};
use crate::event::Waiter;
use crate::layout::Piece;
use crate::{Rank, Result};

const WORD: Blocks<'_> = Blocks::Equal(size_of::<usize>());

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

/// The offsets in bytes of blocks with these numbers of elements, and then their end.
fn offsets<T>(lengths: &[usize]) -> Vec<usize> {
    let ends = lengths.iter().scan(0, |end, len| {
        *end += len * size_of::<T>();
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

fn split<T: Pod>(mut all: &[T], lengths: &[usize]) -> Vec<Vec<T>> {
    let block = |len: &usize| all.split_off(..*len).expect("it has their total").to_vec();
    lengths.iter().map(block).collect()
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

    /// Only the root gets the blocks.
    pub fn gather<T: Pod>(self, root: Rank, mine: &[T]) -> Result<Option<Vec<Vec<T>>>> {
        let call = Call::varying::<T>(Name::Gather, self.team, root)?;
        let mut lengths = vec![0; self.size()];
        let own = [mine.len()];
        let words = buffers(&mut lengths, &own);
        // SAFETY: there is a word for each member.
        unsafe { self.run(call, |plan| plan.gather(root, words, WORD, true)) }?;
        let is_root = self.team.rank() == root;
        let offsets = offsets::<T>(&lengths);
        let mut all = zeroed_vec(if is_root { lengths.iter().sum() } else { 0 });
        let blocks = buffers(&mut all, mine);
        // SAFETY: the root has room for the lengths that the offsets come from.
        unsafe { self.run(call, |plan| plan.gather(root, blocks, Blocks::At(&offsets), false)) }?;
        Ok(is_root.then(|| split(&all, &lengths)))
    }

    pub fn allgather<T: Pod>(self, mine: &[T]) -> Result<Vec<Vec<T>>> {
        let call = Call::varying::<T>(Name::Allgather, self.team, 0)?;
        let mut lengths = vec![0; self.size()];
        let own = [mine.len()];
        let words = buffers(&mut lengths, &own);
        // SAFETY: there is a word for each member.
        unsafe { self.run(call, |plan| plan.allgather(words, WORD)) }?;
        let mut all = zeroed_vec(lengths.iter().sum());
        let offsets = offsets::<T>(&lengths);
        let blocks = buffers(&mut all, mine);
        // SAFETY: there is room for the lengths that the offsets come from.
        unsafe { self.run(call, |plan| plan.allgather(blocks, Blocks::At(&offsets))) }?;
        Ok(split(&all, &lengths))
    }

    /// The root gives a block for each member, and the others none.
    pub fn scatter<T: Pod>(self, root: Rank, blocks: &[&[T]]) -> Result<Vec<T>> {
        let call = Call::varying::<T>(Name::Scatter, self.team, root)?;
        assert!(self.team.rank() != root || blocks.len() == self.size());
        let given = Vec::from_iter(blocks.iter().map(|block| block.len()));
        let mut kept = vec![0; self.size()];
        let rank = self.team.rank() as usize;
        let words = buffers(&mut kept[rank..], &given);
        // SAFETY: a member stands only for itself and later ones, and the root has every word.
        unsafe { self.run(call, |plan| plan.scatter(root, words, WORD, true)) }?;
        let lengths = if rank == root as usize { &given } else { &kept };
        let mut mine = zeroed_vec(lengths[rank]);
        let all = blocks.concat();
        let offsets = offsets::<T>(lengths);
        let blocks = buffers(&mut mine, &all);
        // SAFETY: both have the lengths that the offsets come from.
        unsafe { self.run(call, |plan| plan.scatter(root, blocks, Blocks::At(&offsets), false)) }?;
        Ok(mine)
    }

    /// Takes a block for each member.
    pub fn all_to_all<T: Pod>(self, blocks: &[&[T]]) -> Result<Vec<Vec<T>>> {
        assert_eq!(blocks.len(), self.size());
        let call = Call::varying::<T>(Name::AllToAll, self.team, 0)?;
        // Each length goes with its sender's longest, so that all learn the longest of all.
        let longest = blocks.iter().map(|block| block.len()).max().unwrap_or(0);
        let told = Vec::from_iter(blocks.iter().map(|block| [block.len(), longest]));
        let mut heard = vec![[0; 2]; self.size()];
        let words = buffers(&mut heard, &told);
        // SAFETY: both have two words for each member.
        unsafe { self.run(call, |plan| plan.all_to_all_equal(words, size_of::<[usize; 2]>())) }?;
        let longest = heard.iter().map(|[_, longest]| *longest).max().unwrap_or(0);
        if longest * size_of::<T>() <= MAX_BUNDLED {
            let [mut padded, mut all] = [(); 2].map(|()| zeroed_vec::<T>(self.size() * longest));
            for (index, block) in blocks.iter().enumerate() {
                padded[index * longest..][..block.len()].copy_from_slice(block);
            }
            let both = buffers(&mut all, &padded);
            let block = longest * size_of::<T>();
            // SAFETY: both have a block of that size for each member.
            unsafe { self.run(call, |plan| plan.all_to_all_equal(both, block)) }?;
            let block =
                |(index, [len, _]): (usize, [usize; 2])| all[index * longest..][..len].to_vec();
            return Ok(heard.into_iter().enumerate().map(block).collect());
        }
        let piece =
            |start: *const T, len| Piece { address: start as usize, len: len * size_of::<T>() };
        let mut received: Vec<Vec<T>> = heard.iter().map(|[len, _]| zeroed_vec(*len)).collect();
        let to = Vec::from_iter(received.iter_mut().map(|it| piece(it.as_mut_ptr(), it.len())));
        let from = Vec::from_iter(blocks.iter().map(|it| piece(it.as_ptr(), it.len())));
        // SAFETY: each destination is a vector of its own.
        unsafe { self.run(call, |plan| plan.all_to_all(&to, &from)) }?;
        Ok(received)
    }
}
