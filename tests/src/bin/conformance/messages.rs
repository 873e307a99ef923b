//! Active messages.

use std::sync::atomic::Ordering::SeqCst;

use gasline::Error;
use gasline::raw::{Completion, Event, Kind, Local, MAX_ARGS, MAX_MEDIUM, Message, Mode};

use crate::support::{Job, LENGTHS, SEGMENT, assert_same, counter, pattern, short};

fn args_of(rank: u32, count: usize) -> Vec<u32> {
    (0..count as u32).map(|index| (rank + 1).wrapping_mul(0x9E37_79B9) ^ index).collect()
}

/// Each number of arguments with each length, there and back.
pub fn every_shape(job: &Job) {
    let (runtime, rank, replies) = (job.runtime, job.rank, counter());
    let check = |origin, args: &[u32], payload: &[u8]| {
        assert_eq!(args, args_of(origin, args.len()));
        assert_same(payload, &pattern(origin, payload.len()));
        assert!(payload.is_empty() || payload.as_ptr().addr().is_multiple_of(16));
    };
    let on_reply = job.handler(move |token, args, payload| {
        assert!(!token.is_request());
        check(rank, args, payload);
        replies.fetch_add(1 + args.len() as u64 + payload.len() as u64, SeqCst);
    });
    let on_request = job.handler(move |token, args, payload| {
        check(token.source(), args, payload);
        let payload = (token.kind() == Kind::Medium).then_some(payload);
        runtime.reply(token, Message { handler: on_reply, args, payload }, Mode::Wait).unwrap();
    });
    let mut expected = 0;
    for (to, _) in job.pairings() {
        let mediums = LENGTHS.into_iter().filter(|len| *len <= MAX_MEDIUM).map(Some);
        for len in mediums.chain([None]) {
            let payload = len.map(|len| pattern(rank, len));
            for count in 0..=MAX_ARGS {
                let (args, payload) = (&args_of(rank, count), payload.as_deref());
                runtime
                    .request(to, Message { handler: on_request, args, payload }, Mode::Wait)
                    .unwrap();
                expected += (1 + count + len.unwrap_or(0)) as u64;
            }
        }
    }
    job.quiesce();
    assert_eq!(replies.load(SeqCst), expected);
}

/// One at a time, as a small reply may be written over its request: the handler still has the
/// request afterwards, and requests with a large reply or none may come between.
pub fn round_trips(job: &Job) {
    const NO_REPLY: u32 = u32::MAX;
    let (runtime, requests, replies) = (job.runtime, counter(), counter());
    let on_reply = job.handler(move |_, args, payload| {
        assert_same(payload, &pattern(!args[0], payload.len()));
        replies.fetch_add(1, SeqCst);
    });
    let on_request = job.handler(move |token, args, payload| {
        if args[1] != NO_REPLY {
            let (args, payload) = (&args[..1], Some(&pattern(!args[0], args[1] as usize)[..]));
            runtime.reply(token, Message { handler: on_reply, args, payload }, Mode::Wait).unwrap();
        }
        assert_same(payload, &pattern(args[0], 24));
        requests.fetch_add(1, SeqCst);
    });
    // Among neighbours, enough to go round a lane more than once.
    let turns = if runtime.neighbours().len() == job.size as usize { 2500 } else { 100 };
    let mut expected = 0;
    for turn in 1..=turns {
        let back = match turn % 500 {
            0 => NO_REPLY,
            350 => 3000,
            _ => turn % 33,
        };
        let (args, payload) = (&[turn, back], Some(&pattern(turn, 24)[..]));
        runtime
            .request(job.next(), Message { handler: on_request, args, payload }, Mode::Wait)
            .unwrap();
        expected += u64::from(back != NO_REPLY);
        job.wait_for(replies, expected);
    }
    job.quiesce();
    assert_eq!((requests.load(SeqCst), replies.load(SeqCst)), (turns.into(), expected));
}

/// The payload is in place when the handler runs, and the source is free when the call says so.
pub fn longs(job: &Job) {
    const BACK: usize = SEGMENT / 2 + 1;
    let (runtime, rank, replies) = (job.runtime, job.rank, counter());
    let home = job.address(rank, 0);
    let on_reply = job.handler(move |token, args, payload| {
        assert_eq!(token.kind(), Kind::Long);
        assert!(payload.is_empty() || payload.as_ptr().addr() == home + BACK);
        assert_same(payload, &pattern(args[0], args[1] as usize));
        replies.fetch_add(1, SeqCst);
    });
    let on_request = job.handler(move |token, args, payload| {
        assert_same(payload, &pattern(args[0], args[1] as usize));
        let address = runtime.attached_segments()[token.source() as usize].base + BACK;
        let mut copy = payload.to_vec();
        let message = Message { handler: on_reply, args, payload: Some(&copy) };
        // SAFETY: the requester keeps that range for this reply.
        unsafe { runtime.reply_long(token, message, address, Local::Now, Mode::Wait) }.unwrap();
        copy.fill(0);
        std::hint::black_box(copy);
    });
    let mut sent = 0;
    for (to, _) in job.pairings() {
        for (turn, len) in LENGTHS.into_iter().enumerate() {
            sent += 1;
            let (mut payload, mut read) = (pattern(sent + rank, len), Event::new());
            let args = &[sent + rank, len as u32];
            let message = Message { handler: on_request, args, payload: Some(&payload) };
            let local = if turn % 2 == 0 { Local::Now } else { Local::Event(&mut read) };
            // SAFETY: the payload lasts until the wait ends, and no other rank writes that range.
            unsafe { runtime.request_long(to, message, job.address(to, 3), local, Mode::Wait) }
                .unwrap();
            runtime.wait(&read).unwrap();
            payload.fill(0);
            job.wait_for(replies, sent.into());
            std::hint::black_box(payload);
        }
        job.barrier();
    }
}

