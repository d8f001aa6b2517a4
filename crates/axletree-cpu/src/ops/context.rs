//! The threads and scratch memory that a run works with.

use std::ops::Range;

use axletree_core::{HostMemory, Result};

use crate::kernels::Kernels;
use crate::pool::Pool;
use crate::view::View;

/// The most columns in one span: whole blocks of any type.
pub(super) const SPAN: usize = 2048;
/// Rows of `f32` that a thread has for converting operands.
pub(super) const SPARE_ROWS: usize = 3;
/// Values in a work item of a light op. Less than this is quicker done than handed to another thread.
pub(super) const ITEM_VALUES: usize = 8192;

/// Bytes of each kind of scratch.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ScratchSize {
    pub(super) activations: usize,
    pub(super) angles: usize,
    pub(super) mask_summary: usize,
    pub(super) partial_results: usize,
    pub(super) per_thread: usize,
}

impl ScratchSize {
    pub(crate) fn max(self, other: ScratchSize) -> ScratchSize {
        ScratchSize {
            activations: self.activations.max(other.activations),
            angles: self.angles.max(other.angles),
            mask_summary: self.mask_summary.max(other.mask_summary),
            partial_results: self.partial_results.max(other.partial_results),
            per_thread: self.per_thread.max(other.per_thread),
        }
    }

    pub(crate) fn total(&self, threads: usize) -> usize {
        self.regions(threads).into_iter().fold(0, usize::saturating_add)
    }

    fn regions(&self, threads: usize) -> [usize; 5] {
        let lines = |bytes: usize| bytes.saturating_add(127) & !127;
        [
            lines(self.activations),
            lines(self.angles),
            lines(self.mask_summary),
            lines(self.partial_results),
            lines(self.per_thread).saturating_mul(threads),
        ]
    }
}

/// What a stream keeps between runs, so that a steady run allocates nothing.
#[derive(Default)]
pub(crate) struct Workspace {
    memory: Option<HostMemory>,
    lists: super::matmul::Lists,
}

pub(crate) struct Context<'a> {
    pub(super) kernels: &'static Kernels,
    pub(super) threads: Threads<'a>,
    pub(super) lists: &'a mut super::matmul::Lists,
    pub(super) activations: *mut u8,
    pub(super) angles: *mut f32,
    pub(super) mask_summary: *mut u8,
    pub(super) partial_results: *mut f32,
}

impl<'a> Context<'a> {
    pub(crate) fn new(
        kernels: &'static Kernels,
        pool: &'a mut Pool,
        workspace: &'a mut Workspace,
        needs: &ScratchSize,
    ) -> Result<Context<'a>> {
        let size = needs.total(pool.threads());
        let memory = match workspace.memory.take().filter(|memory| memory.size() >= size) {
            Some(memory) => memory,
            None => HostMemory::zeroed(size)?,
        };
        let (mut next, regions) = (workspace.memory.insert(memory).as_ptr(), needs.regions(pool.threads()));
        let [activations, angles, mask_summary, partial_results, scratch] = regions.map(|size| {
            next = next.wrapping_add(size);
            next.wrapping_sub(size)
        });
        let threads = Threads { scratch_stride: regions[4] / pool.threads(), pool, scratch };
        Ok(Context {
            kernels,
            threads,
            lists: &mut workspace.lists,
            activations,
            angles: angles.cast(),
            mask_summary,
            partial_results: partial_results.cast(),
        })
    }
}

pub(super) struct Threads<'a> {
    pool: &'a mut Pool,
    scratch: *mut u8,
    scratch_stride: usize,
}

/// A thread's rows for converting operands.
pub(super) type Spare = [*mut f32; SPARE_ROWS];

impl Threads<'_> {
    pub(super) fn count(&self) -> usize {
        self.pool.threads()
    }

    /// The bytes of each thread's scratch.
    pub(super) fn scratch_size(&self) -> usize {
        self.scratch_stride
    }

    /// Calls `work(item, scratch)` in parallel. No two items may write the same bytes.
    pub(super) unsafe fn each_item(&mut self, items: usize, work: impl Fn(usize, *mut u8)) {
        struct Shareable<T>(T);
        // SAFETY: the closure holds only pointers and shared references, and the caller keeps the items apart.
        unsafe impl<T> Sync for Shareable<T> {}
        impl<T> Shareable<T> {
            fn get(&self) -> &T {
                &self.0
            }
        }
        let (scratch, stride) = (self.scratch, self.scratch_stride);
        let work = Shareable(move |item, thread: usize| work(item, scratch.add(thread * stride)));
        self.pool.run(items, &|item, thread| work.get()(item, thread));
    }

    /// Calls `work(row, spare)` for `rows` rows of `len` values each.
    pub(super) unsafe fn each_row(&mut self, rows: usize, len: usize, work: impl Fn(usize, Spare)) {
        let per_item = (ITEM_VALUES / len.max(1)).max(1);
        self.each_item(rows.div_ceil(per_item), |item, scratch| {
            let spare = std::array::from_fn(|index| scratch.cast::<f32>().wrapping_add(index * len));
            (item * per_item..rows.min((item + 1) * per_item)).for_each(|row| work(row, spare));
        });
    }

    /// Calls `work(row, columns, spare)` for every row of `view`, at most [`SPAN`] columns at a time.
    pub(super) unsafe fn each_span(&mut self, view: &View, work: impl Fn(usize, Range<usize>, Spare)) {
        let (len, spans) = (view.shape[0], view.shape[0].div_ceil(SPAN));
        self.each_row(view.rows() * spans, len.min(SPAN), |index, spare| {
            let (row, span) = if spans == 1 { (index, 0) } else { (index / spans, index % spans) };
            work(row, span * SPAN..len.min((span + 1) * SPAN), spare);
        });
    }
}
