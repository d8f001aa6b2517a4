//! Turns one of the host's graphs into compiled programs, with the nodes between them left to the stock backend.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use axletree_core::{Buffer, DType, Error, ErrorKind, Executable, HostMemory, Layout, Node, Operand, Program, Result};
use axletree_core::{Split, Stream, Support};

use super::buffer::Memory;
use super::buffer_type::Role;
use super::{device, host, lifetimes};
use crate::abi::{Graph, Tensor, Word};
use crate::ops::{self, CONSTANTS, Expansion, SCRATCH};

/// Nodes of a graph that are ready to run.
#[derive(Default)]
pub(super) struct Translation {
    pub(super) steps: Vec<Step>,
    memories: Vec<Arc<Memory>>,
}

pub(super) enum Step {
    Ours(Executable),
    /// Nodes with matrices whose rows lie on several devices, and the stream that drives those.
    Split(Executable, Arc<Stream>),
    /// These nodes of the graph.
    Stock(Range<usize>),
}

/// What a stream's translations share.
#[derive(Default)]
pub(super) struct Workspace {
    /// Replaced when it is too small for a translation.
    scratch: Option<Buffer>,
    split_streams: Vec<Arc<Stream>>,
}

impl Workspace {
    fn stream_of(&mut self, split: &Split) -> Result<Arc<Stream>> {
        Ok(match self.split_streams.iter().find(|stream| stream.device() == split.device()) {
            Some(stream) => stream.clone(),
            None => self.split_streams.push_mut(Arc::new(split.device().stream()?)).clone(),
        })
    }
}

impl Translation {
    pub(super) fn new(
        device: &'static device::Exported,
        stream: &Stream,
        graph: &Graph,
        mut nodes: Range<usize>,
        workspace: &mut Workspace,
    ) -> Result<Translation> {
        let (mut translation, mut end) = (Translation::default(), nodes.end);
        while !nodes.is_empty() {
            let mut builder = Builder {
                device,
                places: Vec::new(),
                expansion: Expansion::placed(host().is_ollama()),
                is_temporary: Vec::new(),
            };
            match builder.add_all(graph, nodes.start..end) {
                Ok(()) => {
                    translation.memories.extend(builder.places.iter().filter_map(|place| place.memory.clone()));
                    if !builder.expansion.nodes.is_empty() {
                        translation.steps.push(builder.compile(stream, workspace)?);
                    }
                    (nodes.start, end) = (end, nodes.end);
                }
                Err((index, error)) if !device.can_leave_to_stock(graph.nodes()[index]) => return Err(error),
                // What is fused away depends on where the program ends, so it is begun again.
                Err((index, _)) if index > nodes.start => end = index,
                Err((index, error)) => {
                    device.report_refusal(graph.nodes()[index], &error);
                    match translation.steps.last_mut() {
                        Some(Step::Stock(earlier)) => earlier.end = index + 1,
                        _ => translation.steps.push(Step::Stock(index..index + 1)),
                    }
                    (nodes.start, end) = (index + 1, nodes.end);
                }
            }
        }
        translation.memories.iter().for_each(|memory| memory.lock_if_the_host_does());
        Ok(translation)
    }

    pub(super) fn check_memory(&self) -> Result<()> {
        self.memories.iter().try_for_each(|memory| memory.check())
    }

    pub(super) fn operations(&self) -> u64 {
        let programs = self.steps.iter().filter_map(|step| match step {
            Step::Ours(executable) | Step::Split(executable, _) => Some(executable.program()),
            Step::Stock(_) => None,
        });
        programs.flat_map(Program::nodes).map(Node::operations).fold(0, u64::saturating_add)
    }

    pub(super) fn uses(&self, memory: &Arc<Memory>) -> bool {
        self.memories.iter().any(|used| Arc::ptr_eq(used, memory))
    }
}

/// One of the host's buffers.
struct Place {
    address: Word,
    buffer: Buffer,
    /// Unless it is another owner's host memory.
    memory: Option<Arc<Memory>>,
}

struct Builder {
    device: &'static device::Exported,
    places: Vec<Place>,
    expansion: Expansion,
    is_temporary: Vec<bool>,
}

impl Builder {
    /// A failure comes with its node.
    fn add_all(&mut self, graph: &Graph, range: Range<usize>) -> Result<(), (usize, Error)> {
        let nodes = &graph.nodes()[range.clone()];
        let private = lifetimes::private_results(nodes, |tensor| graph.uses(tensor));
        for ((&tensor, is_private), index) in
            nodes.iter().zip(private).zip(range).filter(|((tensor, _), _)| host().is_selected(tensor))
        {
            let name = host().op_name(tensor);
            self.add(name, tensor).map_err(|error| (index, error.context(format_args!("{name} {}", tensor.name()))))?;
            // Outside the allocator's arena every result keeps its memory, and the host may read any.
            let is_temporary = is_private && host().buffer_of(tensor).is_some_and(|buffer| buffer.is_arena());
            self.is_temporary.resize(self.expansion.nodes.len(), is_temporary);
        }
        Ok(())
    }

