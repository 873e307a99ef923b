//! Mistakes, each of which gets an error that names the call and the values.

use std::sync::atomic::Ordering::SeqCst;

use gasline::raw::{
    AtomicOp, AtomicType, Completion, Event, Local, Location, MAX_MEDIUM, Message, Mode, Strided,
};

use crate::atomics::add;
use crate::support::{Job, SEGMENT, counter, short};

pub const EXPECTED_PANIC: &str = "a deliberate panic";

#[track_caller]
fn refused<T>(result: gasline::Result<T>, parts: &[&str]) {
    let text = result.err().expect("the call is refused").to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}

pub fn refusals(job: &Job) {
    let (runtime, to, checked) = (job.runtime, job.next(), counter());
    let on_reply = job.handler(move |token, _, _| {
        refused(runtime.reply(token, short(0, &[]), Mode::Wait), &["only a request"]);
        checked.fetch_add(1, SeqCst);
    });
    let base = job.address(to, 0);
    let on_request = job.handler(move |token, _, _| {
        refused(runtime.barrier_blocking(runtime.world()), &["barrier", "inside a handler"]);
        refused(runtime.request(0, short(0, &[]), Mode::Wait), &["request", "inside a handler"]);
        refused(runtime.wait_until(|| false), &["wait", "inside a handler"]);
        // SAFETY: it is refused.
        refused(
            unsafe { runtime.put_blocking(to.into(), base, &0, 1) },
            &["put", "inside a handler"],
        );
        runtime.reply(token, short(on_reply, &[]), Mode::Wait).unwrap();
        refused(runtime.reply(token, short(on_reply, &[]), Mode::Wait), &["second reply"]);
    });
    runtime.request(to, short(on_request, &[]), Mode::Wait).unwrap();
    job.wait_for(checked, 1);

    let beyond = format!("rank {} is out of range", job.size);
    refused(runtime.request(job.size, short(0, &[]), Mode::Wait), &["request", &beyond]);
    refused(runtime.request(to, short(0, &[0; 17]), Mode::Wait), &["17 arguments"]);
    let mut large = vec![0; MAX_MEDIUM + 1];
    let message = Message { handler: 0, args: &[], payload: Some(&large) };
    refused(runtime.request(to, message, Mode::Wait), &["65537 bytes", "65536"]);
    refused(runtime.attach(4096), &["segment already"]);

    let (mut done, end) = (Event::new(), base + SEGMENT);
    let domain = runtime.atomic_domain(AtomicType::U64, &[AtomicOp::Add]).unwrap();
    // SAFETY: every call is refused before it touches memory.
    unsafe {
        refused(
            runtime.request_long(to, message, end - 8, Local::Now, Mode::Wait),
            &["Long", "outside"],
        );
        let local = large.as_mut_ptr();
        for (address, len) in
            [(base - 1, 8), (end - 7, 8), (end, 1), (base + 8, usize::MAX), (0, 8)]
        {
            let values = format!("{len} bytes at address {address:#x}");
            refused(runtime.put_blocking(to.into(), address, local, len), &["put", &values]);
            refused(runtime.get_blocking(local, to.into(), address, len), &["get", &values]);
        }
        refused(runtime.put_blocking(job.size.into(), base, local, 8), &["put", &beyond]);
        refused(
            runtime.get_blocking(local, Location { rank: to, endpoint: 999 }, base, 8),
            &["endpoint 999"],
        );
        for (address, why) in [(end, "outside"), (base + 4, "not aligned")] {
            let completion = Completion::new(&mut done);
            refused(
                runtime.atomic(domain, (to.into(), address), add(1), local, completion),
                &["atomic", why],
            );
        }
        for stride in [-8, SEGMENT as isize, isize::MAX] {
            let (local_strides, remote_strides) = (&[8], &[stride]);
            let block = Strided {
                local,
                local_strides,
                address: base,
                remote_strides,
                element: 8,
                counts: &[4],
            };
            refused(
                runtime.put_strided(to.into(), &block, None, Completion::new(&mut done)),
                &["strided put", "outside"],
            );
        }
        refused(
            runtime.broadcast(runtime.world(), job.size, (local, local), 8, &mut done),
            &["broadcast", &beyond],
        );
    }
    assert!(done.is_done());
}

pub fn unregistered_handler(job: &Job) {
    if job.rank == 0 {
        job.runtime.request(job.next(), short(201, &[]), Mode::Wait).unwrap();
    }
}

pub fn mismatched_collectives(job: &Job) {
    if job.rank == 0 {
        job.runtime.allgather_values(job.runtime.world(), &[0u64]).unwrap();
    }
}

/// Rank 1 receives a broadcast, and so sends nothing, where rank 0 calls a barrier.
fn receive_alone(job: &Job, then: impl FnOnce(&Event)) {
    if job.rank == 1 {
        let (word, mut done) = (Box::leak(Box::new([0; 8])).as_mut_ptr(), Event::new());
        // SAFETY: the buffer lasts for ever.
        unsafe { job.runtime.broadcast(job.runtime.world(), 0, (word, word), 8, &mut done) }
            .unwrap();
        then(&done);
    }
}

pub fn mismatch_while_waiting(job: &Job) {
    receive_alone(job, |done| job.runtime.wait(done).unwrap());
}

pub fn mismatch_while_polling(job: &Job) {
    receive_alone(job, |done| {
        while !done.is_done() {
            job.runtime.poll().unwrap();
        }
    });
}

pub fn mismatch_before_a_barrier(job: &Job) {
    receive_alone(job, |_| ());
}

pub fn panicking_handler(job: &Job) {
    let handler = job.handler(|_, _, _| panic!("{EXPECTED_PANIC}"));
    if job.rank == 0 {
        job.runtime.request(job.next(), short(handler, &[]), Mode::Wait).unwrap();
    }
}
