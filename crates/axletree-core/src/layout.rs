//! Where a tensor's values lie in a buffer.

use std::fmt;
use std::ops::Range;

use crate::error::{ensure, invalid};
use crate::{DType, Result};

/// A tensor's extent in four dimensions, innermost first as in ggml: a matrix is `[columns, rows, 1, 1]`.
pub type Shape = [usize; 4];

/// A type, a shape, byte strides and a byte offset. Views are layouts over the same bytes.
///
/// Every layout is valid: its size does not overflow, rows are whole blocks, and plain numbers are aligned.
///
/// ```
/// use axletree_core::{DType, Layout};
///
/// let matrix = Layout::new(DType::F32, &[4, 3])?;
/// let column = matrix.slice(0, 1..2)?;
/// assert_eq!((column.shape(), column.offset()), ([1, 3, 1, 1], 4));
/// assert!(!column.is_contiguous());
/// # Ok::<(), axletree_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    dtype: DType,
    shape: Shape,
    strides: [usize; 4],
    offset: usize,
    weights: bool,
}

/// Sizes stay below this, so that sums and small multiples of them cannot overflow.
const LARGEST: usize = usize::MAX >> 4;

impl Layout {
    /// A contiguous layout at offset 0. Missing dimensions are 1.
    pub fn new(dtype: DType, dims: &[usize]) -> Result<Layout> {
        ensure!(dims.len() <= 4, "a tensor has at most 4 dimensions, not {}", dims.len());
        let mut shape = [1; 4];
        shape[..dims.len()].copy_from_slice(dims);
        let row = (shape[0] / dtype.block_len()).saturating_mul(dtype.block_bytes());
        let plane = row.saturating_mul(shape[1]);
        Layout::strided(dtype, shape, [dtype.block_bytes(), row, plane, plane.saturating_mul(shape[2])], 0)
    }

    /// A contiguous layout for a matrix, or a stack of them, that its backend may repack.
    ///
    /// The host writes and reads it in the ordinary format. Graphs can only read it, whole, as the first input of
    /// a matrix product or a row lookup.
    pub fn weights(dtype: DType, dims: &[usize]) -> Result<Layout> {
        ensure!(!dtype.is_integer(), "weights cannot be {dtype}");
        Ok(Layout { weights: true, ..Layout::new(dtype, dims)? })
    }

