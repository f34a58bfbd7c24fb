#!/usr/bin/env python3
"""Looks for CPU performance cliffs across dtypes, families, batch sizes and oversubscription, at SmolLM2-135M's size.

    benchmarks/cpu_cliffs.py build/rankwise

It prints Markdown tables of milliseconds, with the fraction of the roofline.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

SHAPE = json.loads((Path(__file__).parent / "shapes/smollm2-135m/config.json").read_text())
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "olmo2": {},
    "phi3": {},
    "mistral": {"sliding_window": 256},
    "gpt2": {"max_position_embeddings": 1024},
    "gpt_neox": {},
    "falcon": {"alibi": True},
}
CASES = ["decode:1:512", "decode:16:512", "prefill:1:512"]
BATCHES = [f"decode:{batch}:512" for batch in (2, 3, 5, 7, 13, 17, 33)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    binary = parser.parse_args().binary.resolve()

    def print_row(name: str, cases: list[str], config_patch: dict[str, Any], *flags: str) -> None:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "config.json").write_text(json.dumps(SHAPE | config_patch))
            command = [str(binary), "bench", directory, *cases, "--random-weights", "--json", "--device", "cpu", *flags]
            results = map(json.loads, subprocess.check_output(command).splitlines())
        cells = (f"{result['ms']:.1f} ({result['share_of_limit']:.0%})" for result in results)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    def print_header(cases: list[str]) -> None:
        print(f"\n| | {' | '.join(cases)} |\n" + "| --- " * (1 + len(cases)) + "|")

    print_header(CASES)
    for dtype in ("bf16", "f16", "f32"):
        print_row(f"llama, {dtype}", CASES, {}, "--dtype", dtype)
    for family, settings in FAMILIES.items():
        print_row(family, CASES, {"model_type": family} | settings)
    for tp_size in (2, 8):
        print_row(f"{tp_size} ranks", CASES, {}, "--tp", str(tp_size))
    print_header(BATCHES)
    print_row("llama, bf16", BATCHES, {})


if __name__ == "__main__":
    main()
