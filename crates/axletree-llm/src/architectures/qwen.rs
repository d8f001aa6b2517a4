//! Qwen2, which is Llama with biases; Qwen3, which norms queries and keys; and Qwen3 with experts.

use axletree_core::{Glu, Result};

use super::{Architecture, Checkpoint};
use crate::config::{Attention, Config, Experts, FeedForward, Layer, Mixer};
use crate::hyperparameters::{EXPERT_WIDTH, Hyperparameters};

const DENSE_DEFAULTS: &str = r#"{"use_sliding_window": false, "max_window_layers": 28}"#;
const MOE_DEFAULTS: &str = r#"{
    "use_sliding_window": false, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": false
}"#;

pub(super) static QWEN2: Architecture = Architecture {
    name: "qwen2",
    permutes_rope: false,
    describe: |model| describe(model, false, model.gated(Glu::Silu)?),
    checkpoint: Checkpoint { model_types: &[("qwen2", DENSE_DEFAULTS)], ..Checkpoint::LIKE_LLAMA },
};

pub(super) static QWEN3: Architecture = Architecture {
    name: "qwen3",
    permutes_rope: false,
    describe: |model| describe(model, true, model.gated(Glu::Silu)?),
    checkpoint: Checkpoint { model_types: &[("qwen3", DENSE_DEFAULTS)], ..Checkpoint::LIKE_LLAMA },
};

pub(super) static QWEN3_MOE: Architecture = Architecture {
    name: "qwen3moe",
    permutes_rope: false,
    describe: |model| {
        // GGUF has no key for it, and every published model does.
        let renormalizes = model.get(("", "norm_topk_prob"))?.unwrap_or(true);
        describe(model, true, FeedForward::Experts(Experts { renormalizes, ..model.experts(EXPERT_WIDTH)? }))
    },
    checkpoint: Checkpoint { model_types: &[("qwen3_moe", MOE_DEFAULTS)], ..Checkpoint::LIKE_LLAMA },
};

fn describe(model: &Hyperparameters<'_>, has_qk_norm: bool, feed_forward: FeedForward) -> Result<Config> {
    let uses_window = model.get(("", "use_sliding_window"))?.unwrap_or(true);
    let is_dense = matches!(feed_forward, FeedForward::Gated { .. });
    let first_windowed = model.get(("", "max_window_layers"))?.filter(|_| is_dense).unwrap_or(0);
    model.decoder(|layer| {
        let window = model.sliding_window.filter(|_| uses_window && layer >= first_windowed);
        Layer::pre_norm(Mixer::Attention(Attention { window, has_qk_norm, ..model.attention() }), feed_forward)
    })
}
