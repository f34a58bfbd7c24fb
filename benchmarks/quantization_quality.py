#!/usr/bin/env python3
"""Prints the quantization table of docs/reference/quality.md: perplexity with --quantize, and in llama.cpp.

    pip install llama-cpp-python gguf safetensors ml_dtypes
    benchmarks/quantization_quality.py build/rankwise HuggingFaceTB/SmolLM2-1.7B-Instruct TEXT

Both programs score the same tokens in the same windows, and each change is relative to rankwise in bf16. llama.cpp
quantizes the model itself, with its default settings. MODEL must be a Llama without RoPE scaling or biases.
"""

import argparse
import ctypes
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import llama_cpp
import numpy as np
from gguf_export import write_gguf

RANKWISE_FLAGS = {
    "bf16": [],
    "int8": ["--quantize", "int8"],
    "fp8": ["--quantize", "fp8"],
    "int4": ["--quantize", "int4"],
    "kv-fp8": ["--kv-dtype", "fp8"],
}
LLAMA_CPP_TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}
THREAD_COUNT = len(os.sched_getaffinity(0))


def quantize_gguf(source: Path, target: Path, file_type: int) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = file_type, THREAD_COUNT
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)) != 0:
        raise RuntimeError(f"llama_model_quantize failed for file type {file_type}")


def compute_logprob_sum(context: llama_cpp.llama_context_p, window: list[int], vocab_size: int) -> float:
    """Returns the log-probability of each token but the first, summed."""
    count = len(window) - 1
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    batch = llama_cpp.llama_batch_init(count, 0, 1)
    batch.n_tokens = count
    for i in range(count):
        batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = window[i], i, 1, 0, True
    if llama_cpp.llama_decode(context, batch) != 0:
        raise RuntimeError("llama_decode failed")
    llama_cpp.llama_batch_free(batch)
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (count, vocab_size))
    shifted = logits - logits.max(axis=1, keepdims=True)
    return float((shifted[range(count), window[1:]] - np.log(np.exp(shifted).sum(axis=1))).sum(dtype=np.float64))


def measure_llama_cpp_perplexity(path: Path, tokens: list[int], context_length: int, vocab_size: int) -> float:
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = context_length
    settings.n_threads = settings.n_threads_batch = THREAD_COUNT
    context = llama_cpp.llama_init_from_model(model, settings)
    # As in `rankwise perplexity`, windows overlap by one token.
    windows = [tokens[first : first + context_length] for first in range(0, len(tokens) - 1, context_length - 1)]
    logprob_sum = sum(compute_logprob_sum(context, window, vocab_size) for window in windows)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return math.exp(-logprob_sum / (len(tokens) - 1))


def measure_rows(options: argparse.Namespace) -> Iterator[tuple[str, float, int]]:
    """Yields each configuration's title, perplexity and weight bytes. The first is the baseline."""

    def run_rankwise(command: str, *arguments: object) -> str:
        return subprocess.check_output([options.binary, command, options.model, *map(str, arguments)], text=True)

    for name, flags in RANKWISE_FLAGS.items():
        if flags and name not in options.only:
            continue
        common = ["--json", "--dtype", "bf16", *flags]
        scores = run_rankwise("perplexity", options.text, "--max-context", options.context, *common)
        [rank] = json.loads(run_rankwise("plan", *common))["ranks"]
        yield f"`{' '.join(flags)}`" if flags else name, json.loads(scores)["perplexity"], rank["weight_bytes"]

    file_types = {name: file_type for name, file_type in LLAMA_CPP_TYPES.items() if name in options.only}
    if not file_types:
        return
    directory = Path(run_rankwise("download").strip())
    config = json.loads((directory / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        sys.exit(f"{options.model} is not a Llama without RoPE scaling; pass --only {' '.join(RANKWISE_FLAGS)}")
    tokens = json.loads(run_rankwise("tokenize", "--file", options.text, "--json"))["tokens"]
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as temporary_directory:
        original, quantized = Path(temporary_directory, "bf16.gguf"), Path(temporary_directory, "quantized.gguf")
        write_gguf(directory, original)
        for name, file_type in file_types.items():
            quantize_gguf(original, quantized, file_type)
            perplexity = measure_llama_cpp_perplexity(quantized, tokens, options.context, config["vocab_size"])
            yield f"llama.cpp {name}", perplexity, quantized.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--context", type=int, default=512, help="tokens in a window (%(default)s)")
    names = [*RANKWISE_FLAGS, *LLAMA_CPP_TYPES]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    options = parser.parse_args()

    print("| configuration | weights, MiB | perplexity | change |\n| --- | --- | --- | --- |")
    baseline = None
    for title, perplexity, weight_bytes in measure_rows(options):
        baseline = baseline or perplexity
        print(
            f"| {title} | {weight_bytes / 2**20:,.0f} | {perplexity:.3f} | {perplexity / baseline - 1:+.2%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