    /// A layout with any byte strides. The first stride is from block to block.
    pub fn strided(dtype: DType, shape: Shape, strides: [usize; 4], offset: usize) -> Result<Layout> {
        let block = dtype.block_len();
        ensure!(shape[0].is_multiple_of(block), "{dtype} rows must be a multiple of {block} long, not {}", shape[0]);
        if dtype.is_quantized() {
            ensure!(strides[0] == dtype.block_bytes(), "the blocks of a {dtype} row must be adjacent");
        } else {
            let aligned = strides.iter().chain([&offset]).all(|bytes| bytes.is_multiple_of(dtype.block_bytes()));
            ensure!(aligned, "offset {offset} and strides {strides:?} are not aligned for {dtype}");
        }
        let layout = Layout { dtype, shape, strides, offset, weights: false };
        let count = shape.iter().fold(1usize, |count, &len| count.saturating_mul(len.max(1)));
        let reach = layout.steps().fold(offset, |end, (len, stride)| end.saturating_add(len.saturating_mul(stride)));
        ensure!(count < LARGEST && reach < LARGEST, "a {dtype} tensor of shape {shape:?} is too large to address");
        Ok(layout)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Bytes from one index to the next, in each dimension.
    pub fn strides(&self) -> [usize; 4] {
        self.strides
    }

    /// Bytes from the start of the buffer to the first value.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Whether this came from [`Layout::weights`].
    pub fn is_weights(&self) -> bool {
        self.weights
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The number of rows, over the three outer dimensions.
    pub fn rows(&self) -> usize {
        self.shape[1..].iter().product()
    }

    /// Bytes in one row when its values are adjacent.
    pub fn row_bytes(&self) -> usize {
        self.shape[0] / self.dtype.block_len() * self.dtype.block_bytes()
    }

    /// Bytes from the first value to the end of the last.
    pub fn size(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        self.steps().map(|(len, stride)| (len - 1) * stride).sum::<usize>() + self.dtype.block_bytes()
    }

    /// Whether each row's values are adjacent.
    pub fn has_contiguous_rows(&self) -> bool {
        self.shape[0] <= 1 || self.strides[0] == self.dtype.block_bytes()
    }

    /// Whether all values are adjacent and in order.
    pub fn is_contiguous(&self) -> bool {
        let mut expected = self.dtype.block_bytes();
        self.is_empty()
            || self.steps().all(|(len, stride)| {
                let adjacent = len == 1 || stride == expected;
                expected = expected.saturating_mul(len);
                adjacent
            })
    }

    /// The same layout, starting at another offset.
    pub fn at(&self, offset: usize) -> Result<Layout> {
        Ok(Layout { weights: self.weights, ..Layout::strided(self.dtype, self.shape, self.strides, offset)? })
    }

    /// The same contiguous values under another shape.
    pub fn reshape(&self, dims: &[usize]) -> Result<Layout> {
        self.check_viewable()?;
        ensure!(self.is_contiguous(), "only a contiguous tensor can be reshaped; copy {self} first");
        let reshaped = Layout::new(self.dtype, dims)?;
        ensure!(reshaped.len() == self.len(), "{self} cannot be reshaped to {dims:?}: the counts of values differ");
        reshaped.at(self.offset)
    }

    /// A view whose dimension `i` is this layout's dimension `order[i]`.
    pub fn permute(&self, order: [usize; 4]) -> Result<Layout> {
        self.check_viewable()?;
        ensure!((0..4).all(|axis| order.contains(&axis)), "{order:?} is not an order of the dimensions 0 to 3");
        ensure!(order[0] == 0 || !self.dtype.is_quantized(), "{} blocks cannot be transposed", self.dtype);
        Layout::strided(self.dtype, order.map(|i| self.shape[i]), order.map(|i| self.strides[i]), self.offset)
    }

    /// A view of the indices `range` of dimension `axis`.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Layout> {
        self.check_viewable()?;
        let len = *self.shape.get(axis).ok_or_else(|| invalid!("there is no dimension {axis}"))?;
        ensure!(range.start <= range.end && range.end <= len, "{range:?} is outside dimension {axis} of {self}");
        let unit = if axis == 0 { self.dtype.block_len() } else { 1 };
        ensure!(range.start.is_multiple_of(unit), "a slice of {self} must start on a block");
        let mut shape = self.shape;
        shape[axis] = range.len();
        Layout::strided(self.dtype, shape, self.strides, self.offset + range.start / unit * self.strides[axis])
    }

    /// Whether two indices may name the same bytes, which rules the layout out as a result.
    pub(crate) fn may_overlap_itself(&self) -> bool {
        let mut steps = [(0, 0); 4];
        steps.iter_mut().zip(self.steps()).for_each(|(slot, (len, stride))| *slot = (stride, len));
        steps.sort_unstable();
        let mut covered = self.dtype.block_bytes();
        !self.is_empty()
            && steps.into_iter().filter(|&(_, len)| len > 1).any(|(stride, len)| {
                let overlaps = stride < covered;
                covered += stride * (len - 1);
                overlaps
            })
    }

    /// Whether both layouts put every index at the same address.
    pub fn coincides_with(&self, other: &Layout) -> bool {
        (self.dtype, self.shape, self.offset, self.weights) == (other.dtype, other.shape, other.offset, other.weights)
            && (0..4).all(|axis| self.shape[axis] <= 1 || self.strides[axis] == other.strides[axis])
    }

    /// Each dimension's count of blocks, and its stride.
    fn steps(&self) -> impl Iterator<Item = (usize, usize)> {
        let mut blocks = self.shape;
        blocks[0] /= self.dtype.block_len();
        blocks.into_iter().zip(self.strides)
    }

    fn check_viewable(&self) -> Result<()> {
        ensure!(!self.weights, "weights may be repacked, so they have no views; store {self} as a plain tensor");
        Ok(())
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.shape.iter().rposition(|&len| len != 1).map_or(1, |axis| axis + 1);
        write!(f, "{}{:?}", self.dtype, &self.shape[..rank])
    }
}
