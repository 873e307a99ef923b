//! `gex_AD_t`, and the atomics that the header does not do inline.

use std::ffi::{CStr, c_char};

use gasline_core::Rank;
use gasline_core::extension::profile;
use gasline_core::raw::{Atomic, AtomicDomain, AtomicOp, AtomicType};

use crate::abi::{ClientData, Flags, Out, Text};
use crate::c;
use crate::client::Client;
use crate::error::{Call, OrFail, fail, runtime, valid};
use crate::event::{Form, Handle, LocalOption, Request};
use crate::recording::Kind;
use crate::segment::Window;
use crate::team::{Reach, Tm};

unsafe extern "C" {
    fn gasnett_format_dt(buffer: *mut c_char, mask: u32) -> usize;
    fn gasnett_format_op(buffer: *mut c_char, mask: u32) -> usize;
}

#[cold]
fn name_bits(format: unsafe extern "C" fn(*mut c_char, u32) -> usize, mask: u32) -> String {
    // SAFETY: the function writes nothing to null, and says how much room it needs.
    let mut buffer = vec![0u8; unsafe { format(std::ptr::null_mut(), mask) }];
    // SAFETY: there is that much room.
    unsafe { format(buffer.as_mut_ptr().cast(), mask) };
    let names = CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy();
    if names.is_empty() { format!("{mask:#x}") } else { names.into() }
}

pub fn type_name(dt: u32) -> String {
    name_bits(gasnett_format_dt, dt)
}

pub fn op_names(ops: u32) -> String {
    name_bits(gasnett_format_op, ops)
}

/// The built-in type that a `gex_DT_t` names; or else the job ends.
#[inline]
pub fn data_type(call: impl Call, dt: u32) -> AtomicType {
    match dt {
        c::GEX_DT_I32 => AtomicType::I32,
        c::GEX_DT_U32 => AtomicType::U32,
        c::GEX_DT_I64 => AtomicType::I64,
        c::GEX_DT_U64 => AtomicType::U64,
        c::GEX_DT_FLT => AtomicType::F32,
        c::GEX_DT_DBL => AtomicType::F64,
        _ => fail(call, format_args!("the type is {}; give one built-in type", type_name(dt))),
    }
}

/// The form of an operation that does not fetch, if it has one.
fn plain(op: u32) -> u32 {
    if (c::GEX_OP_FAND..=c::GEX_OP_FCAS).contains(&op) { op / c::GEX_OP_FAND } else { op }
}

/// What a `gex_OP_t` does to its word, if it is one built-in operation.
#[inline]
pub fn operation(op: u32) -> Option<AtomicOp> {
    Some(match plain(op) {
        _ if !op.is_power_of_two() => return None,
        c::GEX_OP_AND => AtomicOp::And,
        c::GEX_OP_OR => AtomicOp::Or,
        c::GEX_OP_XOR => AtomicOp::Xor,
        c::GEX_OP_ADD | c::GEX_OP_INC => AtomicOp::Add,
        c::GEX_OP_SUB | c::GEX_OP_DEC => AtomicOp::Sub,
        c::GEX_OP_MULT => AtomicOp::Mul,
        c::GEX_OP_MIN => AtomicOp::Min,
        c::GEX_OP_MAX => AtomicOp::Max,
        c::GEX_OP_SET => AtomicOp::Set,
        c::GEX_OP_CAS => AtomicOp::CompareSwap,
        c::GEX_OP_GET => AtomicOp::Get,
        _ => return None,
    })
}

/// What the inline calls read.
#[repr(C)]
struct Head {
    by_rank: Reach,
    by_job_rank: Reach,
    dt: u32,
    ops: u32,
    cache: [CachedWindow; CACHED],
}
layout!(Head = 8248, by_job_rank @ 24, dt @ 48, ops @ 52, cache @ 56);

const CACHED: usize = 256;

#[repr(C)]
#[derive(Default)]
struct CachedWindow {
    window: Window,
    rank: Rank,
}
layout!(CachedWindow = 32, rank @ 24);

#[repr(C)]
struct Domain {
    head: Head,
    raw: AtomicDomain,
    /// The client destroys a domain before its team.
    tm: &'static Tm,
    flags: Flags,
    data: ClientData,
}

