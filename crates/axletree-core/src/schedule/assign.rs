//! Chooses each node's device.

use std::ops::Range;

use crate::graph::StorageKind;
use crate::{BufferType, Device, Error, ErrorKind, Graph, Layout, Node, Result, Support};

/// A node that does not run where it should have.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fallback {
    /// The graph's [label](Graph::label) for it.
    pub label: String,
    /// The op, with its operands' types and largest shapes.
    pub node: Node,
    /// Where it should have run.
    pub preferred: Device,
    /// Where it runs.
    pub actual: Device,
    /// The backend's reason.
    pub reason: String,
}

impl std::fmt::Display for Fallback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Fallback { label, node, preferred, actual, reason } = self;
        let gap = if label.is_empty() { "" } else { " " };
        write!(f, "{label}{gap}{node} runs on {}, not {}: {reason}", actual.name(), preferred.name())
    }
}

pub(super) struct Assignment {
    /// Each node's index in the list of devices.
    pub(super) devices: Vec<usize>,
    pub(super) fallbacks: Vec<Fallback>,
    /// The nodes that a better device took from the host.
    pub(super) borrowed: Vec<usize>,
}

/// The device that owns some memory, or else the best one that can use it.
pub(super) fn home(devices: &[Device], memory: &BufferType, layout: &Layout) -> Option<usize> {
    let owner = devices.iter().position(|device| device.buffer_types().contains(memory));
    owner.or_else(|| devices.iter().position(|device| device.can_use(memory, layout)))
}

pub(super) struct Assigner<'a> {
    pub(super) graph: &'a Graph,
    pub(super) devices: &'a [Device],
    /// The graph's nodes at the upper bounds.
    pub(super) nodes: &'a [Node],
}

