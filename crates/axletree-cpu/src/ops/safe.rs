//! Lets an op be safe Rust over rows as slices.
//!
//! An op says how to make one row of its result. This layer shares the rows among the threads, converts operands that
//! are not plain `f32`, keeps a result apart from the input that it overwrites, and works out the scratch memory.

use std::cell::Cell;
use std::ops::{Deref, Range};
use std::slice::{from_raw_parts, from_raw_parts_mut};

use axletree_core::{DType, Node, Shape};

use super::Context;
use super::context::{ITEM_VALUES, SPAN};
use crate::isa::Isa;
use crate::isa::portable::Portable;
use crate::kernels::{Kernels, Simd};
use crate::view::View;

/// Sets every value of one row, or of a span of it.
type Work = Box<dyn Fn(&Row, &mut [f32]) + Send + Sync>;

/// A kernel that works row by row.
pub(crate) struct RowKernel {
    /// Whether it works value by value, so that rows can be cut into spans, or joined.
    is_elementwise: bool,
    /// Values of scratch beyond the usual.
    more_spare: usize,
    work: Work,
}

impl RowKernel {
    /// `work` may read each input once through [`Row::input`], and take two more rows from [`Inputs::spare`]. An I32
    /// result is given as its bits.
    pub(super) fn rows(work: impl Fn(&Row, &mut [f32]) + Send + Sync + 'static) -> RowKernel {
        RowKernel { is_elementwise: false, more_spare: 0, work: Box::new(work) }
    }

    /// As [`RowKernel::rows`], for at most [`SPAN`] columns at a time.
    pub(super) fn spans(work: impl Fn(&Row, &mut [f32]) + Send + Sync + 'static) -> RowKernel {
        RowKernel { is_elementwise: true, more_spare: 0, work: Box::new(work) }
    }

    /// Lets the work take this many more values from [`Inputs::spare`], in a few pieces.
    pub(super) fn with_spare(self, more_spare: usize) -> RowKernel {
        RowKernel { more_spare, ..self }
    }

    /// Bytes for each thread.
    pub(super) fn scratch_size(&self, node: &Node) -> usize {
        let lens = node.inputs().iter().chain([node.output()]).map(|operand| operand.layout.shape()[0]);
        let longest = if self.is_elementwise { SPAN } else { lens.max().unwrap_or(0) };
        spare_bytes(longest).saturating_mul(node.inputs().len() + 4).saturating_add(spare_bytes(self.more_spare))
    }

    /// # Safety
    /// The views are the operands of a checked node, during a run.
    pub(super) unsafe fn run(&self, context: &mut Context, inputs: &[View], output: &View) {
        let (kernels, scratch_len) = (context.kernels, context.threads.scratch_size());
        let in_place = inputs.iter().any(|input| input.data == output.data && !input.layout.is_empty());
        let is_direct = !in_place && output.strides[0] == 4 && matches!(output.dtype, DType::F32 | DType::I32);
        let [len, ..] = output.shape;
        let width = if self.is_elementwise { len.min(SPAN) } else { len };
        let longest = if self.is_elementwise { width } else { len.max(inputs[0].shape[0]) };
        let (spans, per_item) = (len.div_ceil(width), (ITEM_VALUES / longest).max(1));
        let count = output.rows() * spans;
        // SAFETY: each span of the result belongs to one item. Inputs do not overlap the result unless it is in place,
        // and then it is stored only when `work` has let go of them.
        unsafe {
            context.threads.each_item(count.div_ceil(per_item), |item, scratch| {
                let (mut index, mut span) = (output.indices(item * per_item / spans), item * per_item % spans);
                for _ in item * per_item..count.min((item + 1) * per_item) {
                    let columns = span * width..len.min((span + 1) * width);
                    let (to, len) = (output.column(output.at(index), columns.start), columns.len());
                    let inputs = Inputs::new(kernels, inputs, output, scratch, scratch_len);
                    let row = Row { inputs, index, columns, is_span: self.is_elementwise };
                    let values = if is_direct { from_raw_parts_mut(to.cast(), len) } else { row.spare(len) };
                    (self.work)(&row, values);
                    if !is_direct {
                        store(kernels, values, output, to);
                    }
                    span = if span + 1 < spans { span + 1 } else { 0 };
                    index = if span == 0 { next_row(index, output.shape) } else { index };
                }
            });
        }
    }
}

