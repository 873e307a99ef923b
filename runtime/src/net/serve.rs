//! Doing what arrives on a stream. No message can reach outside a region.

use gasline_pshm::{Class, MAX_RECORD, copy, copy_strided};
use rustc_hash::FxHashMap;

use super::Region;
use super::outbox::{Bulk, Item};
use super::run::{MAX_PACKED_ELEMENT, Run};
use super::streams::{MAX_PACKED, Peer, Streams};
use super::wire::{At, Op, Spacing};
use crate::Rank;
use crate::am::accept_record;
use crate::atomic::apply_atomic;
use crate::segment::Endpoint;

const FIRST_WINDOW: Region = Endpoint::MAX as Region + 1;

/// The largest answer to one strided get.
const MAX_STRIDED: usize = 4 << 20;

/// Why a message could not be served. It is worded to follow "a message from rank N".
pub type Refusal = &'static str;

const MALFORMED: Refusal = "is malformed; do all ranks run the same version of Gasline?";
const OUTSIDE: Refusal = "names memory outside this rank's segments; was one destroyed in use?";

/// The memory that peers may name: segments, and windows that are only read.
#[derive(Default)]
pub struct Regions {
    ranges: FxHashMap<Region, (usize, usize)>,
    last_window: Region,
}

impl Regions {
    pub fn open(&mut self, region: Region, base: usize, len: usize) {
        self.ranges.insert(region, (base, len));
    }

    /// A window's number is not used again for a long time, so a stale one finds nothing.
    pub fn open_window(&mut self, base: usize, len: usize) -> Region {
        loop {
            self.last_window = self.last_window.wrapping_add(1).max(FIRST_WINDOW);
            if !self.ranges.contains_key(&self.last_window) {
                self.open(self.last_window, base, len);
                return self.last_window;
            }
        }
    }

    pub fn close(&mut self, region: Region) -> Option<(usize, usize)> {
        self.ranges.remove(&region)
    }

    /// Whether a range lies in the segment of some endpoint.
    fn in_segment(&self, address: u64, len: u64) -> bool {
        let holds = |region, base: usize| {
            self.writable(At { region, offset: address.wrapping_sub(base as u64) }, len).is_ok()
        };
        self.ranges.iter().any(|(region, (base, _))| holds(*region, *base))
    }

    #[inline]
    fn readable(&self, at: At, len: u64) -> Result<*mut u8, Refusal> {
        let (base, size) = *self.ranges.get(&at.region).ok_or(OUTSIDE)?;
        at.offset.checked_add(len).filter(|end| *end <= size as u64).ok_or(OUTSIDE)?;
        Ok((base + at.offset as usize) as *mut u8)
    }

    #[inline]
    fn writable(&self, at: At, len: u64) -> Result<*mut u8, Refusal> {
        if at.region >= FIRST_WINDOW { Err(OUTSIDE) } else { self.readable(at, len) }
    }

    /// The elements as a run whose local side is in the region.
    fn elements(&self, at: At, spacing: Spacing) -> Result<Run, Refusal> {
        let (element, count) = (spacing.element as usize, spacing.count as usize);
        if !(1..=MAX_PACKED_ELEMENT).contains(&element)
            || count == 0
            || element * count > MAX_STRIDED
        {
            return Err(MALFORMED);
        }
        let reach = spacing.stride.checked_mul(count as i64 - 1).ok_or(OUTSIDE)?;
        let last = at.offset.checked_add_signed(reach).ok_or(OUTSIDE)?;
        self.writable(At { offset: last, ..at }, element as u64)?;
        let first = Run::contiguous(self.writable(at, element as u64)?, 0, element);
        Ok(Run { local_stride: spacing.stride as isize, count, ..first })
    }
}

