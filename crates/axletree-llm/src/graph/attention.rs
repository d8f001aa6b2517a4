//! Attention, up to its output projection.

use std::sync::Arc;

use axletree_core::{DType, Op, Result, Unary, Value};

use super::Builder;
use crate::config::Attention;
use crate::hadamard;
use crate::rope::Rope;

const HEADS_OUTERMOST: [usize; 4] = [0, 2, 1, 3];

impl Builder<'_> {
    pub(super) fn attention(&mut self, attention: &Attention, caches: &[String; 2], x: Value) -> Result<Value> {
        let (&Attention { heads, kv_heads, head_dim, .. }, batch_len) = (attention, self.inputs.batch_len);
        let [q, k, v] = self.linear(["attn_q", "attn_k", "attn_v"], x)?;
        let mut by_head = |x, len: usize, heads: usize| self.graph.reshape(x, [len.into(), heads.into(), batch_len]);
        let mut q = by_head(q, attention.qkv_rows()[0] / heads, heads)?;
        let (mut k, v) = (by_head(k, head_dim, kv_heads)?, by_head(v, head_dim, kv_heads)?);
        let gate = attention.has_gate.then(|| self.graph.slice(q, 0, head_dim, head_dim)).transpose()?;
        if attention.has_gate {
            q = self.graph.slice(q, 0, 0, head_dim)?;
        }
        if attention.has_qk_norm {
            (q, k) = (self.norm("attn_q_norm", q)?, self.norm("attn_k_norm", k)?);
        }
        if let Some(rope) = &attention.rope {
            (q, k) = (self.rope(rope, q)?, self.rope(rope, k)?);
        }
        let [rotates_keys, rotates_values] = self.inventory.is_cache_quantized;
        let q = self.hadamard(rotates_keys, q, head_dim, heads)?;
        let k = self.hadamard(rotates_keys, k, head_dim, kv_heads)?;
        let v = self.hadamard(rotates_values, v, head_dim, kv_heads)?;

        let attended = self.attend(attention, caches, [q, k, v])?;
        let mut attended = self.hadamard(rotates_values, attended, head_dim, heads)?;
        if let Some(gate) = gate {
            let gate = self.unary(Unary::Sigmoid, gate)?;
            attended = self.graph.mul(attended, gate)?;
        }
        self.graph.reshape(attended, [(heads * head_dim).into(), batch_len])
    }

    /// Takes and gives `[head_dim, heads, tokens]`.
    fn attend(&mut self, attention: &Attention, caches: &[String; 2], [q, k, v]: [Value; 3]) -> Result<Value> {
        let (&Attention { heads, head_dim, scale, .. }, batch_len) = (attention, self.inputs.batch_len);
        let (track, sinks) = (self.inventory.track_of(attention), self.optional_weight("attn_sinks.weight"));
        let (kv_len, cells) = self.inputs.tracks[track];
        self.graph.label(&caches[0]);
        let mut store = |name: &str, new| {
            let new = self.graph.permute(new, HEADS_OUTERMOST)?;
            // With no cache, the batch holds all that its tokens can see.
            let Some(&cache) = self.stored.get(name) else { return self.graph.cast(new, DType::F16) };
            self.graph.set_rows(cache, new, cells)?;
            self.graph.slice(cache, 1, 0, kv_len)
        };
        let (keys, values) = (store(&caches[0], k)?, store(&caches[1], v)?);

        let q = self.graph.reshape(q, [(heads * head_dim).into(), batch_len])?;
        let attended = self.by_segment([q], |Builder { graph, .. }, segment, [q]| {
            let q = graph.reshape(q, [head_dim.into(), heads.into(), segment.tokens_each, segment.sequences])?;
            let mut operands = vec![graph.permute(q, HEADS_OUTERMOST)?, keys, values, segment.masks[track]];
            operands.extend(sinks);
            let attended = graph.apply(Op::Attention { scale, softcap: 0.0 }, &operands)?;
            graph.reshape(attended, [(heads * head_dim).into(), segment.len])
        })?;
        self.graph.reshape(attended, [head_dim.into(), heads.into(), batch_len])
    }

    /// Rotates each head of `x`; see [`hadamard`].
    fn hadamard(&mut self, is_wanted: bool, x: Value, head_dim: usize, heads: usize) -> Result<Value> {
        if !is_wanted {
            return Ok(x);
        }
        let (order, batch_len) = (hadamard::order(head_dim), self.inputs.batch_len);
        let matrix = match self.hadamard {
            Some(matrix) => matrix,
            None => self.constant("hadamard", &[order, order], hadamard::matrix(order))?,
        };
        self.hadamard = Some(matrix);
        self.label("hadamard");
        let rows = self.graph.reshape(x, [order.into(), (heads * head_dim / order).into(), batch_len])?;
        let rotated = self.graph.matmul(matrix, rows)?;
        self.graph.reshape(rotated, [head_dim.into(), heads.into(), batch_len])
    }

    fn rope(&mut self, settings: &Arc<Rope>, x: Value) -> Result<Value> {
        let mut rope = axletree_core::Rope::new(settings.dimensions as u32, !settings.interleaved, settings.base);
        rope.magnitude = settings.magnitude;
        let mut operands = vec![x, self.inputs.positions];
        operands.extend(self.rope_divisors(settings)?);
        self.label("rope");
        self.graph.apply(Op::Rope(rope), &operands)
    }

    fn rope_divisors(&mut self, rope: &Arc<Rope>) -> Result<Option<Value>> {
        if let Some(&(_, input)) = self.rope_divisors.iter().find(|(known, _)| Arc::ptr_eq(known, rope)) {
            return Ok(input);
        }
        let divisors = rope.divisors(self.inventory.context_len);
        let input = divisors.map(|divisors| self.constant("rope divisors", &[divisors.len()], divisors)).transpose()?;
        self.rope_divisors.push((rope.clone(), input));
        Ok(input)
    }
}
