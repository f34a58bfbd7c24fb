"""Makes the cases of the attention variants. In the project's root: python -m tests.data.variants.generate

KIND/CASE.json holds `weights`, a directory under tests/data; `config`, the config.json; `tokens`; and, for sparse
attention, `sparse_budget`. KIND/CASE.npy holds the logits after every n-th token, where n is the number of tokens over
the number of rows. They are reference.py's, except that mla/ has transformers' and uptrained/ the recipe's.
"""

import json
import shutil
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.data.models import generate as models
from tests.data.variants.reference import Reference
from tests.training import cases as recipe

HERE = Path(__file__).parent
SHORT, MEDIUM, LONG = 72, 204, 456  # 2, 4 and 8 pages, the last of them partial.
ROW_STEPS = {SHORT: 6, MEDIUM: 6, LONG: 12}
# The minimum relative gap between page scores: far above f32 rounding in all rows, and above bf16 rounding in the
# rows that are saved.
MIN_SCORE_GAP, MIN_SAVED_SCORE_GAP = 3e-5, 2e-2
QKV_NAMES = {"q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value"}


@dataclass
class Weights:
    config: dict
    variant: dict = field(default_factory=dict)
    kv_heads: int = 0
    head_size: int = 0


def make_grouped_weights(config, kv_heads, head_size):
    return Weights(config, {"kind": "grouped", "kv_heads": kv_heads}, kv_heads, head_size)


def make_low_rank_weights(config, latent_dim, head_size, **pooling):
    kv_heads = pooling.get("kv_heads") or config.get("num_key_value_heads") or config["num_attention_heads"]
    return Weights(config, {"kind": "low_rank", "kv_rank": latent_dim, **pooling}, kv_heads, head_size)


def make_mla_weights(model_type, head_count, q_rank, **settings):
    latent_dims = {"q_lora_rank": q_rank, "kv_lora_rank": 32, "first_k_dense_replace": 2}
    head = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24}
    return Weights(models.make_config(model_type, 24, head_count, head_count, 72, **latent_dims, **head, **settings))


ALIBI = {**models.FALCON, "multi_query": False, "parallel_attn": False, "alibi": True}
WEIGHTS = {
    "grouped-gpt2": make_grouped_weights({**models.GPT2, "n_embd": 32, "n_head": 4, "n_inner": 72}, 2, 8),
    "grouped-neox": make_grouped_weights(models.make_config("gpt_neox", 32, 4, 4, 72, rotary_pct=0.5), 1, 8),
    "grouped-alibi": make_grouped_weights({**ALIBI, "hidden_size": 24, "num_attention_heads": 6}, 2, 4),
    "low-rank-llama": make_low_rank_weights(
        models.make_config("llama", 24, 6, 3, 72, head_dim=16, attention_bias=True), 20, 16
    ),
    "low-rank-qwen3": make_low_rank_weights(models.make_config("qwen3", 24, 4, 2, 72, head_dim=16), 16, 16),
    "low-rank-phi3": make_low_rank_weights(models.make_config("phi3", 32, 2, 1, 72), 12, 16),
    "low-rank-neox": make_low_rank_weights(
        models.make_config("gpt_neox", 32, 4, 4, 72, rotary_pct=0.5), 10, 8, kv_heads=2
    ),
    "low-rank-alibi": make_low_rank_weights({**ALIBI, "hidden_size": 24, "num_attention_heads": 3}, 8, 8),
    "deepseek-v2": make_mla_weights("deepseek_v2", 4, 16, attention_bias=True, mlp_bias=True),
    "deepseek-v2-lite": make_mla_weights("deepseek_v2", 3, None),
    "deepseek-v3": make_mla_weights("deepseek_v3", 6, 16, attention_bias=True),
    "deepseek-v3-plain-q": make_mla_weights("deepseek_v3", 2, None),
}


@dataclass
class Case:
    weights: str  # A key of WEIGHTS, or a case of tests/data/models.
    settings: dict = field(default_factory=dict)
    variant: dict = field(default_factory=dict)
    tokens: int = SHORT
    sparse_budget: int | None = None


