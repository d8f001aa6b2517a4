//! Linear attention and state space models: a matrix for each head, which each token updates and reads.

use axletree_core::{Internal, Op, Shape};

use super::layers::Table;
use super::view::{View, row_indices};

/// One row of a state for each value, with an entry for each key.
type State = Vec<Vec<f64>>;
/// A head, a token and a sequence.
type Place = [usize; 3];

struct Recurrence<'a> {
    /// Of the outputs.
    shape: Shape,
    keys: usize,
    snapshots: u32,
    /// Whether a state's values, not its keys, lie side by side.
    is_transposed: bool,
    /// A stored state's entry, by its two indices as they lie, its head and its sequence.
    initial: &'a dyn Fn(Shape) -> f64,
}

impl Recurrence<'_> {
    /// `step(row, value, place)` updates one row of the state and gives its output.
    fn run(&self, step: impl Fn(&mut [f64], usize, Place) -> f64) -> Vec<f64> {
        let ([values, heads, tokens, sequences], keys) = (self.shape, self.keys);
        let outputs = values * heads * tokens * sequences;
        let mut result = vec![0.0; outputs + self.snapshots as usize * sequences * heads * values * keys];
        let stored = |key, value| if self.is_transposed { [value, key] } else { [key, value] };
        for [head, sequence, _] in row_indices([1, heads, sequences, 1]) {
            let entry = |[inner, outer]: [usize; 2]| (self.initial)([inner, outer, head, sequence]);
            let mut state: State =
                (0..values).map(|value| (0..keys).map(|key| entry(stored(key, value))).collect()).collect();
            for done in 0..=tokens {
                if tokens - done < self.snapshots as usize {
                    let start = outputs + (((tokens - done) * sequences + sequence) * heads + head) * values * keys;
                    for [key, value, _] in row_indices([1, keys, values, 1]) {
                        let [inner, outer] = stored(key, value);
                        result[start + outer * keys + inner] = state[value][key];
                    }
                }
                for (value, row) in state.iter_mut().enumerate().filter(|_| done < tokens) {
                    let output = step(row, value, [head, done, sequence]);
                    result[((sequence * tokens + done) * heads + head) * values + value] = output;
                }
            }
        }
        result
    }
}

fn of(table: &Table, index: usize, [head, token, sequence]: Place) -> f64 {
    table.at([index, head, token, sequence])
}

fn read(row: &[f64], query: &Table, place: Place) -> f64 {
    row.iter().enumerate().map(|(key, entry)| entry * of(query, key, place)).sum()
}

fn change(row: &mut [f64], new: impl Fn(usize, f64) -> f64) {
    row.iter_mut().enumerate().for_each(|(key, entry)| *entry = new(key, *entry));
}

/// `None` unless the op is a recurrence. Its ids have been checked.
pub(super) fn evaluate(op: &Op, inputs: &[View]) -> Option<Vec<f64>> {
    let square = |values: &Table, snapshots, is_transposed, step: &dyn Fn(&mut [f64], usize, Place) -> f64| {
        let [state] = Table::all(&inputs[inputs.len() - 1..]);
        let (shape, initial) = (values.shape, &|index| state.at(index));
        Recurrence { shape, keys: shape[0], snapshots, is_transposed, initial }.run(step)
    };
    Some(match *op {
        Op::SsmScan { snapshots } => {
            let [state, x, dt, a, b, c, ids] = Table::all(inputs);
            let initial = &|[key, value, head, sequence]: Shape| {
                state.at([key, value, head, ids.at([sequence, 0, 0, 0]) as usize])
            };
            let recurrence =
                Recurrence { shape: x.shape, keys: state.shape[0], snapshots, is_transposed: false, initial };
            recurrence.run(|row, value, place @ [head, token, sequence]| {
                let dt = super::ops::softplus(dt.at([head, token, sequence, 0]));
                let group = [head / (x.shape[1] / b.shape[1]), token, sequence];
                change(row, |key, old| {
                    old * (dt * a.at([key, head, 0, 0])).exp() + of(&b, key, group) * dt * of(&x, value, place)
                });
                read(row, &c, group)
            })
        }
        Op::GatedDeltaNet { snapshots } => {
            let [q, k, v, gate, beta] = Table::all(inputs);
            square(&v, snapshots, false, &|row, value, place @ [head, token, sequence]| {
                let shared = |table: &Table| [head, token, sequence / (v.shape[3] / table.shape[3])];
                change(row, |key, old| old * of(&gate, key, place).exp());
                let delta = of(&beta, 0, place) * (of(&v, value, place) - read(row, &k, shared(&k)));
                change(row, |key, old| old + delta * of(&k, key, shared(&k)));
                read(row, &q, shared(&q)) / (row.len() as f64).sqrt()
            })
        }
        Op::Internal(Internal::GatedLinearAttention { scale }) => {
            let [k, v, q, decay] = Table::all(inputs);
            square(&v, 1, true, &|row, value, place| {
                change(row, |key, old| old * of(&decay, key, place) + of(&k, key, place) * of(&v, value, place));
                read(row, &q, place) * f64::from(scale)
            })
        }
        Op::Internal(Internal::Rwkv6) => {
            let [k, v, r, decay, bonus] = Table::all(inputs);
            square(&v, 1, true, &|row, value, place| {
                let (new, mut favoured) = (|key| of(&k, key, place) * of(&v, value, place), row.to_vec());
                change(&mut favoured, |key, old| old + of(&bonus, key, place) * new(key));
                change(row, |key, old| old * of(&decay, key, place) + new(key));
                read(&favoured, &r, place)
            })
        }
        Op::Internal(Internal::Rwkv7) => {
            let [r, decay, k, v, a, b] = Table::all(inputs);
            square(&v, 1, false, &|row, value, place| {
                let (recalled, value) = (read(row, &a, place), of(&v, value, place));
                change(row, |key, old| {
                    old * of(&decay, key, place) + of(&k, key, place) * value + of(&b, key, place) * recalled
                });
                read(row, &r, place)
            })
        }
        _ => return None,
    })
}
