//! A plan made concrete for one choice of sizes: compiled programs and ready copies.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use super::Plan;
use super::chosen::{self, Chooser};
use super::plan::Schedule;
use super::steps::{self, Place, Step};
use crate::error::invalid;
use crate::graph::StorageKind;
use crate::order::lock;
use crate::program::ProgramBuilder;
use crate::{Buffer, BufferType, Device, Executable, Layout, Result, RunOptions, Stream, Tensor};

/// What a session allocates and opens once.
pub(super) struct Resources {
    /// Each device's stream, if the plan uses it.
    compute: Vec<Option<Stream>>,
    /// Second streams, for copies that overlap a run.
    transfer: Vec<Option<Stream>>,
    arenas: Vec<Vec<Buffer>>,
    staging: Option<Buffer>,
    pub(super) chooser: Mutex<Chooser>,
}

impl Resources {
    pub(super) fn new(plan: &Plan) -> Result<Resources> {
        let (mut compute, mut transfer) = (vec![false; plan.devices.len()], vec![false; plan.devices.len()]);
        for Schedule { steps, .. } in &plan.schedules {
            for step in &steps.steps {
                match step {
                    Step::Run { device, .. } => compute[*device] = true,
                    Step::Copy(copy) => {
                        [copy.device].into_iter().chain(copy.peer).for_each(|device| compute[device] = true);
                        transfer[copy.device] |= copy.overlaps;
                    }
                }
            }
        }
        let open = |used: Vec<bool>| -> Result<_> {
            plan.devices.iter().zip(used).map(|(device, used)| used.then(|| device.stream()).transpose()).collect()
        };
        let mut allocator = Allocator { devices: &plan.devices, pinning_failed: false };
        let allocate = |(index, arena): (usize, &steps::Arena)| {
            plan.buffer_sizes(index).into_iter().map(|size| allocator.allocate(&arena.memory, size)).collect()
        };
        Ok(Resources {
            compute: open(compute)?,
            transfer: open(transfer)?,
            arenas: plan.arenas.iter().enumerate().map(allocate).collect::<Result<_>>()?,
            staging: plan.staging().map(|(memory, size)| allocator.allocate(memory, size)).transpose()?,
            chooser: Mutex::default(),
        })
    }

    pub(super) fn stream(&self, device: usize) -> &Stream {
        self.compute[device].as_ref().expect("every device in a step has a stream")
    }

    fn copier(&self, device: usize, overlaps: bool) -> &Stream {
        self.transfer[device].as_ref().filter(|_| overlaps).unwrap_or(self.stream(device))
    }

    /// Waits for every stream, even after one has failed.
    pub(super) fn synchronize(&self) -> Result<()> {
        let results = self.transfer.iter().chain(&self.compute).flatten().map(Stream::synchronize);
        results.reduce(Result::and).unwrap_or(Ok(()))
    }
}

/// Allocates a session's memory. Pinning only speeds copies up, so ordinary memory stands in when it fails.
struct Allocator<'a> {
    devices: &'a [Device],
    pinning_failed: bool,
}

impl Allocator<'_> {
    fn allocate(&mut self, memory: &BufferType, size: usize) -> Result<Buffer> {
        let (host, plain) = (BufferType::host(), Layout::new(crate::DType::F32, &[])?);
        let is_optional = steps::exchange_memory(self.devices) == Some(memory)
            && self.devices.iter().all(|device| !device.can_use(memory, &plain) || device.can_use(&host, &plain));
        if !is_optional {
            return memory.allocate(size);
        }
        if !self.pinning_failed {
            match memory.allocate(size) {
                Ok(buffer) => return Ok(buffer),
                Err(error) => tracing::warn!("cannot pin host RAM, so copies between devices will be slower: {error}"),
            }
            self.pinning_failed = true;
        }
        host.allocate(size)
    }
}

#[allow(clippy::large_enum_variant, reason = "there are few, and they are made once")]
pub(super) enum Action {
    Run { device: usize, executable: Executable, first_node: usize },
    Copy { device: usize, overlaps: bool, from: Tensor, to: Tensor, staged: Option<(usize, Tensor)>, storage: usize },
    CopyChosen { device: usize, overlaps: bool, from: Tensor, to: Tensor, ids: Tensor, is_staged: bool, storage: usize },
}

impl Action {
    pub(super) fn start(&self, resources: &Resources, options: &RunOptions) -> Result<()> {
        match self {
            Action::Run { device, executable, .. } => resources.stream(*device).run(executable, options).map(drop),
            Action::CopyChosen { device, overlaps, from, to, ids, is_staged, .. } => {
                let staging = resources.staging.as_ref().filter(|_| *is_staged);
                let background = staging.map(|staging| (resources.copier(*device, *overlaps), staging));
                lock(&resources.chooser).copy(ids, [from, to], background)
            }
            Action::Copy { device, overlaps, from, to, staged, .. } => {
                let stream = resources.copier(*device, *overlaps);
                match staged {
                    None => stream.copy(from, to).map(drop),
                    Some(_) if stream.try_copy(from, to)? => Ok(()),
                    Some((peer, host)) => {
                        resources.stream(*peer).copy(from, host).and_then(|_| stream.copy(host, to)).map(drop)
                    }
                }
            }
        }
    }
}

