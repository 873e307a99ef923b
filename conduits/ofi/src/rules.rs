//! How providers differ. Nothing else in the conduit looks at a provider's name.
//!
//! A source is a file of libfabric's unless it says otherwise.

use std::fmt::Write;

/// An entry of the table, and where it comes from.
#[derive(Clone, Copy)]
pub struct Fact<T>(pub T, &'static str);

/// A release of libfabric, as `FI_VERSION` encodes it.
pub const fn release(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// Whether a queue's descriptor wakes a sleeper whenever the provider needs a poll, and not otherwise.
#[derive(Clone, Copy)]
pub enum Wakes {
    Always,
    /// From this [`release`] on.
    From(u32),
    Never,
}

/// What moves the bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Carrier {
    /// Only an adapter with this kernel driver, which nothing else drives as well.
    OwnAdapter(&'static str),
    /// An RDMA adapter if the host has one, and otherwise a software device.
    AnyAdapter,
    /// A TCP socket for each peer.
    Tcp,
    Udp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Atomics {
    Adapter,
    /// A thread of the provider's, which beats a message but not a neighbour's own instruction.
    Thread,
    /// Messages that wait for the target's poll, as the runtime's own do.
    Emulated,
}

/// What an endpoint uses up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cost {
    Memory,
    Threads,
    /// Queues of an adapter that all the ranks of its host share.
    Queues,
    /// One of an adapter's few hardware contexts.
    Context,
}

/// What can complete before a processor of the target sees it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Early {
    Nothing,
    /// So each is followed by a read.
    Writes,
    /// So each update asks for `FI_DELIVERY_COMPLETE`, or if that is refused is followed by a read.
    Atomics,
}

/// What is asked of a provider's registration cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cache {
    Off,
    Default,
    /// One large segment would fill it, and every later buffer be pinned for each operation.
    Unlimited,
}

impl Cache {
    /// The variables that ask for it. They act on every provider.
    pub fn variables(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Off => &[("FI_MR_CACHE_MAX_COUNT", "0")],
            Self::Default => &[],
            Self::Unlimited => &[("FI_MR_CACHE_MAX_COUNT", "-1"), ("FI_MR_CACHE_MAX_SIZE", "-1")],
        }
    }
}

