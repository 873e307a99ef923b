//! Collectives.

use std::ffi::c_void;

use gasline_core::Rank;
use gasline_core::raw::{AtomicOp, AtomicType, Event, Reduction, Runtime, Team, UserOperator};

use crate::abi::Flags;
use crate::atomic::{data_type, op_names, operation, type_name};
use crate::c;
use crate::error::{OrFail, fail, runtime, valid};
use crate::event::Handle;
use crate::recording::{self, Kind};
use crate::strict::Operation;
use crate::team::Tm;

/// Collective over the job: the least of the ranks' values.
pub fn least(runtime: &'static Runtime, mut value: u64) -> gasline_core::Result<u64> {
    let word = (&raw mut value).cast::<u8>();
    let mut done = Event::new();
    let reduction = Reduction::built_in(AtomicType::U64, AtomicOp::Min)?;
    // SAFETY: the word outlasts the wait.
    unsafe { runtime.allreduce(runtime.world(), (word, word), 1, reduction, &mut done) }?;
    runtime.wait(&done)?;
    Ok(value)
}

#[inline(always)]
pub fn start(
    call: &'static str,
    tm: Option<&Tm>,
    collective: impl FnOnce(&'static Runtime, &Team, &mut Event) -> gasline_core::Result<()>,
) -> Handle {
    recording::start_operation(call, Kind::Collective, Operation::plain)
        .finish(begin(call, tm, collective))
}

/// The same inside a call that has been entered.
#[inline(always)]
pub fn begin(
    call: &'static str,
    tm: Option<&Tm>,
    collective: impl FnOnce(&'static Runtime, &Team, &mut Event) -> gasline_core::Result<()>,
) -> Handle {
    let mut done = Event::new();
    collective(runtime(call), valid(call, tm).team(call), &mut done).or_fail(call);
    done.into()
}

#[unsafe(no_mangle)]
extern "C" fn gex_Coll_BarrierNB(tm: Option<&Tm>, _: Flags) -> Handle {
    start("gex_Coll_BarrierNB", tm, Runtime::barrier)
}

#[unsafe(no_mangle)]
extern "C" fn gex_Coll_BroadcastNB(
    tm: Option<&Tm>,
    root: Rank,
    destination: *mut u8,
    source: *const u8,
    len: usize,
    _: Flags,
) -> Handle {
    // SAFETY: the client keeps the buffers until completion.
    start("gex_Coll_BroadcastNB", tm, |runtime, team, done| unsafe {
        runtime.broadcast(team, root, (destination, source), len, done)
    })
}

/// The operator that a call's arguments describe; or else the job ends.
#[inline(always)]
fn reduction(
    call: &'static str,
    dt: u32,
    size: usize,
    op: u32,
    user: Option<UserOperator>,
    data: *const c_void,
) -> Reduction {
    const BUILT_IN: u32 = c::GEX_OP_AND
        | c::GEX_OP_OR
        | c::GEX_OP_XOR
        | c::GEX_OP_ADD
        | c::GEX_OP_MULT
        | c::GEX_OP_MIN
        | c::GEX_OP_MAX;
    if matches!(op, c::GEX_OP_USER | c::GEX_OP_USER_NC) {
        let user = user.unwrap_or_else(|| fail(call, "user_op is null; give the operator"));
        // SAFETY: the specification lets any thread call the operator, on any copy of the data.
        return unsafe { Reduction::user(size, user, data) }.or_fail(call);
    }
    let Some(operation) = operation(op).filter(|_| op & BUILT_IN != 0) else {
        fail(call, format_args!("{} is not an operator of reductions", op_names(op)))
    };
    let ty = data_type(call, dt);
    if size != ty.size() {
        fail(call, format_args!("{} has {} bytes, not {size}", type_name(dt), ty.size()));
    }
    Reduction::built_in(ty, operation).or_fail(call)
}

#[unsafe(no_mangle)]
extern "C" fn gex_Coll_ReduceToOneNB(
    tm: Option<&Tm>,
    root: Rank,
    destination: *mut u8,
    source: *const u8,
    dt: u32,
    size: usize,
    count: usize,
    op: u32,
    user: Option<UserOperator>,
    data: *const c_void,
    _: Flags,
) -> Handle {
    const CALL: &str = "gex_Coll_ReduceToOneNB";
    let reduction = reduction(CALL, dt, size, op, user, data);
    // SAFETY: the client keeps the buffers until completion.
    start(CALL, tm, |runtime, team, done| unsafe {
        runtime.reduce(team, root, (destination, source), count, reduction, done)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gex_Coll_ReduceToAllNB(
    tm: Option<&Tm>,
    destination: *mut u8,
    source: *const u8,
    dt: u32,
    size: usize,
    count: usize,
    op: u32,
    user: Option<UserOperator>,
    data: *const c_void,
    _: Flags,
) -> Handle {
    const CALL: &str = "gex_Coll_ReduceToAllNB";
    let reduction = reduction(CALL, dt, size, op, user, data);
    // SAFETY: the client keeps the buffers until completion.
    start(CALL, tm, |runtime, team, done| unsafe {
        runtime.allreduce(team, (destination, source), count, reduction, done)
    })
}