def make_sparse_case(weights, settings=None, variant=None, budget=256):
    return Case(weights, settings or {}, variant or {}, LONG, budget)


def make_gate_config(*layers):
    """One character per head: '#' open, '+' at the threshold, '-' just below it, '.' closed."""
    values = {"#": 0.9, "+": 0.1, "-": 0.09, ".": 0}
    return {"head_gates": [[values[head] for head in layer.replace(" ", "")] for layer in layers]}


def make_yarn_config(**options):
    return {"rope_scaling": {"type": "yarn", "factor": 32.0, **models.ORIGINAL, **options}}


LINEAR = {"kind": "linear"}
LONGROPE = {"rope_scaling": {"type": "longrope", **models.make_longrope_factors(8)}, **models.ORIGINAL}
CASES = {
    "grouped/gpt2": Case("grouped-gpt2"),
    "grouped/neox": Case("grouped-neox"),
    "grouped/alibi": Case("grouped-alibi"),
    "low-rank/biases": Case("low-rank-llama"),
    "low-rank/yarn": Case("low-rank-llama", make_yarn_config()),
    "low-rank/key-norm": Case("low-rank-qwen3"),
    "low-rank/partial-rotary": Case("low-rank-phi3", {"partial_rotary_factor": 0.5}),
    "low-rank/window": Case("low-rank-phi3", {"sliding_window": 9}),
    "low-rank/longrope": Case("low-rank-phi3", LONGROPE),
    "low-rank/pooled-parallel": Case("low-rank-neox"),
    "low-rank/alibi": Case("low-rank-alibi"),
    # Position 101 has a row: it is the first at half rank, and then the last at full rank.
    "dynamic-rank/biases": Case("low-rank-llama", {}, {"half_rank_from": 101}, MEDIUM),
    "dynamic-rank/key-norm": Case("low-rank-qwen3", {}, {"half_rank_from": 102}, MEDIUM),
    "dynamic-rank/window": Case("low-rank-phi3", {"sliding_window": 70}, {"half_rank_from": 150}, MEDIUM),
    "dynamic-rank/page-edge": Case("low-rank-alibi", {}, {"half_rank_from": 64}),
    "linear/gqa": Case("llama/plain", {}, {**LINEAR, "chunk": 16}),
    "linear/long": Case("llama-tied-biases/plain", {}, LINEAR, LONG),
    "linear/gpt2": Case("gpt2/plain", {}, LINEAR),
    "linear/key-norm": Case("qwen3/plain", {}, {**LINEAR, "chunk": 7}),
    "linear/pooled": Case("grouped-neox", {}, LINEAR),
    "linear/olmo2": Case("olmo2/plain", {}, LINEAR),
    "linear/parallel": Case("neox/plain", {}, LINEAR),
    "gates/uneven": Case("llama/plain", make_gate_config("#- +# .#", "## #. -+")),
    "gates/whole-group": Case("llama/plain", make_gate_config("## .. ##", ".. .# ..")),
    "gates/whole-layer": Case("llama-tied-biases/plain", make_gate_config("...", "#.#")),
    "gates/last-layer": Case("gpt2/plain", make_gate_config(".##", "...")),
    "gates/threshold": Case("qwen3/plain", make_gate_config("#+ +#", "+# ##") | {"head_gate_threshold": 0.5}),
    "gates/alibi": Case("falcon-alibi/plain", make_gate_config(".#.##..#.##", "##..#.###..")),
    "gates/parallel": Case("falcon-grouped/plain", make_gate_config("#. .. ## .#", ".# #. #. ..")),
    "gates/parallel-whole-layer": Case("neox/plain", make_gate_config("....", "#.##")),
    "gates/grouped": Case("grouped-gpt2", make_gate_config(".# ##", "#. ..")),
    "gates/linear": Case("llama/plain", make_gate_config("#. .. ##", ".# ## #."), {**LINEAR, "chunk": 32}),
    "gates/low-rank": Case("low-rank-llama", make_gate_config("#. .. ##", ".# ## #.")),
    "gates/low-rank-whole-layer": Case("low-rank-neox", make_gate_config(".. ..", ".# ##")),
    "gates/mla": Case("deepseek-v3", make_gate_config("#..##.", ".####.")),
    "sparse/gqa": make_sparse_case("llama/plain"),
    "sparse/mqa": make_sparse_case("qwen2/plain", budget=320),
    "sparse/two-pages": make_sparse_case("llama-tied-biases/plain", budget=128),
    "sparse/window": make_sparse_case("mistral/plain", {"sliding_window": 330}),
    "sparse/alibi": make_sparse_case("grouped-alibi"),
    "sparse/gates": make_sparse_case("llama/plain", make_gate_config("#. .. ##", ".# ## #.")),
    "sparse/low-rank": make_sparse_case("low-rank-qwen3"),
    "sparse/dynamic-rank": make_sparse_case("low-rank-llama", variant={"half_rank_from": 150}),
    "sparse/mla": make_sparse_case("deepseek-v3"),
    "mla/v2": Case("deepseek-v2"),
    "mla/v2-lite": Case("deepseek-v2-lite"),
    "mla/v2-yarn": Case("deepseek-v2-lite", make_yarn_config(mscale=0.707, mscale_all_dim=0.707)),
    "mla/v3": Case("deepseek-v3"),
    "mla/v3-plain-q": Case("deepseek-v3-plain-q"),
    "mla/v3-yarn": Case("deepseek-v3", make_yarn_config(mscale=1.0, mscale_all_dim=0.5)),
    "mla/v3-rotate-halves": Case("deepseek-v3", {"rope_interleave": False}),
    "mla/v3-epsilon": Case("deepseek-v3", {"rms_norm_eps": 0.1}),  # The latent norms ignore it.
}
UPTRAINED = {
    "uptrained/low-rank": ("variants/low-rank/partial-rotary", "--drop-heads 0.25"),
    "uptrained/fused": ("models/falcon-mqa/plain", "--drop-heads 0.3"),
}


