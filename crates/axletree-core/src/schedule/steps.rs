//! Cuts an assigned graph into runs, and adds the copies between them.

use std::collections::HashMap;
use std::ops::Range;

use super::assign::home;
use super::chosen;
use crate::graph::StorageKind;
use crate::{BufferType, Device, Graph, Layout, Node, Op, Operand};

/// A run that already borrows stored tensors ends before they pass this size, so that a device never has to hold
/// much more than the matrix in use and the next.
const BORROWED_BYTES_PER_RUN: usize = 64 << 10;

/// Where a storage's bytes are, or a copy of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Stored(usize),
    Block(usize),
}

/// Memory that a session allocates. Inputs and staging belong to no device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Arena {
    pub(super) device: Option<usize>,
    pub(super) memory: BufferType,
}

/// Room in an arena for one storage.
#[derive(Debug)]
pub(super) struct Block {
    pub(super) arena: usize,
    pub(super) storage: usize,
    /// The values through which it is used. Only bytes up to the end of the last are held.
    pub(super) views: Vec<usize>,
    /// Whether the host uses it between runs.
    pub(super) kept: bool,
    /// Whether it holds borrowed experts in the ordinary format, which reach it through pinned memory.
    pub(super) is_staged: bool,
}

impl Block {
    /// The contiguous tensor that holds every view.
    pub(super) fn extent(&self, graph: &Graph, layouts: &[Layout]) -> Layout {
        let whole = layouts[graph.storages[self.storage].root];
        let ends = self.views.iter().map(|&view| &layouts[view]).filter(|view| !view.is_empty());
        let end = ends.map(|view| view.offset() + view.size()).max().unwrap_or(0);
        let len = end / whole.dtype().block_bytes() * whole.dtype().block_len();
        if whole.is_weights() { whole } else { Layout::new(whole.dtype(), &[len]).unwrap_or(whole) }
    }
}

#[derive(Debug)]
pub(super) enum Step {
    Run { device: usize, nodes: Range<usize> },
    Copy(Copy),
}

#[derive(Debug)]
pub(super) struct Copy {
    /// The block whose extent is copied.
    pub(super) block: usize,
    pub(super) from: Place,
    pub(super) to: Place,
    /// The device whose stream copies.
    pub(super) device: usize,
    /// The source's device, when both ends are device memory and the copy may have to pass through the host.
    pub(super) peer: Option<usize>,
    /// Whether it serves the run after next, and goes on a second stream while its device does the next.
    pub(super) overlaps: bool,
    /// For a stack of experts: the ids that say which of them to copy, and their place.
    pub(super) chosen_by: Option<(usize, Place)>,
}

#[derive(Debug, Default)]
pub(super) struct Steps {
    pub(super) steps: Vec<Step>,
    pub(super) blocks: Vec<Block>,
    /// The places of each node's inputs, and last its result.
    pub(super) places: Vec<Vec<Place>>,
    /// Each storage's original.
    pub(super) origins: Vec<Place>,
}

#[derive(Default)]
struct Run {
    device: usize,
    nodes: Range<usize>,
    before: Vec<Copy>,
    write_back: Option<Copy>,
    borrowed_bytes: usize,
    writes_stored: bool,
    /// The ids by which its first node borrows experts.
    ids: Option<(usize, Place)>,
}

struct Cutter<'a> {
    graph: &'a Graph,
    devices: &'a [Device],
    arenas: &'a mut Vec<Arena>,
    cut: Steps,
    /// The block that holds a storage on a device, and how many writes to stored tensors it has seen.
    replicas: HashMap<(usize, usize), (usize, usize)>,
    stored_writes: usize,
}

/// The host memory that the devices copy from best, and that the host's own devices can still use.
pub(super) fn exchange_memory(devices: &[Device]) -> Option<&BufferType> {
    devices.iter().find_map(Device::pinned_buffer_type)
}

