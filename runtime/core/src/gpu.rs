//! Devices, their contexts and their streams.

mod service;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};

use gasline_cuda::{Context, Driver, Rows, Stream};

pub(crate) use self::service::{Action, Errand, Pinned, Service, upload};
use crate::layout::Span;
use crate::sync::lock;
use crate::{Error, Result};

/// The primary context of each device that has been used, in order of first use.
static PRIMARIES: Mutex<Vec<Arc<Gpu>>> = Mutex::new(Vec::new());

static FIRST_OPENED: OnceLock<Device> = OnceLock::new();

/// A family of devices with one programming interface.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceClass {
    /// NVIDIA's CUDA.
    Cuda,
    /// AMD's HIP, which is untested on hardware.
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
        match self {
            Self::Cuda => Ok(Driver::get()?),
            Self::Hip => Ok(Driver::hip()?),
            Self::LevelZero => Err(Error::invalid(
                "Level Zero devices are not supported; use CUDA or HIP, or copy through host memory",
            )),
        }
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
    pub(crate) class: DeviceClass,
    pub(crate) number: i32,
}

impl std::fmt::Display for Device {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} device {}", self.driver().name(), self.number)
    }
}

impl Device {
    /// The device that the driver knows by `number`. This loads the driver, but makes no context.
    pub fn open(class: DeviceClass, number: i32) -> Result<Self> {
        let driver = class.driver()?;
        let count = driver.device_count()?;
        let device = Self { class, number };
        if !(0..count).contains(&number) {
            return Err(Error::invalid(format!(
                "there is no {device}: this process sees {count}, numbered from 0; check {}",
                driver.visibility_variable()
            )));
        }
        FIRST_OPENED.get_or_init(|| device);
        Ok(device)
    }

    /// Its primary context, for the safe API's streams.
    #[doc(hidden)]
    pub fn context(self) -> Result<Context> {
        Ok(self.primary()?.context)
    }

    pub(crate) fn driver(self) -> &'static Driver {
        self.class.driver().expect("a device is made only once its driver is loaded")
    }

    /// Its primary context, which the first call makes.
    pub(crate) fn primary(self) -> Result<Arc<Gpu>> {
        let mut primaries = lock(&PRIMARIES);
        if let Some(gpu) = primaries.iter().find(|gpu| gpu.device == self) {
            return Ok(Arc::clone(gpu));
        }
        let context = self.driver().primary_context(self.number).map_err(|error| {
            Error::resource(format!(
                "cannot make a context on {self}: {error}; check its free memory and compute mode \
                 with {}",
                self.driver().tool()
            ))
        })?;
        let gpu = Gpu::new(self, context);
        primaries.push(Arc::clone(&gpu));
        Ok(gpu)
    }

    /// The one of `class` that every process knows as `uuid`, unless it is hidden from this one.
    pub(crate) fn with_uuid(class: DeviceClass, uuid: [u8; 16]) -> Result<Option<Self>> {
        let driver = class.driver()?;
        let is_it = |number: &i32| driver.device_uuid(*number).is_ok_and(|found| found == uuid);
        Ok((0..driver.device_count()?).find(is_it).map(|number| Self { class, number }))
    }

    /// The device through which to map memory of `owner`. One that this rank uses already is
    /// preferred, since each context takes time and device memory.
    pub(crate) fn for_reaching(class: DeviceClass, owner: Option<Self>) -> Result<Self> {
        let mut used = Vec::from_iter(lock(&PRIMARIES).iter().map(|gpu| gpu.device));
        used.retain(|device| device.class == class);
        (owner.filter(|owner| used.contains(owner)).or(used.first().copied()).or(owner))
            .ok_or_else(|| Error::resource("its device is hidden from this process"))
    }
}

/// A context, and its streams that are not in use.
pub(crate) struct Gpu {
    pub device: Device,
    pub context: Context,
    idle: Mutex<Vec<Stream>>,
    /// A second handle to the first stream, for when the device has no room for another.
    shared: OnceLock<Stream>,
    /// Set once streams or kernels here may wait for the runtime. It then calls the driver only on the
    /// program's threads and the service's own.
    pub service: OnceLock<Service>,
    /// The other uses of the driver, which began before that.
    users: AtomicUsize,
    /// Held while the service is made.
    pub starting: Mutex<()>,
}

/// Leave to call the driver where blocking in it would hold up other ranks.
pub(crate) struct DriverUse<'a>(&'a Gpu);

impl Drop for DriverUse<'_> {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, SeqCst);
    }
}

impl Gpu {
    pub fn new(device: Device, context: Context) -> Arc<Self> {
        let service = OnceLock::new();
        let starting = Mutex::default();
        Arc::new(Self {
            device,
            context,
            idle: Mutex::default(),
            shared: OnceLock::new(),
            service,
            users: 0.into(),
            starting,
        })
    }

    /// The one for a stream's work that names no device memory of this rank: the context that is
    /// current if the rank uses that, or else the first.
    pub fn for_streams(call: &str) -> Result<Arc<Self>> {
        let primaries = lock(&PRIMARIES).clone();
        let is_current = |gpu: &&Arc<Self>| {
            gpu.device.driver().current_context().is_ok_and(|it| it == Some(gpu.context))
        };
        match (primaries.iter().find(is_current).or(primaries.first()), FIRST_OPENED.get()) {
            (Some(gpu), _) => Ok(Arc::clone(gpu)),
            (None, Some(device)) => device.primary(),
            (None, None) => Err(Error::invalid(format!(
                "{call}: this rank has no device; first call gex_MK_Create or Device::open"
            ))),
        }
    }

    /// The service, or else leave to call the driver.
    pub fn service_or_driver(&self) -> std::result::Result<DriverUse<'_>, &Service> {
        self.users.fetch_add(1, SeqCst);
        let leave = DriverUse(self);
        std::sync::atomic::fence(SeqCst);
        self.service.get().map_or(Ok(leave), Err)
    }

    /// For a thread that has set the service.
    pub fn has_driver_users(&self) -> bool {
        std::sync::atomic::fence(SeqCst);
        self.users.load(SeqCst) != 0
    }

    /// A stream with nothing on it, so that no transfer waits for another. But a stream takes device
    /// memory, and a program may have taken all of that. Transfers then share one.
    pub fn lease(self: &Arc<Self>) -> gasline_cuda::Result<Lease> {
        let idle = lock(&self.idle).pop();
        let own = match idle.map_or_else(|| self.create_stream(), Ok) {
            Err(error) if error.is_out_of_memory() && self.shared.get().is_some() => None,
            stream => Some(stream?),
        };
        Ok(Lease { gpu: Arc::clone(self), own })
    }

    fn create_stream(&self) -> gasline_cuda::Result<Stream> {
        let stream = self.context.enter()?.create_urgent_stream()?;
        // SAFETY: no stream is destroyed before `self` is.
        self.shared.get_or_init(|| unsafe { Stream::from_raw(stream.as_raw()) });
        Ok(stream)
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

/// The use of a stream, whose work for this holder is done when this is dropped.
pub(crate) struct Lease {
    pub gpu: Arc<Gpu>,
    own: Option<Stream>,
}

impl Lease {
    pub fn stream(&self) -> &Stream {
        self.own.as_ref().or(self.gpu.shared.get()).expect("a lease has one or the other")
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
        lock(&self.gpu.idle).extend(self.own.take());
    }
}
