//! Symmetric addresses: finding the same object on another PE.
//!
//! An *area* is a range of memory that every PE has, each at its own address. The heap is the attached
//! segment, and each writable part of the executable is the segment of a further endpoint.

use std::ffi::{c_int, c_void};
use std::fmt::{self, Display};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use gasline_core::extension::statics::{self, Part};
use gasline_core::extension::{Extension, lock};
use gasline_core::raw::{Endpoint, Location, Piece, Runtime};
use gasline_core::{Error, Rank, Result};

use super::job::Pe;
use super::team::TeamHandle;
use super::{Site, settings};
use crate::error::fail;
use crate::{recording, strict};

/// A segment of this size starts on a multiple of it.
const LEAST_ALIGNMENT: usize = 2 << 20;

/// The size of the largest pages, and so the most that a program has reason to ask for.
const MOST_ALIGNMENT: usize = 1 << 30;

pub struct Area {
    /// This PE's.
    pub start: usize,
    pub len: usize,
    endpoint: Endpoint,
    /// By PE.
    starts: Box<[Start]>,
}

#[derive(Clone, Copy)]
struct Start {
    /// In its owner's address space.
    remote: usize,
    /// In this process, or 0 if it is not mapped here.
    local: usize,
}

pub struct Space {
    runtime: &'static Runtime,
    /// The heap, and then the variables from the largest part down.
    pub areas: Vec<Area>,
    /// The heap starts on a multiple of this on every PE.
    pub alignment: usize,
    /// The other parts of the executable, which are the same on every PE.
    constants: Vec<Range<usize>>,
    is_one_program: bool,
    /// Whether every PE maps all that its neighbours have, and none is having its calls looked at.
    pub may_go_direct: bool,
}

/// Some symmetric bytes of one PE.
#[derive(Clone, Copy)]
pub struct Remote {
    pub at: Location,
    pub range: Piece,
}

/// # Safety
/// No other thread is using the program's variables.
unsafe fn share_variables() {
    if gasline_env::is_statically_linked() {
        return;
    }
    for part in
        statics::executable_parts().iter().filter(|it| it.is_writable && it.handle().is_none())
    {
        // SAFETY: the caller's promise. If this fails, neighbours use messages.
        let _ = unsafe { part.share() };
    }
}

