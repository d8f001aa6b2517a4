//! Matrix products, dense or by expert.
//!
//! The tokens are sorted into groups that share a matrix, and converted once to the kernels' form. Work items then
//! multiply a few rows of one matrix by one group, and finish the results while they are still in the cache.

use std::ops::Range;

use axletree_core::{Binary, Glu, Layout, Result};

use super::{Context, NO_EXPERT, ScratchSize, checked_index};
use crate::kernels::{BLOCK_ROWS, Call, Kernels, MATMUL_SCRATCH, MatMulKernels, Matrix, PANELS, even_chunk};
use crate::view::View;

/// The most tokens in a work item: enough to pay for unpacking weights, few enough to stay in the L2 cache.
const BLOCK_TOKENS: usize = 132;
const RESULT_BYTES: usize = BLOCK_TOKENS * BLOCK_ROWS * 4;
/// A work item of a few tokens reads about this much if it can: little, so that the threads finish together.
const DIRECT_ITEM_BYTES: usize = 48 << 10;

/// The route of a row that has no expert. It sorts last.
const UNROUTED: usize = usize::MAX;

/// Products of one input.
pub(crate) struct MatMuls {
    pub(crate) parts: Vec<Part>,
    pub(crate) x: View,
    pub(crate) ids: Option<View>,
    /// Whether an earlier step left the activations in the workspace.
    pub(crate) is_prepared: bool,
}

pub(crate) struct Part {
    pub(crate) product: &'static MatMulKernels,
    pub(crate) weights: View,
    pub(crate) epilogue: Epilogue,
    pub(crate) output: View,
}

/// What happens to a product on its way to the output.
pub(crate) enum Epilogue {
    Store,
    Add(View),
    /// It gates the product of these weights.
    Glu(Glu, View),
}

/// Tokens that share a matrix.
struct Group {
    /// The index in the stack.
    matrix: usize,
    /// The first in the sorted order, and the count.
    first: usize,
    tokens: usize,
    /// Its first row in the activations, where groups are padded to whole tiles.
    position: usize,
}

/// One part's product with one group, worked out once for all its work items.
struct Task {
    part: usize,
    group: usize,
    items: Range<usize>,
    /// Work items for one block of tokens.
    row_items: usize,
    block_tokens: usize,
    /// Sweeps of the streams in a work item of the direct kernel.
    sweeps: usize,
    /// For the weights, and for any that they gate: the offsets of the group's matrix and of the next group's.
    offsets: [[usize; 2]; 2],
}

#[derive(Default)]
pub(super) struct Lists {
    /// Each expert and output row, sorted. Empty for a dense product, whose rows are in order.
    routes: Vec<(usize, usize)>,
    groups: Vec<Group>,
    tasks: Vec<Task>,
}

impl Lists {
    fn output_row(&self, index: usize) -> usize {
        self.routes.get(index).map_or(index, |&(_, row)| row)
    }
}

pub(super) fn scratch_size(product: &MatMulKernels, weights: &Layout, output: &Layout) -> ScratchSize {
    let ([columns, _, a, _], output_rows) = (weights.shape(), output.rows());
    let padding = a.saturating_mul(output.shape()[3]).min(output_rows) * (product.tile_tokens - 1);
    ScratchSize {
        activations: (output_rows + padding).saturating_mul(token_bytes(product, columns)),
        per_thread: (MATMUL_SCRATCH + 2 * RESULT_BYTES).max(4 * columns),
        ..ScratchSize::default()
    }
}

fn token_bytes(product: &MatMulKernels, columns: usize) -> usize {
    product.direct.form.row_bytes(columns).max(product.batch.form.row_bytes(columns))
}

impl MatMuls {
    /// The needs of the kernels that were really chosen, which differ for weights in imported memory.
    pub(crate) fn scratch_size(&self) -> ScratchSize {
        scratch_size(self.product(), &self.parts[0].weights.layout, &self.parts[0].output.layout)
    }

