//! What each kind of recurrence does with a token.
#![forbid(unsafe_code)]

use std::ops::Range;

use axletree_core::{Binary, Internal, Op, Unary};

use super::state::State;
use crate::kernels::Decay;
use crate::ops::elementwise::softplus;
use crate::ops::safe::Inputs;

/// Rows of scratch that a rule may use, each as long as the keys or the values.
pub(super) const SPARE_ROWS: usize = 6;

/// The tokens of one head of one sequence, as one part of its state sees them.
pub(super) struct Tokens<'a> {
    pub(super) op: Op,
    pub(super) inputs: &'a Inputs<'a>,
    pub(super) head: usize,
    pub(super) sequence: usize,
    pub(super) values: Range<usize>,
    pub(super) keys: usize,
    pub(super) count: usize,
    /// For Mamba's first version, where each value is a head: room for a decay for every entry of the state.
    pub(super) decays: Option<&'a mut [f32]>,
}

type Spare<'a> = [&'a mut [f32]; SPARE_ROWS];

impl<'a> Tokens<'a> {
    /// Leaves the token's outputs in `state.read`.
    pub(super) fn step(&mut self, token: usize, state: &mut State, spare: &mut Spare, settles: bool) {
        match self.op {
            Op::GatedDeltaNet { .. } => self.delta_net(token, state, spare, settles),
            Op::SsmScan { .. } => self.scan(token, state, spare, settles),
            Op::Internal(Internal::GatedLinearAttention { scale }) => {
                let [k, v, q, decay, ..] = spare;
                self.load_values(1, token, v, state);
                state.update(
                    Decay::PerKey(self.row(3, token, decay)),
                    self.row(0, token, k),
                    self.row(2, token, q),
                    None,
                    true,
                );
                state.read.iter_mut().for_each(|output| *output *= scale);
            }
            Op::Internal(Internal::Rwkv6) => self.rwkv6(token, state, spare),
            Op::Internal(Internal::Rwkv7) => self.rwkv7(token, state, spare),
            op => unreachable!("{} is no recurrence", op.name()),
        }
    }

    fn delta_net(
        &self,
        token: usize,
        state: &mut State,
        [q, k, v, gate, next_k, next_gate]: &mut Spare,
        settles: bool,
    ) {
        let (inputs, simd) = (self.inputs, self.inputs.simd);
        let is_per_key = inputs.shape(3)[0] > 1;
        if token == 0 {
            state.probe(self.delta_probe(0, next_k, next_gate));
        }
        let next = (token + 1 < self.count).then(|| self.delta_probe(token + 1, next_k, next_gate));
        let at = [0, self.head, token, self.sequence];
        let (beta, factor) = (inputs.value(4, at), if is_per_key { 1.0 } else { inputs.value(3, at).exp() });
        let values = inputs.read(2, [self.head, token, self.sequence], self.values.clone(), v);
        for ((delta, value), recalled) in state.values.iter_mut().zip(values).zip(&*state.probed) {
            *delta = beta * (value - factor * recalled);
        }
        if is_per_key {
            simd.unary(Unary::Exp, self.row(3, token, k), &mut gate[..self.keys]);
        }
        self.prefetch(token + 3, &[0, 1], 2);
        let decay = if is_per_key { Decay::PerKey(&gate[..self.keys]) } else { Decay::Uniform(factor) };
        state.update(decay, self.row(1, token, k), self.row(0, token, q), next, settles);
        simd.unary_in_place(Unary::Affine { scale: (self.keys as f32).sqrt().recip(), bias: 0.0 }, state.read);
    }

