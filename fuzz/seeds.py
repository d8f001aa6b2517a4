"""Writes the smallest models that run into a folder, as the start of the `gguf` target's corpus."""

import sys
from pathlib import Path

import gguf
import numpy as np

MATRICES = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
TOKENS = ["<unk>", "<s>", "</s>", "<0x0A>", "a", "b", "ab", "▁a"]


def write(path: Path, architecture: str, tokenizer: str, scaling: str) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_custom_alignment(8)
    writer.add_block_count(1)
    writer.add_context_length(16)
    writer.add_embedding_length(2)
    writer.add_feed_forward_length(2)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_key_length(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_sliding_window(3)
    writer.add_rope_dimension_count(2)
    writer.add_rope_scaling_type(gguf.RopeScalingType(scaling))
    writer.add_rope_scaling_factor(2)
    writer.add_rope_scaling_orig_ctx_len(8)
    writer.add_tokenizer_model(tokenizer)
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([2, 3, 3, 6, 1, 1, 4, 1])
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(2)
    writer.add_chat_template("{% for m in messages %}{{ m.content }}{% endfor %}")

    norms = ["attn_norm", "ffn_norm"] + (["attn_q_norm", "attn_k_norm"] if architecture == "qwen3" else [])
    divisors = ["rope_factors_short", "rope_factors_long"] if scaling == "longrope" else ["rope_freqs"]
    shapes = {"token_embd": [len(TOKENS), 2], "output_norm": [2]} | {name: [1] for name in divisors}
    shapes |= {f"blk.0.{name}": [2, 2] for name in MATRICES} | {f"blk.0.{name}": [2] for name in norms}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.ones(shape, np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for kind in [("llama", "llama", "longrope"), ("qwen2", "llama", "linear"), ("qwen3", "gpt2", "yarn")]:
        write(folder / f"{kind[0]}.gguf", *kind)