/// How a provider is told which endpoints belong to one job.
#[derive(Clone, Copy)]
pub enum JobId {
    Unneeded,
    /// By a variable that it reads as a device opens.
    Variable(&'static str),
    /// By each endpoint's key, unless this variable is set. It reads that before the job is known.
    Key(&'static str),
}

/// One provider's row.
pub struct Rules {
    pub name: &'static str,
    pub carrier: Carrier,
    wakes: Fact<Wakes>,
    pub atomics: Fact<Atomics>,
    /// Whether RMA is messages that only the target's polls serve, with no adapter to speed them.
    pub emulates_rma: Fact<bool>,
    /// Whether a message costs a system call, and is sent from our buffer however large it is.
    pub has_large_messages: Fact<bool>,
    pub endpoint: Fact<Cost>,
    pub early: Fact<Early>,
    /// Whether local buffers must be registered, even where `FI_MR_LOCAL` is not demanded.
    pub registers_local: Fact<bool>,
    pub cache: Fact<Cache>,
    /// The most bytes in a region that peers may write.
    pub largest_region: Fact<usize>,
    /// Whether a completion queue keeps the provider's default size.
    pub sizes_queue: Fact<bool>,
    /// Whether an endpoint can be closed while messages arrive.
    pub closes: Fact<bool>,
    pub job_id: Fact<JobId>,
    /// Given to libfabric unless the user has set them. Each concerns this provider alone.
    pub variables: Fact<&'static [(&'static str, &'static str)]>,
    /// Whether its site's MPI must start first, and so reads the variables before the conduit opens.
    pub follows_mpi: Fact<bool>,
    /// What to try if a device or an endpoint does not open.
    pub advice: &'static str,
}

/// What `fi_getinfo` and the manual promise of every provider.
const STANDARD: Rules = Rules {
    name: "",
    carrier: Carrier::AnyAdapter,
    wakes: Fact(Wakes::Always, "fi_poll(3)"),
    atomics: Fact(Atomics::Emulated, "fi_rxm(7), fi_rxd(7)"),
    emulates_rma: Fact(false, "fi_rma(3)"),
    has_large_messages: Fact(false, "fi_rxm(7): 16 KiB needs no rendezvous"),
    endpoint: Fact(Cost::Queues, "fi_domain(3)"),
    early: Fact(Early::Nothing, "fi_cq(3), FI_DELIVERY_COMPLETE"),
    registers_local: Fact(false, "fi_mr(3)"),
    cache: Fact(Cache::Default, "fi_mr(3)"),
    largest_region: Fact(usize::MAX, "fi_mr(3)"),
    sizes_queue: Fact(false, "fi_cq(3)"),
    closes: Fact(true, "fi_endpoint(3)"),
    job_id: Fact(JobId::Unneeded, ""),
    variables: Fact(&[], ""),
    follows_mpi: Fact(false, ""),
    advice: "FI_LOG_LEVEL=warn says more, and FI_PROVIDER chooses another provider",
};

const TCP: Rules = Rules {
    name: "tcp",
    carrier: Carrier::Tcp,
    emulates_rma: Fact(true, "fi_tcp(7)"),
    endpoint: Fact(Cost::Memory, "measured: about 8 MiB a channel"),
    ..STANDARD
};

const PSM2: Rules = Rules {
    name: "psm2",
    carrier: Carrier::OwnAdapter("hfi1"),
    wakes: Fact(Wakes::Never, "psmx2_wait.c: it fires only while the provider is driven"),
    atomics: Fact(Atomics::Emulated, "psmx2_atomic.c: they are active messages"),
    endpoint: Fact(Cost::Context, "fi_psm2(7)"),
    job_id: Fact(JobId::Key("FI_PSM2_UUID"), "fi_psm2(7)"),
    variables: Fact(&[("FI_PSM2_CONN_TIMEOUT", "120")], "psmx2_av.c: it aborts when that expires"),
    advice: "each rank needs one of the adapter's contexts, so run fewer ranks on a host or raise \
             the hfi1 module's num_user_contexts; FI_LOG_LEVEL=warn says more",
    ..STANDARD
};

const EFA_FORK_SAFE: &str = "FI_EFA_FORK_SAFE";

/// Whether the user has set a variable beside which the provider refuses to have `name`.
pub fn is_overruled(name: &str) -> bool {
    let is_set = |other| std::env::var_os(other).is_some();
    name == EFA_FORK_SAFE
        && ["FI_EFA_USE_HUGE_PAGE", "RDMAV_HUGEPAGES_SAFE"].into_iter().any(is_set)
}

const UNKNOWN: &str = "nothing is known of this provider";

/// The row of a provider that has none.
const CAUTIOUS: Rules = Rules {
    wakes: Fact(Wakes::Never, UNKNOWN),
    atomics: Fact(Atomics::Emulated, UNKNOWN),
    endpoint: Fact(Cost::Context, UNKNOWN),
    early: Fact(Early::Writes, UNKNOWN),
    registers_local: Fact(true, UNKNOWN),
    ..STANDARD
};

/// The best first.
pub const TABLE: &[Rules] = &[
    Rules {
        name: "cxi",
        carrier: Carrier::OwnAdapter("cxi"),
        wakes: Fact(Wakes::From(release(2, 1)), "cxip_cq.c: before 2.1 it is always readable"),
        atomics: Fact(Atomics::Adapter, "fi_cxi(7)"),
        early: Fact(Early::Atomics, "cxip_atomic.c: a plain fetch does not flush"),
        registers_local: Fact(true, "cxip_iomm.c in 1.22: it maps every source writable"),
        cache: Fact(Cache::Unlimited, "cxip_rma.c: it ignores descriptors and looks there"),
        sizes_queue: Fact(true, "cxip_evtq.c: the size is also the adapter's event queue's"),
        variables: Fact(
            &[("FI_CXI_RX_MATCH_MODE", "hybrid"), ("FI_CXI_DEFAULT_CQ_SIZE", "131072")],
            "fi_cxi(7): a flood exhausts match entries, and before 2.2 the event queue",
        ),
        follows_mpi: Fact(true, "GASNet's ofi-conduit/README: Cray MPICH fails if it is second"),
        advice: "Slingshot needs a VNI and a service for each job step, so start the job with srun \
                 or the site's mpiexec and not over ssh, and copy no SLINGSHOT_* variable between \
                 hosts (a job on one node may need srun --network=single_node_vni); \
                 FI_LOG_LEVEL=warn says more",
        ..STANDARD
    },
    Rules {
        name: "efa",
        carrier: Carrier::OwnAdapter("efa"),
        wakes: Fact(
            Wakes::Never,
            "fi_efa(7): old releases have no descriptor, nor new ones with shm",
        ),
        atomics: Fact(Atomics::Emulated, "efa_rdm_atomic.c: they are packets of its own"),
        cache: Fact(Cache::Default, "efa_rdm_domain.c: it opens none for a caller that registers"),
        largest_region: Fact((4 << 30) - (2 << 20), "test_unexpected_msg.py: under 2^20 pages"),
        variables: Fact(
            &[("FI_EFA_ENABLE_SHM_TRANSFER", "0"), (EFA_FORK_SAFE, "1")],
            "neighbours share memory anyway; efa_fork_support.c: before Linux 5.13 a fork aborts",
        ),
        advice: "check that the security group lets all traffic pass within itself, and the \
                 locked-memory limit (ulimit -l); FI_LOG_LEVEL=warn says more",
        ..STANDARD
    },
    PSM2,
    Rules {
        name: "opx",
        wakes: Fact(Wakes::Never, "fi_opx_cq.c: it has no descriptor"),
        atomics: Fact(Atomics::Emulated, "fi_opx_atomic.c: the target's poll does them"),
        endpoint: Fact(Cost::Context, "fi_opx(7), FI_OPX_CONTEXT_SHARING"),
        job_id: Fact(JobId::Variable("FI_OPX_UUID"), "fi_opx(7)"),
        variables: STANDARD.variables,
        ..PSM2
    },
    Rules {
        name: "verbs",
        early: Fact(Early::Writes, "an adapter's acknowledgement can precede its DMA"),
        cache: Fact(Cache::Off, "fi_mr(3): it would hook munmap to stay fresh"),
        closes: Fact(false, "seen in 1.17: ofi_rxm reposts a buffer to a freed connection"),
        ..STANDARD
    },
    Rules {
        name: "psm3",
        carrier: Carrier::AnyAdapter,
        wakes: Fact(Wakes::Never, "psmx3_wait.c: it fires only while the provider is driven"),
        atomics: Fact(Atomics::Emulated, "psmx3_atomic.c: they are active messages"),
        endpoint: Fact(Cost::Context, "fi_psm3(7): each has queue pairs and buffers of its own"),
        job_id: Fact(JobId::Key("FI_PSM3_UUID"), "fi_psm3(7)"),
        variables: Fact(
            &[("FI_PSM3_CONN_TIMEOUT", "120")],
            "psmx3_av.c: it aborts when that expires",
        ),
        ..STANDARD
    },
    Rules { has_large_messages: Fact(true, "fi_rxm(7), FI_OFI_RXM_EAGER_LIMIT"), ..TCP },
    Rules { name: "net", ..TCP },
    Rules {
        name: "sockets",
        carrier: Carrier::Tcp,
        atomics: Fact(Atomics::Thread, "fi_sockets(7)"),
        endpoint: Fact(Cost::Threads, "measured: three threads a channel"),
        variables: Fact(&[("FI_SOCKETS_PE_WAITTIME", "0")], "fi_sockets(7): its thread would spin"),
        ..STANDARD
    },
    Rules {
        name: "udp",
        carrier: Carrier::Udp,
        emulates_rma: Fact(true, "fi_rxd(7)"),
        variables: Fact(&[("FI_OFI_RXD_MAX_UNACKED", "16")], "seen: more overruns the socket"),
        ..TCP
    },
];

impl Rules {
    /// The row of a provider, which may be named with its layers, as in `tcp;ofi_rxm`.
    pub fn of(provider: &str) -> &'static Self {
        let core = provider.split(';').next().unwrap_or(provider);
        TABLE.iter().find(|row| row.name.eq_ignore_ascii_case(core)).unwrap_or(&CAUTIOUS)
    }

    /// The row of the provider that is made for an adapter with one of the kernel `drivers`.
    pub fn made_for(drivers: &[String]) -> Option<&'static Self> {
        let drives = |row: &&Self| match row.carrier {
            Carrier::OwnAdapter(driver) => drivers.iter().any(|it| it == driver),
            _ => false,
        };
        TABLE.iter().find(drives)
    }

