//! Compiles programs into ggml's graphs, and runs them to their end.

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::num::NonZero;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use axletree_core::{Error, ErrorKind, Layout, Node, Operand, Program, Result, RunOptions, backend};

use super::allocation::Allocation;
use super::api::{Handle, check};
use super::device::Hardware;
use super::expand::Expansion;
use super::graph::{Buffers, Graph};
use super::indices::{Detour, Indices};
use super::memory;
use crate::abi::AbortCallback;

/// Only ggml's CPU backend can stop within a graph, so a graph ends after this many nodes or operations.
const MAX_NODES: usize = 1000;
const MAX_OPERATIONS: u64 = 1 << 37;

pub(super) struct StockStream {
    hardware: Arc<Hardware>,
    backend: Handle,
    set_threads: Option<unsafe extern "C" fn(Handle, c_int)>,
    set_abort_callback: Option<unsafe extern "C" fn(Handle, Option<AbortCallback>, *const RunOptions)>,
    max_threads: usize,
    /// The largest so far. Programs keep the one that they were compiled for.
    scratch: Option<Arc<Allocation>>,
}

struct Compiled {
    segments: Vec<Segment>,
    buffers: Buffers,
}

/// Nodes that run as one graph. None writes indices that another reads, so all can be checked first.
struct Segment {
    nodes: Range<usize>,
    indices: Vec<Indices>,
    graph: Graph,
}

impl StockStream {
    pub(super) fn new(hardware: &Arc<Hardware>) -> Result<StockStream> {
        let (api, _turn) = (&hardware.api, hardware.gate.enter());
        // SAFETY: the device is this ggml's, and these are ggml's declarations.
        unsafe {
            let registry = (api.backend_dev_backend_reg)(hardware.handle);
            Ok(StockStream {
                backend: (api.backend_dev_init)(hardware.handle, std::ptr::null())
                    .or(ErrorKind::Backend, "ggml cannot start this device")?,
                set_threads: api.extension(registry, c"ggml_backend_set_n_threads"),
                set_abort_callback: api.extension(registry, c"ggml_backend_set_abort_callback"),
                max_threads: std::thread::available_parallelism().map_or(1, NonZero::get),
                hardware: hardware.clone(),
                scratch: None,
            })
        }
    }

    fn scratch(&mut self, size: usize) -> Result<Option<Arc<Allocation>>> {
        if size > self.scratch.as_ref().map_or(0, |scratch| scratch.size()) {
            self.scratch = Some(Arc::new(Allocation::new(&self.hardware, size)?));
        }
        Ok(self.scratch.clone())
    }

    fn compute(&self, graph: &Graph, options: &RunOptions) -> Result<()> {
        let threads = options.thread_count().map_or(self.max_threads, |threads| threads.min(self.max_threads));
        let turn = self.hardware.gate.enter();
        graph.announce(&self.hardware.api, &turn);
        // SAFETY: the backend supports the graph, whose buffers are alive and indices in range. The callback is set
        // anew before each graph, and is called only during one.
        unsafe {
            self.set_threads.inspect(|set| set(self.backend, threads as c_int));
            self.set_abort_callback.inspect(|set| set(self.backend, Some(is_cancelled), options));
            check((self.hardware.api.backend_graph_compute)(self.backend, graph.handle), "compute a graph")
        }
    }

    /// Runs one node through a graph of its own, around any irregular indices.
    fn run_alone(&mut self, node: &Node, buffers: &Buffers, options: &RunOptions) -> Result<()> {
        let (mut buffers, mut inputs, mut detour) = (buffers.clone(), node.inputs().to_vec(), None);
        if let Some(indices) = Indices::of(node)
            && !indices.are_regular(&buffers)?
        {
            let Detour { input, values, .. } = detour.insert(Detour::around(node, &indices, &buffers)?);
            let layout = Layout::new(inputs[*input].layout.dtype(), &inputs[*input].layout.shape())?;
            let replacement = Allocation::new(&self.hardware, layout.size())?;
            replacement.write(&layout, 0, values)?;
            inputs[*input] = Operand { buffer: buffers.listed.len(), layout };
            buffers.listed.push(Arc::new(replacement));
        }
        let expansion = Expansion::of(&self.hardware, &Node::new(*node.op(), inputs, *node.output())?)?;
        if !expansion.steps.is_empty() {
            buffers.scratch = self.scratch(expansion.scratch_size)?;
            self.compute(&Graph::new(&self.hardware.api, &expansion.steps, &buffers)?, options)?;
        }
        detour.map_or(Ok(()), |detour| detour.finish(node.output(), &buffers))
    }
}

