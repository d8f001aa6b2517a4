"""Converts a Whisper checkpoint to whisper.cpp's format, which is older than GGUF."""

import json
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
from safetensors.numpy import load_file

MAGIC, F32, F16 = 0x67676D6C, 0, 1
TOWER = ["d_model", "{}_attention_heads", "{}_layers"]
# Applied in this order, so that a longer name goes before its part.
RENAMES = {
    "model.": "",
    "layers.": "blocks.",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "encoder.layer_norm": "encoder.ln_post",
    "final_layer_norm": "mlp_ln",
    "layer_norm": "ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def write_integers(file: BinaryIO, *values: int) -> None:
    file.write(struct.pack(f"<{len(values)}i", *values))


def write_vocabulary(file: BinaryIO, ids: dict[str, int]) -> None:
    # GPT-2 spells a printable byte as itself, and numbers the others from U+0100.
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}
    write_integers(file, len(ids))
    for token in sorted(ids, key=ids.__getitem__):
        write_integers(file, len(token))
        file.write(bytes(byte_of[letter] for letter in token))


def write_tensor(file: BinaryIO, name: str, values: np.ndarray) -> None:
    for old, new in RENAMES.items():
        name = name.replace(old, new)
    is_half = values.ndim > 1 and "positional" not in name
    if ".conv" in name and name.endswith(".bias"):
        values = values[:, None]
    write_integers(file, values.ndim, len(name), F16 if is_half else F32, *reversed(values.shape))
    file.write(name.encode() + values.astype("<f2" if is_half else "<f4").tobytes())


def convert(checkpoint: Path, target: Path) -> None:
    names = ["config", "preprocessor_config", "vocab"]
    config, audio, ids = (json.loads((checkpoint / f"{name}.json").read_text()) for name in names)
    encoder, decoder = ([config[key.format(tower)] for key in TOWER] for tower in ["encoder", "decoder"])
    filters = np.array(audio["mel_filters"], "<f4")
    with target.open("wb") as file:
        write_integers(file, MAGIC, config["vocab_size"], config["max_source_positions"], *encoder)
        write_integers(file, config["max_target_positions"], *decoder, config["num_mel_bins"], F16, *filters.shape)
        file.write(filters.tobytes())
        write_vocabulary(file, ids)
        for name, values in load_file(checkpoint / "model.safetensors").items():
            write_tensor(file, name, values)
