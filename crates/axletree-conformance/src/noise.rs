//! How far a correct backend's results may be from the reference's. The crate's documentation gives the model.

use axletree_core::{DType, Layout, Node, Op, Result, Shape, Unary};

use crate::reference::ops::{centre_and_divisor, evaluate, frequencies};
use crate::reference::products::{attend, pair_rows};
use crate::reference::view::{RowIndex, View, encode, row_indices};

/// A few roundings of an F32, as a share of the result.
const ARITHMETIC: f64 = 1.0 / (1 << 22) as f64;
/// A polynomial or hardware `exp`, `tanh`, `sin` or `cos`.
const FUNCTION: f64 = 1.0 / (1 << 20) as f64;
/// Hardware may flush subnormal numbers to zero, and `exp` may give up somewhat earlier.
const UNDERFLOW: f64 = 1e-35;
/// Half the gap between subnormal F16 numbers.
const HALF_UNDERFLOW: f64 = 1.0 / (1 << 25) as f64;
/// Enough that the estimate of a value's noise is never far too low.
const PERTURBATIONS: usize = 6;
/// The noise of a product is summed over groups of this many values, which is cheaper than the product itself.
const GROUP: usize = 32;

/// The noise of each of the node's `results`, given that of its inputs as F32 tensors.
pub(crate) fn of_node(node: &Node, inputs: &[View], carried: &[View], results: &[f64]) -> Result<Vec<f64>> {
    let (op, output) = (node.op(), node.output().layout);
    let model = Model { op, inputs, carried, results, shape: output.shape() };
    let noise = match *op {
        Op::Copy | Op::GetRows | Op::SetRows | Op::Pad { .. } => model.moved(output.dtype())?,
        _ if output.dtype().is_integer() => vec![0.0; results.len()],
        Op::Binary(_) | Op::Unary(_) | Op::Glu(_) | Op::AddId => model.value_by_value()?,
        Op::MatMul | Op::MatMulId => model.product()?,
        Op::Attention { scale, softcap } => model.attention(scale, softcap),
        Op::RmsNorm { .. } | Op::LayerNorm { .. } | Op::SoftMax { .. } | Op::SumRows | Op::Rope(_) => {
            model.row_by_row()
        }
        // No op needs a model of its own: those above are only tighter, or allow for rounded activations.
        _ => model.perturbed()?,
    };
    Ok(if crate::reference::only_moves(node) { noise } else { stored_as(output.dtype(), noise, results) })
}

struct Model<'a> {
    op: &'a Op,
    inputs: &'a [View<'a>],
    carried: &'a [View<'a>],
    results: &'a [f64],
    shape: Shape,
}

