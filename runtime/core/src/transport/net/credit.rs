//! Flow control for active messages. Requests and replies have credit apart.
//!
//! A receiver gives each peer a window: the cost of the messages that the peer may have sent it and
//! that it has not handled. A sender with any credit left may send a message of any size.
//!
//! Every window starts at a base, which is small in a large job. A sender that runs out says so, and
//! is lent more from a pool. When the pool is empty, idle borrowers are asked to return what they are
//! not using; and while a sender lacks its share, those with more than theirs are repaid less.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use bytemuck::Zeroable;
use gasline_pshm::Class;

use crate::Rank;
use crate::transport::record::{Header, Kind};

/// A Long reply up to this size may be copied, so that its handler need not wait for the peer.
pub(crate) const MAX_COPIED_REPLY: usize = 128 << 10;

/// The least loan, which is room for two of the largest Mediums.
const LEAST_LOAN: usize = 136 << 10;

/// What a record costs. `payload` is the end of it, `len` bytes in all.
#[inline]
pub fn cost(class: Class, header: Header, len: usize, payload: &[u8]) -> usize {
    match payload.last_chunk() {
        // The fixed part bounds the work that small requests can queue.
        _ if class == Class::Request => len + 120,
        // A Long reply pays for the copy that its sender may be holding.
        Some(size) if header.kind() == Kind::Long as u8 => {
            len + (u64::from_ne_bytes(*size) as usize).min(MAX_COPIED_REPLY)
        }
        _ => len + 8,
    }
}

/// In units of cost.
#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    /// The window that every peer has.
    pub base: usize,
    /// The largest window.
    pub most: usize,
    /// The most that is lent to all peers together.
    pub pool: usize,
}

impl Bounds {
    /// The least that works, so that tests reach every limit.
    pub const SMALL: Self = Self { base: 256, most: 1024, pool: 1024 };

    /// Half of `total` is shared out among `peers`, and half is the pool.
    pub fn new(total: usize, most: usize, peers: usize) -> Self {
        Self { base: (total / 2 / peers).clamp(4 << 10, most), most, pool: total / 2 }
    }
}

/// What two ranks tell each other about credit, each with an amount.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    /// To a sender: it may send this much more.
    Grant,
    /// To a receiver: the sender has run out.
    Starved,
    /// To a sender: return up to this much, if it is unused.
    Recall,
    Return,
}

impl Flow {
    pub const ALL: [Self; 4] = [Self::Grant, Self::Starved, Self::Recall, Self::Return];
}

/// Something to tell a rank.
#[derive(Clone, Copy)]
pub struct Notice {
    pub rank: Rank,
    pub flow: Flow,
    pub amount: u32,
}

#[derive(Clone, Copy, Zeroable)]
struct Account {
    /// As a sender: what has been spent, less what has been granted. A loan can make it negative.
    spent: i64,
    /// As a receiver: the cost of what has been handled and not yet granted again.
    owed: i64,
    /// As a receiver: the part of the peer's window that is above the base.
    loan: u32,
    is_borrower: bool,
    /// Whether it has run out since [`Credits::recall`] last looked at it.
    is_busy: bool,
}

/// By rank. Unused ones at each end keep those of two channels off one pair of cache lines.
struct Accounts(Box<[Account]>);

impl Accounts {
    const MARGIN: usize = 128usize.div_ceil(size_of::<Account>());
}

impl Index<Rank> for Accounts {
    type Output = Account;

    #[inline]
    fn index(&self, rank: Rank) -> &Account {
        &self.0[Self::MARGIN + rank as usize]
    }
}

impl IndexMut<Rank> for Accounts {
    #[inline]
    fn index_mut(&mut self, rank: Rank) -> &mut Account {
        &mut self.0[Self::MARGIN + rank as usize]
    }
}

pub struct Credits {
    bounds: Bounds,
    accounts: Accounts,
    /// What is left of the pool.
    spare: usize,
    /// What senders that ran out have lacked of their shares.
    shortfall: usize,
    /// Those that have had a loan, in the order in which they are asked to return it.
    borrowers: VecDeque<Rank>,
}

impl Credits {
    pub fn new(bounds: Bounds, ranks: usize) -> Self {
        let accounts = Accounts(bytemuck::zeroed_slice_box(ranks + 2 * Accounts::MARGIN));
        Self { bounds, accounts, spare: bounds.pool, shortfall: 0, borrowers: VecDeque::new() }
    }

