//! `gex_Segment_t`.

use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use gasline_core::raw::{self, Runtime, SegmentView};

use crate::abi::{ClientData, Flags, Out, QuietFloats};
use crate::client::Client;
use crate::error::{Call, Refusal, Status, bad_argument, fail, no_flags, status, valid};
use crate::kind::Kind;
use crate::team::Tm;
use crate::{c, sanitizer, strict};

/// A rank's attached segment, for the inline calls. Its limit is 0 unless it is mapped here.
#[repr(C)]
#[derive(Default)]
pub struct Window {
    base: AtomicUsize,
    /// The least offset at which a word would not fit.
    limit: AtomicUsize,
    local: AtomicUsize,
}
layout!(Window = 24, limit @ 8, local @ 16);

unsafe extern "C" {
    safe fn gaslinei_fixed_windows() -> &'static [Window; c::GASLINEI_FIXED_WINDOWS as usize];
    safe fn gaslinei_fixed_shifts() -> &'static [AtomicUsize; c::GASLINEI_FIXED_WINDOWS as usize];
}

impl Window {
    /// How far the limit is short of the size.
    const MARGIN: usize = size_of::<u64>() - 1;

    /// The job's windows, which are empty at first. Those of a very large job are on the heap.
    pub fn table(ranks: usize) -> &'static [Self] {
        let on_heap = || &*Vec::leak((0..ranks).map(|_| Self::default()).collect());
        gaslinei_fixed_windows().get(..ranks).unwrap_or_else(on_heap)
    }

    /// Whether `windows` are the ones that the header finds by name.
    pub fn are_fixed(windows: &[Self]) -> bool {
        windows.as_ptr() == gaslinei_fixed_windows().as_ptr()
    }

    /// A copy, which is empty if the segment is not attached yet.
    pub fn snapshot(&self) -> Self {
        // The limit is stored last.
        let [limit, base, local] =
            [&self.limit, &self.base, &self.local].map(|it| it.load(Acquire).into());
        Self { base, limit, local }
    }

    /// The segment of a window whose limit is not 0.
    #[inline]
    pub fn view(&self) -> SegmentView {
        let mut view = SegmentView::default();
        view.len = self.limit.load(Acquire) + Self::MARGIN;
        view.base = self.base.load(Relaxed);
        view.local = self.local.load(Relaxed);
        view
    }

    /// Enters the segments that have just been attached.
    pub fn open_all(windows: &[Self], runtime: &Runtime) {
        for (shift, view) in gaslinei_fixed_shifts().iter().zip(runtime.attached_segments()) {
            shift.store(view.local.wrapping_sub(view.base), Relaxed);
        }
        for (window, view) in windows.iter().zip(runtime.attached_segments()) {
            window.base.store(view.base, Relaxed);
            window.local.store(view.local, Relaxed);
            let size = if view.local == 0 { 0 } else { view.len };
            window.limit.store(size.saturating_sub(Self::MARGIN), Release);
        }
    }
}

/// The segment of an endpoint as a client is told it: its owner's address, ours, and its size.
pub fn describe(client: &Client, at: raw::Location) -> Option<[usize; 3]> {
    match client.runtime.segment(at)? {
        _ if client.has_everything && at.endpoint == 0 => Some([0, 0, usize::MAX]),
        view => Some([view.base, view.local, view.len]),
    }
}

type AttachHook = extern "C" fn(usize, usize);

#[unsafe(export_name = "gasnet_client_attach_hook")]
static ATTACH_HOOK: AtomicPtr<()> = AtomicPtr::new(null_mut());

pub struct Segment {
    base: usize,
    size: usize,
    attached: bool,
    /// The attached segment has one only once it is bound to a second endpoint.
    bindable: OnceLock<raw::Segment>,
    data: ClientData,
}

impl Segment {
    /// Ends the job if this is device memory and lacks `address`, which would be taken for host
    /// memory. The runtime checks the rest of the range.
    pub fn check_local(&self, call: impl Call, address: usize) {
        let is_on_device = self.bindable.get().is_some_and(raw::Segment::is_on_device);
        if is_on_device && address.wrapping_sub(self.base) >= self.size {
            fail(
                call,
                format_args!(
                    "local address {address:#x} is outside the device segment of the pair's local \
                 endpoint; for host memory, pair the first endpoint"
                ),
            );
        }
    }

