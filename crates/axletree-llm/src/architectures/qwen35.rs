//! Qwen3.5: three gated delta nets to each gated attention, and a dense feed-forward or experts with a shared one.

use axletree_core::{Glu, Result};

use super::{Architecture, Checkpoint, add_one_to_gains};
use crate::config::{Attention, Config, DeltaNet, Experts, FeedForward, Layer, Mixer, Norms};
use crate::errors::unsupported;
use crate::hyperparameters::{EXPERT_WIDTH, Hyperparameters, MAX_HEAD_DIM, MAX_HEADS};
use crate::stored::StoredTensors;

const MAX_TAPS: usize = 16;

const DEFAULTS: &str = r#"{
    "head_dim": 256, "partial_rotary_factor": 0.25, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "num_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512
}"#;

const CHECKPOINT: Checkpoint = Checkpoint {
    model_types: &[("qwen3_5", DEFAULTS), ("qwen3_5_text", DEFAULTS)],
    features: &["linear_attention", "partial_rotary_factor", "mrope_section"],
    names: &[
        ("post_attention_layernorm", "post_attention_norm"),
        ("linear_attn.in_proj_qkv", "attn_qkv"),
        ("linear_attn.in_proj_z", "attn_gate"),
        ("linear_attn.in_proj_b", "ssm_beta"),
        ("linear_attn.in_proj_a", "ssm_alpha"),
        ("linear_attn.conv1d", "ssm_conv1d"),
        ("linear_attn.A_log", "ssm_a"),
        ("linear_attn.dt_bias", "ssm_dt.bias"),
        ("linear_attn.norm", "ssm_norm"),
        ("linear_attn.out_proj", "ssm_out"),
        ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
        ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
        ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
        ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ],
    convert,
};

pub(super) static QWEN35: Architecture = Architecture {
    name: "qwen35",
    permutes_rope: false,
    describe: |model| describe(model, model.gated(Glu::Silu)?),
    checkpoint: CHECKPOINT,
};

pub(super) static QWEN35_MOE: Architecture = Architecture {
    name: "qwen35moe",
    permutes_rope: false,
    describe: |model| {
        let shared = model.width_at(("expert_shared_feed_forward_length", "shared_expert_intermediate_size"))?;
        describe(model, FeedForward::Experts(Experts { shared_width: Some(shared), ..model.experts(EXPERT_WIDTH)? }))
    },
    checkpoint: Checkpoint { model_types: &[("qwen3_5_moe", DEFAULTS), ("qwen3_5_moe_text", DEFAULTS)], ..CHECKPOINT },
};

fn describe(model: &Hyperparameters<'_>, feed_forward: FeedForward) -> Result<Config> {
    // The rope's sections are for images. In text they all have the same position, which makes it a plain one.
    model.get::<Vec<u32>>(("rope.dimension_sections", ""))?;
    let attention = Attention { has_qk_norm: true, has_gate: true, ..model.attention() };
    let delta_net = delta_net(model)?;
    let interval = ("full_attention_interval", "full_attention_interval");
    let is_recurrent = model.pattern(&[("attention.recurrent_layers", "layer_types"), interval], 4)?;
    model.decoder(|layer| {
        let mixer = if is_recurrent[layer] { Mixer::DeltaNet(delta_net) } else { Mixer::Attention(attention.clone()) };
        Layer { feed_forward_norms: Norms::before("post_attention_norm"), ..Layer::pre_norm(mixer, feed_forward) }
    })
}

fn delta_net(model: &Hyperparameters<'_>) -> Result<DeltaNet> {
    let net = DeltaNet {
        key_heads: model.size(("ssm.group_count", "linear_num_key_heads"), MAX_HEADS)?,
        value_heads: model.size(("ssm.time_step_rank", "linear_num_value_heads"), MAX_HEADS)?,
        head_dim: model.size(("ssm.state_size", "linear_key_head_dim"), MAX_HEAD_DIM)?,
        taps: model.size(("ssm.conv_kernel", "linear_conv_kernel_dim"), MAX_TAPS)?,
        // llama.cpp's converter reorders the value heads.
        groups_heads: !model.is_gguf(),
    };
    let values: usize = model.require(("ssm.inner_size", "linear_value_head_dim"))?;
    let has_square_states = values == if model.is_gguf() { net.values() } else { net.head_dim };
    if !has_square_states || !net.value_heads.is_multiple_of(net.key_heads) || net.taps < 2 {
        return Err(unsupported(
            "linear attention needs keys and values of one size, key heads that are shared evenly, and two taps or more",
        ));
    }
    Ok(net)
}

fn convert(tensors: &mut StoredTensors) -> Result<()> {
    add_one_to_gains(tensors, Some("ssm_norm"));
    for (_, decay) in tensors.iter_mut().filter(|(name, _)| name.ends_with(".ssm_a")) {
        *decay = decay.map_values(|log| -log.exp());
    }
    Ok(())
}
