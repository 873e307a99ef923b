//! Reads arbitrary bytes as what a launcher and its agents tell each other.

use super::protocol::{Down, Up};
use super::route::Share;
use super::slurm;
use crate::fuzz::decoded;

/// Takes `bytes` as an order, as an answer, and as a line from `srun`.
pub fn agent_messages(bytes: &[u8]) {
    if let Some(Down::Start { plan, places }) = decoded(bytes) {
        for place in &places {
            Share::of(&plan, place);
            plan.program_of(place.ranks().end);
        }
    }
    if let Some(piece) = slurm::decode(bytes) {
        decoded::<Up>(&piece.bytes);
    }
    if let Some(message) = decoded::<Up>(bytes) {
        let lines = slurm::encode(0, &message);
        let pieces = lines.split_inclusive(|byte| *byte == b'\n').filter_map(slurm::decode);
        assert_eq!(decoded(&Vec::from_iter(pieces.flat_map(|piece| piece.bytes))), Some(message));
    }
}

#[test]
fn a_plan_with_more_ranks_than_can_be_counted_is_survived() {
    use super::protocol::{Place, Plan, Program};
    use crate::link::Wire;
    let programs = [1, u32::MAX].map(|ranks| Program { ranks, ..Program::default() }).into();
    let plan = Plan { programs, ..Plan::default() }.into();
    let places = vec![Place { rank_count: 1, ..Place::default() }];
    agent_messages(&Down::Start { plan, places }.encode());
}
