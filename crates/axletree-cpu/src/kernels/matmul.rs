//! What the matrix kernels of every format have in common.

use axletree_core::DType;

use super::activations::{Rounding, record_bytes};
use crate::isa::{Isa, MAX_LANES};
use crate::pack::Field;

/// Panels in one call of a direct kernel.
pub(crate) const PANELS: usize = 4;
/// Weight rows in a block of results, which is also its stride from token to token.
pub(crate) const BLOCK_ROWS: usize = PANELS * MAX_LANES;
/// Unpacked weights stay within this, to remain in the L1 cache beside the activations that pass through.
pub(super) const UNPACKED_BYTES: usize = 20 << 10;
/// The scratch that a matrix kernel needs.
pub(crate) const MATMUL_SCRATCH: usize = 2 * UNPACKED_BYTES;

/// One matrix of weights.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub(crate) data: *const u8,
    pub(crate) dtype: DType,
    pub(crate) columns: usize,
    pub(crate) rows: usize,
    /// Bytes from value to value and from row to row, were it not repacked.
    pub(crate) strides: [usize; 2],
}

impl Matrix {
    /// Whether there are no gaps between its rows.
    pub(super) fn is_dense(&self) -> bool {
        self.dtype.row_bytes(self.columns) == Some(self.strides[1])
    }

    pub(super) fn end(&self) -> *const u8 {
        self.data.wrapping_add(self.rows.wrapping_mul(self.strides[1]))
    }
}

/// The form that a kernel takes activations in. Kernels with equal forms share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// Rows of 32-bit lanes, each one `f32` or two BF16 values.
    Floats { per_lane: usize },
    /// Tiles of tokens, which hold each token's record for the first group, then for the second, and so on.
    Integers(Rounding),
}

impl Form {
    /// Bytes for one token.
    pub(crate) fn row_bytes(self, columns: usize) -> usize {
        match self {
            // The extra line keeps a tile's rows out of each other's cache sets.
            Form::Floats { per_lane } => ((columns / per_lane).next_multiple_of(32) + 16) * 4,
            Form::Integers(Rounding { steps, wide, .. }) => columns / (4 * steps) * record_bytes(steps, wide),
        }
    }
}

/// `(form, values, tile, slot, width)`: stores one token in a tile that is `width` tokens wide.
pub(crate) type Prepare = unsafe fn(Form, &[f32], *mut u8, usize, usize);

/// One of a format's two ways to multiply.
#[derive(Clone, Copy)]
pub(crate) struct Way<Kernel> {
    pub(crate) form: Form,
    pub(crate) multiply: Kernel,
}

/// A call of a matrix kernel. It sets `results[token * BLOCK_ROWS + row]`.
pub(crate) struct Call {
    pub(crate) matrix: Matrix,
    /// The matrix that is likely to be read after this one, such as the next expert's.
    pub(crate) following: *const u8,
    pub(crate) activations: *const u8,
    pub(crate) tokens: usize,
    pub(crate) results: *mut f32,
    pub(crate) scratch: *mut u8,
}

impl Call {
    /// What will be read some bytes after a place in the matrix.
    pub(super) fn ahead_of(&self, place: *const u8, bytes: usize) -> *const u8 {
        let ahead = place.wrapping_add(bytes);
        ahead.addr().checked_sub(self.matrix.end().addr()).map_or(ahead, |beyond| self.following.wrapping_add(beyond))
    }
}

/// A format's kernels.
#[derive(Clone, Copy)]
pub(crate) struct MatMulKernels {
    /// How its blocks are repacked, if they are.
    pub(crate) fields: Option<&'static [Field]>,
    pub(crate) prepare: Prepare,
    /// For a few tokens, which form one tile: reads each weight once. Takes each panel's first row. The last panels
    /// may repeat the first, and their results are then not wanted.
    pub(crate) direct: Way<unsafe fn(&Call, [usize; PANELS])>,
    /// For many tokens: unpacks weights into the cache first. Takes the first of up to `BLOCK_ROWS` rows, and may
    /// fill results up to the end of the last tile.
    pub(crate) batch: Way<unsafe fn(&Call, usize)>,
    /// Tokens in a tile of the batch kernel.
    pub(crate) tile_tokens: usize,
    /// The most tokens for which the direct kernel is faster.
    pub(crate) direct_tokens: usize,
}

/// How far ahead of each stream a direct kernel asks for weights. A single stream must cover the memory's latency
/// alone, and with room to spare, since a large block is not read at an even pace.
pub(super) const fn prefetch_bytes<S: Isa>() -> usize {
    if S::STREAMS == 1 { 16 << 10 } else { 2 << 10 }
}

/// Divides `len` into equal chunks of at most `limit`, and returns their size.
pub(crate) fn even_chunk(len: usize, limit: usize) -> usize {
    len.div_ceil(len.div_ceil(limit).max(1)).max(1)
}

impl MatMulKernels {
    pub(crate) fn takes_activations_like(&self, other: &MatMulKernels) -> bool {
        let key = |product: &MatMulKernels| {
            (product.direct.form, product.batch.form, product.tile_tokens, product.direct_tokens)
        };
        key(self) == key(other)
    }
}
