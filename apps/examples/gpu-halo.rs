//! Heat flow on a plate whose rows are spread over the ranks' GPUs, checked against the host.
//!
//! After each step a rank's stream puts its first and last rows into the halo rows of the ranks above
//! and below, and waits for theirs. The host waits for nothing until the end. Ranks may share a GPU.
//!
//!     cargo build --release --example gpu-halo
//!     gasline run -n 4 target/release/examples/gpu-halo

use std::ffi::CStr;
use std::time::Instant;

use gasline::{Device, DeviceClass, MainResult, Stream, World};
use gasline_cuda::Driver;

const WIDTH: usize = 1024;
/// The rows of one rank, without its two halo rows.
const ROWS: usize = 128;
const STEPS: u64 = 100;

/// Sets each inner cell of `to` to the mean of its four neighbours in `from`.
const RELAX: &CStr = c"
.version 6.0
.target sm_50
.address_size 64
.visible .entry relax(.param .u64 to, .param .u64 from, .param .u64 width, .param .u64 rows) {
    .reg .pred %p;
    .reg .u32 %block, %size, %thread;
    .reg .u64 %cell, %width, %row, %column, %at, %other;
    .reg .f32 %sum, %next;
    mov.u32 %block, %ctaid.x;
    mov.u32 %size, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %thread, %block, %size, %thread;
    cvt.u64.u32 %cell, %thread;
    ld.param.u64 %width, [width];
    ld.param.u64 %other, [rows];
    div.u64 %row, %cell, %width;
    setp.ge.u64 %p, %row, %other;
    rem.u64 %column, %cell, %width;
    setp.eq.or.u64 %p, %column, 0, %p;
    add.u64 %column, %column, 1;
    setp.eq.or.u64 %p, %column, %width, %p;
    @%p ret;

    // The cell above this one has the thread's own number, because of the halo row.
    ld.param.u64 %at, [from];
    mad.lo.u64 %at, %cell, 4, %at;
    ld.f32 %sum, [%at];
    mad.lo.u64 %other, %width, 8, %at;
    ld.f32 %next, [%other];
    add.rn.f32 %sum, %sum, %next;
    mad.lo.u64 %at, %width, 4, %at;
    ld.f32 %next, [%at+-4];
    add.rn.f32 %sum, %sum, %next;
    ld.f32 %next, [%at+4];
    add.rn.f32 %sum, %sum, %next;
    mul.rn.f32 %sum, %sum, 0.25;
    ld.param.u64 %at, [to];
    add.u64 %cell, %cell, %width;
    mad.lo.u64 %at, %cell, 4, %at;
    st.f32 [%at], %sum;
}";

/// The same steps on the host, for a whole plate.
fn reference(mut plate: Vec<f32>) -> Vec<f32> {
    for _ in 0..STEPS {
        let old = plate.clone();
        let inner = (WIDTH..old.len() - WIDTH).filter(|at| (1..WIDTH - 1).contains(&(at % WIDTH)));
        for at in inner {
            plate[at] = (old[at - WIDTH] + old[at + WIDTH] + old[at - 1] + old[at + 1]) * 0.25;
        }
    }
    plate
}

fn simulate(world: &World) -> MainResult {
    let (rank, size) = (world.rank(), world.size());
    let driver = Driver::get()?;
    let number = rank as i32 % driver.device_count()?;
    let device = Device::open(DeviceClass::Cuda, number)?;
    let cuda = driver.primary_context(number)?.enter()?;
    let (relax, kernels) = (cuda.load_kernel(RELAX, c"relax")?, cuda.create_stream()?);
    // SAFETY: the stream is of the primary context, and is never destroyed.
    let stream = unsafe { Stream::from_raw(device, kernels.as_raw()) };

    let cells = (size as usize * ROWS + 2) * WIDTH;
    let plate: Vec<f32> = (0..cells).map(|at| (at * 7919 % 1009) as f32).collect();
    let band = &plate[rank as usize * ROWS * WIDTH..][..(ROWS + 2) * WIDTH];
    let (mut old, mut new) =
        (world.alloc_device(device, band.len())?, world.alloc_device(device, band.len())?);
    old.local().put(band)?;
    new.local().put(band)?;
    // The number of rows that have come from above, and from below.
    let arrived = world.alloc_device::<u64>(device, 2)?;
    let flag = |rank, side: usize| arrived.on(rank)?.slice(side..=side);
    // For each neighbour: its rank, the row that it needs, its halo row, and which side it is on.
    let above = rank.checked_sub(1).map(|above| (above, 1, ROWS + 1, 0));
    let below = (rank + 1 < size).then_some((rank + 1, ROWS, 0, 1));
    let row = |index: usize| index * WIDTH..(index + 1) * WIDTH;

    let started = Instant::now();
    for step in 1..=STEPS {
        let arguments = [new.device_pointer(), old.device_pointer(), WIDTH as u64, ROWS as u64];
        // SAFETY: the kernel keeps within the two bands, and writes no halo row.
        unsafe { cuda.launch(relax, (ROWS * WIDTH) as u32, &arguments, &kernels) }?;
        for (peer, edge, halo, side) in above.into_iter().chain(below) {
            let (to, from) = (new.on(peer)?.slice(row(halo))?, new.local().slice(row(edge))?);
            to.put_signal_on_stream(from, flag(peer, 1 - side)?, 1, &stream)?;
        }
        // A neighbour's row also shows that it has finished reading its halo of the step before.
        for (.., side) in above.into_iter().chain(below) {
            flag(rank, side)?.signal_wait_on_stream(step, &stream)?;
        }
        (old, new) = (new, old);
    }
    stream.synchronize()?;
    let each = started.elapsed() / STEPS as u32;

    let result = old.local().slice(WIDTH..(ROWS + 1) * WIDTH)?.to_vec()?;
    if let Some(result) = world.gather(0, &result)? {
        if result != reference(plate)[WIDTH..cells - WIDTH] {
            return Err("the plate differs from the one computed on the host".into());
        }
        let name = driver.device_name(number)?;
        println!("{STEPS} steps on {size} ranks match the host: {each:.1?} a step on {name}");
    }
    old.free()?;
    Ok(new.free()?)
}

/// Runs one rank.
pub fn main() {
    gasline::run(simulate);
}
