//! Views, and shorthand for the common ops.

use super::{Dim, Graph, Recipe, Value};
use crate::{Binary, DType, Op, Result};

impl Graph {
    /// A view of contiguous values under another shape.
    pub fn reshape<D: Into<Dim>>(&mut self, value: Value, dims: impl IntoIterator<Item = D>) -> Result<Value> {
        let dims = self.dims(dims)?;
        self.add_view(value, |of| Recipe::Reshape { of, dims })
    }

    /// A view whose dimension `i` is the value's dimension `order[i]`.
    pub fn permute(&mut self, value: Value, order: [usize; 4]) -> Result<Value> {
        self.add_view(value, |of| Recipe::Permute { of, order })
    }

    /// A view of `len` indices of dimension `axis`, from `start`.
    pub fn slice(&mut self, value: Value, axis: usize, start: usize, len: impl Into<Dim>) -> Result<Value> {
        let len = self.dims([len])?[0];
        self.add_view(value, |of| Recipe::Slice { of, axis, start: Some(start), len })
    }

    /// A view of the last `len` indices of dimension `axis`, such as the states that follow a recurrence's outputs.
    pub fn slice_end(&mut self, value: Value, axis: usize, len: impl Into<Dim>) -> Result<Value> {
        let len = self.dims([len])?[0];
        self.add_view(value, |of| Recipe::Slice { of, axis, start: None, len })
    }

    /// A contiguous copy.
    pub fn contiguous(&mut self, value: Value) -> Result<Value> {
        self.apply(Op::Copy, &[value])
    }

    /// A contiguous copy in another type.
    pub fn cast(&mut self, value: Value, dtype: DType) -> Result<Value> {
        self.add_result(Op::Copy, &[value], Some(dtype))
    }

    /// `a + b`, where `b` broadcasts.
    pub fn add(&mut self, a: Value, b: Value) -> Result<Value> {
        self.apply(Op::Binary(Binary::Add), &[a, b])
    }

    /// `a * b`, where `b` broadcasts.
    pub fn mul(&mut self, a: Value, b: Value) -> Result<Value> {
        self.apply(Op::Binary(Binary::Mul), &[a, b])
    }

    /// [`Op::MatMul`]: `[k, m]` by `[k, n]` gives `[m, n]`.
    pub fn matmul(&mut self, weights: Value, x: Value) -> Result<Value> {
        self.apply(Op::MatMul, &[weights, x])
    }

    /// [`Op::GetRows`].
    pub fn get_rows(&mut self, table: Value, ids: Value) -> Result<Value> {
        self.apply(Op::GetRows, &[table, ids])
    }

    /// [`Op::SetRows`], into a stored tensor or a view of one.
    pub fn set_rows(&mut self, destination: Value, rows: Value, ids: Value) -> Result<()> {
        self.apply_into(Op::SetRows, &[rows, ids], destination)
    }
}
