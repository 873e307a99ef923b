//! Starting a context's [`Service`], and the thread that calls the driver for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use super::Devices;
use crate::event::{Event, Waiter};
use crate::gpu::{Gpu, Service};
use crate::policy::tuning::{RETRY, SHORT_SPIN};
use crate::sync::lock;
use crate::thread::spawn_own;
use crate::{Error, Result};

/// How often an idle helper asks whether a kernel has faulted, which would leave a gate shut for ever.
const CHECK_EVERY: Duration = Duration::from_secs(1);

fn spawn_helper(body: impl FnOnce() + Send + 'static) -> Result<()> {
    spawn_own("gasline-gpu", &gasline_boot::allowed_cpus(), |_| body()).map_err(|error| {
        Error::resource(format!("cannot start a thread for the GPU: {error}; raise `ulimit -u`"))
    })
}

impl Devices {
    /// The service of a context whose streams or kernels are about to wait for the runtime.
    pub(super) fn service<'a>(
        &'static self,
        gpu: &'a Arc<Gpu>,
        waiter: &dyn Waiter,
    ) -> Result<&'a Service> {
        if let Some(service) = gpu.service.get().filter(|it| it.is_ready.load(Acquire)) {
            return Ok(service);
        }
        let service = self.start_service(gpu)?;
        waiter.wait_for(&mut || !gpu.has_driver_users());
        service.is_ready.store(true, Release);
        Ok(service)
    }

    fn start_service<'a>(&'static self, gpu: &'a Arc<Gpu>) -> Result<&'a Service> {
        let _starting = lock(&gpu.starting);
        if let Some(service) = gpu.service.get() {
            return Ok(service);
        }
        if !self.pool().pin(gpu.device) {
            return Err(Error::resource(format!(
                "cannot page-lock the staging buffers for {}; raise `ulimit -l`",
                gpu.device
            )));
        }
        let service = Service::new(gpu)?;
        let lease = gpu.lease()?;
        spawn_helper(move || {
            let service = lease.gpu.service.wait();
            service.helper.get_or_init(std::thread::current);
            match self.help(service, &lease) {
                Err(error) if !error.is_shutdown() => self.fail(error),
                _ => {}
            }
        })?;
        Ok(gpu.service.get_or_init(|| service))
    }

    /// The same for a task, which must not wait for the driver.
    pub(super) async fn start_service_aside(&'static self, gpu: &Arc<Gpu>) {
        if gpu.service.get().is_none() {
            let platform = self.transport.platform;
            let own = Arc::clone(gpu);
            let start = move || match self.start_service(&own) {
                Ok(_) => {}
                Err(error) => platform.fatal(&error.to_string()),
            };
            spawn_helper(start).unwrap_or_else(|error| platform.fatal(&error.to_string()));
            self.until(|| gpu.service.get().is_some()).await;
        }
    }

    fn help(&self, service: &Service, lease: &crate::gpu::Lease) -> gasline_cuda::Result<()> {
        let current = lease.gpu.context.enter()?;
        let stream = lease.stream();
        let mut last_work = Instant::now();
        loop {
            let jobs = std::mem::take(&mut *lock(&service.jobs));
            jobs.into_iter().for_each(|job| job());
            self.advance_streams();
            let posted = service.posted();
            if service.served() < posted {
                let arguments =
                    [service.on_device as u64, 0, service.served_on_device() as u64, posted];
                // SAFETY: whoever posted an errand vouched for its memory.
                unsafe { current.launch(service.kernels.wait, 1, &arguments, stream) }?;
                current.synchronize(stream)?;
                last_work = Instant::now();
            } else if last_work.elapsed() < Duration::from_nanos(SHORT_SPIN.get()) {
                std::thread::yield_now();
            } else if self.is_copying() {
                std::thread::park_timeout(Duration::from_nanos(RETRY.get()));
            } else {
                std::thread::park_timeout(CHECK_EVERY);
                if self.is_watching() {
                    current.is_idle(stream)?;
                }
            }
        }
    }

    /// An event for the end of all that a context's streams have now, and of what its kernels have asked.
    pub fn after_streams(&'static self, gpu: Arc<Gpu>) -> Result<Event> {
        let mut idle = Event::new();
        let held = idle.hold();
        // After a fault, or as the process ends, nothing is running either.
        spawn_helper(move || {
            drop((gpu.context.enter().and_then(|it| it.synchronize_all()), held))
        })?;
        let mut done = Event::new();
        let held = done.hold();
        self.spawn(async move {
            self.until(|| idle.is_done() && !self.has_kernel_requests()).await;
            drop(held);
        });
        self.transport.doorbell.wake_for_retry();
        Ok(done)
    }
}
