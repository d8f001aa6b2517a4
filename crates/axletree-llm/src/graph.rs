//! The mathematics of the Llama family, as a graph.

use std::collections::HashMap;

use axletree_core::{Binary, BufferType, DType, Dim, Glu, Graph, Op, Result, Rope, Value};

use crate::config::{Architecture, Config};
use crate::hadamard;
use crate::inventory::{Inventory, kv_cache_names};
use crate::weights::{EMBEDDINGS, OUTPUT, OUTPUT_BIAS};

/// The handles through which a context drives its graph.
#[derive(Clone, Debug)]
pub(crate) struct Inputs {
    pub(crate) batch_len: Dim,
    pub(crate) kv_len: Dim,
    pub(crate) logit_rows: Dim,
    pub(crate) tokens: Value,
    /// Also the tokens' slots in the KV cache.
    pub(crate) positions: Value,
    pub(crate) mask: Value,
    /// The rows of the batch that need logits.
    pub(crate) output_rows: Value,
    pub(crate) rope_factors: Option<(Value, Vec<f32>)>,
    /// The matrix that rotates a quantized KV cache.
    pub(crate) hadamard: Option<(Value, Vec<f32>)>,
    /// One for each item of the inventory.
    pub(crate) stored: Vec<Value>,
}

/// The graph, its inputs and its logits, with each item of the inventory declared in its memory.
///
/// A matmul or lookup is labelled with its matrix's name, and the nodes that use a cache with the keys' name.
pub(crate) fn build(inventory: &Inventory, memories: &[BufferType]) -> Result<(Graph, Inputs, Value)> {
    let config = inventory.file.config();
    let mut graph = Graph::new();
    let batch_len = graph.variable("the batch length", inventory.batch_len);
    let kv_len = graph.variable("the cache length", inventory.cache_len());
    let logit_rows = graph.variable("the number of logit rows", inventory.logit_rows);
    let rope_factors = match config.rope.divisors(inventory.context_len) {
        Some(divisors) => Some((graph.input("rope divisors", DType::F32, [divisors.len()])?, divisors)),
        None => None,
    };
    let order = hadamard::order(config.head_dim);
    let hadamard = match inventory.is_cache_quantized {
        [false, false] => None,
        _ => Some((graph.input("hadamard", DType::F32, [order, order])?, hadamard::matrix(order))),
    };
    let inputs = Inputs {
        batch_len,
        kv_len,
        logit_rows,
        tokens: graph.input("tokens", DType::I32, [batch_len])?,
        positions: graph.input("positions", DType::I32, [batch_len])?,
        mask: graph.input("mask", DType::F16, [kv_len, batch_len])?,
        output_rows: graph.input("wanted rows", DType::I32, [logit_rows])?,
        rope_factors,
        hadamard,
        stored: (inventory.items.iter().zip(memories))
            .map(|(item, memory)| graph.declare(&item.name, item.layout, memory))
            .collect::<Result<_>>()?,
    };
    let stored = inventory.items.iter().map(|item| item.name.as_str()).zip(inputs.stored.iter().copied()).collect();
    let logits = Builder {
        graph: &mut graph,
        config,
        inputs: &inputs,
        stored,
        is_cache_quantized: inventory.is_cache_quantized,
    }
    .model()?;
    Ok((graph, inputs, logits))
}

struct Builder<'a> {
    graph: &'a mut Graph,
    config: &'a Config,
    inputs: &'a Inputs,
    stored: HashMap<&'a str, Value>,
    is_cache_quantized: [bool; 2],
}

