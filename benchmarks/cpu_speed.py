#!/usr/bin/env python3
"""Times `rankwise bench` beside llama.cpp on the same cores, case by case, and prints a Markdown table.

    pip install --no-binary llama-cpp-python llama-cpp-python gguf ml_dtypes safetensors   # compiles llama.cpp
    benchmarks/cpu_speed.py build/rankwise

Weights are random. --quantize int8 runs beside Q8_0, and int4 beside Q4_0; the LM head has 8 bits in all four.
llama.cpp gets the best of flash attention on and off, with an f16 or a bf16 cache.
The two programs then run in interleaved rounds, and each figure is the median of its rounds.
With --instruction-set, compile llama.cpp for the same one.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from gguf_export import open_llama_writer, write_no_tokenizer

SHAPE_DIRECTORY = Path(__file__).parent / "shapes"
SHAPES = ["smollm2-135m", "qwen2.5-0.5b"]
CASES = ["decode:1:128", "decode:1:4096", "decode:16:512", "prefill:1:512", "prefill:1:4096"]
ROUND_COUNT = 3
THREAD_COUNT = len(os.sched_getaffinity(0))
TYPES = gguf.GGMLQuantizationType
GGUF_TYPES = {"bf16": TYPES.BF16, "int8": TYPES.Q8_0, "int4": TYPES.Q4_0}


def make_random_tensor(random: np.random.Generator, size: tuple[int, ...], tensor_type: Any) -> np.ndarray:
    """Returns the bytes of a tensor. Its blocks come from a small pool, because quantizing them all is slow."""
    block_size = 32
    pool = gguf.quantize(random.standard_normal((4096, block_size), np.float32) * 0.02, tensor_type)
    return pool[random.integers(len(pool), size=(*size[:-1], size[-1] // block_size))].reshape(*size[:-1], -1)


def add_random_tensors(writer: Any, config: dict[str, Any], weight_type: str) -> None:
    """Adds those of Llama, or if `config` has experts those of Mixtral, whose GEMMs are those of GraniteMoE."""
    hidden, intermediate_size = config["hidden_size"], config["intermediate_size"]
    kv_width = config["num_key_value_heads"] * config["head_dim"]
    expert_count = config.get("num_local_experts", 0)
    random = np.random.default_rng(0)

    def add_matrix(name: str, *size: int, tensor_type: Any = GGUF_TYPES[weight_type]) -> None:
        writer.add_tensor(f"{name}.weight", make_random_tensor(random, size, tensor_type), raw_dtype=tensor_type)

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(hidden, np.float32))

    head_type = TYPES.BF16 if weight_type == "bf16" else TYPES.Q8_0
    add_matrix("token_embd", config["vocab_size"], hidden, tensor_type=head_type)
    add_norm("output_norm")
    suffix, stack = ("_exps", (expert_count,)) if expert_count else ("", ())
    for layer in range(config["num_hidden_layers"]):
        for name, row_count in {"q": hidden, "k": kv_width, "v": kv_width, "output": hidden}.items():
            add_matrix(f"blk.{layer}.attn_{name}", row_count, hidden)
        add_matrix(f"blk.{layer}.ffn_gate{suffix}", *stack, intermediate_size, hidden)
        add_matrix(f"blk.{layer}.ffn_up{suffix}", *stack, intermediate_size, hidden)
        add_matrix(f"blk.{layer}.ffn_down{suffix}", *stack, hidden, intermediate_size)
        if expert_count:
            router = random.standard_normal((expert_count, hidden), np.float32) * 0.02
            writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
        add_norm(f"blk.{layer}.attn_norm")
        add_norm(f"blk.{layer}.ffn_norm")


def write_random_gguf(shape: Path, weight_type: str, path: Path) -> None:
    config = json.loads((shape / "config.json").read_text())
    with open_llama_writer(path, config) as writer:
        write_no_tokenizer(writer, shape, config)
        add_random_tensors(writer, config, weight_type)


def run_step(context: Any, rows: list[tuple[int, int]], output_count: int) -> float:
    """Returns the milliseconds for these (sequence, position) rows, with logits for the last `output_count`."""
    batch = llama_cpp.llama_batch_init(len(rows), 0, 1)
    batch.n_tokens = len(rows)
    for i, (sequence, position) in enumerate(rows):
        batch.token[i], batch.pos[i], batch.n_seq_id[i] = (position * 31 + sequence) % 40000, position, 1
        batch.seq_id[i][0], batch.logits[i] = sequence, i >= len(rows) - output_count
    start = time.perf_counter()
    if llama_cpp.llama_decode(context, batch) != 0:
        raise RuntimeError("llama_decode failed")
    llama_cpp.llama_synchronize(context)
    elapsed = time.perf_counter() - start
    llama_cpp.llama_batch_free(batch)
    return elapsed * 1e3


def time_llama(model: Any, case: str, use_flash_attention: bool, cache_type: int) -> float:
    phase, *numbers = case.split(":")
    sequence_count, length = map(int, numbers)
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_batch, settings.n_seq_max = sequence_count * length, length, sequence_count
    settings.n_threads = settings.n_threads_batch = THREAD_COUNT
    settings.flash_attn_type, settings.type_k, settings.type_v = use_flash_attention, cache_type, cache_type
    context = llama_cpp.llama_init_from_model(model, settings)
    memory = llama_cpp.llama_get_memory(context)

    cached = length - 1 if phase == "decode" else 0
    run_step(context, [(0, position) for position in range(max(cached, 1))], 1)
    for sequence in range(1, sequence_count):
        llama_cpp.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
    rows = list(itertools.product(range(sequence_count), range(cached, length)))
    times: list[float] = []
    while sum(times) < 1000:
        for sequence in range(sequence_count):
            llama_cpp.llama_memory_seq_rm(memory, sequence, cached, -1)
        times.append(run_step(context, rows, sequence_count))
    llama_cpp.llama_free(context)
    return statistics.median(times)


def time_rankwise(
    arguments: argparse.Namespace, shape: Path, weight_type: str, case: str, tp_size: int
) -> dict[str, float]:
    flags = f"--random-weights --json --device cpu --tp {tp_size} --instruction-set {arguments.instruction_set}".split()
    if weight_type != "bf16":
        flags += ["--quantize", weight_type]
    return json.loads(subprocess.check_output([arguments.binary.resolve(), "bench", shape, case, *flags]))


def measure_row(arguments: argparse.Namespace, model: Any, shape: Path, weight_type: str, case: str) -> str:
    settings = itertools.product((False, True), (TYPES.F16, TYPES.BF16))
    configuration_ms = {setting: time_llama(model, case, *setting) for setting in settings}
    best = min(configuration_ms, key=configuration_ms.__getitem__)
    baseline_times, tp1_results, tp2_results = [], [], []
    for _ in range(arguments.rounds):
        tp1_results.append(time_rankwise(arguments, shape, weight_type, case, 1))
        baseline_times.append(time_llama(model, case, *best))
        if not arguments.one_rank:
            tp2_results.append(time_rankwise(arguments, shape, weight_type, case, 2))
    baseline_ms = statistics.median(baseline_times)
    tp1 = sorted(tp1_results, key=lambda result: result["ms"])[arguments.rounds // 2]
    tp2_cell = f"{statistics.median(result['ms'] for result in tp2_results):.2f}" if tp2_results else "-"
    speedup = baseline_ms / tp1["ms"]
    cells = f"{baseline_ms:.2f} | {tp1['ms']:.2f} ({tp1['share_of_limit']:.0%}) | {speedup:.2f} | {tp2_cell}"
    return f"| {shape.name} | {weight_type} | {case} | {cells} | {tp1['bytes_per_second'] / 1e9:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="directory names in benchmarks/shapes")
    parser.add_argument("--weights", nargs="+", choices=GGUF_TYPES, default=["bf16"])
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--rounds", "--turns", type=int, default=ROUND_COUNT)
    parser.add_argument("--instruction-set", default="auto")
    parser.add_argument("--one-rank", action="store_true", help="omits the runs on two ranks")
    arguments = parser.parse_args()
    llama_cpp.llama_backend_init()
    print("| shape | weights | case | llama.cpp | one rank | ratio | two ranks | GB/s |\n" + "| --- " * 8 + "|")
    for name, weight_type in itertools.product(arguments.shapes, arguments.weights):
        shape = SHAPE_DIRECTORY / name
        with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
            write_random_gguf(shape, weight_type, Path(file.name))
            model = llama_cpp.llama_model_load_from_file(file.name.encode(), llama_cpp.llama_model_default_params())
            for case in arguments.cases:
                print(measure_row(arguments, model, shape, weight_type, case), flush=True)
            llama_cpp.llama_model_free(model)


if __name__ == "__main__":
    main()
