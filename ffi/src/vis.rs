//! Vector, indexed and strided transfers, and their peer completion.

use std::cell::Cell;
use std::ffi::c_int;

use gasline_core::Rank;
use gasline_core::raw::{
    Completion, Direction, Location, Message, Piece, Runtime, Strided, try_copy_strided,
    try_copy_vector,
};

use crate::abi::{Array, Flags, Text};
use crate::error::{fail, runtime, valid};
use crate::event::{Form, Handle, LocalOption, Request};
use crate::recording::Kind;
use crate::segment::Window;
use crate::team::Tm;
use crate::{c, sanitizer};

/// A client's handler and its payload, which the client keeps until the transfer is complete.
type Notice = (u8, &'static [u8]);

thread_local! {
    /// For this thread's next transfer.
    static ARMED: Cell<Option<Notice>> = const { Cell::new(None) };
}

#[unsafe(no_mangle)]
extern "C" fn gex_VIS_SetPeerCompletionHandler(
    handler: u8,
    payload: *const u8,
    len: usize,
    _: Flags,
) {
    const LIMIT: usize = c::GASLINEI_MAX_PEER_COMPLETION as usize;
    let payload = match len {
        _ if handler == 0 => return ARMED.set(None),
        0 => &[],
        // SAFETY: the client keeps these bytes until the transfer is complete.
        1..=LIMIT => unsafe { std::slice::from_raw_parts(payload, len) },
        _ => fail(
            "gex_VIS_SetPeerCompletionHandler",
            format_args!("a payload of {len} bytes is over the limit of {LIMIT}"),
        ),
    };
    ARMED.set(Some((handler, payload)));
}

fn direction_of(constant: u32) -> Direction {
    if constant == c::GASLINEI_PUT { Direction::Put } else { Direction::Get }
}

/// Takes a destination and a source, and returns the local one and the remote one.
fn sides<T>(direction: Direction, destination: T, source: T) -> (T, T) {
    match direction {
        Direction::Put => (source, destination),
        Direction::Get => (destination, source),
    }
}

fn indexed(addresses: &[usize], len: usize) -> impl Iterator<Item = Piece> + Clone {
    addresses.iter().map(move |&address| Piece { address, len })
}

/// One side of a strided transfer.
struct Side<'a> {
    start: *mut u8,
    strides: &'a Array<isize>,
}

/// The block, unless it is empty, in which case its arrays need not exist.
#[inline]
fn block<'a>(
    direction: Direction,
    destination: Side<'a>,
    source: Side<'a>,
    element: usize,
    counts: &'a Array<usize>,
    levels: usize,
) -> Option<Strided<'a>> {
    #[expect(clippy::manual_contains, reason = "that is tuned for long slices")]
    if element == 0 || counts.get(levels).iter().any(|count| *count == 0) {
        return None;
    }
    let (local, remote) = sides(direction, destination, source);
    Some(Strided {
        local: local.start,
        local_strides: local.strides.get(levels),
        address: remote.start as usize,
        remote_strides: remote.strides.get(levels),
        element,
        counts: counts.get(levels),
    })
}

/// Each element on this rank, for `--strict`.
fn local_pieces(block: &Strided<'_>) -> Vec<Piece> {
    let mut pieces = vec![Piece { address: block.local as usize, len: block.element }];
    for (&stride, &count) in block.local_strides.iter().zip(block.counts) {
        let moved = |step: usize| {
            let shift = stride.wrapping_mul(step as isize);
            pieces
                .iter()
                .map(move |it| Piece { address: it.address.wrapping_add_signed(shift), ..*it })
        };
        pieces = (0..count).flat_map(moved).collect();
    }
    pieces
}

/// Whether a transfer with a neighbour needs nothing but its copies.
#[inline]
fn is_only_a_copy() -> bool {
    ARMED.get().is_none() && !sanitizer::is_present()
}

