//! What each op means, in `f64`.

use axletree_core::description::Indices;
use axletree_core::{Binary, Error, ErrorKind, Glu, Internal, Op, Result, Rope, Shape, Unary};

use super::products::{attention, dot, listed_attention, pair_rows};
use super::view::{RowIndex, View, row_indices};
use super::{layers, recurrences};

/// The op's values, in order. For `SetRows`, these are the rows to be written.
pub(crate) fn evaluate(op: &Op, inputs: &[View], result: Shape) -> Result<Vec<f64>> {
    let x = inputs[0];
    let by_row = |make: &dyn Fn(RowIndex) -> Vec<f64>| row_indices(result).flat_map(make).collect();
    let by_value = |make: &dyn Fn(usize, usize, f64) -> f64| {
        by_row(&|row| x.row(row).into_iter().enumerate().map(|(column, value)| make(column, row[0], value)).collect())
    };
    if let Some(Indices { input, of: (0, axis), may_skip: false }) = op.description().indices {
        inputs[input].values().into_iter().try_for_each(|id| checked_index(id, x.shape()[axis], "row").map(drop))?;
    }
    Ok(match *op {
        _ if moves(op) => moved_rows(op, inputs, result, View::row)?,
        Op::SetRows => x.values(),
        Op::Binary(kind) => {
            let function = binary(kind).ok_or_else(unknown)?;
            by_row(&|row| zip_repeating(x.row(row), &inputs[1].repeated_row(row), function))
        }
        Op::Unary(kind) => x.values().into_iter().map(|x| unary(kind, x).ok_or_else(unknown)).collect::<Result<_>>()?,
        Op::Glu(kind) => {
            let pairs = x.values().into_iter().zip(inputs[1].values());
            pairs.map(|(gate, up)| glu(kind, gate, up).ok_or_else(unknown)).collect::<Result<_>>()?
        }
        Op::RmsNorm { .. } | Op::LayerNorm { .. } => by_row(&|row| {
            let values = x.row(row);
            let (centre, divisor) = centre_and_divisor(op, &values);
            values.iter().map(|value| (value - centre) / divisor).collect()
        }),
        Op::MatMul | Op::MatMulId => {
            pair_rows(op, inputs, result, [&|row| x.row(row), &|row| inputs[1].row(row)], |w, x| dot(w, x))?
        }
        Op::AddId => {
            let (bias, mut sums) = (inputs[1], Vec::new());
            for (row, id) in row_indices(result).zip(inputs[2].values()) {
                let terms = expert(id, bias.shape()[1])?.map(|expert| bias.row([expert, 0, 0])).unwrap_or_default();
                sums.extend(zip_repeating(x.row(row), &terms, |x, bias| x + bias));
            }
            sums
        }
        Op::Rope(rope) => {
            let (positions, frequencies) = (inputs[1].values(), frequencies(&rope, inputs.get(2)));
            by_row(&|row| rotate(&rope, x.row(row), |_| positions[row[1]], &frequencies))
        }
        Op::MultiRope(rope, sections) => {
            let (positions, frequencies) = (inputs[1].values(), frequencies(&rope, inputs.get(2)));
            let position = |token: usize, pair: usize| positions[sections.position(pair) * result[2] + token];
            by_row(&|row| rotate(&rope, x.row(row), |pair| position(row[1], pair), &frequencies))
        }
        Op::SoftMax { scale } => {
            let sinks = inputs.get(2).map(View::values);
            by_row(&|row| {
                let logits = x.row(row).iter().map(|x| x * f64::from(scale)).collect();
                let mask = inputs.get(1).map(|mask| mask.repeated_row(row));
                softmax(logits, mask, sinks.as_ref().map(|sinks| sinks[row[1]]))
            })
        }
        Op::Attention { scale, softcap } => attention(inputs, scale, softcap),
        Op::ArgSort { descending } => by_row(&|row| ranks(&x.row(row), descending, result[0])),
        Op::TopK { .. } => by_row(&|row| ranks(&x.row(row), true, result[0])),
        Op::SumRows => by_row(&|row| vec![x.row(row).iter().sum()]),
        Op::Pad { before, .. } => by_row(&|row| {
            let inner: RowIndex = std::array::from_fn(|axis| row[axis].wrapping_sub(before[axis + 1] as usize));
            let mut padded = vec![0.0; result[0]];
            if inner.iter().zip(&x.shape()[1..]).all(|(index, len)| index < len) {
                padded[before[0] as usize..][..x.shape()[0]].copy_from_slice(&x.row(inner));
            }
            padded
        }),
        Op::Cast => x.values(),
        Op::Fill { start, step } => by_value(&|column, _, _| f64::from(start) + f64::from(step) * column as f64),
        Op::L2Norm { eps } => by_row(&|row| {
            let values = x.row(row);
            let length = dot(&values, &values).sqrt().max(eps.into());
            values.iter().map(|value| value / length).collect()
        }),
        Op::CumSum => by_row(&|row| {
            let values = x.row(row);
            (1..=values.len()).map(|len| values[..len].iter().sum()).collect()
        }),
        Op::Triangle { upper, diagonal } => by_value(&|column, row, value| {
            if if column == row { diagonal } else { (column > row) == upper } { value } else { 0.0 }
        }),
        Op::SolveTriangular => layers::solve_triangular(inputs, result),
        Op::Resample { axis } => layers::resample(axis, inputs, result),
        Op::MaxPool { axis, size, stride, padding } => layers::max_pool(axis, [size, stride, padding], inputs, result),
        Op::Im2Col { size, window } => layers::im2col(size, window, inputs, result),
        Op::Conv2d(window) => layers::conv2d(window, inputs, result),
        Op::SsmConv => layers::ssm_conv(inputs, result),
        Op::Internal(Internal::Xielu { negative, positive, beta, eps }) => by_value(&|_, _, x| {
            let below = f64::from(negative) * (x.min(eps.into()).exp_m1() - x);
            f64::from(beta) * x + if x > 0.0 { f64::from(positive) * x * x } else { below }
        }),
        Op::Internal(Internal::LightningIndexer) => layers::lightning_indexer(inputs, result),
        Op::Internal(Internal::ListedAttention { scale, softcap }) => {
            listed_attention(inputs, scale.into(), softcap.into())
        }
        Op::Internal(Internal::TopKMask) => layers::top_k_mask(inputs, result),
        Op::Internal(Internal::Sinkhorn { size, eps, iterations }) => {
            by_row(&|row| layers::sinkhorn(size as usize, eps.into(), iterations, x.row(row)))
        }
        Op::Internal(Internal::Col2Im { stride, padding, .. }) => layers::col2im(stride, padding, inputs, result),
        _ => recurrences::evaluate(op, inputs).ok_or_else(unknown)?,
    })
}

