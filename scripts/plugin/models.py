"""Writes GGUF models with random weights, in the architectures that the plugin is tested with.

models.py FOLDER            tiny ones for the tests, each as ARCHITECTURE-{f32,f16,quantized}.gguf, and basket-*.gguf
models.py FOLDER --timing   two expert models that are large enough to time
"""

import argparse
from dataclasses import replace
from pathlib import Path

import gguf
from families import FAMILIES, INNER
from gguf import GGMLQuantizationType as Type
from writer import CONTEXT, HEAD, VOCABULARY, Model, Writer, finish

ARCHITECTURES = ["llama", "qwen2", "qwen2vl", "qwen3", "qwen3vl", "gemma2", "gemma3", "qwen3moe", "gpt-oss", "bert"]
# The models that people run, with their own types, heads and states, but narrow and with few layers and experts.
NARROW = Model("", Type.Q4_K, Type.Q4_K, width=256, feed_forward=256, head=128, state=128, experts=4, experts_used=4)
BASKET = {
    "llama-q4_k": replace(NARROW, architecture="llama", heads=2),
    "llama-iq3_s": replace(NARROW, architecture="llama", heads=2, matrices=Type.IQ3_S),
    "llama-iq2_xs": replace(NARROW, architecture="llama", heads=2, matrices=Type.IQ2_XS),
    "gemma3": replace(NARROW, architecture="gemma3", heads=2, head=256, matrices=Type.Q4_0),
    "qwen35": replace(NARROW, architecture="qwen35", head=256, rotated=64),
    "qwen35moe": replace(NARROW, architecture="qwen35moe", head=256, rotated=64),
    "qwen35moe-iq3_xxs": replace(NARROW, architecture="qwen35moe", head=256, rotated=64, experts_as=Type.IQ3_XXS),
    "gpt-oss": replace(NARROW, architecture="gpt-oss", head=64, matrices=Type.Q8_0, experts_as=Type.MXFP4),
    "deepseek2": replace(NARROW, architecture="deepseek2", head=256, latent=512, rotated=64),
    "lfm2": replace(NARROW, architecture="lfm2", head=64),
    "granitehybrid": replace(NARROW, architecture="granitehybrid"),
}


