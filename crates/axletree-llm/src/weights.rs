//! The tensors that a configuration calls for, matched with those that a file holds.

use axletree_core::{Layout, Result};
use axletree_quant::DType;

use crate::config::{Attention, Config, DeltaNet, Experts, FeedForward, Layer, Mixer, Norm};
use crate::errors::{invalid_model, missing_tensor, unsupported};
use crate::stored::{StoredTensor, StoredTensors};

pub(crate) const EMBEDDINGS: &str = "token_embd.weight";
pub(crate) const POSITIONS: &str = "position_embd.weight";
pub(crate) const TOKEN_TYPES: &str = "token_types.weight";
pub(crate) const OUTPUT: &str = "output.weight";
pub(crate) const OUTPUT_BIAS: &str = "output.bias";
/// Heads for reranking and embedding, and the scales of activations that only FP4 hardware needs.
const UNUSED_SUFFIXES: [&str; 7] = [
    "cls.weight",
    "cls.bias",
    "cls.output.weight",
    "cls.output.bias",
    "dense_2.weight",
    "dense_2.bias",
    ".input_scale",
];

/// A tensor that a model may have.
pub(crate) struct Slot {
    pub(crate) name: String,
    /// Outermost first.
    pub(crate) shape: Vec<usize>,
    pub(crate) is_required: bool,
    /// Whether it keeps its type, and may be repacked. The others are small, and become F32.
    pub(crate) is_matrix: bool,
    /// What it is placed with: 0 is the input, then come the layers, and last is the output.
    pub(crate) unit: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub(crate) name: String,
    pub(crate) unit: usize,
    is_matrix: bool,
    pub(crate) stored: StoredTensor,
}

impl Weight {
    /// Its layout once loaded. Float matrices are quantized if their rows allow it.
    pub(crate) fn layout(&self, quantize: Option<DType>) -> Result<Layout> {
        let (dtype, dims) = (self.stored.dtype, self.stored.dims());
        let quantized = quantize.filter(|target| dtype.is_float() && target.row_bytes(dims[0]).is_some());
        if self.is_matrix { Layout::weights(quantized.unwrap_or(dtype), &dims) } else { Layout::new(DType::F32, &dims) }
            .map_err(|error| error.context(&self.name))
    }
}

/// `tensors` settle what a configuration leaves open, such as whether the experts' gate and up are one tensor.
pub(crate) fn slots(config: &Config, tensors: &StoredTensors) -> Vec<Slot> {
    let &Config { width, vocabulary_len, .. } = config;
    let mut slots = Slots { config, tensors, all: Vec::new(), prefix: String::new(), unit: 0 };
    for layer in 0..config.layers.len() {
        (slots.prefix, slots.unit) = (format!("blk.{layer}."), layer + 1);
        slots.layer(&config.layers[layer]);
    }
    (slots.prefix, slots.unit) = (String::new(), 0);
    slots.add(EMBEDDINGS, &[vocabulary_len, width], true, true);
    if config.is_encoder {
        let types = tensors.get(TOKEN_TYPES).map_or(1, |types| types.shape.iter().product::<usize>() / width);
        slots.add(TOKEN_TYPES, &[types.max(1), width], false, false);
        slots.values(POSITIONS, &[config.trained_context_len, width]);
        slots.norm("token_embd_norm", width);
    } else {
        slots.unit = config.layers.len() + 1;
        slots.norm("output_norm", width);
        slots.add(OUTPUT, &[vocabulary_len, width], false, true);
        slots.scale_and_bias("output", vocabulary_len);
    }
    slots.all
}

struct Slots<'a> {
    config: &'a Config,
    tensors: &'a StoredTensors,
    all: Vec<Slot>,
    prefix: String,
    unit: usize,
}

