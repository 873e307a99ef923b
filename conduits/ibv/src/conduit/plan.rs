//! What ranks tell each other at start-up, and the sizes that they all derive from it.

use bytemuck::{Pod, Zeroable};
use gasline_conduit::{Error, MIN_MESSAGE, Rank, Result};

use super::MAX_RAILS;
use super::ports::Port;
use super::socket::Capacity;
use super::verbs::sys;

/// The most ranks that a message's immediate word can name.
const MAX_RANKS: usize = 1 << 24;

/// Credits go back half a window at a time, so a peer has at most two such messages under way.
const CREDIT_MESSAGES: u32 = 2;

/// No less than the reliable protocol sends at once.
const DATAGRAM_SENDS: u32 = 64;

/// `IBV_QPF_GRH_REQUIRED`, a macro that the bindings lack.
const GRH_REQUIRED: u8 = 1;

/// How to reach a rank on one rail.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    /// The port's global address.
    pub gid: [u8; 16],
    /// The queue pair that takes requests to connect.
    pub listener: u32,
    /// The port's largest message.
    pub max_piece: u32,
    /// The port's address within an InfiniBand subnet.
    pub lid: u16,
    /// The partition.
    pub partition: u16,
    /// The port's `ibv_mtu`.
    pub mtu: u8,
    /// The reads and atomics that it can have under way on a connection, in either direction.
    pub reads: u8,
    /// 1 for RoCE, 0 for InfiniBand.
    pub ethernet: u8,
    /// 1 if packets need a global routing header even within a subnet.
    pub global: u8,
    /// 1 if the device does atomics.
    pub atomics: u8,
    /// See [`Port::gid_kind`].
    pub gid_kind: u8,
    _padding: [u8; 2],
}

impl Address {
    /// Describes a port of this rank.
    pub fn new(port: &Port, listener: u32) -> Self {
        let limits = &port.device.limits;
        let routed = port.state.flags & GRH_REQUIRED != 0;
        Self {
            gid: port.gid,
            listener,
            max_piece: port.state.max_msg_sz,
            lid: port.state.lid,
            partition: port.site.partition,
            mtu: port.state.active_mtu as u8,
            reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, 16) as u8,
            ethernet: port.is_ethernet().into(),
            global: (routed || port.is_ethernet()).into(),
            atomics: (limits.atomic_cap != sys::IBV_ATOMIC_NONE).into(),
            gid_kind: port.gid_kind(),
            _padding: [0; 2],
        }
    }

    /// The bytes in the port's largest packet.
    pub fn mtu_bytes(&self) -> usize {
        128 << self.mtu.clamp(1, 5)
    }

    /// Whether packets between two ports carry GIDs. Both ends get the same answer.
    pub fn needs_gid(&self, other: &Self) -> bool {
        self.global != 0 || other.global != 0 || self.gid[..8] != other.gid[..8]
    }
}

/// One rank's part of the start-up exchange.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RankAddress {
    /// Its address on each rail.
    pub addresses: [Address; MAX_RAILS],
    /// How many rails it has.
    pub rails: u16,
    /// The rail that it would like its messages on.
    pub home: u16,
    /// How many ports its host has up.
    pub active_ports: u32,
    /// The most connections that it keeps.
    pub bound: u32,
}

/// The sizes of queues and buffers. They depend only on what every rank knows.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// The largest message.
    pub message: usize,
    /// The messages that a peer may send before it gets credits back.
    pub window: u32,
    /// Buffers in a shared receive queue.
    pub receives: u32,
    /// Work requests under way on one connection.
    pub link_depth: u32,
    /// Work requests under way on one rail.
    pub rail_depth: u16,
    /// Buffers for requests to connect, in each direction.
    pub handshakes: u32,
    /// Buffers for peers that have no connection. Their size is the port's to say.
    pub datagrams: Capacity,
    /// The bytes that may be in flight to such a peer.
    pub datagram_window: usize,
    /// The least transfer that is worth a connection by itself, since copying it into messages and
    /// out of them would take about as long as connecting.
    pub worth_connecting: usize,
    /// The count and size of the outgoing and bounce buffers, smallest first.
    pub pools: [(u16, usize); 3],
    /// The least transfer that is spread over the rails.
    pub stripe: usize,
    /// The most bytes in one work request, if the ports allow as many.
    pub piece: usize,
}

