//! Cases that run kernels, and so need a GPU.

use std::ffi::CStr;

use gasline::raw::{AtomicOp, Signal};

use crate::client::*;

const WORDS: usize = 300_001;
const LEN: usize = 8 * WORDS;

/// Waits until `*flag` is `round`, and then sets `to[i]` to the complement of `from[i]`.
const INVERT: &CStr = c"
.version 6.0
.target sm_50
.address_size 64
.visible .entry invert(.param .u64 to, .param .u64 from, .param .u64 count,
                       .param .u64 flag, .param .u64 round) {
    .reg .pred %p;
    .reg .u32 %block, %width, %thread;
    .reg .u64 %i, %a, %b, %word;
    ld.param.u64 %a, [flag];
    ld.param.u64 %b, [round];
WAIT:
    ld.volatile.u64 %word, [%a];
    setp.ne.u64 %p, %word, %b;
    @%p bra WAIT;
    membar.sys;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %thread, %block, %width, %thread;
    cvt.u64.u32 %i, %thread;
    mov.u32 %block, %nctaid.x;
    mul.wide.u32 %b, %block, %width;
NEXT:
    ld.param.u64 %a, [count];
    setp.ge.u64 %p, %i, %a;
    @%p ret;
    ld.param.u64 %a, [from];
    mad.lo.u64 %a, %i, 8, %a;
    ld.volatile.u64 %word, [%a];
    not.b64 %word, %word;
    ld.param.u64 %a, [to];
    mad.lo.u64 %a, %i, 8, %a;
    st.u64 [%a], %word;
    add.u64 %i, %i, %b;
    bra NEXT;
}";

/// A kernel that is already running waits for a peer's signal, and reads what the peer put. So no
/// transfer can have waited for the client's stream. The peer then gets what the kernel wrote.
pub fn read_what_a_peer_put() {
    let runtime = join(LEN);
    let (host, gpu) = (Memory::attached(runtime), Memory::on_device(runtime, 2 * LEN + 8));
    let (at, base) = gpu.of(runtime, next(runtime));
    let invert = on_stream(|cuda, _| cuda.load_kernel(INVERT, c"invert").unwrap());
    for round in 1..=3 {
        let sent = random(10 * round + u64::from(runtime.rank()), LEN);
        host.write(0, &sent);
        gpu.write(0, &vec![POISON; 2 * LEN]);
        on_stream(|cuda, stream| {
            let [from, to, flag] = [0, LEN, 2 * LEN].map(|offset| gpu.at(offset) as u64);
            let signal = Signal { address: base + 2 * LEN, op: AtomicOp::Set, value: round };
            // SAFETY: the kernel and the put keep within the segments.
            unsafe {
                cuda.launch(invert, 1024, &[to, from, WORDS as u64, flag, round], stream).unwrap();
                barrier(runtime);
                complete(runtime, |done| {
                    runtime.put_signal(at, base, (host.at(0), LEN), signal, done)
                })
                .unwrap();
            }
            runtime.wait_until(|| cuda.is_idle(stream).unwrap()).unwrap();
        });
        barrier(runtime);
        // SAFETY: both ranges are in their segments.
        unsafe { runtime.get_blocking(host.at(0), at, base + LEN, LEN) }.unwrap();
        host.check(
            0,
            &Vec::from_iter(sent.iter().map(|byte| !byte)),
            "what the peer's kernel wrote",
        );
        barrier(runtime);
    }
    runtime.finish().unwrap();
}
