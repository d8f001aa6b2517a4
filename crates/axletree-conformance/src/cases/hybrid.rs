//! The nodes around a recurrence or a convolution, as hybrid and vision models have them, which a backend may fuse.

use axletree_core::DType::{F16, F32, I32};
use axletree_core::{Binary, Layout, Op, Operand, Unary, Window};

use super::Cases;
use crate::trial::Form::Dense;
use crate::trial::{Trial, view};

const HEADS: usize = 2;
const CELLS: usize = 4;

pub(super) fn add(cases: &mut Cases) {
    // The cells that the sequences start from. They end in cells 1 and on.
    let starts: [(&str, &[u32]); 4] =
        [("in_place", &[1]), ("moved", &[3]), ("both_in_place", &[1, 2]), ("swapped", &[2, 1])];
    for ((name, ids), tokens) in starts.into_iter().flat_map(|start| [1, 35].map(|tokens| (start, tokens))) {
        cases.trial(format!("chain/delta_net/{name}/{tokens}_tokens"), move |t| delta_net(t, ids, tokens, false));
        cases.trial(format!("chain/ssm_scan/{name}/{tokens}_tokens"), move |t| scan(t, ids, tokens));
    }
    cases.trial("chain/delta_net/cache_cleared_meanwhile", |t| delta_net(t, &[3], 2, true));
    for tokens in [1, 2, 70] {
        for (name, reuses) in [("apart", false), ("onto_its_input", true)] {
            cases.trial(format!("chain/short_conv/{name}/{tokens}_tokens"), move |t| short_conv(t, tokens, reuses));
        }
    }
    for (name, reuses) in [("apart", false), ("onto_its_input", true)] {
        cases.trial(format!("chain/im2col/{name}"), move |t| convolution(t, reuses));
    }
    for op in [Op::LayerNorm { eps: 1e-5 }, Op::RmsNorm { eps: 1e-5 }] {
        cases.trial(format!("chain/{}_with_gain_and_bias", op.name()), move |t| {
            let (x, gain, bias) = (t.floats(&[70, 5]), t.floats(&[70]), t.floats(&[70]));
            let normed = temporary(t, op, &[x]);
            let scaled = temporary(t, Op::Binary(Binary::Mul), &[normed, gain]);
            t.apply_into(Op::Binary(Binary::Add), &[scaled, bias], x)
        });
    }
}

fn forget_last(t: &mut Trial) {
    let last = t.nodes.pop().map(|node| node.temporary(true));
    t.nodes.extend(last);
}

fn temporary(t: &mut Trial, op: Op, inputs: &[Operand]) -> Operand {
    let result = t.apply(op, inputs);
    forget_last(t);
    result
}

fn reshaped(operand: Operand, dims: &[usize]) -> Operand {
    view(operand, |layout| layout.reshape(dims))
}

fn cells(t: &mut Trial, ids: &[u32]) -> Operand {
    t.values(Dense, I32, &[ids.len()], |index, _| ids[index].into())
}

/// Stores the states of a packed result in the cache, and then reads the outputs.
fn unpack(t: &mut Trial, packed: Operand, cache: Operand, sequences: usize) {
    let (len, state) = (packed.layout.len(), cache.layout.shape()[0]);
    let part = |range| view(packed, |layout| layout.slice(0, range));
    let destination = view(cache, |layout| layout.slice(1, 1..1 + sequences));
    t.apply_into(Op::Copy, &[part(len - state * sequences..len)], destination);
    t.apply(Op::Copy, &[part(0..len - state * sequences)]);
}

fn delta_net(t: &mut Trial, ids: &[u32], tokens: usize, clears: bool) {
    const LEN: usize = 40;
    let (cache, sequences) = (t.floats(&[LEN * LEN * HEADS, CELLS]), ids.len());
    let ids = cells(t, ids);
    let state = temporary(t, Op::GetRows, &[cache, ids]);
    if clears {
        t.apply_into(Op::Fill { start: 0.0, step: 0.0 }, &[cache], cache);
    }
    let [q, k, v] = [1, 1, HEADS].map(|heads| t.scaled(Dense, F32, &[LEN, heads, tokens, sequences], 0.25));
    // Some tokens forget nearly everything, as in trained models.
    let gate = t.values(Dense, F32, &[1, HEADS, tokens, sequences], |_, rng| -[0.01, 0.3, 5.0, 120.0][rng.usize(..4)]);
    let beta = t.values(Dense, F32, &[1, HEADS, tokens, sequences], |_, rng| f64::from(rng.u8(..)) / 256.0);
    let inputs = [q, k, v, gate, beta, reshaped(state, &[LEN, LEN, HEADS, sequences])];
    let packed = temporary(t, Op::GatedDeltaNet { snapshots: 1 }, &inputs);
    unpack(t, packed, cache, sequences);
}

fn scan(t: &mut Trial, ids: &[u32], tokens: usize) {
    let (keys, values, sequences) = (16, 70, ids.len());
    let cache = t.floats(&[keys * values * HEADS, CELLS]);
    let (x, dt) =
        (t.floats(&[values, HEADS, tokens, sequences]), t.scaled(Dense, F32, &[HEADS, tokens, sequences], 4.0));
    let a = t.values(Dense, F32, &[1, HEADS], |head, _| -[0.1, 9.0][head]);
    let [b, c] = [(); 2].map(|()| t.floats(&[keys, 1, tokens, sequences]));
    let inputs = [reshaped(cache, &[keys, values, HEADS, CELLS]), x, dt, a, b, c, cells(t, ids)];
    let packed = temporary(t, Op::SsmScan { snapshots: 1 }, &inputs);
    unpack(t, packed, cache, sequences);
}

fn short_conv(t: &mut Trial, tokens: usize, reuses: bool) {
    let (taps, channels, sequences) = (4, 300, 2);
    let (history, x) = (t.floats(&[taps - 1, channels, sequences]), t.floats(&[channels, tokens, sequences]));
    let joined = temporary(t, Op::Concat { axis: 0 }, &[history, view(x, |x| x.permute([1, 0, 2, 3]))]);
    let last = view(joined, |joined| joined.slice(0, tokens..tokens + taps - 1));
    t.apply_into(Op::Copy, &[last], reshaped(history, &[(taps - 1) * channels, sequences]));
    let (weights, bias) = (t.floats(&[taps, channels]), t.floats(&[channels]));
    let convolved = temporary(t, Op::SsmConv, &[joined, weights]);
    let biased = temporary(t, Op::Binary(Binary::Add), &[convolved, bias]);
    let output = if reuses { x } else { t.blank(Dense, F32, &x.layout.shape()) };
    t.apply_into(Op::Unary(Unary::Silu), &[biased], output);
}

fn convolution(t: &mut Trial, reuses: bool) {
    let (x, kernel) = (t.floats(&[21, 9, 5, 2]), t.random(Dense, F16, &[3, 2, 5, 7]));
    let (op, columns) =
        (Op::Im2Col { size: [3, 2], window: Window::new([2, 1], [1, 0]) }, t.blank(Dense, F16, &[30, 11, 8, 2]));
    t.apply_into(op, &[x], columns);
    forget_last(t);
    let room = if reuses { x } else { t.blank(Dense, F32, &[176, 7]) };
    let output = view(room, |room| Layout::new(F32, &[176, 7])?.at(room.offset()));
    t.apply_into(Op::MatMul, &[reshaped(columns, &[30, 176]), reshaped(kernel, &[30, 7])], output);
}
