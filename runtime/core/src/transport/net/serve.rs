//! Doing what arrives on a stream. No message can reach outside a region.

use std::collections::VecDeque;

use gasline_pshm::{Class, MAX_RECORD, copy};

use super::credit::cost;
use super::keys::Chore;
use super::leases::Spot;
use super::limits::MAX_PACKED;
use super::list;
use super::outbox::Bulk;
use super::peer::{Destination, Peer};
use super::streams::Streams;
use super::wire::{At, Op, Queue};
use crate::Rank;
use crate::layout::{Direction, Piece, Run};
use crate::memory::{FIRST_WINDOW, RegionId, Regions, apply_atomic, crash};
use crate::transport::record::{Envelope, Header, accept_record};

/// Why a message could not be served. It is worded to follow "a message from rank N".
pub type Refusal = &'static str;

pub const MALFORMED: Refusal = "is malformed; do all ranks run the same version of Gasline?";
pub const OUTSIDE: Refusal = "names memory outside this rank's segments; was one destroyed in use?";

/// The whole of a segment or a window of this rank.
#[inline]
fn region(regions: &Regions, id: RegionId) -> Result<Piece, Refusal> {
    let found = regions.lookup(regions.rank, id).filter(|found| !found.is_on_device);
    Ok(found.ok_or(OUTSIDE)?.view.range())
}

#[inline]
pub fn segment(regions: &Regions, id: RegionId) -> Result<Piece, Refusal> {
    if id >= FIRST_WINDOW { Err(OUTSIDE) } else { region(regions, id) }
}

#[inline]
pub fn within(whole: Piece, offset: u64, len: u64) -> Result<*mut u8, Refusal> {
    offset.checked_add(len).filter(|end| *end <= whole.len as u64).ok_or(OUTSIDE)?;
    Ok((whole.address + offset as usize) as *mut u8)
}

#[inline]
fn readable(regions: &Regions, at: At, len: u64) -> Result<*mut u8, Refusal> {
    within(region(regions, at.region)?, at.offset, len)
}

#[inline]
fn writable(regions: &Regions, at: At, len: u64) -> Result<*mut u8, Refusal> {
    within(segment(regions, at.region)?, at.offset, len)
}

/// Stores the next bytes of a get, and takes them off `run`.
///
/// # Safety
/// Its local side is writable.
#[inline]
unsafe fn store(data: &[u8], run: &mut Run) -> Result<(), Refusal> {
    run.element = run.element.checked_sub(data.len()).ok_or(MALFORMED)?;
    // SAFETY: the caller's promise, and there is no more than the run takes.
    unsafe { copy(run.local, data.as_ptr(), data.len()) };
    run.local = run.local.wrapping_add(data.len());
    Ok(())
}

/// Gives back what a burst has left in a queue, so that an idle peer stays small.
#[inline]
fn shrink_if_empty<T>(queue: &mut VecDeque<T>) {
    if queue.is_empty() && queue.capacity() > 4 {
        queue.shrink_to(4);
    }
}

impl Peer {
    fn acknowledge(&mut self, mut count: u32) -> Result<(), Refusal> {
        while count > 0 {
            let (_, left) = self.unacknowledged.front_mut().ok_or(MALFORMED)?;
            let taken = count.min(*left);
            count -= taken;
            *left -= taken;
            if *left == 0 {
                self.unacknowledged.pop_front();
            }
        }
        shrink_if_empty(&mut self.unacknowledged);
        Ok(())
    }

    /// Stores the next bytes of the oldest get.
    fn store(&mut self, data: &[u8]) -> Result<(), Refusal> {
        let awaited = self.awaited.front_mut().ok_or(MALFORMED)?;
        // SAFETY: the get's caller vouched for its local side.
        let is_whole = unsafe {
            match &mut awaited.to {
                Destination::Run(run) => store(data, run).map(|()| run.len() == 0),
                Destination::Block(landing) => landing.store(data),
                Destination::List(pieces) => {
                    list::scatter(data, pieces).map(|()| pieces.is_empty())
                }
            }
        };
        if is_whole? {
            self.awaited_cost -= awaited.cost;
            self.awaited.pop_front();
            shrink_if_empty(&mut self.awaited);
        }
        Ok(())
    }
}

