//! Put and get, of every shape.

use std::sync::atomic::Ordering::SeqCst;

use gasline::raw::{
    AtomicOp, Completion, Event, Local, Location, Message, Mode, Piece, Signal, Strided,
};
use gasline::{Error, Rank};

use crate::support::{Job, LENGTHS, SEGMENT, assert_same, counter, pattern, short};

const GUARD: [u8; 8] = [0x5A; 8];

/// From the heap, the segment and read-only memory, at odd offsets, touching nothing beside.
pub fn put_and_get(job: &Job) {
    static READ_ONLY: [u8; 100_000] = [0xC3; 100_000];
    const OWN: usize = SEGMENT / 2 + 3;
    let runtime = job.runtime;
    for (to, from) in job.pairings() {
        for len in LENGTHS {
            job.write(1, &[&GUARD[..], &vec![0; len], &GUARD].concat());
            job.barrier();
            job.put(to, 9, &pattern(job.rank, len));
            assert_same(&job.get(to, 9, len), &pattern(job.rank, len));
            job.barrier();
            assert_same(
                &job.read(1, len + 16),
                &[&GUARD[..], &pattern(from, len), &GUARD].concat(),
            );
            job.barrier();

            let (own, address) = (job.address(job.rank, OWN) as *mut u8, job.address(to, 9));
            job.write(OWN, &pattern(to + 7, len));
            // SAFETY: the local side is a part of the segment that no other rank uses.
            unsafe {
                runtime.put_blocking(to.into(), address, own, len).unwrap();
                job.write(OWN, &vec![0; len]);
                runtime.get_blocking(own, to.into(), address, len).unwrap();
            }
            assert_same(&job.read(OWN, len), &pattern(to + 7, len));
            job.barrier();
        }
        for len in [8, 5000, READ_ONLY.len()] {
            job.put(to, SEGMENT - len, &READ_ONLY[..len]);
            assert_same(&job.get(to, SEGMENT - len, len), &READ_ONLY[..len]);
        }
        job.barrier();
    }
}

/// Many on one event, with each kind of local completion and the source spoilt right after it.
pub fn many_in_flight(job: &Job) {
    let runtime = job.runtime;
    for (to, _) in job.pairings() {
        let lengths = (0..600).map(|turn| if turn % 50 == 0 { 70_001 } else { 1 + turn % 64 });
        let whole = pattern(job.rank, lengths.clone().sum());
        let (mut done, mut at) = (Event::new(), 0);
        for (turn, len) in lengths.clone().enumerate() {
            let (mut source, mut read) = (whole[at..at + len].to_vec(), Event::new());
            let mode = if turn % 4 == 0 { Mode::Immediate } else { Mode::Wait };
            loop {
                let local = if turn % 3 == 0 { Local::Event(&mut read) } else { Local::Now };
                let completion = Completion { done: &mut done, local, mode };
                // SAFETY: the source lasts until the wait for `read` ends.
                match unsafe {
                    runtime.put(to.into(), job.address(to, at), source.as_ptr(), len, completion)
                } {
                    Err(Error::WouldBlock) => _ = runtime.poll().unwrap(),
                    other => break other.unwrap(),
                }
            }
            runtime.wait(&read).unwrap();
            source.fill(0);
            std::hint::black_box(source);
            at += len;
        }
        runtime.wait(&done).unwrap();

        let (mut back, mut at) = (vec![0; whole.len()], 0);
        for len in lengths {
            let (into, completion) =
                (back.as_mut_ptr().wrapping_add(at), Completion::new(&mut done));
            // SAFETY: the destination lasts until the wait ends.
            unsafe { runtime.get(into, to.into(), job.address(to, at), len, completion) }.unwrap();
            at += len;
        }
        runtime.wait(&done).unwrap();
        assert_same(&back, &whole);
        job.barrier();
    }
}

