//! Large strided and vector transfers that may not wait go on by themselves, as room comes.

use super::*;
use crate::raw::{Completion, Event, Mode, Piece, Strided};

fn immediate(done: &mut Event) -> Completion<'_> {
    Completion { mode: Mode::Immediate, ..Completion::new(done) }
}

#[test]
fn they_arrive_whole_though_their_lists_are_gone() {
    const LEN: usize = 700_000;
    for seed in 0..18 {
        Job { pshm_size: 1, ..Job::random(seed) }.run(move |node| {
            let runtime = node.runtime;
            let next = (node.rank + 1) % node.job.ranks;
            let element = [200, 280, 10_000][seed as usize % 3];
            let mut sent = pattern(node.rank, LEN);
            let mut back = vec![0u8; LEN];
            let mut done = Event::new();
            let block = Strided {
                local: sent.as_mut_ptr(),
                local_strides: &[element as isize],
                address: node.address(next, 0),
                remote_strides: &[2 * element as isize],
                element,
                counts: &[LEN / element],
            };
            // SAFETY: the buffers outlast the waits, and only this rank uses the remote range.
            let mut put =
                || unsafe { runtime.put_strided(next.into(), &block, None, immediate(&mut done)) };
            runtime.wait_until(|| put().is_ok()).unwrap();
            runtime.wait(&done).unwrap();

            let piece = |at| Piece { address: node.address(next, 2 * at), len: element };
            let remote = Vec::from_iter((0..LEN).step_by(element).map(piece));
            let local = std::iter::once(Piece { address: back.as_mut_ptr() as usize, len: LEN });
            // SAFETY: as above.
            let mut get = || unsafe {
                runtime.get_vector(
                    local.clone(),
                    next.into(),
                    remote.iter().copied(),
                    immediate(&mut done),
                )
            };
            runtime.wait_until(|| get().is_ok()).unwrap();
            drop(remote);
            if node.job.progress != Progress::Off {
                node.compute_until(|| done.is_done());
            }
            runtime.wait(&done).unwrap();
            assert!(back == sent);
        });
    }
}
