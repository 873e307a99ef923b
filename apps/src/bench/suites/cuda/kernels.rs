//! Puts in the order of a stream, and from kernels.

use std::cell::Cell;
use std::ffi::CString;

use gasline::raw::Location;
use gasline_cuda::{Kernel, Stream};

use super::super::bench::WINDOW;
use super::{Bench, Gpu, Kind, Meter, Result, Row, expect};

/// Enough threads to fill a large GPU.
const MOST_THREADS: u64 = 256 << 10;

/// What rank 0 sets up for its first such row. That changes how the runtime serves its device, so these
/// rows come after the others.
pub struct Kernels {
    step: Kernel,
    scatter: Kernel,
    quiet: Kernel,
    stream: Stream,
    /// The peer's device segment if it is a neighbour, and otherwise its host segment.
    target: (Location, usize),
    handle: u64,
}

impl Kernels {
    fn of(bench: &Bench) -> Result<(&Gpu, &Self)> {
        let gpu = bench.gpu.as_ref().expect("this suite has a device");
        if let Some(kernels) = gpu.kernels.get() {
            return Ok((gpu, kernels));
        }
        let cuda = gpu.enter()?;
        let ptx = CString::new(include_str!("kernels.ptx"))?;
        let [step, scatter, quiet] = cuda.load_kernels(&ptx, [c"step", c"scatter", c"quiet"])?;
        let target =
            if gpu.bare.is_some() { gpu.remote } else { (bench.peer.into(), bench.remote) };
        let handle = bench.runtime.open_to_kernels(gpu.local.0.endpoint, &[target.0])? as u64;
        let stream = cuda.create_stream()?;
        Ok((gpu, gpu.kernels.get_or_init(|| Self { step, scatter, quiet, stream, target, handle })))
    }

    fn launch(&self, gpu: &Gpu, kernel: Kernel, threads: u64, arguments: &[u64]) -> Result<()> {
        // SAFETY: the callers keep within the buffers, which are there for this.
        Ok(unsafe { gpu.enter()?.launch(kernel, threads as u32, arguments, &self.stream) }?)
    }

    /// Waits until the puts of the stream and of its kernels are complete.
    fn finish(&self, gpu: &Gpu) -> Result<()> {
        self.launch(gpu, self.quiet, 1, &[self.handle])?;
        Ok(gpu.enter()?.synchronize(&self.stream)?)
    }

    fn check(&self, bench: &Bench, len: usize, value: u64) -> Result<()> {
        let mut words = vec![0u64; len / 8];
        let (at, address) = self.target;
        // SAFETY: both buffers have this length.
        unsafe { bench.runtime.get_blocking(words.as_mut_ptr().cast(), at, address, len) }?;
        expect(words.iter().all(|word| *word == value), "the target lacks what a kernel put")
    }
}

/// A time step: a kernel alone, a kernel and then a put on its stream, and a kernel that puts.
pub fn steps(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (gpu, kernels) = Kernels::of(bench)?;
    let (len, (at, to)) = (meter.bytes(), kernels.target);
    let value = Cell::new(0);
    let run = |count, handle, puts_after| -> Result<()> {
        for _ in 0..count {
            value.set(value.get() + 1);
            let arguments = [gpu.local.1 as u64, len as u64 / 8, value.get(), handle, to as u64];
            kernels.launch(gpu, kernels.step, 1, &arguments)?;
            if puts_after {
                let source = (gpu.local.1 as *const u8, len);
                // SAFETY: both buffers have this length, and are there for this.
                unsafe {
                    bench.runtime.put_on_stream(at, to, source, None, kernels.stream.as_raw())
                }?;
            }
        }
        kernels.finish(gpu)
    };
    let rows = meter.side_by_side(
        Kind::Rate,
        [
            ("kernel_base", &mut |count| run(count, 0, false)),
            ("kernel_then_put", &mut |count| run(count, 0, true)),
            ("kernel_with_put", &mut |count| run(count, kernels.handle, false)),
        ],
    )?;
    for (handle, puts_after) in [(0, true), (kernels.handle, false)] {
        run(1, handle, puts_after)?;
        kernels.check(bench, len, value.get())?;
    }
    Ok(rows)
}

/// A kernel's puts of scattered words, against stores to its own memory.
pub fn scatter(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (gpu, kernels) = Kernels::of(bench)?;
    let (words, value) = (WINDOW as u64 / 8, u64::from(bench.new_seed()));
    let run = |count: u64, to: usize, handle| {
        let arguments = [to as u64, words - 1, count, value, handle];
        kernels.launch(gpu, kernels.scatter, count.min(MOST_THREADS), &arguments)?;
        kernels.finish(gpu)
    };
    let mut puts = |count| run(count, kernels.target.1, kernels.handle);
    let mut stores = |count| run(count, gpu.local.1, 0);
    let rows = meter.side_by_side(
        Kind::Rate,
        [("kernel_scatter_base", &mut stores), ("kernel_scatter", &mut puts)],
    )?;
    puts(words)?;
    kernels.check(bench, WINDOW, value)?;
    Ok(rows)
}