impl Streams {
    /// Serves one message. Whatever it calls for is left in the outbox of `source`.
    pub fn receive(&mut self, source: Rank, message: &[u8]) -> Result<(), Refusal> {
        // With a loop for each, the usual one keeps an operation in registers.
        match self.regions.has_everything() {
            true => self.serve_each::<true>(source, message),
            false => self.serve_each::<false>(source, message),
        }
    }

    fn serve_each<const HAS_EVERYTHING: bool>(
        &mut self,
        source: Rank,
        mut message: &[u8],
    ) -> Result<(), Refusal> {
        while !message.is_empty() {
            let (op, acknowledge, data) = Op::take(&mut message).ok_or(MALFORMED)?;
            if HAS_EVERYTHING {
                self.serve_unchecked(source, op, data)?;
            } else {
                self.serve(source, op, data)?;
            }
            if acknowledge {
                self.peer(source).0.acknowledgements_owed += 1;
            }
        }
        Ok(())
    }

    /// Serves an operation that may name any address, so that a fault is blamed on its sender.
    #[inline(never)]
    fn serve_unchecked(&mut self, source: Rank, op: Op, data: &[u8]) -> Result<(), Refusal> {
        let what = match op {
            Op::Put(_) | Op::PutBlock(..) | Op::PutList(..) => "a put or a Long",
            Op::Get(..) | Op::GetBlock(..) | Op::GetList(..) => "a get",
            Op::Atomic(..) => "an atomic",
            _ => return self.serve_aside(source, op, data),
        };
        crash::on_behalf_of(source, what, || {
            // A large get is read later, perhaps by the kernel, so each of its pages is tried now.
            if let Op::Get(at, len @ 1..) = op {
                let start = readable(self.regions, at, len)?;
                let len = len as usize;
                for offset in (0..len).step_by(4096).chain([len - 1]) {
                    // SAFETY: the byte is readable, or else the fault ends the job.
                    unsafe { start.add(offset).read_volatile() };
                }
            }
            self.serve_aside(source, op, data)
        })
    }

    #[inline(never)]
    fn serve_aside(&mut self, source: Rank, op: Op, data: &[u8]) -> Result<(), Refusal> {
        self.serve(source, op, data)
    }

    /// The state for a rank that has answered, which gives this one nothing to send.
    #[inline]
    pub(super) fn answerer(&mut self, rank: Rank) -> Result<&mut Peer, Refusal> {
        self.peers[rank as usize].as_deref_mut().ok_or(MALFORMED)
    }

    /// Checks a whole record, and queues it.
    #[inline(always)]
    fn arrive(&mut self, source: Rank, class: Class, record: &[u8]) -> Result<(), Refusal> {
        let regions = self.regions;
        let in_segment = |address, len| regions.is_in_own_segment(address as usize, len as usize);
        let cost = match class {
            Class::System => {
                let envelope: [u8; 8] = *record.first_chunk().ok_or(MALFORMED)?;
                (bytemuck::cast::<_, Envelope>(envelope).source() == source).then_some(0)
            }
            _ => accept_record(record, source, in_segment)
                .then(|| cost(class, Header::of(record), record.len(), record)),
        };
        self.arrivals[class as usize].push(source, record, cost.ok_or(MALFORMED)?);
        if class == Class::Request {
            self.count_arrival(source);
        }
        Ok(())
    }

