//! The thread that keeps a rank's place in the tree, whatever the rank itself is doing.
//!
//! It passes messages between the rank, its parent and its children, serves the launcher's
//! connection, and ends the job when a time limit runs out or a neighbour in the tree dies.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};

use super::connect::Edges;
use super::countdown::{Countdown, Step};
use super::reports::{self, Collector};
use super::spawn;
use super::timer::{Limits, abandon, exit_timeout, stagger, timed_out};
use super::tree::{Message, Node};
use crate::ending::{Decision, Stance, decide};
use crate::job::ORPHANED;
use crate::job::store::Session;
use crate::link::{Frame, Link, Wire, frame};
use crate::stdio::{is_output_full, say};
use crate::times::TIMED_OUT;
use crate::{flush_and_exit, local_host_name, profile};

/// How long a rank has to obey an order to end, before the router ends it. One that computes with no
/// progress thread never hears the order.
const PATIENCE: Duration = Duration::from_millis(300);

/// How long after the job's time limit a rank stops waiting for rank 0 to act on it.
const ROOT_PATIENCE: Duration = Duration::from_secs(8);

/// How the router will end the job, unless the rank leaves it first.
struct Verdict {
    at: Instant,
    status: i32,
    line: Option<String>,
}

pub struct Router {
    session: Session,
    limits: Limits,
    node: Node,
    /// The same for the rounds of the [ending](crate::ending).
    stances: Node,
    has_passed_watch_up: bool,
    countdown: Countdown,
    /// To the rank's other threads.
    own: Link,
    edges: Edges,
    /// A round's result. The rank may exit once it has that, so the children get it first.
    held: Option<Frame>,
    signal: Option<BorrowedFd<'static>>,
    collector: Collector,
    /// At rank 0: the time is up, and the job ends after the report.
    is_timed_out: bool,
    /// Whether the rank has given its part to a round that is not over.
    is_in_round: bool,
    /// When to end the rank for it, and with what status.
    order: Option<(Instant, i32)>,
    verdict: Option<Verdict>,
    is_orphaned: bool,
    has_left: bool,
}

impl Router {
    pub fn new(session: Session, limits: Limits, own: Link, edges: Edges) -> Self {
        // Rank 0 sees to the time limit, unless it is stopped.
        let verdict = limits.job.filter(|_| session.rank > 0).map(|(limit, end)| Verdict {
            at: end + ROOT_PATIENCE + stagger(session.rank),
            status: TIMED_OUT,
            line: Some(format!("{}, and no report came from rank 0", timed_out(limit))),
        });
        Self {
            node: Node::new(session.rank, session.size),
            stances: Node::new(session.rank, session.size),
            has_passed_watch_up: false,
            countdown: Countdown::new(exit_timeout(session.size)),
            session,
            limits,
            own,
            edges,
            held: None,
            signal: reports::catch_signal(),
            collector: Collector::default(),
            is_timed_out: false,
            is_in_round: false,
            order: None,
            verdict,
            is_orphaned: false,
            has_left: false,
        }
    }

    pub fn run(mut self) {
        // Messages may have been read along with a link's introduction, so look before sleeping.
        loop {
            self.watch_launcher();
            self.read();
            if self.has_left {
                break;
            }
            if reports::take_signal() {
                self.send_up(Message::WantReport);
            }
            self.keep_time(Instant::now());
            self.write();
            self.sleep();
        }
        // MPI may go on using the launcher.
        let Session { store, .. } = self.session;
        drop((self.own, self.edges));
        while let descriptors @ [_, ..] = &store.descriptors()[..] {
            let mut watched: Vec<_> =
                descriptors.iter().map(|fd| PollFd::new(*fd, PollFlags::POLLIN)).collect();
            let _ = ppoll(&mut watched, None, None);
            if !store.serve() {
                break;
            }
        }
    }