/// The indices of the first `count` values in order.
fn ranks(row: &[f64], descending: bool, count: usize) -> Vec<f64> {
    // Adding zero makes the two zeros equal.
    let keys: Vec<f64> = row.iter().map(|&value| if descending { -value } else { value } + 0.0).collect();
    let mut order: Vec<usize> = (0..keys.len()).collect();
    order.sort_by(|&a, &b| keys[a].total_cmp(&keys[b]));
    order[..count].iter().map(|&index| index as f64).collect()
}

fn unknown() -> Error {
    Error::new(ErrorKind::Unsupported, "the reference interpreter does not know this op; update it")
}

/// The expert that an id names; -1 names none.
pub(super) fn expert(id: f64, count: usize) -> Result<Option<usize>> {
    (id != -1.0).then(|| checked_index(id, count, "expert")).transpose()
}

fn checked_index(id: f64, count: usize, what: &str) -> Result<usize> {
    if (0.0..count as f64).contains(&id) {
        return Ok(id as usize);
    }
    Err(Error::new(ErrorKind::BadIndex, format_args!("there is no {what} {id} among {count}")))
}

/// Whether the op's result is whole rows of its inputs, one after another.
pub(super) fn moves(op: &Op) -> bool {
    matches!(op, Op::Copy | Op::GetRows | Op::Concat { .. })
}

