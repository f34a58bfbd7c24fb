"""Makes the tiny Qwen3.5 checkpoints, in the layout that generate.py describes. Run that script first."""

import copy
import itertools
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from generate import HERE, VOCAB_SIZE, Settings, get_model_class, make_config
from generate_moe import compute_logits, is_insensitive_to_noise
from safetensors.torch import save
from transformers import AutoConfig

HIDDEN_SIZE = 24
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
VISION |= {"num_position_embeddings": 4, "out_hidden_size": HIDDEN_SIZE}
COMMON = {
    "vocab_size": VOCAB_SIZE,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [1, 1, 0]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
}
MOE = make_config("qwen3_5_moe_text", HIDDEN_SIZE, 3, 1, 72, **COMMON, num_experts=4, num_experts_per_tok=2)
MOE |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 72}
DENSE = make_config("qwen3_5_text", HIDDEN_SIZE, 4, 2, 72, **COMMON, num_hidden_layers=3, attention_bias=True)

ALL_CONFIGS = {
    "qwen3.5": {
        "model_type": "qwen3_5",
        "text_config": DENSE | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
        "vision_config": VISION,
    },
    "qwen3.5-moe": {
        "model_type": "qwen3_5_moe",
        "text_config": MOE | {"full_attention_interval": 2},
        "vision_config": VISION,
    },
    # It stores each expert separately, as quantized checkpoints do.
    "qwen3.5-moe-text": MOE | {"full_attention_interval": 2, "linear_conv_kernel_dim": 3, "tie_word_embeddings": True},
}


def make_random_tensors(model: Any) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape)
        if name.endswith("embed_tokens.weight"):
            tensors[name] = values.bfloat16()
        elif name.endswith("A_log"):  # The output of a head that retains few tokens may be near zero before its norm.
            tensors[name] = values - 3
        elif name.endswith("linear_attn.norm.weight"):
            tensors[name] = 1 + 0.3 * values
        else:
            tensors[name] = (values * (0.3 if values.dim() == 1 else 0.6 * values.shape[-1] ** -0.5)).bfloat16()
    return tensors


def unstack_experts(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in sorted(tensors.keys() - result.keys()):
        prefix, module = name.rsplit(".", 1)
        modules = ["gate_proj", "up_proj"] if module == "gate_up_proj" else [module]
        for index, matrix in enumerate(tensors[name]):
            for part_name, part in zip(modules, matrix.chunk(len(modules)), strict=True):
                result[f"{prefix}.{index}.{part_name}.weight"] = part.clone()
    return result


def write_checkpoint(directory: Path, config: Settings, tokens: torch.Tensor) -> None:
    model_config = AutoConfig.for_model(**copy.deepcopy(config))
    model = get_model_class(config).from_config(model_config, dtype=torch.float64, experts_implementation="eager")
    for seed in itertools.count():
        torch.manual_seed(seed)
        tensors = make_random_tensors(model.eval())
        state = {name: tensor.double() for name, tensor in tensors.items()}
        state.setdefault("lm_head.weight", state.get("model.embed_tokens.weight"))
        if is_insensitive_to_noise(model, state, tokens):
            break
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    (directory / "plain.json").write_text(json.dumps(config) + "\n")
    np.save(directory / "plain.npy", compute_logits(model, state, tokens).float().numpy())
    tensors = tensors if "text_config" in config else unstack_experts(tensors)
    tensors["mtp.norm.weight"] = torch.ones(HIDDEN_SIZE).bfloat16()  # Part of a multi-token prediction layer.
    (directory / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))


def main() -> None:
    torch.set_grad_enabled(False)
    tokens = torch.tensor([json.loads(f"[{(HERE / 'tokens.txt').read_text()}]")])
    for name, config in ALL_CONFIGS.items():
        write_checkpoint(HERE / name, config, tokens)


if __name__ == "__main__":
    main()
