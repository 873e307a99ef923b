//! Opens a channel's two endpoints, or one that serves as both where contexts are scarce.

use std::sync::Arc;

use gasline_conduit::nics::{Sysfs, digest};
use gasline_conduit::{Result, Setup, settings};
use gasline_libfabric_sys::{FI_ATOMIC, FI_HMEM};

use crate::control::{self, Control};
use crate::data::{self, Data};
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::info::{Info, MESSAGES, RMA};
use crate::library::suggest;
use crate::rules::{Atomics, Cost, Early, JobId, Rules};

/// Collective.
pub fn open(offer: Info, inject: bool, setup: &mut Setup<'_>) -> Result<(Control, Data)> {
    let rules = offer.rules;
    let job = job_id(setup.secret);
    let ranks = setup.hosts.len();
    if let JobId::Variable(name) = rules.job_id.0 {
        suggest([(name, format!("{:032x}", u128::from_le_bytes(job)))]);
    }
    let wants_atomics = rules.atomics.0 != Atomics::Emulated && !offer.provider().contains(';');
    let extras = [FI_HMEM | FI_ATOMIC, FI_HMEM, FI_ATOMIC];
    let wanted =
        if wants_atomics { FI_ATOMIC } else { 0 } | if wants_devices(rules)? { FI_HMEM } else { 0 };
    let with = |extra: u64| Some((RMA | extra, offer.variant(MESSAGES | RMA | extra, 0)?));
    let best = extras.into_iter().filter(|extra| extra & !wanted == 0).chain([0]).find_map(with);
    let (data_caps, info) = best.unwrap_or((RMA, offer));
    tracing::info!(provider = info.provider(), device = info.device(), "opening libfabric");
    let channel = (!info.shares_domain()).then_some(setup.channel.index);
    let name = format!("{} {} {:?} {channel:?}", info.device(), info.network(), info.ip());
    let first_key = setup.mark(("keys", setup.rank));
    let domain = setup.share(&name, || Domain::open(info, first_key).map(Arc::new))?;

    let may_share = rules.endpoint.0 == Cost::Context;
    let prepare = |info: Option<Info>, action| {
        let mut info = info.ok_or_else(|| domain.failure(action, -libc::ENODATA as isize))?;
        if matches!(rules.job_id.0, JobId::Key(name) if std::env::var_os(name).is_none()) {
            info.set_key(&job);
        }
        let depth = info.transmit().size / (1 + usize::from(may_share));
        Result::Ok((info, depth))
    };
    let control_caps = if may_share { MESSAGES | data_caps } else { MESSAGES };
    let (control_info, depth) =
        prepare(control::offer(&domain.info, control_caps), "find an endpoint for messages")?;
    let sizes = control::Sizes::new(&domain, &control_info, depth, setup)?;
    // Jobs reuse ports, so another job's messages can come to the data endpoint too.
    let takes_strays = if rules.uses_sockets() { MESSAGES } else { 0 };
    let (data_info, depth) =
        prepare(domain.info.variant(data_caps | takes_strays, 0), "find an endpoint for RMA")?;
    // A write and its read-back may both be in the queue.
    let ops = data::quota(depth / (1 + usize::from(rules.early.0 == Early::Writes)), setup);

    // Every rank has counted the contexts before any takes one, and has one before any takes two.
    let is_affordable = !may_share || setup.all(has_contexts_for_two(setup))?;
    let shared_ops = if may_share { ops.most() } else { 0 };
    let first = Endpoint::open(&domain, control_info, sizes.operations() + shared_ops, ranks)?;
    let first = first.meet(setup)?;
    let mut second = is_affordable.then(|| Endpoint::open(&domain, data_info, ops.most(), ranks));
    if may_share && !setup.all(matches!(second, Some(Ok(_))))? {
        second = None;
    }
    let second = second.map_or(Ok(first.clone()), |second| second?.meet(setup))?;
    let data = Data::new(second, ops, setup)?;
    Ok((Control::new(first, sizes, inject, setup)?, data))
}

/// Whether to ask for device memory. That can slow a provider's other work, so a host must have a GPU.
fn wants_devices(rules: &Rules) -> Result<bool> {
    let has_gpu = ["/dev/nvidiactl", "/dev/kfd"].iter().any(|it| std::path::Path::new(it).exists());
    Ok(settings::switch("GASLINE_DEVICE_RDMA")?.unwrap_or(has_gpu && !rules.uses_sockets()))
}

/// It travels in the clear, so it is a digest of the secret.
fn job_id(secret: [u8; 16]) -> [u8; 16] {
    bytemuck::cast([0, 1].map(|half| digest((secret, half))))
}

/// Whether this channel and the later ones can have two contexts each, as far as the driver says.
fn has_contexts_for_two(setup: &Setup<'_>) -> bool {
    let ranks =
        setup.hosts.iter().filter(|host| **host == setup.hosts[setup.rank as usize]).count();
    let needed = 2 * ranks * (setup.channel.count - setup.channel.index);
    Sysfs::here().free_contexts().is_none_or(|free| free >= needed)
}