impl Slots<'_> {
    fn layer(&mut self, layer: &Layer) {
        for norms in [layer.mixer_norms, layer.feed_forward_norms] {
            for name in [norms.input, norms.output, norms.sum].into_iter().flatten() {
                self.norm(name, self.config.width);
            }
        }
        match &layer.mixer {
            Mixer::Attention(attention) => self.attention(attention),
            Mixer::DeltaNet(net) => self.delta_net(net),
        }
        match layer.feed_forward {
            FeedForward::Plain { width, .. } => self.feed_forward(&["ffn_up"], "ffn_down", width),
            FeedForward::Gated { width, .. } => self.feed_forward(&["ffn_gate", "ffn_up"], "ffn_down", width),
            FeedForward::Experts(experts) => self.experts(&experts),
        }
    }

    fn attention(&mut self, attention: &Attention) {
        let (width, &Attention { heads, head_dim, .. }) = (self.config.width, attention);
        if attention.has_qk_norm {
            self.norm("attn_q_norm", head_dim);
            self.norm("attn_k_norm", head_dim);
        }
        if attention.has_sinks {
            self.values("attn_sinks.weight", &[heads]);
        }
        for (name, rows) in ["attn_q", "attn_k", "attn_v"].into_iter().zip(attention.qkv_rows()) {
            self.linear(name, rows, width);
        }
        self.linear("attn_output", width, heads * head_dim);
    }

    fn delta_net(&mut self, net: &DeltaNet) {
        let (width, heads) = (self.config.width, net.value_heads);
        let inputs =
            [("attn_qkv", net.channels()), ("attn_gate", net.values()), ("ssm_beta", heads), ("ssm_alpha", heads)];
        inputs.into_iter().for_each(|(name, rows)| self.linear(name, rows, width));
        self.values("ssm_conv1d.weight", &[net.channels(), net.taps]);
        self.values("ssm_dt.bias", &[heads]);
        self.values("ssm_a", &[heads]);
        self.norm("ssm_norm", net.head_dim);
        self.linear("ssm_out", width, net.values());
    }

    fn feed_forward(&mut self, ups: &[&str], down: &str, hidden: usize) {
        ups.iter().for_each(|name| self.linear(name, hidden, self.config.width));
        self.linear(down, self.config.width, hidden);
    }

    fn experts(&mut self, experts: &Experts) {
        let (width, &Experts { count, width: hidden, .. }) = (self.config.width, experts);
        self.values("ffn_gate_inp.weight", &[count, width]);
        self.add("ffn_gate_inp.bias", &[count], false, false);
        // Dividing a fused one would take it out of the mapped file.
        let is_fused = self.tensors.contains_key(&format!("{}ffn_gate_up_exps.weight", self.prefix));
        let ups = if is_fused { vec![("gate_up", 2 * hidden)] } else { vec![("gate", hidden), ("up", hidden)] };
        let ups = ups.into_iter().map(|(name, rows)| (name, rows, width));
        for (name, rows, columns) in ups.chain([("down", width, hidden)]) {
            self.add(&format!("ffn_{name}_exps.weight"), &[count, rows, columns], true, true);
            self.add(&format!("ffn_{name}_exps.bias"), &[count, rows], false, false);
        }
        if let Some(hidden) = experts.shared_width {
            self.values("ffn_gate_inp_shexp.weight", &[width]);
            self.feed_forward(&["ffn_gate_shexp", "ffn_up_shexp"], "ffn_down_shexp", hidden);
        }
    }

    fn linear(&mut self, name: &str, rows: usize, columns: usize) {
        self.add(&format!("{name}.weight"), &[rows, columns], true, true);
        self.scale_and_bias(name, rows);
    }

    fn scale_and_bias(&mut self, name: &str, rows: usize) {
        self.add(&format!("{name}.scale"), &[1], false, false);
        self.add(&format!("{name}.bias"), &[rows], false, false);
    }

    fn norm(&mut self, name: &str, len: usize) {
        self.values(&format!("{name}.weight"), &[len]);
        if matches!(self.config.norm, Norm::Layer { .. }) {
            self.values(&format!("{name}.bias"), &[len]);
        }
    }

    fn values(&mut self, name: &str, shape: &[usize]) {
        self.add(name, shape, true, false);
    }

    fn add(&mut self, name: &str, shape: &[usize], is_required: bool, is_matrix: bool) {
        let name = format!("{}{name}", self.prefix);
        self.all.push(Slot { name, shape: shape.to_vec(), is_required, is_matrix, unit: self.unit });
    }
}

