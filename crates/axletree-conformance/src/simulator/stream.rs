//! A simulator's streams, which do their work only when a fence is waited for.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use axletree_core::{Error, ErrorKind, Layout, Node, Operand, Program, Result, RunOptions, Tensor, backend};

use super::memory::{Bytes, PinnedMemory, Reservation, reach};
use super::{Activity, Fault, Hardware, lock};
use crate::reference::view::View;
use crate::reference::{compute, each_node};

type Work = Box<dyn FnOnce() -> Result<()> + Send>;

/// The work between two fences.
struct Batch {
    work: Mutex<Vec<Work>>,
    result: OnceLock<Result<()>>,
}

struct Backlog {
    hardware: Arc<Hardware>,
    stream: usize,
    batches: Mutex<VecDeque<Arc<Batch>>>,
}

pub(super) struct Queue {
    backlog: Arc<Backlog>,
    unfenced: Vec<Work>,
    scratch: Option<Reservation>,
}

/// Holds its memory weakly, as hardware would, so that memory freed too early is noticed.
struct Compiled {
    nodes: Vec<Node>,
    buffers: Vec<Weak<Bytes>>,
}

fn alive<T>(weak: &Weak<T>) -> Result<Arc<T>> {
    weak.upgrade().ok_or_else(|| Error::new(ErrorKind::Backend, "memory or a program was freed while in flight"))
}

impl Compiled {
    fn run_node(&self, node: &Node) -> Result<()> {
        let load = |input: &Operand| Ok(alive(&self.buffers[input.buffer])?.load(&input.layout));
        let loaded = node.inputs().iter().map(load).collect::<Result<Vec<_>>>()?;
        let inputs = node.inputs().iter().zip(&loaded).map(|(input, bytes)| View { layout: input.layout, bytes });
        let (computed, Operand { buffer, layout }) = (compute(node, &inputs.collect::<Vec<_>>())?, node.output());
        alive(&self.buffers[*buffer])?.with(layout, 0, layout.size(), |bytes| computed.store(layout, bytes));
        Ok(())
    }
}

/// One end of a copy.
enum End {
    Device(Weak<Bytes>, Layout),
    Host(Tensor),
}

impl End {
    fn of(hardware: &Arc<Hardware>, tensor: &Tensor) -> Option<End> {
        if let Some(bytes) = reach(hardware, tensor.buffer()) {
            return Some(End::Device(Arc::downgrade(bytes), *tensor.layout()));
        }
        (tensor.buffer().host_memory().is_some() && !tensor.layout().is_weights()).then(|| End::Host(tensor.clone()))
    }

    fn is_pageable(&self) -> bool {
        matches!(self, End::Host(tensor) if tensor.buffer().buffer_type().downcast::<PinnedMemory>().is_none())
    }
}

fn host_bytes(tensor: &Tensor) -> *mut [u8] {
    let start = tensor.buffer().host_memory().expect("checked by `End::of`").as_ptr();
    std::ptr::slice_from_raw_parts_mut(start.wrapping_add(tensor.layout().offset()), tensor.layout().size())
}

impl Queue {
    pub(super) fn new(hardware: Arc<Hardware>, stream: usize) -> Queue {
        Queue {
            backlog: Arc::new(Backlog { hardware, stream, batches: Mutex::default() }),
            unfenced: Vec::new(),
            scratch: None,
        }
    }
}

impl backend::Stream for Queue {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Any + Send>> {
        let hardware = &self.backlog.hardware;
        hardware.attempt(Fault::Compile)?;
        if self.scratch.is_none() && hardware.options.scratch > 0 && !program.nodes().is_empty() {
            self.scratch = Some(Reservation::new(hardware, hardware.options.scratch)?);
        }
        let buffers =
            program.buffers().iter().map(|buffer| reach(hardware, buffer).map_or(Weak::new(), Arc::downgrade));
        Ok(Box::new(Arc::new(Compiled { nodes: program.nodes().to_vec(), buffers: buffers.collect() })))
    }

