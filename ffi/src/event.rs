//! `gex_Event_t`, implicit operations and access regions, all kept as the runtime's [`Event`].

use std::cell::Cell;
use std::mem::ManuallyDrop;

use gasline_core::raw::{Completion, Event, Local, Mode, Runtime, Wait, at_thread_end};

use crate::abi::{Array, Flags};
use crate::error::{Call, OrFail, Status, fail, runtime};
use crate::{c, sanitizer};

/// `GASLINEI_BLOCKING`, `GASLINEI_NB` or `GASLINEI_NBI`.
pub type Form = u32;

const CATEGORIES: usize = c::GEX_EC_ALL.count_ones() as usize;

/// A plain root for each `GEX_EC_*`, by the number of its bit.
type Group = [Handle; CATEGORIES];

fn slot(category: u32) -> usize {
    category.trailing_zeros() as usize
}

/// A `gex_Event_t`: a pointer, whose low bits say to what. With none set it owns an `Event`.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(usize);

/// It owns a boxed [`Group`].
const GROUP: usize = 2;
/// It borrows an `Event` from its root.
const LEAF: usize = 4;

/// Not [`Handle::DONE`] if anything was ever pending, even if it is done by now: clients take that
/// value to mean that the peer is a neighbour, and expect the peer to conclude the same.
impl From<Event> for Handle {
    #[inline(always)]
    fn from(event: Event) -> Self {
        Self(event.into_raw() as usize)
    }
}

impl Handle {
    pub const DONE: Self = Self(0);
    pub const NO_OP: Self = Self(1);

    fn grouping(group: Group) -> Self {
        if group == [Self::DONE; CATEGORIES] {
            return Self::DONE;
        }
        Self(Box::into_raw(Box::new(group)) as usize | GROUP)
    }

    fn leaf(self) -> Self {
        if self == Self::DONE { self } else { Self(self.0 | LEAF) }
    }

    /// Ends the job if this cannot be waited for.
    #[inline(always)]
    fn checked(self, call: impl Call) -> Self {
        if self == Self::NO_OP {
            fail(call, "the event is GEX_EVENT_NO_OP, so its operation never started; retry it");
        }
        self
    }

    /// The plain roots or the leaf that this stands for.
    #[inline(always)]
    fn parts(&self) -> &[Self] {
        if self.0 & GROUP == 0 {
            return std::slice::from_ref(self);
        }
        // SAFETY: the handle owns the group until it is released.
        unsafe { &*((self.0 & !GROUP) as *const Group) }
    }

    /// The event of a plain root or a leaf.
    #[inline(always)]
    fn event(self) -> ManuallyDrop<Event> {
        // SAFETY: the pointer came from `into_raw`, and this copy does not drop it.
        ManuallyDrop::new(unsafe { Event::from_raw((self.0 & !LEAF) as *const ()) })
    }

    fn is_done(self) -> bool {
        self.parts().iter().all(|part| part.event().is_done())
    }

    /// Frees a root. A leaf goes with its root.
    #[inline(always)]
    fn release(self) {
        if self.0 & LEAF == 0 {
            self.parts().iter().for_each(|part| drop(ManuallyDrop::into_inner(part.event())));
        }
        if self.0 & GROUP != 0 {
            // SAFETY: the handle owned the box, and is not used again.
            drop(unsafe { Box::from_raw((self.0 & !GROUP) as *mut Group) });
        }
    }

    #[inline(always)]
    pub fn wait(self, call: impl Call) {
        let _inside = sanitizer::enter();
        for part in self.checked(call).parts() {
            runtime(call).wait(&part.event()).or_fail(call);
        }
        self.release();
    }

    pub fn test(self, call: impl Call) -> bool {
        let _inside = sanitizer::enter();
        let done = self.checked(call).is_done();
        if done {
            self.release();
        }
        done
    }
}

fn ready(done: bool) -> Status {
    if done { c::GASNET_OK } else { c::GASNET_ERR_NOT_READY }
}