    #[inline(always)]
    fn serve(&mut self, source: Rank, op: Op, data: &[u8]) -> Result<(), Refusal> {
        match op {
            Op::Record(class) => self.arrive(source, class, data)?,
            Op::Part { queue, class, is_last } => {
                let partial = &mut self.peer(source).0.partial[queue as usize];
                if partial.len() + data.len() > MAX_RECORD {
                    return Err(MALFORMED);
                }
                // Left to double by itself, it would reach a size that `malloc` maps afresh each time.
                if partial.capacity() < partial.len() + data.len() {
                    let wanted = (2 * (partial.len() + data.len())).min(MAX_RECORD);
                    partial.reserve_exact(wanted - partial.len());
                }
                partial.extend_from_slice(data);
                if is_last {
                    let record = std::mem::take(partial);
                    self.arrive(source, class, &record)?;
                }
            }
            Op::Credit(class, flow, amount) => {
                let notices = self.credits[class as usize].receive(source, flow, amount);
                notices.into_iter().for_each(|notice| self.tell(class, notice));
            }
            Op::Acknowledge(count) => self.answerer(source)?.acknowledge(count)?,
            Op::Data => self.answerer(source)?.store(data)?,
            Op::Put(at) => {
                let to = writable(self.regions, at, data.len() as u64)?;
                // SAFETY: the range lies in a segment.
                unsafe { copy(to, data.as_ptr(), data.len()) };
            }
            Op::Get(at, len) => {
                let run = Run::contiguous(readable(self.regions, at, len)?, 0, len as usize);
                let has_room = self.pool.queued < self.limits.all_queued;
                let (peer, pool) = self.peer(source);
                // An answer that finds another waiting is part of a burst.
                let most = if peer.outbox.is_empty() { 0 } else { peer.max_shared };
                if run.len() <= most.max(MAX_PACKED).min(peer.outbox.max_data()) && has_room {
                    // SAFETY: the range lies in a region.
                    unsafe { peer.pack_run(pool, Op::Data, false, run) };
                } else {
                    let bulk = Bulk {
                        source: run.local as usize,
                        len: run.len(),
                        to: None,
                        acknowledge: false,
                        may_lend: true,
                        _local: None,
                    };
                    peer.outbox.push_bulk(pool, bulk);
                }
            }
            Op::PutBlock(at, axes) => self.serve_block(source, Direction::Put, at, axes, data)?,
            Op::GetBlock(at, axes) => self.serve_block(source, Direction::Get, at, axes, data)?,
            Op::PutList(at, list) => self.serve_list(source, Direction::Put, at, list, data)?,
            Op::GetList(at, list) => self.serve_list(source, Direction::Get, at, list, data)?,
            Op::Atomic(at, atomic, fetch) => {
                let size = atomic.ty.size();
                let word = writable(self.regions, at, size as u64)?;
                if !(word as usize).is_multiple_of(size) {
                    return Err(MALFORMED);
                }
                // SAFETY: the word is aligned and lies in a segment.
                let old = unsafe { apply_atomic(word, atomic) }.to_le_bytes();
                if fetch {
                    let (peer, pool) = self.peer(source);
                    peer.outbox.pack(pool, Queue::Transfers, Op::Data, false, &[&old[..size]]);
                }
            }
            Op::Ask(_) | Op::GiveBack(..) if !self.has_rdma => return Err(MALFORMED),
            Op::Ask(ask) => self.asking.chores.push(Chore::Ask { rank: source, ask }),
            Op::Granted(granted) => self.answer_far(source, granted, data)?,
            Op::Recall(At { region, offset }, pin, if_unused) => {
                let start = Spot { rank: source, region, offset: offset as usize };
                self.recall_lease(start, pin, if_unused);
            }
            Op::GiveBack(region, pin) => {
                self.asking.chores.push(Chore::GiveBack { rank: source, region, pin });
            }
            Op::Nothing => {}
            Op::Fence => self.serve_fence(source),
            Op::Fenced => self.receive_fenced(source)?,
            Op::Received(count) => self.receive_count(source, count)?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use gasline_conduit::{Atomic, AtomicOp, AtomicType};
    use proptest::prelude::*;

    use super::super::credit::Flow;
    use super::super::limits::Limits;
    use super::super::outbox::Item;
    use super::super::wire::{Ask, Entries, Granted};
    use super::*;
    use crate::memory::SegmentView;

    const SEGMENT: usize = 64;

    fn any_op() -> impl Strategy<Value = Op> {
        let number = || prop_oneof![0..80u64, any::<u64>(), (0..80u64).prop_map(u64::wrapping_neg)];
        let at = || (0..2u32, number()).prop_map(|(region, offset)| At { region, offset });
        let entries = || {
            let count = prop_oneof![0..4u32, any::<u32>()];
            (count, 0..10u16).prop_map(|(count, each)| Entries { count, each })
        };
        let atomic = (0..6usize, 0..11usize, any::<u64>()).prop_map(|(ty, op, operand)| Atomic {
            ty: AtomicType::ALL[ty],
            op: AtomicOp::ALL[op],
            operand,
            comparand: !operand,
        });
        prop_oneof![
            (0..3usize).prop_map(|class| Op::Record(Class::ALL[class])),
            proptest::sample::select(vec![Op::Data, Op::Nothing, Op::Fence, Op::Fenced]),
            any::<u32>().prop_map(Op::Received),
            (0..3usize, 0..3usize, any::<bool>()).prop_map(|(queue, class, is_last)| Op::Part {
                queue: Queue::ALL[queue],
                class: Class::ALL[class],
                is_last
            }),
            (0..2usize, 0..4usize, any::<u32>()).prop_map(|(class, flow, amount)| Op::Credit(
                Class::ALL[class],
                Flow::ALL[flow],
                amount
            )),
            any::<u32>().prop_map(Op::Acknowledge),
            at().prop_map(Op::Put),
            (at(), number(), any::<u32>(), any::<bool>())
                .prop_map(|(at, len, ticket, insists)| Op::Ask(Ask { at, len, ticket, insists })),
            (any::<[u64; 3]>(), any::<u32>(), any::<bool>()).prop_map(
                |([start, len, pin], ticket, is_kept)| Op::Granted(Granted {
                    start,
                    len,
                    pin,
                    ticket,
                    is_kept
                })
            ),
            (at(), number(), any::<bool>()).prop_map(|(at, pin, flag)| Op::Recall(at, pin, flag)),
            (0..2u32, number()).prop_map(|(region, pin)| Op::GiveBack(region, pin)),
            (at(), 0..3u8).prop_map(|(at, axes)| Op::PutBlock(at, axes)),
            (at(), number()).prop_map(|(at, len)| Op::Get(at, len)),
            (at(), 0..3u8).prop_map(|(at, axes)| Op::GetBlock(at, axes)),
            (at(), entries()).prop_map(|(at, entries)| Op::PutList(at, entries)),
            (at(), entries()).prop_map(|(at, entries)| Op::GetList(at, entries)),
            (at(), atomic, any::<bool>())
                .prop_map(|(at, atomic, fetch)| Op::Atomic(at, atomic, fetch)),
        ]
    }

    /// Serves `message` on a segment that lies between two guards, and checks them. Returns whether it
    /// was accepted.
    fn serve_between_guards(message: &[u8]) -> bool {
        let mut memory = [[0xA5u64; SEGMENT / 8]; 3];
        let regions = crate::sync::leak(Regions::new(0));
        let base = memory.as_mut_ptr() as usize + SEGMENT;
        regions.attach([SegmentView { base, len: SEGMENT, local: base }].into());
        let mut streams = Streams::new(regions, Box::new([1024]), Limits::new(1, 1));
        let outcome = streams.receive(0, message);
        assert_eq!([memory[0], memory[2]], [[0xA5; SEGMENT / 8]; 2]);
        assert!(streams.pool.queued <= 16 * message.len() + 1024);
        outcome.is_ok()
    }

    /// The same for an operation with a description, and then `len` bytes of data.
    fn serve_described(op: Op, description: &[u8], len: usize) -> bool {
        let head = op.head(false, description.len() + len);
        serve_between_guards(&[&head[..], description, &vec![0; len]].concat())
    }

    #[test]
    fn scattered_gets_queue_no_more_than_their_sender_could_await() {
        let mut memory = [0u8; SEGMENT];
        let regions = crate::sync::leak(Regions::new(0));
        let base = memory.as_mut_ptr() as usize;
        regions.attach([SegmentView { base, len: SEGMENT, local: base }].into());
        let mut streams = Streams::new(regions, Box::new([1024]), Limits::new(1, 1));
        // A stride of 0 reads one byte many times.
        let get = |count: u32| {
            let head = Op::GetBlock(At { region: 0, offset: 0 }, 1).head(false, 12);
            [&head[..], &count.to_le_bytes(), &0i64.to_le_bytes()].concat()
        };
        assert_eq!(streams.receive(0, &get(1 << 20)), Err(MALFORMED));
        assert_eq!(streams.pool.queued, 0);

        // A sender that keeps a mebibyte outstanding is served for ever.
        for _ in 0..100 {
            assert_eq!(streams.receive(0, &get(60_000)), Ok(()));
            let (peer, pool) = streams.peer(0);
            while pool.queued > 1 << 20 {
                let Item::Frame(frame) = peer.outbox.front(Queue::Transfers) else { panic!() };
                let len = frame.len();
                peer.outbox.sent(pool, Queue::Transfers, len);
            }
        }
        assert_eq!(streams.receive(0, &get(60_000).repeat(100)), Err(MALFORMED));
        assert!(streams.pool.queued < 4 << 20);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn operations_decode_as_encoded_and_stay_in_the_segment(
            op in any_op(),
            flag in any::<bool>(),
            data in proptest::collection::vec(any::<u8>(), 0..24),
        ) {
            let message = [&op.head(flag, data.len())[..], &data].concat();
            prop_assert_eq!(Op::take(&mut &message[..]), Some((op, flag, &data[..])));
            serve_between_guards(&message);
            prop_assert_eq!(Op::take(&mut &message[..message.len() - 1]), None);
        }

        #[test]
        fn a_list_is_served_only_from_the_segment(
            base in 0..80u64,
            each in 0..10u16,
            pieces in proptest::collection::vec(
                (prop_oneof![9 => 0..40u32, 1 => any::<u32>()], 0..10u16),
                1..4,
            ),
        ) {
            let mut list = Vec::new();
            let mut total = 0;
            let mut is_within = true;
            for &(offset, len) in &pieces {
                let len = if each == 0 { len } else { each };
                match each {
                    0 => list.extend((u64::from(offset) << 16 | u64::from(len)).to_le_bytes()),
                    _ => list.extend(offset.to_le_bytes()),
                }
                total += usize::from(len);
                is_within &= base + u64::from(offset) + u64::from(len) <= SEGMENT as u64;
            }
            let at = At { region: 0, offset: base };
            let entries = Entries { count: pieces.len() as u32, each };
            let serve = |op, len| serve_described(op, &list, len);
            prop_assert_eq!(serve(Op::GetList(at, entries), 0), is_within);
            prop_assert_eq!(serve(Op::PutList(at, entries), total), is_within);
            prop_assert!(!serve(Op::PutList(at, entries), total + 1));
            prop_assert!(total == 0 || !serve(Op::PutList(at, entries), total - 1));
        }

        #[test]
        fn a_block_is_served_only_from_the_segment(
            base in 0..80i64,
            axes in proptest::collection::vec(
                (1..5u32, prop_oneof![9 => -20..20i64, 1 => any::<i64>()]),
                0..4,
            ),
        ) {
            let mut description = Vec::new();
            let mut total = 1;
            let mut first = i128::from(base);
            let mut last = first;
            for &(count, stride) in &axes {
                description.extend(count.to_le_bytes().into_iter().chain(stride.to_le_bytes()));
                total *= count as usize;
                let reach = i128::from(stride) * i128::from(count - 1);
                first += reach.min(0);
                last += reach.max(0);
            }
            let is_within = first >= 0 && last < SEGMENT as i128;
            let at = At { region: 0, offset: base as u64 };
            let axes = axes.len() as u8;
            prop_assert_eq!(serve_described(Op::GetBlock(at, axes), &description, 0), is_within);
            prop_assert_eq!(serve_described(Op::PutBlock(at, axes), &description, total), is_within);
            prop_assert!(!serve_described(Op::PutBlock(at, axes), &description, total - 1));
        }

        #[test]
        fn noise_stays_in_the_segment(code in 0..24u8, body in proptest::collection::vec(any::<u8>(), 0..48)) {
            serve_between_guards(&[&[code, body.len() as u8, 0, 0], &body[..]].concat());
        }
    }
}
