//! A decode step at a size that the session has seen allocates nothing in the core.

mod support;

use axletree_core::{Cancel, RunOptions};
use support::{LAYER_NODES, Transformer, idle_device};

#[test]
fn a_steady_step_allocates_nothing() {
    for count in [1, 3] {
        let devices: Vec<_> = (0..count).map(|_| idle_device()).collect();
        let model = Transformer::new(30, &devices).unwrap();
        let (mut session, options) = (model.start(&devices).unwrap(), RunOptions::new().cancel(Cancel::new()));
        session.set_strict_inputs(true);
        let runs = session.plan().route(&[]).unwrap().runs;
        assert_eq!((runs.len(), runs.iter().map(|(_, nodes)| nodes).sum()), (count, 30 * LAYER_NODES));

        let mut allocations = |steps| {
            allocation_counter::measure(|| (0..steps).for_each(|_| model.decode(&mut session, &options).unwrap()))
                .count_total
        };
        assert!(allocations(2) > 0);
        assert_eq!(allocations(100), 0, "on {count} devices");
    }
}
