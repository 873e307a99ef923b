//! Transfers on a simulated network, which moves each piece only as it completes, in any order.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use fastrand::Rng;

use super::*;
use crate::Quota;
use crate::{Error, Pool, RegionKey, Registrar};

const SEGMENT: usize = 40_000;
const BOUNCE: usize = 3000;

/// A registered range of addresses, and its own handle.
#[derive(Clone, Copy)]
struct Registered(usize, usize);

impl Registration for Registered {
    type Handle = Self;

    fn handle(&self) -> Self {
        *self
    }
}

struct Flight {
    piece: Span,
    inline: Option<Vec<u8>>,
    pending: Pending,
}

struct Simulated {
    transfers: Transfers<Registered>,
    random: Rng,
    segments: Vec<Vec<u8>>,
    flights: Vec<Flight>,
    tickets: Vec<Ticket>,
    /// The most pieces under way to one peer.
    depth: usize,
    inline: usize,
    rails_used: u8,
    /// The bytes of bounce buffers that may yet be registered.
    lockable: Rc<Cell<usize>>,
}

impl Sink for Vec<Ticket> {
    fn message(&mut self, _: Rank, _: &[u8]) {
        unreachable!("transfers send no messages");
    }

    fn completed(&mut self, ticket: Ticket) {
        self.push(ticket);
    }
}

impl Network for Simulated {
    type Registration = Registered;

    fn transfers(&mut self) -> &mut Transfers<Registered> {
        &mut self.transfers
    }

    fn inline_limit(&self, _: usize) -> usize {
        self.inline
    }

    fn has_room(&mut self, _: usize, span: &Span) -> Result<bool> {
        let peer = span.remote.rank;
        Ok(self.flights.iter().filter(|it| it.piece.remote.rank == peer).count() < self.depth)
    }

    unsafe fn post(
        &mut self,
        piece: Span,
        rail: usize,
        handle: Option<Registered>,
        pending: Pending,
    ) -> Result<()> {
        assert!(self.has_room(rail, &piece)?);
        assert!((1..=self.transfers.limits.piece).contains(&piece.len));
        let is_inline = piece.is_put && piece.len <= self.inline;
        match handle {
            Some(Registered(base, len)) => {
                assert!(base <= piece.local.addr() && piece.local.addr() + piece.len <= base + len);
            }
            None => assert!(is_inline || self.transfers.bounces.is_empty()),
        }
        // SAFETY: the caller's promise.
        let copy = || unsafe { std::slice::from_raw_parts(piece.local, piece.len) }.to_vec();
        self.flights.push(Flight { piece, inline: is_inline.then(copy), pending });
        self.rails_used |= 1 << rail;
        Ok(())
    }
}

impl Simulated {
    fn new(seed: u64, ranks: usize, bounces: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let lockable = Rc::new(Cell::new(usize::MAX));
        let left = lockable.clone();
        let registrar: Registrar<Registered> = Rc::new(move |pool: &Pool| {
            let len = pool.range().len();
            left.set(left.get().checked_sub(len).ok_or(Error::Local("locked".into()))?);
            Ok(Registered(pool.range().addr(), len))
        });
        let class = |size| Buffers::new(Quota::new(ranks, 4, 1), size, &registrar).unwrap();
        let bounces = [64, BOUNCE].into_iter().filter(|_| bounces).map(class).collect();
        let piece = random.usize(500..20_000);
        let rails = random.usize(1..4);
        Self {
            transfers: Transfers::new(ranks, Limits { piece, rails, stripe: 16_000 }, bounces),
            segments: vec![vec![0; SEGMENT]; ranks],
            flights: Vec::new(),
            tickets: Vec::new(),
            depth: random.usize(1..10),
            inline: random.usize(..100),
            rails_used: 0,
            lockable,
            random,
        }
    }

    /// Completes a piece for one of the `live` peers, if there is one, and resumes.
    fn poll(&mut self, live: Range<Rank>) {
        self.random.shuffle(&mut self.flights);
        if let Some(at) = self.flights.iter().position(|it| live.contains(&it.piece.remote.rank)) {
            let Flight { piece, inline, pending } = self.flights.swap_remove(at);
            let Span { is_put, remote, local, len, .. } = piece;
            let far = self.segments[remote.rank as usize][remote.offset..][..len].as_mut_ptr();
            // SAFETY: the local bytes were promised to `post` until now.
            unsafe {
                match is_put {
                    true => far.copy_from(inline.as_ref().map_or(local, Vec::as_ptr), len),
                    false => far.copy_to(local, len),
                }
                self.transfers.complete(pending, &mut self.tickets);
            }
        }
        resume(self).unwrap();
    }

