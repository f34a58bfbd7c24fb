#!/usr/bin/env python3
"""Times `rankwise bench` beside the PyTorch baseline on one GPU, and prints a Markdown table.

    benchmarks/gpu_speed.py build/rankwise [headline] [sweep]

The baseline needs torch. Its kernels are compiled first, on all cores; then each side has the GPU to itself.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

BENCHMARK_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class Group:
    """The cases of one `bench` command."""

    shape: str
    cases: str
    shard_of: int = 1
    flags: str = ""

    @property
    def has_baseline(self) -> bool:
        """The baseline has only dense bf16 models, with equal lengths and even shards."""
        is_dense = self.shape not in {"qwen3-30b-a3b", "gpt-oss-20b"}
        return is_dense and not self.flags and "-" not in self.cases and self.shard_of.bit_count() == 1


DECODES = "decode:1:1024 decode:32:1024"
PREFILL = "prefill:1:4096"
SUITES = {
    "headline": [
        Group("llama-8b", f"{DECODES} {PREFILL}", shard_of=8),
        Group("llama-70b", DECODES, shard_of=8),
        Group("llama-1b", DECODES),
        Group("llama-8b", f"{DECODES} decode:128:1024 decode:8:32768 {PREFILL}"),
        Group("llama-8b", f"decode:1:1024 {PREFILL}", flags="--quantize fp8"),
        Group("llama-8b", DECODES, flags="--quantize int4"),
        Group("qwen3-30b-a3b", "decode:1:1024"),
        Group("gpt-oss-20b", "decode:1:1024"),
        Group("llama-8b", f"decode:1:1024 {PREFILL}", flags="--exact"),
        Group("llama-8b", f"decode:1:1024 {PREFILL}", shard_of=8, flags="--exact"),
    ],
    "sweep": [
        Group("llama-8b", "decode:2:1024 decode:5:1024 decode:17:1024 decode:48:1024 decode:200:1024"),
        Group("llama-8b", "decode:8:16 decode:1:32768"),
        Group("llama-8b", "decode:32:16-2032 prefill:8:16-1008 verify:1:1024:5"),
        Group("llama-8b", f"{DECODES} {PREFILL}", flags="--dtype f16"),
        Group("llama-8b", "decode:2:700 decode:24:1500 prefill:1:3000", shard_of=8),
        *(Group("llama-8b", DECODES, shard_of) for shard_of in (2, 3, 4)),
        Group("qwen2.5-7b", f"{DECODES} {PREFILL}"),
        Group("phi3-mini", f"{DECODES} {PREFILL}"),
    ],
}


def read_json_lines(*command: object) -> list[dict[str, Any]]:
    return [json.loads(line) for line in subprocess.check_output([str(word) for word in command]).splitlines()]


def run_baseline(group: Group, *options: object) -> list[dict[str, Any]]:
    command = [sys.executable, BENCHMARK_DIRECTORY / "torch_baseline.py", group.shape, *group.cases.split()]
    return read_json_lines(*command, "--tp", group.shard_of, *options)


def run_rankwise(binary: Path, group: Group) -> list[dict[str, Any]]:
    command = [binary, "bench", BENCHMARK_DIRECTORY / "shapes" / group.shape, *group.cases.split()]
    flags = ["--random-weights", "--json", "--device", "cuda", "--shard-of", group.shard_of, *group.flags.split()]
    return read_json_lines(*command, *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("suites", nargs="*", choices=SUITES)
    arguments = parser.parse_args()
    groups = [group for name in arguments.suites or ["headline"] for group in SUITES[name]]

    singles = [replace(group, cases=case) for group in groups if group.has_baseline for case in group.cases.split()]
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        list(pool.map(lambda single: run_baseline(single, "--layers", 1), singles))

    print("| shape | case | baseline ms | rankwise ms | ratio | fraction of the roofline |\n" + "| --- " * 6 + "|")
    for group in groups:
        label = f"{group.shape} {group.flags}".strip() + (
            f", one rank of {group.shard_of}" if group.shard_of > 1 else ""
        )
        baseline = {line["case"]: line["best_ms"] for line in (run_baseline(group) if group.has_baseline else [])}
        for result in run_rankwise(arguments.binary.resolve(), group):
            ms, baseline_ms = result["ms"], baseline.get(result["case"])
            cells = f"{baseline_ms:.3f} | {ms:.3f} | {baseline_ms / ms:.2f}" if baseline_ms else f"- | {ms:.3f} | -"
            print(f"| {label} | {result['case']} | {cells} | {result['share_of_limit']:.0%} |", flush=True)


if __name__ == "__main__":
    main()
