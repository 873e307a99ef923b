//! Several conduits in one process.

use gasline_conduit::{Channel, Pool};
use gasline_conduit_ibv::DRIVER;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Uid, setuid};

use super::{Job, pattern};
use crate::vm::guest;

#[test]
fn channels_work_at_once_on_one_segment_and_on_rails_of_their_own() {
    guest(|| {
        const LEN: usize = 100_000;
        let memory = Pool::new(1, 2 * LEN).unwrap();
        let base = memory.buffer(0) as usize;
        let work = |index: usize, mut job: Job| {
            let start = base as *mut u8;
            // SAFETY: the memory is dropped after the conduits.
            let far = unsafe { job.nodes[1].register(1, start, 2 * LEN) }.unwrap();
            for round in 0..10 {
                let data = pattern(10 * index + round, LEN);
                job.put(far.at(index * LEN), data.as_ptr(), LEN);
                job.send(0, 1, &data[..1000]);
                assert!(job.receive(1) == (0, data[..1000].to_vec()));
                assert!(far.read(index * LEN, LEN) == data);
            }
            let used = ["rail0_bytes", "rail1_bytes"].map(|name| job.nodes[0].count(name) > 0);
            assert_eq!(used, [index == 0, index == 1]);
        };
        std::thread::scope(|scope| {
            for index in 0..2 {
                let job = Job::open_channel(&DRIVER, 2, false, Channel { index, count: 2 });
                scope.spawn(move || work(index, job));
            }
        });
    });
}

#[test]
fn limited_locked_memory_affords_one_channel() {
    guest(|| {
        let probe = || (DRIVER.probe)().map(|it| (it.nics, it.affordable_channels)).unwrap();
        assert_eq!(probe(), (2, usize::MAX));
        setrlimit(Resource::RLIMIT_MEMLOCK, 16 << 20, 16 << 20).unwrap();
        setuid(Uid::from_raw(65534)).unwrap();
        assert_eq!(probe(), (2, 1));
    });
}