/// For a test of events, among which may be a barrier. A client that only tests gives the handlers
/// that a barrier waits for no other chance to run.
fn ready_or_poll(done: bool) -> Status {
    if let Some(runtime) = Runtime::current().filter(|it| !done && it.barrier_awaits_handlers()) {
        let _inside = sanitizer::enter();
        // In a handler the poll is refused, harmlessly.
        let _ = runtime.poll();
    }
    ready(done)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_test(event: Handle) -> Status {
    ready_or_poll(event.test("gex_Event_Test"))
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_wait(event: Handle) {
    event.wait("gex_Event_Wait");
}

/// Clears the events that are done. Returns whether there was one, and whether any is left.
fn sweep(call: &str, events: &mut [Handle]) -> (bool, bool) {
    let _inside = sanitizer::enter();
    let (mut cleared, mut left) = (false, false);
    // A leaf may be anywhere in the array. It is done if its root is, so leaves are looked at
    // second, and roots are freed last.
    let mut finished = Vec::new();
    let has_leaves = events.iter().any(|event| event.0 & LEAF != 0);
    for kind in [0, LEAF] {
        for event in events.iter_mut().filter(|event| event.0 != 0 && event.0 & LEAF == kind) {
            if !event.checked(call).is_done() {
                left = true;
                continue;
            }
            cleared = true;
            let event = std::mem::replace(event, Handle::DONE);
            if has_leaves { finished.push(event) } else { event.release() }
        }
    }
    finished.into_iter().for_each(Handle::release);
    (cleared, left)
}

fn some_done(call: &str, events: &mut [Handle]) -> bool {
    let (cleared, left) = sweep(call, events);
    cleared || !left
}

#[unsafe(no_mangle)]
extern "C" fn gex_Event_TestSome(mut events: Array<Handle>, count: usize, _: Flags) -> Status {
    ready_or_poll(some_done("gex_Event_TestSome", events.get_mut(count)))
}

#[unsafe(no_mangle)]
extern "C" fn gex_Event_TestAll(mut events: Array<Handle>, count: usize, _: Flags) -> Status {
    ready_or_poll(!sweep("gex_Event_TestAll", events.get_mut(count)).1)
}

#[unsafe(no_mangle)]
extern "C" fn gex_Event_WaitSome(mut events: Array<Handle>, count: usize, _: Flags) {
    const CALL: &str = "gex_Event_WaitSome";
    let _inside = sanitizer::enter();
    let mut wait = Wait::default();
    while !some_done(CALL, events.get_mut(count)) {
        runtime(CALL).wait_step(&mut wait).or_fail(CALL);
    }
}

#[unsafe(no_mangle)]
extern "C" fn gex_Event_WaitAll(mut events: Array<Handle>, count: usize, _: Flags) {
    const CALL: &str = "gex_Event_WaitAll";
    let events = events.get_mut(count);
    // Transfers with neighbours leave no events, and this loop has no branch to slow it.
    if events.iter().fold(0, |bits, event| bits | event.0) == Handle::DONE.0 {
        return;
    }
    // Leaves first, while their roots still hold them.
    for kind in [LEAF, 0] {
        for event in events.iter_mut().filter(|event| event.0 != 0 && event.0 & LEAF == kind) {
            std::mem::replace(event, Handle::DONE).wait(CALL);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn gex_Event_QueryLeaf(root: Handle, category: u32) -> Handle {
    const CALL: &str = "gex_Event_QueryLeaf";
    if !category.is_power_of_two() || category & c::GEX_EC_ALL == 0 {
        fail(CALL, format_args!("the category is {category:#x}; give one GEX_EC_* constant"));
    }
    match root.checked(CALL).parts() {
        // An operation whose source is still in use has a group.
        [_] if category == c::GEX_EC_LC => Handle::DONE,
        [only] => only.leaf(),
        group => group[slot(category)].leaf(),
    }
}

thread_local! {
    // These have no destructors, so a client's own may still communicate. Each event is freed when
    // it is found to be done, or by `free_implicit`.
    static IMPLICIT: [Cell<Handle>; CATEGORIES] =
        const { [const { Cell::new(Handle::DONE) }; CATEGORIES] };
    /// In an access region, the implicit operations from before it.
    static OUTSIDE_REGION: Cell<Option<Group>> = const { Cell::new(None) };
    /// Whether `free_implicit` will run as this thread ends.
    static WILL_FREE: Cell<bool> = const { Cell::new(false) };
}

/// How often the freeing of events that are not done is put off while a thread ends. The C library
/// makes four passes over the destructors, and a client's may yet wait for them.
const PASSES_TO_WAIT: u8 = 2;

/// Frees the implicit events of a thread that is ending. Their operations go on.
fn free_implicit(passes_left: u8) {
    if passes_left > 0 && !sync_implicit(c::GEX_EC_ALL, |event| event.test("gex_NBI_Test")) {
        return at_thread_end(move || free_implicit(passes_left - 1));
    }
    let outside = OUTSIDE_REGION.take().into_iter().flatten();
    outside.chain(replace_implicit([Handle::DONE; CATEGORIES])).for_each(Handle::release);
    WILL_FREE.set(false);
}

/// Lends the event of this thread's implicit operations in one category.
#[inline(always)]
pub fn with_implicit<T>(category: u32, body: impl FnOnce(&mut Event) -> T) -> T {
    IMPLICIT.with(|implicit| {
        let cell = &implicit[slot(category)];
        let mut event = ManuallyDrop::into_inner(cell.replace(Handle::DONE).event());
        let result = body(&mut event);
        cell.set(event.into());
        if cell.get() != Handle::DONE && !WILL_FREE.replace(true) {
            at_thread_end(|| free_implicit(PASSES_TO_WAIT));
        }
        result
    })
}

/// Gives `finish` each implicit event in `categories`, and returns whether it finished them all.
fn sync_implicit(categories: u32, finish: impl Fn(Handle) -> bool) -> bool {
    IMPLICIT.with(|implicit| {
        let mut all = true;
        for (bit, cell) in implicit.iter().enumerate() {
            if categories & 1 << bit != 0 && cell.get() != Handle::DONE {
                if finish(cell.get()) { cell.set(Handle::DONE) } else { all = false }
            }
        }
        all
    })
}

#[unsafe(no_mangle)]
extern "C" fn gex_NBI_Test(categories: u32, _: Flags) -> Status {
    ready(sync_implicit(categories, |event| event.test("gex_NBI_Test")))
}

#[unsafe(no_mangle)]
extern "C" fn gex_NBI_Wait(categories: u32, _: Flags) {
    sync_implicit(categories, |event| {
        event.wait("gex_NBI_Wait");
        true
    });
}

fn replace_implicit(group: Group) -> Group {
    IMPLICIT.with(|implicit| std::array::from_fn(|slot| implicit[slot].replace(group[slot])))
}

#[unsafe(no_mangle)]
extern "C" fn gex_NBI_BeginAccessRegion(_: Flags) {
    if OUTSIDE_REGION.replace(Some(replace_implicit([Handle::DONE; CATEGORIES]))).is_some() {
        fail("gex_NBI_BeginAccessRegion", "regions do not nest; end this thread's region first");
    }
}

#[unsafe(no_mangle)]
extern "C" fn gex_NBI_EndAccessRegion(_: Flags) -> Handle {
    let Some(outside) = OUTSIDE_REGION.take() else {
        fail("gex_NBI_EndAccessRegion", "this thread has not begun an access region")
    };
    Handle::grouping(replace_implicit(outside))
}

/// An `lc_opt`: how a call reports that its source may be used again.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LocalOption(*mut Handle);

impl LocalOption {
    pub const NOW: Self = Self(std::ptr::without_provenance_mut(1));
    pub const DEFER: Self = Self(std::ptr::without_provenance_mut(2));
    pub const GROUP: Self = Self(std::ptr::without_provenance_mut(3));
    /// Only through [`gex_Event_QueryLeaf`].
    pub const LEAF: Self = Self(std::ptr::null_mut());

    #[inline(always)]
    pub fn has_place(self) -> bool {
        self.0 > Self::GROUP.0
    }

    /// Gives the client `event`, if this points to a place for one.
    #[inline(always)]
    pub fn report(self, event: Handle) {
        if self.has_place() {
            // SAFETY: the C caller gave a place for an event.
            unsafe { self.0.write(event) }
        }
    }
}

#[inline(always)]
pub fn mode(flags: Flags) -> Mode {
    if flags & c::GEX_FLAG_IMMEDIATE == 0 { Mode::Wait } else { Mode::Immediate }
}

/// How a C call asked for its transfer to complete.
pub struct Request {
    pub form: Form,
    /// The `GEX_EC_*` that it belongs to.
    pub category: u32,
    pub local: LocalOption,
    pub flags: Flags,
}

impl Request {
    /// Starts the transfer, and returns what the C call does.
    #[inline(always)]
    pub fn start(
        self,
        call: impl Call,
        transfer: impl FnOnce(Completion<'_>) -> gasline_core::Result<()>,
    ) -> Handle {
        let _inside = sanitizer::enter();
        let Self { form, category, local: option, flags } = self;
        let begin = |done: &mut Event, source_free: &mut Event| {
            let local = match option {
                LocalOption::NOW => Local::Now,
                LocalOption::DEFER => Local::WithRemote,
                _ => Local::Event(source_free),
            };
            transfer(Completion { done, local, mode: mode(flags) }).unless_blocked(call).is_some()
        };
        if form == c::GASLINEI_NBI {
            let began = with_implicit(category, |done| {
                with_implicit(c::GEX_EC_LC, |source_free| begin(done, source_free))
            });
            return if began { Handle::DONE } else { Handle::NO_OP };
        }
        let (mut done, mut source_free) = (Event::new(), Event::new());
        if !begin(&mut done, &mut source_free) {
            return Handle::NO_OP;
        }
        if form == c::GASLINEI_BLOCKING {
            runtime(call).wait(&done).or_fail(call);
            return Handle::DONE;
        }
        let source_free = if source_free.is_done() { Handle::DONE } else { source_free.into() };
        let done = Handle::from(done);
        option.report(source_free.leaf());
        if source_free == Handle::DONE {
            return done;
        }
        let mut group = [Handle::DONE; CATEGORIES];
        (group[slot(category)], group[slot(c::GEX_EC_LC)]) = (done, source_free);
        Handle::grouping(group)
    }
}