impl Model<'_> {
    fn moved(&self, to: DType) -> Result<Vec<f64>> {
        let (from, mut inputs) = (self.inputs[0].dtype(), self.inputs.to_vec());
        inputs[0] = self.carried[0];
        let mut noise = evaluate(self.op, &inputs, self.shape)?;
        if from.is_quantized() && from != to {
            // Decoding may fuse or reorder its multiplications.
            for (noise, block) in noise.chunks_mut(from.block_len()).zip(self.results.chunks(from.block_len())) {
                let rounding = ARITHMETIC * largest(block);
                noise.iter_mut().for_each(|noise| *noise += rounding);
            }
        }
        Ok(noise)
    }

    fn value_by_value(&self) -> Result<Vec<f64>> {
        let magnitudes = self.results.iter().map(|result| result.abs());
        let mut noise: Vec<f64> = match *self.op {
            Op::Unary(Unary::Clamp { .. } | Unary::Relu) => vec![0.0; self.results.len()],
            Op::Unary(Unary::Affine { bias, .. }) => {
                magnitudes.map(|size| ARITHMETIC * (size + f64::from(bias.abs())) + UNDERFLOW).collect()
            }
            Op::Unary(_) => magnitudes.map(|size| FUNCTION * (size + 1.0)).collect(),
            Op::Glu(_) => {
                magnitudes.zip(self.inputs[1].values()).map(|(size, up)| FUNCTION * (size + up.abs() + 1.0)).collect()
            }
            _ => magnitudes.map(|size| ARITHMETIC * size + UNDERFLOW).collect(),
        };
        if self.carried.iter().any(|carried| largest(&carried.values()) > 0.0) {
            // Both inputs move, and far, because a slope can be zero where the function still bends: as in `x * x`.
            let corners = [[3.0, 3.0], [3.0, -3.0], [-3.0, 3.0], [-3.0, -3.0]].map(|multiples| self.nudged(multiples));
            let (exact, corners) = (self.nudged([0.0; 2])?, corners.into_iter().collect::<Result<Vec<_>>>()?);
            for (i, noise) in noise.iter_mut().enumerate() {
                let furthest = corners.iter().map(|corner| (corner[i] - exact[i]).abs()).fold(0.0, f64::max);
                *noise = noise.hypot(furthest / 3.0);
            }
        }
        Ok(noise)
    }

    /// The results with the first two inputs moved by these multiples of their noise.
    fn nudged(&self, multiples: [f64; 2]) -> Result<Vec<f64>> {
        self.evaluate_moved(|input, value, noise| value + multiples.get(input).unwrap_or(&0.0) * noise)
    }

    /// The results with each real value replaced by `change(input, value, noise)`.
    fn evaluate_moved(&self, mut change: impl FnMut(usize, f64, f64) -> f64) -> Result<Vec<f64>> {
        let moved = self.inputs.iter().zip(self.carried).enumerate().map(|(index, (input, carried))| {
            let pairs = input.values().into_iter().zip(carried.values());
            encode(DType::F32, &pairs.map(|(value, noise)| change(index, value, noise)).collect::<Vec<_>>())
        });
        let (moved, mut inputs): (Vec<Vec<u8>>, _) = (moved.collect(), self.inputs.to_vec());
        for (input, bytes) in inputs.iter_mut().zip(&moved).filter(|(input, _)| !input.dtype().is_integer()) {
            *input = View { layout: Layout::new(DType::F32, &input.shape())?, bytes };
        }
        evaluate(self.op, &inputs, self.shape)
    }

    /// A backend may give the exact result for inputs that are each off by a function's rounding, or by their noise.
    fn perturbed(&self) -> Result<Vec<f64>> {
        let relative = if self.op.description().is_exact { 0.0 } else { FUNCTION };
        let (mut rng, exact) = (fastrand::Rng::with_seed(1), evaluate(self.op, self.inputs, self.shape)?);
        let mut squares: Vec<f64> =
            exact.iter().map(|value| (relative * value).powi(2) * PERTURBATIONS as f64).collect();
        for _ in 0..PERTURBATIONS {
            let moved = self.evaluate_moved(|_, value, noise| {
                let offset = noise.hypot(relative * value) * if rng.bool() { 1.0 } else { -1.0 };
                if value.is_finite() { value + offset } else { value }
            })?;
            squares.iter_mut().zip(moved).zip(&exact).for_each(|((sum, moved), exact)| *sum += (moved - exact).powi(2));
        }
        let noise = |sum: &f64| if sum.is_finite() { (sum / PERTURBATIONS as f64).sqrt() } else { 0.0 };
        Ok(squares.iter().map(|sum| noise(sum) + if relative > 0.0 { UNDERFLOW } else { 0.0 }).collect())
    }

    fn row_by_row(&self) -> Vec<f64> {
        let summing = summing(self.inputs[0].shape()[0]);
        let (positions, fastest) = match self.op {
            Op::Rope(rope) => (self.inputs[1].values(), largest(&frequencies(rope, self.inputs.get(2))).max(1.0)),
            _ => Default::default(),
        };
        let mut noise = Vec::with_capacity(self.results.len());
        for (row, results) in row_indices(self.shape).zip(self.results.chunks(self.shape[0])) {
            let (x, carried) = (self.inputs[0].row(row), largest(&self.carried[0].row(row)));
            // The noise is `relative * |result| + absolute`.
            let (relative, absolute) = match *self.op {
                Op::Rope(rope) => {
                    let angle = FUNCTION + positions[row[1]].abs() * fastest * ARITHMETIC / 2.0;
                    (0.0, f64::from(rope.magnitude.abs().max(1.0)) * (angle * largest(&x) + carried))
                }
                Op::SoftMax { scale } => {
                    let logit = f64::from(scale.abs()) * (ARITHMETIC * largest(&x) + carried);
                    (2.0 * (FUNCTION + logit) + summing, 0.0)
                }
                Op::SumRows => (0.0, (summing * largest(&x) + carried) * x.len() as f64),
                _ => {
                    let (centre, divisor) = centre_and_divisor(self.op, &x);
                    let centring = if centre == 0.0 { 0.0 } else { summing * largest(&x) };
                    (summing + carried / divisor / (x.len() as f64).sqrt(), (centring + carried) / divisor)
                }
            };
            noise.extend(results.iter().map(|result| relative * result.abs() + absolute + UNDERFLOW));
        }
        noise
    }

    /// One row of a product, which may be rounded to suit an operand of type `beside`.
    fn factor(&self, input: usize, row: RowIndex, beside: Option<DType>) -> Factor {
        let (values, mut noise) = (self.inputs[input].row(row), self.carried[input].row(row));
        if let Some(dtype) = beside {
            noise.iter_mut().zip(rounded_beside(dtype, &values)).for_each(|(noise, own)| *noise = noise.hypot(own));
        }
        let groups = values.chunks(GROUP).zip(noise.chunks(GROUP));
        Factor(groups.map(|(values, noise)| (values.iter().map(|x| x * x).sum(), largest(noise).powi(2))).collect())
    }

    fn product(&self) -> Result<Vec<f64>> {
        let (dtype, len) = (self.inputs[0].dtype(), self.inputs[0].shape()[0]);
        let (left, right) = (|row| self.factor(0, row, None), |row| self.factor(1, row, Some(dtype)));
        let noise = pair_rows(self.op, self.inputs, self.shape, [&left, &right], Factor::noise_with)?;
        // Equal values round alike, so their errors add up with the result and not in quadrature.
        let coherent = precision(dtype) + summing(len);
        Ok(noise.iter().zip(self.results).map(|(noise, result)| noise.hypot(coherent * result) + UNDERFLOW).collect())
    }

    fn attention(&self, scale: f32, softcap: f32) -> Vec<f64> {
        let (key_type, v, len) = (self.inputs[1].dtype(), self.inputs[2], self.inputs[1].shape()[1]);
        let coherent = precision(key_type) + summing(self.inputs[0].shape()[0]);
        let (mut loaded, mut cells) = (None, Vec::new());
        attend(self.inputs, scale, softcap, |query| {
            let [a, b] = query.group;
            if loaded.replace(query.group) != Some(query.group) {
                let cell = |j: usize| {
                    let value_noise = largest(&self.carried[2].row([j, a, b]));
                    (self.factor(1, [j, a, b], None), largest(&query.values[j]), value_noise)
                };
                cells = (0..len).map(cell).collect();
            }
            let (q, rounded) = (self.factor(0, query.index, Some(key_type)), rounded_beside(v.dtype(), query.shares));
            let squares = cells.iter().enumerate().map(|(j, (key, value, value_noise))| {
                let score = (f64::from(scale) * q.noise_with(key)).hypot(coherent * query.scores[j]);
                let share = query.shares[j] * (score + FUNCTION * (1.0 + f64::from(softcap.abs()))) + rounded[j];
                (share * value).powi(2) + (query.shares[j] * value_noise).powi(2)
            });
            vec![squares.sum::<f64>().sqrt() + UNDERFLOW; v.shape()[0]]
        })
    }
}