/// For a program that has this library as a module, or that is the child of a fork.
pub fn share_variables_if_alone() {
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        // SAFETY: there is no other thread.
        unsafe { share_variables() };
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_load() {
    statics::watch_forks();
    let here = gaslinei_shmem_load as *const () as usize;
    if statics::executable_parts().iter().any(|part| part.pages.contains(&here)) {
        // SAFETY: this is the executable's first constructor, so none of its own code has run.
        unsafe { share_variables() };
    }
}

impl Area {
    /// Its bytes begin `skipped` bytes into each PE's segment.
    fn new(
        runtime: &Runtime,
        endpoint: Endpoint,
        len: usize,
        skipped: impl Fn(usize) -> usize,
    ) -> Self {
        let start = |rank| {
            let view =
                runtime.segment(Location { rank, endpoint }).expect("every PE has published it");
            let skipped = skipped(view.base);
            Start {
                remote: view.base + skipped,
                local: if view.local == 0 { 0 } else { view.local + skipped },
            }
        };
        let starts: Box<[Start]> = (0..runtime.size()).map(start).collect();
        let own = starts[runtime.rank() as usize].remote;
        Self { start: own, len, endpoint, starts }
    }

    /// A number for one of its bytes, which is the same on every PE, and not 0.
    pub fn name_of(&self, offset: usize) -> u64 {
        (u64::from(self.endpoint) + 1) << 48 | offset as u64
    }

    /// Where that of `rank` starts in this process, or 0.
    pub fn mapped(&self, rank: Rank) -> usize {
        self.starts[rank as usize].local
    }

    #[inline(always)]
    pub fn on(&self, rank: Rank, offset: usize, len: usize) -> Remote {
        let address = self.starts[rank as usize].remote + offset;
        Remote { at: Location { rank, endpoint: self.endpoint }, range: Piece { address, len } }
    }
}

/// What the PEs tell each other before they attach their heaps.
type Offer = [usize; 3];

impl Space {
    /// Collective. With no `heap_size`, the heap is as large as every PE can have.
    pub fn new(runtime: &'static Runtime, heap_size: Option<usize>) -> Result<Self> {
        let parts = statics::executable_parts();
        let mut layout = DefaultHasher::new();
        parts.iter().for_each(|part| {
            (part.pages.start - parts[0].pages.start, part.pages.len()).hash(&mut layout)
        });
        let mine: Offer = [
            runtime.max_segment_size(),
            heap_size.map_or(0, |it| it.max(1)),
            layout.finish() as usize,
        ];
        let offers = runtime.allgather_values(runtime.world(), &[mine])?;
        let most = offers.iter().map(|[most, ..]| *most).min().unwrap_or(0);
        let wanted = offers.iter().map(|[_, wanted, _]| *wanted).max().filter(|it| *it > 0);
        let is_one_program = offers.iter().all(|[.., layout]| *layout == mine[2]);

        let (heap, alignment) = attach_heap(runtime, wanted, most)?;
        let mut space = Self {
            runtime,
            areas: vec![heap],
            alignment,
            constants: Vec::new(),
            is_one_program,
            may_go_direct: false,
        };
        if is_one_program {
            space.add_executable(parts)?;
        }
        let is_mapped = |rank: &Rank| space.areas.iter().all(|area| area.mapped(*rank) != 0);
        let mine = runtime.neighbours().iter().all(is_mapped) && !recording::is_observed();
        space.may_go_direct =
            !runtime.allgather_values(runtime.world(), &[u8::from(mine)])?.contains(&0);
        Ok(space)
    }

    fn add_executable(&mut self, mut parts: Vec<Part>) -> Result<()> {
        let runtime = self.runtime;
        parts.sort_by_key(|part| std::cmp::Reverse(part.pages.len()));
        for part in parts {
            if !part.is_writable {
                self.constants.push(part.pages);
                continue;
            }
            let endpoint = runtime.create_endpoint()?;
            // SAFETY: an OpenSHMEM program expects that.
            runtime.bind_segment(endpoint, &unsafe { runtime.adopt_statics(&part) }?)?;
            runtime.publish(runtime.world(), &[endpoint])?;
            self.areas.push(Area::new(runtime, endpoint, part.pages.len(), |_| 0));
        }
        Ok(())
    }

    /// Whether every PE's memory is mapped here.
    pub fn is_all_mapped(&self) -> bool {
        self.areas.iter().all(|area| area.starts.iter().all(|start| start.local != 0))
    }

    pub fn heap(&self) -> &Area {
        &self.areas[0]
    }

    pub fn heap_len(&self) -> usize {
        self.heap().len
    }

    /// The area that holds a range, and its offset there.
    #[inline(always)]
    pub fn area_of(&self, address: usize, len: usize) -> Option<(&Area, usize)> {
        for area in &self.areas {
            let offset = address.wrapping_sub(area.start);
            if offset < area.len {
                return (len <= area.len - offset).then_some((area, offset));
            }
        }
        None
    }

    /// Whether a range is constant, and so can be read here for any PE.
    pub fn is_constant(&self, address: usize, len: usize) -> bool {
        self.constants.iter().any(|it| it.contains(&address) && len <= it.end - address)
    }

    fn why_not_symmetric(&self, address: usize, len: usize) -> String {
        if let Some((area, offset)) = self.area_of(address, 1) {
            let name = if area.endpoint == 0 { "symmetric heap" } else { "global variables" };
            let excess = len - (area.len - offset);
            return format!(
                "{len} bytes at {address:#x} run {excess} past the end of the {name}; check the count"
            );
        }
        let remedy = match self.is_one_program {
            _ if self.is_constant(address, 1) => "it is a constant, which can only be read",
            true => {
                "give memory from shmem_malloc, or a global or static variable that is not in a shared library"
            }
            false => "the PEs run different programs, so give memory from shmem_malloc",
        };
        format!("address {address:#x} is not symmetric; {remedy}")
    }
}

/// Returns it, and its alignment. Each PE may have `most` bytes.
fn attach_heap(
    runtime: &'static Runtime,
    wanted: Option<usize>,
    most: usize,
) -> Result<(Area, usize)> {
    if let Some(wanted) = wanted.filter(|wanted| *wanted > most) {
        return Err(Error::resource(format!(
            "{} asks for {wanted} bytes, but a PE's share of its host's memory is {most}; unset it, \
             since the heap then has all of that, or raise GASLINE_MAX_SEGSIZE",
            settings::SIZE
        )));
    }
    // To align the heap costs addresses, and no memory.
    let spare = wanted.map_or(most / 16, |wanted| wanted.min(most - wanted));
    let room = 1 << spare.clamp(1, MOST_ALIGNMENT).ilog2();
    let room = if room > LEAST_ALIGNMENT { room } else { 0 };
    let len = wanted.unwrap_or(most - room);
    let attached = runtime.attach((len + room).max(LEAST_ALIGNMENT).min(most))?.len;
    let bases =
        runtime.attached_segments().iter().fold(LEAST_ALIGNMENT, |all, view| all | view.base);
    let alignment = room.max(1 << bases.trailing_zeros());
    let len = len.next_multiple_of(4096).min(attached - room);
    Ok((Area::new(runtime, 0, len, |base| base.next_multiple_of(alignment) - base), alignment))
}

impl Display for Space {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Area { start, len, starts, .. }) in self.areas.iter().enumerate() {
            let name = if index == 0 { "the heap" } else { "; variables" };
            let mapped = starts.iter().filter(|start| start.local != 0).count();
            write!(
                out,
                "{name} of {len} bytes at {start:#x}, mapped here for {mapped} of {} PEs",
                starts.len()
            )?;
        }
        Ok(())
    }
}

