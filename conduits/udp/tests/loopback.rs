//! The conduit on real loopback sockets, with every rank driven from one thread.

mod support;

use std::net::{TcpStream, UdpSocket};

use gasline_conduit::{Body, Error, MIN_MESSAGE};
use support::{job, until};

#[test]
fn eight_ranks_flood_one_through_any_buffers() {
    for small_buffers in [false, true] {
        let mut ends = job(9, small_buffers);
        let full = ends[1].conduit.max_message(0);
        assert_eq!(full == MIN_MESSAGE, small_buffers);
        let message = |nth: usize| vec![nth as u8; [full, full, 0, 9, 9, 700][nth % 6]];
        let mut sent = [0; 9];
        until(|| {
            for (end, sent) in ends.iter_mut().zip(&mut sent).skip(1) {
                while *sent < 300 && end.conduit.try_send(0, &message(*sent), Body::EMPTY).unwrap()
                {
                    *sent += 1;
                }
                end.conduit.flush().unwrap();
            }
            ends.iter_mut().for_each(|end| while end.poll() {});
            ends[0].inbox.0.len() == 8 * 300 && ends.iter().all(|end| end.conduit.is_drained())
        });
        for source in 1..9 {
            let got = ends[0].inbox.0.iter().filter(|got| got.0 == source).map(|got| &got.1);
            assert!(got.cloned().eq((0..300).map(message)), "from rank {source}");
        }
    }
}

#[test]
fn a_recalled_loan_is_not_read_again() {
    let mut ends = job(2, false);
    let mut body = vec![1; 10_000];
    // SAFETY: it is recalled before it changes.
    assert!(unsafe { ends[0].conduit.try_lend(1, &[1], body[..].into()) }.unwrap());
    ends[0].conduit.recall(body.as_ptr().addr()..body.as_ptr().addr() + body.len());
    body.fill(2);
    ends[0].conduit.flush().unwrap();
    until(|| ends[1].poll());
    assert_eq!(ends[1].inbox.0, [(0, vec![1; 10_001])]);
}

#[test]
fn strangers_are_dropped_and_counted() {
    let mut ends = job(2, false);
    let [udp, tcp] = ends[0].addresses()[..] else { panic!("expected two sockets") };
    assert!(udp.ip().is_loopback() && tcp.ip().is_loopback());
    let _caller = TcpStream::connect(tcp).unwrap();
    let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
    for len in [0, 1, 31, 32, 33, 65_507] {
        stranger.send_to(&vec![0; len], udp).unwrap();
    }
    assert!(ends[1].conduit.try_send(0, b"head ", b"body"[..].into()).unwrap());
    ends[1].conduit.flush().unwrap();
    until(|| {
        ends[0].poll();
        ends[0].counter("drops") == 6 && !ends[0].inbox.0.is_empty()
    });
    assert_eq!(ends[0].inbox.0, [(1, b"head body".to_vec())]);
}

#[test]
fn a_peer_that_does_not_poll_is_awaited_and_one_that_ends_is_named() {
    let mut ends = job(2, false);
    let peer = ends.pop().unwrap();
    let mut end = ends.pop().unwrap();
    assert!(end.conduit.try_send(1, &[], Body::EMPTY).unwrap());
    until(|| {
        end.poll();
        end.conduit.waiting_for()[0].contains("it is stopped")
    });
    assert_eq!(end.counter("retransmits"), 0);
    drop(peer);
    until(|| match end.conduit.poll(&mut end.inbox) {
        Err(Error::Peer { rank: 1, cause }) if cause.contains("process has ended") => true,
        other => other.map(|_| false).unwrap(),
    });
}

#[test]
fn lines_for_the_log_wait_for_a_poll() {
    let mut ends = job(2, false);
    let to = ends[1].addresses()[0];
    assert!(ends[0].conduit.try_send(1, &[], Body::EMPTY).unwrap());
    (0..2).for_each(|_| _ = ends[0].poll());
    let [opened, route] = &ends[0].inbox.1[..] else { panic!("{:?}", ends[0].inbox.1) };
    assert!(opened.contains("gso=") && route.contains(&format!("route to {to}")), "{route}");
}
