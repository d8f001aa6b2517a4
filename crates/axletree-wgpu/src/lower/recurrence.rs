//! The gated delta net and Mamba's scan.

use axletree_core::Op;

use super::{Launch, Piece};
use crate::kernel::Template;

const WORKERS: usize = 64;
const LARGEST_TEAM: usize = 32;
/// A worker keeps this many entries of a state's row, unless even the largest team needs more.
const ENTRIES: usize = 8;
/// Beyond this, a row would not fit a team's registers.
pub(super) const MAX_KEYS: usize = 32 * LARGEST_TEAM;

pub(super) fn launch(piece: &Piece, snapshots: u32) -> Launch {
    // The scan's x, A, B and C play the parts of the values, gate, keys and queries.
    let is_scan = matches!(piece.op, Op::SsmScan { .. });
    let names = if is_scan { ["state", "v", "dt", "gate", "k", "q"] } else { ["q", "k", "v", "gate", "beta", "state"] };
    let keys = piece.inputs[0].layout.shape()[0];
    let [values, heads, _, sequences] = piece.inputs[if is_scan { 1 } else { 2 }].layout.shape();
    let team = keys.div_ceil(ENTRIES).next_power_of_two().min(LARGEST_TEAM);
    let launch =
        Launch::new(Template::Recurrence, WORKERS as u32, (values * heads * sequences).div_ceil(WORKERS / team));
    let launch = (names.into_iter().zip(&piece.inputs))
        .fold(launch, |launch, (name, input)| launch.reads(name, input))
        .writes(&piece.output)
        .slower(16)
        .count("team", team)
        .count("snapshots", snapshots as usize)
        .constant("entries", keys.div_ceil(team).max(ENTRIES));
    if is_scan { launch.ids(piece) } else { launch }
}
