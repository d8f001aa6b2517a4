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
    for host in hosts() {
        for (encoding, flash, cache, rounding) in cases {
            let (model, options) = (format!("{architecture}-{encoding}"), [scenario, flash, cache]);
            let ours = Run::ours(&host, &model, &options);
            ours.assert_matches(&Run::stock(&host, &model, &options), rounding);
            // ggml 0.9's llama.cpp keeps the norm of BERT's embeddings on the stock backend, with their tables.
            if architecture == "bert" && ours.log.contains(" in ggml 0.9.") {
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
fn bert() {
    check("bert", "scenario=embed", Rounding::F16);
}
