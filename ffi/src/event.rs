//! `gex_Event_t`, implicit operations and access regions, all kept as the runtime's [`Event`].

use std::cell::Cell;
use std::mem::ManuallyDrop;

use gasline_core::raw::{
    Completion, Event, Local, Location, Mode, Piece, Runtime, Wait, at_thread_end,
};

use crate::abi::{Array, Flags};
use crate::error::{Call, OrFail, Status, fail, runtime};
use crate::recording::{self, Kind};
use crate::strict::Operation;
use crate::{c, sanitizer, strict};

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
pub struct Handle(pub usize);

/// It is [`Handle::NO_OP`], or under `--strict` stands for another handle.
pub const TICKET: usize = 1;
/// It owns a boxed [`Group`].
const GROUP: usize = 2;
/// It borrows an `Event` from its root.
pub const LEAF: usize = 4;

/// Not [`Handle::DONE`] if anything was ever pending, even if it is done by now: clients take that
/// value to mean that the peer is a neighbour, and expect the peer to conclude the same.
impl From<Event> for Handle {
    #[inline]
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

    /// The leaf of a root for one `GEX_EC_*`.
    pub fn leaf_for(self, category: u32) -> Self {
        match self.parts() {
            // An operation whose source is still in use has a group.
            [_] if category == c::GEX_EC_LC => Self::DONE,
            [only] => only.leaf(),
            group => group[slot(category)].leaf(),
        }
    }

    /// The handle to wait for; or else the job ends.
    #[inline]
    fn checked(self, call: impl Call) -> Self {
        #[cold]
        fn redeem(ticket: Handle, call: impl Call) -> Handle {
            if ticket == Handle::NO_OP {
                fail(
                    call,
                    "the event is GEX_EVENT_NO_OP, so its operation never started; retry it",
                );
            }
            strict::redeem(call, ticket)
        }
        if self.0 & TICKET == 0 { self } else { redeem(self, call) }
    }

    /// The plain roots or the leaf that this stands for.
    #[inline]
    fn parts(&self) -> &[Self] {
        if self.0 & GROUP == 0 {
            return std::slice::from_ref(self);
        }
        // SAFETY: the handle owns the group until it is released.
        unsafe { &*((self.0 & !GROUP) as *const Group) }
    }

    /// The event of a plain root or a leaf.
    #[inline]
    fn event(self) -> ManuallyDrop<Event> {
        // SAFETY: the pointer came from `into_raw`, and this copy does not drop it.
        ManuallyDrop::new(unsafe { Event::from_raw((self.0 & !LEAF) as *const ()) })
    }

    fn is_done(self) -> bool {
        self.parts().iter().all(|part| part.event().is_done())
    }

    /// Frees a root. A leaf goes with its root.
    #[inline]
    fn release(mut self) {
        if self.0 & TICKET != 0 {
            std::hint::cold_path();
            self = strict::retire(self);
        }
        if self.0 & LEAF == 0 {
            self.parts().iter().for_each(|part| drop(ManuallyDrop::into_inner(part.event())));
        }
        if self.0 & GROUP != 0 {
            // SAFETY: the handle owned the box, and is not used again.
            drop(unsafe { Box::from_raw((self.0 & !GROUP) as *mut Group) });
        }
    }

    #[inline]
    pub fn wait(self, call: impl Call) {
        for part in self.checked(call).parts() {
            runtime(call).wait(&part.event()).or_fail(call);
        }
        self.release();
    }

    fn test(self, call: impl Call) -> bool {
        let done = self.checked(call).is_done();
        if done {
            self.release();
        }
        done
    }
}

