//! Locks that are first come, first served: the queue of Mellor-Crummey and Scott.
//!
//! A lock is a `long` on every PE, in two halves. The *tail* on one PE, the lock's home, names the last
//! to have asked. Each PE's *node* says whether it is in the queue, and who follows it. A PE waits on
//! its own node, until the one before it writes there.
//!
//! To leave takes no round trip. The holder closes its node, and tells the follower that is linked
//! there, or else clears the tail if that still names it. It does not wait to hear whether it did. A
//! follower that has yet to link itself finds the node closed, or opened for a later turn, and so knows
//! that it has the lock. One bit tells turns apart, since the later is queued behind that follower.

use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use gasline_core::Rank;
use gasline_core::extension::{Extension, Return, apply_atomic, processor_atomics};
use gasline_core::raw::{Atomic, AtomicOp, AtomicType};

use super::Site;
use super::atomic::check_aligned;
use super::job::{Pe, has_threads};
use super::space::Area;
use crate::error::{OrFail, fail};
use crate::recording::Kind;

/// The offsets of the halves.
const TAIL: usize = 0;
const NODE: usize = 4;

/// In either half: flipped for each of a PE's turns.
const TURN: u32 = 1;
/// In a node: its PE holds the lock or waits for it.
const OPEN: u32 = 2;
/// In a node: the PE before it has left.
const GRANTED: u32 = 4;
/// A node that is closed, but that no other thread may open until the tail's clearing has been sent.
const LEAVING: u32 = GRANTED;
/// Above those is a PE's number plus 1, or 0 for none.
const PE_SHIFT: u32 = 3;

fn pe_in(half: u32) -> Option<Rank> {
    (half >> PE_SHIFT).checked_sub(1)
}

#[derive(Clone, Copy)]
struct Lock {
    pe: &'static Pe,
    site: Site,
    area: &'static Area,
    offset: usize,
    home: Rank,
    node: &'static AtomicU32,
}

impl Lock {
    #[inline(always)]
    fn at(address: usize, site: Site) -> Self {
        let pe = Pe::get(site);
        check_aligned(site, address, size_of::<u64>());
        let (area, offset) = pe.symmetric(site, address, size_of::<u64>());
        // Homes are spread evenly, whatever the distance between the locks of an array.
        let hash = (offset as u32).wrapping_mul(0x9e37_79b9 >> 3);
        let home = ((u64::from(hash) * u64::from(pe.runtime.world().size())) >> 32) as Rank;
        // SAFETY: the word is checked, and a program leaves its locks alone.
        let node = unsafe { AtomicU32::from_ptr((address + NODE) as *mut u32) };
        Self { pe, site, area, offset, home, node }
    }

    /// Does `work` out of line. The lock is found again there, since to pass it would put it on the stack,
    /// and an atomic instruction waits for those stores even when the call is not made.
    #[inline(always)]
    fn aside<T>(self, work: impl FnOnce(Self) -> T) -> T {
        #[inline(never)]
        fn run<T>(address: usize, site: Site, work: impl FnOnce(Lock) -> T) -> T {
            work(Lock::at(address, site))
        }
        run(self.node.as_ptr().addr() - NODE, self.site, work)
    }

    /// Changes a half on `rank`. It returns the old value, unless it need not wait for that.
    #[inline(always)]
    fn apply(
        self,
        rank: Rank,
        half: usize,
        op: AtomicOp,
        [comparand, operand]: [u32; 2],
        returns: Return,
    ) -> u32 {
        let atomic = Atomic {
            ty: AtomicType::U32,
            op,
            operand: operand.into(),
            comparand: comparand.into(),
        };
        match self.area.mapped(rank) {
            0 => self.aside(move |it| it.apply_far(rank, half, atomic, returns)),
            // SAFETY: the word is checked.
            start => unsafe {
                apply_atomic((start + self.offset + half) as *mut u8, atomic) as u32
            },
        }
    }

    fn apply_far(self, rank: Rank, half: usize, atomic: Atomic, returns: Return) -> u32 {
        let word = self.area.on(rank, self.offset + half, size_of::<u32>());
        let mut old = 0;
        // SAFETY: the word is checked, and `old` outlasts the wait for it.
        unsafe {
            let fetched = if returns == Return::WhenFree {
                (&raw mut old).cast()
            } else {
                std::ptr::null_mut()
            };
            let operations = &self.pe.contexts.default.operations;
            let domain = processor_atomics(atomic.ty);
            operations
                .atomic(domain, word.at, word.range.address, atomic, fetched, returns)
                .or_fail(self.site);
        }
        old
    }

    #[inline(always)]
    fn swap_if(self, rank: Rank, half: usize, expected: u32, new: u32) -> u32 {
        self.apply(rank, half, AtomicOp::CompareSwap, [expected, new], Return::WhenFree)
    }

    #[inline(always)]
    fn own_name(self) -> u32 {
        (self.pe.runtime.rank() + 1) << PE_SHIFT
    }

