//! Devices, their contexts and their streams.

use std::sync::{Arc, Mutex};

use gasline_cuda::{Context, Driver, Rows, Stream};

use crate::layout::Span;
use crate::sync::lock;
use crate::{Error, Result};

/// The primary context of each device that has been used, in order of first use.
static PRIMARIES: Mutex<Vec<Arc<Gpu>>> = Mutex::new(Vec::new());

/// A family of devices with one programming interface.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceClass {
    /// NVIDIA's CUDA.
    Cuda,
    /// AMD's HIP, which is refused.
    Hip,
    /// Intel's Level Zero, which is refused.
    LevelZero,
}

impl DeviceClass {
    /// The names of this host's devices of the class, by number; or why there are none. It loads
    /// the driver, but makes no context and needs no job.
    pub fn devices(self) -> Result<Vec<String>> {
        let driver = self.driver()?;
        Ok((0..driver.device_count()?)
            .map(|number| driver.device_name(number))
            .collect::<gasline_cuda::Result<_>>()?)
    }

    fn driver(self) -> Result<&'static Driver> {
        let name = match self {
            Self::Cuda => return Ok(Driver::get()?),
            Self::Hip => "HIP",
            Self::LevelZero => "Level Zero",
        };
        Err(Error::invalid(format!(
            "{name} devices are not supported; use CUDA, or copy through host memory"
        )))
    }
}

impl From<gasline_cuda::Error> for Error {
    fn from(error: gasline_cuda::Error) -> Self {
        Self::resource(error.to_string())
    }
}

/// A device that can hold segments.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Device {
    pub(crate) number: i32,
}

impl Device {
    /// The device that the driver knows by `number`. This loads the driver, but makes no context.
    pub fn open(class: DeviceClass, number: i32) -> Result<Self> {
        let count = class.driver()?.device_count()?;
        if !(0..count).contains(&number) {
            return Err(Error::invalid(format!(
                "there is no CUDA device {number}: this process sees {count}, numbered from 0; \
                 check CUDA_VISIBLE_DEVICES"
            )));
        }
        Ok(Self { number })
    }

    /// Its primary context, which the first call makes.
    pub(crate) fn primary(self) -> Result<Arc<Gpu>> {
        let mut primaries = lock(&PRIMARIES);
        if let Some(gpu) = primaries.iter().find(|gpu| gpu.device == self) {
            return Ok(Arc::clone(gpu));
        }
        let context = Driver::get()?.primary_context(self.number).map_err(|error| {
            Error::resource(format!(
                "cannot make a context on CUDA device {}: {error}; check its free memory and \
                 compute mode with nvidia-smi",
                self.number
            ))
        })?;
        let gpu = Gpu::new(self, context);
        primaries.push(Arc::clone(&gpu));
        Ok(gpu)
    }

    /// The device through which to map memory of the device `uuid`. One that this rank uses
    /// already is preferred, since each context takes time and device memory.
    pub(crate) fn for_reaching(uuid: [u8; 16]) -> Result<Self> {
        let driver = Driver::get()?;
        let used: Vec<Self> = lock(&PRIMARIES).iter().map(|gpu| gpu.device).collect();
        let same = (0..driver.device_count()?)
            .find(|number| driver.device_uuid(*number).is_ok_and(|found| found == uuid))
            .map(|number| Self { number });
        (same.filter(|same| used.contains(same)).or(used.first().copied()).or(same))
            .ok_or_else(|| Error::resource("its device is hidden from this process"))
    }
}

/// A context, and its streams that are not in use.
pub(crate) struct Gpu {
    pub device: Device,
    pub context: Context,
    idle: Mutex<Vec<Stream>>,
}

impl Gpu {
    pub fn new(device: Device, context: Context) -> Arc<Self> {
        Arc::new(Self { device, context, idle: Mutex::default() })
    }

    /// A stream with nothing on it, so that no transfer waits for another.
    pub fn lease(self: &Arc<Self>) -> gasline_cuda::Result<Lease> {
        let idle = lock(&self.idle).pop();
        let stream = idle.map_or_else(|| self.context.enter()?.create_stream(), Ok)?;
        Ok(Lease { gpu: Arc::clone(self), stream: Some(stream) })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if let Ok(current) = self.context.enter() {
            // A stream that cannot be destroyed goes with its context.
            lock(&self.idle).drain(..).for_each(|stream| drop(current.destroy_stream(stream)));
        }
    }
}

/// The sole use of a stream, which is idle when this is dropped.
pub(crate) struct Lease {
    pub gpu: Arc<Gpu>,
    stream: Option<Stream>,
}

impl Lease {
    pub fn stream(&self) -> &Stream {
        self.stream.as_ref().expect("only dropping takes the stream")
    }

    /// Starts to copy the second span of each pair to the first. After an error none is running.
    ///
    /// # Safety
    /// The spans may be read and written until the stream is idle.
    pub unsafe fn copy(
        &self,
        mut pairs: impl Iterator<Item = (Span, Span)>,
    ) -> gasline_cuda::Result<()> {
        let current = self.gpu.context.enter()?;
        let stream = self.stream();
        let rows = |span: Span| Rows { address: span.address, stride: span.stride };
        // SAFETY: the caller's promise.
        let started = pairs.try_for_each(|(to, from)| unsafe {
            current.copy_rows((rows(to), rows(from)), (to.element, to.count), stream)
        });
        started.inspect_err(|_| drop(current.synchronize(stream)))
    }

    /// Once the process is ending it never is, so that the exit status stands.
    pub fn is_idle(&self) -> gasline_cuda::Result<bool> {
        match self.gpu.context.enter().and_then(|current| current.is_idle(self.stream())) {
            Err(error) if error.is_shutdown() => Ok(false),
            result => result,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.gpu.idle).extend(self.stream.take());
    }
}