impl Assigner<'_> {
    pub(super) fn assign(&self, may_borrow: bool) -> Result<Assignment> {
        let mut anchors: Vec<Option<usize>> = (0..self.nodes.len()).map(|node| self.anchor(node)).collect();
        let mut borrowed = Vec::new();
        for (node, anchor) in anchors.iter_mut().enumerate().filter(|_| may_borrow) {
            if let Some(borrower) = anchor.and_then(|home| self.borrower(node, home)) {
                *anchor = Some(borrower);
                borrowed.push(node);
            }
        }
        let preferred = self.fill_gaps(&anchors);
        let mut devices = preferred.clone();
        let mut reasons = vec![None; devices.len()];
        for node in 0..devices.len() {
            if let Some(reason) = self.refusal(node, preferred[node]) {
                devices[node] = self.substitute(node, &devices)?;
                reasons[node] = Some(reason);
            }
        }
        self.absorb_light_runs(&anchors, &mut devices);
        let moved = reasons.into_iter().enumerate().filter(|&(node, _)| devices[node] != preferred[node]);
        let fallback = |(node, reason): (usize, Option<String>)| Fallback {
            label: self.graph.nodes[node].label.to_string(),
            node: self.nodes[node].clone(),
            preferred: self.devices[preferred[node]].clone(),
            actual: self.devices[devices[node]].clone(),
            reason: reason.unwrap_or_else(|| "its neighbours run there, and moving it would cost more".into()),
        };
        Ok(Assignment { fallbacks: moved.map(fallback).collect(), devices, borrowed })
    }

    /// The stored tensor that ties a node down: what it writes, or else the largest that it reads.
    fn anchoring_value(&self, node: usize) -> Option<(usize, &BufferType)> {
        let (graph, node) = (self.graph, &self.graph.nodes[node]);
        let stored = |&value: &usize| Some((value, graph.stored_in(value)?));
        let weight = |&(value, _): &(usize, _)| (graph.layouts[value].is_weights(), graph.layouts[value].size());
        stored(&node.output).or_else(|| node.inputs.iter().filter_map(stored).max_by_key(weight))
    }

    fn anchor(&self, node: usize) -> Option<usize> {
        let (value, memory) = self.anchoring_value(node)?;
        home(self.devices, memory, &self.graph.layouts[value])
    }

    fn borrower(&self, node: usize, home: usize) -> Option<usize> {
        let (value, memory) = self.anchoring_value(node)?;
        let lendable = memory.info().is_host && value != self.graph.nodes[node].output;
        (0..home).filter(|_| lendable).find(|&device| {
            self.devices[device].supports(&self.nodes[node]) == Support::Offload
                && self.oversize(node, device).is_none()
        })
    }

    /// Gives the nodes between two anchors to one side or the other, cutting where the fewest bytes are live.
    fn fill_gaps(&self, anchors: &[Option<usize>]) -> Vec<usize> {
        let live = self.live_bytes();
        let mut devices = Vec::with_capacity(anchors.len());
        for (node, after) in anchors.iter().enumerate().filter_map(|(node, anchor)| Some((node, (*anchor)?))) {
            if let Some(&before) = devices.last().filter(|&&before| before != after) {
                let gap = devices.len()..node;
                // Heavy nodes, and ties, go to the better device.
                let cut = if before < after {
                    let first = gap.clone().rfind(|&node| self.is_heavy(node)).map_or(gap.start, |heavy| heavy + 1);
                    (first..=node).rev().min_by_key(|&cut| live[cut])
                } else {
                    let last = gap.clone().find(|&node| self.is_heavy(node)).unwrap_or(node);
                    (gap.start..=last).min_by_key(|&cut| live[cut])
                };
                devices.resize(cut.unwrap_or(node), before);
            }
            devices.resize(node + 1, after);
        }
        devices.resize(anchors.len(), devices.last().copied().unwrap_or(0));
        devices
    }

    /// The bytes of earlier results that are still needed just before each node.
    fn live_bytes(&self) -> Vec<i128> {
        let graph = self.graph;
        let mut spans: Vec<Option<Range<usize>>> = vec![None; graph.storages.len()];
        for (index, node) in graph.nodes.iter().enumerate() {
            for &input in &node.inputs {
                if let Some(span) = &mut spans[graph.storage_of[input]] {
                    span.end = index + 1;
                }
            }
            if matches!(graph.storage(node.output).kind, StorageKind::Temporary | StorageKind::Output) {
                spans[graph.storage_of[node.output]] = Some(index + 1..index + 1);
            }
        }
        let mut live = vec![0; graph.nodes.len() + 1];
        for (storage, span) in graph.storages.iter().zip(spans).filter_map(|(storage, span)| Some((storage, span?))) {
            let size = graph.layouts[storage.root].size() as i128;
            live[span.start] += size;
            live[span.end] -= size;
        }
        (1..live.len()).for_each(|node| live[node] += live[node - 1]);
        live
    }

    /// Another device for a declined node: a neighbour's if it will do, as that adds no run.
    fn substitute(&self, node: usize, devices: &[usize]) -> Result<usize> {
        let neighbours =
            [node.checked_sub(1), Some(node + 1)].into_iter().flatten().filter_map(|node| devices.get(node));
        let mut candidates = neighbours.copied().chain(0..self.devices.len());
        candidates.find(|&device| self.refusal(node, device).is_none()).ok_or_else(|| {
            let reason = |device| {
                Some(format!("{}: {}", self.devices.get(device).map(Device::name)?, self.refusal(node, device)?))
            };
            let reasons: Vec<String> = (0..self.devices.len()).filter_map(reason).collect();
            let message = format!("no device can run {} ({})", self.nodes[node], reasons.join("; "));
            let (error, label) = (Error::new(ErrorKind::Unsupported, message), &self.graph.nodes[node].label);
            if label.is_empty() { error } else { error.context(label) }
        })
    }

    /// Removes runs of light, unanchored nodes that only interrupt another device.
    fn absorb_light_runs(&self, anchors: &[Option<usize>], devices: &mut [usize]) {
        let mut start = 0;
        while start < devices.len() {
            let end = start + devices[start..].iter().take_while(|&&device| device == devices[start]).count();
            if let (Some(&around), Some(after)) = (devices[..start].last(), devices.get(end))
                && around == *after
                && (start..end)
                    .all(|node| anchors[node].is_none() && !self.is_heavy(node) && self.refusal(node, around).is_none())
            {
                devices[start..end].fill(around);
            }
            start = end;
        }
    }

    fn is_heavy(&self, node: usize) -> bool {
        self.nodes[node].op().description().cost.is_some()
    }

    fn refusal(&self, node: usize, device: usize) -> Option<String> {
        match self.devices[device].supports(&self.nodes[node]) {
            Support::No(reason) => Some(reason),
            _ => self.oversize(node, device),
        }
    }

    /// Names a tensor that the node would need in the device's arena, but that no buffer there can hold.
    fn oversize(&self, node: usize, device: usize) -> Option<String> {
        let (graph, node, device) = (self.graph, &self.graph.nodes[node], &self.devices[device]);
        let (memory, limit) = (device.buffer_type(), device.buffer_type().info().max_size);
        node.inputs.iter().chain([&node.output]).find_map(|&value| {
            let whole = &graph.layouts[graph.storage(value).root];
            let in_place = graph.stored_in(value).is_some_and(|stored| device.can_use(stored, whole));
            (!in_place && memory.padded_size(whole) > limit)
                .then(|| format!("{whole} is larger than its largest buffer, of {limit} bytes"))
        })
    }
}
