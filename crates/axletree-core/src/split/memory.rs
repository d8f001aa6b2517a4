//! A split's two kinds of memory: the main member's, and the one that divides rows.
//!
//! Both wrap the members' buffers rather than exposing them, so that the core orders the split's work and the
//! members' work separately.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::{Shard, Team};
use crate::order::{intersect, lock};
use crate::{Buffer, BufferType, BufferTypeInfo, Layout, Result, Tensor, backend};

pub(super) struct WholeMemory(pub(super) BufferType);

// SAFETY: its buffers and their padding are the main member's.
unsafe impl backend::BufferType for WholeMemory {
    fn info(&self) -> BufferTypeInfo {
        self.0.info().clone().host(false)
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        Ok(Box::new(WholeBuffer(self.0.allocate(size)?)))
    }

    fn padded_size(&self, weights: &Layout) -> usize {
        self.0.padded_size(weights)
    }
}

pub(super) struct WholeBuffer(pub(super) Buffer);

impl WholeBuffer {
    fn tensor(&self, layout: &Layout) -> Tensor {
        Tensor::new(self.0.clone(), *layout)
    }
}

// SAFETY: it offers no host memory.
unsafe impl backend::Buffer for WholeBuffer {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        self.tensor(tensor).write_at(offset, data)
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        self.tensor(tensor).read_at(offset, data)
    }

    fn init_tensor(&self, tensor: &Layout) -> Result<()> {
        self.0.tensor(*tensor).map(drop)
    }

    fn reset(&self) -> Result<()> {
        self.0.reset()
    }

    unsafe fn fill(&self, tensor: &Layout, offset: usize, len: usize, value: u8) -> Result<()> {
        self.tensor(tensor).fill(offset, len, value)
    }

    unsafe fn clear(&self, _: usize, value: u8) -> Result<()> {
        self.0.clear(value)
    }

    unsafe fn copy_from(&self, tensor: &Layout, source: &Tensor) -> Result<bool> {
        let Some(from) = source.buffer().downcast::<WholeBuffer>() else { return Ok(false) };
        self.tensor(tensor).copy_from(&from.tensor(source.layout())).map(|()| true)
    }
}

pub(super) struct SplitMemory(pub(super) Arc<Team>);

// SAFETY: its buffers reach memory only through the members' checked handles.
unsafe impl backend::BufferType for SplitMemory {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new(format!("{} split", self.0.main().name()))
    }

    /// Only addresses: the members' memory is allocated for each tensor, once its shape is known.
    fn allocate(&self, _: usize) -> Result<Box<dyn backend::Buffer>> {
        Ok(Box::new(SplitBuffer { team: self.0.clone(), tensors: Mutex::default() }))
    }
}

pub(super) struct SplitBuffer {
    team: Arc<Team>,
    /// By offset. They do not overlap.
    tensors: Mutex<BTreeMap<usize, Arc<SplitTensor>>>,
}

pub(super) struct SplitTensor {
    pub(super) whole: Layout,
    pub(super) shards: Vec<(Shard, Tensor)>,
}

impl SplitBuffer {
    /// The tensor with this layout. A new one is zero, and replaces any that it overlaps.
    pub(super) fn tensor(&self, layout: &Layout) -> Result<Arc<SplitTensor>> {
        let mut tensors = lock(&self.tensors);
        if let Some(known) = tensors.get(&layout.offset()).filter(|known| known.whole == *layout) {
            return Ok(known.clone());
        }
        let shards = self.team.shards(layout)?;
        let span = |layout: &Layout| layout.offset()..layout.offset() + layout.size();
        tensors.retain(|_, known| !intersect(&span(&known.whole), &span(layout)));
        let allocate = |shard: Shard| {
            self.team.members[shard.member].buffer_type().tensor(shard.layout).map(|tensor| (shard, tensor))
        };
        let tensor =
            Arc::new(SplitTensor { whole: *layout, shards: shards.into_iter().map(allocate).collect::<Result<_>>()? });
        // An empty tensor may share its offset with a real one.
        if !layout.is_empty() {
            tensors.insert(layout.offset(), tensor.clone());
        }
        Ok(tensor)
    }
}

impl SplitTensor {
    /// The pieces of `len` bytes at `offset`: each one's shard, its offset there, and its range within the `len`.
    fn pieces(&self, offset: usize, len: usize) -> impl Iterator<Item = (&Tensor, usize, Range<usize>)> {
        let (row, matrix) = (self.whole.row_bytes(), self.whole.strides()[2].max(1));
        (offset / matrix..(offset + len).div_ceil(matrix)).flat_map(move |index| {
            self.shards.iter().filter_map(move |(shard, tensor)| {
                let (first, size) = (index * matrix + shard.rows.start * row, shard.rows.len() * row);
                let (start, end) = (first.max(offset), (first + size).min(offset + len));
                (start < end).then(|| (tensor, index * size + start - first, start - offset..end - offset))
            })
        })
    }

    pub(super) fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        self.pieces(offset, data.len()).try_for_each(|(shard, at, part)| shard.read_at(at, &mut data[part]))
    }
}

// SAFETY: it offers no host memory.
unsafe impl backend::Buffer for SplitBuffer {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        self.tensor(tensor)?
            .pieces(offset, data.len())
            .try_for_each(|(shard, at, part)| shard.write_at(at, &data[part]))
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        self.tensor(tensor)?.read(offset, data)
    }

    fn init_tensor(&self, tensor: &Layout) -> Result<()> {
        self.tensor(tensor).map(drop)
    }

    unsafe fn clear(&self, _: usize, value: u8) -> Result<()> {
        let tensors = lock(&self.tensors);
        tensors.values().flat_map(|tensor| &tensor.shards).try_for_each(|(_, shard)| shard.buffer().clear(value))
    }
}
