//! A ggml graph over placed tensors.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use axletree_core::{Node, Operand, Result};

use super::allocation::Allocation;
use super::api::{Api, Handle};
use super::expand::SCRATCH;
use super::fatal::Turn;
use super::lower::{Context, TENSORS_PER_NODE};

/// The buffers that operands name.
#[derive(Clone)]
pub(super) struct Buffers {
    pub(super) listed: Vec<Arc<Allocation>>,
    pub(super) scratch: Option<Arc<Allocation>>,
}

impl Buffers {
    pub(super) fn of(&self, operand: &Operand) -> &Allocation {
        match operand.buffer {
            SCRATCH => self.scratch.as_ref().expect("steps that use the scratch have asked for it"),
            index => &self.listed[index],
        }
    }
}

/// Ops that run in order. Each has leaves of its own, so no backend fuses it on assumptions about ggml's allocator.
pub(super) struct Graph {
    pub(super) handle: Handle,
    announced_after: Cell<Option<u64>>,
    _context: Context,
}

impl Graph {
    /// The steps, of which there must be one, are an [`Expansion`](super::expand::Expansion)'s.
    pub(super) fn new(api: &Arc<Api>, steps: &[Node], buffers: &Buffers) -> Result<Graph> {
        let tensors = steps.len() * TENSORS_PER_NODE;
        let context = Context::new(api, tensors, tensors);
        // SAFETY: the context has room for this graph.
        let handle = unsafe { (api.new_graph_custom)(context.handle, tensors, false) };
        for step in steps {
            let op = context.lower(step, |operand| buffers.of(operand).tensor(&context, &operand.layout))?;
            buffers.of(step.output()).place(op, &step.output().layout)?;
            // SAFETY: the graph has room for every tensor. Only this call marks an op as one to compute.
            unsafe { (api.build_forward_expand)(handle, op) };
        }
        Ok(Graph { handle, announced_after: Cell::new(None), _context: context })
    }

    /// Tells backends whether they have seen this graph before, so that a server is sent it only once.
    ///
    /// A server forgets its graphs whenever it frees a buffer, and then hangs up if it is asked to repeat one.
    pub(super) fn announce(&self, api: &Api, turn: &Turn) {
        // A scheduler of ggml's in this process would count from 1.
        static NEXT: AtomicU64 = AtomicU64::new(1 << 63);
        if self.announced_after.replace(Some(turn.frees)) != Some(turn.frees) {
            // SAFETY: the graph is this ggml's, and is not in use.
            unsafe { crate::abi::Graph::identify(&api.host, self.handle.0, NEXT.fetch_add(1, Ordering::Relaxed)) };
        }
    }
}
