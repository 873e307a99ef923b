//! Asks libfabric what it can offer.

use std::ffi::CString;
use std::net::IpAddr;
use std::ptr::{null, null_mut};

use gasline_conduit::nics;
use gasline_libfabric_sys::*;

use crate::library::{Libfabric, text};
use crate::rules::{Early, Rules};

/// What an endpoint needs in order to carry messages.
pub const MESSAGES: u64 = FI_TAGGED | FI_SEND | FI_RECV;
/// What an endpoint needs in order to put and get.
pub const RMA: u64 = FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
/// The registration modes that the conduit can obey.
const MR_MODES: u64 =
    FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;

/// One way to open a reliable-datagram endpoint: an owned `fi_info`.
pub struct Info {
    pub library: &'static Libfabric,
    pub rules: &'static Rules,
    raw: *mut fi_info,
}

impl Info {
    /// Every offer with the capabilities `caps`, in libfabric's order of preference.
    pub fn list(library: &'static Libfabric, caps: u64) -> Vec<Self> {
        Self::query(library, caps, 0, 0, FI_THREAD_SAFE, None)
    }

    /// The offer on the same provider, device and address that has `caps` and can inject
    /// `inject` bytes. Where writes are read back, one that keeps the two in order is preferred.
    pub fn variant(&self, caps: u64, inject: usize) -> Option<Self> {
        let is_read_back = self.rules.early.0 == Early::Writes && caps & RMA == RMA;
        let ordered = is_read_back.then(|| self.variant_in_order(caps, inject, FI_ORDER_RMA_RAW));
        ordered.flatten().or_else(|| self.variant_in_order(caps, inject, 0))
    }

    fn variant_in_order(&self, caps: u64, inject: usize, order: u64) -> Option<Self> {
        let provider = CString::new(self.provider()).ok();
        let offers = Self::query(self.library, caps, inject, order, self.threading(), provider);
        // SAFETY: libfabric's names are C strings.
        let fabric = |info: &Self| unsafe { text(info.fabric().name) };
        let place = |info: &Self| (info.provider(), info.device(), fabric(info), info.ip());
        offers.into_iter().find(|offer| place(offer) == place(self))
    }

    /// Whether the channels on a device have one domain, and so register memory once. Over sockets
    /// nothing is pinned, and they would only queue for the domain's one progress engine. `tcp` has
    /// had such an engine since 1.18 (`xnet_domain.c`).
    pub fn shares_domain(&self) -> bool {
        let has_no_engine = self.rules.name == "tcp" && self.library.interface() < (1 << 16 | 18);
        !self.rules.uses_sockets() || has_no_engine
    }

    /// Memory is registered while another thread may be in an endpoint. fi_domain(3) allows that in
    /// any model, but some adapters' providers leave out every lock unless they are asked for this one.
    fn threading(&self) -> fi_threading {
        match (self.rules.uses_sockets(), self.shares_domain()) {
            (false, _) => FI_THREAD_SAFE,
            (true, true) => FI_THREAD_COMPLETION,
            (true, false) => FI_THREAD_DOMAIN,
        }
    }

    /// Whether it was opened for device memory too.
    pub fn takes_device_memory(&self) -> bool {
        // SAFETY: the offer is this value's own.
        unsafe { (*self.raw).caps & FI_HMEM != 0 }
    }

    /// Whether the local side of a transfer must be registered.
    pub fn needs_local_keys(&self) -> bool {
        self.demands(FI_MR_LOCAL) || self.rules.registers_local.0
    }

