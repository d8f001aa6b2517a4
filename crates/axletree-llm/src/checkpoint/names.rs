//! Gives a checkpoint's tensors their GGUF names.

use std::collections::BTreeMap;

use axletree_core::Result;

use crate::architectures::Checkpoint;
use crate::errors::invalid_model;
use crate::stored::{StoredTensor, StoredTensors};

/// Modules that only hold others.
const WRAPPERS: [&str; 4] = ["model.", "language_model.", "bert.", "encoder."];
/// What is for images, speculative decoding or BERT's pretraining.
const UNUSED_MODULES: [&str; 6] = ["vision_tower.", "multi_modal_projector.", "visual.", "mtp.", "pooler.", "cls."];
/// What follows from the configuration.
const UNUSED_SUFFIXES: [&str; 2] = ["rotary_emb.inv_freq", "embeddings.position_ids"];

/// The names that most architectures share.
const LLAMA_NAMES: [(&str, &str); 20] = [
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.*.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.*.up_proj", "ffn_up_exps"),
    ("mlp.experts.*.down_proj", "ffn_down_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
];

pub(super) fn is_unused(name: &str) -> bool {
    UNUSED_MODULES.iter().any(|module| unwrapped(name).starts_with(module))
        || UNUSED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Experts that are stored one by one are stacked. A name that is not known stays, for an error to show.
pub(super) fn rename(tensors: StoredTensors, checkpoint: &Checkpoint) -> Result<StoredTensors> {
    let mut renamed = StoredTensors::new();
    let mut experts = BTreeMap::<String, BTreeMap<usize, StoredTensor>>::new();
    for (name, tensor) in tensors {
        match gguf_name(&name, checkpoint).unwrap_or((name, None)) {
            (name, Some(expert)) => experts.entry(name).or_default().insert(expert, tensor),
            (name, None) => renamed.insert(name, tensor),
        };
    }
    for (name, matrices) in experts {
        let stacked = match (0..matrices.len()).find(|expert| !matrices.contains_key(expert)) {
            Some(expert) => Err(invalid_model(format!("expert {expert} is missing"))),
            None => StoredTensor::stacked(matrices.into_values().collect()),
        };
        renamed.insert(name.clone(), stacked.map_err(|error| error.context(name))?);
    }
    Ok(renamed)
}

fn unwrapped(mut name: &str) -> &str {
    while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = rest;
    }
    name
}

/// With the number of the expert, if it is one.
fn gguf_name(name: &str, checkpoint: &Checkpoint) -> Option<(String, Option<usize>)> {
    let name = unwrapped(name);
    let (block, name) = match name.strip_prefix("layers.").or(name.strip_prefix("layer.")) {
        Some(rest) => rest.split_once('.').map(|(layer, name)| (format!("blk.{layer}."), name))?,
        None => (String::new(), name),
    };
    let expert = name.split('.').find_map(|part| part.parse::<usize>().ok());
    let name = expert.map_or(name.to_owned(), |expert| name.replacen(&format!(".{expert}."), ".*.", 1));
    let translate = |name: &str| Some(checkpoint.names.iter().chain(&LLAMA_NAMES).find(|(from, _)| *from == name)?.1);
    let translated = translate(&name).map(str::to_owned).or_else(|| {
        let (module, suffix) = name.rsplit_once('.')?;
        // The first BERT checkpoints name a norm's parts as its paper does.
        Some(format!("{}.{}", translate(module)?, suffix.replace("gamma", "weight").replace("beta", "bias")))
    })?;
    Some((block + &translated, expert))
}
