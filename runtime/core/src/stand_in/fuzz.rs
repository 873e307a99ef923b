//! Gives a rank arbitrary control messages, for `cargo fuzz` and for a property test.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{LazyLock, Mutex};

use gasline_conduit::Queues;
use gasline_pshm::Invitation;

use crate::Rank;
use crate::collective::{Call, Collectives, Name, Team};
use crate::control::Control;
use crate::device::Devices;
use crate::event::Event;
use crate::memory::SegmentView;
use crate::platform::Platform;
use crate::sync::{leak, lock};
use crate::thread::{Context, Thread};
use crate::topology::Topology;
use crate::transport::Transport;
use crate::transport::net::fuzz::Guarded;
use crate::transport::net::{Limits, Network};

const PEER: Rank = 1;

/// Why the rank would have ended the job.
struct Refusal(String);

/// It unwinds, without the panic hook by which a fuzzer sees a crash.
struct Refuser;

impl Platform for Refuser {
    fn fatal(&self, reason: &str) -> ! {
        resume_unwind(Box::new(Refusal(reason.into())))
    }
}

/// Rank 0 of two, on a conduit that discards what it is given.
fn transport(segment: SegmentView) -> &'static Transport {
    let invitation = Invitation::new().expect("shared memory works");
    let addresses = vec![invitation.address()];
    let pshm = invitation.meet(addresses, 0).expect("shared memory works");
    let conduit = Box::new(Queues::discarding());
    let limits = Limits::new(2, 1);
    let network = Network {
        name: "stand-in",
        conduits: vec![conduit],
        native_atomics: 0,
        limits,
        pinning: Default::default(),
    };
    let transport = leak(Transport::new(Topology::new(0, &["a", "b"], 1), pshm, network, &Refuser));
    transport.regions.attach([segment, SegmentView { local: 0, ..segment }].into());
    transport
}

/// Lends `value` to `body` as if for ever.
///
/// # Safety
/// Nothing uses the reference after `body` has returned.
unsafe fn lend<T: 'static, R>(value: T, body: impl FnOnce(&'static T) -> R) -> R {
    // SAFETY: the caller's promise.
    body(unsafe { &*std::ptr::from_ref(&value) })
}

/// Takes `messages`, each a byte that chooses the topic and then its body, until one is refused.
/// The rank is waiting in a broadcast from their sender.
pub fn control_messages(messages: &[&[u8]]) {
    // A transport lasts for ever, so every call shares one. The layers above it are made afresh.
    static RANK: LazyLock<Mutex<(Guarded, &Transport)>> = LazyLock::new(|| {
        let mut segment = Guarded::new();
        let transport = transport(segment.view());
        Mutex::new((segment, transport))
    });
    let (segment, transport) = &*lock(&RANK);
    let mut landing = Guarded::new();
    let buffer = landing.view();
    let run = |control: &'static Control, collectives: &'static Collectives, devices| {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let to = (buffer.base + buffer.len - 8) as *mut u8;
            let call = Call::new(Name::Broadcast, PEER, 8);
            // SAFETY: the buffer outlasts the collectives.
            let started = unsafe {
                let world = Team::world(transport.topology);
                collectives.start(&world, call, None, &mut Event::new(), |plan| {
                    plan.broadcast(PEER, to, to, 8)
                })
            };
            started.expect("this thread is a client");
            messages.iter().for_each(|message| deliver(control, collectives, devices, message));
        }));
        // A refusal may have come from inside a collective, which counts as a handler.
        Thread::current().context.set(Context::Client);
        // The calls' wakers must run while the layers are still there.
        // Each message makes at most one call.
        (0..=messages.len() as u32)
            .for_each(|ticket| _ = control.calls.complete(ticket, PEER, Vec::new()));
        outcome
    };
    // SAFETY: the transport keeps wakers that refer to the layers only for gets, and as it is never
    // polled, none of those completes.
    let outcome = unsafe {
        lend(Control::new(transport), |control| {
            lend(Collectives::new(control, false), |collectives| {
                lend(Devices::new(control, true, false), |devices| {
                    run(control, collectives, devices)
                })
            })
        })
    };
    match outcome.map_err(|cause| cause.downcast::<Refusal>()) {
        Ok(()) => {}
        Err(Ok(refusal)) => assert!(refusal.0.contains("rank 1"), "{}", refusal.0),
        Err(Err(panic)) => resume_unwind(panic),
    }
    segment.check();
    landing.check();
}

fn deliver(
    control: &Control,
    collectives: &'static Collectives,
    devices: &'static Devices,
    message: &[u8],
) {
    let Some((topic, body)) = message.split_first() else { return };
    match topic % 5 {
        0 => collectives.receive_data(PEER, control.decode(PEER, body)),
        1 => collectives.receive_ready(PEER, control.decode(PEER, body)),
        2 => collectives.receive_credit(PEER, control.decode(PEER, body)),
        3 => control.receive_response(PEER, control.decode(PEER, body)),
        _ => devices.receive(PEER, control.decode(PEER, body)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Its fields are mostly small, and it may start as a step of the broadcast does.
    fn message() -> impl Strategy<Value = Vec<u8>> {
        let byte = prop_oneof![12 => Just(0), 3 => 1..10u8, 1 => any::<u8>()];
        (0..5u8, any::<bool>(), vec(byte, 0..80)).prop_map(|(topic, is_step, rest)| {
            let call = Call::new(Name::Broadcast, PEER, 8);
            let header = [&[0; 16], bytemuck::bytes_of(&call)].concat();
            [&[topic][..], if is_step { &header[..] } else { &[] }, &rest].concat()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_control_messages_are_taken_or_refused(all in vec(message(), 1..5)) {
            control_messages(&Vec::from_iter(all.iter().map(Vec::as_slice)));
        }
    }
}
