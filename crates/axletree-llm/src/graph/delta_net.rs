//! A gated delta net, up to its output projection.

use axletree_core::{Dim, Glu, Op, Result, Unary, Value};

use super::{Builder, Segment};
use crate::config::DeltaNet;

/// Under the root when queries and keys are brought to unit length.
const LENGTH_EPSILON: f32 = 1e-6;

impl Builder<'_> {
    pub(super) fn delta_net(&mut self, net: &DeltaNet, caches: &[String; 2], x: Value) -> Result<Value> {
        let [qkv, z, beta, alpha] = self.linear(["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"], x)?;
        let beta = self.unary(Unary::Sigmoid, beta)?;
        let bias = self.weight("ssm_dt.bias");
        let alpha = self.graph.add(alpha, bias)?;
        let time_step = self.unary(Unary::Softplus, alpha)?;
        let rate = self.weight("ssm_a");
        let log_decay = self.graph.mul(time_step, rate)?;

        let read = self.by_segment([qkv, log_decay, beta], |builder, segment, [qkv, log_decay, beta]| {
            let qkv = builder.short_convolution(net, &caches[0], segment, qkv)?;
            builder.delta_rule(net, &caches[1], segment, [qkv, log_decay, beta])
        })?;
        let by_head = [net.head_dim.into(), net.value_heads.into(), self.inputs.batch_len];
        let (read, z) = (self.graph.reshape(read, by_head)?, self.graph.reshape(z, by_head)?);
        let normed = self.norm("ssm_norm", read)?;
        let gated = self.graph.apply(Op::Glu(Glu::Silu), &[z, normed])?;
        self.graph.reshape(gated, [net.values().into(), self.inputs.batch_len])
    }

    fn short_convolution(&mut self, net: &DeltaNet, cache: &str, segment: &Segment, x: Value) -> Result<Value> {
        let (channels, &Segment { tokens_each, sequences, .. }) = (Dim::from(net.channels()), segment);
        let history = self.load_state(cache, segment, &[(net.taps - 1).into(), channels, sequences])?;
        let x = self.graph.reshape(x, [channels, tokens_each, sequences])?;
        let x = self.graph.permute(x, [1, 0, 2, 3])?;
        let joined = self.graph.apply(Op::Concat { axis: 0 }, &[history, x])?;
        let latest = self.graph.slice_end(joined, 0, net.taps - 1)?;
        self.store_state(cache, segment, latest)?;
        let kernel = self.weight("ssm_conv1d.weight");
        let convolved = self.graph.apply(Op::SsmConv, &[joined, kernel])?;
        self.unary(Unary::Silu, convolved)
    }

    fn delta_rule(&mut self, net: &DeltaNet, cache: &str, segment: &Segment, inputs: [Value; 3]) -> Result<Value> {
        let (&DeltaNet { key_heads, value_heads, head_dim, .. }, [qkv, log_decay, beta]) = (net, inputs);
        let by_head = |len: usize, heads: usize| [len.into(), heads.into(), segment.tokens_each, segment.sequences];
        let qkv = self.graph.reshape(qkv, by_head(head_dim, 2 * key_heads + value_heads))?;
        let v = self.graph.slice(qkv, 1, 2 * key_heads, value_heads)?;
        let qk = self.graph.slice(qkv, 1, 0, 2 * key_heads)?;
        let qk = self.graph.apply(Op::RmsNorm { eps: LENGTH_EPSILON / head_dim as f32 }, &[qk])?;
        let mut qk = self.scale(qk, (head_dim as f32).sqrt().recip())?;

        // The op takes key heads in turn, so those that serve neighbours are given once for each.
        let heads = if net.groups_heads { value_heads } else { key_heads };
        let once = self.graph.reshape(qk, [head_dim.into(), 1.into(), (2 * key_heads).into(), segment.len])?;
        qk =
            (1..heads / key_heads).try_fold(once, |some, _| self.graph.apply(Op::Concat { axis: 1 }, &[some, once]))?;
        qk = self.graph.reshape(qk, by_head(head_dim, 2 * heads))?;
        let (q, k) = (self.graph.slice(qk, 1, 0, heads)?, self.graph.slice(qk, 1, heads, heads)?);

        let log_decay = self.graph.reshape(log_decay, by_head(1, value_heads))?;
        let beta = self.graph.reshape(beta, by_head(1, value_heads))?;
        let shape = [head_dim.into(), head_dim.into(), value_heads.into(), segment.sequences];
        let state = self.load_state(cache, segment, &shape)?;
        let packed = self.graph.apply(Op::GatedDeltaNet { snapshots: 1 }, &[q, k, v, log_decay, beta, state])?;
        let [outputs_len, states_len] = segment.recurrence_lens.expect("the model has a delta net");
        let states = self.graph.slice_end(packed, 0, states_len)?;
        self.store_state(cache, segment, states)?;
        let outputs = self.graph.slice(packed, 0, 0, outputs_len)?;
        self.graph.reshape(outputs, [net.values().into(), segment.len])
    }

    fn load_state(&mut self, cache: &str, segment: &Segment, shape: &[Dim]) -> Result<Value> {
        self.graph.label(cache);
        let states = match segment.slots {
            Some(slots) => self.graph.get_rows(self.stored[cache], slots)?,
            None => self.graph.slice(self.stored[cache], 1, 0, 1)?,
        };
        self.graph.reshape(states, shape.iter().copied())
    }

    fn store_state(&mut self, cache: &str, segment: &Segment, mut states: Value) -> Result<()> {
        let cache = self.stored[cache];
        let Some(slots) = segment.slots else {
            // A plain copy lets a backend update the state where it lies.
            let first = self.graph.slice(cache, 1, 0, 1)?;
            return self.graph.apply_into(Op::Copy, &[states], first);
        };
        if !self.graph.layout(states)?.is_contiguous() {
            states = self.graph.contiguous(states)?;
        }
        let rows = self.graph.reshape(states, [self.graph.layout(cache)?.shape()[0].into(), segment.sequences])?;
        self.graph.set_rows(cache, rows, slots)
    }
}
