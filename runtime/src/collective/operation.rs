//! One collective on one rank, and the messages that advance it.
//!
//! A small buffer travels in its message. A large one is offered: the receiver reads it straight
//! from the sender's segment if it can, gets it otherwise, and says when it is done.

use bytemuck::{Pod, Zeroable};
use gasline_pshm::{Class, copy};

use super::call::Call;
use super::plan::{Step, With};
use super::reduction::Reduction;
use super::wording;
use crate::Rank;
use crate::event::{Event, Pending};
use crate::net::{Region, Run, Target};
use crate::runtime::Runtime;
use crate::segment::Place;
use crate::thread::Thread;

/// The most that travels in a message to a neighbour, and to any other rank.
const NEAR_EAGER: usize = 8 << 10;
const FAR_EAGER: usize = 60 << 10;

/// A buffer that a large collective has grown past this is given back.
const KEPT_BYTES: usize = 2 << 20;

// Kinds of message. They differ from `net::FRAME`, with which they share a ring.
const DATA: u32 = 1;
const OFFER: u32 = 2;
const DONE: u32 = 3;

/// Names a collective: its team, and its number there.
pub type Key = (u64, u32);

/// With the ring's own 8 bytes this leaves the payload aligned, and 16 bytes in the first line.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy, Pod, Zeroable)]
pub struct Header {
    kind: u32,
    source: Rank,
    team: u64,
    sequence: u32,
    tag: u32,
    call: Call,
}

impl Header {
    #[inline]
    pub fn key(&self) -> Key {
        (self.team, self.sequence)
    }

