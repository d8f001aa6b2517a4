"""Writes GGUF models with random weights, in the architectures that the plugin is tested with.

models.py FOLDER            tiny ones for the tests, each as ARCHITECTURE-{f32,f16,quantized}.gguf
models.py FOLDER --timing   two expert models that are large enough to time
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

ARCHITECTURES = ["llama", "qwen2", "qwen2vl", "qwen3", "gemma2", "gemma3", "qwen3moe", "gpt-oss", "bert"]
CONTEXT, VOCABULARY, HEAD = 1024, 333, 64


@dataclass(frozen=True)
class Model:
    architecture: str
    matrices: Type
    experts_as: Type
    width: int = 128
    feed_forward: int = 160
    heads: int = 4
    layers: int = 2
    experts: int = 8
    experts_used: int = 2
    # Drawing every expert afresh would take minutes at full size.
    distinct_experts: int = 8


class Writer:
    def __init__(self, path: Path, architecture: str) -> None:
        self.file = gguf.GGUFWriter(path, architecture)
        self.random = np.random.default_rng(0)

    def encoded(self, shape: tuple[int, ...], stored_as: Type, gain: float = 1) -> np.ndarray:
        values = self.random.standard_normal(shape, np.float32) * np.float32(gain / shape[-1] ** 0.5)
        return np.asarray(gguf.quantize(values, stored_as))

    def matrix(self, name: str, rows: int, columns: int, stored_as: Type, gain: float = 1) -> None:
        self.file.add_tensor(name, self.encoded((rows, columns), stored_as, gain), raw_dtype=stored_as)

    def experts(self, name: str, model: Model, rows: int, columns: int) -> None:
        distinct = self.encoded((model.distinct_experts, rows, columns), model.experts_as)
        self.file.add_tensor(name, distinct[np.arange(model.experts) % len(distinct)], raw_dtype=model.experts_as)

    def gain(self, name: str, length: int) -> None:
        self.file.add_tensor(name, self.random.uniform(0.7, 1.4, length).astype(np.float32))

    def bias(self, name: str, *shape: int, spread: float = 0.2) -> None:
        self.file.add_tensor(name, self.random.normal(0, spread, shape).astype(np.float32))

    def finish(self) -> None:
        self.file.write_header_to_file()
        self.file.write_kv_data_to_file()
        self.file.write_tensors_to_file()
        self.file.close()


def write_metadata(file: gguf.GGUFWriter, model: Model, kv_heads: int) -> None:
    kind = model.architecture
    file.add_context_length(CONTEXT)
    file.add_embedding_length(model.width)
    file.add_block_count(model.layers)
    file.add_feed_forward_length(model.feed_forward)
    file.add_head_count(model.heads)
    file.add_head_count_kv(kv_heads)
    file.add_key_length(HEAD)
    file.add_value_length(HEAD)
    file.add_tokenizer_model("llama")
    # Enough to spell the tests' prompts, and nothing that could decode to broken UTF-8.
    tokens = ["<unk>", "<s>", "</s>", "<0x0A>", "\u2581", "w"]
    file.add_token_list(tokens + [f"\u2581w{token}" for token in range(len(tokens), VOCABULARY)])
    special = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.CONTROL, gguf.TokenType.BYTE]
    file.add_token_types(special + [gguf.TokenType.NORMAL] * (VOCABULARY - len(special)))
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
    if kind == "qwen2vl":
        file.add_rope_dimension_sections([8, 12, 12, 0])
    if kind == "gemma2":
        # Low enough to bite on random scores.
        file.add_attn_logit_softcapping(2.0)
        file.add_final_logit_softcapping(3.0)


def write_layer(out: Writer, model: Model, layer: str, kv_heads: int) -> None:
    kind, width, inner = model.architecture, model.width, model.feed_forward
    shapes = {"attn_q": (model.heads * HEAD, width), "attn_output": (width, model.heads * HEAD)}
    shapes |= {"attn_k": (kv_heads * HEAD, width), "attn_v": (kv_heads * HEAD, width)}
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
    if kind in ("qwen3", "qwen3moe", "gemma3"):
        out.gain(f"{layer}.attn_q_norm.weight", HEAD)
        out.gain(f"{layer}.attn_k_norm.weight", HEAD)
    if kind == "gpt-oss":
        out.bias(f"{layer}.attn_sinks.weight", model.heads, spread=2.0)
        out.bias(f"{layer}.ffn_gate_inp.bias", model.experts)


def write_model(path: Path, model: Model) -> None:
    kind, out = model.architecture, Writer(path, model.architecture)
    if kind in ("llama", "qwen2", "qwen2vl", "bert"):
        model = replace(model, width=model.heads * HEAD)
    if kind == "gemma3":
        # Only every sixth layer sees the whole context.
        model = replace(model, layers=6)
    kv_heads = model.heads if kind == "bert" else model.heads // 2
    write_metadata(out.file, model, kv_heads)
    # Embeddings are as large as what a layer adds to them, unless they double as the output matrix.
    untied = kind in ("llama", "qwen3", "qwen3moe", "gpt-oss")
    out.matrix("token_embd.weight", VOCABULARY, model.width, model.matrices, model.width**0.5 if untied else 1)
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
        out.gain("rope_freqs.weight", HEAD // 2)
    for layer in range(model.layers):
        write_layer(out, model, f"blk.{layer}", kv_heads)
    out.finish()


def write_llama_adapter(path: Path) -> None:
    out, rank, width = Writer(path, "llama"), 4, Model.heads * HEAD
    out.file.add_type(gguf.GGUFType.ADAPTER)
    out.file.add_string(gguf.Keys.Adapter.TYPE, "lora")
    out.file.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank / 2)
    for name, rows in [("blk.0.attn_q", width), ("blk.1.ffn_up", Model.feed_forward), ("output", VOCABULARY)]:
        out.matrix(f"{name}.weight.lora_a", rank, width, Type.F16)
        out.matrix(f"{name}.weight.lora_b", rows, rank, Type.F32)
    out.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--timing", action="store_true")
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    for kind in ["qwen3moe", "gpt-oss"] if arguments.timing else ARCHITECTURES:
        matrices = Type.Q4_0 if kind.startswith("qwen") else Type.Q8_0
        quantized = Model(kind, matrices, Type.MXFP4 if kind == "gpt-oss" else matrices)
        if arguments.timing:
            large = replace(quantized, width=2048, feed_forward=768, layers=3, experts=36, experts_used=4)
            write_model(folder / f"{kind}-timing.gguf", replace(large, distinct_experts=1))
            continue
        write_model(folder / f"{kind}-f32.gguf", Model(kind, Type.F32, Type.F32))
        # Coarser rounding could tip a close choice between experts, so these use them all, in each token's own order.
        for name, model in [("f16", Model(kind, Type.F16, Type.F16)), ("quantized", quantized)]:
            write_model(folder / f"{kind}-{name}.gguf", replace(model, experts=4, experts_used=4))
    if not arguments.timing:
        write_llama_adapter(folder / "llama-lora.gguf")


if __name__ == "__main__":
    main()