/// Prepare, then commit less or cancel, for requests and replies.
pub fn prepared(job: &Job) {
    let (runtime, replies) = (job.runtime, counter());
    let on_reply = job.handler(move |_, args, payload| {
        assert_same(payload, &pattern(args[0], args[1] as usize));
        replies.fetch_add(1, SeqCst);
    });
    let on_request = job.handler(move |token, args, payload| {
        drop(runtime.prepare_reply(token, 2, (1, 100), Mode::Wait).unwrap());
        let mut reply =
            runtime.prepare_reply(token, 2, (payload.len(), MAX_MEDIUM), Mode::Wait).unwrap();
        reply.payload()[..payload.len()].copy_from_slice(payload);
        reply.commit(on_reply, args, payload.len()).unwrap();
    });
    let mut sent = 0;
    for (to, _) in job.pairings() {
        for len in LENGTHS.into_iter().filter(|len| *len <= MAX_MEDIUM).cycle().take(60) {
            let mut cancelled = runtime.prepare_request(to, 0, (500, 500), Mode::Wait).unwrap();
            cancelled.payload().fill(0xFF);
            assert!(matches!(runtime.poll(), Err(Error::WhilePrepared { .. })));
            drop(cancelled);

            sent += 1;
            let mode = if sent % 2 == 0 { Mode::Wait } else { Mode::Immediate };
            let mut request = loop {
                match runtime.prepare_request(to, 2, (len, len + 99), mode) {
                    Err(Error::WouldBlock) => _ = runtime.poll().unwrap(),
                    other => break other.unwrap(),
                }
            };
            assert!((len..=len + 99).contains(&request.payload().len()));
            request.payload()[..len].copy_from_slice(&pattern(sent, len));
            request.commit(on_request, &[sent, len as u32], len).unwrap();
        }
    }
    job.quiesce();
    assert_eq!(replies.load(SeqCst), sent.into());
}

/// While the target's handler is stuck, a try-send is soon refused, and nothing is lost.
pub fn try_send(job: &Job) {
    const GO: usize = 0;
    if job.size == 1 {
        return;
    }
    let (runtime, last, received, go) = (job.runtime, job.size - 1, counter(), job.word(GO));
    go.store(0, SeqCst);
    // No message can reach a rank whose polling threads are all stuck, so a file releases them.
    let name = std::env::var("GASLINE_TEST_JOB").unwrap_or_default();
    let stall = std::env::temp_dir().join(format!("gasline-stall-{name}"));
    if job.rank == 0 {
        std::fs::write(&stall, "").unwrap();
    }
    let (file, released) = (stall.clone(), std::sync::Once::new());
    let on_request = job.handler(move |_, _, _| {
        received.fetch_add(1, SeqCst);
        released.call_once(|| {
            while file.exists() {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        });
    });
    if job.rank == 0 {
        let message = short(on_request, &[0; 16]);
        let request = || runtime.request(last, message, Mode::Immediate);
        let notice = || {
            let (mut done, none) = (Event::new(), std::iter::empty());
            let completion =
                Completion { done: &mut done, local: Local::Now, mode: Mode::Immediate };
            // SAFETY: there are no pieces.
            unsafe {
                runtime.put_vector(last.into(), none.clone(), none, Some(message), completion)
            }
        };
        let until_refused = |send: &dyn Fn() -> gasline::Result<()>| {
            let is_sent =
                |_: &u32| send().inspect_err(|error| assert_eq!(*error, Error::WouldBlock)).is_ok();
            let sent = (0..2_000_000).take_while(is_sent).count();
            assert!(sent < 2_000_000, "it is never refused");
            sent as u64
        };
        let sent = until_refused(&request) + until_refused(&notice);
        std::fs::remove_file(stall).unwrap();
        job.put(last, GO, &sent.to_ne_bytes());
    }
    job.quiesce();
    assert_eq!(received.load(SeqCst), go.load(SeqCst));
}