    /// What a token reads of the state before it writes: its key, times its decay if that differs from key to key.
    fn delta_probe<'s>(&'s self, token: usize, spare: &'s mut [f32], decayed: &'s mut [f32]) -> &'s [f32] {
        if self.inputs.shape(3)[0] == 1 {
            return self.row(1, token, spare);
        }
        let decayed = &mut decayed[..self.keys];
        self.inputs.simd.unary(Unary::Exp, self.row(3, token, spare), decayed);
        self.inputs.simd.binary_in_place(Binary::Mul, decayed, self.row(1, token, spare));
        decayed
    }

    fn scan(&mut self, token: usize, state: &mut State, [b, c, x, a, per_key, _]: &mut Spare, settles: bool) {
        let (inputs, simd, keys, sequence) = (self.inputs, self.inputs.simd, self.keys, self.sequence);
        let time_step = |head: usize| softplus(inputs.value(2, [head, token, sequence, 0]));
        let mut exponents = |head: usize, step: f32, to: &mut [f32]| {
            simd.unary(Unary::Affine { scale: step, bias: 0.0 }, inputs.read(3, [head, 0, 0], 0..keys, a), to);
        };
        let ([width, ..], group) = (inputs.shape(1), self.head / (inputs.shape(1)[1] / inputs.shape(4)[1]));
        let values = inputs.read(1, [self.head, token, sequence], self.values.clone(), x);
        let decay = if let Some(decays) = &mut self.decays {
            for (index, decays) in decays.chunks_exact_mut(keys).enumerate() {
                let head = self.head * width + self.values.start + index;
                let step = time_step(head);
                exponents(head, step, decays);
                state.values[index] = values[index] * step;
            }
            simd.unary_in_place(Unary::Exp, decays);
            Decay::PerEntry(decays)
        } else {
            let step = time_step(self.head);
            simd.unary(Unary::Affine { scale: step, bias: 0.0 }, values, &mut state.values[..values.len()]);
            if inputs.shape(3)[0] == 1 {
                Decay::Uniform((step * inputs.value(3, [0, self.head, 0, 0])).exp())
            } else {
                exponents(self.head, step, &mut per_key[..keys]);
                simd.unary_in_place(Unary::Exp, &mut per_key[..keys]);
                Decay::PerKey(&per_key[..keys])
            }
        };
        if token + 2 < self.count {
            [4, 5].into_iter().for_each(|input| inputs.prefetch(input, [group, token + 2, sequence], 0..keys));
            inputs.prefetch(1, [self.head, token + 2, sequence], self.values.clone());
        }
        let row = [group, token, sequence];
        state.update(decay, inputs.read(4, row, 0..keys, b), inputs.read(5, row, 0..keys, c), None, settles);
    }

    fn rwkv6(&self, token: usize, state: &mut State, [k, v, r, decay, bonus, recalled]: &mut Spare) {
        if token == 0 {
            state.probe(self.row(2, 0, r));
        }
        let (simd, key) = (self.inputs.simd, self.row(0, token, k));
        simd.binary(
            Binary::Mul,
            key,
            self.inputs.read(4, [self.head, 0, 0], 0..self.keys, decay),
            &mut bonus[..self.keys],
        );
        let bonus = simd.dot(&bonus[..self.keys], self.row(2, token, r));
        self.load_values(1, token, v, state);
        for ((output, recalled), value) in recalled.iter_mut().zip(&*state.probed).zip(&*state.values) {
            *output = recalled + bonus * value;
        }
        let next = (token + 1 < self.count).then(|| self.row(2, token + 1, r));
        state.update(Decay::PerKey(self.row(3, token, decay)), key, key, next, true);
        state.read.copy_from_slice(&recalled[..state.read.len()]);
    }

    fn rwkv7(&self, token: usize, state: &mut State, [r, decay, k, v, a, b]: &mut Spare) {
        if token == 0 {
            state.probe(self.row(4, 0, a));
        }
        let (r, b) = (self.row(0, token, r), self.row(5, token, b));
        state.values.copy_from_slice(state.probed);
        state.update(Decay::PerKey(self.row(1, token, decay)), b, b, None, true);
        self.load_values(3, token, v, state);
        let next = (token + 1 < self.count).then(|| self.row(4, token + 1, a));
        state.update(Decay::None, self.row(2, token, k), r, next, true);
    }

    /// Where an input's row for this head is. Its heads are repeated, and neighbouring sequences share one of its own.
    fn place(&self, input: usize, token: usize) -> [usize; 3] {
        let ([_, heads, _, sequences], all) = (self.inputs.shape(input), self.inputs.shape(2)[3]);
        let head = if self.head < heads { self.head } else { self.head % heads };
        [head, token, if sequences == all { self.sequence } else { self.sequence / (all / sequences) }]
    }

    /// An input that has an entry for each key.
    fn row<'s>(&'s self, input: usize, token: usize, spare: &'s mut [f32]) -> &'s [f32] {
        self.inputs.read(input, self.place(input, token), 0..self.keys, spare)
    }

    fn load_values(&self, input: usize, token: usize, spare: &mut [f32], state: &mut State) {
        let values = self.inputs.read(input, self.place(input, token), self.values.clone(), spare);
        state.values[..values.len()].copy_from_slice(values);
    }

    /// One head's rows lie too far apart for the processor to foresee.
    fn prefetch(&self, token: usize, by_key: &[usize], by_value: usize) {
        if token < self.count {
            by_key.iter().for_each(|&input| self.inputs.prefetch(input, self.place(input, token), 0..self.keys));
            self.inputs.prefetch(by_value, self.place(by_value, token), self.values.clone());
        }
    }
}