/// For each group of a row: the sum of its squares, and the square of its largest noise.
struct Factor(Vec<(f64, f64)>);

impl Factor {
    fn noise_with(&self, other: &Factor) -> f64 {
        self.0.iter().zip(&other.0).map(|(a, b)| a.0 * b.1 + b.0 * a.1).sum::<f64>().sqrt()
    }
}

fn largest(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// The relative noise of an F32 sum.
fn summing(len: usize) -> f64 {
    ARITHMETIC * (1.0 + (len as f64).sqrt() / 4.0)
}

/// The worst relative error of rounding to this type or, if it is quantized, to its F16 scales.
fn precision(dtype: DType) -> f64 {
    match dtype {
        DType::F32 => 0.0,
        DType::BF16 => 1.0 / 256.0,
        _ => 1.0 / 2048.0,
    }
}

/// The noise that a row gains by being multiplied with one of this type, and summed.
fn rounded_beside(dtype: DType, row: &[f64]) -> Vec<f64> {
    let relative = precision(dtype) + summing(row.len());
    let blocks = row.chunks(if dtype.block_len() == 256 { 256 } else { 32 }).flat_map(|block| {
        let absolute = match dtype {
            DType::F32 | DType::BF16 => 0.0,
            DType::F16 => HALF_UNDERFLOW,
            _ => largest(block) / 254.0 + 127.0 * HALF_UNDERFLOW,
        };
        block.iter().map(move |value| relative * value.abs() + absolute)
    });
    blocks.collect()
}

/// A result that is a little off may be stored as the next number, or code, of its type.
fn stored_as(dtype: DType, mut noise: Vec<f64>, results: &[f64]) -> Vec<f64> {
    if dtype == DType::F32 || dtype.is_integer() {
        return noise;
    }
    for (noise, block) in noise.chunks_mut(dtype.block_len()).zip(results.chunks(dtype.block_len())) {
        let (carried, size) = (largest(noise), largest(block));
        let half_step = match dtype {
            DType::F16 | DType::BF16 => size * precision(dtype) + HALF_UNDERFLOW,
            DType::Q8_0 => size / 254.0,
            DType::Q5_0 | DType::Q5_1 => size / 31.0,
            _ => size / 15.0,
        };
        // Exact values convert exactly to a float type. Quantizers differ only near ties, by one step.
        let share = if carried > 0.0 { 1.0 } else { 0.4 * f64::from(dtype.is_quantized()) };
        noise.fill(if share > 0.0 { carried.hypot(share * half_step) } else { 0.0 });
    }
    noise
}