impl Context<'_> {
    /// Calls `work(item, inputs)` in parallel, for a kernel that divides its work in its own way.
    ///
    /// # Safety
    /// The views are a node's operands during a run, and the result does not lie on an input.
    pub(super) unsafe fn each_item(
        &mut self,
        inputs: &[View],
        output: &View,
        items: usize,
        work: impl Fn(usize, &Inputs),
    ) {
        let (kernels, scratch_len) = (self.kernels, self.threads.scratch_size());
        // SAFETY: the caller's promise, and each thread has its own scratch.
        unsafe {
            self.threads.each_item(items, |item, scratch| {
                work(item, &Inputs::new(kernels, inputs, output, scratch, scratch_len))
            });
        }
    }
}

fn next_row([i1, i2, i3]: [usize; 3], shape: Shape) -> [usize; 3] {
    match (i1 + 1 < shape[1], i2 + 1 < shape[2]) {
        (true, _) => [i1 + 1, i2, i3],
        (false, true) => [0, i2 + 1, i3],
        (false, false) => [0, 0, i3 + 1],
    }
}

/// Bytes that [`Inputs::spare`] takes for this many values: whole cache lines.
pub(super) const fn spare_bytes(len: usize) -> usize {
    len.saturating_add(15) / 16 * 64
}

/// # Safety
/// `to` starts as many values of a row of `output`.
unsafe fn store(kernels: &Kernels, values: &[f32], output: &View, to: *mut u8) {
    let dtype = if output.dtype == DType::I32 { DType::F32 } else { output.dtype };
    // SAFETY: the caller's promise.
    unsafe { (kernels.encode)(dtype, values, to, output.strides[0]) }
}

/// A node's inputs and one thread's scratch. Asking for anything beyond them panics.
pub(super) struct Inputs<'a> {
    pub(super) simd: Simd<'a>,
    views: &'a [View],
    output: &'a View,
    scratch: *mut u8,
    /// The bytes of scratch that are still free, from its start.
    free: Cell<usize>,
}

impl<'a> Inputs<'a> {
    /// # Safety
    /// The views are a node's operands during a run, and the scratch is this value's alone while it lives.
    unsafe fn new(
        kernels: &'a Kernels,
        views: &'a [View],
        output: &'a View,
        scratch: *mut u8,
        scratch_len: usize,
    ) -> Inputs<'a> {
        // SAFETY: a run has only the kernels of a tier that the CPU has.
        Inputs { simd: unsafe { Simd::new(kernels) }, views, output, scratch, free: Cell::new(scratch_len) }
    }

    pub(super) fn has(&self, input: usize) -> bool {
        input < self.views.len()
    }

    pub(super) fn shape(&self, input: usize) -> Shape {
        self.views[input].shape
    }

    /// Room for values, which holds whatever was there before.
    #[allow(clippy::mut_from_ref, reason = "each call hands out other bytes")]
    pub(super) fn spare(&self, len: usize) -> &mut [f32] {
        self.free.set(self.free.get().checked_sub(spare_bytes(len)).expect("the kernel has outgrown its scratch"));
        // SAFETY: the bytes are in the scratch, aligned and initialized, and have not been handed out.
        unsafe { from_raw_parts_mut(self.scratch.add(self.free.get()).cast(), len) }
    }

    /// One value of an F32 input.
    pub(super) fn value(&self, input: usize, [column, outer @ ..]: Shape) -> f32 {
        let (view, at) = self.locate(input, outer, &(column..column + 1));
        assert!(view.dtype == DType::F32 && view.data != self.output.data);
        // SAFETY: the value is in the input, which nobody writes.
        unsafe { at.cast::<f32>().read() }
    }

    /// One value of an I32 input.
    pub(super) fn integer(&self, input: usize, [column, outer @ ..]: Shape) -> i32 {
        let (view, at) = self.locate(input, outer, &(column..column + 1));
        assert!(view.dtype == DType::I32 && view.data != self.output.data);
        // SAFETY: the value is in the input, which nobody writes.
        unsafe { at.cast::<i32>().read() }
    }

    /// Whole blocks of any row of a real input: where they lie if they can be read there, or else in `spare`.
    pub(super) fn read<'s>(
        &'s self,
        input: usize,
        row: [usize; 3],
        columns: Range<usize>,
        spare: &'s mut [f32],
    ) -> &'s [f32] {
        assert!(self.views[input].data != self.output.data || columns.is_empty(), "other threads write this input");
        let len = columns.len();
        // SAFETY: nobody writes the input.
        unsafe { self.load(input, row, columns, || &mut spare[..len]) }
    }

    /// Values of a real input, from an index on, in steps along one dimension. Blocks must be whole and adjacent.
    pub(super) fn gather(
        &self,
        input: usize,
        first @ [column, outer @ ..]: Shape,
        (axis, step): (usize, usize),
        values: &mut [f32],
    ) {
        let Some(last) = values.len().checked_sub(1) else { return };
        let (view, from) = self.locate(input, outer, &(column..column + 1));
        let block = view.dtype.block_len();
        assert!(first[axis] + last * step < view.shape[axis] && view.data != self.output.data);
        assert!(!view.dtype.is_integer() && !view.layout.is_weights());
        assert!(
            block == 1
                || ((axis, step) == (0, 1) && column.is_multiple_of(block) && values.len().is_multiple_of(block))
        );
        // SAFETY: they are whole blocks of a real type, in the input, which nobody writes.
        unsafe { (self.simd.kernels().decode)(view.dtype, from, view.strides[axis] * step, values) };
    }

    /// Asks for part of a row that will soon be read.
    pub(super) fn prefetch(&self, input: usize, row: [usize; 3], columns: Range<usize>) {
        let view = &self.views[input];
        let (start, end) = (view.column(view.at(row), columns.start), view.column(view.at(row), columns.end));
        (0..end.addr() - start.addr()).step_by(64).for_each(|line| Portable::prefetch(start.wrapping_add(line)));
    }

    /// Writes values along a row of the result, or of a view of it.
    ///
    /// # Safety
    /// No other thread touches them.
    pub(super) unsafe fn store(&self, values: &[f32], output: &View, [column, outer @ ..]: Shape) {
        assert!(column + values.len() <= output.shape[0] && (0..3).all(|axis| outer[axis] < output.shape[axis + 1]));
        // SAFETY: they are in the view.
        unsafe { store(self.simd.kernels(), values, output, output.column(output.at(outer), column)) }
    }

    /// # Safety
    /// Nobody writes these values while the result lives.
    unsafe fn load<'s>(
        &'s self,
        input: usize,
        row: [usize; 3],
        columns: Range<usize>,
        spare: impl FnOnce() -> &'s mut [f32],
    ) -> &'s [f32] {
        if columns.is_empty() {
            return &[];
        }
        let (view, from) = self.locate(input, row, &columns);
        if view.has_plain_rows() {
            // SAFETY: the values are in the input.
            return unsafe { from_raw_parts(from.cast(), columns.len()) };
        }
        let (values, block) = (spare(), view.dtype.block_len());
        assert!(!view.dtype.is_integer() && !view.layout.is_weights() && values.len() == columns.len());
        assert!(block == 1 || (columns.start.is_multiple_of(block) && columns.end.is_multiple_of(block)));
        // SAFETY: they are whole blocks of a real type, in the input.
        unsafe { (self.simd.kernels().decode)(view.dtype, from, view.strides[0], values) };
        values
    }

    fn locate(&self, input: usize, row: [usize; 3], columns: &Range<usize>) -> (&View, *const u8) {
        let view = &self.views[input];
        assert!(columns.start < columns.end && columns.end <= view.shape[0]);
        assert!(row[0] < view.shape[1] && row[1] < view.shape[2] && row[2] < view.shape[3]);
        (view, view.column(view.at(row), columns.start))
    }
}

