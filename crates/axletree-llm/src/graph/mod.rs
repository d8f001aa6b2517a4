//! Turns a model's layers into a graph.

mod attention;
mod delta_net;
mod feed_forward;
mod inputs;

use std::collections::HashMap;
use std::sync::Arc;

use axletree_core::{Binary, BufferType, DType, Graph, Op, Result, Unary, Value};
pub(crate) use inputs::{BatchShape, Inputs, Segment};

use crate::config::{Config, Layer, Mixer, Norm, Norms};
use crate::errors::unsupported;
use crate::inventory::{Inventory, cache_names};
use crate::rope::Rope;
use crate::weights::{EMBEDDINGS, OUTPUT, POSITIONS, TOKEN_TYPES};

/// The graph, its inputs and its output, with each item of the inventory declared in its memory. The output is logits,
/// or else a vector for each token.
///
/// A matmul or lookup is labelled with its matrix's name, and the nodes that use a layer's caches with the first's.
pub(crate) fn build(inventory: &Inventory, memories: &[BufferType]) -> Result<(Graph, Inputs, Value)> {
    let config = inventory.file.config();
    if inventory.embeds && config.is_recurrent() {
        return Err(unsupported(format!("a {} model has recurrent layers, and cannot embed", config.architecture)));
    }
    let mut graph = Graph::new();
    let mut inputs = Inputs::declare(&mut graph, inventory)?;
    inputs.stored = (inventory.items.iter().zip(memories))
        .map(|(item, memory)| graph.declare(&item.name, item.layout, memory))
        .collect::<Result<_>>()?;
    let mut builder = Builder {
        graph: &mut graph,
        inventory,
        config,
        inputs: &inputs,
        stored: inventory.items.iter().map(|item| item.name.as_str()).zip(inputs.stored.iter().copied()).collect(),
        block: String::new(),
        constants: Vec::new(),
        rope_divisors: Vec::new(),
        hadamard: None,
    };
    let output = builder.model()?;
    inputs.constants = builder.constants;
    Ok((graph, inputs, output))
}

struct Builder<'a> {
    graph: &'a mut Graph,
    inventory: &'a Inventory,
    config: &'a Config,
    inputs: &'a Inputs,
    stored: HashMap<&'a str, Value>,
    /// What the names of the present layer's tensors start with.
    block: String,
    constants: Vec<(Value, Vec<f32>)>,
    rope_divisors: Vec<(Arc<Rope>, Option<Value>)>,
    hadamard: Option<Value>,
}

