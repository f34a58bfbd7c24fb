"""Makes tiny checkpoints with random weights, and records what transformers computes from them in float64.

A directory holds one set of weights and the cases that share it: CASE.json is a config.json, CASE.npy every sixth row
of the logits for tokens.txt, and CASE.greedy, where there is one, the continuation of its first 24 tokens.
"""

import copy
import json
import shutil
import string
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

Settings = dict[str, Any]

HERE = Path(__file__).parent
VOCAB_SIZE = 150  # Two full 64-row blocks and a partial one.
TOKEN_COUNT = 72  # More than a page.
ROW_STEP = 6
PROMPT_LENGTH = 24
NEW_TOKEN_COUNT = 24
ORIGINAL_CONTEXT_LENGTH = 32  # Both tokens.txt and the continuations are longer.


@dataclass
class Weights:
    config: Settings
    dtype: torch.dtype
    cases: dict[str, Settings] = field(default_factory=dict)
    file_count: int = 1
    base_model: bool = False
    wrapper: Settings | None = None  # A multimodal config, whose text_config is `config`.
    renamed_prefixes: dict[str, str] = field(default_factory=dict)


def make_v4_and_v5_cases(
    kind: str, scaling: Settings, type_key: str = "rope_type", **settings: Any
) -> dict[str, Settings]:
    return {
        f"{kind}-v4": {"rope_theta": 200.0, "rope_scaling": {type_key: kind, **scaling}, **settings},
        f"{kind}-v5": {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **scaling}, **settings},
    }


def make_longrope_factors(pair_count: int) -> Settings:
    return {"short_factor": [1 + i / 4 for i in range(pair_count)], "long_factor": [2.0 + i for i in range(pair_count)]}


def make_config(
    model_type: str, hidden_size: int, head_count: int, kv_head_count: int, intermediate_size: int, **settings: Any
) -> Settings:
    return {
        "model_type": model_type,
        "hidden_size": hidden_size,
        "num_attention_heads": head_count,
        "num_key_value_heads": kv_head_count,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": 2,
        "max_position_embeddings": 1024,
        **settings,
    }


ORIGINAL = {"original_max_position_embeddings": ORIGINAL_CONTEXT_LENGTH}
YARN_OPTIONS = {"beta_fast": 4, "beta_slow": 0.5, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
GPT2 = {"model_type": "gpt2", "n_embd": 24, "n_layer": 2, "n_positions": 80}
FALCON = {"model_type": "falcon", "num_hidden_layers": 2, "ffn_hidden_size": 72, "bias": True}

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 2}
GEMMA3 = {"num_hidden_layers": 3, "head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 9}
MISTRAL3 = {"model_type": "mistral3", "vision_config": {**VISION, "model_type": "pixtral", "head_dim": 8}}
# The tensor names of transformers 4.51 and earlier, which published checkpoints still have.
LEGACY_PREFIXES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.": "",
}