/// Those rows, as values or as bytes.
pub(super) fn moved_rows<'a, T>(
    op: &Op,
    inputs: &[View<'a>],
    result: Shape,
    read: impl Fn(&View<'a>, RowIndex) -> Vec<T>,
) -> Result<Vec<T>> {
    let x = &inputs[0];
    let rows: Vec<(&View, RowIndex)> = match *op {
        Op::GetRows => {
            let named = row_indices(result).zip(inputs[1].values());
            named
                .map(|([_, a, b], id)| Ok((x, [checked_index(id, x.shape()[1], "row")?, a, b])))
                .collect::<Result<_>>()?
        }
        Op::Concat { axis: 0 } => row_indices(result).flat_map(|row| [(x, row), (&inputs[1], row)]).collect(),
        Op::Concat { axis } => {
            let (outer, first) = (axis as usize - 1, x.shape()[axis as usize]);
            let source = |mut row: RowIndex| {
                let is_second = row[outer] >= first;
                row[outer] -= if is_second { first } else { 0 };
                (&inputs[usize::from(is_second)], row)
            };
            row_indices(result).map(source).collect()
        }
        _ => row_indices(x.shape()).map(|row| (x, row)).collect(),
    };
    Ok(rows.into_iter().flat_map(|(view, row)| read(view, row)).collect())
}

/// The rows of the result that the op's values go to, in order.
pub(crate) fn rows_written(op: &Op, inputs: &[View], result: Shape) -> Result<Vec<RowIndex>> {
    if *op != Op::SetRows {
        return Ok(row_indices(result).collect());
    }
    let (ids, [n, id_a, id_b, _]) = (inputs[1].values(), inputs[1].shape());
    row_indices(inputs[0].shape())
        .map(|[i, a, b]| Ok([checked_index(ids[i + n * (a % id_a + id_a * (b % id_b))], result[1], "row")?, a, b]))
        .collect()
}

fn zip_repeating(mut a: Vec<f64>, b: &[f64], function: fn(f64, f64) -> f64) -> Vec<f64> {
    a.iter_mut().zip(b.iter().cycle()).for_each(|(a, &b)| *a = function(*a, b));
    a
}

fn binary(kind: Binary) -> Option<fn(f64, f64) -> f64> {
    Some(match kind {
        Binary::Add => |a, b| a + b,
        Binary::Sub => |a, b| a - b,
        Binary::Mul => |a, b| a * b,
        Binary::Div => |a, b| a / b,
        _ => return None,
    })
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub(super) fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

fn unary(kind: Unary, x: f64) -> Option<f64> {
    Some(match kind {
        Unary::Affine { scale, bias } => x * f64::from(scale) + f64::from(bias),
        Unary::Clamp { min, max } => x.min(max.into()).max(min.into()),
        Unary::Relu => x.max(0.0),
        Unary::Sigmoid => sigmoid(x),
        Unary::Silu => x * sigmoid(x),
        Unary::Gelu => x / 2.0 * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Unary::Tanh => x.tanh(),
        Unary::Abs => x.abs(),
        Unary::Sign => f64::from(x > 0.0) - f64::from(x < 0.0),
        Unary::Step => f64::from(x > 0.0),
        Unary::Elu => x.max(0.0) + x.min(0.0).exp_m1(),
        Unary::LeakyRelu { slope } => x.max(0.0) + x.min(0.0) * f64::from(slope),
        Unary::GeluErf => x / 2.0 * libm::erfc(-x / std::f64::consts::SQRT_2),
        Unary::GeluQuick => x * sigmoid(1.702 * x),
        Unary::Softplus => softplus(x),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sqrt => x.sqrt(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round(),
        Unary::Trunc => x.trunc(),
        _ => return None,
    })
}

fn glu(kind: Glu, gate: f64, up: f64) -> Option<f64> {
    Some(match kind {
        Glu::Silu => unary(Unary::Silu, gate)? * up,
        Glu::Gelu => unary(Unary::Gelu, gate)? * up,
        Glu::Relu => unary(Unary::Relu, gate)? * up,
        Glu::GeluErf => unary(Unary::GeluErf, gate)? * up,
        Glu::GeluQuick => unary(Unary::GeluQuick, gate)? * up,
        Glu::LimitedSilu { limit } => {
            unary(Unary::Silu, gate.min(limit.into()))? * unary(Unary::Clamp { min: -limit, max: limit }, up)?
        }
        Glu::ClampedSilu { alpha, limit } => {
            let (gate, limit) = (gate.min(limit.into()), f64::from(limit));
            gate * sigmoid(f64::from(alpha) * gate) * (up.min(limit).max(-limit) + 1.0)
        }
        _ => return None,
    })
}

/// What a norm subtracts from a row, and what it then divides by.
pub(crate) fn centre_and_divisor(op: &Op, row: &[f64]) -> (f64, f64) {
    let len = row.len() as f64;
    let (centre, eps) = match *op {
        Op::LayerNorm { eps } => (row.iter().sum::<f64>() / len, eps),
        Op::RmsNorm { eps } => (0.0, eps),
        _ => (0.0, 0.0),
    };
    (centre, (row.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / len + f64::from(eps)).sqrt())
}

/// Each pair's radians per position.
pub(crate) fn frequencies(rope: &Rope, factors: Option<&View>) -> Vec<f64> {
    let factors = factors.map(View::values);
    let factor = |pair: usize| factors.as_ref().map_or(1.0, |factors| factors[pair]);
    (0..rope.dims as usize / 2).map(|pair| f64::from(rope.frequency(pair)) / factor(pair)).collect()
}

fn rotate(rope: &Rope, mut row: Vec<f64>, position: impl Fn(usize) -> f64, frequencies: &[f64]) -> Vec<f64> {
    let magnitude = f64::from(rope.magnitude);
    for (pair, frequency) in frequencies.iter().enumerate() {
        let (a, b) = if rope.halves { (pair, pair + frequencies.len()) } else { (2 * pair, 2 * pair + 1) };
        let (sin, cos) = (position(pair) * frequency).sin_cos();
        (row[a], row[b]) = (magnitude * (row[a] * cos - row[b] * sin), magnitude * (row[a] * sin + row[b] * cos));
    }
    row
}

pub(super) fn softmax(mut logits: Vec<f64>, mask: Option<Vec<f64>>, sink: Option<f64>) -> Vec<f64> {
    logits.iter_mut().zip(mask.unwrap_or_default()).for_each(|(logit, mask)| *logit += mask);
    let sink = sink.unwrap_or(f64::NEG_INFINITY);
    let largest = logits.iter().copied().fold(sink, f64::max);
    if largest == f64::NEG_INFINITY {
        return vec![0.0; logits.len()];
    }
    logits.iter_mut().for_each(|logit| *logit = (*logit - largest).exp());
    let total = logits.iter().sum::<f64>() + (sink - largest).exp();
    logits.iter().map(|weight| weight / total).collect()
}