pub(super) fn cut(graph: &Graph, devices: &[Device], assigned: &[usize], arenas: &mut Vec<Arena>) -> Steps {
    let mut cutter =
        Cutter { graph, devices, arenas, cut: Steps::default(), replicas: HashMap::new(), stored_writes: 0 };
    for (index, storage) in graph.storages.iter().enumerate() {
        let origin = match storage.kind {
            StorageKind::Input => Place::Block(cutter.add_block(None, storage.root, true)),
            // A result's place is set by its node.
            _ => Place::Stored(index),
        };
        cutter.cut.origins.push(origin);
    }
    let mut runs: Vec<Run> = Vec::new();
    for (node, &device) in assigned.iter().enumerate() {
        let borrowed = cutter.borrowed_bytes(node, device);
        // The host reads the ids between two runs.
        let starts_run = cutter.borrows_experts(node, device);
        let fits = |run: &Run| {
            borrowed == 0 || run.borrowed_bytes == 0 || run.borrowed_bytes + borrowed <= BORROWED_BYTES_PER_RUN
        };
        let open = runs.pop_if(|run| run.device == device && run.write_back.is_none() && !starts_run && fits(run));
        let mut run = open.unwrap_or(Run { device, nodes: node..node, ..Run::default() });
        run.nodes.end += 1;
        run.borrowed_bytes += borrowed;
        cutter.place_node(node, &mut run);
        runs.push(run);
    }
    let mut runs = runs.into_iter().peekable();
    while let Some(run) = runs.next() {
        let is_ready = |copy: &mut Copy| cutter.is_ready_before(copy, &run);
        let mut ahead: Vec<Copy> =
            runs.peek_mut().into_iter().flat_map(|next| next.before.extract_if(.., is_ready)).collect();
        for copy in &mut ahead {
            copy.overlaps = copy.device == run.device && devices[run.device].info().asynchronous;
        }
        cutter.cut.steps.extend(run.before.into_iter().chain(ahead).map(Step::Copy));
        cutter.cut.steps.push(Step::Run { device: run.device, nodes: run.nodes });
        cutter.cut.steps.extend(run.write_back.map(Step::Copy));
    }
    cutter.cut
}