    fn sleep(&self) {
        let edges = self.edges.parent.iter().chain(&self.edges.children).map(|(_, link)| link);
        let links = edges.chain([&self.own]).filter(|link| !link.inbox.is_closed()).map(|link| {
            let room = if link.outbox.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
            PollFd::new(link.inbox.fd(), PollFlags::POLLIN | room)
        });
        let mut others = Vec::from_iter(self.signal);
        if !self.is_orphaned {
            others.extend(self.session.store.descriptors());
            others.extend(self.session.parent.as_ref().map(std::os::fd::AsFd::as_fd));
        }
        let others = others.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let verdict = self.verdict.as_ref().map(|verdict| verdict.at);
        let order = self.order.map(|(at, _)| at);
        let deadlines =
            [verdict, order, self.countdown.deadline(), self.collector.deadline(), self.timeout()];
        let deadline = deadlines.into_iter().flatten().min();
        let limit = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let _ = ppoll(&mut links.chain(others).collect::<Vec<_>>(), limit.map(Into::into), None);
    }

    fn watch_launcher(&mut self) {
        if !self.is_orphaned && !self.session.has_launcher() {
            self.is_orphaned = true;
            self.own.outbox.send(&Message::Orphaned);
            self.await_end(ORPHANED);
        }
    }

    fn read(&mut self) {
        let rank = self.session.rank;
        let parent = self.edges.parent.as_ref().map(|edge| edge.0);
        let edges = self.edges.parent.iter_mut().chain(&mut self.edges.children);
        let mut arrivals = Vec::new();
        let mut lost = None;
        for (source, link) in edges.map(|(rank, link)| (*rank, link)).chain([(rank, &mut self.own)])
        {
            let was_open = !link.inbox.is_closed();
            while was_open && link.inbox.fill() {}
            loop {
                match link.inbox.message() {
                    Ok(Some(message)) => arrivals.push((source, message)),
                    Ok(None) => break,
                    Err(cause) => {
                        say(&format!("rank {rank}: rank {source} sent {cause} at start-up"));
                        abandon(Some(&*self.session.store), 1);
                    }
                }
            }
            lost = lost.or((was_open && link.inbox.is_closed()).then_some(source));
        }
        for (source, message) in arrivals {
            match message {
                Message::Leave => self.has_left = true,
                Message::Part { bytes } => {
                    if source == rank {
                        self.is_in_round = true;
                        self.order = None;
                    }
                    if let Some(bytes) = self.node.add(source, bytes) {
                        self.send_up(Message::Part { bytes });
                    }
                }
                Message::Stances { bytes } => {
                    if let Some(bytes) = self.stances.add(source, bytes) {
                        self.send_up(Message::Stances { bytes });
                    }
                }
                Message::Leaving { status, is_fault, millis } => {
                    if !self.countdown.has_begun() {
                        self.own.outbox.send(&Message::Decided { decision: Decision::Exit });
                    }
                    let time = Duration::from_millis(millis);
                    if self.countdown.note_exit(status, is_fault, time, Instant::now()) {
                        self.spread(source, &message);
                    }
                }
                Message::Flushing => self.note_flushing(source),
                message if Some(source) == parent => self.send_down(message),
                message => self.send_up(message),
            }
        }
        if let Some(dead) = lost {
            profile::with_own(profile::Collector::finish);
            // Most launchers end the job sooner, and with the dead rank's own status.
            let turn = if Some(dead) == parent { stagger(rank) } else { Duration::ZERO };
            let line = format!("rank {rank} on {}: rank {dead} has died", local_host_name());
            self.condemn(self.limits.grace.max(Duration::from_secs(1)) + turn, 1, Some(line));
        }
    }

    /// Passes a message on in every direction but that of `source`. So it needs no rank 0, which
    /// may be the one that is stopped.
    fn spread(&mut self, source: u32, message: &Message) {
        let edges = self.edges.parent.iter_mut().chain(&mut self.edges.children);
        edges.filter(|(rank, _)| *rank != source).for_each(|(_, link)| link.outbox.send(message));
    }

    fn note_flushing(&mut self, source: u32) {
        if self.countdown.note_flushing(Instant::now()) {
            self.spread(source, &Message::Flushing);
        }
    }