    fn query(
        library: &'static Libfabric,
        caps: u64,
        inject: usize,
        order: u64,
        threading: fi_threading,
        provider: Option<CString>,
    ) -> Vec<Self> {
        let calls = &library.calls;
        // SAFETY: libfabric allocates the hints with all their parts, and frees them and the
        // provider's name with `free`.
        unsafe {
            let Some(hints) = (calls.dupinfo)(null()).as_mut() else { return Vec::new() };
            hints.caps = caps;
            // Every operation has a context of the larger size.
            hints.mode = FI_CONTEXT | FI_CONTEXT2;
            (*hints.ep_attr).type_ = FI_EP_RDM;
            (*hints.tx_attr).inject_size = inject;
            (*hints.tx_attr).msg_order = order;
            let domain = &mut *hints.domain_attr;
            domain.mr_mode = (MR_MODES | if caps & FI_HMEM != 0 { FI_MR_HMEM } else { 0 }) as i32;
            domain.threading = threading;
            domain.resource_mgmt = FI_RM_ENABLED;
            if let Some(provider) = provider {
                (*hints.fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            }
            let offers = Self::get(library, 0, hints);
            (calls.freeinfo)(hints);
            offers
        }
    }

    /// The providers that the library was built with, whatever `FI_PROVIDER` says.
    pub fn provider_names(library: &'static Libfabric) -> impl Iterator<Item = String> {
        // SAFETY: there are no hints.
        let all = unsafe { Self::get(library, FI_PROV_ATTR_ONLY, null()) };
        all.into_iter().map(|info| info.provider()).filter(|name| !name.starts_with("ofi_"))
    }

    /// # Safety
    /// `hints` is null or valid.
    unsafe fn get(library: &'static Libfabric, flags: u64, hints: *const fi_info) -> Vec<Self> {
        let mut offers = Vec::new();
        let mut next = null_mut();
        // SAFETY: the caller's promise. Each entry of the list may be cut off and freed by itself.
        unsafe {
            let version = library.interface();
            if (library.calls.getinfo)(version, null(), null(), flags, hints, &mut next) == 0 {
                while !next.is_null() {
                    let rules = Rules::of(&text((*(*next).fabric_attr).prov_name));
                    offers.push(Self { library, rules, raw: next });
                    next = std::mem::replace(&mut (*next).next, null_mut());
                }
            }
        }
        offers
    }

    pub fn as_ptr(&self) -> *mut fi_info {
        self.raw
    }

    fn whole(&self) -> &fi_info {
        // SAFETY: `raw` is this value's own.
        unsafe { &*self.raw }
    }

    pub fn fabric(&self) -> &fi_fabric_attr {
        // SAFETY: an offer has all its attributes.
        unsafe { &*self.whole().fabric_attr }
    }

    pub fn domain(&self) -> &fi_domain_attr {
        // SAFETY: an offer has all its attributes.
        unsafe { &*self.whole().domain_attr }
    }

    pub fn transmit(&self) -> &fi_tx_attr {
        // SAFETY: an offer has all its attributes.
        unsafe { &*self.whole().tx_attr }
    }

    /// How many receives may be posted.
    pub fn receive_depth(&self) -> usize {
        // SAFETY: an offer has all its attributes.
        unsafe { (*self.whole().rx_attr).size }
    }

    /// The most bytes in one operation.
    pub fn max_size(&self) -> usize {
        // SAFETY: an offer has all its attributes.
        unsafe { (*self.whole().ep_attr).max_msg_size }
    }

    /// The longest write that a read which is posted after it cannot pass, or 0.
    pub fn max_ordered_write(&self) -> usize {
        // SAFETY: an offer has all its attributes.
        let size = unsafe { (*self.whole().ep_attr).max_order_raw_size };
        if self.transmit().msg_order & FI_ORDER_RMA_RAW != 0 { size } else { 0 }
    }

    /// The provider's protocol and its version.
    pub fn protocol(&self) -> String {
        // SAFETY: an offer has all its attributes.
        let attributes = unsafe { &*self.whole().ep_attr };
        format!("{:#x} version {}", attributes.protocol, attributes.protocol_version)
    }

    /// The bits of a tag that the provider carries. Every one has 48, whatever it says.
    pub fn tag_mask(&self) -> u64 {
        // SAFETY: an offer has all its attributes.
        let format = unsafe { (*self.whole().ep_attr).mem_tag_format };
        u64::MAX >> format.leading_zeros().min(16)
    }

    /// Whether another job's regions may have the same keys as this one's.
    pub fn has_guessable_keys(&self) -> bool {
        self.demands(FI_MR_PROV_KEY) || self.domain().mr_key_size < 8
    }

    pub fn has(&self, caps: u64) -> bool {
        self.whole().caps & caps == caps
    }

    /// Whether the provider demands the registration mode `mode`.
    pub fn demands(&self, mode: u64) -> bool {
        self.domain().mr_mode as u64 & mode != 0
    }

    /// The provider with its layers, as in `tcp;ofi_rxm`.
    pub fn provider(&self) -> String {
        // SAFETY: libfabric's names are C strings.
        unsafe { text(self.fabric().prov_name) }
    }

    /// The interface or adapter.
    pub fn device(&self) -> String {
        // SAFETY: libfabric's names are C strings.
        unsafe { text(self.domain().name) }
    }

    /// The subnet if it has an IP address, and otherwise the fabric's name.
    pub fn network(&self) -> String {
        // SAFETY: libfabric's names are C strings.
        self.ip().and_then(nics::subnet).unwrap_or_else(|| unsafe { text(self.fabric().name) })
    }

    /// The device's PCI function, as in `0000:41:00.0`, if the provider gives it.
    pub fn pci_address(&self) -> Option<String> {
        // SAFETY: each pointer is null or valid, and the type says that the union is a PCI address.
        let fi_pci_attr { domain_id, bus_id, device_id, function_id } = unsafe {
            let bus = self.whole().nic.as_ref()?.bus_attr.as_ref()?;
            (bus.bus_type == FI_BUS_PCI).then_some(bus.attr.pci)?
        };
        Some(format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"))
    }

    /// The link's speed, or 0 if that is unknown.
    pub fn megabits(&self) -> u32 {
        if self.rules.uses_sockets() {
            return nics::megabits(&self.device()).unwrap_or(0);
        }
        // SAFETY: each pointer is null or valid.
        let link = unsafe { self.whole().nic.as_ref().and_then(|nic| nic.link_attr.as_ref()) };
        link.map_or(0, |link| (link.speed / 1_000_000) as u32)
    }

    /// Lets an endpoint talk only to those that have the same key.
    pub fn set_key(&mut self, key: &[u8]) {
        // SAFETY: an offer has all its attributes, and libfabric frees the key with `free`.
        unsafe {
            let attributes = &mut *(*self.raw).ep_attr;
            let copy = libc::malloc(key.len());
            if !copy.is_null() {
                copy.cast::<u8>().copy_from(key.as_ptr(), key.len());
                libc::free(attributes.auth_key.cast());
                attributes.auth_key = copy.cast();
                attributes.auth_key_size = key.len();
            }
        }
    }

    /// Chooses the port of an offer that has an [`ip`](Self::ip).
    pub fn set_port(&mut self, port: u16) {
        assert!(self.ip().is_some());
        // SAFETY: there is an address, and both of its possible types have the port at this place.
        unsafe { (*(*self.raw).src_addr.cast::<libc::sockaddr_in>()).sin_port = port.to_be() };
    }

    /// The local address, if the provider's addresses are IP ones.
    pub fn ip(&self) -> Option<IpAddr> {
        let address = self.whole().src_addr;
        let format = self.whole().addr_format;
        // SAFETY: the format says which structure the address is.
        unsafe {
            match format {
                FI_SOCKADDR_IN => (address.cast::<libc::sockaddr_in>().as_ref())
                    .map(|v4| v4.sin_addr.s_addr.to_ne_bytes().into()),
                FI_SOCKADDR_IN6 => (address.cast::<libc::sockaddr_in6>().as_ref())
                    .map(|v6| v6.sin6_addr.s6_addr.into()),
                _ => None,
            }
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: `raw` came from `fi_getinfo`.
        unsafe { (self.library.calls.freeinfo)(self.raw) }
    }
}