/// A callback that panics stops the run.
unsafe extern "C" fn is_cancelled(options: *mut c_void) -> bool {
    // SAFETY: `compute` passes its options, which outlive the graph's run.
    catch_unwind(AssertUnwindSafe(|| unsafe { &*options.cast::<RunOptions>() }.is_cancelled())).unwrap_or(true)
}

/// Divides a program into the nodes of segments.
fn divide(program: &Program) -> Vec<Range<usize>> {
    let (nodes, mut ranges, mut operations) = (program.nodes(), Vec::<Range<usize>>::new(), 0u64);
    for (index, node) in nodes.iter().enumerate() {
        let writes_indices = |earlier: &[Node]| {
            Indices::of(node).is_some_and(|ids| earlier.iter().any(|node| program.overlap(node.output(), &ids.operand)))
        };
        match ranges.last_mut() {
            Some(open)
                if open.len() < MAX_NODES && operations < MAX_OPERATIONS && !writes_indices(&nodes[open.clone()]) =>
            {
                open.end += 1;
            }
            _ => {
                ranges.push(index..index + 1);
                operations = 0;
            }
        }
        operations = operations.saturating_add(node.operations());
    }
    ranges
}

impl backend::Stream for StockStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Any + Send>> {
        let hardware = &self.hardware.clone();
        let expansions =
            program.nodes().iter().map(|node| Expansion::of(hardware, node)).collect::<Result<Vec<_>>>()?;
        // SAFETY: these are used only in a run, during which the program holds its buffers.
        let listed = program.buffers().iter().map(|buffer| unsafe { memory::reach(hardware, buffer) });
        let scratch_size = expansions.iter().map(|expansion| expansion.scratch_size).max().unwrap_or(0);
        let buffers = Buffers { listed: listed.collect::<Result<_>>()?, scratch: self.scratch(scratch_size)? };
        let mut segments = Vec::new();
        for nodes in divide(program) {
            let steps: Vec<Node> = expansions[nodes.clone()].iter().flat_map(|node| &node.steps).cloned().collect();
            let mut indices = Vec::new();
            for ids in program.nodes()[nodes.clone()].iter().filter_map(Indices::of) {
                if !indices.contains(&ids) {
                    indices.push(ids);
                }
            }
            if !steps.is_empty() {
                let graph = Graph::new(&hardware.api, &steps, &buffers)?;
                segments.push(Segment { nodes, indices, graph });
            }
        }
        Ok(Box::new(Compiled { segments, buffers }))
    }

    unsafe fn run(&mut self, compiled: &mut (dyn Any + Send), program: &Program, options: &RunOptions) -> Result<()> {
        let Compiled { segments, buffers } = compiled.downcast_ref().expect("this stream compiled it");
        buffers.listed.iter().try_for_each(|allocation| allocation.settle())?;
        let go_on = || if options.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) };
        for (index, segment) in segments.iter().enumerate() {
            go_on()?;
            let start = Instant::now();
            if segment.indices.iter().try_fold(true, |all, ids| Ok::<_, Error>(all && ids.are_regular(buffers)?))? {
                self.compute(&segment.graph, options)?;
            } else {
                for node in &program.nodes()[segment.nodes.clone()] {
                    go_on()?;
                    self.run_alone(node, buffers, options)?;
                }
            }
            // A graph is only sent to a server. Later requests queue behind it, but a cancellation or a clock cannot.
            if self.hardware.gate.is_remote() && (index + 1 < segments.len() || options.is_timed()) {
                self.hardware.ask_memory();
            }
            options.record(segment.nodes.clone(), start..Instant::now());
        }
        Ok(())
    }
}

impl Drop for StockStream {
    fn drop(&mut self) {
        let _turn = self.hardware.gate.enter();
        // SAFETY: the backend is idle, and is not used again.
        unsafe { (self.hardware.api.backend_free)(self.backend) }
    }
}
