//! Each architecture runs on our CPU device, all but its embedding lookup, and gives the stock logits.

use crate::host::hosts;
use crate::run::{Rounding, Run};

fn check(architecture: &str, scenario: &str, finest: Rounding) {
    let cases = [
        ("f32", "flash=0", "cache=f32", finest),
        ("f16", "flash=0", "cache=f16", Rounding::F16),
        ("f16", "flash=1", "cache=f16", Rounding::F16),
        ("f16", "flash=1", "cache=q8_0", Rounding::EightBits),
        ("quantized", "flash=1", "cache=f16", Rounding::EightBits),
    ];
    let (knowing, others): (Vec<_>, Vec<_>) =
        hosts().into_iter().partition(|host| host.knows(&format!("{architecture}-quantized")));
    assert!(!knowing.is_empty() || others.is_empty(), "no host knows {architecture}");
    for host in knowing {
        for (encoding, flash, cache, rounding) in cases {
            let (model, options) = (format!("{architecture}-{encoding}"), [scenario, flash, cache]);
            let ours = Run::ours(&host, &model, &options);
            ours.assert_matches(&Run::stock(&host, &model, &options), rounding);
            // ggml 0.9's llama.cpp keeps a norm of the embeddings on the stock backend, with their tables.
            if ["bert", "bloom", "rwkv6", "rwkv7"].contains(&architecture) && ours.log.contains(" in ggml 0.9.") {
                assert_eq!(ours.ops_elsewhere(), ["ADD", "GET_ROWS", "MUL", "NORM"]);
            } else {
                ours.assert_whole();
            }
            assert!(!ours.log.contains("Axletree leaves"), "{model}: an op was declined");
            assert!(ours.log.contains("Axletree_Repack model buffer"), "{model} was not repacked");
        }
    }
}

#[test]
fn llama() {
    check("llama", "scenario=generate", Rounding::F32);
}

#[test]
fn qwen2() {
    check("qwen2", "scenario=generate", Rounding::F32);
}

#[test]
fn qwen3_with_yarn() {
    check("qwen3", "scenario=generate", Rounding::F32);
}

#[test]
fn qwen3_moe() {
    check("qwen3moe", "scenario=generate", Rounding::F32);
}

#[test]
fn gpt_oss() {
    check("gpt-oss", "scenario=generate", Rounding::F32);
}

#[test]
fn qwen2_vl_with_sectioned_rope() {
    check("qwen2vl", "scenario=generate", Rounding::F32);
}

#[test]
fn qwen3_vl_with_interleaved_rope() {
    check("qwen3vl", "scenario=generate", Rounding::F32);
}

#[test]
fn qwen35_with_a_gated_delta_net() {
    check("qwen35", "scenario=generate", Rounding::F32);
}

#[test]
fn qwen35_moe() {
    check("qwen35moe", "scenario=generate", Rounding::F32);
}

#[test]
fn deepseek2_with_mla() {
    check("deepseek2", "scenario=generate", Rounding::F32);
}

#[test]
fn glm4_moe() {
    check("glm4moe", "scenario=generate", Rounding::F32);
}

#[test]
fn kimi_linear() {
    check("kimi-linear", "scenario=generate", Rounding::F32);
}

#[test]
fn lfm2() {
    check("lfm2", "scenario=generate", Rounding::F32);
}

#[test]
fn granite_hybrid() {
    check("granitehybrid", "scenario=generate", Rounding::F32);
}

#[test]
fn nemotron_h() {
    check("nemotron_h", "scenario=generate", Rounding::F32);
}

#[test]
fn mamba() {
    check("mamba", "scenario=generate", Rounding::F32);
}

#[test]
fn rwkv6() {
    check("rwkv6", "scenario=generate", Rounding::F32);
}

#[test]
fn rwkv7() {
    check("rwkv7", "scenario=generate", Rounding::F32);
}

// The rest use GELU, which the stock backend looks up in an F16 table.

#[test]
fn gemma2_with_soft_capping() {
    check("gemma2", "scenario=generate", Rounding::F16);
}

#[test]
fn gemma3() {
    check("gemma3", "scenario=generate", Rounding::F16);
}

#[test]
fn bloom_with_alibi() {
    check("bloom", "scenario=generate", Rounding::F16);
}

#[test]
fn bert() {
    check("bert", "scenario=embed", Rounding::F16);
}