    pub fn bindable(&self, runtime: &Runtime) -> gasline_core::Result<&raw::Segment> {
        if let Some(segment) = self.bindable.get() {
            return Ok(segment);
        }
        // SAFETY: this is the attached segment, which stays for good.
        let adopted = unsafe { runtime.adopt_segment(self.base as *mut u8, self.size) }?;
        Ok(self.bindable.get_or_init(|| adopted))
    }
}

/// Collective over the job. In segment-everything mode it is only a barrier.
pub fn attach(client: &'static Client, size: usize) -> Result<Option<&'static Segment>, Refusal> {
    if client.has_everything {
        client.runtime.barrier_blocking(client.runtime.world())?;
        return Ok(None);
    }
    if !client.endpoint().segment.load(Acquire).is_null() {
        let cause = "this rank has a segment already; make more with gex_Segment_Create";
        return Err(Refusal(c::GASNET_ERR_NOT_INIT, cause.into()));
    }
    let runtime = client.runtime;
    let mut attached = None;
    let mut quiet = Some(QuietFloats::begin());
    runtime.attach_and_prepare(size.max(1), |own| {
        Window::open_all(client.windows, runtime);
        let segment: &Segment = Box::leak(Box::new(Segment {
            base: own.base,
            size: own.len,
            attached: true,
            bindable: OnceLock::new(),
            data: ClientData::new(),
        }));
        client.endpoint().set_segment(segment);
        attached = Some(segment);
        // SAFETY: C declares the variable as a pointer to such a function, or null.
        let hook: Option<AttachHook> = unsafe { std::mem::transmute(ATTACH_HOOK.load(Acquire)) };
        if let Some(hook) = hook {
            drop(quiet.take());
            hook(own.base, own.len);
            quiet = Some(QuietFloats::begin());
        }
    })?;
    runtime.barrier_blocking(runtime.world())?;
    Ok(attached)
}

#[unsafe(no_mangle)]
extern "C" fn gex_Segment_Attach(
    out: Out<Option<&Segment>>,
    tm: Option<&Tm>,
    size: usize,
) -> Status {
    const CALL: &str = "gex_Segment_Attach";
    status(CALL, || {
        let client = Client::get(CALL);
        if !std::ptr::eq(valid::<&Tm>(CALL, tm), &client.world) {
            return Err(bad_argument("give the team that gex_Client_Init made"));
        }
        out.set(attach(client, size)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gex_Segment_Create(
    out: Out<Box<Segment>>,
    client: Option<&Client>,
    address: *mut u8,
    size: usize,
    kind: Kind,
    flags: Flags,
) -> Status {
    const CALL: &str = "gex_Segment_Create";
    status(CALL, || {
        no_flags(flags)?;
        if size == 0 {
            return Err(bad_argument("a segment cannot have 0 bytes"));
        }
        // SAFETY: the client lends the memory at `address` until it destroys the segment.
        let made = unsafe { kind.create_segment(valid(CALL, client).runtime, address, size) }?;
        strict::note_segment(made.base() as usize, Some(made.size()));
        out.set(Box::new(Segment {
            base: made.base() as usize,
            size: made.size(),
            attached: false,
            bindable: made.into(),
            data: ClientData::new(),
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gex_Segment_Destroy(segment: Option<Box<Segment>>, _flags: Flags) {
    const CALL: &str = "gex_Segment_Destroy";
    let _inside = sanitizer::enter();
    let client = Client::get(CALL);
    let mut segment = valid(CALL, segment);
    if segment.attached {
        fail(CALL, "the attached segment lasts as long as the job");
    }
    strict::note_segment(segment.base, None);
    for endpoint in client.endpoints.iter().filter_map(OnceLock::get) {
        // An endpoint that is bound to another segment stays so.
        let _ = endpoint.segment.compare_exchange(&raw mut *segment, null_mut(), AcqRel, Relaxed);
    }
    if let Some(made) = segment.bindable.take() {
        // SAFETY: the specification has the client finish all use of it first.
        unsafe { client.runtime.destroy_segment(made) }
    }
}

queries! { segment: Segment;
    gex_Segment_QueryClient -> &'static Client = Client::get("gex_Segment_QueryClient");
    gex_Segment_QueryFlags -> Flags = 0;
    gex_Segment_QueryAddr -> usize = segment.base;
    gex_Segment_QuerySize -> usize = segment.size;
}
client_data!(Segment, gex_Segment_SetCData, gex_Segment_QueryCData);