impl Builder<'_> {
    fn model(&mut self) -> Result<Value> {
        let mut x = self.embeddings()?;
        for (index, layer) in self.config.layers.iter().enumerate() {
            self.block = format!("blk.{index}.");
            x = self.layer(index, layer, x)?;
        }
        self.block.clear();
        if !self.config.is_encoder {
            x = self.norm("output_norm", x)?;
        }
        if !self.inventory.embeds {
            x = self.logits(x)?;
        }
        self.graph.output(x)
    }

    fn embeddings(&mut self) -> Result<Value> {
        self.graph.label(EMBEDDINGS);
        let mut x = self.graph.get_rows(self.stored[EMBEDDINGS], self.inputs.tokens)?;
        if let Some(scale) = self.config.embedding_scale {
            x = self.scale(x, scale)?;
        }
        if !self.config.is_encoder {
            return Ok(x);
        }
        if let Some(&types) = self.stored.get(TOKEN_TYPES) {
            let first_sentence = self.graph.slice(types, 1, 0, 1)?;
            x = self.graph.add(x, first_sentence)?;
        }
        self.graph.label(POSITIONS);
        let positions = self.graph.get_rows(self.stored[POSITIONS], self.inputs.positions)?;
        x = self.graph.add(x, positions)?;
        self.norm("token_embd_norm", x)
    }

    fn layer(&mut self, index: usize, layer: &Layer, mut x: Value) -> Result<Value> {
        let caches = cache_names(index, &layer.mixer);
        let normed = self.optional_norm(layer.mixer_norms.input, x)?;
        let (mut mixed, projection) = match &layer.mixer {
            Mixer::Attention(attention) => (self.attention(attention, &caches, normed)?, "attn_output"),
            Mixer::DeltaNet(net) => (self.delta_net(net, &caches, normed)?, "ssm_out"),
        };
        let mut rows = self.inputs.batch_len;
        if index + 1 == self.config.layers.len() && !self.inventory.embeds {
            // The cache is filled, so rows that need no logits are done.
            rows = self.inputs.logit_rows;
            self.graph.label("wanted rows");
            mixed = self.graph.get_rows(mixed, self.inputs.output_rows)?;
            x = self.graph.get_rows(x, self.inputs.output_rows)?;
        }
        let [change] = self.linear([projection], mixed)?;
        x = self.residual(layer.mixer_norms, change, x)?;

        let normed = self.optional_norm(layer.feed_forward_norms.input, x)?;
        let change = self.feed_forward(&layer.feed_forward, normed, rows)?;
        self.residual(layer.feed_forward_norms, change, x)
    }

    fn residual(&mut self, norms: Norms, change: Value, x: Value) -> Result<Value> {
        let change = self.optional_norm(norms.output, change)?;
        let sum = self.graph.add(change, x)?;
        self.optional_norm(norms.sum, sum)
    }

    fn logits(&mut self, x: Value) -> Result<Value> {
        let logits = self.matmul(if self.stored.contains_key(OUTPUT) { OUTPUT } else { EMBEDDINGS }, x)?;
        let logits = self.scale_and_bias("output", logits)?;
        let Some(cap) = self.config.logit_softcap else { return Ok(logits) };
        let shrunk = self.scale(logits, cap.recip())?;
        let bounded = self.unary(Unary::Tanh, shrunk)?;
        self.scale(bounded, cap)
    }

    /// Calls `mix` with each segment's rows of these matrices, and joins the rows that it gives.
    fn by_segment<const N: usize>(
        &mut self,
        matrices: [Value; N],
        mut mix: impl FnMut(&mut Self, &Segment, [Value; N]) -> Result<Value>,
    ) -> Result<Value> {
        let mut joined = None;
        for segment in &self.inputs.segments {
            let mut own = matrices;
            for matrix in own.iter_mut().filter(|_| self.inputs.segments.len() > 1) {
                *matrix = match segment.rows {
                    Some(rows) => self.graph.get_rows(*matrix, rows)?,
                    None => self.graph.slice(*matrix, 1, 0, segment.len)?,
                };
            }
            let mixed = mix(self, segment, own)?;
            joined =
                Some(joined.map_or(Ok(mixed), |earlier| self.graph.apply(Op::Concat { axis: 1 }, &[earlier, mixed]))?);
        }
        Ok(joined.expect("a batch has a segment"))
    }

    fn optional_norm(&mut self, name: Option<&str>, x: Value) -> Result<Value> {
        name.map_or(Ok(x), |name| self.norm(name, x))
    }

    fn norm(&mut self, name: &str, x: Value) -> Result<Value> {
        let gain = self.weight(&format!("{name}.weight"));
        let op = match self.config.norm {
            Norm::Rms { epsilon } => Op::RmsNorm { eps: epsilon },
            Norm::Layer { epsilon } => Op::LayerNorm { eps: epsilon },
        };
        let normed = self.graph.apply(op, &[x])?;
        let scaled = self.graph.mul(normed, gain)?;
        self.optional(Binary::Add, &format!("{name}.bias"), scaled)
    }

    /// The matmuls come one after another, before any scale or bias, so that a backend can fuse them.
    fn linear<const N: usize>(&mut self, names: [&str; N], x: Value) -> Result<[Value; N]> {
        let mut results = [x; N];
        for (result, name) in results.iter_mut().zip(names) {
            *result = self.matmul(&format!("{name}.weight"), x)?;
        }
        for (result, name) in results.iter_mut().zip(names) {
            *result = self.scale_and_bias(name, *result)?;
        }
        Ok(results)
    }

    fn matmul(&mut self, name: &str, x: Value) -> Result<Value> {
        let matrix = self.weight(name);
        self.graph.matmul(matrix, x)
    }

    fn scale_and_bias(&mut self, name: &str, x: Value) -> Result<Value> {
        let scaled = self.optional(Binary::Mul, &format!("{name}.scale"), x)?;
        self.optional(Binary::Add, &format!("{name}.bias"), scaled)
    }

    /// Applies a scale or a bias, if the model has it.
    fn optional(&mut self, op: Binary, name: &str, x: Value) -> Result<Value> {
        self.optional_weight(name).map_or(Ok(x), |operand| self.graph.apply(Op::Binary(op), &[x, operand]))
    }

    fn unary(&mut self, function: Unary, x: Value) -> Result<Value> {
        self.graph.apply(Op::Unary(function), &[x])
    }

    fn scale(&mut self, x: Value, scale: f32) -> Result<Value> {
        self.unary(Unary::Affine { scale, bias: 0.0 }, x)
    }

    fn weight(&mut self, name: &str) -> Value {
        self.optional_weight(name).expect("the file was checked for every required tensor")
    }

    /// One of the present layer's tensors, after which the next nodes are labelled.
    fn optional_weight(&mut self, name: &str) -> Option<Value> {
        let name = format!("{}{name}", self.block);
        self.stored.get(&*name).copied().inspect(|_| self.graph.label(&name))
    }

    fn label(&mut self, what: &str) {
        self.graph.label(&format!("{}{what}", self.block));
    }

    fn constant(&mut self, name: &str, dims: &[usize], values: Vec<f32>) -> Result<Value> {
        let input = self.graph.input(name, DType::F32, dims.iter().copied())?;
        self.constants.push((input, values));
        Ok(input)
    }
}
