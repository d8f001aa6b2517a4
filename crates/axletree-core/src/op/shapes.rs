//! Checks operands against an op's description. Kernels rely on this for memory safety.

use super::description::Output;
use crate::error::{ensure, invalid};
use crate::{DType, Layout, Op, Result, Rope, Shape};

/// The type and shape of a result.
pub(super) type Natural = Result<(DType, Shape)>;

/// The contiguous layout of the result of `op`, once its inputs are checked.
pub(crate) fn infer(op: &Op, inputs: &[Layout]) -> Result<Layout> {
    check_inputs(op, inputs)
        .and_then(|(dtype, shape)| Layout::new(dtype, &shape))
        .map_err(|error| error.context(describe(op, inputs)))
}

/// Checks a whole node, whose result may have any layout that the op allows.
pub(crate) fn check(op: &Op, inputs: &[Layout], output: &Layout) -> Result<()> {
    check_inputs(op, inputs)
        .and_then(|(dtype, shape)| check_output(op, dtype, shape, output))
        .map_err(|error| error.context(describe(op, inputs)))
}

pub(crate) fn describe(op: &Op, inputs: &[Layout]) -> String {
    format!("{}({})", op.name(), inputs.iter().map(Layout::to_string).collect::<Vec<_>>().join(", "))
}

fn check_inputs(op: &Op, inputs: &[Layout]) -> Natural {
    let description = op.description();
    let (least, most) = (description.inputs.len() - description.optional, description.inputs.len());
    ensure!((least..=most).contains(&inputs.len()), "it takes {least} to {most} inputs");
    ensure!(
        !inputs[usize::from(description.takes_weights)..].iter().any(Layout::is_weights),
        "weights can only be the first input of a matrix product or row lookup; store this one as a plain tensor"
    );
    for (index, (input, allows)) in inputs.iter().zip(description.inputs).enumerate() {
        ensure!(allows(input.dtype()), "input {index} cannot be {}", input.dtype());
    }
    op.natural_result(inputs)
}

fn check_output(op: &Op, dtype: DType, shape: Shape, output: &Layout) -> Result<()> {
    ensure!(!output.is_weights(), "weights cannot be written by a graph");
    ensure!(!output.may_overlap_itself(), "the result's strides {:?} overlap", output.strides());
    let (actual, [k, _, a, b]) = (output.dtype(), output.shape());
    let fits = match op.description().output {
        Output::Natural => actual == dtype && output.shape() == shape,
        Output::Float => actual.is_float() && output.shape() == shape,
        Output::Converted => {
            output.len() == shape.iter().product::<usize>()
                && (actual == dtype || !(actual.is_integer() || dtype.is_integer()))
        }
        Output::Scattered => !actual.is_integer() && [k, a, b] == [shape[0], shape[2], shape[3]],
    };
    ensure!(fits, "the result {dtype}{shape:?} cannot be stored as {output}");
    Ok(())
}

pub(super) fn like_first(inputs: &[Layout]) -> Natural {
    Ok((inputs[0].dtype(), inputs[0].shape()))
}

pub(super) fn all_alike(inputs: &[Layout]) -> Natural {
    ensure!(inputs.iter().all(|input| input.shape() == inputs[0].shape()), "the shapes must be equal");
    like_first(inputs)
}

pub(super) fn broadcast(inputs: &[Layout]) -> Natural {
    let [a, b] = shapes(inputs);
    ensure!(broadcasts(&b, &a), "each dimension of the second input must divide the first's");
    like_first(inputs)
}

pub(super) fn norm(eps: f32, inputs: &[Layout]) -> Natural {
    ensure!(eps >= 0.0, "eps must not be negative");
    like_first(inputs)
}

pub(super) fn matmul(inputs: &[Layout]) -> Natural {
    let [w, [k, n, a, b]] = shapes(inputs);
    ensure!(k == w[0], "the rows must be equally long");
    ensure!(broadcasts(&w[2..], &[a, b]), "the first input's batches must divide the second's");
    Ok((DType::F32, [w[1], n, a, b]))
}

pub(super) fn matmul_id(inputs: &[Layout]) -> Natural {
    let [[len, m, _, 1], [k, shared, n, 1], [used, id_rows, 1, 1]] = shapes(inputs) else {
        return too_many_dimensions();
    };
    ensure!(k == len, "the rows must be equally long");
    ensure!(id_rows == n && (shared == 1 || shared == used), "there must be an id for each row");
    Ok((DType::F32, [m, used, n, 1]))
}

pub(super) fn add_id(inputs: &[Layout]) -> Natural {
    let [[k, used, n, 1], [bias_len, _, 1, 1], ids] = shapes(inputs) else { return too_many_dimensions() };
    ensure!(bias_len == k, "the rows must be equally long");
    ensure!(ids == [used, n, 1, 1], "there must be an id for each row");
    like_first(inputs)
}

