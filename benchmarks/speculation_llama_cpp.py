"""The baseline of speculation.py: llama-cpp-python's speculative decoding, with bf16 weights and an f16 cache."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf_export import write_gguf
from llama_cpp import Llama, llama_get_logits_ith
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

# llama-cpp-python has no model drafter, so `draft_with_model` stops as llama.cpp's server does.
MAX_DRAFT_LENGTH = 16
MIN_DRAFT_PROBABILITY = 0.75
LOOKUP_DRAFT_LENGTH = 2  # llama-cpp-python's advice for CPUs.

Drafter = Callable[[Any], Any]


def write_smollm2_tokenizer(writer: Any, directory: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    special_ids = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special_ids else gguf.TokenType.NORMAL for i in range(len(ids))]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def draft_with_model(model: Any, tokens: Any) -> Any:
    draft: list[int] = []
    for token in model.generate(tokens.tolist(), temp=0, repeat_penalty=1):
        logits = np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
        draft.append(token)
        if len(draft) == MAX_DRAFT_LENGTH or 1 / np.exp(logits - logits.max()).sum() < MIN_DRAFT_PROBABILITY:
            break
    return np.array(draft, np.intc)


def time_completion(model: Any, drafter: Drafter | None, prompt: str, max_tokens: int) -> tuple[int, int, float]:
    """Returns the number of tokens, the number of steps and the seconds, all after the first token."""
    step_count = 0

    def count_step(tokens: Any) -> Any:
        nonlocal step_count
        step_count += 1
        return drafter(tokens) if drafter else np.array([], np.intc)

    model.draft_model = count_step
    model.reset()
    times = []
    for token in model.generate(model.tokenize(prompt.encode(), add_bos=False, special=True), temp=0, repeat_penalty=1):
        times.append(time.perf_counter())
        if token == model.token_eos() or len(times) == max_tokens:
            break
    return len(times) - 1, step_count, times[-1] - times[0]


@contextmanager
def open_generators(
    model_directory: Path, draft_directory: Path
) -> Iterator[list[Callable[[str, int], tuple[int, int, float]]]]:
    """Yields `time_completion` without a drafter, with lookup, and with the draft model."""
    thread_count = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as temporary_directory:

        def load_model(directory: Path, name: str, **settings: Any) -> Any:
            path = Path(temporary_directory) / name
            write_gguf(directory, path, write_smollm2_tokenizer)
            return Llama(str(path), n_threads=thread_count, n_threads_batch=thread_count, verbose=False, **settings)

        model = load_model(model_directory, "model.gguf", logits_all=True)
        lookup = LlamaPromptLookupDecoding(num_pred_tokens=LOOKUP_DRAFT_LENGTH)
        drafters = [None, lookup, partial(draft_with_model, load_model(draft_directory, "draft.gguf"))]
        yield [partial(time_completion, model, drafter) for drafter in drafters]