    /// All parts take their activations as this does.
    fn product(&self) -> &'static MatMulKernels {
        self.parts[0].product
    }

    pub(super) unsafe fn run(&self, context: &mut Context) -> Result<()> {
        let positions = self.form_groups(context)?;
        if !self.is_prepared {
            self.prepare(context, positions);
        }
        let (kernels, activations, lists) = (context.kernels, context.activations, &mut *context.lists);
        for &(_, row) in lists.routes.iter().rev().take_while(|route| route.0 == UNROUTED) {
            for Part { output, .. } in &self.parts {
                (0..output.shape[0]).for_each(|column| output.column(output.row(row), column).cast::<f32>().write(0.0));
            }
        }
        lists.tasks.clear();
        let mut items = 0;
        for group in 0..lists.groups.len() {
            for part in 0..self.parts.len() {
                let task = self.task(kernels, &lists.groups, part, group, items);
                items = task.items.end;
                lists.tasks.push(task);
            }
        }
        let (lists, token_bytes) = (&*lists, token_bytes(self.product(), self.x.shape[0]));
        context.threads.each_item(items, |item, scratch| {
            let task = &lists.tasks[lists.tasks.partition_point(|task| task.items.end <= item)];
            let (part, group) = (&self.parts[task.part], &lists.groups[task.group]);
            let activations = activations.add(group.position * token_bytes);
            Item { kernels, lists, task, part, group, activations, scratch }.run(item - task.items.start);
        });
        Ok(())
    }

    fn task(&self, kernels: &Kernels, groups: &[Group], part: usize, group: usize, first_item: usize) -> Task {
        let (Part { product, weights, epilogue, .. }, tokens) = (&self.parts[part], groups[group].tokens);
        let sweep_rows = kernels.streams * kernels.lanes;
        let sweeps =
            (DIRECT_ITEM_BYTES / (sweep_rows * weights.layout.row_bytes()).max(1)).clamp(1, PANELS / kernels.streams);
        let row_items =
            weights.shape[1].div_ceil(if is_direct(product, tokens) { sweeps * sweep_rows } else { BLOCK_ROWS });
        let width = tile_width(product, tokens);
        let block_tokens = even_chunk(tokens.div_ceil(width), BLOCK_TOKENS / width) * width;
        let matrices = [group, (group + 1).min(groups.len() - 1)].map(|group| groups[group].matrix);
        let offsets = |view: &View| match kernels.packing(&view.layout) {
            Some(packing) => matrices.map(|index| index * packing.matrix_bytes()),
            None => {
                matrices.map(|index| index % view.shape[2] * view.strides[2] + index / view.shape[2] * view.strides[3])
            }
        };
        let offsets = [offsets(weights), if let Epilogue::Glu(_, up) = epilogue { offsets(up) } else { [0; 2] }];
        let items = first_item..first_item + row_items * tokens.div_ceil(block_tokens);
        Task { part, group, items, row_items, block_tokens, sweeps, offsets }
    }

    /// The addresses of the weights that each work item reads for one token. Any thread may get any expert, so an
    /// item is one whole expert there.
    pub(crate) fn weights_by_item(&self, kernels: &Kernels) -> Vec<Vec<Range<usize>>> {
        let (mut items, one_token) = (Vec::new(), [Group { matrix: 0, first: 0, tokens: 1, position: 0 }]);
        for (index, part) in self.parts.iter().enumerate() {
            let up = if let Epilogue::Glu(_, up) = &part.epilogue { Some(up) } else { None };
            let bytes = |rows: Range<usize>| {
                let of = move |view: &View| {
                    [rows.start, rows.end].map(|row| view.data.addr() + row * view.layout.row_bytes())
                };
                [&part.weights].into_iter().chain(up).map(of).map(|[start, end]| start..end)
            };
            let ([_, rows, experts, _], task) = (part.weights.shape, self.task(kernels, &one_token, index, 0, 0));
            if self.ids.is_some() {
                items.extend((0..experts).map(|expert| bytes(expert * rows..(expert + 1) * rows).collect()));
                continue;
            }
            items.extend((0..task.row_items).map(|item| {
                let panels = task.first_rows(kernels, item, rows).into_iter().filter(|&row| row < rows);
                panels.flat_map(|row| bytes(row..rows.min(row + kernels.lanes))).collect()
            }));
        }
        items
    }

    /// Lists the groups, and returns the rows that they take in the activations.
    unsafe fn form_groups(&self, context: &mut Context) -> Result<usize> {
        let Lists { routes, groups, .. } = &mut *context.lists;
        let ([_, _, a, b], [_, tokens, big_a, big_b]) = (self.parts[0].weights.shape, self.parts[0].output.shape);
        routes.clear();
        groups.clear();
        let mut extend = |matrix, first, tokens| match groups.last_mut() {
            Some(Group { matrix: last, tokens: count, .. }) if *last == matrix => *count += tokens,
            _ => groups.push(Group { matrix, first, tokens, position: 0 }),
        };
        if let Some(ids) = &self.ids {
            for row in 0..ids.layout.len() {
                match ids.integer(row % ids.shape[0], [row / ids.shape[0], 0, 0]) {
                    NO_EXPERT => routes.push((UNROUTED, row)),
                    id => routes.push((checked_index(id, a, "expert")?, row)),
                }
            }
            routes.sort_unstable();
            routes
                .iter()
                .enumerate()
                .filter(|(_, route)| route.0 != UNROUTED)
                .for_each(|(index, route)| extend(route.0, index, 1));
        } else {
            for batch in 0..big_a * big_b {
                extend(batch % big_a / (big_a / a) + batch / big_a / (big_b / b) * a, batch * tokens, tokens);
            }
        }
        // The experts of a single token all read the same activations.
        if self.ids.is_some() && self.x.rows() == 1 && groups.iter().all(|group| group.tokens == 1) {
            return Ok(if groups.is_empty() { 0 } else { tile_width(self.product(), 1) });
        }
        let mut positions = 0;
        for group in groups {
            group.position = positions;
            positions += group.tokens.next_multiple_of(tile_width(self.product(), group.tokens));
        }
        Ok(positions)
    }

    unsafe fn prepare(&self, context: &mut Context, positions: usize) {
        let (kernels, activations, lists, x) = (context.kernels, context.activations, &*context.lists, &self.x);
        let (product, columns) = (self.product(), x.shape[0]);
        let per_item = (4096 / columns.max(1)).max(1).next_multiple_of(product.tile_tokens);
        context.threads.each_item(positions.div_ceil(per_item), |item, scratch| {
            for position in item * per_item..positions.min((item + 1) * per_item) {
                let group = &lists.groups[lists.groups.partition_point(|group| group.position <= position) - 1];
                let (token, width) = (position - group.position, tile_width(product, group.tokens));
                // Padding repeats the last token, so that no stale bytes slow the arithmetic down.
                let mut row = lists.output_row(group.first + token.min(group.tokens - 1));
                if let Some(ids) = self.ids.as_ref().filter(|_| x.shape[1] == 1) {
                    row /= ids.shape[0];
                }
                let values = std::slice::from_raw_parts(x.read(kernels, x.row(row), columns, scratch.cast()), columns);
                let form = if is_direct(product, group.tokens) { product.direct.form } else { product.batch.form };
                let start =
                    group.position * token_bytes(product, columns) + (token - token % width) * form.row_bytes(columns);
                (product.prepare)(form, values, activations.add(start), token % width, width);
            }
        });
    }
}