impl Sizes {
    /// The sizes for one of a rank's `channels`, which divide its buffers down to a quarter each.
    pub fn new(ranks: usize, channels: usize, small: bool) -> Result<Self> {
        if ranks > MAX_RANKS {
            return Err(Error::Local(format!("the ibv conduit takes at most {MAX_RANKS} ranks")));
        }
        if small {
            return Ok(Self {
                message: MIN_MESSAGE,
                window: 2,
                receives: 4,
                link_depth: 4,
                rail_depth: 8,
                handshakes: 2,
                datagrams: Capacity { sends: DATAGRAM_SENDS, receives: 8, size: 0 },
                datagram_window: 4 << 10,
                worth_connecting: 32 << 10,
                pools: [(2, 64), (2, MIN_MESSAGE), (2, 8 << 10)],
                stripe: 32 << 10,
                piece: 16 << 10,
            });
        }
        // Past some 170 ranks on one channel, the windows add up to more than the queue holds. If
        // that many send at once, the adapters hold the excess back and send it again.
        let parts = channels.min(4) as u16;
        let most_receives = 1024 / u32::from(parts);
        let peers = (ranks as u32).saturating_sub(1).max(1);
        let window = (most_receives / peers).saturating_sub(CREDIT_MESSAGES).clamp(4, 32) & !1;
        Ok(Self {
            message: 8 << 10,
            window,
            receives: (peers * (window + CREDIT_MESSAGES)).min(most_receives),
            link_depth: 128,
            rail_depth: 2048 / parts,
            handshakes: (2 * peers).clamp(8, 256),
            datagrams: Capacity {
                sends: DATAGRAM_SENDS,
                receives: (64 * peers).min(512 / u32::from(parts)),
                size: 0,
            },
            datagram_window: 32 << 10,
            worth_connecting: 1 << 20,
            pools: [(256, 256), (64 / parts, 8 << 10), (16 / parts, 64 << 10)],
            stripe: 128 << 10,
            piece: 1 << 30,
        })
    }
}

/// What the whole job has in common.
pub struct Plan {
    /// Every rank's addresses.
    pub ranks: Vec<RankAddress>,
    /// The rails that every rank has.
    pub rails: usize,
    /// The least of the ports' largest messages.
    pub max_piece: usize,
    /// Whether every device does atomics.
    pub atomics: bool,
    /// Whether any host has more than one port up.
    pub has_several_ports: bool,
    /// Whether any rank may want more connections than its bound.
    pub is_past_bound: bool,
}

/// The error for a rank whose part of an exchange cannot be read.
pub fn other_build(rank: usize) -> Error {
    Error::Local(format!("rank {rank} runs another build of the ibv conduit"))
}

impl Plan {
    /// Reads the result of the exchange.
    pub fn new(gathered: &[Vec<u8>]) -> Result<Self> {
        let read = |(rank, bytes): (usize, &Vec<u8>)| {
            let theirs = bytemuck::try_pod_read_unaligned::<RankAddress>(bytes).ok();
            let theirs = theirs.filter(|theirs| (1..=MAX_RAILS).contains(&theirs.rails.into()));
            theirs.ok_or_else(|| other_build(rank))
        };
        let ranks = gathered.iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;
        let rails = ranks.iter().map(|theirs| theirs.rails.into()).min().unwrap_or(1);
        let first_to_differ = |field: fn(&Address) -> u16| {
            let differs = |theirs: &RankAddress, at: usize| {
                field(&theirs.addresses[at]) != field(&ranks[0].addresses[at])
            };
            ranks.iter().position(|theirs| (0..rails).any(|at| differs(theirs, at)))
        };
        if let Some(rank) = first_to_differ(|address| address.ethernet.into()) {
            return Err(Error::Local(format!(
                "of ranks 0 and {rank}, one is on InfiniBand and the other on RoCE; name ports of \
                 one network in GASLINE_IBV_PORTS"
            )));
        }
        if let Some(rank) = first_to_differ(|address| address.partition) {
            return Err(Error::Local(format!(
                "ranks 0 and {rank} are in different InfiniBand partitions; set GASLINE_IBV_PKEY to \
                 one that every host is in"
            )));
        }
        if let Some(rank) = first_to_differ(|address| address.gid_kind.into()) {
            return Err(Error::Local(format!(
                "ranks 0 and {rank} have GIDs of different versions of RoCE or of IP; give their \
                 ports addresses of one kind, or check GASLINE_IBV_GID_INDEX and GASLINE_IBV_PORTS"
            )));
        }
        let addresses = || ranks.iter().flat_map(|theirs| &theirs.addresses[..rails]);
        let max_piece = addresses().map(|address| address.max_piece as usize).min().unwrap_or(0);
        let atomics = addresses().all(|address| address.atomics != 0);
        let has_several_ports = ranks.iter().any(|theirs| theirs.active_ports > 1);
        let is_past_bound = ranks.iter().any(|theirs| ranks.len() * rails > theirs.bound as usize);
        Ok(Self { ranks, rails, max_piece, atomics, has_several_ports, is_past_bound })
    }

