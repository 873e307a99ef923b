//! What waits to go to one peer.
//!
//! Each [`Queue`] keeps its own order, and none waits for another to empty.

use std::collections::VecDeque;

use gasline_conduit::Ticket;
use gasline_pshm::{Class, copy};

use super::wire::{At, MAX_HEAD, Op, Queue};
use crate::event::Pending;

/// What an item that holds no bytes of its own counts against the limits.
const ITEM_COST: usize = 1024;

/// A put is not cut for less room than this, so a small one always lands at once.
const LEAST_PIECE: usize = 4 << 10;

/// The ends of large puts that share a frame. None of those puts is complete before the last.
const MAX_ENDS: usize = 16;

const MAX_SPARE_FRAMES: usize = 16;

/// A large put, or the data of a large get, read from its source only as the conduit takes it.
pub struct Bulk {
    pub source: usize,
    pub len: usize,
    /// Where a put goes. None for a get.
    pub to: Option<At>,
    pub acknowledge: bool,
    /// Whether the source lasts until the peer says that it has the data.
    pub may_lend: bool,
    /// Dropped with the item, when the source has been read.
    pub _local: Option<Pending>,
}

pub enum Item {
    /// Operations packed into one message.
    Frame(Vec<u8>),
    Bulk(Bulk),
}

/// The buffers and the byte count that all the outboxes of a channel share.
#[derive(Default)]
pub struct Pool {
    spare: Vec<Vec<u8>>,
    pub queued: usize,
}

/// The latest answers to scattered gets, none of which has left.
#[derive(Default)]
struct Answers {
    bytes: usize,
    /// The first of them may have left once this many more items of its queue have.
    items_ahead: usize,
}

pub struct Outbox {
    queues: [VecDeque<Item>; 3],
    /// The bytes in each queue. RDMA counts with the transfers.
    pub queued: [usize; 3],
    /// Operations that the conduit is to perform itself.
    rdma: VecDeque<Ticket>,
    /// The queue that sent last.
    last: Queue,
    /// How many ends of large puts were last packed together, and their frame's length then.
    ends: (usize, usize),
    answers: Answers,
    pub max_message: usize,
    /// Set when something is queued that cannot gain by waiting to be packed.
    pub is_due: bool,
}

