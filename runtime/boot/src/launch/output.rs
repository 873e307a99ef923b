//! The job's standard output and standard error.
//!
//! Threads do the writing, so that a slow reader holds up nothing but the ranks' own output.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, mpsc};

use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::stat::fstat;

use super::protocol::OUTPUT_WINDOW;
use crate::link::wait_for;

/// Who wrote some text: a rank, or else the launcher.
pub type Author = Option<u32>;

pub struct Output {
    /// One if both streams go to the same place, so that their lines cannot mix there.
    sinks: Vec<Sink>,
    shared: Arc<Shared>,
    /// Whether a rank's lines start with its number.
    is_labelled: bool,
}

struct Shared {
    backlog: AtomicUsize,
    failure: OnceLock<Errno>,
    /// Signalled after each write.
    news: EventFd,
}

struct Sink {
    fd: Arc<OwnedFd>,
    /// The way to its thread, which starts with the first text.
    queue: Option<mpsc::Sender<Vec<u8>>>,
    /// The stream that has left a line unfinished.
    open_line: Option<(Author, bool)>,
}

impl Output {
    pub fn new(chosen: Option<[OwnedFd; 2]>, is_labelled: bool) -> io::Result<Self> {
        let [out, err] = match chosen {
            Some(fds) => fds,
            None => [
                io::stdout().as_fd().try_clone_to_owned()?,
                io::stderr().as_fd().try_clone_to_owned()?,
            ],
        };
        let identity = |fd: &OwnedFd| fstat(fd).map(|status| (status.st_dev, status.st_ino));
        let fds = if identity(&out)? == identity(&err)? { vec![out] } else { vec![out, err] };
        let sinks = fds.into_iter().map(|fd| Sink { fd: fd.into(), queue: None, open_line: None });
        let news = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let shared = Shared { backlog: AtomicUsize::new(0), failure: OnceLock::new(), news };
        Ok(Self { sinks: sinks.collect(), shared: Arc::new(shared), is_labelled })
    }

    /// Whether standard output and standard error are terminals.
    pub fn terminals(&self) -> (bool, bool) {
        let is_terminal = |sink: &Sink| io::IsTerminal::is_terminal(&*sink.fd);
        (is_terminal(&self.sinks[0]), self.sinks.last().is_some_and(is_terminal))
    }

    pub fn write(&mut self, author: Author, is_error: bool, mut bytes: Vec<u8>) {
        let index = usize::from(is_error).min(self.sinks.len() - 1);
        let sink = &mut self.sinks[index];
        let continues_line = sink.open_line == Some((author, is_error));
        if let Some(rank) = author.filter(|_| self.is_labelled) {
            bytes = labelled(rank, &bytes, continues_line);
        }
        if sink.open_line.is_some() && !continues_line {
            bytes.insert(0, b'\n');
        }
        sink.open_line = (bytes.last() != Some(&b'\n')).then_some((author, is_error));
        self.shared.backlog.fetch_add(bytes.len(), SeqCst);
        if sink.queue.is_none() {
            let (queue, texts) = mpsc::channel::<Vec<u8>>();
            let (fd, shared) = (sink.fd.clone(), self.shared.clone());
            let writer = move || texts.iter().for_each(|text| shared.write(fd.as_fd(), &text));
            sink.queue = std::thread::Builder::new().spawn(writer).ok().map(|_| queue);
        }
        match &sink.queue {
            Some(queue) => drop(queue.send(bytes)),
            // With no thread to be had, the message that says so must still get out.
            None => self.shared.write(sink.fd.as_fd(), &bytes),
        }
    }

    /// Prints a message of the launcher's own.
    pub fn say(&mut self, text: &str) {
        self.write(None, true, format!("gasline: {text}\n").into_bytes());
    }

    /// Readable when something has been written since [`clear_news`](Self::clear_news).
    pub fn news(&self) -> BorrowedFd<'_> {
        self.shared.news.as_fd()
    }

    pub fn clear_news(&self) {
        let _ = self.shared.news.read();
    }

    pub fn has_room(&self) -> bool {
        self.shared.backlog.load(SeqCst) < OUTPUT_WINDOW as usize
    }

    pub fn is_flushed(&self) -> bool {
        self.shared.backlog.load(SeqCst) == 0
    }

    pub fn failure(&self) -> Option<Errno> {
        self.shared.failure.get().copied()
    }
}

/// Puts `RANK: ` before each line that starts in `text`.
fn labelled(rank: u32, text: &[u8], continues_line: bool) -> Vec<u8> {
    let (label, mut out) = (format!("{rank}: "), Vec::with_capacity(2 * text.len()));
    for (number, line) in text.split_inclusive(|&byte| byte == b'\n').enumerate() {
        if number > 0 || !continues_line {
            out.extend(label.as_bytes());
        }
        out.extend(line);
    }
    out
}

impl Shared {
    fn write(&self, fd: BorrowedFd<'_>, text: &[u8]) {
        let mut rest = text;
        while !rest.is_empty() {
            match nix::unistd::write(fd, rest) {
                Ok(count) => rest = &rest[count..],
                Err(Errno::EINTR | Errno::EAGAIN) => wait_for(fd, PollFlags::POLLOUT, None),
                Err(cause) => {
                    let _ = self.failure.set(cause);
                    break;
                }
            }
        }
        self.backlog.fetch_sub(text.len(), SeqCst);
        let _ = self.news.write(1);
    }
}
