//! The rules for each op's types and shapes. Kernels rely on them for memory safety.

use crate::error::ensure;
use crate::{DType, Layout, Op, Result, Shape};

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

fn check_output(op: &Op, dtype: DType, shape: Shape, output: &Layout) -> Result<()> {
    ensure!(!output.is_weights(), "weights cannot be written by a graph");
    ensure!(!output.may_overlap_itself(), "the result's strides {:?} overlap", output.strides());
    let (actual, [k, _, a, b]) = (output.dtype(), output.shape());
    let fits = match op {
        Op::Copy => {
            output.len() == shape.iter().product::<usize>()
                && (actual == dtype || !(actual.is_integer() || dtype.is_integer()))
        }
        Op::SetRows => !actual.is_integer() && [k, a, b] == [shape[0], shape[2], shape[3]],
        Op::Binary(_) | Op::Unary(_) | Op::Glu(_) | Op::Rope(_) => actual.is_float() && output.shape() == shape,
        _ => actual == dtype && output.shape() == shape,
    };
    ensure!(fits, "the result {dtype}{shape:?} cannot be stored as {output}");
    Ok(())
}

fn check_inputs(op: &Op, inputs: &[Layout]) -> Result<(DType, Shape)> {
    let count = match op {
        Op::Binary(_) | Op::Glu(_) | Op::MatMul | Op::GetRows | Op::SetRows => 2..=2,
        Op::MatMulId | Op::AddId => 3..=3,
        Op::Rope(_) => 2..=3,
        Op::SoftMax { .. } => 1..=3,
        Op::Attention { .. } => 3..=5,
        _ => 1..=1,
    };
    ensure!(count.contains(&inputs.len()), "it takes {} to {} inputs", count.start(), count.end());
    let takes_weights = matches!(op, Op::MatMul | Op::MatMulId | Op::GetRows);
    ensure!(
        !inputs[usize::from(takes_weights)..].iter().any(Layout::is_weights),
        "weights can only be the first input of a matrix product or row lookup; store this one as a plain tensor"
    );
    let types = |rules: &[fn(DType) -> bool]| -> Result<()> {
        for (index, (input, allows)) in inputs.iter().zip(rules).enumerate() {
            ensure!(allows(input.dtype()), "input {index} cannot be {}", input.dtype());
        }
        Ok(())
    };
    let first = &inputs[0];
    let shape = first.shape();
    let shape_of = |index: usize| inputs[index].shape();
    match *op {
        Op::Copy => {}
        Op::Binary(_) => {
            types(&[DType::is_float, DType::is_float])?;
            ensure!(broadcasts(&shape_of(1), &shape), "each dimension of the second input must divide the first's");
        }
        Op::Unary(_) | Op::Glu(_) => {
            types(&[DType::is_float, DType::is_float])?;
            ensure!(inputs.iter().all(|input| input.shape() == shape), "the shapes must be equal");
        }
        Op::RmsNorm { eps } | Op::LayerNorm { eps } => {
            types(&[is_f32])?;
            ensure!(eps >= 0.0, "eps must not be negative");
        }
        Op::MatMul => {
            types(&[is_real, DType::is_float])?;
            let [k, n, a, b] = shape_of(1);
            ensure!(k == shape[0], "the rows must be equally long");
            ensure!(broadcasts(&shape[2..], &[a, b]), "the first input's batches must divide the second's");
            return Ok((DType::F32, [shape[1], n, a, b]));
        }
        Op::MatMulId => {
            types(&[is_real, is_f32, is_i32])?;
            let ([k, shared, n, 1], [used, id_rows, 1, 1], 1) = (shape_of(1), shape_of(2), shape[3]) else {
                return Err(too_many_dimensions());
            };
            ensure!(k == shape[0], "the rows must be equally long");
            ensure!(id_rows == n && (shared == 1 || shared == used), "there must be an id for each row");
            return Ok((DType::F32, [shape[1], used, n, 1]));
        }
        Op::AddId => {
            types(&[is_f32, is_f32, is_i32])?;
            let ([k, used, n, 1], [bias_len, _, 1, 1]) = (shape, shape_of(1)) else {
                return Err(too_many_dimensions());
            };
            ensure!(bias_len == k, "the rows must be equally long");
            ensure!(shape_of(2) == [used, n, 1, 1], "there must be an id for each row");
        }
        Op::GetRows => {
            types(&[|_| true, is_i32])?;
            let [n, a, b, 1] = shape_of(1) else { return Err(too_many_dimensions()) };
            ensure!([a, b] == shape[2..], "the ids' outer dimensions must be the table's");
            return Ok((if first.dtype().is_integer() { first.dtype() } else { DType::F32 }, [shape[0], n, a, b]));
        }
        Op::SetRows => {
            types(&[is_f32, DType::is_integer])?;
            let [n, a, b, 1] = shape_of(1) else { return Err(too_many_dimensions()) };
            ensure!(n == shape[1] && broadcasts(&[a, b], &shape[2..]), "there must be an id for each row");
        }
        Op::Rope(rope) => {
            types(&[DType::is_float, is_i32, is_f32])?;
            let dims = rope.dims as usize;
            ensure!(dims.is_multiple_of(2) && dims <= shape[0], "{dims} values of a row cannot be turned in pairs");
            ensure!(shape_of(1) == [shape[2], 1, 1, 1], "there must be a position for each token");
            if let Some(factors) = inputs.get(2) {
                ensure!(factors.rows() == 1 && factors.len() >= dims / 2, "there must be a factor for each pair");
            }
        }
        Op::SoftMax { .. } => {
            types(&[is_f32, is_mask, is_f32])?;
            check_mask_and_sinks(&inputs[1..], shape)?;
        }
        Op::Attention { .. } => {
            types(&[is_f32, is_real, is_real, is_mask, is_f32])?;
            let ([d, n, heads, batches], keys, values) = (shape, shape_of(1), shape_of(2));
            ensure!(keys[0] == d, "queries and keys must be equally long");
            ensure!(keys[1..] == values[1..], "there must be a value for each key");
            ensure!(broadcasts(&keys[2..], &shape[2..]), "the keys' heads and batches must divide the queries'");
            check_mask_and_sinks(&inputs[3..], [keys[1], n, heads, batches])?;
            return Ok((DType::F32, [values[0], heads, n, batches]));
        }
        Op::ArgSort { .. } => {
            types(&[is_f32])?;
            ensure!(i32::try_from(shape[0]).is_ok(), "the rows are too long for I32 indices");
            return Ok((DType::I32, shape));
        }
        Op::SumRows => {
            types(&[is_f32])?;
            return Ok((DType::F32, [1, shape[1], shape[2], shape[3]]));
        }
        Op::Pad { before, after } => {
            types(&[is_f32])?;
            return Ok((DType::F32, std::array::from_fn(|i| shape[i] + before[i] as usize + after[i] as usize)));
        }
    }
    Ok((first.dtype(), shape))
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

fn broadcasts(small: &[usize], large: &[usize]) -> bool {
    small.iter().zip(large).all(|(&small, &large)| large.is_multiple_of(small))
}

fn too_many_dimensions() -> crate::Error {
    crate::error::invalid!("an input has too many dimensions")
}

fn is_f32(dtype: DType) -> bool {
    dtype == DType::F32
}

fn is_i32(dtype: DType) -> bool {
    dtype == DType::I32
}

fn is_real(dtype: DType) -> bool {
    !dtype.is_integer()
}

fn is_mask(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::F32)
}