    #[inline]
    fn available(&self, rank: Rank) -> i64 {
        self.bounds.base as i64 - self.accounts[rank].spent
    }

    #[inline]
    pub fn may_send(&self, rank: Rank) -> bool {
        self.available(rank) > 0
    }

    #[inline]
    pub fn spend(&mut self, rank: Rank, cost: usize) -> Option<Notice> {
        let is_last = (1..=cost as i64).contains(&self.available(rank));
        self.accounts[rank].spent += cost as i64;
        (is_last && self.bounds.base < self.bounds.most).then_some(Notice {
            rank,
            flow: Flow::Starved,
            amount: 0,
        })
    }

    /// Notes that messages of `rank` have been handled. Credit goes back a quarter window at a time.
    #[inline]
    pub fn repay(&mut self, rank: Rank, cost: i64) -> Option<Notice> {
        let account = &mut self.accounts[rank];
        account.owed += cost;
        let window = self.bounds.base + account.loan as usize;
        (account.owed >= window as i64 / 4).then(|| self.grant_owed(rank))?
    }

    fn grant_owed(&mut self, rank: Rank) -> Option<Notice> {
        let share = self.share();
        let account = &mut self.accounts[rank];
        let owed = std::mem::take(&mut account.owed) as u32;
        let kept = account.loan.saturating_sub(share as u32).min(owed).min(self.shortfall as u32);
        account.loan -= kept;
        self.spare += kept as usize;
        self.shortfall -= kept as usize;
        (owed > kept).then_some(Notice { rank, flow: Flow::Grant, amount: owed - kept })
    }

    /// A fair loan when the pool is empty.
    fn share(&self) -> usize {
        self.bounds.pool / self.borrowers.len().max(1)
    }

    /// Takes what `rank` has said.
    pub fn receive(&mut self, rank: Rank, flow: Flow, amount: u32) -> [Option<Notice>; 2] {
        let unused = self.available(rank).clamp(0, amount.into());
        let account = &mut self.accounts[rank];
        match flow {
            Flow::Grant => account.spent -= i64::from(amount),
            Flow::Starved => return self.lend(rank),
            Flow::Recall => {
                account.spent += unused;
                return [
                    (unused > 0).then_some(Notice {
                        rank,
                        flow: Flow::Return,
                        amount: unused as u32,
                    }),
                    None,
                ];
            }
            Flow::Return => {
                // The loan may have shrunk since the recall, and the rest is then owed again.
                let returned = amount.min(account.loan);
                account.loan -= returned;
                self.spare += returned as usize;
                return [self.repay(rank, (amount - returned).into()), None];
            }
        }
        [None; 2]
    }

    /// Doubles the window of `rank` as far as the pool allows.
    fn lend(&mut self, rank: Rank) -> [Option<Notice>; 2] {
        let account = &mut self.accounts[rank];
        if !std::mem::replace(&mut account.is_borrower, true) {
            self.borrowers.push_back(rank);
        }
        account.is_busy = true;
        let window = self.bounds.base + account.loan as usize;
        let wanted = window.max(LEAST_LOAN).min(self.bounds.most - window);
        let lent = wanted.min(self.spare);
        self.spare -= lent;
        account.loan += lent as u32;
        let loan = account.loan as usize;
        let lacking = self.share().saturating_sub(loan).min(wanted - lent);
        self.shortfall =
            if lacking > 0 { self.bounds.pool.min(self.shortfall + lacking) } else { 0 };
        let recall = (lent < wanted).then(|| self.recall(rank, lacking > 0)).flatten();
        [(lent > 0).then_some(Notice { rank, flow: Flow::Grant, amount: lent as u32 }), recall]
    }

    /// Asks the next idle borrower for its loan, or any next one if `needy` lacks its share.
    fn recall(&mut self, needy: Rank, lacks_share: bool) -> Option<Notice> {
        for _ in 0..self.borrowers.len() {
            let rank = self.borrowers.pop_front()?;
            let account = &mut self.accounts[rank];
            let was_busy = std::mem::take(&mut account.is_busy);
            account.is_borrower = account.loan > 0 || was_busy;
            self.borrowers.extend(account.is_borrower.then_some(rank));
            if account.loan > 0 && rank != needy && (lacks_share || !was_busy) {
                return Some(Notice { rank, flow: Flow::Recall, amount: account.loan });
            }
        }
        None
    }
}
