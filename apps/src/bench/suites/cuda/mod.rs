//! Put and get with CUDA device memory, each timed in turns with the best that could be expected.

mod kernels;

use std::sync::OnceLock;

use gasline::raw::{Completion, Event, Location, Runtime};
use gasline::{Device, DeviceClass};
use gasline_cuda::{Context, Current, Driver, IpcHandle, Stream};

use super::{Bench, Case, Measure, Meter, Result, Row, Suite, expect, pattern};
use crate::bench::results::Kind;

/// Larger transfers overlap, and are shown as a rate.
const MAX_LATENCY: usize = 64 << 10;

pub const SUITE: Suite = Suite {
    name: "cuda",
    title: "CUDA device memory",
    about: "From rank 0 to the last rank, with names that give the source and then the \
            destination. Each row is timed in turns with its _base: between neighbours, the bare \
            driver call with pinned host memory; over a network, the same transfer between host \
            segments. The kernel rows put 4 KiB after or within a kernel, and scattered words from one, \
            to a neighbour's device or a far rank's host; their base is the kernel with no put.",
    cases: |choice| {
        let ways: [(_, Measure); _] = [
            ("put_gpu_gpu", |bench, meter| measure(bench, meter, Verb::Put, [true, true])),
            ("put_host_gpu", |bench, meter| measure(bench, meter, Verb::Put, [false, true])),
            ("put_gpu_host", |bench, meter| measure(bench, meter, Verb::Put, [true, false])),
            ("get_gpu_host", |bench, meter| measure(bench, meter, Verb::Get, [true, false])),
        ];
        let sizes = choice.sizes(&[8, 1 << 20, 256 << 20], 1);
        let case =
            |(name, run), bytes| Case::new(name, bytes, run).weight(1 + (bytes >> 26) as u32);
        let copies =
            ways.into_iter().flat_map(|way| sizes.iter().map(move |bytes| case(way, *bytes)));
        let of_kernels = [
            Case::new("kernel_then_put", 4096, kernels::steps),
            Case::new("kernel_scatter", 8, kernels::scatter),
        ];
        copies.chain(of_kernels).collect()
    },
};

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Put,
    Get,
}

/// This rank's device segment, and the peer's.
pub struct Gpu {
    /// Only the two ends have this.
    context: Option<Context>,
    local: (Location, usize),
    remote: (Location, usize),
    /// Only rank 0 has this, and only if its peer is a neighbour.
    bare: Option<Bare>,
    kernels: OnceLock<kernels::Kernels>,
}

/// What a program would set up to call the driver itself.
struct Bare {
    context: Context,
    stream: Stream,
    /// The peer's device segment.
    mapped: usize,
    pinned: usize,
}

impl Gpu {
    fn enter(&self) -> Result<Current> {
        Ok(self.context.expect("only an end measures").enter()?)
    }

    /// Collective. Ranks on one host take its devices in turn.
    pub fn new(runtime: &'static Runtime, peer: gasline::Rank, len: usize) -> Result<Self> {
        let (driver, rank) = (Driver::get()?, runtime.rank());
        let place = runtime.host_ranks().iter().position(|other| *other == rank).unwrap_or(0);
        let number = place as i32 % driver.device_count()?;
        let (endpoint, mut handle) = (runtime.create_endpoint()?, [0; 64]);
        let context =
            (rank == 0 || rank == peer).then(|| driver.primary_context(number)).transpose()?;
        if let Some(context) = context {
            let device = Device::open(DeviceClass::Cuda, number)?;
            let segment = runtime.create_device_segment(device, len)?;
            runtime.bind_segment(endpoint, &segment)?;
            handle = context.enter()?.export(segment.base() as usize)?.0;
        }
        runtime.publish(runtime.world(), &[endpoint])?;
        let handles = runtime.allgather_values(runtime.world(), &[handle])?;
        let bare = |context: Context| -> Result<_> {
            let (cuda, pinned) = (context.enter()?, vec![1u8; len].leak().as_ptr() as usize);
            // SAFETY: the memory is never freed.
            unsafe { cuda.pin(pinned, len) }?;
            let mapped = cuda.import(IpcHandle(handles[peer as usize]))?;
            Ok(Bare { context, stream: cuda.create_stream()?, mapped, pinned })
        };
        let bare = context
            .filter(|_| rank == 0 && runtime.neighbours().contains(&peer))
            .map(bare)
            .transpose()?;
        let segment = |rank| {
            let at = Location { rank, endpoint };
            (at, runtime.segment(at).expect("both ends have published").base)
        };
        Ok(Self {
            context,
            local: segment(0),
            remote: segment(peer),
            bare,
            kernels: OnceLock::new(),
        })
    }
}