/// The result of a test. One that fails does what no other thread would.
fn ready_or_poll(done: bool) -> Status {
    if done {
        return c::GASNET_OK;
    }
    Runtime::current().into_iter().for_each(Runtime::poll_for_test);
    c::GASNET_ERR_NOT_READY
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_test(event: Handle) -> Status {
    const CALL: &str = "gex_Event_Test";
    let _inside = recording::test(CALL);
    ready_or_poll(event.test(CALL))
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_wait(event: Handle) {
    const CALL: &str = "gex_Event_Wait";
    let _inside = recording::wait_for(CALL, Kind::Wait, event);
    event.wait(CALL);
}

/// Every bit that any of `events` has. Transfers with neighbours leave no events, so there is often
/// none, and this loop has no branch to slow it.
#[inline]
fn union(events: &[Handle]) -> usize {
    events.iter().fold(0, |bits, event| bits | event.0)
}

/// What a test or a wait needs of an array of events.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Goal {
    Some,
    All,
}

/// Clears the events that are done, and returns whether that meets the goal.
#[inline(never)]
fn sweep(call: &str, events: &mut [Handle], goal: Goal) -> bool {
    let mut is_any_cleared = false;
    let mut is_any_left = false;
    // A leaf may be anywhere in the array. It is done if its root is, so leaves are looked at
    // second, and roots are freed last.
    let mut finished = Vec::new();
    let has_leaves = union(events) & LEAF != 0;
    let kinds: &[usize] = if has_leaves { &[0, LEAF] } else { &[0] };
    for &kind in kinds {
        for event in events.iter_mut().filter(|event| event.0 != 0 && event.0 & LEAF == kind) {
            if !event.checked(call).is_done() {
                is_any_left = true;
                continue;
            }
            is_any_cleared = true;
            let event = std::mem::replace(event, Handle::DONE);
            if has_leaves { finished.push(event) } else { event.release() }
        }
    }
    finished.into_iter().for_each(Handle::release);
    !is_any_left || (is_any_cleared && goal == Goal::Some)
}

#[inline]
fn test_array(call: &str, events: &mut [Handle], goal: Goal) -> Status {
    let _inside = recording::test(call);
    if union(events) == 0 { c::GASNET_OK } else { ready_or_poll(sweep(call, events, goal)) }
}

#[unsafe(no_mangle)]
extern "C" fn gex_Event_TestSome(mut events: Array<Handle>, count: usize, _: Flags) -> Status {
    test_array("gex_Event_TestSome", events.get_mut(count), Goal::Some)
}

#[unsafe(no_mangle)]
extern "C" fn gex_Event_TestAll(mut events: Array<Handle>, count: usize, _: Flags) -> Status {
    test_array("gex_Event_TestAll", events.get_mut(count), Goal::All)
}

#[unsafe(no_mangle)]
extern "C" fn gex_Event_WaitSome(mut events: Array<Handle>, count: usize, _: Flags) {
    #[inline(never)]
    fn wait(call: &str, events: &mut [Handle]) {
        let mut wait = Wait::default();
        while !sweep(call, events, Goal::Some) {
            runtime(call).wait_step(&mut wait).or_fail(call);
        }
    }
    const CALL: &str = "gex_Event_WaitSome";
    let _inside = recording::enter(CALL, Kind::Wait);
    if union(events.get(count)) != 0 {
        wait(CALL, events.get_mut(count));
    }
}

#[unsafe(no_mangle)]
extern "C" fn gex_Event_WaitAll(mut events: Array<Handle>, count: usize, _: Flags) {
    #[inline(never)]
    fn wait(call: &str, events: &mut [Handle]) {
        // Leaves first, while their roots still hold them.
        for kind in [LEAF, 0] {
            for event in events.iter_mut().filter(|event| event.0 != 0 && event.0 & LEAF == kind) {
                std::mem::replace(event, Handle::DONE).wait(call);
            }
        }
    }
    const CALL: &str = "gex_Event_WaitAll";
    let _inside = recording::enter(CALL, Kind::Wait);
    if union(events.get(count)) != 0 {
        wait(CALL, events.get_mut(count));
    }
}

#[unsafe(no_mangle)]
extern "C" fn gex_Event_QueryLeaf(root: Handle, category: u32) -> Handle {
    const CALL: &str = "gex_Event_QueryLeaf";
    let _inside = recording::test(CALL);
    if !category.is_power_of_two() || category & c::GEX_EC_ALL == 0 {
        fail(CALL, format_args!("the category is {category:#x}; give one GEX_EC_* constant"));
    }
    let leaf = root.checked(CALL).leaf_for(category);
    if root.0 & TICKET == 0 { leaf } else { strict::leaf_of(root, category) }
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
    let _inside = sanitizer::enter();
    if passes_left > 0 && !sync_implicit(c::GEX_EC_ALL, |event| event.test("gex_NBI_Test")) {
        return at_thread_end(move || free_implicit(passes_left - 1));
    }
    let outside = OUTSIDE_REGION.take().into_iter().flatten();
    outside.chain(replace_implicit([Handle::DONE; CATEGORIES])).for_each(Handle::release);
    WILL_FREE.set(false);
}

/// Takes the event of this thread's implicit operations in one category, for an operation to join.
#[inline]
fn take_implicit(category: u32) -> Event {
    let handle = IMPLICIT.with(|implicit| implicit[slot(category)].replace(Handle::DONE));
    ManuallyDrop::into_inner(handle.event())
}

/// Puts it back.
fn restore_implicit(category: u32, event: Handle) {
    if event != Handle::DONE {
        IMPLICIT.with(|implicit| implicit[slot(category)].set(event));
        if !WILL_FREE.replace(true) {
            at_thread_end(|| free_implicit(PASSES_TO_WAIT));
        }
    }
}

/// Lends the event of this thread's implicit operations in one category.
#[inline]
pub fn with_implicit<T>(category: u32, body: impl FnOnce(&mut Event) -> T) -> T {
    let mut event = take_implicit(category);
    let result = body(&mut event);
    restore_implicit(category, event.into());
    result
}

/// Whether this thread has an implicit event in any category.
#[inline]
fn has_implicit() -> bool {
    IMPLICIT.with(|implicit| implicit.iter().fold(0, |bits, cell| bits | cell.get().0) != 0)
}

/// Gives `finish` each implicit event in `categories`, and returns whether it finished them all.
#[inline(never)]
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
    const CALL: &str = "gex_NBI_Test";
    let inside = recording::test(CALL);
    let is_done = !has_implicit() || sync_implicit(categories, |event| event.test(CALL));
    if inside.is_observed() && is_done {
        strict::check_implicit(categories);
    }
    ready_or_poll(is_done)
}

