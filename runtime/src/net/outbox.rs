//! What waits to go to one peer, in order.

use std::collections::VecDeque;

use gasline_conduit::Ticket;
use gasline_pshm::Class;

use super::wire::{At, MAX_HEAD, Op};
use crate::event::Pending;

/// What an item that holds no bytes of its own counts against the limits.
const ITEM_COST: usize = 1024;

const MAX_SPARE_FRAMES: usize = 16;

/// A large put or the answer to a large get, read from its source only as the conduit takes it.
pub struct Bulk {
    pub source: usize,
    pub len: usize,
    /// Where a put goes. None for an answer.
    pub to: Option<At>,
    pub acknowledge: bool,
    /// Dropped with the item, when the source has been read.
    pub local: Option<Pending>,
}

pub enum Item {
    /// Operations packed into one message.
    Frame(Vec<u8>),
    Bulk(Bulk),
    Rdma(Ticket),
}

/// The buffers and the byte count that all outboxes share.
#[derive(Default)]
pub struct Pool {
    spare: Vec<Vec<u8>>,
    pub queued: usize,
}

pub struct Outbox {
    pub items: VecDeque<Item>,
    pub queued: usize,
    pub max_message: usize,
}

impl Outbox {
    pub fn new(max_message: usize) -> Self {
        Self { items: VecDeque::new(), queued: 0, max_message }
    }

    /// The most data that one operation can carry.
    pub fn max_data(&self) -> usize {
        self.max_message - MAX_HEAD
    }

    /// The last frame if it has room for `len` more bytes, or else a new one.
    #[inline(always)]
    pub fn frame(&mut self, pool: &mut Pool, len: usize) -> &mut Vec<u8> {
        let fits = |frame: &Vec<u8>| frame.len() + len <= self.max_message;
        if !matches!(self.items.back(), Some(Item::Frame(frame)) if fits(frame)) {
            self.items.push_back(Item::Frame(pool.spare.pop().unwrap_or_default()));
        }
        self.queued += len;
        pool.queued += len;
        match self.items.back_mut() {
            Some(Item::Frame(frame)) => frame,
            _ => unreachable!("the last item is a frame"),
        }
    }

    /// Packs an operation whose data is at most [`max_data`](Self::max_data).
    #[inline(always)]
    pub fn pack(&mut self, pool: &mut Pool, op: Op, acknowledge: bool, data: [&[u8]; 2]) {
        let len = data[0].len() + data[1].len();
        let head = op.head(acknowledge, len);
        let frame = self.frame(pool, head.len() + len);
        frame.extend_from_slice(&head);
        data.iter().filter(|part| !part.is_empty()).for_each(|part| frame.extend_from_slice(part));
    }

    /// Packs a record of any length, whose `head` is short.
    #[inline]
    pub fn pack_record(&mut self, pool: &mut Pool, class: Class, [mut head, mut body]: [&[u8]; 2]) {
        while head.len() + body.len() > self.max_data() {
            let (part, rest) = body.split_at(self.max_data() - head.len());
            self.pack(pool, Op::Part, false, [head, part]);
            (head, body) = (&[], rest);
        }
        self.pack(pool, Op::Record(class), false, [head, body]);
    }

    pub fn push(&mut self, pool: &mut Pool, item: Item) {
        self.items.push_back(item);
        self.queued += ITEM_COST;
        pool.queued += ITEM_COST;
    }

    /// Forgets the first item, which has gone.
    pub fn pop(&mut self, pool: &mut Pool) {
        let cost = match self.items.pop_front() {
            Some(Item::Frame(mut frame)) => {
                let len = frame.len();
                if pool.spare.len() < MAX_SPARE_FRAMES {
                    frame.clear();
                    pool.spare.push(frame);
                }
                len
            }
            Some(_) => ITEM_COST,
            None => 0,
        };
        self.queued -= cost;
        pool.queued -= cost;
    }
}
