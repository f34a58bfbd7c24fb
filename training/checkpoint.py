"""Loads a standard or converted checkpoint as a transformers model with `Attention` layers, and saves it again."""

import copy
import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from training import TrainingError
from training.attention import Attention, Variant
from training.families import LAYOUTS, QKV, Tensors

Config = dict[str, Any]

DEFAULT_GATE_THRESHOLD = 0.1
VARIANT_KINDS = ("grouped", "low_rank", "linear")
AUXILIARY_SUFFIXES = (".jinja", ".json", ".model", ".txt")


class Checkpoint:
    """`model` is in f32, on the CPU. `save` writes `config`, which a caller may change."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.config = read_config(directory)
        variant = self.config.get("attention_variant") or {}
        self.family = variant.get("family", self.config.get("model_type"))
        if self.family not in LAYOUTS:
            raise TrainingError(f'"{self.family}" models cannot be uptrained; these can: {", ".join(LAYOUTS)}')
        self.layout = LAYOUTS[self.family]
        self.has_variant_qkv = bool(variant.get("kv_heads") or variant.get("kv_rank"))  # Stored as attention.<layer>.*
        self.variant = Variant(variant.get("kind") == "linear", variant.get("half_rank_from"))

        self.dtype, variant_tensors = scan_weights(directory)
        self.model = self.load_family_model()
        self.layers: dict[str, Attention] = {}  # Keyed by module path.
        for path, module in list(self.model.named_modules()):
            if hasattr(module, self.layout.qkv[0]):
                self.layers[path] = self.build_attention(
                    module, select_by_prefix(variant_tensors, f"attention.{len(self.layers)}.")
                )
                self.model.set_submodule(path, self.layers[path])
        if gates := self.config.get("head_gates"):
            layer_count, head_count = len(self.layers), self.model.config.num_attention_heads
            if list(map(len, gates)) != [head_count] * layer_count:
                raise TrainingError(f'"head_gates" must be {layer_count} lists of {head_count} numbers')
            self.set_gates(self.get_live_head_mask()[:, None])

    def load_family_model(self) -> nn.Module:
        settings = copy.deepcopy(self.config) | {"model_type": self.family, "use_cache": False}
        config = transformers.AutoConfig.for_model(**settings)
        config.update({key: 0.0 for key in config.to_dict() if key.endswith(("dropout", "pdrop"))})
        if self.variant.linear and (getattr(config, "alibi", False) or has_sliding_window(config)):
            raise TrainingError("linear attention cannot have ALiBi or a sliding window; choose another variant")
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            self.directory,
            config=config,
            dtype=torch.float32,
            attn_implementation="sdpa",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        if report["mismatched_keys"]:
            name, stored, expected = min(report["mismatched_keys"])
            raise TrainingError(
                f"{name} is {list(stored)}, but config.json implies {list(expected)}; correct the config"
            )
        replaced = self.layout.qkv if self.has_variant_qkv else ()
        if missing := [name for name in report["missing_keys"] if name.split(".")[-2] not in replaced]:
            raise TrainingError(f"{self.directory} lacks the tensor {min(missing)}; copy or convert the model again")
        if unknown := [name for name in report["unexpected_keys"] if re.match(r"(?!attention\.).*\.weight$", name)]:
            raise TrainingError(f"{self.directory} has the tensor {min(unknown)}, which its config.json does not use")
        return model

    def build_attention(self, module: nn.Module, variant_tensors: Tensors) -> Attention:
        config = self.model.config
        head_size = getattr(module, "head_dim", None) or module.head_size
        tensors = self.layout.split_qkv(module.state_dict(), head_size)
        parts = {name: norm for name, norm in module.named_children() if name in ("q_norm", "k_norm")}
        parts["o_proj"] = build_linear(tensors, "o_proj")
        for name in (*QKV, "kv_down") if "kv_down.weight" in variant_tensors else QKV:
            parts[name] = build_linear(variant_tensors if self.has_variant_qkv else tensors, name)
        scale = getattr(module, "scaling", head_size**-0.5)
        return Attention(parts, config.num_attention_heads, scale, not getattr(config, "alibi", False), self.variant)

    def get_live_head_mask(self) -> Tensor:
        """Returns a [layers, heads] mask that is true where the gate in `config` reaches the threshold."""
        threshold = self.config.get("head_gate_threshold")
        gates = torch.tensor(self.config["head_gates"], dtype=torch.float64)
        return gates >= (DEFAULT_GATE_THRESHOLD if threshold is None else threshold)

    def set_gates(self, gates: Tensor) -> None:
        """`gates` is [layers, batch or 1, heads]."""
        for layer, layer_gates in zip(self.layers.values(), gates, strict=True):
            layer.gates = layer_gates

    def save(self, state: Tensors, directory: Path) -> None:
        """Writes `state`, the model's full state dict, into an empty directory, in the source's layout and dtype."""
        tensors = dict(state)
        if self.model.config.tie_word_embeddings:
            del tensors["lm_head.weight"]
        for index, (path, layer) in enumerate(self.layers.items()):
            parts = {name: tensors.pop(f"{path}.{name}") for name in select_by_prefix(state, f"{path}.")}
            if self.config.get("head_gates"):  # transformers ignores gates, so zero the pruned heads' columns.
                live_columns = self.get_live_head_mask()[index].repeat_interleave(layer.head_size)
                parts["o_proj.weight"] = parts["o_proj.weight"] * live_columns
            if self.has_variant_qkv:
                variant_names = [name for name in parts if name.startswith((*QKV, "kv_down"))]
                tensors |= {f"attention.{index}.{name}": parts.pop(name) for name in variant_names}
            tensors |= {f"{path}.{name}": part for name, part in self.layout.fuse_qkv(parts, layer.head_size).items()}

        for file in self.directory.iterdir():
            if file.suffix in AUXILIARY_SUFFIXES and not file.name.endswith(".index.json"):
                shutil.copyfile(file, directory / file.name)
        (directory / "config.json").write_text(json.dumps(self.config, indent=2) + "\n")
        tensors = {name: tensor.to(self.dtype).contiguous() for name, tensor in tensors.items()}
        save_file(tensors, directory / "model.safetensors", {"format": "pt"})
        shutil.copymode(directory / "config.json", directory / "model.safetensors")


def read_config(directory: Path) -> Config:
    if not (directory / "config.json").is_file():
        raise TrainingError(
            f"{directory} has no config.json; `rankwise download ID` prints the directory of a hub model"
        )
    if (directory / "rankwise-shards.json").exists():
        raise TrainingError(f"{directory} is sharded; run `rankwise merge` first")
    config = json.loads((directory / "config.json").read_bytes())
    variant = config.get("attention_variant")
    if variant and (variant.get("version") != 1 or variant.get("kind") not in VARIANT_KINDS):
        raise TrainingError(
            f"the attention variant {json.dumps(variant)} is unknown; use the recipe of a newer rankwise"
        )
    if config.get("quantization_config"):
        raise TrainingError(f"{directory} is quantized; use the unquantized checkpoint")
    return config


def has_sliding_window(config: transformers.PreTrainedConfig) -> bool:
    if config.model_type in ("mistral", "phi3"):
        return config.sliding_window is not None and config.sliding_window < config.max_position_embeddings
    return "sliding_attention" in (getattr(config, "layer_types", None) or ())


def scan_weights(directory: Path) -> tuple[torch.dtype, Tensors]:
    """Returns the dtype of the largest matrix, and the variant's `attention.*` tensors."""
    files = {"model.safetensors"}
    if (
        not (directory / "model.safetensors").exists()
        and (index := directory / "model.safetensors.index.json").exists()
    ):
        files = set(json.loads(index.read_bytes())["weight_map"].values())
    mapped: Tensors = {}
    for file in files:
        with safe_open(directory / file, "pt") as stored:
            mapped |= {name: stored.get_tensor(name) for name in stored.offset_keys()}
    largest = max((tensor for tensor in mapped.values() if tensor.dim() == 2), key=torch.numel)
    return largest.dtype, {name: tensor for name, tensor in mapped.items() if name.startswith("attention.")}


def select_by_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def build_linear(tensors: Tensors, name: str) -> nn.Linear:
    stored = select_by_prefix(tensors, f"{name}.")
    if "weight" not in stored:
        raise TrainingError(f"an attention layer lacks the tensor {name}.weight; convert the model again")
    output_count, input_count = stored["weight"].shape
    linear = nn.utils.skip_init(nn.Linear, input_count, output_count, bias="bias" in stored)
    linear.load_state_dict(stored)
    return linear