    /// The ticket is the peer's rank. The caller keeps `local` until it comes back.
    fn try_move(&mut self, is_put: bool, rank: Rank, local: &mut [u8]) -> Posted {
        let remote = Remote { rank, key: RegionKey::default(), offset: 7 };
        let span =
            Span { is_put, remote, local: local.as_mut_ptr(), len: local.len(), has_device: false };
        // The length decides, so that a refused transfer is offered again in the same way.
        let handle =
            local.len().is_multiple_of(7).then_some(Registered(span.local.addr(), span.len));
        // SAFETY: as above.
        unsafe { start(self, span, handle, rank.into()) }.unwrap()
    }

    /// Moves one buffer to or from each of `peers` at once.
    fn move_all(&mut self, is_put: bool, peers: Range<Rank>, buffers: &mut [Vec<u8>]) {
        let start = Instant::now();
        let poll = |this: &mut Self| {
            assert!(start.elapsed().as_secs() < 60, "stuck");
            this.poll(peers.clone());
        };
        for (peer, buffer) in peers.clone().zip(buffers) {
            loop {
                match self.try_move(is_put, peer, buffer) {
                    Posted::Retry | Posted::Declined => poll(self),
                    Posted::Copied => break buffer.fill(0xee),
                    Posted::Borrowed => break,
                }
            }
        }
        while self.tickets.len() < peers.len() {
            poll(self);
        }
        self.tickets.sort_unstable();
        assert!(self.tickets.drain(..).eq(peers.map(Ticket::from)));
    }

    /// Puts random bytes on each of `peers` and gets them back, from memory of either kind.
    fn round_trip(&mut self, peers: Range<Rank>) {
        let mut random = self.random.fork();
        let mut bytes = |_| {
            let most = [100, 2 * BOUNCE, SEGMENT - 7][random.usize(..3)];
            (0..random.usize(1..=most)).map(|_| random.u8(..)).collect()
        };
        let data: Vec<Vec<u8>> = peers.clone().map(&mut bytes).collect();
        let mut buffers = data.clone();
        self.move_all(true, peers.clone(), &mut buffers);
        for (peer, data) in peers.clone().zip(&data) {
            assert!(self.segments[peer as usize][7..][..data.len()] == data[..]);
        }
        buffers.iter_mut().for_each(|buffer| buffer.fill(0));
        self.move_all(false, peers, &mut buffers);
        assert!(buffers == data);
    }
}

#[test]
fn every_byte_arrives_and_every_ticket_comes_back_once() {
    for seed in 0..100 {
        println!("seed {seed}");
        let mut network = Simulated::new(seed, 4, seed % 4 > 0);
        (0..5).for_each(|_| network.round_trip(0..4));
        let Transfers { bounces, counts, limits, waiting, .. } = &network.transfers;
        assert!(network.transfers.is_empty() && waiting.is_empty() && network.flights.is_empty());
        assert!(bounces.iter().all(|class| class.quota.used() == 0));
        assert_eq!(counts.bounced > 0, !bounces.is_empty());
        let rails = if counts.striped > 0 { limits.rails } else { 1 };
        assert_eq!(network.rails_used, (1 << rails) - 1);
    }
}

#[test]
fn stopped_peers_hold_one_more_bounce_buffer_each_and_delay_nobody() {
    const STOPPED: Rank = 30;
    for seed in 0..3 {
        let mut network = Simulated::new(seed, STOPPED as usize + 2, true);
        let mut source = vec![1; SEGMENT - 7];
        for peer in 0..STOPPED {
            assert_eq!(network.try_move(true, peer, &mut source), Posted::Borrowed);
        }
        assert_eq!(network.try_move(true, 0, &mut source), Posted::Retry);
        (0..5).for_each(|_| network.round_trip(STOPPED..STOPPED + 2));
        assert!(network.transfers.bounces[1].quota.used() <= 4 + STOPPED);
        while !network.transfers.is_empty() {
            network.poll(0..STOPPED);
        }
        assert!(network.segments[..STOPPED as usize].iter().all(|it| it[7..] == source));
    }
}

#[test]
fn where_no_more_can_be_locked_a_transfer_waits_for_the_buffers_that_there_are() {
    let mut network = Simulated::new(0, 6, true);
    network.lockable.set(0);
    let mut source = vec![1; 400];
    for peer in 0..4 {
        assert_eq!(network.try_move(true, peer, &mut source), Posted::Copied);
    }
    while let Some(wait) = network.transfers.review() {
        std::thread::sleep(wait);
    }
    assert_eq!(network.try_move(true, 4, &mut source), Posted::Retry);
    network.poll(0..1);
    assert_eq!(network.try_move(true, 4, &mut source), Posted::Copied);
}