    pub fn caller(&self) -> (Rank, Call) {
        (self.source, self.call)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Offer {
    /// 0 for the attached segment, or else a window.
    region: u64,
    address: u64,
    len: u64,
}

/// How far the current step, a receive of an offer, has come.
#[derive(Default)]
enum Receipt {
    #[default]
    Waiting,
    Fetching(Event),
    Answering,
}

/// Why the job must end.
pub type Mismatch = String;

#[derive(Default)]
pub struct Operation {
    /// What this rank's messages carry. It is set when this rank starts the collective.
    header: Header,
    is_started: bool,
    /// Here their peers are ranks in the job.
    pub steps: Vec<Step>,
    next: usize,
    receipt: Receipt,
    reduction: Option<Reduction>,
    /// Messages that came before their step, each with the start and length of its payload.
    early: Vec<(Header, usize, usize)>,
    early_payloads: Vec<u128>,
    pub scratch: Vec<u128>,
    /// Where an offer is fetched to before it is combined.
    landing: Vec<u128>,
    /// The receivers that have yet to answer offers.
    readers: Vec<Rank>,
    windows: Vec<Region>,
    pub done: Option<Pending>,
    /// Whether every member hears from every other directly.
    pub is_flat: bool,
    /// Its place on the timeline.
    pub flight: Option<Box<tracing::Span>>,
}

// SAFETY: the caller gave up the buffers to any thread until the collective is done.
unsafe impl Send for Operation {}

/// Where an operation has stopped.
#[derive(PartialEq, Eq)]
pub enum State {
    Finished,
    /// Until its next message.
    Waiting,
    /// Until a ring has room or a get is complete, which no message will announce.
    Stalled,
}

impl Operation {
    #[inline]
    pub fn start(
        &mut self,
        source: Rank,
        (team, sequence): Key,
        call: Call,
        reduction: Option<Reduction>,
    ) -> Result<(), Mismatch> {
        self.header = Header { kind: DATA, source, team, sequence, tag: 0, call };
        (self.is_started, self.reduction) = (true, reduction);
        self.early.iter().try_for_each(|(header, ..)| self.check(header))
    }

    #[inline]
    fn check(&self, theirs: &Header) -> Result<(), Mismatch> {
        if theirs.call == self.header.call {
            Ok(())
        } else {
            Err(self.mismatch(theirs.source, &theirs.call))
        }
    }

    #[cold]
    pub fn mismatch(&self, peer: Rank, theirs: &dyn std::fmt::Display) -> Mismatch {
        wording::mismatch(self.header.key(), self.header.caller(), (peer, theirs))
    }

    /// Takes a message, whose payload is aligned to 16 bytes.
    #[inline]
    pub fn deliver(
        &mut self,
        runtime: &'static Runtime,
        header: Header,
        payload: &[u8],
    ) -> Result<(), Mismatch> {
        if self.is_started {
            self.check(&header)?;
        }
        if header.kind == DONE {
            if let Some(index) = self.readers.iter().position(|rank| *rank == header.source) {
                self.readers.swap_remove(index);
            }
            return Ok(());
        }
        match self.steps.get(self.next) {
            Some(&Step::Receive { peer, tag, to, len, with })
                if (peer, tag) == (header.source, header.tag) =>
            {
                self.accept(runtime, header, payload, (to, len, with))
            }
            _ => {
                let start = self.early_payloads.len();
                self.early.push((header, start, payload.len()));
                self.early_payloads.resize(start + payload.len().div_ceil(16), 0);
                bytemuck::cast_slice_mut(&mut self.early_payloads[start..])[..payload.len()]
                    .copy_from_slice(payload);
                Ok(())
            }
        }
    }

    /// Takes the message that the current step waits for.
    #[inline]
    fn accept(
        &mut self,
        runtime: &'static Runtime,
        header: Header,
        payload: &[u8],
        (to, len, with): (*mut u8, usize, With),
    ) -> Result<(), Mismatch> {
        if header.kind == DATA && payload.len() == len {
            self.take(payload.as_ptr(), to, len, with);
            self.next += 1;
            return Ok(());
        }
        let offer = bytemuck::try_pod_read_unaligned::<Offer>(payload)
            .ok()
            .filter(|_| header.kind == OFFER);
        let Some(offer) = offer.filter(|offer| offer.len == len as u64) else {
            let sent = offer.map_or(payload.len() as u64, |offer| offer.len);
            return Err(self.mismatch(
                header.source,
                &format_args!("it with {sent} bytes where {len} were expected"),
            ));
        };
        let rank = header.source;
        let place = match offer.region {
            0 => runtime.place("collective", rank.into(), offer.address as usize, len),
            window => Ok(Place::Far(
                Target { rank, region: window as Region, key: None, packed: false },
                0,
            )),
        };
        self.receipt = match place.map_err(|error| error.to_string())? {
            Place::Mapped(from) => {
                self.take(from, to, len, with);
                Receipt::Answering
            }
            Place::Far(target, offset) => {
                let mut landing = to;
                if !matches!(with, With::Nothing) {
                    self.landing.resize(self.landing.len().max(len.div_ceil(16)), 0);
                    landing = self.landing.as_mut_ptr().cast();
                }
                let mut fetched = Event::new();
                // SAFETY: the landing has `len` bytes, and is left alone until the get is done.
                unsafe {
                    runtime.net_fetch(target, Run::contiguous(landing, offset, len), &mut fetched)
                };
                Receipt::Fetching(fetched)
            }
        };
        Ok(())
    }

    #[inline]
    fn take(&self, from: *const u8, to: *mut u8, len: usize, with: With) {
        // SAFETY: a plan keeps within its caller's buffers, and `from` has `len` bytes.
        unsafe {
            match (with, &self.reduction) {
                (With::Left(left), Some(reduction)) => reduction.combine(to, left, from, len),
                (With::Right(right), Some(reduction)) => reduction.combine(to, from, right, len),
                _ => copy(to, from, len),
            }
        }
    }

    /// The number of steps done, which tells whether a retry achieved anything.
    pub fn steps_done(&self) -> usize {
        self.next
    }

    /// Runs as many steps as it can.
    #[inline]
    pub fn advance(
        &mut self,
        runtime: &'static Runtime,
        thread: &Thread,
    ) -> Result<State, Mismatch> {
        while let Some(&step) = self.steps.get(self.next) {
            match step {
                Step::Send { peer, tag, from, len } => {
                    if !self.try_send(runtime, thread, (peer, tag), from, len) {
                        return Ok(State::Stalled);
                    }
                }
                Step::Take { from, to, len, with } => self.take(from, to, len, with),
                Step::Fence if self.readers.is_empty() => {}
                Step::Fence => return Ok(State::Waiting),
                Step::Receive { peer, tag, to, len, with } => match &self.receipt {
                    Receipt::Waiting => {
                        let is_it = |(header, ..): &(Header, _, _)| {
                            (header.source, header.tag) == (peer, tag)
                        };
                        let Some(index) = self.early.iter().position(is_it) else {
                            return Ok(State::Waiting);
                        };
                        let (header, start, size) = self.early.swap_remove(index);
                        let payloads = std::mem::take(&mut self.early_payloads);
                        let payload = &bytemuck::cast_slice(&payloads[start..])[..size];
                        self.accept(runtime, header, payload, (to, len, with))?;
                        self.early_payloads = payloads;
                        continue;
                    }
                    Receipt::Fetching(fetched) if !fetched.is_done() => return Ok(State::Stalled),
                    Receipt::Fetching(_) => {
                        if !matches!(with, With::Nothing) {
                            self.take(self.landing.as_ptr().cast(), to, len, with);
                        }
                        self.receipt = Receipt::Answering;
                        continue;
                    }
                    Receipt::Answering => {
                        if !post(runtime, thread, peer, &self.header, (DONE, 0), &[]) {
                            return Ok(State::Stalled);
                        }
                        self.receipt = Receipt::Waiting;
                    }
                },
            }
            self.next += 1;
        }
        Ok(if self.is_started && self.readers.is_empty() {
            State::Finished
        } else {
            State::Waiting
        })
    }

    #[inline]
    fn try_send(
        &mut self,
        runtime: &'static Runtime,
        thread: &Thread,
        (peer, tag): (Rank, u32),
        from: *const u8,
        len: usize,
    ) -> bool {
        if len <= NEAR_EAGER || (len <= FAR_EAGER && runtime.topology.neighbour(peer).is_none()) {
            let payload = match len {
                0 => &[],
                // SAFETY: a plan keeps within its caller's buffers.
                _ => unsafe { std::slice::from_raw_parts(from, len) },
            };
            return post(runtime, thread, peer, &self.header, (DATA, tag), payload);
        }
        let address = from as usize;
        let in_segment = runtime.mapped(runtime.rank.into(), address, len).is_some();
        let region = if in_segment { 0 } else { runtime.net.open_window(address, len) };
        let offer = Offer {
            region: region.into(),
            address: if in_segment { address as u64 } else { 0 },
            len: len as u64,
        };
        let sent =
            post(runtime, thread, peer, &self.header, (OFFER, tag), bytemuck::bytes_of(&offer));
        match (sent, in_segment) {
            (_, true) => {}
            (true, false) => self.windows.push(region),
            (false, false) => runtime.net.close_region(region),
        }
        self.readers.extend(sent.then_some(peer));
        sent
    }

    /// Completes a finished operation, and makes it ready for another use.
    #[inline]
    pub fn retire(&mut self, runtime: &Runtime) {
        self.windows.drain(..).for_each(|window| runtime.net.close_region(window));
        (self.is_started, self.next, self.done) = (false, 0, None);
        self.flight = None;
        self.steps.clear();
        self.early.clear();
        self.early_payloads.clear();
        for buffer in [&mut self.early_payloads, &mut self.scratch, &mut self.landing] {
            if buffer.capacity() > KEPT_BYTES / 16 {
                *buffer = Vec::new();
            }
        }
    }

    /// The peers of the next run of receives, but for those whose messages are here.
    pub fn missing(&self) -> impl Iterator<Item = Rank> {
        let receives = self.steps[self.next..].iter().map_while(|step| match *step {
            Step::Receive { peer, tag, .. } => Some((peer, tag)),
            _ => None,
        });
        let is_here =
            |key| self.early.iter().any(|(header, ..)| (header.source, header.tag) == key);
        receives.filter(move |key| !is_here(*key)).map(|(peer, _)| peer)
    }

    /// Its line in a hang report.
    pub fn waiting_for(&self) -> Option<String> {
        if !self.is_started {
            let (header, ..) = self.early.first()?;
            return Some(wording::not_started(header.call, header.key()));
        }
        let mut missing: Vec<Rank> = self.missing().collect();
        if missing.is_empty() {
            missing.clone_from(&self.readers);
        }
        if let Some(Step::Send { peer, .. }) = self.steps.get(self.next) {
            missing = vec![*peer];
        }
        Some(wording::waiting(self.header.call, self.header.key(), missing))
    }
}

/// Sends `header` with another kind and tag. Returns false if the peer's ring is full.
#[inline(always)]
fn post(
    runtime: &'static Runtime,
    thread: &Thread,
    peer: Rank,
    header: &Header,
    (kind, tag): (u32, u32),
    payload: &[u8],
) -> bool {
    let Some(place) = runtime.topology.neighbour(peer) else {
        runtime.net_system(peer, [bytemuck::bytes_of(&Header { kind, tag, ..*header }), payload]);
        return true;
    };
    let len = size_of::<Header>() + payload.len();
    // SAFETY: the ring gives aligned room for the length asked.
    thread.try_send(runtime, (place, Class::System), len, move |record| unsafe {
        copy(record.add(size_of::<Header>()), payload.as_ptr(), payload.len());
        // Patched in place: to read back a copy just patched would wait for every earlier send.
        let sent = record.cast::<Header>();
        sent.write(*header);
        ((*sent).kind, (*sent).tag) = (kind, tag);
    })
}