def make_family_config(weights):
    tokens = {"vocab_size": models.VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": None}
    return weights.config | tokens


def write_weights(name, weights):
    torch.manual_seed(zlib.crc32(name.encode()))
    config = make_family_config(weights)
    tensors = models.make_random_tensors(config, models.Weights(config, torch.bfloat16))
    if weights.variant:
        replaced = [key for key in tensors if key.split(".")[-2] in QKV_NAMES]
        tensors = {key: tensor for key, tensor in tensors.items() if key not in replaced}
        tensors |= make_variant_tensors(weights, has_bias=any(key.endswith("bias") for key in replaced))
    (HERE / "weights" / name).mkdir(parents=True)
    models.save_tensors(tensors, 1, HERE / "weights" / name)


def make_variant_tensors(weights, has_bias):
    family = AutoConfig.for_model(**weights.config)
    hidden, latent_dim = family.hidden_size, weights.variant.get("kv_rank")
    kv_shape = (weights.kv_heads * weights.head_size, latent_dim or hidden)
    shapes = {
        "q_proj": (family.num_attention_heads * weights.head_size, hidden),
        "k_proj": kv_shape,
        "v_proj": kv_shape,
    }
    tensors = {}
    for layer in range(family.num_hidden_layers):
        if latent_dim:
            tensors[f"attention.{layer}.kv_down.weight"] = torch.randn(latent_dim, hidden) * hidden**-0.5
        for name, (output_count, input_count) in shapes.items():
            tensors[f"attention.{layer}.{name}.weight"] = (
                1.2 * torch.randn(output_count, input_count) * input_count**-0.5
            )
            if has_bias:
                tensors[f"attention.{layer}.{name}.bias"] = 0.3 * torch.randn(output_count)
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def load_model(family, directory):
    """Returns the family's model, and the tensors that replace its QKV."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(family)))).double().eval()
    tensors = {name: tensor for file in directory.glob("*.safetensors") for name, tensor in load_file(file).items()}
    report = model.load_state_dict(tensors, strict=False)
    assert all(key.split(".")[-2] in QKV_NAMES | {"lm_head"} for key in report.missing_keys), report
    return model, {name: tensors[name] for name in report.unexpected_keys}


def compute_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def compute_relative_error(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def resample_near_ties(tokens, generator, loaded, config, budget):
    """Resamples each token until rounding cannot change the pages that its query selects."""
    model, replacements = loaded
    while True:
        reference = Reference(model, config, replacements, budget)
        compute_logits(model, tokens)
        near_ties = [
            position
            for position, gap in reference.min_score_gaps.items()
            if gap < (MIN_SCORE_GAP if (position + 1) % ROW_STEPS[len(tokens)] else MIN_SAVED_SCORE_GAP)
        ]
        if not near_ties:
            return
        for position in near_ties:
            tokens[position] = int(generator.integers(models.VOCAB_SIZE))


def write_case(name, case):
    if weights := WEIGHTS.get(case.weights):
        directory, family, variant = HERE / "weights" / case.weights, make_family_config(weights), weights.variant
    else:
        file = models.HERE / f"{case.weights}.json"
        directory, family, variant = file.parent, json.loads(file.read_text()), {}
    config = family = family | case.settings
    if variant := variant | case.variant:
        variant_section = {"version": 1, "family": family["model_type"], **variant}
        config = family | {"model_type": "rankwise", "attention_variant": variant_section}

    generator = np.random.default_rng(zlib.crc32(name.encode()))
    tokens = generator.integers(models.VOCAB_SIZE, size=case.tokens).tolist()
    if case.sparse_budget:
        resample_near_ties(tokens, generator, load_model(family, directory), config, case.sparse_budget)
    model, replacements = load_model(family, directory)
    logits = original = compute_logits(model, tokens)
    if not name.startswith("mla/"):
        Reference(model, config, replacements, case.sparse_budget)
        logits = compute_logits(model, tokens)
        if case.sparse_budget:
            Reference(model, config, replacements)
            assert compute_relative_error(logits, compute_logits(model, tokens)) > 1e-2, (
                f"{name} is too close to dense attention"
            )
        if not replacements:
            Reference(model, {}, {})
            assert compute_relative_error(compute_logits(model, tokens), original) < 1e-6, (
                f"{name}: the reference differs from transformers"
            )

    description = {"weights": str(directory.relative_to(HERE.parent)), "config": config, "tokens": tokens}
    if case.sparse_budget:
        description["sparse_budget"] = case.sparse_budget
    save_case(name, description, logits)


def write_uptrained(name, source, flags):
    case, weights = recipe.load_case(source), f"variants/weights/{name.replace('/', '-')}"
    with tempfile.TemporaryDirectory() as temporary_directory:
        output = Path(temporary_directory) / "output"
        status, errors = recipe.run_recipe(
            recipe.write_checkpoint(case, Path(temporary_directory) / "model"), output, *flags.split()
        )
        assert status == 0, errors
        (HERE.parent / weights).mkdir()
        shutil.copy(output / "model.safetensors", HERE.parent / weights)
        case |= {"weights": weights, "config": json.loads((output / "config.json").read_text())}
        save_case(name, case, recipe.compute_recipe_logits(output, case["tokens"]))


def save_case(name, description, logits):
    (HERE / name).parent.mkdir(exist_ok=True)
    (HERE / f"{name}.json").write_text(json.dumps(description, separators=(",", ":")) + "\n")
    step = ROW_STEPS[len(logits)]
    np.save(HERE / f"{name}.npy", logits[step - 1 :: step].astype(np.float32))


def main():
    torch.set_grad_enabled(False)
    for directory in {"weights", *(name.split("/")[0] for name in CASES | UPTRAINED)}:
        shutil.rmtree(HERE / directory, ignore_errors=True)
    for name, weights in WEIGHTS.items():
        write_weights(name, weights)
    for name, case in CASES.items():
        write_case(name, case)
    for name, (source, flags) in UPTRAINED.items():
        write_uptrained(name, source, flags)


if __name__ == "__main__":
    main()
