//! Gemma 3's text model: five local layers to each global one, and a norm on both sides of each half.

use std::sync::Arc;

use axletree_core::{Glu, Result};

use super::{Architecture, Checkpoint, add_one_to_gains};
use crate::config::{Attention, Config, Layer, Mixer, Norms};
use crate::hyperparameters::Hyperparameters;
use crate::rope::{DEFAULT_BASE, Rope};

const LAYERS_OF_27B: usize = 62;

const DEFAULTS: &str = r#"{
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256, "sliding_window": 4096, "rope_theta": 1e6, "tie_word_embeddings": true,
    "hidden_act": "gelu_pytorch_tanh"
}"#;

pub(super) static GEMMA3: Architecture = Architecture {
    name: "gemma3",
    permutes_rope: false,
    describe,
    checkpoint: Checkpoint {
        model_types: &[("gemma3", DEFAULTS), ("gemma3_text", DEFAULTS)],
        features: &["sliding_attention"],
        names: &[
            ("post_attention_layernorm", "post_attention_norm"),
            ("pre_feedforward_layernorm", "ffn_norm"),
            ("post_feedforward_layernorm", "post_ffw_norm"),
        ],
        convert: |tensors| {
            add_one_to_gains(tensors, None);
            Ok(())
        },
    },
};

fn describe(model: &Hyperparameters<'_>) -> Result<Config> {
    // GGUF has no key for this, so llama.cpp knows the one exception by its depth.
    let usual = if model.layers == LAYERS_OF_27B { model.width / model.heads } else { model.head_dim };
    let query_scalar: f32 = model.get(("", "query_pre_attn_scalar"))?.unwrap_or(usual as f32);
    let global = Attention { scale: query_scalar.sqrt().recip(), has_qk_norm: true, ..model.attention() };

    // Only the global layers' rope is scaled.
    let local_base = model.get(("rope.freq_base_swa", "rope_local_base_freq"))?.unwrap_or(DEFAULT_BASE);
    let local_rope = Arc::new(Rope::plain(false, model.head_dim, local_base));
    let local = Attention { window: model.sliding_window, rope: Some(local_rope), ..global.clone() };
    let keys = [("attention.sliding_window_pattern", "layer_types"), ("", "sliding_window_pattern")];
    let is_local = model.pattern(&keys, 6)?;

    let feed_forward = model.gated(Glu::Gelu)?;
    let decoder = model.decoder(|layer| Layer {
        mixer: Mixer::Attention(if is_local[layer] && local.window.is_some() { &local } else { &global }.clone()),
        mixer_norms: Norms::around("attn_norm", "post_attention_norm"),
        feed_forward,
        feed_forward_norms: Norms::around("ffn_norm", "post_ffw_norm"),
    })?;
    Ok(Config {
        embedding_scale: Some((model.width as f32).sqrt()),
        logit_softcap: model.get(("final_logit_softcapping", "final_logit_softcapping"))?.filter(|&cap| cap != 0.0),
        ..decoder
    })
}