/// The part of the result that is being made.
pub(super) struct Row<'a> {
    inputs: Inputs<'a>,
    pub(super) index: [usize; 3],
    pub(super) columns: Range<usize>,
    is_span: bool,
}

impl<'a> Deref for Row<'a> {
    type Target = Inputs<'a>;

    fn deref(&self) -> &Inputs<'a> {
        &self.inputs
    }
}

impl Row<'_> {
    /// The row, or span, that broadcasting puts here.
    pub(super) fn input(&self, input: usize) -> &[f32] {
        let [period, outer @ ..] = self.shape(input);
        let wrap = |index: usize, len: usize| {
            if index < len {
                index
            } else if len == 1 {
                0
            } else {
                index % len
            }
        };
        if period == 0 {
            return &[];
        }
        let row = std::array::from_fn(|axis| wrap(self.index[axis], outer[axis]));
        let (start, len) =
            if self.is_span { (wrap(self.columns.start, period), self.columns.len()) } else { (0, period) };
        if start + len <= period {
            // SAFETY: if the result lies on this input, these are the values that only this thread will write, later.
            return unsafe { self.load(input, row, start..start + len, || self.spare(len)) };
        }
        let (repeated, spare) = (self.spare(len), self.spare(period.min(len)));
        let (head, rest) = repeated.split_at_mut(period.min(len));
        let (end_of_row, start_of_row) = head.split_at_mut(period - start);
        end_of_row.copy_from_slice(self.read(input, row, start..period, spare));
        start_of_row.copy_from_slice(self.read(input, row, 0..start_of_row.len(), spare));
        match *head {
            [value] => rest.fill(value),
            _ => rest.chunks_mut(head.len()).for_each(|part| part.copy_from_slice(&head[..part.len()])),
        }
        repeated
    }
}