impl Peer {
    fn acknowledge(&mut self, mut count: u32) -> Result<(), Refusal> {
        while count > 0 {
            let (_, left) = self.unacknowledged.front_mut().ok_or(MALFORMED)?;
            let taken = count.min(*left);
            (count, *left) = (count - taken, *left - taken);
            if *left == 0 {
                self.unacknowledged.pop_front();
            }
        }
        Ok(())
    }

    /// Stores the next bytes of the oldest get.
    fn answer(&mut self, data: &[u8]) -> Result<(), Refusal> {
        let awaited = self.awaited.front_mut().ok_or(MALFORMED)?;
        let run = &mut awaited.run;
        if data.len() > run.len() || (run.count > 1 && !data.len().is_multiple_of(run.element)) {
            return Err(MALFORMED);
        }
        // SAFETY: no more arrives than the get asked for, and its caller vouched for that much.
        unsafe {
            if run.count > 1 {
                let count = data.len() / run.element;
                let source = (data.as_ptr(), run.element as isize);
                copy_strided((run.local, run.local_stride), source, run.element, count);
                run.local =
                    run.local.wrapping_offset(run.local_stride.wrapping_mul(count as isize));
                run.count -= count;
            } else {
                copy(run.local, data.as_ptr(), data.len());
                run.local = run.local.add(data.len());
                run.element -= data.len();
            }
        }
        if run.len() == 0 {
            self.awaited_cost -= awaited.cost;
            self.awaited.pop_front();
        }
        Ok(())
    }
}

