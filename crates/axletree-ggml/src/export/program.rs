//! Turns one of the host's graphs into a compiled program.

use std::sync::Arc;

use axletree_core::{Buffer, Executable, Layout, Node, Op, Operand, Program, Result, RunOptions, Stream};

use super::buffer::Memory;
use super::{device, host, lifetimes};
use crate::abi::{Graph, Tensor};
use crate::ops;

/// A graph that is ready to run.
pub(super) struct Translation {
    executable: Executable,
    memories: Vec<Arc<Memory>>,
}

impl Translation {
    pub(super) fn new(device: &'static device::Exported, stream: &Stream, graph: &Graph) -> Result<Translation> {
        let mut builder = Builder { device, memories: Vec::new(), buffers: Vec::new(), nodes: Vec::new() };
        let private = lifetimes::private_results(graph.nodes(), |tensor| graph.uses(tensor));
        for (&tensor, private) in graph.nodes().iter().zip(private).filter(|(tensor, _)| host().is_selected(tensor)) {
            // Outside the allocator's arena every result keeps its memory, and the host may read any.
            let temporary = private && host().buffer_of(tensor).is_some_and(|buffer| buffer.is_arena());
            let name = host().op_name(tensor);
            builder
                .add(name, tensor, temporary)
                .map_err(|error| error.context(format_args!("{name} {}", tensor.name())))?;
        }
        let executable = stream.compile(&Program::new(builder.buffers, builder.nodes)?)?;
        Ok(Translation { executable, memories: builder.memories })
    }

    pub(super) fn run(&self, stream: &Stream, options: &RunOptions) -> Result<()> {
        self.memories.iter().try_for_each(|memory| memory.check())?;
        stream.run(&self.executable, options)?.wait()
    }

    pub(super) fn node_count(&self) -> usize {
        self.executable.program().nodes().len()
    }

    pub(super) fn uses(&self, memory: &Arc<Memory>) -> bool {
        self.memories.iter().any(|used| Arc::ptr_eq(used, memory))
    }
}

struct Builder {
    device: &'static device::Exported,
    memories: Vec<Arc<Memory>>,
    buffers: Vec<Buffer>,
    nodes: Vec<Node>,
}

impl Builder {
    fn add(&mut self, name: &str, tensor: &Tensor, temporary: bool) -> Result<()> {
        let Some(node) = ops::translate(name, tensor, |tensor| self.place(tensor))? else { return Ok(()) };
        if *node.op() == Op::SetRows || !self.overwrites_input(&node) {
            self.nodes.push(node.temporary(temporary));
            return Ok(());
        }
        // The host lets results overlap inputs in more ways than backends allow, so this one takes a detour.
        let result = *node.output();
        let layout = Layout::new(result.layout.dtype(), &result.layout.shape())?;
        self.buffers.push(self.device.device.buffer_type().allocate(layout.size())?);
        let staged = Operand { buffer: self.buffers.len() - 1, layout };
        self.nodes.push(Node::new(*node.op(), node.inputs().to_vec(), staged)?);
        self.nodes.push(Node::new(Op::Copy, vec![staged], result)?.temporary(temporary));
        Ok(())
    }

    fn place(&mut self, tensor: &Tensor) -> Result<Operand> {
        let memory = Memory::holding(self.device, tensor)?;
        let layout = memory.layout(tensor)?;
        let buffer = self.buffers.iter().position(|buffer| buffer == memory.buffer()).unwrap_or_else(|| {
            self.buffers.push(memory.buffer().clone());
            self.memories.push(memory);
            self.buffers.len() - 1
        });
        Ok(Operand { buffer, layout })
    }

    /// Whether the result overlaps an input in a way that a program may not.
    fn overwrites_input(&self, node: &Node) -> bool {
        let result = node.output();
        let end = |operand: &Operand| operand.layout.offset() + operand.layout.size();
        node.inputs().iter().enumerate().any(|(index, input)| {
            let meets = input.layout.offset() < end(result) && result.layout.offset() < end(input);
            let in_place = node.op().may_overwrite(index) && input.layout.coincides_with(&result.layout);
            input.buffer == result.buffer && meets && !in_place
        })
    }
}
