//! Times a session's ops and copies.

use std::ops::Range;
use std::time::Instant;

use super::Plan;
use super::instance::{Action, Resources};
use crate::order::lock;
use crate::{Node, Result, RunOptions};

/// One op, fused group, run or copy, and when it happened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// The device that did it.
    pub device: String,
    /// The op with its first input's type, such as `matmul Q8_0`; `run` if the backend times no ops; or `transfer`.
    pub name: String,
    /// The graph's label for the node, or the copied tensor's name.
    pub label: String,
    /// Whether it is a copy between devices.
    pub is_copy: bool,
    /// When it started and ended.
    pub time: Range<Instant>,
    /// The bytes that it had to move.
    pub bytes: u64,
    /// The arithmetic that it had to do.
    pub operations: u64,
}

pub(super) fn time(
    action: &Action,
    plan: &Plan,
    resources: &Resources,
    options: &RunOptions,
    events: &mut Vec<Event>,
) -> Result<()> {
    let (options, start) = (options.timed(), Instant::now());
    action.start(resources, &options)?;
    resources.synchronize()?;
    let time = start..Instant::now();
    let transfer = |device: usize, storage: usize, bytes: usize| Event {
        device: plan.devices[device].name().into(),
        name: "transfer".into(),
        label: plan.graph.storages[storage].name.to_string(),
        is_copy: true,
        time: time.clone(),
        bytes: bytes as u64,
        operations: 0,
    };
    match action {
        Action::Copy { device, to, storage, .. } => events.push(transfer(*device, *storage, to.layout().size())),
        Action::CopyChosen { device, storage, .. } => {
            events.push(transfer(*device, *storage, lock(&resources.chooser).copied));
        }
        Action::Run { device, executable, first_node } => {
            let all = executable.program().nodes();
            let event = |(range, time): (Range<usize>, _)| {
                let nodes = all.get(range.clone())?;
                // A fused group goes by the name of its heaviest node.
                let main = nodes.iter().max_by_key(|node| node.operations())?;
                Some(Event {
                    device: plan.devices[*device].name().into(),
                    name: format!("{} {}", main.op().name(), main.inputs()[0].layout.dtype()),
                    label: plan.graph.nodes[first_node + range.start].label.to_string(),
                    is_copy: false,
                    time,
                    bytes: nodes.iter().map(Node::bytes_moved).sum(),
                    operations: nodes.iter().map(Node::operations).sum(),
                })
            };
            let timings = options.take_timings();
            if timings.is_empty() {
                events.extend(event((0..all.len(), time)).map(|whole| Event { name: "run".into(), ..whole }));
            }
            events.extend(timings.into_iter().filter_map(event));
        }
    }
    Ok(())
}
