//! `gex_EP_t`, and binding segments to endpoints.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use gasline_core::Rank;
use gasline_core::raw;

use crate::abi::{Array, ClientData, Flags, Out};
use crate::c;
use crate::client::Client;
use crate::error::{Refusal, Status, bad_argument, fail, no_flags, runtime, status, valid};
use crate::event::Handle;
use crate::segment::{self, Segment, Window};
use crate::team::Tm;

pub struct Endpoint {
    pub index: raw::Endpoint,
    pub segment: AtomicPtr<Segment>,
    /// By remote endpoint. Made in advance, since clients ask for a pair on every operation.
    pairs: Box<[Tm]>,
    flags: Flags,
    data: ClientData,
}

impl Endpoint {
    pub fn new(
        index: raw::Endpoint,
        flags: Flags,
        windows: &'static [Window],
        ranks: &'static [Rank],
    ) -> Self {
        let remotes = 0..c::GASNET_MAXEPS as raw::Endpoint;
        Self {
            index,
            segment: AtomicPtr::default(),
            pairs: remotes.map(|remote| Tm::pair(index, remote, windows, ranks)).collect(),
            flags,
            data: ClientData::new(),
        }
    }

    pub fn set_segment(&self, segment: &Segment) {
        self.segment.store(std::ptr::from_ref(segment).cast_mut(), Release);
    }
}

#[unsafe(no_mangle)]
extern "C" fn gex_EP_Create(
    out: Out<&'static Endpoint>,
    client: Option<&'static Client>,
    capabilities: u32,
    flags: Flags,
) -> Status {
    const CALL: &str = "gex_EP_Create";
    status(CALL, || {
        let client = valid(CALL, client);
        let offered = c::GEX_EP_CAPABILITY_RMA | c::GEX_EP_CAPABILITY_VIS | c::GEX_EP_CAPABILITY_AM;
        if capabilities == 0 || capabilities & !offered != 0 {
            return Err(bad_argument(format!(
                "capabilities {capabilities:#x} are not available: an extra endpoint can have \
                 GEX_EP_CAPABILITY_{{RMA,VIS,AM}}"
            )));
        }
        let index = client.runtime.create_endpoint()?;
        let slot = client.endpoints.get(usize::from(index)).ok_or_else(|| {
            let cause = format!("this rank has all its {} endpoints", c::GASNET_MAXEPS);
            Refusal(c::GASNET_ERR_RESOURCE, cause)
        })?;
        out.set(slot.get_or_init(|| Endpoint::new(index, flags, client.windows, client.ranks)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gex_TM_Pair(local: Option<&Endpoint>, remote: raw::Endpoint) -> &Tm {
    const CALL: &str = "gex_TM_Pair";
    valid(CALL, local).pairs.get(usize::from(remote)).unwrap_or_else(|| {
        fail(CALL, format_args!("endpoint {remote} is not below {}", c::GASNET_MAXEPS))
    })
}

#[unsafe(no_mangle)]
extern "C" fn gex_EP_BindSegment(
    endpoint: Option<&Endpoint>,
    segment: Option<&Segment>,
    flags: Flags,
) -> Status {
    const CALL: &str = "gex_EP_BindSegment";
    status(CALL, || {
        no_flags(flags)?;
        let (endpoint, segment) =
            endpoint.zip(segment).ok_or_else(|| bad_argument("a handle is null"))?;
        let runtime = runtime(CALL);
        runtime.bind_segment(endpoint.index, segment.bindable(runtime)?)?;
        endpoint.set_segment(segment);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gex_EP_PublishBoundSegment(
    tm: Option<&Tm>,
    endpoints: Array<Option<&Endpoint>>,
    count: usize,
    flags: Flags,
) -> Status {
    const CALL: &str = "gex_EP_PublishBoundSegment";
    status(CALL, || {
        no_flags(flags)?;
        let index = |endpoint: &Option<&Endpoint>| valid(CALL, *endpoint).index;
        let indices: Vec<_> = endpoints.get(count).iter().map(index).collect();
        Ok(runtime(CALL).publish(valid(CALL, tm).team(CALL), &indices)?)
    })
}

fn find_segment(call: &str, tm: Option<&Tm>, rank: Rank) -> Option<[usize; 3]> {
    segment::describe(Client::get(call), valid(call, tm).locate(call, rank))
}

fn report(view: [usize; 3], outs: [Out<usize>; 3]) {
    outs.iter().zip(view).for_each(|(out, value)| out.set(value));
}

#[unsafe(no_mangle)]
extern "C" fn gex_EP_QueryBoundSegmentNB(
    tm: Option<&Tm>,
    rank: Rank,
    base: Out<usize>,
    local: Out<usize>,
    size: Out<usize>,
    _flags: Flags,
) -> Handle {
    let view = find_segment("gex_EP_QueryBoundSegmentNB", tm, rank);
    report(view.unwrap_or_default(), [base, local, size]);
    Handle::DONE
}

#[unsafe(no_mangle)]
extern "C" fn gex_Segment_QueryBound(
    tm: Option<&Tm>,
    rank: Rank,
    base: Out<usize>,
    local: Out<usize>,
    size: Out<usize>,
) -> Status {
    let Some(view) = find_segment("gex_Segment_QueryBound", tm, rank) else { return 1 };
    report(view, [base, local, size]);
    c::GASNET_OK
}

queries! { endpoint: Endpoint;
    gex_EP_QueryClient -> &'static Client = Client::get("gex_EP_QueryClient");
    gex_EP_QueryFlags -> Flags = endpoint.flags;
    gex_EP_QueryIndex -> raw::Endpoint = endpoint.index;
    gex_EP_QuerySegment -> *mut Segment = endpoint.segment.load(Acquire);
}
client_data!(Endpoint, gex_EP_SetCData, gex_EP_QueryCData);
