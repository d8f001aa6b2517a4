"""Writes GGUF files of real shapes with random weights, at the speed of the disk and with the standard library alone."""

import math
import random
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

ALIGNMENT = 32
# Each type's id, and the values in a block.
TYPES = {"F32": (0, 1), "Q8_0": (8, 32), "Q4_K": (12, 256), "Q6_K": (14, 256)}
# A tensor repeats this many blocks. It is a prime, so that rows differ.
DISTINCT_BLOCKS = 32749


@dataclass(frozen=True)
class Model:
    matrices: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    vocabulary: int
    head: int = 128
    experts: int = 0
    experts_used: int = 0

    @property
    def architecture(self) -> str:
        return "qwen3moe" if self.experts else "llama"


class Tensor(NamedTuple):
    name: str
    stored_as: str
    # The length of a row comes first.
    shape: tuple[int, ...]

    def blocks(self) -> list[bytes]:
        if len(self.shape) == 1:
            return [struct.pack("<f", 1)]
        return random_blocks(self.stored_as, 1 if self.name == "token_embd" else self.shape[0] ** -0.5)

    def size(self) -> int:
        return math.prod(self.shape) // TYPES[self.stored_as][1] * len(self.blocks()[0])


@cache
def random_blocks(stored_as: str, deviation: float) -> list[bytes]:
    """Random codes under fixed scales, for values around zero."""
    draw = random.Random(0)

    def block() -> bytes:
        if stored_as == "Q8_0":
            return struct.pack("<e", deviation / 74) + draw.randbytes(32)
        if stored_as == "Q4_K":
            # All eight scales and minimums are 15.
            step = deviation / 4.6 / 15
            return struct.pack("<2e", step, 7.5 * step) + bytes([15] * 8 + [255] * 4) + draw.randbytes(128)
        if stored_as == "Q6_K":
            return draw.randbytes(192) + bytes([1, 255] * 8) + struct.pack("<e", deviation / 18.5)
        return struct.pack("<f", draw.gauss(0, deviation))

    return [block() for _ in range(DISTINCT_BLOCKS)]


def tensors(model: Model) -> Iterator[Tensor]:
    width, usual = model.width, model.matrices
    # As in a Q4_K_M file, the output and half of two kinds of matrix are finer.
    finer = "Q6_K" if usual == "Q4_K" else usual
    yield Tensor("token_embd", usual, (width, model.vocabulary))
    yield Tensor("output_norm", "F32", (width,))
    yield Tensor("output", finer, (width, model.vocabulary))
    suffix, stack = ("_exps", (model.experts,)) if model.experts else ("", ())
    for layer in range(model.layers):
        sometimes_finer = finer if layer % 2 else usual
        own = [
            Tensor("attn_norm", "F32", (width,)),
            Tensor("attn_q", usual, (width, model.heads * model.head)),
            Tensor("attn_k", usual, (width, model.kv_heads * model.head)),
            Tensor("attn_v", sometimes_finer, (width, model.kv_heads * model.head)),
            Tensor("attn_output", usual, (model.heads * model.head, width)),
            Tensor("ffn_norm", "F32", (width,)),
            Tensor(f"ffn_gate{suffix}", usual, (width, model.feed_forward, *stack)),
            Tensor(f"ffn_up{suffix}", usual, (width, model.feed_forward, *stack)),
            Tensor(f"ffn_down{suffix}", sometimes_finer, (model.feed_forward, width, *stack)),
        ]
        if model.experts:
            own += [Tensor(name, "F32", (model.head,)) for name in ("attn_q_norm", "attn_k_norm")]
            own.append(Tensor("ffn_gate_inp", "F32", (width, model.experts)))
        yield from (tensor._replace(name=f"blk.{layer}.{tensor.name}") for tensor in own)


def metadata(model: Model) -> dict[str, str | int | float]:
    own: dict[str, int | float] = {
        "vocab_size": model.vocabulary,
        "context_length": 131072,
        "block_count": model.layers,
        "embedding_length": model.width,
        "feed_forward_length": model.feed_forward,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head,
        "attention.value_length": model.head,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500000.0,
    }
    if model.experts:
        own["expert_count"], own["expert_used_count"] = model.experts, model.experts_used
        own["expert_feed_forward_length"] = model.feed_forward
    named = {f"{model.architecture}.{key}": value for key, value in own.items()}
    return {"general.architecture": model.architecture, "tokenizer.ggml.model": "no_vocab", **named}


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def typed(value: str | float) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    return struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)


def write(path: Path, model: Model) -> None:
    listed, pairs, offset = list(tensors(model)), metadata(model), 0
    header = struct.pack("<4sIQQ", b"GGUF", 3, len(listed), len(pairs))
    header += b"".join(text(key) + typed(value) for key, value in pairs.items())
    for tensor in listed:
        header += text(f"{tensor.name}.weight")
        rank, type_id = len(tensor.shape), TYPES[tensor.stored_as][0]
        header += struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, type_id, offset)
        offset += tensor.size() + -tensor.size() % ALIGNMENT
    with path.open("wb") as file:
        file.write(header + bytes(-len(header) % ALIGNMENT))
        for index, tensor in enumerate(listed):
            blocks, size = tensor.blocks(), tensor.size()
            start = 101 * index % len(blocks)
            cycle = b"".join(blocks[start:] + blocks[:start])
            for written in range(0, size, len(cycle)):
                file.write(cycle[: size - written])
            file.write(bytes(-size % ALIGNMENT))


def bytes_per_token(model: Model) -> int:
    """The weights that a model without experts reads to generate a token."""
    return sum(tensor.size() for tensor in tensors(model) if tensor.name != "token_embd")
