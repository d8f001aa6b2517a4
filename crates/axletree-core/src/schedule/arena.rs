//! Gives each block an offset, reusing the space of those that are dead.

use super::steps::{Arena, Place, Step, Steps};
use crate::Graph;
use crate::planner::{Planner, Slot};

pub(super) struct Offsets {
    /// Each block's place in its arena.
    pub(super) slots: Vec<Slot>,
    /// Each arena's buffer sizes.
    pub(super) sizes: Vec<Vec<usize>>,
    /// Whether each node's result is needed only within its run.
    pub(super) temporary: Vec<bool>,
}

/// A copy or a node: the unit of time for lifetimes.
struct Moment {
    step: usize,
    node: Option<usize>,
    blocks: Vec<usize>,
}

pub(super) fn lay_out(graph: &Graph, steps: &Steps, arenas: &[Arena]) -> Offsets {
    let moments = moments(steps);
    let mut last_use = vec![0; steps.blocks.len()];
    for (time, moment) in moments.iter().enumerate() {
        moment.blocks.iter().for_each(|&block| last_use[block] = time);
    }
    let mut planners: Vec<Planner> = arenas.iter().map(|arena| Planner::new(arena.memory.info())).collect();
    let allocate = |planners: &mut [Planner], block: usize| {
        let block = &steps.blocks[block];
        planners[block.arena].allocate(arenas[block.arena].memory.padded_size(&block.extent(graph, &graph.layouts)))
    };
    let is_input = |block: usize| arenas[steps.blocks[block].arena].device.is_none();
    let mut slots: Vec<Option<Slot>> =
        (0..steps.blocks.len()).map(|block| is_input(block).then(|| allocate(&mut planners, block))).collect();
    let mut released = vec![false; steps.blocks.len()];
    let mut temporary = vec![false; graph.nodes.len()];
    for (time, moment) in moments.iter().enumerate() {
        let dies = |block: usize| last_use[block] == time && !steps.blocks[block].kept;
        if let Some(node) = moment.node
            && let Some(&Place::Block(result)) = steps.places[node].last()
            && slots[result].is_none()
        {
            temporary[node] = !steps.blocks[result].kept && moments[last_use[result]].step == moment.step;
            if let Some(input) = overwritable(graph, steps, node, result).find(|&block| dies(block)) {
                slots[result] = slots[input];
                released[input] = true;
            }
        }
        for &block in &moment.blocks {
            slots[block].get_or_insert_with(|| allocate(&mut planners, block));
        }
        for &block in moment.blocks.iter().filter(|&&block| dies(block)) {
            if !std::mem::replace(&mut released[block], true) {
                planners[steps.blocks[block].arena].release(slots[block].unwrap_or_default());
            }
        }
    }
    let slots = slots.into_iter().map(Option::unwrap_or_default).collect();
    Offsets { slots, sizes: planners.into_iter().map(Planner::sizes).collect(), temporary }
}

fn moments(steps: &Steps) -> Vec<Moment> {
    let blocks = |places: &[Place]| {
        places.iter().filter_map(|place| if let Place::Block(block) = place { Some(*block) } else { None }).collect()
    };
    let mut moments = Vec::new();
    for (step, work) in steps.steps.iter().enumerate() {
        match work {
            Step::Copy(copy) => moments.push(Moment { step, node: None, blocks: blocks(&[copy.from, copy.to]) }),
            Step::Run { nodes, .. } => {
                moments.extend(nodes.clone().map(|node| Moment {
                    step,
                    node: Some(node),
                    blocks: blocks(&steps.places[node]),
                }));
            }
        }
    }
    moments
}

/// The input blocks that the node's result could lie exactly on.
fn overwritable<'a>(
    graph: &'a Graph,
    steps: &'a Steps,
    node: usize,
    result: usize,
) -> impl Iterator<Item = usize> + 'a {
    let (places, node) = (&steps.places[node], &graph.nodes[node]);
    let operands = move || node.inputs.iter().copied().zip(places).enumerate();
    operands().filter_map(move |(_, (value, place))| {
        let &Place::Block(block) = place else { return None };
        let suits = steps.blocks[block].arena == steps.blocks[result].arena
            && graph.is_whole(value)
            && graph.layouts[value].coincides_with(&graph.layouts[node.output])
            && operands().all(|(input, (other, at))| {
                // A broadcast input equals the result at the bounds at most, not at every size.
                let full_size = input == 0
                    || other == node.inputs[0]
                    || node.op.description().in_place == crate::description::InPlace::Any;
                at != place || (other == value && full_size && node.op.may_overwrite(input))
            });
        suits.then_some(block)
    })
}