ALL_WEIGHTS = {
    "llama": Weights(
        make_config("llama", 48, 6, 3, 136, head_dim=16),
        torch.bfloat16,
        {
            "theta-v4": {"rope_theta": 200.0, "rope_scaling": None},
            "theta-v5": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
            **make_v4_and_v5_cases("linear", {"factor": 4.0}, "type"),
            **make_v4_and_v5_cases("dynamic", {"factor": 4.0}, "type", max_position_embeddings=ORIGINAL_CONTEXT_LENGTH),
            **make_v4_and_v5_cases("yarn", {"factor": 32.0, **ORIGINAL}, "type"),
            **make_v4_and_v5_cases(
                "llama3", {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
            ),
            **make_v4_and_v5_cases("longrope", {**make_longrope_factors(8), **ORIGINAL}),
            "yarn-options": {"rope_parameters": {"rope_type": "yarn", "factor": 32.0, **YARN_OPTIONS, **ORIGINAL}},
            "inactive-window": {"sliding_window": 8, "use_sliding_window": False, "rms_norm_eps": 0.1},
            "gelu": {"hidden_act": "gelu"},
        },
    ),
    "llama-tied-biases": Weights(
        make_config("llama", 24, 3, 1, 136, attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
        torch.float16,
        file_count=3,
    ),
    "phi3": Weights(
        make_config("phi3", 64, 4, 2, 72),
        torch.bfloat16,
        {
            "window": {"sliding_window": 9},
            "partial-v4": {"partial_rotary_factor": 0.5},
            "partial-v5": {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75}},
            **make_v4_and_v5_cases(
                "longrope", make_longrope_factors(6), "type", partial_rotary_factor=0.75, **ORIGINAL
            ),
            "longrope-short": {
                "rope_scaling": {"type": "longrope", "attention_factor": 1.3, **make_longrope_factors(8)},
                "original_max_position_embeddings": TOKEN_COUNT,
            },
        },
    ),
    "gpt2": Weights(
        {**GPT2, "n_head": 3},
        torch.float32,
        {
            "scaled-by-layer": {"scale_attn_by_inverse_layer_idx": True},
            "unscaled": {"scale_attn_weights": False},
            "relu": {"activation_function": "relu"},
            "llama-key-names": {"num_attention_heads": 2},
        },
    ),
    "gpt2-no-prefix": Weights({**GPT2, "n_head": 2, "n_inner": 136}, torch.bfloat16, base_model=True),
    "mistral": Weights(
        make_config("mistral", 24, 4, 2, 72, head_dim=16, sliding_window=None),
        torch.bfloat16,
        {"window": {"sliding_window": 9}},
    ),
    "qwen2": Weights(
        make_config("qwen2", 24, 7, 1, 72, head_dim=16, sliding_window=9, max_window_layers=1),
        torch.bfloat16,
        {
            "late-window": {"use_sliding_window": True},
            "early-window": {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
            "yarn": {"rope_scaling": {"type": "yarn", "factor": 32.0, **ORIGINAL}},
        },
    ),
    "qwen3": Weights(make_config("qwen3", 24, 4, 2, 72, head_dim=32, attention_bias=True), torch.bfloat16),
    "olmo2": Weights(make_config("olmo2", 24, 4, 2, 72, head_dim=16, attention_bias=True), torch.bfloat16),
    "bigcode-mqa": Weights({**GPT2, "model_type": "gpt_bigcode", "n_head": 2}, torch.bfloat16),
    "bigcode-per-head": Weights(
        {**GPT2, "model_type": "gpt_bigcode", "n_head": 4, "multi_query": False}, torch.bfloat16
    ),
    "neox": Weights(
        make_config("gpt_neox", 32, 4, 4, 72),
        torch.bfloat16,
        {
            "sequential": {"use_parallel_residual": False},
            "rope-v4": {"rotary_pct": 0.5, "rotary_emb_base": 20},
            "rope-v5": {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "partial_rotary_factor": 1.0}},
        },
    ),
    "falcon-grouped": Weights(
        {**FALCON, "hidden_size": 64, "num_attention_heads": 8, "num_kv_heads": 4, "new_decoder_architecture": True},
        torch.bfloat16,
    ),
    # multi_query, which is the default, overrides num_kv_heads.
    "falcon-mqa": Weights({**FALCON, "hidden_size": 24, "num_attention_heads": 3, "num_kv_heads": 3}, torch.bfloat16),
    "falcon-alibi": Weights(
        {
            **FALCON,
            "hidden_size": 44,
            "num_attention_heads": 11,
            "multi_query": False,
            "parallel_attn": False,
            "alibi": True,
        },
        torch.bfloat16,
    ),
    "gemma3": Weights(
        make_config("gemma3_text", 24, 4, 2, 72, **GEMMA3, sliding_window_pattern=2, attention_bias=True),
        torch.bfloat16,
        {
            "rope-v4": {
                "rope_theta": 200.0,
                "rope_local_base_freq": 20.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
            "rope-v5": {
                "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
                "rope_parameters": {
                    "full_attention": {"rope_type": "yarn", "factor": 32.0, **ORIGINAL},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
                },
            },
        },
    ),
    "gemma3-wrapper": Weights(
        make_config("gemma3_text", 24, 3, 1, 72, **GEMMA3, sliding_window_pattern=3),
        torch.bfloat16,
        wrapper={"model_type": "gemma3", "mm_tokens_per_image": 4, "vision_config": {**VISION, "image_size": 4}},
    ),
    # The wrapper's config ties the LM head by default, but the stored one differs from the embedding.
    "mistral3": Weights(
        make_config("mistral", 24, 4, 2, 72, head_dim=16, sliding_window=None),
        torch.bfloat16,
        wrapper=MISTRAL3,
        renamed_prefixes=LEGACY_PREFIXES,
    ),
    "ministral3": Weights(
        make_config(
            "ministral3",
            24,
            6,
            3,
            72,
            head_dim=16,
            tie_word_embeddings=True,
            rope_parameters={"rope_type": "yarn", "factor": 32.0, "llama_4_scaling_beta": 0.5, **ORIGINAL},
        ),
        torch.bfloat16,
        wrapper=MISTRAL3,
        renamed_prefixes=LEGACY_PREFIXES,
    ),
}

# Whether the reference keeps a cache. LongRoPE recomputes a sequence when its table changes; dynamic does not.
GREEDY_CASES = {"phi3/longrope-v4": False, "llama/longrope-v5": False, "llama/dynamic-v5": True}


def wrap_config(text_config: Settings, weights: Weights) -> Settings:
    return weights.wrapper | {"text_config": text_config} if weights.wrapper else text_config


def get_model_class(config: Settings) -> Any:
    return AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM


def rename_tensor(name: str, renamed_prefixes: dict[str, str]) -> str:
    return next((new + name[len(old) :] for old, new in renamed_prefixes.items() if name.startswith(old)), name)


def make_random_tensors(config: Settings, weights: Weights) -> dict[str, torch.Tensor]:
    model_config = AutoConfig.for_model(**copy.deepcopy(config))
    text_config = model_config.get_text_config()
    model_config.tie_word_embeddings = text_config.tie_word_embeddings
    model = get_model_class(config).from_config(model_config)
    has_unit_offset = config["model_type"].startswith("gemma")  # Gemma's norms multiply by 1 + weight.
    tensors = {}
    for name, parameter in (model.base_model if weights.base_model else model).named_parameters():
        values = torch.randn(parameter.shape)
        if parameter.dim() == 1:
            values = 0.3 * values + (name.endswith("weight") and not has_unit_offset)
        else:
            values *= 1.2 * text_config.hidden_size**-0.5
        tensors[rename_tensor(name, weights.renamed_prefixes)] = values.to(weights.dtype)
    if weights.base_model:  # The first GPT-2 release also stores its causal masks.
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril().bool()
    return tensors


def save_tensors(tensors: dict[str, torch.Tensor], file_count: int, directory: Path) -> None:
    names = (
        [f"model-{i + 1:05}-of-{file_count:05}.safetensors" for i in range(file_count)]
        if file_count > 1
        else ["model.safetensors"]
    )
    weight_map = {tensor: names[i % file_count] for i, tensor in enumerate(tensors)}
    for name in names:
        (directory / name).write_bytes(
            save({key: tensors[key] for key in tensors if weight_map[key] == name}, {"format": "pt"})
        )
    if file_count > 1:
        (directory / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": weight_map}) + "\n"
        )


def load_model(case: Path) -> Any:
    with tempfile.TemporaryDirectory() as temporary_directory:
        shutil.copytree(case.parent, temporary_directory, dirs_exist_ok=True)
        shutil.copy(case, Path(temporary_directory) / "config.json")
        model, report = get_model_class(json.loads(case.read_text())).from_pretrained(
            temporary_directory, dtype=torch.float64, output_loading_info=True
        )
    assert not report["missing_keys"], report
    return model


def generate_greedy(model: Any, prompt: list[int], use_cache: bool) -> list[int]:
    tokens, cache = list(prompt), None
    for _ in range(NEW_TOKEN_COUNT):
        output = model(torch.tensor([tokens[-1:] if cache else tokens]), past_key_values=cache, use_cache=use_cache)
        top_two = output.logits[0, -1].topk(2)
        assert top_two.values[0] - top_two.values[1] > 1e-3, "the top two logits are too close for f32"
        tokens.append(int(top_two.indices[0]))
        cache = output.past_key_values
    return tokens[len(prompt) :]


def write_tokens(path: Path, tokens: list[int]) -> None:
    path.write_text(",".join(map(str, tokens)) + "\n")


def write_tokenizer() -> None:
    """A token per byte, for fewer bytes than the models have rows. CR and a byte-order mark have tokens too."""
    bytes_as_text = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(symbols, _)] = bytes_as_text.pre_tokenize_str(string.ascii_letters + string.digits + " .,\t\r\n\ufeff")
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = bytes_as_text
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(HERE / "tokenizer.json"), pretty=False)