    unsafe fn run(&mut self, compiled: &mut (dyn Any + Send), program: &Program, options: &RunOptions) -> Result<()> {
        let Backlog { hardware, stream, .. } = &*self.backlog;
        hardware.attempt(Fault::Submit)?;
        hardware.log(Activity::Run { stream: *stream, nodes: program.nodes().len() });
        let compiled = Arc::downgrade(compiled.downcast_ref::<Arc<Compiled>>().expect("this stream compiled it"));
        let (fate, options) = (hardware.attempt(Fault::Run).map(drop), options.clone());
        self.unfenced.push(Box::new(move || {
            let compiled = alive(&compiled)?;
            let reached = compiled.nodes.len() / if fate.is_ok() { 1 } else { 2 };
            each_node(&compiled.nodes[..reached], &options, |node| compiled.run_node(node)).and(fate)
        }));
        Ok(())
    }

    fn signal(&mut self) -> Result<Option<Arc<dyn backend::Fence>>> {
        let batch = Arc::new(Batch { work: Mutex::new(std::mem::take(&mut self.unfenced)), result: OnceLock::new() });
        lock(&self.backlog.batches).push_back(batch.clone());
        Ok(Some(Arc::new(Fence { backlog: self.backlog.clone(), batch })))
    }

    fn wait(&mut self, fence: &Arc<dyn backend::Fence>) -> Result<bool> {
        let Backlog { hardware, stream, .. } = &*self.backlog;
        if !hardware.options.device_waits {
            return Ok(false);
        }
        hardware.log(Activity::Wait { stream: *stream });
        let fence = fence.clone();
        // A failure belongs to the stream that it happened on.
        self.unfenced.push(Box::new(move || fence.wait().or(Ok(()))));
        Ok(true)
    }

    unsafe fn copy(&mut self, source: &Tensor, destination: &Tensor) -> Result<bool> {
        let Backlog { hardware, stream, .. } = &*self.backlog;
        let (Some(from), Some(to)) = (End::of(hardware, source), End::of(hardware, destination)) else {
            return Ok(false);
        };
        hardware.attempt(Fault::Submit)?;
        let pageable = from.is_pageable() || to.is_pageable();
        hardware.log(Activity::Copy { stream: *stream, bytes: source.layout().size(), pageable });
        let fate = hardware.attempt(Fault::Copy);
        self.unfenced.push(Box::new(move || {
            fate?;
            let data = match from {
                End::Device(bytes, layout) => alive(&bytes)?.load(&layout),
                // SAFETY: the tensor lies in its buffer, and the core keeps writers off it until the fence.
                End::Host(tensor) => unsafe { &*host_bytes(&tensor) }.to_vec(),
            };
            match to {
                End::Device(bytes, layout) => alive(&bytes)?.store(&layout, &data),
                // SAFETY: the tensor is writable, and the core keeps all other work off it until the fence.
                End::Host(tensor) => unsafe { &mut *host_bytes(&tensor) }.copy_from_slice(&data),
            }
            Ok(())
        }));
        Ok(true)
    }
}

struct Fence {
    backlog: Arc<Backlog>,
    batch: Arc<Batch>,
}

impl backend::Fence for Fence {
    fn wait(&self) -> Result<()> {
        let Backlog { hardware, stream, batches } = &*self.backlog;
        loop {
            // The queue is not locked while a batch runs, since the batch may wait for a stream that waits for this one.
            let oldest = lock(batches).front().cloned();
            if let Some(result) = self.batch.result.get() {
                return result.clone();
            }
            let oldest = oldest.expect("an unfinished batch is still queued");
            oldest.result.get_or_init(|| {
                let results: Vec<_> = std::mem::take(&mut *lock(&oldest.work)).into_iter().map(|work| work()).collect();
                hardware.log(Activity::Finished { stream: *stream });
                results.into_iter().collect()
            });
            lock(batches).pop_front_if(|front| Arc::ptr_eq(front, &oldest));
        }
    }

    fn poll(&self) -> bool {
        self.batch.result.get().is_some()
    }
}
