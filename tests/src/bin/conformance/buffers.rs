//! Registrations of memory outside the segment, which must last as long as its pages and no longer.
//! Rank 0 works on rank 1.

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use nix::libc::{self, MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE};

use crate::support::{Job, assert_same, pattern};

const LEN: usize = 256 << 10;
/// The bytes that are looked at, at each end.
const SAMPLE: usize = 2048;

/// [`LEN`] bytes of whole pages.
#[derive(Clone, Copy)]
struct Buffer(usize);

impl Buffer {
    fn try_map(address: usize, flags: i32) -> Option<Self> {
        let access = PROT_READ | PROT_WRITE;
        // SAFETY: the cases replace only their own buffers.
        let start = unsafe { libc::mmap(address as _, LEN, access, MAP_ANONYMOUS | flags, -1, 0) };
        (start != libc::MAP_FAILED).then_some(Self(start as usize))
    }

    fn new() -> Self {
        Self::try_map(0, MAP_PRIVATE).unwrap()
    }

    fn start(self) -> *mut c_void {
        self.0 as _
    }

    fn unmap(self) {
        // SAFETY: nothing refers to it.
        assert_eq!(unsafe { libc::munmap(self.start(), LEN) }, 0);
    }

    fn fill(self, seed: u32) {
        for offset in [0, LEN - SAMPLE] {
            // SAFETY: it is mapped.
            unsafe {
                ((self.0 + offset) as *mut u8).copy_from(pattern(seed, SAMPLE).as_ptr(), SAMPLE)
            };
        }
    }

    #[track_caller]
    fn check(self, seed: u32) {
        for offset in [0, LEN - SAMPLE] {
            // SAFETY: it is mapped, and no transfer is using it.
            let found =
                unsafe { std::slice::from_raw_parts((self.0 + offset) as *const u8, SAMPLE) };
            assert_same(found, &pattern(seed, SAMPLE));
        }
    }

    fn put(self, job: &Job, far: usize) {
        // SAFETY: it is mapped, and rank 1 expects the put.
        unsafe { job.runtime.put_blocking(1.into(), far, self.0 as _, LEN) }.unwrap();
    }

    fn get(self, job: &Job, far: usize) {
        // SAFETY: it is mapped.
        unsafe { job.runtime.get_blocking(self.0 as _, 1.into(), far, LEN) }.unwrap();
    }

    /// Puts new bytes from it, and checks what arrives.
    #[track_caller]
    fn send(self, job: &Job, seed: u32) {
        self.fill(seed);
        self.put(job, job.address(1, 0));
        for offset in [0, LEN - SAMPLE] {
            assert_same(&job.get(1, offset, SAMPLE), &pattern(seed, SAMPLE));
        }
    }

    /// The same, and then gets them back.
    #[track_caller]
    fn exchange(self, job: &Job, seed: u32) {
        self.send(job, seed);
        self.fill(!seed);
        self.get(job, job.address(1, 0));
        self.check(seed);
    }
}

pub fn kept(job: &Job) {
    if job.rank != 0 {
        return;
    }
    let mut heap = vec![0u8; LEN + 100];
    for buffer in [Buffer::new(), Buffer(heap[3..].as_mut_ptr() as usize)] {
        let counts = || ["pins", "pinned_bytes"].map(|name| job.counted(name));
        let [pins, _] = counts();
        buffer.send(job, 1);
        let [first, bytes] = counts();
        buffer.exchange(job, 2);
        assert!(first > pins);
        assert!(counts()[0] == first && counts()[1] >= bytes + LEN as u64, "{:?}", counts());
    }
    static CONSTANT: [u8; LEN] = [0xc3; LEN];
    job.put(1, 0, &CONSTANT);
    assert_same(&job.get(1, LEN - SAMPLE, SAMPLE), &CONSTANT[..SAMPLE]);
}

/// Each gives a buffer other pages at the same address.
const CHANGES: [fn(Buffer); 7] = {
    use libc::{MREMAP_FIXED, MREMAP_MAYMOVE};
    // SAFETY: each changes only the buffer, and others of its own.
    unsafe {
        [
            |it| {
                it.unmap();
                Buffer::try_map(it.0, MAP_PRIVATE | MAP_FIXED).unwrap();
            },
            |it| _ = Buffer::try_map(it.0, MAP_PRIVATE | MAP_FIXED).unwrap(),
            |it| assert_eq!(libc::madvise(it.start(), LEN, libc::MADV_DONTNEED), 0),
            |it| assert_eq!(libc::madvise(it.start(), 1, libc::MADV_DONTNEED), 0),
            |it| {
                let flags = MREMAP_FIXED | MREMAP_MAYMOVE;
                assert_eq!(
                    libc::mremap(Buffer::new().start(), LEN, LEN, flags, it.start()),
                    it.start()
                );
            },
            |it| {
                let flags = MREMAP_FIXED | MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP;
                let to = Buffer::new();
                assert_eq!(libc::mremap(it.start(), LEN, LEN, flags, to.start()), to.start());
                to.unmap();
            },
            // The kernel reports nothing of this one.
            |it| {
                let id = libc::shmget(libc::IPC_PRIVATE, LEN, 0o600);
                assert_eq!(libc::shmat(id, it.start(), libc::SHM_REMAP), it.start());
                libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            },
        ]
    }
};

