//! A real Slurm cluster in namespaces. Any number of them can run at once.

use std::time::{Duration, Instant};

use crate::host::Holder;
use crate::{Host, Job, Scratch};

const START_LIMIT: Duration = Duration::from_secs(120);

/// `/run` is each host's own, so every socket and state file goes with its namespaces.
const CONFIGURATION: &str = "\
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
TmpFS=/run
MailProg=/bin/true
MessageTimeout=60
TCPTimeout=30
ReturnToService=2
NodeName=n[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
";

const ADDRESSES: &str = "127.0.0.1 localhost\n10.0.0.9 login\n10.0.0.1 n1\n10.0.0.2 n2\n";

/// The nodes `n1` and `n2`, with four CPUs each, and `login`, which has the controller.
///
/// Its default is `--mpi=none`, and it has no ssh server. Jobs queue for the CPUs as on any
/// cluster. Each node's tasks have a PID namespace, so their numbers differ from the test's.
///
/// ```no_run
/// use gasline_tests::{Job, Slurm};
///
/// let slurm = Slurm::default();
/// slurm.srun("-N2", Job::bare("hostname")).run().succeeded().printed("n2", 1);
/// ```
pub struct Slurm {
    // The daemons come first, so that they are dropped before their hosts.
    _daemons: Vec<Holder>,
    /// Where users type.
    pub login: Host,
    /// `n1` at 10.0.0.1 and `n2` at 10.0.0.2, each on its `eth0`.
    pub nodes: [Host; 2],
    /// The working directory of jobs, which all hosts share. The daemons' logs are there too.
    pub scratch: Scratch,
}

impl Default for Slurm {
    fn default() -> Self {
        let (login, nodes) = (Host::new("login"), ["n1", "n2"].map(Host::new));
        let scratch = Scratch::default();
        let folder = scratch.path().display();
        scratch.file("slurm.conf", CONFIGURATION);
        scratch.file("etc-hosts", ADDRESSES);
        let mounts = format!(
            "mount -t tmpfs none /run; mount -t tmpfs none /dev/shm; mkdir /run/state /run/spool
             mount --bind '{folder}' /etc/slurm; mount --bind '{folder}/etc-hosts' /etc/hosts"
        );
        login.sh(&format!(
            "{mounts}; ip link add eth0 up type bridge; ip address add 10.0.0.9/24 dev eth0"
        ));
        for (number, node) in (1..).zip(&nodes) {
            let id = node.id();
            login.sh(&format!(
                "ip link add n{number} up master eth0 type veth peer name eth0 netns {id}"
            ));
            node.sh(&format!(
                "{mounts}; ip link set eth0 up; ip address add 10.0.0.{number}/24 dev eth0"
            ));
        }

        // When the first process of a PID namespace ends, the kernel kills all the others.
        let daemon = |host: &Host, command: &str, then: &str| {
            let entry = host.entry();
            let mut wrapper: Vec<_> = entry.iter().map(String::as_str).collect();
            wrapper.extend(["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]);
            let log = format!("'{folder}'/$(hostname).log");
            let start = format!("env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin {command} -D");
            Holder::new(&wrapper, &format!("{start} </dev/null >{log} 2>&1 &\n{then}"))
        };
        // A node that finds no controller waits for a second before it tries again.
        let listening = "until ss -Hltn | grep -q :6817; do kill -0 $!; sleep 0.02; done";
        let mut daemons = vec![daemon(&login, "slurmctld", listening)];
        daemons.extend(nodes.iter().map(|node| daemon(node, "slurmd", "")));
        let slurm = Self { _daemons: daemons, login, nodes, scratch };
        slurm.wait_for_nodes();
        slurm
    }
}

impl Slurm {
    fn wait_for_nodes(&self) {
        let started = Instant::now();
        let states = || self.on_login(Job::bare("sinfo").args(["-hN", "-o", "%T"])).run().stdout;
        while states() != "idle\nidle\n" {
            let logs = || self.login.sh("tail -n 30 /etc/slurm/*.log");
            assert!(started.elapsed() < START_LIMIT, "Slurm did not start:\n{}", logs());
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Runs `job` on `login`, in the scratch directory and in no allocation.
    pub fn on_login(&self, job: Job) -> Job {
        job.under(["env", "-C"].map(AsRef::as_ref).into_iter().chain([self.scratch.path()]))
            .under(self.login.entry())
            // Open MPI names its directory after the host, which other clusters have too.
            .env("TMPDIR", "/dev/shm")
    }

    /// `srun FLAGS JOB`, typed on `login`.
    pub fn srun(&self, flags: &str, job: Job) -> Job {
        self.submit("srun", flags, job)
    }

    /// `salloc FLAGS JOB`: the job runs on `login`, inside an allocation.
    pub fn salloc(&self, flags: &str, job: Job) -> Job {
        self.submit("salloc", flags, job)
    }

    fn submit(&self, command: &str, flags: &str, job: Job) -> Job {
        self.on_login(job.under([command, "--quiet"].into_iter().chain(flags.split_whitespace())))
    }
}