/// Checks that `tensors` are exactly what the configuration calls for.
pub(crate) fn match_slots(config: &Config, mut tensors: StoredTensors) -> Result<Vec<Weight>> {
    tensors.retain(|name, _| !UNUSED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)));
    for (index, layer) in config.layers.iter().enumerate() {
        split_fused(&format!("blk.{index}."), layer, config.width, &mut tensors)?;
    }
    let mut weights = Vec::new();
    for Slot { name, shape, is_required, is_matrix, unit } in slots(config, &tensors) {
        match tensors.remove(&name) {
            Some(stored) if stored.dtype.is_integer() => {
                return Err(invalid_model(format!("tensor {name} cannot have the type {}", stored.dtype)));
            }
            Some(stored) => weights.push(Weight { stored: shaped(&name, stored, shape)?, name, unit, is_matrix }),
            None if is_required => return Err(missing_tensor(&name)),
            None => {}
        }
    }
    match tensors.keys().next() {
        Some(name) => Err(unsupported(format!("the tensor {name} is no part of a {} model", config.architecture))),
        None => Ok(weights),
    }
}

/// Dimensions of 1 mean nothing.
fn shaped(name: &str, mut stored: StoredTensor, shape: Vec<usize>) -> Result<StoredTensor> {
    let counts = |len: &&usize| **len != 1;
    if !stored.shape.iter().filter(counts).eq(shape.iter().filter(counts)) {
        return Err(invalid_model(format!("tensor {name} has the shape {:?}, but must have {shape:?}", stored.shape)));
    }
    stored.shape = shape;
    Ok(stored)
}

/// Replaces each matrix that is several, one below another, with those. Backends fuse their matmuls again.
fn split_fused(block: &str, layer: &Layer, width: usize, tensors: &mut StoredTensors) -> Result<()> {
    let mut fusions = match &layer.mixer {
        Mixer::Attention(attention) => {
            vec![("attn_qkv", ["attn_q", "attn_k", "attn_v"].into_iter().zip(attention.qkv_rows()).collect())]
        }
        Mixer::DeltaNet(net) => vec![
            ("attn_qkv_gate", vec![("attn_qkv", net.channels()), ("attn_gate", net.values())]),
            ("ssm_beta_alpha", vec![("ssm_beta", net.value_heads), ("ssm_alpha", net.value_heads)]),
        ],
    };
    if let FeedForward::Gated { width, .. } = layer.feed_forward
        && tensors.get(&format!("{block}ffn_up.weight")).is_some_and(|up| up.shape.first() == Some(&(2 * width)))
    {
        fusions.push(("ffn_up", vec![("ffn_gate", width), ("ffn_up", width)]));
    }
    for (fused, parts) in fusions {
        let rows = parts.iter().map(|(_, rows)| rows).sum();
        for (suffix, shape) in [("weight", Some(vec![rows, width])), ("bias", Some(vec![rows])), ("scale", None)] {
            let name = format!("{block}{fused}.{suffix}");
            let Some(stored) = tensors.remove(&name) else { continue };
            let mut start = 0;
            for &(part, rows) in &parts {
                let slice = match &shape {
                    Some(shape) => shaped(&name, stored.clone(), shape.clone())?.slice(start..start + rows),
                    None => Some(stored.clone()),
                };
                let slice = slice
                    .ok_or_else(|| invalid_model(format!("tensor {name} cannot have the type {}", stored.dtype)))?;
                if tensors.insert(format!("{block}{part}.{suffix}"), slice).is_some() {
                    return Err(invalid_model(format!("the model has both {name} and a separate {part}")));
                }
                start += rows;
            }
        }
    }
    Ok(())
}