impl Streams {
    /// Serves one message. Whatever it calls for is left in the outbox of `source`.
    pub fn receive(&mut self, source: Rank, mut message: &[u8]) -> Result<(), Refusal> {
        while !message.is_empty() {
            let (op, acknowledge, data) = Op::take(&mut message).ok_or(MALFORMED)?;
            self.serve(source, op, data)?;
            if acknowledge {
                self.peer(source).0.acknowledgements_owed += 1;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn serve(&mut self, source: Rank, op: Op, data: &[u8]) -> Result<(), Refusal> {
        match op {
            Op::Record(class) => {
                let mut partial = std::mem::take(&mut self.peer(source).0.partial);
                let record = if partial.is_empty() {
                    data
                } else {
                    partial.extend_from_slice(data);
                    &partial
                };
                let in_segment = |address, len| self.regions.in_segment(address, len);
                if class != Class::System && !accept_record(record, source, in_segment) {
                    return Err(MALFORMED);
                }
                self.arrivals[class as usize].push(record);
            }
            Op::Part => {
                let partial = &mut self.peer(source).0.partial;
                if partial.len() + data.len() > MAX_RECORD {
                    return Err(MALFORMED);
                }
                partial.extend_from_slice(data);
            }
            Op::Credit(cost) => {
                let used = &mut self.peer(source).0.credit_used;
                *used = used.checked_sub(cost as usize).ok_or(MALFORMED)?;
            }
            Op::Acknowledge(count) => self.peer(source).0.acknowledge(count)?,
            Op::Data => self.peer(source).0.answer(data)?,
            Op::Put(at) => {
                let to = self.regions.writable(at, data.len() as u64)?;
                // SAFETY: the range lies in a segment.
                unsafe { copy(to, data.as_ptr(), data.len()) };
            }
            Op::PutStrided(at, spacing) => {
                let run = self.regions.elements(at, spacing)?;
                if data.len() != run.len() {
                    return Err(MALFORMED);
                }
                let source = (data.as_ptr(), run.element as isize);
                // SAFETY: the first and last elements lie in a segment, and so do those between.
                unsafe {
                    copy_strided((run.local, run.local_stride), source, run.element, run.count)
                };
            }
            Op::Get(at, len) => {
                let (from, len) = (self.regions.readable(at, len)?, len as usize);
                let (peer, pool) = self.peer(source);
                if len <= MAX_PACKED.min(peer.outbox.max_data()) {
                    // SAFETY: the range lies in a region.
                    unsafe { peer.pack_elements(pool, (Op::Data, false), (from, 0), (len, 1)) };
                } else {
                    let source = from as usize;
                    let bulk = Bulk { source, len, to: None, acknowledge: false, local: None };
                    peer.outbox.push(pool, Item::Bulk(bulk));
                }
            }
            Op::GetStrided(at, spacing) => {
                let run = self.regions.elements(at, spacing)?;
                let (peer, pool) = self.peer(source);
                for run in run.chunks(peer.outbox.max_data() / run.element) {
                    let (from, shape) =
                        ((run.local.cast_const(), run.local_stride), (run.element, run.count));
                    // SAFETY: as for a strided put.
                    unsafe { peer.pack_elements(pool, (Op::Data, false), from, shape) };
                }
            }
            Op::Atomic(at, atomic, fetch) => {
                let size = atomic.ty.size();
                let word = self.regions.writable(at, size as u64)?;
                if !(word as usize).is_multiple_of(size) {
                    return Err(MALFORMED);
                }
                // SAFETY: the word is aligned and lies in a segment.
                let old = unsafe { apply_atomic(word, atomic) }.to_le_bytes();
                if fetch {
                    let (peer, pool) = self.peer(source);
                    peer.outbox.pack(pool, Op::Data, false, [&old[..size], &[]]);
                }
            }
            Op::Nothing => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use gasline_conduit::{Atomic, AtomicOp, AtomicType};
    use proptest::prelude::*;

    use super::super::streams::Limits;
    use super::*;

    const SEGMENT: usize = 64;

    fn any_op() -> impl Strategy<Value = Op> {
        let number = || prop_oneof![0..80u64, any::<u64>(), (0..80u64).prop_map(u64::wrapping_neg)];
        let at = || (0..2u32, number()).prop_map(|(region, offset)| At { region, offset });
        let spacing = || {
            let spacing =
                |(stride, element, count)| Spacing { stride: stride as i64, element, count };
            (number(), 0..10u32, 0..6u32).prop_map(spacing)
        };
        let atomic = (0..6usize, 0..11usize, any::<u64>()).prop_map(|(ty, op, operand)| Atomic {
            ty: AtomicType::ALL[ty],
            op: AtomicOp::ALL[op],
            operand,
            comparand: !operand,
        });
        prop_oneof![
            (0..3usize).prop_map(|class| Op::Record(Class::ALL[class])),
            proptest::sample::select(vec![Op::Part, Op::Data, Op::Nothing]),
            any::<u32>().prop_map(Op::Credit),
            any::<u32>().prop_map(Op::Acknowledge),
            at().prop_map(Op::Put),
            (at(), spacing()).prop_map(|(at, spacing)| Op::PutStrided(at, spacing)),
            (at(), number()).prop_map(|(at, len)| Op::Get(at, len)),
            (at(), spacing()).prop_map(|(at, spacing)| Op::GetStrided(at, spacing)),
            (at(), atomic, any::<bool>())
                .prop_map(|(at, atomic, fetch)| Op::Atomic(at, atomic, fetch)),
        ]
    }

    /// Serves `message` on a segment that lies between two guards, and checks them.
    fn serve_between_guards(message: &[u8]) {
        let mut memory = [[0xA5u64; SEGMENT / 8]; 3];
        let limits = Limits { credit: 4096, queued: 4096, all_queued: 4096 };
        let mut streams = Streams::new(Box::new([1024]), limits);
        streams.regions.open(0, memory.as_mut_ptr() as usize + SEGMENT, SEGMENT);
        let _ = streams.receive(0, message);
        assert_eq!([memory[0], memory[2]], [[0xA5; SEGMENT / 8]; 2]);
        assert!(streams.pool.queued <= 16 * message.len() + 1024);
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
        fn noise_stays_in_the_segment(code in 0..14u8, body in proptest::collection::vec(any::<u8>(), 0..48)) {
            serve_between_guards(&[&[code, body.len() as u8, 0, 0], &body[..]].concat());
        }
    }
}
