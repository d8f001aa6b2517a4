"""Tiny models of the families that are more than a Llama: recurrent and hybrid layers, MLA, and ALiBi.

Each has one layer of every kind that its family mixes.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from writer import CONTEXT, HEAD, SUPER_BLOCKS, VOCABULARY, Model, Writer

Keys = dict[str, int | float | list[int]]
WIDTH, INNER, HEADS, KV_HEADS = Model.width, 96, 4, 2
# The taps of a short convolution, and the width of a recurrent state and of a low-rank projection.
TAPS, STATE, RANK = 4, Model.state, 32


class Family(Writer):
    """Names are those of the current layer. Shapes are outermost first."""

    def __init__(self, path: Path, model: Model, keys: Keys, layers: int = 2, output_norm: str = "output_norm") -> None:
        super().__init__(path, model.architecture)
        self.model, self.prefix, file = model, "", self.file
        common: Keys = {"context_length": CONTEXT, "embedding_length": model.width, "block_count": layers}
        common |= {"feed_forward_length": model.feed_forward, "rope.freq_base": 5000.0}
        common |= {"attention.layer_norm_rms_epsilon": 1e-6, "attention.layer_norm_epsilon": 1e-5}
        for key, value in (common | keys).items():
            add = {int: file.add_uint32, float: file.add_float32, list: file.add_array}[type(value)]
            add(f"{model.architecture}.{key}", value)
        self.vocabulary()
        self.matrix("token_embd.weight", VOCABULARY, model.width, model.matrices, model.width**0.5)
        self.linear("output", VOCABULARY, model.width)
        self.norms(output_norm)

    def layer(self, index: int, *norms: str) -> None:
        self.prefix = f"blk.{index}."
        self.norms(*norms)

    def values(self, name: str, *shape: int, low: float = -0.3, high: float = 0.3) -> None:
        self.file.add_tensor(self.prefix + name, self.random.uniform(low, high, shape).astype(np.float32))

    def norms(self, *names: str, shape: tuple[int, ...] = ()) -> None:
        for name in names:
            self.values(f"{name}.weight", *(shape or (self.model.width,)), low=0.7, high=1.4)

    def biases(self, *names: str, length: int = 0) -> None:
        for name in names:
            self.values(f"{name}.bias", length or self.model.width)

    def linear(self, name: str, *shape: int, stored_as: Type | None = None) -> None:
        stored_as = self.model.matrices if stored_as is None else stored_as
        if stored_as in SUPER_BLOCKS and shape[-1] % 256:
            stored_as = Type.Q8_0
        self.file.add_tensor(f"{self.prefix}{name}.weight", self.encoded(shape, stored_as), raw_dtype=stored_as)

    def decays(self, *shape: int) -> None:
        """Slow enough that the state still holds the prompt while decoding."""
        self.values("ssm_a", *shape, low=-0.3, high=-0.02)

    def attention(self, heads: int = HEADS, is_normed: bool = False, is_gated: bool = False) -> None:
        for name, count in [("q", heads * (1 + is_gated)), ("k", KV_HEADS), ("v", KV_HEADS)]:
            self.linear(f"attn_{name}", count * self.model.head, self.model.width)
        self.linear("attn_output", self.model.width, heads * self.model.head)
        if is_normed:
            self.norms("attn_q_norm", "attn_k_norm", shape=(self.model.head,))

    def latent_attention(self) -> None:
        """All but the queries."""
        self.norms("attn_kv_a_norm", shape=(self.model.latent,))
        self.linear("attn_kv_a_mqa", self.model.latent + self.model.rotated, self.model.width)
        self.linear("attn_k_b", HEADS, self.model.latent, self.model.head - self.model.rotated)
        self.linear("attn_v_b", HEADS, self.model.head, self.model.latent)
        self.linear("attn_output", self.model.width, HEADS * self.model.head)

    def feed_forward(self, suffix: str = "", *experts: int, is_gated: bool = True) -> None:
        stored_as = self.model.experts_as if experts else None
        for name in ["gate", "up"] if is_gated else ["up"]:
            self.linear(f"ffn_{name}{suffix}", *experts, self.model.feed_forward, self.model.width, stored_as=stored_as)
        self.linear(f"ffn_down{suffix}", *experts, self.model.width, self.model.feed_forward, stored_as=stored_as)

    def moe(self, has_bias: bool = True) -> None:
        self.linear("ffn_gate_inp", self.model.experts, self.model.width, stored_as=Type.F32)
        self.feed_forward("_exps", self.model.experts)
        self.feed_forward("_shexp")
        if has_bias:
            self.biases("exp_probs_b", length=self.model.experts)

    def mamba2(self) -> None:
        inner, heads, groups = mamba2_sizes(self.model)
        convolved = inner + 2 * groups * self.model.state
        self.linear("ssm_in", inner + convolved + heads, self.model.width)
        self.linear("ssm_conv1d", convolved, TAPS, stored_as=Type.F32)
        self.biases("ssm_conv1d", length=convolved)
        self.biases("ssm_dt", length=heads)
        self.decays(heads, 1)
        self.values("ssm_d", heads, 1)
        self.norms("ssm_norm", shape=(groups, inner // groups))
        self.linear("ssm_out", self.model.width, inner)


def head_keys(model: Model, kv_heads: int | list[int], heads: int = HEADS) -> Keys:
    given: Keys = {"head_count": heads, "head_count_kv": kv_heads, "key_length": model.head, "value_length": model.head}
    return {f"attention.{name}": value for name, value in given.items()}


def ssm_keys(model: Model, inner: int, heads: int, groups: int) -> Keys:
    given = {"conv_kernel": TAPS, "state_size": model.state, "inner_size": inner, "time_step_rank": heads}
    return {f"ssm.{name}": value for name, value in (given | {"group_count": groups}).items()}


def moe_keys(model: Model) -> Keys:
    given: Keys = {"count": model.experts, "used_count": model.experts_used, "feed_forward_length": model.feed_forward}
    given |= {
        "shared_count": 1,
        "shared_feed_forward_length": model.feed_forward,
        "gating_func": 2,
        "weights_scale": 1.5,
    }
    return {f"expert_{name}": value for name, value in given.items()} | {"leading_dense_block_count": 1}


def mla_keys(model: Model, kv_heads: int | list[int]) -> Keys:
    given = {"key_length_mla": model.head, "value_length_mla": model.head, "kv_lora_rank": model.latent}
    given |= {"key_length": model.latent + model.rotated, "value_length": model.latent}
    keys = head_keys(model, kv_heads) | {"rope.dimension_count": model.rotated}
    return keys | {f"attention.{name}": value for name, value in given.items()}


def mamba2_sizes(model: Model) -> tuple[int, int, int]:
    """The inner width, heads and groups of a Mamba-2 layer."""
    return 2 * model.width, 8, 2


def qwen35(path: Path, model: Model) -> Family:
    is_moe, key_heads, value_heads = model.architecture == "qwen35moe", 2, 4
    inner, convolved = value_heads * model.state, (2 * key_heads + value_heads) * model.state
    keys = (
        head_keys(model, KV_HEADS)
        | ssm_keys(model, inner, value_heads, key_heads)
        | (moe_keys(model) if is_moe else {})
    )
    sections = [model.rotated // 2 - 10, 5, 5, 0]
    keys |= {"rope.dimension_count": model.rotated, "rope.dimension_sections": sections, "full_attention_interval": 2}
    out = Family(path, model, keys)
    for layer in range(2):
        out.layer(layer, "attn_norm", "post_attention_norm")
        if is_moe:
            out.moe(has_bias=False)
            out.values("ffn_gate_inp_shexp.weight", model.width)
        else:
            out.feed_forward()
    out.attention(is_normed=True, is_gated=True)
    out.layer(0)
    for name, rows in [("attn_qkv", convolved), ("attn_gate", inner), ("ssm_beta", 4), ("ssm_alpha", 4)]:
        out.linear(name, rows, model.width)
    out.linear("ssm_conv1d", convolved, TAPS, stored_as=Type.F32)
    out.biases("ssm_dt", length=value_heads)
    out.decays(value_heads)
    out.norms("ssm_norm", shape=(model.state,))
    out.linear("ssm_out", model.width, inner)
    return out


def deepseek2(path: Path, model: Model) -> Family:
    out = Family(path, model, mla_keys(model, 1) | moe_keys(model) | {"attention.q_lora_rank": RANK})
    for layer in range(2):
        out.layer(layer, "attn_norm", "ffn_norm")
        out.linear("attn_q_a", RANK, model.width)
        out.norms("attn_q_a_norm", shape=(RANK,))
        out.linear("attn_q_b", HEADS * model.head, RANK)
        out.latent_attention()
        out.moe() if layer else out.feed_forward()
    return out


def glm4moe(path: Path, model: Model) -> Family:
    out = Family(path, model, head_keys(model, KV_HEADS) | moe_keys(model) | {"rope.dimension_count": model.rotated})
    for layer in range(2):
        out.layer(layer, "attn_norm", "post_attention_norm")
        out.attention(is_normed=True)
        out.biases("attn_q", length=HEADS * HEAD)
        out.biases("attn_k", "attn_v", length=KV_HEADS * HEAD)
        out.moe() if layer else out.feed_forward()
    return out


def kimi_linear(path: Path, model: Model) -> Family:
    out = Family(
        path, model, mla_keys(model, [0, 1]) | moe_keys(model) | {"ssm.conv_kernel": TAPS, "kda.head_dim": STATE}
    )
    inner = HEADS * STATE
    out.layer(0, "attn_norm", "ffn_norm")
    for name in "qkv":
        out.linear(f"attn_{name}", inner, WIDTH)
        out.linear(f"ssm_conv1d_{name}", inner, 1, TAPS, stored_as=Type.F32)
    for name in "fg":
        out.linear(f"ssm_{name}_a", STATE, WIDTH)
        out.linear(f"ssm_{name}_b", inner, STATE)
    out.linear("ssm_beta", HEADS, WIDTH)
    out.biases("ssm_dt", length=inner)
    out.decays(HEADS, 1)
    out.norms("ssm_norm", shape=(STATE,))
    out.linear("attn_output", WIDTH, inner)
    out.feed_forward()
    out.layer(1, "attn_norm", "ffn_norm")
    out.linear("attn_q", HEADS * HEAD, WIDTH)
    out.latent_attention()
    out.moe()
    return out


def lfm2(path: Path, model: Model) -> Family:
    heads = model.width // model.head
    out = Family(
        path, model, head_keys(model, [0, KV_HEADS], heads) | {"shortconv.l_cache": 3}, output_norm="token_embd_norm"
    )
    out.layer(0, "attn_norm", "ffn_norm")
    out.linear("shortconv.in_proj", 3 * model.width, model.width)
    out.linear("shortconv.conv", model.width, 3, stored_as=Type.F32)
    out.linear("shortconv.out_proj", model.width, model.width)
    out.feed_forward()
    out.layer(1, "attn_norm", "ffn_norm")
    out.attention(heads, is_normed=True)
    out.feed_forward()
    return out


def granite_hybrid(path: Path, model: Model) -> Family:
    out = Family(
        path, model, head_keys(model, [0, KV_HEADS]) | ssm_keys(model, *mamba2_sizes(model)) | {"residual_scale": 0.7}
    )
    for layer, mixer in enumerate([out.mamba2, out.attention]):
        out.layer(layer, "attn_norm", "ffn_norm")
        mixer()
        out.feed_forward()
    return out


def nemotron_h(path: Path, model: Model) -> Family:
    keys = (
        head_keys(model, [0, KV_HEADS, 0])
        | ssm_keys(model, *mamba2_sizes(model))
        | {"feed_forward_length": [0, 0, INNER]}
    )
    # Without this key, b7423 divides by the count of experts.
    out = Family(path, model, keys | {"expert_feed_forward_length": INNER}, layers=3)
    for layer, only_part in enumerate([out.mamba2, out.attention, lambda: out.feed_forward(is_gated=False)]):
        out.layer(layer, "attn_norm")
        only_part()
    return out


def mamba(path: Path, model: Model) -> Family:
    inner = 2 * WIDTH
    out = Family(path, model, {"attention.head_count": 0} | ssm_keys(model, inner, RANK, 0))
    for layer in range(2):
        out.layer(layer, "attn_norm")
        out.linear("ssm_in", 2 * inner, WIDTH)
        out.linear("ssm_conv1d", inner, TAPS, stored_as=Type.F32)
        out.linear("ssm_x", RANK + 2 * STATE, inner)
        out.linear("ssm_dt", inner, RANK)
        out.biases("ssm_conv1d", "ssm_dt", length=inner)
        out.decays(inner, STATE)
        out.values("ssm_d", inner)
        out.linear("ssm_out", WIDTH, inner)
    return out


def rwkv6_layer(out: Family) -> None:
    out.linear("time_mix_w1", 5 * RANK, WIDTH, stored_as=Type.F32)
    out.values("time_mix_w2.weight", 5, WIDTH, RANK, low=-0.05, high=0.05)
    out.values("time_mix_lerp_fused.weight", 5, 1, 1, WIDTH, low=0, high=1)
    for name in ["time_mix_lerp_x", "channel_mix_lerp_r"]:
        out.values(f"{name}.weight", WIDTH, low=0, high=1)
    out.values("time_mix_first.weight", WIDTH // HEAD, HEAD)
    out.values("time_mix_decay.weight", WIDTH, low=-4, high=-1)
    out.linear("time_mix_decay_w1", RANK, WIDTH, stored_as=Type.F32)
    out.linear("time_mix_decay_w2", WIDTH, RANK, stored_as=Type.F32)
    for name in ["time_mix_gate", "channel_mix_receptance"]:
        out.linear(name, WIDTH, WIDTH)


def rwkv7_layer(out: Family) -> None:
    for name in "wavg":
        out.linear(f"time_mix_{name}1", RANK, WIDTH, stored_as=Type.F32)
        out.linear(f"time_mix_{name}2", WIDTH, RANK, stored_as=Type.F32)
    for name in ["w0", "a0", "v0", "k_k", "k_a", "r_k"]:
        out.values(f"time_mix_{name}.weight", WIDTH)
    out.values("time_mix_lerp_fused.weight", 6, 1, 1, WIDTH, low=0, high=1)


def rwkv(path: Path, model: Model) -> Family:
    keys: Keys = {"attention.head_count": 0, "wkv.head_size": HEAD}
    keys |= {f"time_{name}_extra_dim": RANK for name in ["mix", "decay"]}
    keys |= {f"attention.{name}_lora_rank": RANK for name in ["decay", "iclr", "value_residual_mix", "gate"]}
    out = Family(path, model, keys)
    out.norms("token_embd_norm")
    out.biases("token_embd_norm", "output_norm")
    for layer in range(2):
        norms = ["attn_norm", "attn_norm_2", "time_mix_ln"]
        out.layer(layer, *norms)
        out.biases(*norms)
        for name in ["key", "value", "receptance", "output"]:
            out.linear(f"time_mix_{name}", WIDTH, WIDTH)
        out.values("channel_mix_lerp_k.weight", WIDTH, low=0, high=1)
        out.linear("channel_mix_key", INNER, WIDTH)
        out.linear("channel_mix_value", WIDTH, INNER)
        {"rwkv6": rwkv6_layer, "rwkv7": rwkv7_layer}[model.architecture](out)
    return out


def bloom(path: Path, model: Model) -> Family:
    """It has ALiBi in place of rope."""
    out = Family(path, model, {"attention.head_count": HEADS})
    out.norms("token_embd_norm")
    out.biases("token_embd_norm", "output_norm")
    for layer in range(2):
        out.layer(layer, "attn_norm", "ffn_norm")
        out.linear("attn_qkv", 3 * WIDTH, WIDTH)
        out.linear("attn_output", WIDTH, WIDTH)
        out.feed_forward(is_gated=False)
        out.biases("attn_norm", "ffn_norm", "attn_output", "ffn_down")
        out.biases("attn_qkv", length=3 * WIDTH)
        out.biases("ffn_up", length=INNER)
    return out


FAMILIES: dict[str, Callable[[Path, Model], Family]] = {
    "qwen35": qwen35,
    "qwen35moe": qwen35,
    "deepseek2": deepseek2,
    "glm4moe": glm4moe,
    "kimi-linear": kimi_linear,
    "lfm2": lfm2,
    "granitehybrid": granite_hybrid,
    "nemotron_h": nemotron_h,
    "mamba": mamba,
    "rwkv6": rwkv,
    "rwkv7": rwkv,
    "bloom": bloom,
}
