//! gpt-oss: attention with sinks, windowed in every other layer, and experts with biases and a clamped gate.

use std::sync::Arc;

use axletree_core::{Glu, Result};

use super::{Architecture, Checkpoint};
use crate::config::{Attention, Config, Experts, FeedForward, Layer, Mixer, Norms};
use crate::errors::missing_tensor;
use crate::hyperparameters::{EXPERT_WIDTH, FEED_FORWARD_WIDTH, Hyperparameters};
use crate::rope::{Rope, Scaling};
use crate::stored::{StoredTensor, StoredTensors};

const DEFAULTS: &str = r#"{
    "num_experts": 128, "num_experts_per_tok": 4, "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false}
}"#;

pub(super) static GPT_OSS: Architecture = Architecture {
    name: "gpt-oss",
    permutes_rope: false,
    describe,
    checkpoint: Checkpoint {
        model_types: &[("gpt_oss", DEFAULTS)],
        features: &["sliding_attention", "mxfp4"],
        names: &[
            ("post_attention_layernorm", "post_attention_norm"),
            ("self_attn.sinks", "attn_sinks.weight"),
            ("mlp.router", "ffn_gate_inp"),
            ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.transposed"),
            ("mlp.experts.gate_up_proj_blocks", "ffn_gate_up_exps.blocks"),
            ("mlp.experts.gate_up_proj_scales", "ffn_gate_up_exps.scales"),
            ("mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias"),
            ("mlp.experts.down_proj", "ffn_down_exps.transposed"),
            ("mlp.experts.down_proj_blocks", "ffn_down_exps.blocks"),
            ("mlp.experts.down_proj_scales", "ffn_down_exps.scales"),
            ("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
        ],
        convert,
    },
};

fn describe(model: &Hyperparameters<'_>) -> Result<Config> {
    let mut rope = Rope::clone(&model.rope);
    if let (true, Scaling::Yarn { truncate, .. }) = (model.is_gguf(), &mut rope.scaling) {
        // It was trained with YaRN's range unrounded, which most GGUF files do not say.
        *truncate = model.get(("rope.scaling.yarn_truncate", ""))?.unwrap_or(false);
    }
    let attention = Attention { rope: Some(Arc::new(rope)), has_sinks: true, ..model.attention() };
    let is_windowed = model.pattern(&[("attention.sliding_window_pattern", "layer_types")], 2)?;

    let glu = Glu::ClampedSilu {
        alpha: model.get(("", "swiglu_alpha"))?.unwrap_or(1.702),
        limit: model.get(("", "swiglu_limit"))?.unwrap_or(7.0),
    };
    let experts = FeedForward::Experts(Experts { glu, ..model.experts((EXPERT_WIDTH.0, FEED_FORWARD_WIDTH.1))? });
    model.decoder(|layer| {
        let window = model.sliding_window.filter(|_| is_windowed[layer]);
        let mixer = Mixer::Attention(Attention { window, ..attention.clone() });
        Layer { feed_forward_norms: Norms::before("post_attention_norm"), ..Layer::pre_norm(mixer, experts) }
    })
}

/// A checkpoint's experts are transposed or in MXFP4's two parts, and their gate and up outputs alternate.
fn convert(tensors: &mut StoredTensors) -> Result<()> {
    let take = |suffix: &str, tensors: &mut StoredTensors| -> Vec<(String, StoredTensor)> {
        let taken = tensors.extract_if(.., |name, _| name.ends_with(suffix));
        taken.map(|(name, tensor)| (name[..name.len() - suffix.len()].to_owned(), tensor)).collect()
    };
    for (stem, matrices) in take(".transposed", tensors) {
        tensors.insert(format!("{stem}.weight"), matrices.transposed().map_err(|error| error.context(&stem))?);
    }
    for (stem, blocks) in take(".blocks", tensors) {
        let name = format!("{stem}.scales");
        let scales = tensors.remove(&name).ok_or_else(|| missing_tensor(&name))?;
        tensors
            .insert(format!("{stem}.weight"), blocks.with_mxfp4_scales(scales).map_err(|error| error.context(name))?);
    }
    for suffix in ["weight", "bias"] {
        for (block, both) in take(&format!("ffn_gate_up_exps.{suffix}"), tensors) {
            let halves = both.deinterleaved().map_err(|error| error.context(format!("{block}ffn_gate_up_exps")))?;
            tensors
                .extend(["gate", "up"].map(|half| format!("{block}ffn_{half}_exps.{suffix}")).into_iter().zip(halves));
        }
    }
    Ok(())
}