/// `on_gpu` says whether the source, and the destination, is device memory.
fn measure(bench: &Bench, meter: &Meter<'_>, verb: Verb, on_gpu: [bool; 2]) -> Result<Vec<Row>> {
    let (gpu, runtime) = (bench.gpu.as_ref().expect("this suite has a device"), bench.runtime);
    let (len, name) = (meter.bytes(), meter.name());
    let here = |on_gpu| if on_gpu { gpu.local } else { (runtime.rank().into(), bench.local) };
    let there = |on_gpu| if on_gpu { gpu.remote } else { (bench.peer.into(), bench.remote) };
    let ends = |[source, destination]: [bool; 2]| match verb {
        Verb::Put => (here(source), there(destination)),
        Verb::Get => (there(source), here(destination)),
    };
    let kind = if len <= MAX_LATENCY { Kind::Latency } else { Kind::Rate };
    // Of the `count` operations of a batch, how many are started before each wait.
    let rounds = |count: u64| if kind == Kind::Latency { (count, 1) } else { (1, count) };

    let transfer = |on_gpu, count| -> Result<()> {
        let ((source, from), (destination, to)) = ends(on_gpu);
        let (waits, overlapping) = rounds(count);
        for _ in 0..waits {
            let mut done = Event::new();
            for _ in 0..overlapping {
                let done = Completion::new(&mut done);
                // SAFETY: all four buffers have this length, and are there for this.
                unsafe {
                    match verb {
                        Verb::Put => runtime.put_from_any(destination, to, from as _, len, done),
                        Verb::Get => runtime.get_into_any(to as _, source, from, len, done),
                    }
                }?;
            }
            runtime.wait(&done)?;
        }
        Ok(())
    };
    let mut ours = |count| transfer(on_gpu, count);
    let mut base = |count| match &gpu.bare {
        Some(bare) => bare.copy(gpu.local.1, (verb, on_gpu), len, rounds(count)),
        None => transfer([false; 2], count),
    };
    let rows =
        meter.side_by_side(kind, [(&format!("{name}_base"), &mut base), (name, &mut ours)])?;

    // Both ways have written the destination, so the check is of one more transfer.
    let (((source, from), (destination, to)), seed) = (ends(on_gpu), bench.new_seed());
    let mut bytes = vec![0; len];
    pattern::fill(&mut bytes, seed);
    // SAFETY: as above.
    unsafe { runtime.put_blocking(source, from, bytes.as_ptr(), len) }?;
    transfer(on_gpu, 1)?;
    bytes.fill(0);
    // SAFETY: as above.
    unsafe { runtime.get_blocking(bytes.as_mut_ptr(), destination, to, len) }?;
    expect(pattern::matches(&bytes, seed), "the destination lacks what was copied")?;
    Ok(rows)
}

impl Bare {
    fn copy(
        &self,
        own: usize,
        (verb, on_gpu): (Verb, [bool; 2]),
        len: usize,
        (waits, overlapping): (u64, u64),
    ) -> Result<()> {
        let devices = if verb == Verb::Put { [own, self.mapped] } else { [self.mapped, own] };
        let [from, to] = [0, 1].map(|end| if on_gpu[end] { devices[end] } else { self.pinned });
        let (cuda, stream) = (self.context.enter()?, &self.stream);
        for _ in 0..waits {
            for _ in 0..overlapping {
                // SAFETY: both buffers have this length, and are there for this.
                unsafe {
                    match on_gpu {
                        [true, true] => cuda.copy_on_device(to, from, len, stream),
                        _ => cuda.copy(to, from, len, stream),
                    }
                }?;
            }
            cuda.synchronize(stream)?;
        }
        Ok(())
    }
}
