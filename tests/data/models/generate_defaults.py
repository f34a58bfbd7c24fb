"""Records the config.json that transformers derives from a minimal one, with every default of the family filled in."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig

FAMILIES = ["falcon", "gpt2", "gpt_bigcode", "gpt_neox", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3"]
MOE_FAMILIES = ["deepseek_v3", "gpt_oss", "granitemoe", "minimax_m2", "mixtral", "qwen3_moe"]
MINIMAL_CONFIGS: list[dict[str, Any]] = [
    *({"model_type": family} for family in FAMILIES),
    *({"model_type": family, "first_k_dense_replace": 100} for family in ("deepseek_v2", "deepseek_v3")),
    *({"model_type": family, "num_attention_heads": 64} for family in ("llama", "mistral", "qwen2", "qwen3")),
    {"model_type": "qwen2", "num_attention_heads": 64, "num_key_value_heads": None},
    *({"model_type": family, "num_hidden_layers": 4} for family in MOE_FAMILIES),
    {"model_type": "deepseek_v2", "num_hidden_layers": 1, "num_experts_per_tok": 6},
    {"model_type": "glm4_moe", "num_hidden_layers": 2, "head_dim": 128},
    *({"model_type": family} for family in ("gemma3", "gemma3_text", "ministral3")),
    {"model_type": "mistral3", "text_config": {"model_type": "ministral3"}},
    {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0},
    {"model_type": "gemma4", "text_config": {"hidden_size_per_layer_input": 0, "num_hidden_layers": 8}},
    {"model_type": "qwen3_5_text"},
    {"model_type": "qwen3_5_moe", "text_config": {"num_hidden_layers": 4, "num_experts": 8}},
]

if __name__ == "__main__":
    pairs = [[config, AutoConfig.for_model(**config).to_diff_dict()] for config in MINIMAL_CONFIGS]
    Path(__file__).with_name("defaults.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
