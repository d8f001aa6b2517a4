//! A graph's placement, and the answers to what it will cost.

use super::arena::{self, Offsets};
use super::assign::{Assigner, Fallback};
use super::chosen;
use super::steps::{self, Arena, Step, Steps};
use crate::error::ensure;
use crate::split::Team;
use crate::{BufferType, Device, Dim, Error, ErrorKind, Graph, Layout, Node, Result, Session, Support, Tensor, Value};

/// The choices that shape a [`Plan`].
#[derive(Clone, Debug)]
pub struct PlanOptions {
    borrow: bool,
    strict: bool,
}

impl Default for PlanOptions {
    fn default() -> PlanOptions {
        PlanOptions { borrow: true, strict: false }
    }
}

impl PlanOptions {
    /// Whether a large batch may borrow a better device for weights kept on the host. On by default.
    #[must_use]
    pub fn borrow(self, borrow: bool) -> PlanOptions {
        PlanOptions { borrow, ..self }
    }

    /// Whether any [`Fallback`] is an error. Off by default.
    #[must_use]
    pub fn strict(self, strict: bool) -> PlanOptions {
        PlanOptions { strict, ..self }
    }
}

/// Memory that a session needs, beside the graph's stored tensors.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The device that works in it; `None` for inputs and staging on the host.
    pub device: Option<Device>,
    /// Its kind. A host device's arena may be another device's pinned memory.
    pub memory: BufferType,
    /// Whether it is the backend's private scratch, rather than an arena.
    pub is_scratch: bool,
    /// Its size.
    pub bytes: u64,
}

/// The way that one run takes through the devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// Each stretch's device and count of nodes, in order.
    pub runs: Vec<(Device, usize)>,
    /// The bytes copied between devices, inputs included. Of borrowed experts, as many as could be chosen.
    pub copied_bytes: u64,
    /// How many nodes borrow a device for tensors kept on the host.
    pub borrowed_nodes: usize,
}

/// One way to run the graph.
pub(super) struct Schedule {
    pub(super) steps: Steps,
    pub(super) offsets: Offsets,
    /// Borrowed nodes, with their devices.
    borrowed: Vec<(usize, usize)>,
}

/// The most scratch that one of a plan's devices needs, on itself or, for a split, on each member.
struct Scratch {
    device: Device,
    /// A split's staging, and the backend's own. Each is held at its own maximum.
    sizes: Vec<[usize; 2]>,
}

impl Scratch {
    fn new(device: &Device) -> Scratch {
        Scratch { device: device.clone(), sizes: vec![[0; 2]; Team::of(device).map_or(1, |team| team.members().len())] }
    }

    /// `memory` holds the node's first input, if that is a stored tensor.
    fn allow_for(&mut self, node: &Node, memory: Option<&BufferType>) {
        let Some(team) = Team::of(&self.device) else {
            self.sizes[0][1] = self.sizes[0][1].max(self.device.scratch_size(node));
            return;
        };
        for (held, needed) in
            self.sizes.as_flattened_mut().iter_mut().zip(team.scratch_sizes(node, memory).as_flattened())
        {
            *held = (*held).max(*needed);
        }
    }

    fn by_device(&self) -> impl Iterator<Item = (&Device, usize)> {
        let devices = Team::of(&self.device).map_or(std::slice::from_ref(&self.device), Team::members);
        devices.iter().zip(self.sizes.iter().map(|sizes| sizes.iter().sum()))
    }
}

/// Where a graph's nodes run and its tensors lie. Making one allocates no device memory and reads no weights.
pub struct Plan {
    pub(super) graph: Graph,
    pub(super) devices: Vec<Device>,
    pub(super) arenas: Vec<Arena>,
    /// The schedule that borrows nothing, then perhaps one for large batches.
    pub(super) schedules: Vec<Schedule>,
    fallbacks: Vec<Fallback>,
    scratch: Vec<Scratch>,
}

impl Plan {
    /// Places a graph on `devices`, which are listed best first and usually end with the CPU.
    ///
    /// A node runs where its stored tensors live, and other nodes follow their neighbours. A node that its device
    /// declines goes to another, and is listed in [`Plan::fallbacks`].
    pub fn new(graph: Graph, devices: &[Device]) -> Result<Plan> {
        Plan::with_options(graph, devices, &PlanOptions::default())
    }

