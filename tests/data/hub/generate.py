"""Records transformers' f32 results for two public models: greedy tokens, and the perplexity of text.txt.

Rounding GPT-2's embedding to bf16 moves each token's loss, so the text needs some hundreds of tokens for that to
average out to well under 1%.
"""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
PROMPT = "The capital of France is"
NEW_TOKEN_COUNT = 64


def compute_expected_results(name: str) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    model.generation_config.eos_token_id = None
    tokens = model.generate(**prompt, do_sample=False, max_new_tokens=NEW_TOKEN_COUNT)[0, -NEW_TOKEN_COUNT:].tolist()
    text = tokenizer((HERE / "text.txt").read_text(), return_tensors="pt").input_ids
    return {
        "prompt": PROMPT,
        "tokens": tokens,
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "scored_tokens": text.numel() - 1,
        "perplexity": round(model(text, labels=text).loss.exp().item(), 4),
    }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    (HERE / "expected.json").write_text(json.dumps({name: compute_expected_results(name) for name in MODELS}) + "\n")
