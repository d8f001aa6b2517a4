"""Converts a SmolVLM checkpoint to the two GGUF files that llama-mtmd-cli takes."""

import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (lets numpy read BF16)
import numpy as np
from safetensors.numpy import load_file
from writer import finish

Json = dict[str, Any]
Tensors = dict[str, np.ndarray]


def read(checkpoint: Path, name: str) -> Json:
    return dict(json.loads((checkpoint / f"{name}.json").read_text()))


def add_tensor(file: gguf.GGUFWriter, names: gguf.TensorNameMap, name: str, values: np.ndarray) -> None:
    # The vision tower's embeddings are added to activations, so hosts want them as F32.
    is_matrix = values.ndim == 2 and ".embeddings." not in name
    target = names.get_name(name, try_suffixes=(".weight", ".bias"))
    assert target, f"GGUF has no name for {name}"
    file.add_tensor(target, values.astype(np.float16 if is_matrix else np.float32))


def add_vocabulary(file: gguf.GGUFWriter, checkpoint: Path) -> None:
    tokenizer = read(checkpoint, "tokenizer")
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types([gguf.TokenType.CONTROL if text in added else gguf.TokenType.NORMAL for text in tokens])
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(file, quiet=True)


def write_text_model(path: Path, checkpoint: Path, tensors: Tensors) -> None:
    file, config = gguf.GGUFWriter(path, "llama"), read(checkpoint, "config")["text_config"]
    file.add_block_count(config["num_hidden_layers"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_freq_base(config["rope_theta"])
    add_vocabulary(file, checkpoint)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in tensors.items():
        if "q_proj" in name or "k_proj" in name:
            # Rows that rotate together are half a head apart in a checkpoint, and neighbours in GGUF's llama.
            values = (
                values.reshape(-1, 2, config["head_dim"] // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        add_tensor(file, names, name.replace("text_model.", ""), values)
    finish(file)


def write_projector(path: Path, checkpoint: Path, tensors: Tensors) -> None:
    file, config = gguf.GGUFWriter(path, "clip"), read(checkpoint, "config")
    vision, pixels = config["vision_config"], read(checkpoint, "preprocessor_config")
    file.add_clip_has_vision_encoder(True)
    file.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    file.add_vision_projection_dim(config["text_config"]["hidden_size"])
    file.add_vision_projector_scale_factor(config["scale_factor"])
    file.add_vision_image_size(vision["image_size"])
    # One tile beside the overview. The checkpoint's own setting enlarges any picture to 16.
    file.add_vision_preproc_image_size(vision["image_size"])
    file.add_vision_patch_size(vision["patch_size"])
    file.add_vision_embedding_length(vision["hidden_size"])
    file.add_vision_feed_forward_length(vision["intermediate_size"])
    file.add_vision_block_count(vision["num_hidden_layers"])
    file.add_vision_head_count(vision["num_attention_heads"])
    file.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    file.add_vision_use_gelu(True)
    file.add_vision_image_mean(pixels["image_mean"])
    file.add_vision_image_std(pixels["image_std"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, values in tensors.items():
        add_tensor(file, names, name, values)
    finish(file)


def convert(checkpoint: Path, model: Path, projector: Path) -> None:
    tensors = load_file(checkpoint / "model.safetensors")
    vision = {name: tensors.pop(name) for name in list(tensors) if ".vision_model." in name or ".connector." in name}
    write_text_model(model, checkpoint, tensors)
    write_projector(projector, checkpoint, vision)
