//! What a program does with CUDA by itself. Results are checked this way, not through the runtime.

use gasline::raw::{Completion, Config, Endpoint, Event, Location, Runtime, Segment};
use gasline::{Device, DeviceClass, Rank};
use gasline_cuda::{Current, Driver, Stream};

pub const POISON: u8 = 0xA5;

pub fn join(segment: usize) -> &'static Runtime {
    let runtime = Runtime::init(&Config::default()).unwrap();
    runtime.attach(segment).unwrap();
    runtime
}

pub fn barrier(runtime: &'static Runtime) {
    runtime.barrier_blocking(runtime.world()).unwrap();
}

pub fn next(runtime: &Runtime) -> Rank {
    (runtime.rank() + 1) % runtime.size()
}

pub fn previous(runtime: &Runtime) -> Rank {
    (runtime.rank() + runtime.size() - 1) % runtime.size()
}

pub fn is_hip() -> bool {
    std::env::var_os("GASLINE_TEST_HIP").is_some()
}

pub fn device() -> Device {
    Device::open(if is_hip() { DeviceClass::Hip } else { DeviceClass::Cuda }, 0).unwrap()
}

pub fn is_driver_loaded() -> bool {
    std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda.so")
}

/// A function of the driver that the runtime has no use for.
///
/// # Safety
/// `F` is its type.
pub unsafe fn driver_function<F: Copy>(name: &str) -> F {
    Driver::get().unwrap();
    // SAFETY: the library is loaded for good, and the caller vouches for the type.
    unsafe { *libloading::Library::new("libcuda.so.1").unwrap().get::<F>(name.as_bytes()).unwrap() }
}

pub fn random(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Runs `body` on a new stream of the first device, and waits for the stream.
pub fn on_stream<T>(body: impl FnOnce(&Current, &Stream) -> T) -> T {
    let current = device().context().unwrap().enter().unwrap();
    let stream = current.create_stream().unwrap();
    let result = body(&current, &stream);
    current.synchronize(&stream).unwrap();
    current.destroy_stream(stream).unwrap();
    result
}

/// Collective: binds a segment to a new endpoint, and publishes that.
pub fn publish(runtime: &'static Runtime, segment: &Segment) -> Memory {
    let endpoint = runtime.create_endpoint().unwrap();
    runtime.bind_segment(endpoint, segment).unwrap();
    runtime.publish(runtime.world(), &[endpoint]).unwrap();
    Memory { base: segment.base() as usize, endpoint, on_device: segment.is_on_device() }
}

/// Starts an operation, and waits for it.
pub fn complete(
    runtime: &'static Runtime,
    start: impl FnOnce(Completion<'_>) -> gasline::Result<()>,
) -> gasline::Result<()> {
    let mut done = Event::new();
    start(Completion::new(&mut done))?;
    runtime.wait(&done)
}

/// Memory of this rank, which has its like at the same endpoint of every other.
#[derive(Debug, Clone, Copy)]
pub struct Memory {
    pub base: usize,
    pub endpoint: Endpoint,
    pub on_device: bool,
}

impl Memory {
    pub fn attached(runtime: &Runtime) -> Self {
        let base = runtime.segment(runtime.rank().into()).unwrap().base;
        Self { base, endpoint: 0, on_device: false }
    }

    /// Collective. It is kept for good.
    pub fn on_device(runtime: &'static Runtime, len: usize) -> Self {
        publish(runtime, &runtime.create_device_segment(device(), len).unwrap())
    }

    /// The endpoint and first address of its like on `rank`.
    pub fn of(self, runtime: &Runtime, rank: Rank) -> (Location, usize) {
        let at = Location { rank, endpoint: self.endpoint };
        (at, runtime.segment(at).unwrap().base)
    }

    pub fn at(self, offset: usize) -> *mut u8 {
        (self.base + offset) as *mut u8
    }

    fn copy(self, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: cases keep within their memory, and let no transfer race with this.
        unsafe {
            if self.on_device {
                on_stream(|cuda, stream| {
                    cuda.copy(to as usize, from as usize, len, stream).unwrap()
                });
            } else {
                to.copy_from(from, len);
            }
        }
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        self.copy(self.at(offset), bytes.as_ptr(), bytes.len());
    }

    #[track_caller]
    pub fn check(self, offset: usize, expected: &[u8], what: &str) {
        let mut found = vec![0; expected.len()];
        self.copy(found.as_mut_ptr(), self.at(offset), expected.len());
        if found != expected {
            let wrong = found.iter().zip(expected).position(|(found, expected)| found != expected);
            panic!("{what}: byte {wrong:?} of {} is wrong", expected.len());
        }
    }
}
