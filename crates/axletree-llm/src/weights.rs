//! The tensors that a configuration calls for, matched with those that a file holds.

use axletree_core::{Layout, Result};
use axletree_quant::DType;

use crate::config::{Architecture, Config};
use crate::errors::{invalid_model, missing_tensor, unsupported};
use crate::stored::{StoredTensor, StoredTensors};

pub(crate) const EMBEDDINGS: &str = "token_embd.weight";
pub(crate) const OUTPUT: &str = "output.weight";
pub(crate) const OUTPUT_BIAS: &str = "output.bias";
/// Heads for reranking and embedding, and the scales of activations that only FP4 hardware needs.
const UNUSED_SUFFIXES: [&str; 5] =
    ["cls.output.weight", "cls.output.bias", "dense_2.weight", "dense_2.bias", ".input_scale"];

/// A tensor that a model may have.
pub(crate) struct Slot {
    pub(crate) name: String,
    /// Outermost first.
    pub(crate) shape: Vec<usize>,
    pub(crate) is_required: bool,
    /// The layer, or the number of layers for what comes before and after them.
    pub(crate) stage: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub(crate) name: String,
    pub(crate) stage: usize,
    pub(crate) stored: StoredTensor,
}

impl Weight {
    /// Its layout once loaded. Vectors become F32, and float matrices are quantized if their rows allow it.
    pub(crate) fn layout(&self, quantize: Option<DType>) -> Result<Layout> {
        let StoredTensor { dtype, shape, .. } = &self.stored;
        match shape[..] {
            [rows, columns] => {
                let quantized = quantize.filter(|target| dtype.is_float() && target.row_bytes(columns).is_some());
                Layout::weights(quantized.unwrap_or(*dtype), &[columns, rows])
            }
            _ => Layout::new(DType::F32, shape),
        }
        .map_err(|error| error.context(&self.name))
    }
}

pub(crate) fn slots(config: &Config) -> Vec<Slot> {
    let &Config { width, ffn_width, head_dim, vocabulary_len, layers, .. } = config;
    let (queries, keys) = (config.heads * head_dim, config.kv_heads * head_dim);
    let mut slots = Vec::new();
    for layer in 0..layers {
        let mut add = |name: &str, suffix: &str, shape: &[usize], is_required| {
            let name = format!("blk.{layer}.{name}.{suffix}");
            slots.push(Slot { name, shape: shape.to_vec(), is_required, stage: layer });
        };
        add("attn_norm", "weight", &[width], true);
        add("ffn_norm", "weight", &[width], true);
        if config.architecture == Architecture::Qwen3 {
            add("attn_q_norm", "weight", &[head_dim], true);
            add("attn_k_norm", "weight", &[head_dim], true);
        }
        for (name, rows, columns) in [
            ("attn_q", queries, width),
            ("attn_k", keys, width),
            ("attn_v", keys, width),
            ("attn_output", width, queries),
            ("ffn_gate", ffn_width, width),
            ("ffn_up", ffn_width, width),
            ("ffn_down", width, ffn_width),
        ] {
            add(name, "weight", &[rows, columns], true);
            add(name, "scale", &[1], false);
            add(name, "bias", &[rows], false);
        }
    }
    let outer = |name: &str, shape: &[usize], is_required| Slot {
        name: name.to_owned(),
        shape: shape.to_vec(),
        is_required,
        stage: layers,
    };
    slots.extend([
        outer(EMBEDDINGS, &[vocabulary_len, width], true),
        outer("output_norm.weight", &[width], true),
        outer(OUTPUT, &[vocabulary_len, width], false),
        outer("output.scale", &[1], false),
        outer(OUTPUT_BIAS, &[vocabulary_len], false),
    ]);
    slots
}

/// Checks that `tensors` are exactly what the configuration calls for.
pub(crate) fn match_slots(config: &Config, mut tensors: StoredTensors) -> Result<Vec<Weight>> {
    tensors.retain(|name, _| !UNUSED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)));
    split_fused_qkv(config, &mut tensors)?;
    let mut weights = Vec::new();
    for Slot { name, shape, is_required, stage } in slots(config) {
        match tensors.remove(&name) {
            Some(stored) if stored.dtype.is_integer() => {
                return Err(invalid_model(format!("tensor {name} cannot have the type {}", stored.dtype)));
            }
            Some(stored) => weights.push(Weight { stored: shaped(&name, stored, shape)?, name, stage }),
            None if is_required => return Err(missing_tensor(&name)),
            None => {}
        }
    }
    match tensors.keys().next() {
        Some(name) => {
            Err(unsupported(format!("the tensor {name} is no part of a {} model", config.architecture.name())))
        }
        None => Ok(weights),
    }
}

/// Outer dimensions of 1 mean nothing, as in ggml.
fn shaped(name: &str, mut stored: StoredTensor, shape: Vec<usize>) -> Result<StoredTensor> {
    let is_unit = |len: &&usize| **len == 1;
    if !stored.shape.iter().skip_while(is_unit).eq(shape.iter().skip_while(is_unit)) {
        return Err(invalid_model(format!("tensor {name} has the shape {:?}, but must have {shape:?}", stored.shape)));
    }
    stored.shape = shape;
    Ok(stored)
}

/// Replaces each `attn_qkv` tensor with its Q, K and V. Backends fuse their matmuls again.
fn split_fused_qkv(config: &Config, tensors: &mut StoredTensors) -> Result<()> {
    let (queries, keys) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
    let rows = queries + 2 * keys;
    let parts = [("attn_q", 0..queries), ("attn_k", queries..queries + keys), ("attn_v", queries + keys..rows)];
    let fused: Vec<_> = tensors.extract_if(.., |name, _| name.contains(".attn_qkv.")).collect();
    for (name, stored) in fused {
        for (part, range) in parts.clone() {
            let slice = match name.rsplit('.').next() {
                Some("weight") => shaped(&name, stored.clone(), vec![rows, config.width])?.slice(range),
                Some("bias") => shaped(&name, stored.clone(), vec![rows])?.slice(range),
                _ => Some(stored.clone()),
            };
            let slice =
                slice.ok_or_else(|| invalid_model(format!("tensor {name} cannot have the type {}", stored.dtype)))?;
            if tensors.insert(name.replace("attn_qkv", part), slice).is_some() {
                return Err(invalid_model(format!("the model has both {name} and a separate {part}")));
            }
        }
    }
    Ok(())
}
