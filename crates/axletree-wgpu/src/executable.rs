//! A program's launches with their pipelines, bindings and parameters, all made once.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use axletree_core::{Error, Layout, Program, Result, RunOptions};
use wgpu::BufferUsages;

use crate::card::ALIGNMENT;
use crate::codebooks;
use crate::context::Context;
use crate::fence::Status;
use crate::kernel::{Role, Slot};
use crate::lower::{Argument, Launch, Source};
use crate::memory::{self, Allocation, Place};

const MAX_GROUPS_ACROSS: u32 = 65535;

struct Step {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    groups: u32,
    nodes: Range<usize>,
}

pub(crate) struct Executable {
    steps: Vec<Step>,
    mark: Step,
    /// The steps of each command buffer.
    batches: Vec<Range<usize>>,
    /// Whether the host must keep pace with the GPU for cancelling to be prompt.
    is_heavy: bool,
    _scratch: Option<Arc<Allocation>>,
}

/// What launches may name.
pub(crate) struct Workspace<'a> {
    pub(crate) context: &'a Arc<Context>,
    pub(crate) program: &'a Program,
    pub(crate) status: &'a Status,
    pub(crate) scratch: Option<&'a Arc<Allocation>>,
}

/// One buffer for every launch's parameters and tables.
struct Constants {
    buffer: wgpu::Buffer,
    bytes: Vec<u8>,
}

impl Constants {
    /// The codebooks come first, if any launch needs them.
    fn new(context: &Context, launches: &[&Launch]) -> Result<Constants> {
        let sources = || launches.iter().flat_map(|launch| &launch.arguments).map(|argument| &argument.source);
        let tables = sources().filter_map(|source| match source {
            Source::Table(values) => Some(size_of_val(&**values)),
            _ => None,
        });
        let first: &[u8] =
            if sources().any(|source| matches!(source, Source::Codebooks)) { &codebooks::TABLE } else { &[] };
        let parts = launches.iter().copied().map(parameter_bytes).chain(tables).chain([first.len()]);
        let size = parts.map(|len| len.next_multiple_of(ALIGNMENT)).sum();
        let buffer = context.buffer(size, BufferUsages::UNIFORM | BufferUsages::STORAGE | BufferUsages::COPY_DST)?;
        let mut constants = Constants { buffer, bytes: Vec::with_capacity(size) };
        constants.add(first);
        Ok(constants)
    }

    fn add(&mut self, bytes: &[u8]) -> Place {
        let offset = self.bytes.len();
        self.bytes.extend_from_slice(bytes);
        self.bytes.resize(self.bytes.len().next_multiple_of(ALIGNMENT), 0);
        Place { buffer: self.buffer.clone(), offset }
    }
}

/// The size of `Parameters` in prelude.wgsl.
fn parameter_bytes(launch: &Launch) -> usize {
    (48 * launch.arguments.len() + 4 * (launch.numbers.len() + 2)).next_multiple_of(16)
}

/// A `View` of prelude.wgsl.
fn view(layout: &Layout, start: usize) -> impl Iterator<Item = u32> {
    layout.shape().into_iter().chain(layout.strides()).chain([start, 0, 0, 0]).map(|number| number as u32)
}

fn alignment(argument: &Argument, start: usize) -> usize {
    let (layout, dtype) = (&argument.layout, argument.layout.dtype());
    let outer = (1..4).filter(|&axis| layout.shape()[axis] > 1).map(|axis| layout.strides()[axis]);
    let rows = outer.fold(start, |bits, stride| bits | stride);
    let whole_runs = match dtype.is_quantized() {
        true => dtype.block_bytes().is_multiple_of(16),
        false => layout.has_contiguous_rows() && layout.shape()[0].is_multiple_of(16),
    };
    if argument.role == Role::Runs && whole_runs && rows.is_multiple_of(16) {
        16
    } else if dtype.is_quantized() && (rows | dtype.block_bytes()).is_multiple_of(4) {
        4
    } else if (rows | dtype.block_bytes()).is_multiple_of(2) {
        2
    } else {
        1
    }
}

