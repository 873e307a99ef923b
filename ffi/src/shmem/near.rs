//! The table by which `c/shmem.c` reaches neighbours.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};

use gasline_core::Rank;
use gasline_core::extension::{Extension, Reasons};
use gasline_core::raw::Runtime;

use super::job::Pe;
use crate::recording;

/// The heap and the largest part of the variables. A program seldom has another.
const AREAS: usize = 2;

/// The size of the largest type.
const LARGEST: usize = 16;

const _: () = assert!(Reasons::SIGNAL_BIT == 8, "C has it as GASLINEI_WANTS_WAKING");

#[repr(C)]
struct Bounds {
    base: AtomicUsize,
    limit: AtomicUsize,
}

#[repr(C, align(32))]
struct Peer {
    areas: [usize; AREAS],
    armed: Option<&'static AtomicU32>,
}
layout!(Peer = 32, armed @ 16);

/// It shares no cache line with the program's variables, which other PEs write.
#[repr(C, align(128))]
struct Table {
    areas: [Bounds; AREAS],
    peers: AtomicPtr<Peer>,
    pes: AtomicU32,
    atomic_pes: AtomicU32,
    is_all_near: AtomicBool,
}
layout!(Table = 128, peers @ 32, pes @ 40, atomic_pes @ 44, is_all_near @ 48);

#[unsafe(export_name = "gaslinei_shmem_near")]
static TABLE: Table = Table {
    areas: [const { Bounds { base: AtomicUsize::new(0), limit: AtomicUsize::new(0) } }; _],
    peers: AtomicPtr::new(std::ptr::null_mut()),
    pes: AtomicU32::new(0),
    atomic_pes: AtomicU32::new(0),
    is_all_near: AtomicBool::new(false),
};

/// Lets C do what it can, unless something is looking on or every call must poll.
pub fn open(Pe { runtime, space, domains, must_poll, .. }: &Pe) {
    static PEERS: OnceLock<Box<[Peer]>> = OnceLock::new();
    if recording::is_observed() || *must_poll {
        return;
    }
    let peer = |rank| Peer {
        areas: std::array::from_fn(|index| space.areas.get(index).map_or(0, |it| it.mapped(rank))),
        armed: runtime.armed_word(rank),
    };
    let pes = runtime.size();
    let peers = PEERS.get_or_init(|| (0..pes).map(peer).collect());
    TABLE.peers.store(peers.as_ptr().cast_mut(), Relaxed);
    for (bounds, area) in TABLE.areas.iter().zip(&space.areas) {
        bounds.base.store(area.start, Relaxed);
        bounds.limit.store(area.len - (LARGEST - 1), Relaxed);
    }
    TABLE.is_all_near.store(space.is_all_mapped(), Relaxed);
    TABLE.atomic_pes.store(if domains.uses_adapter() { 0 } else { pes }, Release);
    TABLE.pes.store(pes, Release);
}

pub fn close() {
    TABLE.is_all_near.store(false, Relaxed);
    TABLE.atomic_pes.store(0, Relaxed);
    TABLE.pes.store(0, Relaxed);
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_wake(rank: Rank) {
    Runtime::current().inspect(|runtime| runtime.wake_for_write(rank));
}
