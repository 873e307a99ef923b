//! Which NUMA node a rank is on.

use std::path::Path;

/// Where Linux has a folder for each CPU, with a link to its node.
const CPUS: &str = "/sys/devices/system/cpu";

/// The node that holds every CPU of a rank.
#[derive(Debug, PartialEq, Eq)]
pub struct NumaNode {
    /// Its number.
    pub number: usize,
    /// Those of the job's CPUs that are on it.
    pub cpus: Vec<usize>,
}

impl NumaNode {
    /// None for a rank whose `own` CPUs are on several nodes, or where the kernel has no nodes.
    pub fn holding(own: &[usize], job: &[usize]) -> Option<Self> {
        Self::find(Path::new(CPUS), own, job)
    }

    fn find(root: &Path, own: &[usize], job: &[usize]) -> Option<Self> {
        let folder = |cpu: &usize| root.join(format!("cpu{cpu}"));
        let number: usize = (folder(own.first()?).read_dir().ok()?.flatten())
            .find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())?;
        let is_here = |cpu: &usize| folder(cpu).join(format!("node{number}")).exists();
        let cpus = Vec::from_iter(job.iter().copied().filter(is_here));
        (own.iter().all(is_here) && !cpus.is_empty()).then_some(Self { number, cpus })
    }
}

#[test]
fn a_rank_has_a_node_only_if_all_its_cpus_are_there() {
    let root = std::env::temp_dir().join(format!("gasline-numa-{}", std::process::id()));
    // Two sockets whose second hardware threads come last, as Linux numbers them.
    for (cpu, node) in [0, 0, 10, 10, 0, 0, 10, 10].into_iter().enumerate() {
        std::fs::create_dir_all(root.join(format!("cpu{cpu}/node{node}"))).unwrap();
    }
    let found =
        [&[2, 6][..], &[0], &[1, 2], &[9]].map(|own| NumaNode::find(&root, own, &[0, 2, 3, 4, 6]));
    std::fs::remove_dir_all(&root).unwrap();
    let node = |number, cpus: &[usize]| Some(NumaNode { number, cpus: cpus.into() });
    assert_eq!(found, [node(10, &[2, 3, 6]), node(0, &[0, 4]), None, None]);
}
