//! Bounds the work in a command buffer, which a driver abandons if it keeps the GPU from the display for too long.

use std::ops::Range;

/// The GPU starts on one command buffer while the next is recorded, and a run can be cancelled between them.
const BATCH_DISPATCHES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pace {
    /// The most that a command buffer should cost, in a tiled product's operations.
    pub(crate) cost: u64,
    /// Fewer groups than this would leave part of the GPU idle, and end no sooner.
    pub(crate) least_groups: u32,
}

impl Pace {
    /// Each class of GPU gets about a tenth of a second of its slower members' arithmetic, or less.
    pub(crate) fn of(is_discrete: bool, has_matrices: bool) -> Pace {
        match (is_discrete, has_matrices) {
            (true, true) => Pace { cost: 1 << 38, least_groups: 512 },
            (true, false) | (false, true) => Pace { cost: 1 << 36, least_groups: 128 },
            (false, false) => Pace { cost: 1 << 33, least_groups: 32 },
        }
    }

    /// Cuts a launch into ranges of its groups, each with its cost.
    pub(crate) fn parts(self, groups: u32, cost: u64) -> impl Iterator<Item = (Range<u32>, u64)> {
        let count = cost.div_ceil(self.cost).min((groups / self.least_groups).into()).max(1);
        let edge = move |part: u64| (u64::from(groups) * part / count) as u32;
        (0..count).map(move |part| (edge(part)..edge(part + 1), cost / count))
    }

    /// The dispatches of each command buffer. Also says whether cost closed any, so that the run is a long one.
    pub(crate) fn batches(self, costs: impl IntoIterator<Item = u64>) -> (Vec<Range<usize>>, bool) {
        let (mut batches, mut spent, mut is_heavy) = (Vec::<Range<usize>>::new(), 0u64, false);
        for (index, cost) in costs.into_iter().enumerate() {
            spent = spent.saturating_add(cost);
            is_heavy |= spent > self.cost;
            match batches.last_mut().filter(|batch| spent <= self.cost && batch.len() < BATCH_DISPATCHES) {
                Some(batch) => batch.end += 1,
                None => {
                    batches.push(index..index + 1);
                    spent = cost;
                }
            }
        }
        (batches, is_heavy)
    }
}