def write_metadata(file: gguf.GGUFWriter, model: Model, kv_heads: int) -> None:
    kind = model.architecture
    file.add_context_length(CONTEXT)
    file.add_embedding_length(model.width)
    file.add_block_count(model.layers)
    file.add_feed_forward_length(model.feed_forward)
    file.add_head_count(model.heads)
    file.add_head_count_kv(kv_heads)
    file.add_key_length(model.head)
    file.add_value_length(model.head)
    if kind == "bert":
        file.add_layer_norm_eps(1e-12)
        file.add_causal_attention(False)
        file.add_token_type_count(2)
        return
    file.add_layer_norm_rms_eps(1e-6)
    file.add_rope_freq_base(5000.0)
    if kind in ("qwen3moe", "gpt-oss"):
        file.add_expert_count(model.experts)
        file.add_expert_used_count(model.experts_used)
        file.add_expert_feed_forward_length(model.feed_forward)
    if kind in ("gemma2", "gemma3", "gpt-oss"):
        file.add_sliding_window(16)
    if kind in ("qwen3", "gpt-oss"):
        file.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        file.add_rope_scaling_factor(4.0)
        file.add_rope_scaling_orig_ctx_len(CONTEXT // 4)
    if kind in ("qwen2vl", "qwen3vl"):
        file.add_rope_dimension_sections([8, 12, 12, 0])
    if kind == "gemma2":
        # Low enough to bite on random scores.
        file.add_attn_logit_softcapping(2.0)
        file.add_final_logit_softcapping(3.0)


def write_layer(out: Writer, model: Model, layer: str, kv_heads: int) -> None:
    kind, width, inner = model.architecture, model.width, model.feed_forward
    shapes = {"attn_q": (model.heads * model.head, width), "attn_output": (width, model.heads * model.head)}
    shapes |= {"attn_k": (kv_heads * model.head, width), "attn_v": (kv_heads * model.head, width)}
    feed_forward = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if kind == "bert":
        del feed_forward["ffn_gate"]
    if kind in ("qwen3moe", "gpt-oss"):
        out.matrix(f"{layer}.ffn_gate_inp.weight", model.experts, width, Type.F32)
        for name, (rows, columns) in feed_forward.items():
            out.experts(f"{layer}.{name}_exps.weight", model, rows, columns)
            if kind == "gpt-oss":
                out.bias(f"{layer}.{name}_exps.bias", model.experts, rows)
    else:
        shapes |= feed_forward
    for name, (rows, columns) in shapes.items():
        out.matrix(f"{layer}.{name}.weight", rows, columns, model.matrices)
        if kind in ("gpt-oss", "bert") or (kind.startswith("qwen2") and name in ("attn_q", "attn_k", "attn_v")):
            out.bias(f"{layer}.{name}.bias", rows)

    gemma = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
    norms = {"gemma2": gemma, "gemma3": gemma, "gpt-oss": gemma[:2], "bert": ["attn_output_norm", "layer_output_norm"]}
    for name in norms.get(kind, ["attn_norm", "ffn_norm"]):
        out.gain(f"{layer}.{name}.weight", width)
        if kind == "bert":
            out.bias(f"{layer}.{name}.bias", width)
    if kind in ("qwen3", "qwen3vl", "qwen3moe", "gemma3"):
        out.gain(f"{layer}.attn_q_norm.weight", model.head)
        out.gain(f"{layer}.attn_k_norm.weight", model.head)
    if kind == "gpt-oss":
        out.bias(f"{layer}.attn_sinks.weight", model.heads, spread=2.0)
        out.bias(f"{layer}.ffn_gate_inp.bias", model.experts)


def write_model(path: Path, model: Model) -> None:
    if model.architecture in FAMILIES:
        return finish(FAMILIES[model.architecture](path, model).file)
    kind, out = model.architecture, Writer(path, model.architecture)
    if kind in ("llama", "qwen2", "qwen2vl", "bert"):
        model = replace(model, width=model.heads * model.head)
    if kind == "gemma3":
        # Only every sixth layer sees the whole context.
        model = replace(model, layers=6)
    kv_heads = model.heads if kind == "bert" else model.heads // 2
    write_metadata(out.file, model, kv_heads)
    out.vocabulary(spells_any_text=model.reads_pictures)
    # Embeddings are as large as what a layer adds to them, unless they double as the output matrix or would drown out a
    # picture.
    untied = kind in ("llama", "qwen3", "qwen3vl", "qwen3moe", "gpt-oss")
    gain = model.width**0.5 if untied and not model.reads_pictures else 1
    out.matrix("token_embd.weight", VOCABULARY, model.width, model.matrices, gain)
    if kind == "bert":
        out.matrix("token_types.weight", 2, model.width, Type.F32)
        out.matrix("position_embd.weight", CONTEXT, model.width, Type.F32)
        out.gain("token_embd_norm.weight", model.width)
        out.bias("token_embd_norm.bias", model.width)
    else:
        out.gain("output_norm.weight", model.width)
    if untied:
        out.matrix("output.weight", VOCABULARY, model.width, model.matrices)
    if kind == "llama":
        out.gain("rope_freqs.weight", model.head // 2)
    for layer in range(model.layers):
        write_layer(out, model, f"blk.{layer}", kv_heads)
    finish(out.file)


def write_llama_adapter(path: Path) -> None:
    out, rank, width = Writer(path, "llama"), 4, Model.heads * HEAD
    out.file.add_type(gguf.GGUFType.ADAPTER)
    out.file.add_string(gguf.Keys.Adapter.TYPE, "lora")
    out.file.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank / 2)
    for name, rows in [("blk.0.attn_q", width), ("blk.1.ffn_up", Model.feed_forward), ("output", VOCABULARY)]:
        out.matrix(f"{name}.weight.lora_a", rank, width, Type.F16)
        out.matrix(f"{name}.weight.lora_b", rows, rank, Type.F32)
    finish(out.file)


def write_vision_tower(path: Path) -> None:
    """Gemma3's, for the Llama model: a convolution over patches, one SigLIP layer, and pooling."""
    out, width, inner, side, patch, text_width = Writer(path, "clip"), 64, 96, 128, 8, Model.heads * HEAD
    file = out.file
    file.add_clip_has_vision_encoder(True)
    file.add_clip_projector_type(gguf.VisionProjectorType.GEMMA3)
    file.add_vision_projection_dim(text_width)
    file.add_vision_image_size(side)
    file.add_vision_patch_size(patch)
    file.add_vision_embedding_length(width)
    file.add_vision_feed_forward_length(inner)
    file.add_vision_block_count(1)
    file.add_vision_head_count(2)
    file.add_vision_attention_layernorm_eps(1e-6)
    file.add_vision_use_gelu(True)
    file.add_vision_image_mean([0.5] * 3)
    file.add_vision_image_std([0.5] * 3)
    out.bias("v.patch_embd.weight", width, 3, patch, patch, spread=0.1)
    out.bias("v.position_embd.weight", (side // patch) ** 2, width)
    matrices = {f"attn_{name}": (width, width) for name in ["q", "k", "v", "out"]}
    for name, (rows, columns) in (matrices | {"ffn_up": (inner, width), "ffn_down": (width, inner)}).items():
        out.matrix(f"v.blk.0.{name}.weight", rows, columns, Type.F16)
        out.bias(f"v.blk.0.{name}.bias", rows)
    for name in ["v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"]:
        out.gain(f"{name}.weight", width)
        out.bias(f"{name}.bias", width)
    out.gain("mm.soft_emb_norm.weight", width)
    out.matrix("mm.input_projection.weight", width, text_width, Type.F32)
    finish(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--timing", action="store_true")
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    for kind in ["qwen3moe", "gpt-oss"] if arguments.timing else [*ARCHITECTURES, *FAMILIES]:
        matrices = Type.Q4_0 if kind.startswith("qwen") else Type.Q8_0
        plain = Model(kind, Type.F32, Type.F32, feed_forward=INNER if kind in FAMILIES else Model.feed_forward)
        quantized = replace(plain, matrices=matrices, experts_as=Type.MXFP4 if kind == "gpt-oss" else matrices)
        if arguments.timing:
            large = replace(quantized, width=2048, feed_forward=768, layers=3, experts=36, experts_used=4)
            write_model(folder / f"{kind}-timing.gguf", replace(large, distinct_experts=1))
            continue
        write_model(folder / f"{kind}-f32.gguf", plain)
        # Coarser rounding could tip a close choice between experts, so these use them all, in each token's own order.
        for name, model in [("f16", replace(plain, matrices=Type.F16, experts_as=Type.F16)), ("quantized", quantized)]:
            write_model(folder / f"{kind}-{name}.gguf", replace(model, experts=4, experts_used=4))
    if not arguments.timing:
        for name, model in BASKET.items():
            write_model(folder / f"basket-{name}.gguf", model)
        write_llama_adapter(folder / "llama-lora.gguf")
        write_model(folder / "vision.gguf", Model("llama", Type.F32, Type.F32, reads_pictures=True))
        write_vision_tower(folder / "vision-mmproj.gguf")


if __name__ == "__main__":
    main()