fn is_direct(product: &MatMulKernels, tokens: usize) -> bool {
    tokens <= product.direct_tokens
}

fn tile_width(product: &MatMulKernels, tokens: usize) -> usize {
    if is_direct(product, tokens) { tokens } else { product.tile_tokens }
}

impl Task {
    /// Where the panels of a direct work item start, or `rows` for those that it lacks. Each stream runs through its
    /// own part of the matrix, and goes on there in the next item.
    #[inline]
    fn first_rows(&self, kernels: &Kernels, item: usize, rows: usize) -> [usize; PANELS] {
        let (&Kernels { streams, lanes, .. }, mut first_rows) = (kernels, [rows; PANELS]);
        for sweep in 0..self.sweeps {
            for stream in 0..streams {
                first_rows[sweep * streams + stream] = ((stream * self.row_items + item) * self.sweeps + sweep) * lanes;
            }
        }
        first_rows
    }
}

/// One thread's piece of a product.
struct Item<'a> {
    kernels: &'a Kernels,
    lists: &'a Lists,
    task: &'a Task,
    part: &'a Part,
    group: &'a Group,
    activations: *const u8,
    scratch: *mut u8,
}

impl Item<'_> {
    unsafe fn run(&self, item: usize) {
        let (Part { product, weights, .. }, tokens, lanes) = (self.part, self.group.tokens, self.kernels.lanes);
        let (rows, row_items) = (weights.shape[1], self.task.row_items);
        if is_direct(product, tokens) {
            let first_rows = self.task.first_rows(self.kernels, item, rows);
            let in_range = first_rows.map(|row| if row < rows { row } else { first_rows[0] });
            self.multiply(self.activations, tokens, |call| (product.direct.multiply)(call, in_range));
            for (panel, first_row) in first_rows.into_iter().enumerate().filter(|&(_, row)| row < rows) {
                self.finish(0..tokens, panel * lanes, first_row, lanes.min(rows - first_row));
            }
        } else {
            let block = self.task.block_tokens;
            let (first_token, first_row) = (item / row_items * block, item % row_items * BLOCK_ROWS);
            let tokens = first_token..tokens.min(first_token + block);
            let activations = self.activations.add(first_token * product.batch.form.row_bytes(weights.shape[0]));
            self.multiply(activations, tokens.len(), |call| (product.batch.multiply)(call, first_row));
            self.finish(tokens, 0, first_row, BLOCK_ROWS.min(rows - first_row));
        }
    }

    unsafe fn results(&self, which: usize) -> *mut f32 {
        self.scratch.add(MATMUL_SCRATCH + which * RESULT_BYTES).cast()
    }

    unsafe fn multiply(&self, activations: *const u8, tokens: usize, kernel: impl Fn(&Call)) {
        let call = |weights: &View, which: usize| {
            let ([columns, rows, ..], results) = (weights.shape, self.results(which));
            let [data, following] =
                self.task.offsets[which].map(|offset| weights.data.wrapping_add(offset).cast_const());
            // A single row may have any stride, which the kernels would multiply to find the rows after it.
            let strides = [weights.strides[0], if rows == 1 { 0 } else { weights.strides[1] }];
            let matrix = Matrix { data, dtype: weights.dtype, columns, rows, strides };
            kernel(&Call { matrix, following, activations, tokens, results, scratch: self.scratch });
        };
        call(&self.part.weights, 0);
        if let Epilogue::Glu(_, up) = &self.part.epilogue {
            call(up, 1);
        }
    }

    /// Moves `len` results of each token, from column `from` of the block, to the output from column `to`.
    unsafe fn finish(&self, tokens: Range<usize>, from: usize, to: usize, len: usize) {
        let output = &self.part.output;
        for (index, token) in tokens.enumerate() {
            let (row, at) = (self.lists.output_row(self.group.first + token), index * BLOCK_ROWS + from);
            let (results, out) = (self.results(0).add(at), output.column(output.row(row), to));
            match &self.part.epilogue {
                Epilogue::Store => output.store(self.kernels, out, results, len),
                Epilogue::Add(addend) => {
                    let addend = addend.row_for(output, row).cast::<f32>().add(to);
                    (self.kernels.binary)(Binary::Add, results, addend, out.cast(), len);
                }
                Epilogue::Glu(kind, _) => (self.kernels.glu)(*kind, results, self.results(1).add(at), out.cast(), len),
            }
        }
    }
}