#[unsafe(no_mangle)]
extern "C" fn gex_NBI_Wait(categories: u32, _: Flags) {
    const CALL: &str = "gex_NBI_Wait";
    let inside = recording::enter(CALL, Kind::Wait);
    if has_implicit() {
        sync_implicit(categories, |event| {
            event.wait(CALL);
            true
        });
    }
    if inside.is_observed() {
        strict::check_implicit(categories);
    }
}

fn replace_implicit(group: Group) -> Group {
    IMPLICIT.with(|implicit| std::array::from_fn(|slot| implicit[slot].replace(group[slot])))
}

#[unsafe(no_mangle)]
extern "C" fn gex_NBI_BeginAccessRegion(_: Flags) {
    if OUTSIDE_REGION.replace(Some(replace_implicit([Handle::DONE; CATEGORIES]))).is_some() {
        fail("gex_NBI_BeginAccessRegion", "regions do not nest; end this thread's region first");
    }
    strict::begin_region();
}

#[unsafe(no_mangle)]
extern "C" fn gex_NBI_EndAccessRegion(_: Flags) -> Handle {
    let Some(outside) = OUTSIDE_REGION.take() else {
        fail("gex_NBI_EndAccessRegion", "this thread has not begun an access region")
    };
    let _inside = recording::test("gex_NBI_EndAccessRegion");
    strict::end_region(Handle::grouping(replace_implicit(outside)))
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

    #[inline]
    pub fn has_place(self) -> bool {
        self.0 > Self::GROUP.0
    }

    /// What has been [reported](Self::report).
    pub fn reported(self) -> Option<Handle> {
        // SAFETY: the C caller gave a place for an event, and the call has filled it.
        self.has_place().then(|| unsafe { self.0.read() })
    }

    /// Gives the client `event`, if this points to a place for one.
    #[inline]
    pub fn report(self, event: Handle) {
        if self.has_place() {
            // SAFETY: the C caller gave a place for an event.
            unsafe { self.0.write(event) }
        }
    }
}

#[inline]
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
    /// Starts the transfer, and returns what the C call does. `ends` are this rank's endpoint and the
    /// target, and `pieces` gives the memory on this rank.
    #[inline(always)]
    pub fn start(
        self,
        call: impl Call,
        kind: Kind,
        ends: (u16, Location),
        pieces: impl FnOnce() -> Vec<Piece>,
        transfer: impl FnOnce(Completion<'_>) -> gasline_core::Result<()>,
    ) -> Handle {
        let Self { form, category, local, flags } = self;
        let describe = || Operation {
            form,
            category,
            local,
            flags,
            ends: Some(ends),
            pieces: pieces(),
            signature: None,
        };
        recording::start_operation(call, kind, describe).finish(self.begin(call, transfer))
    }

    #[inline(always)]
    fn begin(
        self,
        call: impl Call,
        transfer: impl FnOnce(Completion<'_>) -> gasline_core::Result<()>,
    ) -> Handle {
        let is_implicit = self.form == c::GASLINEI_NBI;
        let event = |category| if is_implicit { take_implicit(category) } else { Event::new() };
        let mut done = event(self.category);
        let mut source_free = Event::new();
        let local = match self.local {
            LocalOption::NOW => Local::Now,
            LocalOption::DEFER => Local::WithRemote,
            _ => {
                source_free = event(c::GEX_EC_LC);
                Local::Event(&mut source_free)
            }
        };
        let completion = Completion { done: &mut done, local, mode: mode(self.flags) };
        let has_begun = transfer(completion).unless_blocked(call).is_some();
        let done = Handle::from(done);
        let source_free = Handle::from(source_free);
        if has_begun && union(&[done, source_free]) == 0 {
            self.local.report(Handle::DONE);
            return Handle::DONE;
        }
        self.settle(call, has_begun, done, source_free)
    }

    /// Does with the events of a transfer as its form asks.
    #[inline(never)]
    fn settle(self, call: impl Call, has_begun: bool, done: Handle, source_free: Handle) -> Handle {
        if self.form == c::GASLINEI_NBI {
            restore_implicit(self.category, done);
            restore_implicit(c::GEX_EC_LC, source_free);
            return if has_begun { Handle::DONE } else { Handle::NO_OP };
        }
        if has_begun && self.form != c::GASLINEI_BLOCKING && !source_free.is_done() {
            self.local.report(source_free.leaf());
            let mut group = [Handle::DONE; CATEGORIES];
            group[slot(self.category)] = done;
            group[slot(c::GEX_EC_LC)] = source_free;
            return Handle::grouping(group);
        }
        source_free.release();
        if !has_begun {
            done.release();
            return Handle::NO_OP;
        }
        if self.form == c::GASLINEI_BLOCKING {
            done.wait(call);
            return Handle::DONE;
        }
        self.local.report(Handle::DONE);
        done
    }
}
