//! Ops that pick rows by id. Every id is checked before anything is written.

use axletree_core::{Binary, Result};

use super::context::SPAN;
use super::{Context, NO_EXPERT, checked_index, copy};
use crate::view::View;

unsafe fn check_ids(ids: &View, count: usize, what: &str, allowed: Option<i64>) -> Result<()> {
    for outer in (0..ids.rows()).map(|row| ids.indices(row)) {
        for id in (0..ids.shape[0]).map(|column| ids.integer(column, outer)).filter(|&id| Some(id) != allowed) {
            checked_index(id, count, what)?;
        }
    }
    Ok(())
}

pub(super) unsafe fn get_rows(context: &mut Context, table: &View, ids: &View, output: &View) -> Result<()> {
    check_ids(ids, table.shape[1], "row", None)?;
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
    Ok(())
}

pub(super) unsafe fn set_rows(context: &mut Context, x: &View, ids: &View, output: &View) -> Result<()> {
    if x.layout.is_empty() {
        return Ok(());
    }
    check_ids(ids, output.shape[1], "row", None)?;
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
    Ok(())
}

pub(super) unsafe fn add_rows(context: &mut Context, x: &View, bias: &View, ids: &View, output: &View) -> Result<()> {
    check_ids(ids, bias.shape[1], "expert", Some(NO_EXPERT))?;
    let kernels = context.kernels;
    context.threads.each_span(output, |row, columns, spare| {
        let ([slot, token, _], first, len) = (output.indices(row), columns.start, columns.len());
        let x = x.read(kernels, x.column(x.row(row), first), len, spare[0]);
        output.write(kernels, output.column(output.row(row), first), len, spare[2], |out| {
            match ids.integer(slot, [token, 0, 0]) {
                NO_EXPERT => out.copy_from(x, len),
                id => {
                    let bias = bias.read(kernels, bias.column(bias.row(id as usize), first), len, spare[1]);
                    (kernels.binary)(Binary::Add, x, bias, out, len);
                }
            }
        });
    });
    Ok(())
}
