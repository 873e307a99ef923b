//! Vector, indexed and strided transfers, and their peer completion.

use std::cell::Cell;

use gasline_core::Rank;
use gasline_core::raw::{Completion, Location, Message, Piece, Runtime, Strided};

use crate::abi::{Array, Flags, Text};
use crate::c;
use crate::error::{fail, runtime, valid};
use crate::event::{Form, Handle, LocalOption, Request};
use crate::team::Tm;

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

/// The arguments that every transfer has.
struct Transfer<'a> {
    is_put: bool,
    tm: Option<&'a Tm>,
    rank: Rank,
    flags: Flags,
    form: Form,
    call: Text,
}

impl<'a> Transfer<'a> {
    fn new(
        direction: u32,
        tm: Option<&'a Tm>,
        rank: Rank,
        flags: Flags,
        form: Form,
        call: Text,
    ) -> Self {
        Self { is_put: direction == c::GASLINEI_PUT, tm, rank, flags, form, call }
    }

    /// Takes a destination and a source, and returns the local one and the remote one.
    fn sides<T>(&self, destination: T, source: T) -> (T, T) {
        if self.is_put { (source, destination) } else { (destination, source) }
    }

    fn start(
        &self,
        is_empty: bool,
        transfer: impl FnOnce(
            &'static Runtime,
            Location,
            Option<Message<'_>>,
            Completion<'_>,
        ) -> gasline_core::Result<()>,
    ) -> Handle {
        let Self { is_put, tm, rank, flags, form, call } = *self;
        let armed = ARMED.get();
        if armed.is_some() && !is_put {
            fail(call, "a peer completion handler is set, but only a put can have one");
        }
        if is_empty && armed.is_none() {
            return Handle::DONE;
        }
        let runtime = runtime(call);
        let at = valid(call, tm).locate(call, rank);
        let notice =
            armed.map(|(handler, payload)| Message { handler, args: &[], payload: Some(payload) });
        let has_leaf = is_put && flags & c::GEX_FLAG_ENABLE_LEAF_LC != 0;
        let local = if has_leaf { LocalOption::LEAF } else { LocalOption::DEFER };
        let category = if is_put { c::GEX_EC_PUT } else { c::GEX_EC_GET };
        let request = Request { form, category, local, flags };
        let event = request.start(call, |completion| transfer(runtime, at, notice, completion));
        if armed.is_some() && event != Handle::NO_OP {
            ARMED.set(None);
        }
        event
    }

    fn start_lists<L: Iterator<Item = Piece> + Clone>(&self, destination: L, source: L) -> Handle {
        let is_empty =
            [&destination, &source].iter().all(|&side| side.clone().all(|piece| piece.len == 0));
        let (local, remote) = self.sides(destination, source);
        // SAFETY: the client keeps its pieces until completion.
        self.start(is_empty, |runtime, at, notice, completion| unsafe {
            if self.is_put {
                runtime.put_vector_with_peer_completion(at, remote, local, notice, completion)
            } else {
                runtime.get_vector(local, at, remote, completion)
            }
        })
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
    Transfer::new(direction, tm, rank, flags, form, call).start_lists(to, from)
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
    fn pieces(addresses: &[usize], len: usize) -> impl Iterator<Item = Piece> + Clone {
        addresses.iter().map(move |&address| Piece { address, len })
    }
    let to = pieces(to.get(to_count), to_each);
    let from = pieces(from.get(from_count), from_each);
    Transfer::new(direction, tm, rank, flags, form, call).start_lists(to, from)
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
    let transfer = Transfer::new(direction, tm, rank, flags, form, call);
    // With empty elements the arrays need not exist.
    let levels = if element == 0 { 0 } else { levels };
    let (local, remote) = transfer.sides(to, from);
    let (local_strides, remote_strides) =
        transfer.sides(to_strides.get(levels), from_strides.get(levels));
    let address = remote as usize;
    let counts = counts.get(levels);
    let block = Strided { local, local_strides, address, remote_strides, element, counts };
    // SAFETY: the client keeps its elements until completion.
    transfer.start(element == 0 || counts.contains(&0), |runtime, at, notice, completion| unsafe {
        if transfer.is_put {
            runtime.put_strided_with_peer_completion(at, &block, notice, completion)
        } else {
            runtime.get_strided(at, &block, completion)
        }
    })
}