impl Outbox {
    pub fn new(max_message: usize) -> Self {
        Self {
            queues: Default::default(),
            queued: Default::default(),
            rdma: Default::default(),
            last: Queue::Control,
            ends: Default::default(),
            answers: Answers::default(),
            max_message,
            is_due: false,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queued == [0; 3]
    }

    /// The most data that one operation can carry.
    pub fn max_data(&self) -> usize {
        self.max_message - MAX_HEAD
    }

    /// How much of `left` bytes to pack next. If they are many, they first fill the last frame.
    #[inline]
    pub fn next_piece(&self, queue: Queue, left: usize) -> usize {
        let filled = match self.queues[queue as usize].back() {
            Some(Item::Frame(frame)) if left > LEAST_PIECE => frame.len(),
            _ => 0,
        };
        let room = self.max_data().checked_sub(filled).filter(|room| *room >= LEAST_PIECE);
        left.min(room.unwrap_or(self.max_data()))
    }

    /// Packs an operation whose `len` bytes of data, at most [`max_data`](Self::max_data), `fill` writes.
    ///
    /// # Safety
    /// It writes them all.
    #[inline(always)]
    pub unsafe fn pack_with(
        &mut self,
        pool: &mut Pool,
        queue: Queue,
        op: Op,
        acknowledge: bool,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) {
        let head = op.head(acknowledge, len);
        let items = &mut self.queues[queue as usize];
        let total = head.len() + len;
        let frame = match items.back_mut() {
            Some(Item::Frame(frame)) if frame.len() + total <= self.max_message => frame,
            _ => {
                self.is_due |= !items.is_empty() || queue == Queue::Control;
                let Item::Frame(frame) =
                    items.push_back_mut(Item::Frame(pool.spare.pop().unwrap_or_default()))
                else {
                    unreachable!("it is a frame")
                };
                frame
            }
        };
        frame.reserve(total);
        // SAFETY: there is room for both parts, and the caller vouches for the second.
        unsafe {
            let to = frame.as_mut_ptr().add(frame.len());
            to.copy_from_nonoverlapping(head.as_ptr(), head.len());
            fill(to.add(head.len()));
            frame.set_len(frame.len() + total);
        }
        self.count(pool, queue, total as isize);
    }

    /// The same for data in parts.
    #[inline(always)]
    pub fn pack(
        &mut self,
        pool: &mut Pool,
        queue: Queue,
        op: Op,
        acknowledge: bool,
        data: &[&[u8]],
    ) {
        let len = data.iter().map(|part| part.len()).sum();
        // SAFETY: the parts fill the length exactly.
        unsafe {
            self.pack_with(pool, queue, op, acknowledge, len, |mut to| {
                for part in data {
                    copy(to, part.as_ptr(), part.len());
                    to = to.add(part.len());
                }
            });
        }
    }

    /// Packs a record of any length.
    pub fn pack_record(&mut self, pool: &mut Pool, queue: Queue, class: Class, parts: &[&[u8]]) {
        let mut left: usize = parts.iter().map(|part| part.len()).sum();
        if left <= self.max_data() {
            return self.pack(pool, queue, Op::Record(class), false, parts);
        }
        // Each part goes on where the last ended, so that the record takes the fewest messages.
        for mut part in parts.iter().copied() {
            while !part.is_empty() {
                let piece;
                (piece, part) = part.split_at(self.next_piece(queue, part.len()));
                left -= piece.len();
                let op = Op::Part { queue, class, is_last: left == 0 };
                self.pack(pool, queue, op, false, &[piece]);
            }
        }
    }

    /// Notes an answer that is about to be packed. Returns how many bytes of answers are then surely
    /// unsent, which is at least about half of those that are.
    pub fn count_answer(&mut self, len: usize) -> usize {
        if self.answers.items_ahead == 0 {
            let items_ahead = self.queues[Queue::Transfers as usize].len().max(1);
            self.answers = Answers { bytes: 0, items_ahead };
        }
        self.answers.bytes += len;
        self.answers.bytes
    }

    pub fn push_bulk(&mut self, pool: &mut Pool, bulk: Bulk) {
        self.queues[Queue::Transfers as usize].push_back(Item::Bulk(bulk));
        self.is_due = true;
        self.count(pool, Queue::Transfers, ITEM_COST as isize);
    }

    /// For a put whose short end is packed next. It passes a last frame that holds only a few such ends.
    pub fn push_bulk_ahead(&mut self, pool: &mut Pool, bulk: Bulk) {
        let (count, len) = self.ends;
        let has_only_ends = |item: &mut Item| matches!(item, Item::Frame(it) if it.len() == len);
        let items = &mut self.queues[Queue::Transfers as usize];
        let frame = items.pop_back_if(|item| count < MAX_ENDS && has_only_ends(item));
        self.ends.0 = if frame.is_some() { count + 1 } else { 1 };
        self.push_bulk(pool, bulk);
        self.queues[Queue::Transfers as usize].extend(frame);
    }

    /// Notes that such an end has been packed.
    pub fn note_end(&mut self) {
        if let Some(Item::Frame(frame)) = self.queues[Queue::Transfers as usize].back() {
            self.ends.1 = frame.len();
        }
    }

    pub fn push_rdma(&mut self, pool: &mut Pool, ticket: Ticket) {
        self.rdma.push_back(ticket);
        self.is_due = true;
        self.count(pool, Queue::Transfers, ITEM_COST as isize);
    }

    pub fn push_rdma_first(&mut self, pool: &mut Pool, ticket: Ticket) {
        self.rdma.push_front(ticket);
        self.count(pool, Queue::Transfers, ITEM_COST as isize);
    }

    #[inline(always)]
    fn count(&mut self, pool: &mut Pool, queue: Queue, bytes: isize) {
        for total in [&mut self.queued[queue as usize], &mut pool.queued] {
            *total = total.wrapping_add_signed(bytes);
        }
    }

    #[inline]
    pub fn next_rdma(&self) -> Option<Ticket> {
        self.rdma.front().copied()
    }

    pub fn pop_rdma(&mut self, pool: &mut Pool) {
        self.rdma.pop_front();
        self.count(pool, Queue::Transfers, -(ITEM_COST as isize));
    }

    /// Whether a queue has something to send, other than a last frame that is to `keep_filling`.
    #[inline]
    fn is_ready(&self, queue: Queue, keep_filling: bool) -> bool {
        let items = &self.queues[queue as usize];
        match items.len() {
            1 if keep_filling => matches!(items[0], Item::Bulk(_)),
            len => len > 0,
        }
    }

    /// The queue that is to send a message next: control first, and the others in turn.
    #[inline]
    pub fn next_queue(&self, keep_filling: bool) -> Option<Queue> {
        use Queue::{Control, Messages, Transfers};
        let order =
            if self.last == Transfers { [Messages, Transfers] } else { [Transfers, Messages] };
        let control = Some(Control).filter(|_| self.is_ready(Control, false));
        control.or_else(|| order.into_iter().find(|queue| self.is_ready(*queue, keep_filling)))
    }

    #[inline]
    pub fn front(&mut self, queue: Queue) -> &mut Item {
        &mut self.queues[queue as usize][0]
    }

    /// Notes that a queue has sent `len` bytes, and forgets its first item if that was the end of it.
    #[inline]
    pub fn sent(&mut self, pool: &mut Pool, queue: Queue, len: usize) {
        if queue != Queue::Control {
            self.last = queue;
        }
        let has_gone = |item: &mut Item| !matches!(item, Item::Bulk(Bulk { len: 1.., .. }));
        let gone = self.queues[queue as usize].pop_front_if(has_gone);
        if queue == Queue::Transfers && gone.is_some() {
            self.answers.items_ahead = self.answers.items_ahead.saturating_sub(1);
        }
        let bytes = match gone {
            Some(Item::Frame(mut frame)) => {
                if pool.spare.len() < MAX_SPARE_FRAMES {
                    frame.clear();
                    pool.spare.push(frame);
                }
                len
            }
            Some(Item::Bulk(_)) => ITEM_COST,
            None => 0,
        };
        self.count(pool, queue, -(bytes as isize));
    }

    /// For an empty outbox: gives back what a burst has left in it, so that an idle peer stays small.
    pub fn reset(&mut self) {
        self.queues.iter_mut().for_each(|items| items.shrink_to(4));
        self.rdma.shrink_to(4);
        self.last = Queue::Control;
    }
}

#[test]
fn a_large_put_passes_only_a_few_ends_and_nothing_else() {
    let mut outbox = Outbox::new(64 << 10);
    let mut pool = Pool::default();
    let mut put = |outbox: &mut Outbox, has_signal: bool| {
        let bulk =
            Bulk { source: 0, len: 1, to: None, acknowledge: false, may_lend: true, _local: None };
        outbox.push_bulk_ahead(&mut pool, bulk);
        outbox.pack(&mut pool, Queue::Transfers, Op::Data, true, &[&[0; 100]]);
        outbox.note_end();
        if has_signal {
            outbox.pack(&mut pool, Queue::Transfers, Op::Nothing, false, &[]);
        }
    };
    (0..MAX_ENDS + 4).for_each(|nth| put(&mut outbox, nth == 2));
    let items = outbox.queues[Queue::Transfers as usize].make_contiguous();
    let bulks = items.split(|item| matches!(item, Item::Frame(_))).map(<[_]>::len);
    assert_eq!(Vec::from_iter(bulks), [3, MAX_ENDS, 1, 0]);
}