pub(super) fn get_rows(inputs: &[Layout]) -> Natural {
    let [table, [n, a, b, 1]] = shapes(inputs) else { return too_many_dimensions() };
    ensure!([a, b] == table[2..], "the ids' outer dimensions must be the table's");
    Ok((Some(inputs[0].dtype()).filter(|dtype| dtype.is_integer()).unwrap_or(DType::F32), [table[0], n, a, b]))
}

pub(super) fn set_rows(inputs: &[Layout]) -> Natural {
    let [rows, [n, a, b, 1]] = shapes(inputs) else { return too_many_dimensions() };
    ensure!(n == rows[1] && broadcasts(&[a, b], &rows[2..]), "there must be an id for each row");
    like_first(inputs)
}

/// Each token has `streams` positions.
pub(super) fn rope(rope: Rope, streams: usize, inputs: &[Layout]) -> Natural {
    let ([x, positions], dims) = (shapes(inputs), rope.dims as usize);
    ensure!(dims.is_multiple_of(2) && dims <= x[0], "{dims} values of a row cannot be turned in pairs");
    ensure!(positions == [x[2], streams, 1, 1], "there must be a position for each token");
    if let Some(factors) = inputs.get(2) {
        ensure!(factors.rows() == 1 && factors.len() >= dims / 2, "there must be a factor for each pair");
    }
    like_first(inputs)
}

pub(super) fn softmax(inputs: &[Layout]) -> Natural {
    check_mask_and_sinks(&inputs[1..], inputs[0].shape())?;
    like_first(inputs)
}

pub(super) fn attention(inputs: &[Layout]) -> Natural {
    let [[d, n, heads, batches], keys, values] = shapes(inputs);
    ensure!(keys[0] == d, "queries and keys must be equally long");
    ensure!(keys[1..] == values[1..], "there must be a value for each key");
    ensure!(broadcasts(&keys[2..], &[heads, batches]), "the keys' heads and batches must divide the queries'");
    check_mask_and_sinks(&inputs[3..], [keys[1], n, heads, batches])?;
    Ok((DType::F32, [values[0], heads, n, batches]))
}

pub(super) fn listed_attention(inputs: &[Layout]) -> Natural {
    let [[d, n, heads, batches], keys, values, _, rows] = shapes(inputs);
    ensure!(keys[0] == d && keys[1..] == values[1..], "the queries, keys and values must match");
    ensure!(keys[1] > 0 && keys[3] == 1 && broadcasts(&keys[2..3], &[heads]), "there must be one cache for all");
    ensure!(rows[1..] == [batches, 1, 1], "there must be a list of rows for each batch");
    check_mask_and_sinks(&[&inputs[3..4], &inputs[5..]].concat(), [rows[0], n, heads, batches])?;
    Ok((DType::F32, [values[0], heads, n, batches]))
}

fn check_mask_and_sinks(optional: &[Layout], scores: Shape) -> Result<()> {
    if let Some(mask) = optional.first().map(Layout::shape) {
        let covers = mask[0] == scores[0] && mask[1] >= scores[1] && broadcasts(&mask[2..], &scores[2..]);
        ensure!(covers, "the mask must cover the scores, of shape {scores:?}");
    }
    if let Some(sinks) = optional.get(1) {
        ensure!(sinks.shape() == [scores[2], 1, 1, 1], "there must be a sink for each head");
    }
    Ok(())
}

/// The indices of each row's first `count` values in some order.
pub(super) fn ranks(count: usize, inputs: &[Layout]) -> Natural {
    let [[len, n, a, b]] = shapes(inputs);
    ensure!(i32::try_from(len).is_ok(), "the rows are too long for I32 indices");
    ensure!(count <= len, "a row has fewer than {count} values");
    Ok((DType::I32, [count, n, a, b]))
}

/// The first input, with `len(axis, extent)` for each extent.
pub(super) fn resized(inputs: &[Layout], len: impl Fn(usize, usize) -> usize) -> Natural {
    Ok((inputs[0].dtype(), std::array::from_fn(|axis| len(axis, inputs[0].shape()[axis]))))
}

/// The shapes of the first inputs.
pub(super) fn shapes<const COUNT: usize>(inputs: &[Layout]) -> [Shape; COUNT] {
    std::array::from_fn(|index| inputs[index].shape())
}

pub(super) fn broadcasts(small: &[usize], large: &[usize]) -> bool {
    small.iter().zip(large).all(|(&small, &large)| large.is_multiple_of(small))
}

pub(super) fn too_many_dimensions() -> Natural {
    Err(invalid!("an input has too many dimensions"))
}