pub fn changed(job: &Job) {
    if job.rank != 0 {
        return;
    }
    let is_keeping = std::env::var_os("GASLINE_KEEP_REGISTRATIONS").is_none();
    let check_anew = |buffer: Buffer, seed| {
        let pins = job.counted("pins");
        buffer.exchange(job, seed);
        assert!(!is_keeping || job.counted("pins") > pins, "change {seed} was not seen");
    };
    for (seed, change) in (0..).zip(CHANGES) {
        let buffer = Buffer::new();
        buffer.send(job, 100 + seed);
        match seed % 2 {
            0 => change(buffer),
            _ => std::thread::spawn(move || change(buffer)).join().unwrap(),
        }
        check_anew(buffer, seed);
    }
    // SAFETY: the break is moved only over memory of this case's own, and the child only ends.
    unsafe {
        let slack = (libc::sbrk(0) as usize).wrapping_neg() % (64 << 10);
        libc::sbrk(slack as isize);
        let buffer = Buffer(libc::sbrk(LEN as isize) as usize);
        // With nothing between, `malloc` cannot have moved the break meanwhile.
        buffer.put(job, job.address(1, 0));
        if libc::sbrk(0) as usize != buffer.0 + LEN {
            return changed(job);
        }
        libc::sbrk(-(LEN as isize));
        assert_eq!(libc::sbrk(LEN as isize), buffer.start());
        check_anew(buffer, 10);

        let child = libc::fork();
        if child == 0 {
            libc::pause();
            libc::_exit(0);
        }
        buffer.exchange(job, 11);
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, std::ptr::null_mut(), 0);
        buffer.exchange(job, 12);

        // A file loses its pages with no word to those that map it.
        let file = libc::memfd_create(c"buffer".as_ptr(), 0);
        for flags in [libc::MAP_SHARED, MAP_PRIVATE] {
            let buffer =
                Buffer(libc::mmap(0 as _, LEN, PROT_READ | PROT_WRITE, flags, file, 0) as usize);
            for seed in 13..15 {
                assert_eq!(libc::ftruncate(file, 0) | libc::ftruncate(file, LEN as i64), 0);
                buffer.send(job, seed);
            }
        }

        // To register a part of a mapping must not keep the whole from being moved.
        let flags = MAP_PRIVATE | MAP_ANONYMOUS;
        let whole = libc::mmap(0 as _, 3 * LEN, PROT_READ | PROT_WRITE, flags, -1, 0);
        Buffer(whole as usize + LEN).send(job, 15);
        assert_ne!(libc::mremap(whole, 3 * LEN, 6 * LEN, libc::MREMAP_MAYMOVE), libc::MAP_FAILED);
    }
}

/// One thread unmaps a buffer. Another takes the address as soon as it is free, which is before the first
/// has returned, and sends from it.
pub fn racing_unmaps(job: &Job) {
    if job.rank != 0 {
        return;
    }
    // No other mapping comes to an address so far below the usual ones.
    let buffer = Buffer::try_map(0x20_0000_0000, MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE).unwrap();
    buffer.send(job, 0);
    for seed in 1..20 {
        let pins = job.counted("pins");
        let is_waiting = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_waiting.load(SeqCst) {
                    std::thread::yield_now();
                }
                buffer.unmap();
            });
            while Buffer::try_map(buffer.0, MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE).is_none() {
                is_waiting.store(true, SeqCst);
            }
            buffer.send(job, seed);
        });
        buffer.send(job, 100 + seed);
        assert!(job.counted("pins") > pins);
    }
    // The old pages are let go, with no further call.
    let released = job.counted("deregistrations");
    buffer.unmap();
    while job.counted("deregistrations") == released {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

/// Under segment-everything the target's memory comes and goes too.
pub fn everything(job: &Job) {
    let near = Buffer::new();
    let addresses = job.runtime.allgather_values(job.runtime.world(), &[near.0]).unwrap();
    for (seed, change) in (0..).zip(CHANGES) {
        let mut pins = 0;
        for pass in [2 * seed, 2 * seed + 1] {
            pins = job.counted("pins");
            job.barrier();
            if job.rank == 0 {
                near.fill(pass);
                near.put(job, addresses[1]);
            }
            job.barrier();
            near.check(pass);
            near.fill(if job.rank == 0 { 0 } else { !pass });
            job.barrier();
            if job.rank == 0 {
                near.get(job, addresses[1]);
                near.check(!pass);
            }
            job.barrier();
        }
        assert_eq!(job.counted("pins"), pins, "a second pass registered memory");
        if job.rank == 1 {
            change(near);
        }
    }
    let [by_rdma, diverted] = ["rdma_ops", "diverted_ops"].map(|name| job.counted(name));
    assert!(job.rank != 0 || (by_rdma == 4 * CHANGES.len() as u64 && diverted == 0));

    // What cannot be opened to peers is read by messages.
    static CONSTANT: [u8; LEN] = [0xc3; LEN];
    let addresses =
        job.runtime.allgather_values(job.runtime.world(), &[CONSTANT.as_ptr() as usize]);
    if job.rank == 0 {
        near.get(job, addresses.unwrap()[1]);
        // SAFETY: it is mapped, and the get is complete.
        assert_same(unsafe { std::slice::from_raw_parts(near.0 as *const u8, LEN) }, &CONSTANT);
    }
}