impl Workspace<'_> {
    fn place(&self, argument: &Argument, constants: &mut Constants) -> Result<Place> {
        let whole = |buffer: &wgpu::Buffer| Place { buffer: buffer.clone(), offset: 0 };
        Ok(match (&argument.source, self.scratch) {
            // Something must be bound, though it is never touched.
            _ if argument.layout.is_empty() => whole(&self.status.words),
            (Source::Buffer(index), _) => {
                memory::locate(&self.program.buffers()[*index], &argument.layout, self.context)?
            }
            (Source::Table(values), _) => constants.add(bytemuck::cast_slice(values)),
            (Source::Codebooks, _) => whole(&constants.buffer),
            (Source::Status, _) => whole(&self.status.words),
            (Source::Scratch, scratch) => whole(&scratch.expect("the stream has made what the nodes ask for").buffer),
        })
    }

    fn step(&self, launch: &Launch, groups: Range<u32>, constants: &mut Constants) -> Result<Step> {
        let places = launch.arguments.iter().map(|argument| self.place(argument, constants));
        let placed: Vec<(&Argument, Place)> =
            launch.arguments.iter().zip(places.collect::<Result<Vec<_>>>()?).collect();
        let is_written = |buffer: &wgpu::Buffer| {
            placed.iter().any(|(argument, place)| argument.role == Role::Written && place.buffer == *buffer)
        };
        let slots = placed.iter().map(|(argument, place)| Slot {
            name: argument.name,
            dtype: argument.layout.dtype(),
            role: argument.role,
            alignment: alignment(argument, place.offset),
            writable: is_written(&place.buffer),
        });
        let pipeline = launch.kernel(slots.collect()).pipeline(self.context)?;

        let views = placed.iter().flat_map(|(argument, place)| view(&argument.layout, place.offset % ALIGNMENT));
        let words: Vec<u32> = views
            .chain(launch.numbers.iter().map(|number| number.bits))
            .chain([groups.start, groups.end - groups.start])
            .collect();
        let parameters = constants.add(bytemuck::cast_slice(&words));
        let tensors = placed.iter().map(|(argument, place)| (place, argument.layout.size()));
        let ranges = [(&parameters, parameter_bytes(launch))].into_iter().chain(tensors);
        let entries = ranges.zip(0..).map(|((Place { buffer, offset }, len), binding)| {
            let size = wgpu::BufferSize::new((offset % ALIGNMENT + len.max(1)).next_multiple_of(16) as u64);
            let range = wgpu::BufferBinding { buffer, offset: (offset / ALIGNMENT * ALIGNMENT) as u64, size };
            wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
        });
        let descriptor =
            wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries.collect::<Vec<_>>() };
        let bindings = self.context.checked(|| self.context.device.create_bind_group(&descriptor))?;
        Ok(Step { pipeline: pipeline.code, bindings, groups: groups.end - groups.start, nodes: launch.nodes.clone() })
    }
}

impl Executable {
    pub(crate) fn new(workspace: &Workspace, mut launches: Vec<Launch>) -> Result<Executable> {
        let (context, pace) = (workspace.context, workspace.context.card.pace);
        launches.push(Launch::mark());
        let parts =
            launches.iter().flat_map(|launch| pace.parts(launch.groups, launch.cost).map(move |part| (launch, part)));
        let (launches, parts): (Vec<&Launch>, Vec<_>) = parts.unzip();
        let (batches, is_heavy) = pace.batches(parts[..parts.len() - 1].iter().map(|part| part.1));
        let mut constants = Constants::new(context, &launches)?;
        let steps =
            launches.iter().zip(parts).map(|(launch, (groups, _))| workspace.step(launch, groups, &mut constants));
        let mut steps = steps.collect::<Result<Vec<_>>>()?;
        context.checked(|| context.queue.write_buffer(&constants.buffer, 0, &constants.bytes))?;
        let mark = steps.pop().expect("it was added above");
        Ok(Executable { steps, mark, batches, is_heavy, _scratch: workspace.scratch.cloned() })
    }

    /// Submits the run. `submitted` counts its command buffers, even if it fails.
    pub(crate) fn start(&self, context: &Context, options: &RunOptions, submitted: &mut u32) -> Result<()> {
        let mut submit = |steps: &[Step]| {
            if options.is_cancelled() {
                return Err(Error::cancelled());
            }
            let submission = context.submit(|encoder| {
                #[cfg(test)]
                if context.abandons_next.swap(false, std::sync::atomic::Ordering::Relaxed) {
                    return;
                }
                let mut pass = encoder.begin_compute_pass(&Default::default());
                for step in steps.iter().chain([&self.mark]) {
                    pass.set_pipeline(&step.pipeline);
                    pass.set_bind_group(0, &step.bindings, &[]);
                    let down = step.groups.div_ceil(MAX_GROUPS_ACROSS);
                    pass.dispatch_workgroups(step.groups.div_ceil(down), down, 1);
                }
            })?;
            #[cfg(test)]
            crate::lock(&context.batch_lens).push(steps.len());
            *submitted = submitted.wrapping_add(1);
            Ok(submission)
        };
        if options.is_timed() {
            context.finish()?;
            return self.steps.chunk_by(|a, b| a.nodes == b.nodes).try_for_each(|steps| {
                let began = Instant::now();
                steps.chunks(1).try_for_each(|step| context.wait(&submit(step)?))?;
                options.record(steps[0].nodes.clone(), began..Instant::now());
                Ok(())
            });
        }
        let mut previous = None;
        for batch in &self.batches {
            if let Some(earlier) = previous.replace(submit(&self.steps[batch.clone()])?).filter(|_| self.is_heavy) {
                context.wait(&earlier)?;
            }
        }
        Ok(())
    }
}