    fn add(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let (device, places, first) = (self.device, &mut self.places, self.expansion.nodes.len());
        ops::translate(name, tensor, |tensor| place(device, tensor, places), &mut self.expansion)?;
        self.expansion.nodes[first..].iter().try_for_each(|node| match device.runner(tensor).supports(node) {
            Support::No(reason) => Err(Error::new(ErrorKind::Unsupported, reason)),
            _ => Ok(()),
        })
    }

    fn compile(self, stream: &Stream, workspace: &mut Workspace) -> Result<Step> {
        let split = self.places.iter().find_map(|place| place.memory.as_ref()?.split());
        let (buffers, nodes) = self.finish(&mut workspace.scratch)?;
        let Some(split) = split else { return stream.compile(&Program::new(buffers, nodes)?).map(Step::Ours) };
        let own = |buffer: Buffer| {
            if buffer.buffer_type() == split.buffer_type() { Ok(buffer) } else { split.adopt(&buffer) }
        };
        let (buffers, stream) = (buffers.into_iter().map(own).collect::<Result<_>>()?, workspace.stream_of(split)?);
        Ok(Step::Split(stream.compile(&Program::new(buffers, nodes)?)?, stream))
    }

    fn finish(self, scratch: &mut Option<Buffer>) -> Result<(Vec<Buffer>, Vec<Node>)> {
        let Builder { device, places, expansion, is_temporary } = self;
        let mut buffers: Vec<Buffer> = places.into_iter().map(|place| place.buffer).collect();
        let (memory, mut indices) = (device.device.buffer_type(), [0; 2]);
        if expansion.scratch_size > 0 {
            let fitting = scratch.take().filter(|scratch| scratch.size() >= expansion.scratch_size);
            indices[0] = buffers.len();
            buffers.push(scratch.insert(fitting.map_or_else(|| memory.allocate(expansion.scratch_size), Ok)?).clone());
        }
        if !expansion.constants.is_empty() {
            let words = Layout::new(DType::I32, &[expansion.constants.len() / 4])?;
            let constants = memory.allocate(words.size())?.tensor(words)?;
            constants.write_at(0, &expansion.constants)?;
            indices[1] = buffers.len();
            buffers.push(constants.buffer().clone());
        }
        let nodes = expansion.nodes.into_iter().zip(is_temporary).map(|(node, is_temporary)| {
            let is_temporary = is_temporary || node.output().buffer == SCRATCH;
            Ok(with_buffers(node, indices)?.temporary(is_temporary))
        });
        Ok((buffers, nodes.collect::<Result<_>>()?))
    }
}

/// A tensor as an operand, whose buffer is an index into `places`.
fn place(device: &'static device::Exported, tensor: &Tensor, places: &mut Vec<Place>) -> Result<Operand> {
    let address = tensor.root().buffer;
    if !places.iter().any(|place| place.address == address) {
        places.push(match Memory::holding(device, tensor) {
            Ok(memory) => Place { address, buffer: memory.buffer().clone(), memory: Some(memory) },
            Err(error) => Place { address, buffer: borrow(device, address).ok_or(error)??, memory: None },
        });
    }
    let buffer = places.iter().position(|place| place.address == address).expect("it was just added");
    let layout = match (&places[buffer].memory, places[buffer].buffer.host_memory()) {
        (Some(memory), _) => memory.layout(tensor)?,
        (None, bytes) => {
            Role::Plain.layout(tensor, tensor.data.wrapping_sub(bytes.map_or(0, |bytes| bytes.as_ptr().addr())))?
        }
    };
    Ok(Operand { buffer, layout })
}

/// The host's CPU backend computes in any host memory.
fn borrow(device: &device::Exported, buffer: Word) -> Option<Result<Buffer>> {
    // SAFETY: the buffer is a tensor's. A translation runs only for a graph that has the same addresses, whose memory
    // the host then keeps and leaves alone.
    unsafe {
        let size = host()
            .buffer_fields(buffer)
            .filter(|fields| device.is_host_cpu && (host().calls.backend_buft_is_host)(fields.buffer_type))?
            .size;
        let start = NonNull::new((host().calls.backend_buffer_get_base)(buffer))?;
        Some(device.device.buffer_type().import(HostMemory::from_raw(start, size, ())))
    }
}

/// The node with real indices for the scratch and the constants.
fn with_buffers(node: Node, [scratch, constants]: [usize; 2]) -> Result<Node> {
    let real = |operand: &Operand| match operand.buffer {
        SCRATCH => Operand { buffer: scratch, ..*operand },
        CONSTANTS => Operand { buffer: constants, ..*operand },
        _ => *operand,
    };
    if node.inputs().iter().chain([node.output()]).all(|operand| real(operand) == *operand) {
        return Ok(node);
    }
    Node::new(*node.op(), node.inputs().iter().map(real).collect(), real(node.output()))
}