    /// The rail for the messages of two ranks. Both use one, so that they need one connection.
    pub fn primary(&self, one: Rank, other: Rank) -> usize {
        self.home(one.min(other))
    }

    /// The rail that `rank` prefers.
    #[inline]
    pub fn home(&self, rank: Rank) -> usize {
        usize::from(self.ranks[rank as usize].home) % self.rails
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(rails: u16, home: u16, change: impl Fn(&mut Address)) -> Vec<u8> {
        let mut address = Address { max_piece: 1 << 30, atomics: 1, ..Address::zeroed() };
        change(&mut address);
        let addresses = [address; MAX_RAILS];
        let active_ports = rails.into();
        bytemuck::bytes_of(&RankAddress { addresses, rails, home, active_ports, bound: 2 }).to_vec()
    }

    #[test]
    fn unlike_hosts_settle_on_what_both_have() {
        let lesser = |address: &mut Address| (address.max_piece, address.atomics) = (1 << 20, 0);
        let plan = Plan::new(&[encoded(4, 3, |_| ()), encoded(2, 0, lesser)]).unwrap();
        assert_eq!((plan.rails, plan.max_piece, plan.atomics), (2, 1 << 20, false));
        assert_eq!((plan.primary(0, 1), plan.primary(1, 0)), (1, 1));
        assert!(plan.has_several_ports);
        assert!(!Plan::new(&[encoded(1, 0, |_| ())]).unwrap().has_several_ports);
    }

    #[test]
    fn mixed_networks_and_foreign_addresses_are_refused() {
        let refusal = |other| Plan::new(&[encoded(1, 0, |_| ()), other]).err().unwrap().to_string();
        assert!(refusal(encoded(1, 0, |address| address.ethernet = 1)).contains("other on RoCE"));
        assert!(refusal(encoded(1, 0, |address| address.partition = 2)).contains("_PKEY"));
        assert!(refusal(encoded(1, 0, |address| address.gid_kind = 1)).contains("_GID_INDEX"));
        assert!(refusal(encoded(0, 0, |_| ())).contains("another build"));
        assert!(refusal(vec![1, 2]).contains("another build"));
    }

    #[test]
    fn infiniband_uses_gids_only_across_subnets_or_when_told() {
        let here = Address::zeroed();
        let with = |byte| Address { gid: std::array::from_fn(|at| (at == byte).into()), ..here };
        assert!(!here.needs_gid(&with(15)));
        assert!(here.needs_gid(&with(7)));
        assert!(here.needs_gid(&Address { global: 1, ..here }));
    }

    #[test]
    fn credits_fit_the_receive_queue_and_the_queue_is_bounded() {
        for ranks in 2..=171 {
            let sizes = Sizes::new(ranks, 1, false).unwrap();
            assert!((ranks as u32 - 1) * (sizes.window + CREDIT_MESSAGES) <= sizes.receives);
        }
        assert_eq!(Sizes::new(MAX_RANKS, 1, false).unwrap().receives, 1024);
        assert!(Sizes::new(MAX_RANKS + 1, 1, false).is_err());
    }

    #[test]
    fn four_channels_lock_little_more_than_one() {
        let bytes = |channels| {
            let sizes = Sizes::new(1000, channels, false).unwrap();
            let pools: usize = sizes.pools.iter().map(|(count, size)| *count as usize * size).sum();
            channels * (pools + sizes.receives as usize * sizes.message)
        };
        assert!(bytes(4) < bytes(1) + bytes(1) / 10);
    }
}
