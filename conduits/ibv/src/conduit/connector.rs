//! Finds routes, and makes and joins queue pairs, on other threads than that with the channel's lock.
//!
//! On RoCE the kernel looks up the next hop's MAC address in these calls. That can take seconds,
//! and in a large job it often times out and succeeds when tried again.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gasline_conduit::{Error, Result, TICK};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::SigSet;

use super::link::LinkId;
use super::rail::Maker;
use super::verbs::{AddressHandle, QueuePair, sys};

/// So that a few slow look-ups hold up no others.
const MAX_THREADS: usize = 8;

/// This rank's end of a connection.
pub struct End {
    /// Its queue pair.
    pub queue_pair: QueuePair,
    /// The way to the peer's listener. A handshake that has not left keeps it too.
    pub address: Arc<AddressHandle>,
    /// Whether it has been joined to the peer's end.
    pub is_joined: bool,
    /// The receive queue, which must outlive the queue pair.
    _maker: Arc<Maker>,
}

/// What an end is to be joined to.
#[derive(Clone, Copy)]
pub enum Partner {
    /// The peer has not said yet.
    Unknown,
    /// The peer's queue pair with this number.
    Number(u32),
    /// Nothing else, since the peer is this rank.
    Itself,
}

/// How far a task goes.
pub enum Goal {
    /// It only finds the way to the peer.
    Address,
    /// It takes an end, which it makes if there is none, as far as `partner` allows.
    End { end: Option<End>, partner: Partner },
}

/// What a task has made.
pub enum Product {
    Address(Arc<AddressHandle>),
    End(End),
}

/// Work for a thread.
pub struct Task {
    /// The connection.
    pub id: LinkId,
    /// Its rail's.
    pub maker: Arc<Maker>,
    /// What to make.
    pub goal: Goal,
    /// For every change of state.
    pub attributes: sys::ibv_qp_attr,
}

/// What came of a task.
pub struct Outcome {
    /// The connection.
    pub id: LinkId,
    /// What was made.
    pub product: Result<Product>,
    /// The calls that were tried again.
    pub retries: u64,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    outcomes: Vec<Outcome>,
    threads: usize,
}

struct Shared {
    state: Mutex<State>,
    /// Whether there are outcomes. It changes under the lock, as does the bell.
    has_outcomes: AtomicBool,
    bell: EventFd,
    is_closed: AtomicBool,
    patience: Duration,
}

/// Threads that exist only while there are tasks.
pub struct Connector(Arc<Shared>);

impl Connector {
    /// A call that keeps timing out is given up after `patience`.
    pub fn new(patience: Duration) -> Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let bell =
            bell.map_err(|cause| Error::Local(format!("cannot make an eventfd: {cause}")))?;
        Ok(Self(Arc::new(Shared {
            state: Default::default(),
            has_outcomes: Default::default(),
            bell,
            is_closed: Default::default(),
            patience,
        })))
    }

    /// Starts a task. A process that can have no more threads does it here.
    pub fn start(&self, task: Task) {
        let mut state = self.0.lock();
        state.tasks.push_back(task);
        if state.threads == MAX_THREADS {
            return;
        }
        state.threads += 1;
        drop(state);
        let shared = self.0.clone();
        let thread = std::thread::Builder::new().name("gasline-connect".into()).spawn(move || {
            // The client's handlers do not expect this thread.
            let _ = SigSet::all().thread_block();
            shared.work();
        });
        if thread.is_err() {
            self.0.work();
        }
    }

    /// Whether any task has finished.
    #[inline]
    pub fn has_outcomes(&self) -> bool {
        self.0.has_outcomes.load(Relaxed)
    }

    /// Takes the outcomes that there are.
    pub fn outcomes(&self) -> Vec<Outcome> {
        let mut state = self.0.lock();
        self.0.has_outcomes.store(false, Relaxed);
        let _ = self.0.bell.read();
        std::mem::take(&mut state.outcomes)
    }

    /// Readable while there are outcomes.
    pub fn fd(&self) -> RawFd {
        self.0.bell.as_raw_fd()
    }

    /// Drops the tasks. A thread that is in a call drops its own afterwards.
    pub fn close(&self) {
        self.0.is_closed.store(true, Relaxed);
        let mut state = self.0.lock();
        state.tasks.clear();
        state.outcomes.clear();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut state = self.lock();
        while let Some(task) = state.tasks.pop_front() {
            drop(state);
            let id = task.id;
            let mut retries = 0;
            let product = self.run(task, &mut retries);
            state = self.lock();
            if !self.is_closed.load(Relaxed) {
                state.outcomes.push(Outcome { id, product, retries });
                self.has_outcomes.store(true, Relaxed);
                let _ = self.bell.write(1);
            }
        }
        state.threads -= 1;
    }

    fn run(&self, task: Task, retries: &mut u64) -> Result<Product> {
        let Task { id: LinkId { peer, .. }, maker, goal, mut attributes } = task;
        let no_route = |cause| maker.port.unreachable(peer, &format!("no route to it ({cause})"));
        let mut look_up = || {
            let address = self.persist(retries, || maker.adapter.address(attributes.ah_attr));
            address.map(Arc::new).map_err(no_route)
        };
        let Goal::End { end, partner } = goal else { return look_up().map(Product::Address) };
        let mut end = match end {
            Some(end) => end,
            None => {
                let address = look_up()?;
                let queue_pair = maker.make()?.0;
                let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
                let ready = queue_pair.advance(sys::IBV_QPS_INIT, attributes, mask);
                ready.map_err(|cause| maker.port.failure("prepare a queue pair", cause))?;
                End { queue_pair, address, is_joined: false, _maker: maker.clone() }
            }
        };
        attributes.dest_qp_num = match partner {
            Partner::Unknown => return Ok(Product::End(end)),
            Partner::Number(number) => number,
            Partner::Itself => end.queue_pair.number(),
        };
        let to_receive = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        let to_send = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT;
        let receive = || end.queue_pair.advance(sys::IBV_QPS_RTR, attributes, to_receive);
        self.persist(retries, receive).map_err(no_route)?;
        let sending = end.queue_pair.advance(sys::IBV_QPS_RTS, attributes, to_send);
        sending.map_err(|cause| maker.port.failure("connect a queue pair", cause))?;
        end.is_joined = true;
        Ok(Product::End(end))
    }

    /// Repeats `call` for as long as it fails in the way that a look-up under load does.
    fn persist<T>(&self, retries: &mut u64, call: impl Fn() -> io::Result<T>) -> io::Result<T> {
        use ErrorKind::{HostUnreachable, Interrupted, TimedOut, WouldBlock};
        let start = Instant::now();
        let mut pause = Duration::from_millis(1);
        loop {
            match call() {
                Err(error)
                    if matches!(
                        error.kind(),
                        TimedOut | HostUnreachable | WouldBlock | Interrupted
                    ) && start.elapsed() < self.patience
                        && !self.is_closed.load(Relaxed) => {}
                outcome => return outcome,
            }
            std::thread::sleep(pause);
            pause = (2 * pause).min(TICK);
            *retries += 1;
        }
    }
}