    /// Begins this PE's next turn, unless it has one already. Returns its name for the tail.
    #[inline(always)]
    fn open(self) -> Option<u32> {
        let old = self.node.load(Relaxed);
        if old & !TURN != 0 {
            return self.aside(move |it| it.check_in_use(old));
        }
        let turn = old ^ TURN;
        match has_threads() {
            true => _ = self.node.compare_exchange(old, turn | OPEN, Acquire, Relaxed).ok()?,
            false => self.node.store(turn | OPEN, Release),
        }
        Some(self.own_name() | turn)
    }

    #[cold]
    fn check_in_use(self, node: u32) -> Option<u32> {
        (node & OPEN == 0 && node & !TURN != LEAVING).then(|| self.not_a_lock())
    }

    #[cold]
    fn not_a_lock(self) -> ! {
        fail(
            self.site,
            "the lock has been overwritten; set it to 0 on every PE before its first use, and then leave it alone",
        )
    }

    /// The PE that a tail names, if it names one.
    #[inline(always)]
    fn last_in(self, tail: u32) -> Option<Rank> {
        pe_in(tail).inspect(|rank| {
            if *rank >= self.pe.runtime.world().size() {
                self.aside(|it| it.not_a_lock());
            }
        })
    }

    #[inline(always)]
    fn set(self) {
        let name = self.open().unwrap_or_else(|| self.aside(Self::open_after_other_threads));
        let tail = self.apply(self.home, TAIL, AtomicOp::Set, [0, name], Return::WhenFree);
        if let Some(before) = self.last_in(tail) {
            self.aside(move |it| it.follow(before, tail & TURN | OPEN));
        }
    }

    #[cold]
    fn open_after_other_threads(self) -> u32 {
        if !has_threads() {
            fail(
                self.site,
                "this PE holds the lock already, or it did not start as 0; clear it first",
            );
        }
        let mut name = None;
        let has_opened = || {
            name = self.open();
            name.is_some()
        };
        self.pe.runtime.wait_for_write(has_opened).or_fail(self.site);
        name.expect("the wait has ended")
    }

    /// Waits for the PE `before`, if its node is still `open`.
    fn follow(self, before: Rank, open: u32) {
        let mut expected = open;
        loop {
            let found = self.swap_if(before, NODE, expected, expected | self.own_name());
            if found == expected {
                let is_granted = || self.node.load(Acquire) & GRANTED != 0;
                return self.pe.runtime.wait_for_write(is_granted).or_fail(self.site);
            }
            if found != open | GRANTED {
                return;
            }
            expected = found;
        }
    }

    /// Returns whether this PE has taken the lock.
    fn try_set(self) -> bool {
        let Some(name) = self.open() else { return false };
        let mut is_taken = false;
        let is_settled = || {
            let tail = self.swap_if(self.home, TAIL, 0, name);
            is_taken = tail == 0;
            // If the last has left, its clearing of the tail is on its way.
            self.last_in(tail).is_none_or(|last| {
                let node = self.apply(last, NODE, AtomicOp::Get, [0, 0], Return::WhenFree);
                node & (OPEN | TURN) == OPEN | tail & TURN
            })
        };
        self.pe.runtime.wait_until(is_settled).or_fail(self.site);
        if is_taken {
            return true;
        }
        // No other PE has heard of this turn, so the next takes its bit.
        self.node.store(name & TURN ^ TURN, Release);
        false
    }

    #[inline(always)]
    fn clear(self) {
        let node = self.node.load(Relaxed);
        if node & OPEN == 0 {
            fail(self.site, "this PE does not hold the lock; set it first");
        }
        let turn = node & TURN;
        let name = self.own_name() | turn;
        // A neighbour's answer takes no time. If it is that nobody has asked, nobody looks at the node.
        let may_ask = pe_in(node).is_none() && self.area.mapped(self.home) != 0;
        if !may_ask || self.swap_if(self.home, TAIL, name, 0) != name {
            self.aside(move |it| it.leave(name));
        }
        self.node.store(turn, Release);
    }

    fn leave(self, name: u32) {
        match self.last_in(self.node.swap(name & TURN | LEAVING, AcqRel)) {
            Some(next) => {
                self.apply(next, NODE, AtomicOp::Or, [0, GRANTED], Return::AtOnce);
                self.pe.runtime.wake_for_write(next);
            }
            None => {
                _ = self.apply(self.home, TAIL, AtomicOp::CompareSwap, [name, 0], Return::AtOnce)
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_set_lock(address: usize, site: Site) {
    let _inside = site.enter(Kind::Wait);
    Lock::at(address, site).set();
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_test_lock(address: usize, site: Site) -> c_int {
    let _inside = site.enter(Kind::Poll);
    let lock = Lock::at(address, site);
    if lock.try_set() {
        return 0;
    }
    // A program may spin on this.
    lock.pe.runtime.poll().or_fail(site);
    1
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_clear_lock(address: usize, site: Site) {
    let _inside = site.enter(Kind::Wait);
    let lock = Lock::at(address, site);
    lock.pe.contexts.default.complete();
    lock.clear();
}
