"""Converts a checkpoint for the llama.cpp baselines."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from safetensors import safe_open

TokenizerWriter = Callable[[Any, Path, dict[str, Any]], None]


def read_tensors(directory: Path) -> Iterator[tuple[str, np.ndarray]]:
    for path in sorted(directory.glob("*.safetensors")):
        with safe_open(path, "numpy") as file:
            for name in file.offset_keys():
                yield name, file.get_tensor(name)


def write_no_tokenizer(writer: Any, _directory: Path, _config: dict[str, Any]) -> None:
    writer.add_tokenizer_model("none")


def get_head_size(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


@contextmanager
def open_llama_writer(path: Path, config: dict[str, Any]) -> Iterator[Any]:
    """Yields a writer with the hyperparameters of `config`, to which the caller adds the tokenizer and the tensors."""
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(get_head_size(config))
    writer.add_value_length(get_head_size(config))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_freq_base(config.get("rope_parameters", config).get("rope_theta", 1e4))
    writer.add_vocab_size(config["vocab_size"])
    if "num_local_experts" in config:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(directory: Path, path: Path, write_tokenizer: TokenizerWriter = write_no_tokenizer) -> None:
    """Converts a Llama checkpoint without RoPE scaling or biases to a bf16 GGUF file."""
    config = json.loads((directory / "config.json").read_text())
    with open_llama_writer(path, config) as writer:
        write_tokenizer(writer, directory, config)
        add_checkpoint_tensors(writer, directory, config)


def add_checkpoint_tensors(writer: Any, directory: Path, config: dict[str, Any]) -> None:
    head_size = get_head_size(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in read_tensors(directory):
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates adjacent pairs, not halves.
            values = values.reshape(-1, 2, head_size // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        if values.ndim == 1:
            writer.add_tensor(gguf_name, values.astype(np.float32))
        else:
            stored_bytes = values.astype(ml_dtypes.bfloat16).view(np.uint8)
            writer.add_tensor(gguf_name, stored_bytes, raw_dtype=gguf.GGMLQuantizationType.BF16)
