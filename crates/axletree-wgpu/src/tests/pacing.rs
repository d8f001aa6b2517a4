//! Long launches and runs are cut by their cost.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Disguise, dispatches, on_device, passes, untested};
use crate::pace::Pace;

#[test]
fn one_long_attention_is_spread_over_command_buffers() {
    on_device(|| {
        let pace = Pace { cost: 1 << 24, least_groups: 2 };
        let device = untested(Disguise { pace: Some(pace), ..Disguise::default() }.settings());
        let (count, batches) = dispatches(&device, || passes(&device, &["attention/F16/long_prompt"]));
        // The case runs twice, and its attention costs 8 times 40 million operations.
        assert!(count >= 2 * 20 && batches >= 2 * 20, "{count} dispatches in {batches} command buffers");
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..ProptestConfig::default() })]

    #[test]
    fn parts_cover_every_group_once_and_are_cheap_or_as_small_as_is_useful(groups in 1..5000u32, cost in 0..1u64 << 20) {
        let (pace, mut next) = (Pace { cost: 1 << 14, least_groups: 32 }, 0);
        for (range, cost) in pace.parts(groups, cost) {
            prop_assert!(range.start == next && range.len() >= groups.min(32) as usize);
            prop_assert!(cost <= pace.cost || range.len() < 64);
            next = range.end;
        }
        prop_assert_eq!(next, groups);
    }

    #[test]
    fn a_command_buffer_is_within_the_cost_or_is_one_dispatch(costs in prop::collection::vec(0..150u64, 0..200), cost in 100..9000u64) {
        let (batches, is_heavy) = Pace { cost, least_groups: 1 }.batches(costs.iter().copied());
        prop_assert!(batches.iter().cloned().flatten().eq(0..costs.len()));
        prop_assert!(!is_heavy || costs.iter().sum::<u64>() > cost);
        for batch in batches {
            prop_assert!(batch.len() == 1 || (batch.len() <= 64 && costs[batch].iter().sum::<u64>() <= cost));
        }
    }
}
