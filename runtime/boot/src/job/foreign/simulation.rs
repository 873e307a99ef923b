//! Start-up of a large job, with the store and the tree in memory.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::connect::{Address, announce, look_up};
use super::tree::{Node, children, parent};
use crate::Result;
use crate::job::store::Store;
use crate::message::VERSION;

#[derive(Default)]
struct Counting {
    values: Mutex<HashMap<String, String>>,
    requests: AtomicU32,
}

impl Store for Counting {
    fn put(&self, key: &str, value: &str) -> Result<()> {
        self.requests.fetch_add(1, Relaxed);
        assert!(key.len() < 64 && value.len() < self.longest_value());
        assert_eq!(self.values.lock().unwrap().insert(key.into(), value.into()), None);
        Ok(())
    }
    fn fence(&self) -> Result<()> {
        self.requests.fetch_add(1, Relaxed);
        Ok(())
    }
    fn get(&self, _: u32, key: &str) -> Result<String> {
        self.requests.fetch_add(1, Relaxed);
        Ok(self.values.lock().unwrap()[key].clone())
    }
    fn finalize(&self) {}
    fn abort(&self, _: i32) {}
}

/// The puts, fences and gets by which `size` ranks, on hosts with eight addresses, find their parents.
fn requests(size: u32) -> u32 {
    let store = Counting::default();
    let address =
        |port| Address { version: VERSION, ips: vec![[1; 16]; 8], port, ..Address::default() };
    let secret = |rank| u128::from(rank + 7).to_le_bytes();
    for rank in 0..size {
        let own = (!children(rank, size).is_empty()).then(|| address(rank));
        announce(&store, rank, own.as_ref(), secret(rank)).unwrap();
        store.fence().unwrap();
    }
    for rank in 0..size {
        let expected = parent(rank).map(|parent| (parent, address(parent)));
        assert_eq!(look_up(&store, rank, secret(rank)), Ok((expected, secret(0))));
    }
    store.requests.into_inner()
}

#[test]
fn requests_of_the_launcher_grow_linearly() {
    assert_eq!([128, 1024, 8192].map(requests), [391, 3135, 25_087]);
}

#[test]
fn a_round_gathers_in_rank_order_with_one_message_on_each_edge() {
    for size in [1, 2, 16, 17, 255, 257, 4097, 8192] {
        let mut nodes: Vec<_> = (0..size).map(|rank| Node::new(rank, size)).collect();
        // The second round finds the nodes as the first left them, and comes in another order.
        for stride in [1, 7919] {
            let own = |rank: u32| (rank, rank, rank.to_le_bytes().to_vec());
            let mut queue: VecDeque<_> = (0..size).map(|nth| own(nth * stride % size)).collect();
            let (mut messages, mut whole) = (0, None);
            while let Some((to, from, bytes)) = queue.pop_front() {
                match (nodes[to as usize].add(from, bytes), parent(to)) {
                    (Some(part), Some(parent)) => {
                        messages += 1;
                        queue.push_front((parent, to, part));
                    }
                    (Some(part), None) => assert_eq!(whole.replace(part), None),
                    (None, _) => {}
                }
            }
            assert_eq!(whole, Some((0..size).flat_map(u32::to_le_bytes).collect()));
            assert_eq!(messages, size - 1);
        }
    }
}

#[test]
fn the_tree_of_8192_ranks_is_shallow_and_narrow() {
    let depth = |rank| std::iter::successors(parent(rank), |&rank| parent(rank)).count();
    assert_eq!((0..8192).map(depth).max(), Some(4));
    assert_eq!((0..8192).map(|rank| children(rank, 8192).len()).max(), Some(46));
    assert_eq!(parent(u32::MAX), Some(u32::MAX - 15));
    assert_eq!(children(0, u32::MAX).len(), 8 * 15);
}