impl Builder<'_> {
    fn model(&mut self) -> Result<Value> {
        self.graph.label(EMBEDDINGS);
        let mut x = self.graph.get_rows(self.stored[EMBEDDINGS], self.inputs.tokens)?;
        for layer in 0..self.config.layers {
            let block = format!("blk.{layer}.");
            let normed = self.norm(&block, "attn_norm", x)?;
            let mut attended = self.attention(layer, &block, normed)?;
            if layer + 1 == self.config.layers {
                // The KV cache is filled, so rows that need no logits are done.
                self.graph.label("wanted rows");
                attended = self.graph.get_rows(attended, self.inputs.output_rows)?;
                x = self.graph.get_rows(x, self.inputs.output_rows)?;
            }
            let [change] = self.linear(&block, ["attn_output"], attended)?;
            x = self.graph.add(change, x)?;

            let normed = self.norm(&block, "ffn_norm", x)?;
            let gate_and_up = self.linear(&block, ["ffn_gate", "ffn_up"], normed)?;
            let gated = self.graph.apply(Op::Glu(Glu::Silu), &gate_and_up)?;
            let [change] = self.linear(&block, ["ffn_down"], gated)?;
            x = self.graph.add(change, x)?;
        }
        let normed = self.norm("", "output_norm", x)?;
        let logits = self.matmul(if self.stored.contains_key(OUTPUT) { OUTPUT } else { EMBEDDINGS }, normed)?;
        let logits = self.optional(Binary::Mul, "output.scale", logits)?;
        let logits = self.optional(Binary::Add, OUTPUT_BIAS, logits)?;
        self.graph.output(logits)
    }

    fn attention(&mut self, layer: usize, block: &str, x: Value) -> Result<Value> {
        let &Config { heads, kv_heads, head_dim, .. } = self.config;
        let &Inputs { batch_len, kv_len, positions, mask, .. } = self.inputs;
        let [q, k, v] = self.linear(block, ["attn_q", "attn_k", "attn_v"], x)?;
        let mut by_head = |value, heads: usize| self.graph.reshape(value, [head_dim.into(), heads.into(), batch_len]);
        let (q, k, v) = (by_head(q, heads)?, by_head(k, kv_heads)?, by_head(v, kv_heads)?);
        let (q, k) = match self.config.architecture {
            Architecture::Qwen3 => (self.norm(block, "attn_q_norm", q)?, self.norm(block, "attn_k_norm", k)?),
            Architecture::Llama | Architecture::Qwen2 => (q, k),
        };
        let (q, k) = (self.rope(block, q)?, self.rope(block, k)?);
        let [rotates_keys, rotates_values] = self.is_cache_quantized;
        let q = self.hadamard(rotates_keys, block, q, heads)?;
        let k = self.hadamard(rotates_keys, block, k, kv_heads)?;
        let v = self.hadamard(rotates_values, block, v, kv_heads)?;

        const HEADS_OUTERMOST: [usize; 4] = [0, 2, 1, 3];
        let names = kv_cache_names(layer);
        self.graph.label(&names[0]);
        let mut store = |name: &str, new| {
            let new = self.graph.permute(new, HEADS_OUTERMOST)?;
            self.graph.set_rows(self.stored[name], new, positions)?;
            self.graph.slice(self.stored[name], 1, 0, kv_len)
        };
        let (keys, values) = (store(&names[0], k)?, store(&names[1], v)?);
        let q = self.graph.permute(q, HEADS_OUTERMOST)?;
        let attention = Op::Attention { scale: (head_dim as f32).sqrt().recip(), softcap: 0.0 };
        let attended = self.graph.apply(attention, &[q, keys, values, mask])?;
        let attended = self.hadamard(rotates_values, block, attended, heads)?;
        self.graph.reshape(attended, [(heads * head_dim).into(), batch_len])
    }

    /// Rotates each head of `x`; see [`hadamard`].
    fn hadamard(&mut self, is_wanted: bool, block: &str, x: Value, heads: usize) -> Result<Value> {
        let Some(&(matrix, _)) = self.inputs.hadamard.as_ref().filter(|_| is_wanted) else { return Ok(x) };
        let (head_dim, batch_len) = (self.config.head_dim, self.inputs.batch_len);
        let order = hadamard::order(head_dim);
        self.graph.label(&format!("{block}hadamard"));
        let rows = self.graph.reshape(x, [order.into(), (heads * head_dim / order).into(), batch_len])?;
        let rotated = self.graph.matmul(matrix, rows)?;
        self.graph.reshape(rotated, [head_dim.into(), heads.into(), batch_len])
    }

    fn rope(&mut self, block: &str, x: Value) -> Result<Value> {
        let settings = &self.config.rope;
        let mut rope = Rope::new(settings.dimensions as u32, !settings.interleaved, settings.base);
        rope.magnitude = settings.magnitude;
        let mut operands = vec![x, self.inputs.positions];
        operands.extend(self.inputs.rope_factors.as_ref().map(|(value, _)| value));
        self.graph.label(&format!("{block}rope"));
        self.graph.apply(Op::Rope(rope), &operands)
    }

    fn norm(&mut self, block: &str, name: &str, x: Value) -> Result<Value> {
        let gain = format!("{block}{name}.weight");
        self.graph.label(&gain);
        let normed = self.graph.apply(Op::RmsNorm { eps: self.config.norm_epsilon }, &[x])?;
        self.graph.mul(normed, self.stored[&*gain])
    }

    /// The matmuls come one after another, before any scale or bias, so that a backend can fuse them.
    fn linear<const N: usize>(&mut self, block: &str, names: [&str; N], x: Value) -> Result<[Value; N]> {
        let mut results = [x; N];
        for (result, name) in results.iter_mut().zip(names) {
            *result = self.matmul(&format!("{block}{name}.weight"), x)?;
        }
        for (result, name) in results.iter_mut().zip(names) {
            *result = self.optional(Binary::Mul, &format!("{block}{name}.scale"), *result)?;
            *result = self.optional(Binary::Add, &format!("{block}{name}.bias"), *result)?;
        }
        Ok(results)
    }

    fn matmul(&mut self, matrix: &str, x: Value) -> Result<Value> {
        self.graph.label(matrix);
        self.graph.matmul(self.stored[matrix], x)
    }

    /// Applies a scale or a bias, if the model has it.
    fn optional(&mut self, op: Binary, name: &str, x: Value) -> Result<Value> {
        let Some(&operand) = self.stored.get(name) else { return Ok(x) };
        self.graph.label(name);
        self.graph.apply(Op::Binary(op), &[x, operand])
    }
}