pub(super) struct Instance {
    pub(super) sizes: Vec<usize>,
    pub(super) actions: Vec<Action>,
    /// The inputs and outputs, by storage.
    pub(super) ports: HashMap<usize, Tensor>,
}

impl Instance {
    pub(super) fn new(plan: &Plan, resources: &Resources, sizes: &[usize]) -> Result<Instance> {
        let layouts = plan.graph.layouts_at(sizes)?;
        let schedule = plan.schedule_for(&layouts)?;
        let builder = Builder { plan, resources, schedule, layouts };
        let (mut actions, mut overlapping) = (Vec::new(), Vec::new());
        for step in &schedule.steps.steps {
            match step {
                Step::Run { device, nodes } => {
                    // The run is queued first, so that the device has work even if a copy blocks the host to repack.
                    actions.push(builder.run(*device, nodes.clone())?);
                    actions.append(&mut overlapping);
                }
                Step::Copy(copy) if copy.overlaps => overlapping.extend(builder.copy(copy)?),
                Step::Copy(copy) => actions.extend(builder.copy(copy)?),
            }
        }
        let mut ports = HashMap::new();
        for (index, storage) in plan.graph.storages.iter().enumerate() {
            if matches!(storage.kind, StorageKind::Input | StorageKind::Output) {
                ports.insert(index, builder.tensor(schedule.steps.origins[index], &builder.layouts[storage.root])?);
            }
        }
        Ok(Instance { sizes: sizes.to_vec(), actions, ports })
    }
}

struct Builder<'a> {
    plan: &'a Plan,
    resources: &'a Resources,
    schedule: &'a Schedule,
    layouts: Vec<Layout>,
}

impl Builder<'_> {
    fn run(&self, device: usize, range: Range<usize>) -> Result<Action> {
        let mut program = ProgramBuilder::default();
        for index in range.clone() {
            let node = &self.plan.graph.nodes[index];
            let operands = node.inputs.iter().chain([&node.output]).zip(&self.schedule.steps.places[index]);
            let tensors = operands.map(|(&value, &place)| self.tensor(place, &self.layouts[value]));
            program.push(node.op, tensors, self.schedule.offsets.temporary[index])?;
        }
        let executable = self.resources.stream(device).compile(&program.finish()?)?;
        Ok(Action::Run { device, executable, first_node: range.start })
    }

    fn copy(&self, copy: &steps::Copy) -> Result<Option<Action>> {
        let block = &self.schedule.steps.blocks[copy.block];
        let extent = block.extent(&self.plan.graph, &self.layouts);
        if extent.is_empty() {
            return Ok(None);
        }
        if let Some((ids, place)) = copy.chosen_by {
            let experts = &self.layouts[block.views[0]];
            let (from, to) = (self.tensor(copy.from, experts)?, self.tensor(copy.to, experts)?);
            let ids = self.tensor(place, &self.layouts[ids])?;
            let (device, overlaps, is_staged, storage) = (copy.device, copy.overlaps, block.is_staged, block.storage);
            return Ok(Some(Action::CopyChosen { device, overlaps, from, to, ids, is_staged, storage }));
        }
        let staged = copy.peer.zip(self.resources.staging.as_ref());
        Ok(Some(Action::Copy {
            device: copy.device,
            overlaps: copy.overlaps,
            from: self.tensor(copy.from, &extent)?,
            to: self.tensor(copy.to, &extent)?,
            staged: staged.map(|(peer, staging)| staging.tensor(extent).map(|host| (peer, host))).transpose()?,
            storage: block.storage,
        }))
    }

    fn tensor(&self, place: Place, layout: &Layout) -> Result<Tensor> {
        let is_staged = matches!(place, Place::Block(block) if self.schedule.steps.blocks[block].is_staged);
        let layout = if is_staged { chosen::plain(layout) } else { *layout };
        let (buffer, start) = match place {
            Place::Block(block) => {
                let slot = self.schedule.offsets.slots[block];
                (&self.resources.arenas[self.schedule.steps.blocks[block].arena][slot.buffer], slot.offset)
            }
            Place::Stored(storage) => match &self.plan.graph.storages[storage] {
                crate::graph::Storage { kind: StorageKind::Stored { tensor: Some(tensor), .. }, .. } => {
                    (tensor.buffer(), tensor.layout().offset())
                }
                storage => return Err(invalid!("{} was declared but never bound; call Plan::bind", storage.name)),
            },
        };
        // An empty view may start past the end of what is held.
        buffer.tensor(layout.at(start + if layout.is_empty() { 0 } else { layout.offset() })?)
    }
}
