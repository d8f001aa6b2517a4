"""What the writers of models share."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

CONTEXT, VOCABULARY, HEAD = 1024, 333, 64
# The F16 numbers that start a block of 256 values, in proportion: its scale, and any that centres the values.
SUPER_BLOCKS = {Type.Q4_K: [1, 7.5], Type.IQ3_S: [1], Type.IQ3_XXS: [1], Type.IQ2_XS: [1]}


@dataclass(frozen=True)
class Model:
    architecture: str
    matrices: Type
    experts_as: Type
    width: int = 128
    feed_forward: int = 160
    heads: int = 4
    head: int = HEAD
    # The width of a recurrent state; MLA's compressed keys and values; and the part of a key that is rotated.
    state: int = 32
    latent: int = 96
    rotated: int = 32
    layers: int = 2
    experts: int = 8
    experts_used: int = 2
    # Drawing every expert afresh would take minutes at full size.
    distinct_experts: int = 8
    reads_pictures: bool = False


class Writer:
    def __init__(self, path: Path, architecture: str) -> None:
        self.file = gguf.GGUFWriter(path, architecture)
        self.random = np.random.default_rng(0)

    def encoded(self, shape: tuple[int, ...], stored_as: Type, gain: float = 1) -> np.ndarray:
        spread = gain / shape[-1] ** 0.5
        if stored_as in SUPER_BLOCKS:
            return self.super_blocks(int(np.prod(shape)) // 256, stored_as, spread).reshape(*shape[:-1], -1)
        return np.asarray(gguf.quantize(self.random.standard_normal(shape, np.float32) * np.float32(spread), stored_as))

    def super_blocks(self, count: int, stored_as: Type, spread: float) -> np.ndarray:
        """The package cannot quantize to these types, so the codes are drawn, and the scale is fitted to them."""
        blocks = self.random.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[stored_as][1]), np.uint8)
        factors = np.array(SUPER_BLOCKS[stored_as], np.float32)
        blocks[:, : 2 * len(factors)] = factors.astype(np.float16).view(np.uint8)
        factors *= spread / gguf.dequantize(blocks, stored_as).std()
        blocks[:, : 2 * len(factors)] = factors.astype(np.float16).view(np.uint8)
        return blocks

    def matrix(self, name: str, rows: int, columns: int, stored_as: Type, gain: float = 1) -> None:
        self.file.add_tensor(name, self.encoded((rows, columns), stored_as, gain), raw_dtype=stored_as)

    def experts(self, name: str, model: Model, rows: int, columns: int) -> None:
        distinct = self.encoded((model.distinct_experts, rows, columns), model.experts_as)
        self.file.add_tensor(name, distinct[np.arange(model.experts) % len(distinct)], raw_dtype=model.experts_as)

    def gain(self, name: str, length: int) -> None:
        self.file.add_tensor(name, self.random.uniform(0.7, 1.4, length).astype(np.float32))

    def bias(self, name: str, *shape: int, spread: float = 0.2) -> None:
        self.file.add_tensor(name, self.random.normal(0, spread, shape).astype(np.float32))

    def vocabulary(self, spells_any_text: bool = False) -> None:
        # Enough to spell the tests' prompts, and by default nothing that could decode to broken UTF-8.
        control, letters = ["<unk>", "<s>", "</s>"], range(256) if spells_any_text else b"\n"
        tokens = control + [f"<0x{byte:02X}>" for byte in letters] + ["\u2581", "w"]
        special = [gguf.TokenType.UNKNOWN] + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.BYTE] * len(letters)
        self.file.add_tokenizer_model("llama")
        self.file.add_token_list(tokens + [f"\u2581w{token}" for token in range(len(tokens), VOCABULARY)])
        self.file.add_token_types(special + [gguf.TokenType.NORMAL] * (VOCABULARY - len(special)))


def finish(file: gguf.GGUFWriter) -> None:
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
