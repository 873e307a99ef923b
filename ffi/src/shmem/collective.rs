//! Collectives. They need no work arrays. Among a [few](super::few) neighbours, short ones take one meeting and
//! long ones go the [direct](super::direct) way. The rest are the core's.

use std::ffi::c_int;

use gasline_core::Rank;
use gasline_core::extension::{Call, Extension, Name, Scan, Unbounded, Varying};
use gasline_core::raw::{self, AtomicOp, AtomicType, Event, Team, UserOperator};

use super::few::Few;
use super::job::Pe;
use super::rma::{Side, Strided, copy_blocks};
use super::team::TeamHandle;
use super::{Class, Op, Site, Type, bytes_of};
use crate::abi::Array;
use crate::error::{OrFail, fail};
use crate::recording::{Inside, Kind};
use crate::strict;

/// One of a team's members, in a collective call.
pub struct Member {
    pub pe: &'static Pe,
    pub team: &'static Team,
    pub site: Site,
    _inside: Inside,
}

impl Member {
    #[inline(always)]
    pub fn enter(team: TeamHandle, site: Site) -> Self {
        let _inside = site.enter(Kind::Collective);
        let pe = Pe::get(site);
        Self { pe, team: pe.teams.get(team, site), site, _inside }
    }

    /// The specification wants symmetric buffers, though any will do here.
    #[inline(always)]
    fn check(&self, buffer: *const u8, len: usize) {
        if strict::is_on() && len > 0 && !self.pe.space.is_constant(buffer as usize, len) {
            self.pe.symmetric(self.site, buffer as usize, len);
        }
    }

    /// Refuses null buffers, as the core's collectives do.
    #[inline(always)]
    fn require(&self, call: Call, buffers: [*const u8; 2]) {
        if buffers.contains(&std::ptr::null()) {
            call.check_buffers(&buffers, 1).or_fail(self.site);
        }
    }

    /// The bytes of a block of `len` from each member.
    fn each(&self, len: usize) -> usize {
        bytes_of(self.site, len, self.team.size() as usize)
    }

    /// It completes no operation.
    #[inline(always)]
    pub fn barrier(&self) {
        let runtime = self.pe.runtime;
        runtime.collectives().barrier_blocking(self.team, runtime.waiter()).or_fail(self.site);
    }

    /// A barrier that also combines the members' `words`.
    pub fn combine(&self, words: &mut [u64; 3], op: AtomicOp) {
        let count = words.len();
        let at = words.as_mut_ptr().cast();
        let reduction = raw::Reduction::built_in(AtomicType::U64, op).or_fail(self.site);
        // SAFETY: the buffer has that many words, and outlasts the wait.
        self.run(|done| unsafe {
            self.pe.runtime.allreduce(self.team, (at, at), count, reduction, done)
        });
    }

