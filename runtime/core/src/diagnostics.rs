//! The log (`GASLINE_LOG`) and the timeline (`--trace`), both fed by `tracing`.
//!
//! With neither asked for, no subscriber is installed, so a program may install its own, and a
//! span costs one load and a branch.

mod timeline;

use std::fmt::{Debug, Write as _};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use gasline_boot::{Job, Settings};
use slab::Slab;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Metadata, Span, Subscriber};
use tracing_subscriber::filter::Targets;

use self::timeline::{Shape, Timeline};
use crate::sync::lock;
use crate::thread::Thread;
use crate::{Error, Result};

static TIMELINE: OnceLock<Timeline> = OnceLock::new();

/// Whether anything records spans.
#[inline(always)]
pub(crate) fn is_tracing() -> bool {
    LevelFilter::current() == LevelFilter::TRACE
}

/// Calls `tracing`. The subscriber may be the client's code, run in the middle of a call that has lent
/// out buffers. So it may no more communicate than a handler may, and a panic loses only its record.
pub(crate) fn record<T>(call: impl FnOnce() -> T) -> Option<T> {
    let outcome = Thread::current().as_handler(|| catch_unwind(AssertUnwindSafe(call)));
    // A panic's payload could panic again when dropped.
    outcome.map_err(std::mem::forget).ok()
}

/// A span, which ends when this is dropped.
pub(crate) struct Timing(Option<Span>);

impl Timing {
    #[cold]
    #[inline(never)]
    fn new(span: impl FnOnce() -> Span) -> Box<Self> {
        Box::new(Self(record(span)))
    }

    fn with_subscriber(&self, call: impl FnOnce((&Id, &Dispatch))) {
        record(|| self.0.as_ref()?.with_subscriber(call));
    }
}

impl Drop for Timing {
    #[cold]
    fn drop(&mut self) {
        record(|| drop(self.0.take()));
    }
}

/// Times something that is in flight until the result is dropped, on any thread.
#[inline(always)]
pub(crate) fn flight(span: impl FnOnce() -> Span) -> Option<Box<Timing>> {
    is_tracing().then(|| Timing::new(span))
}

/// Times what this thread does until the result is dropped.
#[inline(always)]
pub(crate) fn scope(span: impl FnOnce() -> Span) -> Option<Scope> {
    let span = flight(span)?;
    span.with_subscriber(|(id, subscriber)| subscriber.enter(id));
    Some(Scope(span))
}

/// An entered span. With `tracing`'s own guard, a panic on leaving could meet a second on closing.
pub(crate) struct Scope(Box<Timing>);

impl Drop for Scope {
    #[cold]
    fn drop(&mut self) {
        self.0.with_subscriber(|(id, subscriber)| subscriber.exit(id));
    }
}

/// The module that logs, as users name it. They need not know that the core is a crate apart.
fn target(metadata: &Metadata<'_>) -> String {
    metadata.target().replacen(env!("CARGO_CRATE_NAME"), "gasline", 1)
}

pub(crate) fn start(job: &'static Job, settings: &Settings) -> Result<()> {
    if settings.log.is_none() && settings.trace.is_none() {
        return Ok(());
    }
    let log = settings.log.as_deref().map(str::parse).transpose().map_err(|cause| {
        Error::invalid(format!("GASLINE_LOG: {cause}; write it as in debug or gasline=trace"))
    })?;
    if let Some(path) = &settings.trace {
        job.start_trace(path)?;
        TIMELINE.get_or_init(|| Timeline::new(job));
    }
    let recorder = Recorder {
        rank: job.rank(),
        log: log.unwrap_or_default(),
        started: Instant::now(),
        spans: Mutex::default(),
    };
    if tracing::subscriber::set_global_default(recorder).is_err() {
        job.warn("the program has its own tracing subscriber, which gets the log and the trace");
    }
    Ok(())
}

/// Passes on what the timeline holds.
pub(crate) fn flush() {
    if let Some(timeline) = TIMELINE.get() {
        timeline.flush();
    }
}

/// An event, or a span that has not closed.
struct Entry {
    metadata: &'static Metadata<'static>,
    fields: Vec<(&'static str, String)>,
    began: Instant,
    shape: Shape,
    handles: usize,
}

impl Entry {
    fn new(metadata: &'static Metadata<'static>, shape: Shape) -> Self {
        Self { metadata, fields: Vec::new(), began: Instant::now(), shape, handles: 1 }
    }

    /// Its message, or else the name of its span.
    fn title(&self) -> &str {
        let message = self.fields.iter().find(|(name, _)| *name == "message");
        message.map_or(self.metadata.name(), |(_, text)| text)
    }

    fn details(&self) -> impl Iterator<Item = &(&'static str, String)> {
        self.fields.iter().filter(|(name, _)| *name != "message")
    }
}

impl tracing::field::Visit for Entry {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.fields.push((field.name(), format!("{value:?}")));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.push((field.name(), value.into()));
    }
}

struct Recorder {
    rank: u32,
    log: Targets,
    started: Instant,
    spans: Mutex<Slab<Entry>>,
}

fn key(span: &Id) -> usize {
    span.into_u64() as usize - 1
}

impl Recorder {
    fn logs(&self, metadata: &Metadata<'_>) -> bool {
        let is_logging = self.log.iter().next().is_some() || self.log.default_level().is_some();
        is_logging && self.log.would_enable(&target(metadata), metadata.level())
    }

    fn publish(&self, entry: &Entry) {
        if let Some(timeline) = TIMELINE.get() {
            timeline.add(entry);
        }
        if self.logs(entry.metadata) {
            let level = entry.metadata.level();
            let target = target(entry.metadata);
            let rank = self.rank;
            let time = (entry.began - self.started).as_secs_f64();
            let mut line =
                format!("gasline: rank {rank} {time:.6} {level} {target}: {}", entry.title());
            entry.details().for_each(|(name, value)| _ = write!(line, " {name}={value}"));
            if entry.metadata.is_span() {
                let _ = write!(line, " took={:?}", entry.began.elapsed());
            }
            line.push('\n');
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }
}

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        TIMELINE.get().is_some() || self.logs(metadata)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        let levels = self.log.iter().map(|(_, level)| level).chain(self.log.default_level());
        levels.chain(TIMELINE.get().map(|_| LevelFilter::TRACE)).max()
    }

    fn event(&self, event: &Event<'_>) {
        let mut entry = Entry::new(event.metadata(), Shape::Instant);
        event.record(&mut entry);
        self.publish(&entry);
    }

    fn new_span(&self, attributes: &Attributes<'_>) -> Id {
        let mut entry = Entry::new(attributes.metadata(), Shape::Flight);
        attributes.record(&mut entry);
        Id::from_u64(lock(&self.spans).insert(entry) as u64 + 1)
    }

    fn record(&self, span: &Id, values: &Record<'_>) {
        values.record(&mut lock(&self.spans)[key(span)]);
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, span: &Id) {
        lock(&self.spans)[key(span)].shape = Shape::Scope;
    }

    fn exit(&self, _: &Id) {}

    fn clone_span(&self, span: &Id) -> Id {
        lock(&self.spans)[key(span)].handles += 1;
        span.clone()
    }

    fn try_close(&self, span: Id) -> bool {
        let mut spans = lock(&self.spans);
        spans[key(&span)].handles -= 1;
        let closed = (spans[key(&span)].handles == 0).then(|| spans.remove(key(&span)));
        drop(spans);
        closed.inspect(|entry| self.publish(entry)).is_some()
    }
}
