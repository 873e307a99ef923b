//! Learning from the kernel that memory has lost its pages, so that no registration of it is kept.
//!
//! A `userfaultfd` reports each `munmap`, `mremap`, `brk` and `madvise` in the mappings that it watches,
//! and holds up the caller until a thread of ours has read the report. That is not enough, since another
//! thread may get the address at once and use it. But the descriptor refuses calls from before a
//! change begins until its report is read. So a user of a registration first makes a call that does
//! nothing, and then checks that every report which was read has been acted on.
//!
//! The reading thread must never wait for one that is unmapping, so it allocates nothing, and nor does
//! any holder of its lock.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Barrier, Mutex, OnceLock};

use gasline_pshm::page_size;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::sync::{leak, lock};
use crate::thread::spawn_own;

// From `linux/userfaultfd.h`. Each call's structure is a few 64-bit words.
const API: u64 = 0xAA;
const USER_MODE_ONLY: libc::c_int = 1;
const CALL_REGISTER: u32 = 0x00;
const CALL_CONTINUE: u32 = 0x07;
const CALL_API: u32 = 0x3F;
const FEATURE_WRITE_PROTECT: u64 = 1 << 0;
const FEATURE_REPORTS: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const FEATURE_EXACT_ADDRESS: u64 = 1 << 11;
/// No page is ever protected, so in this mode no fault comes to the descriptor.
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const REPORT_REMAP: u8 = 0x14;

/// The most ranges that are kept apart until a review.
const LOGGED: usize = 64;

/// The pages that hold a range.
pub fn pages_of(range: &Range<usize>) -> Range<usize> {
    range.start - range.start % page_size()..range.end.next_multiple_of(page_size())
}

/// One mapping of this process.
pub struct Mapping {
    pub range: Range<usize>,
    pub is_writable: bool,
    /// Whether it is private and has no file, so that only this process can take its pages away.
    pub is_anonymous: bool,
}

impl Mapping {
    /// The one that has `address`. New mappings come early in the list, so little of that is read.
    pub fn holding(address: usize) -> Option<Self> {
        let lines =
            BufReader::with_capacity(1024, File::open("/proc/self/maps").ok()?).split(b'\n');
        let mut all = lines.map_while(|line| Self::parse(&String::from_utf8_lossy(&line.ok()?)));
        all.find(|it| it.range.end > address).filter(|it| it.range.start <= address)
    }

    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split(' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let address = |text| usize::from_str_radix(text, 16).ok();
        let access = fields.next()?;
        let inode = fields.nth(2)?;
        Some(Self {
            range: address(start)?..address(end)?,
            is_writable: access.starts_with("rw"),
            is_anonymous: access.ends_with('p') && inode == "0",
        })
    }
}

/// What the kernel says of a range that was watched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// Every change to it so far has been read.
    Watched,
    /// Some mapping is changing, which may be this one.
    Unsettled,
    /// It is no longer within one watched mapping.
    Lost,
}

/// The ranges that have changed.
#[derive(Clone)]
pub struct Changes {
    ranges: [Range<usize>; LOGGED],
    count: usize,
    /// For [`Unmaps::note_handled`].
    pub serial: u64,
}

impl Default for Changes {
    fn default() -> Self {
        Self { ranges: [const { 0..0 }; _], count: 0, serial: 0 }
    }
}

impl Changes {
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges[..self.count]
    }

    fn push(&mut self, range: Range<usize>) {
        if self.count < LOGGED {
            self.ranges[self.count] = range;
            self.count += 1;
        } else {
            let last = &mut self.ranges[LOGGED - 1];
            *last = last.start.min(range.start)..last.end.max(range.end);
        }
    }
}

pub(crate) struct Unmaps {
    /// Opened on first use. `None` where the kernel will not tell.
    descriptor: OnceLock<Option<&'static OwnedFd>>,
    /// Counts the reads of the descriptor. It grows before each, under the lock.
    noticed: AtomicU64,
    handled: AtomicU64,
    changes: Mutex<Changes>,
    /// Has somebody act on the changes soon, since the old pages stay pinned until then.
    wake: Box<dyn Fn() + Send + Sync>,
}

/// Makes one of the descriptor's calls.
fn call<const N: usize>(
    descriptor: &OwnedFd,
    number: u32,
    words: &mut [u64; N],
) -> nix::Result<()> {
    let request = libc::_IOWR::<[u64; N]>(API as u32, number);
    // SAFETY: the request carries the size of `words`, and none of ours changes a page's contents.
    Errno::result(unsafe { libc::ioctl(descriptor.as_raw_fd(), request, words.as_mut_ptr()) })
        .map(drop)
}

