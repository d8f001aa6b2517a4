//! Ops that pick rows by id.

use super::context::SPAN;
use super::{Context, Single, copy};

pub(super) unsafe fn get_rows(context: &mut Context, step: &Single) {
    let (table, ids, output) = (&step.inputs[0], &step.inputs[1], &step.output);
    let (kernels, packing) = (context.kernels, context.kernels.packing(&table.layout));
    context.threads.each_span(output, |row, columns, spare| {
        let ([index, i2, i3], len) = (output.indices(row), columns.len());
        let (id, to) = (ids.integer(index, [i2, i3, 0]) as usize, output.column(output.row(row), columns.start));
        let mut from = table.column(table.at([id, i2, i3]), columns.start);
        if let Some(packing) = packing {
            let bytes = |values: usize| values / table.dtype.block_len() * table.dtype.block_bytes();
            from = spare[0].cast();
            let row = (i3 * table.shape[2] + i2) * table.shape[1] + id;
            packing.read_blocks(
                table.data,
                row,
                bytes(columns.start),
                std::slice::from_raw_parts_mut(from, bytes(len)),
            );
        }
        if table.dtype == output.dtype {
            return copy::copy_blocks(table, from, output, to, len);
        }
        output.write(kernels, to, len, spare[1], |out| {
            (kernels.decode)(table.dtype, from, table.strides[0], std::slice::from_raw_parts_mut(out, len));
        });
    });
}

pub(super) unsafe fn set_rows(context: &mut Context, step: &Single) {
    let (x, ids, output) = (&step.inputs[0], &step.inputs[1], &step.output);
    let (kernels, [len, count, heads, batches]) = (context.kernels, x.shape);
    // Each destination row belongs to one item, which writes in order, so the last of repeated ids wins.
    let owners = if heads * batches < context.threads.count() { context.threads.count().min(count) } else { 1 };
    context.threads.each_row(heads * batches * owners, len * count / owners, |item, [spare, ..]| {
        let (plane, owner) = (item / owners, item % owners);
        let (head, batch) = (plane % heads, plane / heads);
        let id_row = [head % ids.shape[1], batch % ids.shape[2], 0];
        for (index, id) in (0..count).map(|index| (index, ids.integer(index, id_row) as usize)) {
            for first in (0..len).step_by(SPAN).filter(|_| owners == 1 || id % owners == owner) {
                let len = SPAN.min(len - first);
                let values = x.read(kernels, x.column(x.at([index, head, batch]), first), len, spare);
                output.store(kernels, output.column(output.at([id, head, batch]), first), values, len);
            }
        }
    });
}