    /// Whether its descriptor can be slept on, in this [`release`].
    pub fn wakes(&self, release: u32) -> bool {
        match self.wakes.0 {
            Wakes::Always => true,
            Wakes::From(first) => release >= first,
            Wakes::Never => false,
        }
    }

    /// Whether the kernel's sockets carry its traffic.
    pub fn uses_sockets(&self) -> bool {
        matches!(self.carrier, Carrier::Tcp | Carrier::Udp)
    }

    /// Whether it drives hardware, on a host that does or does not have an RDMA adapter.
    pub fn is_accelerated(&self, has_adapter: bool) -> bool {
        match self.carrier {
            Carrier::OwnAdapter(_) => true,
            Carrier::AnyAdapter => has_adapter,
            Carrier::Tcp | Carrier::Udp => false,
        }
    }

    /// Lower is better: hardware, then sockets, then software devices, each in the table's order.
    pub fn preference(&self, has_adapter: bool) -> impl Ord + use<> {
        let place = TABLE.iter().position(|row| row.name == self.name).unwrap_or(TABLE.len());
        (!self.is_accelerated(has_adapter), !self.uses_sockets(), place)
    }

    /// A line for each choice that the row makes in this [`release`], with its source.
    pub fn describe(&self, release: u32) -> String {
        let mut text = String::new();
        let mut line = |what: &str, source: &str| _ = write!(text, "\n{what} ({source})");
        let sleep = match self.wakes(release) {
            true => "sleeps on its descriptor",
            false => "polls on a short timer",
        };
        line(sleep, self.wakes.1);
        let atomics = match self.atomics.0 {
            Atomics::Adapter => "atomics by the adapter",
            Atomics::Thread => "atomics by the provider's thread, unless ranks share memory",
            Atomics::Emulated => "atomics by Gasline's messages",
        };
        line(atomics, self.atomics.1);
        let endpoints = match self.endpoint.0 {
            Cost::Context => "two endpoints a channel if the adapter has the contexts, else one",
            _ => "two endpoints a channel",
        };
        line(endpoints, self.endpoint.1);
        let early = match self.early.0 {
            Early::Nothing => "completion shows that data is visible",
            Early::Writes => "each write is read back",
            Early::Atomics => "each atomic update is flushed to memory",
        };
        line(early, self.early.1);
        let cache = match self.cache.0 {
            Cache::Off => "Gasline keeps registrations, and its own cache is off",
            Cache::Default => "Gasline keeps registrations",
            Cache::Unlimited => "its registration cache is on, with no limit",
        };
        line(cache, self.cache.1);
        if self.largest_region.0 < usize::MAX {
            let what = format!("a region has at most {} MiB", self.largest_region.0 >> 20);
            line(&what, self.largest_region.1);
        }
        if self.registers_local.0 {
            line("local buffers are registered or copied", self.registers_local.1);
        }
        if let JobId::Variable(name) | JobId::Key(name) = self.job_id.0 {
            line(&format!("each job has its own identifier, unless {name} is set"), self.job_id.1);
        }
        for (name, value) in self.variables.0 {
            line(&format!("{name}={value} unless it is set"), self.variables.1);
        }
        if self.follows_mpi.0 {
            line("those are set as the program loads, ahead of any MPI", self.follows_mpi.1);
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_adapters_own_provider_comes_first_and_a_software_device_last() {
        let ranked = |has_adapter| {
            let mut names = ["novel", "verbs;ofi_rxm", "udp;ofi_rxd", "tcp;ofi_rxm", "efa"];
            names.sort_by_key(|name| Rules::of(name).preference(has_adapter));
            names
        };
        assert_eq!(ranked(true), ["efa", "verbs;ofi_rxm", "novel", "tcp;ofi_rxm", "udp;ofi_rxd"]);
        assert_eq!(ranked(false), ["efa", "tcp;ofi_rxm", "udp;ofi_rxd", "verbs;ofi_rxm", "novel"]);
    }
}
