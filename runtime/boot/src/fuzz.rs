//! Gives this crate's parsers arbitrary input, for `cargo fuzz` and for property tests.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

#[cfg(fuzzing)]
pub use crate::job::pmi_replies;
#[cfg(fuzzing)]
pub use crate::launch::host_lists;
use crate::link::{Inbox, Wire};

/// A socket whose peer has sent `bytes`, or as many as any socket holds, and has hung up.
pub(crate) fn socket_with(bytes: &[u8]) -> OwnedFd {
    let (near, mut far) = UnixStream::pair().expect("a socket");
    far.write_all(&bytes[..bytes.len().min(32 << 10)]).expect("room in the socket");
    near.into()
}

/// Reads `bytes` as a `T`. What is accepted must mean the same once it is encoded again.
pub(crate) fn decoded<T: Wire + PartialEq>(bytes: &[u8]) -> Option<T> {
    T::decode(bytes)
        .inspect(|message| assert!(T::decode(&message.encode()).as_ref() == Some(message)))
}

/// Reads `bytes` as every message between ranks, agents and launchers, and as a stream of them.
pub fn launcher_messages(bytes: &[u8]) {
    decoded::<crate::message::Notice>(bytes);
    crate::launch::agent_messages(bytes);
    crate::job::router_messages(bytes);
    let mut inbox = Inbox::new(socket_with(bytes));
    while inbox.fill() {}
    let most = bytes.len() / 4;
    let messages = std::iter::from_fn(|| inbox.message::<crate::message::Request>().ok()?);
    assert!(messages.take(most + 1).count() <= most);
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_launcher_message_is_read_or_refused(
            bytes in vec(prop_oneof![8 => Just(0), 3 => 1..10u8, 1 => any::<u8>()], 0..24),
        ) {
            super::launcher_messages(&bytes);
        }

        #[test]
        fn any_pmi_replies_are_read_or_refused(
            greeting in "(cmd=response_to_init\ncmd=maxes vallen_max=[0-9]{1,4}\ncmd=my_kvsname kvsname=k\n)?",
            replies in "(cmd=(put_result|barrier_out|get_result)[ \n]|rc=-?[01] |value=[em]?|[0-9a-g]{1,3}|\n|.){0,20}",
        ) {
            crate::job::pmi_replies((greeting + &replies).as_bytes());
        }

        #[test]
        fn any_list_of_hosts_is_placed_or_refused(
            text in "([a-c\\[\\]:%0-2 ,;/#=\r\n-]|n\\[1-3\\]| slots=| max-slots=| user=|\\(x2\\)){0,16}",
        ) {
            crate::launch::host_lists(text.as_bytes());
        }
    }
}
