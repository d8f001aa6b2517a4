//! Tensors that are worked out from a checkpoint's own, row by row as they load.

use std::fmt;
use std::sync::Arc;

use axletree_core::Result;
use axletree_quant::{DType, decode};

use super::{Origin, StoredTensor};
use crate::errors::invalid_model;

/// Writes the row with this index, given the sources.
type FillRow = dyn Fn(&[StoredTensor], usize, &mut [u8]) -> Result<()> + Send + Sync;

pub(super) struct Derived {
    pub(super) sources: Vec<StoredTensor>,
    row_bytes: usize,
    fill_row: Box<FillRow>,
}

impl Derived {
    pub(super) fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        let mut rows = (offset / self.row_bytes..).zip(bytes.chunks_exact_mut(self.row_bytes));
        rows.try_for_each(|(index, row)| (self.fill_row)(&self.sources, index, row)).map(|()| bytes)
    }
}

impl fmt::Debug for Derived {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Derived").field("sources", &self.sources).finish_non_exhaustive()
    }
}

impl StoredTensor {
    fn derived(
        dtype: DType,
        shape: Vec<usize>,
        sources: Vec<StoredTensor>,
        fill_row: impl Fn(&[StoredTensor], usize, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> StoredTensor {
        let row_bytes = super::row_bytes(dtype, &shape);
        let origin = Origin::Derived(Arc::new(Derived { sources, row_bytes, fill_row: Box::new(fill_row) }));
        StoredTensor { dtype, shape, is_bytes: false, origin }
    }

    pub(crate) fn map_values(&self, change: fn(f32) -> f32) -> StoredTensor {
        Self::derived(DType::F32, self.shape.clone(), vec![self.clone()], move |sources, index, row| {
            let mut values = vec![0.0; row.len() / size_of::<f32>()];
            decode(sources[0].dtype, &sources[0].rows(index..index + 1)?, &mut values).map_err(invalid_model)?;
            row.as_chunks_mut().0.iter_mut().zip(values).for_each(|(to, value)| *to = change(value).to_ne_bytes());
            Ok(())
        })
    }

    /// Matrices of one type and shape, as one tensor with a new outermost dimension.
    pub(crate) fn stacked(matrices: Vec<StoredTensor>) -> Result<StoredTensor> {
        let (dtype, [rows, columns]) = match matrices.first() {
            Some(first) if matrices.iter().all(|other| (other.dtype, &other.shape) == (first.dtype, &first.shape)) => {
                (first.dtype, first.dimensions()?)
            }
            _ => return Err(invalid_model("the experts differ in type or shape")),
        };
        Ok(Self::derived(dtype, vec![matrices.len(), rows, columns], matrices, move |sources, index, row| {
            row.copy_from_slice(&sources[index / rows].rows(index % rows..index % rows + 1)?);
            Ok(())
        }))
    }

    /// Each matrix of a stack, transposed.
    pub(crate) fn transposed(self) -> Result<StoredTensor> {
        let ([count, rows, columns], size) = (self.dimensions()?, self.dtype.block_bytes());
        Ok(Self::derived(self.dtype, vec![count, columns, rows], vec![self], move |sources, index, row| {
            let (first, column) = (index / columns * rows, index % columns);
            let matrix = sources[0].rows(first..first + rows)?;
            for (to, from) in row.chunks_exact_mut(size).zip(matrix.chunks_exact(columns * size)) {
                to.copy_from_slice(&from[column * size..][..size]);
            }
            Ok(())
        }))
    }

    /// The even and the odd indices of the second dimension: rows in a stack of matrices, or values in one of vectors.
    pub(crate) fn deinterleaved(mut self) -> Result<[StoredTensor; 2]> {
        if self.shape.len() == 2 {
            self.shape.push(1);
        }
        let [count, rows, columns] = self.dimensions()?;
        if !rows.is_multiple_of(2) {
            return Err(invalid_model(format!("{rows} outputs cannot be halved")));
        }
        Ok([0, 1].map(|parity| {
            Self::derived(self.dtype, vec![count, rows / 2, columns], vec![self.clone()], move |sources, index, row| {
                row.copy_from_slice(&sources[0].rows(2 * index + parity..2 * index + parity + 1)?);
                Ok(())
            })
        }))
    }

    /// Joins blocks of 32 codes, two to a byte, with a byte of scale for each, into ggml's blocks.
    pub(crate) fn with_mxfp4_scales(mut self, scales: StoredTensor) -> Result<StoredTensor> {
        const CODE_BYTES: usize = 16;
        let [count, rows, blocks] = scales.dimensions()?;
        if self.shape != [count, rows, blocks, CODE_BYTES] || !(self.is_bytes && scales.is_bytes) {
            return Err(invalid_model(format!("there must be a byte for each of the blocks {:?}", self.shape)));
        }
        self.shape = vec![count, rows, blocks * CODE_BYTES];
        let shape = vec![count, rows, blocks * DType::MXFP4.block_len()];
        Ok(Self::derived(DType::MXFP4, shape, vec![self, scales], |sources, index, row| {
            let (codes, scales) = (sources[0].rows(index..index + 1)?, sources[1].rows(index..index + 1)?);
            let from = codes.as_chunks::<CODE_BYTES>().0.iter().zip(scales.iter());
            for ([scale, packed @ ..], (codes, &own)) in
                row.as_chunks_mut::<{ CODE_BYTES + 1 }>().0.iter_mut().zip(from)
            {
                // Here a byte holds neighbours. In ggml it holds values half a block apart.
                let code = |at: usize| codes[at / 2] >> (at % 2 * 4) & 0xF;
                (*scale, *packed) = (own, std::array::from_fn(|at| code(at) | code(at + CODE_BYTES) << 4));
            }
            Ok(())
        }))
    }

    fn dimensions<const RANK: usize>(&self) -> Result<[usize; RANK]> {
        (self.shape.as_slice().try_into().ok().filter(|_| !self.shape.contains(&0)))
            .ok_or_else(|| invalid_model(format!("the shape {:?} must have {RANK} dimensions", self.shape)))
    }
}
