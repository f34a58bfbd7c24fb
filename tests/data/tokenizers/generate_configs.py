"""Records the ids, decodings and EOS token that AutoTokenizer gives for variations of tokenizer_config.json."""

import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

Json = dict[str, Any]
HERE = Path(__file__).parent
TEXTS = ["the cat", " the <s>cat</s> sat<|end|> on", "a<go> b <turn>c<left>d <image><|endoftext|>café the"]
TRUNCATION = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
PADDING = {"strategy": {"Fixed": 64}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "<|endoftext|>"}


def make_case(base: str, config: Json, model_type: str = "llama", patch: Json | None = None, **files: Json) -> Json:
    """`base` names a tokenizer.json in this directory, and `patch` replaces its top-level keys."""
    files["config"] = {"model_type": model_type}
    files["tokenizer_config"] = {"tokenizer_class": "PreTrainedTokenizerFast"} | config
    return {"base": base, "patch": patch or {}, "files": {f"{name}.json": content for name, content in files.items()}}


def read_tokenizer(base: str) -> Json:
    tokenizer: Json = json.loads((HERE / base / "tokenizer.json").read_text())
    return tokenizer


def make_decoder(base: str, *new_tokens: Json) -> Json:
    """Lists the added tokens of `base`, followed by `new_tokens`."""
    tokens = {token.pop("id"): token for token in read_tokenizer(base)["added_tokens"]}
    return {"added_tokens_decoder": tokens | dict(enumerate(new_tokens, max(tokens) + 1))}


def record_results(case: Json) -> Json:
    with tempfile.TemporaryDirectory() as directory:
        for name, content in (case["files"] | {"tokenizer.json": read_tokenizer(case["base"]) | case["patch"]}).items():
            (Path(directory) / name).write_text(json.dumps(content))
        tokenizer = AutoTokenizer.from_pretrained(directory)
    ids = [tokenizer.encode(text) for text in TEXTS]
    decoded = tokenizer.batch_decode(ids, skip_special_tokens=True)
    return case | {"texts": TEXTS, "ids": ids, "decoded": decoded, "eos": tokenizer.eos_token_id}


def make_cases() -> dict[str, Json]:
    llama = {"tokenizer_class": "LlamaTokenizerFast", "eos_token": "</s>"} | make_decoder("llama2")
    gpt2 = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>"}
    new_tokens = make_decoder("gpt2", {"content": "<turn>", "lstrip": True}, {"content": "<go>", "special": True})
    overridden = make_decoder("llama2")
    overridden["added_tokens_decoder"][438] |= {"rstrip": False, "special": False}
    tokens_map = {"eos_token": {"content": "<turn>", "lstrip": True}}
    next_id = max(make_decoder("gpt2")["added_tokens_decoder"]) + 1
    legacy_ids = {"<go>": next_id + 1, "<image>": next_id + 2, "<turn>": next_id}
    llama_ids = {token["content"]: token["id"] for token in read_tokenizer("llama2")["added_tokens"]}
    additional_tokens = {"additional_special_tokens": ["<turn>"]}
    return {
        "saved truncation and padding": make_case("gpt2", {}, patch={"truncation": TRUNCATION, "padding": PADDING}),
        "tokens only in the config": make_case("gpt2", new_tokens),
        "named token that is not marked special": make_case("gpt2", new_tokens | {"eos_token": "<turn>"}),
        "named token from tokenizer.json": make_case("llama2", {"eos_token": "<left>"}),
        "named token from both files": make_case("llama2", make_decoder("llama2") | {"eos_token": "<left>"}),
        "overridden flags": make_case("llama2", overridden),
        "named tokens": make_case("gpt2", {"pad_token": "<go>", "eos_token": "<turn>", "image_token": "<image>"}),
        "additional tokens": make_case("gpt2", {"additional_special_tokens": ["<turn>", "<go>"], "eos_token": "the"}),
        "extra tokens": make_case("gpt2", {"extra_special_tokens": {"image_token": "<image>"}}),
        "special tokens map": make_case("gpt2", {"eos_token": "<go>"}, special_tokens_map=tokens_map),
        "unused special tokens map": make_case("gpt2", make_decoder("gpt2"), special_tokens_map=tokens_map),
        "additional tokens in both files": make_case(
            "gpt2", additional_tokens, special_tokens_map={"additional_special_tokens": ["<go>"]}
        ),
        "legacy added tokens": make_case("gpt2", {"eos_token": "<go>"}, added_tokens=legacy_ids),
        "legacy additional token": make_case("gpt2", additional_tokens, added_tokens=legacy_ids),
        "legacy token in the special tokens map": make_case(
            "gpt2", {}, added_tokens=legacy_ids, special_tokens_map=tokens_map | {"additional_special_tokens": ["<go>"]}
        ),
        "legacy tokens that tokenizer.json has": make_case("llama2", {}, added_tokens=llama_ids),
        "unused legacy added tokens": make_case("gpt2", make_decoder("gpt2"), added_tokens=legacy_ids),
        "split special tokens": make_case("gpt2", {"split_special_tokens": True}),
        "llama": make_case("llama2", llama),
        "llama with legacy": make_case("llama2", llama | {"legacy": True}),
        "llama without legacy": make_case("llama2", llama | {"legacy": False, "add_bos_token": False}),
        "llama without prefix space": make_case("llama2", llama | {"add_prefix_space": False}),
        "llama class in phi3": make_case("llama2", llama | {"legacy": False}, "phi3"),
        "llama class in mistral": make_case("llama2", llama | {"legacy": False}, "mistral"),
        "llama class in mixtral": make_case("llama2", llama | {"legacy": False}, "mixtral"),
        "llama class with byte-level BPE": make_case("llama3", {"tokenizer_class": "LlamaTokenizerFast"}),
        "gpt2 with prefix space": make_case("gpt2", gpt2 | {"add_prefix_space": True}, "gpt2"),
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(record_results(case))}" for name, case in make_cases().items()]
    (HERE / "configs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
