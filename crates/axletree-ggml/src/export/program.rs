//! Turns one of the host's graphs into a compiled program.

use std::ops::Range;
use std::sync::Arc;

use axletree_core::{Buffer, DType, Executable, Layout, Node, Operand, Program, Result, RunOptions, Stream};

use super::buffer::Memory;
use super::{device, host, lifetimes};
use crate::abi::{Graph, Tensor};
use crate::ops::{self, CONSTANTS, Expansion, SCRATCH};

/// A graph that is ready to run.
pub(super) struct Translation {
    executable: Executable,
    memories: Vec<Arc<Memory>>,
}

impl Translation {
    /// `scratch` is shared by a stream's translations, and is replaced if it is too small for this one.
    pub(super) fn new(
        device: &'static device::Exported,
        stream: &Stream,
        graph: &Graph,
        nodes: Range<usize>,
        scratch: &mut Option<Buffer>,
    ) -> Result<Translation> {
        let (mut memories, mut expansion, mut is_temporary) =
            (Vec::<Arc<Memory>>::new(), Expansion::placed(), Vec::new());
        let nodes = &graph.nodes()[nodes];
        let private = lifetimes::private_results(nodes, |tensor| graph.uses(tensor));
        for (&tensor, private) in nodes.iter().zip(private).filter(|(tensor, _)| host().is_selected(tensor)) {
            let name = host().op_name(tensor);
            ops::translate(name, tensor, |tensor| place(device, tensor, &mut memories), &mut expansion)
                .map_err(|error| error.context(format_args!("{name} {}", tensor.name())))?;
            // Outside the allocator's arena every result keeps its memory, and the host may read any.
            is_temporary.resize(
                expansion.nodes.len(),
                private && host().buffer_of(tensor).is_some_and(|buffer| buffer.is_arena()),
            );
        }
        let mut buffers: Vec<Buffer> = memories.iter().map(|memory| memory.buffer().clone()).collect();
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
        let executable = stream.compile(&Program::new(buffers, nodes.collect::<Result<_>>()?)?)?;
        Ok(Translation { executable, memories })
    }

    pub(super) fn run(&self, stream: &Stream, options: &RunOptions) -> Result<()> {
        self.memories.iter().try_for_each(|memory| memory.check())?;
        stream.run(&self.executable, options)?.wait()
    }

    pub(super) fn node_count(&self) -> usize {
        self.executable.program().nodes().len()
    }

    pub(super) fn operations(&self) -> u64 {
        self.executable.program().nodes().iter().map(Node::operations).fold(0, u64::saturating_add)
    }

    pub(super) fn uses(&self, memory: &Arc<Memory>) -> bool {
        self.memories.iter().any(|used| Arc::ptr_eq(used, memory))
    }
}

/// A tensor as an operand, whose buffer is an index into `memories`.
fn place(device: &'static device::Exported, tensor: &Tensor, memories: &mut Vec<Arc<Memory>>) -> Result<Operand> {
    let memory = Memory::holding(device, tensor)?;
    let layout = memory.layout(tensor)?;
    let buffer = memories.iter().position(|known| Arc::ptr_eq(known, &memory)).unwrap_or_else(|| {
        memories.push(memory);
        memories.len() - 1
    });
    Ok(Operand { buffer, layout })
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
