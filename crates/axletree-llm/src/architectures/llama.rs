//! Llama; Mistral, which adds a sliding window; and Mixtral, which adds experts.

use axletree_core::{Glu, Result};

use super::{Architecture, Checkpoint};
use crate::config::{Attention, Config, FeedForward, Layer, Mixer};
use crate::hyperparameters::{EXPERT_COUNT, FEED_FORWARD_WIDTH, Hyperparameters};

const MIXTRAL_DEFAULTS: &str =
    r#"{"num_experts": 8, "num_experts_per_tok": 2, "rope_theta": 1e6, "rms_norm_eps": 1e-5}"#;

pub(crate) static LLAMA: Architecture = Architecture {
    name: "llama",
    permutes_rope: true,
    describe,
    checkpoint: Checkpoint {
        model_types: &[("llama", "{}"), ("mistral", "{}"), ("mixtral", MIXTRAL_DEFAULTS)],
        names: &[
            ("block_sparse_moe.gate", "ffn_gate_inp"),
            ("block_sparse_moe.experts.*.w1", "ffn_gate_exps"),
            ("block_sparse_moe.experts.*.w3", "ffn_up_exps"),
            ("block_sparse_moe.experts.*.w2", "ffn_down_exps"),
        ],
        ..Checkpoint::LIKE_LLAMA
    },
};

fn describe(model: &Hyperparameters<'_>) -> Result<Config> {
    // `transformers` gives a Llama no window, whatever its file says.
    let window = model.sliding_window.filter(|_| model.model_type != Some("llama"));
    let attention = Attention { window, ..model.attention() };
    let may_have_experts = matches!(model.model_type, None | Some("mixtral"));
    let feed_forward = match may_have_experts && model.get(EXPERT_COUNT)?.unwrap_or(0) > 0 {
        true => FeedForward::Experts(model.experts(FEED_FORWARD_WIDTH)?),
        false => model.gated(Glu::Silu)?,
    };
    model.decoder(|_| Layer::pre_norm(Mixer::Attention(attention.clone()), feed_forward))
}