/// Whoever sees the flag sees the data.
pub fn signal(job: &Job) {
    let (runtime, flag, mut turn) = (job.runtime, job.word(0), 0);
    flag.store(0, SeqCst);
    for (to, from) in job.pairings() {
        for len in LENGTHS {
            job.barrier();
            turn += 1;
            let (data, mut done) = (pattern(job.rank + turn, len), Event::new());
            let signal = Signal { address: job.address(to, 0), op: AtomicOp::Add, value: 1 };
            let (address, completion) = (job.address(to, 64), Completion::new(&mut done));
            // SAFETY: the source lasts until the wait ends.
            unsafe {
                runtime.put_signal(to.into(), address, (data.as_ptr(), len), signal, completion)
            }
            .unwrap();
            job.wait_for(flag, turn.into());
            assert_same(&job.read(64, len), &pattern(from + turn, len));
            runtime.wait(&done).unwrap();
        }
    }
}

/// If A's put to B is complete and A tells C, then C reads the new data.
pub fn visibility(job: &Job) {
    let (runtime, told) = (job.runtime, counter());
    let tell = job.handler(move |_, _, _| _ = told.fetch_add(1, SeqCst));
    let (a, b, c) = (0, job.size - 1, job.size / 2 % job.size.max(2).saturating_sub(1));
    for turn in 1..=40u32 {
        let data = pattern(turn, if turn % 2 == 0 { 8 } else { 30_000 });
        if job.rank == a {
            job.put(b, 0, &data);
            runtime.request(c, short(tell, &[]), Mode::Wait).unwrap();
        }
        if job.rank == c {
            job.wait_for(told, turn.into());
            assert_same(&job.get(b, 0, data.len()), &data);
        }
        job.barrier();
    }
}

/// A random layout of `counts` elements that do not overlap: its first element, strides and size.
fn layout(
    random: &mut fastrand::Rng,
    element: usize,
    counts: &[usize],
) -> (usize, Vec<isize>, usize) {
    let mut order: Vec<usize> = (0..counts.len()).collect();
    if random.bool() {
        random.shuffle(&mut order);
    }
    let (mut first, mut strides, mut size) = (0, vec![0; counts.len()], element);
    for dimension in order {
        let stride = size + random.usize(0..2) * random.usize(0..9);
        let backwards = random.u8(0..4) == 0;
        strides[dimension] = if backwards { -(stride as isize) } else { stride as isize };
        first += if backwards { stride * counts[dimension].saturating_sub(1) } else { 0 };
        size = stride * counts[dimension].max(1);
    }
    (first, strides, size)
}

fn offsets(first: usize, strides: &[isize], counts: &[usize]) -> Vec<usize> {
    strides.iter().zip(counts).fold(vec![first], |so_far, (&stride, &count)| {
        let row =
            |index| so_far.iter().map(move |at| at.wrapping_add_signed(stride * index as isize));
        (0..count).flat_map(row).collect()
    })
}

pub fn strided(job: &Job) {
    let (runtime, mut random) = (job.runtime, fastrand::Rng::with_seed(job.rank.into()));
    for (to, _) in job.pairings() {
        for turn in 0..40u32 {
            let mut element = [1, 4, 8, 24, 300][random.usize(0..5)];
            let mut counts: Vec<usize> =
                (0..random.usize(0..4)).map(|_| random.usize(0..7)).collect();
            if turn == 0 {
                (element, counts) = (8, vec![9000, 2]);
            }
            let (here, local_strides, local_size) = layout(&mut random, element, &counts);
            let (there, remote_strides, remote_size) = layout(&mut random, element, &counts);
            let (mut source, mut expected) =
                (pattern(turn, local_size), pattern(turn + 1, remote_size));
            job.put(to, 0, &expected);
            let (mut back, mut expected_back) = (vec![0; local_size], vec![0; local_size]);
            let from = offsets(here, &local_strides, &counts);
            for (from, at) in from.into_iter().zip(offsets(there, &remote_strides, &counts)) {
                expected[at..at + element].copy_from_slice(&source[from..from + element]);
                expected_back[from..from + element].copy_from_slice(&source[from..from + element]);
            }

            let block = |local: &mut Vec<u8>| Strided {
                local: local.as_mut_ptr().wrapping_add(here),
                local_strides: &local_strides,
                address: job.address(to, there),
                remote_strides: &remote_strides,
                element,
                counts: &counts,
            };
            let mut done = Event::new();
            // SAFETY: the layouts lie in their buffers, which last until the waits end.
            unsafe {
                runtime
                    .put_strided(to.into(), &block(&mut source), None, Completion::new(&mut done))
                    .unwrap();
                runtime.wait(&done).unwrap();
                runtime
                    .get_strided(to.into(), &block(&mut back), Completion::new(&mut done))
                    .unwrap();
                runtime.wait(&done).unwrap();
            }
            assert_same(&job.get(to, 0, remote_size), &expected);
            assert_same(&back, &expected_back);
        }
        job.barrier();
    }
}

