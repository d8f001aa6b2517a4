//! Matrix products and attention. The walks over their rows are shared with the noise model.

use axletree_core::{Op, Result, Shape};

use super::ops::{expert, softmax};
use super::view::{RowIndex, View, row_indices};

pub(crate) fn dot(a: &[f64], b: &[f64]) -> f64 {
    // Separate sums let the compiler use vector instructions.
    let ((a_body, a_tail), (b_body, b_tail)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a_body.iter().zip(b_body) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum::<f64>() + a_tail.iter().zip(b_tail).map(|(a, b)| a * b).sum::<f64>()
}

/// The matrix of `stack` that a batch of `of` uses: neighbouring batches share one.
fn shared_matrix(stack: Shape, of: Shape, [_, a, b]: RowIndex) -> [usize; 2] {
    [a / (of[2] / stack[2]), b / (of[3] / stack[3])]
}

/// Calls `combine` for each value of a `MatMul` or `MatMulId`, on the two rows as `left` and `right` load them.
pub(crate) fn pair_rows<Row>(
    op: &Op,
    inputs: &[View],
    result: Shape,
    [left, right]: [&dyn Fn(RowIndex) -> Row; 2],
    combine: impl Fn(&Row, &Row) -> f64,
) -> Result<Vec<f64>> {
    let (w, x) = (inputs[0].shape(), inputs[1].shape());
    let ids = inputs.get(2).map(View::values).unwrap_or_default();
    let mut users: Vec<Vec<(usize, Row)>> = (0..w[2] * w[3]).map(|_| Vec::new()).collect();
    for (n, row) in row_indices(result).enumerate() {
        let (matrix, row) = if *op == Op::MatMul {
            let [a, b] = shared_matrix(w, x, row);
            (a + b * w[2], row)
        } else {
            let Some(expert) = expert(ids[n], w[2])? else { continue };
            (expert, [row[0] % x[1], row[1], 0])
        };
        users[matrix].push((n, right(row)));
    }
    let mut values = vec![0.0; result.iter().product()];
    for (matrix, users) in users.iter().enumerate().filter(|(_, users)| !users.is_empty()) {
        for m in 0..w[1] {
            let weights = left([m, matrix % w[2], matrix / w[2]]);
            users.iter().for_each(|(n, row)| values[n * w[1] + m] = combine(&weights, row));
        }
    }
    Ok(values)
}

/// One query's part in attention.
pub(crate) struct Query<'a> {
    pub(crate) index: RowIndex,
    /// Which matrix of keys and values it uses.
    pub(crate) group: [usize; 2],
    /// Its scaled products with the keys.
    pub(crate) scores: &'a [f64],
    /// Each key's share of the result.
    pub(crate) shares: &'a [f64],
    pub(crate) values: &'a [Vec<f64>],
}

/// Lays out the row that `finish` makes for each query. Queries of one group come together.
pub(crate) fn attend(inputs: &[View], scale: f32, softcap: f32, mut finish: impl FnMut(Query) -> Vec<f64>) -> Vec<f64> {
    let (q, k, v, softcap) = (inputs[0], inputs[1], inputs[2], f64::from(softcap));
    let ([_, tokens, heads, _], width) = (q.shape(), v.shape()[0]);
    let sinks = inputs.get(4).map(View::values);
    let mut result = vec![0.0; width * q.layout.rows()];
    let (mut loaded, mut keys, mut values) = (None, Vec::new(), Vec::new());
    for index @ [token, head, batch] in row_indices(q.shape()) {
        let group = shared_matrix(k.shape(), q.shape(), index);
        if loaded.replace(group) != Some(group) {
            (keys, values) = (k.matrix(group).collect(), v.matrix(group).collect());
        }
        let query = q.row(index);
        let scores: Vec<f64> = keys.iter().map(|key| dot(&query, key) * f64::from(scale)).collect();
        let capped =
            scores.iter().map(|&score| if softcap == 0.0 { score } else { softcap * (score / softcap).tanh() });
        let mask = inputs.get(3).map(|mask| mask.repeated_row(index));
        let shares = softmax(capped.collect(), mask, sinks.as_ref().map(|sinks| sinks[head]));
        let row = finish(Query { index, group, scores: &scores, shares: &shares, values: &values });
        result[((batch * tokens + token) * heads + head) * width..][..width].copy_from_slice(&row);
    }
    result
}

pub(super) fn listed_attention(inputs: &[View], scale: f64, softcap: f64) -> Vec<f64> {
    let ([_, tokens, heads, _], [width, cells, groups, _]) = (inputs[0].shape(), inputs[2].shape());
    let (sinks, mut result) = (inputs.get(5).map(View::values), vec![0.0; width * inputs[0].layout.rows()]);
    for index @ [token, head, batch] in row_indices(inputs[0].shape()) {
        let (query, rows) = (inputs[0].row(index), inputs[4].row([batch, 0, 0]));
        let listed = |input: usize| {
            rows.iter().map(move |&row| inputs[input].row([(row as usize).min(cells - 1), head / (heads / groups), 0]))
        };
        let scores = listed(1).map(|key| dot(&query, &key) * scale);
        let capped = scores.map(|score| if softcap == 0.0 { score } else { softcap * (score / softcap).tanh() });
        let shares =
            softmax(capped.collect(), Some(inputs[3].repeated_row(index)), sinks.as_ref().map(|sinks| sinks[head]));
        let sums = &mut result[((batch * tokens + token) * heads + head) * width..][..width];
        for (share, values) in shares.iter().zip(listed(2)).filter(|(share, _)| **share != 0.0) {
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += share * value);
        }
    }
    result
}

pub(super) fn attention(inputs: &[View], scale: f32, softcap: f32) -> Vec<f64> {
    attend(inputs, scale, softcap, |query| {
        let mut sums = vec![0.0; inputs[2].shape()[0]];
        for (share, values) in query.shares.iter().zip(query.values).filter(|(share, _)| **share != 0.0) {
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += share * value);
        }
        sums
    })
}
