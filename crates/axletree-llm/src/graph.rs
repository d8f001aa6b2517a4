//! The mathematics of the Llama family, as a graph.

use std::collections::HashMap;

use axletree_core::{BufferType, DType, Dim, Glu, Graph, Op, Result, Rope, Value};

use crate::config::{Architecture, Config};
use crate::inventory::{Inventory, cache_names};
use crate::weights::{EMBEDDINGS, OUTPUT};

/// The handles through which a context drives its graph.
#[derive(Clone, Debug)]
pub(crate) struct Ports {
    pub(crate) batch_len: Dim,
    pub(crate) visible_len: Dim,
    pub(crate) logit_rows: Dim,
    pub(crate) tokens: Value,
    /// Also the tokens' slots in the cache.
    pub(crate) positions: Value,
    pub(crate) mask: Value,
    /// The rows of the batch that need logits.
    pub(crate) wanted_rows: Value,
    pub(crate) rope_divisors: Option<(Value, Vec<f32>)>,
    /// One for each item of the inventory.
    pub(crate) stored: Vec<Value>,
}

/// The graph, its ports and its logits, with each item of the inventory declared in its memory.
///
/// A product or lookup is labelled with its matrix's name, and the nodes that use a cache with the keys' name.
pub(crate) fn build(inventory: &Inventory, memories: &[BufferType]) -> Result<(Graph, Ports, Value)> {
    let config = inventory.file.config();
    let mut graph = Graph::new();
    let batch_len = graph.variable("the batch length", inventory.batch_len);
    let visible_len = graph.variable("the cache length", inventory.cache_len());
    let logit_rows = graph.variable("the number of logit rows", inventory.logit_rows);
    let rope_divisors = match config.rope.divisors(inventory.context_len) {
        Some(divisors) => Some((graph.input("rope divisors", DType::F32, [divisors.len()])?, divisors)),
        None => None,
    };
    let ports = Ports {
        batch_len,
        visible_len,
        logit_rows,
        tokens: graph.input("tokens", DType::I32, [batch_len])?,
        positions: graph.input("positions", DType::I32, [batch_len])?,
        mask: graph.input("mask", DType::F16, [visible_len, batch_len])?,
        wanted_rows: graph.input("wanted rows", DType::I32, [logit_rows])?,
        rope_divisors,
        stored: (inventory.items.iter().zip(memories))
            .map(|(item, memory)| graph.declare(&item.name, item.layout, memory))
            .collect::<Result<_>>()?,
    };
    let stored = inventory.items.iter().map(|item| item.name.as_str()).zip(ports.stored.iter().copied()).collect();
    let logits = Builder { graph: &mut graph, config, ports: &ports, stored }.model()?;
    Ok((graph, ports, logits))
}

struct Builder<'a> {
    graph: &'a mut Graph,
    config: &'a Config,
    ports: &'a Ports,
    stored: HashMap<&'a str, Value>,
}

impl Builder<'_> {
    fn model(&mut self) -> Result<Value> {
        self.graph.label(EMBEDDINGS);
        let mut x = self.graph.get_rows(self.stored[EMBEDDINGS], self.ports.tokens)?;
        for layer in 0..self.config.layers {
            let block = format!("blk.{layer}.");
            let normed = self.norm(&block, "attn_norm", x)?;
            let mut attended = self.attention(layer, &block, normed)?;
            if layer + 1 == self.config.layers {
                // The cache is filled, so rows that need no logits are done.
                self.graph.label("wanted rows");
                attended = self.graph.get_rows(attended, self.ports.wanted_rows)?;
                x = self.graph.get_rows(x, self.ports.wanted_rows)?;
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
        let logits = self.product(if self.stored.contains_key(OUTPUT) { OUTPUT } else { EMBEDDINGS }, normed)?;
        let logits = self.add_bias("output.bias", logits)?;
        self.graph.output(logits)
    }

    fn attention(&mut self, layer: usize, block: &str, x: Value) -> Result<Value> {
        let &Config { heads, kv_heads, head_len, .. } = self.config;
        let &Ports { batch_len, visible_len, positions, mask, .. } = self.ports;
        let [q, k, v] = self.linear(block, ["attn_q", "attn_k", "attn_v"], x)?;
        let mut by_head = |value, heads: usize| self.graph.reshape(value, [head_len.into(), heads.into(), batch_len]);
        let (q, k, v) = (by_head(q, heads)?, by_head(k, kv_heads)?, by_head(v, kv_heads)?);
        let (q, k) = match self.config.architecture {
            Architecture::Qwen3 => (self.norm(block, "attn_q_norm", q)?, self.norm(block, "attn_k_norm", k)?),
            Architecture::Llama | Architecture::Qwen2 => (q, k),
        };
        let (q, k) = (self.rotate(block, q)?, self.rotate(block, k)?);

        const HEADS_OUTERMOST: [usize; 4] = [0, 2, 1, 3];
        let names = cache_names(layer);
        self.graph.label(&names[0]);
        let mut remember = |name: &str, new| {
            let new = self.graph.permute(new, HEADS_OUTERMOST)?;
            self.graph.set_rows(self.stored[name], new, positions)?;
            self.graph.slice(self.stored[name], 1, 0, visible_len)
        };
        let (keys, values) = (remember(&names[0], k)?, remember(&names[1], v)?);
        let q = self.graph.permute(q, HEADS_OUTERMOST)?;
        let attention = Op::Attention { scale: (head_len as f32).sqrt().recip(), softcap: 0.0 };
        let attended = self.graph.apply(attention, &[q, keys, values, mask])?;
        self.graph.reshape(attended, [(heads * head_len).into(), batch_len])
    }

    fn rotate(&mut self, block: &str, x: Value) -> Result<Value> {
        let settings = &self.config.rope;
        let mut rope = Rope::new(settings.dimensions as u32, !settings.interleaved, settings.base);
        rope.magnitude = settings.magnitude;
        let mut inputs = vec![x, self.ports.positions];
        inputs.extend(self.ports.rope_divisors.as_ref().map(|(value, _)| value));
        self.graph.label(&format!("{block}rope"));
        self.graph.apply(Op::Rope(rope), &inputs)
    }

    fn norm(&mut self, block: &str, name: &str, x: Value) -> Result<Value> {
        let gain = format!("{block}{name}.weight");
        self.graph.label(&gain);
        let normed = self.graph.apply(Op::RmsNorm { eps: self.config.norm_epsilon }, &[x])?;
        self.graph.mul(normed, self.stored[&*gain])
    }

    /// The products come one after another, before any bias, so that a backend can fuse them.
    fn linear<const N: usize>(&mut self, block: &str, names: [&str; N], x: Value) -> Result<[Value; N]> {
        let mut results = [x; N];
        for (result, name) in results.iter_mut().zip(names) {
            *result = self.product(&format!("{block}{name}.weight"), x)?;
        }
        for (result, name) in results.iter_mut().zip(names) {
            *result = self.add_bias(&format!("{block}{name}.bias"), *result)?;
        }
        Ok(results)
    }

    fn product(&mut self, matrix: &str, x: Value) -> Result<Value> {
        self.graph.label(matrix);
        self.graph.matmul(self.stored[matrix], x)
    }

    fn add_bias(&mut self, name: &str, x: Value) -> Result<Value> {
        let Some(&bias) = self.stored.get(name) else { return Ok(x) };
        self.graph.label(name);
        self.graph.add(x, bias)
    }
}
