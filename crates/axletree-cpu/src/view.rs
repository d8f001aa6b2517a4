//! An operand resolved to an address.
#![allow(unsafe_op_in_unsafe_fn, reason = "callers promise indices within the shape, during a run")]

use std::ops::Range;

use axletree_core::{DType, Layout, Operand, Program, Shape};

use crate::buffer::CpuBuffer;
use crate::kernels::Kernels;

#[derive(Clone, Copy)]
pub(crate) struct View {
    pub(crate) data: *mut u8,
    pub(crate) layout: Layout,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) strides: [usize; 4],
    /// Whether rows follow each other at one stride, through all the outer dimensions.
    evenly_spaced: bool,
}

// SAFETY: the pointer is followed only during a run, when the core has claimed the memory for it.
unsafe impl Send for View {}

impl View {
    pub(crate) fn new(program: &Program, operand: &Operand) -> View {
        let (buffer, given) = (&program.buffers()[operand.buffer], operand.layout);
        let start = buffer.host_memory().expect("the device accepts only host memory").as_ptr();
        // Only this backend's own allocations repack.
        let layout = match buffer.downcast::<CpuBuffer>() {
            Some(_) => given,
            None => Layout::strided(given.dtype(), given.shape(), given.strides(), given.offset()).unwrap_or(given),
        };
        View::in_buffer(start, layout)
    }

    /// Another layout in the same buffer.
    pub(crate) fn with(&self, layout: Layout) -> View {
        View::in_buffer(self.data.wrapping_sub(self.layout.offset()), layout)
    }

    /// Panics unless the range is whole blocks of a plain tensor.
    pub(crate) fn slice(&self, axis: usize, range: Range<usize>) -> View {
        self.with(self.layout.slice(axis, range).expect("the range is in the view"))
    }

    fn in_buffer(start: *mut u8, layout: Layout) -> View {
        let (dtype, shape, mut strides) = (layout.dtype(), layout.shape(), layout.strides());
        if shape[0] <= 1 {
            strides[0] = dtype.block_bytes();
        }
        let follows = |axis: usize| {
            shape[axis] == 1 || strides[1].checked_mul(shape[1..axis].iter().product()) == Some(strides[axis])
        };
        View {
            data: start.wrapping_add(layout.offset()),
            layout,
            dtype,
            shape,
            strides,
            evenly_spaced: follows(2) && follows(3),
        }
    }

    pub(crate) fn rows(&self) -> usize {
        self.shape[1] * self.shape[2] * self.shape[3]
    }

    /// The three outer indices of a row.
    pub(crate) fn indices(&self, row: usize) -> [usize; 3] {
        let plane = row / self.shape[1];
        [row % self.shape[1], plane % self.shape[2], plane / self.shape[2]]
    }

    pub(crate) fn at(&self, [i1, i2, i3]: [usize; 3]) -> *mut u8 {
        self.data.wrapping_add(i1 * self.strides[1] + i2 * self.strides[2] + i3 * self.strides[3])
    }

    pub(crate) fn row(&self, row: usize) -> *mut u8 {
        if self.evenly_spaced { self.data.wrapping_add(row * self.strides[1]) } else { self.at(self.indices(row)) }
    }

    /// The row that broadcasts to a row of a larger tensor.
    pub(crate) fn row_for(&self, larger: &View, row: usize) -> *mut u8 {
        if self.shape[1..] == larger.shape[1..] {
            return self.row(row);
        }
        if self.rows() == 1 {
            return self.data;
        }
        let [i1, i2, i3] = larger.indices(row);
        self.at([i1 % self.shape[1], i2 % self.shape[2], i3 % self.shape[3]])
    }

    /// The address of a column, which starts a block, in a row.
    pub(crate) fn column(&self, row: *mut u8, column: usize) -> *mut u8 {
        let block = if self.dtype.is_quantized() { column / self.dtype.block_len() } else { column };
        row.wrapping_add(block * self.strides[0])
    }

    pub(crate) fn has_plain_rows(&self) -> bool {
        self.dtype == DType::F32 && self.strides[0] == 4
    }

    /// `len` values from `start` as `f32`: in place if they already are, or else decoded into `spare`.
    pub(crate) unsafe fn read(&self, kernels: &Kernels, start: *const u8, len: usize, spare: *mut f32) -> *const f32 {
        if self.has_plain_rows() {
            return start.cast();
        }
        (kernels.decode)(self.dtype, start, self.strides[0], std::slice::from_raw_parts_mut(spare, len));
        spare
    }

    /// Stores the `len` values that `compute` puts at the pointer that it is given.
    pub(crate) unsafe fn write(
        &self,
        kernels: &Kernels,
        start: *mut u8,
        len: usize,
        spare: *mut f32,
        compute: impl FnOnce(*mut f32),
    ) {
        if self.has_plain_rows() {
            return compute(start.cast());
        }
        compute(spare);
        self.store(kernels, start, spare, len);
    }

    /// Stores values that lie apart from this view.
    pub(crate) unsafe fn store(&self, kernels: &Kernels, start: *mut u8, values: *const f32, len: usize) {
        (kernels.encode)(self.dtype, std::slice::from_raw_parts(values, len), start, self.strides[0]);
    }

    /// An entry of an I32 or I64 tensor.
    pub(crate) unsafe fn integer(&self, column: usize, outer: [usize; 3]) -> i64 {
        let at = self.column(self.at(outer), column);
        if self.dtype == DType::I64 { at.cast::<i64>().read() } else { at.cast::<i32>().read().into() }
    }
}