fn open() -> Result<OwnedFd, String> {
    let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
    // SAFETY: the call takes only flags.
    let number = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) });
    let number = number.map_err(|errno| format!("userfaultfd is refused: {}", errno.desc()))?;
    // SAFETY: the descriptor is new.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number as _) };
    let mut handshake = [API, FEATURE_REPORTS, 0];
    let features = call(&descriptor, CALL_API, &mut handshake).map_or(0, |()| handshake[1]);
    // Before Linux 5.15, the end of one change hid another. The later feature shows a backport.
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let release = release.split(['.', '-']).map_while(|part| part.parse::<u32>().ok());
    let counts_changes = features & FEATURE_EXACT_ADDRESS != 0 || release.ge([5, 15]);
    if features & FEATURE_WRITE_PROTECT == 0 || !counts_changes {
        return Err("userfaultfd needs Linux 5.15, or 6.10 on aarch64".into());
    }
    Ok(descriptor)
}

/// Why the kernel will not tell this process of its unmappings, if it will not.
pub fn why_unmaps_are_unseen() -> Option<String> {
    open().err()
}

impl Unmaps {
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            descriptor: OnceLock::new(),
            noticed: 0.into(),
            handled: 0.into(),
            changes: Mutex::default(),
            wake: Box::new(wake),
        }
    }

    /// Whether mappings can be watched. The first call starts the thread.
    pub fn is_available(&'static self) -> bool {
        let start = || {
            let descriptor: &OwnedFd = leak(open().ok()?);
            let started: &Barrier = leak(Barrier::new(2));
            let read = move |_| {
                started.wait();
                while self.read_reports(descriptor) {}
            };
            spawn_own("gasline-unmaps", &gasline_boot::allowed_cpus(), read).ok()?;
            // A thread allocates as it starts.
            started.wait();
            Some(descriptor)
        };
        self.descriptor.get_or_init(start).is_some()
    }

    /// Returns false if the program has closed the descriptor.
    fn read_reports(&self, descriptor: &OwnedFd) -> bool {
        let _ = poll(&mut [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        let mut reports = [[0u64; 4]; 16];
        let mut changes = lock(&self.changes);
        changes.serial = self.noticed.fetch_add(1, SeqCst) + 1;
        let read = nix::unistd::read(descriptor, bytemuck::cast_slice_mut(&mut reports));
        for report in &reports[..read.unwrap_or(0) / size_of::<[u64; 4]>()] {
            let [_, start, end, len] = report.map(|word| word as usize);
            let is_remap = report[0].to_ne_bytes()[0] == REPORT_REMAP;
            changes.push(start..if is_remap { start + len } else { end });
        }
        drop(changes);
        (self.wake)();
        matches!(read, Ok(1..) | Err(Errno::EAGAIN | Errno::EINTR))
    }

    /// Returns whether changes to the mapping will be reported from now on. It is watched whole: to
    /// watch a part would split it, and `mremap` refuses a range that is split.
    pub fn watch(&self, Mapping { range, .. }: &Mapping) -> bool {
        let mut words = [range.start as u64, range.len() as u64, MODE_WRITE_PROTECT, 0];
        self.call(CALL_REGISTER, &mut words).is_ok()
    }

    fn call(&self, number: u32, words: &mut [u64; 4]) -> nix::Result<()> {
        call(self.descriptor.get().copied().flatten().ok_or(Errno::ENOENT)?, number, words)
    }

    /// Asks about whole pages. The call is one for shared memory, which finds the mapping and stops.
    pub fn standing(&self, pages: &Range<usize>) -> Standing {
        match self.call(CALL_CONTINUE, &mut [pages.start as u64, pages.len() as u64, 0, 0]) {
            Err(Errno::EINVAL) => Standing::Watched,
            Err(Errno::EAGAIN) => Standing::Unsettled,
            _ => Standing::Lost,
        }
    }

    /// Whether a registration of `pages` that has not been withdrawn still names their memory.
    pub fn vouches_for(&self, pages: &Range<usize>) -> bool {
        self.standing(pages) == Standing::Watched && !self.has_changes()
    }

    /// Whether a report has been read, and not acted on.
    #[inline]
    pub fn has_changes(&self) -> bool {
        self.noticed.load(SeqCst) != self.handled.load(SeqCst)
    }

    pub fn take_changes(&self) -> Changes {
        let mut changes = lock(&self.changes);
        let taken = changes.clone();
        changes.count = 0;
        taken
    }

    /// Notes that no channel can find a registration that those changes have made stale.
    pub fn note_handled(&self, serial: u64) {
        if self.handled.load(Relaxed) != serial {
            self.handled.store(serial, SeqCst);
        }
    }
}