impl Pe {
    /// The area that holds a range, and its offset there; or else the job ends.
    #[inline(always)]
    pub fn symmetric(&self, site: Site, address: usize, len: usize) -> (&Area, usize) {
        let found = self.space.area_of(address, len);
        let (area, offset) = found.unwrap_or_else(|| self.not_symmetric(site, address, len));
        if strict::is_on() && area.endpoint == 0 {
            self.check_allocated(site, offset, len);
        }
        (area, offset)
    }

    /// The same range on `rank`, which is a PE.
    #[inline(always)]
    pub fn locate(&self, site: Site, address: usize, len: usize, rank: Rank) -> Remote {
        let (area, offset) = self.symmetric(site, address, len);
        area.on(rank, offset, len)
    }

    #[cold]
    fn not_symmetric(&self, site: Site, address: usize, len: usize) -> ! {
        fail(site, self.space.why_not_symmetric(address, len))
    }

    #[cold]
    fn check_allocated(&self, site: Site, offset: usize, len: usize) {
        if !lock(&self.blocks).holds(offset, len) {
            let address = self.space.heap().start + offset;
            let cause = format!("{len} bytes at {address:#x} are not within one allocation");
            fail(site, cause + "; check the count, and that it has not been freed");
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_is_accessible(address: usize, rank: c_int, site: Site) -> c_int {
    let Pe { runtime, space, .. } = Pe::get(site);
    let is_symmetric = space.area_of(address, 1).is_some() || space.is_constant(address, 1);
    ((rank as Rank) < runtime.size() && is_symmetric).into()
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_shmem_pointer(
    team: TeamHandle,
    address: usize,
    rank: c_int,
    site: Site,
) -> *mut c_void {
    let pe = Pe::get(site);
    let rank = pe.teams.find(team, site).and_then(|team| team.job_rank(rank as Rank));
    let near = |rank| match pe.space.area_of(address, 1) {
        Some((area, offset)) => {
            (area.mapped(rank) != 0).then(|| (area.mapped(rank) + offset) as *mut u8)
        }
        None => pe.space.is_constant(address, 1).then_some(address as *mut u8),
    };
    rank.and_then(near).unwrap_or_default().cast()
}