impl Cutter<'_> {
    fn place_node(&mut self, node: usize, run: &mut Run) {
        let borrows_experts = self.borrows_experts(node, run.device);
        let is_staged = borrows_experts && self.can_stage(node, run.device) == Some(true);
        let (graph, node) = (self.graph, &self.graph.nodes[node]);
        let whole = &node.inputs[usize::from(borrows_experts)..];
        let mut places: Vec<Place> = whole.iter().map(|&input| self.reach(input, run)).collect();
        if borrows_experts {
            // It is no replica, since another node may choose other experts.
            let block = self.add_block(Some(run.device), node.inputs[0], false);
            self.cut.blocks[block].is_staged = is_staged;
            let copy =
                self.copy(block, Place::Stored(graph.storage_of[node.inputs[0]]), Place::Block(block), run.device);
            run.before.push(Copy { chosen_by: Some((node.inputs[2], places[1])), ..copy });
            run.ids = Some((node.inputs[2], places[1]));
            places.insert(0, Place::Block(block));
        }
        let storage = graph.storage_of[node.output];
        let output = if graph.stored_in(node.output).is_some() {
            let place = self.reach(node.output, run);
            if let Place::Block(block) = place {
                run.write_back = Some(self.copy(block, place, Place::Stored(storage), run.device));
            }
            self.stored_writes += 1;
            run.writes_stored = true;
            place
        } else {
            let kept = matches!(graph.storages[storage].kind, StorageKind::Output);
            self.cut.origins[storage] = Place::Block(self.add_block(Some(run.device), node.output, kept));
            self.cut.origins[storage]
        };
        places.push(output);
        self.cut.places.push(places);
    }

    /// A place where the run's device can use the value, copied there if need be.
    fn reach(&mut self, value: usize, run: &mut Run) -> Place {
        let storage = self.graph.storage_of[value];
        let origin = self.cut.origins[storage];
        if self.can_use_origin(value, run.device) {
            return origin;
        }
        if let Some(block) = self.replica(value, run.device) {
            self.cut.blocks[block].views.push(value);
            return Place::Block(block);
        }
        let block = self.add_block(Some(run.device), value, false);
        self.replicas.insert((storage, run.device), (block, self.stored_writes));
        run.before.push(self.copy(block, origin, Place::Block(block), run.device));
        Place::Block(block)
    }

    fn can_use_origin(&self, value: usize, device: usize) -> bool {
        let origin = self.cut.origins[self.graph.storage_of[value]];
        self.devices[device].can_use(self.memory(origin), &self.graph.layouts[value])
    }

    fn replica(&self, value: usize, device: usize) -> Option<usize> {
        let &(block, writes) = self.replicas.get(&(self.graph.storage_of[value], device))?;
        // Stored tensors may alias each other, so any write makes all their copies stale.
        let can_change = self.graph.stored_in(value).is_some() && !self.graph.layouts[value].is_weights();
        (!can_change || writes == self.stored_writes).then_some(block)
    }

    /// Whether the node picks from a stack of experts that has to be copied from the host.
    fn borrows_experts(&self, node: usize, device: usize) -> bool {
        let (graph, node) = (self.graph, &self.graph.nodes[node]);
        let experts = node.inputs[0];
        node.op == Op::MatMulId
            && graph.stored_in(experts).is_some_and(|memory| memory.info().is_host)
            && graph.storage(experts).root == experts
            && !self.can_use_origin(experts, device)
            && self.replica(experts, device).is_none()
    }

    /// Whether the device has pinned memory, and takes the node's experts in the ordinary format with no more scratch.
    fn can_stage(&self, node: usize, device: usize) -> Option<bool> {
        let (device, node) = (&self.devices[device], self.graph.nodes[node].unplaced(&self.graph.layouts).ok()?);
        let mut inputs = node.inputs().to_vec();
        inputs[0] = Operand { layout: chosen::plain(&inputs[0].layout), ..inputs[0] };
        let plain = Node::new(*node.op(), inputs, *node.output()).ok()?;
        let is_taken = device.supports(&plain).refusal().is_none();
        device.pinned_buffer_type().map(|_| is_taken && device.scratch_size(&plain) <= device.scratch_size(&node))
    }

    fn borrowed_bytes(&self, node: usize, device: usize) -> usize {
        let stored = self.graph.nodes[node].inputs.iter().filter(|&&value| self.graph.stored_in(value).is_some());
        let missing =
            stored.filter(|&&value| !self.can_use_origin(value, device) && self.replica(value, device).is_none());
        missing.map(|&value| self.graph.layouts[value].size()).sum()
    }

    fn copy(&self, block: usize, from: Place, to: Place, running: usize) -> Copy {
        let storage = &self.graph.storages[self.cut.blocks[block].storage];
        let whole = &self.graph.layouts[storage.root];
        let device_of = |place| {
            let memory = self.memory(place);
            home(self.devices, memory, whole).filter(|_| !memory.info().is_host)
        };
        let (source, destination) = (device_of(from), device_of(to));
        Copy {
            block,
            from,
            to,
            device: destination.or(source).unwrap_or(running),
            peer: destination.and(source).filter(|_| !whole.is_weights()),
            overlaps: false,
            chosen_by: None,
        }
    }

    /// Whether a copy can start before `run`, because that cannot change its source.
    fn is_ready_before(&self, copy: &Copy, run: &Run) -> bool {
        let storage = &self.graph.storages[self.cut.blocks[copy.block].storage];
        match storage.kind {
            // Only ids that have served `run` are known to be there before it.
            _ if copy.chosen_by.is_some() => copy.chosen_by == run.ids && !run.writes_stored,
            StorageKind::Input => true,
            StorageKind::Stored { .. } => {
                self.graph.layouts[storage.root].is_weights() || !run.writes_stored && copy.peer.is_none()
            }
            StorageKind::Temporary | StorageKind::Output => false,
        }
    }

    fn memory(&self, place: Place) -> &BufferType {
        match place {
            Place::Block(block) => &self.arenas[self.cut.blocks[block].arena].memory,
            Place::Stored(storage) => self
                .graph
                .stored_in(self.graph.storages[storage].root)
                .expect("results are placed before they are read"),
        }
    }

    fn add_block(&mut self, device: Option<usize>, value: usize, kept: bool) -> usize {
        let exchange = exchange_memory(self.devices);
        let memory = match device.map(|device| &self.devices[device]) {
            None => exchange.cloned().unwrap_or_else(BufferType::host),
            // A host device works in pinned memory, so that its results need no staging.
            Some(device) => exchange
                .filter(|pinned| {
                    device.buffer_type().info().is_host && device.can_use(pinned, &self.graph.layouts[value])
                })
                .unwrap_or(device.buffer_type())
                .clone(),
        };
        let arena = Arena { device, memory };
        let arena = self.arenas.iter().position(|known| *known == arena).unwrap_or_else(|| {
            self.arenas.push(arena);
            self.arenas.len() - 1
        });
        self.cut.blocks.push(Block {
            arena,
            storage: self.graph.storage_of[value],
            views: vec![value],
            kept,
            is_staged: false,
        });
        self.cut.blocks.len() - 1
    }
}
