//! Makes sure that an op is complete only once a processor of its target can see the data.
//!
//! Some adapters answer while the data is still crossing the target's bus. A read of the last byte
//! cannot pass it there. That costs no second round trip if the provider keeps the two in order, or
//! does the read itself, as it may for an atomic.

use gasline_conduit::{Atomic, AtomicOp};
use gasline_libfabric_sys::{FI_DELIVERY_COMPLETE, fi_rma_iov};

use super::{Data, Local, STAGE, Work};
use crate::atomic::{self, Request};
use crate::rules::Early;

/// What an op that has been posted has still to do about that.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ReadBack {
    #[default]
    Needless,
    /// The read has been posted too, and neither has completed.
    Posted,
    /// The read is to follow the op's completion.
    Due,
}

impl Data {
    /// The last byte that an op changes.
    fn last_byte(&self, index: u32) -> fi_rma_iov {
        let last = *self.ops[index as usize].targets.last().expect("an op has a target");
        fi_rma_iov { addr: last.addr + last.len as u64 - 1, len: 1, ..last }
    }

    /// Where that byte lands. The stage itself may hold the write's source.
    fn discard(&self, index: u32) -> Local {
        let (stage, descriptor) = self.stage(index);
        (stage.wrapping_add(STAGE), descriptor)
    }

    /// Reads back a write that has just been posted, at once if that can be done.
    pub(super) fn follow_with_read(&mut self, index: u32) {
        let len: usize = self.ops[index as usize].targets.iter().map(|target| target.len).sum();
        let to = (self.discard(index), 1);
        // Whatever refuses the read now is dealt with when it is tried again.
        let is_posted = len <= self.endpoint.info.max_ordered_write()
            && self.rma(2 * index + 1, false, to, &[], &[self.last_byte(index)]) == 0;
        self.counts.read_backs += u64::from(is_posted);
        self.ops[index as usize].read_back =
            if is_posted { ReadBack::Posted } else { ReadBack::Due };
    }

    /// Turns an op that has completed into its read-back.
    pub(super) fn read_back_late(&mut self, index: u32) -> gasline_conduit::Result<()> {
        let last_byte = self.last_byte(index);
        let to = self.discard(index);
        let op = &mut self.ops[index as usize];
        op.sources.clear();
        op.targets.clear();
        op.targets.push(last_byte);
        op.work = Some(Work::Read { to, len: 1 });
        op.read_back = ReadBack::Needless;
        self.counts.read_backs += 1;
        self.counts.late_read_backs += 1;
        self.start(index)
    }

    /// Posts an op's atomic, and returns the provider's status.
    pub(super) fn post_atomic(&mut self, index: u32, atomic: Atomic) -> isize {
        let buffer = self.stages.get(index);
        let request = Request {
            peer: buffer.peer,
            at: self.ops[index as usize].targets[0],
            atomic,
            stage: buffer.start,
            descriptor: buffer.handle,
            context: self.contexts.get(2 * index),
        };
        // SAFETY: the stage and the context are the op's own.
        let post = |flags| unsafe { atomic::post(&self.endpoint, request, flags) };
        if self.early != Early::Atomics || atomic.op == AtomicOp::Get {
            return post(0);
        }
        if !self.refuses_flushes {
            let status = post(FI_DELIVERY_COMPLETE);
            // cxi refuses where the target counts accesses, as with FI_CXI_MR_MATCH_EVENTS.
            if status != -libc::EINVAL as isize {
                return status;
            }
            self.refuses_flushes = true;
        }
        self.ops[index as usize].read_back = ReadBack::Due;
        post(0)
    }
}