/// The two sides are cut differently, and the notice finds the data in place.
pub fn vector(job: &Job) {
    const REMOTE: [(usize, usize); 5] =
        [(50_000, 3), (10, 0), (100, 20_000), (0, 64), (30_000, 933)];
    const LEN: usize = 21_000;
    let (runtime, noticed, home) = (job.runtime, counter(), job.address(job.rank, 0));
    let on_notice = job.handler(move |token, args, payload| {
        let piece = |&(at, len): &(usize, usize)| {
            // SAFETY: the range is in the segment, and its writer has finished.
            unsafe { std::slice::from_raw_parts((home + at) as *const u8, len) }
        };
        assert_same(
            &REMOTE.each_ref().map(piece).concat(),
            &pattern(token.source() + args[0], LEN),
        );
        assert_eq!(payload, b"done");
        noticed.fetch_add(1, SeqCst);
    });
    for (turn, (to, _)) in (1..).zip(job.pairings()) {
        let (source, mut back) = (pattern(job.rank + turn, LEN), vec![0u8; LEN]);
        let remote = REMOTE.iter().map(|&(at, len)| Piece { address: job.address(to, at), len });
        let cut = |base: usize, len| {
            (0..LEN).step_by(len).map(move |at| Piece { address: base + at, len })
        };
        let notice = Message { handler: on_notice, args: &[turn], payload: Some(b"done") };
        let (from, into) =
            (cut(source.as_ptr() as usize, 10_500), cut(back.as_mut_ptr() as usize, 70));
        let mut done = Event::new();
        // SAFETY: the pieces lie in buffers that last until the waits end.
        unsafe {
            runtime
                .put_vector(
                    to.into(),
                    remote.clone(),
                    from,
                    Some(notice),
                    Completion::new(&mut done),
                )
                .unwrap();
            runtime.wait(&done).unwrap();
            runtime.get_vector(into, to.into(), remote, Completion::new(&mut done)).unwrap();
            runtime.wait(&done).unwrap();
        }
        assert_same(&back, &source);
        job.wait_for(noticed, turn.into());
        job.barrier();
    }
}

/// Segments on further endpoints, of the runtime's memory and the client's.
pub fn endpoints(job: &Job) {
    const LEN: usize = 300_000;
    let runtime = job.runtime;
    let mut memory = vec![0u8; LEN];
    // SAFETY: the memory is left alone until the segment is destroyed.
    let adopted = unsafe { runtime.adopt_segment(memory.as_mut_ptr(), LEN) };
    for (segment, is_created) in
        [(runtime.create_segment(LEN).unwrap(), true), (adopted.unwrap(), false)]
    {
        let endpoint = runtime.create_endpoint().unwrap();
        let at = |rank: Rank| Location { rank, endpoint };
        assert_eq!(runtime.segment(at(job.next())), None);
        runtime.bind_segment(endpoint, &segment).unwrap();
        runtime.publish(runtime.world(), &[endpoint]).unwrap();
        for (to, _) in job.pairings() {
            let view = runtime.segment(at(to)).unwrap();
            let (base, is_near) = (view.base, runtime.neighbours().contains(&to));
            assert_eq!(view.local != 0, to == job.rank || (is_created && is_near));
            for len in [8, 5000, LEN] {
                let (data, mut back) = (pattern(job.rank, len), vec![0; len]);
                // SAFETY: the buffers outlast the calls.
                unsafe {
                    runtime.put_blocking(at(to), base, data.as_ptr(), len).unwrap();
                    runtime.get_blocking(back.as_mut_ptr(), at(to), base, len).unwrap();
                }
                assert_same(&back, &data);
            }
            job.barrier();
        }
        // SAFETY: every rank has passed the barrier after its last use.
        unsafe { runtime.destroy_segment(segment) };
        assert_eq!(runtime.segment(at(job.rank)), None);
    }
    let (_, last_writer) = *job.pairings().last().unwrap();
    assert_same(&memory, &pattern(last_writer, LEN));
}
