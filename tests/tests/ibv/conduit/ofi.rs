//! The ofi conduit on `verbs;ofi_rxm`, which needs the same devices.

use std::time::Duration;

use gasline_conduit::Channel;
use gasline_conduit_ofi::DRIVER;
use nix::libc;

use super::{Job, pattern};
use crate::vm::{guest, set};

fn choose_verbs() {
    set("FI_PROVIDER", "verbs;ofi_rxm");
    set("FI_UNIVERSE_SIZE", "2");
}

#[test]
fn closing_with_an_unread_message_uses_no_freed_memory() {
    guest(|| {
        choose_verbs();
        let mut job = Job::open_channel(&DRIVER, 2, false, Channel::ONLY);
        job.send(0, 1, b"read");
        job.receive(1);
        job.send(0, 1, b"unread");
        std::thread::sleep(Duration::from_millis(200));
        // SAFETY: this only makes the allocator overwrite what is freed.
        assert_eq!(unsafe { libc::mallopt(libc::M_PERTURB, 0xa5) }, 1);
        job.nodes[1].conduit.close();
        assert!(job.nodes[1].conduit.rdma().is_none());
    });
}

#[test]
fn channels_take_turns_on_the_devices() {
    guest(|| {
        choose_verbs();
        let probe = (DRIVER.probe)().unwrap();
        assert_eq!((probe.nics, probe.affordable_channels), (2, 2));
        let packets = |device: usize| -> u64 {
            let path = format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/sent_pkts");
            // The kernel caches the count for 10 ms.
            std::thread::sleep(Duration::from_millis(50));
            std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
        };
        let used = [0, 1].map(|index| {
            let mut job = Job::open_channel(&DRIVER, 2, false, Channel { index, count: 2 });
            let (far, data) = (job.segment(1, 300_000), pattern(index, 300_000));
            let before = [0, 1].map(packets);
            job.put(far.at(0), data.as_ptr(), data.len());
            assert!(far.read(0, data.len()) == data);
            [0, 1].map(|device| packets(device) > before[device] + 50)
        });
        assert!(used[0][0] != used[0][1] && used[1] == used[0].map(|it| !it), "{used:?}");
    });
}