    fn send_up(&mut self, message: Message) {
        if message == Message::Watch && std::mem::replace(&mut self.has_passed_watch_up, true) {
            return;
        }
        match (&mut self.edges.parent, message) {
            (Some((_, link)), message) => link.outbox.send(&message),
            (None, Message::Profile { figures }) => profile::with_own(|own| own.add(figures)),
            (None, Message::Part { bytes }) => {
                profile::with_own(|own| own.is_ending().then(|| own.finish())?);
                self.send_down(Message::Whole { bytes });
            }
            (None, Message::Stances { bytes }) => {
                let mut unread = &bytes[..];
                let stances: Option<Vec<_>> =
                    (0..self.session.size).map(|_| Stance::take(&mut unread)).collect();
                let decision = stances.map_or(Decision::Again, |stances| decide(&stances));
                self.send_down(Message::Decided { decision });
            }
            (None, Message::Watch) => self.send_down(Message::Watch),
            (None, Message::Answer { rank, answer }) => self.collector.add(rank, &answer),
            (None, Message::WantReport) if !self.collector.is_echo() => self.ask_for_report(),
            _ => {}
        }
    }

    fn send_down(&mut self, message: Message) {
        let bytes = frame(&message);
        self.edges.children.iter_mut().for_each(|(_, link)| link.outbox.push(bytes.clone()));
        match message {
            Message::Whole { .. } => return (self.held, self.is_in_round) = (Some(bytes), false),
            Message::End { status } => self.await_end(status),
            _ => {}
        }
        self.own.outbox.push(bytes);
    }

    fn write(&mut self) {
        let edges = self.edges.parent.iter_mut().chain(&mut self.edges.children);
        edges.for_each(|(_, link)| link.outbox.flush());
        let is_passed_on = self.edges.children.iter().all(|(_, link)| link.outbox.is_empty());
        match self.held.take_if(|_| is_passed_on) {
            Some(whole) => self.own.outbox.push(whole),
            None => self.own.outbox.flush(),
        }
    }

    fn ask_for_report(&mut self) {
        if self.collector.begin(self.session.size) {
            self.send_down(Message::Report);
        }
    }

    /// When rank 0 is to end the job for `GASLINE_TIMEOUT`.
    fn timeout(&self) -> Option<Instant> {
        self.limits.job.filter(|_| self.session.rank == 0 && !self.is_timed_out).map(|(_, end)| end)
    }

    fn keep_time(&mut self, now: Instant) {
        if self.timeout().is_some_and(|end| end <= now) {
            self.is_timed_out = true;
            self.ask_for_report();
        }
        if self.collector.print(now)
            && let Some((limit, _)) = self.limits.job.filter(|_| self.is_timed_out)
        {
            say(&timed_out(limit));
            self.send_down(Message::End { status: TIMED_OUT });
        }
        match self.countdown.step(now) {
            Some(Step::End(status)) => {
                self.own.outbox.send(&Message::End { status });
                self.order = (!self.is_in_round).then_some((now + PATIENCE, status));
            }
            Some(Step::Look) if !self.is_in_round && is_output_full() => {
                self.note_flushing(self.session.rank);
            }
            Some(Step::GiveUp(status)) => {
                // A rank that is waiting in the round may have a reason to print first.
                self.own.outbox.send(&Message::GiveUp);
                self.condemn(PATIENCE, status, None);
            }
            Some(Step::Look) | None => {}
        }
        if let Some((_, status)) = self.order.take_if(|(at, _)| *at <= now) {
            // Ending takes a round, which this thread must stay to carry.
            let _ = spawn("gasline-exit", move || flush_and_exit(status));
        }
        if let Some(Verdict { status, line, .. }) = self.verdict.take_if(|it| it.at <= now) {
            profile::with_own(profile::Collector::finish);
            line.inspect(|line| say(line));
            abandon(Some(&*self.session.store), status);
        }
    }

    /// The rank is being ordered to end.
    fn await_end(&mut self, status: i32) {
        self.order = (!self.is_in_round).then(|| (Instant::now() + PATIENCE, status));
        self.condemn(exit_timeout(self.session.size), status, None);
    }

    /// Sets the verdict, unless an earlier one stands.
    fn condemn(&mut self, after: Duration, status: i32, line: Option<String>) {
        let at = Instant::now() + after;
        if self.verdict.as_ref().is_none_or(|verdict| at < verdict.at) {
            self.verdict = Some(Verdict { at, status, line });
        }
    }
}