#[inline(always)]
fn copy_lists<L: Iterator<Item = Piece> + Clone>(
    direction: u32,
    window: &Window,
    to: L,
    from: L,
) -> c_int {
    // SAFETY: the client vouches for its pieces, and a team that has windows has no device.
    let is_copied = is_only_a_copy()
        && unsafe {
            match direction_of(direction) {
                Direction::Put => try_copy_vector(Direction::Put, &window.view(), from, to),
                Direction::Get => try_copy_vector(Direction::Get, &window.view(), to, from),
            }
        };
    is_copied.into()
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_copy_vector(
    direction: u32,
    window: &Window,
    to_count: usize,
    to: Array<Piece>,
    from_count: usize,
    from: Array<Piece>,
) -> c_int {
    let to = to.get(to_count).iter().copied();
    let from = from.get(from_count).iter().copied();
    copy_lists(direction, window, to, from)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_copy_indexed(
    direction: u32,
    window: &Window,
    to_count: usize,
    to: Array<usize>,
    to_each: usize,
    from_count: usize,
    from: Array<usize>,
    from_each: usize,
) -> c_int {
    let to = indexed(to.get(to_count), to_each);
    let from = indexed(from.get(from_count), from_each);
    copy_lists(direction, window, to, from)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_copy_strided(
    direction: u32,
    window: &Window,
    to: *mut u8,
    to_strides: Array<isize>,
    from: *mut u8,
    from_strides: Array<isize>,
    element: usize,
    counts: Array<usize>,
    levels: usize,
) -> c_int {
    let direction = direction_of(direction);
    let to = Side { start: to, strides: &to_strides };
    let from = Side { start: from, strides: &from_strides };
    let Some(block) = block(direction, to, from, element, &counts, levels) else { return 0 };
    // SAFETY: the client vouches for its elements, and a team that has windows has no device.
    (is_only_a_copy() && unsafe { try_copy_strided(direction, &window.view(), &block) }).into()
}

/// The arguments that every transfer has.
struct Transfer<'a> {
    direction: Direction,
    tm: Option<&'a Tm>,
    rank: Rank,
    flags: Flags,
    form: Form,
    call: Text,
}

impl Transfer<'_> {
    fn start(
        &self,
        is_empty: bool,
        pieces: impl FnOnce() -> Vec<Piece>,
        transfer: impl FnOnce(
            &'static Runtime,
            Location,
            Option<Message<'_>>,
            Completion<'_>,
        ) -> gasline_core::Result<()>,
    ) -> Handle {
        let Self { direction, tm, rank, flags, form, call } = *self;
        let is_put = direction == Direction::Put;
        let armed = ARMED.get();
        if armed.is_some() && !is_put {
            fail(call, "a peer completion handler is set, but only a put can have one");
        }
        if is_empty && armed.is_none() {
            return Handle::DONE;
        }
        let runtime = runtime(call);
        let tm = valid(call, tm);
        let at = tm.locate(call, rank);
        let notice =
            armed.map(|(handler, payload)| Message { handler, args: &[], payload: Some(payload) });
        let has_leaf = is_put && flags & c::GEX_FLAG_ENABLE_LEAF_LC != 0;
        let local = if has_leaf { LocalOption::LEAF } else { LocalOption::DEFER };
        let category = if is_put { c::GEX_EC_PUT } else { c::GEX_EC_GET };
        let request = Request { form, category, local, flags };
        let event = request.start(call, Kind::Transfer, (tm.local, at), pieces, |completion| {
            transfer(runtime, at, notice, completion)
        });
        if armed.is_some() && event != Handle::NO_OP {
            ARMED.set(None);
        }
        event
    }

    fn start_lists<L: Iterator<Item = Piece> + Clone>(&self, destination: L, source: L) -> Handle {
        let is_empty =
            [&destination, &source].iter().all(|&side| side.clone().all(|piece| piece.len == 0));
        let (local, remote) = sides(self.direction, destination, source);
        let own = local.clone();
        // SAFETY: the client keeps its pieces until completion.
        self.start(
            is_empty,
            || own.collect(),
            |runtime, at, notice, completion| unsafe {
                if self.direction == Direction::Put {
                    runtime.put_vector_with_peer_completion(at, remote, local, notice, completion)
                } else {
                    runtime.get_vector(local, at, remote, completion)
                }
            },
        )
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_vector(
    direction: u32,
    tm: Option<&Tm>,
    rank: Rank,
    to_count: usize,
    to: Array<Piece>,
    from_count: usize,
    from: Array<Piece>,
    flags: Flags,
    form: Form,
    call: Text,
) -> Handle {
    let to = to.get(to_count).iter().copied();
    let from = from.get(from_count).iter().copied();
    Transfer { direction: direction_of(direction), tm, rank, flags, form, call }
        .start_lists(to, from)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_indexed(
    direction: u32,
    tm: Option<&Tm>,
    rank: Rank,
    to_count: usize,
    to: Array<usize>,
    to_each: usize,
    from_count: usize,
    from: Array<usize>,
    from_each: usize,
    flags: Flags,
    form: Form,
    call: Text,
) -> Handle {
    let to = indexed(to.get(to_count), to_each);
    let from = indexed(from.get(from_count), from_each);
    Transfer { direction: direction_of(direction), tm, rank, flags, form, call }
        .start_lists(to, from)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_strided(
    direction: u32,
    tm: Option<&Tm>,
    rank: Rank,
    to: *mut u8,
    to_strides: Array<isize>,
    from: *mut u8,
    from_strides: Array<isize>,
    element: usize,
    counts: Array<usize>,
    levels: usize,
    flags: Flags,
    form: Form,
    call: Text,
) -> Handle {
    const EMPTY: Strided<'_> = Strided {
        local: std::ptr::null_mut(),
        local_strides: &[],
        address: 0,
        remote_strides: &[],
        element: 0,
        counts: &[],
    };
    let direction = direction_of(direction);
    let to = Side { start: to, strides: &to_strides };
    let from = Side { start: from, strides: &from_strides };
    let block = block(direction, to, from, element, &counts, levels).unwrap_or(EMPTY);
    let transfer = Transfer { direction, tm, rank, flags, form, call };
    // SAFETY: the client keeps its elements until completion.
    transfer.start(
        block.element == 0,
        || local_pieces(&block),
        |runtime, at, notice, completion| unsafe {
            match direction {
                Direction::Put => {
                    runtime.put_strided_with_peer_completion(at, &block, notice, completion)
                }
                Direction::Get => runtime.get_strided(at, &block, completion),
            }
        },
    )
}
