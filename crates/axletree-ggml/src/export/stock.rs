//! Runs the nodes that we decline on ggml's own CPU backend, in whatever host memory they lie.

use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::ptr::null;

use axletree_core::{Error, ErrorKind, Result};

use super::buffer::Memory;
use super::{device, host};
use crate::abi::{AbortCallback, Graph, MAX_SOURCES, Status, Tensor, Word};

/// A stock CPU device, which lives for ever.
#[derive(Clone, Copy)]
pub(super) struct StockDevice(pub(super) Word);

// SAFETY: ggml's devices never change, and any thread may use them.
unsafe impl Send for StockDevice {}
// SAFETY: as above.
unsafe impl Sync for StockDevice {}

impl StockDevice {
    pub(super) fn supports(self, node: &Tensor) -> bool {
        // SAFETY: both are the host's.
        unsafe { (host().calls.backend_dev_supports_op)(self.0, node) }
    }

    /// # Safety
    /// `F` is the type of a pointer to the function.
    pub(super) unsafe fn extension<F: Copy>(self, name: &CStr) -> Option<F> {
        // SAFETY: the device is the host's, and the caller vouches for the type.
        unsafe { host().extension((host().calls.backend_dev_backend_reg)(self.0), name) }
    }

    pub(super) fn open(self) -> Result<StockBackend> {
        // SAFETY: the device is the host's.
        let backend = unsafe { (host().calls.backend_dev_init)(self.0, null()) };
        if backend.is_null() {
            return Err(Error::new(ErrorKind::Backend, "the stock CPU backend did not start"));
        }
        Ok(StockBackend { device: self, backend })
    }
}

pub(super) struct StockBackend {
    device: StockDevice,
    pub(super) backend: Word,
}

// SAFETY: a backend belongs to no thread, and the host uses the stream that owns it from one at a time.
unsafe impl Send for StockBackend {}
// SAFETY: as above.
unsafe impl Sync for StockBackend {}

impl StockBackend {
    /// # Safety
    /// The callback and its data stay valid until others are set.
    pub(super) unsafe fn configure(&self, threads: Option<usize>, abort: Option<AbortCallback>, data: Word) {
        // SAFETY: these are ggml's declarations.
        unsafe {
            let set_threads = self.device.extension::<unsafe extern "C" fn(Word, c_int)>(c"ggml_backend_set_n_threads");
            set_threads.zip(threads).inspect(|&(set, threads)| set(self.backend, threads as c_int));
            type SetAbort = unsafe extern "C" fn(Word, Option<AbortCallback>, Word);
            self.device
                .extension::<SetAbort>(c"ggml_backend_set_abort_callback")
                .inspect(|set| set(self.backend, abort, data));
        }
    }

    /// Runs nodes of a graph that the host has asked for.
    pub(super) fn run(&self, device: &'static device::Exported, graph: &Graph, nodes: Range<usize>) -> Result<()> {
        let reads_repacked = |node: &Tensor| node.sources().any(|source| device.is_repacked(source));
        let is_plain = |node: &&Tensor| crate::ops::is_view(host().op_name(node)) || !reads_repacked(node);
        for run in graph.nodes()[nodes].chunk_by(|a, b| is_plain(a) && is_plain(b)) {
            if is_plain(&run[0]) { self.compute(graph, run) } else { self.compute_unpacked(device, graph, run[0]) }?;
        }
        Ok(())
    }

    fn compute(&self, graph: &Graph, nodes: &[&Tensor]) -> Result<()> {
        // SAFETY: the nodes are the host's or copies of them, over memory that the stock backend can address.
        match graph.with_nodes(nodes, |view| unsafe { (host().calls.backend_graph_compute)(self.backend, view) }) {
            status if status == Status::Success as c_int => Ok(()),
            status if status == Status::Aborted as c_int => Err(Error::cancelled()),
            status => {
                Err(Error::new(ErrorKind::Backend, format_args!("the stock CPU backend failed with status {status}")))
            }
        }
    }

    /// The stock backend cannot read repacked weights, so it gets a copy of the node over ordinary copies of them.
    fn compute_unpacked(&self, device: &'static device::Exported, graph: &Graph, node: &Tensor) -> Result<()> {
        let mut unpacked: Vec<(&Tensor, axletree_core::Tensor, Vec<u64>)> = Vec::new();
        let mut moved = |tensor: &'_ Tensor| -> Result<Tensor> {
            let root = tensor.root();
            if !device.is_repacked(tensor) {
                return Ok(tensor.clone());
            }
            if !unpacked.iter().any(|known| std::ptr::eq(known.0, root)) {
                let weights = Memory::holding(device, root)?.locate(root)?.0;
                let mut words = vec![0u64; weights.layout().size().div_ceil(8)];
                weights.read_at(0, &mut bytemuck::cast_slice_mut::<u64, u8>(&mut words)[..weights.layout().size()])?;
                // SAFETY: the root is one of the node's, which outlive this call.
                unpacked.push((unsafe { &*std::ptr::from_ref(root) }, weights, words));
            }
            let (.., words) = unpacked.iter_mut().find(|known| std::ptr::eq(known.0, root)).expect("it was just added");
            Ok(tensor.moved_to(words.as_mut_ptr().expose_provenance() + tensor.view_offset))
        };
        let sources = (0..MAX_SOURCES).map(|slot| node.source(slot).map(&mut moved).transpose());
        let (sources, mut copy) = (sources.collect::<Result<Vec<_>>>()?, moved(node)?);
        sources
            .iter()
            .enumerate()
            .filter_map(|(slot, source)| Some((slot, source.as_ref()?)))
            .for_each(|(slot, source)| copy.set_source(slot, source));
        self.compute(graph, &[&copy])?;
        // An optimizer's step changes weights in place.
        let changed = unpacked.iter().find(|known| std::ptr::eq(known.0, node.root()));
        changed.map_or(Ok(()), |(_, weights, words)| {
            weights.write_at(0, &bytemuck::cast_slice::<u64, u8>(words)[..weights.layout().size()])
        })
    }
}

impl Drop for StockBackend {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is not used again.
        unsafe { (host().calls.backend_free)(self.backend) }
    }
}