#[unsafe(no_mangle)]
extern "C" fn gex_AD_Create(
    out: Out<Box<Domain>>,
    tm: Option<&'static Tm>,
    dt: u32,
    ops: u32,
    flags: Flags,
) {
    const CALL: &str = "gex_AD_Create";
    let client = Client::get(CALL);
    let tm = valid(CALL, tm);
    let team = tm.team(CALL);
    let each = (0..u32::BITS).map(|bit| ops & 1 << bit).filter(|op| *op != 0);
    let list: Option<Vec<AtomicOp>> = each.map(operation).collect();
    let Some(list) = list.filter(|list| !list.is_empty()) else {
        fail(CALL, format_args!("the operations are {}; give built-in ones", op_names(ops)))
    };
    let mut raw = client.runtime.atomic_domain(data_type(CALL, dt), &list).or_fail(CALL);
    let favors_near = flags & (c::GEX_FLAG_AD_FAVOR_MY_RANK | c::GEX_FLAG_AD_FAVOR_MY_NBRHD) != 0;
    let is_near = |rank| client.runtime.neighbours().contains(&rank);
    if favors_near || (0..team.size()).filter_map(|rank| team.job_rank(rank)).all(is_near) {
        raw = raw.on_processors();
    }
    let reach = |tm: &Tm| if raw.is_native() { Reach::NONE } else { tm.reach };
    let is_inline = !raw.is_native() && !profile::is_recording();
    let mut cache = std::array::from_fn(|_| CachedWindow::default());
    for &job_rank in client.runtime.neighbours().iter().filter(|_| is_inline) {
        if let Some(rank) = team.rank_of(job_rank) {
            let window = client.windows[job_rank as usize].snapshot();
            cache[rank as usize % CACHED] = CachedWindow { window, rank };
        }
    }
    let head = Head { by_rank: reach(tm), by_job_rank: reach(&client.world), dt, ops, cache };
    out.set(Box::new(Domain { head, raw, tm, flags, data: ClientData::new() }));
}

#[unsafe(no_mangle)]
extern "C" fn gex_AD_Destroy(domain: Option<Box<Domain>>) {
    valid("gex_AD_Destroy", domain);
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_atomic_far(
    domain: &Domain,
    dt: u32,
    result: *mut u8,
    rank: Rank,
    address: usize,
    code: u32,
    first: u64,
    second: u64,
    flags: Flags,
    form: Form,
    call: Text,
) -> Handle {
    let Head { dt: own_type, ops, .. } = domain.head;
    let Some(op) = operation(code).filter(|_| dt == own_type && ops & code != 0) else {
        let asked = format!("{} on {}", op_names(code), type_name(dt));
        let own = format!("{} on {}", op_names(ops), type_name(own_type));
        fail(call, format_args!("{asked} is not in the domain, which has {own}"))
    };
    let ty = data_type(call, dt);
    let (operand, comparand) = match (plain(code), ty) {
        (c::GEX_OP_CAS, _) => (second, first),
        (c::GEX_OP_INC | c::GEX_OP_DEC, AtomicType::F32) => (1f32.to_bits().into(), 0),
        (c::GEX_OP_INC | c::GEX_OP_DEC, AtomicType::F64) => (1f64.to_bits(), 0),
        (c::GEX_OP_INC | c::GEX_OP_DEC, _) => (1, 0),
        _ => (first, 0),
    };
    let fetched = if code > c::GEX_OP_CAS { result } else { std::ptr::null_mut() };
    let by_job_rank = flags & c::GEX_FLAG_RANK_IS_JOBRANK != 0;
    let at = if by_job_rank { rank.into() } else { domain.tm.locate(call, rank) };
    let category = match code {
        c::GEX_OP_SET => c::GEX_EC_PUT,
        c::GEX_OP_GET => c::GEX_EC_GET,
        _ => c::GEX_EC_RMW,
    };
    let atomic = Atomic { ty, op, operand, comparand };
    let request = Request { form, category, local: LocalOption::DEFER, flags };
    request.start(call, Kind::Atomic, (0, at), Vec::new, |completion| {
        // SAFETY: the client keeps the result's place until completion.
        unsafe { runtime(call).atomic(domain.raw, (at, address), atomic, fetched, completion) }
    })
}

queries! { domain: Domain;
    gex_AD_QueryFlags -> Flags = domain.flags;
    gex_AD_QueryTM -> &'static Tm = domain.tm;
    gex_AD_QueryDT -> u32 = domain.head.dt;
    gex_AD_QueryOps -> u32 = domain.head.ops;
}
client_data!(Domain, gex_AD_SetCData, gex_AD_QueryCData);
