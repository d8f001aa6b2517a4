//! Reads and writes tensors of any layout, a row at a time.

use std::ops::Range;

use axletree_core::{DType, Layout, Shape};

/// A row's index in the three outer dimensions.
pub(crate) type RowIndex = [usize; 3];

/// Every row of a shape, in order.
pub(crate) fn row_indices(shape: Shape) -> impl Iterator<Item = RowIndex> {
    (0..shape[1] * shape[2] * shape[3]).map(move |n| [n % shape[1], n / shape[1] % shape[2], n / shape[1] / shape[2]])
}

/// The bytes of a buffer that a layout reaches.
pub(crate) fn span(layout: &Layout) -> Range<usize> {
    layout.offset()..layout.offset() + layout.size()
}

/// Where a row's blocks start, counting from the tensor's first byte.
pub(crate) fn block_starts(layout: &Layout, row: RowIndex) -> impl Iterator<Item = usize> + use<> {
    let strides = layout.strides();
    let start = row[0] * strides[1] + row[1] * strides[2] + row[2] * strides[3];
    (0..layout.shape()[0] / layout.dtype().block_len()).map(move |block| start + block * strides[0])
}

/// Stores packed rows at these indices, in order. `bytes` is the layout's [`span`].
pub(crate) fn scatter(layout: &Layout, rows: impl IntoIterator<Item = RowIndex>, packed: &[u8], bytes: &mut [u8]) {
    let starts = rows.into_iter().flat_map(|row| block_starts(layout, row));
    for (start, block) in starts.zip(packed.chunks_exact(layout.dtype().block_bytes())) {
        bytes[start..start + block.len()].copy_from_slice(block);
    }
}

/// The values of packed blocks.
pub(crate) fn decode(dtype: DType, packed: &[u8]) -> Vec<f64> {
    match dtype {
        DType::I32 => packed.as_chunks().0.iter().map(|&raw| i32::from_le_bytes(raw).into()).collect(),
        DType::I64 => packed.as_chunks().0.iter().map(|&raw| i64::from_le_bytes(raw) as f64).collect(),
        _ => {
            let mut values = vec![0.0; packed.len() / dtype.block_bytes() * dtype.block_len()];
            axletree_quant::decode(dtype, packed, &mut values).expect("whole blocks of real values");
            values.into_iter().map(f64::from).collect()
        }
    }
}

/// Packs values as a type that has an encoder, or as integers.
pub(crate) fn encode(dtype: DType, values: &[f64]) -> Vec<u8> {
    match dtype {
        DType::I32 => values.iter().flat_map(|&value| (value as i32).to_le_bytes()).collect(),
        DType::I64 => values.iter().flat_map(|&value| (value as i64).to_le_bytes()).collect(),
        _ => {
            let values: Vec<f32> = values.iter().map(|&value| value as f32).collect();
            let mut packed = vec![0; values.len() / dtype.block_len() * dtype.block_bytes()];
            axletree_quant::encode(dtype, &values, &mut packed).expect("whole blocks of a type with an encoder");
            packed
        }
    }
}

/// A tensor to read, in its ordinary format.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(crate) layout: Layout,
    /// The layout's [`span`].
    pub(crate) bytes: &'a [u8],
}

impl View<'_> {
    pub(crate) fn shape(&self) -> Shape {
        self.layout.shape()
    }

    pub(crate) fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    pub(crate) fn packed_row(&self, row: RowIndex) -> Vec<u8> {
        let (mut starts, size) = (block_starts(&self.layout, row), self.dtype().block_bytes());
        if self.layout.has_contiguous_rows() {
            return starts.next().map_or(Vec::new(), |start| self.bytes[start..][..self.layout.row_bytes()].to_vec());
        }
        starts.flat_map(|start| &self.bytes[start..start + size]).copied().collect()
    }

    pub(crate) fn packed(&self) -> Vec<u8> {
        row_indices(self.shape()).map(|row| self.packed_row(row)).collect::<Vec<_>>().concat()
    }

    pub(crate) fn row(&self, row: RowIndex) -> Vec<f64> {
        decode(self.dtype(), &self.packed_row(row))
    }

    /// The row that broadcasting puts at this index of a larger tensor.
    pub(crate) fn repeated_row(&self, row: RowIndex) -> Vec<f64> {
        self.row(std::array::from_fn(|axis| row[axis] % self.shape()[axis + 1]))
    }

    /// The rows of one matrix in a stack.
    pub(crate) fn matrix(&self, [a, b]: [usize; 2]) -> impl Iterator<Item = Vec<f64>> {
        (0..self.shape()[1]).map(move |row| self.row([row, a, b]))
    }

    pub(crate) fn values(&self) -> Vec<f64> {
        decode(self.dtype(), &self.packed())
    }
}
