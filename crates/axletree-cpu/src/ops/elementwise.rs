//! Ops that work value by value.

use axletree_core::{Binary, Glu, Unary};

use super::Context;
use crate::view::View;

pub(super) unsafe fn unary(context: &mut Context, kind: Unary, x: &View, output: &View) {
    let kernels = context.kernels;
    context.threads.each_span(output, |row, columns, spare| {
        let (first, len) = (columns.start, columns.len());
        let x = x.read(kernels, x.column(x.row(row), first), len, spare[0]);
        output.write(kernels, output.column(output.row(row), first), len, spare[1], |out| {
            (kernels.unary)(kind, x, out, len)
        });
    });
}

pub(super) unsafe fn glu(context: &mut Context, kind: Glu, gate: &View, up: &View, output: &View) {
    let kernels = context.kernels;
    context.threads.each_span(output, |row, columns, spare| {
        let (first, len) = (columns.start, columns.len());
        let read = |view: &View, spare| view.read(kernels, view.column(view.row(row), first), len, spare);
        let (gate, up) = (read(gate, spare[0]), read(up, spare[1]));
        output.write(kernels, output.column(output.row(row), first), len, spare[2], |out| {
            (kernels.glu)(kind, gate, up, out, len)
        });
    });
}

pub(super) unsafe fn binary(context: &mut Context, kind: Binary, a: &View, b: &View, output: &View) {
    let kernels = context.kernels;
    context.threads.each_span(output, |row, columns, spare| {
        let (first, len, period) = (columns.start, columns.len(), b.shape[0]);
        let (a, b_row) = (a.read(kernels, a.column(a.row(row), first), len, spare[0]), b.row_for(output, row));
        let b = if first % period + len <= period {
            b.read(kernels, b.column(b_row, first % period), len, spare[1])
        } else {
            let repeated = std::slice::from_raw_parts_mut(spare[1], len);
            let (head, rest) = repeated.split_at_mut(period.min(len));
            let (tail_of_row, start_of_row) = head.split_at_mut(period - first % period);
            (kernels.decode)(b.dtype, b.column(b_row, first % period), b.strides[0], tail_of_row);
            (kernels.decode)(b.dtype, b_row, b.strides[0], start_of_row);
            match *head {
                [value] => rest.fill(value),
                _ => rest.iter_mut().zip(head.iter().cycle()).for_each(|(slot, &value)| *slot = value),
            }
            spare[1]
        };
        output.write(kernels, output.column(output.row(row), first), len, spare[2], |out| {
            (kernels.binary)(kind, a, b, out, len)
        });
    });
}
