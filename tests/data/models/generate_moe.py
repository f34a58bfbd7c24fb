"""Makes the tiny mixture-of-experts and Gemma 4 checkpoints, in the layout of generate.py. Run that script first.

Routing is discontinuous, so 16-bit rounding can select another expert. Each checkpoint has the first seed for which
the recorded logits are insensitive to noise of that size.
"""

import copy
import itertools
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from generate import HERE, ORIGINAL, ROW_STEP, VOCAB_SIZE, Settings, make_config
from safetensors.torch import load_file, save
from transformers import AutoConfig, AutoModelForCausalLM

NOISE = 2**-8
NOISE_TRIAL_COUNT = 12
MAX_NOISE_ERROR = 0.06

MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
DEEPSEEK = {"first_k_dense_replace": 1, "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 6.0}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 9, "hidden_size_per_layer_input": 0}
PROPORTIONAL_ROPE = {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.7, "factor": 2.0}

# Each directory's config, and the cases besides "plain".
ALL_CONFIGS: dict[str, tuple[Settings, dict[str, Settings]]] = {
    "mixtral": (
        make_config("mixtral", 24, 3, 1, 72, num_local_experts=4, num_experts_per_tok=2),
        {"window": {"sliding_window": 9}},
    ),
    "qwen3-moe": (
        make_config("qwen3_moe", 24, 4, 2, 72, head_dim=16, num_hidden_layers=4, decoder_sparse_step=2)
        | {"mlp_only_layers": [3], "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 136},
        {"normalized": {"norm_topk_prob": True}},
    ),
    "granite-moe": (
        make_config("granitemoe", 24, 3, 3, 136, num_local_experts=4, num_experts_per_tok=3, **GRANITE)
        | {"tie_word_embeddings": True, "attention_bias": True, "rms_norm_eps": 0.1},
        {},
    ),
    "deepseek-v2-moe": (
        make_config("deepseek_v2", 24, 3, 3, 72, **MLA, **DEEPSEEK, n_shared_experts=3, routed_scaling_factor=2.0),
        {"groups": {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}},
    ),
    "deepseek-v3-moe": (
        make_config("deepseek_v3", 24, 3, 3, 72, **MLA, **DEEPSEEK, n_group=4, topk_group=2)
        | {"rope_scaling": {"type": "yarn", "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0, **ORIGINAL}},
        {"unnormalized": {"norm_topk_prob": False, "routed_scaling_factor": 0.5}},
    ),
    "glm4-moe": (
        make_config("glm4_moe", 24, 4, 2, 72, head_dim=16, **DEEPSEEK, attention_bias=True, use_qk_norm=True),
        {},
    ),
    "minimax-m2": (
        make_config("minimax_m2", 24, 4, 2, 24, head_dim=16, rotary_dim=8, num_local_experts=6, num_experts_per_tok=3),
        {},
    ),
    "gpt-oss": (
        make_config("gpt_oss", 24, 6, 2, 72, head_dim=16, sliding_window=9, num_local_experts=4, num_experts_per_tok=2),
        {"clamped": {"swiglu_limit": 0.8, "swiglu_alpha": 1.2, "layer_types": ["full_attention", "sliding_attention"]}},
    ),
    "gemma4": (
        make_config("gemma4_text", 24, 6, 3, 72, **GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1)
        | {"num_hidden_layers": 3, "attention_bias": True, "final_logit_softcapping": 2.0},
        {
            "per-layer-config": {
                "global_head_dim": None,
                "num_global_key_value_heads": None,
                "per_layer_config": {"2": {"head_dim": 16, "num_key_value_heads": 1}},
                "rope_parameters": {
                    "full_attention": PROPORTIONAL_ROPE,
                    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
                },
            }
        },
    ),
    "gemma4-moe": (
        make_config("gemma4_text", 24, 4, 2, 72, **GEMMA4, enable_moe_block=True)
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 72},
        {},
    ),
}


def make_model(config: Settings) -> Any:
    model_config = AutoConfig.for_model(**copy.deepcopy(config))
    return AutoModelForCausalLM.from_config(model_config, dtype=torch.float64, experts_implementation="eager").eval()


def randomize_weights(model: Any) -> None:
    """Gives every tensor values that bf16 represents exactly."""
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape)
        is_factor = name.endswith(("weight", "scale", "scalar"))
        values = 0.3 * values + is_factor if tensor.dim() == 1 else 1.2 * tensor.shape[-1] ** -0.5 * values
        tensor.copy_(values.bfloat16())


def compute_logits(model: Any, tensors: dict[str, torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
    model.load_state_dict(tensors)
    return model(tokens, use_cache=False).logits[0, ROW_STEP - 1 :: ROW_STEP]


def is_insensitive_to_noise(model: Any, tensors: dict[str, torch.Tensor], tokens: torch.Tensor) -> bool:
    expected = compute_logits(model, tensors, tokens)
    for _ in range(NOISE_TRIAL_COUNT):
        noisy = {name: tensor * (1 + NOISE * torch.randn(tensor.shape)) for name, tensor in tensors.items()}
        if (
            (compute_logits(model, noisy, tokens) - expected).norm(dim=1) > MAX_NOISE_ERROR * expected.norm(dim=1)
        ).any():
            return False
    return True


def export_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors under their published names, which save_pretrained restores."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        model.save_pretrained(temporary_directory)
        stored = load_file(Path(temporary_directory) / "model.safetensors")
    tensors = {name: tensor.float() if "correction" in name else tensor.bfloat16() for name, tensor in stored.items()}
    if model.config.model_type in ("deepseek_v3", "glm4_moe"):  # A multi-token prediction layer.
        tensors[f"model.layers.{model.config.num_hidden_layers}.enorm.weight"] = torch.ones(24).bfloat16()
    return tensors


def write_checkpoint(directory: Path, config: Settings, cases: dict[str, Settings], tokens: torch.Tensor) -> None:
    base_config = config | {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": None}
    configs = {name: base_config | settings for name, settings in {"plain": {}, **cases}.items()}
    models = {name: make_model(case_config) for name, case_config in configs.items()}
    for seed in itertools.count():
        torch.manual_seed(seed)
        randomize_weights(models["plain"])
        tensors = copy.deepcopy(models["plain"].state_dict())
        if all(is_insensitive_to_noise(model, tensors, tokens) for model in models.values()):
            break
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for name, model in models.items():
        (directory / f"{name}.json").write_text(json.dumps(configs[name]) + "\n")
        np.save(directory / f"{name}.npy", compute_logits(model, tensors, tokens).float().numpy())
    (directory / "model.safetensors").write_bytes(save(export_tensors(models["plain"]), {"format": "pt"}))


def main() -> None:
    torch.set_grad_enabled(False)
    tokens = torch.tensor([json.loads(f"[{(HERE / 'tokens.txt').read_text()}]")])
    for name, (config, cases) in ALL_CONFIGS.items():
        write_checkpoint(HERE / name, config, cases, tokens)


if __name__ == "__main__":
    main()
