//! SmolLM3: Llama, with no rope in every fourth layer.

use axletree_core::{Glu, Result};

use super::{Architecture, Checkpoint};
use crate::config::{Attention, Config, Layer, Mixer};
use crate::hyperparameters::Hyperparameters;

const DEFAULTS: &str =
    r#"{"tie_word_embeddings": true, "rope_theta": 2e6, "num_key_value_heads": 4, "max_position_embeddings": 32768}"#;

pub(super) static SMOLLM3: Architecture = Architecture {
    name: "smollm3",
    permutes_rope: true,
    describe,
    checkpoint: Checkpoint { model_types: &[("smollm3", DEFAULTS)], ..Checkpoint::LIKE_LLAMA },
};

fn describe(model: &Hyperparameters<'_>) -> Result<Config> {
    // Despite its name, `no_rope_layers` marks those that have one.
    let has_rope = model.pattern(&[("attention.rope_pattern", "no_rope_layers"), ("", "no_rope_layer_interval")], 4)?;
    let feed_forward = model.gated(Glu::Silu)?;
    model.decoder(|layer| {
        let rope = has_rope[layer].then(|| model.rope.clone());
        Layer::pre_norm(Mixer::Attention(Attention { rope, ..model.attention() }), feed_forward)
    })
}