    /// Starts a collective, and waits for it. Returns the status of success.
    #[inline(always)]
    fn run(&self, start: impl FnOnce(&mut Event) -> gasline_core::Result<()>) -> c_int {
        let mut done = Event::new();
        start(&mut done).or_fail(self.site);
        self.pe.runtime.wait(&done).or_fail(self.site);
        0
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_barrier(team: TeamHandle, quiets: bool, site: Site) -> c_int {
    let member = Member::enter(team, site);
    if quiets {
        member.pe.contexts.default.complete();
    }
    member.barrier();
    0
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_broadcast(
    team: TeamHandle,
    destination: *mut u8,
    source: *const u8,
    count: usize,
    root: c_int,
    size: usize,
    writes_root: bool,
    site: Site,
) -> c_int {
    let member = Member::enter(team, site);
    let Member { pe, team, .. } = member;
    if root as Rank >= team.size() {
        let last = team.size() - 1;
        fail(
            site,
            format_args!("PE_root is {root}; give its number among the members, from 0 to {last}"),
        );
    }
    let root = root as Rank;
    let len = bytes_of(site, count, size);
    member.check(destination, len);
    member.check(source, len);
    // A root's source is not written, even as its destination.
    let is_spared = !writes_root && team.rank() == root;
    let buffers = (if is_spared { source.cast_mut() } else { destination }, source);
    if let Some(few) = member.few().map(Few::with_one_writer) {
        let call = Call::checked(Name::Broadcast, team, root, size, count).or_fail(site);
        member.require(call, [buffers.0, if team.rank() == root { source } else { destination }]);
        if few.fits(len) {
            // SAFETY: the program has the buffers.
            unsafe { few.broadcast(call, root, buffers.0, source) };
            return 0;
        }
        if let Some(shared) = few.shared(destination, len).filter(|it| it.suits_broadcast(len)) {
            // SAFETY: as above.
            unsafe { shared.broadcast(call, root, buffers.0, source) };
            return 0;
        }
    }
    // SAFETY: as above.
    member.run(|done| unsafe { pe.runtime.broadcast(team, root, buffers, len, done) })
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_collect(
    team: TeamHandle,
    destination: *mut u8,
    source: Array<u8>,
    count: usize,
    size: usize,
    site: Site,
) -> c_int {
    let member = Member::enter(team, site);
    let runtime = member.pe.runtime;
    let source = source.get(bytes_of(site, count, size));
    member.check(destination, source.len());
    member.check(source.as_ptr(), source.len());
    if let Some(few) = member.few() {
        // SAFETY: the program has room for all the blocks.
        let Err(lengths) = (unsafe { few.collect(destination, source) }) else { return 0 };
        if let Some(shared) = few.shared(destination, lengths.total) {
            // SAFETY: this member's block lies within the total.
            unsafe { shared.deal(lengths.before, source.as_ptr(), 0, source.len()) };
            return 0;
        }
    }
    let varying =
        Varying { collectives: runtime.collectives(), team: member.team, waiter: runtime.waiter() };
    // SAFETY: the program has room for all the blocks.
    varying.allgather(source, &mut unsafe { Unbounded::new(destination) }).or_fail(site);
    0
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_fcollect(
    team: TeamHandle,
    destination: *mut u8,
    source: *const u8,
    count: usize,
    size: usize,
    site: Site,
) -> c_int {
    let member = Member::enter(team, site);
    let len = bytes_of(site, count, size);
    let total = member.each(len);
    member.check(destination, total);
    member.check(source, len);
    if let Some(few) = member.few() {
        let call = Call::of_blocks(Name::Allgather, member.team, 0, len).or_fail(site);
        member.require(call, [destination, source]);
        if few.fits(len) {
            // SAFETY: the program has the buffers.
            unsafe { few.exchange(call, destination, source, 0) };
            return 0;
        }
        if let Some(shared) = few.shared(destination, total) {
            // SAFETY: as above.
            unsafe { shared.exchange(call, source, 0) };
            return 0;
        }
    }
    // SAFETY: the program has the buffers.
    member.run(|done| unsafe {
        member.pe.runtime.allgather(member.team, (destination, source), len, done)
    })
}

/// Each member's block has `count` single elements.
#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_alltoall(team: TeamHandle, strided: &Strided, site: Site) -> c_int {
    let member = Member::enter(team, site);
    let &Strided { count, size, .. } = strided;
    let len = bytes_of(site, count, size);
    let total = member.each(len);
    let call = Call::of_blocks(Name::AllToAll, member.team, 0, len).or_fail(site);
    member.require(call, [strided.destination, strided.source]);
    let few = member.few();
    let exchange = |buffers: (*mut u8, *const u8)| {
        if let Some(few) = few.filter(|few| few.fits(total)) {
            // SAFETY: each buffer has a block for each member.
            unsafe { few.exchange(call, buffers.0, buffers.1, len) };
            return 0;
        }
        let collectives = member.pe.runtime.collectives();
        // SAFETY: as above.
        member.run(|done| unsafe {
            collectives
                .start(member.team, call, None, done, |plan| plan.all_to_all_equal(buffers, len))
        })
    };
    if len == 0 {
        return exchange((strided.destination, strided.source.cast_const()));
    }
    let elements = total / size;
    let [destination, source] = strided.sides(site, elements);
    member.check(destination.lowest as _, destination.span);
    member.check(source.lowest as _, source.span);
    let is_dense = |side: Side| side.stride == size as isize;
    if is_dense(destination)
        && is_dense(source)
        && (destination.lowest.abs_diff(source.lowest) >= total)
    {
        let long = few.filter(|few| !few.fits(total));
        let Some(shared) = long.and_then(|few| few.shared(destination.first, total)) else {
            return exchange((destination.first, source.first.cast_const()));
        };
        // SAFETY: the program has the source.
        unsafe { shared.exchange(call, source.first, len) };
        return 0;
    }
    let mut packed = vec![0u8; 2 * total];
    let dense = |first| Side { first, stride: size as isize, lowest: first as usize, span: total };
    let sent = dense(packed.as_mut_ptr());
    let received = dense(sent.first.wrapping_add(total));
    // SAFETY: the program has its buffers, and each half of the packed one has as many elements.
    unsafe {
        copy_blocks(sent, source, size, elements);
        exchange((received.first, sent.first.cast_const()));
        copy_blocks(destination, received, size, elements);
    }
    0
}

#[repr(u8)]
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "C makes them")]
enum Extent {
    All,
    Inclusive,
    Exclusive,
}

#[repr(C)]
struct Reduction {
    operator: UserOperator,
    op: Op,
    ty: Type,
    extent: Extent,
}
layout!(Reduction = 16, op @ 8, ty @ 12, extent @ 14);

impl Reduction {
    #[inline(always)]
    fn raw(&self) -> gasline_core::Result<raw::Reduction> {
        let ty = match (self.ty.class, self.ty.size) {
            (Class::Signed, 4) => AtomicType::I32,
            (Class::Signed, 8) => AtomicType::I64,
            (Class::Unsigned, 4) => AtomicType::U32,
            (Class::Unsigned, 8) => AtomicType::U64,
            (Class::Floating, 4) => AtomicType::F32,
            (Class::Floating, 8) => AtomicType::F64,
            (_, size) => {
                // SAFETY: the operator touches only its operands.
                return unsafe {
                    raw::Reduction::user(size.into(), self.operator, std::ptr::null())
                };
            }
        };
        raw::Reduction::built_in(ty, self.op.into())
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_reduce(
    team: TeamHandle,
    destination: *mut u8,
    source: *const u8,
    count: usize,
    reduction: Reduction,
    site: Site,
) -> c_int {
    let member = Member::enter(team, site);
    let Member { pe, team, .. } = member;
    let size = reduction.ty.size.into();
    let len = bytes_of(site, count, size);
    member.check(destination, len);
    member.check(source, len);
    let raw = reduction.raw().or_fail(site);
    let (name, members) = match reduction.extent {
        Extent::All => (Name::Allreduce, team.size()),
        Extent::Inclusive => (Name::Scan, team.rank() + 1),
        Extent::Exclusive => (Name::ExclusiveScan, team.rank()),
    };
    let call = Call::reducing(name, team, 0, count, &raw).or_fail(site);
    member.require(call, [destination, source]);
    let buffers = (destination, source);
    let few = member.few();
    // SAFETY: the program has the buffers.
    unsafe {
        if let Some(few) = few.filter(|few| few.fits(len)) {
            few.reduce(call, buffers, members, &raw);
        } else if let Some(few) = few.filter(|_| name == Name::Allreduce)
            && let Some((result, source)) =
                few.shared(destination, len).zip(few.shared(source, len))
        {
            result.reduce(call, source, &raw);
        } else {
            member.run(|done| match reduction.extent {
                Extent::All => pe.runtime.allreduce(team, buffers, count, raw, done),
                Extent::Inclusive => pe.runtime.scan(team, buffers, count, raw, done),
                Extent::Exclusive => {
                    pe.runtime.collectives().start(team, call, Some(raw), done, |plan| {
                        plan.scan(destination, source, size, count, Scan::Exclusive)
                    })
                }
            });
        }
        // Only sums are scanned, and the sum of nothing is all zero bits in every type.
        if members == 0 && len > 0 {
            destination.write_bytes(0, len);
        }
    }
    0
}