    /// Like [`Plan::new`], with options.
    pub fn with_options(graph: Graph, devices: &[Device], options: &PlanOptions) -> Result<Plan> {
        ensure!(!devices.is_empty(), "a plan needs at least one device");
        let nodes = graph.nodes.iter().map(|node| node.unplaced(&graph.layouts)).collect::<Result<Vec<Node>>>()?;
        let assigner = Assigner { graph: &graph, devices, nodes: &nodes };
        let mut assignments = vec![assigner.assign(false)?];
        if options.borrow && devices.len() > 1 {
            assignments.extend(Some(assigner.assign(true)?).filter(|borrowing| !borrowing.borrowed.is_empty()));
        }
        // A node that a borrowed device declines only stays at home, which is no fallback.
        let fallbacks = std::mem::take(&mut assignments[0].fallbacks);
        if let Some(first) = fallbacks.first().filter(|_| options.strict) {
            let message = format_args!(
                "strict placement forbids fallbacks, but there are {}; the first: {first}",
                fallbacks.len()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let (mut arenas, mut schedules) = (Vec::new(), Vec::new());
        let mut scratch: Vec<Scratch> = devices.iter().map(Scratch::new).collect();
        for assignment in assignments {
            for (index, &device) in assignment.devices.iter().enumerate() {
                scratch[device].allow_for(&nodes[index], graph.stored_in(graph.nodes[index].inputs[0]));
            }
            let steps = steps::cut(&graph, devices, &assignment.devices, &mut arenas);
            let borrowed = assignment.borrowed.iter().map(|&node| (node, assignment.devices[node])).collect();
            schedules.push(Schedule { offsets: arena::lay_out(&graph, &steps, &arenas), steps, borrowed });
        }
        Ok(Plan { graph, devices: devices.to_vec(), arenas, schedules, fallbacks, scratch })
    }

    /// The nodes that left their preferred device.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }

    /// Everything that [`Plan::start`] and the backends will allocate, at the variables' bounds.
    ///
    /// What a [`Split`](crate::Split) needs is listed under its members.
    pub fn memory(&self) -> Vec<MemoryUse> {
        let entry = |device: Option<&Device>, memory: &BufferType, is_scratch, bytes: usize| MemoryUse {
            device: device.cloned(),
            memory: memory.clone(),
            is_scratch,
            bytes: bytes as u64,
        };
        let arenas = self.arenas.iter().enumerate().map(|(index, Arena { device, memory })| {
            let (device, bytes) = (device.map(|device| &self.devices[device]), self.buffer_sizes(index).iter().sum());
            match device.and_then(Team::of).map(Team::main) {
                Some(main) => entry(Some(main), main.buffer_type(), false, bytes),
                None => entry(device, memory, false, bytes),
            }
        });
        let staging = self.staging().map(|(memory, bytes)| entry(None, memory, false, bytes));
        let scratch = self.scratch.iter().flat_map(Scratch::by_device);
        let scratch = scratch.map(|(device, bytes)| entry(Some(device), device.buffer_type(), true, bytes));
        arenas.chain(staging).chain(scratch).filter(|used| used.bytes > 0).collect()
    }

    /// The runs and copies when the named variables have these sizes and the others are at their bounds.
    pub fn route(&self, sizes: &[(Dim, usize)]) -> Result<Route> {
        let mut all_sizes = Vec::new();
        self.graph.choose_sizes(sizes, &mut all_sizes)?;
        let layouts = self.graph.layouts_at(&all_sizes)?;
        let Schedule { steps, borrowed, .. } = self.schedule_for(&layouts)?;
        let mut route = Route { runs: Vec::new(), copied_bytes: 0, borrowed_nodes: borrowed.len() };
        for step in &steps.steps {
            match step {
                Step::Run { device, nodes } => route.runs.push((self.devices[*device].clone(), nodes.len())),
                Step::Copy(copy) => {
                    let block = &steps.blocks[copy.block];
                    route.copied_bytes += match copy.chosen_by {
                        Some((ids, _)) => chosen::most_bytes(&layouts[block.views[0]], &layouts[ids]),
                        None => block.extent(&self.graph, &layouts).size(),
                    } as u64;
                }
            }
        }
        Ok(route)
    }

    /// Supplies a tensor that the graph [declared](Graph::declare).
    pub fn bind(&mut self, value: Value, tensor: &Tensor) -> Result<()> {
        self.graph.bind(value, tensor)
    }

    /// Allocates the arenas and opens the streams.
    pub fn start(self) -> Result<Session> {
        Session::new(self)
    }

    /// Borrows devices only while most borrowed nodes are still worth it at these sizes.
    pub(super) fn schedule_for(&self, layouts: &[Layout]) -> Result<&Schedule> {
        let [resident, borrowing] = self.schedules.as_slice() else { return Ok(&self.schedules[0]) };
        let mut worthwhile = 0;
        for &(node, device) in &borrowing.borrowed {
            let node = self.graph.nodes[node].unplaced(layouts)?;
            worthwhile += usize::from(self.devices[device].supports(&node) == Support::Offload);
        }
        Ok(if 2 * worthwhile >= borrowing.borrowed.len() { borrowing } else { resident })
    }

    /// The buffers of one arena, each large enough for either schedule.
    pub(super) fn buffer_sizes(&self, arena: usize) -> Vec<usize> {
        let each = || self.schedules.iter().filter_map(|schedule| schedule.offsets.sizes.get(arena));
        (0..).map_while(|buffer| each().filter_map(|sizes| sizes.get(buffer).copied()).max()).collect()
    }

    /// Pinned memory for the largest copy from device to device, and for borrowed experts.
    pub(super) fn staging(&self) -> Option<(&BufferType, usize)> {
        let sizes = self.schedules.iter().flat_map(|Schedule { steps, .. }| {
            steps.steps.iter().filter_map(|step| match step {
                Step::Copy(copy) if copy.peer.is_some() => {
                    Some(steps.blocks[copy.block].extent(&self.graph, &self.graph.layouts).size())
                }
                Step::Copy(copy) if steps.blocks[copy.block].is_staged => {
                    Some(chosen::staging_bytes(&self.graph.layouts[steps.blocks[copy.block].views[0]]))
                }
                _ => None,
            })
        });
        steps::exchange_memory(&self.devices).zip(sizes.max())
    }
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Plan")
            .field("devices", &self.devices)
            .field("nodes", &self.graph.nodes.len())
            .finish_non_exhaustive()
    }
}
