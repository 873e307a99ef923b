//! Probing a host, and opening a channel.

use std::sync::Arc;

use bytemuck::Zeroable;
use gasline_conduit::liveness::Directory;
use gasline_conduit::settings::peer_timeout;
use gasline_conduit::transfer::{Limits, Transfers};
use gasline_conduit::{
    Buffers, Conduit, Probe, Quota, Rank, Result, Setup, Watchdog, memlock, reserve_descriptors,
};

use super::batch::Batch;
use super::bound::{Connections, default_bound};
use super::choice::Choice;
use super::connector::Connector;
use super::counts::Counts;
use super::listener::Listener;
use super::memory::{self, RailPool, Rails, Region};
use super::plan::{Address, Plan, RankAddress, Sizes};
use super::ports::{self, Port};
use super::rail::Rail;
use super::settings::{Ports, Settings};
use super::unconnected::Unconnected;
use super::{Ibv, MAX_RAILS, POLL_BATCH, Peer};

/// The descriptors that a channel needs for its devices and for probes.
const DESCRIPTORS: u64 = 64;

/// The receive buffers of a rail that carries only the empty messages which close connections.
const FEW_RECEIVES: u32 = 16;

/// Lists the ports that a job would use if every host were like this one.
pub fn probe() -> Result<Probe> {
    memlock::raise_limit();
    let settings = Settings::read()?;
    let mut ports = ports::usable(&settings)?.allowed;
    let best = ports.iter().map(Port::grade).max();
    ports.retain(|port| matches!(settings.ports, Ports::Listed(_)) || Some(port.grade()) == best);
    let mut detail = ports.iter().map(Port::describe).collect::<Vec<_>>().join(", ");
    if let Some(limit) = memlock::limit() {
        detail += &format!("; locked memory is limited to {} KiB", limit / 1024);
    }
    detail.extend(ports.iter().map(|port| format!("\n{port} uses {}", port.site)));
    Ok(Probe {
        detail,
        accelerated: ports.iter().all(Port::is_hardware),
        nics: ports.len(),
        affordable_channels: memlock::affordable_channels(),
    })
}

/// Collective: the channels that it takes to use every port.
pub fn channels_for_nics(mut setup: Setup<'_>) -> Result<usize> {
    memlock::raise_limit();
    let sets = Choice::new(&Settings::read()?, &mut setup)?.total.div_ceil(MAX_RAILS);
    Ok(sets.min(memlock::affordable_channels()))
}

/// Opens the rails and learns every rank's addresses. It connects to nobody.
pub fn open(mut setup: Setup<'_>) -> Result<Box<dyn Conduit>> {
    memlock::raise_limit();
    reserve_descriptors(DESCRIPTORS);
    let Setup { rank, hosts, channel, .. } = setup;
    let settings = Settings::read()?;
    let mut sizes = Sizes::new(hosts.len(), channel.count, setup.small_buffers)?;
    let job = setup.mark("handshakes");

    let Choice { ports, home, active, placement, .. } = Choice::new(&settings, &mut setup)?;
    let on_host = hosts.iter().filter(|host| **host == hosts[rank as usize]).count();
    let bound = settings.max_connections.unwrap_or(default_bound(on_host * channel.count));
    let mut mine = RankAddress::zeroed();
    let mut rails = Vec::new();
    let mut listeners = Vec::new();
    mine.rails = ports.len() as u16;
    mine.home = home as u16;
    mine.active_ports = active as u32;
    mine.bound = bound as u32;
    for (mut port, address) in ports.into_iter().zip(&mut mine.addresses) {
        tracing::debug!(port = port.describe(), "opening");
        // Channels that have one device have one protection domain, and so the same keys.
        port.device = setup.share(&port.device.name, || Ok(port.device.clone()))?;
        let rail = Rail::new(port, &sizes, hosts.len())?;
        let listener = Listener::new(&rail, sizes.handshakes, job)?;
        *address = Address::new(&rail.port, listener.socket.number());
        rails.push(rail);
        listeners.push(listener);
    }

    let plan = Plan::new(&(setup.allgather)(bytemuck::bytes_of(&mine))?)?;
    let watchdog = Watchdog::new(hosts.len(), peer_timeout()?);
    let (directory, probes) = Directory::exchange(&mut setup)?;
    sizes.message = sizes.message.min(plan.max_piece);
    let new_peer = |peer| Peer::new(plan.primary(rank, peer), sizes.window);
    let peers: Vec<_> = (0..hosts.len() as Rank).map(new_peer).collect();
    for (index, rail) in rails.iter_mut().enumerate() {
        match peers.iter().any(|peer| peer.primary() == index) {
            true => rail.listen(sizes.receives, sizes.message),
            false => rail.listen(sizes.receives.min(FEW_RECEIVES), 1),
        }?;
    }
    // An adapter may acknowledge a write that is still on its way to memory. What comes later
    // through the same adapter stays behind it, but what comes through another may not, be it one
    // that the job leaves to an MPI.
    let can_overtake = plan.has_several_ports && rails.iter().any(|rail| rail.port.is_hardware());
    let devices = Vec::from_iter(rails.iter().map(|rail| Arc::as_ptr(&rail.port.device)));
    let domain = setup.share(&format!("{devices:?}"), || {
        let connections = bound.min(hosts.len() * rails.len());
        Ok(Arc::new(Rails::new(&rails, connections, plan.atomics, settings.pages_on_demand)))
    })?;
    let mut ibv = Box::new(Ibv {
        domain,
        transfers: transfers(&rails, &sizes, &plan)?,
        discards: rails.iter().map(|rail| RailPool::new(rail, 1, 8)).collect::<Result<_>>()?,
        creditors: Vec::with_capacity(peers.len().min(sizes.receives as usize)),
        connector: Connector::new(settings.peer_timeout)?,
        connections: Connections::new(bound),
        listeners,
        peers,
        unconnected: None,
        rails,
        batch: Batch::new(),
        completions: Box::new([Default::default(); POLL_BATCH]),
        held: None,
        watchdog,
        directory,
        probes,
        idle_polls: 0,
        log: Vec::new(),
        unfinished: 0,
        counts: Counts::default(),
        rank,
        job,
        plan,
        sizes,
        fenced_puts: settings.fenced_puts.unwrap_or(can_overtake),
        placement,
        settings,
    });
    if ibv.plan.is_past_bound {
        ibv.unconnected = Some(Box::new(Unconnected::open(&ibv, &mut setup)?));
    }
    Ok(ibv)
}

fn transfers(rails: &[Rail], sizes: &Sizes, plan: &Plan) -> Result<Transfers<Region>> {
    let ranks = plan.ranks.len();
    let registrar = memory::registrar(rails);
    let class = |&(count, size)| Buffers::new(Quota::new(ranks, count, 1), size, &registrar);
    let piece = sizes.piece.min(plan.max_piece);
    let limits = Limits { piece, rails: rails.len(), stripe: sizes.stripe };
    let bounces = sizes.pools.iter().map(class).collect::<Result<_>>()?;
    Ok(Transfers::new(ranks, limits, bounces))
}