def write_checkpoint(directory: Path, weights: Weights, tokens: list[int]) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    base_config = {
        **weights.config,
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": 1,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    save_tensors(make_random_tensors(wrap_config(base_config, weights), weights), weights.file_count, directory)
    previous_logits: list[torch.Tensor] = []
    for name, settings in {"plain": {}, **weights.cases}.items():
        case = directory / f"{name}.json"
        case.write_text(json.dumps(wrap_config(base_config | settings, weights)) + "\n")
        logits = load_model(case)(torch.tensor([tokens]), use_cache=False).logits[0, ROW_STEP - 1 :: ROW_STEP]
        assert all((logits - other).norm() > 1e-2 * logits.norm() for other in previous_logits), (
            f"{case} changes too little"
        )
        previous_logits.append(logits)
        np.save(case.with_suffix(".npy"), logits.float().numpy())
        if (use_cache := GREEDY_CASES.get(f"{directory.name}/{name}")) is not None:
            write_tokens(
                case.with_suffix(".greedy"), generate_greedy(load_model(case), tokens[:PROMPT_LENGTH], use_cache)
            )


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    tokens = torch.randint(VOCAB_SIZE, (TOKEN_COUNT,)).tolist()
    write_tokens(HERE / "tokens.txt", tokens)
    write_tokenizer()
    for name, weights in ALL_WEIGHTS.items():
        write_checkpoint(HERE / name, weights, tokens)


if __name__ == "__main__":
    main()
