//! A rank of another job that has this job's addresses, as one does whose dead peers had them.

use std::time::{Duration, Instant};

use gasline_conduit::{Atomic, AtomicOp, AtomicType, Error, Posted, Rank, Remote};
use nix::sys::socket::{Shutdown, SockaddrStorage, getpeername, shutdown};

use super::job::{self, Node, SEGMENT};

const STRANGER: Rank = 2;
static SOURCE: [u8; 5000] = [7; _];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Act {
    Send,
    Put,
    Get,
    Add,
}

/// The stranger tries each act on rank 0, which must not notice more than a count.
pub fn are_kept_out() {
    std::thread::scope(|scope| {
        for act in [Act::Send, Act::Put, Act::Get, Act::Add] {
            scope.spawn(move || job::run_with_stranger(3, |node| play(node, act)));
        }
    });
}

fn play(mut node: Node, act: Act) {
    if node.rank == 0 {
        // SAFETY: the segment has room, and nobody writes it before the meeting.
        unsafe { node.pointer(0, 0).write_bytes(1, SEGMENT) };
    }
    node.meet();
    if node.rank == STRANGER {
        intrude(&mut node, act);
        node.meet_stopped();
        return node.meet_stopped();
    }
    node.meet();
    let peer = 1 - node.rank;
    node.send(peer, b"ours");
    node.until(|node| !node.seen.messages.is_empty() && node.conduit.is_drained());
    assert_eq!(node.seen.messages, [(peer, b"ours".to_vec())], "{act:?}");
    assert!(node.peek(0, 0, SEGMENT).iter().all(|byte| *byte == 1), "{act:?}");
    node.until(|node| act != Act::Send || node.rank != 0 || node.counter("drops") >= 2);
    node.meet();
}

/// Acts until the conduit gives up on rank 0, and checks that nothing seemed to succeed.
fn intrude(node: &mut Node, act: Act) {
    // A provider that chooses keys gives every job the same ones.
    let is_guessable = std::env::var("GASLINE_TEST_FABRIC").is_ok_and(|profile| profile != "opx");
    let at = Remote { rank: 0, ..node.remote(if is_guessable { 0 } else { STRANGER }, 0) };
    let into = node.pointer(STRANGER, 0);
    let add = Atomic { ty: AtomicType::U64, op: AtomicOp::Add, operand: 1, comparand: 0 };
    match act {
        Act::Send => [8, SOURCE.len()].into_iter().for_each(|len| node.send(0, &SOURCE[..len])),
        Act::Get if !node.rdma().serves_gets() => return,
        Act::Add if !node.rdma().has_atomic(add.ty, add.op) => return,
        _ => {
            // SAFETY: the source is static, and the segment is never freed.
            let posted = node.post(|rdma| unsafe {
                match act {
                    Act::Put => rdma.try_put(at, SOURCE.as_ptr(), SOURCE.len(), None, 0),
                    Act::Get => rdma.try_get(at, into, SOURCE.len(), None, 0),
                    _ => rdma.try_atomic(at, add, into, 0),
                }
            });
            assert_ne!(posted, Posted::Retry);
        }
    }
    let start = Instant::now();
    let error = loop {
        assert!(!node.conduit.is_drained() || start.elapsed() < Duration::from_secs(60), "{act:?}");
        assert!(node.seen.tickets.is_empty(), "{act:?} completed");
        if let Err(error) = node.step() {
            break error;
        }
    };
    assert!(matches!(error, Error::Peer { rank: 0, .. }), "{act:?}: {error}");
    assert_eq!(node.peek(STRANGER, 0, 8), [0; 8], "{act:?}");
}

/// Keeping strangers out costs nothing where keys do it, and otherwise one read for each connection.
pub fn are_looked_for_once_a_connection(is_guessable: bool) {
    job::run(2, false, |mut node| {
        if node.rank == 0 {
            put_often(&mut node);
            assert_eq!(node.counter("identity_checks"), u64::from(is_guessable));
        }
        if node.rank == 0 && is_guessable {
            break_connections();
        }
        node.meet();
        // A put that came before the provider had seen the break would rightly fail.
        for _ in 0..20 {
            std::thread::sleep(Duration::from_millis(2));
            node.conduit.poll(&mut node.seen).unwrap();
        }
        node.meet();
        if node.rank == 0 {
            put_often(&mut node);
            assert_eq!(node.counter("identity_checks"), 2 * u64::from(is_guessable));
        }
        node.meet();
    });
}

fn put_often(node: &mut Node) {
    let to = node.remote(1, 0);
    for _ in 0..20 {
        // SAFETY: the source is static.
        node.post(|rdma| unsafe { rdma.try_put(to, SOURCE.as_ptr(), 8, None, 0) });
        node.complete(1);
    }
}

/// Shuts down every connection of this process, as the death of a peer would.
fn break_connections() {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_internet =
        |fd| getpeername::<SockaddrStorage>(fd).is_ok_and(|it| it.as_sockaddr_in().is_some());
    for socket in descriptors.filter(|fd| is_internet(*fd)) {
        // Its other end may have come first.
        let _ = shutdown(socket, Shutdown::Both);
    }
}
